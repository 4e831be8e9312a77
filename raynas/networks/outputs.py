"""What a network returns: one tensor, or a tuple, dict or `ModelOutput` of several."""

from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor
from torch.utils import _pytree as pytree


class Outputs(dict[str, Any]):
    """Named outputs, which can also be read as `outputs.logits` or `outputs[0]`."""

    def __getattr__(self, name: str) -> Any:
        if name not in self:
            raise AttributeError(name)
        return self[name]

    def __missing__(self, key: Any) -> Any:
        if isinstance(key, str):
            raise KeyError(key)
        return tuple(self.values())[key]


pytree.register_pytree_node(
    Outputs,
    lambda outputs: (list(outputs.values()), list(outputs)),
    lambda values, names: Outputs(zip(names, values, strict=True)),
    serialized_type_name="raynas.Outputs",
)

SCORES = ("logits", "out")  # What transformers and torchvision call a network's main output.


def as_outputs(outputs: Any) -> Any:
    """A plain dict as `Outputs`, and anything else as it is."""
    return Outputs(outputs) if type(outputs) is dict else outputs


def top_level(outputs: Any) -> dict[Any, Tensor]:
    """The output tensors, by key or position. Nested ones, such as a cache, are left out."""
    if isinstance(outputs, tuple) and hasattr(outputs, "_asdict"):
        outputs = outputs._asdict()
    if isinstance(outputs, Mapping):
        return {key: x for key, x in outputs.items() if isinstance(x, Tensor)}
    items = outputs if isinstance(outputs, tuple | list) else [outputs]
    return {place: x for place, x in enumerate(items) if isinstance(x, Tensor)}


def main_output(outputs: Any) -> Tensor | None:
    """The only tensor that a network returns, or else the one that is named as its scores."""
    tensors = top_level(outputs)
    if len(tensors) == 1:
        return next(iter(tensors.values()))
    return next((tensors[name] for name in SCORES if name in tensors), None)


def shaped_like(outputs: Any, tensors: Sequence[Any]) -> Any:
    """Other values in place of the `top_level` of those outputs, as a tensor, tuple or dict."""
    keys = list(top_level(outputs))
    if isinstance(outputs, Tensor):
        return tensors[0]
    if all(isinstance(key, str) for key in keys):
        return dict(zip(keys, tensors, strict=True))
    return tuple(tensors)


def class_names_of(network: Any) -> list[str]:
    """A model's own names for its outputs, from the `label2id` or `id2label` of its config.

    Where that has only placeholders, the names are the labels' numbers.
    """
    config = getattr(network, "config", None)
    by_label = {int(at): name for name, at in (getattr(config, "label2id", None) or {}).items()}
    for names in (by_label, getattr(config, "id2label", None) or {}):
        listed = [str(names.get(label, "LABEL_")) for label in range(len(names))]
        if listed and not any(name.startswith("LABEL_") for name in listed):  # Placeholders.
            return listed
    return [str(label) for label in range(len(listed))]

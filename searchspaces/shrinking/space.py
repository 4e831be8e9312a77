"""`shrink`, and the checks of its arguments."""

from collections.abc import Sequence
from numbers import Integral, Real
from typing import Any

import torch
from torch import Tensor, nn

from raynas.errors import InputError, require_number, suggestion
from raynas.networks.batch import Inputs, InputSpec, each
from raynas.spaces.space import Space
from searchspaces.shrinking.elastic import Settings
from searchspaces.shrinking.preparing import copied, unwrapped
from searchspaces.shrinking.pretrained import PretrainedModel

EXAMPLES = 3


def shrink(
    model: nn.Module,
    *,
    data: Any = None,
    shape: Sequence[int] | None = None,
    widths: Sequence[float] = (0.25, 0.5, 0.75, 1.0),
    multiple: int = 8,
    depth: bool = True,
    keep: Sequence[str] = (),
) -> Space:
    """The narrower and shallower versions of your own trained model.

    `data` gives its inputs, or else `shape` is that of its one input. `widths` are shares of each
    layer's channels or heads, rounded to a `multiple`. With `depth`, residual blocks may be
    skipped. Modules named in `keep` stay whole. The space's `weights` are the model's, sorted by
    importance, and its `largest` is the model.
    """
    if not (data is None or hasattr(data, "for_network")):
        raise InputError(
            f"data: give a Data, such as texts(...), not a {type(data).__name__}", argument="data"
        )
    if data is None and shape is None:
        raise InputError(
            "shrink needs data=, or the shape of one input, as in shape=(3, 224, 224)",
            argument="shape",
        )
    if shape is not None and not (_all_of(shape, Integral) and min(shape) > 0):
        raise InputError(
            f"shape: {shape!r} is not the shape of one input, such as (3, 224, 224)",
            argument="shape",
        )
    if not (_all_of(widths, Real) and all(0 < share <= 1 for share in widths)):
        raise InputError(
            f"widths: {widths!r} is not a list of shares above 0 and up to 1, such as (0.5, 1.0)",
            argument="widths",
        )
    require_number("multiple", multiple, 1, whole=True)
    model, shape = unwrapped(model), tuple(map(int, shape or ()))
    settings = Settings(
        sorted({*map(float, widths), 1.0}), int(multiple), depth, _kept(keep, model)
    )
    with torch.random.fork_rng(devices=[]), torch.inference_mode(False):
        torch.default_generator.manual_seed(0)
        noise, own = torch.randn(EXAMPLES, *shape), copied(model)
        if data is None:
            example: Inputs = _as_tokens(own, noise)
            spec = InputSpec.of(example)
        else:
            spec, example = _inputs_of(data.for_network(own), shape)
            shape = data.shape
    return Space(PretrainedModel(model, own, spec, example, settings).family(shape))


def _inputs_of(data: Any, shape: tuple[int, ...]) -> tuple[InputSpec, Inputs]:
    """Beside data whose lengths vary, `shape` states the length that costs are for."""
    spec = data.inputs
    if shape and spec.length:
        spec = spec.at_length(shape[0])
    if shape and spec.shape != shape:
        raise InputError(
            f"shape={shape}, but the data has {spec.shape}. Leave `shape` out", argument="shape"
        )
    return spec, each(Tensor.contiguous, data.valid.example(EXAMPLES))


def _all_of(values: Any, kind: type) -> bool:
    return isinstance(values, list | tuple) and all(isinstance(x, kind) for x in values or [None])


def _kept(keep: Any, model: nn.Module) -> list[str]:
    names = [name for name, _ in model.named_modules() if name]
    listed = list(keep) if isinstance(keep, list | tuple | set) else [keep]
    for name in listed:
        if name not in names:
            raise InputError(
                f"keep: {name!r} is not a name in model.named_modules().{suggestion(name, names)}",
                argument="keep",
            )
    return listed


def _as_tokens(model: nn.Module, noise: Tensor) -> Tensor:
    """Token ids of the same shape, if the model has embeddings and cannot take the noise."""
    tables = [m for m in model.modules() if isinstance(m, nn.Embedding | nn.EmbeddingBag)]
    if not tables:
        return noise
    try:
        with torch.no_grad():
            model(noise.clone())
    except Exception:  # The model's code may raise anything.
        count = min(table.num_embeddings for table in tables)
        return torch.randint(min(1, count - 1), count, noise.shape)  # 0 is often padding.
    return noise

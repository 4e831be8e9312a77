"""`shrink`, and the checks of its arguments."""

from collections.abc import Sequence
from numbers import Integral, Real
from typing import Any

import torch
from torch import Tensor, nn

from raynas.errors import InputError, one_of, require_number, suggestion
from raynas.networks.batch import Inputs, InputSpec, each
from raynas.spaces.family import FP32, INT8
from raynas.spaces.space import Space
from searchspaces.shrinking.elastic import Settings
from searchspaces.shrinking.preparing import copied, unwrapped
from searchspaces.shrinking.pretrained import PretrainedModel

EXAMPLES = 3
QUARTERS = (0.25, 0.5, 0.75, 1.0)
EIGHTHS = (0.0625, 0.125, 0.25, 0.375, 0.5, 0.625, 0.75, 0.875, 1.0)


def shrink(
    model: nn.Module,
    *,
    data: Any = None,
    shape: Sequence[int] | None = None,
    precisions: Sequence[str] | None = None,
    widths: Sequence[float] | None = None,
    multiple: int = 8,
    depth: bool = True,
    keep: Sequence[str] = (),
) -> Space:
    """The narrower and shallower versions of your own trained model.

    With `data`, cut layers are refitted to its training examples, and `precisions` offers INT8.
    Otherwise `shape` is that of the model's one input. `widths` are shares of each layer's channels
    or heads, rounded to a `multiple`. With `depth`, residual blocks may be skipped. Modules named
    in `keep` stay whole. The space's `weights` are the model's, and its `largest` is the model.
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
    if widths is not None and not (_all_of(widths, Real) and all(0 < x <= 1 for x in widths)):
        raise InputError(
            f"widths: {widths!r} is not a list of shares above 0 and up to 1, such as (0.5, 1.0)",
            argument="widths",
        )
    require_number("multiple", multiple, 1, whole=True)
    model, shape = unwrapped(model), tuple(map(int, shape or ()))
    outer = sorted({*map(float, widths or QUARTERS), 1.0})
    inner = EIGHTHS if widths is None and data is not None else outer
    settings = Settings(inner, int(multiple), depth, _kept(keep, model), outer)
    has_int8 = _has_int8(precisions, data is not None)
    with torch.random.fork_rng(devices=[]), torch.inference_mode(False):
        torch.default_generator.manual_seed(0)
        noise, own = torch.randn(EXAMPLES, *shape), copied(model)
        if data is None:
            example: Inputs = _as_tokens(own, noise)
            spec = InputSpec.of(example)
        else:
            data = data.for_network(own)
            spec, example = _inputs_of(data, shape)
            shape = data.shape
    pretrained = PretrainedModel(model, own, spec, example, settings)
    if data is not None:
        pretrained.calibrate_on(data, has_int8)
    return Space(pretrained.family(shape))


def _has_int8(precisions: Any, has_data: bool) -> bool:
    if precisions is None:
        return has_data
    listed = precisions if isinstance(precisions, list | tuple | set) else [precisions]
    has_int8 = INT8 in [one_of("precisions", name, (FP32, INT8)) for name in listed]
    if has_int8 and not has_data:
        raise InputError("precisions: INT8 needs data=, to calibrate on", argument="precisions")
    return has_int8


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

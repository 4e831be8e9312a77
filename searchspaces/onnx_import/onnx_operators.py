"""The common ONNX operators in torch.

Shapes and other small constants stay on the host, as numpy arrays. Whole numbers there are Python
objects, so that a batch size that is a symbol, as in an export, passes through them.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from onnx import helper
from torch import Tensor
from torch.nn import functional as F

SMALL = 64  # The most elements of a constant on the host.

Settings = dict[str, Any]


def on_host(array: np.ndarray) -> np.ndarray:
    return array.astype(object) if array.dtype == np.int64 else array.copy()


def as_tensor(value: Any, device: torch.device | None) -> Any:
    if not isinstance(value, np.ndarray):
        return value
    dtype = torch.int64 if value.dtype == object else _torch_type(value.dtype)
    return torch.tensor(value.tolist(), dtype=dtype, device=device).reshape(value.shape)


def _torch_type(dtype: np.dtype) -> torch.dtype:
    return getattr(torch, dtype.name)


def _list(value: Any) -> Any:
    return value.tolist() if isinstance(value, np.ndarray | Tensor) else value


def _setting(given: Sequence[Any], place: int, settings: Settings, key: str) -> Any:
    """Later versions of ONNX turned many attributes into inputs."""
    return _list(given[place]) if place < len(given) else settings.get(key)


def window(settings: Settings, count: int) -> tuple[tuple[int, ...], ...] | None:
    """Stride, padding and dilation, if the padding is the same at both ends."""
    pads = tuple(settings.get("pads", [0] * 2 * count))
    if settings.get("auto_pad", "").startswith("SAME") or pads[:count] != pads[count:]:
        return None
    strides, gaps = (tuple(settings.get(key, [1] * count)) for key in ("strides", "dilations"))
    return strides, pads[:count], gaps


# Operators that work alike on the host and on tensors.


def _reshape(s: Settings, x: Any, shape: Any) -> Any:
    sizes = _list(shape)
    if not s.get("allowzero"):
        sizes = [x.shape[i] if type(n) is int and n == 0 else n for i, n in enumerate(sizes)]
    # A file for one batch size has that written into its shapes. `load` checks this guess.
    is_fixed = isinstance(x, Tensor) and len(sizes) > 1 and all(type(n) is int for n in sizes)
    if is_fixed and s["batch"] and sizes[0] == s["batch"]:
        sizes[0] = x.shape[0] if -1 in sizes[1:] else -1
    return x.reshape(sizes)


def _squeeze(s: Settings, *given: Any) -> Any:
    axes = _setting(given, 1, s, "axes")
    return given[0].squeeze() if axes is None else given[0].squeeze(tuple(axes))


def _unsqueeze(s: Settings, *given: Any) -> Any:
    x, axes = given[0], _setting(given, 1, s, "axes")
    added = [axis % (x.ndim + len(axes)) for axis in axes]
    return x[tuple(None if i in added else slice(None) for i in range(x.ndim + len(axes)))]


def _slice(s: Settings, *given: Any) -> Any:
    keys = enumerate(("starts", "ends", "axes", "steps"), 1)
    x, (starts, ends, axes, steps) = given[0], (_setting(given, p, s, key) for p, key in keys)
    count = len(starts)
    for axis, *bounds in zip(axes or range(count), starts, ends, steps or [1] * count, strict=True):
        part: Any = slice(*bounds)
        if part.step < 0:  # torch has no such slices.
            part = list(range(x.shape[axis])[part])
        x = x[(slice(None),) * (axis % x.ndim) + (part,)]
    return x


def _gather(s: Settings, x: Any, places: Any) -> Any:
    before = (slice(None),) * (s.get("axis", 0) % x.ndim)
    if isinstance(x, np.ndarray) and isinstance(places, np.ndarray):
        return x[(*before, places.astype(int), ...)]  # The dots keep a single number an array.
    is_one = isinstance(places, np.ndarray) and not places.ndim
    index = places.item() if is_one else as_tensor(places, s["device"]).long()
    return as_tensor(x, s["device"])[(*before, index)]


def _cast(s: Settings, x: Any) -> Any:
    dtype = helper.tensor_dtype_to_np_dtype(s["to"])
    if isinstance(x, Tensor):
        return x.to(_torch_type(dtype))
    return x if x.dtype == object and dtype == np.int64 else on_host(x.astype(dtype))


def _filled(s: Settings, shape: Any) -> Any:
    sizes, value = _list(shape), s.get("value", np.zeros(1, np.float32))
    if value.dtype == np.int64 and len(sizes) == 1 and type(sizes[0]) is int and sizes[0] <= SMALL:
        return on_host(np.full(sizes, value.item()))
    return torch.full(sizes, value.item(), dtype=_torch_type(value.dtype), device=s["device"])


def _shape(s: Settings, x: Any) -> np.ndarray:
    return np.fromiter(x.shape[s.get("start") : s.get("end")], object)


# Operators on tensors, which take their later inputs as plain numbers.


def _expand(s: Settings, x: Tensor, shape: list[Any]) -> Tensor:
    x = x[(None,) * (len(shape) - x.ndim)]
    sizes = [-1] * (x.ndim - len(shape)) + [-1 if type(n) is int and n == 1 else n for n in shape]
    return x.expand(sizes)


def _split(s: Settings, x: Tensor, sizes: Any = None) -> tuple[Tensor, ...]:
    axis = s.get("axis", 0)
    return tuple(x.split(sizes or s.get("split") or -(-x.shape[axis] // s["outputs"]), axis))


def _reduce(function: Callable[..., Tensor], s: Settings, x: Tensor, axes: Any = None) -> Tensor:
    axes = axes or s.get("axes")
    if not axes and s.get("noop_with_empty_axes"):
        return x
    return function(x, dim=axes or list(range(x.ndim)), keepdim=bool(s.get("keepdims", 1)))


def _pad(s: Settings, x: Tensor, pads: Any = None, value: Any = None, axes: Any = None) -> Tensor:
    pads, ends = pads or s["pads"], [(0, 0)] * x.ndim
    for place, axis in enumerate(axes or range(x.ndim)):
        ends[axis] = pads[place], pads[place + len(pads) // 2]
    mode = s.get("mode", "constant")
    mode = {"edge": "replicate", "wrap": "circular"}.get(mode, mode)
    flat = [size for pair in reversed(ends) for size in pair]
    if mode == "constant":
        return F.pad(x, flat, value=float(np.ravel(value or s.get("value", 0))[0]))
    return F.pad(x, flat[:-4] if not any(flat[-4:]) else flat, str(mode))


def _resize(s: Settings, x: Tensor, _: Any = None, scales: Any = None, sizes: Any = None) -> Tensor:
    mode = s.get("mode", "nearest")
    size, scale = (sizes[2:], None) if sizes else (None, scales[2:])
    if mode == "nearest":
        return F.interpolate(x, size, scale)
    mode = {3: "", 4: "bi", 5: "tri"}[x.ndim] + mode
    corners = s.get("coordinate_transformation_mode") == "align_corners"
    return F.interpolate(x, size, scale, mode, corners)


def _pool(s: Settings, x: Tensor, kind: str) -> Tensor:
    kernel, ceil = s["kernel_shape"], bool(s.get("ceil_mode"))
    strides, pads, gaps = window(s, len(kernel)) or ()
    last = (gaps, ceil) if kind == "max" else (ceil, bool(s.get("count_include_pad")))
    return getattr(F, f"{kind}_pool{len(kernel)}d")(x, kernel, strides, pads, *last)


# Operators whose inputs are all tensors.


def _conv(s: Settings, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    settings = window(s, weight.ndim - 2) or ()
    convolve: Callable[..., Tensor] = getattr(F, f"conv{weight.ndim - 2}d")
    return convolve(x, weight, bias, *settings, s.get("group", 1))


def _gemm(s: Settings, left: Tensor, right: Tensor, bias: Tensor | None = None) -> Tensor:
    product = (left.T if s.get("transA") else left) @ (right.T if s.get("transB") else right)
    return s.get("alpha", 1) * product + (0 if bias is None else s.get("beta", 1) * bias)


def _layer_norm(s: Settings, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    return F.layer_norm(x, weight.shape, weight, bias, s.get("epsilon", 1e-5))


def _divide(left: Tensor, right: Tensor) -> Tensor:
    return torch.div(left, right, rounding_mode=None if left.is_floating_point() else "trunc")


_ANYWHERE: dict[str, Callable[..., Any]] = {
    "Cast": _cast,
    "ConstantOfShape": _filled,
    "Dropout": lambda s, x, *_: x,
    "Gather": _gather,
    "Identity": lambda s, x: x,
    "Reshape": _reshape,
    "Shape": _shape,
    "Slice": _slice,
    "Squeeze": _squeeze,
    "Unsqueeze": _unsqueeze,
}
_ON_HOST: dict[str, Any] = {
    "Add": lambda s, a, b: a + b,
    "Concat": lambda s, *parts: np.concatenate(parts, s["axis"]),
    "Div": lambda s, a, b: a // b if a.dtype.kind != "f" else a / b,
    "Equal": lambda s, a, b: a == b,
    "Mod": lambda s, a, b: a % b,
    "Mul": lambda s, a, b: a * b,
    "Sub": lambda s, a, b: a - b,
    "Transpose": lambda s, x: x.transpose(s.get("perm")),
    "Where": lambda s, *given: np.where(*given),
}
_WITH_NUMBERS: dict[str, Callable[..., Any]] = {
    "AveragePool": functools.partial(_pool, kind="avg"),
    "Clip": lambda s, x, low=None, high=None: x.clamp(s.get("min", low), s.get("max", high)),
    "Expand": _expand,
    "MaxPool": functools.partial(_pool, kind="max"),
    "Pad": _pad,
    "ReduceL2": functools.partial(_reduce, torch.linalg.vector_norm),
    "ReduceMax": functools.partial(_reduce, torch.amax),
    "ReduceMean": functools.partial(_reduce, torch.mean),
    "ReduceMin": functools.partial(_reduce, torch.amin),
    "ReduceSum": functools.partial(_reduce, torch.sum),
    "Resize": _resize,
    "Split": _split,
    "Tile": lambda s, x, counts: x.repeat(counts),
}
_PLAIN: dict[str, Callable[..., Tensor]] = {
    **{name: getattr(torch, name.lower()) for name in ("Add", "Sub", "Mul", "Pow", "MatMul")},
    **{name: getattr(torch, name.lower()) for name in ("Relu", "Sigmoid", "Tanh", "Sqrt", "Erf")},
    "Div": _divide,
    "HardSwish": F.hardswish,
    "Where": torch.where,
}
_ON_TENSORS: dict[str, Any] = {
    "Concat": lambda s, *parts: torch.cat(parts, s["axis"]),
    "Conv": _conv,
    "Equal": lambda s, a, b: a == b,
    "Flatten": lambda s, x: x.reshape(-1, math.prod(x.shape[s.get("axis", 1) :])),
    "Gelu": lambda s, x: F.gelu(x, approximate=s.get("approximate", "none")),
    "Gemm": _gemm,
    "GlobalAveragePool": lambda s, x: x.mean(list(range(2, x.ndim)), keepdim=True),
    "HardSigmoid": lambda s, x: (x * s.get("alpha", 0.2) + s.get("beta", 0.5)).clamp(0, 1),
    "InstanceNormalization": lambda s, x, weight, bias: F.instance_norm(
        x, None, None, weight, bias, eps=s.get("epsilon", 1e-5)
    ),
    "LayerNormalization": _layer_norm,
    "Mod": lambda s, a, b: torch.fmod(a, b) if s.get("fmod") else a % b,
    "Softmax": lambda s, x: x.softmax(s.get("axis", -1)),
    "Transpose": lambda s, x: x.permute(s.get("perm") or list(range(x.ndim))[::-1]),
}


def covers(kind: str, s: Settings) -> bool:
    """Whether `apply` knows the operator with these attributes."""
    if s["opset"] < 7 or (s["outputs"] > 1 and kind != "Split"):
        return False
    if kind in ("Conv", "MaxPool", "AveragePool"):
        kernel = s.get("kernel_shape")
        if not (kernel and (found := window(s, len(kernel)))):
            return False
        fits = all(2 * pad <= size for pad, size in zip(found[1], kernel, strict=True))
        return kind == "Conv" or (fits and (kind == "MaxPool" or max(found[2]) == 1))
    if kind == "Resize":
        how = s.get("coordinate_transformation_mode", "half_pixel"), s.get("nearest_mode")
        if s["opset"] < 11 or s.get("antialias") or s.get("axes"):
            return False
        if s.get("mode", "nearest") == "nearest":
            return how == ("asymmetric", "floor")
        return how[0] in ("half_pixel", "pytorch_half_pixel", "align_corners")
    if kind == "Softmax":
        return s["opset"] >= 13
    return any(kind in table for table in (_ANYWHERE, _WITH_NUMBERS, _PLAIN, _ON_TENSORS))


def apply(kind: str, given: list[Any], settings: Settings) -> Any:
    """`settings` are the node's attributes, the `device`, and any `batch` that the file fixes."""
    device = settings["device"]
    if kind in _ANYWHERE:
        return _ANYWHERE[kind](settings, *given)
    if kind in _ON_HOST and all(isinstance(x, np.ndarray) for x in given):
        # With a temporary leading axis, as numpy would unwrap a result of no dimensions.
        if all(x.ndim == 0 for x in given):
            return _ON_HOST[kind](settings, *(x[None] for x in given)).reshape(())
        return _ON_HOST[kind](settings, *given)
    if kind in _WITH_NUMBERS:
        return _WITH_NUMBERS[kind](settings, as_tensor(given[0], device), *map(_list, given[1:]))
    tensors = [as_tensor(x, device) for x in given]
    return _PLAIN[kind](*tensors) if kind in _PLAIN else _ON_TENSORS[kind](settings, *tensors)

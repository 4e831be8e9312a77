"""Which axes of which tensors must change size together, found by watching torch's own operators.

Each axis of each tensor belongs to a `Width`. An operator joins the widths of axes that it pairs
up, and fixes those whose positions matter to it. One that is not known here fixes all it touches.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from raynas.networks.macs import tensors_in

_VIEWS = ("view", "_unsafe_view", "_reshape_alias", "squeeze", "unsqueeze", "as_strided")
_ELEMENTWISE = (
    *("detach", "alias", "_to_copy", "copy", "expand", "_prelu_kernel", "hardswish"),
    *("_softmax", "_log_softmax", "log_sigmoid_forward"),  # Channel order does not matter to them.
)
_REDUCTIONS = ("mean", "sum", "amax", "amin", "var", "std", "var_mean", "linalg_vector_norm")
_ALONG_AXES = ("cat", "slice", "roll", "flip", "split", "split_with_sizes")
_WORDS = {"cat": "concatenated", "slice": "sliced"}
_WORDS |= dict.fromkeys(("split", "unbind", "select"), "split")


class Width:
    """A set of tensor axes that must change size together, as a node of a union-find.

    Each axis is cut into `units` equal runs of channels. A run is kept or dropped as a whole.
    """

    def __init__(self, units: int, fixed: str | None = None) -> None:
        self.units, self.fixed = units, fixed  # `fixed` is why it cannot change.
        self._joined: Width | None = None

    @property
    def root(self) -> "Width":
        width = self
        while width._joined:
            width = width._joined
        return width

    def join(self, other: "Width") -> "Width":
        mine, its = self.root, other.root
        if mine is not its:
            mine.units, mine.fixed = math.gcd(mine.units, its.units), mine.fixed or its.fixed
            its._joined = mine
        return mine

    def fix(self, reason: str) -> None:
        self.root.fixed = self.root.fixed or reason


class Flow(TorchDispatchMode):
    """Gives each axis of each tensor a `Width` as the model runs. `place` is for messages."""

    def __init__(self) -> None:
        super().__init__()
        self.place = ""
        self._known: dict[int, tuple[Tensor, list[Width]]] = {}  # Held, or ids would be reused.

    def declare(self, tensor: Tensor, fixed: str | None = None) -> list[Width]:
        self._known[id(tensor)] = tensor, [Width(size, fixed) for size in tensor.shape]
        return self.axes(tensor)

    def axes(self, tensor: Tensor) -> list[Width]:
        if id(tensor) not in self._known:
            self.declare(tensor, f"they meet a constant in {self.place}")
        return self._known[id(tensor)][1]

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        inputs = tensors_in((args, kwargs))
        shapes = [x.shape for x in inputs]  # An operator may change them in place.
        for tensor in inputs:
            self.axes(tensor)
        result = func(*args, **kwargs)
        name = func.overloadpacket.__name__.removesuffix("_")
        schema = func._schema.arguments
        given = {argument.name: argument.default_value for argument in schema}
        given |= dict(zip(given, args, strict=False)) | kwargs
        for place, output in enumerate(tensors_in(result)):
            if name in _VIEWS and (name != "as_strided" or shapes[0] == output.shape):
                axes = self._reshaped(self.axes(inputs[0]), shapes[0], output.shape)
            elif torch.Tag.pointwise in func.tags or name in _ELEMENTWISE:
                axes = self._broadcast(inputs, output)
            elif place and "norm" in name:  # Statistics, for the backward pass.
                continue
            else:
                axes = self._rule(name, given, inputs, output)
            self._known[id(output)] = output, axes
        return result

    def _rule(
        self, name: str, given: dict[str, Any], inputs: list[Tensor], output: Tensor
    ) -> list[Width]:
        word = _WORDS.get(name.removesuffix("_with_sizes"))
        known_as = "attention" if "attention" in name else name.strip("_")
        reason = f"they are {word}" if word else f"they go through {known_as}"
        reason += f" in {self.place}"
        axes = list(self.axes(inputs[0])) if inputs else []

        def along(touched: Callable[[int], bool], tensors: Sequence[Tensor] = inputs[:1]) -> Any:
            for tensor in tensors:
                for axis, width in enumerate(self.axes(tensor)):
                    if touched(axis):
                        width.fix(reason)
                    else:
                        axes[axis].join(width)
            sizes = enumerate(output.shape)
            return [Width(size, reason) if touched(i) else axes[i] for i, size in sizes]

        def chosen(key: str) -> list[int]:
            dims = [given[key]] if isinstance(given[key], int) else given[key]
            return [dim % len(axes) for dim in dims] if dims else list(range(len(axes)))

        if name == "convolution":
            channels = self._convolved(given)
            return [axes[0], channels, *along(lambda axis: axis > 1)[2:]]
        if name in ("mm", "addmm", "bmm"):
            left, right = (self.axes(x) for x in inputs[-2:])
            left[-1].join(right[-2])
            axes = [*map(Width.join, left[:-2], right[:-2]), left[-2], right[-1]]
            return self._broadcast(inputs[:-2], output, axes)
        if name in ("native_batch_norm", "_native_batch_norm_legit", "native_group_norm"):
            for tensor in inputs[1:]:
                axes[1].join(self.axes(tensor)[0])
            if given.get("group", 1) > 1:
                axes[1].join(Width(given["group"]))
            return axes
        if name == "native_layer_norm":
            return self._broadcast(inputs, output)
        if name == "permute":
            return [axes[dim] for dim in given["dims"]]
        if name in ("t", "transpose"):
            one, other = given.get("dim0", 0), given.get("dim1", -1)
            axes[one], axes[other] = axes[other], axes[one]
            return axes
        if name in _REDUCTIONS and given.get("dim"):
            gone = chosen("dim")
            if given["keepdim"]:
                return [Width(1) if i in gone else width for i, width in enumerate(axes)]
            return [width for i, width in enumerate(axes) if i not in gone]
        if name in ("select", "unbind"):
            axes.pop(given["dim"]).fix(reason)
            return axes
        if name == "slice" and not given["start"] and (given["end"] or 2**62) >= 2**62:
            return along(lambda axis: given["step"] > 1 and axis in chosen("dim"))
        if name in _ALONG_AXES and all(x.ndim == output.ndim for x in inputs):
            return along(chosen("dims" if "dims" in given else "dim").__contains__, inputs)
        if "pad" in name and (pads := given.get("pad") or given.get("padding")):
            last = len(axes) - 1
            return along(lambda axis: any(pads[2 * (last - axis) :][:2]))
        if ("pool" in name or "upsample" in name) and len(inputs) == 1:
            spatial = 3 if "3d" in name else 1 if "1d" in name else 2
            return along(lambda axis: axis >= len(axes) - spatial)
        for tensor in inputs:
            for width in self.axes(tensor):
                width.fix(reason)
        return [Width(size, reason) for size in output.shape]

    def _convolved(self, given: dict[str, Any]) -> Width:
        """The width of the output. Of a grouped convolution, only whole groups can go."""
        before, (first, second, *kernel) = self.axes(given["input"])[1], self.axes(given["weight"])
        reads, writes = (first, second) if given["transposed"] else (second, first)
        if given["groups"] > 1:
            reads = writes = first.join(Width(given["groups"]))
            kernel.append(second)
        for width in kernel:
            width.fix("they are a kernel's")
        before.join(reads)
        return writes if given["bias"] is None else writes.join(self.axes(given["bias"])[0])

    def _broadcast(
        self, inputs: Sequence[Tensor], output: Tensor, axes: list[Width] | None = None
    ) -> list[Width]:
        axes = axes or [Width(size) for size in output.shape]
        for tensor in inputs:
            for back in range(-min(tensor.ndim, output.ndim), 0):
                if tensor.shape[back] == output.shape[back]:
                    axes[back] = self.axes(tensor)[back].join(axes[back])
        return axes

    def _reshaped(self, axes: list[Width], old: Sequence[int], new: Sequence[int]) -> list[Width]:
        """A new axis takes the width of the old one whose leading axes have the same product."""
        reason = f"they are reshaped in {self.place}"
        before = {math.prod(old[:i]): axes[i] for i, size in enumerate(old) if size > 1}
        after = []
        for axis, size in enumerate(new):
            same = before.pop(math.prod(new[:axis]), None) if size > 1 else None
            after.append(same.join(Width(size)) if same else Width(size, reason))
        for width in before.values():
            width.fix(reason)
        return after

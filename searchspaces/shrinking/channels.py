"""Which axes of which tensors must change size together, found by watching torch's own operators.

Each axis of each tensor belongs to a `Width`. An operator joins the widths of axes that it pairs
up, and fixes those whose positions matter to it. One that is not known here fixes all it touches.
"""

import itertools
import math
from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from raynas.networks.batch import tensors_in
from searchspaces.shrinking.widths import Width

_VIEWS = ("view", "_unsafe_view", "_reshape_alias", "squeeze", "unsqueeze", "as_strided")
_ELEMENTWISE = (
    *("detach", "alias", "_to_copy", "copy", "expand", "_prelu_kernel", "hardswish"),
    *("_softmax", "_log_softmax", "log_sigmoid_forward"),  # Channel order does not matter to them.
)
_MORE_ELEMENTWISE = ("_safe_softmax", "masked_fill", "empty_like", "zeros_like", "ones_like")
_REDUCTIONS = ("mean", "sum", "amax", "amin", "var", "std", "var_mean", "linalg_vector_norm")
_ALONG_AXES = ("cat", "slice", "roll", "flip", "split", "split_with_sizes")
_WORDS = {"cat": "concatenated", "slice": "sliced"}
_WORDS |= dict.fromkeys(("split", "unbind", "select"), "split")

Split = tuple[int, int]  # The number of a reshape, and the place of an axis that it splits.


class Flow(TorchDispatchMode):
    """Gives each axis of each tensor a `Width` as the model runs. `place` is for messages.

    With `coarse`, channels are not followed through attention, concatenation or splitting.

    When a reshape splits an axis, the leading new axis takes its width, as the heads do in
    (heads, 64). That is wrong for (3, heads, 64), which shows only when q, k and v are taken apart.
    So a first run finds those reshapes (`stacks`), and a second one is given them as `stacked`.
    """

    def __init__(self, coarse: bool, stacked: Collection[Split] = ()) -> None:
        super().__init__()
        self.place, self._coarse, self._stacked = "", coarse, stacked
        self.written: set[Width] = set()  # Axes of weights that give a layer's outputs.
        self.read: set[Width] = set()  # Those that meet its inputs.
        self.concatenated: list[Width] = []
        self._known: dict[int, tuple[Tensor, list[Width]]] = {}  # Held, or ids would be reused.
        self._reshapes = 0
        self._splits: dict[Split, Width] = {}
        self._unstacked: list[Width] = []

    def declare(self, tensor: Tensor, fixed: str | None = None) -> list[Width]:
        self._known[id(tensor)] = tensor, [Width(size, fixed) for size in tensor.shape]
        return self.axes(tensor)

    def axes(self, tensor: Tensor) -> list[Width]:
        if id(tensor) not in self._known:
            self.declare(tensor, f"they meet a constant in {self.place}")
        return self._known[id(tensor)][1]

    @property
    def stacks(self) -> set[Split]:
        roots = {width.root for width in self._unstacked}
        return {split for split, width in self._splits.items() if width.root in roots}

    def align_parts(self) -> None:
        for width in {width.root for _, axes in self._known.values() for width in axes}:
            width.align_parts()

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
        outputs = tensors_in(result)
        if not self._coarse and (found := self._structural_rule(name, given, inputs, outputs)):
            self._known |= {id(y): (y, axes) for y, axes in zip(outputs, found, strict=False)}
            return result
        for place, output in enumerate(outputs):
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

    def _structural_rule(
        self, name: str, given: dict[str, Any], inputs: list[Tensor], outputs: list[Tensor]
    ) -> list[list[Width]] | None:
        """The axes of each output of attention, concatenation and splitting. Else None."""
        if name in _MORE_ELEMENTWISE:
            return [self._broadcast(inputs, outputs[0])]
        if name == "cat":
            return [self._concatenated([x for x in inputs if x.numel()] or inputs, given["dim"])]
        if name in ("split", "split_with_sizes"):
            return self._split(inputs[0], outputs, given["dim"], are_tied=name == "split")
        if name in ("select", "unbind"):
            self._unstacked.append(self.axes(inputs[0])[given["dim"]])
        if name == "index" and all(index is not None for index in given["indices"]):
            axes, count = self.axes(inputs[0]), len(given["indices"])
            for width in axes[:count]:
                width.fix(reason := f"they are indexed in {self.place}")
            picked = outputs[0].shape[: outputs[0].ndim - len(axes[count:])]
            return [[*(Width(size, reason) for size in picked), *axes[count:]]]
        if name.startswith("_scaled_dot_product"):
            return [self._attended(inputs, outputs[0])]
        return None

    def _concatenated(self, tensors: list[Tensor], dim: int) -> list[Width]:
        axes = list(self.axes(tensors[0]))
        dim %= len(axes)
        for tensor in tensors[1:]:
            for axis, width in enumerate(self.axes(tensor)):
                if axis != dim:
                    axes[axis].join(width)
        parts = [(self.axes(tensor)[dim], tensor.shape[dim]) for tensor in tensors]
        if len(parts) > 1:
            axes[dim] = Width(sum(size for _, size in parts), parts=parts)
            self.concatenated.append(axes[dim])
        return axes

    def _split(
        self, whole: Tensor, pieces: list[Tensor], dim: int, are_tied: bool
    ) -> list[list[Width]]:
        """Equal pieces, as from `chunk`, must stay equal."""
        axes, sizes = self.axes(whole), [piece.shape[dim] for piece in pieces]
        dim %= len(axes)
        parts = [(Width(size), size) for size in sizes]
        if set(sizes) == {1}:
            self._unstacked.append(axes[dim])
        if are_tied and len(set(sizes)) == 1:
            parts = parts[:1] * len(parts)
        axes[dim].join(Width(sum(sizes), parts=parts) if len(parts) > 1 else parts[0][0])
        return [[*axes[:dim], width, *axes[dim + 1 :]] for width, _ in parts]

    def _attended(self, inputs: list[Tensor], output: Tensor) -> list[Width]:
        """Whole heads can go. The size of one sets the softmax's temperature, so it stays."""
        reason, query = f"they go through attention in {self.place}", inputs[0]
        axes = self.axes(query)[:-2]
        for tensor in inputs:
            for width in self.axes(tensor)[-2:]:
                width.fix(reason)
            for back in range(-min(tensor.ndim, query.ndim), -2):
                if tensor.shape[back] > 1:
                    self.axes(query)[back].join(self.axes(tensor)[back])
        return [*axes, *(Width(size, reason) for size in output.shape[-2:])]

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
            self.read.add(right[-2])
            self.written.add(right[-1])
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
        else:
            self.read.add(reads)
            self.written.add(writes)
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
        before = {math.prod(old[:i]): (axes[i], size) for i, size in enumerate(old) if size > 1}
        after = []
        self._reshapes += 1
        for axis, size in enumerate(new):
            start = math.prod(new[:axis])
            if size > 1 and start in before and not self._coarse:
                self._regroup(before, start, new[axis:], reason)
            same = before.pop(start, None) if size > 1 else None
            after.append(same[0].join(Width(size)) if same else Width(size, reason))
        for width, _ in before.values():
            width.fix(reason)
        return after

    def _regroup(
        self, before: dict[int, tuple[Width, int]], start: int, new: Sequence[int], reason: str
    ) -> None:
        """Rewrite `before` where an axis other than the leading one is to keep the width."""
        (width, size), wanted = before[start], new[0]
        if wanted > size:
            merged = [at for at in before if start <= at < start * wanted]
            factors = [before[at] for at in merged]
            is_exact = math.prod(n for _, n in factors) == wanted
            if is_exact and width.root.fixed and not all(x.root.fixed for x, _ in factors):
                for at in merged:
                    del before[at]
                before[start] = Width(wanted, factors=factors), wanted
        elif wanted < size:
            self._splits[self._reshapes, start] = width
            factors = list(width.root.factors)
            sizes = [n for _, n in factors]
            if sizes and sizes == [n for n in new if n > 1][: len(sizes)]:
                starts = itertools.accumulate(sizes, int.__mul__, initial=start)
                before.update(zip(starts, factors, strict=False))
            elif (self._reshapes, start) in self._stacked and not size % wanted:
                part = Width(size // wanted), size // wanted
                width.join(Width(size, parts=[part] * wanted))
                before[start], before[start * wanted] = (Width(wanted, reason), wanted), part

"""One block of a traced model, which can be built again at other widths."""

import itertools
import operator
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, fx, nn

from raynas.networks.modules import copy_module, recompute_weights
from raynas.spaces.settings import described, layer_settings
from raynas.spaces.tensors import (
    Corrections,
    Runs,
    Scattered,
    correction_name,
    declare,
    gathered,
    slots,
)
from raynas.system.memory import collect_if_grown

CLASSES = "classes"  # The name of the width that the model's output has.


@dataclass(frozen=True)
class Result:
    """Stands for the value of an earlier call."""

    place: int


# fx's kind of node, its target, arguments and keywords. Unlike a graph, this pickles as it is.
Call = tuple[str, Any, Any, Any]


# Consecutive channels of one axis: the name of the width that they follow, if any, that width's
# original size, and their own. A concatenated or fused axis has several.
Span = tuple[str | None, int, int]
Spans = tuple[Span, ...]


def span_sizes(spans: Spans, widths: Mapping[str, int]) -> list[int]:
    return [size * widths.get(name or "", whole) // whole for name, whole, size in spans]


def kept_runs(spans: Spans, widths: Mapping[str, int]) -> Runs:
    """Where the leading channels of each span lie in the original axis."""
    starts = itertools.accumulate((size for *_, size in spans), initial=0)
    return tuple(zip(starts, span_sizes(spans, widths), strict=False))


@dataclass(eq=False, repr=False)
class Block:
    """A part of a traced model between two cuts: its fx calls and their layers.

    `resized` builds it at other widths. It is the function of the block's `Stage`.
    """

    name: str
    calls: Sequence[Call]
    parts: dict[str, nn.Module | Tensor]  # What the calls name.
    sources: dict[str, str]  # The path of each part in the user's model.
    owner: str  # That of the innermost module that makes all its calls.
    # If it is residual: the arguments of the `Bypass` that stands in for it.
    bypass: tuple[tuple[int, ...], int] | None = None
    axes: dict[str, dict[int, Spans]] = field(default_factory=dict)  # By a tensor's path.
    widths: list[str] = field(default_factory=list)  # The names of those that it depends on.
    # By a call's place: sizes in its arguments that follow a width, such as the number of heads.
    sizes: dict[int, list[Spans | None]] = field(default_factory=dict)

    def __repr__(self) -> str:
        return f"<block {self.name}>"

    @property
    def is_residual(self) -> bool:
        return self.bypass is not None

    def module(
        self, parts: Mapping[str, Any] | None = None, widths: Mapping[str, int] | None = None
    ) -> fx.GraphModule:
        """A module that runs on the parts themselves, not on copies."""
        graph = fx.Graph()
        nodes: list[fx.Node] = []
        for place, (kind, target, *given) in enumerate(self.calls):
            args, kwargs = fx.node.map_aggregate(
                tuple(given), lambda x: nodes[x.place] if isinstance(x, Result) else x
            )
            if widths is not None and place in self.sizes:
                args = _with_sizes(graph, target, args, self.sizes[place], widths)
            name = "own_self" if target == "self" else None  # fx would overwrite its `self`.
            nodes.append(graph.create_node(kind, target, tuple(args), dict(kwargs), name))
        return fx.GraphModule(dict(self.parts if parts is None else parts), graph, "Block")

    @property
    def description(self) -> list[Any]:
        """All that decides what it computes, in the terms of the user's model."""
        calls = fx.node.map_aggregate(
            tuple(self.calls), lambda x: ("result", x.place) if isinstance(x, Result) else x
        )
        layers = {k: layer_settings(x) for k, x in self.parts.items() if isinstance(x, nn.Module)}
        tensors = [(path, x.detach(), x.requires_grad) for path, x in self._all_tensors()]
        return [self.name, self.axes, self.sizes, list(map(described, calls)), layers, tensors]

    def tensors(self) -> dict[str, Tensor]:
        return {path: tensor for path, _, tensor in slots(self.module())}

    def source(self, path: str) -> str:
        """What the user's model calls the tensor at that path."""
        part = max((p for p in self.parts if f"{path}.".startswith(f"{p}.")), key=len)
        return self.sources[part] + path.removeprefix(part)

    def copied_parts(self, memo: dict[int, Any]) -> dict[str, nn.Module | Tensor]:
        holder = nn.Module()
        holder.layers = nn.ModuleList(x for x in self.parts.values() if isinstance(x, nn.Module))
        vars(holder)["parts"] = self.parts
        parts: dict[str, nn.Module | Tensor] = vars(copy_module(holder, memo))["parts"]
        return parts

    def resized(self, **widths: int) -> nn.Module:
        """A copy with the leading channels of each span. A new class count resets the head."""
        if not torch.zeros(()).is_meta:
            collect_if_grown()
        copies: dict[int, Any] = {}
        renewed = set()
        scattered: dict[str, Scattered] = {}
        for path, tensor in self._all_tensors():
            shape, is_new = list(tensor.shape), False
            for axis, spans in self.axes.get(path, {}).items():
                shape[axis] = sum(span_sizes(spans, widths))
                is_new = is_new or (spans[0][0] == CLASSES and shape[axis] != tensor.shape[axis])
                if len(spans) > 1:
                    entry = axis, tensor.shape[axis], kept_runs(spans, widths)
                    scattered[path] = *scattered.get(path, ()), entry
            kept = torch.zeros(shape, dtype=tensor.dtype)  # On the meta device when only counting.
            if is_new:
                renewed.add(path.rpartition(".")[0])
            elif not kept.is_meta:
                kept.copy_(gathered(tensor.detach(), scattered.get(path, ()), shape))
            is_parameter = isinstance(tensor, nn.Parameter)
            # A new head is trained, also in place of a frozen one.
            copy_ = nn.Parameter(kept, tensor.requires_grad or is_new) if is_parameter else kept
            copies.setdefault(id(tensor), copy_)
        parts = self.copied_parts(copies)
        layers = {name: part for name, part in parts.items() if isinstance(part, nn.Module)}
        for name, part in layers.items():
            for path, layer in part.named_modules(prefix=name):
                recompute_weights(layer)
                update_sizes(layer)
                if path in renewed and hasattr(layer, "reset_parameters"):
                    _reinitialise(layer)
        module = self.module(parts, widths)
        for path, tensor in self._all_tensors():
            corrections = self._corrections(path, tensor, widths)
            if corrections or path in scattered:
                declare(module, path, scattered.get(path, ()), corrections)
        return module.train()

    def _corrections(self, path: str, tensor: Tensor, widths: Mapping[str, int]) -> Corrections:
        """All that a refit may have made. A bias follows the widths that its layer reads."""
        if tensor.ndim == 1:
            return tuple((correction_name("", *width), None, 0) for width in widths.items())
        found = []
        for axis, spans in self.axes.get(path, {}).items():
            starts = itertools.accumulate(span_sizes(spans, widths), initial=0)
            for place, ((name, *_), start) in enumerate(zip(spans, starts, strict=False)):
                if name and name in widths:
                    ending = correction_name("", name, widths[name], (axis, place))
                    found.append((ending, axis, start))
        return tuple(found)

    def _all_tensors(self) -> list[tuple[str, Tensor]]:
        found: list[tuple[str, Tensor]] = []
        for name, part in self.parts.items():
            if isinstance(part, Tensor):
                found.append((name, part))
            else:
                found += [*part.named_parameters(name), *part.named_buffers(name)]
        return found


class Bypass(nn.Module):
    """Stands in for a skipped block: it hands on some of its `count` inputs."""

    def __init__(self, places: tuple[int, ...], count: int) -> None:
        super().__init__()
        self.places, self.count = places, count

    def forward(self, given: Any) -> Any:
        picked = tuple(given[place] if self.count > 1 else given for place in self.places)
        return picked if len(picked) > 1 else picked[0]


def _with_sizes(
    graph: fx.Graph, target: Any, args: Any, sizes: list[Spans | None], widths: Mapping[str, int]
) -> tuple[Any, ...]:
    """The arguments of a reshape or split, with those sizes put in. Empty spans stand for -1."""
    kept = args[:2] if getattr(target, "__name__", target) == "unflatten" else args[:1]
    given, rest = args[len(kept) :], ()
    if getattr(target, "__name__", target) == "split":
        given, rest = [None] * len(sizes), args[2:]
    elif len(given) == 1 and isinstance(given[0], tuple | list):
        given = given[0]
    elif len(given) < len(sizes):  # One node gives the whole shape.
        given = [graph.call_function(operator.getitem, (*given, i)) for i in range(len(sizes))]
    new = [
        old if spans is None else sum(span_sizes(spans, widths)) or -1
        for old, spans in zip(given, sizes, strict=True)
    ]
    return *kept, new, *rest


def _reinitialise(layer: Any) -> None:
    layer.reset_parameters()
    for name in ("weight", "bias"):
        if f"{name}_mask" in layer._buffers:  # The old head's mask says nothing of the new one.
            getattr(layer, f"{name}_orig").detach().copy_(getattr(layer, name))
            getattr(layer, f"{name}_mask").fill_(1)


def update_sizes(layer: Any) -> None:
    """Bring a layer's settings in line with its tensors."""
    if isinstance(layer, nn.modules.batchnorm._NormBase) and layer.running_mean is not None:
        layer.num_features = len(layer.running_mean)
    if (weight := layer._parameters.get("weight", layer._buffers.get("weight_mask"))) is None:
        return
    if isinstance(layer, nn.modules.conv._ConvNd):
        first = layer.in_channels if layer.transposed else layer.out_channels
        if layer.groups > 1:  # Whole groups go, and the others keep their width.
            layer.groups = layer.groups * len(weight) // first
        sizes = len(weight), weight.shape[1] * layer.groups
        layer.out_channels, layer.in_channels = sizes[::-1] if layer.transposed else sizes
    elif isinstance(layer, nn.Linear):
        layer.out_features, layer.in_features = weight.shape
    elif isinstance(layer, nn.GroupNorm):
        layer.num_groups = max(1, layer.num_groups * len(weight) // layer.num_channels)
        layer.num_channels = len(weight)
    elif isinstance(layer, nn.modules.batchnorm._NormBase):
        layer.num_features = len(weight)
    elif isinstance(layer, nn.PReLU):
        layer.num_parameters = len(weight)
    elif isinstance(getattr(layer, "normalized_shape", None), tuple):
        layer.normalized_shape = tuple(weight.shape)

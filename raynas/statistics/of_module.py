"""The statistics of a torch module, from watching it run."""

import inspect
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils.weak import WeakTensorKeyDictionary

from raynas.errors import InputError
from raynas.input_limits import checked_shape
from raynas.networks.batch import parameter_names, tensors_in
from raynas.networks.macs import Counts, MacCounter, short_name
from raynas.statistics import arrays, fields, torch_fields
from raynas.statistics.arrays import Arrays
from raynas.statistics.records import Layer, Statistics, Values, unique

BATCH = 16

# These make no new values either, though torch does not call them views.
_VIEWS = ("unsafe_view", "unsafe_split", "as_strided", "squeeze", "unsqueeze", "transpose", "t")


def measure(network: nn.Module, inputs: Arrays, is_real: bool, counts: Counts) -> Statistics:
    """The network is left unchanged, except that lazy layers get their shapes."""
    modes = [(layer, layer.training) for layer in network.modules()]
    try:
        for layer, _ in modes:  # An exported program refuses `eval()`.
            layer.training = False
        one = next(arrays.batches(inputs, 1))
        checked_shape([sum(array.size for array in one.values())])
        first = _Recorder(network, counts, with_values=False)
        layers = first.record(one)
        by_name = {layer.name: layer for layer in layers}
        if is_real:
            for batch in arrays.batches(inputs, BATCH):
                for seen in _Recorder(network, counts, with_values=True).record(batch):
                    kept = by_name[seen.name].outputs if seen.name in by_name else []
                    for values, more in zip(kept, seen.outputs, strict=False):
                        values.merge(more.seen, more.mean, more.squares)
    finally:
        for layer, training in modes:
            layer.training = training
    parameters = {
        name: _values(tensor, True)
        for name, tensor in network.named_parameters()  # A tied one comes once.
        if not nn.parameter.is_lazy(tensor)
    }
    return Statistics(first.inputs, parameters, layers)


def _first_layer(network: nn.Module) -> nn.Module | None:
    leaves = (layer for layer in network.modules() if not list(layer.children()))
    return next((layer for layer in leaves if list(layer.parameters())), None)


def usual_shape(network: nn.Module) -> tuple[int, ...] | None:
    """The shape of one input that the first layer suggests."""
    first = _first_layer(network)
    if isinstance(first, nn.Conv2d) and first.in_channels:
        return first.in_channels, 224, 224
    return (first.in_features,) if isinstance(first, nn.Linear) and first.in_features else None


def blank_input(network: nn.Module, shape: Sequence[int] | None) -> Arrays:
    shape = usual_shape(network) if shape is None else shape
    if shape is None:
        raise InputError("give the shape of one input, as in --shape 3,224,224, or a real --input")
    takes_tokens = isinstance(_first_layer(network), nn.Embedding | nn.EmbeddingBag)
    return {"arr_0": np.zeros((1, *shape), np.int64 if takes_tokens else np.float32)}


def _values(tensor: Tensor, with_values: bool) -> Values:
    shape = None if tensor.is_nested else tuple(tensor.shape)
    values = Values(str(tensor.dtype).removeprefix("torch."), shape, 8 * tensor.element_size())
    if with_values and shape is not None and not (tensor.is_meta or tensor.is_complex()):
        dense = tensor.dequantize() if tensor.is_quantized else tensor.detach().to_dense()
        values.observe(dense.float().cpu().numpy())
    return values


@dataclass
class _Call:
    """A layer that is running."""

    name: str
    start: int  # How many rows there were, and how many MACs, when it began.
    macs: int
    has_calls: bool = False


class _Recorder(MacCounter):
    """Makes a row of each operation, and folds those of a layer that calls no other into one."""

    def __init__(self, network: nn.Module, counts: Counts, with_values: bool) -> None:
        super().__init__(counts)
        self._network, self._with_values = network, with_values
        self._names = {id(layer): name for name, layer in network.named_modules()}
        self._calls = [_Call("", 0, 0)]
        self._rows: list[Layer] = []
        self._reads: list[set[int]] = []  # For each row, the rows that it reads.
        self._folded: dict[int, int] = {}  # The row that an operation's row became part of.
        self._sources = WeakTensorKeyDictionary()  # For each tensor, the rows that it comes from.
        self._fields = WeakTensorKeyDictionary()
        self.inputs: dict[str, tuple[int, ...]] = {}

    def record(self, given: Arrays) -> list[Layer]:
        tensors = self._tensors(given)
        by_keyword = set(tensors) <= {
            *inspect.signature(self._network.forward).parameters,
            *parameter_names(self._network),
        }
        for place, (key, tensor) in enumerate(tensors.items()):
            name = key if by_keyword else f"input{place + 1 if place else ''}"
            self.inputs[name] = tuple(tensor.shape)
            self._add(Layer(name, "Input", [], []), set(), [tensor])
            if tensor.ndim > 2 and not (self._fields or self._with_values):
                self._fields[tensor] = fields.of_input(tuple(tensor.shape))
        args, kwargs = ((), tensors) if by_keyword else (tensors.values(), {})
        try:
            with torch.random.fork_rng(devices=[]):
                self.run(self._network, *args, **kwargs)
        except InputError:
            raise
        except Exception as error:
            shapes = " and ".join(str(list(shape)) for shape in self.inputs.values())
            where = f"in {self._calls[-1].name}, " if self._calls[-1].name else ""
            raise InputError(
                f"the network cannot take an input of shape {shapes} (the batch comes first, then "
                f"any channels): {where}{type(error).__name__}: {error}"
            ) from error
        return self._layers()

    def _tensors(self, given: Arrays) -> dict[str, Tensor]:
        """On the network's device and in its type. Pixels are floats, and tokens integers."""
        network = self._network
        like = next((p for p in network.parameters() if p.is_floating_point()), torch.empty(0))
        has_tokens = any(isinstance(m, nn.Embedding | nn.EmbeddingBag) for m in network.modules())
        tensors = {}
        for name, array in given.items():
            kind = array.dtype.kind
            whole = kind in "iu" and (has_tokens or (len(given) > 1 and array.ndim < 3))
            native = np.array(array, bool if kind == "b" else np.int64 if whole else np.float64)
            dtype = None if whole or kind == "b" else like.dtype
            tensors[name] = torch.from_numpy(native).to(like.device, dtype).contiguous()
        return tensors

    def _layers(self) -> list[Layer]:
        kept = [place for place in range(len(self._rows)) if place not in self._folded]
        taken: Counter[str] = Counter()
        for place in kept:
            self._rows[place].name = unique(self._rows[place].name, taken)
        for place in kept:
            reads = {self._final(other) for other in self._reads[place]} - {place}
            self._rows[place].reads = [self._rows[other].name for other in sorted(reads)]
        return [self._rows[place] for place in kept[len(self.inputs) :]]

    def _final(self, place: int) -> int:
        while place in self._folded:
            place = self._folded[place]
        return place

    def _add(self, layer: Layer, reads: set[int], outputs: list[Tensor]) -> None:
        layer.outputs = [_values(tensor, self._with_values) for tensor in outputs]
        for tensor in outputs:
            self._sources[tensor] = {len(self._rows)}
        self._rows.append(layer.with_field(self._fields.get(outputs[0]) if outputs else None))
        self._reads.append(reads)

    def _sources_of(self, tensors: list[Tensor]) -> set[int]:
        return {place for tensor in tensors for place in self._sources.get(tensor, ())}

    def _shapes(self, tensors: list[Tensor]) -> list[Any]:
        """Weights are not inputs."""
        return [_values(tensor, False).shape for tensor in tensors if self._sources.get(tensor)]

    def watches(self, layer: nn.Module) -> bool:
        return True

    def enter(self, layer: nn.Module, args: Any) -> None:
        super().enter(layer, args)
        self._calls[-1].has_calls = True
        self._calls.append(_Call(self._names[id(layer)], len(self._rows), self.macs))

    def leave(self, layer: nn.Module, args: Any, kwargs: Any, outputs: Any) -> None:
        super().leave(layer, args, kwargs, outputs)
        call, kind = self._calls.pop(), type(layer).__name__
        inside = [p for p in range(call.start, len(self._rows)) if p not in self._folded]
        # A whole network that is written with functions is better shown by its operations.
        is_torchs = type(layer).__module__.startswith("torch.nn")
        is_leaf = not call.has_calls and (call.name or is_torchs)
        if not (self.count_of(layer) or (is_leaf and inside)):
            return
        inputs = tensors_in((args, kwargs))
        row = Layer(call.name or kind, kind, self._shapes(inputs), [], self.macs - call.macs)
        row.uncounted = [name for place in inside for name in self._rows[place].uncounted]
        reads = self._sources_of(inputs).union(*(self._reads[place] for place in inside))
        self._folded |= dict.fromkeys(inside, len(self._rows))
        with _disable_current_modes():
            self._add(row, reads, tensors_in(outputs))

    def ran(self, operation: Any, args: Any, kwargs: Any, outputs: Any, macs: int | None) -> None:
        super().ran(operation, args, kwargs, outputs, macs)
        name = short_name(operation)
        inputs, results = tensors_in((args, kwargs)), tensors_in(outputs)
        reads, shapes = self._sources_of(inputs), self._shapes(inputs)
        found = torch_fields.follow(operation, args, kwargs, results, self._fields.get)
        written: list[Any] = [
            x for x in results if x._base is not None and any(x is y for y in inputs)
        ]
        for tensor, field in zip(results, found, strict=True):
            if field is not None:
                self._fields[tensor] = field
        is_view = getattr(operation, "is_view", False) or name in _VIEWS
        if macs == 0 and (is_view or not (reads and results)):
            for tensor in results:
                self._sources[tensor] = reads
            return
        path = ".".join(filter(None, [self._calls[-1].name, name]))
        row = Layer(path, name, shapes, [], macs or 0, [name] if macs is None else [])
        # Further outputs of a norm or a pool are only saved for the backward pass.
        has_extras = name.startswith(("native_", "max_pool", "scaled_dot_product"))
        self._add(row, reads, results[:1] if has_extras else results)
        for tensor in results[1:]:
            self._sources[tensor] = self._sources[results[0]]
        for view in written:  # As in `out[:, :3] = x`, which changes `out` too.
            self._sources[view._base] = self._sources_of([view, view._base])
            if any(self._fields.get(x) is not None for x in inputs[1:]):
                self._fields[view._base] = fields.LOST

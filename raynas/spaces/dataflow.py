"""The operations of one stage and how they are wired, recorded while it runs on meta tensors."""

import functools
import re
from collections import Counter
from collections.abc import Hashable, Sequence
from typing import Any

from torch import Tensor, nn

from raynas.networks.macs import MacCounter
from raynas.spaces.meta_device import MetaDeviceMode
from raynas.spaces.structure import SUM, ZEROS, Flow, Operation

_ZEROS = re.compile("(new_)?zeros(_like)?|zero")
_SHAPE_ONLY = re.compile(".*_like|new_.*")
# On zeros, these give zeros or a learnt constant.
_KEEPS_ZEROS = re.compile(".*(conv|linear|norm|pool|elu|silu|tanh|dropout|mul|cat|getitem).*")


class FlowRecorder(MetaDeviceMode):
    """Follows tensors through torch's functions. Weights count as settings of their operation."""

    def __init__(self, module: nn.Module, inputs: Sequence[Any], counter: MacCounter) -> None:
        super().__init__()
        self._inputs, self._counter = len(inputs), counter
        self._weights = {id(x) for x in (*module.parameters(), *module.buffers())}
        self._places = {id(x): place for place, x in enumerate(inputs)}
        self._operations: list[Operation] = []
        self._alive: list[Any] = []  # So that no id is given out twice.
        self._has_lost_track = False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        before = self._counter.macs
        result = super().__torch_function__(func, types, args, kwargs)
        name = getattr(func, "__name__", "")
        made = _tensors(result)
        is_changed = name == "__setitem__" or any(x is args[0] for x in made if args)
        # A change through a view also changes tensors that this call does not name.
        if is_changed and name.endswith("_") and getattr(args[0], "_base", None) is not None:
            self._has_lost_track = True
        if made := made or ([args[0]] if is_changed else []):
            self._alive += made
            self._add(name.strip("_"), args, kwargs or {}, made, self._counter.macs - before)
            if kwargs and kwargs.get("inplace"):
                self._places[id(args[0])] = self._places[id(made[0])]
        return result

    def _add(self, name: str, args: Any, kwargs: Any, made: list[Tensor], macs: int) -> None:
        tensors = [] if _SHAPE_ONLY.fullmatch(name) else _tensors([args, list(kwargs.values())])
        given = [x for x in tensors if id(x) not in self._weights]
        self._has_lost_track |= any(id(x) not in self._places for x in given)
        reads = tuple(self._places.get(id(x), 0) for x in given)
        is_factor_0 = name in ("mul", "rmul") and any(
            type(x) in (int, float) and not x for x in args
        )
        is_sum = name in ("add", "iadd", "radd") and not kwargs
        if _ZEROS.fullmatch(name) or is_factor_0:
            operation = Operation(ZEROS, ())
        elif is_sum and len(given) == 2 and given[0].shape == given[1].shape:
            operation = Operation(SUM, reads, keeps_zeros=True)
        elif is_sum and len(given) == 1 and any(type(x) is int and not x for x in args):
            operation = Operation(SUM, reads, keeps_zeros=True)  # As Python's `sum` starts.
        else:
            settings = sorted(item for item in kwargs.items() if item[0] != "inplace")
            label = hash((name, _settings([args, settings, made])))
            operation = Operation(label, reads, bool(_KEEPS_ZEROS.fullmatch(name)), macs)
            operation = _described(operation, name, tensors)
        first = self._inputs + len(self._operations)
        self._operations.append(operation)
        for index, tensor in enumerate(made):
            self._places[id(tensor)] = first + index
            if index:
                self._operations.append(Operation(hash(("output", index)), (first,)))

    def flow(self, outputs: Sequence[Any], recipe: Hashable, reads_values: bool) -> Flow:
        """A stage that cannot be followed, such as compiled code, counts as one operation."""
        macs, is_whole = self._counter.macs, all(id(x) in self._places for x in outputs)
        is_counted = sum(operation.macs for operation in self._operations) == macs
        if is_whole and is_counted and not (reads_values or self._has_lost_track):
            return _merged(self._inputs, self._operations, [self._places[id(x)] for x in outputs])
        whole = Operation(hash(recipe), tuple(range(self._inputs)), False, macs, min(macs, 1))
        return Flow((whole,), (self._inputs,) * len(outputs))


def _tensors(value: Any) -> list[Tensor]:
    if isinstance(value, list | tuple):
        return [tensor for item in value for tensor in _tensors(item)]
    return [value] if isinstance(value, Tensor) else []


def _settings(value: Any) -> Hashable:
    if isinstance(value, list | tuple):
        return tuple(map(_settings, value))
    return tuple(value.shape) if isinstance(value, Tensor) else repr(value)


def _described(operation: Operation, name: str, tensors: list[Tensor]) -> Operation:
    if "pool" in name and "adaptive" not in name:
        return operation._replace(poolings=1)
    if not (operation.macs and tensors and tensors[0].ndim):
        return operation
    if name.startswith("conv"):
        x, weight = tensors[:2]
        field = (max(weight.shape[2:]) - 1) / x.shape[-1]
        return operation._replace(layers=1, field=field, width=x.shape[1])
    return operation._replace(layers=1, width=tensors[0].shape[-1])


def _merged(inputs: int, operations: list[Operation], outputs: list[int]) -> Flow:
    """Each chain becomes one operation, which makes a network's graph several times smaller."""
    readers = Counter([*outputs, *(place for x in operations for place in x.reads)])
    places, merged = list(range(inputs)), list[Operation]()
    for operation in operations:
        reads = tuple(places[place] for place in operation.reads)
        follows = len(reads) == 1 and reads[0] >= inputs and readers[operation.reads[0]] == 1
        if follows and {merged[reads[0] - inputs].label, operation.label}.isdisjoint((SUM, ZEROS)):
            merged[reads[0] - inputs] = _chained(merged[reads[0] - inputs], operation)
            places.append(reads[0])
        else:
            places.append(inputs + len(merged))
            merged.append(operation._replace(reads=reads))
    return _shared(Flow(tuple(merged), tuple(places[place] for place in outputs)))


def _chained(first: Operation, then: Operation) -> Operation:
    widths = first.narrowest, then.width if first.layers else 0
    return Operation(
        hash((first.label, then.label)),
        first.reads,
        first.keeps_zeros and then.keeps_zeros,
        first.macs + then.macs,
        first.layers + then.layers,
        first.poolings + then.poolings,
        first.field + then.field,
        first.width or then.width,
        min(filter(None, widths), default=0),
    )


@functools.lru_cache(10_000)
def _shared(flow: Flow) -> Flow:
    """Equal flows become one object, to save memory."""
    return flow

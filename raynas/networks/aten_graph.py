"""A network as plain data: the list of torch operators that one call of it runs.

`torch.export` gives the same in seconds for each network, and its files hold pickles. This takes
a few forward passes. The network is recorded at two batch sizes, and a whole number that differs
between them, as in `x.view(len(x), -1)`, is stored as a linear function of the batch size.
The same is done for the inputs' length, where that varies.
"""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode

from raynas.errors import InputError
from raynas.networks.batch import Inputs, InputSpec, call, tensors_in
from raynas.networks.macs import without_fused_attention
from raynas.networks.outputs import Outputs, top_level

Graph = dict[str, Any]  # `nodes`, each [operator, arguments, keywords], and `output` by `keys`.

FIRST_BATCH = 2
_SETTINGS = (torch.dtype, torch.layout, torch.memory_format)


class Unrecordable(Exception):
    """What the network runs depends on the values of its input."""


def record(network: nn.Module, spec: InputSpec) -> tuple[Graph, dict[str, Tensor]]:
    """The graph, and the tensors that it reads beside those of the `state_dict`."""
    constants: dict[str, Tensor] = {}

    def at_batch(inputs: Inputs) -> Graph:
        recorder = _Recorder(network, inputs)
        # In inference mode, operators such as `linear` arrive whole.
        with without_fused_attention(), torch.inference_mode(), recorder:
            outputs = call(network, inputs)
        constants.update(recorder.constants)
        tensors = top_level(outputs)
        keys = None if isinstance(outputs, Tensor) else list(tensors)
        return {
            "nodes": recorder.nodes,
            "output": recorder.encoded([*tensors.values()]),
            "keys": keys,
        }

    def at_length(spec: InputSpec) -> Graph:
        fewer, more = (at_batch(spec.made_up(size)) for size in (FIRST_BATCH, FIRST_BATCH + 1))
        return _generalised(fewer, more, "batch", FIRST_BATCH)

    if spec.length is None:
        return at_length(spec), constants
    if len({x.length for x in spec if x.length}) > 1:
        raise Unrecordable("its inputs have several lengths")
    first = max(spec.length - 1, 2)
    shorter, longer = (at_length(spec.at_length(length)) for length in (first, first + 1))
    return _generalised(shorter, longer, "length", first), constants


class _Recorder(TorchDispatchMode):
    def __init__(self, network: nn.Module, given: Inputs) -> None:
        super().__init__()
        self.nodes: list[list[Any]] = []
        self.constants: dict[str, Tensor] = {}
        # By id. Each entry holds its tensor, or the id would be reused.
        self._sources: dict[int, tuple[Any, Tensor]] = {
            id(tensor): ({"input": place}, tensor) for place, tensor in enumerate(tensors_in(given))
        }
        for name, tensor in network.state_dict(keep_vars=True).items():
            self._sources.setdefault(id(tensor), ({"tensor": name}, tensor))

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        keywords = {name: self.encoded(value) for name, value in (kwargs or {}).items()}
        node = [str(op), self.encoded(args), keywords]
        result = op(*args, **(kwargs or {}))
        for place, output in enumerate(result if isinstance(result, tuple | list) else [result]):
            if op.namespace != "aten" or not isinstance(output, Tensor | None):
                raise Unrecordable(str(op))
            if output is not None:
                self._sources[id(output)] = {"node": [len(self.nodes), place]}, output
        self.nodes.append(node)
        return result

    def encoded(self, value: Any) -> Any:
        if isinstance(value, Tensor):
            if id(value) not in self._sources:
                name = f"constant/{len(self.constants)}"
                self.constants[name] = value
                self._sources[id(value)] = {"tensor": name}, value
            return self._sources[id(value)][0]
        if isinstance(value, tuple | list):
            return [self.encoded(item) for item in value]
        if isinstance(value, _SETTINGS):
            return {"setting": str(value).removeprefix("torch.")}
        if isinstance(value, torch.device):
            return {"device": value.type}
        if isinstance(value, bool | int | float | str | None):
            return value
        raise Unrecordable(type(value).__name__)


def _generalised(first: Any, second: Any, size: str, at: int) -> Any:
    """One graph for all values of that size, from those where it is `at` and one more."""
    if first == second:
        return first
    if type(first) is type(second) is int:
        slope = second - first
        return {size: [slope, first - slope * at]}
    if type(first) is type(second) is list and len(first) == len(second):
        return [_generalised(*pair, size, at) for pair in zip(first, second, strict=True)]
    if type(first) is type(second) is dict and first.keys() == second.keys() != {"node"}:
        return {key: _generalised(first[key], second[key], size, at) for key in first}
    raise Unrecordable(f"its operators depend on the {size}")


class Recorded(nn.Module):
    """Runs a recorded graph. It is the network in `eval` mode, and cannot be trained."""

    def __init__(
        self, graph: Graph, tensors: Mapping[str, Tensor], spec: InputSpec, names: Sequence[str]
    ) -> None:
        super().__init__()
        self._graph, self._spec, self.input_names = graph, spec, list(names)
        self._names = {name: name.replace(".", "/") for name in _found(graph, "tensor")}
        for name, own in self._names.items():
            self.register_buffer(f"/{own}", tensors[name])
        self._last_use = {
            source[0]: index
            for index, node in enumerate([*graph["nodes"], graph["output"]])
            for source in _found(node, "node")
        }
        self.eval()

    def forward(self, *args: Tensor, **named: Tensor) -> Any:
        named |= zip(self.input_names, args, strict=False)
        inputs = [named[x.name] if x.name else args[at] for at, x in enumerate(self._spec)]
        varying = [tensor for tensor, x in zip(inputs, self._spec, strict=True) if x.length]
        results: dict[int, Any] = {}

        def decoded(value: Any) -> Any:
            match value:
                case list():
                    return [decoded(item) for item in value]
                case {"node": [index, place]}:
                    return results[index][place]
                case {"tensor": name}:
                    return getattr(self, f"/{self._names[name]}")
                case {"input": place}:
                    return inputs[place]
                case {"batch": [slope, offset]}:
                    return inputs[0].shape[0] * decoded(slope) + decoded(offset)
                case {"length": [slope, offset]}:
                    return varying[0].shape[1] * slope + offset
                case {"setting": name} if isinstance(getattr(torch, name), _SETTINGS):
                    return getattr(torch, name)
                case {"device": _}:
                    return inputs[0].device
            return value

        for index, (name, given, keywords) in enumerate(self._graph["nodes"]):
            keywords = {key: decoded(value) for key, value in keywords.items()}
            reads_sizes = any(_found(given, "batch")) or any(_found(given, "length"))
            result = _operator(name, reads_sizes)(*decoded(given), **keywords)
            results[index] = result if isinstance(result, tuple | list) else [result]
            for source in _found(self._graph["nodes"][index], "node"):
                if self._last_use[source[0]] == index:
                    results.pop(source[0], None)
        outputs, keys = decoded(self._graph["output"]), self._graph["keys"]
        if keys is None:
            return outputs[0]
        return Outputs(zip(keys, outputs, strict=True)) if type(keys[0]) is str else tuple(outputs)


def _operator(name: str, reads_sizes: bool) -> Any:
    _, packet, overload = name.split(".")
    if "file" in packet or packet == "save":
        raise InputError(f"a stored network holds {name}, which no network runs")
    function = getattr(Tensor, packet, None) or getattr(torch, packet, None)
    if function and reads_sizes and torch.jit.is_tracing():
        return function  # `torch.ops` would fix the size in the trace.
    return getattr(getattr(torch.ops.aten, packet), overload)


def _found(value: Any, key: str) -> Iterator[Any]:
    """All that stands under that key, at any depth."""
    if isinstance(value, dict) and value.keys() == {key}:
        yield value[key]
    elif isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _found(item, key)

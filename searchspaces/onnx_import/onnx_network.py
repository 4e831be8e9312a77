"""An ONNX graph as a torch module.

onnx2pytorch converts the rarer operators, one node at a time. Given a whole graph, it would freeze
the weights of layer norms, untie shared ones, and compute shapes as tensors, which torch cannot
export again with an open batch.
"""

import re
from collections import Counter
from typing import Any, NamedTuple

import numpy as np
import onnx
import torch
from onnx import NodeProto, helper, numpy_helper
from torch import Tensor, nn

from raynas.errors import InputError, listing
from raynas.networks.onnx_graph import Graph, attributes, every, operator
from raynas.system import extras
from searchspaces.onnx_import import onnx_operators
from searchspaces.onnx_import.onnx_operators import SMALL, as_tensor, on_host

# onnx2pytorch makes layers of these, for which it must see the weights.
_LAYERS = ("Conv", "ConvTranspose", "RNN", "GRU", "LSTM")


class _Step(NamedTuple):
    name: str  # Of its layer, if it has one.
    kind: str
    inputs: list[str]
    outputs: list[str]
    settings: dict[str, Any]


class _BatchNorm(nn.modules.batchnorm._BatchNorm):
    def _check_input_dim(self, input: Tensor) -> None:
        pass  # ONNX has one operator for any rank.


class OnnxNetwork(nn.Module):
    """Runs an ONNX graph node by node in torch, with its weights as trainable parameters."""

    def __init__(self, graph: Graph, batch: int | None) -> None:
        super().__init__()
        self.layers, self.weights, self.constants = nn.ModuleDict(), nn.ParameterDict(), nn.Module()
        self.only_batch: int | None = None  # Set if the graph must be run on that many at a time.
        self._inputs = [value.name for value in graph.inputs]
        builder = _Builder(graph, self)
        self._small, self._batch = builder.small, batch
        unknown = sorted({operator(x) for x in every(graph.nodes) if "." in operator(x)})
        if unknown:
            raise InputError(f"{graph.path} has operators that torch lacks: {listing(unknown)}")
        self._steps = [builder.step(node) for node in graph.nodes]
        self._outputs = [builder.stored(name) for name in graph.outputs]
        # Without gradients, a tensor can go once its last reader has run.
        last = {name: place for place, step in enumerate(self._steps) for name in step.inputs}
        self._spent: list[list[str]] = [[] for _ in self._steps]
        for name in last.keys() - {"", *self._outputs}:
            self._spent[last[name]].append(name)

    def forward(self, x: Tensor, *others: Tensor) -> Any:
        inputs = [x, *others]
        if len(inputs) != len(self._inputs):
            raise TypeError(f"this network takes {listing(self._inputs)}, not {len(inputs)} inputs")
        if (size := self.only_batch) and (count := x.shape[0]) != size:
            picks = (torch.arange(start, start + size) % count for start in range(0, count, size))
            parts = [self._run([y[pick] if y.ndim else y for y in inputs]) for pick in picks]
            outputs = [torch.cat(part)[:count] for part in zip(*parts, strict=True)]
        else:
            outputs = self._run(inputs)
        return outputs[0] if len(outputs) == 1 else tuple(outputs)

    def _run(self, inputs: list[Tensor]) -> list[Tensor]:
        values: dict[str, Any] = {"": None, **self._small}
        values |= {f"weights.{name}": tensor for name, tensor in self.weights.items()}
        values |= dict(self.constants.named_buffers("constants"))
        values |= dict(zip(self._inputs, inputs, strict=True))
        device = inputs[0].device
        context = {"device": device, "batch": None if self.only_batch else self._batch}
        for step, spent in zip(self._steps, self._spent, strict=True):
            given = [values[name] for name in step.inputs]
            try:
                if step.name in self.layers:
                    made = self.layers[step.name](*(as_tensor(x, device) for x in given))
                else:
                    made = onnx_operators.apply(step.kind, given, step.settings | context)
            except Exception as error:
                error.add_note(f"in its {step.kind} node {step.name}")
                raise
            is_several = len(step.outputs) > 1 or isinstance(made, tuple)
            values |= dict(zip(step.outputs, made if is_several else [made], strict=False))
            values[""] = None
            for name in spent:
                del values[name]
        return [as_tensor(values[name], device) for name in self._outputs]


class _Builder:
    """Turns nodes into steps, and adds the layers and weights that they need to the network."""

    def __init__(self, graph: Graph, network: OnnxNetwork) -> None:
        self._graph, self._network = graph, network
        self._taken: Counter[str] = Counter()
        self._parameters: dict[tuple[str, str], nn.Parameter] = {}
        self._keys: dict[Any, str] = {}
        self.small: dict[str, np.ndarray] = {}  # The constants that stay on the host.

    def _name(self, text: str) -> str:
        """A new name that torch takes for an attribute."""
        name = re.sub(r"\W+", "_", text).strip("_") or "tensor"
        self._taken[name] += 1
        is_free = self._taken[name] == 1 and not hasattr(self._network.weights, name)
        return name if is_free else self._name(f"{name}_{self._taken[name]}")

    def _parameter(self, node: NodeProto, place: int) -> nn.Parameter:
        """A matrix that two nodes read is tied, with its bias.

        Other vectors are not: exporters merge those that happen to be equal, as before training.
        """
        stored = self._graph.stored
        matrices = (x for x in node.input if x in stored and _is_matrix(stored[x].dims))
        key = node.input[place], next(matrices, f"{node.output[0]}:{place}")
        if key not in self._parameters:
            self._parameters[key] = nn.Parameter(torch.tensor(self._graph.array(key[0])))
        return self._parameters[key]

    def _is_trained(self, node: NodeProto, place: int) -> bool:
        graph, name = self._graph, node.input[place]
        is_parameter = name in graph.parameters and graph.is_parameter(node, place)
        return is_parameter and graph.array(name).dtype.kind == "f"

    def _input(self, node: NodeProto, place: int) -> str:
        """The key under which the running network finds it."""
        if not self._is_trained(node, place):
            return self.stored(node.input[place])
        parameter = self._parameter(node, place)
        if id(parameter) not in self._keys:
            name = self._name(node.input[place])
            self._network.weights[name], self._keys[id(parameter)] = parameter, f"weights.{name}"
        return self._keys[id(parameter)]

    def stored(self, name: str) -> str:
        if name in self._graph.stored and name not in self._keys:
            array = self._graph.array(name)
            if array.size <= SMALL:
                self.small[name], self._keys[name] = on_host(array), name
            else:
                key = self._name(name)
                self._network.constants.register_buffer(key, torch.tensor(array))
                self._keys[name] = f"constants.{key}"
        return self._keys.get(name, name)

    def step(self, node: NodeProto) -> _Step:
        kind, settings = node.op_type, attributes(node)
        name, outputs = self._name(node.name or kind), list(node.output)
        if layer := self._layer(node, settings):
            self._network.layers[name] = layer
            return _Step(name, kind, [self._input(node, 0)], outputs[:1], {})
        settings |= {"opset": self._graph.opsets[""], "outputs": len(outputs)}
        if onnx_operators.covers(kind, settings):
            if kind == "ConstantOfShape" and "value" in settings:
                settings["value"] = numpy_helper.to_array(settings["value"])
            inputs = [self._input(node, place) for place in range(len(node.input))]
            return _Step(name, kind, inputs, outputs, settings)
        self._network.layers[name], inputs = self._converted(node)
        return _Step(name, kind, inputs, list(filter(None, outputs)), {})

    def _layer(self, node: NodeProto, settings: dict[str, Any]) -> nn.Module | None:
        """The usual layers as torch's own, which calibration and pruning look for."""
        kind, places = node.op_type, [p for p, name in enumerate(node.input) if p and name]
        if kind not in ("Conv", "Gemm", "BatchNormalization"):
            return None
        if not all(node.input[p] in self._graph.stored for p in places):
            return None
        shapes = [tuple(self._graph.stored[node.input[p]].dims) for p in places]
        layer: Any
        if kind == "BatchNormalization":
            momentum = 1 - settings.get("momentum", 0.9)
            layer = _BatchNorm(shapes[0][0], settings.get("epsilon", 1e-5), momentum)
            statistics = (torch.tensor(self._graph.array(name)) for name in node.input[3:])
            layer.running_mean, layer.running_var = statistics
        elif kind == "Gemm":
            usual = {"alpha": 1, "beta": 1, "transA": 0} | settings
            if usual != {"alpha": 1, "beta": 1, "transA": 0, "transB": 1}:
                return None
            if shapes[1:] not in ([], [shapes[0][:1]]):
                return None
            layer = nn.Linear(shapes[0][1], shapes[0][0], False, device="meta")
        else:
            (w_out, w_in, *kernel), groups = shapes[0], settings.get("group", 1)
            window = onnx_operators.window(settings, len(kernel))
            if window is None:
                return None
            make = getattr(nn, f"Conv{len(kernel)}d")
            layer = make(w_in * groups, w_out, kernel, *window, groups, False, device="meta")
        for key, place in zip(("weight", "bias"), places, strict=False):
            setattr(layer, key, self._parameter(node, place))
        return layer

    def _converted(self, node: NodeProto) -> tuple[nn.Module, list[str]]:
        extras.require("onnx2pytorch", "an operator of this file")
        from onnx2pytorch import ConvertModel

        graph, alone = self._graph, onnx.NodeProto()
        alone.CopyFrom(node)
        weights, inputs = [], {}
        for place, name in enumerate(node.input):
            alone.input[place] = key = name and f"input{place}"
            is_state = node.op_type in ("RNN", "GRU", "LSTM") and place > 4
            if name in graph.stored and place and node.op_type in _LAYERS and not is_state:
                weights.append(numpy_helper.from_array(graph.array(name), key))
            elif name:
                inputs[key] = self._input(node, place)
        alone.output[:] = [name and f"output{place}" for place, name in enumerate(node.output)]
        outer = {x for other in graph.nodes for x in other.output} | {x.name for x in graph.inputs}
        for inner in every([node])[1:]:  # A branch or a loop may read what is around it.
            inputs |= {
                x: self.stored(x) for x in inner.input if x and (x in outer or x in graph.stored)
            }
        reads, makes = (
            [onnx.ValueInfoProto(name=x) for x in names if x] for names in (inputs, alone.output)
        )
        model = helper.make_model(
            helper.make_graph([alone], "node", reads, makes, weights),
            opset_imports=[helper.make_opsetid("", graph.opsets[""])],
        )
        try:
            layer = ConvertModel(model)
        except Exception as error:
            raise InputError(
                f"{graph.path}: its {node.op_type} node {node.name or node.output[0]} has no "
                f"counterpart in torch: {error}"
            ) from error
        # Its layers have their own copies of the weights, so these need not be saved.
        layer._non_persistent_buffers_set.update(layer._buffers)
        return layer, list(inputs.values())


def _is_matrix(dims: Any) -> bool:
    return sum(size > 1 for size in dims) > 1

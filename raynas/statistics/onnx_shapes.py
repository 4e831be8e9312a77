"""The shape of every tensor in an ONNX graph, without running it.

ONNX's own pass stops where a shape is computed, as by Shape, Gather and Concat before a Reshape.
Here it goes a node at a time, and such small tensors are evaluated on the way.
"""

import contextlib
import math
from collections.abc import Mapping

import numpy as np
import onnx
from onnx import NodeProto, TypeProto, helper, numpy_helper
from onnx.reference import ReferenceEvaluator

from raynas.errors import InputError
from raynas.networks.onnx_graph import Graph, attributes, dims_of, every, operator, size_of
from raynas.statistics.fields import Shape

SMALL = 64  # The most elements of a tensor that is evaluated.


class Shapes:
    """The type and shape of each tensor for those input shapes, and the values of small ones."""

    def __init__(self, graph: Graph, inputs: Mapping[str, Shape]) -> None:
        self._graph = graph
        self._opsets = graph.opsets
        self._types: dict[str, TypeProto] = {}
        self._shapes: dict[str, Shape] = {}
        self.constants: dict[str, np.ndarray] = {}
        self._symbols: dict[int | str, int] = {}
        self._declared = {
            x.name: x for x in (*graph.model.graph.value_info, *graph.model.graph.output)
        }
        for name, tensor in graph.stored.items():
            self.note(name, tensor.data_type, tuple(tensor.dims))
            if size_of(tensor) <= SMALL and not graph.missing_file(tensor):
                self.constants[name] = graph.array(name)
        for value in graph.inputs:
            self.note(value.name, value.type.tensor_type.elem_type, inputs[value.name])
            self._symbols |= dict(zip(dims_of(value) or (), inputs[value.name], strict=False))
        self._symbols.pop("", None)
        for node in graph.nodes:
            self._infer(node)
            self._fold_constants(node)

    def of(self, name: str) -> Shape | None:
        return self._shapes.get(name)

    def element(self, name: str) -> int:
        return self._types[name].tensor_type.elem_type if name in self._types else 0

    def is_tensor(self, name: str) -> bool:
        """As far as is known. It may be a sequence."""
        return name not in self._types or self._types[name].HasField("tensor_type")

    def note(self, name: str, element: int, shape: Shape) -> None:
        self._types[name] = helper.make_tensor_type_proto(element, shape)
        self._shapes[name] = shape

    def _infer(self, node: NodeProto) -> None:
        inferred: dict[str, TypeProto] = {}
        domain, read = operator(node).rpartition(".")[0], list(filter(None, node.input))
        version = self._opsets.get(domain, 1)
        if onnx.defs.has(node.op_type, version, domain) and all(x in self._types for x in read):
            seen = {x for inner in every([node]) for x in inner.input if x in self._types}
            known = seen & self.constants.keys()
            try:
                inferred = onnx.shape_inference.infer_node_outputs(
                    onnx.defs.get_schema(node.op_type, version, domain),
                    node,
                    {x: self._types[x] for x in seen},
                    {x: numpy_helper.from_array(self.constants[x]) for x in known},
                    opset_imports=list(self._graph.model.opset_import),
                )
            except (onnx.shape_inference.InferenceError, onnx.checker.ValidationError) as error:
                if len(every([node])) == 1:  # A branch that is not taken need not fit.
                    raise self._unfit(node, str(error)) from error
        for name in filter(None, node.output):
            found = inferred.get(name, TypeProto())
            declared = self._declared.get(name, onnx.ValueInfoProto())
            if kind := next((x for x in (found, declared.type) if x.WhichOneof("value")), None):
                self._types[name] = kind
            dims = found.tensor_type.shape.dim
            if found.tensor_type.HasField("shape") and all(x.HasField("dim_value") for x in dims):
                shape = tuple(dim.dim_value for dim in dims)
                if min(shape, default=1) < 0 or (0 in shape and "kernel_shape" in attributes(node)):
                    raise self._unfit(node, "it is too small")
                self._shapes[name] = shape
            elif (written := dims_of(declared)) is not None:
                sizes = [x if isinstance(x, int) else self._symbols.get(x, 0) for x in written]
                if all(sizes):
                    self.note(name, self.element(name), tuple(sizes))

    def _unfit(self, node: NodeProto, cause: str) -> InputError:
        shapes = " and ".join(str(list(self._shapes[x])) for x in node.input if x in self._shapes)
        return InputError(
            f"{self._graph.path}: its {node.op_type} node {node.name or node.output[0]} cannot "
            f"take inputs of shape {shapes}: {cause}"
        )

    def _fold_constants(self, node: NodeProto) -> None:
        read, made = list(filter(None, node.input)), list(filter(None, node.output))
        if operator(node) in ("Shape", "Size") and (shape := self.of(read[0])) is not None:
            part = shape[attributes(node).get("start") : attributes(node).get("end")]
            value = part if node.op_type == "Shape" else math.prod(shape)
            self.constants[made[0]] = np.array(value, np.int64)
            return
        is_small = all(x in self._shapes and math.prod(self._shapes[x]) <= SMALL for x in made)
        is_plain = len(every([node])) == 1 and not node.op_type.startswith("Random")
        if is_small and is_plain and all(x in self.constants for x in read):
            inputs = [onnx.ValueInfoProto(name=x) for x in dict.fromkeys(read)]
            outputs = [onnx.ValueInfoProto(name=x) for x in dict.fromkeys(made)]
            with contextlib.suppress(Exception):  # Then what depends on it is listed as unknown.
                alone = helper.make_graph([node], "", inputs, outputs)
                given = {x: self.constants[x] for x in read}
                values = ReferenceEvaluator(alone, self._opsets).run(None, given)
                self.constants |= dict(zip(made, map(np.asarray, values), strict=True))

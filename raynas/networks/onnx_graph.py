"""Reading someone else's ONNX file: its nodes, its stored tensors, and which are parameters."""

import copy
import math
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnx.inliner
from google.protobuf.message import DecodeError
from onnx import GraphProto, NodeProto, TensorProto, helper, numpy_helper

from raynas.errors import InputError
from raynas.system import extras

# The inputs of a node that are settings or running statistics, though they may be floats.
_SETTINGS = {
    "BatchNormalization": (3, 4),
    **dict.fromkeys(["Clip", "Dropout", "Pad", "Pow", "Resize", "Upsample", "Where"], (1, 2)),
    **dict.fromkeys(["QuantizeLinear", "DequantizeLinear"], (1, 2)),
    **dict.fromkeys(["ConvInteger", "MatMulInteger", "MatMulNBits"], (2, 3)),
    **dict.fromkeys(["QLinearConv", "QLinearMatMul", "QLinearAdd"], (1, 2, 4, 5, 6, 7)),
    "QGemm": (1, 2, 4, 5, 7, 8),
    "GRU": (4, 5),
    "LSTM": (4, 5, 6),
    "RNN": (4, 5),
}
_QUANTISED = ("DequantizeLinear", "ConvInteger", "MatMulInteger", "MatMulNBits", "QLinear", "QGemm")


class Graph:
    """An ONNX file's graph, with local functions inlined and constant nodes moved to `stored`."""

    def __init__(self, path: Path) -> None:
        self.path, self.model = path, _read(path)
        graph = self.model.graph
        self.stored = {tensor.name: tensor for tensor in graph.initializer}
        weights = set(self.stored) if any(map(_is_weight, graph.initializer)) else None
        self.inputs = [value for value in graph.input if value.name not in self.stored]
        self.outputs = [value.name for value in graph.output]
        self.nodes: list[NodeProto] = []
        for node in graph.node:
            if node.op_type == "Constant" and (tensor := _constant(node)):
                self.stored[node.output[0]] = tensor
            elif node.op_type == "Identity" and node.input[0] in self.stored:
                # Exporters store tensors of equal value once, as in an untrained batch norm.
                self.stored[node.output[0]] = self.stored[node.input[0]]
                if weights and node.input[0] in weights:
                    weights.add(node.output[0])
            else:
                self.nodes.append(node)
        self._check()
        inner = {t.name: t for body in subgraphs(self.nodes) for t in body.initializer}
        self.stored = inner | self.stored
        self.parameters = {  # Some exporters write every weight as a constant.
            name: self.stored[name]
            for node in every(self.nodes)
            for place, name in enumerate(node.input)
            if name in (self.stored if weights is None else weights) or name in inner
            if self.is_parameter(node, place)
        }

    def is_parameter(self, node: NodeProto, place: int) -> bool:
        tensor = self.stored[node.input[place]]
        if place in _SETTINGS.get(node.op_type, ()) or not tensor.dims:
            return False
        return _is_weight(tensor) or node.op_type.startswith(_QUANTISED)

    def _check(self) -> None:
        known = {"", *self.stored, *(value.name for value in self.inputs)}
        known |= {sparse.values.name for sparse in self.model.graph.sparse_initializer}
        for node in [*self.nodes, helper.make_node("the output", self.outputs, [])]:
            if early := set(node.input) - known:
                raise InputError(
                    f"{self.path} is damaged: {node.op_type} reads {min(early)!r} before it is made"
                )
            known.update(node.output)

    @property
    def opsets(self) -> dict[str, int]:
        return {_domain(entry.domain): entry.version for entry in self.model.opset_import}

    def missing_file(self, tensor: TensorProto) -> Path | None:
        """The file that should hold the tensor's values, if it is not there."""
        files = [self.path.parent / e.value for e in tensor.external_data if e.key == "location"]
        return next((file for file in files if not file.exists()), None)

    def array(self, name: str) -> np.ndarray:
        tensor = self.stored[name]
        if file := self.missing_file(tensor):
            raise InputError(f"{self.path} keeps its weights in {file}, which is missing")
        try:
            # Reading external data would leave it in the model, which must stay under 2 GB.
            own = copy.copy(tensor) if tensor.external_data else tensor
            return numpy_helper.to_array(own, str(self.path.parent))
        except (ValueError, TypeError, KeyError, onnx.checker.ValidationError) as error:
            raise InputError(f"{self.path}: its tensor {name} cannot be read: {error}") from error

    def session(self, also: Sequence[str] = ()) -> Any:
        """An ONNX Runtime session that also outputs the tensors named in `also`."""
        extras.require("onnxruntime", "running an ONNX file")
        import onnxruntime

        model = copy.copy(self.model)
        model.graph.output.extend(
            onnx.ValueInfoProto(name=x) for x in also if x not in self.outputs
        )
        options = onnxruntime.SessionOptions()
        options.log_severity_level = 4
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        folder = str(self.path.resolve().parent)
        options.add_session_config_entry(
            "session.model_external_initializers_file_folder_path", folder
        )
        return onnxruntime.InferenceSession(
            model.SerializeToString(), options, providers=["CPUExecutionProvider"]
        )


def _read(path: Path) -> onnx.ModelProto:
    if not path.is_file():
        raise InputError(f"{path} is a directory" if path.is_dir() else f"there is no file {path}")
    try:
        model = onnx.load(path, format="protobuf", load_external_data=False)
    except DecodeError:
        model = onnx.ModelProto()
    if not (model.graph.output and model.opset_import):
        raise InputError(
            f"{path} is cut short, or is not an ONNX file ({path.stat().st_size:,} bytes). "
            "Export or download it again"
        )
    try:
        return onnx.inliner.inline_local_functions(model, True) if model.functions else model
    except (RuntimeError, ValueError, onnx.checker.ValidationError) as error:
        raise InputError(f"{path}: its local functions cannot be inlined: {error}") from error


def _is_weight(tensor: TensorProto) -> bool:
    return "FLOAT" in type_name(tensor.data_type).upper() and len(tensor.dims) > 0


def _constant(node: NodeProto) -> TensorProto | None:
    ((key, value),) = attributes(node).items()
    if key.startswith(("value_int", "value_float")):
        return numpy_helper.from_array(np.array(value, np.int64 if "int" in key else np.float32))
    return value if key == "value" else None


def _domain(name: str) -> str:
    return "" if name == "ai.onnx" else name


def operator(node: NodeProto) -> str:
    """`Conv`, or `com.microsoft.FusedConv` outside the standard."""
    return f"{node.domain}.{node.op_type}" if _domain(node.domain) else node.op_type


def attributes(node: NodeProto) -> dict[str, Any]:
    values = {entry.name: helper.get_attribute_value(entry) for entry in node.attribute}
    return {k: v.decode(errors="replace") if isinstance(v, bytes) else v for k, v in values.items()}


def subgraphs(nodes: Sequence[NodeProto]) -> Iterator[GraphProto]:
    """The branches and loop bodies of those nodes, at any depth."""
    for body in (entry.g for node in nodes for entry in node.attribute if entry.HasField("g")):
        yield body
        yield from subgraphs(body.node)


def every(nodes: Sequence[NodeProto]) -> list[NodeProto]:
    return [*nodes, *(node for body in subgraphs(nodes) for node in body.node)]


def dims_of(value: onnx.ValueInfoProto) -> list[int | str] | None:
    """A tensor's shape. A dynamic axis is its name, or empty. Some exporters write it as -1."""
    tensor = value.type.tensor_type
    if not tensor.HasField("shape"):
        return None
    return [dim.dim_value if dim.dim_value > 0 else dim.dim_param for dim in tensor.shape.dim]


def dtype_of(value: onnx.ValueInfoProto) -> np.dtype:
    return helper.tensor_dtype_to_np_dtype(value.type.tensor_type.elem_type or TensorProto.FLOAT)


def type_name(element: int) -> str:
    known = element in helper.get_all_tensor_dtypes()
    return helper.tensor_dtype_to_np_dtype(element).name if known else "?"


def size_of(tensor: TensorProto) -> int:
    return math.prod(tensor.dims)

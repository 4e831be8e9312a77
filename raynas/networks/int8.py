"""A network as an INT8 file, through ONNX Runtime's quantiser."""

import io
import re
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from raynas.errors import SearchError, gist
from raynas.networks import export
from raynas.networks.batch import Inputs
from raynas.networks.signature import Signature

if TYPE_CHECKING:
    import onnx

FILE = "int8/onnx"  # The entry of a checkpoint that holds the file which was scored.
OPSET = 20  # The first with GELU as one operator.
_WEIGHTED = ("Conv", "ConvTranspose", "Gemm", "MatMul", "LSTM", "GRU", "RNN")
# Dynamic convolutions are slower than FP32 ones, so they are left out.
_DYNAMIC = ["MatMul", "Gather", "LSTM"]
# With the operators between convolutions, or each layer would convert to floats and back.
_STATIC = [
    *("Conv", "Gemm", "MatMul", "Add", "Relu", "Clip", "Concat", "Resize"),
    *("MaxPool", "AveragePool", "GlobalAveragePool"),
]

Batch = Mapping[str, Tensor]  # By the names of a file's inputs.


@dataclass(frozen=True)
class Quantiser:
    """How the networks of one family become INT8 files.

    Weights get a scale for each output channel. They use 7 bits, as the sums of 8-bit products
    saturate on processors without VNNI, and a file must give the same answers on those.
    """

    is_static: bool  # Whether activations have fixed ranges. Otherwise each call finds its own.
    examples: Sequence[Inputs] = ()  # Batches that those ranges are taken from.
    fp32_layers: Sequence[str] = ()  # Paths in the network, which start with a stage's name.
    uses_tracer: bool = True  # torch's TorchScript exporter is four times as fast as its other one.

    def file(self, signature: Signature) -> bytes:
        """The network as an INT8 file with free batch size and lengths."""
        with export.quietly(), export.reporting(".onnx"):
            model = traced(signature) if self.uses_tracer else export.onnx_model(signature)
        quantised = self.quantised(model, list(map(signature.by_name, self.examples)))
        export.complete_inputs(quantised, signature)
        return quantised.SerializeToString()

    def quantised(self, model: "onnx.ModelProto", batches: Sequence[Batch]) -> "onnx.ModelProto":
        import onnx
        from onnxruntime import quantization

        del model.graph.value_info[:]  # The quantiser infers shapes again, and rejects some.
        _keep_norms_apart(model.graph)
        kept = [node.name for node in model.graph.node if self._stays_fp32(node.name)]
        options = {"per_channel": True, "reduce_range": True, "nodes_to_exclude": kept}
        with tempfile.TemporaryDirectory() as folder, export.quietly():
            source, target = Path(folder, "fp32.onnx"), Path(folder, "int8.onnx")
            onnx.save(model, source)
            try:
                if self.is_static:
                    quantization.quantize_static(
                        source,
                        target,
                        _Batches([value.name for value in model.graph.input], batches),
                        op_types_to_quantize=_STATIC,
                        activation_type=quantization.QuantType.QUInt8,
                        # In 8 bits, class scores would tie.
                        extra_options={"OpTypesToExcludeOutputQuantization": ["Gemm", "MatMul"]},
                        **options,
                    )
                else:
                    quantization.quantize_dynamic(source, target, _DYNAMIC, **options)
            except OSError:
                raise
            except Exception as error:  # It has no errors of its own.
                raise SearchError(f"ONNX Runtime cannot quantise it: {gist(error)}") from error
            return onnx.load(target)

    def _stays_fp32(self, node: str) -> bool:
        """The tracer names a node after the modules that were running, as in /stage/fc1/MatMul."""
        scopes = re.split(r"[/.]", node)[:-1]
        paths = (layer.split(".") for layer in self.fp32_layers)
        return any(path[0] in scopes and path[-1] == scopes[-1] for path in paths)


def _keep_norms_apart(graph: "onnx.GraphProto") -> None:
    """ONNX Runtime fuses an Add with the layer norm after it into a kernel that is several times
    slower than the two. It leaves a Sum alone."""
    normalised = {node.input[0] for node in graph.node if node.op_type == "LayerNormalization"}
    for node in graph.node:
        if node.op_type == "Add" and node.output[0] in normalised:
            node.op_type = "Sum"


def traced(signature: Signature) -> "onnx.ModelProto":
    """The network in FP32, from torch's TorchScript exporter. Its output needs checking."""
    import onnx

    axes = dict(zip(signature.input_names, signature.free_axes, strict=True))
    file: Any = io.BytesIO()
    torch.onnx.export(
        signature.module,
        signature.example,
        file,
        input_names=signature.input_names,
        output_names=signature.output_names,
        dynamic_axes=axes | signature.output_axes,
        opset_version=OPSET,
        dynamo=False,
    )
    return onnx.load_from_string(file.getvalue())


def as_tensors(content: bytes) -> dict[str, Tensor]:
    return {FILE: torch.frombuffer(bytearray(content), dtype=torch.uint8)}


def file_in(checkpoint: Mapping[str, Tensor]) -> bytes | None:
    return checkpoint[FILE].numpy().tobytes() if FILE in checkpoint else None


def fp32_layers(content: bytes) -> list[str]:
    """The layers of an INT8 file whose weights are still floats."""
    import onnx

    graph = onnx.load_from_string(content).graph
    floats = {
        tensor.name
        for tensor in graph.initializer
        if tensor.data_type == onnx.TensorProto.FLOAT and len(tensor.dims) > 1
    }
    nodes = [x for x in graph.node if x.op_type in _WEIGHTED and floats.intersection(x.input)]
    scopes = (node.name.removeprefix("/network").strip("/").split("/") for node in nodes)
    return list(dict.fromkeys(".".join(names[:-1] or names) for names in scopes))


class _Batches:
    """A `CalibrationDataReader`."""

    def __init__(self, names: Sequence[str], batches: Sequence[Batch]) -> None:
        self._names, self._batches = names, iter(batches)

    def get_next(self) -> dict[str, Any] | None:
        batch = next(self._batches, None)
        if batch is None:
            return None
        return {name: batch[name].contiguous().numpy() for name in self._names}

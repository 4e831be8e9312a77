"""Writing one network to a file, which is kept only if it computes what the network does."""

import contextlib
import io
import logging
import warnings
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path

import torch
from torch import Tensor, nn

from raynas.errors import InputError, SearchError, gist, listing
from raynas.networks.modules import copy_module
from raynas.system.files import write_bytes

Forward = Callable[[Tensor], Tensor]
Written = tuple[bytes, Forward]  # A file's content, and the function that is loaded from it.

TOLERANCE = 1e-4  # Of the largest output, where that is above 1.


def check_path(path: Path) -> None:
    if path.suffix.lower() not in _WRITERS:
        raise InputError(f"{path}: the name must end in one of {listing(_WRITERS)}")
    if path.is_dir():
        raise InputError(f"{path} is a directory")


def export(
    network: nn.Module,
    example: Tensor,
    path: Path,
    notes: Mapping[str, str],
    like: Path | None = None,
) -> tuple[Forward, float]:
    """Write the file. Return a function that runs it, and its largest difference from the network.

    The file is made and checked in memory. Its permissions are no wider than those of `like`.
    """
    check_path(path)
    example = _contiguous(example)
    written = copy_module(network)
    for tensor in (*written.parameters(), *written.buffers()):
        tensor.data = _without_denormals(tensor.data)
    with quietly():
        try:
            # An example batch of one would be taken for a constant.
            content, forward = _WRITERS[path.suffix.lower()](written, example[:2].clone(), notes)
        except OSError:
            raise
        except Exception as error:
            cause = gist(error.__cause__ or error)
            raise SearchError(
                f"torch cannot write this network as {path.suffix}: {cause}"
            ) from error
        gap = 0.0
        for inputs in (example[:1], example):
            with torch.no_grad():
                expected = network(inputs)
                difference = float((forward(inputs) - expected).abs().max())
            if not difference <= TOLERANCE * max(1.0, float(expected.abs().max())):
                raise SearchError(
                    f"{path} was not written: at a batch of {len(inputs)}, its outputs differ "
                    f"from the network's by {difference:.2g}"
                )
            gap = max(gap, difference)
    path.parent.mkdir(parents=True, exist_ok=True)
    write_bytes(path, content, like=like)
    return lambda inputs: forward(_contiguous(inputs)), gap


def _without_denormals(values: Tensor) -> Tensor:
    """Set denormal numbers to zero, as a CPU is many times slower on them."""
    if values.dtype != torch.float32:
        return values
    return values.masked_fill(values.abs() < torch.finfo(values.dtype).tiny, 0)


def _contiguous(inputs: Tensor) -> Tensor:
    return inputs.clone(memory_format=torch.contiguous_format)  # As users will pass them.


def _onnx(network: nn.Module, example: Tensor, notes: Mapping[str, str]) -> Written:
    import onnx
    import onnxruntime

    program = torch.onnx.export(
        network,
        (example,),
        input_names=["input"],
        output_names=["output"],
        dynamic_shapes=({0: "batch"},),
        verbose=False,
    )
    assert program is not None
    model = program.model_proto
    graph = model.graph
    for part in (graph, *graph.node, *graph.input, *graph.output, *graph.value_info):
        del part.metadata_props[:]  # They hold paths of this machine.
    for tensor in graph.initializer:  # Folding batch norm can make new denormals.
        if tensor.data_type == onnx.TensorProto.FLOAT:
            values = _without_denormals(torch.tensor(onnx.numpy_helper.to_array(tensor)))
            tensor.CopyFrom(onnx.numpy_helper.from_array(values.numpy(), tensor.name))
    onnx.helper.set_model_props(model, dict(notes))
    content = model.SerializeToString()
    session = onnxruntime.InferenceSession(content, providers=["CPUExecutionProvider"])

    def forward(inputs: Tensor) -> Tensor:
        return torch.from_numpy(session.run(None, {"input": inputs.contiguous().numpy()})[0])

    return content, forward


def _program(network: nn.Module, example: Tensor, notes: Mapping[str, str]) -> Written:
    batch = {0: torch.export.Dim.DYNAMIC}
    program = torch.export.export(network, (example,), dynamic_shapes=(batch,))
    program.example_inputs = (torch.zeros_like(example),), {}  # The real ones are the user's data.
    for node in program.graph.nodes:
        node.meta.pop("stack_trace", None)  # It holds paths of this machine.
    torch.export.save(program, file := io.BytesIO(), extra_files=dict(notes))
    file.seek(0)
    return file.getvalue(), torch.export.load(file).module()


def _script(network: nn.Module, example: Tensor, notes: Mapping[str, str]) -> Written:
    traced = torch.jit.trace(network, example, _store_inputs=False)  # They are the user's data.
    torch.jit.save(traced, file := io.BytesIO(), _extra_files=dict(notes))
    file.seek(0)
    return file.getvalue(), torch.jit.load(file)


_WRITERS = {".onnx": _onnx, ".pt2": _program, ".pt": _script}


@contextlib.contextmanager
def quietly() -> Iterator[None]:
    before = logging.root.manager.disable
    logging.disable(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(before)

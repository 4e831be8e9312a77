"""Writing one network to a file, which is kept only if it computes what the network does."""

import contextlib
import io
import logging
import warnings
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from raynas.errors import InputError, SearchError, gist, listing
from raynas.networks.batch import Inputs, InputSpec, call, cloned, each, rows_of, tensors_in
from raynas.networks.modules import copy_module
from raynas.networks.outputs import top_level
from raynas.networks.signature import Signature
from raynas.system.files import write_bytes

Forward = Callable[..., Any]  # It is called as the network is.
Written = tuple[bytes, Forward]  # A file's content, and a function of its inputs in their order.

TOLERANCE = 1e-4  # Of the largest output, where that is above 1.


def check_path(path: Path) -> None:
    if path.suffix.lower() not in _WRITERS:
        raise InputError(f"{path}: the name must end in one of {listing(_WRITERS)}")
    if path.is_dir():
        raise InputError(f"{path} is a directory")


def export(
    network: nn.Module,
    example: Inputs,
    path: Path,
    notes: Mapping[str, str],
    like: Path | None = None,
    spec: InputSpec | None = None,
) -> tuple[Forward, float]:
    """Write the file. Return a function that runs it, and its largest difference from the network.

    The file is made and checked in memory. Its permissions are no wider than those of `like`.
    `spec` says which lengths vary.
    """
    check_path(path)
    example, spec = each(_contiguous, example), spec or InputSpec.of(example)
    written = copy_module(network)
    for tensor in (*written.parameters(), *written.buffers()):
        tensor.data = _without_denormals(tensor.data)
    if spec.length:
        notes = {**notes, "length": str(spec.length)}
    with quietly():
        try:
            # An example batch of one would be taken for a constant.
            two = rows_of(spec.stretched(example, max(spec.length or 0, 2)), slice(2))
            signature = Signature(written, spec, two)
            content, run = _WRITERS[path.suffix.lower()](signature, notes)
        except OSError:
            raise
        except Exception as error:
            cause = gist(error.__cause__ or error)
            raise SearchError(
                f"torch cannot write this network as {path.suffix}: {cause}"
            ) from error
        forward = signature.like_the_network(lambda *tensors: run(*map(_contiguous, tensors)))
        batches = [example, *(spec.stretched(example, length) for length in spec.other_lengths)]
        batches = [inputs for whole in batches for inputs in (rows_of(whole, slice(1)), whole)]
        gap = max(_checked_gap(network, forward, inputs, spec, path) for inputs in batches)
    path.parent.mkdir(parents=True, exist_ok=True)
    write_bytes(path, content, like=like)
    return forward, gap


@torch.no_grad()
def _checked_gap(
    network: nn.Module, forward: Forward, inputs: Inputs, spec: InputSpec, path: Path
) -> float:
    refusal = f"{path} was not written: at a batch of {len(tensors_in(inputs)[0])}"
    if length := spec.length_of(inputs):
        refusal += f" and a length of {length}"
    expected, gap = top_level(call(network, cloned(inputs))).values(), 0.0
    try:
        pairs = list(zip(top_level(call(forward, inputs)).values(), expected, strict=True))
        differences = [
            float((found.float() - wanted.float()).abs().max()) for found, wanted in pairs
        ]
    except Exception as error:  # Each runtime has errors of its own.
        raise SearchError(f"{refusal}, it fails: {gist(error)}") from error
    for difference, wanted in zip(differences, expected, strict=True):
        if not difference <= TOLERANCE * max(1.0, float(wanted.float().abs().max())):
            raise SearchError(
                f"{refusal}, its outputs differ from the network's by {difference:.2g}"
            )
        gap = max(gap, difference)
    return gap


def _without_denormals(values: Tensor) -> Tensor:
    """Set denormal numbers to zero, as a CPU is many times slower on them."""
    if values.dtype != torch.float32:
        return values
    return values.masked_fill(values.abs() < torch.finfo(values.dtype).tiny, 0)


def _contiguous(inputs: Tensor) -> Tensor:
    return inputs.clone(memory_format=torch.contiguous_format)  # As users will pass them.


def _onnx(signature: Signature, notes: Mapping[str, str]) -> Written:
    import onnx
    import onnxruntime

    from raynas.networks import onnx_graph

    program = torch.onnx.export(
        signature.module,
        signature.example,
        input_names=signature.input_names,
        output_names=signature.output_names,
        dynamic_shapes=signature.free_axes,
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
    read = {name for node in onnx_graph.every(graph.node) for name in node.input}
    for name, tensor in zip(signature.input_names, signature.example, strict=True):
        if name not in read and len(signature.input_names) > 1:  # A default makes it optional.
            zeros = torch.zeros_like(tensor).numpy()
            graph.initializer.append(onnx.numpy_helper.from_array(zeros, name))
    onnx.helper.set_model_props(model, dict(notes))
    content = model.SerializeToString()
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 3  # It warns of each optional input.
    session = onnxruntime.InferenceSession(content, options, ["CPUExecutionProvider"])

    def run(*tensors: Tensor) -> list[Tensor]:
        arrays = dict(zip(signature.input_names, map(Tensor.numpy, tensors), strict=True))
        return list(map(torch.from_numpy, session.run(None, arrays)))

    return content, run


def _program(signature: Signature, notes: Mapping[str, str]) -> Written:
    free = [dict.fromkeys(axes, torch.export.Dim.DYNAMIC) for axes in signature.free_axes]
    args, named = signature.example, dict[str, Tensor]()
    if signature.is_by_name:
        args, named = (), dict(zip(signature.input_names, args, strict=True))
    program = torch.export.export(signature.module, args, named, dynamic_shapes=tuple(free))
    program.example_inputs = each(torch.zeros_like, (args, named))  # Those are the user's data.
    for node in program.graph.nodes:
        node.meta.pop("stack_trace", None)  # It holds paths of this machine.
    torch.export.save(program, file := io.BytesIO(), extra_files=dict(notes))
    file.seek(0)
    module = torch.export.load(file).module()
    if not signature.is_by_name:
        return file.getvalue(), module
    return file.getvalue(), lambda *tensors: module(**dict(zip(named, tensors, strict=True)))


def _script(signature: Signature, notes: Mapping[str, str]) -> Written:
    # Its inputs are not stored, as they are the user's data. `strict` would refuse a dict.
    traced = torch.jit.trace(signature.module, signature.example, strict=False, _store_inputs=False)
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

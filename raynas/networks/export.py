"""Writing one network to a file, which is kept only if it computes what the network does."""

import contextlib
import io
import logging
import math
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from raynas.errors import InputError, SearchError, gist, listing
from raynas.networks.batch import Inputs, InputSpec, call, cloned, each, rows_of, tensors_in
from raynas.networks.modules import copy_module
from raynas.networks.outputs import top_level
from raynas.networks.signature import Signature
from raynas.system import extras
from raynas.system.files import write_bytes
from raynas.system.memory import collect_if_grown

if TYPE_CHECKING:
    import onnx

Forward = Callable[..., Any]  # It is called as the network is.
Written = tuple[bytes, Forward]  # A file's content, and a function of its inputs in their order.

TOLERANCE = 1e-4  # Of the largest output, where that is above 1.


def check_path(path: Path) -> None:
    if path.suffix.lower() not in _WRITERS:
        raise InputError(f"{path}: the name must end in one of {listing(_WRITERS)}")
    if path.is_dir():
        raise InputError(f"{path} is a directory")
    if path.suffix.lower() == ".onnx":
        extras.require("onnxruntime", "checking an ONNX file")


@dataclass
class Exported:
    """A file that has been made and checked in memory."""

    content: bytes
    forward: Forward  # It runs the file.
    gap: float  # Its largest difference from the network.

    def write(self, path: Path, like: Path | None = None) -> None:
        """The file's permissions are no wider than those of `like`."""
        path.parent.mkdir(parents=True, exist_ok=True)
        write_bytes(path, self.content, like=like)


def export(
    network: nn.Module,
    example: Inputs,
    path: Path,
    notes: Mapping[str, str],
    like: Path | None = None,
    spec: InputSpec | None = None,
) -> tuple[Forward, float]:
    """Write the file. Return a function that runs it, and its largest difference from the network.

    `spec` says which lengths vary.
    """
    check_path(path)
    file = exported(network, example, path, notes, spec or InputSpec.of(example))
    file.write(path, like)
    return file.forward, file.gap


def exported(
    network: nn.Module, example: Inputs, path: Path, notes: Mapping[str, str], spec: InputSpec
) -> Exported:
    """What is to be written at that path."""
    suffix = path.suffix.lower()
    with quietly():
        with reporting(suffix):
            signature = signature_of(network, example, spec)
            content, run = _WRITERS[suffix](signature, _with_length(notes, spec))
        forward = signature.like_the_network(run)
        try:
            return Exported(content, forward, checked_gap(network, forward, example, spec))
        except SearchError as error:
            raise SearchError(f"{path} was not written: {error}") from error


def of_int8(
    content: bytes, network: nn.Module, example: Inputs, notes: Mapping[str, str], spec: InputSpec
) -> Exported:
    """An INT8 file of the network, with its notes. It must run, but its outputs will differ."""
    import onnx

    model, signature = onnx.load_from_string(content), signature_of(network, example, spec)
    onnx.helper.set_model_props(model, _with_length(notes, spec))
    content = model.SerializeToString()
    forward = signature.like_the_network(onnx_runner(content, signature.input_names))
    gap = checked_gap(network, forward, example, spec, tolerance=math.inf)
    return Exported(content, one_by_one(content, signature), gap)


def _with_length(notes: Mapping[str, str], spec: InputSpec) -> dict[str, str]:
    return {**notes, "length": str(spec.length)} if spec.length else dict(notes)


def signature_of(network: nn.Module, example: Inputs, spec: InputSpec) -> Signature:
    """That of a copy of the network which is ready to be written."""
    collect_if_grown()
    written = copy_module(network)
    for tensor in (*written.parameters(), *written.buffers()):
        tensor.data = _without_denormals(tensor.data)
    example = spec.stretched(each(_contiguous, example), max(spec.length or 0, 2))
    # An example batch of one would be taken for a constant.
    return Signature(written, spec, each(lambda x: x[torch.arange(2) % len(x)], example))


@contextlib.contextmanager
def reporting(suffix: str) -> Iterator[None]:
    """Turn an exporter's error into one that users can read."""
    try:
        yield
    except OSError:
        raise
    except Exception as error:
        cause = gist(error.__cause__ or error)
        raise SearchError(f"torch cannot write this network as {suffix}: {cause}") from error


def checked_gap(
    network: nn.Module,
    forward: Forward,
    example: Inputs,
    spec: InputSpec,
    tolerance: float = TOLERANCE,
) -> float:
    """The largest difference between the two, at several batch sizes and lengths."""
    example = each(_contiguous, example)
    batches = [example, *(spec.stretched(example, length) for length in spec.other_lengths)]
    batches = [inputs for whole in batches for inputs in (rows_of(whole, slice(1)), whole)]
    return max(_gap(network, forward, inputs, spec, tolerance) for inputs in batches)


@torch.no_grad()
def _gap(
    network: nn.Module, forward: Forward, inputs: Inputs, spec: InputSpec, tolerance: float
) -> float:
    where = f"at a batch of {len(tensors_in(inputs)[0])}"
    if length := spec.length_of(inputs):
        where += f" and a length of {length}"
    expected, gap = top_level(call(network, cloned(inputs))).values(), 0.0
    try:
        pairs = list(zip(top_level(call(forward, inputs)).values(), expected, strict=True))
        differences = [
            float((found.float() - wanted.float()).abs().max()) for found, wanted in pairs
        ]
    except Exception as error:  # Each runtime has errors of its own.
        raise SearchError(f"{where}, it fails: {gist(error)}") from error
    for difference, wanted in zip(differences, expected, strict=True):
        if not difference <= tolerance * max(1.0, float(wanted.float().abs().max())):
            raise SearchError(f"{where}, its outputs differ from the network's by {difference:.2g}")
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

    model = onnx_model(signature)
    onnx.helper.set_model_props(model, dict(notes))
    content = model.SerializeToString()
    return content, onnx_runner(content, signature.input_names)


def onnx_model(signature: Signature) -> "onnx.ModelProto":
    import onnx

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
    complete_inputs(model, signature)
    return model


def complete_inputs(model: "onnx.ModelProto", signature: Signature) -> None:
    """Give the file all of the network's inputs. One that nothing reads gets a default value."""
    import onnx

    from raynas.networks import onnx_graph

    graph = model.graph
    read = {name for node in onnx_graph.every(graph.node) for name in node.input}
    read |= {tensor.name for tensor in graph.initializer}
    given = zip(signature.input_names, signature.example, signature.free_axes, strict=True)
    for place, (name, tensor, axes) in enumerate(given):
        if name not in read and len(signature.input_names) > 1:
            default = onnx.numpy_helper.from_array(torch.zeros_like(tensor).numpy(), name)
            graph.initializer.append(default)
            if all(value.name != name for value in graph.input):
                shape = [axes.get(axis, size) for axis, size in enumerate(tensor.shape)]
                value = onnx.helper.make_tensor_value_info(name, default.data_type, shape)
                graph.input.insert(place, value)


def onnx_runner(content: bytes, names: Sequence[str], threads: int = 0) -> Forward:
    """A function of the file's inputs, in the order of `names`."""
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    options.log_severity_level = 3  # It warns of each optional input.
    try:
        session = onnxruntime.InferenceSession(content, options, ["CPUExecutionProvider"])
    except Exception as error:  # Its errors have no common class.
        raise SearchError(f"ONNX Runtime cannot load the file: {gist(error)}") from error
    taken = {x.name for x in (*session.get_inputs(), *session.get_overridable_initializers())}

    def run(*tensors: Tensor) -> list[Tensor]:
        arrays = {k: x.cpu().numpy() for k, x in zip(names, tensors, strict=True) if k in taken}
        return list(map(torch.from_numpy, session.run(None, arrays)))

    return run


def one_by_one(content: bytes, signature: Signature) -> Forward:
    """An ONNX file as a function that runs each example of a batch alone, on torch's threads.

    In dynamic INT8, the examples of a batch share a range, so each would affect the others' scores.
    """
    run = onnx_runner(content, signature.input_names, threads=1)

    def forward(*tensors: Tensor) -> list[Tensor]:
        with ThreadPoolExecutor(torch.get_num_threads()) as pool:
            rows = list(pool.map(run, *(x.split(1) for x in tensors)))
        return [torch.cat(list(map(torch.atleast_1d, x))) for x in zip(*rows, strict=True)]

    return signature.like_the_network(forward)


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

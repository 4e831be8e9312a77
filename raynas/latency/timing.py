"""Running a module or an exported file in a runtime, and timing that."""

import contextlib
import io
import platform
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import torch
from torch import Tensor, nn

from raynas.errors import InputError, SearchError, gist
from raynas.latency.cost import Latency
from raynas.networks import export
from raynas.networks.batch import InputSpec, takes_indices, tensors_in
from raynas.networks.int8 import OPSET, Quantiser
from raynas.networks.signature import Signature
from raynas.system import extras
from raynas.system.progress import say
from raynas.system.scoped import threads

Call = Callable[[], object]

LEAST_ROUNDS = 3
TURN_CALLS, TURN_MS = 20, 15.0  # A turn ends at either.
UNDISTURBED = 0.05  # The quantile of the reference model's times that counts as its true time.
BUSY = 1.25  # A median so many times that quantile draws a warning.
_ONNX_TYPES = {
    "tensor(float)": torch.float32,
    "tensor(float16)": torch.float16,
    "tensor(bool)": torch.bool,
    "tensor(uint8)": torch.uint8,
    "tensor(int32)": torch.int32,
    "tensor(int64)": torch.int64,
}


class Stopwatch:
    """Times a call relative to a reference model, by running the two in turns.

    Even an idle machine is slow for many seconds at a time, above all a virtual one. That slows
    both, so their ratio holds. The reference model's own time comes from its fastest turns.
    """

    def __init__(self, reference_model: Call, latency: Latency) -> None:
        self._reference, self._latency = reference_model, latency
        self._own_ms: list[float] = []
        is_one_thread = latency.threads == 1 and latency.device == "cpu"
        # One thread's CPU time leaves out other programs' turns. On Windows it ticks every 16 ms.
        by_cpu = is_one_thread and sys.platform != "win32"
        self._clock = time.thread_time if by_cpu else time.perf_counter

    def ratio(self, call: Call, seconds: float) -> float:
        """The call's time divided by the reference model's, from about `seconds` of both."""
        ratios: list[float] = []
        with threads(self._latency.threads), torch.inference_mode():
            end = self._clock() + seconds
            while self._clock() < end or len(ratios) < LEAST_ROUNDS:
                self._own_ms.append(self._warm_ms(self._reference))
                ratios.append(self._warm_ms(call) / self._own_ms[-1])
        return statistics.median(ratios)

    def wait(self, seconds: float) -> None:
        """Time the reference model alone for a while, which improves `reference_ms`."""
        self.ratio(self._reference, seconds)

    @property
    def reference_ms(self) -> float:
        return float(np.quantile(self._own_ms, UNDISTURBED))

    def warn_if_busy(self) -> None:
        if (slower := statistics.median(self._own_ms) / self.reference_ms) > BUSY:
            say(
                f"warning: this machine was busy: a typical call took {slower:.1f} times as long "
                "as an undisturbed one. The times are those of undisturbed calls"
            )

    def _warm_ms(self, call: Call) -> float:
        """One turn. Its first half does not count: the caches take up to ten calls to refill."""
        taken: list[float] = []
        while len(taken) < 3 or (len(taken) < TURN_CALLS and sum(taken) < TURN_MS):
            started = self._clock()
            call()
            taken.append(1e3 * (self._clock() - started))
        return statistics.median_low(taken[len(taken) // 2 :])


def milliseconds(call: Call, latency: Latency, seconds: float) -> float:
    watch = Stopwatch(call, latency)
    watch.wait(seconds)
    watch.warn_if_busy()
    return watch.reference_ms


def device_name(latency: Latency) -> str | None:
    """The processor or GPU that `latency` would run on here, if there is one."""
    if latency.device == "cpu":
        name = torch.cpu.get_capabilities().get("cpu_name") or platform.processor() or "CPU"
        return f"{name} ({platform.machine()})"
    if _gpu(latency) >= torch.cuda.device_count():
        return None
    return torch.cuda.get_device_name(latency.device)


def require_device(latency: Latency) -> str:
    if not (name := device_name(latency)):
        raise InputError(
            f"device: this machine has no {latency.device}. Run `raynas profile` on one that has, "
            "and give its file as `table`",
            argument="device",
        )
    return name


def quick_network(network: nn.Module, spec: InputSpec, latency: Latency) -> Call:
    spec = _typed(network, spec)
    signature = Signature(network, spec, spec.made_up(latency.batch))
    return quick(signature.module, signature.example, latency)


def _typed(network: nn.Module, spec: InputSpec) -> InputSpec:
    """Without data, only running the network shows that it takes token ids."""
    network.eval()
    if spec == InputSpec.single(spec.shape) and takes_indices(network, torch.zeros(2, *spec.shape)):
        return InputSpec.single(spec.shape, "int64")
    return spec


def quick(
    module: nn.Module,
    inputs: Sequence[Tensor],
    latency: Latency,
    quantiser: Quantiser | None = None,
) -> Call:
    """Load a module into the runtime, much faster than `raynas export` would."""
    if latency.runtime == "torch":
        return _in_torch(module, inputs, latency)
    names = [f"input{place}" for place in range(len(inputs))]
    old: dict[str, Any] = {"dynamo": False, "opset_version": OPSET if quantiser else None}
    with export.quietly():
        try:
            file: Any = io.BytesIO()
            torch.onnx.export(module, tuple(inputs), file, input_names=names, **old)
            model = file.getvalue()
        except Exception:  # The old exporter lacks some operations.
            try:
                program = torch.onnx.export(module, tuple(inputs), input_names=names, verbose=False)
            except Exception as error:
                cause = gist(error.__cause__ or error)
                raise SearchError(f"torch cannot write it as ONNX: {cause}") from error
            assert program is not None
            model = program.model_proto.SerializeToString()
    named = dict(zip(names, inputs, strict=True))
    if quantiser:
        with contextlib.suppress(SearchError):  # What cannot be quantised stays FP32.
            model = quantiser.quantised(onnx.load_from_string(model), [named]).SerializeToString()
    return _in_session(_session(model, latency), named, latency)


def file_of(
    network: nn.Module, spec: InputSpec, latency: Latency, quantiser: Quantiser | None = None
) -> bytes:
    """The same file that `raynas export` writes."""
    spec = _typed(network, spec)
    if quantiser:
        return quantiser.file(export.signature_of(network, spec.made_up(2), spec))
    path = Path(f"network{latency.suffix}")
    return export.exported(network, spec.made_up(2), path, {}, spec).content


def of_file(content: bytes, spec: InputSpec, latency: Latency) -> Call:
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder, f"network{latency.suffix}")).write_bytes(content)
        return loaded(path, latency, spec.length)[0]


def exported(network: nn.Module, spec: InputSpec, latency: Latency) -> Call:
    return of_file(file_of(network, spec, latency), spec, latency)


def real(network: nn.Module, spec: InputSpec, latency: Latency) -> tuple[Call, int | None]:
    """The exported file and its bytes or, where torch cannot write one, `quick_network`."""
    try:
        content = file_of(network, spec, latency)
    except SearchError as error:
        say(f"warning: a network is timed without its file, which `export` fails on: {error}")
        return quick_network(network, spec, latency), None
    return of_file(content, spec, latency), len(content)


def loaded(path: Path, latency: Latency, length: int | None = None) -> tuple[Call, list[int]]:
    """Load a file. Return a call of it, and the shape of its first input.

    Where a length is free, it is by default the file's note `length`.
    """
    if latency.runtime == "torch":
        with export.quietly():
            program = torch.export.load(path)
        args, named = program.example_inputs
        tensors = [noise([latency.batch, *x.shape[1:]], x.dtype) for x in (*args, *named.values())]
        return _in_torch(program.module(), tensors, latency, list(named)), list(tensors[0].shape)
    session, inputs = _session(path, latency), {}
    noted = session.get_modelmeta().custom_metadata_map.get("length", "")
    length = length or (int(noted) if noted.isdecimal() else None)
    for given in session.get_inputs():
        batch, *shape = given.shape
        if shape and not isinstance(shape[0], int) and length:
            shape[0] = length
        if given.type not in _ONNX_TYPES or not all(isinstance(x, int) for x in shape):
            raise InputError(
                f"{path} cannot be timed: it needs inputs of numbers, in which only the batch "
                f"may vary, and it has {given.type} {given.shape}"
            )
        if isinstance(batch, int) and batch != latency.batch:
            raise InputError(f"{path} takes batches of {batch} only. Give --batch {batch}")
        inputs[given.name] = noise([latency.batch, *shape], _ONNX_TYPES[given.type])
        if "mask" in given.name:
            inputs[given.name].fill_(1)
    return _in_session(session, inputs, latency), list(tensors_in(inputs)[0].shape)


def noise(shape: Sequence[int], dtype: torch.dtype = torch.float32) -> Tensor:
    if not dtype.is_floating_point:  # As an index, 0 is always valid. A mask lets all through.
        return torch.full(shape, dtype == torch.bool, dtype=dtype)
    return torch.randn(shape, dtype=dtype, generator=torch.Generator().manual_seed(0))


def stand_in(build: Callable[[], nn.Module]) -> nn.Module:
    """An untrained module that takes as long as a trained one."""
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        module = build()
        module.eval()
        for layer in module.modules():
            # Exporters drop a bias of zeros, and without one, signals fade into slow denormals.
            if isinstance(layer, nn.modules.batchnorm._BatchNorm) and layer.bias is not None:
                layer.bias.uniform_(0.05, 0.2)
    return module


def _in_torch(
    module: nn.Module, inputs: Sequence[Tensor], latency: Latency, names: Sequence[str] = ()
) -> Call:
    module.to(latency.device)
    inputs = [x.to(latency.device) for x in inputs]
    args, named = ((), dict(zip(names, inputs, strict=True))) if names else (inputs, {})
    if latency.device == "cpu":
        return lambda: module(*args, **named)

    def call() -> None:
        module(*args, **named)
        torch.cuda.synchronize(latency.device)

    return call


def _session(model: bytes | Path, latency: Latency) -> Any:
    extras.require("onnxruntime", "timing an ONNX file")
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = latency.threads, 4
    # Or one session's idle threads would take the cores from the next.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    if latency.device == "cpu":
        return onnxruntime.InferenceSession(model, options, ["CPUExecutionProvider"])
    if "CUDAExecutionProvider" not in onnxruntime.get_available_providers():
        raise InputError(
            "device: this ONNX Runtime runs on no GPU. Install onnxruntime-gpu in its place",
            argument="device",
        )
    providers = [("CUDAExecutionProvider", {"device_id": _gpu(latency)})]
    return onnxruntime.InferenceSession(model, options, providers)


def _in_session(session: Any, inputs: dict[str, Tensor], latency: Latency) -> Call:
    import onnxruntime

    # An exporter leaves out the inputs that nothing reads.
    arrays = {given.name: inputs[given.name].numpy() for given in session.get_inputs()}
    if latency.device == "cpu":
        return lambda: session.run(None, arrays)
    binding = session.io_binding()  # A stage's tensors do not travel to the GPU and back.
    for name, array in arrays.items():
        value = onnxruntime.OrtValue.ortvalue_from_numpy(array, "cuda", _gpu(latency))
        binding.bind_ortvalue_input(name, value)
    for output in session.get_outputs():
        binding.bind_output(output.name, "cuda", _gpu(latency))
    return lambda: (session.run_with_iobinding(binding), binding.synchronize_outputs())


def _gpu(latency: Latency) -> int:
    return int(latency.device.partition(":")[2] or 0)

"""Running a module or an exported file in a runtime, and timing that."""

import contextlib
import io
import math
import platform
import sys
import tempfile
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from raynas import export
from raynas.errors import InputError, SearchError
from raynas.latency.cost import Latency
from raynas.progress import say

Call = Callable[[], object]

VISITS = 5
PAUSE_SECONDS = 0.5
MOST_HELD = 24
NETWORK_SECONDS = 0.2
NOISE = 0.05  # Two timings that differ by less may be of the same thing.
_ONNX_TYPES = {"tensor(float)": torch.float32, "tensor(float16)": torch.float16}


@dataclass(frozen=True)
class Cold:
    """A call that is timed after `others` has been read, as the rest of a network's weights is."""

    call: Call
    others: np.ndarray

    def __call__(self) -> object:
        return self.call()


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


def milliseconds(calls: Iterable[Call], latency: Latency, seconds: float) -> Iterator[float]:
    """The time of each call, from about `seconds` of running it.

    A machine has slow spells, even when idle. So a call is kept while the next ones are being
    made, and timed in several visits, of which the quickest counts.
    """
    held: deque[_Visited] = deque()
    for call in calls:
        held.append(_Visited(call, latency, seconds / VISITS))
        for entry in held:
            if len(held) > MOST_HELD or time.monotonic() > entry.last + PAUSE_SECONDS:
                entry.visit()
        while held and len(held[0].times) == VISITS:
            yield min(held.popleft().times)
    for entry in [*held] * VISITS:
        entry.visit()
    yield from (min(entry.times) for entry in held)


class _Visited:
    def __init__(self, call: Call, latency: Latency, seconds: float) -> None:
        self._call, self._latency, self._seconds = call, latency, seconds
        self.times: list[float] = []
        self.last = -math.inf

    def visit(self) -> None:
        """One thread's CPU time hardly feels other programs. On the wall clock, the quickest tenth
        of the calls are those that were left alone."""
        if len(self.times) == VISITS:
            return
        is_one_thread = self._latency.threads == 1 and self._latency.device == "cpu"
        by_cpu = is_one_thread and sys.platform != "win32"  # There, CPU time ticks every 16 ms.
        clock, taken = time.thread_time if by_cpu else time.perf_counter, list[float]()
        with _threads(self._latency.threads), torch.inference_mode():
            self._call()  # Others have pushed it out of the caches.
            end = clock() + self._seconds
            while clock() < end or len(taken) < 2:
                if isinstance(self._call, Cold):
                    self._call.others.max()
                started = clock()
                self._call()
                taken.append(1e3 * (clock() - started))
        self.times.append(sorted(taken)[(len(taken) - 1) // (2 if by_cpu else 10)])
        self.last = time.monotonic()


def file_ratio(network: nn.Module, shape: Sequence[int], latency: Latency) -> float:
    """How much longer the exported file takes than `quick` makes the network take."""
    try:
        calls = [exported(network, shape, latency), quick_network(network, shape, latency)]
    except SearchError as error:
        say(f"warning: `raynas export` may fail for this space: {error}")
        return 1.0
    real, quickly = milliseconds(calls, latency, NETWORK_SECONDS * 2)
    return real / quickly if abs(real / quickly - 1) > NOISE else 1.0


def quick_network(network: nn.Module, shape: Sequence[int], latency: Latency) -> Call:
    return quick(network, [noise([latency.batch, *shape])], latency)


def quick(module: nn.Module, inputs: Sequence[Tensor], latency: Latency) -> Call:
    """The module in the runtime, in a small part of the time that `raynas export` takes."""
    if latency.runtime == "torch":
        return _in_torch(module, inputs, latency)
    names = [f"input{place}" for place in range(len(inputs))]
    with export.quietly():
        try:
            file: Any = io.BytesIO()
            torch.onnx.export(module, tuple(inputs), file, input_names=names, dynamo=False)
            model = file.getvalue()
        except Exception:  # The old exporter lacks some operations.
            try:
                program = torch.onnx.export(module, tuple(inputs), input_names=names, verbose=False)
            except Exception as error:
                cause = str(error.__cause__ or error).strip().splitlines()[0]
                raise SearchError(f"torch cannot write it as ONNX: {cause}") from error
            assert program is not None
            model = program.model_proto.SerializeToString()
    return _in_session(_session(model, latency), dict(zip(names, inputs, strict=True)), latency)


def exported(network: nn.Module, shape: Sequence[int], latency: Latency) -> Call:
    """The very file that `raynas export` writes."""
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, f"network{latency.suffix}")
        export.export(network, noise([2, *shape]), path, {})
        return loaded(path, latency)[0]


def loaded(path: Path, latency: Latency) -> tuple[Call, list[int]]:
    """A file of one input, and the shape of that input."""
    if latency.runtime == "torch":
        with export.quietly():
            program = torch.export.load(path)
        shape = [latency.batch, *program.example_inputs[0][0].shape[1:]]
        return _in_torch(program.module(), [noise(shape)], latency), shape
    session = _session(path, latency)
    given, *others = session.get_inputs()
    batch, *shape = given.shape
    if others or given.type not in _ONNX_TYPES or not all(isinstance(x, int) for x in shape):
        raise InputError(
            f"{path} cannot be timed: it needs one input, of floats, in which only the batch "
            f"may vary, and it has {', '.join(f'{i.type} {i.shape}' for i in [given, *others])}"
        )
    if isinstance(batch, int) and batch != latency.batch:
        raise InputError(f"{path} takes batches of {batch} only. Give --batch {batch}")
    inputs = noise([latency.batch, *shape], _ONNX_TYPES[given.type])
    return _in_session(session, {given.name: inputs}, latency), list(inputs.shape)


def noise(shape: Sequence[int], dtype: torch.dtype = torch.float32) -> Tensor:
    if not dtype.is_floating_point:
        return torch.zeros(shape, dtype=dtype)  # As an index, 0 is always valid.
    return torch.randn(shape, dtype=dtype, generator=torch.Generator().manual_seed(0))


def stand_in(build: Callable[[], nn.Module]) -> nn.Module:
    """An untrained module that takes as long as a trained one."""
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        module = build().eval()
        for layer in module.modules():
            # Exporters drop a bias of zeros, and without one, signals fade into slow denormals.
            if isinstance(layer, nn.modules.batchnorm._BatchNorm) and layer.bias is not None:
                layer.bias.uniform_(0.05, 0.2)
    return module


def _in_torch(module: nn.Module, inputs: Sequence[Tensor], latency: Latency) -> Call:
    module, inputs = module.to(latency.device), [x.to(latency.device) for x in inputs]
    if latency.device == "cpu":
        return lambda: module(*inputs)
    return lambda: (module(*inputs), torch.cuda.synchronize(latency.device))


def _session(model: bytes | Path, latency: Latency) -> Any:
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
    feed = {given.name: inputs[given.name].numpy() for given in session.get_inputs()}
    if latency.device == "cpu":
        return lambda: session.run(None, feed)
    binding = session.io_binding()  # A stage's tensors do not travel to the GPU and back.
    for name, array in feed.items():
        value = onnxruntime.OrtValue.ortvalue_from_numpy(array, "cuda", _gpu(latency))
        binding.bind_ortvalue_input(name, value)
    for output in session.get_outputs():
        binding.bind_output(output.name, "cuda", _gpu(latency))
    return lambda: (session.run_with_iobinding(binding), binding.synchronize_outputs())


def _gpu(latency: Latency) -> int:
    return int(latency.device.partition(":")[2] or 0)


@contextlib.contextmanager
def _threads(count: int) -> Iterator[None]:
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)

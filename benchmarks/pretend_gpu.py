"""A pretend CUDA device: CPU tensors that claim to be on a card, under CUDA's rules on mixing.

Values are real, and operations and the host's waits are counted. It shows nothing of speed, memory,
streams or cuDNN. torch's `FakeTensorMode` has no values, so it could not show a wrong score.
"""

import contextlib
import threading
import traceback
from collections import Counter
from types import SimpleNamespace
from unittest import mock

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

aten = torch.ops.aten
DEVICE = torch.device("cuda", 0)
MEMORY = 80 << 30
INDEXING = (aten.index, aten.index_put_, aten.index_put, aten._index_put_impl_)
READING = (aten._local_scalar_dense, aten.equal, aten.nonzero, aten.allclose, aten.masked_select)


def tensors_of(value):
    return [leaf for leaf in tree_leaves(value) if isinstance(leaf, Tensor)]


def is_on_card(tensor):
    with torch._C.DisableTorchFunction():
        has_storage = not (tensor.is_meta or tensor.is_mkldnn)
        return has_storage and getattr(tensor.untyped_storage(), "is_on_card", False)


def placed(tensor, on_card=True):
    with torch._C.DisableTorchFunction():
        if not (tensor.is_meta or tensor.is_mkldnn):
            tensor.untyped_storage().is_on_card = on_card
    return tensor


def is_cuda(device):
    return device is not None and torch.device(device).type == "cuda"


def launches(func):
    """Whether an operation runs anything on its device."""
    return not func.is_view and "empty" not in func.__name__


class Card:
    def __init__(self):
        self.operations = 0
        self.waits = Counter()  # By line of code.
        self.seeds = []
        self.broken = threading.Lock()  # Held after a device-side assert. A trial cannot undo it.
        self.captured = None  # The calls of the graph that is being captured.

    def wait(self):
        if self.broken.locked():
            raise RuntimeError("CUDA error: device-side assert triggered")
        if self.captured is not None:
            raise RuntimeError("CUDA error: operation not permitted when stream is capturing")
        frames = reversed(traceback.extract_stack())
        own = (x for x in frames if x.filename != __file__ and "-packages" not in x.filename)
        frame = next(own)
        self.waits[f"{frame.filename}:{frame.lineno}"] += 1


class _Devices(TorchFunctionMode):
    """What Python code sees: a tensor's device, and moves between devices."""

    def __init__(self, card):
        super().__init__()
        self.card = card

    def __torch_function__(self, func, types, args=(), kwargs=None):
        kwargs, name = dict(kwargs or {}), getattr(func, "__name__", "")
        tensor = args[0] if args and isinstance(args[0], Tensor) else None
        if tensor is not None and name in ("to", "cpu", "cuda"):
            return self._moved(name, args, kwargs)
        if tensor is not None and is_on_card(tensor):
            claims = {"device": DEVICE, "is_cuda": True, "is_cpu": False}
            if name == "__get__" and (asked := getattr(func.__self__, "__name__", "")) in claims:
                return claims[asked]
            if name in ("numpy", "__array__"):
                raise TypeError("can't convert cuda:0 device type tensor to numpy")
            if name in ("tolist", "new_tensor"):
                self.card.wait()
            if name in ("__deepcopy__", "new_tensor"):
                return placed(func(*args, **kwargs))
        if is_cuda(kwargs.get("device")) and name != "_parse_to":
            if name in ("tensor", "as_tensor"):
                self.card.wait()
            return placed(func(*args, **kwargs | {"device": "cpu"}))
        return func(*args, **kwargs)

    def _moved(self, name, args, kwargs):
        tensor, *rest = args
        copy = kwargs.pop("copy", False)
        if name != "to":
            rest = [name]
        elif rest and isinstance(rest[0], Tensor):
            rest = [DEVICE if is_on_card(rest[0]) else rest[0].device, rest[0].dtype]
        device, dtype, is_lazy, layout = torch._C._nn._parse_to(*rest, **kwargs)
        on_card = is_on_card(tensor) if device is None else is_cuda(device)
        moves = on_card != is_on_card(tensor)
        if moves and not is_lazy:
            self.card.wait()
        options = {"copy": copy or moves, "memory_format": layout or torch.preserve_format}
        return placed(tensor.to("cpu" if is_cuda(device) else device, dtype, **options), on_card)


class _Kernels(TorchDispatchMode):
    """What each operation does: it refuses mixed devices, and its outputs stay on the card."""

    def __init__(self, card):
        super().__init__()
        self.card = card

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        card, kwargs, kind = self.card, kwargs or {}, func.overloadpacket
        given = tensors_of((args, kwargs))
        if not any(map(is_on_card, given)):
            return func(*args, **kwargs)
        on_host = [x for x in given if not is_on_card(x) and x.ndim and x.numel()]
        is_copy = kind in (aten.copy_, aten._foreach_copy_)
        # Autograd makes some tensors below the reach of `_Devices`.
        is_exempt = kind is aten.set_ or torch._C._current_graph_task_id() >= 0
        if kind in READING or (on_host and (is_copy or kind in INDEXING)):
            card.wait()
        elif (on_host and not is_exempt) or func.namespace == "mkldnn":
            raise RuntimeError(f"Expected all tensors to be on the same device: {func}")
        outputs = func(*args, **kwargs)
        for output in () if is_copy else tensors_of(outputs):
            placed(output)
        if card.captured is not None:
            card.captured.append((func, args, kwargs, outputs))
        else:
            card.operations += launches(func)
        return outputs


class _Graph:
    """It replays the captured operations on the very same tensors."""

    def __init__(self, card):
        self.card, self.calls = card, []

    @contextlib.contextmanager
    def capturing(self, pool=None, **_):
        self.card.wait()
        self.card.captured = self.calls
        try:
            yield
        finally:
            self.card.captured = None

    def replay(self):
        before = self.card.operations
        for func, args, kwargs, outputs in self.calls:
            again = func(*args, **kwargs)
            for old, new in zip(tensors_of(outputs), tensors_of(again), strict=True):
                if old.untyped_storage().data_ptr() != new.untyped_storage().data_ptr():
                    old.copy_(new)
        self.card.operations = before + 1


@contextlib.contextmanager
def card():
    found, stream = Card(), SimpleNamespace(wait_stream=lambda other: None)
    cuda = {
        "is_available": lambda: True,
        "is_initialized": lambda: True,
        "device_count": lambda: 1,
        "get_device_name": lambda device=None: "a pretend card",
        "mem_get_info": lambda device=None: (MEMORY, MEMORY),
        "empty_cache": lambda: None,
        "is_bf16_supported": lambda **_: True,
        "synchronize": lambda device=None: found.wait(),
        "manual_seed": found.seeds.append,
        "manual_seed_all": found.seeds.append,
        "get_rng_state": lambda device=None: torch.tensor(found.seeds[-1:]),
        "set_rng_state": lambda state, device=None: found.seeds.extend(state.tolist()),
        "Stream": lambda device=None: stream,
        "current_stream": lambda device=None: stream,
        "stream": lambda _: contextlib.nullcontext(),
        "is_current_stream_capturing": lambda: found.captured is not None,
        "CUDAGraph": lambda: _Graph(found),
        "graph": _Graph.capturing,
        "graph_pool_handle": lambda: (0, 1),
    }
    with (
        mock.patch.multiple(torch.cuda, **cuda),
        mock.patch("torch.accelerator.current_accelerator", lambda **_: None),
        mock.patch.object(Tensor, "record_stream", lambda *_: None),
        _Kernels(found),
        _Devices(found),
    ):
        yield found

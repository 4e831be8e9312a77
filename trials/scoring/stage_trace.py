"""What a stage does with its inputs, found by running it on two random examples."""

import contextlib
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils import _pytree as pytree

from raynas.spaces.stage import Stage
from raynas.system.scoped import seeded
from trials.data.split import laid_out
from trials.scoring.fusion import ACTIVATIONS, Chain, fuse
from trials.training.batch_norm import norms_of, norms_to_calibrate
from trials.training.channels_last import in_order, is_layout_fault, set_layout

EXAMPLES = 2
ELEMENT_WORK = 10  # Writing one element takes about as long as so many multiply-adds.
UNREAD = torch.empty(0, device="meta")  # Replaces an input that is only passed through.

Form = tuple[torch.Size, torch.dtype]


class Uncacheable(Exception):
    """A stage's outputs cannot be reused by another network."""


@dataclass(frozen=True)
class StageTrace:
    """What the scorer must know of a stage to fuse its layers and cache its outputs."""

    nesting: Any  # The pytree structure of its outputs.
    forms: list[Form]  # Of each output, for `EXAMPLES` examples.
    passed_through: dict[int, int]  # For each output that is an unchanged input, the input's index.
    unread: set[int]  # The inputs that are only passed through.
    chains: list[Chain]  # The layers that can be fused.
    default_layout: bool  # It cannot run channels-last.
    writes: bool  # It changes its input.
    has_weights: bool
    has_norms: bool  # Any that calibration changes.
    work: float  # For one example, in multiply-adds.

    @property
    def size(self) -> float:
        """The bytes that it makes for one example."""
        made = [form for place, form in enumerate(self.forms) if place not in self.passed_through]
        return sum(shape.numel() * dtype.itemsize for shape, dtype in made) / EXAMPLES


@torch.no_grad()
def examine(stage: Stage, nesting: Any, forms: Sequence[Form]) -> StageTrace:
    """The trace depends on the stage's recipe and input shapes, never on weights or data."""
    with seeded(0):
        module = stage.build()
        for norm in norms_of(module):  # Or a batch norm that was left out would go unnoticed.
            if norm.track_running_stats:
                norm.running_mean.normal_()
        inputs = [
            (torch.randn if dtype.is_floating_point else torch.zeros)(shape, dtype=dtype)
            for shape, dtype in forms
        ]
        try:
            trace, expected = _watch(module, nesting, inputs, ordered=False)
        except RuntimeError as error:
            if not is_layout_fault(error):
                raise
            trace, expected = _watch(module, nesting, inputs, ordered=True)
        # The watcher misses reads by compiled code, so check the trace against a second run.
        with contextlib.suppress(Exception):
            if _reproduces(trace, module, nesting, inputs, expected):
                return trace
    return replace(trace, passed_through={}, unread=set(), chains=[])


def _fresh(inputs: Sequence[Tensor], ordered: bool) -> list[Tensor]:
    return [in_order(x) if ordered else laid_out(x.clone()) for x in inputs]


def _watch(
    module: nn.Module, nesting: Any, inputs: list[Tensor], ordered: bool
) -> tuple[StageTrace, list[Tensor]]:
    given = _fresh(inputs, ordered)
    set_layout(module, ordered)
    module.eval()
    given_before, buffers_before = [*map(_identity, given)], [*map(_identity, module.buffers())]
    random_state = torch.get_rng_state()
    with _Watcher() as watcher, watcher.hooked(module):
        outputs, nested = pytree.tree_flatten(module(nesting.unflatten(given)))
    if not all(isinstance(output, Tensor) for output in outputs):
        raise Uncacheable("it hands on something other than tensors")
    draws = not random_state.equal(torch.get_rng_state())
    if draws or buffers_before != [*map(_identity, module.buffers())]:
        raise Uncacheable("it draws random numbers or keeps a state")
    writes = given_before != [*map(_identity, given)] or not all(map(torch.equal, given, inputs))
    if writes and len(given) > 1:
        raise Uncacheable("it changes one of several inputs, which may share their memory")
    places = {} if writes or watcher.branches else {id(x): at for at, x in enumerate(given)}
    passed_through = {at: places[id(y)] for at, y in enumerate(outputs) if id(y) in places}
    unread = {at for at in passed_through.values() if not watcher.reads[_identity(given[at])]}
    watcher.reads.update(map(_identity, outputs))
    trace = StageTrace(
        nested,
        [(output.shape, output.dtype) for output in outputs],
        passed_through,
        unread,
        [] if watcher.branches else list(watcher.chains()),
        ordered,
        writes,
        has_weights=bool(module.state_dict()),
        has_norms=bool(norms_to_calibrate(module)),
        work=watcher.work / EXAMPLES,
    )
    return trace, outputs


def _reproduces(
    trace: StageTrace, module: nn.Module, nesting: Any, inputs: list[Tensor], expected: list[Tensor]
) -> bool:
    if not trace.default_layout:
        for fused in fuse(module, trace.chains):
            fused.validate()
    given = _fresh(inputs, trace.default_layout)
    for place in trace.unread:
        given[place] = UNREAD
    outputs = pytree.tree_leaves(module(nesting.unflatten(given)))
    return all(
        place in trace.passed_through or torch.allclose(found, wanted, 1e-3, 1e-4, equal_nan=True)
        for place, (found, wanted) in enumerate(zip(outputs, expected, strict=True))
    )


_Identity = tuple[int, int]
_VALUE_READS = {"__bool__", "__int__", "__float__", "__index__", "__array__", "__contains__"}
_VALUE_READS |= {"item", "tolist", "numpy", "equal", "allclose", "nonzero", "is_nonzero"}


def _identity(tensor: Tensor) -> _Identity:
    """It changes when the tensor is modified in place."""
    with torch._C.DisableTorchFunction():
        return id(tensor), tensor._version


class _Watcher(TorchFunctionMode):
    """Counts the reads of each tensor and the work done, and finds chains of layers to fuse."""

    def __init__(self) -> None:
        super().__init__()
        self.reads: Counter[_Identity] = Counter()
        self.work = 0
        self.branches = False  # It reads values, so its control flow may depend on its inputs.
        self._calls: dict[str, list[Any]] = {}  # Of layers that can be fused: kind, input, output.
        self._refused: set[str] = set()
        self._alive: list[Any] = []  # So that no id is given out twice.
        self._is_inside = False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        tensors = [x for x in pytree.tree_leaves((args, kwargs)) if isinstance(x, Tensor)]
        if not self._is_inside:
            self.reads.update(map(_identity, tensors))
        self.branches |= getattr(func, "__name__", "") in _VALUE_READS
        result = func(*args, **kwargs or {})
        self._alive += tensors, result
        if isinstance(result, Tensor):
            is_product = func in (torch.conv2d, nn.functional.linear) and len(tensors) > 1
            macs = tensors[1].shape[1:].numel() if is_product else 0
            self.work += result.numel() * (ELEMENT_WORK + macs)
        return result

    @contextlib.contextmanager
    def hooked(self, module: nn.Module) -> Iterator[None]:
        with contextlib.ExitStack() as hooks:
            for path, layer in module.named_modules():
                is_altered = layer._forward_hooks or layer._forward_pre_hooks
                is_altered = is_altered or {"forward", "_conv_forward"} & vars(layer).keys()
                if _role(layer) is not None and not is_altered:
                    enter, leave = partial(self._enter, path), partial(self._leave, path)
                    hooks.enter_context(layer.register_forward_pre_hook(enter))
                    hooks.enter_context(layer.register_forward_hook(leave))
            yield

    def _enter(self, path: str, layer: nn.Module, args: Any) -> None:
        """All that a layer does with its input counts as one reading."""
        if path in self._calls or not args:
            self._refused.add(path)
        if args:
            self._calls[path] = [_role(layer), _identity(args[0]), None]
            self.reads[_identity(args[0])] += 1
            self._is_inside = True

    def _leave(self, path: str, layer: nn.Module, args: Any, output: Tensor) -> None:
        if args and output.ndim == 4:
            self._calls[path][2] = _identity(output)
        self._is_inside = False

    def chains(self) -> Iterator[Chain]:
        calls = {p: call for p, call in self._calls.items() if call[2] and p not in self._refused}
        sole_reader = {given: p for p, (_, given, _) in calls.items() if self.reads[given] == 1}
        for path, (role, _, made) in calls.items():
            if role == "conv":
                found: dict[str, str | None] = {"norm": None, "activation": None}
                for wanted in found:
                    if (reader := sole_reader.get(made)) and calls[reader][0] == wanted:
                        found[wanted], made = reader, calls[reader][2]
                yield Chain(path, **found)


def _role(layer: nn.Module) -> str | None:
    """By the exact class: a subclass may do anything."""
    if type(layer) is nn.BatchNorm2d:
        return "norm" if layer.track_running_stats else None
    if type(layer) is nn.Conv2d:
        return "conv"
    return "activation" if type(layer) in ACTIVATIONS else None

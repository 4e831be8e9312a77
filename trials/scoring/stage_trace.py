"""What a stage does with its inputs, found by watching it run on two made-up examples."""

import contextlib
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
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
from trials.training.channels_last import in_order, is_layout_fault

EXAMPLES = 2
ELEMENT_WORK = 10  # Writing one element takes about as long as so many multiply-adds.
UNREAD = torch.empty(0, device="meta")  # It stands in for an input that is only handed on.

Form = tuple[torch.Size, torch.dtype]


class Unfit(Exception):
    """A stage whose outputs cannot be kept for another network."""


@dataclass(frozen=True)
class StageTrace:
    nesting: Any  # Of its outputs.
    forms: list[Form]  # Of each output, for `EXAMPLES` examples.
    handed_on: dict[int, int]  # By an output's place, that of the input which it is.
    unread: set[int]  # The inputs that are only handed on.
    chains: list[Chain]
    in_order: bool  # It cannot run channels-last.
    writes: bool  # It changes its input.
    has_weights: bool
    has_norms: bool  # Any that calibration changes.
    work: float  # For one example, in multiply-adds.

    @property
    def size(self) -> float:
        """The bytes that it makes for one example."""
        made = [form for place, form in enumerate(self.forms) if place not in self.handed_on]
        return sum(shape.numel() * dtype.itemsize for shape, dtype in made) / EXAMPLES


def lay_out(module: nn.Module, ordered: bool) -> nn.Module:
    for parameter in module.parameters():
        parameter.data = (in_order if ordered else laid_out)(parameter.data)
    module.eval()
    return module


@torch.no_grad()
def examine(stage: Stage, nesting: Any, forms: Sequence[Form]) -> StageTrace:
    """It depends on the stage's recipe and its inputs' shapes, never on weights or data."""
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
            anatomy, expected = _watch(module, nesting, inputs, ordered=False)
        except RuntimeError as error:
            if not is_layout_fault(error):
                raise
            anatomy, expected = _watch(module, nesting, inputs, ordered=True)
        # Compiled code reads tensors unseen, so what was seen is put to the test.
        with contextlib.suppress(Exception):
            if _holds(anatomy, module, nesting, inputs, expected):
                return anatomy
    return replace(anatomy, handed_on={}, unread=set(), chains=[])


def _fresh(inputs: Sequence[Tensor], ordered: bool) -> list[Tensor]:
    return [in_order(x) if ordered else laid_out(x.clone()) for x in inputs]


def _watch(
    module: nn.Module, nesting: Any, inputs: list[Tensor], ordered: bool
) -> tuple[StageTrace, list[Tensor]]:
    given = _fresh(inputs, ordered)
    before = [*map(_identity, given)], [*map(_identity, lay_out(module, ordered).buffers())]
    chance = torch.get_rng_state()
    with _Watcher() as watcher, watcher.hooked(module):
        outputs, nested = pytree.tree_flatten(module(nesting.unflatten(given)))
    if not all(isinstance(output, Tensor) for output in outputs):
        raise Unfit("it hands on something other than tensors")
    if not chance.equal(torch.get_rng_state()) or before[1] != [*map(_identity, module.buffers())]:
        raise Unfit("it draws random numbers or keeps a state")
    writes = before[0] != [*map(_identity, given)] or not all(map(torch.equal, given, inputs))
    if writes and len(given) > 1:
        raise Unfit("it changes one of several inputs, which may share their memory")
    places = {} if writes or watcher.branches else {id(x): at for at, x in enumerate(given)}
    handed_on = {at: places[id(y)] for at, y in enumerate(outputs) if id(y) in places}
    unread = {at for at in handed_on.values() if not watcher.reads[_identity(given[at])]}
    watcher.reads.update(map(_identity, outputs))
    anatomy = StageTrace(
        nested,
        [(output.shape, output.dtype) for output in outputs],
        handed_on,
        unread,
        [] if watcher.branches else list(watcher.chains()),
        ordered,
        writes,
        has_weights=bool(module.state_dict()),
        has_norms=bool(norms_to_calibrate(module)),
        work=watcher.work / EXAMPLES,
    )
    return anatomy, outputs


def _holds(
    anatomy: StageTrace,
    module: nn.Module,
    nesting: Any,
    inputs: list[Tensor],
    expected: list[Tensor],
) -> bool:
    for fused in [] if anatomy.in_order else fuse(module, anatomy.chains):
        fused.validate()
    given = _fresh(inputs, anatomy.in_order)
    for place in anatomy.unread:
        given[place] = UNREAD
    outputs = pytree.tree_leaves(module(nesting.unflatten(given)))
    return all(
        place in anatomy.handed_on or torch.allclose(found, wanted, 1e-3, 1e-4, equal_nan=True)
        for place, (found, wanted) in enumerate(zip(outputs, expected, strict=True))
    )


_Identity = tuple[int, int]
_LOOKS = {"__bool__", "__int__", "__float__", "__index__", "__array__", "__contains__"}
_LOOKS |= {"item", "tolist", "numpy", "equal", "allclose", "nonzero", "is_nonzero"}


def _identity(tensor: Tensor) -> _Identity:
    """A tensor that is changed in place becomes another."""
    with torch._C.DisableTorchFunction():
        return id(tensor), tensor._version


class _Watcher(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self.reads: Counter[_Identity] = Counter()
        self.work = 0
        self.branches = False  # It looks at values, so other inputs may take another way.
        self._calls: dict[str, list[Any]] = {}  # Of layers that can be fused: kind, input, output.
        self._refused: set[str] = set()
        self._alive: list[Any] = []  # So that no id is given out twice.
        self._is_inside = False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        tensors = [x for x in pytree.tree_leaves((args, kwargs)) if isinstance(x, Tensor)]
        if not self._is_inside:
            self.reads.update(map(_identity, tensors))
        self.branches |= getattr(func, "__name__", "") in _LOOKS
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
                    enter, leave = self._hooks(path)
                    hooks.enter_context(layer.register_forward_pre_hook(enter))
                    hooks.enter_context(layer.register_forward_hook(leave))
            yield

    def _hooks(self, path: str) -> tuple[Any, Any]:
        """All that a layer does with its input counts as one reading."""

        def enter(layer: nn.Module, args: Any) -> None:
            if path in self._calls or not args:
                self._refused.add(path)
            if args:
                self._calls[path] = [_role(layer), _identity(args[0]), None]
                self.reads[_identity(args[0])] += 1
                self._is_inside = True

        def leave(layer: nn.Module, args: Any, output: Tensor) -> None:
            if args and output.ndim == 4:
                self._calls[path][2] = _identity(output)
            self._is_inside = False

        return enter, leave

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
    return (
        "conv" if type(layer) is nn.Conv2d else "activation" if type(layer) in ACTIVATIONS else None
    )

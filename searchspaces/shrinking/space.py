"""`shrink`, and the checks of its arguments."""

import contextlib
import io
from collections.abc import Callable, Iterator, Sequence
from numbers import Integral, Real
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.weak import WeakIdKeyDictionary

from raynas.errors import InputError, gist, require_number, suggestion
from raynas.networks.export import quietly
from raynas.networks.macs import tensors_in
from raynas.networks.modules import (
    allow_pickling,
    copy_module,
    held_in_eval,
    hold_in_eval,
    recompute_weights,
)
from raynas.spaces.family import Family
from raynas.spaces.space import Space
from raynas.spaces.stage import Stage
from searchspaces.shrinking.elastic import Elastic
from searchspaces.shrinking.tracing import untraceable

# Weights that decay has all but erased give denormal products, on which CPUs are very slow.
NEGLIGIBLE = 1e-15


def shrink(
    model: nn.Module,
    *,
    shape: Sequence[int],
    widths: Sequence[float] = (0.25, 0.5, 0.75, 1.0),
    multiple: int = 8,
    depth: bool = True,
    keep: Sequence[str] = (),
) -> Space:
    """The narrower and shallower versions of your own trained model.

    `shape` is that of one input. `widths` are shares of each layer's channels, rounded to a
    `multiple`. With `depth`, residual blocks may be skipped. Modules named in `keep` stay whole.
    The space's `weights` are the model's, sorted by importance, and its `largest` is the model.
    """
    if not (_all_of(shape, Integral) and min(shape) > 0):
        raise InputError(
            f"shape: {shape!r} is not the shape of one input, such as (3, 224, 224)",
            argument="shape",
        )
    if not (_all_of(widths, Real) and all(0 < share <= 1 for share in widths)):
        raise InputError(
            f"widths: {widths!r} is not a list of shares above 0 and up to 1, such as (0.5, 1.0)",
            argument="widths",
        )
    require_number("multiple", multiple, 1, whole=True)
    shape, shares = tuple(map(int, shape)), sorted({*map(float, widths), 1.0})
    with torch.random.fork_rng(devices=[]), torch.inference_mode(False):
        torch.default_generator.manual_seed(0)
        example = torch.randn(3, *shape)
        own = _copied(model)
        frozen = _unfreeze(own)
        example = _as_tokens(own, example)
        _dry_run(own, example)
        try:
            elastic = Elastic(own, example, shares, int(multiple), depth, _kept(keep, own))
        except InputError:
            raise
        except Exception as error:  # It runs the model's code, which may raise anything.
            raise untraceable("", own, gist(error)) from error
        elastic.freeze(frozen)
    return Space(Family(shrunk, {"model": elastic, "shape": shape}, pretrained=elastic))


def shrunk(
    choose: Callable[[str, Any], Any], model: Elastic, classes: int | None = None
) -> Iterator[Stage]:
    yield from model.stages(choose, classes)


def _all_of(values: Any, kind: type) -> bool:
    return isinstance(values, list | tuple) and all(isinstance(x, kind) for x in values or [None])


def _copied(model: Any) -> nn.Module:
    """In single precision on the CPU."""
    while isinstance(model, nn.DataParallel | nn.parallel.DistributedDataParallel):
        model = model.module
    model = getattr(model, "_orig_mod", model)  # From torch.compile.
    if not isinstance(model, nn.Module) or isinstance(model, torch.jit.ScriptModule):
        raise InputError(
            f"shrink needs the model as an nn.Module, not a {type(model).__name__}. Build it "
            "in Python, and load its weights with load_state_dict",
            argument="model",
        )
    try:
        own = copy_module(model)
        own.to("cpu")
        own.float()
    except Exception as error:
        raise InputError(
            f"shrink cannot copy {type(model).__name__}: {gist(error)}", argument="model"
        ) from error
    for name, tensor in (*own.named_parameters(), *own.named_buffers()):
        if nn.parameter.is_lazy(tensor):
            raise InputError(f"the model's {name} has no values yet", argument="model")
        if tensor.is_floating_point():
            tensor.data = tensor.data.masked_fill(tensor.abs() < NEGLIGIBLE, 0).contiguous()
    recompute_weights(own)
    allow_pickling(own)
    return own


def _unfreeze(model: nn.Module) -> set[str]:
    """Make the model ready to trace, and return the paths of the parameters that were frozen.

    Without gradients torch takes fused operators, through which channels cannot be followed. The
    trace drops the model's own `train`, so layers that it keeps in `eval` mode are pinned there.
    """
    held = held_in_eval(model)
    model.train()  # It may freeze parameters too.
    parameters = list(model.named_parameters(remove_duplicate=False))
    frozen = {path for path, parameter in parameters if not parameter.requires_grad}
    model.eval()
    for layer in held:
        if held.issuperset(layer.modules()):
            hold_in_eval(layer)
    for _, parameter in parameters:
        parameter.requires_grad_(parameter.is_floating_point())
    for buffer in model.buffers():
        buffer.requires_grad_(False)
    return frozen


def _kept(keep: Any, model: nn.Module) -> list[str]:
    names = [name for name, _ in model.named_modules() if name]
    listed = list(keep) if isinstance(keep, list | tuple | set) else [keep]
    for name in listed:
        if name not in names:
            raise InputError(
                f"keep: {name!r} is not a name in model.named_modules().{suggestion(name, names)}",
                argument="keep",
            )
    return listed


def _as_tokens(model: nn.Module, noise: Tensor) -> Tensor:
    """Token ids of the same shape, if the model has embeddings and cannot take the noise."""
    tables = [m for m in model.modules() if isinstance(m, nn.Embedding | nn.EmbeddingBag)]
    if not tables:
        return noise
    try:
        with torch.no_grad():
            model(noise.clone())
    except Exception:  # The model's code may raise anything.
        count = min(table.num_embeddings for table in tables)
        return torch.randint(min(1, count - 1), count, noise.shape)  # 0 is often padding.
    return noise


def _dry_run(model: nn.Module, example: Tensor) -> None:
    """Run the model once, to name the layer at which it cannot be used."""
    running: list[tuple[str, nn.Module]] = []
    hooks = []

    def leave(*_: Any) -> None:
        running.pop()

    for entry in model.named_modules():
        hooks.append(entry[1].register_forward_pre_hook(lambda *_, e=entry: running.append(e)))
        hooks.append(entry[1].register_forward_hook(leave))
    try:
        with torch.no_grad(), _ValueReads(given := example.clone(), running) as reads:
            output = model(given)
    except Exception as error:
        path, layer = running[-1] if running else ("", model)
        raise InputError(
            f"{path or 'the model'} ({type(layer).__name__}) fails on inputs of shape "
            f"{tuple(example.shape[1:])}: {gist(error)}. `shape` is that of one input, without "
            "the batch",
            argument="shape",
        ) from error
    for hook in hooks:
        hook.remove()
    if reads.first and not _exports(model, example):
        reason = "what it does depends on the values of its input, which an export cannot follow"
        raise untraceable(reads.first[0], reads.first[1], reason)
    if not isinstance(output, Tensor):
        raise InputError(
            f"{type(model).__name__} returns a {type(output).__name__}, and shrink needs one "
            "tensor. Wrap it in a module that returns the scores",
            argument="model",
        )
    if not output.isfinite().all():
        raise InputError(f"{type(model).__name__} gives NaN or infinity", argument="model")


def _exports(model: nn.Module, example: Tensor) -> bool:
    """Whether torch can export it. Some code, as for masks, reads values only in eager mode."""
    try:
        with quietly(), contextlib.redirect_stderr(io.StringIO()):  # torch prints the graph.
            torch.export.export(copy_module(model), (example.clone(),))
    except Exception:
        return False
    return True


class _ValueReads(TorchDispatchMode):
    """Finds the first layer that turns anything computed from the input into a Python number."""

    def __init__(self, given: Tensor, running: list[tuple[str, nn.Module]]) -> None:
        super().__init__()
        self.running = running
        self.first: tuple[str, nn.Module] | None = None
        self.derived = WeakIdKeyDictionary({given: True})

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if any(x in self.derived for x in tensors_in((args, kwargs))):
            if torch.Tag.data_dependent_output in func.tags:
                self.first = self.first or self.running[-1]
            self.derived.update(dict.fromkeys(tensors_in(result), True))
        return result

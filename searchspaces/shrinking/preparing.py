"""Making a copy of the user's model ready to trace, and refusing one that cannot be."""

import contextlib
import io
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.weak import WeakIdKeyDictionary

from raynas.errors import InputError, gist, listing
from raynas.networks.batch import Inputs, InputSpec, call, cloned, tensors_in
from raynas.networks.export import quietly
from raynas.networks.modules import (
    allow_pickling,
    copy_module,
    held_in_eval,
    hold_in_eval,
    recompute_weights,
)
from raynas.networks.outputs import top_level
from searchspaces.shrinking.tracing import untraceable

# Weights that decay has all but erased give denormal products, on which CPUs are very slow.
NEGLIGIBLE = 1e-15

Running = list[tuple[str, nn.Module]]  # The modules that have been entered, the innermost last.


def unwrapped(model: Any) -> nn.Module:
    while isinstance(model, nn.DataParallel | nn.parallel.DistributedDataParallel):
        model = model.module
    model = getattr(model, "_orig_mod", model)  # From torch.compile.
    if not isinstance(model, nn.Module) or isinstance(model, torch.jit.ScriptModule):
        raise InputError(
            f"shrink needs the model as an nn.Module, not a {type(model).__name__}. Build it "
            "in Python, and load its weights with load_state_dict",
            argument="model",
        )
    return model


def copied(model: nn.Module) -> nn.Module:
    """In single precision on the CPU, and in `eval` mode."""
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
    own.eval()
    return own


def unfreeze(model: nn.Module) -> set[str]:
    """Make the model ready to trace, and return the paths of the parameters that were frozen.

    Without gradients torch takes fused operators, through which channels cannot be followed. The
    trace drops the model's own `train`, so layers that it keeps in `eval` mode are pinned there.
    """
    allow_pickling(model)
    if getattr(getattr(model, "config", None), "use_cache", False):
        model.config.use_cache = False  # type: ignore[union-attr]  # Nothing is generated.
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


def dry_run(model: nn.Module, spec: InputSpec, example: Inputs) -> tuple[str, nn.Module] | None:
    """Run the model once, to name the layer at which it cannot be used.

    Returns the first layer that turns anything computed from the input into a Python number.
    """
    running: Running = [("", model)]

    def leave(*_: Any) -> None:
        running.pop()

    with contextlib.ExitStack() as hooks:
        for entry in model.named_modules():
            enter = entry[1].register_forward_pre_hook(lambda *_, e=entry: running.append(e))
            hooks.enter_context(enter)
            hooks.enter_context(entry[1].register_forward_hook(leave))
        try:
            with torch.no_grad(), _ValueReads(given := cloned(example), running) as reads:
                outputs = call(model, given)
        except Exception as error:
            raise _failure(*running[-1], spec, error) from error
    _check_outputs(model, outputs)
    return reads.first


def _failure(path: str, layer: nn.Module, spec: InputSpec, error: Exception) -> InputError:
    where = f"{path or 'the model'} ({type(layer).__name__})"
    if not spec.is_single or spec.length:
        return InputError(f"{where} fails on {spec}: {gist(error)}", argument="data")
    return InputError(
        f"{where} fails on inputs of shape {spec.shape}: {gist(error)}. `shape` is that of one "
        "input, without the batch. For a model with several inputs, give data= in its place",
        argument="shape",
    )


def _check_outputs(model: nn.Module, outputs: Any) -> None:
    name, tensors = type(model).__name__, top_level(outputs).values()
    if not any(tensor.ndim for tensor in tensors):
        what = f"a {type(outputs).__name__}"
        if isinstance(outputs, list | tuple) and outputs and isinstance(outputs[0], dict):
            what = f"a dict of {listing(outputs[0])} for each example"
        sizes = {k: sum(x.numel() for x in m.parameters()) for k, m in model.named_children()}
        part = "backbone" if "backbone" in sizes else max(sizes, key=sizes.__getitem__, default="")
        raise InputError(
            f"{name} returns {what}, and shrink needs a tensor with a row for each example, or a "
            "tuple or dict of such tensors"
            + (f". Shrink a part that gives those, such as model.{part}" if part else ""),
            argument="model",
        )
    if not all(tensor.isfinite().all() for tensor in tensors):
        raise InputError(f"{name} gives NaN or infinity", argument="model")


def reads_values(forward: Callable[[Inputs], Any], example: Inputs) -> bool:
    with torch.no_grad(), _ValueReads(given := cloned(example), [("", nn.Module())]) as reads:
        forward(given)
    return reads.first is not None


def require_export(model: nn.Module, example: Inputs, reader: tuple[str, nn.Module]) -> None:
    """Refuse the model unless torch can export it. Some code reads values only in eager mode."""
    try:
        with quietly(), contextlib.redirect_stderr(io.StringIO()):  # torch prints the graph.
            arguments = call(lambda *args, **kwargs: (args, kwargs), cloned(example))
            torch.export.export(copy_module(model), *arguments)
    except Exception:
        reason = "what it does depends on the values of its input, which an export cannot follow"
        raise untraceable(*reader, reason) from None


class _ValueReads(TorchDispatchMode):
    """Finds the first layer that turns anything computed from the input into a Python number."""

    def __init__(self, given: Inputs, running: Running) -> None:
        super().__init__()
        self.running = running
        self.first: tuple[str, nn.Module] | None = None
        self.derived = WeakIdKeyDictionary(dict.fromkeys(tensors_in(given), True))

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if any(x in self.derived for x in tensors_in((args, kwargs))):
            if torch.Tag.data_dependent_output in func.tags:
                self.first = self.first or self.running[-1]
            self.derived.update(dict.fromkeys(tensors_in(result), True))
        return result

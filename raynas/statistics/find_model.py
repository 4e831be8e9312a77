"""Finding the network that a user names: in a file, in a run, or among the published ones."""

import inspect
from collections.abc import Mapping
from typing import Any

from torch import nn

from raynas.config import Config
from raynas.errors import InputError, listing, suggestion
from raynas.networks.aten_graph import Recorded
from raynas.networks.batch import rows_of
from raynas.results import Results
from raynas.spaces.candidate import Arch
from raynas.statistics.fields import Shape
from raynas.system.progress import say

MODULE = "__raynas_model__"


def of_run(
    results: Results, arch: Arch | None, at_most: Mapping[str, float] | None
) -> tuple[nn.Module, Any]:
    """One network of a run, and either a real input or the shape of one."""
    wanted = results.best_network(at_most or {}) if arch is None else arch
    trained = results.networks
    try:
        found = trained.find(wanted)
        if isinstance(found.module, Recorded):
            raise InputError("its layers are known only from its code, which does not build it")
    except InputError as error:
        plan = trained.plan
        if plan.space.family is None and not plan.trial.keeps_weights:
            raise InputError(
                f"{results.path} has no networks: its space is only a Tune dict"
            ) from None
        if plan.space.family is None:
            raise
        network = plan.space.build(wanted)
        cause = error if plan.trial.keeps_weights else "the run keeps no weights"
        say(f"This is {plan.space.format(wanted)}, untrained: {cause}")
        spec = plan.space.family.input_spec
        return network, spec.shape if spec.is_single else spec.made_up(1)
    if found.name:
        say(f"This is {found.name}")
    return found.module, rows_of(found.example, slice(1))


def of_file(path: str, name: str, shape: Shape | None, classes: int | None) -> nn.Module:
    """A module in a Python file, or what a class or function there makes."""
    source = Config.read(path)
    names = source.run(MODULE)
    makers = [k for k, x in names.items() if _makes_a_module(x) and not k.startswith("_")]
    if name not in names:
        wrong = f"{path} has no {name!r}" if name else f"add a name, as in {path}:NAME"
        known = f" It has {listing(makers)}." if makers else ""
        raise InputError(f"{wrong}.{suggestion(name, makers) or known}")
    found = names[name]
    if isinstance(found, nn.Module):
        if classes is not None:
            raise InputError(f"classes: {path}:{name} is made already, so it has its own")
    elif callable(found):
        arguments = _arguments(f"{path}:{name}", found, shape, classes)
        with source.running():
            found = found(**arguments)
    if not isinstance(found, nn.Module):
        raise InputError(f"{path}:{name} gives a {type(found).__name__}, not an nn.Module")
    return found


def _makes_a_module(value: Any) -> bool:
    is_own = callable(value) and getattr(value, "__module__", None) == MODULE
    return is_own or isinstance(value, nn.Module)


def _arguments(name: str, make: Any, shape: Shape | None, classes: int | None) -> dict[str, Any]:
    parameters = inspect.signature(make).parameters
    offered = {"shape": shape, "classes": classes, "num_classes": classes}
    arguments = {key: x for key, x in offered.items() if key in parameters and x is not None}
    if classes is not None and not arguments.keys() - {"shape"}:
        raise InputError(f"classes: {name} has no argument `classes` or `num_classes`")
    for key, parameter in parameters.items():
        is_open = parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
        if parameter.default is parameter.empty and not is_open and key not in arguments:
            flag = f"Give --{key.removeprefix('num_')}"
            fix = flag if key in offered else "Name a function that calls it, or a made module"
            raise InputError(f"{name} needs the argument `{key}`. {fix}")
    return arguments

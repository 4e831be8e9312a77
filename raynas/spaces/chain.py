"""Stages as one module, also where the network takes several inputs."""

import functools
import inspect
from collections import OrderedDict
from collections.abc import Sequence
from types import FunctionType
from typing import Any

from torch import nn

from raynas.errors import listing
from raynas.networks.batch import InputSpec, parameter_names
from raynas.networks.outputs import as_outputs


class Chain(nn.Sequential):
    """Takes inputs by position or by name, and gives its first stage a tuple or dict of them."""

    def __init__(
        self,
        stages: OrderedDict[str, nn.Module],
        input_names: Sequence[str] = (),
        spec: InputSpec | None = None,
        is_traced: bool = False,
    ) -> None:
        super().__init__(stages)
        self.input_names = list(input_names)
        self._keywords = [x.name for x in spec or () if x.name]
        self._is_traced = is_traced  # Then its stages would ignore any other input.

    def forward(self, *args: Any, **named: Any) -> Any:
        given: Any = dict(zip(self.input_names or self._keywords, args, strict=False)) | named
        if self._is_traced and self._keywords and not given.keys() <= set(self._keywords):
            raise TypeError(f"this network takes {listing(self._keywords)}, not {listing(given)}")
        if not self._keywords and list(given) == self.input_names[: len(given)]:
            given = (*args, *named.values())
            given = given[0] if len(given) == 1 else given
        return as_outputs(super().forward(given))


def chained(
    stages: OrderedDict[str, nn.Module], spec: InputSpec | None, input_names: Sequence[str]
) -> nn.Sequential:
    """A plain `nn.Sequential` where that will do. `input_names` are those of a traced model."""
    first, is_traced = next(iter(stages.values())), bool(input_names)
    if not input_names and _takes_several(first):
        input_names = parameter_names(first)
    if input_names or (spec and not spec.is_single):
        return Chain(stages, input_names, spec, is_traced)
    return nn.Sequential(stages)


def spread_inputs(stage: nn.Module) -> None:
    """If its `forward` has several parameters, pass a tuple by position and a dict by name."""
    if _takes_several(stage):
        stage.register_forward_pre_hook(_spread, with_kwargs=True)


def _takes_several(stage: nn.Module) -> bool:
    forward = inspect.getattr_static(type(stage), "forward")
    return isinstance(forward, FunctionType) and len(_tensor_parameters(forward)) > 1


@functools.lru_cache(256)
def _tensor_parameters(forward: FunctionType) -> list[str]:
    """A later one with a default other than None is a setting, such as a rate of dropout."""
    if str(forward.__module__).startswith("torch."):
        return []
    _, *parameters = inspect.signature(forward).parameters.values()
    named = (p for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD))
    return [p.name for p in named if p.default is None or p.default is p.empty]


def _spread(stage: nn.Module, args: Any, kwargs: Any) -> tuple[Any, Any] | None:
    names = _tensor_parameters(type(stage).forward)
    if len(args) == 1 and type(args[0]) is tuple and len(args[0]) <= len(names):
        return args[0], kwargs
    if len(args) == 1 and type(args[0]) is dict and names[0] in args[0]:
        return (), args[0] | kwargs
    return None

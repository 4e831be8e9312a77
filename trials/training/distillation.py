"""`Teacher`: the loss of a network that learns from the model which it was cut from."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from raynas.networks.batch import Inputs, call, cloned, tensors_in
from raynas.networks.divergence import Divergence
from raynas.spaces.tensors import slots
from trials.training.batch_norm import norms_of

LABELS = 0.1  # The weight of the data's own loss. The outputs' divergence has the rest.
# That of the stages' mean relative squared error, by whether the model has batch norm. A
# transformer's stages hold much that its outputs do not depend on, such as padding.
FEATURES = {True: 20.0, False: 1.0}


class Teacher:
    """The student matches the original's outputs, and the output of each stage that it shares.

    A stage that has lost channels kept the leading ones, so it is compared with those.
    """

    def __init__(self, original: nn.Module, student: nn.Module, divergence: Divergence) -> None:
        self._original, self._divergence = original, divergence
        self._weight = FEATURES[bool(norms_of(original))]
        # Of concatenated channels, it has kept the leading ones of each part.
        self._has_prefixes = not any(slot.scattered for _, slot, _ in slots(student))

    def outputs_and_loss(self, student: nn.Module, inputs: Inputs) -> tuple[Any, Tensor]:
        with torch.no_grad(), _stage_outputs(self._original) as wanted:
            original = call(self._original, cloned(inputs))
        with _stage_outputs(student) as found:
            outputs = call(student, inputs)
        errors = [self._error(x, wanted[name]) for name, x in list(found.items())[:-1]]
        known = [error for error in errors if error is not None]
        loss = (1 - LABELS) * self._divergence(outputs, original).mean()
        return outputs, loss + self._weight * torch.stack(known).mean() if known else loss

    def _error(self, found: Tensor, wanted: Tensor) -> Tensor | None:
        if not found.requires_grad or (found.shape != wanted.shape and not self._has_prefixes):
            return None
        wanted = wanted[tuple(map(slice, found.shape))].float()
        return (found.float() - wanted).square().mean() / wanted.square().mean().clamp(min=1e-12)


@contextlib.contextmanager
def _stage_outputs(network: nn.Module) -> Iterator[dict[str, Tensor]]:
    """The main output of each stage that has weights. A block never changes its input in place."""
    found: dict[str, Tensor] = {}
    with contextlib.ExitStack() as hooks:
        for name, stage in network.named_children():

            def keep(_: nn.Module, __: Any, outputs: Any, name: str = name) -> None:
                found[name] = tensors_in(outputs)[0]

            if next(stage.parameters(), None) is not None:
                hooks.enter_context(stage.register_forward_hook(keep))
        yield found

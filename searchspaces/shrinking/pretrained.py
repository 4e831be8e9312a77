"""`PretrainedModel`: the user's model behind a family that `shrink` has made."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from raynas.errors import InputError, gist
from raynas.networks.batch import Inputs, InputSpec, parameter_names
from raynas.networks.divergence import Divergence
from raynas.networks.outputs import class_names_of
from raynas.spaces.family import FP32, INT8, PRECISION, Family
from raynas.spaces.stage import Stage
from raynas.system.scoped import seeded
from raynas.tracking.fingerprint import digest
from searchspaces.shrinking import own_model, preparing
from searchspaces.shrinking.attention import replace_attention
from searchspaces.shrinking.calibration import ModelCalibration
from searchspaces.shrinking.elastic import Elastic, Settings
from searchspaces.shrinking.tracing import untraceable


class PretrainedModel:
    """Analyses `own`, a copy of the user's `model`, and serves as the family's `Pretrained`."""

    def __init__(
        self,
        model: nn.Module,
        own: nn.Module,
        spec: InputSpec,
        example: Inputs,
        settings: Settings,
    ) -> None:
        self._model, self._spec, self._example, self._settings = model, spec, example, settings
        self.class_names = class_names_of(model)
        self._todays_weights = ""  # For format 1: the digest of `space.weights` in the config.
        with seeded(0), torch.inference_mode(False):
            self._elastic = self._analysed(own)
        self.notes = self._elastic.notes
        is_plain = spec.is_single and self._elastic.returns_tensor
        self.input_names = [] if is_plain else parameter_names(model)
        self.calibration: ModelCalibration | None = None
        self._precisions: list[str] = []

    def calibrate_on(self, data: Any, has_int8: bool) -> None:
        """`data` is a `Data` as the model takes it."""
        if has_int8 and PRECISION in self._elastic.options:
            raise InputError(f'rename the module `{PRECISION}`, or give precisions=["{FP32}"]')
        self._precisions = [INT8, FP32] if has_int8 else []
        divergence = Divergence(data.class_axis)
        with seeded(0), torch.inference_mode(False):
            self.calibration = ModelCalibration(
                self._elastic, self._spec, self.input_names, data, divergence, has_int8
            )
        if has_int8:
            self.notes = [*self.notes, f"Each network has a {PRECISION}: {FP32} or {INT8}"]

    def __getstate__(self) -> dict[str, Any]:
        """Workers need only the blocks."""
        return vars(self) | {"_model": None}

    def _analysed(self, own: nn.Module) -> Elastic:
        if not self._settings.coarse:
            replace_attention(own)
        frozen = preparing.unfreeze(own)
        reader = preparing.dry_run(own, self._spec, self._example)
        try:
            elastic = Elastic(own, self._spec, self._example, self._settings)
        except Exception as error:  # It runs the model's code, which may raise anything.
            if reader:
                preparing.require_export(own, self._example, reader)
            if isinstance(error, InputError):
                raise
            raise untraceable("", own, gist(error)) from error
        if reader:
            blocks = nn.Sequential(*(block.module() for block in elastic.blocks))
            if preparing.reads_values(blocks, self._example):
                preparing.require_export(own, self._example, reader)
        elastic.freeze(frozen)
        return elastic

    def family(self, shape: tuple[int, ...]) -> Family:
        arguments: dict[str, Any] = {"model": self._elastic, "shape": shape}
        if self.calibration is None:
            return Family(shrunk, arguments, pretrained=self, inputs=self._spec)
        arguments |= {"examples": self.calibration.identity, "precisions": self._precisions}
        return Family(refitted, arguments, pretrained=self, inputs=self._spec)

    @property
    def weights(self) -> dict[str, Tensor]:
        return self._elastic.weights

    @property
    def classes(self) -> int | None:
        return self._elastic.classes

    @property
    def largest(self) -> dict[str, Any]:
        return self._elastic.largest | ({PRECISION: FP32} if self._precisions else {})

    def translated(self, weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
        return self._elastic.translated(self.as_first_given(weights))

    def as_first_given(self, weights: Mapping[str, Tensor]) -> Mapping[str, Tensor]:
        is_todays = self._todays_weights and digest(dict(weights)) == self._todays_weights
        return self.weights if is_todays else weights

    def own_model(self, choices: Mapping[str, Any], network: nn.Module) -> nn.Module:
        if self._model is None:
            raise InputError(
                "own_model needs the space that shrink returned. A pickled or copied one, as a "
                "worker has, does not hold the model"
            )
        model = preparing.copied(self._model)
        own_model.fill(model, self._elastic, choices, network.eval(), self._example)
        return model

    def of_format_1(self, shape: tuple[int, ...]) -> Family:
        if self._settings.coarse:
            return self.family(shape)
        own, settings = preparing.copied(self._model), replace(self._settings, coarse=True)
        earlier = PretrainedModel(self._model, own, self._spec, self._example, settings)
        earlier._todays_weights = digest(self.weights)
        return earlier.family(shape)


def shrunk(
    choose: Callable[[str, Any], Any], model: Elastic, classes: int | None = None
) -> Iterator[Stage]:
    yield from model.stages(choose, classes)


def refitted(
    choose: Callable[[str, Any], Any],
    model: Elastic,
    examples: str,
    precisions: list[str],
    classes: int | None = None,
) -> Iterator[Stage]:
    """`examples` is a digest of those that the refit reads, as scores depend on them."""
    yield from model.stages(choose, classes)
    if precisions:
        choose(PRECISION, precisions)

"""`Subnet` on a refitted model: INT8 files, races by agreement, and the test split."""

import math
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from raynas.networks import int8
from raynas.networks.batch import call, each, tensors_in
from raynas.networks.weight_files import from_bytes, to_bytes
from raynas.spaces.candidate import Arch, Candidate
from raynas.spaces.family import INT8, PRECISION
from raynas.spaces.space import Space
from raynas.system.gpu import without_tf32
from raynas.trial_result import TrialResult
from trials.data.data import Data, shuffled
from trials.data.split import Split
from trials.data.task import joined
from trials.scoring import agreement
from trials.scoring.agreement import DIVERGENCE, EACH
from trials.scoring.scorer import Scorer, Settings
from trials.training.quantising import quantised, runner_of

RACE_BATCH = 16
RACE_MACS = 1e12  # Of the original, over the race's examples.


class RefitScorer(Scorer):
    """An INT8 candidate is exported and quantised, and that file is scored and kept.

    That is slow, so a race runs the FP32 network, and adds the damage that INT8 does the original.
    """

    def __init__(
        self,
        space: Space,
        data: Data,
        settings: Settings,
        weights: dict[str, Tensor],
        has_test: bool = False,
    ) -> None:
        super().__init__(space, data, replace(settings, race=False), weights)
        assert space.network.calibration is not None
        self._calibration, self._races = space.network.calibration, settings.race
        self._test: Split | None = data.for_family(space.network).test if has_test else None
        self._originals: list[Any] = []  # The original's outputs, for each batch of the race.

    @without_tf32()
    def __call__(self, candidate: Candidate) -> TrialResult:
        is_int8, network = self.space.network.is_int8(candidate.config), None
        if self._races:
            network = self._network(candidate.values)
            raced = self._race(network, is_int8, candidate.hint)
            if raced.pruned:
                return raced
        if is_int8:
            network = network or self._network(candidate.values)
            file, forward = quantised(network, self._calibration.quantiser, self)
            tensors = network.state_dict() if self.settings.finetune else {}
            result = replace(self.scored(forward), state=to_bytes(tensors | file))
        else:
            result = super().__call__(replace(candidate, hint=None))
        if not self._races:
            return result
        metrics = result.metrics | raced.metrics | {"images": len(self.valid)}
        return replace(result, metrics=metrics, extra=raced.extra)

    def notes(self) -> list[str]:
        return [] if self.space.network.has_int8 else super().notes()

    @torch.no_grad()
    def _race(self, network: nn.Module, is_int8: bool, hint: str | None) -> TrialResult:
        whole = Space(self.space.network.widest)
        count = RACE_MACS / max(whole.cost(whole.largest)["macs"], 1)
        count = int(min(max(count, 2 * agreement.FIRST_LOOK), agreement.MOST_EXAMPLES))
        order = shuffled(len(self.valid), 0)[:count]
        batches = self.valid.scoring_batches(order, min(self.batch, RACE_BATCH))

        def outputs(network: nn.Module) -> Any:
            for inputs, _ in self.valid.batches(batches, self.device):
                yield each(Tensor.cpu, call(network, inputs))

        self._originals = self._originals or list(outputs(self._network(whole.largest, whole)))
        is_known = is_int8 and self._calibration.is_ready  # It is not in a dry run.
        offset = self._calibration.damage[PRECISION][INT8] if is_known else 0.0
        offset = offset if math.isfinite(offset) else 0.0
        incumbent = agreement.decoded(hint) if hint else None
        parts, found = [], torch.zeros(0)
        for output, original in zip(outputs(network), self._originals, strict=True):
            parts.append(output)
            found = torch.cat([found, self._calibration.divergence(output, original) + offset])
            if incumbent is not None and agreement.is_lost(found, incumbent):
                seen = list(batches[: len(parts)])
                targets = self._targets[torch.cat(seen)]
                metrics = self.measured(joined(parts, list(map(len, seen))), targets)
                estimate = incumbent.mean() + (found - incumbent[: len(found)]).mean()
                metrics |= {DIVERGENCE: float(estimate), "images": len(found)}
                is_sound = all(x.isfinite().all() for x in tensors_in(parts))
                return TrialResult(metrics, pruned=is_sound)
        return TrialResult(
            {DIVERGENCE: float(found.mean())}, extra={EACH: agreement.encoded(found)}
        )

    def model(self, arch: Arch, state: bytes | None = None) -> nn.Module:
        has_tensors = state is not None and bool(from_bytes(state).keys() - {int8.FILE})
        return super().model(arch, state if has_tensors else None)

    def test(self, arch: Arch, state: bytes | None) -> TrialResult:
        assert self._test is not None
        network = self.model(arch, state)
        if not self.space.network.is_int8(self.space.candidate(arch).config):
            return self.scored(network.to(self.device), self._test.fixed())
        if content := int8.file_in(from_bytes(state) if state else {}):
            return self.scored(runner_of(content, network, self), self._test.fixed())
        _, forward = quantised(network, self._calibration.quantiser, self)
        return self.scored(forward, self._test.fixed())

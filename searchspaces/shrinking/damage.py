"""How far each option of each choice moves the model's outputs, when all else is left whole."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from raynas.networks.batch import Inputs, cloned
from raynas.networks.divergence import Divergence
from raynas.spaces.stage import Stage
from raynas.spaces.tensors import load_slices
from raynas.system.progress import Bar
from searchspaces.shrinking.elastic import SKIP, Elastic
from searchspaces.shrinking.refitting import Refit

PROBED_SHARES = (0.5, 0.125)  # The options nearest to these are measured, and so is skipping.


@torch.no_grad()
def damage(
    elastic: Elastic,
    refit: Refit,
    weights: Mapping[str, Tensor],
    batches: Sequence[Inputs],
    divergence: Divergence,
) -> dict[str, list[float]]:
    """By choice, the mean divergence of each option.

    A few options are measured. The others follow the refit's own estimate of its error, scaled to
    those measurements.
    """
    whole = _stages(elastic, {})
    modules = {name: _built(stage, weights) for name, stage in whole.items()}
    originals = [nn.Sequential(*modules.values())(cloned(batch)) for batch in batches]
    probes = [(name, x) for name, options in elastic.options.items() for x in _probed(options)]
    measured: dict[str, dict[float, float]] = {name: {} for name in elastic.options}
    names, inputs, passed = list(whole), list(batches), 0
    with Bar("Measuring each layer's damage") as bar:
        for done, (choice, option) in enumerate(probes):
            bar.show(done / len(probes), f"{done}/{len(probes)} cuts")
            cut = _stages(elastic, {choice: option})
            changed = [k for k in names if k not in cut or cut[k].recipe != whole[k].recipe]
            first = names.index(changed[0])
            if first < passed:
                inputs, passed = list(batches), 0
            before = nn.Sequential(*(modules[name] for name in names[passed:first]))
            inputs, passed = [before(cloned(x)) for x in inputs], first
            rest = nn.Sequential()
            for name in filter(cut.__contains__, names[first:]):
                rest.append(_built(cut[name], weights) if name in changed else modules[name])
            pairs = zip(inputs, originals, strict=True)
            mean = float(torch.cat([divergence(rest(cloned(x)), y) for x, y in pairs]).mean())
            measured[choice][option] = max(mean, 1e-12) if math.isfinite(mean) else 1e12
    return {name: _curve(elastic, refit, name, found) for name, found in measured.items()}


def _stages(elastic: Elastic, cuts: Mapping[str, Any]) -> dict[str, Stage]:
    chosen = elastic.largest | dict(cuts)
    return {stage.name: stage for stage in elastic.stages(lambda name, _: chosen[name], None)}


def _built(stage: Stage, weights: Mapping[str, Tensor]) -> nn.Module:
    module = stage.build()
    load_slices(nn.ModuleDict({stage.name: module}), weights)
    module.eval()
    return module


def _probed(options: Sequence[float]) -> list[float]:
    shares = [share for share in options[:-1] if share != SKIP]
    nearest = [min(shares, key=lambda x: abs(math.log(x / p))) for p in PROBED_SHARES if shares]
    return list(dict.fromkeys([*nearest, *(x for x in options if x == SKIP)]))


def _curve(
    elastic: Elastic, refit: Refit, choice: str, measured: Mapping[float, float]
) -> list[float]:
    groups = [group for group, name in elastic.choices.items() if name == choice]

    def estimate(share: float) -> float:
        errors = (refit.errors[g][elastic.sizes[g][share]] for g in groups if g in refit.errors)
        return sum(errors) or (1 - share) ** 2

    probed = sorted(share for share in measured if share != SKIP)
    factors = [math.log(measured[share] / estimate(share)) for share in probed]

    def of(share: float) -> float:
        if share in measured or share == 1:
            return measured.get(share, 0.0)
        return estimate(share) * math.exp(np.interp(math.log(share), np.log(probed), factors))

    return list(map(of, elastic.options[choice]))

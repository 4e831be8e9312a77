"""A family as one chain, in which each choice is a fork between alternative layers."""

import random
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from raynas.errors import InputError
from raynas.spaces.family import Family
from raynas.spaces.stage import Stage

CHECKED_NETWORKS = 50

Run = Callable[[Stage, Any], Any]


@dataclass
class Fork:
    choice: str
    options: list[list[Stage]]

    def output(self, gene: int, x: Any, run: Run) -> Any:
        x = x.clone() if isinstance(x, Tensor) else x  # A first layer may work in place.
        for stage in self.options[gene]:
            x = run(stage, x)
        return x


def refusal(family: Family, reason: str) -> InputError:
    return InputError(
        f"Differentiable mixes options that are alternative layers, and in {family.name} {reason}. "
        "Use Bayes() or NSGA2() for this space",
        argument="strategy",
    )


class Mixture:
    """A family as a `chain` of fixed stages and forks, which can run a mix of each fork's options.

    The forks are found by changing one choice at a time, and then checked on random networks.
    """

    def __init__(self, family: Family) -> None:
        self.family = family
        self.choices = {name: c for name, c in family.trace.choices.items() if c.size > 1}
        if family.trace.conditional:
            raise refusal(family, "some choices decide whether others exist")
        if not self.choices:
            raise refusal(family, "there is no choice between layers")
        # The longest network, so that a fork which may be empty has its place.
        self.base = dict.fromkeys(self.choices, 0)
        for name, choice in self.choices.items():
            lengths = [len(self.stages(self.base | {name: gene})) for gene in range(choice.size)]
            self.base[name] = lengths.index(max(lengths))
        self.chain = self._chain()
        rng = random.Random(0)
        for _ in range(CHECKED_NETWORKS):
            genes = {name: rng.randrange(c.size) for name, c in self.choices.items()}
            parts = (p.options[genes[p.choice]] if isinstance(p, Fork) else [p] for p in self.chain)
            if [_key(s) for part in parts for s in part] != list(map(_key, self.stages(genes))):
                raise refusal(family, "a layer depends on several choices at once")

    def stages(self, genes: Mapping[str, int]) -> list[Stage]:
        return list(self.family.stages(lambda choice: choice.options[genes.get(choice.name, 0)]))

    def _chain(self) -> list[Stage | Fork]:
        stages, forks = self.stages(self.base), {}
        owners: dict[int, str] = {}
        for name, choice in self.choices.items():
            variants = [self.stages(self.base | {name: gene}) for gene in range(choice.size)]
            common = set.intersection(*(set(map(_key, variant)) for variant in variants))
            place = 0
            for options in zip(*(_gaps(variant, common) for variant in variants), strict=True):
                own = options[self.base[name]]
                for at in range(place, place + len(own)):
                    if owners.setdefault(at, name) != name:
                        both = f"{owners[at]} and {name} both change the stage {stages[at].name}"
                        raise refusal(self.family, both)
                if own:
                    forks[place] = Fork(name, list(options))
                place += len(own) + 1
        return [forks.get(at, s) for at, s in enumerate(stages) if at in forks or at not in owners]

    @torch.no_grad()
    def check_shapes(self, example: Any) -> None:
        with torch.random.fork_rng(devices=[]):
            weights = {name: torch.ones(c.size) / c.size for name, c in self.choices.items()}
            self.mixed(weights, example, lambda stage, x: nn.Sequential(stage.build()).eval()(x))

    def mixed(self, weights: Mapping[str, Tensor], x: Any, run: Run) -> Any:
        """At each fork, the weighted mean of all options."""
        for part in self.chain:
            if isinstance(part, Stage):
                x = run(part, x)
                continue
            outputs = [part.output(gene, x, run) for gene in range(len(part.options))]
            if len({repr(_shapes(output)) for output in outputs}) > 1:
                raise refusal(self.family, f"the options of {part.choice} give different shapes")
            x = _mean(outputs, weights[part.choice])
        return x

    def sampled(self, gates: Mapping[str, tuple[int, Tensor]], x: Any, run: Run) -> Any:
        """At each fork one option, times a gate of value 1 that takes the gradient."""
        for part in self.chain:
            if isinstance(part, Stage):
                x = run(part, x)
            else:
                gene, gate = gates[part.choice]
                x = _gated(x, part.output(gene, x, run), gate)
        return x


def _key(stage: Stage) -> Hashable:
    return stage.name, stage.recipe


def _gaps(stages: list[Stage], common: set[Hashable]) -> list[list[Stage]]:
    """What lies before, between and after the common stages."""
    gaps: list[list[Stage]] = [[]]
    for stage in stages:
        if _key(stage) in common:
            gaps.append([])
        else:
            gaps[-1].append(stage)
    return gaps


def _shapes(x: Any) -> Any:
    return list(map(_shapes, x)) if isinstance(x, tuple | list) else getattr(x, "shape", x)


def _mean(outputs: Any, weights: Tensor) -> Any:
    first = outputs[0]
    if isinstance(first, tuple | list):
        return type(first)(_mean(parts, weights) for parts in zip(*outputs, strict=True))
    if not isinstance(first, Tensor) or all(output is first for output in outputs):
        return first
    return sum(weight * output for weight, output in zip(weights, outputs, strict=True))


def _gated(before: Any, after: Any, gate: Tensor) -> Any:
    """The gate scales only what the option adds: a cell's node also holds other edges' sums."""
    inputs = before if isinstance(before, tuple | list) else [before]
    if isinstance(after, tuple | list):
        padded = [*inputs, *[None] * len(after)]
        return type(after)(_gated(*pair, gate) for pair in zip(padded, after, strict=False))
    if not isinstance(after, Tensor) or after is inputs[-1]:
        return after
    if _shapes(inputs[-1]) != after.shape:
        return gate * after
    return after + (gate - 1) * (after - inputs[-1])

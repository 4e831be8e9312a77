"""`Differentiable`: DARTS (Liu et al., 2019) and GDAS (Dong and Yang, 2019) as a strategy."""

import copy
import heapq
import itertools
import tempfile
from collections.abc import Iterator, Mapping
from dataclasses import KW_ONLY, dataclass, field, replace
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor

from raynas.errors import InputError, listing, one_of, require_number
from raynas.networks.weight_files import read_weights
from raynas.problem import COUNTS
from raynas.spaces.candidate import Candidate
from raynas.spaces.relaxed import Factor
from raynas.spaces.space import Space
from raynas.strategies.strategy import Strategy
from raynas.trial import Job
from raynas.trial_result import TrialResult
from trials.data.data import Data
from trials.differentiable.mixture import Mixture
from trials.differentiable.relaxation import LOGITS, Relaxation, by_choice
from trials.supernet.supernet import Supernet
from trials.training.validation import checked_data

METHODS = ("darts", "gdas")
PATIENCE = 20_000  # After so many networks in a row that are ruled out, a random one is drawn.


@dataclass
class Differentiable(Strategy):
    """Learns a weight for each option by gradient, then proposes the most likely networks first.

    `penalty` weighs the expected `cost`, as a share of its value at the start, against the loss.
    """

    data: Data = field(repr=False)
    epochs: int
    method: str = "darts"
    _: KW_ONLY
    penalty: float = 0.0
    cost: str = "macs"
    batch: int = 64
    lr: float = 0.025
    arch_lr: float = 3e-3

    def __post_init__(self) -> None:
        checked_data(self.data, "Differentiable")
        require_number("epochs", self.epochs, 1, whole=True)
        require_number("batch", self.batch, 2, whole=True)
        for name in ("penalty", "lr", "arch_lr"):
            require_number(name, getattr(self, name), 0)
        self.method = one_of("method", self.method, METHODS)

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return copy.copy(self)  # The data may be large, and is only read.

    def start(self) -> None:
        if self.problem.space.family is None:
            raise InputError("Differentiable needs a space of networks", argument="strategy")
        family = self.data.fitted(self.problem.space.family)
        if relaxed := getattr(family.generator, "relaxed", None):
            family = type(family)(relaxed.generator, family.arguments, inputs=family.inputs)
        self._relaxed, self._mixture = relaxed, Mixture(family)
        self._mixture.check_shapes(family.input_spec.made_up(2))
        own = self.problem.job.costs if self.problem.job and not relaxed else {}
        if self.cost not in (known := [*COUNTS, *own]):
            raise InputError(f"cost: {self.cost!r} is not one of {listing(known)}", argument="cost")
        self._function, self._seen = own.get(self.cost), set[str | None]()
        self._ranked: Iterator[dict[str, Any]] | None = None

    def ask(self) -> Candidate | None:
        problem = self.problem
        if self._ranked is None:
            self._ranked = likeliest(self._factors())
        for arch in itertools.islice(self._ranked, PATIENCE):
            candidate = problem.space.candidate(arch, problem.rng)
            if candidate.arch not in self._seen and problem.admits(candidate):
                return candidate
        return problem.draw()

    def tell(self, candidate: Candidate, outcome: TrialResult) -> None:
        self._seen.add(candidate.arch)  # A resumed run would give it other hyper-parameters.

    def can_run_ahead(self, pending: int) -> bool:
        return True

    def _factors(self) -> list[Factor]:
        choices = self._mixture.family.trace.choices
        learnt = {k: x.log_softmax(0).tolist() for k, x in self._logits().items()}
        logs = {name: learnt.get(name, [0.0]) for name in choices}
        if not self._relaxed:
            return [
                [(log, {name: option}) for log, option in zip(logs[name], c.options, strict=True)]
                for name, c in choices.items()
            ]
        chances = {k: dict(zip(c.options, logs[k], strict=True)) for k, c in choices.items()}
        # `only` narrows the choices of the space, and not those of its relaxed form.
        allowed = self.problem.space.network.trace.choices
        return [
            [way for way in factor if all(x in allowed[k].options for k, x in way[1].items())]
            for factor in self._relaxed.factors(chances)
        ]

    def _logits(self) -> dict[str, Tensor]:
        with tempfile.TemporaryDirectory() as scratch:  # Under a plain Tuner there is no run.
            seed, folder = self.problem.rng.getrandbits(31), Path(scratch, "run")
            folder.mkdir()
            training = self._training(self.problem.job or Job(Space(), seed, folder, True))
            return by_choice(self._mixture, read_weights(training.ensure())[LOGITS])

    def _training(self, job: Job) -> Relaxation:
        job = replace(job, space=Space(self._mixture.family))
        recipe = Supernet(self.epochs, batch=self.batch, lr=self.lr)
        search = self.method, self.arch_lr, self.penalty, self._costs()
        return Relaxation(recipe, self.data, job, self._mixture, *search)

    def dry_run(self) -> float:
        assert self.problem.job is not None
        training = self._training(self.problem.job)
        return 0.0 if training.store.find() else training.dry_run()[1]

    def _costs(self) -> Tensor:
        """What each option adds to the cost, as a share of the mean network's."""
        mixture, base = self._mixture, self._mixture.base
        choices = mixture.family.trace.choices

        def cost(genes: Mapping[str, int]) -> float:
            if not (self._function and self.penalty):
                return mixture.family.counter.count(mixture.stages(genes)).get(self.cost, 0)
            return self._function({k: c.options[genes.get(k, 0)] for k, c in choices.items()})

        usual = cost(base)
        added = [
            torch.tensor([float(cost(base | {name: gene}) - usual) for gene in range(c.size)])
            for name, c in mixture.choices.items()
        ]
        return torch.cat(added) / (abs(usual + sum(float(x.mean()) for x in added)) or 1)


def likeliest(factors: list[Factor]) -> Iterator[dict[str, Any]]:
    """Each way to take one entry of every factor, by falling sum of log probabilities."""
    ranked = [sorted(factor, key=lambda way: -way[0]) for factor in factors]
    heap = [(0.0, (0,) * len(ranked), 0)] if all(ranked) else []
    while heap:
        loss, places, first = heapq.heappop(heap)
        yield {
            k: x for ways, at in zip(ranked, places, strict=True) for k, x in ways[at][1].items()
        }
        for moved in range(first, len(ranked)):  # Only later factors move, so none comes twice.
            ways, at = ranked[moved], places[moved]
            if at + 1 < len(ways):
                after = (*places[:moved], at + 1, *places[moved + 1 :])
                heapq.heappush(heap, (loss + ways[at][0] - ways[at + 1][0], after, moved))

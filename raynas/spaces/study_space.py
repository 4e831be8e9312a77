"""`StudySpace`: the space that an Optuna study's trials have shown, with its conditions."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from optuna.distributions import CategoricalDistribution
from optuna.trial import FrozenTrial

from raynas.plain import is_number
from raynas.spaces.candidate import Candidate
from raynas.spaces.choices import Choice, Options, Pick, Range
from raynas.spaces.space import Space

MOST_EXAMINED = 500  # Conditions are inferred from the newest so many trials.


class Condition(NamedTuple):
    """A parameter is read only if its parent is, with a gene that is not ruled out."""

    parent: str
    excluded: frozenset[int] = frozenset()
    above: float = -math.inf
    below: float = math.inf

    def holds(self, genes: Mapping[str, Any]) -> bool:
        gene = genes.get(self.parent)
        return gene is not None and gene not in self.excluded and self.above < gene < self.below


class StudySpace(Space):
    """Each parameter has its latest distribution.

    A condition that is inferred wrongly costs little: a parameter that a proposal lacks is drawn
    at random, and the trial then corrects the condition.
    """

    def __init__(self, trials: Sequence[FrozenTrial]) -> None:
        super().__init__()
        latest = {name: kind for trial in trials for name, kind in trial.distributions.items()}
        recent = trials[-MOST_EXAMINED:]
        counts = Counter(name for trial in recent for name in trial.params)
        # A parent is read more often than its children, and so comes before them.
        self._kinds = {name: latest[name] for name in sorted(counts, key=lambda x: (-counts[x], x))}
        self.choices = [choice_of(name, kind) for name, kind in self._kinds.items()]
        self.conditional = min(counts.values()) < len(recent)
        self._conditions: dict[str, Condition | None] = {}
        seen = [self.of_params(trial.params).genes for trial in recent] if self.conditional else []
        for place, choice in enumerate(self.choices):
            if counts[choice.name] < len(recent):
                parents = sorted(self.choices[:place], key=lambda parent: parent.size or math.inf)
                found = (_condition(choice.name, parent, seen) for parent in parents if parent.size)
                self._conditions[choice.name] = next(filter(None, found), None)

    @property
    def form(self) -> object:
        """It is equal for equal spaces."""
        return list(self._kinds.items()), self._conditions

    def walk(self, pick: Pick) -> Candidate:
        genes: dict[str, Any] = {}
        for choice in self.choices:
            condition = self._conditions.get(choice.name)
            if condition is None or condition.holds(genes):
                genes[choice.name] = pick(choice)
        return Candidate(genes, genes, {}, None)

    def of_params(self, params: Mapping[str, Any]) -> Candidate:
        kinds = self._kinds.items()
        genes = {name: gene_of(params[name], kind) for name, kind in kinds if name in params}
        return Candidate(genes, genes, {}, None)

    def params_of(self, candidate: Candidate) -> dict[str, Any]:
        return {name: value_of(gene, self._kinds[name]) for name, gene in candidate.genes.items()}


def _condition(name: str, parent: Choice, seen: Sequence[Mapping[str, Any]]) -> Condition | None:
    """The condition on that parent which explains when the parameter was read, if there is one."""
    read = {genes.get(parent.name) for genes in seen if name in genes}
    unread = {genes[parent.name] for genes in seen if name not in genes and parent.name in genes}
    if None in read or read & unread or not unread:
        return None
    if isinstance(parent, Options):
        return Condition(parent.name, frozenset(unread))
    given: set[Any] = read
    if min(given) > max(unread):
        return Condition(parent.name, above=max(unread))
    return Condition(parent.name, below=min(unread)) if max(given) < min(unread) else None


def choice_of(name: str, kind: Any) -> Choice:
    """A range with steps is searched by the number of the step, as Optuna's start at `low`."""
    if isinstance(kind, CategoricalDistribution):
        is_ordered = all(map(is_number, kind.choices)) and len({*kind.choices}) == len(kind.choices)
        return Options(name, kind.choices if is_ordered else map(str, range(len(kind.choices))))
    if kind.log or kind.step is None:
        return Range(name, name, kind.low, kind.high, kind.step, kind.log)
    return Range(name, name, 0, round((kind.high - kind.low) / kind.step), 1)


def gene_of(value: Any, kind: Any) -> Any:
    if isinstance(kind, CategoricalDistribution):
        return int(kind.to_internal_repr(value))
    return value if kind.log or kind.step is None else round((value - kind.low) / kind.step)


def value_of(gene: Any, kind: Any) -> Any:
    if isinstance(kind, CategoricalDistribution):
        return kind.choices[gene]
    return gene if kind.log or kind.step is None else min(kind.low + gene * kind.step, kind.high)

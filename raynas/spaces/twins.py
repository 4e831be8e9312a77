"""`Twins`: telling which networks of a space compute the same function."""

import random
from collections import Counter
from collections.abc import Hashable, Iterator

from raynas.errors import InputError
from raynas.spaces.candidate import Candidate
from raynas.spaces.space import Space
from raynas.spaces.structure import Structure, structure_of

MOST_CACHED = 20_000
RANDOM_NETWORKS = 30  # In which two options are compared. They may differ only beside others.
MOST_TRIES = 40  # Of other options, to take a network's dead layers out.


class Twins:
    """Twins have the same live graph, and so train to the same result but for their seeds.

    The graph does not show all that an option may change, such as an initialisation. So two options
    can stand for each other in twins only if they give different graphs in some other network.
    """

    def __init__(self, space: Space) -> None:
        self._space, self._family = space, space.network
        self._structures: dict[str | None, Structure] = {}
        self._is_visible: dict[tuple[str, int, int], bool] = {}
        self._helped: Counter[tuple[str, int]] = Counter()  # By choice and gene.

    def structure(self, candidate: Candidate) -> Structure:
        if candidate.arch not in self._structures:
            if len(self._structures) == MOST_CACHED:
                self._structures.clear()
            counter, config = self._family.counter, candidate.config
            try:
                flows = counter.flows(self._family.replay(lambda name, _: config[name]))
                found = structure_of(flows, len(counter.input_shapes) - 1)
            except InputError:  # The trial reports a network that cannot run.
                found = Structure(None, candidate.arch, 0)
            self._structures[candidate.arch] = found
        return self._structures[candidate.arch]

    def function(self, candidate: Candidate) -> Hashable:
        """Equal for twins."""
        network = self._family.trace.choices
        others = [item for item in candidate.values.items() if item[0] not in network]
        return self.structure(candidate).function, repr(others)

    def are_twins(self, one: Candidate, other: Candidate) -> bool:
        names = one.genes.keys() & other.genes.keys() & self._family.trace.choices.keys()
        return self.function(one) == self.function(other) and all(
            self._shows(name, *sorted((one.genes[name], other.genes[name])))
            for name in names
            if one.genes[name] != other.genes[name]
        )

    def leaner(self, candidate: Candidate) -> Iterator[Candidate]:
        """Twins of it, each with fewer dead layers than the last."""
        choices = self._family.trace.choices
        changes = [(name, gene) for name, choice in choices.items() for gene in range(choice.size)]
        changes = [x for x in changes if candidate.genes.get(x[0], x[1]) != x[1]]
        for name, gene in sorted(changes, key=lambda x: -self._helped[x])[:MOST_TRIES]:
            if not (dead := self.structure(candidate).dead):
                return
            other = self._with(candidate.genes | {name: gene})
            if self.structure(other).dead < dead and self.are_twins(candidate, other):
                self._helped[name, gene] += 1
                yield (candidate := other)

    def _with(self, genes: dict[str, int]) -> Candidate:
        return self._space.walk(lambda choice: genes.get(choice.name, choice.gene(0)))

    def _shows(self, name: str, one: int, other: int) -> bool:
        if (name, one, other) not in self._is_visible:
            rng = random.Random(0)
            networks = (self._space.sample(rng).genes for _ in range(RANDOM_NETWORKS))
            self._is_visible[name, one, other] = any(
                self.structure(self._with(genes | {name: one})).function
                != self.structure(self._with(genes | {name: other})).function
                for genes in networks
            )
        return self._is_visible[name, one, other]

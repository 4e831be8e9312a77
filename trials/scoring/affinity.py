"""Giving each worker the waiting candidate that can reuse most of its cached activations."""

import itertools
from collections import OrderedDict

from raynas.spaces.candidate import Candidate
from raynas.trial import Dispatcher

MOST_WAITING = 256
MOST_PREFIXES = 20_000


class CacheAffinity(Dispatcher):
    """Networks whose first choices (a prefix) are equal share the activations of those stages.

    A worker gets a candidate with the fewest prefixes that only other workers hold and, among
    those, the one with the longest prefix in common with its last candidate.
    """

    def __init__(self) -> None:
        super().__init__()
        self._prefixes: list[list[int]] = []  # Of each waiting candidate, as hashes.
        self._holders: OrderedDict[int, set[int]] = OrderedDict()  # The workers, by prefix.
        self._latest: dict[int, list[int]] = {}  # By worker: the prefixes of its last candidate.

    def add(self, candidate: Candidate) -> None:
        genes = map(repr, candidate.genes.items())  # In the order that the space reads them.
        prefixes = itertools.accumulate(genes, lambda before, gene: hash((before, gene)), initial=0)
        self._prefixes.append(list(prefixes)[1:])
        super().add(candidate)

    def take(self, worker: int) -> Candidate:
        latest = set(self._latest.get(worker, ()))

        def fit(place: int) -> tuple[int, int]:
            held = list(itertools.takewhile(self._holders.__contains__, self._prefixes[place]))
            elsewhere = sum(worker not in self._holders[prefix] for prefix in held)
            return -elsewhere, len(latest.intersection(held))

        best = max(range(len(self)), key=fit)
        self._latest[worker] = self._prefixes.pop(best)
        for prefix in reversed(self._latest[worker]):  # So longer prefixes are dropped first.
            self._holders[prefix] = self._holders.pop(prefix, set()) | {worker}
        while len(self._holders) > MOST_PREFIXES:
            self._holders.popitem(last=False)
        return self._waiting.pop(best)

"""Which waiting candidate a worker gets, if it keeps what it computed for earlier ones."""

import itertools
from collections import OrderedDict

from raynas.spaces.candidate import Candidate

MOST_WAITING = 256
MOST_PREFIXES = 20_000


class CacheAffinity:
    """A worker goes depth first through the candidates that no other worker is nearer to."""

    def __init__(self) -> None:
        self._waiting: list[tuple[Candidate, list[int]]] = []
        self._holders: OrderedDict[int, set[int]] = OrderedDict()  # The workers, by prefix.
        self._latest: dict[int, list[int]] = {}  # By worker: the prefixes of its last candidate.

    def __len__(self) -> int:
        return len(self._waiting)

    def add(self, candidate: Candidate) -> None:
        genes = map(repr, candidate.genes.items())  # In the order that the space reads them.
        prefixes = itertools.accumulate(genes, lambda before, gene: hash((before, gene)), initial=0)
        self._waiting.append((candidate, list(prefixes)[1:]))

    def take(self, worker: int) -> Candidate:
        latest = set(self._latest.get(worker, ()))

        def fit(place: int) -> tuple[int, int]:
            held = list(itertools.takewhile(self._holders.__contains__, self._waiting[place][1]))
            others_lead = sum(worker not in self._holders[prefix] for prefix in held)
            return -others_lead, len(latest.intersection(held))

        candidate, self._latest[worker] = self._waiting.pop(max(range(len(self)), key=fit))
        for prefix in reversed(self._latest[worker]):  # So a prefix outlives its continuations.
            self._holders[prefix] = self._holders.pop(prefix, set()) | {worker}
        while len(self._holders) > MOST_PREFIXES:
            self._holders.popitem(last=False)
        return candidate

"""Sorting a journal's results when a search goes on: which hold, and which are to be run again."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from raynas import pareto
from raynas.problem import Problem
from raynas.spaces.candidate import Candidate, key_of
from raynas.storage.history import History
from raynas.trial_result import TrialResult

SCORED = ("ok", "infeasible", "pruned")  # The statuses of results that have valid scores.
RESCORED = 5  # After `rescore`, the front and at least so many of the best are measured first.
FROM_PRIOR = 3  # So many of a prior's best are.

Pair = tuple[Candidate, TrialResult]


@dataclass(frozen=True)
class Terms:
    """How a search goes on from its journal."""

    scores_hold: bool = False  # The journal is of this space, trial and data.
    retry_failed: bool = False
    keeps: bool = False  # The user has said that edits alter no score.
    prior: Sequence[TrialResult] = ()  # Results of the search's `prior`, yet to be recorded.


@dataclass
class Restored:
    valid: dict[int, Pair] = field(default_factory=dict)  # By index: those that count.
    guides: list[Pair] = field(default_factory=list)  # Stale ones, only for the strategy.
    queue: list[Candidate] = field(default_factory=list)  # To be evaluated first.
    retried: dict[str, int] = field(default_factory=dict)  # Failed results' indices, by candidate.
    new_costs: dict[int, dict[str, float]] = field(default_factory=dict)  # By index.
    outside: list[int] = field(default_factory=list)  # Those that the space no longer has.


def restore(
    results: list[TrialResult],
    history: History,
    problem: Problem,
    terms: Terms,
    of_finalists: bool,
) -> Restored:
    """`history` has the running trials. Candidates are taken from `problem`."""
    past = Restored()
    stale: defaultdict[str | None, dict[str, Pair]] = defaultdict(dict)  # By prior and candidate.
    running = {key_of(state.choices) for state in history.trial_states.values()}
    for index, result in enumerate(results):
        candidate = problem.space.recorded(result.choices)
        if candidate is None or not problem.can_score(candidate):
            past.outside.append(index)
            continue
        if result.stale:
            stale[result.prior][candidate.key] = candidate, result
            continue
        costs = problem.costs(candidate)
        status = problem.goal.status(result.metrics | costs, result.error)
        has_failed = status == "failed" and bool(result.error or not result.pruned)
        if has_failed and of_finalists:
            continue  # There are few finalists, and each is worth another try.
        if not costs.items() <= result.metrics.items():
            past.new_costs[index] = costs
        problem.take(candidate)
        if index in history.retries.values():
            continue  # Its second try was interrupted, and goes on.
        if has_failed and terms.retry_failed and not problem.violation(candidate):
            past.retried[candidate.key] = index
            past.queue.append(candidate)
        else:
            past.valid[index] = candidate, result
    for source, pairs in stale.items():
        count = math.ceil(FROM_PRIOR / len(stale)) if source else RESCORED
        _sort_stale(list(pairs.values()), count, source is None, running, problem, past)
    return past


def _sort_stale(
    stale: list[Pair],
    count: int,
    whole_front: bool,
    running: set[str],
    problem: Problem,
    past: Restored,
) -> None:
    """All with scores guide the strategy, and the best are queued to be measured again."""
    goal, scored = problem.goal, []
    for candidate, result in stale:
        result = replace(result, metrics=result.metrics | problem.costs(candidate))
        if goal.status(result.metrics, result.error) != "failed":
            scored.append((candidate, result))
    left = [pair for pair in scored if not (pair[1].pruned or goal.violation(pair[1].metrics))]
    best: list[Candidate] = []
    while left and len(best) < count:
        front = pareto.front([goal.losses(result.metrics) for _, result in left])
        best += [left[index][0] for index in front]
        left = [pair for pair in left if pair[0] not in best]
    if not whole_front:  # Its ends and its middle.
        best = [
            best[round(at * (len(best) - 1) / max(count - 1, 1))] for at in range(count) if best
        ]
    for candidate in best:
        if problem.admits(candidate) and candidate.key not in running:
            problem.take(candidate)
            past.queue.append(candidate)
    past.guides += scored

"""Whether the finalists' training agreed with the order of the cheaper trials before it."""

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

from raynas.errors import counted
from raynas.goal import Goal
from raynas.storage.history import History
from raynas.trial_result import TrialResult

AGREES = 0.8  # The share of pairs in the same order, which is a Kendall's tau of 0.6.
MOST_COMPARED = 500
SHORTER = 8  # A short training that is suggested has so many times fewer epochs.


def is_disproved(history: History, choices: dict[str, Any]) -> bool:
    """Whether that candidate was a finalist, and another came out ahead of it."""
    final = history.final()
    if not final or final[0][1]["status"] != "ok" or final[0][0].choices == choices:
        return False
    if history.finalists and history.finalists.get("is_open"):
        return any(history.part(name).latest(choices) for name in history.ladder)
    earlier = (history.part(name).latest(choices) for name in history.ladder[:-1])
    return any(result.choices == choices for result, _ in final) or any(earlier)


def verdicts(history: History) -> list[str]:
    """A sentence on each earlier trial and, unless the last of them was borne out, what to run."""
    ladder, lines, is_borne_out = history.ladder, [], True
    trained = [result for result, row in history.final() if row["status"] != "failed"]
    for place, name in enumerate([None, *ladder[:-1]] if ladder else []):
        cheap, dear = history.part(name), history.part(ladder[-1])
        if not (pairs := _pairs(cheap, dear, trained[:MOST_COMPARED])):
            continue
        same = sum(pair.is_same for pair in pairs)
        is_borne_out = same >= AGREES * len(pairs)
        whose = f"trial {place} of `finish`" if name else "the search"
        lines.append(
            f"The finalists' training {'agreed' if is_borne_out else 'did not agree'} with "
            f"{whose}: it put {same:,} of {counted(len(pairs), 'pair')} in the same order."
        )
        if is_borne_out and all(pair.follows_cost for pair in pairs) and not history.is_refitted:
            lines[-1] += " But that is the order of their costs, so it says little."
            is_borne_out = False
    if not is_borne_out:
        lines.append(_next_config(history, trained))
    return lines


class _Pair(NamedTuple):
    is_same: bool  # Whether the cheap score has the two in the order of training.
    follows_cost: bool  # Whether it prefers the dearer one.


def _pairs(cheap: History, dear: History, trained: Sequence[TrialResult]) -> list[_Pair]:
    """Of finalists that have a cheap score too, those pairs that training tells apart."""
    first, second = cheap.goal or Goal(), dear.goal or Goal()
    scored = {repr(r.choices): r for r in cheap.results if r.status(first) in ("ok", "infeasible")}
    both = [(scored[key].metrics, r.metrics) for r in trained if (key := repr(r.choices)) in scored]
    # A cost is the same in both trials.
    costs = {name for name in second.objectives if all(a.get(name) == b[name] for a, b in both)}
    rows = [(_score(first, a, costs), _score(second, b, costs), b) for a, b in both]
    pairs = []
    for (a, real_a, one), (b, real_b, other) in itertools.combinations(rows, 2):
        if real_a != real_b:
            gaps = ((a - b) * (one[name] - other[name]) for name in costs & {*second.minimize})
            pairs.append(_Pair((a - b) * (real_a - real_b) > 0, any(gap < 0 for gap in gaps)))
    return pairs


def _score(goal: Goal, metrics: dict[str, Any], costs: set[str]) -> float:
    """The loss of the first objective that is no cost."""
    place = next((at for at, name in enumerate(goal.objectives) if name not in costs), 0)
    return goal.losses(metrics)[place]


def _next_config(history: History, trained: Sequence[TrialResult]) -> str:
    event = history.finalists or {}
    *earlier, count = event.get("counts") or [len(trained)]
    epochs = max(result.step for result in trained)
    is_train = all("last_lr" in result.metrics for result in trained)
    is_searched_by_training = any(result.step for result in history.results)
    if is_train and epochs >= 4 and not (earlier or is_searched_by_training or history.is_refitted):
        short = max(round(epochs / SHORTER), 1)
        config = f"finish=[Train(data, {short}, ...), Train(data, {epochs}, ...)], "
        config += f"finalists=[{max(40, 4 * count)}, {max(10, count)}]"
    else:
        more = 2 * count if history.is_refitted else max(2 * count, 20)
        config = f"finalists={[*earlier, more] if earlier else more}"
    return f"Better ones may have been missed. To look for them, run it again with {config}"

"""A row that stands for several evaluations of one candidate."""

import math
import statistics
from collections.abc import Collection, Mapping, Sequence

from raynas.goal import Goal
from raynas.plain import is_finite, is_number
from raynas.trial_result import Event, TrialResult

REPEATS = "repeats"  # The key of rows.
# In standard errors. Those are estimated from few repeats, and the best of many rows is judged.
BEYOND_LUCK = 10


def sem(metric: str) -> str:
    """The name for the standard error of a metric's mean."""
    return f"{metric}_sem"


def merge(
    result: TrialResult, number: int, earlier: TrialResult | None, known: Collection[str]
) -> None:
    """Make the result of evaluation `number` the candidate's whole row. One failure fails it."""
    if earlier is None:
        result.metrics = result.metrics | {REPEATS: 1}
        return
    draws = earlier.draws or {"0": {k: x for k, x in earlier.metrics.items() if k != REPEATS}}
    result.draws = draws = draws | {str(number): result.metrics}
    result.error = earlier.error or result.error
    metrics: Event = {}
    for name in {name: None for draw in draws.values() for name in draw}:
        values = [draw.get(name) for draw in draws.values()]
        if name in known or not any(map(is_number, values)):
            metrics[name] = values[-1]
        elif all(map(is_finite, values)):
            numbers: list[float] = values  # type: ignore[assignment]
            metrics[name] = statistics.mean(numbers)
            metrics[sem(name)] = statistics.stdev(numbers) / math.sqrt(len(numbers))
        else:
            metrics[name] = None
    result.metrics = metrics | {REPEATS: len(draws)}


def deviations(results: Sequence[TrialResult], goal: Goal) -> dict[str, float]:
    """Of one evaluation, for each metric of the goal, pooled over the repeated results."""
    repeated = [(r.metrics, r.evaluations) for r in results if r.draws]
    degrees = sum(count - 1 for _, count in repeated)
    return {
        name: math.hypot(
            *(x.get(sem(name), 0) * math.sqrt(n * (n - 1) / degrees) for x, n in repeated)
        )
        for name in (goal.metrics if repeated else ())
    }


def shifted(result: TrialResult, goal: Goal, noise: Mapping[str, float], errors: float) -> Event:
    """Its metrics, worse by so many standard errors."""
    step = errors / math.sqrt(result.evaluations)
    return {k: result.metrics[k] + goal.sign(k) * step * noise.get(k, 0) for k in goal.metrics}


def mark_unconfirmed(results: Sequence[TrialResult], goal: Goal, repeats: int) -> None:
    """A row with fewer evaluations than others is `unfinished`, if luck may have put it ahead."""
    for result in results:
        result.unfinished = False
    ok = [result for result in results if result.status(goal) == "ok"]
    enough = min(repeats, max((result.evaluations for result in ok), default=0))
    confirmed = goal.front([result.metrics for result in ok if result.evaluations >= enough])
    front, noise = set(map(goal.losses, confirmed)), deviations(ok, goal)

    def is_beaten(metrics: Event) -> bool:
        own = goal.losses(metrics)
        return not goal.met_by(metrics) or any(x != own and is_as_good(x, own) for x in front)

    for result in ok:
        if result.evaluations < enough and not is_beaten(result.metrics):
            is_tied = goal.losses(result.metrics) in front
            result.unfinished = is_tied or is_beaten(shifted(result, goal, noise, BEYOND_LUCK))


def is_as_good(one: Sequence[float], other: Sequence[float]) -> bool:
    """Whether the first losses are nowhere above the second."""
    return all(a <= b for a, b in zip(one, other, strict=True))

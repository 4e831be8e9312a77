"""What stepwise trials add to the page: learning curves, and PBT's lineage."""

from collections.abc import Sequence
from typing import Any

from raynas.goal import Goal
from raynas.plain import is_finite
from raynas.report.follower import STATUSES, ColumnarHistory
from raynas.report.naming import label, short
from raynas.storage.history import History
from raynas.trial_result import Event

MOST_CURVES = 200
MOST_STEPS = 150
MOST_COPIES = 2000


def curves(tally: ColumnarHistory, front: Sequence[int]) -> list[Event]:
    """Those of the front, of unfinished trials and of the newest others, and the finalists'."""
    leaders = [tally.results[row].trial for row in front[: MOST_CURVES // 2]]
    wanted = dict.fromkeys([*leaders, *tally.trial_states, *reversed(tally.curves)])
    drawn = []
    for trial in [trial for trial in wanted if trial in tally.curves][:MOST_CURVES]:
        assert trial is not None
        if (row := tally.by_trial.get(trial)) is not None:
            kind = "front" if trial in leaders else STATUSES[tally.statuses[row]]
            name = label(tally.results[row], tally.in_arch)
        else:
            kind, name = "unfinished", label(tally.trial_states[trial], ())
        drawn.append(_curve(trial, kind, name, tally.curves[trial]))
    finish = tally.finalists and tally.finalists["of"]
    return drawn + (_of_finalists(tally.part(finish)) if finish else [])


def _of_finalists(part: History) -> list[Event]:
    steps: dict[int, dict[int, Event]] = {}
    for event in part.steps:
        steps.setdefault(event["trial"], {})[event["step"]] = event["metrics"]
    started: list[Any] = [*part.trial_states.values(), *part.results]
    known = {entry.trial: entry for entry in started}
    return [
        _curve(trial, "finalist", label(known[trial], part.in_arch), by_step)
        for trial, by_step in steps.items()
    ]


def _curve(trial: int, kind: str, name: str, by_step: dict[int, Event]) -> Event:
    steps = sorted(by_step)
    steps = [*steps[: -1 : len(steps) // MOST_STEPS + 1], steps[-1]]
    metrics: dict[str, list[Any]] = {}
    for place, step in enumerate(steps):
        for key, value in by_step[step].items():
            if is_finite(value):
                if key not in metrics:
                    metrics[key] = [None] * len(steps)
                metrics[key][place] = float(f"{value:.6g}")
    return {"trial": trial, "kind": kind, "label": name, "steps": steps, "metrics": metrics}


def population(tally: ColumnarHistory, front: Sequence[int]) -> Event | None:
    """Who copied whom, and the choices that each member's weights were trained with."""
    ended = [tally.results[row] for row in tally.by_trial.values()]
    ended = [result for result in ended if result.schedule]
    if not (tally.copies or ended):
        return None
    members: list[Any] = [*ended, *tally.trial_states.values()]
    best = tally.results[front[0]] if front else _leader(members, tally.goal or Goal())
    values: dict[str, list[Any]] = {}
    for member in members:
        for change in member.schedule:
            for key, value in change["choices"].items():
                values.setdefault(key, []).append(value)
    changing = {
        key: all(map(is_finite, seen)) and not any(isinstance(x, bool) for x in seen)
        for key, seen in values.items()
        if any(_changes(member.schedule, key) for member in members)
    }

    def spelt(change: Event) -> list[Any]:
        given = [(change["choices"].get(key), is_number) for key, is_number in changing.items()]
        return [value if is_number else short(value) for value, is_number in given]

    return {
        "best": best and best.trial,
        "choices": list(changing),
        "copies": tally.copies[-MOST_COPIES:],
        "members": [
            {
                "trial": member.trial,
                "step": member.step,
                "schedule": [
                    {"step": change["step"], "trial": change["trial"], "values": spelt(change)}
                    for change in member.schedule
                ],
            }
            for member in members
        ],
    }


def _changes(schedule: list[Event], key: str) -> bool:
    return any(c["choices"].get(key) != schedule[0]["choices"].get(key) for c in schedule)


def _leader(members: list[Any], goal: Goal) -> Any:
    """Before any result, the best on the first objective that steps report."""
    for key in goal.objectives:
        if scored := [m for m in members if is_finite(m.metrics.get(key))]:
            return (max if key in goal.maximize else min)(scored, key=lambda m: m.metrics[key])
    return None

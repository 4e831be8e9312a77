"""What stepwise trials add to the page: learning curves, and PBT's lineage."""

from collections.abc import Sequence
from typing import Any

from raynas.goal import Goal
from raynas.plain import is_finite
from raynas.report.follower import STATUSES, ColumnarHistory
from raynas.report.naming import label, short
from raynas.storage.history import History, TrialState
from raynas.trial_result import Event, TrialResult

MOST_CURVES = 200
MOST_STEPS = 150
MOST_COPIES = 2000

Member = TrialResult | TrialState  # A stepwise trial that has ended, or is still running.


def curves(history: ColumnarHistory, front: Sequence[int]) -> list[Event]:
    """The learning curves of the front, unfinished trials, the newest others and the finalists."""
    leaders = [history.results[row].trial or 0 for row in front[: MOST_CURVES // 2]]
    cut_off = {r.trial: at for at, r in enumerate(history.unfinished, len(history.results) + 1)}
    drawn: list[Event] = []
    for trial in dict.fromkeys([*leaders, *history.trial_states, *reversed(history.by_trial)]):
        member: Member
        if (row := history.by_trial.get(trial)) is not None:
            kind = "front" if trial in leaders else STATUSES[history.statuses[row]]
            member, about = history.results[row], {"kind": kind, "number": row + 1}
        elif trial in history.trial_states:
            member = history.trial_states[trial]
            about = {"kind": "unfinished", "number": cut_off.get(trial)}
        else:
            continue
        if by_step := history.curve(member):
            drawn.append(_curve(member, history.in_arch, by_step) | about)
        if len(drawn) == MOST_CURVES:
            break
    if history.finalists and history.finalists["of"]:
        drawn += _of_finalists(history, history.part(history.finalists["of"]))
    return drawn


def _of_finalists(history: History, part: History) -> list[Event]:
    """Those of the present finalists. One that has ended is named by its place among them."""
    steps: dict[int | None, dict[int, Event]] = {}
    for event in part.steps:
        steps.setdefault(event["trial"], {})[event["step"]] = event["metrics"]
    members: list[tuple[int | None, Member]] = [(None, x) for x in part.trial_states.values()]
    members += enumerate((result for result, _ in history.final()), 1)
    return [
        _curve(member, part.in_arch, steps[member.trial]) | {"kind": "finalist", "place": place}
        for place, member in members
        if member.trial in steps
    ]


def _curve(member: Member, in_arch: Sequence[str], by_step: dict[int, Event]) -> Event:
    steps = sorted(by_step)
    steps = [*steps[: -1 : len(steps) // MOST_STEPS + 1], steps[-1]]
    metrics: dict[str, list[Any]] = {}
    for place, step in enumerate(steps):
        for key, value in by_step[step].items():
            if is_finite(value):
                if key not in metrics:
                    metrics[key] = [None] * len(steps)
                metrics[key][place] = float(f"{value:.6g}")
    return {
        "trial": member.trial,
        "label": label(member, in_arch),
        "steps": steps,
        "metrics": metrics,
    }


def population(history: ColumnarHistory, front: Sequence[int]) -> Event | None:
    """Under PBT: who copied whom, and the choices that each member's weights were trained with."""
    ended = [history.results[row] for row in history.by_trial.values()]
    ended = [result for result in ended if result.schedule]
    if not (history.copies or ended):
        return None
    members: list[Member] = [*ended, *history.trial_states.values()]
    inside = [m for m in members if not (isinstance(m, TrialResult) and m.outside)]
    best = history.results[front[0]] if front else _leader(inside, history.goal or Goal())
    schedules = [member.schedule or [] for member in members]
    changes = [change["choices"] for schedule in schedules for change in schedule]
    is_numeric = {}  # For each choice that some member has changed.
    for key in {key: None for choices in changes for key in choices}:
        if any(_varies(schedule, key) for schedule in schedules):
            values = [choices[key] for choices in changes if key in choices]
            is_numeric[key] = all(is_finite(x) and not isinstance(x, bool) for x in values)

    def drawn(change: Event) -> Event:
        given = [(change["choices"].get(key), numeric) for key, numeric in is_numeric.items()]
        values = [value if numeric else short(value) for value, numeric in given]
        return {"step": change["step"], "trial": change["trial"], "values": values}

    return {
        "best": best.trial if best else None,
        "choices": list(is_numeric),
        "copies": history.copies[-MOST_COPIES:],
        "members": [
            {"trial": member.trial, "step": member.step, "schedule": list(map(drawn, schedule))}
            for member, schedule in zip(members, schedules, strict=True)
        ],
    }


def _varies(schedule: list[Event], key: str) -> bool:
    return any(c["choices"].get(key) != schedule[0]["choices"].get(key) for c in schedule)


def _leader(members: Sequence[Member], goal: Goal) -> Member | None:
    """While there is no front: the best member on the first objective that steps report."""
    for key in goal.objectives:
        if scored := [m for m in members if is_finite(m.metrics.get(key))]:
            return (max if key in goal.maximize else min)(scored, key=lambda m: m.metrics[key])
    return None

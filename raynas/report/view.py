"""All that the page draws, as JSON data whose size is bounded however long the run."""

import dataclasses
from typing import Any

import numpy as np

from raynas import pareto
from raynas.goal import Goal
from raynas.latency.notes import notes
from raynas.plain import is_finite
from raynas.report import audit, facts, fronts, stepwise
from raynas.report.follower import STATUSES, ColumnarHistory, Follower
from raynas.report.importance import importance
from raynas.report.naming import export_command, label
from raynas.storage.agreement import is_disproved, verdicts
from raynas.storage.directory import RunDirectory
from raynas.storage.history import History
from raynas.trial_result import Event, TrialResult

View = dict[str, Any]

MOST_POINTS = 4000  # A browser draws so many in a fraction of a second, without WebGL.
MOST_ON_FRONT = 1000
NEWEST = 50  # These are drawn even where others hide them.
MOST_FITTED = 2000
MOST_ERRORS = 50
MOST_ERROR_CHARACTERS = 5000


def view(folder: RunDirectory, history: ColumnarHistory | None = None) -> View:
    """Without `history`, the run's whole journal is read."""
    history = history or Follower(folder.journal).read()
    goal = history.goal or Goal()
    known = facts.recorded(folder, goal)
    has_config = bool(history.goal and folder.about().get("config"))
    in_arch = history.network_choices

    def point(result: TrialResult, kind: str, has_weights: bool = False, **more: Any) -> Event:
        metrics = {key: float(x) for key, x in result.metrics.items() if is_finite(x)}
        entry = {"kind": kind, "label": label(result, in_arch), "metrics": metrics, **more}
        if result.step or result.trial is not None:
            entry["step"] = result.step
        if has_weights:
            entry["command"] = export_command(result, in_arch, folder.name, has_config)
        return entry

    statuses = np.array(history.statuses)
    losses = np.array(history.losses).reshape(len(statuses), len(goal.objectives))
    scored = np.flatnonzero(~np.isnan(losses).any(1))
    ok = scored[statuses[scored] == STATUSES.index("ok")]
    front = ok[pareto.nondominated(losses[ok])]
    front = front[np.lexsort(losses[front].T[::-1])] if len(front) else front
    drawn_front = fronts.thinned(front, losses, MOST_ON_FRONT)
    rest = np.setdiff1d(scored, front, assume_unique=True)
    others = sorted({*fronts.thinned(rest, losses, MOST_POINTS), *rest[-NEWEST:].tolist()})
    kinds = dict.fromkeys(drawn_front, "front") | {row: STATUSES[statuses[row]] for row in others}
    fresh = scored[statuses[scored] != STATUSES.index("stale")]
    fitted = fresh[:: len(fresh) // MOST_FITTED + 1]
    population = stepwise.population(history, drawn_front)
    true_losses = np.array([goal.losses(entry["metrics"]) for entry in known.true_front], float)
    # PBT's results all come at its end, and a member's last choices did not earn its score.
    progress, shares = None, []
    if not population:
        progress = _progress(history, ok, front, losses, true_losses)
        shares = importance([history.results[row].choices for row in fitted], losses[fitted])
    finalists = []
    for place, (result, row) in enumerate(history.final(), 1):
        has_weights = known.finalists_have_weights and row["status"] != "failed"
        finalists.append(point(result, "finalist", has_weights, status=row["status"], place=place))
    return {
        "name": folder.name,
        "has_config": has_config,
        "has_network": bool(in_arch),
        "goal": dataclasses.asdict(goal) if history.goal else None,
        "reason": history.reason,
        "audit": audit.recorded(folder),
        "can_audit": known.can_audit,
        "latency_notes": notes(history),
        "latencies": list(history.latencies),
        "elapsed": history.elapsed,
        "counts": {name: int((statuses == place).sum()) for place, name in enumerate(STATUSES)},
        "on_front": len(front),
        "scored": len(scored),
        "points": [
            point(history.results[row], kind, known.rows_have_weights, number=row + 1)
            for row, kind in kinds.items()
        ],
        "true_front": [
            point(TrialResult(**known.true_front[place]), "true")
            for place in fronts.thinned(np.arange(len(true_losses)), true_losses, MOST_ON_FRONT)
        ],
        "original": [
            point(result, kinds.get(row, "ok"), known.rows_have_weights, number=row + 1)
            for row, result in enumerate(history.results)
            if history.original and result.arch == history.original and not result.stale
        ][:1],
        "finalists": finalists,
        "verdicts": verdicts(history),
        "best_is_finalist": bool(len(front))
        and is_disproved(history, history.results[front[0]].choices),
        "progress": progress,
        "importance": shares,
        "curves": stepwise.curves(history, drawn_front),
        "population": population,
        "by_worker": sorted(history.by_worker.items()),
        **_failures(history, in_arch),
    }


def _progress(
    history: History, ok: np.ndarray, front: np.ndarray, losses: np.ndarray, true_front: np.ndarray
) -> Event | None:
    """The best score or the hypervolume so far. `ok` and `front` are rows of `losses`."""
    if not (history.goal and len(ok)):
        return None
    if losses.shape[1] == 1:
        places, values = fronts.best_so_far(losses[ok])
        values = [-value if history.goal.maximize else value for value in values]
    else:
        places, values = fronts.hypervolumes(losses[ok], losses[front], true_front)
    rows = [*ok[places].tolist(), len(history.results) - 1]
    return {
        "evaluations": [row + 1 for row in rows],
        "seconds": [history.results[row].elapsed or 0 for row in rows],
        "values": [*values, values[-1]],
    }


def _failures(history: ColumnarHistory, in_arch: set[str]) -> View:
    """Equal errors are one entry. The finalists' come first, then the most frequent."""
    groups = [
        (row["error"], 1, [f"finalist {label(result, in_arch)}"])
        for result, row in history.final()
        if row["status"] == "failed"
    ]
    for error, rows in sorted(history.failures.items(), key=lambda e: -len(e[1]))[:MOST_ERRORS]:
        groups.append((error, len(rows), [label(history.results[r], in_arch) for r in rows[:5]]))
    return {
        "failures": [
            {"error": _shortened(error), "count": count, "labels": labels}
            for error, count, labels in groups
        ],
        "more_errors": max(len(history.failures) - MOST_ERRORS, 0),
    }


def _shortened(error: str) -> str:
    half = MOST_ERROR_CHARACTERS // 2
    return error if len(error) <= 2 * half else f"{error[:half]}\n...\n{error[-half:]}"

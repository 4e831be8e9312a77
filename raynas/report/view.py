"""All that the page draws but its table of rows, as JSON data. A long run is thinned."""

import dataclasses
from typing import Any

import numpy as np

from raynas.goal import Goal
from raynas.latency.notes import notes
from raynas.plain import is_finite
from raynas.report import audit, facts, fronts, stepwise
from raynas.report.follower import STATUSES, ColumnarHistory, Follower
from raynas.report.importance import importance
from raynas.report.naming import export_options, label
from raynas.report.table import cell
from raynas.storage.agreement import is_disproved, verdicts
from raynas.storage.checkpoints import CheckpointStore
from raynas.storage.directory import RunDirectory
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

    def point(result: TrialResult, kind: str, **more: Any) -> Event:
        metrics = {key: float(x) for key, x in result.metrics.items() if is_finite(x)}
        entry = {"kind": kind, "label": label(result, in_arch), "metrics": metrics, **more}
        if "number" not in more:  # The table has those of rows.
            entry["choices"] = {key: cell(value) for key, value in result.choices.items()}
        if result.step or result.trial is not None:
            entry["step"] = result.step
        return entry

    statuses, (losses, ok) = np.array(history.statuses), history.scores()
    scored = np.flatnonzero(~np.isnan(losses).any(1))
    front = fronts.of(losses, ok)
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
        progress = fronts.progress(history, ok, losses, true_losses)
        shares = importance([history.results[row].choices for row in fitted], losses[fitted])
    checkpoints = CheckpointStore(folder.path, None)
    of_finalists = CheckpointStore(folder.path, history.latest_finish)
    finalists = []
    for place, (result, row) in enumerate(history.final(), 1):
        finalists.append(point(result, "finalist", status=row["status"], place=place))
        if known.finalists_have_weights and _has_weights(result, of_finalists):
            finalists[-1]["options"] = export_options(result, in_arch)
    exportable = enumerate(history.evaluations if known.rows_have_weights else (), 1)
    return {
        "name": folder.name,
        "path": folder.path.as_posix(),
        "has_config": has_config,
        "has_network": bool(in_arch),
        "goal": dataclasses.asdict(goal) if history.goal else None,
        "reason": history.reason,
        "lacks_finalists": history.lacks_finalists,
        "keeps_weights": known.rows_have_weights,
        "exportable": [at for at, result in exportable if _has_weights(result, checkpoints)],
        "evaluated": int(history.evaluations_so_far()[-1]) if len(statuses) else 0,
        "audit": audit.recorded(folder),
        "can_audit": known.can_audit,
        "latency_notes": notes(history),
        "latencies": list(history.latencies),
        "elapsed": history.elapsed,
        "counts": {name: int((statuses == place).sum()) for place, name in enumerate(STATUSES)},
        "front": (front + 1).tolist(),
        "scored": len(scored),
        "points": [
            point(history.results[row], kind, number=row + 1) for row, kind in kinds.items()
        ],
        "true_front": [
            point(TrialResult(**known.true_front[place]), "true")
            for place in fronts.thinned(np.arange(len(true_losses)), true_losses, MOST_ON_FRONT)
        ],
        "original": [
            point(result, kinds.get(row, "ok"), number=row + 1)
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


def _has_weights(result: TrialResult, checkpoints: CheckpointStore) -> bool:
    """Given that its trial keeps any. One without steps takes them from the shared weights."""
    if result.stale or result.error:
        return False
    if result.trial is None:
        return not result.outside
    return checkpoints.path(result.checkpoint) is not None


def _failures(history: ColumnarHistory, in_arch: set[str]) -> View:
    """Errors that differ only in numbers are one entry. The finalists' come first."""
    groups: list[Event] = [
        {"error": row["error"], "rows": [], "finalist": label(result, in_arch)}
        for result, row in history.final()
        if row["status"] == "failed"
    ]
    for rows in sorted(history.failures.values(), key=len, reverse=True)[:MOST_ERRORS]:
        error = history.results[rows[0]].row(history.goal or Goal())["error"]
        groups.append({"error": error, "rows": [row + 1 for row in rows]})
    return {
        "failures": [group | {"error": _shortened(group["error"])} for group in groups],
        "more_errors": max(len(history.failures) - MOST_ERRORS, 0),
    }


def _shortened(error: str) -> str:
    half = MOST_ERROR_CHARACTERS // 2
    return error if len(error) <= 2 * half else f"{error[:half]}\n...\n{error[-half:]}"

"""Which of a run's networks to hand over: the best that is within every limit."""

from collections.abc import Mapping
from typing import NamedTuple

from raynas.goal import Goal, Row
from raynas.storage.checkpoints import CheckpointStore
from raynas.storage.directory import RunDirectory
from raynas.storage.history import History
from raynas.trial_result import TrialResult

# The parts of the data that a score is of.
_SCORING = ("validation examples", "loss", "metrics")


class Entry(NamedTuple):
    finish: str | None  # The name of the `finish` that made the result, or None for the search.
    result: TrialResult
    row: Row


def entries(history: History) -> list[Entry]:
    """Every result of a run. Finalists' statuses follow the search's latest limits."""
    found = [Entry(None, r, r.row(history.goal or Goal())) for r in history.evaluations]
    for name, part in history.finishes.items():
        found += [
            Entry(name, r, history.finalist_row(r, part.goal or Goal())) for r in part.results
        ]
    return found


def best_network(
    folder: RunDirectory, history: History, at_most: Mapping[str, float]
) -> Entry | None:
    """The best finalist or row of the search. None if no finalist is within the limits.

    A finalist wins a tie, and wins too where the two were scored on different examples.
    """
    latest = history.latest_finish
    if latest is None:
        return None
    about = folder.about()
    # Only trials that keep weights have validation examples. Format 1 has no record of them.
    data = {name: parts.get("data", {}) for name, parts in about.get("finishes", {}).items()}
    if latest in data and _SCORING[0] not in data[latest]:
        return None
    ours = about["fingerprint"].get("data", {})
    is_comparable = all(ours.get(key) == data.get(latest, ours).get(key) for key in _SCORING)
    limits, checkpoints = Goal(at_most=at_most), CheckpointStore(folder.path, None)

    def is_eligible(entry: Entry) -> bool:
        if entry.row["status"] != "ok":
            return False
        if entry.finish is None:
            name = entry.result.checkpoint
            is_on_disk = name is None or checkpoints.path(name) is not None
            return is_comparable and is_on_disk and limits.met_by(entry.row)
        # An earlier `finish` counts too, if it had the same data.
        is_alike = entry.finish == latest or data.get(entry.finish) == data.get(latest, {})
        searched = history.latest(entry.result.choices) or TrialResult({})
        is_within = limits.met_by(searched.metrics | entry.row)
        return is_alike and is_within and history.part(entry.finish).is_current

    eligible = list(filter(is_eligible, entries(history)))
    if not (finishes := [entry.finish for entry in eligible if entry.finish]):
        return None
    goal = history.part(latest if latest in finishes else finishes[-1]).goal or Goal()
    ranking = Goal(goal.maximize, goal.minimize)
    ranked = (entry for entry in eligible if not ranking.invalid_reason(entry.row))
    return min(ranked, key=lambda x: (ranking.losses(x.row), x.finish != latest, not x.finish))

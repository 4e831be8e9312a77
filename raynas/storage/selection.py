"""Which of a run's networks to hand over: the best that is within every limit."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

from raynas.errors import InputError, SearchError, figure, suggestion
from raynas.goal import Goal, Row, measured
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
    latest, eligible = history.latest_finish, _eligible(folder, history, at_most)
    if not (finishes := [entry.finish for entry in eligible if entry.finish]):
        return None
    goal = history.part(latest if latest in finishes else finishes[-1]).goal or Goal()
    ranking = Goal(goal.maximize, goal.minimize)
    ranked = (entry for entry in eligible if not ranking.invalid_reason(entry.row))
    return min(ranked, key=lambda x: (ranking.losses(x.row), x.finish != latest, not x.finish))


def _eligible(folder: RunDirectory, history: History, at_most: Mapping[str, float]) -> list[Entry]:
    """The finalists within the limits, and the search's rows that can be compared with them."""
    latest = history.latest_finish
    if latest is None:
        return []
    about = folder.about()
    # Only trials that keep weights have validation examples. Format 1 has no record of them.
    data = {name: parts.get("data", {}) for name, parts in about.get("finishes", {}).items()}
    if latest in data and _SCORING[0] not in data[latest]:
        return []
    ours = about["fingerprint"].get("data", {})
    is_comparable = all(ours.get(key) == data.get(latest, ours).get(key) for key in _SCORING)
    limits, checkpoints = Goal(at_most=at_most), CheckpointStore(folder.path, None)

    def is_eligible(entry: Entry) -> bool:
        if entry.row["status"] != "ok":
            return False
        if entry.finish is None:
            return is_comparable and _is_on_disk(entry, checkpoints) and limits.met_by(entry.row)
        # An earlier `finish` counts too, if it had the same data.
        is_alike = entry.finish == latest or data.get(entry.finish) == data.get(latest, {})
        searched = history.latest(entry.result.choices) or TrialResult({})
        is_within = limits.met_by(searched.metrics | entry.row)
        return is_alike and is_within and history.part(entry.finish).is_current

    return list(filter(is_eligible, entries(history)))


def _is_on_disk(entry: Entry, checkpoints: CheckpointStore) -> bool:
    name = entry.result.checkpoint
    return name is None or checkpoints.path(name) is not None


def cheapest_within(
    folder: RunDirectory,
    history: History,
    tolerances: Mapping[str, float],
    is_wanted: Callable[[Row], bool],
) -> tuple[Row, dict[str, float]]:
    """The cheapest network that is at most so much worse than the original, or else the best.

    Also returns the scores that it was held against. A latency counts as it was measured.
    """
    goal, every = history.goal or Goal(), entries(history)
    searched = [x for x in every if x.finish is None and x.row["status"] in ("ok", "infeasible")]
    eligible = _eligible(folder, history, {})
    if not any(entry.finish for entry in eligible):
        checkpoints = CheckpointStore(folder.path, None)
        eligible = [x for x in searched if x.row["status"] == "ok" and _is_on_disk(x, checkpoints)]
    rows = [entry.row for entry in eligible]
    originals = [x.row for x in searched if x.result.arch and x.result.arch == history.original]
    if all(entry.finish for entry in eligible):  # The search scored on other examples, or none.
        originals = []
    references, bounds = {}, {}
    for name, tolerance in tolerances.items():
        scores = _scores(originals or rows, name, tolerance)
        rises = name in goal.target({name: 0}, "--within").at_least
        references[name] = max(scores) if rises else min(scores)
        slack = tolerance + 1e-9  # 0.91 - 0.01 is above 0.9 in floating point.
        bounds[name] = references[name] - slack if rises else references[name] + slack
    close = [row for row in rows if goal.target(bounds, "--within").met_by(row) and is_wanted(row)]
    costs = [k for k in (*goal.minimize, *goal.at_most, "macs") if k not in (*tolerances, "loss")]
    names = (name for cost in costs for name in (measured(cost), cost))
    cost = next((name for name in names if any(name in row for row in close)), None)
    if not close:
        asked = " and ".join(f"{name} {figure(x)}" for name, x in bounds.items())
        raise SearchError(f"no network within the limits reaches {asked}. Allow more with --within")
    if cost is None:
        raise InputError("--within takes the cheapest network, and this run has no cost")
    first = next(iter(tolerances))
    ranked = (row for row in close if cost in row)
    return min(ranked, key=lambda r: (r[cost], abs(r[first] - references[first]))), references


def _scores(rows: list[Row], name: str, tolerance: float) -> list[float]:
    if name.startswith("test_"):
        raise InputError(
            f"--within: the test split is never used to choose. Use {name.removeprefix('test_')}"
        )
    if tolerance < 0:
        raise InputError(f"--within: {name}={tolerance:g} is negative. Give how much may be lost")
    if name in ("accuracy", "top5") and tolerance > 0.5:
        raise InputError(
            f"--within: give how much {name} may be lost, as a share: 0.02 is two points"
        )
    if not (scores := [row[name] for row in rows if isinstance(row.get(name), int | float)]):
        known = {key for row in rows for key, x in row.items() if isinstance(x, float)}
        raise InputError(f"--within: no network has {name!r}.{suggestion(name, known)}")
    return scores

"""A refitted model's networks beside the original: speed-up, and loss of score with an interval."""

import base64
import math
from dataclasses import dataclass

import numpy as np

from raynas import pareto
from raynas.goal import Goal, measured
from raynas.spaces.family import FP32, PRECISION
from raynas.storage.history import History
from raynas.storage.selection import Entry, entries

FILE_MB = "file_mb"  # The size of the file that was timed.
Z = 1.96  # For a 95% interval.


@dataclass(frozen=True)
class Drop:
    """How much worse a network scores than the original."""

    value: float
    margin: float | None  # Half of its interval, where that is known.


@dataclass(frozen=True)
class Member:
    entry: Entry
    kind: str  # As in "original, int8" or "finalist, fp32".
    gain: float | None  # The original's cost, divided by its own.
    drop: Drop | None
    test_drop: Drop | None


@dataclass(frozen=True)
class Comparison:
    score: str
    cost: str
    is_time: bool  # Whether that cost is a latency.
    members: list[Member]  # The dearest first.


def comparison(history: History) -> Comparison | None:
    """The baselines, the front and the finalists. None unless the original has been scored."""
    goal = history.goal or Goal()
    scored = [x for x in entries(history) if x.row["status"] in ("ok", "infeasible")]
    searched = [entry for entry in scored if entry.finish is None]
    original = next((x for x in searched if x.result.arch == history.original), None)
    costs = [*history.latencies, "macs", "params"]
    score = next((name for name in goal.objectives if name not in costs), None)
    if not (history.baselines and original and score):
        return None
    cost = next(name for name in (*goal.minimize, *goal.at_most, "macs") if name in costs)
    is_time = cost in history.latencies
    cost = measured(cost) if measured(cost) in original.row else cost
    ok = [entry for entry in searched if entry.row["status"] == "ok"]
    front = [ok[place] for place in pareto.front([goal.losses(entry.row) for entry in ok])]
    finalists = [result for result, _ in history.final()]
    sign = 1 if score in goal.maximize else -1

    def drop(entry: Entry, split: str) -> Drop | None:
        name = score if split == "valid" else f"test_{score}"
        own, theirs = entry.row.get(name), original.row.get(name)
        if not (isinstance(own, float) and isinstance(theirs, float)):
            return None
        marks = [x.result.correct.get(split) for x in (entry, original)]
        is_paired = score == "accuracy" and all(marks) and entry is not original
        return Drop(sign * (theirs - own), margin(*map(str, marks)) if is_paired else None)

    def member(entry: Entry) -> Member:
        is_uncut = entry.result.arch in history.baselines
        words = ["finalist" if entry.finish else "original" if is_uncut else "cut"]
        words += [entry.row.get(PRECISION, FP32)]
        kind = ", ".join(words + (["over a limit"] if entry.row["status"] != "ok" else []))
        gain = original.row[cost] / entry.row[cost] if entry.row.get(cost) else None
        return Member(entry, kind, gain, drop(entry, "valid"), drop(entry, "test"))

    shown = [x for x in searched if x in front or x.result.arch in history.baselines]
    shown += [entry for entry in scored if entry.result in finalists]
    members = sorted(map(member, shown), key=lambda x: x.gain or math.inf)
    return Comparison(score, cost, is_time, members)


def encoded(correct: np.ndarray) -> str:
    """A bit for each example, and a final 1 that marks their end."""
    return base64.b64encode(np.packbits(np.append(correct, True)).tobytes()).decode()


def margin(one: str, other: str) -> float | None:
    """Of the difference of two accuracies on the same examples (Agresti and Min, 2005)."""
    first, second = (
        np.trim_zeros(np.unpackbits(np.frombuffer(base64.b64decode(text), np.uint8)), "b")[:-1]
        for text in (one, other)
    )
    if len(first) != len(second):
        return None
    wins, losses, count = int((first > second).sum()), int((first < second).sum()), len(first) + 2
    return Z * math.sqrt(wins + losses + 1 - (wins - losses) ** 2 / count) / count

"""Every row of a run, by column, for the page's table. A live page fetches only the new ones."""

from collections.abc import Sequence
from typing import Any

from raynas.plain import is_finite, to_text
from raynas.report.follower import STATUSES, ColumnarHistory
from raynas.trial_result import Event

MOST_CHARACTERS = 200


def table(history: ColumnarHistory, known: str = "") -> Event:
    """`known` is an earlier table's `version`. If its rows still hold, they are left out."""
    edition, _, count = known.partition("-")
    is_current = edition == history.edition and count.isdecimal() and len(count) < 12
    start = min(int(count), len(history.results)) if is_current else 0
    results = [*history.results[start:], *history.unfinished]
    statuses = [
        *history.statuses[start:],
        *[STATUSES.index("unfinished")] * len(history.unfinished),
    ]
    own = [{"step": r.step or None, "arch": r.arch, "prior": r.prior} for r in results]
    return {
        "version": f"{history.edition}-{len(history.results)}",
        "start": start,
        "statuses": statuses,
        "trials": [0 if result.stale else result.trial or 0 for result in results],
        "choices": _columns([result.choices for result in results]),
        "metrics": _columns([result.metrics for result in results]),
        "others": _columns([{k: x for k, x in row.items() if x} for row in own]),
    }


def _columns(rows: Sequence[Event]) -> list[tuple[str, list[Any]]]:
    """None stands where a row lacks the key."""
    names = {name: None for row in rows for name in row}
    return [(name, [cell(row[name]) if name in row else None for row in rows]) for name in names]


def cell(value: Any) -> Any:
    """A number, or else text."""
    if type(value) in (int, float) and is_finite(value):
        return value
    return to_text(value)[:MOST_CHARACTERS]

"""Following a journal as it grows, at a cost that depends only on what is new."""

import math
import re
import secrets
from array import array
from collections import Counter
from pathlib import Path

import numpy as np

from raynas.errors import InputError
from raynas.goal import Goal
from raynas.plain import is_finite
from raynas.storage import journal
from raynas.storage.history import History, TrialState
from raynas.trial_result import Event, TrialResult

STATUSES = (
    "ok",
    "infeasible",
    "pruned",
    "failed",
    "stale",
    "outside",
    "unfinished",
)  # As in rows.js.
END_BYTES = 200
_NUMBER = re.compile(r"0x[0-9a-f]+|(?<!line )(?<![\w.])-?\d[\d,.]*(e[-+]?\d+)?")


class ColumnarHistory(History):
    """A run's `History`, with indexes that let the page draw it without a pass over all results."""

    def __init__(self) -> None:
        super().__init__()
        self.copies: list[Event] = []  # Under PBT: at which step which member copied which.
        # Metrics by step, for each stretch that a trial ran with one set of choices.
        self._stretches: dict[str, dict[int, Event]] = {}
        self._clear_columns()

    def _clear_columns(self) -> None:
        self.edition = secrets.token_hex(8)  # It changes whenever an earlier row may have.
        self.statuses = bytearray()  # Indices into STATUSES.
        self.losses = array("d")  # Row by row, NaN where a result has no score.
        self.failures: dict[str, list[int]] = {}  # Rows, by their error without its numbers.
        self.by_trial: dict[int, int] = {}  # The row of each stepwise trial that is not stale.
        self.by_worker: Counter[int] = Counter()

    def apply(self, event: Event) -> None:
        super().apply(event)
        if "finish" in event:
            return
        match event["event"]:
            case "start" | "stale" | "costs" | "latencies" | "measured" | "tested":
                self._clear_columns()
                if event.get("afresh") or event["event"] == "stale":
                    self.copies, self._stretches = [], {}
            case "step":  # A step that is taken again after a kill replaces the first.
                stretch = _name_of(self.trial_states[event["trial"]].schedule[-1])
                self._stretches.setdefault(stretch, {})[event["step"]] = event["metrics"]
            case "exploit":
                for copy in event["copies"]:
                    parent = copy["schedule"][-2]["trial"]
                    self.copies.append({"step": copy["step"], "from": parent, "to": copy["trial"]})

    def add(self, result: TrialResult) -> None:
        super().add(result)
        if result.replaces is not None:
            self._clear_columns()

    def settle(self) -> None:
        super().settle()
        if self.repeats > 1:
            self._clear_columns()

    def curve(self, member: TrialResult | TrialState) -> dict[int, Event]:
        """Metrics by step. Under PBT they are those of its weights, through every copy."""
        first = {"step": 0, "trial": member.trial, "choices": member.choices}
        curve: dict[int, Event] = {}
        for change in member.schedule or [first]:
            curve = {step: metrics for step, metrics in curve.items() if step <= change["step"]}
            curve |= self._stretches.get(_name_of(change), {})
        return curve

    def scores(self) -> tuple[np.ndarray, np.ndarray]:
        """The losses of all rows, and the indices of those that are `ok`."""
        shape = len(self.statuses), len((self.goal or Goal()).objectives)
        is_ok = np.array(self.statuses) == STATUSES.index("ok")
        return np.array(self.losses).reshape(shape), np.flatnonzero(is_ok)

    def evaluations_so_far(self) -> np.ndarray:
        """Up to each row, with its repeats and without stale rows."""
        each = [result.evaluations for result in self.results] if self.repeats > 1 else 1
        return np.cumsum(each * (np.array(self.statuses) != STATUSES.index("stale")))

    def update_columns(self) -> None:
        """Add the new results to the columns."""
        goal = self.goal or Goal()
        objectives = goal.objectives
        for index in range(len(self.statuses), len(self.results)):
            result = self.results[index]
            row = result.row(goal)
            status = row["status"]
            has_failed = status == "failed" or result.error  # A stale result may have failed too.
            scored = not has_failed and all(is_finite(row.get(key)) for key in objectives)
            self.statuses.append(STATUSES.index(status))
            self.losses.extend(goal.losses(row) if scored else [math.nan] * len(objectives))
            if status == "failed":
                self.failures.setdefault(_NUMBER.sub("0", str(row["error"])), []).append(index)
            if result.trial is not None and status != "stale":
                self.by_trial[result.trial] = index
            if result.worker is not None:
                self.by_worker[result.worker] += 1


def _name_of(change: Event) -> str:
    """PBT can take a member back to one step twice, with other choices."""
    return repr([change["trial"], change["step"], change["step"] and change["choices"]])


class Follower:
    """Reads a growing journal. Each `read` parses only the lines added since the last."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._reset()

    def _reset(self) -> None:
        self._history, self._size, self._seen_ends = ColumnarHistory(), 0, b""

    def read(self) -> ColumnarHistory:
        if self._ends() != self._seen_ends:  # The run was begun again, or a line was edited.
            self._reset()
        try:
            self._size = journal.read(self._path, self._history, self._size)[1]
        except InputError:
            from_start = not self._size
            self._reset()
            if from_start:
                raise
            return self.read()  # Only then does the error have the right line number.
        self._seen_ends = self._ends()
        self._history.update_columns()
        return self._history

    def _ends(self) -> bytes:
        """The first and last bytes of what has been read, as the file has them now."""
        count = min(self._size, END_BYTES)
        try:
            with self._path.open("rb") as file:
                head = file.read(count)
                file.seek(self._size - count)
                return head + file.read(count)
        except FileNotFoundError:
            return b""

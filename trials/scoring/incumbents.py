"""The networks that candidates race against: the members of the current Pareto front."""

from collections.abc import Mapping
from typing import NamedTuple

from raynas.errors import InputError, listing
from raynas.goal import Goal, Row

RACED = "accuracy"


def check_goal(goal: Goal, known: list[str]) -> None:
    """Pruning by accuracy is safe only if every other objective is known without a trial."""
    measured = [name for name in goal.objectives if name not in known]
    if measured != [RACED] or RACED not in goal.maximize:
        raise InputError(
            f"race=True needs maximize={RACED!r}, with costs such as macs as any other objectives. "
            f"This search measures {listing(measured) or 'no objective'}",
            argument="trial",
        )


class Incumbent(NamedTuple):
    row: Row
    correct: str  # A bit for each validation example, in base 64, as in the journal.


class Incumbents:
    """The front of the networks that were scored on all validation examples."""

    def __init__(self, goal: Goal) -> None:
        self._goal = goal
        self._members: list[Incumbent] = []

    def would_join(self, row: Row) -> bool:
        """Whether the row is more accurate than every member that costs no more."""
        if row["status"] != "ok":
            return False
        incumbent = self.best(row)
        return incumbent is None or incumbent.row[RACED] < row[RACED]

    def add(self, row: Row, correct: str) -> None:
        if self.would_join(row):
            front = set(map(id, self._goal.front([row, *(m.row for m in self._members)])))
            members = [*self._members, Incumbent(row, correct)]
            self._members = [member for member in members if id(member.row) in front]

    def best(self, costs: Mapping[str, float]) -> Incumbent | None:
        """The most accurate member that costs no more in any respect."""
        most = self._goal.losses({**costs, RACED: 0.0})
        cheaper = [
            member
            for member in self._members
            if all(a <= b for a, b in zip(self._goal.losses(member.row), most, strict=True))
        ]
        return max(cheaper, key=lambda member: member.row[RACED], default=None)

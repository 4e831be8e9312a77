"""The front as a race sees it: each member, with the examples that it got right."""

from collections.abc import Mapping

from raynas.errors import InputError, listing
from raynas.goal import Goal, Row

RACED = "accuracy"


def check_goal(goal: Goal, known: list[str]) -> None:
    """A candidate is out of the race only if all else about it is known in advance."""
    measured = [name for name in goal.objectives if name not in known]
    if measured != [RACED] or RACED not in goal.maximize:
        raise InputError(
            f"race=True needs maximize={RACED!r}, with costs such as macs as any other objectives. "
            f"This search measures {listing(measured) or 'no objective'}",
            argument="trial",
        )


class Incumbents:
    def __init__(self, goal: Goal) -> None:
        self._goal = goal
        self._members: list[tuple[Row, str]] = []

    def would_lead(self, row: Row) -> bool:
        if row["status"] != "ok":
            return False
        incumbent = self._best_within(row)
        return incumbent is None or incumbent[0][RACED] < row[RACED]

    def add(self, row: Row, correct: str) -> None:
        """`correct` has a bit for each example, in base 64, as in the journal."""
        if self.would_lead(row):
            front = set(map(id, self._goal.front([row, *(member for member, _ in self._members)])))
            self._members = [m for m in [*self._members, (row, correct)] if id(m[0]) in front]

    def against(self, costs: Mapping[str, float]) -> str | None:
        """The correctness of the most accurate member that costs no more in any respect."""
        incumbent = self._best_within(costs)
        return incumbent[1] if incumbent else None

    def _best_within(self, costs: Mapping[str, float]) -> tuple[Row, str] | None:
        most = self._goal.losses({**costs, RACED: 0.0})
        cheaper = [
            member
            for member in self._members
            if all(a <= b for a, b in zip(self._goal.losses(member[0]), most, strict=True))
        ]
        return max(cheaper, key=lambda member: member[0][RACED], default=None)

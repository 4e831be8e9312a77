"""`Width`: tensor axes that must change size together, as the sets of a union-find."""

from __future__ import annotations

import math
from collections.abc import Sequence
from fractions import Fraction

Sized = tuple["Width", int]

FLATTENED = "they are flattened with another axis"


class Width:
    """A set of tensor axes that must change size together.

    Each axis is cut into `units` equal runs of channels. A run is kept or dropped as a whole.

    An axis that is concatenated or split has `parts`, which lie one after another and shrink on
    their own. One that was merged from several, as batch times heads is, has those as `factors`.
    """

    def __init__(
        self,
        units: int,
        fixed: str | None = None,
        parts: Sequence[Sized] = (),
        factors: Sequence[Sized] = (),
    ) -> None:
        self.units, self.fixed = units, fixed  # `fixed` is why it cannot change.
        self.parts, self.factors = parts, factors
        self._joined: Width | None = None

    @property
    def root(self) -> Width:
        width = self
        while width._joined:
            width = width._joined
        return width

    def join(self, other: Width) -> Width:
        mine, its = self.root, other.root
        if mine is its:
            return mine
        if mine._holds(its) or its._holds(mine):
            is_merged = mine.factors or its.factors
            for width in (mine, its):
                width.fix(FLATTENED if is_merged else "they are tied to a part of themselves")
            return mine
        reason = mine.fixed or its.fixed
        if mine.parts and its.parts:
            reason = _join_each(mine._leaves(), its._leaves()) or reason
        if mine.factors and its.factors:
            reason = _join_each(mine.factors, its.factors) or reason
        if reason:
            mine.fix(reason)
            its.fix(reason)
        mine.units, its._joined = math.gcd(mine.units, its.units), mine
        mine.parts, mine.factors = mine.parts or its.parts, mine.factors or its.factors
        return mine

    def fix(self, reason: str) -> None:
        root = self.root
        root.fixed = root.fixed or reason
        for width, _ in (*root.parts, *root.factors):
            width.fix(reason)

    def segments(self, size: int) -> list[Sized]:
        """An axis of that size as consecutive runs, each with a root that has no parts."""
        root = self.root
        if not root.parts:
            return [(root, size)]
        total = sum(share for _, share in root.parts)
        return [x for part, share in root.parts for x in part.segments(size * share // total)]

    def align_parts(self) -> None:
        """Make each part keep whole units of this width, such as the groups of a group norm."""
        root = self.root
        total = sum(share for _, share in root.parts)
        for part, share in root.parts:
            units, rest = divmod(root.units * share, total)
            if rest:
                root.fix("they are concatenated, and a group of channels spans the joint")
            else:
                part.root.units = math.gcd(part.root.units, units)
            part.align_parts()

    def _leaves(self) -> list[Sized]:
        return self.segments(sum(share for _, share in self.root.parts))

    def _holds(self, other: Width) -> bool:
        inner = (width.root for width, _ in (*self.parts, *self.factors))
        return any(width is other or width._holds(other) for width in inner)


def _join_each(some: Sequence[Sized], others: Sequence[Sized]) -> str | None:
    """Join them in pairs. If their sizes do not match, return that as the reason to fix them."""
    totals = [sum(size for _, size in widths) for widths in (some, others)]
    if [Fraction(n, totals[0]) for _, n in some] != [Fraction(n, totals[1]) for _, n in others]:
        return "they are divided in two different ways"
    for (one, _), (other, _) in zip(some, others, strict=True):
        one.join(other)
    return None

"""How well two tables agree on the architectures that both have."""

import numpy as np
from scipy import stats

from raynas.errors import InputError
from raynas.tables.table import Table


def shared_rows(a: Table, b: Table) -> tuple[list[int], list[int]]:
    own, other = a.by_arch(), b.by_arch()
    if not (keys := [key for key in own if key in other]):
        firsts = (f"{t.name} has {next(iter(k), 'none')[:100]}" for t, k in ((a, own), (b, other)))
        raise InputError(f"the tables have no architecture in common: {', and '.join(firsts)}")
    return [own[key] for key in keys], [other[key] for key in keys]


class Pairs:
    """A column of each table, on the shared architectures that have both."""

    def __init__(
        self, a: Table, x: str, b: Table, y: str, rows: tuple[list[int], list[int]]
    ) -> None:
        self.tables, self.names = (a, b), (x, y)
        xs, ys = np.array(a.scores(x), float)[rows[0]], np.array(b.scores(y), float)[rows[1]]
        whole = ~(np.isnan(xs) | np.isnan(ys))
        self.x, self.y, self.missing = xs[whole], ys[whole], int((~whole).sum())

    def invalid_reason(self) -> str | None:
        """Why there is no correlation, if there is none."""
        if len(self.x) < 3:
            both = " and ".join(dict.fromkeys(self.names))
            return f"only {len(self.x)} shared architectures have {both}, and it takes 3"
        for table, name, values in zip(self.tables, self.names, (self.x, self.y), strict=True):
            if not np.ptp(values):
                return f"{name} of {table.name} is constant: {values[0]:g} on every shared row"
        return None

    def figures(self) -> dict[str, str | float]:
        return {
            "x": self.names[0],
            "y": self.names[1],
            "kendall": float(stats.kendalltau(self.x, self.y).statistic),
            "spearman": float(stats.spearmanr(self.x, self.y).statistic),
            "pearson": float(stats.pearsonr(self.x, self.y).statistic),
            "compared": len(self.x),
            "missing": self.missing,
        }

"""Which choices matter: the share of an objective's variance that each explains by itself.

An additive model is fitted to the objective's ranks by backfitting. A search favours good options
together, so the plain mean of each option would credit a choice with the effects of the others.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from raynas.errors import figure
from raynas.plain import is_finite, to_text

FEWEST_ROWS = 12
SWEEPS = 12


def importance(choices: Sequence[dict[str, Any]], losses: np.ndarray) -> list[dict[str, Any]]:
    """For each choice that varies, and each objective: its `shares` and its `best` values."""
    if len(choices) < FEWEST_ROWS:
        return []
    names = {name: None for row in choices for name in row}
    levels = {name: _levels(name, choices) for name in names}
    levels = {name: level for name, level in levels.items() if len(level[1]) > 1}
    fits = [_fit([codes for codes, _ in levels.values()], column) for column in losses.T]
    entries = [
        {
            "name": name,
            "shares": [fit[place][0] for fit in fits],
            "best": [labels[fit[place][1]] for fit in fits],
        }
        for place, (name, (_, labels)) in enumerate(levels.items())
    ]
    return sorted(entries, key=lambda entry: entry["shares"], reverse=True)


def _levels(name: str, choices: Sequence[dict[str, Any]]) -> tuple[np.ndarray, list[str]]:
    """Each row's level, or -1 where it does not read the choice, and the levels' names."""
    read = [place for place, row in enumerate(choices) if name in row]
    values = [choices[place][name] for place in read]
    codes, bins = np.full(len(choices), -1), int(np.clip(len(values) ** 0.5 / 1.5, 3, 10))
    if all(map(is_finite, values)) and len(set(values)) > max(bins, 6):
        numbers = np.array(values, dtype=float)
        edges = np.quantile(numbers, np.linspace(0, 1, bins + 1)[1:-1])
        found = np.unique(np.searchsorted(edges, numbers), return_inverse=True)[1]
        parts = (numbers[found == level] for level in range(found.max() + 1))
        codes[read] = found
        return codes, [f"{figure(part.min())} to {figure(part.max())}" for part in parts]
    labels: dict[str, int] = {}
    codes[read] = [labels.setdefault(to_text(value), len(labels)) for value in values]
    return codes, list(labels)


def _fit(choices: list[np.ndarray], losses: np.ndarray) -> list[tuple[float, int]]:
    _, places, ties = np.unique(losses, return_inverse=True, return_counts=True)
    rest = (np.cumsum(ties) - ties / 2)[places]
    rest -= rest.mean()
    total = rest @ rest
    if total == 0:
        return [(0.0, 0)] * len(choices)
    # The last level stands for "not read". It has no effect: that belongs to the choice above it.
    counts = [np.bincount(codes[codes >= 0]) for codes in choices]
    effects = [np.zeros(len(count) + 1) for count in counts]
    for _ in range(SWEEPS):
        for codes, count, effect in zip(choices, counts, effects, strict=True):
            rest += effect[codes]
            sums = np.bincount(codes + 1, rest)[1:]
            effect[:-1] = (sums - count * sums.sum() / count.sum()) / (count + 0.5)
            rest -= effect[codes]
    # Any choice explains a little by chance, and more with more levels.
    freedom = max(len(rest) - 1 - sum(len(count) - 1 for count in counts), 1)
    noise = rest @ rest / freedom
    explained = [
        max(float(count @ effect[:-1] ** 2 - (len(count) - 1) * noise), 0.0)
        for count, effect in zip(counts, effects, strict=True)
    ]
    whole = max(total, sum(explained))
    return [
        (round(float(part / whole), 4), int(effect[:-1].argmin()))
        for part, effect in zip(explained, effects, strict=True)
    ]

"""The kinds of choice.

A *gene* is a choice's exact setting: an option's index, or a number. Strategies see its *unit*
instead, a position in 0..1 laid out so that uniform units give the choice's own distribution.
"""

import contextlib
import math
import random
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from numbers import Real
from statistics import NormalDist
from typing import Any

from raynas.errors import InputError, listing, suggestion
from raynas.plain import from_text, is_number, plain, to_text


class Choice(ABC):
    """One dimension of a space. It converts between values, genes and units."""

    name: str  # Unique in its space: `optimizer[1]/lr`.
    key: str  # What rows call it: `optimizer/lr`.
    ordered: bool
    size: int | None  # The number of settings, or None for a continuous choice.

    @abstractmethod
    def gene(self, unit: float) -> Any: ...

    @abstractmethod
    def unit(self, gene: Any) -> float: ...

    @abstractmethod
    def find(self, value: Any) -> Any:
        """The gene of a value that a user or the journal gives."""

    def nth(self, index: int) -> Any:
        """The gene at that place in the order written."""
        return index

    def match(self, given: Mapping[str, Any]) -> Any:
        """The gene that `given` asks for, or None if it leaves this choice open."""
        return self.find(given[self.key]) if self.key in given else None

    def match_or(self, given: Mapping[str, Any], unit: float) -> Any:
        """The gene that `given` asks for, or else the one at `unit`."""
        gene = self.match(given)
        return self.gene(unit) if gene is None else gene

    def nudge(self, unit: float, rng: random.Random) -> float:
        """Mutate a unit: to any other option if there is no order, else mostly to a near one."""
        size = self.size
        if size == 1:
            return unit
        if size and not self.ordered:
            return (unit + rng.randrange(1, size) / size) % 1
        for _ in range(20):
            moved = abs(unit + rng.gauss(0, rng.choice((0.03, 0.1, 0.3))))
            moved = abs(1 - abs(1 - moved)) % 1  # Reflect at the bounds.
            if self.gene(moved) != self.gene(unit):
                return moved
        return rng.random()


Pick = Callable[[Choice], Any]  # Decides a choice, by returning its gene.


def unknown_choice(name: str, known: list[str]) -> InputError:
    hint = suggestion(name, known)
    return InputError(f"{name} is not a choice of this space, which has {listing(known)}.{hint}")


class Options(Choice):
    """One of a list. Options that are all numbers are ordered."""

    def __init__(self, name: str, options: Iterable[Any], key: str | None = None) -> None:
        self.name, self.key = name, key or name
        self.options: list[Any] = []
        self.labels: list[Any] = []  # The options as rows show them.
        self._genes: dict[str, int] = {}
        for option in options:
            label = plain(option)
            if repr(label) in self._genes:
                if option is self.options[self._genes[repr(label)]] or is_data(option):
                    continue
                label = f"{to_text(label)}#{len(self.options)}"  # Two lambdas, say.
            self._genes[repr(label)] = len(self.options)
            self.options.append(option)
            self.labels.append(label)
        if not self.options:
            raise InputError(f"{self.key} has no options", argument="space")
        self.ordered = all(map(is_number, self.options))
        self.size: int = len(self.options)
        genes = range(self.size)
        self._order = sorted(genes, key=self.options.__getitem__) if self.ordered else list(genes)
        self._places = {gene: place for place, gene in enumerate(self._order)}

    def gene(self, unit: float) -> int:
        return self._order[min(int(unit * self.size), self.size - 1)]

    def unit(self, gene: int) -> float:
        return (self._places[gene] + 0.5) / self.size

    def find(self, value: Any) -> int:
        if not is_data(value):
            for gene, option in enumerate(self.options):
                if option is value:
                    return gene
        label = plain(value)
        if repr(label) in self._genes:
            return self._genes[repr(label)]
        typed = from_text(label) if isinstance(label, str) else label
        for same in (lambda other: other == typed, lambda other: _loose(other) == _loose(typed)):
            genes = [gene for gene, other in enumerate(self.labels) if same(other)]
            if len(genes) == 1:
                return genes[0]
        raise InputError(f"{self.key}: {to_text(label)} is not one of {self}")

    def only(self, values: Iterable[Any]) -> "Options":
        return Options(self.name, [self.options[self.find(value)] for value in values], self.key)

    def __str__(self) -> str:
        return listing(map(to_text, self.labels))


def is_data(value: Any) -> bool:
    if isinstance(value, list | tuple):
        return all(map(is_data, value))
    return value is None or isinstance(value, str | Real)


def _loose(label: Any) -> str:
    return "".join(to_text(label).lower().split())


@dataclass
class Range(Choice):
    """A number between two bounds, both included: any, or the multiples of `step`."""

    name: str
    key: str
    low: float
    high: float
    step: float | None = None
    log: bool = False
    normal: tuple[float, float] | None = None  # Mean and deviation.
    ordered = True

    def __post_init__(self) -> None:
        self.size = 1 if self.low == self.high else None
        if self.size is None and self.step is not None and not self.normal:
            self.size = round((self.high - self.low) / self.step) + 1

    def _bounds(self) -> tuple[float, float]:
        # Half a step of margin gives the bounds as wide a share as their neighbours.
        margin = (self.step or 0) / 2
        return self._scale(self.low - margin), self._scale(self.high + margin)

    def _scale(self, value: float) -> float:
        return math.log(value) if self.log else value

    def snap(self, value: float) -> float:
        if self.step is not None:
            value = round(value / self.step) * self.step
            if not isinstance(self.step, int):
                value = float(f"{value:.14g}")  # 3 * 0.1 is 0.3
        return min(max(value, self.low), self.high)

    def gene(self, unit: float) -> float:
        if self.normal:
            return self.snap(NormalDist(*self.normal).inv_cdf(min(max(unit, 1e-9), 1 - 1e-9)))
        start, end = self._bounds()
        value = start + float(unit) * (end - start)
        return self.snap(math.exp(value) if self.log else value)

    def unit(self, gene: float) -> float:
        if self.normal:
            return NormalDist(*self.normal).cdf(gene)
        start, end = self._bounds()
        return (self._scale(gene) - start) / (end - start) if end > start else 0.5

    def nth(self, index: int) -> float:
        return self.snap(self.low + index * (self.step or 0))

    def find(self, value: Any) -> float:
        number = from_text(value) if isinstance(value, str) else plain(value)
        with contextlib.suppress(OverflowError):
            if is_number(number) and math.isclose(self.snap(float(number)), number):
                return self.snap(float(number))
        raise InputError(f"{self.key}: {plain(value)} is not in {self}")

    def __str__(self) -> str:
        span = f"{self.low:g}..{self.high:g}"
        if self.normal:
            span = f"normal({self.normal[0]:g}, {self.normal[1]:g})"
        steps = f" in steps of {self.step:g}" if self.step else ""
        return span + steps + (", log scale" if self.log else "")


@dataclass
class Computed(Choice):
    """A `tune.sample_from`. Its gene is a seed, or the value in a 1-tuple once that is known."""

    name: str
    key: str
    function: Callable[[Any], Any]
    ordered = False
    size = 1  # There is nothing for a strategy to decide.

    def gene(self, unit: float) -> int:
        return int(unit * (2**32 - 1))

    def unit(self, gene: Any) -> float:
        return math.nan

    def find(self, value: Any) -> tuple[Any]:
        return (value,)

    def __str__(self) -> str:
        return "computed by a function"

"""The rows of a table as candidates of a space."""

import contextlib
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from raynas.errors import InputError, suggestion
from raynas.plain import is_number
from raynas.spaces.candidate import key_of
from raynas.spaces.choices import Options
from raynas.spaces.space import Space
from raynas.spaces.text_form import parse_text
from raynas.spaces.tune_dict import Branch
from raynas.system.progress import say
from raynas.tables.reading import read_table
from raynas.tables.table import Table, loose

Genes = dict[str, Any]


def table_for(space: Space, path: Path, metrics: Sequence[str] = ()) -> Table:
    """With its columns spelt as the space spells its choices, and as those metrics are."""
    keys = space.row_keys
    table = read_table(path, ["arch", *keys] if space.family else keys)
    spelling = {loose(name): name for name in [*metrics, "arch", *keys]}
    table.columns = {spelling.get(loose(k), k): cells for k, cells in table.columns.items()}
    return table


def candidates(table: Table, space: Space) -> list[tuple[int, Genes, str]]:
    """The rows that lie in the space: their index, and their candidate's genes and key."""
    by_arch = "arch" in table.columns and space.family is not None
    in_arch = space.network.widest.trace.choices if by_arch else {}
    for choice in space.choices:
        if choice.key not in {*table.columns, *in_arch} and not isinstance(choice, Branch):
            raise InputError(
                f"{table.name} has no column for the choice {choice.key}."
                + suggestion(choice.key, table.columns)
            )
    columns = {
        key: _values(table, key, space)
        for key in space.row_keys
        if key in table.columns and key not in in_arch
    }
    found, outside, identify = [], None, _identifier(space)
    for row, place in enumerate(table.places):
        given = {key: cells[row] for key, cells in columns.items() if cells[row] not in (None, "")}
        try:
            if by_arch:
                given |= parse_text(table.columns["arch"][row], space.family)
            found.append((row, *identify(given)))
        except InputError as error:
            # A space may cover part of a table, but an architecture must be one of its family's.
            try:
                if by_arch:
                    Space(space.network.widest).parse(table.columns["arch"][row])
            except InputError as reason:
                raise InputError(f"{table.name}, {place}: {reason}") from None
            outside = outside or f"on {place}, {error}"
    if not found:
        raise InputError(f"no row of {table.name} lies in the space: {outside or 'it is empty'}")
    if outside:
        left = len(table.places) - len(found)
        say(f"{left:,} rows of {table.name} lie outside the space; {outside}")
    return found


def _identifier(space: Space) -> Callable[[dict[str, Any]], tuple[Genes, str]]:
    """A function from a row's values to its candidate's genes and key.

    If the space has only unconditional lists of options, each value's gene is cached.
    """

    def parsed(given: dict[str, Any]) -> tuple[Genes, str]:
        candidate = space.candidate(given)
        return candidate.genes, candidate.key

    choices = {c.name: c for c in space.choices if type(c) is Options}
    if space.conditional or space.walk(lambda c: c.gene(0.5)).values.keys() != choices.keys():
        return parsed
    known: dict[tuple[str, type, Any], int] = {}

    def cached(given: dict[str, Any]) -> tuple[Genes, str]:
        try:
            genes = {name: known[name, type(given[name]), given[name]] for name in choices}
        except (KeyError, TypeError):
            genes, key = parsed(given)
            with contextlib.suppress(KeyError, TypeError):
                known.update(((k, type(given[k]), given[k]), gene) for k, gene in genes.items())
            return genes, key
        return genes, key_of({name: choices[name].labels[gene] for name, gene in genes.items()})

    return cached


def _values(table: Table, key: str, space: Space) -> list[Any]:
    """A choice's cells: numbers in the table's notation, unless an option is spelt just so."""
    options = [c for c in space.choices if c.key == key and isinstance(c, Options)]
    labels = [label for choice in options for label in choice.labels]
    cells, names = table.columns[key], {label for label in labels if isinstance(label, str)}
    if None in labels:  # CSV writers leave its cell empty.
        cells, names = [cell or "None" for cell in cells], names | {"None"}
    if labels and not any(map(is_number, labels)):
        return cells
    numbers = table.numbers(key)
    return [cell if cell in names else x for cell, x in zip(cells, numbers, strict=True)]

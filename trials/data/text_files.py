"""Reading labelled sentences from CSV, TSV and JSON Lines files, as people save them."""

import csv
import io
import json
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from raynas.errors import InputError, listing
from raynas.system.progress import say

MOST_BYTES = 512 << 20
MOST_TITLE_LINES = 20
SEPARATORS = "\t,;|"
LABELS = ("label", "labels", "goldlabel", "target", "class", "category", "sentiment", "intent", "y")
PAIRS = (
    *(("sentence1", "sentence2"), ("text1", "text2"), ("texta", "textb"), ("text", "textpair")),
    *(("premise", "hypothesis"), ("question1", "question2"), ("question", "sentence")),
)
TEXTS = ("text", "sentence")
_ID = re.compile(r"(id|idx|index|uid|guid|unnamed0)?")

Record = tuple[int, list[Any]]  # A line's number, and its cells: texts, or any JSON value.


class Example(NamedTuple):
    where: str  # For messages.
    texts: tuple[str, ...]  # One sentence, or a pair.
    label: str


def read_examples(path: Path) -> list[Example]:
    if not path.is_file():
        raise InputError(f"{path} is a directory" if path.is_dir() else f"there is no file {path}")
    if path.stat().st_size > MOST_BYTES:
        raise InputError(f"{path} is past the limit of {MOST_BYTES >> 20} MiB. Give a part of it")
    try:
        text = path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError:
        raise InputError(f"{path} is not UTF-8 text. Save it as UTF-8") from None
    is_json = path.suffix.lower() in (".jsonl", ".ndjson", ".json")
    header, records = (_json_records if is_json else _delimited_records)(str(path), text)
    if not records:
        raise InputError(f"{path} has no examples")
    *texts, label = _columns(str(path), header, records)
    examples = []
    for line, cells in records:
        where = f"{path}, line {line}"
        sentences = tuple(as_cell(cells[at], where) for at in texts)
        examples.append(Example(where, sentences, as_cell(cells[label], where)))
    return examples


def as_cell(value: Any, where: str) -> str:
    if isinstance(value, list | tuple | dict):
        raise InputError(
            f"{where}: {value!r:.60} is not one text or one label. For several labels, or one for "
            "each token, tokenize the texts and give them to Data"
        )
    return "" if value is None else str(value).strip()


def _loose(name: str) -> str:
    return re.sub(r"[\W_]", "", name).lower()


def _json_records(name: str, text: str) -> tuple[list[str], list[Record]]:
    is_array = text.lstrip().startswith("[")
    rows: list[tuple[int, Any]] = []
    for number, line in enumerate([text] if is_array else text.split("\n"), 1):
        try:
            if is_array:
                rows += enumerate(json.loads(line), 1)
            elif line.strip():
                rows.append((number, json.loads(line)))
        except (ValueError, RecursionError) as error:
            raise InputError(f"{name}, line {number}, is not JSON: {error}") from None
    for number, row in rows:
        if not isinstance(row, dict):
            raise InputError(f'{name}, line {number}: write {{"text": ..., "label": ...}}')
    named = [(number, {_loose(key): x for key, x in row.items()}) for number, row in rows]
    header = list(dict.fromkeys(key for _, row in named for key in row))
    return header, [(number, [row.get(key) for key in header]) for number, row in named]


def _delimited_records(name: str, text: str) -> tuple[list[str], list[Record]]:
    """The header, which is empty where there is none, and the rows under it."""
    lines = text.split("\n")
    start, separator, header = _find_header(name, lines)
    width = len(header or _cells(lines[start], separator))
    first = start + bool(header)
    numbered = [(n, x) for n, x in enumerate(lines[first:], first + 1) if x.strip(f" {separator}")]
    records = _quoted_records(lines[first:], first, separator, width)
    if records is None or _has_swallowed_rows(records, [x.split(separator) for _, x in numbered]):
        records = [
            (n, _one_line(f"{name}, line {n}", x, separator, header, width)) for n, x in numbered
        ]
    records = [(n, cells) for n, cells in records if any(cells) and cells != header]
    if records and _is_total(records[-1][1]):
        say(f"Left out line {records.pop()[0]} of {name}, a row of totals")
    if not header and len(records) > 1 and _looks_like_header(records):
        return records[0][1], records[1:]
    return header, records


def _is_total(cells: list[str]) -> bool:
    words = [_loose(cell) for cell in cells if cell and not _is_number(cell)]
    return words in (["total"], ["totals"], ["grandtotal"])


def _cells(line: str, separator: str) -> list[str]:
    try:
        cells = next(
            csv.reader([line], delimiter=separator, strict=True, skipinitialspace=True), []
        )
    except csv.Error:
        cells = line.split(separator)
    return [cell.strip() for cell in cells]


def _find_header(name: str, lines: list[str]) -> tuple[int, str, list[str]]:
    """The place of the first line, the separator, and that line's cells if it names a label."""
    top = [(place, line) for place, line in enumerate(lines[:1000]) if line.strip()]
    for place, line in top[:MOST_TITLE_LINES]:
        for separator in SEPARATORS:
            cells = _cells(line, separator)
            is_short = sum(map(bool, cells)) > 1 and all(len(x.split()) <= 3 for x in cells)
            if is_short and _names_label(cells, (_cells(x, separator) for _, x in top)):
                return place, separator, cells
    for separator in SEPARATORS:
        if top and sum(separator in line for _, line in top) > 0.9 * len(top):
            return next(place for place, line in top if separator in line), separator, []
    raise InputError(
        f"{name} has no header with a column named label, and its lines have no separator in "
        "common. Begin it with the line text,label"
    )


def _names_label(cells: list[str], rows: Iterable[list[str]]) -> bool:
    """A `y` that other rows have too is no name: it is a label, for yes."""
    names = list(map(_loose, cells))
    at = next((names.index(name) for name in LABELS if name in names), None)
    if at is None:
        return False
    return names[at] != "y" or all(row == cells or row[at : at + 1] != [cells[at]] for row in rows)


def _quoted_records(
    lines: list[str], first: int, separator: str, width: int
) -> list[Record] | None:
    """The rows by the rules of CSV, or None if the text breaks them."""
    text = io.StringIO("\n".join(lines))
    reader = csv.reader(text, delimiter=separator, strict=True, skipinitialspace=True)
    try:
        records = [(reader.line_num + first, [x.strip() for x in row]) for row in reader]
    except csv.Error:
        return None
    records = [(number, cells) for number, cells in records if any(cells)]
    if any(len(cells) < width or any(cells[width:]) for _, cells in records):
        return None
    return [(number, cells[:width]) for number, cells in records]


def _has_swallowed_rows(records: list[Record], lines: list[list[str]]) -> bool:
    """Two stray quotes look like one cell over several lines, each of which has a label."""
    if not 0 < len(records) < len(lines) or {*map(len, lines)} != {len(records[0][1])}:
        return False
    at = _label_column(records)
    labels = {cells[at] for _, cells in records}
    counts = Counter(cells[at].strip() for cells in lines)
    return all(x in labels or _is_number(x) or (x.isalpha() and n > 1) for x, n in counts.items())


def _one_line(where: str, line: str, separator: str, header: list[str], width: int) -> list[str]:
    """A quote that does not enclose a cell is text, as is a separator in the only sentence."""
    cells, plain = _cells(line, separator), line.split(separator)
    if len(cells) != width and len(plain) > width == 2 and header:
        is_label_first = _loose(header[0]) in LABELS
        plain = line.split(separator, 1) if is_label_first else line.rsplit(separator, 1)
    if len(cells) != width:
        cells = [cell.strip() for cell in plain]
    if len(cells) != width:
        raise InputError(
            f"{where}: {len(cells)} cells where there should be {width}. Each example needs its "
            f"text and a label, and a text that holds {separator!r} or a line break needs quotes"
        )
    return cells


def _label_column(records: Sequence[Record]) -> int:
    """The one with the fewest different values, and of those the shortest."""
    columns = _by_column(records)
    filled = [at for at, cells in enumerate(columns) if any(cells)] or [0]
    return min(filled, key=lambda at: (len(set(columns[at])), sum(map(len, columns[at]))))


def _by_column(records: Sequence[Record]) -> list[list[str]]:
    columns = zip(*(cells for _, cells in records), strict=True)
    return [["" if cell is None else str(cell) for cell in column] for column in columns]


def _looks_like_header(records: list[Record]) -> bool:
    """Whether the first row has a label that no other has, although the others repeat theirs."""
    at = _label_column(records[1:])
    counts, first = Counter(cells[at] for _, cells in records[1:]), records[0][1]
    is_short = all(len(cell.split()) <= 3 for cell in first) and not _is_number(first[at])
    return is_short and first[at] not in counts and len(counts) < len(records) / 2


def _is_number(cell: str) -> bool:
    return bool(re.fullmatch(r"[-+]?[\d.,]+", cell))


def _columns(name: str, header: list[str], records: list[Record]) -> list[int]:
    """The places of the sentence or pair, and then of the label."""
    names = list(map(_loose, header))
    for column, count in Counter(filter(None, names)).items():
        if count > 1:
            raise InputError(f"{name} has {count} columns named {column}")
    label = next((names.index(x) for x in LABELS if x in names), None)
    columns, ids = _by_column(records), [at for at, x in enumerate(names) if _ID.fullmatch(x)]
    worded = [
        at
        for at, cells in enumerate(columns)
        if at not in ids and not all(_is_number(cell or "0") for cell in cells)
    ]
    known = next((x for x in (*PAIRS, *zip(TEXTS)) if set(x) <= set(names)), ())
    if label is None and 0 < len(columns) <= max(len(known), 1) + 1 + (not header):
        label = _label_column(records)
    texts = [names.index(x) for x in known] or [at for at in worded if at != label]
    # Without a header, a column of single words beside the sentences may be ids or names.
    is_pair = not header and len(texts) == 2 and all(" " in "".join(columns[at]) for at in texts)
    if label is None or label in texts + ids or not (len(texts) == 1 or known or is_pair):
        found = f"the columns {listing(filter(None, header))}" if header else "no header"
        raise InputError(
            f"{name} has {found}, so it is not clear what to read. Name them text and label or, "
            "for pairs, sentence1, sentence2 and label"
        )
    return [*texts, label]

"""A table of the time that each stage instance adds to a network, and its CSV file."""

import csv
import math
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

from raynas.errors import InputError, listing, suggestion
from raynas.latency.estimate import Estimate
from raynas.latency.stage_instances import IN_INT8, Sizes, StageInstance
from raynas.system.files import replacing
from raynas.tables.reading import read_table
from raynas.tables.table import loose

NEEDED = ("stage", "input", "latency_ms", "device")
SIZES = ("macs", "params", "numbers")
COLUMNS = ("stage", "input", "latency_ms", *SIZES, "device", "runtime", "threads")
NETWORK, OTHERS, ESTIMATE = "network", "others", "estimate"
MOST_BYTES = 64 << 20
MOST_NAMED = 5  # Missing rows, in an error message.
ROUNDING = 0.01  # A spreadsheet may save a count as 1.23E+07.


@dataclass(frozen=True)
class Entry:
    stage: str
    input: str
    latency_ms: float
    sizes: Sizes | None = None


def key(stage: str, shapes: str) -> tuple[str, str]:
    """A row's key, which ignores case, spacing, quotes and the way that a shape is typed."""
    stage = re.sub(r"[\s'\"\u2018\u2019\u201c\u201d]", "", stage)
    parts = (re.findall(r"[^\sx\u00d7*,()\[\]]+", part) for part in shapes.lower().split("+"))
    return stage.lower(), "+".join(map("x".join, parts))


@dataclass(eq=False)
class Table:
    """A latency look-up table. A network's prediction is the sum of its stages' entries."""

    name: str
    entries: list[Entry]
    network: Entry | None  # The whole network's input, and the time of a call beside its stages.
    is_sample: bool  # The space has too many instances, so the others are to be estimated.
    device: str
    runtime: str | None
    threads: int | None
    _found: dict[StageInstance, float] = field(default_factory=dict, init=False)

    @cached_property
    def _by_key(self) -> dict[tuple[str, str], Entry]:
        return {key(entry.stage, entry.input): entry for entry in self.entries}

    @cached_property
    def estimates(self) -> dict[bool, Estimate]:
        """For stages in INT8, and for the others, where some were timed."""
        rows: dict[bool, list[tuple[str, Sizes, float]]] = {}
        for e in self.entries:
            if e.sizes and e.latency_ms:
                is_int8 = key(e.stage, "")[0].endswith(IN_INT8.strip())
                rows.setdefault(is_int8, []).append((e.stage, e.sizes, e.latency_ms))
        return {is_int8: Estimate(own) for is_int8, own in rows.items()}

    def entry_of(self, instance: StageInstance) -> Entry | None:
        return self._by_key.get(key(instance.text, instance.input))

    def is_outdated(self, instance: StageInstance) -> bool:
        """Whether its row was made for other layers, as before an edit of the stage's code."""
        entry = self.entry_of(instance)
        if not (entry and entry.sizes):
            return False
        counts = zip(entry.sizes[:2], instance.sizes[:2], strict=True)
        return not all(math.isclose(old, new, rel_tol=ROUNDING) for old, new in counts)

    def predict(self, chain: Iterable[StageInstance]) -> float:
        total = sum(map(self._time, chain))
        # A correction that was fitted to larger networks must not use up a tiny one.
        total = max(total + (self.network.latency_ms if self.network else 0), total / 4)
        return float(f"{total:.6g}")

    def _time(self, instance: StageInstance) -> float:
        if instance not in self._found:
            if entry := self.entry_of(instance):
                self._found[instance] = entry.latency_ms
            elif estimate := self.estimates.get(instance.is_int8):
                self._found[instance] = estimate(instance.text, instance.sizes)
            else:
                raise self.lacks([instance])
        return self._found[instance]

    def lacks(self, instances: list[StageInstance]) -> InputError:
        first = key(instances[0].text, "")[0]
        inputs = [entry.input for (stage, _), entry in self._by_key.items() if stage == first]
        hint = f" It has the first on {listing(inputs, 4)} only." if inputs else ""
        more = "; and more" if len(instances) > MOST_NAMED else ""
        return InputError(
            f"{self.name} lacks {'; '.join(map(str, instances[:MOST_NAMED]))}{more}.{hint} Add a "
            "row for each, or make the table again with `raynas profile` and this config",
            argument="table",
        )

    def write(self, path: Path) -> None:
        rows = [self.network] if self.network else []
        rows += sorted(self.entries, key=lambda e: _natural_order(e.stage + e.input))
        about = [self.device, self.runtime, self.threads]
        with replacing(path) as draft, draft.open("w", encoding="utf-8", newline="") as file:
            writer = csv.writer(file)
            writer.writerow(COLUMNS)
            for entry in rows:
                sizes = entry.sizes or [""] * len(SIZES)
                ms = f"{entry.latency_ms:.5f}"
                writer.writerow([entry.stage, entry.input, ms, *sizes, *about])
            if self.is_sample:
                writer.writerow([OTHERS, "", ESTIMATE, *[""] * len(SIZES), *about])


def _natural_order(text: str) -> list[str | int]:
    return [int(part) if at % 2 else part for at, part in enumerate(re.split(r"(\d+)", text))]


def read(path: Path) -> Table:
    if path.is_dir() or path.suffix.lower() in (".json", ".xlsx", ".xls", ".ods"):
        raise InputError(f"table: {path} is not a CSV file", argument="table")
    if path.is_file() and path.stat().st_size > MOST_BYTES:
        raise InputError(f"{path} is larger than a latency table may be, {MOST_BYTES >> 20} MiB")
    if not path.exists():
        raise InputError(
            f"there is no table {path}. `raynas profile CONFIG -o FILE` makes one", argument="table"
        )
    cells = read_table(path, NEEDED)
    names = {re.sub(r"[()\[\]]", "", loose(name)): name for name in cells.columns}
    for name in NEEDED:
        if name not in names:
            raise InputError(
                f"{path} has no column {name}. A latency table needs {listing(NEEDED)}."
                + suggestion(name, names)
            )
    blank = [None] * len(cells.places)
    times, *sizes = (cells.numbers(names[k]) if k in names else blank for k in COLUMNS[2:6])
    stages, inputs = cells.columns[names["stage"]], cells.columns[names["input"]]
    entries: dict[tuple[str, str], Entry] = {}
    is_sample = False
    for place, stage, shapes, ms, *size in zip(
        cells.places, stages, inputs, times, *sizes, strict=True
    ):
        kind = key(stage, "")[0]
        if kind == OTHERS and str(ms).lower() == ESTIMATE:
            is_sample = True
        if kind == OTHERS or not (shapes or ms is not None):  # Or a note under the table.
            continue
        if not isinstance(ms, int | float) or (ms < 0 and kind != NETWORK):
            given = "empty" if ms is None else repr(ms)
            raise InputError(f"{path}, {place}: latency_ms is {given}, not a time of 0 or more")
        is_sized = all(isinstance(x, int | float) and x >= 0 for x in size)
        entry = Entry(stage, shapes, ms, (size[0], size[1], size[2]) if is_sized else None)
        if entries.setdefault(key(stage, shapes), entry).latency_ms != ms:
            raise InputError(f"{path}, {place}: {stage} on {shapes} has another time further up")

    def stated(name: str, values: Callable[[str], list] = cells.columns.__getitem__) -> str | None:
        """A fact about the whole table, which one row is enough to state."""
        found = {str(x).lower(): str(x) for x in values(names[name]) if x} if name in names else {}
        if len(found) > 1:
            raise InputError(
                f"{path} mixes timings: its {name} column has {listing(found.values())}"
            )
        return next(iter(found.values()), None)

    device, runtime, threads = stated("device"), stated("runtime"), stated("threads", cells.numbers)
    if device is None:
        raise InputError(f"{path} does not say where it was measured. Fill in its column device")
    if threads and not re.fullmatch(r"\d+(\.0)?", threads):
        raise InputError(f"{path}: threads is {threads!r}, not a whole number")
    networks = [entries.pop(name) for name in list(entries) if name[0] == NETWORK]
    if len(networks) > 1:
        raise InputError(f"{path} has {len(networks)} rows named {NETWORK}. Keep one")
    return Table(
        str(path),
        list(entries.values()),
        networks[0] if networks else None,
        is_sample,
        device,
        re.sub(r"[\s_-]", "", runtime.lower()).replace("pytorch", "torch") if runtime else None,
        int(float(threads)) if threads else None,
    )

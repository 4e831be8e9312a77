"""Damaged text forms, tables and journals give a result or a clear error, and quickly.

The inputs are seeded. `make fuzz` gives each parser ten minutes of new ones.
"""

import contextlib
import csv
import itertools
import json
import math
import os
import random
import shutil
import time
from pathlib import Path

import pytest
from ray import tune

from raynas import InputError, Latency, Results, Search, SearchError
from raynas.cli.show import print_front
from raynas.engine.plan import Plan
from raynas.latency import table as latency_table
from raynas.report.follower import Follower
from raynas.report.view import view
from raynas.spaces.space import as_space
from raynas.statistics.named_networks import SPACES
from raynas.tables.reading import read_table
from searchspaces import macro
from trials import Lookup

SECONDS = float(os.environ.get("RAYNAS_FUZZ_SECONDS", 0))
RUNS = sorted(Path(__file__).parent.glob("stored/format*/*/"))
PIECES = [
    *",;:=|~+-/\\.'\"()[]{}% \t\n\r\0",
    *("0", "-1", "1e999", "9" * 400, "9" * 5000, "nan", "None", "1j", "b''", "...", "0x1", "1if"),
    *(
        "\ufeff",
        "\u00b2",
        "\u0663",
        "\u2212",
        "\u0130",
        "\U0001f600",
        "(" * 300,
        "[" * 150 + "]" * 150,
    ),
]
VALUES = [None, True, -1, 0, 3, 10**400, 0.5, 1e308, "", "x", "\ud800", [], [1], {}, {"a": []}]

pytestmark = pytest.mark.filterwarnings(
    "error::SyntaxWarning", "error::DeprecationWarning:<unknown>"
)


def rounds(count):
    """A generator for each round. A failure shows its seed."""
    end = time.monotonic() + SECONDS
    seeds = itertools.count(time.time_ns()) if SECONDS else range(count)
    for done, seed in enumerate(seeds, 1):
        try:
            yield random.Random(seed)
        except GeneratorExit:
            print(f"The seed was {seed}")
            raise
        if SECONDS and time.monotonic() > end:
            print(f"{done:,} inputs")
            return


def damaged(text, rng):
    for _ in range(rng.choice([1, 1, 2, 5])):
        start = rng.randrange(len(text) + 1)
        end, other = start + rng.choice([0, 0, 1, 1, 3, 20]), rng.randrange(len(text) + 1)
        part = text[start:end]
        piece = rng.choice([rng.choice(PIECES), rng.choice(PIECES), "", text[other : other + 12]])
        text = (
            text[:start] + rng.choice([piece, piece, piece, part.upper(), part * 50]) + text[end:]
        )
    return text


def retyped(value, rng):
    """With one of its parts left out, or of another kind."""
    if not (isinstance(value, dict | list) and value) or rng.random() < 0.1:
        return rng.choice(VALUES)
    copy, key = value.copy(), rng.choice(list(value if type(value) is dict else range(len(value))))
    if rng.random() < 0.2:
        del copy[key]
    else:
        copy[key] = retyped(value[key], rng)
    return copy


@pytest.mark.slow
def test_text_forms():
    hyper = {
        "lr": tune.loguniform(1e-4, 1),
        "steps": tune.qrandint(0, 100, 10),
        "noise": tune.qrandn(0, 1, 0.5),
        "sizes": tune.choice([(3, 5), (7,), None, "007"]),
        "optimizer": tune.choice([{"name": "adam"}, {"name": "sgd", "beta": tune.uniform(0, 1)}]),
    }
    names = SPACES if SECONDS else ["macro", "nasbench201", "ofa"]
    spaces = [as_space(hyper), macro() | hyper, *(SPACES[name]() for name in names)]
    accepted = 0
    for rng in rounds(1500):
        space = rng.choice(spaces)
        candidate = space.sample(rng)
        text = space.spell(candidate.values)
        assert space.candidate(text).values == candidate.values
        with contextlib.suppress(InputError):
            found = space.candidate(damaged(text, rng))
            accepted += 1
            assert space.candidate(space.spell(found.values)).values == found.values
    assert accepted > 50


@pytest.mark.parametrize("number", ["9" * 400, "1e308"])
def test_numbers_too_large_for_a_float_or_its_grid(number):
    with pytest.raises(InputError, match="is not in"):
        as_space({"noise": tune.qrandn(0, 1, 0.5)}).candidate(f"noise={number}")


def saved(rows, rng):
    """As some spreadsheet might save them."""
    separator, end = rng.choice(",;\t"), rng.choice(["\n", "\r\n", "\r"])
    mark = rng.choice(".,") if separator != "," else "."
    top = rng.choice([[], [["Results, so far"], []], [[f"sep={separator}"]]])
    header = [rng.choice([str.lower, str.upper, str.title])(name) for name in rows[0]]
    body = [[str(x).replace(".", mark) for x in row] for row in rows[1:]]
    with open("table.csv", "w", encoding=rng.choice(["utf-8", "utf-8-sig"]), newline="") as file:
        quoting = rng.choice([csv.QUOTE_MINIMAL, csv.QUOTE_ALL])
        writer = csv.writer(file, delimiter=separator, lineterminator=end, quoting=quoting)
        writer.writerows([*top, header, *body, *[[""] * len(header)] * rng.randrange(3)])
    return Path("table.csv")


def test_tables(cli):
    space, opened = macro(width=1), 0
    for rng in rounds(100):
        archs = dict.fromkeys(space.sample(rng).arch for _ in range(5))
        rows = [[arch, rng.randrange(10**4) / 1e4 + 1e-5, rng.randrange(10**7)] for arch in archs]
        path = saved([["arch", "accuracy", "macs"], *rows], rng)
        found = read_table(path, ["arch"]).rows(range(len(rows)))
        assert [list(row.values()) for row in found] == rows
        if rng.random() < 0.2:
            entries = {a: {"mean_acc": 100 * x, "flops": n, "params": n} for a, x, n in rows}
            (path := Path("table.json")).write_text(json.dumps(retyped(entries, rng)))
        path.write_bytes(damaged(path.read_bytes().decode(), rng).encode())
        command = rng.choice([["top", path], ["get", path, rows[0][0]], ["correlate", path, path]])
        assert cli("table", *command, *rng.choice([[], ["--json"]])).status in (0, 1, 2)
        with contextlib.suppress(InputError):
            Plan(Search(space, Lookup(path), maximize="accuracy", minimize="macs"), Path("run"))

        times = [["Linear(4, 8)", "1x4", 1.5, 32, 40, 12, "a board", Latency.runtime, 1]]
        times += [["network", "1x4", -0.25], ["others", "", "estimate"]]
        path = saved([latency_table.COLUMNS, *times], rng)
        table = latency_table.read(path)
        assert (table.entries[0].latency_ms, table.network.latency_ms) == (1.5, -0.25)
        path.write_bytes(damaged(path.read_bytes().decode(), rng).encode())
        with contextlib.suppress(InputError):  # If it is not refused, it can be used.
            table = latency_table.read(path)
            assert all(0 <= entry.latency_ms < math.inf for entry in table.entries)
            assert bool(table.estimates) == any(e.sizes and e.latency_ms for e in table.entries)
            opened += 1
    assert opened > 10


def test_an_accuracy_too_large_for_a_float():
    Path("t.json").write_text(json.dumps({"0": {"mean_acc": 10**400, "flops": 1, "params": 1}}))
    with pytest.raises(InputError, match="not NAS-Bench-Macro's JSON"):
        read_table(Path("t.json"), ["arch"])


@pytest.mark.parametrize("number", ["NaN", "-Infinity", "1e999"])
def test_a_journal_holds_finite_numbers(number):
    journal = shutil.copytree(RUNS[0], Path("run")) / "journal.jsonl"
    start, *rest = journal.read_text().splitlines()
    line = f'{{"event": "stop", "reason": "", "elapsed": {number}}}'
    journal.write_text("\n".join([start, line, *rest]))
    with pytest.raises(InputError, match="line 2, is damaged"):
        Results.load("run")


def test_journals():
    runs = [shutil.copytree(run, Path(f"{run.parent.name}-{run.name}")) for run in RUNS]
    originals = {run: (run / "journal.jsonl").read_text().splitlines() for run in runs}
    opened = 0
    for rng in rounds(400):
        lines = list(originals[run := rng.choice(runs)])
        at, kind = rng.randrange(len(lines)), rng.random()
        if kind < 0.6:
            lines[at] = json.dumps(retyped(json.loads(lines[at]), rng))
        elif kind < 0.8:
            lines[at] = damaged(lines[at], rng)
        else:
            lines[at : at + rng.randrange(2)] = rng.sample(lines, rng.randrange(3))
        (run / "journal.jsonl").write_text("\n".join(lines) + "\n")
        with (
            contextlib.suppress(InputError, SearchError),
            open(os.devnull, "w", errors="replace") as nowhere,
        ):
            results = Results.load(run)
            opened += 1
            json.dumps(
                view(results.directory, Follower(run / "journal.jsonl").read()), allow_nan=False
            )
            print_front(results, nowhere)
    assert opened > 50

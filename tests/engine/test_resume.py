import json
import os
import random
import sys
from pathlib import Path

import numpy as np
import pytest
from ray import tune

from raynas import Grid, InputError, Random, Results, Search

SPACE = {"x": tune.randint(0, 50)}
JOURNAL = Path("run/journal.jsonl")


def score(config):
    return {"score": config["x"], "size": config["x"] % 7}


def run(space=SPACE, trial=score, **arguments):
    return Search(space, trial, maximize="score", **arguments).run("run", inline=True)


def test_more_samples_another_strategy_and_other_limits_reuse_what_was_measured():
    calls = []

    def counted(config):
        calls.append(config["x"])
        return score(config)

    before = run(trial=counted, samples=10, strategy=Random()).rows
    after = run(trial=counted, samples=25, strategy=Grid()).rows
    assert after[:10] == before
    run(trial=counted, samples=25, costs={"half": lambda c: c["x"] / 2}, at_most={"half": 5})
    assert len(calls) == len(set(calls)) == 25
    for row in Results.load("run").rows:
        assert row["status"] == ("ok" if row["half"] <= 5 else "infeasible")


def test_a_changed_space_is_refused_by_name():
    run(samples=3)
    journal = JOURNAL.read_bytes()
    with pytest.raises(InputError, match=r"the space has changed \(y\)"):
        run(SPACE | {"y": tune.randint(0, 60)})
    with pytest.raises(InputError, match=r"the space has changed \(epochs\)"):
        run(SPACE | {"epochs": 3})
    assert JOURNAL.read_bytes() == journal


CONFIG = """
import numpy as np
from ray import tune
from raynas import Search
import helper

SCALE = 2
TABLE = np.arange(9)

class Model:
    def score(self, x):
        return x + 1

def trial(config):
    import late
    return {"score": Model().score(TABLE[config["x"]]) * SCALE + helper.bonus() + late.EXTRA}

search = Search({"x": tune.randint(0, 9)}, trial, maximize="score", samples=3)
"""


@pytest.mark.parametrize(
    ("file", "old", "new", "named"),
    [
        ("config.py", "SCALE = 2", "SCALE = 3", "SCALE"),
        ("config.py", "arange(9)", "ones(9)", "TABLE"),
        ("config.py", "x + 1", "x + 2", "Model"),
        ("config.py", "* SCALE", "/ SCALE", "its code"),
        ("helper.py", "return 1", "return 100", "helper.bonus"),
        ("late.py", "= 1", "= 100", "late.py"),
        ("config.py", "def trial(config):", "\n\ndef trial(config):\n    'Doc.'  # Note.", None),
        ("config.py", "samples=3", "samples=5, seed=1", None),
        ("helper.py", "UNUSED = 1", "UNUSED = 100", "helper.py"),
        ("helper.py", "def bonus():", "def bonus() -> int:  # Note.", None),
        ("config.py", "def score(self, x):", "def score(self, x: int) -> int:", None),
    ],
)
@pytest.mark.slow
def test_only_edits_that_may_change_scores_are_refused(cli, write, file, old, new, named):
    write(CONFIG)
    write("UNUSED = 1\ndef bonus():\n    return 1\n", "helper.py")
    write("EXTRA = 1\n", "late.py")
    assert cli("search", "config.py", "--inline").status == 0
    write(Path(file).read_text().replace(old, new), file)
    for module in ("helper", "late"):
        sys.modules.pop(module, None)
    second = cli("search", "config.py", "--inline")
    assert second.status == (2 if named else 0), second.err
    assert not named or f" has changed ({named})" in second.err


def test_editing_data_between_runs_in_one_process_is_refused():
    table = np.arange(50)

    def trial(config):
        return {"score": table[config["x"]]}

    run(trial=trial, samples=2)
    table[3] = 0
    with pytest.raises(InputError, match=r"\(table\)"):
        run(trial=trial, samples=4)


@pytest.mark.slow
def test_a_journal_cut_at_any_byte_keeps_its_whole_lines():
    rows = run(samples=8).rows
    whole = JOURNAL.read_bytes()
    ends = [at for at, byte in enumerate(whole) if byte == ord("\n")]
    for cut in [0, *ends, *random.Random(0).sample(range(len(whole)), 20)]:
        JOURNAL.write_bytes(whole[:cut])
        kept = sum(end <= cut for end in ends[1:-1])
        assert Results.load("run").rows == rows[:kept]
        resumed = run(samples=9).rows
        assert resumed[:kept] == rows[:kept]
        assert len({row["x"] for row in resumed}) == 9
        assert all(json.loads(line) for line in JOURNAL.read_text().splitlines())


def test_a_journal_saved_by_a_windows_editor_opens():
    rows = run(samples=5).rows
    JOURNAL.write_bytes(b"\xef\xbb\xbf" + JOURNAL.read_bytes().replace(b"\n", b"\r\n\r\n"))
    assert run(samples=6).rows[:5] == rows


def test_damage_before_the_last_line_is_named_and_left_alone():
    run(samples=5)
    lines = JOURNAL.read_text().splitlines(keepends=True)
    damaged = "".join([*lines[:2], lines[2][:20] + "\n", *lines[3:]])
    JOURNAL.write_text(damaged)
    with pytest.raises(InputError, match="line 3, is damaged"):
        run(samples=6)
    assert JOURNAL.read_text() == damaged


@pytest.mark.parametrize(
    "saved", [lambda x: x.replace("\n", "\r").encode(), lambda x: x.encode("utf-16")]
)
@pytest.mark.slow
def test_a_journal_that_an_editor_has_garbled_is_not_taken_for_a_torn_one(saved):
    run(samples=5)
    JOURNAL.write_bytes(garbled := saved(JOURNAL.read_text()))
    with pytest.raises(InputError, match="line 1, is damaged"):
        run(samples=6)
    assert JOURNAL.read_bytes() == garbled


def test_a_second_search_in_the_same_directory_is_refused():
    project = Path.cwd()

    def nested(config):
        os.chdir(project)
        with pytest.raises(InputError, match="another search is running in run"):
            run()
        return {"score": len(Results.load("run").rows)}

    assert [row["score"] for row in run(trial=nested, samples=3).rows] == [0, 1, 2]


def test_a_folder_of_the_users_own_files_is_not_overwritten(write):
    write("mine", "run/results.csv")
    with pytest.raises(InputError, match=r"would overwrite its results\.csv"):
        run()

"""The user's own stepwise code in each of its forms, without a scheduler's verdicts."""

import collections
import functools
import json
import math
import os
import random
import tempfile
import time
from pathlib import Path

import numpy as np
import pytest
import torch
from ray import tune

from raynas import ASHA, Grid, InputError, Results, Search, SearchError
from raynas.tracking.reads import project_path, unwatched

SPACE = {"x": tune.choice([1, 2, 3])}


def shared(name):
    """A file that all trials share, as its path is absolute."""
    return Path(project_path(os.path.abspath(name)))


def note(config, step):
    """Logs the step, and stands in for Ctrl-C at the one that the file `stop` names."""
    with unwatched():  # Or a change to this file would count as a change to the trial.
        if shared("stop").exists() and shared("stop").read_text() == f"{config['x']} {step}":
            shared("stop").unlink()
            raise KeyboardInterrupt
    with open(shared("calls"), "a") as calls:
        print(config["x"], step, file=calls)
    return {"score": config["x"] * step}


def generator(config):
    for step in range(1, 5):
        yield note(config, step)


class Own:
    def __init__(self, config):
        self.config, self.count = config, 0

    def step(self):
        self.count += 1
        return note(self.config, self.count) | {"done": self.count == 4}

    def state_dict(self):
        return {"count": self.count}

    def load_state_dict(self, state):
        self.count = state["count"]


def tune_function(config, steps=4, loads=True):
    done = 0
    if loads and (checkpoint := tune.get_checkpoint()):
        with checkpoint.as_directory() as folder:
            done = int(Path(folder, "step").read_text())
    for step in range(done + 1, steps + 1):
        metrics = note(config, step)
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "step").write_text(str(step))
            tune.report(metrics, checkpoint=tune.Checkpoint.from_directory(folder))


class TuneClass(tune.Trainable):
    def setup(self, config, steps=4):
        self.count, self.steps = 0, steps

    def step(self):
        assert self.iteration == self.count
        self.count += 1
        return note(self.config, self.count) | {"done": self.count == self.steps}

    def save_checkpoint(self, folder):
        return {"count": self.count}

    def load_checkpoint(self, state):
        self.count = state["count"]


class WithFiles(TuneClass):
    def setup(self, config, steps):
        super().setup(config, steps)

    def save_checkpoint(self, folder):
        Path(folder, "count").write_text(str(self.count))

    def load_checkpoint(self, folder):
        self.count = int(Path(folder, "count").read_text())


def with_helper(config):
    tune_function(config)


KINDS = {  # And whether it goes on from a checkpoint.
    "generator": (generator, False),
    "class": (Own, True),
    "Tune function": (tune_function, True),
    "one that never loads": (functools.partial(tune_function, loads=False), False),
    "with_parameters": (tune.with_parameters(tune_function, steps=4), True),
    "Tune class": (TuneClass, True),
    "wrapped class": (
        tune.with_resources(tune.with_parameters(WithFiles, steps=4), {"cpu": 1}),
        True,
    ),
}


def run(trial, **more):
    arguments = {"strategy": Grid(), "maximize": "score"} | more
    return Search(SPACE, trial, **arguments).run("run", inline=True)


def calls():
    return collections.Counter(Path("calls").read_text().splitlines())


@pytest.mark.parametrize(
    "trial", [*(kind for kind, _ in KINDS.values()), with_helper, lambda c: generator(c)]
)
@pytest.mark.slow
def test_a_row_holds_the_last_step(trial, monkeypatch, tmp_path):
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    rows = run(trial).rows
    assert [{k: v for k, v in row.items() if k != "seconds"} for row in rows] == [
        {"x": x, "score": 4 * x, "step": 4, "status": "ok"} for x in (1, 2, 3)
    ]
    assert set(calls().values()) == {1}
    assert not (tmp_path / "home").exists()


@pytest.mark.parametrize("name", KINDS)
@pytest.mark.slow
def test_an_interrupted_trial_goes_on_and_no_step_is_recorded_twice(name):
    trial, resumes = KINDS[name]
    Path("stop").write_text("2 3")
    with pytest.raises(KeyboardInterrupt):
        run(trial)
    assert [row["x"] for row in Results.load("run").rows] == [1]
    assert [(row["score"], row["step"]) for row in run(trial).rows] == [(4, 4), (8, 4), (12, 4)]
    assert calls()["2 2"] == (1 if resumes else 2)
    events = map(json.loads, Path("run/journal.jsonl").read_text().splitlines())
    steps = [(e["trial"], e["step"]) for e in events if e["event"] == "step"]
    assert steps == [(trial, step) for trial in (1, 2, 3) for step in (1, 2, 3, 4)]


def test_a_lost_checkpoint_costs_time_only():
    Path("stop").write_text("1 3")
    with pytest.raises(KeyboardInterrupt):
        run(Own)
    (checkpoint,) = Path("run/checkpoints").iterdir()
    checkpoint.unlink()
    assert run(Own).rows[0]["score"] == 4


@pytest.mark.slow
def test_200_trials_keep_the_checkpoints_of_the_front_only():
    class Counted(Own):
        def step(self):
            self.count += 1
            with open(shared("most"), "a") as most:
                print(len(list(Path("run/checkpoints").glob("*"))), file=most)
            return {"score": self.config["x"], "size": self.config["y"], "done": self.count == 2}

    Path("run/checkpoints").mkdir(parents=True)
    Path("run/checkpoints/mine.pt").touch()
    space = {"x": tune.randint(0, 20), "y": tune.randint(0, 10)}
    search = Search(space, Counted, strategy=Grid(), maximize="score", minimize="size")
    results = search.run("run", inline=True)
    assert len(results.rows) == 200
    assert max(map(int, Path("most").read_text().split())) == 3  # The user's, the front, its own.
    kept = results.checkpoint(results.best)
    assert set(Path("run/checkpoints").resolve().iterdir()) == {kept, kept.with_name("mine.pt")}
    assert torch.load(kept) == {"count": 2}
    with pytest.raises(InputError, match="x=0,y=0 was deleted to save disk"):
        results.checkpoint(results.rows[0])


def test_other_limits_delete_no_checkpoint_of_the_old_front():
    best = run(Own).best
    with pytest.raises(SearchError):
        run(Own, at_most={"score": 0}).pick()
    assert run(Own).checkpoint(best).exists()


def test_states_hold_what_trainings_have_but_never_code():
    generators = np.random.default_rng(0).bit_generator.state, np.random.get_state()
    state = {
        "numpy": [np.arange(3.0), np.float32(2), np.array([True]), *generators],
        "python": [random.getstate(), {1}, b"x", collections.Counter("ab")],
        "torch": torch.optim.Adam([torch.ones(1, requires_grad=True)]).state_dict(),
    }

    class Rich(Own):
        def state_dict(self):
            return {"count": self.count, "more": state if self.config["x"] < 3 else random.Random()}

        def load_state_dict(self, loaded):
            assert repr(loaded["more"]) == repr(state)
            self.count = loaded["count"]

    Path("stop").write_text("1 2")
    with pytest.raises(KeyboardInterrupt):
        run(Rich)
    rows = run(Rich).rows
    assert [row["status"] for row in rows] == ["ok", "ok", "failed"]
    assert "state_dict() holds random.Random" in rows[2]["error"]


@pytest.mark.parametrize("value", [collections.deque([1]), np.array([None])])
def test_a_state_that_would_not_load_is_refused_at_once(value):
    class Odd(Own):
        def state_dict(self):
            return value

    assert all("A checkpoint is data" in row["error"] for row in run(Odd).rows)


def test_faults_midway_are_failed_rows_with_their_step():
    def trial(config):
        yield {"score": 1}
        if config["x"] == 1:
            yield {"score": math.nan}
        if config["x"] == 2:
            raise torch.OutOfMemoryError("too large")
        yield {"score": 5}

    nan, memory, fine = run(trial).rows
    assert (nan["status"], nan["step"], nan["error"]) == (
        "failed",
        2,
        "score is NaN, infinite or None",
    )
    assert (memory["status"], memory["step"]) == ("failed", 1)
    assert memory["error"].startswith("OutOfMemoryError: too large")
    assert "raise torch.OutOfMemoryError" in memory["error"]
    assert (fine["status"], fine["score"]) == ("ok", 5)


def test_a_trial_without_a_step_or_with_a_bare_number_is_explained():
    def trial(config):
        yield from [[], [0.5], [{"other": 1}]][config["x"] - 1]

    silent, bare, other = (row["error"] for row in run(trial).rows)
    assert "without reporting a step" in silent
    assert "0.5, not a dict of metrics" in bare
    assert "gave no 'score'" in other


def test_metrics_may_come_at_different_steps_and_echo_a_choice():
    def trial(config):
        yield {"early": 1, "x": 0.5}
        yield {"score": 2}
        yield {"late": 3, "step": 70}

    row = run(trial, scheduler=ASHA(5)).best
    expected = {"early": 1, "score": 2, "late": 3, "trial/x": 0.5, "trial/step": 70, "step": 3}
    assert expected.items() <= row.items()


def test_trial_seconds_counts_all_steps():
    def trial(config):
        for _ in range(1000 if config["x"] == 2 else 1):
            time.sleep(0.05)
            yield {"score": 1}

    rows = run(trial, trial_seconds=1).rows
    assert [row["status"] for row in rows] == ["ok", "failed", "ok"]
    assert "trial_seconds=1" in rows[1]["error"]
    assert 1 < rows[1]["step"] <= 20


def endless(config):
    try:
        for step in range(1, 10**9):
            yield {"score": step}
    finally:
        shared("tidied").touch()


@pytest.mark.slow
def test_until_and_seconds_end_a_running_trial():
    (row,) = run(endless, until={"score": 7}).rows
    assert (row["step"], row["status"], Path("tidied").exists()) == (7, "ok", True)
    search = Search(SPACE, endless, maximize="score", seconds=0.2)
    assert [row["status"] for row in search.run("timed", inline=True).rows] == ["unfinished"]


def test_a_class_without_an_end_draws_a_note(cli, write):
    config = """
        from ray import tune
        from raynas import Search
        class Trial:
            def __init__(self, config): pass
            def step(self): return {"score": 1}
        search = Search({"x": tune.uniform(0, 1)}, Trial, maximize="score")
    """
    checked = cli("check", write(config))
    assert (checked.status, "ASHA(steps=N, grace=N)" in checked.out) == (0, True)
    assert " a step" in checked.out


def test_a_changed_class_or_parameter_is_refused():
    run(tune.with_parameters(tune_function, steps=2))
    with pytest.raises(InputError, match=r"trial has changed \(steps\)"):
        run(tune.with_parameters(tune_function, steps=3))


@pytest.mark.parametrize(
    ("trial", "message"),
    [
        (dict, "without a method step"),
        (type("Half", (), {"step": print, "state_dict": print}), "both state_dict"),
        (
            tune.with_resources(lambda config: 0, lambda c: c["gpu"]),
            "resources depend on the config",
        ),
    ],
)
def test_what_is_no_trial_is_named(trial, message):
    with pytest.raises(InputError, match=message):
        run(trial)

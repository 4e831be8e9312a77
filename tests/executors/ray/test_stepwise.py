"""Trials with steps on one real Ray: a Tune trial for each, and checkpoints via the driver."""

import ctypes
import json
import os
import signal
import tempfile
import time
from pathlib import Path

import pytest
from ray import tune

from raynas import ASHA, PBT, Grid, Random, Search
from trials import Subnet, Train

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("shared_ray")]
THREE = {"x": tune.choice([1, 2, 3])}


def run(space, trial, out="run", inline=False, **arguments):
    search = Search(space, trial, **{"maximize": "score", "gpus": 0} | arguments)
    return search.run(out, inline=inline)


def counter():
    """Made in a function, so that it is sent to workers by value."""
    project = Path.cwd()

    class Counter:
        def __init__(self, config):
            self.config, self.total, self.count = config, 0.0, 0

        def step(self):
            self.total, self.count = self.total + self.config["x"], self.count + 1
            Path(project, f"worker{os.getpid()}").touch()
            with open(project / "steps", "a") as steps:
                print(self.config["x"], self.count, file=steps)
            return {"score": self.total, "count": self.count}

        def state_dict(self):
            return self.total, self.count

        def load_state_dict(self, state):
            self.total, self.count = state

    return Counter


def test_asha_prunes_on_both_workers_and_tune_logs_each_curve():
    project = Path.cwd()

    def trial(config):
        Path(project, f"worker{os.getpid()}").touch()
        while len(list(project.glob("worker*"))) < 2:
            time.sleep(0.05)
        for step in range(1, 100):
            yield {"score": config["x"] * step}

    arguments = {"scheduler": ASHA(9), "strategy": Random(), "samples": 20, "trial_seconds": 90}
    results = run({"x": tune.uniform(0, 1)}, trial, **arguments)
    ends = {(row["status"], row["step"]) for row in results.rows}
    assert {("pruned", 1), ("ok", 9)} <= ends <= {("pruned", 1), ("pruned", 3), ("ok", 9)}
    assert results.best["x"] == max(row["x"] for row in results.rows)
    assert len(list(Path().glob("worker*"))) == 2
    logged = tune.ExperimentAnalysis(str(results.path / "tune")).trial_dataframes.values()
    assert sorted(curve["score"].max() for curve in logged) == pytest.approx(
        sorted(row["score"] for row in results.rows)
    )


def test_pbt_of_four_on_two_workers_is_what_it_is_inline():
    space, scheduler = {"x": tune.loguniform(1e-3, 1e3)}, PBT(4, 30)
    on_ray, inline = (
        run(space, counter(), out, inline=out == "b", scheduler=scheduler) for out in "ab"
    )
    assert [(row["status"], row["count"]) for row in on_ray.rows] == [("ok", 30)] * 4
    assert sorted(r["score"] for r in on_ray.rows) == sorted(r["score"] for r in inline.rows)
    assert Path("a/journal.jsonl").read_text().count('"exploit"') > 20
    assert len(list(Path("a/checkpoints").iterdir())) == len(on_ray.front)


def test_tunes_own_function_and_class_run_unchanged():
    def function(config, offset):
        for step in range(1, 4):
            with tempfile.TemporaryDirectory() as folder:
                Path(folder, "step").write_text(str(step))
                checkpoint = tune.Checkpoint.from_directory(folder)
                tune.report({"score": config["x"] * step + offset}, checkpoint=checkpoint)

    class Trainable(tune.Trainable):
        def step(self):
            return {"score": self.config["x"] * (self.iteration + 1), "done": self.iteration == 2}

    for out, trial, best in (
        ("a", tune.with_parameters(function, offset=10), 19),
        ("b", Trainable, 9),
    ):
        results = run(THREE, trial, out)
        assert [(row["status"], row["step"]) for row in results.rows] == [("ok", 3)] * 3
        assert results.best["score"] == best


@pytest.mark.long
def test_a_trial_outlives_its_worker_and_a_killer_or_hung_one_fails():
    project = Path.cwd()

    class Unlucky(counter()):
        def step(self):
            x, first = self.config["x"], not Path(project, "once").exists()
            if self.count == 2 and (x == 2 or (x == 1 and first)):
                Path(project, "once" if x == 1 else "other").touch()
                os.kill(os.getpid(), signal.SIGKILL)
            if self.count == 1 and x == 3:
                signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGALRM])
                ctypes.PyDLL(None).sleep(3600)
            return super().step()

    arguments = {"strategy": Grid(), "scheduler": ASHA(4, grace=4), "trial_seconds": 25}
    rows = {row["x"]: row for row in run(THREE, Unlucky, **arguments).rows}
    assert (rows[1]["status"], rows[1]["score"]) == ("ok", 4)
    assert [s for s in Path("steps").read_text().splitlines() if s[0] == "1"] == [
        f"1 {step}" for step in (1, 2, 3, 4)
    ]
    assert (rows[2]["step"], "died twice" in rows[2]["error"]) == (2, True)
    assert (rows[3]["step"], "trial_seconds=25" in rows[3]["error"]) == (1, True)


def test_finalists_are_trained_on_workers(convnet, data, weights):
    results = run(
        convnet(),
        Subnet(data, weights=weights),
        maximize="accuracy",
        minimize="macs",
        samples=8,
        finish=Train(data, 8, inherit=True),
        finalists=2,
    )
    assert [(row["status"], row["step"]) for row in results.final] == [("ok", 8)] * 2
    assert results.final[0]["test_accuracy"] > 0.8
    events = map(json.loads, (results.path / "journal.jsonl").read_text().splitlines())
    assert sum(event["event"] == "step" for event in events) == 16


def test_an_audit_trains_on_workers(cli, write, weights):
    write((Path(__file__).parents[3] / "examples/digits.py").read_text(), "digits.py")
    write(f"""
        from digits import convnet
        from raynas import Search
        from trials import Subnet, digits
        trial = Subnet(digits(), weights="{weights}")
        search = Search(convnet(), trial, maximize="accuracy", samples=8, gpus=0)
    """)
    cli("search", "config.py", "--inline")
    done = cli("audit", "runs/config", "--epochs", 1, "--repeats", 0)
    assert "on 2 workers" in done.err
    assert "8 networks, against accuracy when trained alone" in done.out

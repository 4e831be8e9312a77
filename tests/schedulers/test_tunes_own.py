"""Tune's own schedulers and a user's, driven by the ledger."""

import json
from pathlib import Path

import pytest
from ray import tune
from ray.tune import schedulers
from ray.tune.schedulers.pb2 import PB2

from raynas import InputError, Random, Search
from raynas.tracking.reads import project_path


def shared(name):
    """A file that all trials share, as its path is absolute."""
    return Path(project_path(str(Path(name).absolute())))


class Fall:
    def __init__(self, config):
        self.x, self.count, self.loss = config["x"], 0, 20.0

    def step(self):
        if shared("fuse").exists():
            shared("fuse").write_text(str(left := int(shared("fuse").read_text()) - 1))
            if left == 0:
                raise KeyboardInterrupt
        self.count, self.loss = self.count + 1, self.loss - self.x
        return {"loss": self.loss, "count": self.count, "done": self.count >= 12}

    def state_dict(self):
        return self.count, self.loss

    def load_state_dict(self, state):
        self.count, self.loss = state


class EveryOther(schedulers.FIFOScheduler):
    def on_trial_result(self, controller, trial, result):
        assert result["config"] == trial.config
        return self.STOP if int(trial.trial_id) % 2 else self.CONTINUE


def run(scheduler, samples=20, out="a"):
    search = Search(
        {"x": tune.uniform(0.1, 1)},
        Fall,
        strategy=Random(),
        scheduler=scheduler,
        minimize="loss",
        samples=samples,
    )
    return search.run(out, inline=True)


STOPPING = {  # And the step at which each ends a trial that it lets run.
    "ASHA": (schedulers.ASHAScheduler(max_t=9, reduction_factor=3), 9),
    "ASHA with a metric": (schedulers.ASHAScheduler(metric="loss", mode="min", max_t=9), 9),
    "median": (schedulers.MedianStoppingRule("training_iteration", grace_period=2), 12),
    "HyperBand": (schedulers.HyperBandScheduler(max_t=9), 9),
    "BOHB": (schedulers.HyperBandForBOHB(max_t=9), 9),
}


@pytest.mark.parametrize("fuse", [None, 5, 33])
@pytest.mark.parametrize("name", STOPPING)
@pytest.mark.slow
def test_the_best_runs_to_the_end_and_some_are_pruned(name, fuse):
    scheduler, last = STOPPING[name]
    if fuse:
        Path("fuse").write_text(str(fuse))
        with pytest.raises(KeyboardInterrupt):
            run(scheduler)
    results = run(scheduler)
    assert len(results.rows) == 20
    assert {row["status"] for row in results.rows} == {"ok", "pruned"}
    assert all(row["count"] == row["step"] for row in results.rows)
    assert {row["step"] for row in results.rows if row["status"] == "ok"} == {last}
    assert results.best["x"] == max(row["x"] for row in results.rows)


def test_a_users_scheduler():
    assert [row["step"] for row in run(EveryOther(), 4).rows] == [1, 12, 1, 12]


MUTATING = {"time_attr": "training_iteration", "perturbation_interval": 2}


@pytest.mark.parametrize("fuse", [None, 19])
@pytest.mark.parametrize(
    "scheduler",
    [
        schedulers.PopulationBasedTraining(
            **MUTATING, hyperparam_mutations={"x": tune.uniform(1, 3)}
        ),
        schedulers.PopulationBasedTraining(
            **MUTATING, hyperparam_mutations={"x": [1, 3]}, synch=True
        ),
        PB2(**MUTATING, hyperparam_bounds={"x": [0.1, 3]}),
    ],
    ids=["asynchronous", "synchronous", "PB2"],
)
@pytest.mark.slow
def test_tunes_pbt_copies_states_and_is_kept_in_range(scheduler, fuse):
    if fuse:
        Path("fuse").write_text(str(fuse))
        with pytest.raises(KeyboardInterrupt):
            run(scheduler, 4)
    results = run(scheduler, 4)
    assert [(row["status"], row["count"], row["step"]) for row in results.rows] == [
        ("ok", 12, 12)
    ] * 4
    assert any("exploit" in line for line in Path("a/journal.jsonl").read_text().splitlines())
    for row in results.rows:
        schedule = results.schedule(row)
        ends = [change["step"] for change in schedule[1:]] + [12]
        fallen = sum(c["x"] * (end - c["step"]) for c, end in zip(schedule, ends, strict=True))
        assert row["loss"] == pytest.approx(20 - fallen), json.dumps(schedule)
        assert all(0.1 <= change["x"] <= 1 for change in schedule)


@pytest.mark.parametrize(
    ("scheduler", "message"),
    [
        (schedulers.ASHAScheduler(metric="los", mode="min"), "Did you mean 'loss'"),
        (schedulers.PopulationBasedTraining(hyperparam_mutations={"y": [1]}), "y is not a choice"),
        (schedulers.ResourceChangingScheduler(), "resources cannot change"),
    ],
)
def test_what_cannot_work_is_named(scheduler, message):
    with pytest.raises(InputError, match=message):
        run(scheduler)

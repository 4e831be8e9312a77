"""`Forecast`, and what `Bayes` learns from trials that were stopped."""

import csv
import math
import random
import shutil
from pathlib import Path

import numpy as np
import pytest
from ray import tune

from raynas import ASHA, Bayes, Forecast, Grid, InputError, Random, Search
from raynas.curves import CurveModel

STEPS = 12
UNIT = {"x": tune.uniform(0, 1)}


def honest(config):
    for step in range(1, STEPS + 1):
        yield {"loss": config["x"] + 1 / step}


def late(config):
    """The best start worst, and cross the others half way."""
    for step in range(1, STEPS + 1):
        yield {"loss": 2 + config["x"] * (2 * step / STEPS - 1.05) - step / STEPS}


def run(trial, out="a", **more):
    settings = {
        "strategy": Random(),
        "scheduler": Forecast(STEPS),
        "minimize": "loss",
        "samples": 40,
    }
    return Search(UNIT, trial, **settings | more).run(out, inline=True)


def share(results):
    return sum(row["step"] for row in results.rows) / len(results.rows) / STEPS


@pytest.mark.parametrize(("trial", "most"), [(honest, 0.4), (late, 0.7)])
def test_it_keeps_the_best_whatever_the_first_steps_say(trial, most):
    results = run(trial)
    assert results.best["x"] == min(row["x"] for row in results.rows)
    assert (results.best["step"], share(results) < most) == (STEPS, True)


def test_halving_loses_the_best_there():
    results = run(late, scheduler=ASHA(STEPS))
    assert results.best["x"] > min(row["x"] for row in results.rows)


def test_it_keeps_the_whole_front_of_a_score_and_a_cost():
    costs = {"size": lambda config: 5 - int(5 * config["x"])}
    results = run(honest, minimize=["loss", "size"], costs=costs, samples=60)
    best = [min(r["x"] for r in results.rows if r["size"] == size) for size in range(5, 0, -1)]
    assert [row["x"] for row in results.front] == best
    assert share(results) < 0.7


def test_it_stops_what_will_break_a_limit():
    def trial(config):
        for step, metrics in enumerate(honest(config), 1):
            yield metrics | {"memory": (1 - config["x"]) * step}

    results = run(trial, at_most={"memory": STEPS / 2})
    assert 0.5 <= results.best["x"] < 0.52
    assert sum(row["status"] == "pruned" and row["x"] < 0.4 for row in results.rows) > 5


def test_it_finds_the_best_of_published_curves_in_a_third_of_the_steps(tables):
    with (tables / "taskset-imdb-gru.csv").open() as file:
        rows = random.Random(0).sample(list(csv.DictReader(file)), 100)
    curves = [[float(row[f"valid_loss_{step + 1}"]) for step in range(50)] for row in rows]

    def trial(config):
        yield from ({"loss": loss} for loss in curves[config["row"]])

    space = {"row": tune.randint(0, 100)}
    search = Search(space, trial, strategy=Grid(), scheduler=Forecast(50), minimize="loss")
    results = search.run("a", inline=True)
    assert results.best["loss"] == min(curve[-1] for curve in curves)
    assert sum(row["step"] for row in results.rows) < 100 * 50 / 3


def test_it_goes_on_after_a_kill_as_if_there_had_been_none():
    def outcome(out):
        search = Search({"x": tune.choice(values)}, honest, strategy=Grid(), **settings)
        return [(row["step"], row["status"]) for row in search.run(out, inline=True).rows]

    values = [random.Random(seed).random() for seed in range(14)]
    settings = {"scheduler": Forecast(STEPS), "minimize": "loss"}
    whole, lines = outcome("a"), Path("a/journal.jsonl").read_text().splitlines(keepends=True)
    assert {status for _, status in whole} == {"ok", "pruned"}
    for cut in range(30, len(lines), 9):
        shutil.copytree("a", str(cut), ignore=shutil.ignore_patterns("*.html"))
        Path(str(cut), "journal.jsonl").write_text("".join(lines[:cut]))
        assert outcome(str(cut)) == whole


def test_bad_settings_are_refused():
    with pytest.raises(InputError, match="steps"):
        Forecast(0)
    with pytest.raises(InputError, match="up to 3 objectives"):
        run(honest, minimize=["loss", "a", "b", "c"])


def test_a_forecasts_interval_holds_about_as_often_as_it_says():
    rng, model = np.random.default_rng(0), CurveModel()
    curves = rng.normal(size=(500, 1)) + 0.2 * rng.normal(size=(500, 20)).cumsum(1)
    for curve in curves[:100]:
        model.add(curve, is_finished=True)
    ends = model.forecast(curves[100:, :5]).quantiles(np.array([0.1, 0.9]))
    assert 0.7 < ((ends[:, 0] < curves[100:, -1]) & (curves[100:, -1] < ends[:, 1])).mean() < 0.9
    assert model.forecast([[math.nan]]) is None


def test_bayes_does_not_take_an_early_score_for_a_last_one():
    """Early scores are far better than last ones here, so they would draw it to stopped trials."""

    def trial(config):
        for step in range(STEPS):
            yield {"loss": abs(config["x"] - 0.3) + step}

    rows = run(trial, strategy=Bayes(12), scheduler=ASHA(STEPS), samples=30).rows
    assert np.median([abs(row["x"] - 0.3) for row in rows[15:]]) < 0.05

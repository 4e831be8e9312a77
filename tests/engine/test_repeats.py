"""`Search(repeats=...)`."""

import dataclasses
import json
import random
import statistics
from pathlib import Path

import pytest
from ray import tune
from scipy import stats
from torch import nn

from raynas import ASHA, Grid, InputError, Random, Results, Search
from trials import Lookup, Train

SPACE = {"x": tune.uniform(0, 1)}


def noisy(config):
    loss = config["x"] + random.gauss(0, 0.2)
    Path("loss").write_text(repr(loss))
    return {"loss": loss, "size": 1 - config["x"]}


def stepwise(config):
    yield {"loss": 9}
    yield noisy(config)


def draws(results, row):
    files = results.path.glob("trials/*/loss")
    recorded = results.history.results[results.rows.index(row)].draws
    losses = [draw["loss"] for draw in recorded.values()]
    assert set(losses) <= {float(file.read_text()) for file in files}
    return losses


def total(results):
    return sum(row["repeats"] for row in results.rows)


@pytest.mark.parametrize("trial", [noisy, stepwise])
@pytest.mark.parametrize("seed", range(3))
def test_the_winner_is_a_mean_of_fresh_draws_within_the_budget(trial, seed):
    search = Search(SPACE, trial, minimize="loss", samples=30, repeats=5, seed=seed)
    results = search.run("run", inline=True)
    losses = draws(results, results.best)
    assert total(results) == 30 and len(results.rows) >= 21
    assert len(set(losses)) == results.best["repeats"] == 5
    assert results.best["loss"] == pytest.approx(statistics.mean(losses))
    assert results.best["loss_sem"] == pytest.approx(stats.sem(losses))
    ahead = [row for row in results.rows if row["loss"] < results.best["loss"]]
    assert {row["status"] for row in ahead} <= {"unfinished"}
    assert Results.load("run").rows == results.rows


@pytest.mark.parametrize("trial", [noisy, stepwise])
def test_it_goes_on_from_any_line_of_its_journal(trial):
    search = Search(SPACE, trial, strategy=Random(), minimize="loss", samples=12, repeats=4)
    search.run("run", inline=True)
    lines = Path("run/journal.jsonl").read_text().splitlines(keepends=True)
    for cut in range(len(lines) - 9, len(lines)):
        Path("run/journal.jsonl").write_text("".join(lines[:cut]))
        results = search.run("run", inline=True)
        assert (total(results), len(set(draws(results, results.best)))) == (12, 4)


def test_without_noise_the_best_single_score_wins():
    def rugged(config):
        return {"loss": random.Random(config["x"]).random()}

    for seed in range(4):
        search = Search(SPACE, rugged, minimize="loss", samples=30, repeats=3, seed=seed)
        results = search.run(f"run{seed}", inline=True)
        assert results.best["loss"] == min(row["loss"] for row in results.rows)


def test_a_front_is_confirmed_but_where_no_confirmed_row_is_as_small():
    options = {"minimize": ["loss", "size"], "samples": 60, "repeats": 3}
    front = Search(SPACE, noisy, **options).run("run", inline=True).front
    confirmed = [row["size"] for row in front if row["repeats"] == 3]
    assert len(confirmed) > 2
    assert all(row["repeats"] == 3 or row["size"] < min(confirmed) for row in front)


def test_a_grid_repeats_its_contenders_and_not_the_hopeless():
    space = {"x": tune.choice([0, 0.01, 50])}
    rows = (
        Search(space, noisy, strategy=Grid(), minimize="loss", repeats=4).run("a", inline=True).rows
    )
    assert max(row["repeats"] for row in rows) == 4 and rows[2]["repeats"] == 1


def test_until_waits_for_a_mean():
    search = Search(
        SPACE, noisy, strategy=Random(), minimize="loss", until={"loss": 0.1}, repeats=4
    )
    best = search.run("run", inline=True).best
    assert best["repeats"] == 4 and best["loss"] <= 0.1


def test_repeats_may_be_added_to_a_run_and_taken_out_again():
    search = Search(SPACE, noisy, minimize="loss", samples=20)
    search.run("run", inline=True)
    results = dataclasses.replace(search, samples=28, repeats=5).run("run", inline=True)
    assert results.best["repeats"] == 5
    rows = dataclasses.replace(search, samples=29).run("run", inline=True).rows
    assert len(rows) == len(results.rows) + 1 and {row["status"] for row in rows} == {"ok"}


def test_a_failed_repeat_fails_its_row_until_it_is_retried():
    def trial(config):
        return {"loss": float("nan") if config["x"] == 0 and random.random() < 0.5 else config["x"]}

    search = Search({"x": tune.choice([0, 1])}, trial, minimize="loss", repeats=20)
    results = search.run("run", inline=True)
    assert (results.best["x"], results.best["repeats"]) == (1, 20)
    assert len(search.run("run", inline=True, retry_failed=True).rows) == 2


def test_trainings_get_other_seeds_and_the_winner_keeps_weights(data):
    trial = Train(data, 1, model=lambda config: nn.Sequential(nn.Flatten(), nn.Linear(64, 10)))
    space = {"lr": tune.loguniform(0.01, 0.1)}
    results = Search(space, trial, minimize="loss", samples=7, repeats=3).run("run", inline=True)
    assert results.best["loss_sem"] > 0
    assert results.model(results.best)[1].out_features == 10


def test_what_cannot_be_repeated_is_refused():
    Path("t.csv").write_text("x,loss\n0.5,1\n")
    for more, words in [
        ({"trial": Lookup("t.csv")}, "same score"),
        ({"scheduler": ASHA(2)}, "whole"),
    ]:
        with pytest.raises(InputError, match=words):
            Search(SPACE, **{"trial": stepwise} | more, minimize="loss", repeats=2).run(inline=True)


@pytest.mark.slow
@pytest.mark.parametrize("trial", [noisy, stepwise])
def test_two_workers_never_share_a_seed(trial):
    results = Search(SPACE, trial, minimize="loss", samples=24, repeats=4, workers=2).run("run")
    events = map(json.loads, Path("run/journal.jsonl").read_text().splitlines())
    assert sum(event["event"] == "result" for event in events) == total(results) == 24
    assert len(set(draws(results, results.best))) == 4

import csv
import dataclasses
import itertools
import math
import random
import sys
import time
from pathlib import Path

import numpy as np
import pytest
import torch
from ray import tune

from raynas import NSGA2, Grid, InputError, Random, Results, Search, SearchError
from searchspaces import macro

CUBE = {name: tune.choice([0, 1, 2]) for name in "abc"}


def total(config):
    return {"score": config["a"] + config["b"] + config["c"], "size": config["a"] * 10}


def run(space=CUBE, trial=total, out="run", **arguments):
    if "minimize" not in arguments:
        arguments.setdefault("maximize", "score")
    return Search(space, trial, **arguments).run(out, inline=True)


def test_rows_are_flat_and_the_front_is_what_nothing_dominates():
    results = run(maximize="score", minimize="size", strategy=Grid())
    assert list(results.rows[5]) == ["a", "b", "c", "score", "size", "seconds", "status"]
    assert [(row["score"], row["size"]) for row in results.front] == [(6, 20), (5, 10), (4, 0)]
    assert results.best == results.front[0]
    assert results.pick(at_most={"size": 15}) == results.front[1]
    assert Results.load("run").rows == results.rows
    with pytest.raises(SearchError, match="has score 6 where at least 7 is asked"):
        results.pick(at_least={"score": 7})
    with pytest.raises(InputError, match="Did you mean 'size'"):
        results.pick(at_most={"siz": 1})


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.slow
def test_the_front_agrees_with_the_definition(seed):
    def noise(config):
        return {name: random.randrange(6) for name in "pqr"}

    results = run(trial=noise, maximize="p", minimize=["q", "r"], seed=seed)
    points = [(-row["p"], row["q"], row["r"]) for row in results.rows]
    free = [p for p in points if not any(o != p and all(map(int.__le__, o, p)) for o in points)]
    assert [(-row["p"], row["q"], row["r"]) for row in results.front] == sorted(free)


@pytest.mark.slow
def test_a_small_space_is_evaluated_once_and_says_why_it_stopped(capsys):
    assert len(run(samples=100).rows) == 27
    assert "every candidate has been evaluated" in capsys.readouterr().err


@pytest.mark.slow
def test_stop_rules():
    line = {"x": tune.uniform(0, 1)}

    def slow(config):
        time.sleep(0.05)
        return {"score": config["x"]}

    assert len(run(line, lambda c: {"score": 0}, "default").rows) == 100
    assert 1 <= len(run(line, slow, "timed", seconds=0.3).rows) <= 6
    assert len(Results.load("timed").rows) == len(run(line, slow, "timed", seconds=0.3).rows)
    rows = run(out="until", strategy=Grid(), until={"score": 3}).rows
    assert [row["score"] for row in rows] == [0, 1, 2, 1, 2, 3]
    assert run(out="low", minimize="score", until={"score": 0}).rows[-1]["score"] == 0


def test_require():
    assert run(require={"score": 6}).best["score"] == 6
    with pytest.raises(SearchError, match="missed: the best has score 6 where at least 7"):
        run(require={"score": 7})


def test_known_costs_rule_candidates_out_before_any_trial():
    rows = run(costs={"price": lambda c: c["a"] + c["b"]}, at_most={"price": 1}, samples=9).rows
    assert len(rows) == 9
    assert all(row["price"] == row["a"] + row["b"] <= 1 and row["status"] == "ok" for row in rows)


def test_measured_limits_make_rows_infeasible():
    results = run(at_most={"size": 10})
    assert all((row["status"] == "infeasible") == (row["a"] == 2) for row in results.rows)
    assert results.best["score"] == 5


def test_an_empty_result_gives_the_nearest_miss():
    results = run(at_least={"score": 9})
    assert results.front == []
    with pytest.raises(SearchError, match="nearest, a=2,b=2,c=2, has score 6 where at least 9"):
        results.best  # noqa: B018


def test_an_impossible_limit_gives_the_reachable_range():
    with pytest.raises(InputError, match=r"macs at most 1.*macs 7,713,280 to 105,660,928"):
        run(macro(), lambda c: {"score": 0}, at_most={"macs": 1})


@pytest.mark.parametrize("strategy", [Random(), Grid(), NSGA2()], ids=repr)
@pytest.mark.slow
def test_a_limit_that_one_network_meets_finds_it(strategy):
    results = run(macro(), lambda c: {"score": 0}, at_most={"macs": 7_713_280}, strategy=strategy)
    assert [row["arch"] for row in results.rows] == ["00000000"]


@pytest.mark.slow
def test_limits_in_a_space_too_large_to_list():
    huge = {f"x{i}": tune.randint(0, 10) for i in range(20)}
    costs = {"sum": lambda config: sum(config.values())}
    rows = run(huge, lambda c: {"score": 0}, costs=costs, at_most={"sum": 12}, samples=5).rows
    assert len(rows) == 5
    with pytest.raises(InputError, match="search for one reached sum 0 to"):
        run(huge, lambda c: {"score": 0}, "none", costs=costs, at_most={"sum": -1})


@pytest.mark.slow
def test_first_takes_dicts_and_text_and_fills_gaps(capsys):
    space = macro() | {"lr": tune.loguniform(1e-3, 1)}
    first = ["00000001", "22222222", {**macro().parse("10000000"), "lr": 0.1}]
    rows = run(space, lambda c: {"score": 0}, first=first, samples=3, at_most={"macs": 5e7}).rows
    assert [row["arch"] for row in rows[:2]] == ["00000001", "10000000"]
    assert rows[1]["lr"] == 0.1
    assert "22222222 is in `first`, but is left out" in capsys.readouterr().err


def test_bad_results_are_failed_rows_and_never_on_the_front():
    returns = [{"score": 1}, {"score": math.nan}, {"score": math.inf}, {}, 5, {"score": "high"}]

    def trial(config):
        return returns[config["i"]]

    results = run({"i": tune.randint(0, 7)}, trial, strategy=Grid())
    assert [row["status"] for row in results.rows] == ["ok"] + ["failed"] * 6
    causes = ["NaN", "infinite", "no 'score'", "not a dict", "not a number", "IndexError"]
    assert all(c in row["error"] for c, row in zip(causes, results.rows[1:], strict=True))
    assert results.front == results.rows[:1]


@pytest.mark.slow
def test_ten_failures_at_the_start_stop_the_run_and_a_mended_trial_starts_afresh():
    with pytest.raises(
        SearchError, match=r"(?s)first 10 trials.*ZeroDivisionError.*Traceback.*1 / 0"
    ):
        run(trial=lambda config: 1 / 0)
    assert len(Results.load("run").rows) == 10
    assert [row["status"] for row in run().rows] == ["ok"] * 27


def test_what_was_measured_under_a_misspelt_metric_is_kept():
    with pytest.raises(SearchError, match=r"no 'scor'.*Did you mean 'score'"):
        run(maximize="scor")
    measured = [row["seconds"] for row in Results.load("run").rows]
    assert [row["seconds"] for row in run().rows[:10]] == measured
    with pytest.raises(InputError, match="no 'scor'"):
        run(maximize="scor")
    assert Results.load("run").best["score"] == 6


def test_metrics_become_plain_values():
    def trial(config):
        numbers = {"score": torch.tensor([0.5]), "n": np.int64(3), "val": {"loss": np.float32(2)}}
        return {**config, **numbers, "side": math.nan, "status": "fine"}

    (row,) = run(trial=trial, samples=1).rows
    expected = {"score": 0.5, "n": 3, "val/loss": 2, "side": None, "trial/status": "fine"}
    assert row.items() >= (expected | {"status": "ok"}).items()


def test_a_hung_trial_fails_and_is_not_tried_again():
    project = Path.cwd()

    def trial(config):
        with Path(project, "calls").open("a") as calls:
            calls.write("x")
        time.sleep(3600 * (config["i"] == 2))
        return {"score": 1}

    for _ in range(2):
        rows = run({"i": tune.randint(0, 6)}, trial, strategy=Grid(), trial_seconds=0.5).rows
    assert [row["status"] for row in rows] == ["ok", "ok", "failed", "ok", "ok", "ok"]
    assert "trial_seconds=0.5" in rows[2]["error"]
    assert Path("calls").read_text() == "x" * 6


@pytest.mark.slow
def test_a_functions_random_numbers_depend_on_candidate_and_seed_alone():
    def noisy(config):
        config["fixed"].append(1)
        return {"score": random.random() + np.random.rand() + torch.rand(1) + len(config["fixed"])}

    def scores(out, **arguments):
        rows = run(CUBE | {"fixed": []}, noisy, out, **arguments).rows
        return {(row["a"], row["b"], row["c"]): row["score"] for row in rows}

    assert scores("a", strategy=Grid()) == scores("b", strategy=Random()) != scores("c", seed=1)


def test_text_stays_text_in_a_spreadsheet():
    run(
        {"x": tune.choice(["=1+1", -1, 'a,"b"\n'])}, lambda c: {"score": 1, "@": 1}, strategy=Grid()
    )
    with Path("run/results.csv").open(newline="") as file:
        rows = list(csv.DictReader(file))
    assert [row["x"] for row in rows] == ["'=1+1", "-1", 'a,"b"\n']
    assert "'@" in rows[0]


@pytest.mark.slow
def test_a_search_can_be_run_twice():
    search = Search(CUBE, total, strategy=NSGA2(4), maximize="score", samples=15)
    first, second = (search.run(out, inline=True).rows for out in "ab")
    assert [row["score"] for row in first] == [row["score"] for row in second]
    assert len(dataclasses.replace(search, samples=20).run("a", inline=True).rows) == 20


@pytest.mark.slow
def test_the_last_candidates_take_no_more_work_than_the_first():
    lines = itertools.count()

    def count_lines(*_):
        next(lines)
        return count_lines

    sys.settrace(count_lines)
    try:
        space = {name: tune.randint(0, 99) for name in "abc"}
        rows = run(space, lambda c: {"score": next(lines)}, strategy=Random(), samples=5000).rows
    finally:
        sys.settrace(None)
    work = [row["score"] for row in rows]
    assert work[-1] - work[-501] < 1.2 * (work[500] - work[0])


async def waiting(config):
    return {"score": 1}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"space": {}}, "space is empty"),
        ({"space": {"x": [1, 2]}}, "a bare list is a constant"),
        ({"space": macro}, r"call it, as in macro\(\)"),
        ({"space": {"score": tune.choice([1])}}, "'score' is named like a metric"),
        ({"space": {"status": tune.choice([1])}}, "'status' is named like a key"),
        ({"trial": waiting}, "cannot be async"),
        ({"trial": lambda: 0}, "must take one argument"),
        ({"trial": 3}, "neither"),
        ({"strategy": Random}, r"make one, as in Random\(\)"),
        ({"space": {"x": tune.uniform(0, 1)}, "strategy": Grid()}, "x is continuous"),
        ({"maximize": []}, "name a metric"),
        ({"maximize": "score", "minimize": "score"}, "objective twice"),
        ({"minimize": "error"}, "call the metric something else"),
        ({"at_most": {"size": "1M"}}, "not a dict of finite numbers"),
        ({"at_most": {"size": 1}, "at_least": {"size": 2}}, "at_least is above at_most"),
        ({"costs": {"price": 3}}, "function of a config"),
        ({"costs": {"price": lambda c: math.nan}}, "price of a=.* is nan"),
        ({"first": [{"a": 7}]}, "first: a: 7 is not one of 0, 1, 2"),
        ({"samples": 0}, "samples: 0 is not a whole number of 1 or more"),
        ({"workers": 1.5}, "workers: 1.5 is not a whole number"),
        ({"until": {"size": 1}}, "more or less 'size'"),
    ],
)
def test_bad_arguments_are_named(arguments, message):
    with pytest.raises(InputError, match=message):
        run(**arguments)

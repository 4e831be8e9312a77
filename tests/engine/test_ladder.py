"""A `finish` as a search: several trials, finalists off the front, and the verdict on the order."""

import dataclasses
import shutil
from pathlib import Path

import pytest
import torch
from ray import tune

from raynas import Grid, InputError, Results, Search
from raynas.report.view import view
from raynas.storage.agreement import verdicts
from trials import Subnet, Train

SPACE = {"x": tune.randint(0, 41), "y": tune.randint(0, 41)}


def peak(config, x, y):
    return {"score": -abs(config["x"] - x) - abs(config["y"] - y) * 1.01}


def misleading(config):
    return peak(config, 5, 5)


def short(config):
    return peak(config, 28, 32)


def full(config):
    for step in (1, 2):
        yield {"score": peak(config, 30, 30)["score"] - 2 + step}


def ladder(finish=(short, full), finalists=(25, 8), trial=misleading, **more):
    settings = {"maximize": "score", "samples": 20, **more}
    return Search(SPACE, trial, finish=finish, finalists=finalists, **settings)


def counts(results):
    return [len(results.history.part(name).results) for name in results.history.ladder]


def test_a_ladder_leaves_a_misleading_search_and_says_so(cli):
    results = ladder().run("a", inline=True)
    assert (counts(results), len(results.final)) == ([25, 8], 8)
    assert results.front[0]["x"] < 12 and results.final[0]["score"] > -5
    assert results.best == results.final[0] == Results.load("a").best
    assert view(results.directory)["best_is_finalist"]
    assert "with trial 1 of `finish`" in cli("show", "a").out


def test_a_cheap_score_that_is_right_is_trusted():
    runs = [ladder(full, 8, short, samples=30, seed=x).run(str(x), inline=True) for x in range(5)]
    chosen = [r for run in runs for r in run.history.part(run.history.ladder[0]).results[5:]]
    # Of the 15 that the model chose. One in eight random candidates is as good.
    assert sum(result.metrics["score"] > -10 for result in chosen) >= 10


@pytest.mark.parametrize(("sign", "words"), [(1, "agreed with"), (-1, "did not agree with")])
def test_a_few_finalists_audit_the_search(cli, sign, words):
    space = {"x": tune.randint(0, 10)}
    search = Search(
        space,
        lambda config: {"proxy": config["x"], "score": config["x"]},
        maximize="score",
        finish=lambda config: {"score": sign * config["x"] + 0.5},
    )
    results = search.run("a", inline=True)
    assert results.best["x"] == (9 if sign > 0 else 5)
    assert results.best == (results.front if sign > 0 else results.final)[0]
    out = cli("show", "a").out
    assert f"{words} the search: it put {5 + 5 * sign} of 10 pairs in the same order" in out
    assert ("finalists=20" in out) == (sign < 0)
    assert view(results.directory)["verdicts"] == verdicts(results.history)
    if sign < 0:
        assert dataclasses.replace(search, finalists=20).run("a", inline=True).best["x"] == 0


def test_all_finalists_are_used_and_ties_come_last():
    def trial(config):
        return {"score": config["x"] // 3, "size": -(config["x"] // 3)}

    space, goal = {"x": tune.randint(0, 12)}, {"maximize": "score", "minimize": "size"}
    search = Search(space, trial, strategy=Grid(), finish=lambda config: {"score": 0}, **goal)
    final = dataclasses.replace(search, finalists=4).run("a", inline=True).final
    assert sorted(row["x"] // 3 for row in final) == [0, 1, 2, 3]
    assert len(search.run("a", inline=True).final) == 5


def test_finalists_keep_to_what_the_search_scored_if_only_it_measures_a_metric():
    def trial(config):
        return misleading(config) | {"memory": config["x"]}

    results = ladder(short, 10, trial, at_most={"memory": 25}, samples=30).run("a", inline=True)
    assert [row["status"] for row in results.final] == ["ok"] * 10
    assert all(row["memory"] == row["x"] <= 25 for row in results.final)


def test_finalists_keep_to_known_limits_and_those_ruled_out_later_are_replaced():
    costs = {"size": lambda config: config["x"]}
    first = ladder(short, 12, costs=costs, at_most={"size": 25}).run("a", inline=True).final
    assert 15 < max(row["x"] for row in first) <= 25
    then = ladder(short, 12, costs=costs, at_most={"size": 15}).run("a", inline=True).final
    assert [row["x"] <= 15 for row in then if row["status"] == "ok"] == [True] * 12


def test_a_ladder_goes_on_from_any_line_of_its_journal():
    search = ladder(finalists=(7, 6), samples=6)
    search.run("whole", inline=True)
    lines = Path("whole/journal.jsonl").read_text().splitlines(keepends=True)
    for cut in range(7, len(lines), 3):
        shutil.copytree("whole", str(cut), ignore=shutil.ignore_patterns("*.html"))
        Path(str(cut), "journal.jsonl").write_text("".join(lines[:cut]))
        results = search.run(str(cut), inline=True)
        assert counts(results) == [7, 6]
        assert len({(row["x"], row["y"], row["step"]) for row in results.final}) == 6
        assert Path(str(cut), "journal.jsonl").read_text().startswith("".join(lines[:cut]))


def test_a_trial_is_added_to_a_finished_ladder_and_nothing_is_trained_again():
    before = ladder(short, 12).run("a", inline=True)
    after = ladder(finalists=(12, 3)).run("a", inline=True)
    assert (counts(after), after.history.ladder[0]) == ([12, 3], before.history.ladder[0])
    chosen = [{(row["x"], row["y"]) for row in run.final[:3]} for run in (before, after)]
    assert chosen[0] == chosen[1]
    assert ladder(short, 12).run("a", inline=True).final == before.final
    assert counts(ladder(finalists=(14, 3)).run("a", inline=True))[0] == 14


@pytest.mark.parametrize(
    ("finish", "finalists", "message"),
    [
        ([short, full], [5], "finalists has 1 number and finish has 2 trials"),
        (short, [5, 2], "finalists has 2 numbers and finish has 1 trial"),
        (None, [5], "finish has 0 trials"),
        ([short, full], [5, 0], "finalists"),
        ([], 5, "the list is empty"),
        ([short, "full"], [5, 2], "finish: full is neither a trial"),
        ([short, short], [5, 2], "trials 1 and 2 are the same"),
    ],
)
def test_a_ladder_that_does_not_fit_is_refused_before_any_work(finish, finalists, message):
    with pytest.raises(InputError, match=message):
        ladder(finish, finalists).run("a", inline=True)
    assert not Path("a/results.csv").exists()


@pytest.mark.slow
def test_a_ladder_of_real_trainings_on_ray_gives_each_rows_own_network(convnet, data, weights):
    search = Search(
        convnet(),
        Subnet(data, weights=weights, calibrate=100),
        maximize="accuracy",
        minimize="macs",
        samples=4,
        finish=[Train(data, 1), Train(data, 3)],
        finalists=[8, 2],
    )
    results = search.run("a")
    history = results.history
    assert (counts(results), [row["step"] for row in results.final]) == ([8, 2], [3, 3])
    early = history.part(history.ladder[0])
    assert len({result.arch for result in early.results} - {r["arch"] for r in results.rows}) >= 4
    inputs, targets = next(data.valid.in_order(len(data.valid), torch.device("cpu")))
    for row in (results.final[0], early.rows()[-1]):
        right = results.model(row)(inputs).argmax(1) == targets
        assert int(right.sum()) / len(targets) == row["accuracy"]

import csv
import dataclasses
import random
from pathlib import Path

import numpy as np
import pytest
from ray import tune

from raynas import (
    ASHA,
    DDPG,
    NSGA2,
    Annealing,
    Bayes,
    Grid,
    InputError,
    Optuna,
    Random,
    Reinforce,
    Results,
    Search,
)
from raynas.schedulers.ranking import ranks
from raynas.tracking.reads import project_path, unwatched
from trials import Lookup


def shared(name):
    """A file that all trials share, as its path is absolute."""
    return Path(project_path(str(Path(name).absolute())))


def curve(config):
    for step in range(1, 100):
        with unwatched():  # Or a change to this file would count as a change to the trial.
            if shared("stop").exists() and shared("stop").read_text() == f"{config['x']} {step}":
                shared("stop").unlink()
                raise KeyboardInterrupt
        yield {"loss": config["x"] + 1 / step, "size": config.get("y", 0) - config["x"]}


def ends(results):
    return [(row["x"], row["step"], row["status"]) for row in results.rows]


ORDER = [5, 7, 3, 4, 8, 1, 6, 2, 9, 0]
HALVING = Search(
    {"x": tune.choice(ORDER)}, curve, strategy=Grid(), scheduler=ASHA(9), minimize="loss"
)


def test_the_verdicts_worked_out_on_paper():
    # 4 is second of four at step 1, and so in the best third, but second of three at step 3.
    steps = [9, 1, 9, 3, 1, 9, 1, 9, 1, 9]
    statuses = ["ok" if step == 9 else "pruned" for step in steps]
    assert ends(HALVING.run("a", inline=True)) == list(zip(ORDER, steps, statuses, strict=True))


@pytest.mark.parametrize("stop", ["4 1", "4 2", "6 1", "2 4"])
@pytest.mark.slow
def test_the_rungs_outlast_an_interruption(stop):
    Path("stop").write_text(stop)
    with pytest.raises(KeyboardInterrupt):
        HALVING.run("a", inline=True)
    assert ends(HALVING.run("a", inline=True)) == ends(HALVING.run("b", inline=True))


@pytest.mark.slow
def test_a_cut_at_any_line_of_the_journal_gives_the_same_rows():
    whole = ends(HALVING.run("a", inline=True))
    lines = Path("a/journal.jsonl").read_text().splitlines(keepends=True)
    for count in range(14, len(lines), 3):  # From the first result on.
        Path("a/journal.jsonl").write_text("".join(lines[:count]))
        assert ends(HALVING.run("a", inline=True)) == whole


def test_other_steps_are_refused_and_other_rungs_are_not():
    HALVING.run("a", inline=True)
    dataclasses.replace(HALVING, scheduler=ASHA(9, grace=2)).run("a", inline=True)
    with pytest.raises(InputError, match="the scheduler's steps"):
        dataclasses.replace(HALVING, scheduler=ASHA(27)).run("a", inline=True)


@pytest.mark.slow
def test_a_run_as_a_table_leaves_pruned_rows_out():
    HALVING.run("a", inline=True)
    search = Search(HALVING.space, Lookup("a"), minimize="loss")
    assert {row["x"] for row in search.run("b", inline=True).rows} == {5, 3, 1, 2, 0}


SPACE = {"x": tune.uniform(0, 1), "y": tune.uniform(0, 1)}


@pytest.mark.parametrize("strategy", [Random(), NSGA2(8), Bayes(), Optuna()], ids=repr)
@pytest.mark.slow
def test_with_two_objectives_the_front_holds_finished_trials_of_every_size(strategy):
    search = Search(
        SPACE, curve, strategy=strategy, scheduler=ASHA(9), minimize=["loss", "size"], samples=60
    )
    results = search.run("a", inline=True)
    assert {row["status"] for row in results.rows} == {"ok", "pruned"}
    assert (len(results.rows), {row["step"] for row in results.front}) == (60, {9})
    assert np.ptp([row["x"] for row in results.front]) > 0.5  # Not the lowest losses alone.
    assert Results.load("a").rows == results.rows


@pytest.mark.parametrize("strategy", [Annealing(), Reinforce(), DDPG(), Bayes()], ids=repr)
@pytest.mark.slow
def test_with_one_objective_the_lowest_is_best(strategy):
    search = Search(SPACE, curve, strategy=strategy, scheduler=ASHA(9), minimize="loss", samples=30)
    results = search.run("a", inline=True)
    assert results.best["x"] == min(row["x"] for row in results.rows)


def test_trials_outside_a_limit_do_not_crowd_out_those_within():
    search = dataclasses.replace(HALVING, at_most={"size": -6})
    assert search.run("a", inline=True).best["x"] == 6


def plateau(config):
    """All but one start alike, and the later a trial begins the better it ends."""
    for step in range(1, 10):
        loss = 1 / (1 + config["x"]) if step > config.get("flat", 1) else 1 + (config["x"] == 7)
        yield {"loss": loss, "size": 1}


def tied(minimize="loss", flat=3, scheduler=None, **more):
    space = {"x": tune.randint(0, 20), "flat": flat}
    scheduler = scheduler or ASHA(9)
    return Search(space, plateau, strategy=Grid(), scheduler=scheduler, minimize=minimize, **more)


@pytest.mark.parametrize("minimize", ["loss", ["loss", "size"]], ids=str)
@pytest.mark.slow
def test_a_third_of_tied_trials_go_on_and_a_warning_says_so(minimize, capsys):
    steps = [row["step"] for row in tied(minimize).run("a", inline=True).rows]
    assert 6 <= sum(step > 1 for step in steps) <= 8  # A third of 20, and of those a third.
    assert 2 <= steps.count(9) <= 3
    assert capsys.readouterr().err.count("trials tie on loss at step 1") == 1


def test_the_advice_on_ties_finds_the_best(capsys):
    assert tied(scheduler=ASHA(9, grace=4)).run("a", inline=True).best["x"] == 19
    HALVING.run("b", inline=True)
    assert "tie" not in capsys.readouterr().err


def test_a_warning_says_when_a_cost_alone_decides(capsys):
    tied(["loss", "price"], costs={"price": lambda config: config["x"]}).run("a", inline=True)
    assert "tie on loss at step 1, so ASHA chooses among them by the" in capsys.readouterr().err


@pytest.mark.slow
def test_ties_fall_the_same_way_after_a_cut_of_the_journal():
    whole = ends(tied().run("a", inline=True))
    lines = Path("a/journal.jsonl").read_text().splitlines(keepends=True)
    for count in range(14, len(lines), 7):
        Path("a/journal.jsonl").write_text("".join(lines[:count]))
        assert ends(tied().run("a", inline=True)) == whole


def test_ranks_agree_with_the_definition():
    rng = random.Random(0)
    for _ in range(100):
        width = rng.randint(1, 3)
        standings = [
            (rng.choice([0, 0, 0.5, 1]), *(rng.randint(0, 3) for _ in range(width)))
            for _ in range(rng.randint(1, 12))
        ]
        places = ranks(standings)
        for a, first in zip(standings, places, strict=True):
            for b, second in zip(standings, places, strict=True):
                dominates = a != b and a[0] == b[0] == 0 and all(map(int.__le__, a[1:], b[1:]))
                assert first < second or not (dominates or a[0] < b[0])
                assert first == second or a != b


@pytest.mark.slow
def test_on_published_curves_it_ends_near_the_best_with_a_fifth_of_the_steps(tables):
    with (tables / "taskset-imdb-gru.csv").open() as file:
        rows = list(csv.DictReader(file))[:300]
    curves = [[float(row[f"valid_loss_{step}"]) for step in range(1, 51)] for row in rows]

    def trial(config):
        return ({"loss": loss} for loss in curves[config["row"]])

    space = {"row": tune.randint(0, 300)}
    search = Search(space, trial, strategy=Grid(), scheduler=ASHA(50, grace=2), minimize="loss")
    results = search.run("a", inline=True)
    assert sum(row["step"] for row in results.rows) <= 300 * 50 / 5
    assert sum(losses[-1] < results.best["loss"] for losses in curves) < 6


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: ASHA(0), "steps: 0"),
        (lambda: ASHA(3, grace=4), "grace: 4 is not a whole number from 1 to 3"),
        (lambda: ASHA(3, factor=1), "factor: 1"),
        (lambda: dataclasses.replace(HALVING, scheduler=ASHA), "make one"),
    ],
)
def test_bad_arguments_are_named(make, message):
    with pytest.raises(InputError, match=message):
        make()


def test_a_trial_without_steps_is_refused():
    Path("t.csv").write_text("x,loss\n5,1\n")
    with pytest.raises(InputError, match="Lookup scores in one go"):
        dataclasses.replace(HALVING, trial=Lookup("t.csv")).run("a", inline=True)

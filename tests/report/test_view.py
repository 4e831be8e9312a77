import json
import random
import shlex
import shutil
from pathlib import Path

import numpy as np
import pytest
from ray import tune

from raynas import Grid, InputError, Search, runner
from raynas.report import fronts
from raynas.report.follower import ColumnarHistory, Follower
from raynas.report.importance import importance
from raynas.report.naming import export_options
from raynas.report.view import MOST_POINTS, view
from raynas.trial_result import TrialResult
from trials import Lookup


def shown(written, follower=None):
    return view(written.folder, (follower or Follower(written.folder.journal)).read())


def kinds(view):
    return {point["number"]: point["kind"] for point in view["points"]}


def test_each_status_has_its_place_and_follows_the_latest_limits(written):
    follower = Follower(written.folder.journal)
    written.start()
    for score, cost in [(1, 1), (3, 9), (2, 2), (1, 5)]:
        written.result(score, cost)
    written.result(9, 1, pruned=True, step=1)
    written.result(None)
    assert kinds(shown(written, follower)) == {
        **dict.fromkeys([1, 2, 3], "front"),
        4: "ok",
        5: "pruned",
    }
    written.start(maximize=["score"], minimize=["cost"], at_most={"cost": 6})
    written.add("costs", row=2, metrics={"cost": 1})
    after = shown(written, follower)
    assert kinds(after) == {1: "ok", 2: "infeasible", 3: "front", 4: "ok", 5: "pruned"}
    counts = {"ok": 3, "infeasible": 1, "pruned": 1, "failed": 1, "stale": 0, "outside": 0}
    assert after["counts"] == counts | {"unfinished": 0}
    assert after["failures"][0]["error"] == "score is NaN, infinite or None"


def test_only_new_lines_are_read_and_a_torn_one_waits(written, monkeypatch):
    events, apply = [], ColumnarHistory.apply
    monkeypatch.setattr(
        ColumnarHistory, "apply", lambda self, e: (events.append(e), apply(self, e))
    )
    follower = Follower(written.folder.journal)
    assert shown(written, follower)["goal"] is None
    written.start()
    written.result(1)
    line = json.dumps({"event": "result", "choices": {}, "metrics": {"score": 2, "cost": 1}})
    for part, count in [(line[:20], 1), (line[20:], 2), ("\n", 2), (line + "\n", 3)]:
        written.append(part)
        assert len(follower.read().statuses) == count
    assert len(events) == 4


def test_a_run_that_starts_afresh_or_is_made_again_forgets_the_old(written):
    follower = Follower(written.folder.journal)
    written.start()
    written.add("begin", trial=1, choices={})
    written.add("step", trial=1, step=1, metrics={"score": 1})
    written.result(1, error="broken")
    assert all(shown(written, follower)[key] for key in ("failures", "curves"))
    written.start(afresh=True)
    written.result(2)
    after = shown(written, follower)
    assert (kinds(after), after["failures"], after["curves"]) == ({1: "front"}, [], [])
    shutil.rmtree("run")
    written.start()
    for score in range(30):
        written.result(score)
    assert shown(written, follower) == shown(written)


def trained(written, trial, score, **fields):
    choices = {"x": score}
    written.add("begin", trial=trial, choices=choices)
    written.add("step", trial=trial, step=1, metrics={"score": score})
    schedule = [{"step": 0, "trial": trial, "choices": choices}]
    written.result(score, trial=trial, step=1, schedule=schedule, **fields)


def curves(view):
    return {curve["trial"]: curve["kind"] for curve in view["curves"]}


def test_a_second_try_replaces_the_curve_of_a_failed_trial(written):
    follower = Follower(written.folder.journal)
    written.start()
    trained(written, 1, 1, error="broken")
    assert curves(shown(written, follower)) == {1: "failed"}
    written.start()
    trained(written, 2, 1, replaces=0)
    after = shown(written, follower)
    assert (curves(after), after["failures"]) == ({2: "front"}, [])
    assert after == shown(written)


def test_stale_rows_and_those_outside_the_space_are_drawn_but_never_the_best(written):
    written.start()
    trained(written, 1, 9)
    trained(written, 2, 8, error="broken")
    written.add("stale")
    written.start()
    trained(written, 3, 5)
    trained(written, 4, 1)
    goal = {"maximize": ["score"], "minimize": [], "at_most": {}, "at_least": {"score": 2}}
    written.add("start", goal=goal, in_arch=[], outside=[2])
    after = shown(written)
    assert kinds(after) == {1: "stale", 3: "outside", 4: "infeasible"}
    assert (after["counts"]["stale"], after["counts"]["outside"]) == (2, 1)
    assert curves(after) == {3: "outside", 4: "infeasible"}
    assert [member["trial"] for member in after["population"]["members"]] == [3, 4]
    assert after["population"]["best"] == 4


def test_a_damaged_line_is_named_by_its_number_in_the_file(written):
    follower = Follower(written.folder.journal)
    written.start()
    written.result(1)
    follower.read()
    written.append("nonsense\n")
    written.result(2)
    with pytest.raises(InputError, match="line 3, is damaged"):
        follower.read()


def test_a_long_run_is_thinned_but_keeps_its_front_outliers_and_newest(written):
    rng = random.Random(0)
    pairs = [(rng.random(), rng.random()) for _ in range(3 * MOST_POINTS)]
    pairs[7000], pairs[-1] = (-50, 70), pairs[0]
    written.start()
    events = ({"choices": {}, "metrics": {"score": a, "cost": b}} for a, b in pairs)
    written.append("".join(json.dumps({"event": "result", **event}) + "\n" for event in events))
    drawn = kinds(shown(written))
    front, cheapest = set(), 2
    for row in sorted(range(len(pairs)), key=pairs.__getitem__, reverse=True):
        if pairs[row][1] < cheapest:
            front.add(row + 1)
            cheapest = pairs[row][1]
    assert {number for number, kind in drawn.items() if kind == "front"} == front
    assert {7001, len(pairs)} <= drawn.keys()
    assert MOST_POINTS / 2 < len(drawn) < MOST_POINTS + 100


def test_hypervolume_is_a_share_of_the_true_fronts():
    losses = np.array([[1.0, 1], [0, 1], [5, 5], [1, 0]])
    rows, volumes = fronts.hypervolumes(losses, losses[[1, 3]], losses[[1, 3]])
    assert rows == [0, 1, 2, 3]
    assert volumes == pytest.approx([0.01 / 0.21, 0.11 / 0.21, 0.11 / 0.21, 1])


@pytest.mark.parametrize("objectives", [1, 2, 3, 6])
def test_progress_rises_with_any_number_of_objectives(written, objectives):
    names, rng = [f"m{i}" for i in range(objectives)], random.Random(0)
    written.start(maximize=names)
    for row in range(300):
        metrics = {name: rng.random() if row else -1e9 for name in names}
        written.add("result", choices={}, metrics=metrics, elapsed=row)
    progress = shown(written)["progress"]
    values = progress["values"]
    assert values == sorted(values)
    assert values[1] < values[-1] <= 1
    assert (progress["evaluations"][-1], progress["seconds"][-1]) == (300, 299)


def test_importance_finds_what_matters_and_not_what_merely_goes_with_it():
    rng, rows = random.Random(0), []
    for _ in range(400):
        op = rng.choice("ab")
        row = {"noise": rng.random(), "twin": op if rng.random() < 0.8 else rng.choice("ab")}
        row |= {"op": op, "lr": rng.random(), "constant": 1}
        rows.append(row | ({"nested": rng.choice([1, 2])} if op == "a" else {}))
    losses = np.array([[(r["op"] == "a") + 6 * (r["lr"] - 0.5) ** 2, 7] for r in rows])
    found = {entry["name"]: entry for entry in importance(rows, losses)}
    shares = {name: entry["shares"][0] for name, entry in found.items()}
    assert shares.pop("op") > 0.4 and shares.pop("lr") > 0.3
    assert shares == pytest.approx({"noise": 0, "twin": 0, "nested": 0}, abs=0.01)
    assert found["op"]["best"][0] == "b"
    assert found["op"]["shares"][1] == 0


TABLE = "x,score,cost\n1,1,1\n2,5,2\n3,4,3\n4,9,4\n5,10,50\n"


@pytest.mark.parametrize(
    ("arguments", "front"),
    [
        ({"minimize": "cost"}, [5, 4, 2, 1]),
        ({"minimize": "cost", "at_most": {"cost": 10}}, [4, 2, 1]),
        ({"minimize": "price", "costs": {"price": lambda c: abs(c["x"] - 4)}}, [5, 4]),
        ({}, [5]),
    ],
)
@pytest.mark.slow
def test_a_lookups_report_has_the_true_front(reported, arguments, front):
    Path("table.csv").write_text(TABLE)
    space, trial = {"x": tune.choice([1, 2, 3, 4, 5])}, Lookup("table.csv")
    Search(space, trial, strategy=Grid(), maximize="score", samples=2, **arguments).run(
        "run", inline=True
    )
    report = reported()
    assert [point["label"] for point in report["true_front"]] == [f"x={x}" for x in front]
    assert report["exportable"] == []


def test_an_interrupted_run_has_a_report_and_a_failed_report_fails_no_run(
    reported, monkeypatch, capsys
):
    def trial(config):
        if config["x"] == 3 and not Path("run/report.html").exists():
            raise KeyboardInterrupt
        return {"score": config["x"]}

    search = Search({"x": tune.choice([1, 2, 3])}, trial, strategy=Grid(), maximize="score")
    with pytest.raises(KeyboardInterrupt):
        search.run("run", inline=True)
    assert (reported()["counts"]["ok"], reported()["reason"]) == (2, None)
    monkeypatch.setattr(runner, "write_report", lambda folder: 1 / 0)
    assert search.run("run", inline=True).best["x"] == 3
    assert "warning: report.html was not written: ZeroDivisionError" in capsys.readouterr().err


def test_a_run_does_not_overwrite_a_strangers_report():
    Path("report.html").write_text("mine")
    search = Search({"x": tune.choice([1, 2])}, lambda config: {"score": 1}, maximize="score")
    with pytest.raises(InputError, match=r"would overwrite its report\.html"):
        search.run(".", inline=True)


def test_an_export_command_keeps_its_words_apart():
    choices = {"op": "a", "note": "it's $(x); y", "lr": 1 / 3}
    result = TrialResult({}, arch="-|a~0|", choices=choices)
    words = shlex.split(export_options(result, ["op"]))
    assert words == [f"--arch=-|a~0|,note=it's $(x); y,lr={1 / 3}"]

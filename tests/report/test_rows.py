"""Comparing trials and runs on the page, in headless Chromium."""

import json
import random
import subprocess
import sys
from pathlib import Path

import pytest
from ray import tune
from selenium.webdriver.support.ui import Select, WebDriverWait

from raynas import Grid, Random, Results, Search

pytestmark = pytest.mark.slow

SPACE = {"lr": tune.loguniform(1e-4, 1), "optimizer": tune.choice(["sgd", "adam"])}


def curve(config):
    for step in (1, 2, 3):
        yield {"loss": config["lr"] ** 0.1 * step + (config["optimizer"] == "sgd") * 3}


def searched(run="run", **options):
    options = {"strategy": Random(), "minimize": "loss", "samples": 12} | options
    return Search(SPACE, curve, **options).run(run, inline=True)


def test_any_choice_is_an_axis_and_the_parallel_plot_follows_the_filter(page):
    rows = searched().rows
    page.open()
    Select(page.find("#front-x")).select_by_value("lr")
    Select(page.find("#front-y")).select_by_value("optimizer")
    drawn = [page.traces("front")[name] for name in ("best", "others")]
    pairs = {pair for trace in drawn for pair in zip(trace["x"], trace["y"], strict=True)}
    assert pairs == {(row["lr"], row["optimizer"]) for row in rows}
    assert page.find("#log-x").is_selected()

    count = sum(row["optimizer"] == "adam" for row in rows)
    page.filter("Optimizer = adam", f"{count} of 12")
    bands = [x for name, x in page.traces("parallel").items() if name != "picked"]
    assert sum(band["x"].count(None) for band in bands) == count
    assert page.traces("parallel")["picked"]["y"][::2] == [0, 0]  # The least rate is the best.
    page.filter("rl<1", "There is no column rl")


def test_a_pick_shows_everywhere_and_outlasts_a_reload(page):
    rows = searched().rows

    def assert_picked(number):
        page.wait_for("#picked", f"Row {number}")
        loss = pytest.approx(rows[number - 1]["loss"], rel=1e-5)
        assert page.text("#table tr[aria-current=true] td") == str(number)
        assert page.traces("front")["picked"] == {"name": "picked", "x": [number], "y": [loss]}
        assert page.traces("curves")["picked"]["y"][2] == loss

    page.open()
    *_, second, worst = sorted(range(1, 13), key=lambda number: rows[number - 1]["loss"])
    page.click_at("curves", 3, rows[worst - 1]["loss"])
    assert_picked(worst)
    page.click_at("front", second, rows[second - 1]["loss"])
    assert_picked(second)
    page.click_at("parallel", 2, 1)
    assert_picked(worst)
    number = int(page.cells("row")[2])
    page.find("#table tbody tr:nth-child(4)").click()
    page.browser.refresh()
    assert_picked(number)


def test_the_table_sorts_filters_and_grows_at_100_000_rows(page, written, served):
    rng = random.Random(0)
    rows = [(rng.random(), rng.choice("ab"), rng.random()) for _ in range(100_000)]
    written.start(maximize=["score"])
    events = ({"choices": {"x": x, "kind": k}, "metrics": {"score": s}} for x, k, s in rows)
    written.append("".join(json.dumps({"event": "result", **event}) + "\n" for event in events))
    page.browser.get(served().url)
    page.wait_for("#table .note", "100,000 of 100,000")

    def numbers(places):
        return [f"{place + 1:,}" for place in places]

    best = sorted(range(len(rows)), key=lambda at: -rows[at][2])
    assert page.cells("row")[:30] == numbers(best[:30])
    kept = sorted(
        (at for at in best if rows[at][0] > 0.25 and rows[at][1] == "a"), key=rows.__getitem__
    )
    page.filter("x>0.25 kind=a", f"{len(kept):,} of")
    page.find("#table th:nth-child(4) button").click()
    assert page.cells("row")[:30] == numbers(kept[:30])
    page.script("document.querySelector('#table .rows').scrollTop = 1e9")
    page.wait_for("#table tbody", f"{kept[-1] + 1:,}")
    page.find("#table tbody tr:nth-last-child(2)").click()
    page.wait_for("#picked", f"Row {kept[-1] + 1:,}")
    written.add("result", choices={"x": 2, "kind": "a", "new": "yes"}, metrics={"score": 0})
    page.filter("yes", "1 of 100,001")
    assert page.cells("x") == ["2"]


def test_failures_that_differ_in_numbers_are_one_and_list_their_rows(page):
    def trial(config):
        if config["n"] % 2:
            raise ValueError(f"tried to allocate {config['n'] * 1.5} GiB at {object()}")
        return {"loss": 1 / (config["n"] - 2)}

    Search({"n": tune.randint(0, 16)}, trial, strategy=Grid(), minimize="loss").run(
        "run", inline=True
    )
    page.open()
    assert len(page.browser.find_elements("css selector", "#failures details")) == 2
    assert "Rows 2, 4, 6, 8, 10, 12, 14, 16" in page.text("#failures")
    page.find("#failures summary").click()
    page.find("#failures button").click()
    assert page.cells("n") == list(map(str, range(1, 16, 2)))


def test_an_interruption_among_the_finalists_shows_and_each_has_one_name(page, cli, tmp_path):
    def real(config):
        if config["x"] == 2 and not (tmp_path / "on").exists():
            raise KeyboardInterrupt
        yield {"loss": -config["x"]}

    space = {"x": tune.randint(0, 5)}
    search = Search(space, lambda c: {"loss": c["x"]}, minimize="loss", finish=real, finalists=3)
    with pytest.raises(KeyboardInterrupt):
        search.run("run", inline=True)
    page.open()
    assert page.text("#state") == "Stopped before its finalists were trained"
    assert "not all trained" in cli("show", "run").out
    (tmp_path / "on").touch()
    search.run("run", inline=True)
    page.open()
    assert page.text("#state").startswith("Stopped: every candidate")
    page.click_at("curves", 1, 0)  # The first to be trained is the last of the three.
    page.wait_for("#picked", "Finalist F3: x=0")
    assert page.text("#finalists tr[aria-current=true] td") == "F3"
    assert cli("show", "run").out.split("F3")[1].split()[:2] == ["0", "0"]


def test_on_a_phone_a_swipe_over_a_plot_scrolls_the_page(page):
    searched()
    cdp = page.browser.execute_cdp_cmd
    screen = {"width": 390, "height": 800, "deviceScaleFactor": 1, "mobile": True}
    cdp("Emulation.setDeviceMetricsOverride", screen)
    cdp("Emulation.setTouchEmulationEnabled", {"enabled": True})
    try:
        page.open()
        box = page.find("#front .nsewdrag").rect
        x, y = box["x"] + box["width"] / 2, box["y"] + box["height"] - 20
        for kind, up in [("Start", 0), *(("Move", 20 * step) for step in range(1, 11))]:
            touch = {"type": f"touch{kind}", "touchPoints": [{"x": x, "y": y - up}]}
            cdp("Input.dispatchTouchEvent", touch)
        cdp("Input.dispatchTouchEvent", {"type": "touchEnd", "touchPoints": []})
        WebDriverWait(page.browser, 5).until(lambda _: page.script("return scrollY") > 100)
        assert page.script("return document.documentElement.scrollWidth") == 390
    finally:
        cdp("Emulation.setTouchEmulationEnabled", {"enabled": False})
        cdp("Emulation.clearDeviceMetricsOverride", {})


def test_several_runs_are_compared_and_each_can_be_opened(page, served):
    first, second = searched("a", samples=4), searched("<b>", seed=1)
    page.browser.get(served("a", others=["<b>"]).url)
    page.wait_for("#table .note", "4 of 4")
    ends = {name: trace["y"][-2] for name, trace in page.traces("runs-progress").items()}
    assert ends == {"a": first.best["loss"], "&#60;b&#62;": second.best["loss"]}
    page.find("#runs tr:nth-child(3)").click()
    page.wait_for("#table .note", "12 of 12")
    assert page.text("#name") == "<b>"


OUT_OF_ORDER = """
    import os, time
    from ray import tune
    from raynas import Grid, Search

    def trial(config):
        yield dict(loss=config["x"])
        while config["x"] == 0 and not os.path.exists({gate!r}):
            time.sleep(0.05)
        yield dict(loss=config["x"] + 0.5)

    space = dict(x=tune.choice([0, 1, 2]))
    search = Search(space, trial, strategy=Grid(), minimize="loss", workers=2)
"""


def test_a_picked_curve_becomes_its_row_when_two_workers_end_out_of_order(
    page, served, write, tmp_path, cli
):
    write(OUT_OF_ORDER.format(gate=str(tmp_path / "gate")))
    command = [sys.executable, "-m", "raynas", "search", "config.py", "--out", "run"]
    with subprocess.Popen(command, stderr=subprocess.DEVNULL) as search:
        try:
            page.browser.get(served().url)
            page.wait_for("#table .note", "2 of 2")
            page.wait_for("#curves", "unfinished")
            page.click_at("curves", 1, 0)
            page.wait_for("#picked", "Unfinished, at step 1: x=0")
        finally:
            Path(tmp_path, "gate").touch()
    assert search.returncode == 0
    page.wait_for("#picked", "Row 3, on the front")
    assert page.traces("curves")["picked"]["y"] == [0, 0.5, None]
    assert dict(zip(page.cells("row"), page.cells("x"), strict=True)) == {
        "1": "1",
        "2": "2",
        "3": "0",
    }
    assert Results.load("run").rows[2]["x"] == 0
    assert cli("show", "run").out.splitlines()[2].split() == ["3", "0.5000", "0"]

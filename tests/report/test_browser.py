"""The page in headless Chromium."""

import json
import shlex
import time
from pathlib import Path

import numpy as np
import pytest
from ray import tune
from selenium.webdriver import ActionChains
from selenium.webdriver.support.ui import Select

from raynas import ASHA, PBT, Grid, Random, Results, Search
from trials import Lookup, Proxy

pytestmark = pytest.mark.slow


def test_the_live_page_follows_a_run_from_before_its_start_to_the_servers_end(
    page, written, served
):
    server = served()
    page.browser.get(server.url)
    page.wait_for("#state", "Waiting for the run to start")
    written.start()
    written.result(1, 1)
    written.result(5, 7)
    page.wait_for("#picked", "x=5")
    x_range = "return document.querySelector('#front .plot').layout.xaxis.range"
    drag = ActionChains(page.browser).click_and_hold(page.find("#front .nsewdrag"))
    drag.move_by_offset(60, 60).move_by_offset(60, 60).release().perform()
    zoom = page.script(x_range)
    assert 1 < zoom[0] < zoom[1] < 7
    written.result(6, 2)
    written.result(0, error="ValueError: too wide")
    page.wait_for("#failures", "ValueError: too wide")
    assert [page.traces("front")[name]["x"] for name in ("front", "dominated")] == [[2, 1], [7]]
    assert page.script(x_range) == zoom

    now = time.time()
    workers = [{"name": "worker 1", "node": "head", "doing": "<b>x=3", "since": now - 600}]
    said = {"phase": "Searching", "progress": "4/9", "waiting": "2 of 8", "workers": workers}
    written.folder.activity.write_text(json.dumps({"time": now + 600, **said}))
    page.wait_for("#workers", "worker 1head10 min<b>x=3")
    assert (page.text("#state"), page.text("#alert")) == ("Searching: 4/9", "2 of 8")
    written.folder.activity.write_text(json.dumps({"time": now - 600, **said}))
    page.wait_for("#state", "No sign of the search for 10 min")
    assert not page.find("#workers").is_displayed()
    server.shutdown()
    server.server_close()
    page.wait_for("#alert", "does not answer")


def test_names_values_and_errors_stay_text(page):
    metric, choice = "<i>s</i>&lt;%{x}", "<u>c</u>"
    values = ["</script><script>window.ran=1</script>", "=1+1", "<!--<a href='x'>"]
    error = "<img src=x onerror='window.ran=1'>"

    def trial(config):
        if config["n"] == 0:
            raise ValueError(error)
        yield {metric: config["n"] - values.index(config[choice]) / 4, "constructor": 1}

    space = {choice: tune.choice(values), "n": tune.choice(range(6))}
    Search(space, trial, strategy=Grid(), maximize=metric, at_most={metric: 9}).run(
        "run", inline=True
    )
    page.open()
    page.point_at("front").perform()
    page.wait_for("#front .hovertext", f"{choice}={values[0]}")
    assert f"{metric}: 5" in page.text("#front .hovertext")
    assert page.text("#front .ytitle") == page.text("#curves .ytitle") == metric
    assert f"{metric} ≤ 9" in page.text("#front .plot")
    assert choice in page.text("#importance .plot")
    assert all(value in page.text("#table") for value in values)
    assert error in page.text("#failures")
    assert page.script("return window.ran") is None
    assert not page.script("return document.querySelectorAll('main :is(img, u, i, a[*|href])')")


CONFIG = """
    import runpy
    from ray import tune
    from raynas import Random, Search
    from trials import Train, digits

    search = Search(
        runpy.run_path({example!r})["convnet"]() | dict(lr=tune.loguniform(0.01, 0.1)),
        Train(digits(), epochs=2),
        strategy=Random(),
        maximize="accuracy",
        minimize="macs",
        samples=6,
        finish=Train(digits(), epochs=3),
        finalists=1,
    )
"""


def test_a_click_gives_a_command_that_exports_that_network(page, cli, write):
    config = write(CONFIG.format(example=str(Path(__file__).parents[2] / "examples/digits.py")))
    assert cli("search", config, "--inline", "--out", "my run").status == 0
    results = Results.load("my run")
    page.open("my run")
    assert page.traces("curves")["finalists"]["x"] == [1, 2, 3, None]
    page.find("#finalists tr[tabindex]").click()
    assert "Finalist F1" in page.text("#picked") and "test_accuracy" in page.text("#finalists")
    cheapest = results.front[-1]
    assert cheapest["arch"] != results.final[0]["arch"]
    page.point_at("front", -1).pause(0.3).click().perform()
    page.wait_for("#picked", cheapest["arch"])
    gone = next(row for row in results.rows if row not in results.front)
    page.script(f"pick({{row: {results.rows.index(gone) + 1}}})")
    assert "no weights" in page.text("#picked") and page.text(".command") is None
    Path("my run").rename("it's moved")
    page.open("it's moved")
    page.point_at("front", -1).pause(0.3).click().perform()
    page.wait_for("#picked", cheapest["arch"])
    assert f"--row {results.rows.index(cheapest) + 1} " in page.text(".command code")
    program, *arguments = shlex.split(page.text(".command code"))
    assert program == "raynas"
    done = cli(*arguments[:-1], "model.pt")
    assert done.status == 0 and cheapest["arch"] in done.out


def test_a_lookup_of_three_objectives_has_the_true_front_and_a_choice_of_axes(page):
    Path("table.csv").write_text("x,a,b,c\n1,1,2,3\n2,2,3,1\n3,3,1,2\n4,0,0,0\n")
    space, trial = {"x": tune.choice([1, 2, 3, 4])}, Lookup("table.csv")
    Search(space, trial, strategy=Grid(), maximize=["a", "b", "c"], samples=2).run(
        "run", inline=True
    )
    page.open()
    assert page.script("return performance.getEntriesByType('resource')") == []
    assert page.traces("front")["true front"]["x"] == [1, 3, 2]
    assert page.text("#front .cbtitle") == "c"
    Select(page.find("#front-x")).select_by_value("c")
    assert page.traces("front")["front"]["x"] == [1, 3]
    assert page.text("#front .cbtitle") == "b"
    page.point_at("front", 1).pause(0.3).click().perform()
    page.wait_for("#picked", "Row 1, on the front: x=1")
    assert page.text(".command") is None


class Climb:
    def __init__(self, config):
        self.config, self.total = config, 0.0

    def step(self):
        self.total += self.config["pace"]
        return {"score": self.total}

    def state_dict(self):
        return {"total": self.total}

    def load_state_dict(self, state):
        self.total = state["total"]


SPACE = {"pace": tune.uniform(0.1, 1)}


def test_pbt_has_its_lineage_and_schedule_at_its_end_and_before(page, served):
    results = Search(SPACE, Climb, scheduler=PBT(4, 12), maximize="score").run("run", inline=True)
    schedule = results.schedule(results.best)
    lines = Path("run/journal.jsonl").read_text().splitlines(keepends=True)
    copies = [copy for line in lines for copy in json.loads(line).get("copies", ())]
    page.open()
    best = page.traces("schedule")["the best's weights"]
    assert len(schedule) > 1
    assert best["y"][:-2] == [change["pace"] for change in schedule]
    paces = [next(c for c in schedule[::-1] if c["step"] <= at)["pace"] for at in range(12)]
    assert page.traces("curves")["picked"]["y"][:-1] == pytest.approx(np.cumsum(paces), rel=1e-5)
    assert page.traces("lineage")["copies"]["y"][1::3] == [copy["trial"] for copy in copies]
    assert page.traces("lineage")["the best's weights"]["y"][0] == schedule[0]["trial"]

    Path("run/journal.jsonl").write_text("".join(lines[: len(lines) // 2]))
    page.browser.get(served().url)
    page.wait_for("#lineage", "the best's weights")
    assert page.traces("curves")["unfinished"]["x"].count(None) == 4


def test_asha_has_a_curve_for_each_trial_to_where_it_was_pruned(page):
    search = Search(SPACE, Climb, strategy=Random(), scheduler=ASHA(9), maximize="score", samples=9)
    pruned = [row for row in search.run("run", inline=True).rows if row["status"] == "pruned"]
    page.open()
    steps = page.traces("curves")["pruned"]["x"]
    assert len(steps) - steps.count(None) == sum(row["step"] for row in pruned) > 0
    assert page.traces("front")["pruned"]["y"] == [row["score"] for row in pruned]
    assert not page.find("#lineage").is_displayed()


def test_a_row_that_lost_as_a_finalist_is_not_the_best(page):
    def cheap(config):
        return {"score": 100 + config["x"]}

    def real(config):
        return {"score": 20 - config["x"]}

    space = {"x": tune.randint(0, 10)}
    Search(space, cheap, maximize="score", finish=real).run("run", inline=True)
    page.open()
    assert all(words in page.text("#audit") for words in ("did not agree", "finalists=20"))
    assert all(words in page.text("#picked") for words in ("Finalist F1", "x=5"))


def test_the_report_shows_the_audit_or_that_none_was_made(page, cli, write, data, convnet):
    search = Search(convnet(), Proxy(data, "snip"), strategy=Random(), maximize="snip", samples=9)
    rows = search.run("run", inline=True).rows
    page.open()
    assert "No audit was made" in page.text("#audit")
    write("\n".join(["arch;<b>", *(f"{row['arch']};{row['snip']}" for row in rows)]), "true.csv")
    write((Path(__file__).parents[2] / "examples/digits.py").read_text(), "digits.py")
    write("""
        from digits import convnet
        from raynas import Search
        from trials import Proxy, digits
        search = Search(convnet(), Proxy(digits(), "snip"), maximize="snip")
    """)
    done = cli("audit", "run", "--table", "true.csv", "--column", "<b>", "--config", "config.py")
    assert done.status == 0, done.err
    page.open()
    assert all(words in page.text("#audit") for words in ("Verdict:", "1.00", "against <b> of"))
    Select(page.find("#audited-x")).select_by_value("macs")
    (trace,) = page.traces("audited").values()
    assert sorted(trace["x"]) == sorted(row["macs"] for row in rows)

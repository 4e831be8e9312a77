import json
import threading
from pathlib import Path

import pytest
from selenium.webdriver import ActionChains
from selenium.webdriver.support.ui import WebDriverWait

from raynas.report.server import Server
from raynas.storage.directory import RunDirectory


class Written:
    """A run directory whose journal the test writes, line by line."""

    def __init__(self, name):
        self.folder = RunDirectory(name)

    def add(self, event, **fields):
        self.append(json.dumps({"event": event, **fields}) + "\n")

    def append(self, text):
        self.folder.path.mkdir(exist_ok=True)
        about = {"format": 1, "seed": 0, "fingerprint": {}, "config": None}
        (self.folder.path / "run.json").write_text(json.dumps(about))
        with self.folder.journal.open("a") as file:
            file.write(text)

    def start(self, afresh=False, **goal):
        goal = goal or {"maximize": ["score"], "minimize": ["cost"]}
        goal = {"maximize": [], "minimize": [], "at_most": {}, "at_least": {}} | goal
        self.add("start", time=0, goal=goal, in_arch=[], afresh=afresh)

    def result(self, score, cost=1, **fields):
        metrics = {"score": score, "cost": cost}
        self.add("result", **{"choices": {"x": score}, "metrics": metrics} | fields)


@pytest.fixture
def written():
    return Written("run")


@pytest.fixture
def served():
    servers = []

    def served(run="run", host="127.0.0.1", others=()):
        servers.append(server := Server(list(map(RunDirectory, [run, *others])), host, 0))
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        return server

    yield served
    for server in servers:
        server.shutdown()
        server.server_close()


@pytest.fixture
def reported():
    """The data inside a run's report."""

    def reported(run="run"):
        text = Path(run, "report.html").read_text()
        return json.loads(text.split('type="application/json">', 1)[1].split("</script>", 1)[0])

    return reported


@pytest.fixture(scope="session")
def browser(chromium):
    from selenium import webdriver

    options = webdriver.ChromeOptions()
    options.binary_location, driver = chromium
    for flag in ("headless", "no-sandbox", "disable-gpu", "disable-dev-shm-usage"):
        options.add_argument(f"--{flag}")
    options.add_argument("--window-size=1300,1500")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("SE_OFFLINE", "true")
        patch.setenv("SE_AVOID_STATS", "true")
        with webdriver.Chrome(options, webdriver.ChromeService(driver)) as browser:
            yield browser


class Page:
    def __init__(self, browser):
        self.browser, self.script = browser, browser.execute_script

    def open(self, run="run"):
        self.browser.get(Path(run, "report.html").absolute().as_uri())

    def find(self, selector):
        return self.browser.find_element("css selector", selector)

    def text(self, selector):
        return self.script("return document.querySelector(arguments[0])?.textContent", selector)

    def wait_for(self, selector, text):
        WebDriverWait(self.browser, 60, 0.05).until(
            lambda _: text in (self.text(selector) or ""), f"{selector} lacks {text}"
        )

    def traces(self, section):
        data = f"document.querySelector('#{section} .plot').data"
        traces = self.script(f"return {data}.map(({{name, x, y}}) => ({{name, x, y}}))")
        return {trace["name"]: trace for trace in reversed(traces)}

    def cells(self, column):
        """Those of the table of all rows that are drawn."""
        rows = "[...document.querySelectorAll('#table tr:not([style])')]"
        head, *body = self.script(f"return {rows}.map(r => [...r.cells].map(c => c.textContent))")
        return [row[head.index(column)] for row in body]

    def filter(self, text, count):
        self.find("#filter").clear()
        self.find("#filter").send_keys(text)
        self.wait_for("#table .note", count)

    def click_at(self, section, x, y):
        """At those values of a plot's axes."""
        area = self.find(f"#{section} .plot")
        left, top = self.script(
            """const [area, x, y] = arguments, {xaxis, yaxis} = area._fullLayout;
            area.scrollIntoView({block: "center"});
            return [xaxis._offset + xaxis.d2p(x) - area.clientWidth / 2,
                    yaxis._offset + yaxis.d2p(y) - area.clientHeight / 2]""",
            area,
            x,
            y,
        )
        moves = ActionChains(self.browser, duration=0)
        moves.move_to_element_with_offset(area, left, top).pause(0.4).click().perform()

    def point_at(self, kind, place=0):
        dots = self.browser.find_elements("css selector", f"#front .trace{kind} .point")
        return ActionChains(self.browser, duration=0).move_to_element(dots[place])


@pytest.fixture
def page(browser):
    browser.get_log("browser")
    yield Page(browser)
    log = browser.get_log("browser")
    browser.get("about:blank")
    assert not [entry for entry in log if entry["source"] != "network"]

import json
import threading
from pathlib import Path

import pytest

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

    def served(run="run", host="127.0.0.1"):
        servers.append(server := Server(RunDirectory(run), host, 0))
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

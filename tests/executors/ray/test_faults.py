"""The command as its own process, with a private Ray, and the things that happen to processes."""

import ipaddress
import os
import re
import resource
import shutil
import signal
import subprocess
import sys
import time
from collections import Counter
from pathlib import Path

import psutil
import pytest

from raynas import Results

pytestmark = pytest.mark.slow

CONFIG = """
import time
from pathlib import Path
from ray import tune
from raynas import Search

HERE = Path(__file__).parent

def trial(config):
    with open(HERE / "calls", "a") as calls:
        print(config["x"], file=calls)
    while (HERE / "hold").exists() and len((HERE / "calls").read_text().split()) > 16:
        time.sleep(0.1)
    return {"score": config["x"]}

search = Search({"x": tune.randint(0, 1000)}, trial, maximize="score", samples=40, workers=2)
"""
COMMAND = [sys.executable, "-m", "raynas", "search", "config.py"]
PIPES = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}


def wait_for(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def recorded():
    return Results.load("runs/config").rows if Path("runs/config/run.json").exists() else []


def alive(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


@pytest.fixture
def held(write):
    """A search whose workers are stuck in trials, some way in."""
    write(CONFIG), write("", "hold")
    with subprocess.Popen(COMMAND, start_new_session=True, **PIPES) as driver:
        wait_for(lambda: Path("calls").exists() and len(Path("calls").read_text().split()) > 16)
        wait_for(recorded)
        yield driver
        driver.kill()


@pytest.mark.parametrize(
    "fault",
    [signal.SIGKILL, signal.SIGINT, pytest.param(signal.SIGTERM, marks=pytest.mark.long)],
    ids=lambda s: s.name,
)
def test_a_stopped_driver_leaves_no_process_and_loses_no_result(held, fault):
    family = psutil.Process(held.pid).children(recursive=True)
    assert len(family) > 4
    (os.killpg if fault == signal.SIGINT else os.kill)(held.pid, fault)  # As a terminal does.
    out, err = held.communicate(timeout=60)
    wait_for(lambda: not any(map(alive, family)), seconds=10)
    if fault == signal.SIGINT:
        assert (held.returncode, out) == (130, "")
        assert "interrupted" in err
        assert "Traceback" not in err
    assert held.returncode != 0
    before = recorded()
    Path("hold").unlink()
    subprocess.run(COMMAND + ["--inline"] * (fault != signal.SIGKILL), check=True, **PIPES)
    rows, calls = recorded(), Counter(map(int, Path("calls").read_text().split()))
    assert rows[: len(before)] == before
    assert len(rows) == len({row["x"] for row in rows}) == 40
    assert all(calls[row["x"]] == 1 for row in before)


STEPWISE = """
import time
from pathlib import Path
from ray import tune
from raynas import ASHA, PBT, Grid, Search

HERE = Path(__file__).parent

class Sum:
    def __init__(self, config):
        self.x, self.total, self.count = config["x"], 0, 0

    def step(self):
        while (HERE / "hold").exists() and self.count == 4:
            (HERE / "held").touch()
            time.sleep(0.1)
        self.total, self.count = self.total + self.x, self.count + 1
        return {"score": self.total, "count": self.count}

    def state_dict(self):
        return self.total, self.count

    def load_state_dict(self, state):
        self.total, self.count = state

space = {"x": tune.choice([3, 1, 4, 2, 9, 6, 5, 8])}
search = Search(space, Sum, maximize="score", workers=1, %s)
"""


@pytest.mark.parametrize("way", ["scheduler=ASHA(9), strategy=Grid()", "scheduler=PBT(4, 9)"])
def test_a_scheduler_goes_on_after_a_kill_as_if_there_had_been_none(write, cli, way):
    write(STEPWISE % way), write("", "hold")
    with subprocess.Popen(COMMAND, **PIPES) as driver:
        wait_for(Path("held").exists)
        driver.kill()
    Path("hold").unlink()
    resumed = cli("search", "config.py", "--inline")
    assert "unfinished trials" in resumed.err
    cli("search", "config.py", "--inline", "--out", "whole")
    ends = [
        sorted((row["x"], row["score"], row["count"], row["status"]) for row in rows)
        for rows in (recorded(), Results.load("whole").rows)
    ]
    assert ends[0] == ends[1]


def test_a_running_search_listens_on_loopback_only_and_keeps_others_out(held):
    driver = psutil.Process(held.pid)
    sockets = [s for p in [driver, *driver.children(recursive=True)] for s in p.net_connections()]
    listening = [s.laddr.ip for s in sockets if s.status == psutil.CONN_LISTEN]
    assert listening
    assert all(map(is_loopback, listening)), listening
    second = subprocess.run(COMMAND, **PIPES)
    assert (second.returncode, "another search is running" in second.stderr) == (2, True)
    Path("hold").unlink()
    _, err = held.communicate(timeout=60)
    assert held.returncode == 0
    assert [
        line.split()[0].rstrip(":") for line in err.splitlines() if "Searching:" not in line
    ] == [
        "To",
        "Searching",
        "Stopped",
    ]


def is_loopback(text):
    address = ipaddress.ip_address(text)
    return (getattr(address, "ipv4_mapped", None) or address).is_loopback


@pytest.mark.skipif(not shutil.which("strace"), reason="strace is not installed")
def test_a_search_contacts_nothing_outside_and_leaves_home_alone(write):
    if set(psutil.net_if_addrs()) != {"lo"}:
        pytest.skip("it needs a network with loopback alone, so that a failure sends nothing")
    write(CONFIG)
    home = Path("home").resolve()
    home.mkdir()
    bare = {k: v for k, v in os.environ.items() if not k.startswith("RAY_")} | {"HOME": str(home)}
    trace = ["strace", "-f", "--seccomp-bpf", "-o", "trace", "-e", "trace=connect,bind,sendto"]
    subprocess.run([*trace, *COMMAND], env=bare, check=True, **PIPES)
    addresses = set(re.findall(r'(?:inet_addr\(|AF_INET6, )"([^"]+)"', Path("trace").read_text()))
    assert addresses
    assert all(map(is_loopback, addresses)), addresses
    assert not list(home.iterdir())


def test_a_full_disk_loses_nothing(write):
    def small_disk():
        resource.setrlimit(resource.RLIMIT_FSIZE, (3000, 3000))

    write(CONFIG)
    full = subprocess.run([*COMMAND, "--inline"], preexec_fn=small_disk, **PIPES)
    before = recorded()
    assert (full.returncode, 0 < len(before) < 40) == (1, True)
    assert f"The {len(before)} results so far are safe" in full.stderr
    assert "Traceback" not in full.stderr
    subprocess.run([*COMMAND, "--inline"], check=True, **PIPES)
    assert (len(recorded()), recorded()[: len(before)]) == (40, before)


def test_a_script_can_search_twice(write):
    second = """
later = tune.with_parameters(lambda config, y: {"score": y}, y=1)
first = search.run()
second = Search(search.space, later, maximize="score", samples=40).run("b")
print([len(first.rows), len(second.front)])
"""
    script = write(CONFIG + second, "mine.py")
    assert subprocess.run([sys.executable, script], check=True, **PIPES).stdout == "[40, 40]\n"
    assert Path("runs/mine/journal.jsonl").exists()

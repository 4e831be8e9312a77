import contextlib
import csv
import multiprocessing
import os
import pty
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest
from ray import tune

from raynas import Grid, Search
from raynas.system.signals import interruptible

pytestmark = pytest.mark.slow

CONFIG = """
import subprocess, time
from pathlib import Path
from ray import tune
from raynas import Grid, Search

def trial(config):
    child = subprocess.Popen(["sleep", "30"])
    child.terminate()
    assert child.wait() == -15
    if config["x"] == 2:
        Path({held!r}).touch()
        time.sleep(600)
    time.sleep(0.3)
    return {{"score": config["x"]}}

search = Search({{"x": tune.randint(0, 9)}}, trial, strategy=Grid(), maximize="score", workers=1)
"""
COMMAND = [sys.executable, "-m", "raynas", "search", "config.py"]


def scores(run):
    assert Path(run, "report.html").exists()
    with Path(run, "results.csv").open() as file:
        return [row["score"] for row in csv.DictReader(file)]


def signalling(number):
    def trial(config):
        if config["x"] == 2:
            signal.raise_signal(number)
        return {"score": config["x"]}

    return Search({"x": tune.randint(0, 4)}, trial, strategy=Grid(), maximize="score")


@contextlib.contextmanager
def handled(number, handler):
    before = signal.signal(number, handler)
    try:
        yield handler
    finally:
        signal.signal(number, before)


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGHUP], ids=lambda s: s.name)
def test_run_is_interrupted_and_gives_the_programs_handler_back(number):
    with handled(number, lambda *_: None) as own, handled(signal.SIGINT, signal.SIG_IGN):
        with pytest.raises(KeyboardInterrupt):
            signalling(number).run("a", inline=True)
        assert signal.getsignal(number) is own
    assert scores("a") == ["0", "1"]


def test_under_nohup_a_hangup_changes_nothing():
    with handled(signal.SIGHUP, signal.SIG_IGN):
        assert len(signalling(signal.SIGHUP).run("a", inline=True).rows) == 4


def test_a_second_signal_does_not_interrupt_the_clearing_up():
    interruptions = 0
    with interruptible():
        for _ in range(2):
            try:
                signal.raise_signal(signal.SIGTERM)
            except KeyboardInterrupt:
                interruptions += 1
    assert interruptions == 1


def test_a_forked_child_dies_of_sigterm_as_usual():
    with handled(signal.SIGTERM, signal.SIG_DFL), interruptible():
        fork = multiprocessing.get_context("fork")
        child = fork.Process(target=signal.raise_signal, args=[signal.SIGTERM])
        child.start()
        child.join()
    assert child.exitcode == -signal.SIGTERM


def test_a_search_runs_off_the_main_thread():
    search = Search({"x": tune.randint(0, 2)}, lambda config: {"y": 1}, maximize="y")
    with ThreadPoolExecutor() as pool:
        assert len(pool.submit(search.run, "a", inline=True).result().rows) == 2


def wait_for(condition, seconds=180):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def is_alive(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.status() != psutil.STATUS_ZOMBIE
    return False


@pytest.fixture
def start(write):
    write(CONFIG.format(held=str(Path("held").absolute())))
    with contextlib.ExitStack() as stack:

        def start(*flags, **options):
            options = {"stderr": subprocess.PIPE, "start_new_session": True} | options
            driver = stack.enter_context(subprocess.Popen([*COMMAND, *flags], text=True, **options))
            stack.callback(driver.kill)
            return driver

        yield start


@pytest.mark.parametrize("whom", ["group", "every process", "driver, as Ray starts"])
def test_sigterm_ends_a_search_on_ray_as_ctrl_c_does(start, whom):
    driver = start()
    process, is_early = psutil.Process(driver.pid), whom.endswith("starts")
    if is_early:
        wait_for(lambda: len(process.children()) > 1)
    else:
        wait_for(Path("held").exists)
        wait_for(lambda: Path("runs/config/journal.jsonl").read_text().count('"result"') == 2)
    family = process.children(recursive=True)
    (os.killpg if whom == "group" else os.kill)(driver.pid, signal.SIGTERM)
    if whom == "every process":  # As Slurm and systemd do.
        for member in family:
            with contextlib.suppress(psutil.NoSuchProcess):
                member.terminate()
    err = driver.communicate(timeout=50)[1]
    assert (driver.returncode, "Traceback" in err, "*** SIG" in err) == (130, False, False), err
    assert err.splitlines()[-1].startswith("raynas: interrupted")
    assert scores("runs/config") == ([] if is_early else ["0", "1"])
    wait_for(lambda: not any(map(is_alive, family)), seconds=10)


def test_a_terminal_that_closes_ends_the_search_with_its_tables(start):
    terminal, inner = pty.openpty()
    streams = dict.fromkeys(("stdin", "stdout", "stderr"), inner)
    with handled(signal.SIGHUP, signal.SIG_DFL):
        driver = start("--inline", **streams)
    wait_for(Path("held").exists)
    os.close(inner), os.close(terminal)
    driver.send_signal(signal.SIGHUP)
    assert (driver.wait(60), scores("runs/config")) == (130, ["0", "1"])

"""The live page in headless Chromium: how soon it opens and shows a result, and what it costs.

It needs `chromium` and `chromedriver` on the path.
"""

import argparse
import contextlib
import json
import os
import random
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import psutil
from ray import tune
from selenium import webdriver

from raynas import Random, Search
from raynas.report.page import write_report
from raynas.storage import journal
from raynas.storage.directory import RunDirectory

SPACE = {f"x{i}": tune.choice(range(10)) for i in range(8)}
# It ends after the frame that has that count is painted. The count and the plots change together.
SHOWN = """
const [count, done] = arguments;
const isShown = () => document.querySelector("dd")?.textContent === count;
const paint = () => requestAnimationFrame(() => setTimeout(done));
const check = () => (isShown() ? paint() : setTimeout(check, 20));
check();
"""


def trial(config):
    cost = 1 + sum(value * 1.7**place for place, value in enumerate(config.values()))
    return {"score": 1 - cost**-0.5 - abs(random.gauss(0, 0.02)), "cost": cost}


def training(config):
    """A fixed amount of work, of some hundredths of a second."""
    sum(range(2_000_000))
    return trial(config)


def search(run, samples, function=trial):
    """Candidates a second."""
    Search(
        SPACE, function, strategy=Random(), maximize="score", minimize="cost", samples=samples
    ).run(run, inline=True)
    return samples / journal.read(run / "journal.jsonl")[0].elapsed


def chromium():
    os.environ.update(SE_OFFLINE="true", SE_AVOID_STATS="true")
    options = webdriver.ChromeOptions()
    options.binary_location, driver = shutil.which("chromium"), shutil.which("chromedriver")
    for flag in ("headless", "no-sandbox", "disable-gpu", "disable-dev-shm-usage"):
        options.add_argument(f"--{flag}")
    options.add_argument("--window-size=1400,1000")
    return webdriver.Chrome(options, webdriver.ChromeService(driver))


@contextlib.contextmanager
def watching(browser, run):
    command = [sys.executable, "-m", "raynas", "watch", str(run), "--port", "0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as server:
        try:
            browser.get(server.stdout.readline().decode())
            yield
            browser.get("about:blank")
        finally:
            server.terminate()


def used():
    """CPU seconds so far of the server and of the browser, which a busy machine changes little."""
    seconds = [0.0, 0.0]
    for child in psutil.Process().children(recursive=True):
        with contextlib.suppress(psutil.Error):
            seconds["watch" not in child.cmdline()] += sum(child.cpu_times()[:4])
    return np.array(seconds)


def delays(browser, run, rows):
    """Seconds from the command to the drawn page, and from each new line to its drawing."""
    before, started, waits = used(), time.perf_counter(), []
    with watching(browser, run):
        browser.execute_async_script(SHOWN, f"{rows:,}")
        opened, work = time.perf_counter() - started, used() - before
        for more in range(1, 11):
            time.sleep(random.random())
            config = {name: random.randrange(10) for name in SPACE}
            result = {"event": "result", "choices": config, "metrics": trial(config)}
            with (run / "journal.jsonl").open("a") as file:
                file.write(json.dumps(result) + "\n")
            started = time.perf_counter()
            browser.execute_async_script(SHOWN, f"{rows + more:,}")
            waits.append(time.perf_counter() - started)
    return opened, work, waits


def measure_page(browser, run, rows):
    search(run, rows)
    started = time.perf_counter()
    write_report(RunDirectory(run))
    written, report = time.perf_counter(), run / "report.html"
    browser.get(report.as_uri())
    browser.execute_async_script(SHOWN, f"{rows:,}")
    print(
        f"{rows:,} rows: report.html ({report.stat().st_size / 1e6:.1f} MB) is written in "
        f"{written - started:.2f} s and opens in {time.perf_counter() - written:.1f} s"
    )
    browser.get("about:blank")
    opened, work, waits = delays(browser, run, rows)
    print(
        f"{rows:,} rows: the live page is drawn {opened:.1f} s after the command, and a new result "
        f"after {statistics.median(waits):.2f} s (the slowest of {len(waits)}: {max(waits):.2f} s)"
    )
    print(
        "  Opening took {:.1f} CPU seconds of the server, and {:.1f} of the browser".format(*work)
    )


def measure_search(browser, folder, function, samples, repeats):
    alone, watched, cores = [], [], []
    for repeat in range(repeats):
        alone.append(search(folder / f"alone{repeat}", samples, function))
        with watching(browser, folder / f"watched{repeat}"):
            before, started = used(), time.perf_counter()
            watched.append(search(folder / f"watched{repeat}", samples, function))
            cores.append((used() - before) / (time.perf_counter() - started))
    rates = [f"{min(rates):,.1f} to {max(rates):,.1f}" for rates in (alone, watched)]
    ratio = statistics.median(watched) / statistics.median(alone)
    print(f"Candidates a second: {rates[0]} alone, {rates[1]} watched; medians' ratio {ratio:.2f}")
    print("  The server took {:.2f} of a core, and the browser {:.2f}".format(*np.median(cores, 0)))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, nargs="*", default=[200, 100_000])
    parser.add_argument("--repeats", type=int, default=3, help="of the search, alone and watched")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as name, chromium() as browser:
        for rows in arguments.rows:
            measure_page(browser, Path(name, str(rows)), rows)
        if arguments.repeats:
            for function, samples in [(training, 200), (trial, 50_000)]:
                folder = Path(name, function.__name__)
                measure_search(browser, folder, function, samples, arguments.repeats)


if __name__ == "__main__":
    main()

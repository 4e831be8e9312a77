"""Whole commands, start-up included: their time, and their longest silence on a terminal.

`--before` is another checkout, which is timed in turns with this one.
"""

import argparse
import contextlib
import itertools
import os
import pty
import re
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

ROOT = Path(__file__).parent.parent
IMPORTS = "from ray import tune\n"
FREE = f"""{IMPORTS}from raynas import Search
def trial(config):
    return {{"loss": (config["x"] - 0.3) ** 2 + config["y"]}}
space = {{"x": tune.uniform(0, 1), "y": tune.uniform(0, 1)}}
search = Search(space, trial, minimize="loss", samples=20)
"""
OPTUNA = """import optuna
optuna.create_study().optimize(lambda t: (t.suggest_float("x", 0, 1) - 0.3) ** 2, 20)
"""
BUSY = "The demo's super-net beside a busy process"
COMMANDS = {
    "`raynas --help`": "-m raynas --help",
    "Twenty free trials on Ray": "-m raynas search free.py",
    "The same inline": "-m raynas search free.py --inline --out runs/inline",
    "That config's own imports": "imports.py",
    "Optuna, twenty trials": "study.py",
    "The demo's super-net": "-m raynas train digits.py --out runs/alone",
    BUSY: "-m raynas train digits.py --out runs/busy",
    "The demo": "-m raynas search digits.py",
    "`raynas export` of its best": "-m raynas export runs/digits -o best.onnx",
    "`raynas show`": "-m raynas show runs/digits",
}


def timed(command, checkout, folder, most):
    """Its seconds, and the most of them without output. A bar's redrawing counts as output."""
    ours, theirs = pty.openpty()
    variables = os.environ | {"PYTHONPATH": str(checkout), "TERM": "xterm"}
    times = [time.perf_counter()]
    arguments = ["timeout", str(most), sys.executable, *command.split()]
    process = subprocess.Popen(arguments, cwd=folder, env=variables, stdout=theirs, stderr=theirs)
    os.close(theirs)
    with contextlib.suppress(OSError):  # It has closed the terminal.
        while os.read(ours, 1 << 16):
            times.append(time.perf_counter())
    status = process.wait()
    times.append(time.perf_counter())
    os.close(ours)
    if status not in (0, 124):
        sys.exit(f"{command} exited with {status} in {checkout}")
    return times[-1] - times[0], max(b - a for a, b in itertools.pairwise(times))


@contextlib.contextmanager
def busy_process():
    with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as process:
        try:
            yield
        finally:
            process.kill()


def one_round(checkout, names, most):
    with tempfile.TemporaryDirectory() as folder:
        for name, text in {"free.py": FREE, "imports.py": IMPORTS, "study.py": OPTUNA}.items():
            Path(folder, name).write_text(text)
        shutil.copy(checkout / "examples/digits.py", folder)
        for name in names:
            with busy_process() if name == BUSY else contextlib.nullcontext():
                yield timed(COMMANDS[name], checkout, folder, most)
            for run in ("alone", "busy"):  # Or the next would reuse its super-net.
                shutil.rmtree(Path(folder, "runs", run), ignore_errors=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--before", type=Path)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--most", type=int, default=120, help="seconds, after which one is ended")
    parser.add_argument("--only", default="", help="a regular expression for the rows")
    arguments = parser.parse_args()
    checkouts = {"Before": arguments.before and arguments.before.resolve(), "Now": ROOT}
    checkouts = {title: path for title, path in checkouts.items() if path}
    names = [name for name in COMMANDS if re.search(arguments.only, name)]
    rounds = {title: [] for title in checkouts}
    for _ in range(arguments.rounds):
        for title, checkout in checkouts.items():
            rounds[title].append(list(one_round(checkout, names, arguments.most)))
    print(f"| Seconds (the longest silence) | {' | '.join(rounds)} |\n|---|{'--:|' * len(rounds)}")
    for place, name in enumerate(names):
        found = (zip(*(each[place] for each in own), strict=True) for own in rounds.values())
        cells = ["{:.1f} ({:.1f})".format(*map(statistics.median, pair)) for pair in found]
        print(f"| {name} | {' | '.join(cells)} |")


if __name__ == "__main__":
    main()

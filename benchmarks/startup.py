"""How long `raynas --help` and `raynas show` take, beside an empty Python: medians of nine."""

import statistics
import subprocess
import sys
import tempfile
import time

from ray import tune

from raynas import Random, Search


def timed(*arguments):
    started = time.perf_counter()
    subprocess.run([sys.executable, *arguments], check=True, capture_output=True)
    return time.perf_counter() - started


def main():
    commands = {"empty Python": ["-c", ""], "raynas --help": ["-m", "raynas", "--help"]}
    space = {f"x{i}": tune.uniform(0, 1) for i in range(8)}
    with tempfile.TemporaryDirectory() as folder:
        for rows in (200, 50_000):
            Search(
                space,
                lambda config: {"a": config["x0"], "b": config["x0"] + config["x1"]},
                strategy=Random(),
                maximize="a",
                minimize="b",
                samples=rows,
            ).run(f"{folder}/{rows}", inline=True)
            commands[f"raynas show, {rows:,} rows"] = ["-m", "raynas", "show", f"{folder}/{rows}"]
        for name, command in commands.items():
            print(f"{name:26}{statistics.median(timed(*command) for _ in range(9)):.2f} s")


if __name__ == "__main__":
    main()

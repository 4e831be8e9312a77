"""Opening a large table: `raynas table` and a `Lookup` search, beside Python's bare CSV reader."""

import argparse
import itertools
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

CONFIG = """
from torch import nn
from raynas import Random, Search, Stage, space
from trials import Lookup

names = [f"op{layer}" for layer in range(7)]

@space(parse=lambda text: dict(zip(names, text.split("-"))), format=lambda a: "-".join(a.values()))
def chain(choose):
    for name in names:
        yield Stage(f"{name}_{choose(name, list('abcdefg'))}", nn.Identity)

search = Search(chain(), Lookup("table.csv"), strategy=Random(), maximize="test", samples=10)
"""


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=400_000)
    rows, rng = parser.parse_args().rows, random.Random(0)
    archs = map("-".join, itertools.islice(itertools.product("abcdefg", repeat=7), rows))
    lines = [
        f"{index},{arch},{rng.random():.6f},{rng.random():.6f},{rng.randrange(10**7)},"
        f"{rng.randrange(10**9)},{1000 * rng.random():.2f}"
        for index, arch in enumerate(archs)
    ]
    raynas = {
        "table top": "table top table.csv --maximize test",
        "table get": f"table get table.csv {rows - 1}",
        "table correlate": "table correlate table.csv table.csv --x=valid --y=test",
        "a whole Lookup search": "search config.py --inline",
    }
    commands = {"csv.reader": ["-c", "import csv; list(csv.reader(open('table.csv')))"]}
    commands |= {name: ["-m", "raynas", *line.split()] for name, line in raynas.items()}
    with tempfile.TemporaryDirectory() as folder:
        header = "index,arch,valid,test,params,macs,train_seconds"
        Path(folder, "table.csv").write_text("\n".join([header, *lines]))
        Path(folder, "config.py").write_text(CONFIG)
        for name, command in commands.items():
            started = time.perf_counter()
            subprocess.run([sys.executable, *command], cwd=folder, check=True, capture_output=True)
            print(f"{name}: {time.perf_counter() - started:.1f} s", flush=True)


if __name__ == "__main__":
    main()

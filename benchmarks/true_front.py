"""True regret on published tables: that of the fully trained networks, by their real accuracy.

Each way is a real `Search`, whose trials look their scores up. A super-net's search has 200
evaluations, and a short training is the table's 12 epochs.
"""

import argparse
import contextlib
import csv
import dataclasses
import functools
import io
import multiprocessing
import shutil
import tempfile
from pathlib import Path

import moocore
import numpy as np
from regret import TABLES
from threadpoolctl import threadpool_limits

from raynas import Random, Search
from searchspaces import macro, nasbench201
from trials import Lookup

SCORED = 200
# The search's trial and its samples, then each trial of the `finish` and its finalists.
WAYS = {
    "30 random networks": [("random", 30)],
    "30 full trainings": [("full", 30)],
    "100 full trainings": [("full", 100)],
    "Super-net, 5 full": [("oneshot", SCORED), ("full", 5)],
    "Super-net, 30 full": [("oneshot", SCORED), ("full", 30)],
    "Super-net, 100 short, 10 full": [("oneshot", SCORED), ("short", 100), ("full", 10)],
    "Few-shot super-net, 30 full": [("fewshot", SCORED), ("full", 30)],
    "100 short, 10 full": [("short", 100), ("full", 10)],
}


def read(name):
    with (TABLES / name).open() as file:
        return list(csv.DictReader(file))


@functools.cache
def lookup(folder, data, kind):
    """A table whose column `accuracy` has that kind of score. The super-nets are for CIFAR-10."""
    if data == "macro":
        return Lookup(TABLES / "nas-bench-macro_cifar10.json")
    rows = read("nasbench201.csv")
    scores = {row["arch"]: row[f"{data}_valid{'_12ep' * (kind == 'short')}"] for row in rows}
    if kind.endswith("shot"):
        scores = {row["arch"]: row["accuracy"] for row in read(f"nasbench201-{kind}.csv")}
    path = Path(folder, f"{data}-{kind}-{multiprocessing.current_process().name}.csv")
    lines = [f"{row['arch']},{scores[row['arch']]},{row['macs']},{row['params']}" for row in rows]
    path.write_text("\n".join(["arch,accuracy,macs,params", *lines]))
    return Lookup(path)


def regret(found, everything):
    """In percent. Both have a row of losses for each network."""
    everything, found = np.array(everything, dtype=float), np.array(found, dtype=float)
    front = everything[moocore.is_nondominated(everything)]
    front, found = ((points - front.min(0)) / np.ptp(front, axis=0) for points in (front, found))
    return 100 * (1 - moocore.hypervolume(found, ref=1.1) / moocore.hypervolume(front, ref=1.1))


@functools.cache
def space_of(data):
    return macro() if data == "macro" else nasbench201()


def true_regret(folder, data, way, seed):
    (kind, samples), *finish = WAYS[way]
    search = Search(
        space_of(data),
        lookup(folder, data, "full" if kind == "random" else kind),
        strategy=Random() if kind == "random" else None,
        maximize="accuracy",
        minimize="macs",
        samples=samples,
        finish=[lookup(folder, data, kind) for kind, _ in finish] or None,
        finalists=[count for _, count in finish] or 1,
        seed=seed,
    )
    with (
        tempfile.TemporaryDirectory() as run,
        threadpool_limits(1),
        contextlib.redirect_stderr(io.StringIO()),
    ):
        if finish:  # Ways with the same search share it.
            searched = Path(folder, f"{data}-{kind}-{seed}")
            if not searched.exists():
                dataclasses.replace(search, finish=None, finalists=1).run(searched, inline=True)
            shutil.copytree(searched, run, dirs_exist_ok=True)
        results = search.run(run, inline=True)
    table = lookup(folder, data, "full").benchmark(space_of(data), ["accuracy", "macs"]).metrics
    trained = results.final or results.rows
    assert len(trained) == WAYS[way][-1][1]
    return regret(*([results.goal.losses(row) for row in rows] for rows in (trained, table)))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=11)
    parser.add_argument("--data", nargs="+", default=["cifar10", "cifar100", "macro"])
    parser.add_argument("--processes", type=int)
    parser.add_argument("--ways", nargs="+", default=list(WAYS), choices=WAYS)
    arguments = parser.parse_args()
    print(f"| Percent: median (worst) | {' | '.join(arguments.data)} |")
    print("|---|" + "--:|" * len(arguments.data))
    with (
        tempfile.TemporaryDirectory() as folder,
        multiprocessing.get_context("spawn").Pool(arguments.processes) as pool,
    ):
        for way in arguments.ways:
            cells = []
            for data in arguments.data:
                if data == "macro" and len(WAYS[way]) > 1:  # It has no cheaper scores.
                    cells.append("")
                    continue
                tasks = [(folder, data, way, seed) for seed in range(arguments.seeds)]
                found = pool.starmap(true_regret, tasks, 1)
                cells.append(f"{np.median(found):.2g} ({max(found):.2g})")
            print(f"| {way} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()

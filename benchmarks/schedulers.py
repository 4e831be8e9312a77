"""ASHA on published learning curves, and PBT against random search of equal compute."""

import argparse
import contextlib
import csv
import dataclasses
import io
import random
import runpy
import statistics
import tempfile
from pathlib import Path

import torch
from ray import tune
from regret import TABLES

from raynas import ASHA, Grid, Random, Search

ROOT = Path(__file__).parent.parent
SETTINGS, STEPS = 300, 50


def run(search):
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stderr(io.StringIO()):
        results = search.run(folder, inline=True)
        return results.best, sum(row.get("step", 0) for row in results.rows)


def asha(seeds):
    """Each seed draws its settings from the table. Random search trains a fifth of them whole."""
    with (TABLES / "taskset-imdb-gru.csv").open() as file:
        table = [
            [float(row[f"valid_loss_{step + 1}"]) for step in range(STEPS)]
            for row in csv.DictReader(file)
        ]
    ways = {
        "ASHA(50)": {"scheduler": ASHA(STEPS)},
        "ASHA(50, grace=2)": {"scheduler": ASHA(STEPS, grace=2)},
        "Random search": {"samples": SETTINGS // 5},
    }
    for name, arguments in ways.items():
        places, shares = [], []
        for seed in range(seeds):
            curves = random.Random(seed).sample(table, SETTINGS)

            def trial(config, curves=curves):
                for loss in curves[config["row"]]:
                    yield {"loss": loss}

            space = {"row": tune.randint(0, SETTINGS)}
            best, steps = run(Search(space, trial, strategy=Grid(), minimize="loss", **arguments))
            places.append(1 + sum(curve[-1] < best["loss"] for curve in curves))
            shares.append(steps / SETTINGS / STEPS)
        top = sum(place <= 0.02 * SETTINGS for place in places)
        print(
            f"{name:20}place {statistics.median(places):g} of {SETTINGS} (worst {max(places)}), in "
            f"the best 2% for {top} of {seeds} seeds, with {statistics.median(shares):.1%} of the "
            f"steps (most {max(shares):.1%})"
        )


def pbt(seeds):
    """Random search trains the same first members as long, by the same recipe."""
    example = runpy.run_path(str(ROOT / "examples" / "pbt.py"))["search"]
    members = example.scheduler.population
    random_search = dataclasses.replace(example, scheduler=None, strategy=Random(), samples=members)
    for name, search in (("PBT", example), ("Random search", random_search)):
        bests, steps = zip(
            *(run(dataclasses.replace(search, seed=seed)) for seed in range(seeds)), strict=True
        )
        scores = [best["accuracy"] for best in bests]
        print(
            f"{name:20}accuracy {statistics.mean(scores):.4f} in {max(steps)} epochs; by seed:",
            *(f"{score:.4f}" for score in scores),
            flush=True,
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("which", choices=["asha", "pbt"])
    parser.add_argument("--seeds", type=int, help="default: 20 for asha, 5 for pbt")
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    if arguments.which == "asha":
        asha(arguments.seeds or 20)
    else:
        pbt(arguments.seeds or 5)

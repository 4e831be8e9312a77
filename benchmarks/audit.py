"""Audits of super-nets trained by each method at equal compute, against the same networks.

Compute is counted in the MACs of the networks that a step runs. The first audit trains the networks
alone, and the others reuse those results.
"""

import argparse
import json
import random
import shutil
import statistics
import subprocess
import sys
from pathlib import Path

from searchspaces import macro
from trials.supernet.methods import RANDOM_NETWORKS, extreme

CONFIG = """
import torch
from raynas import Grid, Search
from searchspaces import macro
from trials import Data, Subnet, Supernet, Train, fashion_mnist

whole = fashion_mnist()
data = Data(whole.train.rows(torch.arange({images})), whole.valid)
search = Search(
    macro(width={width}),
    Subnet(data, weights=Supernet({epochs}, method="{method}", seed={seed})),
    strategy=Grid("networks.csv"),
    maximize="accuracy",
    minimize="macs",
)
"""


def raynas(folder, *arguments):
    command = [sys.executable, "-m", "raynas", *map(str, arguments)]
    return subprocess.run(command, cwd=folder, check=True, stdout=subprocess.PIPE).stdout


def steps_in_mean_networks(space):
    family, rng = space.family, random.Random(0)
    mean = statistics.mean(space.counts(space.sample(rng))["macs"] for _ in range(2000))
    ends = sum(family.counter.count(family.stages(extreme(family, e)))["macs"] for e in (min, max))
    return {"uniform": 1, "fair": 3, "sandwich": ends / mean + RANDOM_NETWORKS}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path, help="for the runs; the same command goes on from them")
    parser.add_argument("--width", type=int, default=4)
    parser.add_argument("--images", type=int, default=20_000)
    parser.add_argument("--networks", type=int, default=40)
    parser.add_argument("--alone", type=int, default=4, help="epochs of a network alone")
    parser.add_argument("--epochs", type=int, default=24, help="of the uniform super-net")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1])
    parser.add_argument("--only-train", action="store_true", help="the super-nets")
    given = parser.parse_args()
    given.out.mkdir(exist_ok=True)
    space, rng = macro(shape=(1, 28, 28), width=given.width), random.Random(0)
    archs = rng.sample([candidate.arch for candidate in space.everything()], given.networks)
    (given.out / "networks.csv").write_text("\n".join(["arch", *archs]))
    budgets = {name: given.epochs / x for name, x in steps_in_mean_networks(space).items()}
    runs = [(name, round(x), seed) for name, x in budgets.items() for seed in given.seeds]
    trained = None
    for method, epochs, seed in [*runs, ("uniform", 0, given.seeds[0])]:
        name = f"{method}-{epochs}-{seed}"
        settings = vars(given) | {"method": method, "epochs": epochs, "seed": seed}
        (given.out / f"{name}.py").write_text(CONFIG.format(**settings))
        if given.only_train:
            raynas(given.out, "train", f"{name}.py")
            continue
        raynas(given.out, "search", f"{name}.py", "--inline")
        own = given.out / "runs" / name / "audit"
        if trained and not own.exists():
            shutil.copytree(trained, own)
        flags = "--networks", given.networks, "--epochs", given.alone, "--json"
        found, trained = json.loads(raynas(given.out, "audit", f"runs/{name}", *flags)), own
        print(f"{method}, {epochs} epochs, seed {seed}: {found['verdict']}; {found['ceiling']}")
        for predictor, figures in found["kendall"].items():
            cells = (
                "{} {value:.2f} ({low:.2f} to {high:.2f})".format(k, **x)
                for k, x in figures.items()
            )
            print(f"  {predictor}: {', '.join(cells)}", flush=True)


if __name__ == "__main__":
    main()

"""True regret on real training: all 216 networks of a small space, on part of Fashion-MNIST.

Each network gets a full training, a short one and a super-net's score, once. Searches then look
those up, and are cut off where the recorded CPU times reach the budget.
"""

import argparse
import contextlib
import io
import statistics
import tempfile
import time
from pathlib import Path

import torch
from threadpoolctl import threadpool_limits
from true_front import regret

from raynas import Grid, Random, Search, Stage, space
from searchspaces.blocks import classifier, conv, mobile_block
from trials import Data, Lookup, Subnet, Supernet, Train, fashion_mnist

TRAIN, VALID, EPOCHS, SUPERNET_EPOCHS = 4000, 4000, 8, 16
WIDTHS, OPS = [4, 6, 8, 10, 12, 16, 20, 24], ["skip", "conv", "mobile"]
BUDGETS = (10, 20, 40)  # In full trainings of the mean network.


@space
def chain(choose, shape=(1, 28, 28), classes=10):
    w_in = choose("width", WIDTHS)
    yield Stage("stem", conv, shape[0], w_in, 3, stride=2)
    for layer, stride in enumerate((2, 1, 2)):
        op, w_out = choose(f"layer{layer}", OPS), w_in * stride
        if op == "mobile":
            yield Stage(f"mobile{layer}", mobile_block, w_in, w_out, 5, 3, stride)
        elif op == "conv" or stride == 2:
            yield Stage(f"{op}{layer}", conv, w_in, w_out, 3 if op == "conv" else 1, stride=stride)
        w_in = w_out
    yield Stage("head", classifier, w_in, classes)


def searched(trial, **more):
    return Search(chain(), trial, maximize="accuracy", minimize="macs", **more)


def measure(folder, inline):
    """By kind of trial and network, its row. Also the seconds that the super-net took."""
    whole = fashion_mnist()
    data = Data(whole.train.rows(torch.arange(TRAIN)), whole.valid.rows(torch.arange(VALID)))
    shared = Subnet(data, weights=Supernet(SUPERNET_EPOCHS), calibrate=500)
    if not (record := folder / "seconds.txt").exists():
        torch.set_num_threads(1)
        started = time.process_time()
        searched(shared, strategy=Grid(), samples=1).run(folder / "supernet", inline=True)
        record.write_text(str(time.process_time() - started))
    trials = {"supernet": shared, "short": Train(data, 1), "full": Train(data, EPOCHS)}
    tables = {}
    for kind, trial in trials.items():
        rows = searched(trial, strategy=Grid()).run(folder / kind, inline=inline).rows
        tables[kind] = {row["arch"]: row for row in rows}
        lines = [f'"{row["arch"]}",{row["accuracy"]}' for row in rows]
        (folder / f"{kind}.csv").write_text("\n".join(["arch,accuracy", *lines]))
    return tables, float(record.read_text())


def ways(budget):
    """The search's trial and samples, then those of the `finish`. The last is cut off by time."""
    short = min(3 * budget, 100)  # About two fifths of the budget.
    scaled = [dict.fromkeys(["layer0", "layer1", "layer2"], op) for op in OPS[1:]]
    widths = [arch | {"width": w} for arch in scaled for w in WIDTHS[::2] + WIDTHS[1::2]]
    return {
        "Random networks": ([("full", 3 * budget)], {"strategy": Random()}),
        "Width scaling": ([("full", len(widths))], {"first": widths}),
        "Full trainings": ([("full", 2 * budget)], {}),
        "Super-net, 5 full": ([("supernet", 60), ("full", 5)], {}),
        "Super-net, then full": ([("supernet", 60), ("full", 2 * budget)], {}),
        "Short, then full": ([("short", short), ("full", 2 * budget)], {}),
        "Super-net, short, full": (
            [("supernet", 60), ("short", short // 2), ("full", 2 * budget)],
            {},
        ),
    }


def true_regret(folder, tables, levels, more, seed, seconds):
    (kind, samples), *finish = levels
    search = searched(
        Lookup(folder / f"{kind}.csv"),
        samples=samples,
        finish=[Lookup(folder / f"{kind}.csv") for kind, _ in finish] or None,
        finalists=[count for _, count in finish] or 1,
        seed=seed,
        **more,
    )
    with tempfile.TemporaryDirectory() as run, contextlib.redirect_stderr(io.StringIO()):
        results = search.run(run, inline=True)
    found, history = [], results.history
    for (kind, _), name in zip(levels, [None, *history.ladder], strict=True):
        for result in history.part(name).results:
            seconds -= tables[kind][result.arch]["seconds"]
            if kind == "full" and seconds >= 0:
                found.append(results.goal.losses(result.metrics))
    everything = list(map(results.goal.losses, tables["full"].values()))
    return regret(found, everything) if found else 100


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="the trainings are kept here")
    parser.add_argument("--seeds", type=int, default=11)
    parser.add_argument("--inline", action="store_true", help="train on one core")
    arguments = parser.parse_args()
    arguments.folder.mkdir(parents=True, exist_ok=True)
    tables, supernet = measure(arguments.folder, arguments.inline)
    means = {kind: statistics.mean(r["seconds"] for r in x.values()) for kind, x in tables.items()}
    print(f"The super-net took {supernet:.0f} s, and a network", end=" ")
    print(", ".join(f"{seconds:.2f} s by {kind}" for kind, seconds in means.items()))
    print(f"| Percent: median (worst) | {' | '.join(map(str, BUDGETS))} |\n|---|--:|--:|--:|")
    for way in ways(1):
        cells = []
        for budget in BUDGETS:
            levels, more = ways(budget)[way]
            seconds = budget * means["full"] - supernet * (levels[0][0] == "supernet")
            with threadpool_limits(1):
                found = [
                    true_regret(arguments.folder, tables, levels, more, seed, seconds)
                    for seed in range(1 if "first" in more else arguments.seeds)
                ]
            cells.append(f"{statistics.median(found):.1f} ({max(found):.1f})")
        print(f"| {way} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()

"""`repeats` on a noisy table, and `prior` on LCBench, each beside a search without it."""

import argparse
import contextlib
import functools
import io
import math
import multiprocessing
import random
import tempfile
from pathlib import Path

import numpy as np
import pandas
from early_stopping import LCBench, task_of
from ray import tune
from regret import TABLES
from threadpoolctl import threadpool_limits

from raynas import Search
from raynas.engine import prior
from raynas.engine.controller import Controller
from raynas.engine.plan import Plan
from raynas.engine.restore import Terms
from raynas.storage.journal import Journal
from raynas.trial_result import TrialResult

BUDGET = 40  # Of the search without a prior, whose scores the others have to reach.


def searched(space, metrics, **options):
    """A search's rows. `metrics` is called as it is, without the cost of isolating a trial."""
    with (
        threadpool_limits(1),
        contextlib.redirect_stderr(io.StringIO()),
        tempfile.TemporaryDirectory() as folder,
        contextlib.closing(Journal(Path(folder, "journal.jsonl"))) as journal,
    ):
        plan = Plan(Search(space, metrics, **options), Path(folder))
        terms = Terms(prior=prior.new_results(plan, journal.history))
        controller = Controller(plan, journal, terms)
        controller.open()
        while batch := controller.ask():
            controller.tell(batch[0], TrialResult(metrics(batch[0].config)))
        controller.close("")
        return [row for row in journal.history.rows() if row["status"] == "ok"]


@functools.cache
def vehicle():
    """HPOBench's MLP: the space, and each setting's accuracy under five seeds."""
    table = pandas.read_csv(TABLES / "hpobench-vehicle.csv.gz")
    names = list(table.columns[:5])
    seeds = table[[f"val_acc_{seed}" for seed in range(5)]].to_numpy()
    space = {name: tune.choice(sorted(set(table[name]))) for name in names}
    return space, dict(zip(table[names].itertuples(index=False, name=None), seeds, strict=True))


def pick(way, budget, seed):
    """The pick's true mean, its reported score, and the true standard error of that."""
    (space, table), rng = vehicle(), random.Random(seed)
    each, repeats = way

    def seeds(config):
        return table[tuple(config[name] for name in space)]

    def metrics(config):
        return {"accuracy": float(np.mean(rng.choices(seeds(config), k=each)))}

    options = {"maximize": "accuracy", "samples": budget // each, "repeats": repeats, "seed": seed}
    best = max(searched(space, metrics, **options), key=lambda row: row["accuracy"])
    error = seeds(best).std() / math.sqrt(each * best.get("repeats", 1))
    return seeds(best).mean(), best["accuracy"], error


def with_repeats(pool, seeds):
    """An evaluation draws one of a setting's five scores, so their mean is the true one."""
    ways = {"One of each": (1, 1), "Five of each": (5, 1), "`repeats=5`": (1, 5)}
    print("| Evaluations | | True mean | Reported, less that | Standard error |")
    print("|--:|---|--:|--:|--:|")
    for budget in (50, 100, 200):
        for name, way in ways.items():
            true, reported, error = (
                100 * np.array(pool.starmap(pick, [(way, budget, seed) for seed in range(seeds)])).T
            )
            cells = mean_of(true), mean_of(reported - true), f"{error.mean():.2f}"
            print(f"| {budget} | {name} | {' | '.join(cells)} |", flush=True)


def progress(kind, place, seed):
    """The score after each evaluation. A prior is the rows of an earlier search of 40."""
    names = LCBench.tasks()
    task, other = (task_of("LCBench", names[at % len(names)]) for at in (place, place + 1))
    earlier = {
        "None": None,
        "The same task, after 10 epochs": lambda config: task.curve(config)[9],
        "Another task": other.last,
        "The same task, reversed": lambda config: -task.last(config),
    }[kind]
    options = {"space": task.space, "minimize": "loss", "samples": BUDGET}
    with tempfile.NamedTemporaryFile(suffix=".csv") as table:
        if earlier:
            rows = searched(metrics=lambda c: {"loss": earlier(c)}, seed=seed + 10**6, **options)
            pandas.DataFrame(rows).to_csv(table.name)
            options["prior"] = [table.name]
        rows = searched(metrics=lambda c: {"loss": task.last(c)}, seed=seed, **options)
    return task.score(np.minimum.accumulate([row["loss"] for row in rows]))


def with_prior(pool, seeds):
    print("| Prior | After 10 | 20 | 40 | To equal none's 10 | 20 | 30 |\n|---|" + "--:|" * 6)
    kinds = "None", "The same task, after 10 epochs", "Another task", "The same task, reversed"
    for kind in kinds:
        found = np.array(pool.starmap(progress, [(kind, at, at) for at in range(seeds)]))
        if kind == "None":
            bars = found.mean(0)[[9, 19, 29]]
        needed = (np.flatnonzero(found.mean(0) >= bar) for bar in bars)
        cells = [mean_of(found[:, count - 1]) for count in (10, 20, BUDGET)]
        cells += [str(at[0] + 1) if len(at) else f"over {BUDGET}" for at in needed]
        print(f"| {kind} | {' | '.join(cells)} |", flush=True)


def mean_of(values):
    return f"{values.mean():.2f} ± {values.std(ddof=1) / math.sqrt(len(values)):.2f}"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=["repeats", "prior"])
    parser.add_argument("--seeds", type=int, default=64)
    parser.add_argument("--processes", type=int)
    arguments = parser.parse_args()
    with multiprocessing.get_context("spawn").Pool(arguments.processes) as pool:
        {"repeats": with_repeats, "prior": with_prior}[arguments.what](pool, arguments.seeds)


if __name__ == "__main__":
    main()

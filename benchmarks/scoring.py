"""Whole searches by `Subnet`, against the best plain loop on a sample of the same candidates.

`random` and `sweep` need torch alone. All runs on a GPU if there is one.
"""

import argparse
import itertools
import os
import random
import tempfile
import time
from pathlib import Path

import numpy as np
import torch
from plain_loops import BATCHES, AuthorsLoop, LoaderLoop, PlainLoop

import raynas
import searchspaces
from raynas.engine.controller import Controller
from raynas.engine.plan import Plan
from raynas.engine.restore import Terms
from raynas.executors.attempt import attempt
from raynas.storage.journal import Journal
from raynas.tracking.reads import Watcher
from trials import Data, Subnet, Supernet, cifar10, fashion_mnist
from trials.supernet.shared_weights import initial_weights

SEARCHES = {
    "nsga2": lambda: raynas.NSGA2(),
    "race": lambda: raynas.NSGA2(),
    "default": lambda: None,
    "random": lambda: raynas.Random(),
    "sweep": lambda: raynas.Grid(),
}
SPACES = {
    "macro": lambda: searchspaces.macro(width=8),
    "nasbench201": lambda: searchspaces.nasbench201(width=8, cells=1),
    "ofa": lambda: searchspaces.ofa(resolutions=[48, 64]),
}


def timed(work, *arguments):
    started = time.perf_counter()
    return work(*arguments), time.perf_counter() - started


class Run:
    """An inline search that can be stepped. `seconds` has its proposals and journal too."""

    def __init__(self, space, trial, strategy, samples, seed):
        self._folder = tempfile.TemporaryDirectory()
        goal = {"maximize": "accuracy", "minimize": "macs"}
        search = raynas.Search(space, trial, strategy=strategy, samples=samples, seed=seed, **goal)
        plan = Plan(search, Path(self._folder.name))
        self.watcher = Watcher()
        self.controller = Controller(plan, Journal(plan.job.folder / "journal.jsonl"), Terms())
        self.controller.open()
        self.scorer, self.seconds = plan.trial.prepare(plan.job), 0.0
        self.scorer.start(gpu=True)

    def __iter__(self):
        while True:
            started = time.perf_counter()
            for candidate in (batch := self.controller.ask()):
                result = attempt(self.scorer, candidate, None, self.watcher)
                self.controller.tell(candidate, result)
                assert not result.error, result.error
            self.seconds += time.perf_counter() - started
            if not batch:
                return
            yield candidate, result

    def points(self):
        rows = [row for row in self.controller.history.rows() if row["status"] == "ok"]
        return np.array([(-row["accuracy"], row["macs"]) for row in rows])


def regret(found, truth):
    """As in regret.py: the share of the true front's hypervolume that is missed."""
    import moocore

    front = moocore.filter_dominated(truth)
    low, span = front.min(0), np.ptp(front, axis=0)
    found, truth = (moocore.hypervolume((x - low) / span, ref=[1.1, 1.1]) for x in (found, front))
    return 1 - found / truth


def best_loop(scorer):
    loop, rng = PlainLoop(scorer), random.Random(1)
    networks = [loop.network(scorer.space.sample(rng)).eval() for _ in range(3)]
    loop.validate(networks[0])
    seconds = {}
    for loop.batch in BATCHES:
        seconds[loop.batch] = sum(timed(loop.validate, network)[1] for network in networks) / 3
    loop.batch = min(seconds, key=seconds.get)
    print("Plain validation:", ", ".join(f"{x:.2f} s at batch {n}" for n, x in seconds.items()))
    return loop


def compare(name, run, loops, sample):
    """The loops take turns with the search, so that a busy spell slows all alike."""
    count = int(run.controller.wanted if run.controller.wanted < 1e9 else run.scorer.space.size)
    rng = random.Random(0)
    sampled = {rng.choice(part) for part in np.array_split(range(count), min(sample, count))}
    seconds, gap, plain = {label: [] for label in loops}, 0.0, []
    for place, (candidate, result) in enumerate(run):
        if place in sampled:
            accuracy, took = timed(loops["plain"], candidate)
            plain.append((candidate, took))
            gap = max(gap, 0 if result.pruned else abs(accuracy - result.metrics["accuracy"]))
            for label, loop in loops.items():
                if label != "plain" and len(plain) % 4 == 1:
                    seconds[label].append((timed(loop, candidate)[1], took))
    ours, usual = run.seconds / count, np.mean([took for _, took in plain])
    print(f"{name}: {ours:.3f} s for each of {count:,} candidates")
    print(
        f"  {usual / ours:.1f} times as fast as the plain loop ({usual:.2f} s, {len(plain)} timed)"
    )
    for label, pairs in seconds.items():
        if pairs:
            slower = np.divide(*np.sum(pairs, axis=0))
            print(f"  {slower * usual / ours:.1f} times as fast as {label}")
    print(f"  Largest gap to the plain loop's accuracy: {gap:.4f}", flush=True)
    return plain


def lost_to_racing(run, exact):
    """Against full scores of the very same candidates, which `exact` gives."""
    rows, space = run.controller.history.rows(), run.scorer.space
    full = [(-exact(space.candidate(row["arch"])).metrics["accuracy"], row["macs"]) for row in rows]
    seen = np.mean([row["images"] for row in rows]) / len(run.scorer.valid)
    pruned = sum(row["status"] == "pruned" for row in rows)
    lost = regret(run.points(), np.array(full))
    print(f"  {pruned} pruned, {seen:.0%} of the images seen, {lost:.3%} of the hypervolume lost")


def time_to_front(sweep, plain, start, seeds):
    """The defaults really run. NSGA-II replays the sweep, at the plain loop's fitted times."""
    space, truth = sweep.scorer.space, sweep.points()
    table = {row["arch"]: {"accuracy": row["accuracy"]} for row in sweep.controller.history.rows()}

    def features(candidate):
        return [candidate.genes[c.name] == i for c in space.choices for i in range(c.size)]

    known = np.array([features(candidate) for candidate, _ in plain], float)
    rates = np.linalg.lstsq(known, [took for _, took in plain])[0]

    def until_near(run):
        for candidate, _ in run:
            yield candidate
            if regret(run.points(), truth) < 0.01:
                return

    ours, theirs = [], []
    for seed in range(seeds):
        run = start("default", len(table), seed)
        ours.append((len(list(until_near(run))), run.seconds))
        run = start("nsga2", len(table), seed)
        run.scorer = lambda candidate: table[candidate.arch]
        times = [rates @ features(candidate) for candidate in until_near(run)]
        theirs.append((len(times), sum(times)))
    (a, fast), (b, slow) = np.median(ours, axis=0), np.median(theirs, axis=0)
    print(f"  To within 1% of its front, medians of {seeds} seeds: the defaults take {a:.0f}")
    print(
        f"  candidates and {fast:.1f} s, plain NSGA-II {b:.0f} and {slow:.0f} s: {slow / fast:.0f}x"
    )


def kernel_share(run):
    """Streams overlap, so the kernels' intervals are merged."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        seconds = timed(list, itertools.islice(run, 50))[1]
    on_card = [e.time_range for e in profile.events() if e.device_type.name == "CUDA"]
    busy = reached = 0
    for span in sorted(on_card, key=lambda span: span.start):
        busy, reached = busy + max(0, span.end - max(span.start, reached)), max(reached, span.end)
    print(f"The card spends {busy / 1e6 / seconds:.0%} of the time in kernels")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("searches", nargs="+", choices=SEARCHES)
    parser.add_argument("--space", choices=SPACES, default="macro")
    parser.add_argument("--weights", help="from `raynas train`; untrained ones steer at random")
    parser.add_argument("--root", default=os.environ.get("CIFAR10"), help="CIFAR-10, for ofa")
    parser.add_argument("--samples", type=int, default=200)
    parser.add_argument("--timed", type=int, default=40, help="candidates for the plain loop")
    parser.add_argument("--images", type=int, default=5000, help="to validate; 40%% calibrate")
    parser.add_argument("--cache", type=float, default=2e9, help="bytes")
    parser.add_argument("--mixed-precision", action="store_true")
    parser.add_argument("--others", action="store_true", help="also the DataLoader and ofa loops")
    parser.add_argument("--seeds", type=int, default=0, help="after a sweep: the time to its front")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--threads", type=int, default=1)
    given = parser.parse_args()
    torch.set_num_threads(given.threads)
    torch.manual_seed(0)

    full = cifar10(given.root) if given.space == "ofa" else fashion_mnist()
    data = Data(full.train, full.valid.rows(torch.arange(len(full.valid))[: given.images]))
    space = Subnet(data, weights=Supernet(0)).fit(SPACES[given.space]())
    weights = given.weights or initial_weights(space.family)

    def start(name, samples, seed=given.seed):
        settings = {"cache_bytes": given.cache, "mixed_precision": given.mixed_precision}
        calibrate = len(data.valid) * 2 // 5
        trial = Subnet(data, weights=weights, calibrate=calibrate, race=name == "race", **settings)
        return Run(space, trial, SEARCHES[name](), samples, seed)

    scorer = start("random", 1).scorer
    print(f"{space!r} on {scorer.device}: {len(data.valid):,} validation images")
    loops = {"plain": best_loop(scorer)}
    if given.others:
        loops["the DataLoader loop"] = LoaderLoop(scorer)
        if given.space == "ofa":
            loops["the ofa package"] = AuthorsLoop(scorer, data.classes)
    for loop in loops.values():
        loop.batch = loops["plain"].batch
    for name in given.searches:
        run = start(name, None if name == "sweep" else given.samples)
        plain = compare(name, run, loops, given.timed)
        if name == "race":
            lost_to_racing(run, start("random", 1).scorer)
        if name == "sweep" and given.seeds:
            time_to_front(run, plain, start, given.seeds)
    if scorer.device.type == "cuda":
        kernel_share(start("random", given.samples))


if __name__ == "__main__":
    main()

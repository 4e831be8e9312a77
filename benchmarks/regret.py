"""Hypervolume regret of the default strategy and its peers on published tables.

Regret is 1 - HV(found) / HV(true front), with each objective scaled to 0..1 between the true
front's ends and the reference point at 1.1. Only distinct evaluations count.
"""

import argparse
import functools
import multiprocessing
import os
from pathlib import Path

import moocore
import numpy as np
import optuna
from scipy.stats import rankdata
from sklearn.linear_model import Ridge
from threadpoolctl import threadpool_limits

from raynas import NSGA2, Bayes, Optuna, Random, Search, Strategy
from raynas.engine.plan import Plan
from raynas.problem import Problem
from raynas.strategies.bayes.encoding import Encoding
from raynas.strategies.default import started
from raynas.strategies.strategy import propose
from raynas.trial_result import TrialResult
from searchspaces import macro, nasbench201
from trials import Lookup

TABLES = Path(os.environ.get("RAYNAS_TEST_DATA", "../shared/data"), "tables")
PROBLEMS = {
    "Macro: accuracy, MACs": (macro, "nas-bench-macro_cifar10.json", "accuracy", "macs"),
    "201: CIFAR-10, MACs": (nasbench201, "nasbench201.csv", "cifar10_valid", "macs"),
    "201: CIFAR-100, FPGA": (nasbench201, "nasbench201.csv", "cifar100_valid", "latency_ms_fpga"),
}


class RidgePredictor(Strategy):
    """Like LINAS: ridge models of each objective, refitted every 10 results, and searched.

    In place of NSGA-II on the predictions, the whole table is ranked by them: its ideal outcome.
    """

    def start(self):
        space, table = self.problem.space, self.problem.benchmark
        self.encoding = Encoding(space.choices, space.conditional)
        self.everything = self.encoding.features(np.array([space.point(g) for g in table.genes]))
        self.points, self.losses, self.queue = [], [], []

    def ask(self):
        while self.queue:
            genes = self.problem.benchmark.genes[self.queue.pop()]
            if self.problem.admits(candidate := self.problem.space.from_genes(genes)):
                return candidate
        return self.problem.draw()

    def tell(self, candidate, result):
        self.points.append(self.problem.point(candidate))
        self.losses.append(result.losses)
        if len(self.points) >= 20 and len(self.points) % 10 == 0:
            targets = np.array(self.losses)
            targets[:, 0] = rankdata(targets[:, 0])  # Or a few dead networks rule the fit.
            model = Ridge().fit(self.encoding.features(np.array(self.points)), targets)
            ranks = moocore.pareto_rank(model.predict(self.everything))
            self.queue = list(np.lexsort(([self.problem.rng.random() for _ in ranks], -ranks)))


class BayesOnChoices(Bayes):
    """It sees no networks, as in a plain Tune dict: equivalent candidates are not known to be."""

    def start(self):
        self.problem.twins = None
        super().start()


# Whether costs are known, the strategy for a seed, evaluations, and the share of the seeds.
METHODS = {
    "Random": (False, lambda seed: Random(), 200, 1),
    "NSGA-II, population 20": (False, lambda seed: NSGA2(20), 1000, 1),
    "Ridge predictor": (False, lambda seed: RidgePredictor(), 200, 1),
    "Optuna TPE": (False, lambda seed: Optuna(), 200, 0.5),
    "Optuna GP": (False, lambda seed: Optuna(optuna.samplers.GPSampler(seed=seed)), 100, 0.1),
    "Bayes, as on a plain dict": (False, lambda seed: BayesOnChoices(), 200, 1),
    "Bayes, costs modelled": (False, lambda seed: Bayes(), 200, 1),
    "Bayes, costs known": (True, lambda seed: Bayes(), 200, 1),
}


@functools.cache
def plan_of(name, known):
    space, file, quality, cost = PROBLEMS[name]
    table = Lookup(TABLES / file, costs=["macs", "params", cost] if known else [])
    return Plan(Search(space(), table, maximize=quality, minimize=cost), Path())


def evaluations(plan, strategy, seed, samples, measure):
    """The losses of a search on one worker, without the journal."""
    problem = Problem(plan.space, plan.goal, {}, seed, plan.benchmark)
    strategy, losses = started(strategy, problem), []
    for _ in range(samples):
        candidate = propose(strategy)
        strategy.tell(candidate, result := problem.judged(TrialResult(measure(candidate))))
        losses.append(result.losses)
    return np.array(losses, dtype=float)


def regrets(task):
    name, method, seed = task
    known, strategy, samples, _ = METHODS[method]
    plan = plan_of(name, known)
    table = plan.benchmark
    with threadpool_limits(1):
        found = evaluations(
            plan, strategy(seed), seed, samples, lambda c: table.metrics[table.places[c.key]]
        )
    everything = np.array([plan.goal.losses(row) for row in table.metrics])
    front = everything[moocore.is_nondominated(everything)]
    front, found = ((points - front.min(0)) / np.ptp(front, axis=0) for points in (front, found))
    volumes = np.array([moocore.hypervolume(found[: n + 1], ref=1.1) for n in range(samples)])
    return 100 * (1 - volumes / moocore.hypervolume(front, ref=1.1))


def cell(curves, after):
    if after > curves.shape[1]:
        return ""
    low, median, high, worst = np.quantile(curves[:, after - 1], [0.25, 0.5, 0.75, 1])
    digits = 3 if median < 0.1 else 2 if median < 3 else 1
    return "{1:.{0}f} ({2:.{0}f}-{3:.{0}f}; {4:.{0}f})".format(digits, median, low, high, worst)


def plot(results, path):
    from matplotlib.figure import Figure

    figure = Figure(figsize=(12, 4.2), layout="constrained")
    colours = ["0.55", "C0", "C2", "C4", "C5", "C8", "C1", "C3"]
    for axes, name in zip(figure.subplots(1, len(PROBLEMS)), PROBLEMS, strict=True):
        for method, colour in zip(METHODS, colours, strict=True):
            if (name, method) in results:
                low, median, high = np.quantile(results[name, method], [0.25, 0.5, 0.75], axis=0)
                counts = np.arange(1, len(median) + 1)
                width = 2.2 if "Bayes" in method else 1.2
                axes.plot(counts, median, color=colour, label=method, linewidth=width)
                axes.fill_between(counts, low, high, color=colour, alpha=0.12, linewidth=0)
        axes.set(title=name, xscale="log", yscale="log", xlim=(10, 1000), xlabel="evaluations")
        axes.set_ylim(0.003 if "Macro" in name else 0.2, 50)
        axes.set_xticks([10, 20, 50, 100, 200, 500, 1000])
        for axis in (axes.xaxis, axes.yaxis):
            axis.set_major_formatter("{x:g}")
        axes.grid(alpha=0.25)
    figure.supylabel("hypervolume regret (%)", fontsize="medium")
    figure.legend(
        *axes.get_legend_handles_labels(),
        loc="outside lower center",
        ncols=4,
        frameon=False,
        columnspacing=1,
    )
    figure.savefig(path, dpi=110)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=20)
    parser.add_argument("--methods", nargs="+", default=list(METHODS), choices=METHODS)
    parser.add_argument("--plot", help="a picture to write")
    parser.add_argument("--processes", type=int)
    arguments = parser.parse_args()
    results = {}
    with multiprocessing.get_context("spawn").Pool(arguments.processes) as pool:
        for name in PROBLEMS:
            print(f"\n| {name} | Seeds | After 50 | 100 | 200 | 1,000 |\n|---|--:|--:|--:|--:|--:|")
            seeds = {m: max(1, round(arguments.seeds * METHODS[m][3])) for m in arguments.methods}
            jobs = {
                m: pool.map_async(regrets, [(name, m, s) for s in range(n)], 1)
                for m, n in seeds.items()
            }
            for method, job in jobs.items():
                curves = results[name, method] = np.array(job.get())
                cells = " | ".join(cell(curves, after) for after in (50, 100, 200, 1000))
                print(f"| {method} | {len(curves)} | {cells} |", flush=True)
    print("\nPercent: median (quartiles; worst seed)")
    if arguments.plot:
        plot(results, arguments.plot)


if __name__ == "__main__":
    main()

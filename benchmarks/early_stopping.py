"""`Forecast` beside `ASHA`, no scheduler and Optuna's pruners, at equal steps on published curves.

A score is the best last value of a trial that ran to its end within the budget, on a scale from the
median (0) to the best (1) of the task's random settings. Budgets are in full trainings.
"""

import argparse
import contextlib
import csv
import functools
import io
import json
import math
import multiprocessing
import random
import tempfile
from pathlib import Path

import numpy as np
import onnxruntime
import optuna
from ray import tune
from regret import TABLES
from threadpoolctl import threadpool_limits

from raynas import ASHA, Forecast, Search
from raynas.engine.plan import Plan
from raynas.engine.restore import Terms
from raynas.engine.stepwise_controller import StepwiseController
from raynas.spaces.space import as_space
from raynas.storage.journal import Journal
from raynas.trial_result import TrialResult
from trials import Lookup

BUDGETS = {"LCBench": (10, 20, 40), "TaskSet": (5, 10, 20)}
LONGEST = 40  # No scheduler always gets this budget, and the last column is of its score there.
YAHPO = TABLES / "yahpo-lcbench"


def stepwise(config):
    yield {}


class LCBench:
    """YAHPO's surrogate of the validation accuracy over 52 epochs."""

    steps, trial = 52, staticmethod(stepwise)
    space = {  # noqa: RUF012
        "batch_size": tune.lograndint(16, 513),
        "learning_rate": tune.loguniform(1e-4, 0.1),
        "momentum": tune.uniform(0.1, 0.99),
        "weight_decay": tune.uniform(1e-5, 0.1),
        "num_layers": tune.randint(1, 6),
        "max_units": tune.lograndint(64, 1025),
        "max_dropout": tune.uniform(0, 1),
    }

    @staticmethod
    def tasks():
        settings = json.loads((YAHPO / "config_space.json").read_text())["hyperparameters"]
        return settings[0]["choices"][:16]

    def __init__(self, task):
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1
        self._session = onnxruntime.InferenceSession(YAHPO / "model.onnx", options)
        self._code = json.loads((YAHPO / "encoding.json").read_text())["OpenML_task_id"][task]
        rng, space = random.Random(0), as_space(self.space)
        self.lasts = self._losses([(self.steps, space.sample(rng).config) for _ in range(3000)])

    def _losses(self, points):
        numbers = np.array([[step, *map(config.get, self.space)] for step, config in points], "f")
        codes = np.full((len(points), 1), self._code, np.int32)
        return -self._session.run(None, {"x_cat": codes, "x_cont": numbers})[0][:, 1].astype(float)

    def curve(self, config):
        return self._losses([(step + 1, config) for step in range(self.steps)]).tolist()

    def last(self, config):
        return self._losses([(self.steps, config)]).item()

    def score(self, loss):
        return (np.median(self.lasts) - loss) / (np.median(self.lasts) - self.lasts.min())


class _SteppedLookup(Lookup):
    stepwise = True


class TaskSet:
    """A table of 1,000 settings of Adam, with 50 validation losses each."""

    steps = 50

    @staticmethod
    def tasks():
        return sorted(TABLES.glob("taskset/*.csv"))

    def __init__(self, path):
        _, *rows = csv.reader(path.read_text().splitlines())
        names = path.read_text().partition("\n")[0].split(",")[:8]
        self._curves = {tuple(map(float, row[:8])): list(map(float, row[9:])) for row in rows}
        self._names, self._folder = names, tempfile.TemporaryDirectory()
        lines = [",".join([*names, "loss"]), *(",".join([*row[:8], "0"]) for row in rows)]
        (settings := Path(self._folder.name, "settings.csv")).write_text("\n".join(lines))
        self.space = {
            name: (tune.uniform if "beta" in name else tune.loguniform)(min(values), max(values))
            for name, values in zip(names, zip(*self._curves, strict=True), strict=True)
        }
        self.trial = _SteppedLookup(settings)
        self.lasts = np.nan_to_num([curve[-1] for curve in self._curves.values()], nan=np.inf)

    def curve(self, config):
        return self._curves[tuple(config[name] for name in self._names)]


def with_raynas(scheduler, task, seed, steps):
    """Yields each finished trial's last value, with the steps spent so far."""
    search = Search(
        task.space, task.trial, scheduler=scheduler, minimize="loss", samples=10**6, seed=seed
    )
    with (
        tempfile.TemporaryDirectory() as folder,
        contextlib.closing(Journal(Path(folder, "journal.jsonl"))) as journal,
    ):
        controller, spent = StepwiseController(Plan(search, Path(folder)), journal, Terms()), 0
        controller.open()
        while spent < steps and (assigned := controller.assign()):
            number = assigned.origin.trial
            for step, loss in enumerate(task.curve(controller.running[number].config), 1):
                spent += 1
                metrics = {"loss": loss if math.isfinite(loss) else None}
                if not controller.report(
                    number, TrialResult(metrics, None, step == task.steps, step=step)
                ):
                    break
            if step == task.steps and math.isfinite(loss):
                yield spent, loss


def with_optuna(pruner, task, seed, steps):
    """TPE works on the same unit cube as `Bayes`. In a table, it gets the nearest untried row."""
    problem = Plan(Search(task.space, task.trial, minimize="loss"), Path()).problem()
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    sampler, spent = optuna.samplers.TPESampler(seed=seed), 0
    study = optuna.create_study(sampler=sampler, pruner=pruner, study_name=str(seed))
    while spent < steps:
        trial = study.ask()
        problem.take(candidate := problem.at([trial.suggest_float(x, 0, 1) for x in task.space]))
        for step, loss in enumerate(task.curve(candidate.config), 1):
            spent += 1
            trial.report(loss, step)
            if not math.isfinite(loss) or (step < task.steps and trial.should_prune()):
                study.tell(trial, state=optuna.trial.TrialState.PRUNED)
                break
        else:
            study.tell(trial, loss)
            yield spent, loss


WAYS = {
    "No scheduler": lambda steps: functools.partial(with_raynas, None),
    "`ASHA`": lambda steps: functools.partial(with_raynas, ASHA(steps)),
    "`Forecast`": lambda steps: functools.partial(with_raynas, Forecast(steps)),
    "Optuna, median": lambda steps: functools.partial(with_optuna, optuna.pruners.MedianPruner()),
    "Optuna, Hyperband": lambda steps: functools.partial(
        with_optuna, optuna.pruners.HyperbandPruner(1, steps)
    ),
}
KINDS = {"LCBench": LCBench, "TaskSet": TaskSet}


@functools.cache
def task_of(kind, name):
    return KINDS[kind](name)


def scores(kind, name, way, seed, budget):
    """The best score after each whole number of full trainings' steps."""
    task = task_of(kind, name)
    with threadpool_limits(1), contextlib.redirect_stderr(io.StringIO()):
        found = list(WAYS[way](task.steps)(task, seed, budget * task.steps))
    median, best = np.median(task.lasts), task.lasts.min()
    within = ([x for spent, x in found if spent <= n * task.steps] for n in range(1, budget + 1))
    return [(median - min([*losses, median])) / (median - best) for losses in within]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--seeds", type=int, nargs=2, default=[2, 8], help="for LCBench and TaskSet"
    )
    parser.add_argument("--processes", type=int)
    parser.add_argument("--ways", nargs="+", default=list(WAYS), choices=WAYS)
    arguments = parser.parse_args()
    with multiprocessing.get_context("spawn").Pool(arguments.processes) as pool:
        for (kind, tasks), seeds in zip(KINDS.items(), arguments.seeds, strict=True):
            budgets = BUDGETS[kind]
            print(f"\n| {kind} | {' | '.join(map(str, budgets))} | To equal {LONGEST} unstopped |")
            print("|---|" + "--:|" * (len(budgets) + 1))
            bar = math.nan
            for way in arguments.ways if seeds else ():
                budget = LONGEST if way == "No scheduler" else budgets[-1]
                runs = [(kind, x, way, s, budget) for x in tasks.tasks() for s in range(seeds)]
                found = np.array(pool.starmap(scores, runs))
                means, errors = found.mean(0), found.std(0, ddof=1) / math.sqrt(len(found))
                bar = means[-1] if way == "No scheduler" else bar
                needed = next((n for n, mean in enumerate(means, 1) if mean >= bar), "")
                cells = [f"{means[n - 1]:.2f} ± {errors[n - 1]:.2f}" for n in budgets]
                print(f"| {way} | {' | '.join(cells)} | {needed} |", flush=True)


if __name__ == "__main__":
    main()

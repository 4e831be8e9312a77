"""`Bayes` beside Optuna's TPE and GP and Syne Tune's CQR, on 16 tasks of LCBench.

A score is the best accuracy so far, on a scale from the median (0) to the best (1) of 3,000 random
settings. Each tool has its defaults and its own kind of space. CQR needs `pip install syne-tune`.
"""

import argparse
import functools
import math
import multiprocessing
import time

import numpy as np
import optuna
from early_stopping import LCBench, task_of
from ray.tune.search import sample
from threadpoolctl import threadpool_limits

from raynas import TuneSearcher

BUDGETS = (10, 20, 40)


def ranges():
    """Each setting's name, bounds (both included), and whether it is whole and logarithmic."""
    for name, domain in LCBench.space.items():
        is_whole = isinstance(domain, sample.Integer)
        is_log = isinstance(domain.get_sampler(), sample.LogUniform)
        yield name, domain.lower, domain.upper - is_whole, is_whole, is_log


def with_raynas(loss, seed):
    searcher = TuneSearcher(minimize="loss", space=LCBench.space, seed=seed)
    for number in map(str, range(BUDGETS[-1])):
        searcher.on_trial_complete(number, {"loss": loss(searcher.suggest(number))})


def with_optuna(sampler, loss, seed):
    def objective(trial):
        return loss(
            {
                name: (trial.suggest_int if is_whole else trial.suggest_float)(name, a, b, log=log)
                for name, a, b, is_whole, log in ranges()
            }
        )

    optuna.logging.set_verbosity(optuna.logging.ERROR)
    optuna.create_study(sampler=sampler(seed=seed)).optimize(objective, BUDGETS[-1])


def with_cqr(loss, seed):
    from syne_tune import config_space as domains
    from syne_tune.optimizer.baselines import CQR

    kinds = [[domains.uniform, domains.loguniform], [domains.randint, domains.lograndint]]
    space = {name: kinds[is_whole][is_log](a, b) for name, a, b, is_whole, is_log in ranges()}
    searcher = CQR(space, "loss", random_seed=seed).searcher
    for number in range(BUDGETS[-1]):
        config = searcher.suggest()
        searcher.on_trial_complete(number, config, loss(config))


WAYS = {
    "`Bayes`": with_raynas,
    "Optuna TPE": functools.partial(with_optuna, optuna.samplers.TPESampler),
    "Optuna GP": functools.partial(with_optuna, optuna.samplers.GPSampler),
    "Syne Tune CQR": with_cqr,
}


def scores(way, name, seed):
    """The score at each budget, and the CPU seconds."""
    task, losses = task_of("LCBench", name), []

    def loss(config):
        losses.append(task.last(config))
        return losses[-1]

    started = time.process_time()
    with threadpool_limits(1):
        WAYS[way](loss, seed)
    return [*(task.score(min(losses[:n])) for n in BUDGETS), time.process_time() - started]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=4)
    parser.add_argument("--processes", type=int)
    parser.add_argument("--ways", nargs="+", default=list(WAYS), choices=WAYS)
    arguments = parser.parse_args()
    print(f"| After | {' | '.join(map(str, BUDGETS))} | CPU seconds |\n|---|{'--:|' * 4}")
    # No two runs share a seed, or all tasks would start from the same few settings.
    runs = list(enumerate(LCBench.tasks() * arguments.seeds))
    with multiprocessing.get_context("spawn").Pool(arguments.processes) as pool:
        for way in arguments.ways:
            found = np.array(pool.starmap(scores, [(way, task, seed) for seed, task in runs]))
            means, errors = found.mean(0), found.std(0, ddof=1) / math.sqrt(len(found))
            cells = [f"{mean:.2f} ± {error:.2f}" for mean, error in zip(means, errors, strict=True)]
            print(
                f"| {way} | {' | '.join(cells[:-1])} | {np.median(found[:, -1]):.1f} |", flush=True
            )


if __name__ == "__main__":
    main()

"""The best loss after 100 evaluations, for every strategy: median (quartiles) over seeds."""

import argparse
import math
import multiprocessing
from pathlib import Path

import numpy as np
from pymoo.algorithms.soo.nonconvex.ga import GA
from ray import tune
from regret import TABLES, evaluations
from threadpoolctl import threadpool_limits

from raynas import DDPG, NSGA2, Annealing, Bayes, Optuna, Pymoo, Random, Reinforce, Search
from raynas.engine.plan import Plan
from searchspaces import macro
from trials import Lookup

# Hartmann's six-dimensional function (Dixon and Szego, 1978). Its minimum is -3.32237.
HEIGHTS = np.array([1, 1.2, 3, 3.2])
SLOPES = np.array(
    [
        [10, 3, 17, 3.5, 1.7, 8],
        [0.05, 10, 17, 0.1, 8, 14],
        [3, 3.5, 1.7, 10, 17, 8],
        [17, 8, 0.05, 10, 0.1, 14],
    ]
)
CENTRES = 1e-4 * np.array(
    [
        [1312, 1696, 5569, 124, 8283, 5886],
        [2329, 4135, 8307, 3736, 1004, 9991],
        [2348, 1451, 3522, 2883, 3047, 6650],
        [4047, 8828, 8732, 5743, 1091, 381],
    ]
)


def hartmann(config):
    x = np.array(list(config.values()))
    return {"loss": 3.32237 - float(HEIGHTS @ np.exp(-(SLOPES * (x - CENTRES) ** 2).sum(1)))}


def mixed(config):
    """The best learning rate depends on the optimiser and the batch; one choice does not matter."""
    best_lr, penalty = {"sgd": (-1, 0.1), "adam": (-3, 0), "rmsprop": (-3.5, 0.2)}[
        config["optimizer"]
    ]
    miss = math.log10(config["lr"]) - best_lr - 0.15 * math.log2(config["batch"] / 64)
    loss = (
        1
        - math.exp(-(miss**2))
        + 0.01 * (config["layers"] - 7) ** 2
        + (config["dropout"] - 0.2) ** 2
    )
    loss += 0.02 * abs(math.log2(config["batch"] / 64)) + 0.1 * (config["activation"] != "gelu")
    return {"loss": loss + penalty}


def conditional(config):
    """The branch that looks best at first is not the one that holds the minimum."""
    model = config["model"]
    if model["kind"] == "linear":
        loss = 0.25 + 0.01 * math.log10(model["alpha"] / 0.01) ** 2
    elif model["kind"] == "forest":
        loss = 0.1 + 0.004 * (model["depth"] - 12) ** 2 + (model["share"] - 0.6) ** 2
    else:
        loss = (
            0.1 * math.log10(model["c"] / 30) ** 2 + 0.15 * math.log10(model["gamma"] / 0.003) ** 2
        )
    return {"loss": min(loss, 1) + (config["scale"] - 0.4) ** 2}


MIXED = {
    "optimizer": tune.choice(["sgd", "adam", "rmsprop"]),
    "lr": tune.loguniform(1e-6, 1),
    "batch": tune.choice([16, 32, 64, 128, 256]),
    "layers": tune.randint(1, 17),
    "dropout": tune.uniform(0, 0.8),
    "activation": tune.choice(["relu", "tanh", "gelu", "silu"]),
    "idle": tune.uniform(0, 1),
}
CONDITIONAL = {
    "model": tune.choice(
        [
            {"kind": "linear", "alpha": tune.loguniform(1e-5, 10)},
            {"kind": "forest", "depth": tune.randint(2, 30), "share": tune.uniform(0, 1)},
            {"kind": "svm", "c": tune.loguniform(1e-3, 1e3), "gamma": tune.loguniform(1e-5, 10)},
        ]
    ),
    "scale": tune.uniform(0, 1),
}
TASKSET = {
    name: tune.loguniform(1e-11, 1e4)
    for name in ("learning_rate", "epsilon", "l1", "l2", "linear_decay", "exponential_decay")
}
TASKSET |= {"beta1": tune.uniform(0, 1), "beta2": tune.uniform(0, 1)}
PROBLEMS = {
    "Hartmann-6": Search(
        {f"x{i}": tune.uniform(0, 1) for i in range(6)}, hartmann, minimize="loss"
    ),
    "Mixed": Search(MIXED, mixed, minimize="loss"),
    "Conditional": Search(CONDITIONAL, conditional, minimize="loss"),
    "TaskSet table": Search(
        TASKSET, Lookup(TABLES / "taskset-imdb-gru.csv"), minimize="valid_loss_50"
    ),
    "Macro table, 50 M MACs": Search(
        macro(),
        Lookup(TABLES / "nas-bench-macro_cifar10.json"),
        maximize="accuracy",
        at_most={"macs": 50e6},
    ),
}
STRATEGIES = {
    "Random": Random(),
    "Bayes": Bayes(),
    "Optuna TPE": Optuna(),
    "NSGA2(16)": NSGA2(16),
    "Pymoo GA": Pymoo(GA(pop_size=16)),
    "Annealing": Annealing(),
    "Reinforce": Reinforce(),
    "DDPG": DDPG(),
}


def above_minimum(task):
    name, method, seed = task
    plan = Plan(PROBLEMS[name], Path())
    measure, least = plan.trial.prepare(plan.job), 0
    if plan.benchmark:
        least = min(
            plan.goal.losses(row)[0] for row in plan.benchmark.metrics if plan.goal.met_by(row)
        )

    def metrics(candidate):
        return measure(candidate) if plan.benchmark else measure(candidate).metrics

    with threadpool_limits(1):
        found = evaluations(plan, STRATEGIES[method], seed, 100, metrics)
    return found.min() - least


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=10)
    parser.add_argument("--methods", nargs="+", default=list(STRATEGIES), choices=STRATEGIES)
    arguments = parser.parse_args()
    print(f"| Above the minimum | {' | '.join(PROBLEMS)} |\n|---|{'--:|' * len(PROBLEMS)}")
    with multiprocessing.get_context("spawn").Pool() as pool:
        for method in arguments.methods:
            cells = []
            for name in PROBLEMS:
                gaps = pool.map(above_minimum, [(name, method, s) for s in range(arguments.seeds)])
                cells.append(
                    "{1:.2g} ({0:.2g}-{2:.2g})".format(*np.quantile(gaps, [0.25, 0.5, 0.75]))
                )
            print(f"| {method} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()

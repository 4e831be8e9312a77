"""Strategies on published tables and functions. Figures are for `benchmarks/`; these are floors."""

import math
import statistics

import numpy as np
import pytest
from optuna import samplers
from pymoo.algorithms.moo.moead import MOEAD
from pymoo.algorithms.moo.nsga3 import NSGA3
from pymoo.algorithms.moo.sms import SMSEMOA
from pymoo.algorithms.soo.nonconvex.ga import GA
from pymoo.algorithms.soo.nonconvex.pso import PSO
from ray import tune

from raynas import (
    DDPG,
    NSGA2,
    Annealing,
    Bayes,
    Grid,
    InputError,
    Optuna,
    Pymoo,
    Random,
    Reinforce,
    Search,
)
from searchspaces import macro
from trials import Lookup

pytestmark = pytest.mark.slow

PLANE = {"x": tune.uniform(-5, 10), "y": tune.uniform(0, 15)}


@pytest.fixture(scope="module")
def table(tables):
    return Lookup(tables / "nas-bench-macro_cifar10.json")


def branin(config):
    """Its minimum is 0.397887."""
    x, y = config["x"], config["y"]
    bowl = (y - 5.1 / (4 * math.pi**2) * x**2 + 5 / math.pi * x - 6) ** 2
    return {"loss": bowl + 10 * (1 - 1 / (8 * math.pi)) * math.cos(x) + 10, "sum": x + y}


@pytest.mark.parametrize(
    "strategy",
    [Bayes(), NSGA2(16), Annealing(), Reinforce(), DDPG(), Optuna(), Pymoo(GA(pop_size=16))],
    ids=lambda strategy: type(strategy).__name__,
)
def test_each_learning_strategy_beats_random_on_a_table(table, strategy):
    def tenth_best(strategy, seed):
        search = Search(
            macro(),
            table,
            strategy=strategy,
            maximize="accuracy",
            at_most={"macs": 60e6},
            samples=120,
            seed=seed,
        )
        rows = search.run(f"{type(strategy).__name__}{seed}", inline=True).rows
        return sorted(row["accuracy"] for row in rows)[-10]

    ours = statistics.mean(tenth_best(strategy, seed) for seed in range(2))
    assert ours > max(tenth_best(Random(), seed) for seed in range(3))


def test_the_default_finds_most_of_a_true_front_in_a_sixtieth_of_the_table(table):
    def front(out, **arguments):
        search = Search(macro(), table, maximize="accuracy", minimize="macs", **arguments)
        return search.run(out, inline=True).front

    found = front("default", samples=110)
    for true in front("all", strategy=Grid()):
        best = max(row["accuracy"] for row in found if row["macs"] <= 1.05 * true["macs"])
        assert best > true["accuracy"] - 0.01


@pytest.mark.parametrize(
    ("strategy", "samples", "within"),
    [
        (Bayes(), 40, 0.01),
        (Optuna(samplers.GPSampler(seed=0)), 30, 0.2),
        (Optuna(samplers.CmaEsSampler(seed=0)), 250, 0.01),
        (Pymoo(PSO(pop_size=10)), 300, 0.01),
    ],
    ids=["Bayes", "GP", "CMA-ES", "PSO"],
)
def test_continuous_choices(strategy, samples, within):
    search = Search(PLANE, branin, strategy=strategy, minimize="loss", samples=samples)
    assert search.run("run", inline=True).best["loss"] == pytest.approx(0.397887, abs=within)


def test_bayes_keeps_to_a_measured_limit_and_away_from_failures():
    def trial(config):
        return branin(config) if config["x"] > 0 else {}

    # Of the three minima, the limit rules out (9.42, 2.475), and (-3.14, 12.275) fails.
    results = Search(PLANE, trial, minimize="loss", at_most={"sum": 8}, samples=60).run(
        "run", inline=True
    )
    assert (results.best["x"], results.best["y"]) == pytest.approx((math.pi, 2.275), abs=0.3)
    assert sum(row["status"] == "ok" for row in results.rows[30:]) >= 20  # Chance: 4.


def test_bayes_is_not_blinded_by_diverged_trials():
    def trial(config):
        return {"loss": 1e30} if config["y"] > 13.5 else branin(config)

    options = {"minimize": "loss", "first": [{"x": 0, "y": 14}], "samples": 60}
    searches = (Search(PLANE, trial, seed=seed, **options) for seed in range(5))
    assert np.median([x.run(f"run{x.seed}", inline=True).best["loss"] for x in searches]) < 0.6


def test_bayes_spreads_over_a_front_of_three_objectives():
    def trial(config):
        u, v, radius = config["u"], config["v"], 1 + 4 * (config["off"] - 0.5) ** 2
        f = np.array([math.cos(u) * math.cos(v), math.cos(u) * math.sin(v), math.sin(u)]) * radius
        return dict(zip("fgh", f, strict=True))

    space = {
        "u": tune.uniform(0, math.pi / 2),
        "v": tune.uniform(0, math.pi / 2),
        "off": tune.uniform(0, 1),
    }
    late = Search(space, trial, minimize=list("fgh"), samples=60).run("run", inline=True).rows[30:]
    assert statistics.median(abs(row["off"] - 0.5) for row in late) < 0.1  # Chance: 0.25.
    assert all(max(row[name] for row in late) > 0.8 for name in "fgh")


def test_a_sparse_table_of_continuous_settings_is_searched_not_sampled(tables):
    scales = ("learning_rate", "epsilon", "l1", "l2", "linear_decay", "exponential_decay")
    space = {name: tune.loguniform(1e-11, 1e4) for name in scales}
    space |= {"beta1": tune.uniform(0, 1), "beta2": tune.uniform(0, 1)}
    table = Lookup(tables / "taskset-imdb-gru.csv")

    def losses(out, **arguments):
        search = Search(space, table, minimize="valid_loss_50", **arguments)
        return sorted(row["valid_loss_50"] for row in search.run(out, inline=True).rows)

    # The best of 1,000 (TaskSet: 0.44565). Chance finds it in 100 tries one time in ten.
    bests = [losses(f"run{seed}", samples=100, seed=seed)[0] for seed in range(3)]
    assert statistics.median(bests) == pytest.approx(0.44565, abs=1e-5)
    assert len(losses("all", strategy=Grid())) == 1000


@pytest.mark.parametrize(
    ("strategy", "arguments", "message"),
    [
        *((s, {}, "takes one objective.*Use Bayes") for s in (Annealing(), Reinforce(), DDPG())),
        (Pymoo(GA()), {}, "GA takes one objective.*Use Bayes"),
        (Optuna(samplers.CmaEsSampler()), {}, "CMA-ES takes one objective"),
        (Optuna(samplers.CmaEsSampler()), {"minimize": "a"}, "searches numbers.*Bayes"),
        (Bayes(), {"minimize": list("abcd")}, r"up to 3 objectives.*Use NSGA2\(\)"),
        (Pymoo(NSGA3(np.eye(3))), {}, "NSGA3 cannot run this search.*NSGA2"),
        (Pymoo(SMSEMOA()), {"minimize": "a"}, "SMSEMOA cannot run this search"),
        (Pymoo(MOEAD(np.eye(2))), {"at_most": {"a": 1}}, "MOEAD cannot run this search"),
    ],
)
def test_a_strategy_out_of_its_depth_says_so_before_any_trial(strategy, arguments, message):
    space = {name: tune.choice(list("pqrs")) for name in "wxyz"}
    search = Search(
        space,
        lambda config: pytest.fail("a trial ran"),
        strategy=strategy,
        **{"minimize": ["a", "b"]} | arguments,
    )
    with pytest.raises(InputError, match=message):
        search.run("run", inline=True)


def test_the_default_takes_more_than_three_objectives():
    search = Search(
        PLANE, lambda c: dict.fromkeys("abcd", c["x"]), minimize=list("abcd"), samples=5
    )
    assert len(search.run("run", inline=True).rows) == 5

"""What every strategy must do. Candidates go through the real ledger."""

import contextlib
import json
import random
from pathlib import Path

import numpy as np
import pytest
from optuna import samplers
from pymoo.algorithms.moo.nsga3 import NSGA3
from pymoo.algorithms.moo.sms import SMSEMOA
from pymoo.algorithms.soo.nonconvex.de import DE
from pymoo.algorithms.soo.nonconvex.ga import GA
from ray import tune

from raynas import DDPG, NSGA2, Annealing, Bayes, Grid, Optuna, Pymoo, Random, Reinforce, Search
from raynas.engine.controller import Controller
from raynas.engine.plan import Plan
from raynas.engine.restore import Terms
from raynas.storage.journal import Journal
from raynas.trial_result import TrialResult

pytestmark = pytest.mark.slow

BLIND = {"Random": Random(), "Grid": Grid()}
LEARNING = {
    "Bayes": Bayes(),
    "Bayes-two": Bayes(),
    "Annealing": Annealing(),
    "Reinforce": Reinforce(),
    "DDPG": DDPG(),
    "TPE": Optuna(),
    "Optuna-NSGA2": Optuna(samplers.NSGAIISampler(population_size=8, seed=0)),
    "Optuna-NSGA3": Optuna(samplers.NSGAIIISampler(population_size=8, seed=0)),
    "GA": Pymoo(GA(pop_size=8)),
    "DE": Pymoo(DE(pop_size=8)),
    "SMS-EMOA": Pymoo(SMSEMOA(pop_size=8)),
    "NSGA3": Pymoo(NSGA3(np.eye(2), pop_size=8)),
    "NSGA2": NSGA2(8),
    "NSGA2-single-point": NSGA2(9, survivors=4, tournament=4, crossover="single_point"),
}
TWO_OBJECTIVES = [LEARNING[name] for name in ("Bayes-two", "SMS-EMOA", "NSGA3")]
CUBE = {name: tune.choice([0, 1, 2]) for name in "abc"}
WIDE = {f"x{i}": tune.choice(["a", "b", "c"]) for i in range(6)}
CONDITIONAL = {
    "optimizer": tune.choice(
        [{"name": "sgd", "momentum": tune.quniform(0, 0.9, 0.3)}, {"name": "adam"}]
    ),
    "layers": [tune.randint(1, 4), tune.choice(["x", "y"])],
    "twice": tune.sample_from(lambda config: 2 * config["layers"][0]),
}


@pytest.fixture(params=[*BLIND, *LEARNING])
def strategy(request):
    return (BLIND | LEARNING)[request.param]


def total(config):
    return {"score": sum(config.values()), "size": config["a"]}


def count_c(config):
    return {"score": list(config.values()).count("c")}


def search(strategy, space, trial, minimize=(), costs=(), **arguments):
    arguments["maximize"] = [] if minimize else "score"
    minimize, costs = [minimize] if minimize else [], dict(costs)
    if any(strategy is other for other in TWO_OBJECTIVES):
        minimize.append("flat")
        costs["flat"] = lambda config: 1
    return Search(space, trial, strategy=strategy, minimize=minimize, costs=costs, **arguments)


def run(strategy, space, trial, out="run", **arguments):
    return search(strategy, space, trial, **arguments).run(out, inline=True)


def choices(rows, space):
    return [tuple(row[name] for name in space) for row in rows]


def test_it_exhausts_a_small_space_without_repeats(strategy):
    rows = run(strategy, CUBE, total, samples=100).rows
    assert len(rows) == len(set(choices(rows, CUBE))) == 27


def test_it_copes_with_a_single_choice_and_a_single_candidate(strategy):
    assert len(run(strategy, {"a": tune.randint(0, 30)}, total, "a").rows) == 30
    assert len(run(strategy, {"a": tune.choice([1])}, total, "b").rows) == 1


def test_limits(strategy):
    costs = {"price": lambda config: config["b"] + config["c"]}
    results = run(strategy, CUBE, total, costs=costs, at_most={"price": 2, "size": 1})
    assert len(results.rows) == 18
    assert results.best["score"] == 3


def test_starting_points_come_first(strategy):
    first = [dict.fromkeys(WIDE, "b"), dict.fromkeys(WIDE, "a")]
    rows = choices(run(strategy, WIDE, count_c, first=first, samples=20).rows, WIDE)
    assert rows[:2] == [("b",) * 6, ("a",) * 6]
    assert len(set(rows)) == 20


def test_conditional_spaces_give_plain_values_and_no_twins(strategy):
    def trial(config):
        assert config["twice"] == 2 * config["layers"][0]
        return {"score": config["twice"], "config": json.dumps(config)}

    rows = run(strategy, CONDITIONAL, trial).rows
    assert len(rows) == len({row["config"] for row in rows}) == (4 + 1) * 3 * 2


def test_failed_trials_do_not_stop_it(strategy):
    def trial(config):
        return {"score": float("nan") if config["x5"] == "a" else count_c(config)["score"]}

    rows = run(strategy, WIDE, trial, samples=50).rows
    assert len(rows) == 50
    assert all((row["status"] == "failed") == (row["x5"] == "a") for row in rows)


def test_results_may_come_in_any_order_while_many_are_pending(strategy):
    plan = Plan(search(strategy, WIDE, count_c, samples=70), Path())
    rng, pending, asked = random.Random(0), [], []
    with contextlib.closing(Journal(Path("journal"))) as journal:
        controller = Controller(plan, journal, Terms())
        controller.open()
        while controller.count < 70:
            while len(pending) < 20 and len(asked) < 70:
                (candidate,) = controller.ask()  # No worker is kept waiting.
                pending.append(candidate)
                asked.append(candidate.key)
            done = pending.pop(rng.randrange(len(pending)))
            controller.tell(done, TrialResult(count_c(done.config)))
    assert len(set(asked)) == 70


def test_the_same_seed_gives_the_same_search(strategy):
    a, b, c = (
        choices(run(strategy, WIDE, count_c, out, seed=seed, samples=40).rows, WIDE)
        for out, seed in zip("abc", (1, 1, 2), strict=True)
    )
    assert a == b
    if getattr(strategy, "sampler", None) is None:  # A sampler brings its own seed.
        assert (a == c) == isinstance(strategy, Grid)


def test_it_goes_on_from_the_journal(strategy):
    before = run(strategy, WIDE, count_c, samples=25).rows
    after = run(strategy, WIDE, count_c, samples=45).rows
    assert after[:25] == before
    assert len(set(choices(after, WIDE))) == 45


@pytest.mark.parametrize("name", LEARNING)
@pytest.mark.parametrize(("direction", "sign"), [("maximize", 1), ("minimize", -1)])
def test_it_learns_in_either_direction_from_what_was_recorded(name, direction, sign):
    def trial(config):
        return {"score": sign * count_c(config)["score"]}

    run(Random(), WIDE, trial, samples=100, **{direction: "score"})
    rows = run(LEARNING[name], WIDE, trial, samples=130, **{direction: "score"}).rows
    assert sum(sign * row["score"] for row in rows[100:]) / 30 > 2.7  # Chance: 2, give or take 0.2.


def test_grid_keeps_the_order_written():
    space = {"a": tune.choice([2, 1]), "b": tune.grid_search(["y", "x"])}
    rows = run(Grid(), space, lambda config: {"score": 0}).rows
    assert choices(rows, space) == [(2, "y"), (2, "x"), (1, "y"), (1, "x")]

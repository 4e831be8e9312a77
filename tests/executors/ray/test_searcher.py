"""`TuneSearcher` in a user's own `tune.Tuner`."""

import pickle
from pathlib import Path

import pytest
from optuna import samplers
from pymoo.algorithms.soo.nonconvex.ga import GA
from ray import cloudpickle, tune
from ray.tune.schedulers import ASHAScheduler

from raynas import DDPG, Bayes, Grid, InputError, Optuna, Pymoo, TuneSearcher
from searchspaces import macro

pytestmark = pytest.mark.slow

SPACE = {"x": tune.uniform(0, 1), "model": {"kind": tune.choice(["a", "b"]), "fixed": 3}}


def tuner(trainable, searcher, space, samples, callbacks=(), **settings):
    return tune.Tuner(
        trainable,
        param_space=space,
        tune_config=tune.TuneConfig(
            search_alg=searcher, num_samples=samples, reuse_actors=True, **settings
        ),
        run_config=tune.RunConfig("own", str(Path.cwd()), callbacks=list(callbacks), verbose=0),
    )


def test_it_learns_under_tunes_own_asha(shared_ray):
    def train(config):
        for step in range(1, 9):
            miss = abs(config["x"] - 0.7) + (config["model"]["kind"] == "a")
            tune.report({"score": -miss - config["model"]["fixed"] / step})

    settings = {"metric": "score", "mode": "max", "max_concurrent_trials": 1}
    asha = ASHAScheduler(max_t=8, reduction_factor=2)
    results = tuner(train, TuneSearcher(Bayes(6)), SPACE, 30, scheduler=asha, **settings).fit()
    assert (len(results), results.num_errors) == (30, 0)
    assert {1, 8} <= {result.metrics["training_iteration"] for result in results}
    assert results.get_best_result().metrics["score"] > -3 / 8 - 0.05


class Crash(tune.Callback):
    def on_step_end(self, iteration, trials, **_):
        if sum(trial.status == "TERMINATED" for trial in trials) == 5 and not Path("once").exists():
            Path("once").touch()
            raise RuntimeError("the driver fell over")


def test_tuner_restore_goes_on_without_repeats(shared_ray, monkeypatch):
    def score(config):
        return {"score": config["a"], "size": config["b"]}

    monkeypatch.setenv("TUNE_GLOBAL_CHECKPOINT_S", "0")
    space = {"a": tune.randint(0, 4), "b": tune.choice([1, 2, 3])}
    searcher = TuneSearcher(Bayes(3), maximize="score", minimize="size")
    with pytest.raises(RuntimeError, match="fell over"):
        tuner(score, searcher, space, 50, [Crash()], max_concurrent_trials=2).fit()
    results = tune.Tuner.restore(str(Path("own").resolve()), score, param_space=space).fit()
    pairs = [(result.metrics["score"], result.metrics["size"]) for result in results]
    assert len(pairs) == len(set(pairs)) == 12


@pytest.mark.parametrize(
    "strategy",
    [Grid(), DDPG(), Optuna(samplers.NSGAIISampler()), Pymoo(GA(pop_size=4))],
    ids=lambda strategy: type(strategy).__name__,
)
def test_any_strategy_survives_saving_with_trials_running(strategy):
    searcher = TuneSearcher(strategy)
    searcher.set_search_properties("loss", "min", {"x": tune.randint(0, 9)})
    seen = []
    while (config := searcher.suggest(str(len(seen)))) != searcher.FINISHED:
        seen.append(config["x"])
        searcher.on_trial_complete(str(len(seen) - 2), {"loss": 1.0}, error=len(seen) == 3)
        searcher = pickle.loads(cloudpickle.dumps(searcher))
    assert sorted(seen) == list(range(9))


def test_a_space_brings_its_costs_and_the_tuner_its_other_keys():
    searcher = TuneSearcher(space=macro(), maximize="accuracy", at_most={"macs": 2e7})
    searcher.set_search_properties(None, None, macro().params | {"lr": tune.uniform(0, 1)})
    for config in map(searcher.suggest, "abc"):
        assert macro().cost(config)["macs"] <= 2e7
        assert 0 <= config["lr"] <= 1


def test_what_is_missing_is_named():
    with pytest.raises(InputError, match="name a metric"):
        TuneSearcher().set_search_properties(None, None, SPACE)
    with pytest.raises(InputError, match="param_space"):
        TuneSearcher().set_search_properties("loss", "min", {})

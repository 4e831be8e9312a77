"""`OptunaSampler` in real studies."""

import math
import pickle
import statistics
from random import Random

import moocore
import optuna
import pytest
from optuna.trial import TrialState

from raynas import OptunaSampler
from raynas.spaces.study_space import StudySpace

optuna.logging.set_verbosity(optuna.logging.ERROR)


def conditional(trial):
    kind = trial.suggest_categorical("kind", ["linear", "net", None])
    loss = (trial.suggest_float("scale", 0.1, 1, step=0.3) - 0.4) ** 2
    if kind == "linear":
        return loss + 0.5 + 0.01 * math.log(trial.suggest_float("alpha", 1e-4, 1, log=True)) ** 2
    if kind is None:
        return loss + 1
    layers = trial.suggest_int("layers", 1, 3)
    widths = [trial.suggest_int(f"width{at}", 8, 512, log=True) for at in range(layers)]
    return loss + 0.2 * abs(layers - 2) + 0.1 * sum(math.log(x / 64) ** 2 for x in widths)


def studied(sampler, objective, count, **options):
    study = optuna.create_study(sampler=sampler, **options)
    study.optimize(objective, count)
    return study


def test_conditions_are_inferred_from_the_trials():
    space = StudySpace(studied(optuna.samplers.RandomSampler(0), conditional, 60).trials)
    rng = Random(0)
    for _ in range(100):
        params = space.params_of(space.sample(rng))
        conditional(trial := optuna.trial.FixedTrial(params))
        assert trial.params == params


def test_a_conditional_space_is_searched_better_than_at_random():
    ours, random = (
        statistics.median(studied(kind(seed=seed), conditional, 50).best_value for seed in range(5))
        for kind in (OptunaSampler, optuna.samplers.RandomSampler)
    )
    assert ours < random / 5


def test_two_directions_and_a_constraint():
    def objective(trial):
        x, *rest = (trial.suggest_float(name, 0, 1) for name in "xyz")
        trial.set_constraint("x", x - 0.5)
        return x, x**2 + sum((y - 0.7) ** 2 for y in rest)

    def volume(sampler):
        study = studied(sampler, objective, 40, directions=["maximize", "minimize"])
        points = [(-t.values[0], t.values[1]) for t in study.best_trials]
        return moocore.hypervolume(points, ref=[0, 0.3])

    whole = 0.3 * 0.5 - 0.5**3 / 3
    assert volume(OptunaSampler(seed=0)) > 0.85 * whole > volume(optuna.samplers.RandomSampler(0))


def pruned(trial):
    gap = math.log10(trial.suggest_float("lr", 1e-5, 1, log=True) / 0.003) ** 2
    gap += (trial.suggest_int("depth", 3, 33, step=5) - 13) ** 2 / 100
    for step in range(9):
        trial.report(gap + 1 / (step + 1), step)
        if trial.should_prune():
            raise optuna.TrialPruned
    return gap + 1 / 9


@pytest.mark.parametrize("pruner", ["MedianPruner", "HyperbandPruner"])
def test_a_study_in_sqlite_with_a_pruner_goes_on_in_a_new_sampler(pruner):
    options = {"storage": "sqlite:///study.db", "study_name": "a", "load_if_exists": True}
    options["pruner"] = getattr(optuna.pruners, pruner)()
    first = studied(OptunaSampler(seed=0), pruned, 18, **options)
    study = studied(pickle.loads(pickle.dumps(first.sampler)), pruned, 12, **options)
    assert {trial.state for trial in study.trials} == {TrialState.COMPLETE, TrialState.PRUNED}
    assert len({repr(trial.params) for trial in study.trials}) == 30
    assert study.best_value < 1 / 9 + 0.02


def test_failures_threads_enqueued_trials_and_ranges_that_change():
    def objective(trial):
        x = trial.suggest_float("x", 0, 1)
        y = trial.suggest_float("y", x / 2, x)
        assert x / 2 <= y <= x and trial.suggest_categorical("c", [True, 1.5, "a"])
        return math.nan if x > 0.9 else math.inf if x < 0.1 else abs(x - 0.5) + y

    study = optuna.create_study(sampler=OptunaSampler(seed=0))
    study.enqueue_trial({"x": 0.95})
    study.optimize(objective, 30, n_jobs=2)
    assert study.trials[0].state == TrialState.FAIL and study.best_value < 0.45


def test_a_small_space_outlasts_its_candidates_and_a_seed_gives_one_study():
    def values():
        study = studied(OptunaSampler(seed=1), lambda t: t.suggest_int("x", 0, 4), 12)
        return [trial.value for trial in study.trials]

    assert values() == values() and set(values()[:5]) == set(range(5))

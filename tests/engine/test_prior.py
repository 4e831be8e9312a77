"""`Search(prior=...)`."""

import dataclasses
import statistics
from pathlib import Path

import optuna
import pytest
from ray import tune

from raynas import InputError, Random, Results, Search

SPACE = {name: tune.uniform(0, 1) for name in "abcd"}


def bowl(config):
    return {"loss": sum((x - 0.3) ** 2 for x in config.values())}


def search(**options):
    return Search(SPACE, bowl, **{"minimize": "loss", "samples": 5} | options)


def study(direction="minimize"):
    made = optuna.create_study(direction=direction, sampler=optuna.samplers.RandomSampler(0))
    made.optimize(lambda t: bowl({k: t.suggest_float(k, 0, 1) for k in SPACE})["loss"], 20)
    return made


@pytest.mark.parametrize("kind", ["run", "table", "study"])
def test_a_prior_enters_once_as_stale_rows_and_its_best_comes_first(kind, capsys):
    old = search(samples=20, strategy=Random()).run("old", inline=True)
    source = {"run": "old", "table": Path("old/results.csv"), "study": study()}[kind]
    trials = source.trials if kind == "study" else ()
    rows = [trial.params | {"loss": trial.value} for trial in trials] or old.rows
    within = [row for row in rows if row["a"] <= 0.6]
    new = dataclasses.replace(search(prior=[source]), space=SPACE | {"a": tune.uniform(0, 0.6)})
    for samples in (5, 7):
        results = dataclasses.replace(new, samples=samples).run("new", inline=True)
        assert [row["status"] for row in results.rows] == ["stale"] * len(within) + ["ok"] * samples
    assert results.rows[len(within)]["loss"] == min(row["loss"] for row in within)
    assert results.rows == Results.load("new").rows and "prior" in results.rows[0]
    assert f"{20 - len(within)} " in capsys.readouterr().err.split("outside the space")[0][-60:]


def test_a_prior_on_another_scale_helps_and_a_reversed_one_is_overcome():
    def median(sign):
        found = []
        for seed in range(5):
            lines = ["a,b,c,d,loss"]
            for row in (
                search(samples=30, strategy=Random(), seed=seed + 9)
                .run(f"r{seed}", inline=True)
                .rows
            ):
                lines.append(
                    ",".join(map(str, [*map(row.get, "abcd"), sign * 100 * row["loss"] - 50]))
                )
            Path("prior.csv").write_text("\n".join(lines))
            new = search(
                samples=12 if sign >= 0 else 30, seed=seed, prior="prior.csv" if sign else ()
            )
            found.append(new.run(f"{sign}-{seed}", inline=True).best["loss"])
        return statistics.median(found)

    assert max(median(1), median(-1)) < median(0) / 2


def test_a_prior_that_cannot_serve_is_refused_by_its_cause():
    search().run("old", inline=True)
    Path("t.csv").write_text("a,b,c,d,acc\n0,0,0,0,1\n")
    wider = Search(SPACE | {"e": tune.uniform(0, 1)}, bowl, minimize="loss", prior="old")
    for bad, words in [
        (search(prior="absent"), "no run directory or table"),
        (search(prior="t.csv"), "no column 'loss'"),
        (search(prior="new"), "this run itself"),
        (search(prior="study.db"), "load_study"),
        (search(prior=[study("maximize")]), "directions are maximize"),
        (search(prior="old", minimize="error_rate"), "5 without a score"),
        (wider, "e is missing"),
    ]:
        with pytest.raises(InputError, match=words):
            bad.run("new", inline=True)
    with pytest.raises(InputError, match="not a dict"):
        search(prior=[{"a": 1}])

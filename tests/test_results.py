"""What `Results` gives for the next step of a tuning."""

import dataclasses
import random
from pathlib import Path

import numpy
import pandas
import pytest
from ray import tune
from sklearn.linear_model import Lasso, Ridge

from raynas import InputError, Results, Search

SPACE = {
    "model": tune.choice([Ridge, Lasso]),
    "settings": {"alpha": tune.loguniform(1e-3, 1), "tol": 0.01},
    "layers": tune.choice([(8,), (8, 4)]),
    "twice": tune.sample_from(lambda config: 2 * config["settings"]["alpha"]),
    "noise": tune.sample_from(lambda config: random.random()),
}


def trial(config):
    return {"loss": config["settings"]["alpha"], "received": repr(config)}


SEARCH = Search(SPACE, trial, minimize="loss", samples=6)


def test_a_rows_config_is_the_one_that_its_trial_received():
    results = SEARCH.run("a", inline=True)
    for loaded in (results, Results.load("a", search=SEARCH)):
        assert [repr(loaded.config(row)) for row in loaded.rows] == [
            row["received"] for row in loaded.rows
        ]
    results.best_config["settings"]["tol"] = 5
    assert repr(results.best_config) == results.best["received"]


def test_a_config_that_cannot_be_made_again_is_refused():
    SEARCH.run("a", inline=True)
    narrow = dataclasses.replace(SEARCH, space=SPACE | {"layers": tune.choice([(1,), (2,)])})
    for search, message in ((None, "search=search"), (narrow, "no longer has")):
        loaded = Results.load("a", search=search)
        with pytest.raises(InputError, match=message):
            loaded.config(loaded.best)


def test_the_frame_has_a_column_for_each_choice_and_metric():
    results = SEARCH.run("a", inline=True)
    frame = results.frame()
    assert len(frame) == 6
    assert frame.sort_values("loss")["settings/alpha"].iloc[0] == results.best["loss"]
    assert frame.loc[3, "loss"] == results.rows[2]["loss"]


@pytest.mark.parametrize("yields", [False, True])
def test_a_returned_object_is_left_out_with_one_warning(yields, capsys):
    def returns(config):
        objects = {"fitted": Ridge(), "both": [1, Ridge()], "table": pandas.DataFrame([[1]])}
        return {"loss": 1, "sizes": numpy.arange(2), "file": Path("a"), **objects}

    def generator(config):
        yield returns(config)

    search = Search(SPACE, generator if yields else returns, minimize="loss", samples=3)
    row = search.run("a", inline=True).best
    assert (row["sizes"], row["file"]) == ([0, 1], "a")
    assert not {"fitted", "both", "table"} & row.keys()
    assert capsys.readouterr().err.count("'fitted' is a Ridge, which is no metric") == 1

from pathlib import Path

import pytest
from torch import nn

from raynas import InputError, Latency, Stage, space
from raynas.latency.predictor import Predictor

HEADER = "stage,input,latency_ms,macs,params,numbers,device\n"


def dense(width):
    return nn.Linear(4, width, bias=False)


@space
def layer(choose, shape=(4,)):
    yield Stage("a", dense, choose("width", range(1, 31)))


def write_table(widths, per_unit=4):
    rows = (f"dense({w}),1x4,{w},{per_unit * w},{per_unit * w},{4 + w},cpu\n" for w in widths)
    Path("latency.csv").write_text(HEADER + "".join(rows))


def predictor(**settings):
    return Predictor("latency_ms", Latency(**settings), layer(), Path())


@pytest.fixture(autouse=True)
def no_profiling(monkeypatch):
    monkeypatch.setattr(Predictor, "profile", lambda self, path: "profiled again")


def test_a_table_of_other_layers_under_the_same_name_is_not_used():
    write_table(range(1, 31))
    assert predictor()({"width": 7}) == 7
    write_table(range(1, 31), per_unit=8)
    assert predictor().table == "profiled again"
    with pytest.raises(InputError, match=r"other macs or params for dense\(1\)"):
        predictor(table="latency.csv").prepare()


@pytest.mark.parametrize("missing", [2, 17])
def test_the_runs_table_is_made_again_for_a_wider_space(missing):
    write_table(set(range(1, 31)) - {missing})
    assert predictor().table == "profiled again"

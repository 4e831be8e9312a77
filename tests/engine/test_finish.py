"""Finalists, and networks trained alone."""

import dataclasses
import shlex
from pathlib import Path

import pytest
import torch
from ray import tune

from raynas import Grid, InputError, Results, Search, SearchError
from searchspaces import macro
from trials import Lookup, Subnet, Train

CONFIG = """
from ray import tune
from raynas import Grid, Search
from trials import Subnet, Supernet, Train, digits
import runpy
convnet = runpy.run_path("{example}")["convnet"]
data = digits()
space = convnet().only(depth=[2], w0=[2, 8], w1=[4, 8, 32])
search = Search(
    space,
    Subnet(data, weights=Supernet(8), calibrate=200),
    strategy=Grid(),
    maximize="accuracy",
    minimize="macs",
    finish=Train(data, 10, inherit=True),
    finalists=2,
    require=dict(test_accuracy=0.8),
)
""".format(example=Path(__file__).parents[2] / "examples" / "digits.py")


def accuracy(network, split):
    inputs, targets = next(split.in_order(len(split), torch.device("cpu")))
    return int((network(inputs).argmax(1) == targets).sum()) / len(targets)


@pytest.mark.slow
def test_finalists_are_trained_tested_shown_and_exported(cli, write, data):
    assert "for the finalists" in cli("check", write(CONFIG)).out
    done = cli("search", "config.py", "--inline")
    results = Results.load("runs/config")
    best, least = results.final
    assert (done.status, len(results.rows)) == (0, 6)
    assert {best["arch"], least["arch"]} == {results.front[0]["arch"], results.front[-1]["arch"]}
    assert f"{best['test_accuracy']:.4f}" in done.out.split("The finalists:")[1]
    assert done.out == cli("show", "runs/config").out
    assert "test_accuracy" in Path("runs/config/final.csv").read_text()
    for row in (best, least):
        assert accuracy(results.model(row), data.test) == row["test_accuracy"]
    assert accuracy(results.model(results.front[0]), data.valid) == results.front[0]["accuracy"]
    assert accuracy(results.model(best["arch"]), data.valid) == best["accuracy"]
    assert best["accuracy"] > results.front[0]["accuracy"]
    for row, limit in ((best, []), (least, ["--at-most", f"macs={least['macs']}"])):
        exported = cli("export", "runs/config", "-o", "a.pt2", *limit).out
        assert (
            f"accuracy {row['accuracy']:.4f} (as trained alone: {row['accuracy']:.4f})" in exported
        )

    missed = cli("search", write(CONFIG.replace("=0.8", "=1.1")), "--inline")
    assert (missed.status, "the best finalist has test_accuracy" in missed.err) == (1, True)
    assert Results.load("runs/config").final == [best, least]  # Nothing was trained again.
    cli("search", write(CONFIG.replace("data, 10", "data, 2")), "--inline")
    assert [row["step"] for row in Results.load("runs/config").final] == [2, 2]


@pytest.mark.slow
def test_deleted_weights_come_with_the_command_that_trains_them_again(cli, write):
    config = CONFIG.split("search = ")[0] + (
        'search = Search(space | {"lr": tune.loguniform(0.01, 0.1)}, Train(data, 2), '
        'maximize="accuracy", samples=3)'
    )
    cli("search", write(config), "--inline")
    results = Results.load("runs/config")
    worst = min(results.rows, key=lambda row: row["accuracy"])
    refused = cli(
        "export", "runs/config", "--arch", f"{worst['arch']},lr={worst['lr']}", "-o", "a.pt2"
    )
    assert (refused.status, "were deleted to save disk" in refused.err) == (2, True)
    trained = cli(*shlex.split(refused.err.split("To train them: raynas ")[1]))
    assert f"{worst['accuracy']:.4f}" in trained.out
    assert "test_accuracy" in trained.out
    assert Path(trained.out.splitlines()[-1]).exists()
    again = Results.load("runs/config")
    assert (again.rows, again.final) == (results.rows, [])
    assert isinstance(again.model(worst), torch.nn.Module)


@pytest.mark.slow
def test_one_network_is_trained_alone_before_any_search(cli, write):
    plain = CONFIG.split("    finish=")[0] + ")"
    trained = cli("train", write(plain), "--arch", "depth=2,w0=8,w1=32")
    assert (trained.status, "test_accuracy" in trained.out) == (0, True)
    assert not Path("runs/config/supernet.safetensors").exists()
    assert cli("export", "runs/config", "--arch", "depth=2,w0=8,w1=32", "-o", "a.pt2").status == 0
    wrong = cli("train", "config.py", "--arch", "depth=2,w0=3,w1=32")
    assert (wrong.status, "w0: 3 is not one of 2, 8" in wrong.err) == (2, True)
    assert cli("search", "config.py", "--inline").status == 0


def test_a_published_text_form_may_be_followed_by_other_choices():
    space = macro() | {"lr": tune.uniform(0, 1), "aug": {"size": tune.choice([1, 2])}}
    values = space.candidate("01201201, lr=0.5,aug/size=2").values
    assert space.spell(values) == "01201201,lr=0.5,aug/size=2"
    assert space.format(space.spell(values)) == "01201201"


def line(config):
    return {"score": config["x"], "size": config["x"]}


def second(config):
    if config["x"] == 50 and Path("broken").exists():
        raise ValueError("no")
    return {"score": -abs(config["x"] - 50)}


LINE = Search(
    {"x": tune.randint(0, 101)},
    line,
    strategy=Grid(),
    maximize="score",
    minimize="size",
    finish=second,
)


def test_finalists_are_spread_along_the_front_and_ranked_anew():
    final = LINE.run("a", inline=True).final
    assert [row["x"] for row in final] == [50, 25, 75, 0, 100]
    assert [row["size"] for row in final] == [50, 25, 75, 0, 100]  # As the search measured it.
    single = dataclasses.replace(LINE, minimize=(), finalists=3).run("a", inline=True)
    assert {row["x"] for row in single.final} == {98, 99, 100}
    assert dataclasses.replace(LINE, finish=None).run("a", inline=True).final == []


@pytest.mark.slow
def test_a_failed_finalist_is_a_row_and_is_tried_again():
    Path("broken").touch()
    assert LINE.run("a", inline=True).final[-1]["status"] == "failed"
    Path("broken").unlink()
    assert LINE.run("a", inline=True).final[0]["x"] == 50
    with pytest.raises(SearchError, match=r"every finalist failed\. The first: ZeroDivision"):
        dataclasses.replace(LINE, finish=lambda config: 1 / 0).run("a", inline=True)


@pytest.mark.slow
def test_finalists_of_a_table_are_ranked_by_what_training_measures(convnet, data):
    Path("t.csv").write_text("arch;proxy\ndepth=2,w0=2,w1=4;9\ndepth=2,w0=16,w1=32;1\n")
    space = convnet(shape=data.shape, classes=10)
    search = Search(space, Lookup("t.csv"), maximize="proxy", finish=Train(data, 3))
    assert [row["proxy"] for row in search.run("a", inline=True).final] == [1, 9]


def test_a_finishs_faults_show_before_the_search(convnet, data, weights):
    trial = Subnet(data, weights=weights)
    search = Search(convnet(), trial, maximize="accuracy", require={"test_accuracy": 0.9})
    with pytest.raises(InputError, match="no metric 'test_accuracy'"):
        search.run("a", inline=True)
    with pytest.raises(InputError, match="leave `model` out"):
        dataclasses.replace(search, finish=Train(data, 1, model=print)).run("a", inline=True)
    assert not Path("a").exists()

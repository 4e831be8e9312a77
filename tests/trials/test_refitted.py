"""Searches of a refitted model: baselines, INT8 files, races, intervals and distilled finalists."""

import dataclasses
import json
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from torch import nn

from raynas import Grid, InputError, Latency, Results, Search
from raynas.latency import profiling, timing
from raynas.storage.comparison import comparison, encoded, margin
from raynas.trained import front_latency
from searchspaces import shrink
from searchspaces.shrinking import calibration
from trials import Data, Subnet, Supernet, Train, digits, fine_tuned
from trials.scoring.agreement import is_lost

CONFIG = """
import torch
from torch import nn
from raynas import Latency, Search
from searchspaces import shrink
from trials import Data, Subnet, Train

saved = torch.load("saved.pt")
model = nn.Sequential(nn.Flatten(), nn.Linear(64, 96), nn.ReLU(), nn.Linear(96, 64), nn.ReLU())
model.append(nn.Linear(64, 10)).load_state_dict(saved["weights"])
data = Data(*saved["splits"])
space = shrink(model, data=data)
trial = Subnet(data, weights=space.weights, race=True)
search = Search(space, trial, maximize="accuracy", minimize="macs", samples=10)
"""
GOAL = {"maximize": "accuracy", "minimize": "macs"}


@pytest.fixture(scope="module")
def splits():
    inputs, labels = next(digits().train.plain().in_order(2000, torch.device("cpu")))
    order = torch.randperm(len(labels), generator=torch.Generator().manual_seed(0))
    return [(inputs[rows].contiguous(), labels[rows]) for rows in order.tensor_split([600, 900])]


@pytest.fixture(scope="module")
def model(splits):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Flatten(), nn.Linear(64, 96), nn.ReLU(), nn.Linear(96, 64), nn.ReLU())
    optimizer = torch.optim.AdamW(model.append(nn.Linear(64, 10)).parameters(), 0.01)
    for _ in range(60):
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(splits[0][0]), splits[0][1]).backward()
        optimizer.step()
    return model.eval()


@pytest.fixture
def config(model, splits, write):
    torch.save({"weights": model.state_dict(), "splits": splits}, "saved.pt")
    return lambda old="", new="": write(CONFIG.replace(old, new))


def accuracy_of(file, split):
    session, (inputs, labels) = onnxruntime.InferenceSession(file), split
    answers = [session.run(None, {"input": x[None].numpy()})[0].argmax() for x in inputs]
    return float((np.array(answers) == labels.numpy()).mean())


def in_int8(results):
    return next(row for row in results.rows if row["precision"] == "int8")


def test_from_config_to_an_int8_file(cli, config, model, splits, monkeypatch):
    done, results = cli("search", config(), "--inline"), Results.load("runs/config")
    original, quantised = results.original, in_int8(results)
    assert done.status == 0
    assert results.rows[:2] == [original, quantised]
    assert original["test_accuracy"] == pytest.approx(
        float((model(splits[2][0]).argmax(1) == splits[2][1]).double().mean())
    )
    assert all("test_accuracy" in row for row in results.front)
    assert "original, fp32" in done.out
    assert "original, int8" in done.out

    # The refit is kept in the run, and so is the file that was scored, though off the front.
    monkeypatch.setattr(calibration, "refit", None)
    assert cli("search", config("samples=10", "samples=12"), "--inline").status == 0
    Path("saved.pt").unlink()
    assert cli("export", "runs/config", "--arch", quantised["arch"], "-o", "a.onnx").status == 0
    assert "MatMulInteger" in {node.op_type for node in onnx.load("a.onnx").graph.node}
    assert accuracy_of("a.onnx", splits[1]) == quantised["accuracy"]
    assert accuracy_of("a.onnx", splits[2]) == quantised["test_accuracy"]
    refused = cli("export", "runs/config", "--arch", quantised["arch"], "-o", "a.pt2")
    assert (refused.status, "precision=fp32" in refused.err) == (2, True)

    rows = [row for row in Results.load("runs/config").rows if row["status"] == "ok"]
    close = [row for row in rows if row["accuracy"] >= original["accuracy"] - 0.02]
    wanted = min(close, key=lambda row: (row["macs"], -row["accuracy"]))
    done = cli("export", "runs/config", "--within", "accuracy=0.02", "-o", "a.pt")
    assert wanted["arch"] in done.out
    assert wanted["macs"] < original["macs"] / 2
    for text, cause in {
        "accuracy=2": "0.02 is two points",
        "accuracy=-0.1": "is negative",
        "test_accuracy=0.1": "never used to choose",
        "acuracy=0.1": "Did you mean 'accuracy'",
    }.items():
        refused = cli("export", "runs/config", "--within", text, "-o", "b.pt")
        assert (refused.status, cause in refused.err) == (2, True)


def test_the_first_allocation_is_among_the_best_within_a_limit(model, splits):
    data = Data(*splits[:2])
    space = shrink(model, data=data, precisions=["fp32"])
    limit = {"macs": space.cost(space.largest)["macs"] / 2}
    trial = Subnet(data, weights=space.weights)
    search = Search(space, trial, minimize="loss", at_most=limit, samples=2)
    every = dataclasses.replace(search, strategy=Grid(), samples=None).run("every", inline=True)
    losses = sorted(row["loss"] for row in every.rows if row["status"] == "ok")
    assert len(losses) > 5
    assert search.run("allocated", inline=True).best["loss"] in losses[:2]


def test_another_test_split_is_scored_anew(model, splits):
    space = shrink(model, data=Data(*splits), precisions=["fp32"])

    def tested(*test):
        trial = Subnet(Data(*splits[:2], *test), weights=space.weights)
        row = Search(space, trial, samples=1, **GOAL).run("run", inline=True).original
        return row.get("test_accuracy")

    assert tested(splits[2]) > 0.8
    assert tested((splits[2][0], (splits[2][1] + 1) % 10)) < 0.1
    assert tested() is None


def test_a_race_is_lost_by_a_clear_gap_only():
    incumbent = torch.rand(256, generator=torch.Generator().manual_seed(0))
    noise = torch.tensor([0.1, -0.1]).repeat(128) + 0.001
    assert not is_lost(incumbent[:16] + 1, incumbent)
    assert is_lost(incumbent[:32] + 0.01, incumbent)
    assert not is_lost((incumbent + noise)[:128], incumbent)
    assert is_lost(incumbent + noise, incumbent)


def test_intervals_cover_the_true_difference_95_times_in_100():
    rng, covered = np.random.default_rng(0), 0
    for _ in range(1000):
        cells = rng.choice(4, 500, p=[0.85, 0.04, 0.02, 0.09])  # Both right, each alone, neither.
        one, other = np.isin(cells, [0, 1]), np.isin(cells, [0, 2])
        covered += abs(one.mean() - other.mean() - 0.02) <= margin(encoded(one), encoded(other))
    assert 930 <= covered <= 975


def test_distilled_finalists_recover_and_their_int8_files_earn_their_scores(cli, config, splits):
    text = "samples=1, finish=Train(data, 8, distill=True, lr=3e-3), finalists=1"
    config("samples=10", text)
    cut = "space.only(layer1_out=[0.25], layer3_out=[0.25], precision=['int8'])"
    file = Path("config.py")
    file.write_text(file.read_text().replace("Search(space,", f"Search({cut},"))
    assert cli("search", "config.py", "--inline").status == 0
    results = Results.load("runs/config")
    (before,), (after,) = results.rows, results.final
    assert after["loss"] < before["loss"]
    assert cli("export", "runs/config", "--arch", after["arch"], "-o", "a.onnx").status == 0
    assert accuracy_of("a.onnx", splits[2]) == after["test_accuracy"]


def test_a_supernet_starts_from_the_refit(model, splits):
    data = Data(*splits[:2])
    space = shrink(model, data=data, precisions=["fp32"])
    settings = {"first": [dict.fromkeys(space.largest, 0.25)], "samples": 1, **GOAL}
    rows = [
        Search(space, Subnet(data, weights=weights), **settings).run(name, inline=True).rows[0]
        for name, weights in (("plain", space.weights), ("trained", Supernet(1, lr=1e-9)))
    ]
    assert rows[1]["loss"] == pytest.approx(rows[0]["loss"], rel=1e-4)


def test_own_classes_need_a_fine_tuned_teacher(model, splits, capsys):
    data = Data(*((x, y % 2) for x, y in splits[:2]), class_names=["even", "odd"])
    with pytest.raises(InputError, match=r"10 classes and the data 2.*fine_tuned"):
        Search(shrink(model, data=data), Train(data, 1, distill=True), **GOAL).run("a", inline=True)
    tuned, again = (fine_tuned(model, data, 1, cache="tuned.safetensors") for _ in range(2))
    inputs, labels = splits[2]
    assert (tuned(inputs).argmax(1) == labels % 2).double().mean() > 0.9
    assert again(inputs).equal(tuned(inputs))
    assert capsys.readouterr().err.count("Fine-tuning the model") == 1
    assert model(inputs).shape[1] == 10


def test_int8_is_not_timed_in_torch(model, splits):
    data = Data(*splits[:2])
    space, costs = shrink(model, data=data), {"latency_ms": Latency("torch")}
    with pytest.raises(InputError, match=r'precisions=\["fp32"\]'):
        Search(space, Subnet(data, weights=space.weights), costs=costs, **GOAL).run(
            "a", inline=True
        )


@pytest.mark.slow
def test_profiling_and_timing_go_on_where_they_stopped(cli, config, monkeypatch):
    monkeypatch.setattr(profiling, "STAGE_SECONDS", 0.01)
    monkeypatch.setattr(profiling, "NETWORK_SECONDS", 0.01)
    monkeypatch.setattr(front_latency, "FILE_SECONDS", 0.02)
    path = config('"macs", samples=10', '"ms", costs={"ms": Latency()}, samples=4')
    calls = {"_stage": [], "_ratio_and_size": []}

    def interrupt(owner, name, at):
        method, seen = getattr(owner, name), calls[name]

        def counted(self, subject, *rest):
            seen.append(str(subject["arch"] if isinstance(subject, dict) else subject))
            if len(seen) == at:
                raise KeyboardInterrupt
            return method(self, subject, *rest)

        monkeypatch.setattr(owner, name, counted)

    interrupt(profiling._Profiler, "_stage", 9)
    interrupt(front_latency._Timer, "_ratio_and_size", 2)
    assert [cli("search", path, "--inline").status for _ in range(3)] == [130, 130, 0]
    assert all(len(seen) == len(set(seen)) + 1 for seen in calls.values())
    assert not list(Path("runs/config").glob("*.partial"))
    assert " int8," in Path("runs/config/latency-ms.csv").read_text()
    results = Results.load("runs/config")
    assert in_int8(results)["file_mb"] < results.original["file_mb"] / 2
    assert all(member.gain for member in comparison(results.history).members)

    # A network that the search has not timed is exported once, and that file is timed.
    exports, export = [], torch.onnx.export
    monkeypatch.setattr(torch.onnx, "export", lambda *a, **k: exports.append(1) or export(*a, **k))
    monkeypatch.setattr(timing, "milliseconds", lambda call, *_: len(call()))
    timed = {row["arch"] for row in results.rows}
    arch = next(
        x
        for w in (0.25, 0.5, 0.75)
        if (x := f"layer1_out={w},layer3_out=1.0,precision=fp32") not in timed
    )
    done = cli("export", "runs/config", "--arch", arch, "-o", "a.onnx")
    assert ("Its ms is 1 measured" in done.out, exports) == (True, [1])
    assert json.loads(cli("show", "runs/config", "--json").out) == results.front


@pytest.mark.slow
def test_on_ray_the_scores_are_those_of_one_process(cli, config):
    path = config("samples=10", "samples=2, workers=1")
    assert cli("search", path).status == cli("search", path, "--inline", "--out", "own").status == 0
    rows = [Results.load(run).rows for run in ("runs/config", "own")]
    for one, other in zip(*rows, strict=True):
        assert one["loss"] == pytest.approx(other["loss"], rel=1e-4)

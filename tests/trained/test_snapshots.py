"""What was trained can always be exported, and `export` hands over the best within the limits."""

import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import torch
from torch import nn
from torchvision import models

from raynas import Results, runner
from raynas.networks.batch import InputSpec
from raynas.networks.export import export
from raynas.networks.snapshot import Snapshot

pytestmark = pytest.mark.slow

RUN = "runs/config"
CONFIG = """
import numpy as np
from sklearn.model_selection import train_test_split
from torch import nn
from raynas import Grid, Search, Stage, space
from trials import Data, Subnet, Supernet, Train

table = np.load("table.npy")
x, valid_x, y, valid_y = train_test_split(table[:, 1:], table[:, 0].astype(int))
data = Data((x, y), (valid_x, valid_y))

class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.linear, self.norm = nn.Linear(x.shape[1], width), nn.BatchNorm1d(width)

    def forward(self, inputs):
        hidden = self.norm(self.linear(inputs.view(inputs.size(0), -1)))
        return hidden.relu()

@space
def net(choose, classes):
    width = choose("width", [1, 4, 16, 64])
    yield Stage("block", Block, width)
    yield Stage("head", nn.Linear, width, classes)

search = Search(net(), TRIAL, maximize="accuracy", minimize="params", strategy=Grid())
"""
TRIALS = {"subnet": "Subnet(data, weights=Supernet(6))", "train": "Train(data, 4)"}


def edit(old, new, *files):
    for file in files or ["config.py"]:
        text = Path(file).read_text()
        assert old in text
        Path(file).write_text(text.replace(old, new))


@pytest.fixture
def table():
    x = np.random.default_rng(0).normal(size=(600, 5)).astype("float32")
    np.save("table.npy", np.column_stack([x[:, :4].argmax(1), x]).astype("float32"))
    return x


@pytest.fixture(params=TRIALS)
def outputs(request, cli, write, table):
    """Those of the best network of a finished search."""
    write(CONFIG.replace("TRIAL", TRIALS[request.param]))
    assert cli("search", "config.py", "--inline").status == 0
    results = Results.load(RUN)
    return results.model(results.best)(torch.from_numpy(table)).detach().numpy()


def exported(cli, table, *flags):
    done = cli("export", RUN, "-o", "best.pt2", *flags)
    assert done.status == 0, done.err
    return done, torch.export.load("best.pt2").module()(torch.from_numpy(table)).detach().numpy()


def test_it_exports_after_any_edit_and_without_its_data_or_config(cli, outputs, table):
    best = Results.load(RUN).best
    score = f"accuracy {best['accuracy']:.4f}"
    done, found = exported(cli, table)  # The split has no seed.
    assert (f"{score} (in the search: " in done.out, "warning" in done.err) == (True, False)
    assert np.allclose(found, outputs, atol=1e-5)
    assert cli("search", "config.py", "--inline").status == 0

    edit("hidden = ", "renamed: object = ")
    edit("hidden.relu()", "nn.functional.relu(renamed)")
    done, found = exported(cli, table, "--config", "config.py")
    assert (f"{score} (in the search: " in done.out, "warning" in done.err) == (True, False)

    edit("functional.relu", "functional.gelu")
    done, found = exported(cli, table, "--config", "config.py")
    assert "its code gives other outputs" in done.err
    assert f"{score} (in the search: " in done.out
    assert np.allclose(found, outputs, atol=1e-5)

    np.save("table.npy", np.load("table.npy")[1:])
    done, found = exported(cli, table)
    assert ("not scored again" in done.out, score in done.out) == (True, True)
    assert np.allclose(found, outputs, atol=1e-5)

    for file in ("table.npy", "config.py", f"{RUN}/supernet.safetensors"):
        Path(file).unlink(missing_ok=True)
    assert np.allclose(exported(cli, table, "--arch", best["arch"])[1], outputs, atol=1e-5)
    assert cli("export", RUN, "-o", "best.onnx").status == 0
    (found,) = onnxruntime.InferenceSession("best.onnx").run(None, {"input": table})
    assert np.allclose(found, outputs, atol=1e-4)
    for file in Path(RUN).rglob("*.*"):
        assert not any(row.tobytes() in file.read_bytes() for row in table[:50]), file


def test_without_a_snapshot_a_network_must_earn_its_score(cli, outputs, table):
    shutil.rmtree(f"{RUN}/networks")  # As after a kill.
    edit("hidden.relu()", "nn.functional.relu(hidden)")
    assert np.allclose(exported(cli, table, "--config", "config.py")[1], outputs, atol=1e-5)
    edit("functional.relu", "functional.gelu")
    done = cli("export", RUN, "-o", "other.pt2", "--config", "config.py")
    assert (done.status, "does not earn its recorded score" in done.err) == (2, True)


def test_a_model_with_a_fresh_head_from_a_module_exports_and_goes_on(write):
    helper = """
        from torch import nn
        import searchspaces
        def make():
            layers = nn.Flatten(), nn.Linear(64, 32), nn.ReLU(), nn.Linear(32, 10)
            return searchspaces.shrink(nn.Sequential(*layers), shape=(1, 8, 8))
    """
    write(helper, "helper.py")
    write(
        "import helper, raynas, trials\n"
        "trial = trials.Subnet(trials.digits(), weights=trials.Supernet(1))\n"
        "search = raynas.Search(helper.make(), trial, maximize='accuracy', samples=2)"
    )
    for command in (*[["search", "config.py", "--inline"]] * 2, ["export", RUN, "-o", "a.pt"]):
        done = subprocess.run(
            [sys.executable, "-m", "raynas", *command], capture_output=True, text=True
        )
        assert (done.returncode, "as it was stored" in done.stderr) == (0, False), done.stderr


def test_weights_outlast_a_limit_that_nothing_meets(cli, write, table):
    write(CONFIG.replace("TRIAL", "Train(data, 4), at_least={'accuracy': 1.01}"))
    assert cli("search", "config.py", "--inline").status == 1
    edit("1.01", "0.1")
    assert cli("search", "config.py", "--inline").status == 0
    results = Results.load(RUN)
    assert len(results.front) > 1
    assert all(results.checkpoint(row).exists() for row in results.front)
    assert exported(cli, table)


def parameters(file="best.pt2"):
    return sum(x.numel() for x in torch.export.load(file).module().parameters())


def test_no_finalist_over_a_tightened_limit_is_exported(cli, write, table, monkeypatch):
    finish = "finish=Train(data, 6), finalists=1, at_most={'params': 10_000}"
    write(CONFIG.replace("TRIAL", f"{TRIALS['subnet']}, {finish}"))
    cli("search", "config.py", "--inline")
    assert Results.load(RUN).final[0]["params"] > 60
    edit("10_000", "60")

    def interrupt(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr(runner, "_train_finalists", interrupt)
    assert cli("search", "config.py", "--inline").status == 130
    exported(cli, table)
    assert parameters() <= 60
    assert Results.load(RUN).final[0]["status"] == "infeasible"


def test_a_better_row_beats_a_finalist(cli, write, table):
    write(CONFIG.replace("TRIAL", "Train(data, 8), finish=Train(data, 9), finalists=2"))
    edit("[1, 4, 16, 64]", "[1, 8, 64]")
    edit("Train(data, 9)", "Train(data, 1, lr=1e-5)")
    cli("search", "config.py", "--inline")
    results = Results.load(RUN)
    for limit in (100, 10_000):
        row = results.pick(at_most={"params": limit})
        assert row["accuracy"] > max(finalist["accuracy"] for finalist in results.final)
        done, _ = exported(cli, table, "--at-most", f"params={limit}")
        assert f"accuracy {row['accuracy']:.4f} (in the search" in done.out


def test_finalists_that_diverge_show_no_scores(cli, write, table):
    write(CONFIG.replace("TRIAL", f"{TRIALS['subnet']}, finish=Train(data, 3, lr=1e30)"))
    done = cli("search", "config.py", "--inline")
    assert (done.status, "The fault is in `finish`" in done.err) == (1, True)
    assert "raynas export" not in done.err
    assert "accuracy" not in done.out.split("The finalists:")[1]
    assert all(row.keys().isdisjoint({"accuracy", "loss"}) for row in Results.load(RUN).final)


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.gru = nn.Embedding(9, 8), nn.GRU(8, 8, batch_first=True)
        self.layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
        self.token, self.scale = nn.Parameter(torch.randn(1, 1, 8)), torch.rand(8)

    def forward(self, ids):
        x = torch.cat([self.token.expand(ids.shape[0], -1, -1), self.embedding(ids)], 1)
        return self.gru(self.layer(x * self.scale))[0].reshape(ids.shape[0], -1)


@pytest.mark.parametrize(
    ("make", "example", "suffixes"),
    [
        (lambda: models.shufflenet_v2_x0_5(num_classes=3), torch.rand(7, 3, 32, 32), [".pt"]),
        (Attention, torch.arange(35).view(7, 5) % 9, [".pt", ".pt2", ".onnx"]),
    ],
)
def test_a_stored_graph_is_the_network(make, example, suffixes):
    network = make().eval()
    Path("networks").mkdir()
    snapshot = Snapshot.of(network, InputSpec.of(example), {}, "")
    snapshot.write(path := Path("networks/a.safetensors"), None, {})
    recorded = Snapshot.read(path).recorded()
    for suffix in suffixes:
        forward, _ = export(recorded, example, Path(f"a{suffix}"), {})
        for size in (1, 5):
            assert torch.allclose(forward(example[:size]), network(example[:size]), atol=1e-4)


def test_a_network_that_branches_on_its_input_gets_no_graph():
    class Branching(nn.Module):
        def forward(self, x):
            return x if x.sum() > 0 else -x

    class ThroughNumpy(nn.Module):
        def forward(self, x):
            return torch.from_numpy(np.sort(x.numpy()))

    for network in (Branching(), ThroughNumpy()):
        assert Snapshot.of(network, InputSpec.of(torch.rand(7, 3)), {}, "").graph is None


def test_an_edit_that_only_a_marker_value_reaches_does_not_change_the_network(cli, write, table):
    table[::2, 0] = -1
    np.save("table.npy", np.column_stack([table[:, :4].argmax(1), table]).astype("float32"))
    write(CONFIG.replace("TRIAL", TRIALS["train"]))
    edit("inputs.view(", "inputs.masked_fill(inputs == -1, 0.0).view(")
    cli("search", "config.py", "--inline")
    before = exported(cli, table)[1]
    edit("-1, 0.0", "-1, 99.0")
    done, after = exported(cli, table, "--config", "config.py")
    assert ("as it was stored" in done.err, np.allclose(after, before, atol=1e-5)) == (True, True)


def test_a_stale_network_exports_by_name_when_all_new_trainings_fail(cli, write, table):
    write(CONFIG.replace("TRIAL", TRIALS["train"]))
    cli("search", "config.py", "--inline")
    best, before = Results.load(RUN).best, exported(cli, table)[1]
    edit("data, 4", "data, 4, lr=1e30")
    assert (
        "all 4 trials failed" in cli("search", "config.py", "--inline", "--changed", "rescore").err
    )
    done, after = exported(cli, table, "--arch", best["arch"])
    assert ("stale" in done.err, np.allclose(after, before, atol=1e-5)) == (True, True)

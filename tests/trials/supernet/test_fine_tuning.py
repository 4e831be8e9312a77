"""Searching from trained weights: `Supernet(start=...)`, the sandwich rule, and shrunk models."""

import copy
from pathlib import Path

import onnx
import onnxruntime
import pytest
import torch
from safetensors.torch import load_file
from torch import nn
from torchvision.models.resnet import BasicBlock

from raynas import InputError, Results, Search, Stage, runner, space
from searchspaces import shrink
from trials import Data, Subnet, Supernet
from trials.supernet import training
from trials.training import channels_last

CPU = torch.device("cpu")


def network(classes):
    stem = nn.Conv2d(1, 32, 3, 2, 1), nn.BatchNorm2d(32), nn.ReLU()
    return nn.Sequential(*stem, BasicBlock(32, 32), nn.Flatten(), nn.Linear(512, classes))


def shrunk(model):
    return shrink(model, shape=(1, 8, 8))


def search(networks, data, weights, calibrate=200, **more):
    trial = Subnet(data, weights=weights, calibrate=calibrate)
    return Search(networks, trial, maximize="accuracy", minimize="macs", **{"samples": 3} | more)


def original(results, networks):
    return next(row for row in results.rows if row["arch"] == networks.format(networks.largest))


@pytest.fixture(scope="module")
def model(data):
    torch.manual_seed(0)
    model = network(10)
    optimizer = torch.optim.Adam(model.parameters(), 0.003)
    for _ in range(3):
        for inputs, targets in data.train.in_order(50, CPU):
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(inputs), targets).backward()
            optimizer.step()
    return model.eval()


@pytest.mark.parametrize("saved", [None, "plain", "DataParallel", "checkpoint"])
@pytest.mark.slow
def test_the_largest_subnet_gives_the_originals_logits(model, data, saved):
    """A file of the model's own weights is renamed and sorted as the space's are."""
    networks = shrunk(network(10) if saved else model)
    state = (model if saved == "plain" else nn.DataParallel(model)).state_dict()
    torch.save({"epoch": 3, "state_dict": state} if saved == "checkpoint" else state, "model.pth")
    weights = "model.pth" if saved else networks.weights
    results = search(networks, data, weights, calibrate=0).run("run", inline=True)
    inputs, targets = next(data.valid.in_order(1000, CPU))
    row, logits = original(results, networks), model(inputs)
    assert torch.allclose(results.model(row)(inputs), logits, atol=1e-4)
    assert row["accuracy"] == pytest.approx(float((logits.argmax(1) == targets).float().mean()))


@pytest.mark.slow
def test_the_sandwich_rule_mends_the_smallest_and_spares_the_largest(model, data):
    networks = shrunk(model)
    first = [{name: min(choice.categories) for name, choice in networks.params.items()}]
    before, after = (
        search(networks, data, weights, first=first, samples=2).run(out, inline=True).rows
        for out, weights in (("cut", networks.weights), ("tuned", Supernet(3, lr=0.003)))
    )
    assert after[0]["accuracy"] > max(0.88, before[0]["accuracy"])
    assert after[1]["accuracy"] > before[1]["accuracy"] - 0.02


def test_a_step_runs_both_ends_and_two_others_which_learn_from_the_largest():
    ran = []

    class Constant(nn.Linear):
        def forward(self, x):
            ran.append(self.in_features)
            return super().forward(x[:, : self.in_features] * 0)

    @space
    def widths(choose):
        width = choose("width", [2, 4, 1, 3])
        yield Stage(f"of{width}", Constant, width, 3)

    start = {f"of{n}.weight": torch.zeros(3, n) for n in (1, 2, 3, 4)}
    start |= {f"of{n}.bias": torch.zeros(3) for n in (1, 2, 3)}
    start["of4.bias"] = torch.tensor([0.0, 5, -5])
    split = torch.rand(30, 4), torch.arange(30) % 3
    recipe = Supernet(1, method="sandwich", start=start, batch=30, lr=0.1)
    trained = load_file(runner.train(search(widths(), Data(split, split), recipe), "run"))
    assert ran[-4:-2] == [4, 1]
    assert trained["of1.bias"].sign().tolist() == [-1, 1, -1]  # The targets favour no class.


def test_other_classes_get_a_new_head_only_with_training(data, capsys):
    networks = shrunk(network(1000))
    for weights in (networks.weights, Supernet(0, start=networks.weights)):
        with pytest.raises(InputError, match="for 1,000 classes, and the data has 10"):
            search(networks, data, weights).run("refused", inline=True)
    recipe = Supernet(1, start=networks.weights, lr=0, batch=1000)
    trained = load_file(runner.train(search(networks, data, recipe), "run"))
    assert "the head is made anew" in capsys.readouterr().err
    for name, old in networks.weights.items():
        if name.endswith(("weight", "bias")):
            assert len(trained[name]) == (10 if len(old) == 1000 else len(old))
            assert torch.equal(trained[name], old[: len(trained[name])]) == (len(old) != 1000)


def test_a_start_of_another_model_is_refused(model, data):
    other = network(10)
    other[3] = nn.Identity()
    with pytest.raises(InputError, match=r"start .* the tensor layer3\.conv1\.weight is missing"):
        search(shrunk(model), data, Supernet(1, start=other.state_dict())).run("run", inline=True)


@pytest.mark.slow
def test_fine_tuning_cut_short_ends_with_the_very_same_weights(model, data, monkeypatch):
    fine_tuning, write = (
        search(shrunk(model), data, Supernet(2, batch=400)),
        training.write_weights,
    )
    whole = load_file(runner.train(fine_tuning, "a/run"))

    def write_and_stop(path, tensors, notes):
        write(path, tensors, notes)
        if notes["epochs"] == "1":
            raise KeyboardInterrupt

    monkeypatch.setattr(training, "write_weights", write_and_stop)
    with pytest.raises(KeyboardInterrupt):
        runner.train(fine_tuning, "b/run")
    resumed = load_file(runner.train(fine_tuning, "b/run"))
    assert all(torch.equal(whole[name], resumed[name]) for name in whole)


@pytest.mark.parametrize(("side", "stride"), [(1, 1), (2, 2), (2, 1)])
def test_sparing_the_padding_changes_no_gradient(side, stride):
    conv, x = nn.Conv2d(64, 8, 3, stride, 1), torch.randn(5, 64, side, side)
    channels_last.prepare_training(spared := copy.deepcopy(conv))
    for layer in (spared, conv):
        layer(x).square().sum().backward()
    assert torch.allclose(spared.weight.grad, conv.weight.grad, atol=1e-4)


@pytest.mark.slow
def test_from_check_to_a_file_without_denormals(cli, write, model):
    state = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    state["0.weight"][:, :, 0, 0] = 1e-41
    torch.save(state, "model.pth")
    config = write(f"""
        import runpy
        from raynas import Search
        from searchspaces import shrink
        from trials import Subnet, digits

        model = runpy.run_path({__file__!r})["network"](10)
        space = shrink(model, shape=(1, 8, 8), keep=["0"])
        trial = Subnet(digits(), weights="model.pth", calibrate=200)
        search = Search(space, trial, maximize="accuracy", at_most={{"macs": 200_000}}, samples=4)
    """)
    will, will_not = cli("check", config).out.split("Will not shrink")
    assert "layer3: 0, 0.25, 0.5, 0.75, 1.0 (3.conv1 8 to 32, can be skipped)" in will
    assert "the channels of 0: `keep` names them" in will_not
    assert "layer3=1.0" in cli("search", config, "--inline").out.split("The original")[1]
    assert cli("export", "runs/config", "-o", "best.onnx").status == 0
    for tensor in onnx.load("best.onnx").graph.initializer:
        sizes = abs(onnx.numpy_helper.to_array(tensor))
        assert not ((sizes > 0) & (sizes < 1.17e-38)).any()
    results, x = Results.load("runs/config"), torch.randn(7, 1, 8, 8)
    (logits,) = onnxruntime.InferenceSession(Path("best.onnx")).run(None, {"input": x.numpy()})
    assert results.best["macs"] <= 200_000
    assert torch.allclose(torch.tensor(logits), results.model(results.best)(x), atol=1e-4)

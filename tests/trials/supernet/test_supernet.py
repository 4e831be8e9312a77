import subprocess
import sys
import time
from collections import Counter
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from torch import nn

from raynas import InputError, Search, SearchError, Stage, runner, space
from raynas.spaces.tensors import load_slices
from trials import Data, Subnet, Supernet
from trials.supernet import training
from trials.supernet.shared_weights import SharedWeights, initial_weights

pytestmark = pytest.mark.slow


def train(space, data, out, recipe):
    return runner.train(Search(space, Subnet(data, weights=recipe), maximize="accuracy"), out)


def test_training_learns(convnet, data, weights):
    search = Search(convnet(), Subnet(data, weights=weights), maximize="accuracy", samples=10)
    assert search.run("run", inline=True).best["accuracy"] > 0.7


def test_gradients_and_statistics_land_in_the_slices_of_a_plain_network(convnet):
    networks, arch = convnet(shape=(1, 8, 8), classes=10), {"depth": 2, "w0": 4, "w1": 8}
    start = initial_weights(networks.family)
    plain = networks.build(arch)
    load_slices(plain, start)
    shared = SharedWeights(networks.family, start, torch.device("cpu"))
    x = torch.randn(5, 1, 8, 8)
    plain(x).square().sum().backward()
    shared.forward(lambda choice: arch[choice.name], x).square().sum().backward()
    gradient = shared.tensors["conv1.0.weight"].grad
    assert torch.allclose(gradient[:8, :4], plain.conv1[0].weight.grad, atol=1e-4)
    assert not gradient[8:].any()
    assert shared.tensors["conv2.0.weight"].grad is None
    assert torch.allclose(shared.tensors["conv1.1.running_var"][:8], plain.conv1[1].running_var)


@pytest.mark.parametrize("channels", [2, 4, 6, 12])
def test_narrow_strided_pointwise_convolutions_get_the_right_gradients(channels):
    @space
    def pointwise(choose):
        yield Stage("conv", nn.Conv2d, channels, 2 * channels, 1, stride=2, bias=False)

    family = pointwise().family
    shared = SharedWeights(family, initial_weights(family), torch.device("cpu"))
    weight = shared.tensors["conv.weight"]
    x = torch.randn(67, channels, 9, 8).to(memory_format=torch.channels_last).requires_grad_()
    shared.forward(None, x).square().sum().backward()
    exact = weight.detach().double().requires_grad_()
    nn.functional.conv2d(x.detach().double(), exact, stride=2).square().sum().backward()
    assert torch.allclose(weight.grad.double(), exact.grad, rtol=1e-3, atol=1e-2)


def test_each_step_draws_one_path_uniformly():
    steps = Counter()

    class Counting(nn.Linear):
        def __init__(self, op):
            super().__init__(2, 2)
            self.op = op

        def forward(self, x):
            steps[self.op] += 1
            return super().forward(x)

    @space
    def ops(choose):
        yield Stage("op", Counting, choose("op", ["a", "b", "c"]))

    data = Data((torch.rand(1000, 2), torch.arange(1000) % 2))
    train(ops(), data, "run", Supernet(2, batch=2))
    assert steps.total() == 900
    assert all(250 < count < 350 for count in steps.values())


def test_training_cut_short_ends_with_the_very_same_weights(convnet, data, monkeypatch, capsys):
    whole = load_file(train(convnet(), data, "a/run", Supernet(4)))
    write = training.write_weights

    def write_and_stop(path, tensors, notes):
        write(path, tensors, notes)
        if notes["epochs"] == "2":
            raise KeyboardInterrupt

    monkeypatch.setattr(training, "write_weights", write_and_stop)
    with pytest.raises(KeyboardInterrupt):
        train(convnet(), data, "b/run", Supernet(4))
    resumed = load_file(train(convnet(), data, "b/run", Supernet(4)))
    assert "going on after epoch 2" in capsys.readouterr().err
    assert all(torch.equal(whole[name], resumed[name]) for name in whole)
    assert not list(Path("b/run").glob("checkpoint*"))


def test_training_goes_on_after_a_kill(cli, write):
    example = (Path(__file__).parents[3] / "examples" / "digits.py").read_text()
    config = write(example.replace("epochs=100", "epochs=15"))
    with subprocess.Popen([sys.executable, "-m", "raynas", "train", config]) as training:
        while not list(Path().glob("runs/config/checkpoint*")) and training.poll() is None:
            time.sleep(0.01)
        training.kill()
    again = cli("train", config)
    assert (again.status, "going on after epoch" in again.err) == (0, True)


def test_later_runs_reuse_it_and_other_settings_do_not_destroy_it(convnet, data, capsys):
    def trains(out, recipe):
        train(convnet(), data, out, recipe)
        return "Training" in capsys.readouterr().err

    assert trains("runs/a", Supernet(1))
    assert not trains("runs/a", Supernet(1))
    assert trains("runs/a", Supernet(1, lr=0.01))
    assert not trains("runs/b", Supernet(1))
    assert not trains("runs/a", Supernet(1))
    assert trains("runs/c", Supernet(1, seed=1))


def test_divergence_and_a_wrong_head_are_explained(data):
    @space
    def linear(choose, outputs):
        yield Stage("flat", nn.Flatten)
        yield Stage("a", nn.Linear, 64, 8)
        yield Stage("b", nn.Linear, 8, outputs)

    with pytest.raises(SearchError, match="diverged in epoch 1"):
        train(linear(10), data, "a", Supernet(1, lr=1e30))
    with pytest.raises(InputError, match=r"the data needs \[batch, 10\]"):
        train(linear(3), data, "b", Supernet(1))

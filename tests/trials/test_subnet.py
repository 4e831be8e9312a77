import pickle
import random
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from torch import nn
from torch.nn import functional

from raynas import Grid, InputError, Results, Search, Stage, space
from raynas.trial import Job
from searchspaces import macro
from trials import Data, Subnet, Supernet
from trials.data.data import shuffled
from trials.supernet.shared_weights import initial_weights

A, B = "depth=2,w0=8,w1=8", "depth=3,w0=16,w1=4,w2=32"


def scorer_of(space, trial, gpu=False):
    scorer = trial.prepare(Job(trial.fit(space), 0, Path("."), gpu))
    scorer.start(gpu)
    return scorer


def score(scorer, arch):
    return scorer(scorer.space.candidate(arch)).metrics


def stacked(examples):
    return [torch.stack(part) for part in zip(*examples, strict=True)]


def test_scores_equal_those_of_a_plain_loop(convnet, data, weights):
    scorer = scorer_of(convnet(), Subnet(data, weights=weights, calibrate=300))
    shared, rng = load_file(weights), random.Random(0)
    calibration, _ = stacked(data.train[i] for i in shuffled(len(data.train), 0)[:300])
    inputs, targets = stacked(data.valid)
    for _ in range(5):
        arch = scorer.space.sample(rng).arch
        network = scorer.space.build(arch)
        state = network.state_dict()
        network.load_state_dict(
            {k: shared[k][tuple(map(slice, v.shape))] for k, v in state.items()}
        )
        torch.optim.swa_utils.update_bn(calibration.split(100), network)
        outputs = network.eval()(inputs)
        expected = {
            "accuracy": (outputs.argmax(1) == targets).double().mean().item(),
            "loss": functional.cross_entropy(outputs, targets).item(),
        }
        assert score(scorer, arch) == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize("calibrate", [0, 200])
def test_nothing_leaks_between_candidates(convnet, data, weights, calibrate):
    one, other = (
        scorer_of(convnet(), Subnet(data, weights=weights, calibrate=calibrate)) for _ in "12"
    )
    assert score(one, A) != score(one, B)
    assert score(one, A) == score(other, A) == score(one, A)


def test_every_candidate_sees_the_same_examples_and_never_the_test_split():
    seen = []

    class Spy(nn.Linear):
        def forward(self, x):
            seen.extend(x[:, 0].tolist() if len(x) > 2 else ())  # It is first tried on two.
            return super().forward(x.mul_(2))  # In place, which must not reach the data.

    @space
    def spied(choose):
        yield Stage("spy", Spy, 1, choose("width", [2, 3]))

    train, valid, test = (
        (np.arange(at, at + 9.0)[:, None], np.arange(9) % 2) for at in (0, 10, 20)
    )
    shared = {"spy.weight": torch.ones(3, 1), "spy.bias": torch.ones(3)}
    scorer = scorer_of(spied(), Subnet(Data(train, valid, test), weights=shared))
    score(scorer, "width=2"), score(scorer, "width=3")
    assert seen == [*range(10, 19)] * 2


def test_out_of_memory_is_retried_with_a_smaller_batch(convnet, data, weights):
    scorer = scorer_of(convnet(), Subnet(data, weights=weights))
    network = scorer.model(A)

    def greedy(most):
        return lambda x: network(x) if len(x) <= most else torch.empty(2**50)

    assert scorer.measure(greedy(10)) == pytest.approx(score(scorer, A), abs=1e-6)
    with pytest.raises(RuntimeError, match="allocate memory"):
        scorer.measure(greedy(0))


def test_weights_of_another_space_are_refused(data):
    def fit(width, weights):
        Subnet(data, weights=weights).fit(macro(width=width))

    eight = initial_weights(macro(shape=data.shape, width=8).family)
    fit(8, eight)
    for width in (4, 16):
        with pytest.raises(
            InputError, match=rf"stem.0.weight has shape \[8, 1, 3, 3\], not \[{width},"
        ):
            fit(width, eight)
    with pytest.raises(InputError, match=r"the tensor head\.2\.bias is missing"):
        fit(8, {name: tensor for name, tensor in eight.items() if name != "head.2.bias"})
    with pytest.raises(InputError, match=r"head.2.weight has shape \[1000, 320\], .* has 10"):
        fit(8, initial_weights(macro(shape=data.shape, classes=1000, width=8).family))
    with pytest.raises(InputError, match="no network has its tensor extra"):
        fit(8, eight | {"extra": torch.ones(1)})


def test_a_narrowed_space_fits_the_same_super_net(convnet, data, weights):
    trial = Subnet(data, weights=weights)
    narrow = convnet().only(depth=[2], w0=[2, 8])
    assert score(scorer_of(narrow, trial), A) == score(scorer_of(convnet(), trial), A)


class Bomb:
    def __reduce__(self):
        return Path.touch, (Path("ran"),)


def test_weight_files_are_data(convnet, data, weights):
    torch.save(load_file(weights), "plain.pt")
    assert (
        scorer_of(convnet(), Subnet(data, weights="plain.pt")).weights.keys()
        == load_file(weights).keys()
    )
    torch.save({"a": Bomb()}, "code.pt")
    Path("raw.pt").write_bytes(pickle.dumps(Bomb(), 2))
    Path("cut.safetensors").write_bytes(weights.read_bytes()[:-9])
    Path("empty.pt").touch()
    for name in ("code.pt", "raw.pt", "cut.safetensors", "empty.pt", "missing.pt"):
        with pytest.raises(InputError, match=name):
            Subnet(data, weights=name)
    assert not Path("ran").exists()


def test_a_space_that_contradicts_the_data_is_refused(data):
    with pytest.raises(InputError, match="classes=3, but the data has 10"):
        Subnet(data, weights=Supernet(1)).fit(macro(classes=3))


@pytest.mark.slow
def test_model_earns_its_rows_score_and_changes_are_refused(convnet, data, weights, capsys):
    def search(data=data, weights=weights, calibrate=200):
        trial = Subnet(data, weights=weights, calibrate=calibrate)
        return Search(convnet(), trial, maximize="accuracy", minimize="macs", samples=8)

    results = search().run("run", inline=True)
    assert "chance" not in capsys.readouterr().err
    inputs, targets = stacked(data.valid)
    for source in (results, Results.load("run", search=search())):
        for row in results.front:
            hits = source.model(row)(inputs).argmax(1) == targets
            assert hits.double().mean().item() == row["accuracy"]
    expected = results.model(results.best)(inputs)
    assert torch.allclose(Results.load("run").model(results.best)(inputs), expected, atol=1e-5)
    dominated = next(row for row in results.rows if row not in results.front)
    with pytest.raises(InputError, match=r"search\.run\(\).*--config"):
        Results.load("run").model(dominated)
    changes = {
        r"trial has changed \(calibrate\)": search(calibrate=100),
        r"data has changed \(validation examples\)": search(Data(data.train, data.test)),
        r"weights .* \(their values\)": search(
            weights={k: v * 2 for k, v in load_file(weights).items()}
        ),
    }
    for message, changed in changes.items():
        with pytest.raises(InputError, match=message):
            changed.run("run", inline=True)
        loaded = Results.load("run", search=changed)
        assert torch.allclose(loaded.model(results.best)(inputs), expected, atol=1e-5)
        if "data" not in message:
            with pytest.raises(InputError, match=message):
                loaded.model(dominated)


def test_scores_at_chance_draw_a_warning(convnet, data, capsys):
    trial = Subnet(data, weights=Supernet(epochs=0), calibrate=0)
    Search(convnet(), trial, maximize="accuracy", samples=5).run("run", inline=True)
    assert "at chance level" in capsys.readouterr().err


def test_regression_takes_the_lowest_error():
    @space
    def mlp(choose, shape, classes):
        width = choose("width", [1, 16])
        yield Stage(f"in{width}", nn.Linear, shape[0], width)
        yield Stage("relu", nn.ReLU)
        yield Stage(f"out{width}", nn.Linear, width, classes)

    x = np.random.default_rng(0).normal(size=(600, 2))
    data = Data((x, abs(x).sum(1)), loss=functional.mse_loss, metrics={"mse": functional.mse_loss})
    search = Search(
        mlp(), Subnet(data, weights=Supernet(30, lr=0.03)), minimize="mse", strategy=Grid()
    )
    results = search.run("run", inline=True)
    assert results.best["width"] == 16
    assert results.best["mse"] < 0.05 < results.rows[0]["mse"]


@pytest.mark.slow
def test_scoring_needs_torch_alone():
    code = """
import sys
sys.modules.update(dict.fromkeys("ray pymoo moocore rich sklearn safetensors onnx scipy".split()))
import torch, pathlib, raynas.trial, searchspaces, trials.supernet.shared_weights
data = trials.Data((torch.rand(40, 1, 8, 8), torch.arange(40) % 2))
space = searchspaces.macro(shape=(1, 8, 8), classes=2, width=2)
trial = trials.Subnet(data, weights=trials.supernet.shared_weights.initial_weights(space.family))
scorer = trial.prepare(raynas.trial.Job(space, 0, pathlib.Path(), False))
print(sorted(scorer(space.candidate("11111111")).metrics))
"""
    assert (
        subprocess.check_output([sys.executable, "-c", code], text=True) == "['accuracy', 'loss']\n"
    )


@pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")
def test_a_gpu_trains_and_gives_the_cpus_scores(convnet, data):
    trial = Subnet(data, weights=Supernet(epochs=20))
    on_gpu, on_cpu = scorer_of(convnet(), trial, gpu=True), scorer_of(convnet(), trial)
    assert on_gpu.valid.inputs.is_cuda
    assert score(on_gpu, B) == pytest.approx(score(on_cpu, B), abs=0.005)
    assert score(on_gpu, B)["accuracy"] > 0.5

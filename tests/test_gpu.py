"""The GPU path, on the pretend card of `benchmarks/`. `benchmarks/gpu.py` runs it on a real one."""

import importlib
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch import nn

from raynas import Search, Stage, space
from trials import Subnet, Supernet
from trials.scoring.cuda_graphs import Graphs
from trials.supernet.device_check import has_same_gradients
from trials.supernet.shared_weights import initial_weights
from trials.training import parallel
from trials.training.validation import is_out_of_memory

BENCHMARKS = Path(__file__).parents[1] / "benchmarks"
# All that raynas depends on, and a bare machine has not been given.
ABSENT = "ray optuna pymoo pandas sklearn matplotlib plotly rich torchvision PIL tensorboardX yaml"


@pytest.mark.slow
def test_every_check_passes_without_ray_and_the_other_dependencies():
    code = f"""
import runpy, sys
class Absent:
    def find_spec(self, name, *_):
        if name.partition(".")[0] in {ABSENT.split()}:
            return None
        return finder.find_spec(name, *_)
    def __getattr__(self, name):
        return getattr(finder, name)
import importlib.machinery
finder = importlib.machinery.PathFinder
sys.meta_path[sys.meta_path.index(finder)] = Absent()
sys.path.insert(0, {str(BENCHMARKS)!r})
sys.argv = ["gpu.py", "--pretend"]
runpy.run_path({str(BENCHMARKS / "gpu.py")!r}, run_name="__main__")
"""
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "10 of 10 checks passed" in done.stdout


@pytest.fixture
def card(monkeypatch):
    monkeypatch.syspath_prepend(BENCHMARKS)
    with importlib.import_module("pretend_gpu").card() as card:
        yield card


def test_the_pretend_card_refuses_mixing_and_counts_waits(card):
    on_card = torch.ones(3, device="cuda")
    with pytest.raises(RuntimeError, match="same device"):
        on_card + torch.ones(3)
    assert (on_card * 2).sum().item() == 6
    assert (card.waits.total(), card.operations) == (1, 3)


def test_autoaugment_does_not_wait(card):
    assert (
        importlib.import_module("gpu_checks").augmentation_never_waits(card) == "with AutoAugment"
    )


def test_a_graph_is_used_only_if_it_gives_what_its_function_does(card):
    calls = []

    def impure(inputs):
        calls.append(1)
        return [inputs[0] + len(calls)]

    functions = {
        "pure": lambda inputs: [inputs[0] * 2],
        "impure": impure,
        "waits": lambda inputs: [inputs[0] * inputs[0].sum().item()],
    }
    for name, function in functions.items():
        graphs = Graphs(1000)
        found = [
            graphs.call(name, function, [torch.full((1,), x, device="cuda")]) for x in range(6)
        ]
        assert bool(graphs._captured) == (name == "pure")
        if name == "pure":
            assert [output.item() for (output,) in found] == [0, 2, 4, 6, 8, 10]


@pytest.mark.parametrize(
    ("message", "is_memory"),
    [
        ("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`", True),
        ("CUDA error: out of memory", True),
        ("CUDA driver error: out of memory", True),
        ("cuDNN error: CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED", True),
        ("CUDA error: an illegal memory access was encountered", False),
    ],
)
def test_the_libraries_errors_of_memory_are_recognised(message, is_memory):
    assert is_out_of_memory(RuntimeError(message)) == is_memory


class WrongOnCard(nn.Linear):
    def forward(self, x):
        return super().forward(x * 1.1 if x.is_cuda else x)


@space
def linear(choose, shape, classes):
    yield Stage("flat", nn.Flatten)
    wrong = choose("wrong", [0, 1])
    yield Stage(f"head{wrong}", WrongOnCard if wrong else nn.Linear, 64, classes)


def test_a_device_is_trusted_only_if_its_gradients_are_the_cpus(card, data):
    for wrong in (0, 1):
        family = data.fitted(linear().only(wrong=[wrong]).family)
        weights = initial_weights(family)
        assert has_same_gradients(family, weights, data, torch.device("cuda")) == (not wrong)


def test_a_supernet_trains_on_the_cpu_where_apples_gpu_fails(monkeypatch, data):
    monkeypatch.setattr(parallel, "apples_gpu", lambda: torch.device("meta"))
    trial = Subnet(data, weights=Supernet(2))
    assert Search(linear(), trial, maximize="accuracy").run(inline=True).best["accuracy"] > 0.8

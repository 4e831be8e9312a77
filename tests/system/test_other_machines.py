"""What raynas does without an optional package, without POSIX, and beside other processes."""

import os
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest
import torch
from sklearn.datasets import load_digits
from torch import nn

import raynas
from raynas import InputError, Latency, Search
from searchspaces import macro, network
from trials import Data, Train, digits, fashion_mnist


def python(code, **options):
    command = [sys.executable, "-c", textwrap.dedent(code)]
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True, **options).stdout


@pytest.mark.parametrize(
    ("package", "extra", "use"),
    [
        ("optuna", "optuna", lambda: raynas.OptunaSampler()),
        ("torchvision", "vision", lambda: network("mobilenet_v2")),
        ("torchvision", "vision", lambda: fashion_mnist(autoaugment=True)),
        (
            "onnxruntime",
            "onnx",
            lambda: Search(macro(), repr, minimize="ms", costs={"ms": Latency()}).run(inline=True),
        ),
    ],
)
def test_a_missing_package_names_its_extra(monkeypatch, package, extra, use):
    monkeypatch.setitem(sys.modules, package, None)
    with pytest.raises(InputError, match=rf"needs {package}: pip install 'raynas\[{extra}\]'"):
        use()
    assert f"\n{extra} = " in (Path(raynas.__file__).parents[1] / "pyproject.toml").read_text()


def test_the_digits_are_scikit_learns():
    data, theirs = digits(), load_digits()
    rows = [
        zip(x.inputs.flatten(1).tolist(), x.labels.tolist(), strict=True)
        for x in (data.train, data.valid, data.test)
    ]
    found = sorted(pair for split in rows for pair in split)
    assert found == sorted(zip(theirs.data.tolist(), theirs.target.tolist(), strict=True))


@pytest.mark.parametrize(("width", "threads"), [(8, 1), (50_000, 2)])
def test_only_a_large_network_trains_on_several_threads(width, threads):
    def check(layer, inputs, outputs):
        assert not layer.training or torch.get_num_threads() == threads

    def model(config):
        network = nn.Sequential(nn.Linear(100, width), nn.Linear(width, 2))
        network.register_forward_hook(check)
        return network

    pair, before = (torch.randn(64, 100), torch.arange(64) % 2), torch.get_num_threads()
    torch.set_num_threads(2)
    try:
        trial = Train(Data(pair, (pair[0] + 1, pair[1])), 1, model=model)
        assert Search({}, trial, minimize="loss").run(inline=True).best
    finally:
        torch.set_num_threads(before)


@pytest.mark.slow
def test_a_search_needs_none_of_the_calls_that_windows_lacks():
    said = python("""
        import os, signal, torch, torch._dynamo, psutil, filelock, scipy.optimize
        for name in "sysconf register_at_fork getuid geteuid chown killpg O_TMPFILE".split():
            delattr(os, name)
        for name in "SIGHUP SIGALRM SIGKILL setitimer pthread_sigmask".split():
            delattr(signal, name)
        from raynas import Search
        from searchspaces import macro
        from trials import Subnet, Supernet, digits
        trial = Subnet(digits(), weights=Supernet(1))
        search = Search(macro(width=2), trial, minimize="loss", samples=2, trial_seconds=60)
        print(len(search.run(inline=True).front))
    """)
    assert said == "1\n"


@pytest.mark.slow
def test_a_private_ray_loads_no_torch_and_gives_every_actor_the_real_home(tmp_path):
    code = """
        import os, sys, ray
        from ray import tune
        from raynas import Search

        class Logger(tune.Callback):
            def on_experiment_end(self, **_):
                task = ray.remote(num_cpus=0)(lambda: os.path.expanduser("~"))
                print(ray.get(task.remote()))

        def trial(config):
            return {"loss": "torch" in sys.modules}

        space = {"x": tune.uniform(0, 1)}
        best = Search(space, trial, minimize="loss", samples=2, callbacks=[Logger()]).run().best
        print(best["loss"], "torch" in sys.modules)
    """
    said = python(code, env=os.environ | {"HOME": str(tmp_path)})
    assert said.split() == [str(tmp_path), "False", "False"]

import json
from pathlib import Path

import numpy as np
import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from raynas import Results

MODELS = """
from torch import fft, nn

print("loading")
net = nn.Sequential(nn.Conv2d(3, 8, 3, padding=1), nn.ReLU(), nn.Conv2d(8, 2, 3, 2, 1))
number = 3

def made(shape, classes=10):
    return nn.Sequential(nn.Flatten(), nn.Linear(shape[0] * shape[1], classes))

def needy(width):
    return nn.Linear(width, 1)

def broken():
    return nn.Linear(1, 1, widht=2)

class Spectrum(nn.Module):
    def forward(self, x):
        return fft.rfft(x)
"""

RUN = """
from raynas import Grid, Search, Stage, space
from torch import nn
from trials import Train, digits

@space
def wide(choose, shape, classes):
    yield Stage("flat", nn.Flatten)
    yield Stage("hidden", nn.Linear, 64, choose("width", [1, 2, 16]))
    yield Stage("head", nn.Linear, choose("width", [1, 2, 16]), classes)

trial = lambda config: {"accuracy": config["width"] / 16}
search = Search(wide(shape=(1, 8, 8), classes=10), trial, strategy=Grid(), maximize="accuracy")
"""


@pytest.fixture
def totals(cli):
    def totals(*arguments):
        done = cli("stats", *arguments, "--json")
        assert done.status == 0, done.err
        return [json.loads(done.out)[key] for key in ("params", "macs")]

    return totals


def test_named_networks_have_their_published_counts(totals):
    assert totals("FairNAS_C") == [4_397_864, 321_024_992]
    assert totals("fairnas_c", "--classes", "10")[0] == 4_397_864 - 990 * 1281


def test_the_tables_and_the_graph(cli, write):
    write(MODELS, "models.py")
    done = cli("stats", "models.py:net", "--shape", "3x32x32", "--all", "--bar-length", "6")
    titles, lines = done.out.split("\n\n"), [" ".join(x.split()) for x in done.out.splitlines()]
    assert [x.split()[0] for x in titles] == ["Parameters", "Operations", "Activations", "Summary"]
    assert "0 Conv2d 1x3x32x32 1x8x32x32 3x3 1x1 221,184 221,184 85.7 ######" in lines
    assert "2 Conv2d 1x8x32x32 1x2x16x16 5x5 2x2 36,864 258,048 14.3 #" in lines
    assert "1 ReLU float32 1x8x32x32 8,192 32.00 KiB 64.00 KiB 48.5 ######" in lines
    assert "total 370 1.45 KiB" in lines
    edges = [(node.name, *node.input) for node in EventAccumulator("log").Reload().Graph().node]
    assert edges == [("input",), ("0", "input"), ("1", "0"), ("2", "1")]
    assert cli("stats", "models.py:net", "--macs").out.count("\n\n") == 1


def test_makers_arrays_and_counts(cli, write, totals):
    write(MODELS, "models.py")
    assert totals("models.py:made", "--shape", "4,5", "--classes", "3") == [63, 60]
    np.save("one.npy", np.ones((3, 32, 32), ">f8"))
    np.savez_compressed("some.npz", data=np.ones((5, 3, 32, 32), np.uint8))
    for file in ("one.npy", "some.npz"):
        assert totals("models.py:net", "--input", file) == [370, 258_048]
    np.save("nan.npy", np.full((3, 4, 4), np.nan))
    assert "NaN" not in cli("stats", "models.py:net", "--input", "nan.npy", "--json").out
    assert "leave out 'fft_r2c'" in cli("stats", "models.py:Spectrum", "--shape", "8").err
    assert totals("models.py:Spectrum", "--shape", "8", "--count", "fft_r2c=2k") == [0, 2000]


def test_a_run_with_no_weights_gives_untrained_networks(cli, write, totals):
    cli("search", write(RUN), "--inline")
    assert "untrained" in cli("stats", "runs/config").err
    assert totals("runs/config")[1] == 16 * 74
    assert totals("runs/config", "--at-most", "macs=200")[1] == 2 * 74
    assert totals("runs/config", "--arch", "width=1", "--config", "config.py")[1] == 74
    assert "3 is not one of 1, 2, 16" in cli("stats", "runs/config", "--arch", "width=3").err


def test_a_run_gives_its_trained_weights(cli, write, totals):
    cli("search", write(RUN.replace("trial = ", "trial = Train(digits(), 2) # ")), "--inline")
    results = Results.load("runs/config")
    first = json.loads(cli("stats", "runs/config", "--json").out)["parameters"][0]
    assert first["mean"] == pytest.approx(results.model(results.best)[1].weight.mean().item(), 1e-4)
    assert totals("runs/config", "--arch", "width=1") == [85, 74]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("resnet81", "Did you mean 'resnet18'"),
        ("gone.onnx", "there is no file gone.onnx"),
        ("text.onnx", "is not an ONNX file"),
        ("runs/gone", "runs/gone"),
        ("models.py", "add a name, as in models.py:NAME. It has net, made"),
        ("models.py:nett", "Did you mean 'net'"),
        ("models.py:number", "not an nn.Module"),
        ("models.py:needy", "needs the argument `width`"),
        ("models.py:made", "Give --shape"),
        ("models.py:broken", "models.py, line 14"),
        ("models.py:Spectrum", "give the shape"),
        ("models.py:net --classes 3", "has its own"),
        ("models.py:net --arch 0", "for a run or a space"),
        ("models.py:net --shape 1,8,8", "shape [1, 1, 8, 8]"),
        ("models.py:net --shape 3,9000,9000", "elements"),
        ("models.py:net --input objects.npy", "never loaded"),
        ("models.py:net --input text.onnx", "not a whole .npy or .npz"),
        ("models.py:net --input empty.npy", "holds no values"),
        ("models.py:net --bar-length -1", "--bar-length"),
        ("models.py:net --count fft", "--count"),
        ("models.py:net --tensorboard text.onnx", "is a file"),
        ("resnet18 --input last.npy", "channels last"),
    ],
)
def test_bad_input_is_explained(cli, write, arguments, message):
    write(MODELS, "models.py")
    Path("text.onnx").write_text("version https://git-lfs\n")
    np.save("objects.npy", {"data": np.ones(3)})
    np.save("empty.npy", np.ones((0, 3, 8, 8)))
    np.save("last.npy", np.ones((1, 32, 32, 3)))
    done = cli("stats", *arguments.split())
    assert (done.status, done.out) == (2, "")
    assert message in done.err

"""The examples and the code in the docs, at reduced size."""

import re
import subprocess
import sys
from pathlib import Path

import onnxruntime
import pytest
import torch

from raynas import Results
from trials import fashion_mnist

ROOT = Path(__file__).parent.parent


def raynas(*arguments):
    command = [sys.executable, "-m", "raynas", *arguments]
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout


def reduced(text):
    """The config on the first 1,600 training images, for a few epochs and candidates."""
    text = re.sub(r"epochs=100", "epochs=15", text)
    text = re.sub(r"samples=\d+", "samples=6", text.replace("fashion_mnist()", "few()"))
    return text.replace("search = Search(", FEW + "search = Search(", 1)


FEW = """
def few():
    import torch, trials
    data = trials.fashion_mnist()
    return trials.Data(data.train.rows(torch.arange(1600)), data.valid.rows(torch.arange(500)))

"""


def test_digits(cli, write):
    done = cli("search", write(reduced((ROOT / "examples/digits.py").read_text())), "--inline")
    assert done.status == 0
    assert Results.load("runs/config").best["accuracy"] > 0.5


def test_fashion_mnist_from_config_to_onnx_runtime(write, fashion_folder):
    front = raynas("search", write(reduced((ROOT / "examples/fashion_mnist.py").read_text())))
    best = Results.load("runs/config").best
    assert front.split()[:2] == ["accuracy", "macs"]
    assert best["arch"] in front
    raynas("export", "runs/config", "-o", "best.onnx")
    inputs, targets = next(fashion_mnist().valid.in_order(500, torch.device("cpu")))
    (logits,) = onnxruntime.InferenceSession("best.onnx").run(None, {"input": inputs.numpy()})
    assert (logits.argmax(1) == targets.numpy()).mean() == best["accuracy"] > 0.3


PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_a_pages_code_runs_and_its_links_lead_somewhere(cli, write, page, request):
    """A block that sets `search` is a config; any other goes on from the blocks before it."""
    text, names = page.read_text(), {}
    for block in re.findall(r"```python\n(.*?)```", text, re.DOTALL):
        if "fashion_mnist" in block:
            request.getfixturevalue("fashion_folder")
            assert cli("check", write(reduced(block))).status == 0
            continue
        exec(block, names)
        if "search = " in block and ".run(" not in block:
            assert names["search"].run(f"run{len(block)}", inline=True).front
    for link in re.findall(r"]\((?!http)([^)#]+)", text):
        assert (page.parent / link).exists()

"""The examples and the code in the docs, at reduced size."""

import re
import subprocess
import sys
from pathlib import Path

import onnxruntime
import pytest
import torch

from raynas import Results
from raynas.latency import profiling
from raynas.trained import front_latency
from trials import fashion_mnist

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parent.parent


def raynas(*arguments):
    command = [sys.executable, "-m", "raynas", *arguments]
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout


def edited(text, changes):
    """With each regular expression replaced. One that matches nothing fails the test."""
    for pattern, new in changes.items():
        text, count = re.subn(pattern, new, text)
        assert count, f"{pattern} is not in:\n{text}"
    return text


def example(name, changes):
    return edited((ROOT / f"examples/{name}.py").read_text(), changes)


def recipe(name, cifar_folder, changes):
    """For one epoch on a few images. Mixed precision is slow on CPUs."""
    if name.endswith("cifar10"):
        data = {r"cifar10\(cutout=16, valid=0.01": f"cifar10('{cifar_folder}', cutout=16"}
    else:
        data = {r"imagenet\(os.*224": f"imagenet('{cifar_folder}/train', 28, valid=0.1"}
        data["mixed_precision=True"] = "mixed_precision=False"
    return example(name, {r"epochs=\d+": "epochs=1"} | data | changes)


FEW_SAMPLES = {r"samples=\d+": "samples=6"}
FEW_IMAGES = {r"fashion_mnist\(\)": "few()"}
FEW = """
def few():
    import torch, trials
    data = trials.fashion_mnist()
    sizes = ((data.train, 1600), (data.valid, 500), (data.test, 500))
    return trials.Data(*(split.rows(torch.arange(size)) for split, size in sizes))

"""


def test_digits(cli, write):
    text = example("digits", {"epochs=100": "epochs=15"} | FEW_SAMPLES)
    done = cli("search", write(text), "--inline")
    assert done.status == 0
    assert Results.load("runs/config").best["accuracy"] > 0.5


def test_fashion_mnist_from_config_to_onnx_runtime(write, fashion_folder):
    changes = {"epochs=6": "epochs=3", "finalists=6": "finalists=2", r"0\.91": "0.3"}
    text = FEW + example("fashion_mnist", changes | FEW_SAMPLES | FEW_IMAGES)
    front = raynas("search", write(text))
    best = Results.load("runs/config").final[0]
    assert front.split()[:3] == ["row", "accuracy", "macs"]
    assert best["arch"] in front.split("The finalists")[1]
    raynas("export", "runs/config", "-o", "best.onnx")
    inputs, targets = next(fashion_mnist().test.in_order(500, torch.device("cpu")))
    (logits,) = onnxruntime.InferenceSession("best.onnx").run(None, {"input": inputs.numpy()})
    assert (logits.argmax(1) == targets.numpy()).mean() == best["test_accuracy"] > 0.3


def test_asha(cli, write):
    write((ROOT / "examples/digits.py").read_text(), "digits.py")
    text = example("asha", {"=27": "=9", "samples=60": "samples=12"})
    assert cli("search", write(text), "--inline").status == 0
    results = Results.load("runs/config")
    assert {row["status"] for row in results.rows} >= {"ok", "pruned"}
    assert results.best["accuracy"] > 0.7


def test_pbt(cli, write, fashion_folder):
    text = FEW + example("pbt", {"=12": "=4"} | FEW_IMAGES)
    done = cli("search", write(text), "--inline")
    assert "The best was trained with" in done.out
    assert Results.load("runs/config").best["accuracy"] > 0.6


@pytest.mark.parametrize(
    ("name", "params"),
    # He et al. give 0.66 M for ResNet-44, and torchvision 25,557,032 for ResNet-50.
    [("resnet44_cifar10", pytest.approx(660_000, abs=5000)), ("resnet50_imagenet", 25_557_032)],
    ids=["resnet44", "resnet50"],
)
def test_a_recipe_trains_and_is_held_to_its_result(cli, write, cifar_folder, name, params):
    done = cli("search", write(recipe(name, cifar_folder, {})), "--inline")
    assert (done.status, "the required result was missed" in done.err) == (1, True)
    results = Results.load("runs/config")
    assert sum(p.numel() for p in results.model(results.best).parameters()) == params


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("darts_cifar10", {r'network\("DARTS_V2"\)': "darts(width=4, cells=3).build(V2)"}),
        ("mobile_imagenet", {}),
    ],
    ids=["darts_cifar10", "mobile_imagenet"],
)
def test_a_published_networks_recipe_trains(cli, write, cifar_folder, name, changes):
    text = recipe(name, cifar_folder, changes)
    small = "from searchspaces import darts, named\nV2 = str(named.GENOTYPES['DARTS_V2'])\n"
    assert cli("search", write(small + text), "--inline").status == 0
    assert 1 < Results.load("runs/config").best["train_loss"] < 10


def test_shrinking_a_pretrained_resnet(cli, write, cifar_folder, resnet18, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setattr(profiling.profile, "__defaults__", (profiling.Effort(2, 3, 2, True),))
    monkeypatch.setattr(front_latency, "FILE_SECONDS", 0.2)
    Path("images").symlink_to(cifar_folder)
    changes = {r"epochs=\d": "epochs=1", "samples=80": "samples=2", "finalists=4": "finalists=1"}
    done = cli("search", write(example("shrink_resnet18", changes)), "--inline")
    assert "the head is made anew" in done.err
    assert "The original's measured_latency_ms is" in done.out
    assert Results.load("runs/config").final[0]["status"] == "ok"


def test_distilbert_as_it_comes_earns_its_published_score(
    cli, write, distilbert, sst2, monkeypatch
):
    """Its model card gives an accuracy of 0.9105504587 on SST-2's validation set."""
    monkeypatch.setattr("searchspaces.shrinking.calibration.DAMAGE", (1, 2, 2))
    Path("sst2").symlink_to(sst2)
    write("\n".join((sst2 / "test.tsv").read_text().splitlines()[:30]), "few.tsv")
    changes = {r'name = ".*"': f"name = '{distilbert}'", r"samples=\d+": "samples=1"}
    changes |= {r"costs=\{.*?\},": "", "latency_ms": "macs", "sst2/train.tsv": "few.tsv"}
    changes["data=data"] = "data=data, precisions=['fp32']"
    done = cli("search", write(example("shrink_distilbert", changes)), "--inline")
    original = Results.load("runs/config").original
    assert original["accuracy"] == 794 / 872, done.err
    assert len(re.findall(r"layer_\d_(attention|ffn)=", original["arch"])) == 12


PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_a_pages_code_runs_and_its_links_lead_somewhere(cli, write, page, request, monkeypatch):
    """A block that sets `search` is a config; any other goes on from the blocks before it.

    One that starts with a file's name is that file.
    """
    text, names = page.read_text(), {}
    for block in re.findall(r"```python\n(.*?)```", text, re.DOTALL):
        if name := re.match(r"# (\w+\.py)\n", block):
            write(block, name[1])
            continue
        if "photos" in block:
            request.getfixturevalue("resnet18")
            monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
            monkeypatch.setattr(profiling, "ROUGH", profiling.Effort(1, 2, 1, True))
            Path("photos").symlink_to(request.getfixturevalue("cifar_folder") / "train")
            assert cli("check", write(edited(block, {"=64": "=32", ": 3}": ": 30}"}))).status == 0
            continue
        if "fashion_mnist" in block:
            request.getfixturevalue("fashion_folder")
            assert cli("check", write(FEW + edited(block, FEW_IMAGES))).status == 0
            continue
        exec(block, names)
        if "search = " in block and ".run(" not in block:
            assert names["search"].run(f"run{len(block)}", inline=True).front
    for link in re.findall(r'(?:]\(|src=")(?!http)([^)#"]+)', text):
        assert (page.parent / link).exists()

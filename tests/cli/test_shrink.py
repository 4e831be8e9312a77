"""`raynas shrink`: the config that it writes, what it refuses, and the way to a file."""

import ast
import shutil
from pathlib import Path

import onnx
import onnxruntime
import pytest
import torch

from raynas import Results, runner
from raynas.cli import shrink_config
from raynas.latency import profiling
from raynas.trained import front_latency

NAME = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
NET = """
import torch
from torch import nn

def colours():
    # Its outputs are the means of blue, green and red.
    model = nn.Sequential(nn.Conv2d(3, 16, 1), nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten())
    model.append(nn.Linear(16, 3)).requires_grad_(False)
    model[0].weight[:3, :, 0, 0], model[0].bias[:3] = torch.eye(3), 3
    model[4].weight.mul_(0.01)[:, :3] = torch.eye(3).flip(0)
    return model.requires_grad_(True)
"""


@pytest.fixture(autouse=True)
def offline(monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)


@pytest.fixture
def quick(monkeypatch):
    monkeypatch.setattr(profiling.profile, "__defaults__", (profiling.Effort(1, 2, 1, True),))
    monkeypatch.setattr(front_latency, "FILE_SECONDS", 0.05)
    monkeypatch.setattr(shrink_config, "SAMPLES", 3)
    monkeypatch.setattr(shrink_config, "FINALISTS", 1)
    monkeypatch.setattr(shrink_config, "MOST_EPOCHS", 1)


@pytest.fixture
def searches(monkeypatch):
    """Those that the command would have run."""
    found = []
    monkeypatch.setattr(runner, "run", lambda search, *_: found.append(search))
    return found


@pytest.fixture
def paints(write):
    from PIL import Image

    for level, colour in enumerate(("blue", "green", "red")):
        Path("paints", colour).mkdir(parents=True)
        for number in range(15):
            pixel = [3 * number] * 3
            pixel[2 - level] = 200
            Image.new("RGB", (8, 8), tuple(pixel)).save(f"paints/{colour}/{number}.png")
    write(NET, "net.py")
    return "net.py:colours", "--data", "paints", "--size", "8", "--out", "run"


def test_the_same_command_runs_the_edited_config(cli, paints, searches):
    assert cli("shrink", *paints).status == 0
    config = Path("run/config.py")
    config.write_text(config.read_text().replace("samples=48", "samples=7"))
    assert cli("shrink", *paints).status == 0
    assert [search.samples for search in searches] == [48, 7]
    assert searches[0].finish.distill
    other = cli("shrink", *paints, "--size", "9")
    assert (other.status, "has the config of another command" in other.err) == (2, True)
    assert "samples=7" in config.read_text()


def test_a_path_stays_text_in_the_config(cli, paints, searches):
    name = "a'b\"\nraise SystemExit # coding: x"
    Path("paints").rename(name)
    assert cli("shrink", *paints, "--data", name).status == 0
    tree = ast.parse(Path("run/config.py").read_bytes())
    assert not any(isinstance(node, ast.Raise) for node in ast.walk(tree))


def test_folders_in_another_order_than_the_models_are_refused(cli, paints):
    for old, new in (("blue", "c"), ("green", "a"), ("red", "b")):
        Path("paints", old).rename(f"paints/{new}")
    done = cli("shrink", *paints)
    assert (done.status, "it gets 0% of" in done.err, Path("run").exists()) == (2, True, False)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({0: "nobody/no-such-model"}, "nobody/no-such-model cannot be loaded"),
        ({0: "timm/no_such_net"}, "no_such_net cannot be loaded"),
        ({0: "missing.py:net"}, "there is no file missing.py"),
        ({0: "paints/red/0.png"}, "weights alone do not make a model"),
        ({2: "elsewhere"}, "elsewhere does not exist"),
        ({2: "paints/red"}, "needs a folder of images for each of two or more classes"),
        ({3: "--valid", 4: "paints/red/0.png"}, "must both be files of text, or folders of images"),
        ({3: "--valid", 4: "paints"}, "give --size"),
    ],
)
def test_bad_arguments(cli, paints, change, cause):
    done = cli("shrink", *(change.get(place, word) for place, word in enumerate(paints)))
    assert (done.status, Path("run").exists()) == (2, False)
    assert cause in done.err


@pytest.mark.slow
@pytest.mark.parametrize(
    ("labels", "cause"),
    [
        (("cat", "dog"), "the labels cat, dog, and the model has the labels NEGATIVE, POSITIVE"),
        (("1", "0"), "the labels do not fit the model"),
    ],
)
def test_labels_that_do_not_fit(cli, distilbert, sst2, labels, cause):
    rows = [line.split("\t") for line in (sst2 / "dev.tsv").read_text().splitlines()[1:40]]
    Path("a.tsv").write_text("".join(f"{text}\t{labels[int(y)]}\n" for text, y in rows))
    done = cli("shrink", NAME, "--data", "a.tsv")
    assert (done.status, cause in done.err) == (2, True), done.err


@pytest.mark.slow
@pytest.mark.parametrize("is_own", [False, True])
def test_a_timm_model_keeps_its_labels_or_learns_new_ones(
    cli, resnet18, photographs, cifar_folder, searches, quick, is_own
):
    if is_own:
        shutil.copytree(cifar_folder / "train", "images")
    for file in () if is_own else photographs:
        (folder := Path("images", file.name.split("_")[0])).mkdir(parents=True)
        shutil.copy(file, folder)
    size = "32" if is_own else "160"
    done = cli("shrink", "resnet18.a1_in1k", "--data", "images", "--size", size, "--out", "run")
    assert done.status == 0, done.err
    assert searches[0].space.family.pretrained.classes == (10 if is_own else 1000)
    assert Path("run/original.safetensors").exists() == is_own


@pytest.mark.slow
def test_from_a_folder_of_images_to_a_static_int8_file(cli, paints, quick):
    done = cli("shrink", *paints)
    assert (done.status, "finalist, " in done.out) == (0, True), done.err
    assert cli("export", "run", "--within", "accuracy=0.015", "-o", "fast.onnx").status == 0
    arch = next(row["arch"] for row in Results.load("run").rows if row["precision"] == "int8")
    assert cli("export", "run", "--arch", arch, "-o", "int8.onnx").status == 0
    assert "QuantizeLinear" in {node.op_type for node in onnx.load("int8.onnx").graph.node}
    red = torch.tensor([1.3, -1.8, -1.6]).view(1, 3, 1, 1).repeat(4, 1, 8, 8).numpy()
    for file in ("fast.onnx", "int8.onnx"):
        (scores,) = onnxruntime.InferenceSession(file).run(None, {"input": red})
        assert scores.argmax(1).tolist() == [2] * 4


@pytest.mark.slow
def test_from_sentences_to_a_file_that_takes_the_tokenizers_output(cli, tiny, tokenizer, quick):
    model, ids = tiny("distilbert"), torch.randint(5, 97, (120, 9))
    sentences = [tokenizer.decode(row[: 3 + number % 6]) for number, row in enumerate(ids)]
    logits = model(**tokenizer(sentences, padding=True, return_tensors="pt")).logits.detach()
    model.classifier.bias.data -= logits.mean(0)
    labels = (logits - logits.mean(0)).argmax(1).tolist()
    model.save_pretrained("model")
    tokenizer.save_pretrained("model")
    lines = [f"{text},{label}\n" for text, label in zip(sentences, labels, strict=True)]
    Path("train.csv").write_text("".join(["text,label\n", *lines[:80]]))
    Path("valid.csv").write_text("".join(["text,label\n", *lines[80:]]))
    done = cli("shrink", "model", "--data", "train.csv", "--valid", "valid.csv", "--out", "run")
    assert done.status == 0, done.err
    row = next(row for row in Results.load("run").rows if row["precision"] == "int8")
    assert cli("export", "run", "--arch", row["arch"], "-o", "fast.onnx").status == 0
    session = onnxruntime.InferenceSession("fast.onnx")
    answers = [
        session.run(None, dict(tokenizer([x], return_tensors="np")))[0] for x in sentences[80:]
    ]
    right = [scores.argmax() == label for scores, label in zip(answers, labels[80:], strict=True)]
    assert sum(right) / 40 == row["accuracy"] > 0.8

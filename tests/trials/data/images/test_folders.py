"""Folders of image files, under both loaders."""

import json
import os
import pickle
import shutil
import subprocess
import sys
import threading
import time
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch
from PIL import Image
from torchvision import datasets, transforms

from raynas import InputError
from raynas.system.scoped import seeded
from trials import image_folder, imagenet
from trials.data.images import pillow, streamed
from trials.data.split import CPU, Tensors

MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


def whole(split, size=7):
    return tuple(map(torch.cat, zip(*split.in_order(size, CPU), strict=True)))


def put(source, *paths):
    for path in map(Path, paths):
        path.parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(source, path)


@pytest.fixture(scope="module")
def small_imagenet(photographs, tmp_path_factory):
    root = tmp_path_factory.mktemp("imagenet")
    for file in photographs:
        put(file, *(root / split / file.name[:9] / file.name for split in ("train", "val")))
    put(photographs[0], root / "test" / "unlabelled.JPEG")
    return root


@pytest.fixture
def tiny(cifar_folder):
    return cifar_folder / "train" / "cat" / "0000.jpg"


@pytest.fixture
def pets(cifar_folder):
    for name in ("bird", "cat", "dog"):
        shutil.copytree(cifar_folder / "train" / name, f"pets/{name}")
    return Path("pets")


@pytest.mark.parametrize(("size", "resized"), [(224, 256), (112, 128), (56, 64), (28, 32)])
@pytest.mark.slow
def test_validation_images_equal_torchvisions(small_imagenet, loader, size, resized):
    steps = [transforms.Resize(resized), transforms.CenterCrop(size), transforms.ToTensor()]
    transform = transforms.Compose([*steps, transforms.Normalize(MEAN, STD)])
    theirs = datasets.ImageFolder(small_imagenet / "val", transform)
    data = imagenet(small_imagenet, size, loader=loader)
    inputs, targets = whole(data.valid)
    gaps = (inputs - torch.stack([image for image, _ in theirs])).abs().mean((1, 2, 3))
    assert gaps.max() < 0.04  # One level of a pixel is 0.017.
    assert loader == "dali" or gaps.median() < 1e-4
    assert (targets.tolist(), data.class_names) == (theirs.targets, theirs.classes)
    assert (data.shape, data.test, data.test_identity) == ((3, size, size), None, "")
    assert f"shorter side resized to {resized}" in data.input_notes()["input"]


@pytest.mark.slow
def test_a_pretrained_network_scores_alike_under_both_loaders(small_imagenet, resnet18, dali):
    from torchvision.models import ResNet18_Weights

    scores, choices = [], []
    categories = [name.lower() for name in ResNet18_Weights.DEFAULT.meta["categories"]]
    files = sorted(small_imagenet.glob("val/*/*"))
    truth = torch.tensor([categories.index(f.stem[10:].replace("_", " ").lower()) for f in files])
    for loader in ("torchvision", "dali"):
        data = imagenet(small_imagenet, loader=loader)
        inputs, targets = whole(data.valid)
        with torch.no_grad():
            outputs = resnet18(inputs)
        scores.append([data.metrics[m](outputs, truth[targets]) for m in ("accuracy", "top5")])
        choices.append(outputs.argmax(1))
    assert scores[0] == pytest.approx(scores[1], abs=1.01 / len(files))
    assert scores[0][1] >= scores[0][0] > 0.85
    assert (choices[0] != choices[1]).sum() <= 1


def test_imagenet_can_keep_val_for_the_test(small_imagenet):
    data = imagenet(small_imagenet, 28, valid=0.25, autoaugment=True)
    assert [len(split) for split in (data.train, data.valid, data.test)] == [28, 10, 38]
    assert data.identity["augmentation"] == "crop=0.08, flip=True, autoaugment=imagenet"
    with pytest.raises(InputError, match="has no train/ and val/"):
        imagenet(small_imagenet / "train")


def test_training_crops_cover_what_torchvisions_do(loader):
    """On a ramp of red across and green down, an image's corners give its box and its flip."""
    across, down = np.meshgrid(np.arange(256), np.arange(192))
    Image.fromarray(np.dstack([across, down, 0 * down]).astype(np.uint8)).save("ramp.png")
    put("ramp.png", "a/x/1.png", "a/x/2.png", "a/y/1.png")
    data = image_folder("a", size=32, valid=0.3, mean=0, std=1 / 255, crop=0.08, loader=loader)
    crop = transforms.Compose([transforms.RandomResizedCrop(32), transforms.RandomHorizontalFlip()])
    with seeded(0), Image.open("ramp.png") as ramp:
        ours, _ = next(data.train.batches([torch.zeros(400).long()], CPU))
        theirs = torch.stack([transforms.PILToTensor()(crop(ramp)) for _ in range(400)]).float()
    spans = [batch[:, :2, -1, -1] - batch[:, :2, 0, 0] for batch in (ours, theirs)]
    quartiles = [span.abs().quantile(torch.tensor([0.25, 0.5, 0.75]), 0) for span in spans]
    assert torch.allclose(*quartiles, rtol=0.15)
    assert (spans[0][:, 0] < 0).float().mean() == pytest.approx(0.5, abs=0.1)


@pytest.mark.parametrize("crop", [0.3, 2])
def test_a_stream_repeats_under_a_seed_in_any_worker(pets, loader, crop, monkeypatch):
    monkeypatch.setattr(streamed, "FEW_IMAGES_BYTES", 0)
    monkeypatch.setattr(streamed, "THUMBNAIL_BYTES", 0)
    data = image_folder(pets, size=24, crop=crop, cutout=4, jitter=0.3, loader=loader)
    sent, threads, epochs = pickle.loads(pickle.dumps(data)), torch.get_num_threads(), []
    monkeypatch.chdir("..")
    indices = torch.arange(54).flip(0).split([3, 20, 0, 1, 30])
    for split, seed, count in ((data.train, 0, 1), (sent.train, 0, 3), (data.train, 1, threads)):
        torch.set_num_threads(count)
        with seeded(seed):
            epochs.append(list(map(torch.cat, zip(*split.batches(indices, CPU), strict=True))))
    assert torch.equal(epochs[0][0], epochs[1][0]) and not torch.equal(epochs[0][0], epochs[2][0])
    assert torch.equal(epochs[0][1], data.train.targets().flip(0))
    assert sent.identity == data.identity


def test_only_what_fits_is_kept_in_memory_with_the_same_values(pets, loader, monkeypatch):
    data = image_folder(pets, size=16, crop=0, flip=False, loader=loader)
    assert isinstance(data.train, Tensors) == (loader == "torchvision")
    resident = data.train.fixed()
    monkeypatch.setattr(streamed, "FEW_IMAGES", 10)
    monkeypatch.setattr(streamed, "RESIDENT_BYTES", 1000)
    stream = image_folder(pets, size=16, loader=loader).train.fixed()
    assert (type(resident), type(stream)) == (Tensors, streamed.ImageFiles)
    assert all(map(torch.equal, whole(resident), whole(stream, 20)))


def test_a_stream_reads_only_a_little_ahead_and_leaves_no_thread(pets, loader, monkeypatch):
    train, opened, paths = image_folder(pets, size=16, loader=loader).train, pillow.opened, []
    monkeypatch.setattr(pillow, "opened", lambda path: paths.append(path) or opened(path))
    batches, before = train.batches([torch.arange(8)] * 1000, CPU), set(threading.enumerate())
    next(batches)
    time.sleep(0.3)
    assert 8 < len(paths) <= 8 * (8 + 2 * torch.get_num_threads())
    started = [t for t in set(threading.enumerate()) - before if t.name.startswith("images")]
    batches.close()
    for thread in started:
        thread.join(5)
    assert started and not any(thread.is_alive() for thread in started)


def test_the_identity_follows_the_content_and_the_settings_but_not_the_place(pets, tiny, dali):
    def identity(path=pets, size=16, **keywords):
        return image_folder(path, size=size, **keywords).identity["training examples"]

    assert identity() == identity(shutil.copytree(pets, "moved"))
    changes = [{}, {"size": 8}, {"mean": 0.5}, {"flip": False}, {"valid": 0.2}, {"loader": "dali"}]
    seen = {identity(**change) for change in changes}
    put(tiny, "pets/dog/0000.jpg", "pets/dog/0001.jpg")
    assert len(seen | {identity()}) == len(changes) + 1


def test_every_kind_of_file_gives_its_picture(photographs, loader):
    with Image.open(photographs[10]) as file:
        colour = file.resize((90, 60))
    grey, palette, clear = colour.convert("L"), colour.quantize(), colour.convert("RGBA")
    clear.paste((0, 0, 0, 0), (0, 0, 45, 60))
    on_white = colour.copy()
    on_white.paste("white", (0, 0, 45, 60))
    deep = np.asarray(grey).astype(np.uint16) * 257
    turned = Image.Exif()
    turned[0x0112] = 6  # The camera was held upright.
    sideways = colour.transpose(Image.Transpose.ROTATE_90)
    jpeg = {"format": "JPEG", "quality": 98, "subsampling": 0}
    kinds = {
        "upper.JPG": (colour, jpeg, colour),
        "progressive.jfif": (colour, jpeg | {"progressive": True}, colour),
        "cmyk.jpeg": (colour.convert("CMYK"), jpeg, colour),
        "grey.jpg": (grey, jpeg, grey),
        "turned.jpg": (sideways, jpeg | {"exif": turned}, colour),
        "turned.png": (sideways, {"exif": turned}, colour),
        "turned.tiff": (sideways, {"exif": turned}, colour),
        "png named.JPEG": (colour, {"format": "PNG"}, colour),
        "deep/er/café ☕.bmp": (colour, {}, colour),
        "lossless.webp": (colour, {"lossless": True}, colour),
        "palette.png": (palette, {}, palette),
        "moving.gif": (palette, {"save_all": True, "append_images": [grey]}, palette),
        "clear.png": (clear, {}, on_white),
        "clear.gif": (clear, {}, on_white),
        "clear grey.png": (clear.convert("LA"), {}, on_white.convert("L")),
        "one bit.png": (grey.convert("1"), {}, grey.convert("1")),
        "16 bit.png": (Image.fromarray(deep), {}, grey),
        "16 bit.pgm": (Image.fromarray(deep), {}, grey),
        "16 bit.tif": (Image.fromarray(deep.astype(">u2")), {}, grey),
        "float.tif": (Image.fromarray(deep / np.float32(65535)), {}, grey),
        "dot.png": (Image.new("RGB", (1, 1), "red"), {}, Image.new("RGB", (9, 9), "red")),
        "line.jpg": (Image.new("L", (9000, 1), 90), jpeg, Image.new("L", (9, 9), 90)),
    }
    for label, (name, (image, options, _)) in enumerate(kinds.items()):
        path = Path(f"a/train/{label:02}/{name}")
        path.parent.mkdir(parents=True)
        image.save(path, **options)
    with Path("a/train/00/upper.JPG").open("ab") as file:
        file.write(b"what a phone appends")
    shutil.copytree("a/train", "a/val")
    data = image_folder("a", size=28, mean=0, std=1 / 255, loader=loader)
    steps = [transforms.Resize(32), transforms.CenterCrop(28), transforms.PILToTensor()]
    for ours, (name, (_, _, picture)) in zip(whole(data.valid)[0], kinds.items(), strict=True):
        assert (ours - transforms.Compose(steps)(picture.convert("RGB"))).abs().mean() < 2, name
    assert whole(data.train)[1].tolist() == list(range(len(kinds)))


def test_dali_decodes_ordinary_photographs_itself(small_imagenet, dali, monkeypatch):
    valid = imagenet(small_imagenet, 28, loader="dali").valid
    monkeypatch.delattr(pillow, "read")
    assert len(whole(valid)[0]) == 38


def test_a_folder_as_people_keep_it(tiny, loader, capsys):
    images = ["Train/Cat/1.jpg", "Train/Cat/2019/june/2.JPEG", "Train/ant/1.jpg", "else/1.jpg"]
    images += ["Train/émeu/1.jpg", "Validation/cat/1.jpg", "Validation/e\u0301meu/1.jpg"]
    strays = ["Train/loose.jpg", "Train/.cache/1.jpg", "Train/Cat/._1.jpg", "Train/Cat/Thumbs.db"]
    strays += ["Train/__MACOSX/1.jpg", "Train/Cat/@eaDir/1.jpg", "Train/notes/labels.txt"]
    strays += ["Train/ant/IMG_1.HEIC", "test/unlabelled.jpg", "README.md"]
    put(tiny, *(f"download/pets [v2]/{name}" for name in images + strays))
    root = Path("download/pets [v2]").resolve()
    (root / "Train/dog").symlink_to(root / "else")
    (root / "Train/Cat/loop").symlink_to(root / "Train")
    put(tiny, root / "Train/ant" / os.fsdecode(b"latin-1 \xe9.jpg"))
    data = image_folder("download", size=8, loader=loader)
    assert json.loads(data.input_notes()["classes"]) == ["Cat", "ant", "dog", "émeu"]
    assert whole(data.train)[1].tolist() == [0, 0, 1, 1, 2, 3]
    assert (whole(data.valid)[1].tolist(), data.classes, data.test) == ([0, 3], 4, None)
    said = capsys.readouterr().err
    assert "IMG_1.HEIC" in said and "there is no test split" in said


def test_a_class_may_be_called_train_and_a_split_may_be_wrapped_in_its_name(tiny):
    put(tiny, *(f"b/{split}/{split}/{name}/1.jpg" for split in ("train", "val") for name in "xy"))
    assert image_folder("b", size=8).class_names == ["x", "y"]
    put(tiny, *(f"a/{name}/{n}.jpg" for name in ("bus", "train") for n in range(5)))
    assert image_folder("a", size=8).class_names == ["bus", "train"]


@pytest.mark.parametrize(
    ("files", "keywords", "message"),
    [
        ([], {}, "a does not exist"),
        ([""], {}, "a is a file"),
        (["1.jpg"], {}, "two or more classes, and has none"),
        (["cat/1.jpg", "dog/1.txt"], {}, "has only one, cat"),
        (["cat/1.heic", "dog/1.heic"], {}, "only images in a format that raynas cannot read"),
        (["cat/1.jpg", "dog/1.jpg"], {}, "not a fraction that leaves some of 2 examples"),
        (["train/x/1.jpg", "train/y/1.jpg", "val/1.jpg"], {}, "val has no class folders"),
        (["train/cat/1.jpg", "train/y/1.jpg", "val/cats/1.jpg"], {}, "lacks. Did you mean 'cat'"),
        (["train/x/1.jpg", "val/x/1.jpg", "valid/x/1.jpg"], {}, "both name the val split"),
        (["train/x/1.jpg", "bus/x/1.jpg"], {}, "may be the training split, or a class beside bus"),
        (["training_set/x/1.jpg", "test_set/x/1.jpg"], {}, "look like splits and not like classes"),
        ([], {"size": 5000}, "size: 5000 is not a whole number from 1 to 2048"),
        ([], {"mean": (124, 116, 104)}, "mean: 124 is not a number from 0 to 1"),
        ([], {"std": 0}, "std: 0 is not a number from"),
        ([], {"std": (0.2, 0.2)}, "std: give one number, or one each"),
    ],
)
def test_bad_folders_and_keywords_are_named(tiny, files, keywords, message):
    put(tiny, *(f"a/{name}" for name in files))
    with pytest.raises(InputError, match=message):
        image_folder("a", **{"size": 8} | keywords)


DAMAGE = {
    "empty": lambda content: b"",
    "a web page": lambda content: b"<html>404</html>",
    "cut in its header": lambda content: content[:100],
    "cut in its pixels": lambda content: content[:-100],
    "a stray marker": lambda content: content[:-100] + b"\xff\x57" + content[-98:],
    "a wrong table": lambda content: content.replace(
        b"\xff\xc4\x00\x1f\x00", b"\xff\xc4\x00\x1f\x0f"
    ),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_corrupt_image_is_named_at_once_or_when_it_is_read(pets, loader, damage):
    data, file = image_folder(pets, size=8, loader=loader), pets / "dog" / "0007.jpg"
    file.write_bytes(DAMAGE[damage](file.read_bytes()))
    with pytest.raises(InputError, match=r"dog/0007\.jpg"):
        whole(data.train), whole(data.valid)
    with pytest.raises(InputError, match=r"dog/0007\.jpg"):
        image_folder(pets, size=8, loader=loader)


@pytest.mark.parametrize("side", [9000, 20000])
def test_an_image_past_the_limit_is_refused_before_it_is_decoded(pets, side):
    (pets / "cat" / "huge.ppm").write_text(f"P6 {side} {side} 255 ")
    with pytest.raises(InputError, match=r"huge\.ppm is .*past the limit of 80 megapixels"):
        image_folder(pets, size=8)


@pytest.mark.slow
def test_the_libraries_are_imported_late_and_a_missing_dali_is_explained(pets):
    code = """
import sys
sys.modules.update(dict.fromkeys(["torchvision", "PIL", "nvidia.dali", "ray"]))
import raynas, trials
try:
    trials.image_folder("pets", size=8, loader="dali")
except raynas.InputError as error:
    print(error)
"""
    assert ".[dali]" in subprocess.check_output([sys.executable, "-c", code], text=True)


@pytest.mark.slow
def test_sixty_images_go_from_training_to_export_by_config_alone(pets, loader, cli, write):
    config = write(f"""
        from raynas import Random, Search
        from searchspaces import macro
        from trials import Subnet, Supernet, image_folder

        data = image_folder("pets", size=16, valid=0.2, loader={loader!r})
        trial = Subnet(data, weights=Supernet(2, batch=16))
        space = macro(width=2)
        search = Search(space, trial, strategy=Random(), maximize="accuracy", samples=2)
    """)
    assert cli("search", config, "--inline").status == 0
    assert cli("export", "runs/config", "-o", "best.onnx").status == 0
    notes = {entry.key: entry.value for entry in onnx.load("best.onnx").metadata_props}
    assert json.loads(notes["classes"]) == ["bird", "cat", "dog"]
    assert notes["input"].startswith(
        "(pixel - [123.675, 116.28, 103.53]) / [58.395, 57.12, 57.375]"
    )
    (pets / "cat" / "0003.jpg").write_text("not found")
    failed = cli("search", config, "--inline")
    assert failed.status == 2 and "0003.jpg" in failed.err and "Traceback" not in failed.err

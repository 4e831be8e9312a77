"""Splits agree with each other, do not leak into each other, and are known by their content."""

import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from torch.nn import functional
from torch.utils.data import ConcatDataset, Dataset, Subset, random_split
from torchvision import transforms
from torchvision.datasets import ImageFolder

from raynas import InputError
from trials import Data, image_folder
from trials.data import file_digests, split

RNG = np.random.default_rng(0)
X, Y = RNG.normal(size=(400, 4)).astype(np.float32), np.arange(400) % 2


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    return tmp_path / "cache"


class Rows(Dataset):
    def __init__(self, inputs=X, labels=Y, noise=0):
        self.inputs, self.labels, self.noise = inputs, labels, noise

    def __len__(self):
        return len(self.inputs)

    def __getitem__(self, index):
        return torch.tensor(self.inputs[index]) + self.noise * torch.rand(1), self.labels[index]


def photographs(root, classes, count=10):
    for name in classes:
        Path(root, name).mkdir(parents=True)
        for number in range(count):
            pixels = RNG.integers(256, size=(4, 4, 3), dtype=np.uint8)
            Image.fromarray(pixels).save(f"{root}/{name}/{number}.bmp")
    return root


def folder(root, **keywords):
    return ImageFolder(root, transforms.ToTensor(), **keywords)


def rows_of(part):
    return [x.numpy().tobytes() for x, _ in part.plain().in_order(1, split.CPU)]


def shared(data):
    trained = set(rows_of(data.train))
    return sum(row in trained for row in rows_of(data.valid))


def test_a_hold_out_without_copies_keeps_its_rows():
    """Stored scores depend on them."""
    rows = np.arange(30.0)[:, None]
    order = np.random.RandomState(0).permutation(30)
    by_class = order[np.argsort(Y[order], kind="stable")]
    bce = functional.binary_cross_entropy_with_logits
    for targets, loss, drawn in [
        (Y[:30], None, by_class),
        (Y[:30], functional.cross_entropy, by_class),
        (Y[:30] * 1.0, bce, order),
        (X[:30, 0], functional.mse_loss, order),
    ]:
        held = Data((rows, targets), loss=loss).valid.inputs[:, 0]
        assert held.tolist() == sorted(drawn[[5, 15, 25]])


@pytest.mark.parametrize(
    "read", [lambda root: image_folder(root, size=4), lambda r: Data(folder(r))]
)
def test_copies_of_a_photograph_stay_on_one_side(read, capsys):
    for path in list(Path(photographs("a", "xy", 50)).glob("*/*")):
        shutil.copy(path, path.with_stem(f"{path.stem} (1)"))
    data = read("a")
    assert (shared(data), data.valid.targets().bincount().tolist()) == (0, [10, 10])
    assert (len(data.train), capsys.readouterr().err) == (180, "")


@pytest.mark.parametrize("form", [lambda *pair: pair, Rows])
@pytest.mark.parametrize(
    "inputs", [X, X[:, :1], RNG.integers(50, size=(400, 6)), RNG.integers(2, size=(400, 40))]
)
@pytest.mark.parametrize("rows", [np.r_[:400, :400], np.r_[:400, np.tile(np.r_[:20], 10)]])
def test_copies_of_a_row_stay_on_one_side(form, inputs, rows):
    data = Data(form(inputs[rows], Y[rows]), 0.2)
    assert (shared(data), len(data.train) + len(data.valid)) == (0, len(rows))
    assert len(data.valid) / len(rows) == pytest.approx(0.2, abs=0.08)


@pytest.mark.parametrize(
    "inputs",
    [
        RNG.integers(2, size=(1000, 3)),
        RNG.integers(4, size=(1000, 5)),
        RNG.integers(100, size=(1000, 1)),
        np.eye(80)[RNG.integers(80, size=1000)],
        X[RNG.integers(8, size=1000)],
    ],
)
def test_categorical_inputs_repeat_on_both_sides(inputs, capsys):
    labels = np.arange(1000) % 2
    data, distinct = Data((inputs, labels)), Data((np.arange(1000)[:, None], labels))
    assert np.allclose(data.valid.inputs, inputs[distinct.valid.inputs[:, 0]])
    assert capsys.readouterr().err == ""


def test_given_splits_that_overlap_are_counted(capsys):
    Data((X[:300], Y[:300]), Rows(X[290:], Y[290:]), (X[295:].astype(float), Y[295:]))
    said = capsys.readouterr().err
    assert "10 of the 110 validation examples are copies of training examples" in said
    assert "5 of the 105 test examples are copies" in said
    photographs("a/train", "xy"), photographs("a/val", "xy")
    shutil.copy("a/train/x/1.bmp", "a/val/x/other.bmp")
    for read in (
        lambda: image_folder("a", size=4),
        lambda: Data(folder("a/train"), folder("a/val")),
    ):
        read()
        assert "1 of the 21 validation examples are copies" in capsys.readouterr().err


def test_no_hold_out_is_taken_from_a_dataset_that_augments():
    flipping = ImageFolder(
        photographs("a", "xy"),
        transforms.Compose([transforms.RandomHorizontalFlip(), transforms.ToTensor()]),
    )
    for dataset in (Rows(noise=1), flipping):
        with pytest.raises(InputError, match=r"scored with its augmentation.*valid=Subset\(plain"):
            Data(dataset)
        with pytest.raises(InputError, match="valid is cut from the same Dataset as train"):
            Data(*random_split(dataset, [0.5, 0.5]))
    data = Data(Subset(Rows(noise=1), range(300)), valid=Subset(Rows(), range(300, 400)))
    assert np.array_equal(data.valid.fixed().inputs, X[300:])


@pytest.mark.parametrize(
    "wrap",
    [
        lambda dataset: dataset,
        lambda dataset: Subset(dataset, range(1, len(dataset))),
        lambda dataset: ConcatDataset([dataset]),
        lambda dataset: random_split(dataset, [0.9, 0.1])[0],
    ],
)
@pytest.mark.parametrize("name", ["valid", "test"])
def test_class_names_must_agree_across_splits(wrap, name):
    train = wrap(folder(photographs("train", ["ant", "bee", "cat"])))
    for classes, message in [
        (["ant", "cat"], f"'cat' has the label 1 in {name}, and 2 in train.*lacks the class 'bee'"),
        (["ant", "bee", "cow"], f"{name} has the class 'cow', which train lacks"),
    ]:
        with pytest.raises(InputError, match=message):
            Data(train, **{name: wrap(folder(photographs(classes[-1], classes)))})
    data = Data(train, **{name: wrap(folder(photographs("first", ["Ant", "Bee"])))})
    assert data.class_names == ["ant", "bee", "cat"]


def test_labels_count_as_a_target_transform_gives_them():
    train, valid = photographs("train", "abc"), photographs("valid", "ac")
    data = Data(folder(train), folder(valid, target_transform=lambda label: 2 * label))
    assert data.valid.targets().unique().tolist() == [0, 2]
    with pytest.raises(InputError, match="'c' has the label 1 in valid"):
        Data(*(folder(root, target_transform=torch.tensor) for root in (train, valid)))


def test_class_names_cannot_contradict_the_data_set():
    with pytest.raises(InputError, match="in another order: cat, dog"):
        Data(folder(photographs("a", ["cat", "dog"])), class_names=["dog", "cat"])


def test_the_parts_of_one_split_must_agree_too():
    for other, message in [("ac", "lacks the class 'b'"), ("xyz", "label 0 is the class 'x'")]:
        with pytest.raises(InputError, match=message):
            Data(folder(photographs(f"{other}1", "abc")) + folder(photographs(other, other)))


@pytest.mark.parametrize("most", [1, split.MOST_RESIDENT_BYTES])
def test_labels_are_those_that_a_dataset_gives_not_those_that_it_lists(most, monkeypatch):
    monkeypatch.setattr(split, "MOST_RESIDENT_BYTES", most)
    dataset = Rows()
    dataset.targets = np.arange(400) % 10
    data = Data(dataset)
    assert (data.classes, data.valid.targets().bincount().tolist()) == (2, [20, 20])


@pytest.mark.parametrize("most", [1, split.MOST_RESIDENT_BYTES])
def test_any_row_of_a_dataset_is_part_of_its_identity(most, monkeypatch):
    def identity(inputs=X, labels=Y):
        dataset = Rows(inputs, labels)
        dataset.targets = labels
        return Data(Subset(dataset, range(400)), (X + 1, Y)).identity

    monkeypatch.setattr(split, "MOST_RESIDENT_BYTES", most)
    labels, inputs = Y.copy(), X.copy()
    labels[1], inputs[1, 2] = 0, 7
    assert identity() == identity() != identity(inputs=inputs)
    assert identity()["training examples"] != identity(labels=labels)["training examples"]


@pytest.mark.slow
def test_the_identity_is_the_same_in_another_process(write):
    photographs("a", "xy")
    script = write("""
        import torch
        from torchvision import datasets, transforms
        from trials import Data

        class Own(torch.utils.data.Dataset):
            def __init__(self):
                self.names, self.read, self.transform = {"a", "b", "c"}, {}, transforms.Lambda(abs)
            def __len__(self):
                return 200
            def __getitem__(self, index):
                return self.read.setdefault(index, self.transform(torch.ones(2) * index)), index % 2

        print(Data(Own()).identity, Data(datasets.ImageFolder("a", transforms.ToTensor())).identity)
    """)
    one, other = (
        subprocess.check_output([sys.executable, script], env=os.environ | {"PYTHONHASHSEED": seed})
        for seed in "12"
    )
    assert one == other and b"training Dataset" in one


@pytest.mark.parametrize(
    "read", [lambda root: image_folder(root, size=4), lambda r: Data(folder(r))]
)
@pytest.mark.slow
def test_every_image_of_a_large_folder_counts_and_is_read_once(read, cache, monkeypatch):
    photographs("a", "xy", 1200)
    time.sleep(0.05)
    reads, original = [], file_digests._read
    monkeypatch.setattr(file_digests, "_read", lambda path: reads.append(path) or original(path))
    monkeypatch.setattr(file_digests, "COARSE_TICK_NS", 0)
    before = read("a").identity
    assert (read("a").identity, len(reads)) == (before, 2400)
    assert read(shutil.copytree("a", "copied")).identity == before

    file, status = Path("a/x/1.bmp"), os.stat("a/x/1.bmp")
    Image.new("RGB", (4, 4)).save(file)
    os.utime(file, ns=(status.st_atime_ns, status.st_mtime_ns))
    reads.clear()
    after = read("a").identity
    assert (file.stat().st_size, after != before, len(reads)) == (status.st_size, True, 1)

    for path in cache.rglob("*.npy"):
        path.write_bytes(path.read_bytes()[:200])
    assert read("a").identity == after
    monkeypatch.setenv("XDG_CACHE_HOME", str(file))  # No folder can be made there.
    assert read("a").identity == after

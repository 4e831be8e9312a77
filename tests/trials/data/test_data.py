import gzip
import json
import shutil
import struct
import threading
from http.server import HTTPServer, SimpleHTTPRequestHandler
from pathlib import Path

import numpy as np
import pytest
import torch
import torchvision
from PIL import Image
from sklearn.metrics import top_k_accuracy_score
from torch.nn import functional

from raynas import InputError
from trials import Data, fashion_mnist, mnist
from trials.data import split
from trials.data.data import top5
from trials.data.images.idx import IDX_FILES

X, Y = np.arange(200.0).reshape(100, 2), np.repeat([0, 1, 2], [60, 30, 10])


class Rows(torch.utils.data.Dataset):
    def __len__(self):
        return 100

    def __getitem__(self, index):
        return torch.tensor(X[index]), int(Y[index])


class Noisy(Rows):
    def __getitem__(self, index):
        return torch.tensor(X[index]) + torch.rand(2), int(Y[index])


def whole(part):
    return next(part.in_order(len(part), split.CPU))


def write_idx(folder, rename=lambda name: name, opener=open):
    folder.mkdir(parents=True, exist_ok=True)
    for name in IDX_FILES:
        shape = (24, 28, 28) if "images" in name else (24,)
        with opener(folder / rename(name), "wb") as file:
            file.write(struct.pack(f">{len(shape) + 1}I", 0x800 + len(shape), *shape))
            file.write((np.arange(np.prod(shape)) % 10).astype(np.uint8).tobytes())
    return folder


@pytest.mark.parametrize("train", [(X, Y), Rows()], ids=["arrays", "dataset"])
def test_a_fraction_is_held_out_class_by_class(train):
    data = Data(train, valid=0.2)
    assert (data.shape, data.classes) == ((2,), 3)
    assert data.valid.targets().bincount().tolist() == [12, 6, 2]
    firsts = torch.cat([whole(data.train)[0], whole(data.valid)[0]])[:, 0].floor()
    assert sorted(firsts.tolist()) == X[:, 0].tolist()
    assert Data(train, valid=0.2).identity == data.identity != Data(train, valid=0.3).identity


def test_a_dataset_too_large_for_memory_is_streamed_with_the_same_values(monkeypatch):
    resident = Data(Rows(), Noisy()).valid.fixed()
    monkeypatch.setattr(split, "MOST_RESIDENT_BYTES", 8)
    streamed = Data(Rows(), Noisy()).valid.fixed()
    assert (type(resident), type(streamed)) == (split.Tensors, split.Streamed)
    assert torch.equal(whole(resident)[0], whole(streamed)[0])


@pytest.mark.parametrize("seed", range(10))
def test_any_split_is_disjoint_and_within_one_example_of_each_classs_share(seed):
    rng = np.random.default_rng(seed)
    labels, share = np.floor(rng.exponential(3, 300)).astype(int), rng.uniform(0.05, 0.6)
    data = Data((np.arange(300.0)[:, None], labels), valid=share)
    assert sorted(torch.cat([whole(data.train)[0], whole(data.valid)[0]])[:, 0]) == list(range(300))
    held = data.valid.targets().bincount(minlength=data.classes).numpy()
    assert np.abs(held - np.bincount(labels) * len(data.valid) / 300).max() <= 1


def test_top5_equals_scikit_learns(data):
    targets = data.valid.targets()
    outputs = torch.randn(len(targets), 10, generator=torch.Generator().manual_seed(0))
    assert top5(outputs, targets) == top_k_accuracy_score(targets, outputs, k=5)


def test_the_test_split_has_an_identity_of_its_own():
    none, one, other = (Data((X, Y), test=test) for test in (None, (X, Y), (X + 1, Y)))
    assert none.identity == one.identity == other.identity
    assert none.test_identity == "" != one.test_identity != other.test_identity


def test_class_names_are_given_or_come_from_a_torchvision_data_set(cifar_folder):
    folder = torchvision.datasets.ImageFolder(
        cifar_folder / "test", torchvision.transforms.ToTensor()
    )
    assert Data(folder).input_notes() == {"classes": json.dumps(folder.classes)}
    assert (Data((X, Y)).input_notes(), Data((X, Y), class_names=list("abcd")).classes) == ({}, 4)
    with pytest.raises(InputError, match="a name for each of the 3 classes"):
        Data((X, Y), class_names=["a"])


def test_one_output_is_not_broadcast_against_its_targets():
    data = Data((X, X[:, 0]), loss=functional.mse_loss)
    assert (data.classes, list(data.metrics)) == (1, ["loss"])
    assert data.loss(torch.tensor([[1.0], [2.0]]), torch.tensor([1.0, 2.0])) == 0


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (((X, Y[:5]),), r"inputs of shape \[100, 2\] and targets of shape \[5\]"),
        (((X, Y + 0.5),), "pass loss="),
        (((X, ["a"] * 100),), "must hold numbers"),
        (((X * np.nan, Y),), "NaN"),
        ((X,), "neither a torch Dataset"),
        (((X, Y), 1.5), "not a fraction"),
        (((X, Y), (X[:, :1], Y)), r"valid has inputs of shape \(1,\)"),
        (([(Image.new("L", (2, 2)), 1)] * 30,), "ToTensor"),
        (([(object(), 1)] * 30,), "Give a tensor, an array or a list"),
    ],
)
def test_bad_data_is_named(arguments, message):
    with pytest.raises(InputError, match=message):
        Data(*arguments)


def test_digits_are_normalised(data):
    assert [len(part) for part in (data.train, data.valid, data.test)] == [1078, 360, 359]
    inputs, _ = whole(data.train)
    assert (inputs.mean().item(), inputs.std().item()) == pytest.approx((0, 1), abs=0.02)


def test_fashion_mnist_equals_torchvisions_reading(fashion_folder):
    data = fashion_mnist(fashion_folder)
    assert (len(data.train), len(data.valid), data.shape) == (55_000, 5_000, (1, 28, 28))
    raw = Path("FashionMNIST/raw")
    raw.mkdir(parents=True)
    for name in IDX_FILES:
        with gzip.open(fashion_folder / f"{name}.gz") as packed, (raw / name).open("wb") as file:
            shutil.copyfileobj(packed, file)
    theirs = torchvision.datasets.FashionMNIST(".", train=False)
    inputs, targets = whole(data.test)
    assert torch.equal(targets, theirs.targets)
    assert torch.allclose(inputs[:, 0], (theirs.data / 255 - 0.2860) / 0.3530, atol=1e-5)
    assert fashion_mnist(".").identity == data.identity
    assert json.loads(data.input_notes()["classes"]) == theirs.classes


def test_mnist_equals_torchvisions_reading_and_is_not_its_neighbour():
    write_idx(Path("MNIST/raw"))
    (write_idx(Path("FashionMNIST/raw")) / IDX_FILES[0]).write_text("another data set")
    data, theirs = mnist(".", valid=0.25), torchvision.datasets.MNIST(".", train=False)
    assert torch.allclose(
        whole(data.test)[0][:, 0], (theirs.data / 255 - 0.1307) / 0.3081, atol=1e-5
    )
    assert (len(data.valid), data.input_notes()["input"]) == (6, "(pixel - 33.3285) / 78.5655")


def test_idx_files_as_people_keep_them():
    clean = fashion_mnist(write_idx(Path("a"))).identity
    packed = write_idx(Path("b"), lambda name: f"{name.upper()}.GZ", gzip.open)
    dotted = write_idx(Path("c"), lambda name: name.replace("-idx", ".idx"))
    assert fashion_mnist(packed).identity == fashion_mnist(dotted).identity == clean


def test_damaged_and_missing_idx_files_are_named():
    file = write_idx(Path("a")) / IDX_FILES[0]
    file.write_bytes(file.read_bytes()[:-1])
    with pytest.raises(InputError, match="train-images-idx3-ubyte is not a whole IDX file"):
        fashion_mnist("a")
    file.unlink()
    with pytest.raises(InputError, match="has no train-images-idx3-ubyte"):
        fashion_mnist("a")


def test_download_goes_through_torchvision(monkeypatch):
    mirror = write_idx(Path("mirror"), lambda name: f"{name}.gz", gzip.open)
    source = torchvision.datasets.FashionMNIST
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setattr(source, "resources", [(f"{name}.gz", None) for name in IDX_FILES])
    with HTTPServer(("127.0.0.1", 0), SimpleHTTPRequestHandler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        monkeypatch.setattr(source, "mirrors", [f"http://127.0.0.1:{server.server_port}/none/"])
        with pytest.raises(InputError, match=r"the download failed.*Give `root`"):
            fashion_mnist("cache")
        monkeypatch.setattr(source, "mirrors", [f"http://127.0.0.1:{server.server_port}/mirror/"])
        assert fashion_mnist("cache").identity == fashion_mnist(mirror).identity
        server.shutdown()

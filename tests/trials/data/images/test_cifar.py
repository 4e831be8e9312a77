import json
import os
import pickle
import shutil
import struct
import tarfile
import threading
from http.server import HTTPServer, SimpleHTTPRequestHandler
from pathlib import Path

import numpy as np
import pytest
import torch
from torchvision import datasets, transforms

from raynas import InputError
from trials import cifar10, cifar100
from trials.data.split import CPU

STATISTICS = {
    10: ((0.4914, 0.4822, 0.4465), (0.2470, 0.2435, 0.2616)),
    100: ((0.5071, 0.4867, 0.4408), (0.2675, 0.2565, 0.2761)),
}
THEIRS = {10: datasets.CIFAR10, 100: datasets.CIFAR100}
OURS = {10: cifar10, 100: cifar100}


def normalised(classes):
    return transforms.Compose([transforms.ToTensor(), transforms.Normalize(*STATISTICS[classes])])


def whole(split):
    return next(split.in_order(len(split), CPU))


class Python2(pickle._Pickler):
    """The published files hold text and pixels as Python 2's strings, under numpy's old path."""

    def save_string(self, value):
        content = value.encode() if isinstance(value, str) else value
        self.write(pickle.BINSTRING + struct.pack("<i", len(content)) + content)

    def save_global(self, value, name=None):
        module = value.__module__.replace("_core", "core")
        self.write(f"c{module}\n{value.__name__}\n".encode())

    dispatch = pickle._Pickler.dispatch | {str: save_string, bytes: save_string}


@pytest.fixture(scope="module")
def pixels(cifar_folder):
    folder = datasets.ImageFolder(cifar_folder / "train", transforms.PILToTensor())
    return np.stack([image.flatten().numpy() for image, _ in folder])


@pytest.fixture
def save(pixels):
    """Real images, in the published layout of either version."""

    def save(root, classes, binary=False, dump=lambda value, file: Python2(file, 2).dump(value)):
        source, names = THEIRS[classes], [f"class {label}" for label in range(classes)]
        folder = Path(root, f"cifar-{classes}-binary" if binary else source.base_folder)
        folder.mkdir(parents=True)
        for seed, (name, _) in enumerate(source.train_list + source.test_list):
            rows = np.random.default_rng(seed).permutation(200)[: 2 * classes]
            labels = np.arange(len(rows)) % classes
            if binary:
                columns = [labels // 5] * (classes == 100) + [labels, pixels[rows]]
                np.column_stack(columns).astype(np.uint8).tofile(folder / f"{name}.bin")
                continue
            key = "labels" if classes == 10 else "fine_labels"
            with (folder / name).open("wb") as file:
                dump({"data": pixels[rows], key: labels.tolist()}, file)
        if binary:
            name = "batches.meta.txt" if classes == 10 else "fine_label_names.txt"
            (folder / name).write_text("\n".join(names) + "\n\n")
        else:
            with (folder / source.meta["filename"]).open("wb") as file:
                dump({source.meta["key"]: names}, file)
        return folder

    return save


def pack(folder, name):
    Path(name).parent.mkdir(exist_ok=True)
    with tarfile.open(name, "w:gz", compresslevel=1) as archive:
        archive.add(folder, folder.name)
    return Path(name)


@pytest.mark.parametrize("classes", [10, 100])
def test_every_form_equals_torchvisions_reading(save, classes, monkeypatch):
    python, binary = save("python", classes), save("binary", classes, binary=True)
    data = OURS[classes]("python")
    monkeypatch.setattr(datasets.cifar, "check_integrity", lambda *_: True)
    test = THEIRS[classes]("python", train=False, transform=normalised(classes))
    inputs, targets = whole(data.test)
    assert torch.allclose(inputs, torch.stack([image for image, _ in test]), atol=1e-5)
    assert targets.tolist() == test.targets
    assert json.loads(data.input_notes()["classes"]) == test.classes
    assert (data.classes, "top5" in data.metrics) == (classes, True)
    assert len(data.train) + len(data.valid) == len(THEIRS[classes]("python"))
    pack(save("other", 110 - classes), f"both/cifar-{110 - classes}-python.tar.gz")
    forms = [
        python,
        binary,
        pack(python, "renamed.tgz"),
        pack(binary, f"both/CIFAR-{classes}-binary.tar.gz").parent,
        shutil.make_archive("zipped", "zip", "binary"),
        shutil.copytree(python, Path("twice", "cifar-python", python.name)).parent.parent,
        *(save(f"v{n}", classes, dump=lambda v, f, n=n: pickle.dump(v, f, n)) for n in (2, 4, 5)),
    ]
    for form in forms:
        other = OURS[classes](form)
        assert (other.identity, other.test_identity) == (data.identity, data.test_identity), form
        assert other.input_notes() == data.input_notes()


def test_class_folders_equal_torchvisions_reading(cifar_folder, loader):
    data = cifar10(cifar_folder, cutout=16, loader=loader)
    theirs = datasets.ImageFolder(cifar_folder / "test", normalised(10))
    inputs, targets = whole(data.test)
    assert (inputs - torch.stack([image for image, _ in theirs])).abs().mean() < 0.03
    assert (targets.tolist(), data.class_names) == (theirs.targets, theirs.classes)
    assert data.valid.targets().bincount().tolist() == [2] * 10
    assert data.identity["augmentation"] == "crop=4.0, flip=True, cutout=16"
    assert data.identity["loader"] == loader
    note = "(pixel - [125.307, 122.961, 113.858]) / [62.985, 62.0925, 66.708] for R, G, B"
    assert data.input_notes()["input"] == note
    with pytest.raises(InputError, match="has 10 class folders, and CIFAR-100 has 100"):
        cifar100(cifar_folder)


def test_a_pickle_cannot_run_code(save):
    class Call:
        def __reduce__(self):
            return os.mkdir, ("ran",)

    (save("a", 10) / "data_batch_2").write_bytes(pickle.dumps({"data": Call()}))
    with pytest.raises(InputError, match=r"data_batch_2 is not .* asks for \w+\.mkdir"):
        cifar10("a")
    assert not Path("ran").exists()


@pytest.mark.parametrize("binary", [False, True])
def test_damaged_and_missing_files_are_named(save, binary):
    folder = save("a", 10, binary)
    archive, file = pack(folder, "a.tar.gz"), next(folder.glob("test_batch*"))
    with pytest.raises(InputError, match=r"has no train or train\.bin of CIFAR-100"):
        cifar100(archive)
    for path, message in ((archive, r"a\.tar\.gz"), (file, "test_batch.* is not a whole CIFAR-10")):
        path.write_bytes(path.read_bytes()[:-5])
        with pytest.raises(InputError, match=message):
            cifar10(archive if path == archive else folder)
    file.unlink()
    with pytest.raises(InputError, match="has no test_batch"):
        cifar10(folder)
    with pytest.raises(InputError, match=r"b\.tar\.gz does not exist"):
        cifar10("b.tar.gz")


def test_download_goes_through_torchvision(save, monkeypatch):
    archive = pack(save("a", 10), "served.tar.gz")
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setenv("XDG_CACHE_HOME", "cache")
    with HTTPServer(("127.0.0.1", 0), SimpleHTTPRequestHandler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}/{archive}"
        monkeypatch.setattr(datasets.CIFAR10, "url", url)
        with pytest.raises(InputError, match=r"the download failed.*Give `root`"):
            cifar10()  # The checksum is the real archive's.
        monkeypatch.setattr(datasets.CIFAR10, "tgz_md5", datasets.utils.calculate_md5(archive))
        assert cifar10().identity == cifar10(archive).identity
        server.shutdown()
    assert cifar10().identity == cifar10(archive).identity

"""The built-in data sets."""

import contextlib
import gzip
import math
import os
import struct
import sys
import zlib
from pathlib import Path

import torch
from torch import Tensor

from raynas.errors import InputError
from trials.data import Data, hold_out
from trials.split import Tensors

DEBIAN_FASHION_MNIST = Path("/usr/share/datasets/fashion-mnist")
IDX_FILES = (
    "train-images-idx3-ubyte",
    "train-labels-idx1-ubyte",
    "t10k-images-idx3-ubyte",
    "t10k-labels-idx1-ubyte",
)


def digits() -> Data:
    """scikit-learn's 1,797 digits of 8x8 pixels. It needs no download."""
    from sklearn.datasets import load_digits

    loaded = load_digits()
    images, labels = torch.tensor(loaded.images).byte()[:, None], torch.tensor(loaded.target).long()
    rest, test = hold_out(Tensors(images, labels, (4.88, 6.02)), 0.2, labels, by_class=True)
    return Data(rest, valid=0.25, test=test)


def fashion_mnist(root: Path | str | None = None) -> Data:
    """Zalando's 70,000 images of clothes, 28x28, from a folder of IDX files or downloaded."""
    if root is None and _idx_files(DEBIAN_FASHION_MNIST):
        root = DEBIAN_FASHION_MNIST
    cache = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "raynas")
    folder = Path(cache if root is None else root).expanduser()
    files = _idx_files(folder)
    if not files:
        _download("FashionMNIST", folder)
    files = files or _idx_files(folder / "FashionMNIST" / "raw")
    for name in set(IDX_FILES) - files.keys():
        raise InputError(f"{folder} has no {name} or {name}.gz", argument="root")
    splits = []
    for images_name, labels_name in (IDX_FILES[:2], IDX_FILES[2:]):
        images, labels = _read_idx(files[images_name], 3), _read_idx(files[labels_name], 1)
        if len(images) != len(labels):
            raise InputError(
                f"{files[images_name]} has {len(images)} images for {len(labels)} labels"
            )
        splits.append(Tensors(images[:, None], labels.long(), (0.2860 * 255, 0.3530 * 255)))
    return Data(splits[0], valid=1 / 12, test=splits[1])


def _idx_files(folder: Path) -> dict[str, Path]:
    """By published name. Unpacking tools and mirrors write `.idx3` for `-idx3`."""
    files = {
        path.name.lower().removesuffix(".gz").replace(".", "-"): path
        for path in sorted(folder.glob("*"))
        if path.is_file()
    }
    return {name: files[name] for name in IDX_FILES if name in files}


def _download(name: str, folder: Path) -> None:
    """Through torchvision, which does nothing if the files are there."""
    if len(_idx_files(folder / name / "raw")) == len(IDX_FILES):
        return
    import torchvision

    try:
        with contextlib.redirect_stdout(sys.stderr):
            getattr(torchvision.datasets, name)(str(folder), download=True)
    except (RuntimeError, OSError) as error:
        raise InputError(
            f"{folder} has no IDX files, and the download failed ({' '.join(str(error).split())}). "
            f"Give `root`, a folder with {IDX_FILES[0]}.gz and the three other files"
        ) from None


def _read_idx(path: Path, axes: int) -> Tensor:
    try:
        with (gzip.open if path.suffix.lower() == ".gz" else open)(path, "rb") as file:
            magic, *shape = struct.unpack(f">{axes + 1}I", file.read(4 * axes + 4))
            if magic != 0x800 + axes or not 0 < math.prod(shape) < 2**32:
                raise ValueError("its header is of another format")
            body = bytearray(file.read(math.prod(shape)))
            if len(body) < math.prod(shape) or file.read(1):
                raise ValueError("it is not the size that its header gives")
    except (OSError, EOFError, ValueError, struct.error, zlib.error) as error:
        raise InputError(f"{path} is not a whole IDX file: {error}") from None
    return torch.frombuffer(body, dtype=torch.uint8).reshape(shape)

"""Reading the IDX files of MNIST and Fashion-MNIST."""

import contextlib
import gzip
import math
import struct
import sys
import zlib
from pathlib import Path

import torch
from torch import Tensor

from raynas.errors import InputError
from raynas.system import extras

IDX_FILES = (
    "train-images-idx3-ubyte",
    "train-labels-idx1-ubyte",
    "t10k-images-idx3-ubyte",
    "t10k-labels-idx1-ubyte",
)


def read(name: str, folder: Path) -> list[tuple[Tensor, Tensor]]:
    """The images and labels for training and testing. `name` is torchvision's for the data set."""
    if folder.is_file():
        raise InputError(f"{folder} is a file. Give the folder of IDX files", argument="root")
    downloaded = folder / name / "raw"
    if not find(folder) and len(find(downloaded)) < len(IDX_FILES):
        _download(name, folder)
    files = find(folder) or find(downloaded)
    if missing := min(set(IDX_FILES) - files.keys(), default=None):
        raise InputError(f"{folder} has no {missing} or {missing}.gz", argument="root")
    splits = []
    for images_name, labels_name in (IDX_FILES[:2], IDX_FILES[2:]):
        images, labels = _read_idx(files[images_name], 3), _read_idx(files[labels_name], 1)
        if len(images) != len(labels):
            raise InputError(
                f"{files[images_name]} has {len(images)} images for {len(labels)} labels"
            )
        splits.append((images[:, None], labels.long()))
    return splits


def find(folder: Path) -> dict[str, Path]:
    """By published name. Unpacking tools and mirrors write `.idx3` for `-idx3`."""
    files = {
        path.name.lower().removesuffix(".gz").replace(".", "-"): path
        for path in sorted(folder.glob("*"))
        if path.is_file()
    }
    return {name: files[name] for name in IDX_FILES if name in files}


def _download(name: str, folder: Path) -> None:
    extras.require("torchvision", "the download")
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

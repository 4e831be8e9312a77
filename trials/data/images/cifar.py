"""Reading CIFAR's python and binary versions, packed or unpacked, without running any code."""

import contextlib
import io
import pickle
import sys
import tarfile
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import IO, Any

import numpy as np
import torch
from torch import Tensor

from raynas.errors import InputError
from raynas.system import extras
from raynas.system.pickles import Record, RestrictedUnpickler, as_text, from_buffer

BATCHES = {10: [*(f"data_batch_{n}" for n in range(1, 6)), "test_batch"], 100: ["train", "test"]}
CLASS_LISTS = {10: ("batches.meta", "batches.meta.txt"), 100: ("meta", "fine_label_names.txt")}
ARCHIVES = (".tar.gz", ".tgz", ".tar", ".zip")
MOST_BYTES = 256 << 20  # Of one file. The largest published one has 155 MB.
PIXELS = 3 * 32 * 32


def find(root: Path, classes: int) -> Path | None:
    """The folder of batch files at or below `root`, or else an archive of them."""
    if root.is_file():
        return root
    near = _named_cifar(root)
    for folder in (root, *near, *(path for above in near for path in _named_cifar(above))):
        if any(_key(path.name) in BATCHES[classes] and path.is_file() for path in folder.glob("*")):
            return folder
    archives = [path for path in near if path.name.lower().endswith(ARCHIVES) and path.is_file()]
    return next((path for path in archives if ("100" in path.name) == (classes == 100)), None)


def _named_cifar(folder: Path) -> list[Path]:
    return sorted(path for path in folder.glob("*") if "cifar" in path.name.lower())


def download(root: Path, classes: int) -> Path:
    extras.require("torchvision", "the download")
    from torchvision import datasets

    if root.name.lower().endswith(ARCHIVES):
        raise InputError(f"{root} does not exist", argument="root")
    source = getattr(datasets, f"CIFAR{classes}")  # Making one would unpickle the files freely.
    try:
        with contextlib.redirect_stdout(sys.stderr):
            datasets.utils.download_and_extract_archive(
                source.url, root, filename=source.filename, md5=source.tgz_md5
            )
    except (RuntimeError, OSError) as error:
        with contextlib.suppress(OSError):  # Or the next run would take a part for the archive.
            (root / source.filename).unlink()
        raise InputError(
            f"{root} has no CIFAR-{classes} files, and the download failed "
            f"({' '.join(str(error).split())}). Give `root`, a folder with {source.filename}"
        ) from None
    return find(root, classes) or root


def read(source: Path, classes: int) -> tuple[list[tuple[Tensor, Tensor]], list[str] | None]:
    """The images and labels for training and testing, and the class names if they are there."""
    batches, names = {}, None
    try:
        for name, file in _files(source, [*BATCHES[classes], *CLASS_LISTS[classes]]):
            content = file.read(MOST_BYTES + 1)
            try:
                if len(content) > MOST_BYTES:
                    raise ValueError(f"it is past the limit of {MOST_BYTES >> 20} MiB")
                if _key(name) in BATCHES[classes]:
                    batches[_key(name)] = _batch(content, name.lower().endswith(".bin"), classes)
                else:
                    names = _class_names(content, name.lower().endswith(".txt"), classes)
            except Exception as error:  # A damaged pickle raises any kind.
                raise InputError(
                    f"{source / name} is not a whole CIFAR-{classes} file: {error}"
                ) from None
    except (OSError, EOFError, tarfile.TarError, zipfile.BadZipFile, zlib.error) as error:
        cause = str(error).splitlines()[0].rstrip(":")
        raise InputError(
            f"{source} cannot be read: it is damaged or no archive ({cause})"
        ) from None
    for name in BATCHES[classes]:
        if name not in batches:
            hint = ". Unpack it if it holds class folders" if source.is_file() else ""
            raise InputError(
                f"{source} has no {name} or {name}.bin of CIFAR-{classes}{hint}", argument="root"
            )
    *train, test = (batches[name] for name in BATCHES[classes])
    images, labels = map(torch.cat, zip(*train, strict=True))
    return [(images, labels), test], names


def _key(name: str) -> str:
    return PurePosixPath(name).name.lower().removesuffix(".bin")


def _files(source: Path, wanted: list[str]) -> Iterator[tuple[str, IO[bytes]]]:
    if source.is_dir():
        for path in sorted(source.iterdir()):
            if _key(path.name) in wanted and path.is_file():
                with path.open("rb") as file:
                    yield path.name, file
    elif source.suffix.lower() == ".zip":
        with zipfile.ZipFile(source) as zipped:
            for name in zipped.namelist():
                if _key(name) in wanted and not name.endswith("/"):
                    yield name, zipped.open(name)
    else:
        with tarfile.open(source) as archive:
            for member in archive:
                if _key(member.name) in wanted and member.isfile():
                    yield member.name, archive.extractfile(member) or io.BytesIO()
            while archive.fileobj.read(1 << 20):  # gzip compares its checksum only at the end.
                pass


def _batch(content: bytes, binary: bool, classes: int) -> tuple[Tensor, Tensor]:
    if binary:
        width = PIXELS + (1 if classes == 10 else 2)  # CIFAR-100 has a coarse label first.
        if len(content) % width:
            raise ValueError(f"its size is not a multiple of {width:,} bytes")
        records = np.frombuffer(content, np.uint8).reshape(-1, width)
        pixels, labels = records[:, -PIXELS:], records[:, -PIXELS - 1]
    else:
        pixels, labels = _unpickled(content, "data", "labels" if classes == 10 else "fine_labels")
        pixels, labels = np.asarray(pixels), np.asarray(labels)
    if not labels.size or pixels.dtype != np.uint8 or pixels.shape != (len(labels), PIXELS):
        raise ValueError(f"it does not hold {PIXELS:,} bytes for each of its labels")
    if labels.ndim != 1 or not np.isin(labels, range(classes)).all():
        raise ValueError(f"its labels are not from 0 to {classes - 1}")
    return torch.tensor(pixels).view(-1, 3, 32, 32), torch.tensor(labels).long()


def _class_names(content: bytes, text: bool, classes: int) -> list[str]:
    if text:
        names = content.decode("utf-8-sig").splitlines()
    else:
        (names,) = _unpickled(content, "label_names" if classes == 10 else "fine_label_names")
    names = [as_text(name).strip() for name in names if name.strip()]
    if len(names) != classes:
        raise ValueError(f"it lists {len(names)} classes, not one on each of {classes} lines")
    return names


def _unpickled(content: bytes, *keys: str) -> list[Any]:
    loaded = RestrictedUnpickler(io.BytesIO(content), _stand_in, encoding="bytes").load()
    values = {as_text(key): value for key, value in loaded.items()}
    for key in keys:
        if key not in values:
            raise ValueError(f"it has no {key}")
    return [values[key] for key in keys]


class _Array(Record):
    """Stands in for numpy's constructors, which can make objects out of a file's bytes."""

    def __array__(self, dtype: Any = None, copy: Any = None) -> np.ndarray:
        if hasattr(self, "state"):
            _, shape, kind, by_column, content = self.state
            order: Any = "F" if by_column else "C"
        else:  # Protocol 5.
            content, kind, shape, order = self.arguments
        return from_buffer(content, kind).reshape(shape, order=order)


def _stand_in(module: str, name: str) -> Any:
    constructors = ("_reconstruct", "_frombuffer", "ndarray", "dtype")
    if module.split(".")[0] == "numpy" and name in constructors:
        return _Array
    raise pickle.UnpicklingError(f"it asks for {module}.{name}, and raynas runs no code from it")

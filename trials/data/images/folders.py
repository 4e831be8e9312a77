"""Finding the splits, classes and image files of a folder."""

import os
import re
import stat
from array import array
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from raynas.errors import InputError, listing, suggestion
from raynas.system.progress import say
from trials.data.dataset_parts import folded
from trials.data.file_digests import file_digests, stamp, status_of

ENDINGS = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".webp", ".bmp", ".gif", ".tif", ".tiff"),
    *(".ppm", ".pgm", ".pbm", ".pnm", ".jp2", ".avif"),
)
UNREAD_ENDINGS = (".heic", ".heif", ".jxl", ".svg", ".dcm", ".dng", ".cr2", ".cr3", ".nef", ".arw")
SYSTEM_FOLDERS = ("__macosx", "@eadir", "$recycle.bin", "lost+found")
SPLITS = {
    "train": ("train", "training"),
    "val": ("val", "valid", "validation"),
    "test": ("test", "testing"),
}


def find_splits(path: Path | str) -> dict[str, Path]:
    """The folders of `train`, and of `val` and `test` where there are such."""
    root = Path(path).expanduser().resolve()
    if not root.is_dir():
        problem = (
            "is a file. Give a folder, unpacked"
            if root.exists()
            else "does not exist. Give a folder with a folder of images for each class"
        )
        raise InputError(f"{root} {problem}")
    folders = _with_images(root)
    splits: dict[str, Path] = {}
    for split, names in SPLITS.items():
        found = [folder for folder in folders if folder.name.lower() in names]
        if len(found) > 1:
            raise InputError(f"{found[0]} and {found[1]} both name the {split} split. Keep one")
        if found:
            splits[split] = _unwrapped(found[0])
    others = [folder.name for folder in folders if not _split_names({folder.name.lower()})]
    if "train" not in splits:
        named = [f for f in folders if _split_names(set(re.findall("[a-z]+", f.name.lower())))]
        if len(named) > 1 and all(map(is_labelled, named)):
            raise InputError(
                f"{root} has {listing(folder.name for folder in named)}, which look like splits "
                "and not like classes. Name them train, val and test, or give the path of one"
            )
        wrapped = len(folders) == 1 and _with_images(folders[0])  # As archives unpack.
        return find_splits(folders[0]) if wrapped else {"train": root}
    if len(splits) > 1 or not others:
        return splits
    if _with_images(splits["train"]):
        raise InputError(
            f"{splits['train']} may be the training split, or a class beside {listing(others)}. "
            "If it is the split, give its path; if it is a class, rename it"
        )
    return {"train": root}


def one_split(path: Path | str) -> Path:
    """A folder that is to be a single split."""
    if len(splits := find_splits(path)) > 1:
        raise InputError(f"{path} has the splits {listing(splits)}. Give the folder of one")
    return splits["train"]


def _split_names(words: set[str]) -> set[str]:
    return words & {name for names in SPLITS.values() for name in names}


def _unwrapped(folder: Path) -> Path:
    """Unpacking `train.zip` may give `train/train`."""
    inside = _with_images(folder)
    return inside[0] if inside == [folder / folder.name] and is_labelled(inside[0]) else folder


def find_classes(folder: Path) -> list[str]:
    """In the order of torchvision's `ImageFolder`, which pretrained networks follow."""
    names = [found.name for found in _with_images(folder)]
    if len(names) < 2:
        found = f"only one, {names[0]}" if names else "none"
        raise InputError(
            f"{folder} needs a folder of images for each of two or more classes, and has {found}. "
            f"Images end in {listing(ENDINGS, len(ENDINGS))}"
        )
    return names


def is_labelled(folder: Path) -> bool:
    return bool(_with_images(folder))


def count_images(folder: Path) -> int:
    return sum(1 for found in _with_images(folder) for _ in _images(str(found)))


def list_files(folder: Path, classes: list[str]) -> tuple[bytes, Tensor]:
    """The `names` and `table` of an `ImageFiles`."""
    if not is_labelled(folder):
        raise InputError(f"{folder} has no class folders. Sort its images into one for each class")
    labelled = sorted((_label(found, classes), found) for found in _with_images(folder))
    names, table, unread = bytearray(), array("q"), []
    prefix = len(os.fsencode(os.path.join(folder, "")))
    for label, found in labelled:
        for path in _images(str(found)):
            if path.lower().endswith(UNREAD_ENDINGS):
                unread.append(path)
                continue
            status = status_of(path)
            if not (stat.S_ISREG(status.st_mode) and status.st_size):
                raise InputError(f"{path} is empty, not an image. Replace or remove it")
            start = len(names)
            names += os.fsencode(path)[prefix:]
            table.extend((start, len(names), label, *stamp(status)))
    if unread:
        problem = f"in a format that raynas cannot read, such as {unread[0]}. Convert them to JPEG"
        if not table:
            raise InputError(f"{folder} has only images {problem}")
        say(f"Left out {len(unread):,} of the images, which are {problem}")
    rows = np.frombuffer(table, np.int64).reshape(-1, 7)

    def path_of(row: int) -> str:
        return os.path.join(folder, os.fsdecode(bytes(names[rows[row, 0] : rows[row, 1]])))

    digests = file_digests(str(folder), rows[:, 3:], path_of)
    return bytes(names), torch.column_stack([torch.from_numpy(rows[:, [0, 1, 3, 2]]), digests])


def _label(folder: Path, classes: list[str]) -> int:
    if classes.count(folder.name) == 1:
        return classes.index(folder.name)
    alike = [label for label, name in enumerate(classes) if folded(name) == folded(folder.name)]
    if len(alike) > 1:
        raise InputError(f"{folder} may be any of the classes {listing(alike)}. Rename it")
    if not alike:
        hint = suggestion(folder.name, classes)
        raise InputError(f"{folder} is a class that the training split, or `classes`, lacks.{hint}")
    return alike[0]


def _with_images(folder: Path) -> list[Path]:
    return [folder / name for name in _contents(str(folder))[0] if any(_images(f"{folder}/{name}"))]


def _images(folder: str, above: tuple[str, ...] = ()) -> Iterator[str]:
    """At any depth, in order. Links are followed, unless they lead back up."""
    real = os.path.realpath(folder)
    if any(Path(parent).is_relative_to(real) for parent in above):
        return
    folders, files = _contents(folder)
    for name in files:
        if name.lower().endswith(ENDINGS + UNREAD_ENDINGS):
            yield os.path.join(folder, name)
    for name in folders:
        yield from _images(os.path.join(folder, name), (*above, real))


def _contents(folder: str) -> tuple[list[str], list[str]]:
    """The names of the folders and of the files in it that are not hidden."""
    folders: list[str] = []
    files: list[str] = []
    try:
        for entry in os.scandir(folder):
            if not entry.name.startswith(".") and entry.name.lower() not in SYSTEM_FOLDERS:
                (folders if entry.is_dir() else files).append(entry.name)
    except OSError as error:
        raise InputError(f"{error.filename} cannot be listed ({error.strerror})") from None
    return sorted(folders), sorted(files)

"""The built-in data sets, and folders of images.

`crop`, `flip`, `cutout`, `jitter` and `autoaugment` change training images only.
"""

import importlib.metadata
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch

from raynas.errors import InputError, one_of, require_number
from raynas.system.progress import say
from trials.data.data import Data, top5
from trials.data.file_digests import cache_folder
from trials.data.hold_out import hold_out
from trials.data.images import cifar, dali, folders, idx
from trials.data.images.augmentation import Augmentation
from trials.data.images.resident import augmented
from trials.data.images.streamed import ImageFiles
from trials.data.split import Level, Scale, Split, Tensors

DEBIAN_FASHION_MNIST = Path("/usr/share/datasets/fashion-mnist")
CLOTHES = (
    *("T-shirt/top", "Trouser", "Pullover", "Dress", "Coat"),
    *("Sandal", "Shirt", "Sneaker", "Bag", "Ankle boot"),
)
DIGITS = tuple("0123456789")
DIGITS_FILE = "sklearn/datasets/data/digits.csv.gz"
CIFAR_STATISTICS = {
    10: ((0.4914, 0.4822, 0.4465), (0.2470, 0.2435, 0.2616)),
    100: ((0.5071, 0.4867, 0.4408), (0.2675, 0.2565, 0.2761)),
}
IMAGENET_MEAN, IMAGENET_STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
LOADERS = ("torchvision", "dali")
LARGEST_SIZE = 2048


def digits() -> Data:
    """scikit-learn's 1,797 digits of 8x8 pixels. It needs no download."""
    # Importing scikit-learn would take a second.
    file = importlib.metadata.distribution("scikit-learn").locate_file(DIGITS_FILE)
    table = torch.from_numpy(np.loadtxt(str(file), np.uint8, delimiter=","))
    images, labels = table[:, :-1].reshape(-1, 1, 8, 8).contiguous(), table[:, -1].long()
    rest, test = hold_out(Tensors(images, labels, (4.88, 6.02)), 0.2, labels)
    return Data(rest, valid=0.25, test=test, class_names=DIGITS)


def mnist(
    root: Path | str | None = None,
    *,
    valid: float = 1 / 12,
    crop: float = 0,
    flip: bool = False,
    cutout: int = 0,
    jitter: float = 0,
    autoaugment: bool | str = False,
) -> Data:
    """70,000 handwritten digits, 28x28, from a folder of IDX files or downloaded."""
    augmentation = Augmentation.checked(28, crop, flip, cutout, jitter, autoaugment)
    return _idx("MNIST", root, valid, augmentation, _scale(0.1307, 0.3081), DIGITS)


def fashion_mnist(
    root: Path | str | None = None,
    *,
    valid: float = 1 / 12,
    crop: float = 0,
    flip: bool = False,
    cutout: int = 0,
    jitter: float = 0,
    autoaugment: bool | str = False,
) -> Data:
    """Zalando's 70,000 images of clothes, 28x28, from a folder of IDX files or downloaded."""
    augmentation = Augmentation.checked(28, crop, flip, cutout, jitter, autoaugment)
    if root is None and idx.find(DEBIAN_FASHION_MNIST):
        root = DEBIAN_FASHION_MNIST
    return _idx("FashionMNIST", root, valid, augmentation, _scale(0.2860, 0.3530), CLOTHES)


def cifar10(
    root: Path | str | None = None,
    *,
    valid: float = 0.1,
    crop: float = 4,
    flip: bool = True,
    cutout: int = 0,
    jitter: float = 0,
    autoaugment: bool | str = False,
    loader: str = "torchvision",
) -> Data:
    """60,000 photographs of 10 classes, 32x32, from an archive or a folder, or downloaded."""
    augmentation = Augmentation.checked(32, crop, flip, cutout, jitter, autoaugment)
    return _cifar(10, root, valid, augmentation, loader)


def cifar100(
    root: Path | str | None = None,
    *,
    valid: float = 0.1,
    crop: float = 4,
    flip: bool = True,
    cutout: int = 0,
    jitter: float = 0,
    autoaugment: bool | str = False,
    loader: str = "torchvision",
) -> Data:
    """60,000 photographs of 100 classes, 32x32, from an archive or a folder, or downloaded."""
    augmentation = Augmentation.checked(32, crop, flip, cutout, jitter, autoaugment)
    return _cifar(100, root, valid, augmentation, loader)


def imagenet(
    root: Path | str,
    size: int = 224,
    *,
    valid: float | None = None,
    crop: float = 0.08,
    flip: bool = True,
    cutout: int = 0,
    jitter: float | None = None,
    autoaugment: bool | str = False,
    loader: str = "torchvision",
) -> Data:
    """ImageNet, from the class folders under `train/` and `val/`, at 224, 112, 56 or 28 pixels.

    With a fraction as `valid`, that is held out of `train/`, and `val/` is the test split.
    `jitter` is 0.4 unless `autoaugment` takes its place.
    """
    require_number("size", size, 1, most=LARGEST_SIZE, whole=True)
    jitter = (0 if autoaugment else 0.4) if jitter is None else jitter
    policy = "imagenet" if autoaugment is True else autoaugment
    augmentation = Augmentation.checked(size, crop, flip, cutout, jitter, policy)
    found = folders.find_splits(root)
    if valid is None and "val" not in found:
        raise InputError(
            f"{root} has no train/ and val/ of class folders. To hold out some of the training "
            "images instead, give a fraction such as valid=0.02",
            argument="root",
        )
    chosen = {"train": found["train"]}  # The labels of ImageNet's own test/ are not public.
    if "val" in found:
        chosen["val" if valid is None else "test"] = found["val"]
    scale = _scale(IMAGENET_MEAN, IMAGENET_STD)
    return _streamed(chosen, size, scale, valid, augmentation, loader)


def image_folder(
    path: Path | str,
    *,
    size: int,
    valid: float | Path | str = 0.1,
    test: Path | str | None = None,
    classes: Sequence[object] | None = None,
    mean: float | Sequence[float] = IMAGENET_MEAN,
    std: float | Sequence[float] = IMAGENET_STD,
    crop: float = 0.35,
    flip: bool = True,
    cutout: int = 0,
    jitter: float = 0,
    autoaugment: bool | str = False,
    loader: str = "torchvision",
) -> Data:
    """Your own images, in a folder for each class, alone or under train/, val/ and test/.

    `valid` and `test` may be folders of their own. As a share, `valid` is held out where there is
    no `val/`. `classes` has the folder's name for each label, as a trained model numbers them; by
    default they are sorted. `mean` and `std` are of pixels from 0 to 1.
    """
    require_number("size", size, 1, most=LARGEST_SIZE, whole=True)
    augmentation = Augmentation.checked(size, crop, flip, cutout, jitter, autoaugment)
    scale, found = _scale(mean, std), folders.find_splits(path)
    if "test" in found and not folders.is_labelled(found["test"]):
        say(f"{found.pop('test')} has no class folders, so there is no test split")
    for name, given in (("val", valid), ("test", test)):
        if isinstance(given, Path | str):
            found[name] = folders.one_split(given)
    if isinstance(classes, str) or not (classes is None or hasattr(classes, "__len__")):
        raise InputError("classes: give a list of names", argument="classes")
    names = None if classes is None else list(map(str, classes))
    share = None if isinstance(valid, Path | str) else valid
    return _streamed(found, size, scale, share, augmentation, loader, names)


def _idx(
    name: str,
    root: Path | str | None,
    valid: float,
    augmentation: Augmentation,
    scale: Scale,
    names: Sequence[str],
) -> Data:
    train, test = (Tensors(*pair, scale) for pair in idx.read(name, _folder(root)))
    known = names if train.labels.max() < len(names) else None  # EMNIST has the same format.
    return Data(augmented(train, augmentation), _share(valid), test, class_names=known)


def _cifar(
    classes: int, root: Path | str | None, valid: float, augmentation: Augmentation, loader: str
) -> Data:
    loader = _loader(loader)
    folder, scale, share = _folder(root), _scale(*CIFAR_STATISTICS[classes]), _share(valid)
    source = cifar.find(folder, classes)
    names: list[str] | None
    if not source and root is not None and folder.is_dir() and folders.is_labelled(folder):
        files, names = _image_files(folders.find_splits(folder), 32, scale, loader)
        if len(names) != classes:
            raise InputError(
                f"{folder} has {len(names)} class folders, and CIFAR-{classes} has {classes}. "
                "For other images, use image_folder",
                argument="root",
            )
        splits = {name: split.decoded() for name, split in files.items()}
    else:
        (train, test), names = cifar.read(source or cifar.download(folder, classes), classes)
        splits = {"train": Tensors(*train, scale), "test": Tensors(*test, scale)}
    training = augmented(splits["train"], augmentation, loader)
    held = splits.get("val", share)
    return Data(training, held, splits.get("test"), metrics={"top5": top5}, class_names=names)


def _streamed(
    found: dict[str, Path],
    size: int,
    scale: Scale,
    valid: float | None,
    augmentation: Augmentation,
    loader: str,
    classes: list[str] | None = None,
) -> Data:
    loader = _loader(loader)
    splits, names = _image_files(found, size, scale, loader, classes)
    files = replace(splits["train"], augmentation=augmentation)
    held: Split | float = splits["val"] if "val" in splits else _share(valid)
    metrics = {"top5": top5} if len(names) > 5 else None
    data = Data(files, held, splits.get("test"), metrics=metrics, class_names=names)
    # A resized crop takes its pixels from the whole file, and DALI is there to decode.
    if files.fits() and not augmentation.least_area and loader == "torchvision":
        assert isinstance(data.train, ImageFiles)
        data.train = augmented(data.train.decoded(), augmentation)
    return data


def _image_files(
    found: dict[str, Path], size: int, scale: Scale, loader: str, classes: list[str] | None = None
) -> tuple[dict[str, ImageFiles], list[str]]:
    names = classes or folders.find_classes(found["train"])
    splits = {
        name: ImageFiles(str(folder), *folders.list_files(folder, names), int(size), scale, loader)
        for name, folder in found.items()
    }
    for split in splits.values():
        split.check()
    return splits, names


def _folder(root: Path | str | None) -> Path:
    return cache_folder() if root is None else Path(root).expanduser()


def _share(valid: float | None) -> float:
    require_number("valid", valid, 0, most=1)
    return float(valid or 0)


def _loader(given: str) -> str:
    if (loader := one_of("loader", given, LOADERS)) == "dali":
        dali.library()
    return loader


def _scale(mean: float | Sequence[float], std: float | Sequence[float]) -> Scale:
    return _level("mean", mean, 0), _level("std", std, 0.0001)


def _level(name: str, given: float | Sequence[float], least: float) -> Level:
    """From a share of white to a pixel value."""
    shares = np.ravel(np.asarray(given, dtype=object)).tolist()
    if len(shares) not in (1, 3):
        raise InputError(f"{name}: give one number, or one each for R, G and B", argument=name)
    for share in shares:
        require_number(name, share, least, most=1)
    levels = tuple(float(share) * 255 for share in shares)
    return levels if len(set(levels)) > 1 else levels[0]

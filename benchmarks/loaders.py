"""Images a second from torchvision and DALI, and peak memory as a folder grows."""

import argparse
import multiprocessing
import os
import resource
import shutil
import tempfile
import time
import zipfile
from pathlib import Path

import torch
from torch.utils.data import DataLoader
from torchvision import datasets, transforms

from trials import cifar10, image_folder, imagenet
from trials.data.data import shuffled
from trials.data.datasets import CIFAR_STATISTICS, IMAGENET_MEAN, IMAGENET_STD, LOADERS

BATCH = 64
DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")


def fill(folder, files, count):
    """A folder of so many images in ten classes, as hard links to copies of these files."""
    for label in range(10):
        (folder / str(label)).mkdir(parents=True)
    paths = [folder / str(index % 10) / f"{index:07}.jpg" for index in range(count)]
    for index, path in enumerate(paths):
        if index < len(files):
            shutil.copyfile(files[index], path)
        else:
            os.link(paths[index % len(files)], path)
    return folder


def epoch(split):
    return split.batches(shuffled(len(split), 0).split(BATCH), DEVICE)


def rate(start_epoch, seconds):
    """Over whole epochs, with their start-up, after one batch that pays for the imports."""
    next(iter(start_epoch()))
    count, started = 0, time.perf_counter()
    while time.perf_counter() - started < seconds:
        count += sum(len(inputs.to(DEVICE)) for inputs, _ in start_epoch())
    if DEVICE.type == "cuda":
        torch.cuda.synchronize()
    return count / (time.perf_counter() - started)


def throughput(photographs, thumbnails, seconds):
    crop = [transforms.RandomResizedCrop(224), transforms.RandomHorizontalFlip()]
    centre = [transforms.Resize(256), transforms.CenterCrop(224)]
    small = [transforms.RandomResizedCrop(32, (0.35, 1)), transforms.RandomHorizontalFlip()]
    pad = [transforms.RandomCrop(32, 4), transforms.RandomHorizontalFlip()]
    policy = [transforms.AutoAugment(transforms.AutoAugmentPolicy.CIFAR10)]

    def folder(root, steps):
        last = [transforms.ToTensor(), transforms.Normalize(IMAGENET_MEAN, IMAGENET_STD)]
        return datasets.ImageFolder(root, transforms.Compose(steps + last))

    def in_memory(steps):
        last = [transforms.ToTensor(), transforms.Normalize(*CIFAR_STATISTICS[10])]
        decoded = list(datasets.ImageFolder(thumbnails))
        dataset = datasets.ImageFolder(
            thumbnails, transforms.Compose(steps + last), loader=lambda x: x
        )
        dataset.samples = decoded
        return dataset

    cases = {
        "Photographs to 224 px, training": (
            folder(photographs / "train", crop),
            lambda loader: imagenet(photographs, jitter=0, loader=loader).train,
        ),
        "Photographs to 224 px, validation": (
            folder(photographs / "val", centre),
            lambda loader: imagenet(photographs, loader=loader).valid,
        ),
        "32 px JPEG files, training": (
            folder(thumbnails, small),
            lambda loader: image_folder(thumbnails, size=32, loader=loader).train,
        ),
        "CIFAR-10 in memory, crop and flip": (
            in_memory(pad),
            lambda loader: cifar10(thumbnails, loader=loader).train,
        ),
        "The same with AutoAugment": (
            in_memory(pad + policy),
            lambda loader: cifar10(thumbnails, autoaugment=True, loader=loader).train,
        ),
    }
    threads = torch.get_num_threads()
    print(
        f"Images a second, in batches of {BATCH} for the {DEVICE}, on {threads} threads or workers"
    )
    print('| | `DataLoader` | `loader="torchvision"` | `loader="dali"` |\n|---|--:|--:|--:|')
    for name, (dataset, make) in cases.items():
        plain = DataLoader(
            dataset, BATCH, shuffle=True, num_workers=threads, persistent_workers=True
        )
        rates = [rate(lambda plain=plain: plain, seconds)]
        rates += [rate(lambda s=split: epoch(s), seconds) for split in map(make, LOADERS)]
        print(f"| {name} | " + " | ".join(f"{value:,.0f}" for value in rates) + " |", flush=True)


def peak_mib(folder, loader):
    """Of a process that lists the folder, then reads an epoch and the validation split."""
    data = image_folder(folder, size=32, loader=loader)
    seen = sum(len(inputs) for inputs, _ in epoch(data.train))
    seen += sum(len(inputs) for inputs, _ in epoch(data.valid.fixed()))
    return seen, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def memory(root, files, counts):
    print("\nPeak resident memory over an epoch and a validation at 32 px, in MiB")
    print('| Images | `loader="torchvision"` | `loader="dali"` |\n|--:|--:|--:|')
    for count in counts:
        folder, peaks = fill(root / f"memory-{count}", files, count), []
        for loader in LOADERS:
            # A child of the small fork server: a spawned one would inherit this process's peak.
            with multiprocessing.get_context("forkserver").Pool(1) as pool:
                seen, peak = pool.apply(peak_mib, (folder, loader))
            peaks.append(f"{peak:,.0f}")
        print(f"| {seen:,} | " + " | ".join(peaks) + " |", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--images", type=int, default=100_000, help="in the larger folder")
    parser.add_argument("--seconds", type=float, default=2, help="at least, for each rate")
    arguments = parser.parse_args()
    images = Path(os.environ.get("RAYNAS_TEST_DATA", "../shared/data"), "images")
    if not images.is_dir():
        parser.error("set RAYNAS_TEST_DATA to the folder that has images/")
    if arguments.images < 1000:
        parser.error("--images must be 1000 or more")
    with tempfile.TemporaryDirectory() as name:
        root = Path(name)
        with zipfile.ZipFile(images / "cifar10-jpeg.zip") as archive:
            archive.extractall(root / "cifar", archive.namelist()[: arguments.images // 10])
        small = sorted(root.glob("cifar/**/*.jpg"))
        large = sorted((images / "imagenet-jpeg").iterdir())
        for split in ("train", "val"):
            fill(root / "photographs" / split, large, max(arguments.images // 100, BATCH))
        thumbnails = fill(root / "thumbnails", small, arguments.images // 20)
        throughput(root / "photographs", thumbnails, arguments.seconds)
        memory(root, small, [arguments.images // 10, arguments.images])


if __name__ == "__main__":
    main()

"""A U-Net on CamVid under `shrink`: mean IoU against MACs, beside narrower U-Nets from scratch.

The narrower ones get the epochs of the original, the super-net and a finalist together.
"""

import argparse
import io
import os
import tempfile
import zipfile
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch import nn
from torchvision import models

from raynas import Search
from searchspaces import shrink
from trials import Data, Subnet, Supernet, Train

CAMVID = Path(os.environ.get("RAYNAS_TEST_DATA", "../shared/data"), "images", "camvid-240x180.zip")
SIZE, VOID = (96, 72), 11


def split(archive, name):
    def read(path, resample):
        return np.array(Image.open(io.BytesIO(archive.read(path))).resize(SIZE, resample))

    images, masks = (
        sorted(path for path in archive.namelist() if path.startswith(f"{name}/{kind}/"))
        for kind in ("images", "masks")
    )
    pixels = torch.tensor(np.array([read(path, Image.BILINEAR) for path in images]))
    labels = torch.tensor(np.array([read(path, Image.NEAREST) for path in masks]))
    return (pixels.permute(0, 3, 1, 2) / 255 - 0.4) / 0.3, labels.long()


def double(inward, outward):
    layers = []
    for width in (inward, outward):
        layers += [
            nn.Conv2d(width, outward, 3, 1, 1, bias=False),
            nn.BatchNorm2d(outward),
            nn.ReLU(),
        ]
    return nn.Sequential(*layers)


class UNet(nn.Module):
    def __init__(self, width):
        super().__init__()
        widths = [width * 2**level for level in range(4)]
        self.down = nn.ModuleList(map(double, (3, *widths), widths))
        self.grow = nn.ModuleList(nn.ConvTranspose2d(2 * w, w, 2, 2) for w in widths[-2::-1])
        self.up = nn.ModuleList(double(2 * w, w) for w in widths[-2::-1])
        self.head = nn.Conv2d(width, VOID, 1)

    def forward(self, x):
        skips = []
        for down in self.down[:-1]:
            skips.append(down(x))
            x = nn.functional.max_pool2d(skips[-1], 2)
        x = self.down[-1](x)
        for grow, up in zip(self.grow, self.up, strict=True):
            x = up(torch.cat([skips.pop(), grow(x)], 1))
        return self.head(x)


def floors():
    for name, model in (
        ("U-Net", UNet(32)),
        ("DenseNet-121", models.densenet121()),
        ("SqueezeNet 1.1", models.squeezenet1_1()),
    ):
        space = shrink(model.eval(), shape=(3, 64, 64))
        least = {choice.name: min(choice.options) for choice in space.choices}
        share = space.cost(least)["macs"] / space.cost(space.largest)["macs"]
        print(f"{name}: {len(least)} choices, down to {share:.1%} of its MACs")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epochs", type=int, nargs=3, default=[12, 4, 6])
    parser.add_argument("--samples", type=int, default=30)
    arguments = parser.parse_args()
    floors()
    with zipfile.ZipFile(CAMVID) as archive:
        splits = [split(archive, name) for name in ("train", "val", "test")]
    data = Data(*splits, loss=nn.CrossEntropyLoss(ignore_index=VOID))
    recipe, (first, shared, last) = {"optimizer": "adamw", "lr": 5e-3, "batch": 8}, arguments.epochs

    def show(name, row, macs):
        scores = f"{row['mean_iou']:.1%} validation, {row['test_mean_iou']:.1%} test"
        print(f"{name}: {macs / 1e6:.0f} M MACs, mean IoU {scores}")

    with tempfile.TemporaryDirectory() as folder:

        def from_scratch(width, epochs):
            trial = Train(data, epochs, model=lambda config: UNet(width), **recipe)
            results = Search({}, trial, maximize="mean_iou").run(f"{folder}/{width}", inline=True)
            space = shrink(results.model(results.best), shape=data.shape, multiple=4)
            show(f"Width {width}, {epochs} epochs", results.best, space.cost(space.largest)["macs"])
            return space

        space = from_scratch(16, first)
        results = Search(
            space,
            Subnet(data, weights=Supernet(shared, batch=8, lr=2e-3), calibrate=100),
            maximize="mean_iou",
            at_most={"macs": space.cost(space.largest)["macs"] / 3.9},
            samples=arguments.samples,
            finish=Train(data, last, inherit=True, **recipe),
            finalists=1,
        ).run(f"{folder}/shrunk", inline=True)
        show("Shrunk", results.final[0], results.final[0]["macs"])
        from_scratch(8, first + shared + last)


if __name__ == "__main__":
    main()

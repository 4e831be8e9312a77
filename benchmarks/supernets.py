"""Short real searches on CIFAR-10 images, in a cell space and in an elastic one."""

import argparse
import time

from raynas import Search
from searchspaces import nasbench201, ofa
from trials import Subnet, Supernet, cifar10

SPACES = {
    "nasbench201": lambda: nasbench201(width=8, cells=1),
    "ofa": lambda: ofa(width=0.35, resolutions=[48, 64]),
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("root", help="CIFAR-10: an archive, or class folders under train/")
    parser.add_argument("--spaces", nargs="+", choices=SPACES, default=list(SPACES))
    parser.add_argument("--epochs", type=int, default=5)
    parser.add_argument("--samples", type=int, default=30)
    arguments = parser.parse_args()
    data = cifar10(arguments.root)
    for name in arguments.spaces:
        trial = Subnet(data, weights=Supernet(arguments.epochs), calibrate=500)
        search = Search(
            SPACES[name](), trial, maximize="accuracy", minimize="macs", samples=arguments.samples
        )
        started = time.perf_counter()
        front = search.run(f"runs/{name}", inline=True).front
        ends = [
            f"{row['accuracy']:.1%} at {row['macs'] / 1e6:.1f} M" for row in (front[-1], front[0])
        ]
        print(f"{name}: {ends[0]} to {ends[1]} MACs, in {time.perf_counter() - started:.0f} s")


if __name__ == "__main__":
    main()

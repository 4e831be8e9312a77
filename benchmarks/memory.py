"""The resident memory of one Tune worker over 200 candidates of `macro(width=8)`."""

import argparse
import statistics
import tempfile

import psutil
import torch

from raynas import Random, Search
from searchspaces import macro
from trials import Data, Subnet, Supernet, fashion_mnist


def resident_mib(outputs, targets):
    return psutil.Process().memory_info().rss / 2**20


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--samples", type=int, default=200)
    parser.add_argument("--images", type=int, default=500, help="to validate and to calibrate")
    arguments = parser.parse_args()
    full = fashion_mnist()
    train, valid = (part.rows(torch.arange(arguments.images)) for part in (full.train, full.valid))
    trial = Subnet(Data(train, valid, metrics={"mib": resident_mib}), weights=Supernet(epochs=1))
    search = Search(
        macro(width=8),
        trial,
        strategy=Random(),
        maximize="accuracy",
        samples=arguments.samples,
        workers=1,
    )
    with tempfile.TemporaryDirectory() as folder:
        mib = [row["mib"] for row in search.run(f"{folder}/run").rows]
    step = len(mib) // 5
    for start in range(0, len(mib), step):
        part = mib[start : start + step]
        print(
            f"candidates {start + 1:3} on: median {statistics.median(part):.0f} MiB, "
            f"most {max(part):.0f}"
        )


if __name__ == "__main__":
    main()

"""The memory and speed of one Tune worker on `macro(width=8)`, without a cache and with."""

import argparse
import statistics
import tempfile

import psutil
import torch

from raynas import NSGA2, Search
from searchspaces import macro
from trials import Data, Subnet, Supernet, fashion_mnist


def resident_mb(outputs, targets):
    return psutil.Process().memory_info().rss / 1e6


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--samples", type=int, default=200)
    parser.add_argument("--images", type=int, default=500, help="to validate")
    parser.add_argument("--cache", type=float, default=2e8, help="bytes")
    parser.add_argument("--only-cached", action="store_true")
    arguments = parser.parse_args()
    images = fashion_mnist().train
    valid = images.rows(torch.arange(arguments.images))
    data = Data(images, valid, metrics={"mb": resident_mb})
    for cache in [arguments.cache] if arguments.only_cached else [0, arguments.cache]:
        calibrate = min(2000, arguments.images)
        trial = Subnet(data, weights=Supernet(epochs=0), calibrate=calibrate, cache_bytes=cache)
        search = Search(
            macro(width=8),
            trial,
            strategy=NSGA2(),
            maximize="accuracy",
            minimize="macs",
            samples=arguments.samples,
            workers=1,
            cpus=1,
        )
        with tempfile.TemporaryDirectory() as folder:
            rows = search.run(f"{folder}/run").rows
        seconds, fifth = statistics.mean(row["seconds"] for row in rows), len(rows) // 5
        most = [max(r["mb"] for r in rows[at : at + fifth]) for at in range(0, 5 * fifth, fifth)]
        print(f"A cache of {cache / 1e6:,.0f} MB: {seconds:.2f} s a candidate")
        print("  The most MB in each fifth of the search:", *(f"{mb:,.0f}" for mb in most))


if __name__ == "__main__":
    main()

"""`Proxy` against the scores of NAS-Bench-Suite-Zero, and against itself under another seed."""

import argparse
import csv
import os
import statistics
import tempfile
from pathlib import Path

from scipy.stats import spearmanr

from raynas import Grid, Search
from searchspaces import nasbench201
from trials import Proxy, cifar10
from trials.proxy import NAMES

TABLES = Path(os.environ.get("RAYNAS_TEST_DATA", "../shared/data")) / "tables"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("root", help="CIFAR-10: an archive, or class folders under train/")
    parser.add_argument("--cells", type=int, default=500, help="the first of the table")
    given = parser.parse_args()
    table, data = TABLES / "nasbench201-proxies.csv", cifar10(given.root)
    published = list(csv.DictReader(table.read_text().splitlines()))[: given.cells]

    def scored(seed):
        trial, how = Proxy(data, seed=seed), {"strategy": Grid(table), "samples": given.cells}
        with tempfile.TemporaryDirectory() as folder:
            search = Search(nasbench201(), trial, maximize="nwot", **how)
            return search.run(f"{folder}/run", inline=True).rows

    def spearman(name, *sides):
        return spearmanr(*([float(row[name]) for row in side] for side in sides)).statistic

    first, second = scored(0), scored(1)
    print(f"{len(first)} cells, {statistics.mean(row['seconds'] for row in first):.2f} s each")
    for name in NAMES:
        theirs, own = spearman(name, first, published), spearman(name, first, second)
        print(f"{name}: Spearman {theirs:.3f} with the published scores, {own:.3f} between seeds")


if __name__ == "__main__":
    main()

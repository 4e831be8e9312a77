"""The share of a search that workers spend in trials of half a second.

The search's time runs from the first candidate handed out to the last result, so a worker that
starts late or waits at the end counts as idle.
"""

import argparse
import tempfile
import time
from pathlib import Path

from raynas import NSGA2, Bayes, Search
from raynas.executors.ray.session import private_ray
from raynas.storage import journal
from searchspaces import macro


def trial(config):
    time.sleep(0.5)
    return {"score": list(config.values()).count("k5e6")}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--each", type=int, default=100, help="candidates for each worker")
    arguments = parser.parse_args()
    with private_ray():
        for strategy, workers in [(NSGA2(8), 2), (Bayes(), 2)]:
            search = Search(
                macro(),
                trial,
                strategy=strategy,
                maximize="score",
                minimize="macs",
                samples=arguments.each * workers,
                workers=workers,
            )
            with tempfile.TemporaryDirectory() as folder:
                rows = search.run(folder).rows
                elapsed = journal.read(Path(folder, "journal.jsonl"))[0].elapsed
            busy = sum(row["seconds"] for row in rows) / (workers * elapsed)
            print(
                f"{type(strategy).__name__:8}{workers} workers: busy {busy:.1%} of {elapsed:.0f} s"
            )


if __name__ == "__main__":
    main()

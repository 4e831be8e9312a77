"""Many workers under the default strategy, with trials that sleep, on one Ray's logical CPUs.

Workers are counted as busy from the moment when the last of them has started, as so many processes
take minutes to start on a small machine. A second search has trials so short that the driver is
the limit, and its rate gives the number of workers that the driver could keep busy.
"""

import argparse
import tempfile
import time
from pathlib import Path

from ray import tune

from raynas import Search
from raynas.executors.ray.session import private_ray
from raynas.storage import journal

# Like NAS-Bench-Macro with twelve layers, but without torch, which would triple a worker's memory.
SPACE = {f"layer{i}": tune.choice(["id", "k3e3", "k5e6"]) for i in range(12)}
COSTS = {
    "size": lambda config: sum(
        int(op[-1]) * (i + 5) for i, op in enumerate(config.values()) if op != "id"
    )
}


def measure(workers, seconds, samples):
    with tempfile.TemporaryDirectory() as folder:
        arrived = Path(folder, "arrived")
        arrived.mkdir()

        def trial(config):
            import os

            (arrived / str(os.getpid())).touch()
            while len(os.listdir(arrived)) < workers:
                time.sleep(1)
            started = time.time()
            time.sleep(seconds)
            ops = list(config.values())
            score = sum(ord(op[-1]) % 5 * (i % 4 + 1) for i, op in enumerate(ops)) ** 0.5
            return {"score": score, "started": started, "ended": time.time()}

        search = Search(
            SPACE,
            trial,
            maximize="score",
            minimize="size",
            costs=COSTS,
            samples=samples,
            workers=workers,
        )
        search.run(Path(folder, "run"))
        results = journal.read(Path(folder, "run/journal.jsonl"))[0].results
    spans = [(result.metrics["started"], result.metrics["ended"]) for result in results]
    whole = max(end for _, end in spans) - min(start for start, _ in spans)
    busy = sum(end - start for start, end in spans) / (workers * whole)
    rate = len(spans) / whole
    print(f"{workers} workers, trials of {seconds} s: busy {busy:.1%}, {rate:.1f} results a second")
    return rate


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workers", type=int, default=64, help="each takes about 200 MB")
    parser.add_argument("--each", type=int, default=20, help="candidates for each worker")
    arguments = parser.parse_args()
    workers, samples = arguments.workers, arguments.workers * arguments.each
    with private_ray(num_cpus=workers, object_store_memory=2**29):
        measure(workers, 5, samples)
        rate = measure(workers, 0.3, samples)
    print(f"With trials of 5 s, the driver is the limit at about {5 * rate:.0f} workers")


if __name__ == "__main__":
    main()

"""The time of `.cost()` on new candidates of every space, after a warm-up on others."""

import argparse
import random
import statistics
import time

import psutil

from raynas.statistics.named_networks import SPACES


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("spaces", nargs="*", default=list(SPACES))
    parser.add_argument("--warm-up", type=int, default=5000, help="candidates")
    arguments = parser.parse_args()
    print("| Space | Warm-up, s | Its memory, MiB | Median, ms | Mean, ms |\n|---|--:|--:|--:|--:|")
    for name in arguments.spaces:
        space, rng = SPACES[name](), random.Random(0)
        space.cost(space.sample(rng).config)
        before, times = psutil.Process().memory_info().rss, []
        for _ in range(arguments.warm_up + 1000):
            config, started = space.sample(rng).config, time.perf_counter()
            space.cost(config)
            times.append(time.perf_counter() - started)
        grown, last = (psutil.Process().memory_info().rss - before) / 2**20, times[-1000:]
        print(
            f"| `{name}` | {sum(times[:-1000]):.1f} | {grown:.0f} "
            f"| {1000 * statistics.median(last):.2f} | {1000 * statistics.mean(last):.2f} |",
            flush=True,
        )


if __name__ == "__main__":
    main()

"""The time of one proposal of `Bayes` in a space of 10^20 networks, and the memory it takes.

Means include the refits of the models' settings, which come once in many proposals.
"""

import argparse
import resource
import statistics
import time
from pathlib import Path

from torch import nn

from raynas import Bayes, Search, Stage, space
from raynas.engine.plan import Plan
from raynas.strategies.default import started
from raynas.strategies.strategy import propose
from raynas.trial_result import TrialResult

OPS = {f"k{kernel}g{groups}": (kernel, groups) for kernel in (1, 3, 5, 7, 9) for groups in (1, 4)}


@space
def chain(choose):
    for layer in range(20):
        kernel, groups = OPS[choose(f"layer{layer}", list(OPS))]
        yield Stage(f"layer{layer}", nn.Conv2d, 16, 16, kernel, padding="same", groups=groups)


def measure(config):
    sizes = [OPS[op][0] ** 0.5 / OPS[op][1] ** 0.2 for op in config.values()]
    return {
        "score": sum(size / (2 + layer % 5) for layer, size in enumerate(sizes)) ** 0.5,
        "latency": sum(size**2 for size in sizes) + max(sizes),
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--results", type=int, nargs="+", default=[200, 5000])
    arguments = parser.parse_args()
    networks = chain(shape=(16, 8, 8))
    for cost, how in (("macs", "known"), ("latency", "modelled")):
        for results in arguments.results:
            problem = Plan(
                Search(networks, measure, maximize="score", minimize=cost), Path()
            ).problem()
            bayes, times = started(Bayes(), problem), []
            window = min(results // 5, 150)  # As long as from one refit to the next.
            for told in range(results + window // 2):
                started_at = time.perf_counter()
                # A long search is mostly filled at random, which leaves the models no less to do.
                candidate = problem.draw() if told < results - 400 else propose(bayes)
                times.append(1000 * (time.perf_counter() - started_at))
                problem.take(candidate)
                metrics = measure(candidate.config) | problem.costs(candidate)
                bayes.tell(candidate, problem.judged(TrialResult(metrics)))
            times = times[-window:]
            print(
                f"cost {how:9}{results:6,} results: median {statistics.median(times):5.1f} ms, "
                f"mean {statistics.mean(times):5.1f} ms, longest {max(times):4.0f} ms"
            )
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    print(f"{networks.size:.0e} networks; the process peaked at {peak:.0f} MiB, torch included")


if __name__ == "__main__":
    main()

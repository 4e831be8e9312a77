"""Predicted against measured latency, on networks that profiling did not see. Run it when idle.

Each network is written as `raynas export` writes it, and that file is timed.
"""

import argparse
import itertools
import time
from functools import partial

import numpy as np
from scipy.stats import kendalltau

import searchspaces
from raynas import Latency
from raynas.latency import profiling, timing
from raynas.latency.stage_instances import StageInstances
from raynas.trained.front_latency import FILE_SECONDS


def resnet18(side):
    import timm

    # Speed does not depend on the weights' values.
    return searchspaces.shrink(timm.create_model("resnet18"), shape=(3, side, side))


SPACES = {
    "macro": searchspaces.macro,
    "resnet18-32": partial(resnet18, 32),
    "resnet18-224": partial(resnet18, 224),
    "ofa": searchspaces.ofa,
}


def unseen(instances, count):
    seen = itertools.islice(instances.configs(), profiling.FULL.networks)
    taken, configs = {tuple(instances.of(config)) for config in seen}, []
    for config in itertools.islice(instances.configs(seed=1), 100 * count):
        if len(configs) < count and (chain := tuple(instances.of(config))) not in taken:
            taken.add(chain)
            configs.append(config)
    return configs


def measure(instances, configs, latency):
    """With a stopwatch of its own, so that nothing of the profile's timing is reused."""
    watch = timing.Stopwatch(profiling.reference_model(instances, latency), latency)
    networks = (timing.stand_in(partial(instances.build, config)) for config in configs)
    ratios = [
        watch.ratio(timing.exported(n, instances.spec, latency), FILE_SECONDS) for n in networks
    ]
    watch.warn_if_busy()
    return np.array(ratios) * watch.reference_ms


def scores(predicted, measured):
    errors = abs(predicted / measured - 1)
    tau = kendalltau(predicted, measured).statistic
    return f"median error {np.median(errors):5.1%}, worst {errors.max():5.1%}, Kendall {tau:.3f}"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--spaces", nargs="+", choices=SPACES, default=SPACES)
    parser.add_argument("--networks", type=int, default=50)
    parser.add_argument("--runtime", default="onnxruntime")
    arguments = parser.parse_args()
    latency = Latency(arguments.runtime)
    print(f"{latency.setting}, on {timing.device_name(latency)}")
    for name in arguments.spaces:
        space = SPACES[name]()
        instances, started = StageInstances(space.family, latency.batch), time.monotonic()
        table = profiling.profile(instances, latency)
        seconds = time.monotonic() - started
        configs = unseen(instances, arguments.networks)
        measured = measure(instances, configs, latency)
        predicted = np.array([table.predict(instances.of(config)) for config in configs])
        macs = np.array([space.cost(config)["macs"] for config in configs])
        # MACs get the best line through the very networks that they are judged on.
        by_macs = np.polyval(np.polyfit(macs, measured, 1, w=1 / measured), macs)
        part = "a sample of " if table.is_sample else ""
        print(f"{name}: {part}{len(table.entries):,} stages profiled in {seconds:.0f} s")
        print(f"  {len(configs)} networks of {measured.min():.2f} to {measured.max():.2f} ms")
        print(f"  the table: {scores(predicted, measured)}")
        # Part of that error is the machine's change of speed between the two timings.
        level = np.median(predicted / measured)
        print(f"  divided by {level:.2f}: {scores(predicted / level, measured)}")
        print(f"  MACs: {scores(by_macs, measured)}", flush=True)


if __name__ == "__main__":
    main()

"""Predicted against measured latency, on networks that profiling did not see. Run it when idle.

`raynas export` takes too long for so many networks. They go through torch's quick exporter, and
their times are scaled by how the real file of one of them compares.
"""

import argparse
import itertools
import time

import numpy as np
from scipy.stats import kendalltau

import searchspaces
from raynas import Latency
from raynas.latency import profiling, timing
from raynas.latency.pieces import Pieces


def resnet18(side):
    import timm

    # Speed does not depend on the weights' values.
    return searchspaces.shrink(timm.create_model("resnet18"), shape=(3, side, side))


def unseen(pieces, count):
    seen = itertools.islice(pieces.configs(), profiling.FULL.networks)
    taken, configs = {tuple(pieces.of(config)) for config in seen}, []
    for config in itertools.islice(pieces.configs(seed=1), 100 * count):
        if len(configs) < count and (chain := tuple(pieces.of(config))) not in taken:
            taken.add(chain)
            configs.append(config)
    return configs


def measure(pieces, configs, latency):
    networks = (timing.stand_in(lambda c=c: pieces.build(c)) for c in configs)
    calls = (timing.quick_network(network, pieces.shape, latency) for network in networks)
    times = np.array(list(timing.milliseconds(calls, latency, timing.NETWORK_SECONDS)))
    first = timing.stand_in(lambda: pieces.build(configs[0]))
    ratio = timing.file_ratio(first, pieces.shape, latency)
    return times * ratio, ratio


def scores(predicted, measured):
    errors = abs(predicted / measured - 1)
    tau = kendalltau(predicted, measured).statistic
    return f"median error {np.median(errors):5.1%}, worst {errors.max():5.1%}, Kendall {tau:.3f}"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    names = ["macro", "resnet18", "ofa"]
    parser.add_argument("--spaces", nargs="+", choices=names, default=names)
    parser.add_argument("--networks", type=int, default=50)
    parser.add_argument("--runtime", default="onnxruntime")
    parser.add_argument("--side", type=int, default=224, help="of ResNet-18's images")
    arguments = parser.parse_args()
    latency = Latency(arguments.runtime)
    print(f"{latency.setting}, on {timing.device_name(latency)}")
    for name in arguments.spaces:
        space = resnet18(arguments.side) if name == "resnet18" else getattr(searchspaces, name)()
        pieces, started = Pieces(space.family, latency.batch), time.monotonic()
        table = profiling.profile(pieces, latency)
        seconds = time.monotonic() - started
        configs = unseen(pieces, arguments.networks)
        measured, ratio = measure(pieces, configs, latency)
        predicted = np.array([table.predict(pieces.of(config)) for config in configs])
        macs = np.array([space.cost(config)["macs"] for config in configs])
        # MACs get the best line through the very networks that they are judged on.
        by_macs = np.polyval(np.polyfit(macs, measured, 1, w=1 / measured), macs)
        part = "a sample of " * table.is_sample
        print(f"{name}: {part}{len(table.entries):,} stages profiled in {seconds:.0f} s")
        print(f"  {len(configs)} networks of {measured.min():.2f} to {measured.max():.2f} ms")
        print(f"  a real file takes {ratio:.2f} times as long as a quick one (1 within the noise)")
        print(f"  the table: {scores(predicted, measured)}")
        print(f"  MACs:      {scores(by_macs, measured)}", flush=True)


if __name__ == "__main__":
    main()

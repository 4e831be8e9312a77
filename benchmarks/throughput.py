"""Candidates a second with a trial that costs nothing: raynas against a plain `tune.Tuner`.

Rates run from the first result to the last, so neither side pays for starting its workers.
"""

import argparse
import tempfile
import time
from pathlib import Path

from ray import tune

from raynas import Random, Search
from raynas.executors.ray.session import private_ray
from raynas.storage import journal
from raynas.system.scoped import environment

SPACE = {f"x{i}": tune.choice(range(10)) for i in range(8)}


def trial(config):
    return {"score": config["x0"]}


class Clock(tune.Callback):
    def __init__(self):
        self.times = []

    def on_trial_complete(self, *_, **__):
        self.times.append(time.perf_counter())


def plain_tuner(samples, folder):
    clock = Clock()
    with environment(RAY_AIR_NEW_OUTPUT="0"):
        tune.Tuner(
            trial,
            param_space=SPACE,
            tune_config=tune.TuneConfig(num_samples=samples, reuse_actors=True),
            run_config=tune.RunConfig(storage_path=folder, callbacks=[clock], verbose=0),
        ).fit()
    return clock.times


def raynas(samples, folder):
    Search(SPACE, trial, strategy=Random(), maximize="score", samples=samples).run(folder)
    return [result.elapsed for result in journal.read(Path(folder, "journal.jsonl"))[0].results]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tuner", type=int, default=500)
    parser.add_argument("--samples", type=int, nargs=2, default=[5_000, 50_000])
    arguments = parser.parse_args()
    rates = []
    with private_ray():
        for way, samples in [
            (plain_tuner, arguments.tuner),
            *((raynas, n) for n in arguments.samples),
        ]:
            with tempfile.TemporaryDirectory() as folder:
                started = time.perf_counter()
                times = way(samples, folder)
                whole = time.perf_counter() - started
            rates.append((len(times) - 1) / (times[-1] - times[0]))
            print(
                f"{way.__name__:12}{samples:7,} candidates: {rates[-1]:7,.0f} a second, "
                f"{rates[-1] / rates[0]:4.0f} times the Tuner; {whole:.1f} s with start-up"
            )
    print(
        f"A candidate of the larger search costs {rates[1] / rates[2]:.2f} times one of the smaller"
    )


if __name__ == "__main__":
    main()

"""Each stage of `macro(width=8)` against this core's peak, its speed at multiplying matrices.

`--compile` also tries `torch.compile` on each, which needs a C++ compiler.
"""

import argparse
import time

import torch
from torch.utils.flop_counter import FlopCounterMode

from raynas.system.memory import keep_freed_blocks
from searchspaces import macro
from trials.data.split import laid_out
from trials.scoring.graph import Tracer
from trials.scoring.unit import Unit, built
from trials.supernet.shared_weights import initial_weights
from trials.training.channels_last import set_layout

BATCH = 100


def seconds(work, *arguments):
    """The least of several calls."""
    found = []
    for _ in range(12):
        started = time.perf_counter()
        work(*arguments)
        found.append(time.perf_counter() - started)
    return min(found)


def in_tiles(unit, call, x, size):
    return torch.cat([unit._forward(call, [part])[0] for part in x.split(size)])


@torch.no_grad()
def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--arch", default="12121212")
    parser.add_argument("--compile", action="store_true")
    given = parser.parse_args()
    torch.set_num_threads(1)
    keep_freed_blocks()
    matrix = torch.randn(1024, 1024)
    multiply = torch.ops.mkldnn._linear_pointwise
    peak = 1024**3 / seconds(multiply, matrix, matrix, None, "none", [], "")
    print(f"The peak is {peak / 1e9:.0f} G MACs a second. Milliseconds for {BATCH} images:")
    titles = ["Calibration", "Validation", "Of the peak", "In tiles of 10"]
    titles += ["Compiled calibration", "Seconds to compile"] * given.compile
    print(f"| Stage | {' | '.join(titles)} |\n|---|{'--:|' * len(titles)}")
    space, x = macro(shape=(1, 28, 28), width=8), laid_out(torch.randn(BATCH, 1, 28, 28))
    weights, stages = initial_weights(space.family), list(space.stages(given.arch))
    for stage, call in zip(stages, Tracer(x[:2]).graph(stages).calls, strict=True):
        unit, plain = Unit(built(stage, weights, x.device), call), built(stage, weights, x.device)
        unit.calibrate()
        calibration = seconds(unit._forward, call, [x])
        unit.validate(None)
        validation = seconds(unit._forward, call, [x])
        share = BATCH * stage_macs(plain, x) / validation / peak
        cells = [f"{1e3 * calibration:.2f}", f"{1e3 * validation:.2f}", f"{share:.0%}"]
        cells.append(f"{1e3 * seconds(in_tiles, unit, call, x, 10):.2f}")
        if given.compile:
            set_layout(plain.train(), ordered=False)
            torch.compiler.reset()
            started, compiled = time.perf_counter(), torch.compile(plain)
            compiled(x)
            took = time.perf_counter() - started
            cells += [f"{1e3 * seconds(compiled, x):.2f}", f"{took:.0f}"]
        print(f"| `{stage.name}` | {' | '.join(cells)} |", flush=True)
        (x,) = unit._forward(call, [x])


def stage_macs(module, x):
    with FlopCounterMode(display=False) as counter:
        module.eval()(x[:1])
    return counter.get_total_flops() / 2


if __name__ == "__main__":
    main()

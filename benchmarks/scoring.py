"""`Subnet` against the plain loop, on `macro(width=8)` and Fashion-MNIST. It needs torch alone.

The plain loop has its normalised images in memory, builds a network, copies its weights,
recalibrates batch norm and measures accuracy, in torch's default layout.
"""

import argparse
import random
import time
from pathlib import Path

import torch

from raynas.spaces.tensors import load_slices
from raynas.trial import Job
from searchspaces import macro
from trials import Subnet, fashion_mnist
from trials.shared_weights import initial_weights


def whole(split, device):
    inputs, targets = next(split.in_order(len(split), device))
    return torch.empty(inputs.shape, device=device).copy_(inputs), targets


@torch.no_grad()
def plain_loop(space, weights, arch, calibration, valid, batch):
    network = space.build(arch).to(calibration.device)
    load_slices(network, weights)
    torch.optim.swa_utils.update_bn(calibration.split(batch), network)
    network.eval()
    predictions = torch.cat([network(x).argmax(1) for x in valid[0].split(batch)])
    return (predictions == valid[1]).double().mean().item()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--candidates", type=int, default=10)
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--root", help="a folder of Fashion-MNIST's IDX files")
    arguments = parser.parse_args()
    torch.set_num_threads(arguments.threads)
    torch.manual_seed(0)

    data = fashion_mnist(arguments.root)
    space = macro(shape=data.shape, width=8)
    weights = initial_weights(space.family)  # Speed does not depend on their values.
    scorer = Subnet(data, weights=weights).prepare(Job(space, 0, Path(), gpu=True))
    scorer.start(gpu=True)
    calibration, valid = (
        whole(scorer.calibration, scorer.device)[0],
        whole(scorer.valid, scorer.device),
    )

    def plain(batch):
        return lambda c: plain_loop(space, scorer.weights, c.arch, calibration, valid, batch)

    ways = {f"plain loop, batch {batch}": plain(batch) for batch in (250, 100, 50)}
    ways["Subnet"] = lambda candidate: scorer(candidate)["accuracy"]
    seconds, gap, rng = dict.fromkeys(ways, 0.0), 0.0, random.Random(0)
    for way in ways.values():
        way(space.candidate("00000000"))
    for _ in range(arguments.candidates):
        candidate, scores = space.sample(rng), {}
        for name, way in ways.items():  # In turn, so that a busy spell slows all alike.
            started = time.perf_counter()
            scores[name] = way(candidate)
            seconds[name] += (time.perf_counter() - started) / arguments.candidates
        gap = max(gap, abs(scores["Subnet"] - scores["plain loop, batch 100"]))
    for name, taken in seconds.items():
        print(
            f"{name:22}{taken:6.2f} s a candidate; "
            f"Subnet is {taken / seconds['Subnet']:.2f} times as fast"
        )
    print(f"On {scorer.device}. Largest gap to the plain loop's accuracy at batch 100: {gap:.4f}")


if __name__ == "__main__":
    main()

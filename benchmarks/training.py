"""An epoch of `Train` and of `Supernet` against hand-written loops. It needs torch alone.

The loops have normalised tensors in memory and the same optimiser. Each runs in torch's default
layout and channels-last. `Train`'s time includes its validation and checkpoint, and the loop's its
validation. The super-net's baseline trains the very networks that it draws, each built beforehand.
"""

import argparse
import random
import statistics
import time
from pathlib import Path

import torch
from torch import nn

from raynas.tracking.fingerprint import digest
from raynas.trial import Job, ResumePoint
from searchspaces import macro
from trials import Data, Supernet, Train, fashion_mnist
from trials.supernet.training import Training
from trials.training.channels_last import subsample_first
from trials.training.parallel import device_for

BATCH = 64
DEVICE = device_for(gpu=True)
LAYOUTS = {"default layout": torch.contiguous_format, "channels-last": torch.channels_last}


def whole(split, layout):
    inputs, targets = next(split.in_order(len(split), DEVICE))
    return torch.empty(inputs.shape, device=DEVICE, memory_format=layout).copy_(inputs), targets


def learner(space, arch, layout, **options):
    network = space.build(arch).to(DEVICE, memory_format=layout)
    if layout == torch.channels_last:
        network.apply(subsample_first)  # Without it, torch's gradients are wrong in this layout.
    return network, torch.optim.SGD(network.parameters(), 0.01, 0.9, weight_decay=5e-4, **options)


def hand_loop(learners, train, valid=None):
    """A step for each learner. For one network, they are all the same."""
    batches = torch.randperm(len(train[0])).split(BATCH)
    for (network, optimizer), batch in zip(learners, batches, strict=True):
        optimizer.zero_grad()
        nn.functional.cross_entropy(network(train[0][batch]), train[1][batch]).backward()
        optimizer.step()
    if valid:
        with torch.no_grad():
            network.eval()
            (torch.cat([network(x) for x in valid[0].split(100)]).argmax(1) == valid[1]).sum()
            network.train()


def compare(title, ways, rounds):
    """In turn, so that a busy spell slows all alike. The first round warms up."""
    seconds = {name: [] for name in ways}
    for _ in range(rounds + 1):
        for name, way in ways.items():
            started = time.perf_counter()
            way()
            if DEVICE.type == "cuda":
                torch.cuda.synchronize()
            seconds[name].append(time.perf_counter() - started)
    ours = seconds.pop("raynas")[1:]
    print(f"{title}: {statistics.median(ours):.2f} s an epoch on {DEVICE}")
    for name, theirs in seconds.items():
        ratio = statistics.median(a / b for a, b in zip(ours, theirs[1:], strict=True))
        print(f"  {ratio:.3f} times the time of the loop, {name}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=50, help="in an epoch")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--root", help="a folder of Fashion-MNIST's IDX files")
    arguments = parser.parse_args()
    torch.set_num_threads(arguments.threads)
    steps, rounds, full = arguments.steps, arguments.rounds, fashion_mnist(arguments.root)
    count = steps * BATCH
    data = Data(full.train.rows(torch.arange(count)), full.valid.rows(torch.arange(count // 11)))
    space = macro(shape=data.shape, width=8)
    job = Job(space, 0, Path(), gpu=True)
    tensors = {name: (whole(data.train, x), whole(data.valid, x)) for name, x in LAYOUTS.items()}

    for arch in ("00000000", "12121212"):
        trainer = Train(data, rounds + 2, lr=0.01).prepare(job)
        trainer.start(gpu=True)
        ways = {"raynas": trainer.steps(space.candidate(arch), ResumePoint()).__next__}
        for name, layout in LAYOUTS.items():
            same = [learner(space, arch, layout)] * steps
            ways[name] = lambda same=same, name=name: hand_loop(same, *tensors[name])
        compare(f"Train, {arch}", ways, rounds)

    training = Training(Supernet(1), data, job)
    shared, loop = training._start()
    rng = random.Random(int(digest([0, 0])[:8], 16))  # As the first epoch draws them.
    drawn = [{c.name: rng.choice(c.options) for c in space.choices} for _ in range(steps)]
    ways = {"raynas": lambda: list(training._epoch(shared, loop, 0))}
    for name, layout in LAYOUTS.items():
        alone = [learner(space, arch, layout, nesterov=True) for arch in drawn]
        ways[name] = lambda alone=alone, name=name: hand_loop(alone, tensors[name][0])
    compare("Supernet", ways, rounds)


if __name__ == "__main__":
    main()

"""Checks and times the GPU path in one command, without Ray and without a data set.

On a machine that has only torch, numpy, scipy, onnx and onnxruntime, bring along the checkout and

    pip install --target brought --no-deps --python-version 3.12 --only-binary :all: \\
        safetensors moocore cffi pycparser platformdirs threadpoolctl psutil greenlet \\
        onnxscript onnx-ir

and run `PYTHONPATH=.:brought python benchmarks/gpu.py`. `--pretend` runs without a card.
"""

import argparse
import contextlib
import io
import math
import random
import sys
import time
import traceback

import gpu_checks
import pretend_gpu
import scoring
import torch
from plain_loops import whole
from torch import nn

from raynas import Random
from raynas.system.scoped import patched
from raynas.trial import Job, ResumePoint
from searchspaces import macro
from trials import Data, Subnet, Train
from trials.scoring import cuda_graphs
from trials.supernet.shared_weights import initial_weights


def passes(check, card):
    try:
        with contextlib.redirect_stderr(io.StringIO()):
            note = check(card)
    except Exception:
        print(f"FAILED {check.__name__}\n{traceback.format_exc()}", flush=True)
        return False
    print(f"ok     {check.__name__}{f': {note}' if note else ''}", flush=True)
    return True


def time_scoring(data, samples, is_real):
    networks = macro(width=8)
    weights = initial_weights(networks.family.fitted(data.shape, data.classes))

    def start(**settings):
        trial = Subnet(data, weights=weights, calibrate=len(data.valid) * 2 // 5, **settings)
        return scoring.Run(networks, trial, Random(), samples, 0)

    loops = {"plain": scoring.best_loop(start().scorer)}
    scoring.compare("Random search", start(), loops, samples // 5)
    with patched(cuda_graphs, "WARM_UP", math.inf):
        scoring.compare("Without CUDA graphs", start(), loops, samples // 5)
    scoring.compare("Without the cache", start(cache_bytes=0), loops, samples // 5)
    if is_real:
        scoring.kernel_share(start())


def time_training(data):
    """The second epoch of each, as the first loads kernels."""
    trial = Train(data, 2)
    networks = trial.fit(macro(width=8))
    trainer, candidate = (
        trial.prepare(Job(networks, 0, None, True)),
        networks.sample(random.Random(0)),
    )
    trainer.start(True)
    steps = trainer.steps(candidate, ResumePoint(1))
    ours = [scoring.timed(next, steps)[1] for _ in range(2)]
    network = networks.build(candidate.config).to(gpu_checks.CUDA)
    optimizer = torch.optim.SGD(network.parameters(), 0.1, 0.9, weight_decay=5e-4)
    (inputs, labels), (others, answers) = (
        whole(x, gpu_checks.CUDA) for x in (data.train, data.valid)
    )

    def epoch():
        for rows in torch.randperm(len(labels), device=gpu_checks.CUDA).split(64):
            optimizer.zero_grad()
            nn.functional.cross_entropy(network.train()(inputs[rows]), labels[rows]).backward()
            optimizer.step()
        with torch.no_grad():
            return (network.eval()(others).argmax(1) == answers).sum().item()

    plain = [scoring.timed(epoch)[1] for _ in range(2)]
    print(f"An epoch of Train takes {ours[1]:.2f} s, and one of a plain loop {plain[1]:.2f} s")


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--pretend", action="store_true", help="its timings then mean nothing")
    is_real, started = not parser.parse_args().pretend, time.monotonic()
    if is_real and not torch.cuda.is_available():
        sys.exit("torch finds no GPU. --pretend runs on a pretend one")
    with contextlib.nullcontext() if is_real else pretend_gpu.card() as card:
        print(f"torch {torch.__version__} on {torch.cuda.get_device_name()}")
        *checks, last = gpu_checks.CHECKS
        results = [passes(check, card) for check in checks]
        counts, side, samples = ((20_000, 5000), 28, 200) if is_real else ((128, 50), 8, 5)
        data = Data(*(gpu_checks.images(count, count, side) for count in counts))
        time_scoring(data, samples, is_real)
        time_training(data)
        results.append(passes(last, card))
    print(f"{sum(results)} of {len(results)} checks passed, in {time.monotonic() - started:.0f} s")
    if "ray" in sys.modules:
        sys.exit("Ray was imported")
    sys.exit(not all(results))


if __name__ == "__main__":
    main()

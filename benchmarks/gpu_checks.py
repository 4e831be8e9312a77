"""What must hold on a GPU. Each check takes the pretend card, or None for a real one.

They make their own images, and need neither Ray nor a data set.
"""

import contextlib
import math
import random
import tempfile
from dataclasses import replace
from functools import partial
from pathlib import Path

import pretend_gpu
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from raynas import Random, Search, SearchError, Stage, space
from raynas.networks.export import export
from raynas.system import extras, gpu
from raynas.system.scoped import environment, patched, seeded
from raynas.trial import Job
from searchspaces import macro, nasbench201
from trials import Data, Differentiable, Proxy, Subnet, Supernet, Train
from trials.data.images.augmentation import Augmentation
from trials.data.images.resident import augmented
from trials.data.split import Tensors
from trials.scoring import cuda_graphs
from trials.scoring.cache import default_bytes
from trials.supernet.shared_weights import initial_weights

CUDA = torch.device("cuda")


def images(count, seed, side=8, channels=1):
    """Noise, brighter with each of three classes."""
    rng, labels = torch.Generator().manual_seed(seed), torch.arange(count) % 3
    noise = torch.randint(120, (count, channels, side, side), generator=rng)
    return Tensors((noise + 50 * labels.view(-1, 1, 1, 1)).byte(), labels, (110.0, 55.0))


def scorer_of(networks, data, on_gpu, **settings):
    with seeded(0):
        weights = initial_weights(networks.family.fitted(data.shape, data.classes))
    trial = Subnet(data, weights=weights, **settings)
    scorer = trial.prepare(Job(trial.fit(networks), 0, Path(), on_gpu))
    scorer.start(on_gpu)
    return scorer


def searched(networks, trial, **options):
    options = {"strategy": Random(), "minimize": "loss", "samples": 2} | options
    with tempfile.TemporaryDirectory() as folder:
        results = Search(networks, trial, **options).run(folder, inline=True)
        rows = [*results.rows, *results.final]
        assert all(row["status"] == "ok" for row in rows), [row.get("error") for row in rows]
        return rows, results.model(rows[-1]) if results.final else None


class Activated(nn.BatchNorm2d):
    def forward(self, x):
        return super().forward(x).relu()


class Twice(nn.BatchNorm2d):
    def forward(self, x):
        return super().forward(super().forward(x).square())


@space
def unusual(choose, shape, classes):
    yield Stage("stem", nn.Conv2d, shape[0], 4, 3, padding=1)
    for place in range(2):
        kind = choose(f"norm{place}", [Activated, Twice, nn.BatchNorm2d])
        yield Stage(f"norm{place}_{kind.__name__}", kind, 4)
    yield Stage("flat", nn.Flatten)
    yield Stage("norm", nn.BatchNorm1d, 4 * shape[1] * shape[2], affine=False)
    yield Stage("head", nn.Linear, 4 * shape[1] * shape[2], classes)


def scores_equal_the_cpus(card):
    """With unequal calibration batches, and often enough that graphs are replayed."""
    data, gap = Data(images(400, 0), images(120, 1)), 0
    for networks in (macro(width=2), nasbench201(width=2, cells=1), unusual()):
        pair = [scorer_of(networks, data, x, calibrate=302, cache_bytes=2e5) for x in (False, True)]
        rng = random.Random(0)
        for _ in range(8):
            candidate = pair[0].space.sample(rng)
            on_cpu, on_gpu = (scorer(candidate).metrics["loss"] for scorer in pair)
            gap = max(gap, abs(on_gpu / on_cpu - 1))
            assert "stage by stage" in pair[1].notes()[0], pair[1].notes()
        assert pair[1]._reuse[1]._graphs._captured, f"no graph was captured for {networks}"
    assert gap < 1e-3, gap
    return f"losses within {gap:.0e}"


class _Counting(TorchDispatchMode):
    operations = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        tensors = pretend_gpu.tensors_of((args, kwargs))
        self.operations += pretend_gpu.launches(func) and any(x.is_cuda for x in tensors)
        return func(*args, **kwargs or {})


def operations_are_few(card):
    """For a candidate of `macro(width=8)`, with 2,000 images to calibrate and 5,000 to validate."""
    data, means = Data(images(2000, 0, side=5), images(5000, 1, side=5)), {}
    for way in ("batch by batch", "jointly", "with graphs"):
        scorer, rng = scorer_of(macro(width=8), data, True, cache_bytes=0), random.Random(0)
        with contextlib.ExitStack() as stack:
            if way == "batch by batch":
                stack.enter_context(environment(**{gpu.SHARE: "0"}))
            if way == "jointly":
                stack.enter_context(patched(cuda_graphs, "WARM_UP", math.inf))
            for _ in range(0 if way == "batch by batch" else 20):  # Graphs are captured first.
                scorer(scorer.space.sample(rng))
            rng.seed(1)
            counter = card or stack.enter_context(_Counting())
            before = counter.operations
            for _ in range(3):
                scorer(scorer.space.sample(rng))
            means[way] = (counter.operations - before) / 3
    assert means["with graphs"] < means["batch by batch"] / 4, means
    return ", ".join(f"{count:,.0f} {way}" for way, count in means.items())


@contextlib.contextmanager
def without_waits(card):
    if card:
        card.waits.clear()
        yield
        assert not card.waits, card.waits
        return
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


def augmentation_never_waits(card):
    policy = "cifar10" if extras.has("torchvision") else ""
    pixels = replace(images(256, 0, 16, 3), scale=((110.0,) * 3, (55.0,) * 3))
    for crop in (4, 0.08):
        split = augmented(pixels, Augmentation(crop, True, 4, 0.3, policy))
        for resident in (split, split.to(CUDA)):
            with without_waits(card):
                batches = list(resident.batches(torch.arange(256).split(128), CUDA))
            assert all(x.is_cuda and y.is_cuda for x, y in batches)
    return "with AutoAugment" if policy else "without AutoAugment, as torchvision is missing"


def a_loss_may_hold_a_tensor(card):
    for device in ("cpu", "cuda"):
        weights = torch.tensor([1.0, 2.0, 3.0], device=device)
        held = partial(nn.functional.cross_entropy, weight=weights)
        for loss in (nn.CrossEntropyLoss(weights), held):
            data = Data(images(64, 0), images(30, 1), loss=loss)
            trial = Subnet(data, weights=Supernet(1))
            rows, network = searched(macro(width=2), trial, finish=Train(data, 1), finalists=1)
            inputs, labels = next(data.valid.in_order(30, torch.device("cpu")))
            wanted = nn.functional.cross_entropy(network(inputs), labels, weights.cpu()).item()
            assert math.isclose(rows[-1]["loss"], wanted, rel_tol=1e-3), (rows[-1], wanted)


def every_trial_runs(card):
    data, networks = Data(images(128, 0), images(30, 1)), macro(width=2)
    for method in ("fair", "sandwich"):
        searched(networks, Subnet(data, weights=Supernet(1, method=method), finetune=1))
    raced = Subnet(data, weights=Supernet(1), race=True)
    searched(networks, raced, minimize=(), maximize="accuracy", samples=1)
    searched(networks, Proxy(data), minimize="snip")
    trial = Train(data, 2, optimizer="adamw", ema=0.9, clip=1, label_smoothing=0.1)
    searched(networks, trial, strategy=Differentiable(data, 1, method="gdas"), samples=1)


def tf32_is_off_for_scores_alone(card):
    def check(layer, inputs, outputs):
        if len(outputs) in (64, 30):  # A batch of training, and the validation split.
            assert torch.backends.cudnn.allow_tf32 == layer.training

    def model(config):
        network = nn.Sequential(nn.Conv2d(1, 3, 8), nn.Flatten())
        network.register_forward_hook(check)
        return network

    searched({}, Train(Data(images(64, 0), images(30, 1)), 1, model=model), samples=1)


def the_generator_is_seeded_and_put_back(card):
    def draw():
        return card.seeds[-1] if card else torch.rand(1, device=CUDA).item()

    with seeded(1):
        first = draw()
    with seeded(1):
        with seeded(2):
            other = draw()
        assert draw() == first != other


def a_worker_takes_its_share_of_memory(card):
    total = torch.cuda.mem_get_info(CUDA)[1]
    with environment(**{gpu.SHARE: "0.125"}):
        assert default_bytes(CUDA) == total // 32


def an_exported_file_earns_the_score(card):
    data = Data(images(128, 0), images(300, 1))
    scorer = scorer_of(macro(width=2), data, True)
    candidate = scorer.space.candidate("12121212")
    score, network = scorer(candidate).metrics["loss"], scorer.model(candidate.arch)
    inputs, labels = next(data.valid.in_order(300, torch.device("cpu")))
    # The pretend card's modes would be traced too.
    if card is None:
        with tempfile.TemporaryDirectory() as folder:
            network, _ = export(network, inputs[:7], Path(folder, "network.onnx"), {})
    found = nn.functional.cross_entropy(network(inputs.contiguous()), labels).item()
    assert math.isclose(found, score, rel_tol=1e-4), (found, score)


def a_broken_card_stops_an_inline_search(card):
    """It comes last, as a real card is then lost to this process."""

    def trial(config):
        if card:
            card.broken.acquire()
        torch.zeros(1, device=CUDA)[torch.full((1,), 0 if card else 9, device=CUDA)].item()

    try:
        searched(macro(), trial)
    except SearchError as error:
        assert "no longer answers" in str(error), error
    else:
        raise AssertionError("the search went on")


CHECKS = [
    scores_equal_the_cpus,
    operations_are_few,
    augmentation_never_waits,
    a_loss_may_hold_a_tensor,
    every_trial_runs,
    tf32_is_off_for_scores_alone,
    the_generator_is_seeded_and_put_back,
    a_worker_takes_its_share_of_memory,
    an_exported_file_earns_the_score,
    a_broken_card_stops_an_inline_search,
]

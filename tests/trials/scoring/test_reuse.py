"""Whatever `Subnet` keeps and fuses, its scores are those of the plain loop."""

import gc
import random
from collections import Counter
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.nn import functional
from torchvision.models.resnet import BasicBlock

from raynas import Stage, space
from raynas.spaces.tensors import load_slices
from raynas.trial import Job
from searchspaces import darts, macro, nasbench201, ofa
from trials import Data, Subnet
from trials.data.data import shuffled
from trials.scoring import passes
from trials.supernet.shared_weights import initial_weights

GPU = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")
CALIBRATE = 130  # Two batches.


def images(count, seed):
    generator = torch.Generator().manual_seed(seed)
    return torch.randn(count, 2, 8, 8, generator=generator) + 1, torch.arange(count) % 3


DATA = Data(images(140, 0), images(230, 1))


def scorer_of(networks, data=DATA, gpu=False, calibrate=CALIBRATE, **settings):
    family = networks.family.fitted(data.shape, data.classes)
    torch.manual_seed(0)
    weights = {
        name: x + 0.2 * torch.rand_like(x) if x.ndim == 1 else x
        for name, x in initial_weights(family).items()
    }
    trial = Subnet(data, weights=weights, calibrate=calibrate, **settings)
    scorer = trial.prepare(Job(trial.fit(networks), 0, Path(), gpu))
    scorer.start(gpu)
    return scorer


@torch.no_grad()
def plain_loop(scorer, candidate, calibrate=CALIBRATE):
    load_slices(network := scorer.space.build(candidate.config).eval(), scorer.weights)
    if calibrate:
        inputs = DATA.train.inputs[shuffled(len(DATA.train), 0)[:calibrate]]
        torch.optim.swa_utils.update_bn(inputs.tensor_split(2), network)
    outputs = network.eval()(DATA.valid.inputs.clone())
    return {
        "accuracy": (outputs.argmax(1) == DATA.valid.labels).double().mean().item(),
        "loss": functional.cross_entropy(outputs, DATA.valid.labels).item(),
    }


class Does(nn.Module):
    """Two convolutions with batch norm, for a function to use as it likes."""

    def __init__(self, function):
        super().__init__()
        self.function, self.relu = function, nn.ReLU(inplace=True)
        self.conv, self.norm = nn.Conv2d(4, 4, 3, padding="same"), nn.BatchNorm2d(4)
        self.wide, self.wide_norm = nn.Conv2d(4, 8, 1), nn.BatchNorm2d(8, affine=False)

    def forward(self, x):
        return self.function(self, x)


def sequence(*layers):
    return nn.Sequential(*layers)


HABITS = {
    "in place": lambda m, x: x.add_(m.norm(m.conv(x))),
    "in place through data": lambda m, x: (x.data.mul_(2), x)[1],
    "the input itself": lambda m, x: x,
    "read twice": lambda m, x: m.norm(y := m.conv(x)) + y,
    "before the activation": lambda m, x: (y := m.norm(m.conv(x))).sin() + m.relu(y),
    "a layer twice": lambda m, x: m.relu(m.norm(m.conv(m.relu(m.norm(m.conv(x)))))),
    "a slice": lambda m, x: m.relu(m.wide_norm(m.wide(x)))[:, 2:6],
    "a view": lambda m, x: m.norm(m.conv(x)).view(len(x), -1).view(x.shape),
    "by value": lambda m, x: m.conv(x) if (x == x).sum() > 1000 else x,
}
LAYERS = {
    "pool": lambda: nn.AvgPool2d(3, 1, 1, count_include_pad=False),
    "relu": lambda: nn.ReLU(inplace=True),
    "reflect": lambda: sequence(
        nn.Conv2d(4, 4, 3, 1, 1, padding_mode="reflect"), nn.BatchNorm2d(4), nn.SiLU()
    ),
    "oblong": lambda: sequence(nn.Conv2d(4, 4, (1, 3), 1, (0, 2), 2, groups=2), nn.ReLU6()),
    "even": lambda: sequence(nn.Conv2d(4, 4, 2, padding="same"), nn.BatchNorm2d(4), nn.Hardswish()),
    "resnet": lambda: BasicBlock(4, 4),
}


@space
def awkward(choose, shape, classes):
    yield Stage("stem", nn.Conv2d, shape[0], 4, 1)
    for place in range(3):
        kind = choose(f"kind{place}", [*HABITS, *LAYERS])
        name = f"stage{place}_{kind}"
        yield Stage(name, Does, HABITS[kind]) if kind in HABITS else Stage(name, LAYERS[kind])
    yield Stage("flat", nn.Flatten)
    yield Stage("head", nn.Linear, 4 * 8 * 8, classes)


SPACES = {
    "awkward": (awkward(), 60),
    "macro": (macro(width=2), 20),
    "nasbench201": (nasbench201(width=2, cells=1), 20),
    "darts": (darts(width=2, cells=3), 3),
    "ofa": (ofa(width=0.1, resolutions=[17, 20]), 4),
}


def related(networks, count, rng):
    """Each shares its first choices with an earlier one."""
    found = [networks.sample(rng)]
    while len(found) < count:
        genes = list(rng.choice(found).genes.items())
        kept = dict(genes[: rng.randrange(len(genes))])
        found.append(networks.walk(lambda c, kept=kept: kept.get(c.name, c.gene(rng.random()))))
    return found


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize("name", SPACES)
@pytest.mark.slow
def test_any_order_and_any_cache_give_the_plain_loops_scores(name, monkeypatch):
    networks, count = SPACES[name]
    rng, cold = random.Random(0), scorer_of(networks, cache_bytes=0)
    candidates = related(cold.space, count, rng)
    monkeypatch.setattr(type(cold), "_network", None)  # None may fall back on the slow way.
    scores = {c.key: cold(c).metrics for c in candidates}
    for candidate in candidates:
        expected = plain_loop(cold, candidate)
        assert scores[candidate.key]["loss"] == pytest.approx(expected["loss"], rel=1e-4)
        assert scores[candidate.key]["accuracy"] == pytest.approx(expected["accuracy"], abs=0.005)
    for budget in (400_000, 10**9):
        monkeypatch.setattr(passes, "MOST_STATISTICS", 5 if budget < 10**9 else 1000)
        scorer = scorer_of(networks, cache_bytes=budget)
        for candidate in rng.sample(candidates, count):
            assert scorer(candidate).metrics == scores[candidate.key]  # To the last bit.
            assert held(scorer) <= budget


def held(scorer):
    entries = scorer._reuse[1].cache.entries.values()
    tensors = [x for entry in entries for batch in entry.batches.values() for x in batch]
    return sum(x.untyped_storage().nbytes() for x in tensors)


def test_stored_statistics_are_used_as_they_are():
    scorer = scorer_of(macro(width=2), calibrate=0)
    for candidate in related(scorer.space, 5, random.Random(0)):
        assert scorer(candidate).metrics == pytest.approx(plain_loop(scorer, candidate, 0), 1e-4)


@pytest.fixture
def examples():
    """How many examples each kind of layer has been run on, outside the trial runs on two."""
    counts = Counter()

    def count(layer, inputs, output):
        if torch.is_tensor(output) and len(output) > 2:
            counts[type(layer)] += len(output)

    with nn.modules.module.register_module_forward_hook(count):
        yield counts


def test_shared_leading_stages_run_once_for_calibration_and_validation(examples):
    scorer = scorer_of(macro(width=4))
    for arch in ("12121210", "12121211", "12121212"):
        scorer(scorer.space.candidate(arch))
    # The stem and seven blocks once, two last blocks, and a closing convolution for each.
    assert examples[nn.Conv2d] == (1 + 7 * 3 + 2 * 3 + 3) * (CALIBRATE + len(DATA.valid))


def test_networks_that_compute_the_same_are_scored_once(examples):
    scorer = scorer_of(nasbench201(width=2, cells=1), cache_bytes=0)
    cell = "|nor_conv_3x3~0|+|{}~0|{}~1|+|skip_connect~0|nor_conv_1x1~1|{}~2|"

    def run(*ops):
        examples.clear()
        candidate = scorer.space.candidate(cell.format(*ops))
        found, work = scorer(candidate).metrics, examples[nn.Conv2d]
        assert found == pytest.approx(plain_loop(scorer, candidate), rel=1e-4)
        return work

    work = run("nor_conv_3x3", "nor_conv_3x3", "none")  # Nothing reads the second node.
    assert run("none", "avg_pool_3x3", "none") == 0
    assert run("nor_conv_3x3", "nor_conv_3x3", "skip_connect") > work > 0


class Noisy(nn.Linear):
    def forward(self, x):
        return super().forward(x + torch.randn_like(x))


class Counting(nn.Linear):
    def __init__(self, *sizes):
        super().__init__(*sizes)
        self.register_buffer("calls", torch.zeros(()), persistent=False)

    def forward(self, x):
        return super().forward(x) * self.calls.add_(1)


class Labelled(nn.Linear):
    def forward(self, x):
        return super().forward(x), len(x)


class Doubled(nn.Linear):
    def forward(self, x):
        return (y := super().forward(x)), y


class Joined(nn.Linear):
    def forward(self, x):
        return super().forward(x[0].mul_(2) + x[1] if isinstance(x, tuple) else x)


@pytest.mark.parametrize("layer", [Noisy, Counting, Labelled, Doubled])
def test_a_stage_that_cannot_be_kept_still_scores_the_same_every_time(layer):
    @space
    def odd(choose, shape, classes):
        yield Stage("flat", nn.Flatten)
        yield Stage("odd", layer, 128, 8)
        yield Stage(f"head{choose('head', [1, 2])}", Joined, 8, classes)

    scorer, other = scorer_of(odd()), scorer_of(odd())
    one, two = scorer.space.everything()
    assert scorer(one).metrics != scorer(two).metrics == other(two).metrics
    if layer is Doubled:
        assert scorer(two).metrics == pytest.approx(plain_loop(scorer, two), rel=1e-4)


def test_out_of_memory_drops_the_cache_then_shrinks_the_batch_then_fails():
    class Greedy(nn.Linear):
        def forward(self, x):
            return super().forward(x) if len(x) <= self.out_features else torch.empty(2**50)

    class Hopeless(nn.Linear):
        def forward(self, x):
            return torch.empty(2**50)

    @space
    def greedy(choose, shape, classes):
        yield Stage("stem", nn.Conv2d, 2, 2, 3, padding=1)
        yield Stage("flat", nn.Flatten)
        most = choose("most", [1000, 10, 3])
        yield Stage(f"head{most}", Greedy if most > 3 else Hopeless, 128, most)

    scorer = scorer_of(greedy())
    modest, hungry, hopeless = scorer.space.everything()
    scorer(modest)
    assert held(scorer) > 0
    found = scorer(hungry).metrics["loss"]
    assert held(scorer) == 0
    network = scorer.model(hungry.arch)
    outputs = torch.cat([network(x) for x in DATA.valid.inputs.split(10)])
    assert found == pytest.approx(functional.cross_entropy(outputs, DATA.valid.labels).item())
    with pytest.raises(RuntimeError, match="allocate memory"):
        scorer(hopeless)


@pytest.mark.slow
def test_memory_stays_flat_over_200_candidates(monkeypatch):
    monkeypatch.setattr(passes, "MOST_STATISTICS", 20)
    data = Data(images(10, 0), images(10, 1))
    scorer, rng = scorer_of(macro(width=2), data, cache_bytes=20_000), random.Random(0)

    def tensors_after(candidates):
        for _ in range(candidates):
            scorer(scorer.space.sample(rng))
        gc.collect()
        return sum(issubclass(type(item), torch.Tensor) for item in gc.get_objects())

    assert tensors_after(40) + 150 > tensors_after(200)


def test_mixed_precision_is_near_the_exact_score_and_is_another_trial():
    exact, mixed = (scorer_of(macro(width=2), mixed_precision=flag) for flag in (False, True))
    for candidate in related(exact.space, 3, random.Random(0)):
        near = mixed(candidate).metrics["loss"]
        assert 0 < abs(near - exact(candidate).metrics["loss"]) < 0.01


@GPU
@pytest.mark.parametrize("name", SPACES)
def test_a_gpu_gives_the_cpus_scores_in_any_order(name):
    networks, count = SPACES[name]
    data = Data(images(140, 0), images(4500, 1))  # More batches than streams.
    cpu, gpu = (scorer_of(networks, data, gpu=flag) for flag in (False, True))
    for candidate in related(cpu.space, count, random.Random(0)):
        assert gpu(candidate).metrics == pytest.approx(cpu(candidate).metrics, abs=2e-3)


@GPU
def test_the_host_does_not_wait_for_a_gpu_inside_a_candidate():
    scorer = scorer_of(macro(width=2), gpu=True)
    for arch in ("11111111", "22222222"):  # Their stages' weights move to the card.
        scorer(scorer.space.candidate(arch))
    tracer, run, _ = scorer._reuse
    graph = tracer.graph(scorer.space.stages("12121212"))
    torch.cuda.set_sync_debug_mode("error")
    try:
        with torch.no_grad():
            outputs = list(run.outputs(graph, lambda: scorer.space.stages("12121212")))
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert sum(map(len, outputs)) == len(DATA.valid)

"""What holds for every built-in space. A new one is tested by being exported."""

import functools
import random
from pathlib import Path

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

from raynas import InputError, Search
from raynas.networks.export import export
from raynas.spaces.effects import idle_choices
from raynas.spaces.tensors import load_slices
from raynas.statistics.named_networks import SPACES
from trials import Data, Subnet, Train
from trials.supernet.shared_weights import SharedWeights, initial_weights

pytestmark = pytest.mark.slow

SHAPE, CLASSES = (2, 19, 23), 5  # Odd sizes, which paths that are summed must agree on.
SMALLER = {
    "macro": {"width": 4},
    "nasbench201": {"width": 4, "cells": 1},
    "darts": {"width": 4, "cells": 3},
    "darts_widths": {"cells": 3},
    "mobilenetv2_blocks": {"mask": [1, 0]},
    "ofa": {"width": 0.5, "resolutions": [20, 24]},
    "transformer": {"vocabulary": 50, "width": 16, "layers": 2},
}
IMAGES = torch.randn(8, *SHAPE, generator=torch.Generator().manual_seed(0))
TOKENS = torch.randint(50, (8, 11), generator=torch.Generator().manual_seed(0))


def example_for(name):
    return TOKENS if name == "transformer" else IMAGES


@pytest.fixture
def example(space):
    return example_for(space.family.name)


@pytest.fixture(scope="module", params=SPACES)
def space(request):
    shape = example_for(request.param).shape[1:]
    return SPACES[request.param](shape=shape, classes=CLASSES, **SMALLER.get(request.param, {}))


@functools.lru_cache(1)
def weights_of(space):
    torch.manual_seed(0)
    return initial_weights(space.family)


def some(space, count):
    """The extremes, then random ones."""
    rng = random.Random(0)
    ends = [space.walk(lambda choice, unit=unit: choice.gene(unit)) for unit in (0, 1)]
    return ends + [space.sample(rng) for _ in range(count)]


def test_the_text_form_round_trips_also_as_it_is_pasted(space):
    for candidate in some(space, 100):
        assert space.parse(candidate.arch) == candidate.config
        assert space.format(candidate.config) == candidate.arch
        pasted = candidate.arch.replace(" ", " \r\n\t").replace("'", '"').upper()
        assert space.format(f"  '{pasted}'\n") == candidate.arch


def test_a_damaged_text_form_is_refused_or_read_and_never_crashes(space):
    rng, refused = random.Random(0), 0
    for candidate in some(space, 150):
        at, length = rng.randrange(len(candidate.arch)), rng.choice([0, 1, 1, 3, 30])
        noise = rng.choice(["", "9", "-1", "x", "(", "]", ":", "/", "=", "\u00b2", "1e400", "\0"])
        try:
            space.parse(candidate.arch[:at] + noise + candidate.arch[at + length :])
        except InputError:
            refused += 1
    assert refused > 75


def test_cost_is_what_torch_counts_on_the_built_network(space, example):
    for candidate in some(space, 3):
        network = space.build(candidate.arch).eval()
        # torch's counter has no formula for fused attention on a CPU.
        with (
            FlopCounterMode(display=False) as counter,
            torch.no_grad(),
            sdpa_kernel(SDPBackend.MATH),
        ):
            assert network(example[:1]).shape == (1, CLASSES)
        params = sum(parameter.numel() for parameter in network.parameters())
        assert space.cost(candidate.arch) == {
            "macs": counter.get_total_flops() / 2,
            "params": params,
        }


def test_every_choice_has_an_effect(space):
    assert idle_choices(space.family) == []


def test_a_subnet_is_its_part_of_the_super_net_and_training_reaches_just_that(space, example):
    candidate = some(space, 1)[-1]
    copies = {name: tensor.clone() for name, tensor in weights_of(space).items()}
    shared = SharedWeights(space.family, copies, torch.device("cpu"))
    load_slices(network := space.build(candidate.arch), copies)
    outputs = shared.forward(lambda choice: candidate.config[choice.name], example)
    assert torch.allclose(outputs, network(example), atol=0.02)
    outputs.square().sum().backward()
    reached = {name for name, tensor in shared.parameters.items() if tensor.grad is not None}
    assert reached
    assert reached <= dict(network.named_parameters()).keys()


def test_it_is_scored_trained_and_exported(space, example):
    data = Data((example, torch.arange(8) % CLASSES), (example[:5], torch.arange(5)))
    search = Search(
        space,
        Subnet(data, weights=weights_of(space)),
        minimize=["loss", "macs"],
        samples=3,
        finish=Train(data, epochs=1, inherit=True, lr=1e-3),
        finalists=1,
    )
    results = search.run("run", inline=True)
    assert [row["status"] for row in results.rows + results.final] == ["ok"] * 4
    network = results.model(results.final[0])
    forward, _ = export(network, example, Path("net.onnx"), {})
    loss = torch.nn.functional.cross_entropy(forward(example[:5]), torch.arange(5))
    assert float(loss) == pytest.approx(results.final[0]["loss"], rel=1e-3)


@pytest.mark.parametrize("name", [name for name in SPACES if example_for(name) is IMAGES])
def test_an_input_that_its_strides_cannot_halve_is_refused(name):
    tiny = {"resolutions": [2]} if name == "ofa" else {"shape": (3, 2, 2)}
    with pytest.raises(InputError, match=r"2x2 is too small.*or more|2 is not .* 17 or more"):
        SPACES[name](**tiny).sample(random.Random(0))
    with pytest.raises(InputError, match="not an image's channels, height and width"):
        SPACES[name](shape=(784,)).sample(random.Random(0))

import itertools
import math
import random

import pytest
import torch
from ray import tune
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

from raynas import InputError, Stage, space
from raynas.spaces.effects import idle_choices
from raynas.spaces.tensors import load_slices


def conv(w_in, w_out, kernel):
    return nn.Sequential(nn.Conv2d(w_in, w_out, kernel, padding=kernel // 2), nn.ReLU())


def head(width, classes):
    return nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(width, classes))


@space
def tiny(choose, shape, classes, width=16):
    yield Stage("stem", conv, shape[0], width, kernel=3)
    for i in range(4):
        if i >= 2 and not choose(f"keep{i}", [False, True]):
            break
        yield Stage(f"block{i}", conv, width, width, kernel=choose(f"kernel{i}", [3, 5]))
    yield Stage("head", head, width, classes)


TINY = tiny(shape=(3, 8, 8), classes=10)
SHORT = {"kernel0": 3, "kernel1": 5, "keep2": False}


def shapes(space):
    return {name: slot.shape for name, slot in space.family.trace.layout.slots.items()}


def one_stage(make, shape):
    @space
    def single(choose):
        yield Stage("only", make)

    return single(shape=shape)


def test_size_counts_networks_and_not_unread_choices():
    assert TINY.size == 2 * 2 * (1 + 2 * (1 + 2))
    assert len({candidate.key for candidate in TINY.everything()}) == TINY.size


def test_text_form_round_trips_for_every_network():
    assert TINY.format(SHORT | {"kernel3": 5}) == "kernel0=3,kernel1=5,keep2=False"
    for candidate in TINY.everything():
        assert TINY.parse(TINY.format(candidate.config)) == candidate.config


@pytest.mark.parametrize(
    "text",
    [
        " kernel0 = 3 , kernel1 = 5 , keep2 = false \r\n",
        "keep2=FALSE;kernel1=5.0;kernel0=3",
        "kernel0=3\nkernel1='5'\nkeep2=False,",
    ],
)
def test_text_form_as_people_type_it(text):
    assert TINY.parse(text) == SHORT


@pytest.mark.parametrize(
    ("arch", "message"),
    [
        (SHORT | {"kernel1": 4}, "kernel1: 4 is not one of 3, 5"),
        ({"kernel0": 3}, "kernel1 is missing; it is one of 3, 5"),
        ("kernel0=3,kernal1=5", "kernal1 is not a choice.*Did you mean 'kernel1'"),
        ("kernel0=3,kernel0=5", "kernel0 is given twice"),
        ("33", "not of the form name=value"),
        ("kernel0=__import__('os').abort()", "is not one of 3, 5"),
        (33, "neither a dict"),
    ],
)
def test_a_value_outside_the_space_is_named(arch, message):
    for method in (TINY.build, TINY.cost, TINY.format):
        with pytest.raises(InputError, match=message):
            method(arch)


def test_options_that_hold_commas_or_are_objects():
    @space
    def odd(choose):
        yield Stage("a", nn.Conv2d, 1, 1, choose("kernel", [(1, 3), (3, 1)]))
        yield Stage("b", choose("act", [nn.ReLU, nn.GELU]))

    text = odd().format({"kernel": (3, 1), "act": nn.GELU})
    assert text == "kernel=[3,1],act=GELU"
    assert odd().parse(text) == odd().parse("kernel=(3, 1), act=gelu")
    assert odd().parse(text) == {"kernel": (3, 1), "act": nn.GELU}


def test_a_built_network_is_plain_torch_and_costs_what_torch_counts():
    for candidate in TINY.everything():
        network = TINY.build(candidate.arch)
        assert all(type(m).__module__.startswith("torch.") for m in network.modules())
        with FlopCounterMode(display=False) as counter:
            assert network(torch.zeros(1, 3, 8, 8)).shape == (1, 10)
        params = sum(p.numel() for p in network.parameters())
        assert TINY.cost(candidate.arch) == {
            "macs": counter.get_total_flops() / 2,
            "params": params,
        }


class SelfAttention(nn.Module):
    def __init__(self):
        super().__init__()
        self.attention = nn.MultiheadAttention(16, 2, batch_first=True)

    def forward(self, x):
        return self.attention(x, x, x, need_weights=False)[0]


class LooksAtValues(nn.Linear):
    def forward(self, x):
        return super().forward(x) if x.sum().item() >= 0 else x


@pytest.mark.parametrize(
    ("make", "shape", "macs"),
    [
        (lambda: nn.Conv2d(3, 8, 3, padding=1), (3, 32, 32), 221_184),
        (lambda: nn.Conv2d(8, 8, 3, padding=1, groups=4), (8, 32, 32), 32 * 32 * 8 * 2 * 9),
        (lambda: nn.Conv2d(3, 8, 3, 2, 1), (3, 32, 32), 16 * 16 * 8 * 3 * 9),
        (lambda: nn.ConvTranspose2d(3, 8, 2, 2), (3, 16, 16), 16 * 16 * 3 * 8 * 4),
        (SelfAttention, (10, 16), 4 * 10 * 16 * 16 + 2 * 10 * 10 * 16),
        (lambda: LooksAtValues(4, 3), (4,), 12),
    ],
)
def test_macs_are_multiply_adds(make, shape, macs):
    with torch.no_grad():
        assert one_stage(make, shape).cost({})["macs"] == macs


def test_an_input_that_a_stage_cannot_take_is_named():
    with pytest.raises(InputError, match=r"'only'.*cannot take an input of shape \[1, 3, 2, 2\]"):
        one_stage(lambda: nn.Conv2d(3, 8, 5), (3, 2, 2)).cost({})


def test_tuples_pass_between_stages():
    class Fork(nn.Module):
        def forward(self, x):
            return x, x[:, :2]

    class Join(nn.Linear):
        def forward(self, pair):
            return super().forward(torch.cat(pair, 1))

    @space
    def forked(choose):
        yield Stage("fork", Fork)
        yield Stage("join", Join, 6, choose("out", [1, 5]))

    assert forked(shape=(4,)).cost("out=5") == {"macs": 30, "params": 35}


def test_a_stage_is_counted_anew_only_for_the_shapes_that_it_reads():
    built = []

    class Split(nn.Module):
        def __init__(self, *widths):
            super().__init__()
            self.widths = widths

        def forward(self, x):
            return tuple(x[:, :width] for width in self.widths)

    class Second(nn.Linear):
        def __init__(self, name):
            super().__init__(2, 3)
            built.append(name)
            self.name = name

        def forward(self, x):
            rows = x[0].shape[1] if self.name == "peeks" else 1
            return x[0], super().forward(x[1][:, :2].expand(rows, -1))

    @space
    def pairs(choose):
        yield Stage("split", Split, choose("first", [1, 5]), 2)
        yield Stage("second", Second, choose("kind", ["blind", "peeks"]))

    networks = pairs(shape=(8,))
    everything = [candidate.values for candidate in networks.everything()]
    built.clear()
    assert [networks.cost(arch)["macs"] for arch in everything] == [6, 6, 6, 30]
    assert built == ["blind", "peeks", "peeks"]


def test_lambdas_and_lists_see_their_own_values_and_are_counted_once():
    built = itertools.count()

    def layer(widths):
        next(built)
        return nn.Linear(*widths)

    @space
    def closures(choose):
        w_in = 4
        for i in range(2):
            w_out = choose(f"w{i}", [2, 3])
            yield Stage(f"fc{i}", lambda: nn.Linear(w_in, w_out))  # noqa: B023
            w_in = w_out
        yield Stage("last", layer, [w_in, 1])

    networks = closures(shape=(4,))
    for a, b in itertools.product([2, 3], repeat=2):
        assert networks.cost({"w0": a, "w1": b})["macs"] == 4 * a + a * b + b
    before = next(built)
    networks.cost({"w0": 2, "w1": 3})
    assert next(built) == before + 1


def test_discovery_reaches_the_end_of_a_deep_chain():
    @space
    def deep(choose):
        for i in range(25):
            yield Stage(f"fc{i}", nn.Linear, 2, 2)
            if choose(f"next{i}", ["stop", "go", "halt"]) != "go":
                break

    assert len(deep().choices) == 25
    assert "fc24.weight" in shapes(deep())


def test_a_largest_shape_may_occur_in_no_network():
    @space
    def seesaw(choose):
        width = choose("width", [2, 8])
        yield Stage("fc", nn.Linear, width, 10 - width)

    assert shapes(seesaw())["fc.weight"] == (8, 8)


def test_a_branch_that_discovery_missed_is_refused_until_an_example_shows_it():
    secret = {f"digit{i}": 3 + i % 4 for i in range(8)}

    def rare(choose):
        code = {name: choose(name, range(10)) for name in secret}
        yield Stage("fc", nn.Linear, 2, choose("hidden", [4, 5]) if code == secret else 2)

    with pytest.raises(InputError, match=r"choice hidden was missed.*examples="):
        space(rare)().build(secret | {"hidden": 5})
    shown = space(examples=[secret])(rare)()
    assert shown.build(secret | {"hidden": 5}).fc.out_features == 5
    assert shapes(shown)["fc.weight"] == (5, 2)


def test_slices_are_leading_channels_and_the_centre_of_a_kernel():
    whole = torch.arange(4 * 3 * 25.0).reshape(4, 3, 5, 5)
    network = nn.Sequential(nn.Conv2d(2, 3, 3, bias=False))
    load_slices(network, {"0.weight": whole})
    assert torch.equal(network[0].weight, whole[:3, :2, 1:4, 1:4])
    with pytest.raises(InputError, match=r"0\.weight of shape \[3, 2, 3, 3\] was missed"):
        load_slices(network, {"0.weight": whole[:2]})


def twice(choose):
    yield Stage("a", nn.ReLU)
    yield Stage("a", nn.ReLU)


def varying(choose):
    yield Stage("a", nn.Linear, 2, choose("b", range(1, choose("a", [3, 4]))))


def shifting(choose):
    def block(norm):
        return nn.Sequential(*([nn.BatchNorm1d(2)] if norm else []), nn.Linear(2, 2))

    yield Stage("a", block, choose("norm", [False, True]))


def endless(choose):
    for i in itertools.count():
        yield Stage(f"s{i}", nn.ReLU)


@pytest.mark.parametrize(
    ("generator", "message"),
    [
        (twice, "stage name 'a' occurs twice"),
        (varying, "options of b vary"),
        (shifting, "a.0.weight belongs to a Linear in one network and a BatchNorm1d"),
        (endless, "over 10,000 stages"),
        (lambda choose: (yield nn.ReLU()), "yielded ReLU"),
        (lambda choose: (yield Stage("a", nn.ReLU())), "not a ready ReLU"),
        (lambda choose: (yield Stage("a", dict)), "made dict, not an nn.Module"),
        (lambda choose: (yield Stage("a.b", nn.ReLU)), "cannot name a stage"),
        (lambda choose: (yield Stage("a", nn.Linear, 1, choose("w", []))), "w has no options"),
        (lambda choose: (yield from ()), "yields no stage"),
        (lambda choose, shape: (yield), "needs `shape`"),
        (lambda choose: None, "needs a generator"),
    ],
)
def test_a_broken_promise_is_refused_by_name(generator, message):
    with pytest.raises(InputError, match=message):
        space(generator)().params  # noqa: B018


def test_a_misspelt_argument_of_a_space():
    with pytest.raises(InputError, match="Did you mean 'width'"):
        tiny(widht=3)


def test_only_narrows_the_choices():
    narrow = TINY.only(kernel0=[5], keep2=[False])
    assert [c.arch for c in narrow.everything()] == [
        "kernel0=5,kernel1=3,keep2=False",
        "kernel0=5,kernel1=5,keep2=False",
    ]
    with pytest.raises(InputError, match="kernel0: 7 is not one of 3, 5"):
        TINY.only(kernel0=[7])
    with pytest.raises(InputError, match="Did you mean 'kernel0'"):
        TINY.only(kernl0=[3])
    with pytest.raises(InputError, match="kernel0: 3 is not one of 5"):
        narrow.build(SHORT)


def test_a_union_has_both_kinds_of_choice():
    for both in (
        TINY | {"lr": tune.loguniform(1e-3, 0.3)},
        {"lr": tune.loguniform(1e-3, 0.3)} | TINY,
    ):
        candidate = both.sample(random.Random(0))
        assert 1e-3 <= candidate.config["lr"] <= 0.3
        assert both.format(candidate.config) == TINY.format(candidate.config) == candidate.arch
        assert both.size == math.inf
        drawn = {name: domain.sample() for name, domain in both.params.items()}
        assert "lr" in drawn
        assert both.cost(drawn) == TINY.cost(drawn)
    with pytest.raises(InputError, match="kernel0 is a choice of the network and a key"):
        (TINY | {"kernel0": tune.choice([3])}).choices  # noqa: B018


def test_a_choice_without_effect_is_found():
    @space
    def partly_idle(choose):
        name = choose("name", ["a", "b"])
        choose("unused", [1, 2])
        yield Stage(name, nn.Dropout, choose("rate", [0.1, 0.2]))

    assert idle_choices(partly_idle().family) == ["name", "unused"]
    assert idle_choices(TINY.family) == []

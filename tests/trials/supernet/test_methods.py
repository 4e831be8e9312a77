import random
from collections import Counter

import pytest

from raynas import InputError, Search
from raynas.spaces.space import Space
from searchspaces import macro, nats_size
from trials import Subnet, Supernet, Train
from trials.supernet.methods import Fair
from trials.supernet.shared_weights import SharedWeights


@pytest.mark.parametrize(
    ("family", "networks"),
    [(macro(), 3), (macro().only(layer0=["skip", "k3e3"]), 6), (nats_size(), 8)],
)
def test_a_fair_step_holds_each_option_equally_often(data, family, networks):
    method, rng = Fair(family.family, data), random.Random(0)
    steps = [method.draw(rng) for _ in range(5)]
    for step in steps:
        for choice in family.choices:
            counts = Counter(decide(choice) for decide in step)
            assert counts == dict.fromkeys(choice.options, networks / choice.size)
    assert len({tuple(map(step[0], family.choices)) for step in steps}) > 1


@pytest.mark.slow
def test_a_fair_super_net_learns(data, convnet):
    trial = Subnet(data, weights=Supernet(6, method="fair"))
    search = Search(convnet(), trial, maximize="accuracy", samples=8)
    assert search.run("run", inline=True).best["accuracy"] > 0.6


@pytest.mark.parametrize("method", ["uniform", "sandwich"])
@pytest.mark.parametrize("limit", [{"macs": 20_000}, {"price": 5000}])
@pytest.mark.slow
def test_training_keeps_within_the_limits(data, convnet, monkeypatch, capsys, method, limit):
    forward, seen = SharedWeights.forward, []

    def spied(self, decide, x):
        seen.append(self.family.counter.count(self.family.stages(decide))["macs"])
        return forward(self, decide, x)

    monkeypatch.setattr(SharedWeights, "forward", spied)
    whole = Space(convnet().family.fitted(data.shape, 10))
    search = Search(
        convnet(),
        Subnet(data, weights=Supernet(1, method=method, within_limits=True)),
        maximize="accuracy",
        costs={"price": lambda config: whole.cost(config)["macs"]},
        at_most=limit,
        samples=2,
        finish=Train(data, 1, inherit=True),
        finalists=1,
    )
    assert search.run("run", inline=True).final[0]["status"] == "ok"
    assert min(seen) < max(seen) <= max(limit.values())
    assert capsys.readouterr().err.count("Training the super-net") == 1
    wider = Search(convnet(), search.trial, maximize="accuracy", at_most={"macs": 30_000})
    with pytest.raises(InputError, match="the limits that it is trained within"):
        wider.run("run", inline=True)


def test_limits_that_cannot_restrict_are_refused(data, convnet):
    with pytest.raises(InputError, match="limits rule out"):
        Supernet(1, method="fair", within_limits=True)
    trial = Subnet(data, weights=Supernet(1, within_limits=True))
    with pytest.raises(InputError, match="no limit on macs"):
        Search(convnet(), trial, maximize="accuracy", at_least={"accuracy": 0.5}).run("run")

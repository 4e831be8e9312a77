import random
from pathlib import Path

import pytest
import torch
from torch.nn import functional

from raynas import Grid, InputError, Results, Search
from trials import Data, Subnet
from trials.scoring.race import Race, packed


@pytest.fixture(scope="module")
def by_class(data):
    """Sorted as a folder of images is, with enough examples for a race."""
    return Data(data.train, data.train.rows(data.train.targets().argsort()))


@pytest.fixture
def search(convnet, by_class, weights):
    def search(race, **settings):
        trial = Subnet(by_class, weights=weights, calibrate=100, race=race)
        networks = convnet().only(depth=[2, 3], w0=[2, 8, 16], w1=[4, 32], w2=[4, 32])
        goal = {"maximize": "accuracy", "minimize": "macs"}
        return Search(networks, trial, strategy=Grid(), **goal | settings)

    return search


def front(results):
    return [(row["arch"], row["accuracy"]) for row in results.front]


@pytest.mark.parametrize("inline", [True, False])
@pytest.mark.slow
def test_a_race_prunes_and_finds_the_same_front(search, by_class, inline):
    exact = search(False).run("exact", inline=True)
    raced = search(True, workers=1).run("raced", inline=inline)
    assert front(raced) == front(exact)
    assert {row["images"] for row in raced.front} == {len(by_class.valid)}
    pruned = [row for row in raced.rows if row["status"] == "pruned"]
    assert len(pruned) >= 3
    truth = {row["arch"]: row["accuracy"] for row in exact.rows}
    for row in pruned:
        assert 200 <= row["images"] < len(by_class.valid)
        assert row["accuracy"] == pytest.approx(truth[row["arch"]], abs=0.08)
    assert Results.load("raced").rows == raced.rows


@pytest.mark.slow
def test_a_resumed_race_keeps_its_rivals(search):
    whole = search(True).run("whole", inline=True)
    search(True, samples=9).run("parts", inline=True)
    parts = search(True).run("parts", inline=True)
    assert [(r["arch"], r["images"]) for r in parts.rows] == [
        (r["arch"], r["images"]) for r in whole.rows
    ]


@pytest.mark.slow
def test_a_candidate_runs_again_once_its_rival_is_ruled_out(search):
    raced = search(True).run("run", inline=True)
    least = max(row["macs"] for row in raced.rows if row["status"] == "pruned")
    limit = {"at_least": {"macs": least}}
    exact = search(False, **limit).run("exact", inline=True)
    again = search(True, **limit).run("run", inline=True)
    assert front(again) == front(exact)
    assert search(True, **limit).run("run", inline=True).rows == again.rows
    scored = [r["arch"] for r in search(False).run("run", inline=True).rows if r["status"] == "ok"]
    assert sorted(scored) == sorted(row["arch"] for row in raced.rows)


@pytest.mark.parametrize(("gap", "least", "most"), [(0.01, 0, 1), (-0.03, 200, 200)])
def test_a_better_network_is_hardly_ever_pruned_and_a_worse_one_always(gap, least, most):
    torch.manual_seed(0)
    lost = 0
    for _ in range(200):
        rival = torch.rand(5000) < 0.85
        right, rng = rival.clone(), random.Random(0)
        right[rng.sample(rival.nonzero()[:, 0].tolist(), 300)] = False
        right[rng.sample((~rival).nonzero()[:, 0].tolist(), 300 + int(gap * 5000))] = True
        order = torch.randperm(5000)
        race, right = Race.against(packed(rival[order]), 5000), right[order]
        lost += any(race.is_lost(right[:seen]) for seen in range(100, 5000, 100))
    assert least <= lost <= most + 2


def test_what_cannot_be_raced_is_refused(search, data, weights):
    with pytest.raises(InputError, match="This search measures accuracy, loss"):
        search(True, minimize="loss").run("run", inline=True)
    assert not Path("run/journal.jsonl").exists()
    own = Data(data.train, loss=functional.cross_entropy, metrics={"own": functional.nll_loss})
    with pytest.raises(InputError, match="needs the built-in accuracy"):
        Subnet(own, weights=weights, race=True).fit(search(True).space)
    with pytest.raises(InputError, match="cache_bytes"):
        Subnet(data, weights=weights, cache_bytes="2GB")

"""`Allocate`'s knapsack, against trying every allocation."""

import itertools
import random

import pytest
from ray import tune

from raynas import Allocate, InputError, Search
from raynas.strategies.allocate import knapsack


@pytest.mark.parametrize("seed", range(20))
def test_the_knapsack_has_the_least_harm_within_its_budget(seed):
    rng = random.Random(seed)
    costs = [[rng.randint(-9, 9) for _ in range(rng.randint(1, 4))] for _ in range(5)]
    harms = [[rng.random() for _ in own] for own in costs]
    budget = rng.randint(-20, 10) + 0.5

    def total(lists, picks):
        return sum(own[pick] for own, pick in zip(lists, picks, strict=True))

    every = list(itertools.product(*(range(len(own)) for own in costs)))
    within = [picks for picks in every if total(costs, picks) <= budget]
    found = knapsack(costs, harms, budget)
    if within:
        assert tuple(found) == min(within, key=lambda picks: total(harms, picks))
    else:
        assert total(costs, found) == sum(map(min, costs))


def test_it_needs_a_refitted_model():
    search = Search(
        {"x": tune.uniform(0, 1)}, lambda config: {}, strategy=Allocate(), minimize="loss"
    )
    with pytest.raises(InputError, match=r"shrink\(model, data=...\)"):
        search.run("run", inline=True)

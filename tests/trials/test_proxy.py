import csv
import math

import numpy as np
import pytest
import torch
from scipy.stats import spearmanr
from torch import nn

from raynas import Grid, InputError, Search, Stage, space
from searchspaces import darts, macro, nasbench201
from trials import Data, Proxy, cifar10
from trials.proxy import NAMES, synflow


@pytest.mark.slow
def test_the_order_is_that_of_the_published_scores(tables, cifar_folder, write):
    lines = (tables / "nasbench201-proxies.csv").read_text().splitlines()[:21]
    trial = Proxy(cifar10(cifar_folder), batch=16)
    strategy = Grid(write("\n".join(lines), "cells.csv"))
    search = Search(nasbench201(), trial, strategy=strategy, maximize="nwot")
    rows, published = search.run("run", inline=True).rows, list(csv.DictReader(lines))
    for name in NAMES:
        ours, theirs = ([float(row[name]) for row in side] for side in (rows, published))
        assert spearmanr(ours, theirs).statistic > 0.85, name


def test_synflow_of_a_chain_is_its_depth_times_its_paths():
    network = nn.Sequential(nn.Linear(2, 3, bias=False), nn.BatchNorm1d(3), nn.Linear(3, 1, False))
    nn.init.constant_(network[0].weight, -2), nn.init.constant_(network[2].weight, 0.5)
    assert synflow(network, torch.randn(4, 2)) == pytest.approx(math.log1p(2 * 6))
    assert network[0].weight.max() == -2


def test_nwot_is_the_log_determinant_of_shared_signs():
    def identity():
        return nn.ReLU(inplace=True)

    @space
    def gate(choose):
        yield Stage("gate", identity)

    inputs = torch.randn(6, 40, generator=torch.Generator().manual_seed(0))
    data = Data((inputs, torch.arange(6)), (inputs, torch.arange(6)))
    best = Search(gate(), Proxy(data, "NWOT"), maximize="nwot").run("run", inline=True).best
    on = inputs.numpy() > 0
    assert best["nwot"] == pytest.approx(np.linalg.slogdet((on[:, None] == on).sum(2))[1])


@pytest.mark.parametrize("family", [macro(width=4), darts(width=4, cells=3)], ids=repr)
@pytest.mark.slow
def test_a_score_depends_on_nothing_that_ran_before(data, family):
    search = Search(family, Proxy(data), maximize="snip", samples=3)
    rows = search.run("a", inline=True).rows
    last = Search(family, Proxy(data), maximize="snip", samples=1, first=[rows[-1]["arch"]])
    again = last.run("b", inline=True).best
    assert all(again[name] == rows[-1][name] > 0 for name in NAMES)


def test_an_unknown_name_is_refused(data):
    with pytest.raises(InputError, match="Did you mean 'grad_norm'"):
        Proxy(data, ["nwot", "gradnorm"])

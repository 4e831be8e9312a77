"""Data-parallel training in two CPU processes, against one."""

import pytest
import torch
from safetensors.torch import load_file
from torch import nn

from raynas import Search, Stage, runner, space
from trials import Subnet, Supernet, Train

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("shared_ray")]


def mlp():
    """Without batch norm, whose statistics are each process's own, the steps are the same."""

    @space
    def mlp(choose, shape, classes):
        width = choose("width", [16, 32])
        yield Stage("flat", nn.Flatten)
        yield Stage("hidden", nn.Linear, 64, width)
        yield Stage("tanh", nn.Tanh)
        if choose("deep", [False, True]):
            yield Stage("more", nn.Linear, width, width)
        yield Stage("head", nn.Linear, width, classes)

    return mlp()


def test_a_super_net(data):
    def trained(workers):
        trial = Subnet(data, weights=Supernet(3, workers=workers))
        search = Search(mlp(), trial, maximize="accuracy", gpus=0)
        return load_file(runner.train(search, f"{workers}/run"))

    torch.testing.assert_close(trained(2), trained(1), atol=1e-4, rtol=0)


def test_networks_of_a_search(data):
    def searched(workers):
        trial = Train(data, 3, workers=workers)
        search = Search(mlp().only(deep=[True]), trial, maximize="accuracy", gpus=0)
        return search.run(f"run{workers}", inline=workers == 1)

    two, one = searched(2), searched(1)
    assert two.best["accuracy"] > 0.8
    for key in ("loss", "train_loss"):
        losses = [{row["arch"]: row[key] for row in results.rows} for results in (two, one)]
        assert losses[0] == pytest.approx(losses[1], abs=1e-4)
    weights = [results.model(results.best).state_dict() for results in (two, one)]
    torch.testing.assert_close(*weights, atol=1e-4, rtol=0)


@pytest.mark.long
def test_a_member_that_fails_is_a_failed_row_and_the_team_goes_on(data):
    from ray import tune

    def model(config):
        if config["bad"] and torch.distributed.is_initialized() and torch.distributed.get_rank():
            raise ValueError("only in the second process")
        return nn.Sequential(nn.Flatten(), nn.Linear(64, 10))

    search = Search(
        {"bad": tune.choice([True, False])},
        Train(data, 1, model=model, workers=2),
        maximize="accuracy",
        first=[{"bad": True}],
        gpus=0,
    )
    failed, fine = search.run("run").rows
    assert ("only in the second process" in failed["error"], fine["status"]) == (True, "ok")

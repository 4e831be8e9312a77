"""`Search(best_step=True)`."""

import dataclasses
import json
from pathlib import Path

import pytest
import torch
from ray import tune
from torch import nn

from raynas import ASHA, PBT, Grid, InputError, Search
from trials import Data, Train


class Overfits:
    def __init__(self, config):
        self.turn, self.epoch = config["turn"], 0

    def step(self):
        self.epoch += 1
        loss = abs(self.epoch - self.turn) + self.turn / 10
        is_diverged = self.turn == 1 and self.epoch == 3
        return {"loss": float("nan") if is_diverged else loss, "done": self.epoch == 6}

    def state_dict(self):
        return {"epoch": self.epoch}

    def load_state_dict(self, state):
        self.epoch = state["epoch"]


SEARCH = Search(
    {"turn": tune.choice([3, 1, 5])}, Overfits, strategy=Grid(), minimize="loss", best_step=True
)


def test_the_row_and_the_checkpoint_are_of_the_best_step():
    results = SEARCH.run("run", inline=True)
    assert [(row["step"], row["loss"]) for row in results.rows] == [(3, 0.3), (1, 0.1), (5, 0.5)]
    assert torch.load(results.checkpoint(results.best)) == {"epoch": 1}
    assert len(list(Path("run/checkpoints").iterdir())) == 1
    with pytest.raises(InputError, match="best_step"):
        dataclasses.replace(SEARCH, best_step=False).run("run", inline=True)


def test_a_best_step_outlasts_an_interruption(monkeypatch):
    from raynas.engine.stepwise_controller import StepwiseController

    report = StepwiseController.report

    def interrupted(self, number, result):
        if result.step == 6:
            raise KeyboardInterrupt
        return report(self, number, result)

    search = dataclasses.replace(SEARCH, samples=1, scheduler=ASHA(6))
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(StepwiseController, "report", interrupted)
        search.run("run", inline=True)
    results = search.run("run", inline=True)
    assert torch.load(results.checkpoint(results.best)) == {"epoch": 3}


def test_a_finalists_weights_and_test_score_are_of_its_best_epoch():
    rng = torch.Generator().manual_seed(0)
    splits = [(torch.randn(64, 20, generator=rng), torch.arange(64) % 2) for _ in range(3)]
    trial = Train(Data(*splits), 8, model=lambda config: nn.Linear(20, 2), batch=16, lr=0.03)
    search = Search({}, trial, minimize="loss", best_step=True, finish=trial)
    results = search.run("run", inline=True)
    events = map(json.loads, Path("run/journal.jsonl").read_text().splitlines())
    losses = [x["metrics"]["loss"] for x in events if x["event"] == "step" and "finish" in x]
    row = results.final[0]
    assert row["loss"] == min(losses) < losses[-1]
    for (inputs, labels), name in zip(splits[1:], ("loss", "test_loss"), strict=True):
        loss = nn.functional.cross_entropy(results.model(row)(inputs), labels)
        assert loss.item() == pytest.approx(row[name], abs=1e-5)


def test_pbt_is_refused():
    with pytest.raises(InputError, match="best_step: PBT"):
        dataclasses.replace(SEARCH, strategy=None, scheduler=PBT(2, 4)).run("run", inline=True)

import copy
import dataclasses
import json
import random
from pathlib import Path

import onnxruntime
import pytest
import torch
from ray import tune
from safetensors.torch import load, load_file
from torch import nn
from torch.nn import functional

from raynas import ASHA, PBT, Grid, InputError, Search, Stage, space
from raynas.engine.plan import Plan
from raynas.system.scoped import seeded
from raynas.tracking.fingerprint import digest
from raynas.trial import ResumePoint
from trials import Data, Subnet, Supernet, Train
from trials.data.data import shuffled
from trials.data.split import CPU
from trials.training.recipe import Recipe


def mlp(config):
    width = config.get("width", 16)
    layers = nn.Linear(64, width), nn.BatchNorm1d(width), nn.ReLU(), nn.Linear(width, 10)
    return nn.Sequential(nn.Flatten(), *layers[:3], nn.Dropout(config.get("dropout", 0)), layers[3])


def steps_of(trial, origin=None, gpu=False):
    plan = Plan(Search({}, trial, maximize="accuracy"), Path("run"))
    trainer = trial.prepare(plan.job)
    trainer.start(gpu)
    return list(trainer.steps(plan.example(), origin or ResumePoint()))


def whole(split):
    return next(split.in_order(len(split), CPU))


def accuracy(network, split):
    inputs, targets = whole(split)
    return int((network(inputs).argmax(1) == targets).sum()) / len(targets)


@pytest.mark.parametrize("optimizer", ["sgd", "adamw"])
def test_it_is_the_loop_that_torchs_own_parts_make(data, optimizer):
    settings = {"lr": 0.02, "weight_decay": 0.1, "label_smoothing": 0.1, "clip": 0.5}
    *_, last = steps_of(Train(data, 2, model=mlp, optimizer=optimizer, batch=100, **settings))
    with seeded(0):
        network = mlp({})
    weights, biases = ([p for p in network.parameters() if p.ndim == n] for n in (2, 1))
    groups = [{"params": weights, "weight_decay": 0.1}, {"params": biases, "weight_decay": 0}]
    sgd = optimizer == "sgd"
    descent = torch.optim.SGD(groups, 0.02, 0.9) if sgd else torch.optim.AdamW(groups, 0.02)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(descent, 20)
    inputs, targets = whole(data.train)
    for epoch in range(2):
        for rows in shuffled(len(inputs), int(digest([0, epoch])[:8], 16)).tensor_split(10):
            descent.zero_grad()
            functional.cross_entropy(
                network(inputs[rows]), targets[rows], label_smoothing=0.1
            ).backward()
            nn.utils.clip_grad_norm_(network.parameters(), 0.5)
            descent.step(), schedule.step()
    ours, theirs = load(last.state), network.state_dict()
    for name in ("1.bias", "2.running_mean"):  # Batch norm cancels it, so Adam follows noise.
        del ours[name], theirs[name]
    torch.testing.assert_close(ours, dict(theirs), atol=2e-3, rtol=0)
    assert last.metrics["accuracy"] == pytest.approx(accuracy(network.eval(), data.valid), abs=0.02)


def test_schedules_are_torchs():
    optimizer = torch.optim.SGD([torch.zeros(1)], 0.1)
    schedule = torch.optim.lr_scheduler.MultiStepLR(optimizer, [30, 60, 80])
    for epoch in range(90):
        for step in (5 * epoch, 5 * epoch + 4):
            assert Recipe(90, milestones=[30, 60, 80]).rate(step, 5) == pytest.approx(
                schedule.get_last_lr()[0]
            )
        optimizer.step(), schedule.step()
    rates = [Recipe(3, lr=1, warmup=1).rate(step, 4) for step in range(12)]
    assert (rates[:5], rates[8]) == ([0.25, 0.5, 0.75, 1, 1], pytest.approx(0.5))


def test_averaged_weights_are_scored_and_follow_the_last(data):
    settings = {"model": mlp, "batch": 2000, "schedule": "constant"}  # A step an epoch.
    plain = [load(step.state)["1.weight"] for step in steps_of(Train(data, 4, **settings))]
    with seeded(0):
        mean = mlp({})[1].weight.detach()
    for count, step in enumerate(steps_of(Train(data, 4, ema=0.2, **settings))):
        decay = min(0.2, (1 + count) / (10 + count))
        mean = decay * mean + (1 - decay) * plain[count]
        torch.testing.assert_close(load(step.state)["1.weight"], mean)


@pytest.mark.parametrize(
    "settings", [{}, {"optimizer": "adamw", "ema": 0.9}, {"mixed_precision": True}], ids=str
)
def test_going_on_from_a_checkpoint_ends_with_the_very_same_weights(data, settings):
    trial = Train(data, 3, model=lambda config: mlp({"dropout": 0.2}), **settings)
    first, _, last = steps_of(trial)
    assert vars(steps_of(trial, ResumePoint(1, 1, first.state))[-1]) == vars(last)
    assert load(last.state).keys() == mlp({}).state_dict().keys()


def test_mixed_precision_trains_in_bfloat16_and_scores_in_full(data):
    seen = []

    def model(config):
        network = mlp(config)
        network[1].register_forward_hook(
            lambda m, _, y: seen.append((torch.is_grad_enabled(), y.dtype))
        )
        return network

    assert steps_of(Train(data, 3, model=model, mixed_precision=True))[-1].metrics["accuracy"] > 0.9
    assert set(seen) == {(True, torch.bfloat16), (False, torch.float32)}


@pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")
def test_on_a_gpu(data):
    trial = Train(data, 3, model=mlp, mixed_precision=True, ema=0.9, optimizer="adamw", lr=0.01)
    first, _, last = steps_of(trial, gpu=True)
    again = steps_of(trial, ResumePoint(1, 1, first.state), gpu=True)[-1]
    assert min(last.metrics["accuracy"], again.metrics["accuracy"]) > 0.85


def test_it_stops_on_reaching_a_target_and_one_network_is_tested(data):
    steps = steps_of(Train(data, 50, model=mlp, lr=0.01, until={"accuracy": 0.9}))
    *before, last = (step.metrics for step in up_to_the_last(steps))
    assert max(metrics["accuracy"] for metrics in before) < 0.9 <= last["accuracy"]
    assert ("test_accuracy" in before[-1], last["test_accuracy"] > 0.8) == (False, True)


def up_to_the_last(steps):
    return steps[: [step.last for step in steps].index(True) + 1]


def test_tuning_a_fixed_model_to_an_exported_file(cli, write, data):
    config = """
        from ray import tune
        from torch import nn
        from raynas import Grid, Search
        from trials import Train, digits

        class Net(nn.Module):
            def __init__(self, config):
                super().__init__()
                self.conv, self.head = nn.Conv2d(1, 4, 3), nn.LazyLinear(10)

            def forward(self, x):
                return self.head(self.conv(x).relu().view(x.size(0), -1))

        space = {"lr": tune.choice([1e-5, 1e30, 0.05])}
        search = Search(space, Train(digits(), 3, model=Net), strategy=Grid(), maximize="accuracy")
    """
    assert cli("check", write(config.replace("1e30", "1e-4"))).status == 0
    assert cli("search", write(config), "--inline").status == 0
    (best,) = json.loads(cli("show", "runs/config", "--json").out)
    assert (best["lr"], best["step"], "test_accuracy" in best) == (0.05, 3, False)
    assert "diverged in epoch 1" in Path("runs/config/results.csv").read_text()
    for name in ("best.onnx", "best.pt2"):
        exported = cli("export", "runs/config", "-o", name)
        assert (
            f"accuracy {best['accuracy']:.4f} (in the search: {best['accuracy']:.4f})"
            in exported.out
        )
    session = onnxruntime.InferenceSession("best.onnx")
    forward = lambda x: torch.tensor(session.run(None, {"input": x.numpy()})[0])  # noqa: E731
    assert accuracy(forward, data.valid) == best["accuracy"] > 0.85


def test_a_space_whose_stage_takes_a_view_of_images(data):
    class Viewing(nn.Conv2d):
        def forward(self, x):
            return super().forward(x).view(len(x), -1)

    @space
    def viewing(choose):
        width = choose("width", [2, 4])
        yield Stage("conv", Viewing, 1, width, 3)
        yield Stage("head", nn.Linear, 36 * width, 10)

    search = Search(viewing(), Subnet(data, weights=Supernet(5)), maximize="accuracy")
    results = search.run("a", inline=True)
    network = results.model(results.best)
    assert not network._forward_pre_hooks
    inputs, targets = whole(data.valid)
    outputs = network(inputs.clone(memory_format=torch.contiguous_format))
    assert (
        int((outputs.argmax(1) == targets).sum()) / len(targets) == results.best["accuracy"] > 0.7
    )


def test_a_model_that_is_always_the_same_object_is_left_untouched(data):
    network = mlp({})
    before = copy.deepcopy(network.state_dict())
    steps_of(Train(data, 1, model=lambda config: network))
    torch.testing.assert_close(network.state_dict(), before)


def test_under_pbt_the_real_rate_is_the_logged_one_and_shapes_stay(data):
    hyper = {
        "lr": tune.loguniform(1e-4, 0.1),
        "width": tune.choice([8, 16]),
        "dropout": tune.uniform(0, 0.5),
    }
    search = Search(hyper, Train(data, 6, model=mlp), scheduler=PBT(4, 6), maximize="accuracy")
    assert Plan(search, Path("a")).mutated == ["lr", "dropout"]
    results = search.run("a", inline=True)
    rates, exploits = {}, 0
    for event in map(json.loads, Path("a/journal.jsonl").read_text().splitlines()):
        for state in event.get("copies", [event] if event["event"] == "begin" else []):
            rates[state["trial"]], exploits = (
                state["choices"]["lr"],
                exploits + ("copies" in event),
            )
        if event["event"] == "step":
            assert event["metrics"]["last_lr"] == rates[event["trial"]]
    assert exploits == 5
    assert accuracy(results.model(results.best), data.valid) == results.best["accuracy"]
    with pytest.raises(InputError, match="cannot change width"):
        dataclasses.replace(search, scheduler=PBT(4, 6, mutate=["width"])).run("b", inline=True)


@pytest.mark.parametrize("scheduler", [None, ASHA(4), PBT(4, 4)], ids=repr)
@pytest.mark.slow
def test_a_regression_on_a_dataset_gives_the_lowest_error(scheduler):
    inputs = torch.randn(300, 3, generator=torch.Generator().manual_seed(0))
    examples = list(zip(inputs, inputs.sum(1), strict=True))
    data = Data(examples, loss=functional.mse_loss, metrics={"mse": functional.mse_loss})
    trial = Train(data, 4, model=lambda config: nn.Linear(3, 1), batch=16)
    search = Search(
        {"lr": tune.loguniform(1e-4, 0.05)}, trial, scheduler=scheduler, minimize="mse", samples=4
    )
    results = search.run("a", inline=True)
    assert results.best["mse"] == min(row["mse"] for row in results.rows if row["status"] == "ok")
    x, y = whole(data.valid)
    error = functional.mse_loss(results.model(results.best)(x)[:, 0], y)
    assert error.item() == pytest.approx(results.best["mse"], rel=1e-4)


@pytest.mark.slow
def test_inheriting_starts_from_the_super_nets_slices(convnet, data, weights):
    arch = "depth=2,w0=4,w1=8"
    trial = Train(data, 1, inherit=weights, lr=0)
    results = Search(convnet(), trial, maximize="accuracy", first=[arch], samples=1).run(
        "a", inline=True
    )
    assert torch.equal(
        results.model(arch).conv1[0].weight, load_file(weights)["conv1.0.weight"][:8, :4]
    )


@pytest.mark.slow
def test_fine_tuning_helps_leaks_nothing_and_keeps_the_fronts_weights(convnet, data, weights):
    family = convnet().only(depth=[2], w0=[4, 8], w1=[4, 16])
    scores = {}
    for steps in (0, 40):
        trial = Subnet(data, weights=weights, finetune=steps, finetune_lr=0.1)
        results = Search(family, trial, strategy=Grid(), maximize="accuracy").run(
            f"{steps}", inline=True
        )
        scores[steps] = [row["loss"] for row in results.rows]
    assert all(after < before for before, after in zip(scores[0], scores[40], strict=True))
    assert accuracy(results.model(results.best), data.valid) == results.best["accuracy"]
    assert len(list(Path("40/checkpoints").iterdir())) == 1
    backwards = random.Random(0).sample(results.rows, 4)
    again = Search(family, trial, maximize="accuracy", first=backwards).run("b", inline=True)
    assert [row["loss"] for row in again.rows] == [row["loss"] for row in backwards]
    with pytest.raises(InputError, match=r"deleted to save disk.*raynas train"):
        results.model(results.rows[0])


@pytest.mark.parametrize(
    ("hyper", "arguments", "message"),
    [
        ({}, {"model": None}, "give Train a `model`"),
        ({}, {"model": nn.Linear(1, 1)}, "lambda config"),
        ({}, {"optimizer": "lion"}, "'lion' is not one of sgd, adamw"),
        ({}, {"milestones": 30}, "a list of epochs"),
        ({}, {"until": {"acc": 1}}, "no metric 'acc'"),
        ({}, {"inherit": True}, "inherit=True takes the super-net"),
        ({}, {"batch": 3, "workers": 2}, "fewer than 2 examples each"),
        ({"momentum": tune.uniform(0.5, 1.5)}, {}, "momentum: 1.5 is not a number from 0 to 1"),
        ({"batch": tune.uniform(8, 64)}, {}, "batch: 36.0 is not a whole number"),
    ],
)
def test_bad_arguments_are_named(data, hyper, arguments, message):
    with pytest.raises(InputError, match=message):
        Search(hyper, Train(data, 1, **{"model": mlp} | arguments), maximize="accuracy").run(
            "a", inline=True
        )


def test_choices_that_nothing_reads_and_choosing_by_the_test_split_are_refused(convnet, data):
    typo = convnet() | {"weight_deacy": tune.uniform(0, 1)}
    with pytest.raises(InputError, match="Did you mean 'weight_decay'"):
        Search(typo, Train(data, 1), maximize="accuracy").run("a", inline=True)
    with pytest.raises(InputError, match="test split is never used to choose"):
        Search(convnet(), Train(data, 1), maximize="test_accuracy").run("a", inline=True)

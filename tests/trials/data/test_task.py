"""What the targets, the loss and a network's outputs mean."""

from functools import partial

import numpy as np
import onnxruntime
import pytest
import torch
from ray import tune
from sklearn import metrics as sklearn
from torch import nn
from torch.nn import functional as f

from raynas import Grid, InputError, Search, Stage, space
from searchspaces import macro
from trials import Data, Differentiable, Proxy, Subnet, Supernet, Train
from trials.training.validation import at_chance

RNG = torch.Generator().manual_seed(0)
X = torch.randn(300, 3, generator=RNG)
COUNTS = (2 * X.sum(1) + 12).round().long().clamp_min(0)
YES, LABELS, SEVERAL = (X.sum(1) > 0).long(), X.argmax(1), (X > 0).long()
IMAGES = torch.randn(60, 3, 6, 6, generator=RNG)
MASKS = IMAGES.argmax(1)
IDS = torch.randint(20, (300, 5), generator=RNG)
bce = f.binary_cross_entropy_with_logits


def noise(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(1))


def best(networks, trial, **goal):
    goal = goal or {"maximize": "accuracy"}
    return Search(networks, trial, strategy=Grid(), **goal).run("run", inline=True).best


@space
def mlp(choose, shape, classes):
    yield Stage("hidden", nn.Linear, shape[0], 16)
    yield Stage("act", {"relu": nn.ReLU, "gelu": nn.GELU}[choose("act", ["relu", "gelu"])])
    yield Stage("output", nn.Linear, 16, classes)


@space
def pixels(choose, shape, classes):
    yield Stage("hidden", nn.Conv2d, shape[0], 8, 1)
    yield Stage("act", {"relu": nn.ReLU, "gelu": nn.GELU}[choose("act", ["relu", "gelu"])])
    yield Stage("output", nn.Conv2d, 8, classes, 1)


@space
def tokens(choose, shape, classes):
    yield Stage("embedding", nn.Embedding, 20, 4)
    yield Stage("flat", nn.Flatten)
    yield Stage("act", {"relu": nn.ReLU, "gelu": nn.GELU}[choose("act", ["relu", "gelu"])])
    yield Stage("output", nn.Linear, 4 * shape[0], classes)


MAES = {
    "function": f.l1_loss,
    "object": nn.L1Loss(),
    "partial": partial(f.smooth_l1_loss, beta=0),
    "plain": lambda out, y: (out - y).abs().mean(),
    "squeezes outputs": lambda out, y: (out.squeeze(1) - y).abs().mean(),
    "takes a column": lambda out, y: f.l1_loss(out[:, 0], y),
    "unsqueezes targets": lambda out, y: f.l1_loss(out, y.unsqueeze(1)),
    "flattens targets": lambda out, y: (y.view(-1) - out).abs().mean(),
    "one term of two": lambda out, y: (
        f.l1_loss(out.flatten(), y.flatten()) / 2 + (out - y).abs().mean() / 2
    ),
    "numpy": lambda out, y: np.abs(out.numpy() - y.numpy()).mean(),
    "numpy column": lambda out, y: np.abs(out.numpy() - y.numpy()[:, None]).mean(),
    "scikit-learn": lambda out, y: sklearn.mean_absolute_error(y, out),
}


@pytest.mark.parametrize("mae", MAES)
@pytest.mark.parametrize("targets", [COUNTS, COUNTS[:, None], COUNTS + 0.5, COUNTS[:, None] + 0.5])
def test_each_output_meets_its_own_target(mae, targets):
    data = Data((X, targets), loss=MAES[mae], metrics={"mae": MAES[mae]})
    outputs = targets.flatten() + noise(300)
    right = sklearn.mean_absolute_error(targets.flatten(), outputs)
    assert (data.classes, list(data.metrics)) == (1, ["loss", "mae"])
    for shaped in (outputs, outputs[:, None]):
        assert [float(m(shaped, targets)) for m in data.metrics.values()] == pytest.approx(
            [right] * 2
        )


@pytest.mark.parametrize("loss", [nn.MSELoss(), nn.HuberLoss(), nn.PoissonNLLLoss()])
def test_whole_numbers_are_regressed_as_floats_are(loss):
    whole, floats = (Data((X, y), loss=loss) for y in (COUNTS, COUNTS.float()))
    assert (whole.classes, list(whole.metrics)) == (1, ["loss"])
    assert torch.equal(whole.valid.inputs, floats.valid.inputs)
    gradients = []
    for function in (whole.loss, lambda out, y: loss(out[:, 0], y.float())):
        outputs = noise(300, 1).requires_grad_()
        gradients += torch.autograd.grad(function(outputs, COUNTS), outputs)
    assert torch.allclose(*gradients)


def test_a_regression_on_whole_numbers_beats_any_constant():
    data = Data((X, COUNTS), loss=f.mse_loss, metrics={"mae": f.l1_loss})
    assert best(mlp(), Train(data, 20, lr=0.01), minimize="mae")["mae"] < 0.6  # The median has 2.7.
    assert Data((X, COUNTS * 10**9), loss=f.mse_loss).classes == 1


@pytest.mark.parametrize("loss", [f.mse_loss, MAES["plain"], MAES["unsqueezes targets"]])
@pytest.mark.parametrize(("targets", "width"), [(X[:, 0], 3), (X[:, :1], 3), (X, 1), (X, 2)])
def test_a_network_with_other_outputs_than_targets_is_refused(loss, targets, width):
    data = Data((X, targets), loss=loss)
    if loss is MAES["unsqueezes targets"] and targets is X:
        data = Data((X, targets), loss=nn.L1Loss())
    with pytest.raises(InputError, match=rf"shape \[batch, {width}\]"):
        data.loss(noise(3, width), targets[:3])


def test_a_metric_that_broadcasts_in_any_shape_is_refused_by_name():
    crossed = {"gap": lambda out, y: (out.view(-1, 1) - y.view(-1)).abs().mean()}
    with pytest.raises(InputError, match="the metric gap broadcasts"):
        Data((X, X[:, 0]), loss=f.mse_loss, metrics=crossed).metrics["gap"](X[:, :1], X[:, 0])


def pinball(out, y):
    gaps, levels = y[:, None] - out, torch.tensor([0.1, 0.5, 0.9])
    return torch.maximum(levels * gaps, (levels - 1) * gaps).mean()


def pairwise(out, y):
    return f.softplus(-(out - out.T) * (y[:, None] - y[None]).sign()).mean()


def contrastive(out, y):
    return (torch.cdist(out, out) * (2 * (y[:, None] == y[None]) - 1)).mean()


@pytest.mark.parametrize(
    ("loss", "targets", "width"),
    [
        (pinball, X[:, 0], 3),
        (pairwise, X[:, 0], 1),
        (contrastive, LABELS, 8),
        (lambda out, y: (out * (y == 0)[:, None]).square().mean(), LABELS, 8),
        (lambda out, y: f.gaussian_nll_loss(out[:, 0], y, out[:, 1].exp()), X[:, 0], 2),
        (lambda out, y: -(f.one_hot(y, 3) * out.log_softmax(1)).sum(1).mean(), LABELS, 3),
        (lambda out, y: 1 - (out.topk(2).indices == y[:, None]).float().mean(), LABELS, 3),
    ],
)
def test_a_function_that_means_its_shapes_gets_them_as_they_are(loss, targets, width):
    outputs = noise(300, width)
    assert Data((X, targets), loss=loss).loss(outputs, targets) == loss(outputs, targets)


@pytest.mark.parametrize(
    ("loss", "squash"),
    [
        (nn.BCEWithLogitsLoss(), nn.Identity()),
        (nn.BCEWithLogitsLoss(pos_weight=torch.tensor(5.0)), nn.Identity()),
        (lambda out, y: bce(out.squeeze(1), y.float()), nn.Identity()),
        (lambda out, y: bce(out, 0.05 + 0.9 * y), nn.Identity()),
        (lambda out, y: f.binary_cross_entropy(out.sigmoid(), y), nn.Identity()),
        (lambda out, y: (1 - out * (2 * y - 1)).relu().mean(), nn.Identity()),
        (nn.BCELoss(), torch.sigmoid),
        (f.mse_loss, torch.sigmoid),
    ],
)
@pytest.mark.parametrize("targets", [YES, YES.float(), YES[:, None].float(), YES.bool()])
def test_one_logit_or_probability_has_its_accuracy(loss, squash, targets):
    data, logits = Data((X, targets), loss=loss), X[:, :1]
    right = sklearn.accuracy_score(YES, logits[:, 0] > 0)
    assert (data.classes, data.metrics["accuracy"](squash(logits), targets)) == (1, right)
    with pytest.raises(InputError, match=r"shape \[batch, 2\], and the data needs \[batch, 1\]"):
        data.metrics["accuracy"](X[:, :2], targets)


def test_one_logit_picks_the_rate_that_learns():
    data = Data((X, YES), 0.3, loss=nn.BCEWithLogitsLoss(), class_names=["no", "yes"])
    row = best({"lr": tune.choice([1e-6, 0.1])}, Train(data, 8, model=lambda _: nn.Linear(3, 1)))
    assert (row["lr"], row["accuracy"] > 0.9, data.classes) == (0.1, True, 1)


@pytest.mark.parametrize("targets", [SEVERAL, SEVERAL.float()])
def test_several_labels_are_each_right_or_wrong(targets):
    data, logits = Data((X, targets), loss=bce), X + noise(300, 3)
    right = 1 - sklearn.hamming_loss(SEVERAL, logits > 0)
    assert (data.classes, data.metrics["accuracy"](logits, targets)) == (3, pytest.approx(right))


@pytest.mark.parametrize(
    ("targets", "loss"),
    [
        (LABELS[:, None], None),
        (LABELS[:, None], nn.CrossEntropyLoss()),
        (LABELS.float(), nn.CrossEntropyLoss(torch.ones(3))),
        (LABELS, lambda out, y: f.nll_loss(out.log_softmax(1), y)),
        (f.one_hot(LABELS), f.cross_entropy),
        (f.one_hot(LABELS).float(), f.cross_entropy),
        ((50 * (X - X.max(1, True).values)).add(9 * f.one_hot(LABELS)).softmax(1), f.cross_entropy),
    ],
)
def test_labels_of_classes_in_any_form(targets, loss):
    data, scores = Data((X, targets), loss=loss), X + noise(300, 3)
    assert data.classes == 3
    assert data.metrics["accuracy"](scores, targets) == sklearn.accuracy_score(
        LABELS, scores.argmax(1)
    )
    right = sklearn.log_loss(LABELS, scores.softmax(1))
    assert float(data.loss(scores, targets)) == pytest.approx(right, rel=1e-3)
    for measure in data.metrics.values():
        for narrow in (scores[:, :1], scores[:, :2]):
            with pytest.raises(InputError, match=r"the data needs \[batch, 3\]"):
                measure(narrow, targets)


def test_an_own_accuracy_is_not_broadcast_against_a_column_of_labels():
    own = {"own": lambda out, y: (out.argmax(1) == y).float().mean()}
    assert Data((X, LABELS[:, None]), metrics=own).metrics["own"](X, LABELS[:, None]) == 1


def test_floats_of_0_and_1_are_two_classes_and_take_label_smoothing():
    data = Data((X, YES[:, None].float()))
    assert best(mlp(), Train(data, 8, label_smoothing=0.1))["accuracy"] > 0.85
    with pytest.raises(InputError, match=r"For one logit, give Data loss=torch\.nn\.BCEWith"):
        data.loss(X[:, :1], YES)


def test_labels_from_1_keep_their_numbers():
    data = Data((X, LABELS + 1))
    assert (data.classes, data.metrics["accuracy"](f.pad(X, (1, 2), value=-9), LABELS + 1)) == (
        4,
        1,
    )
    with pytest.raises(InputError, match="The labels are 1, 2, 3; number them from 0"):
        data.loss(X, LABELS + 1)
    with pytest.raises(InputError, match="The labels are 1, 2, 3; number them from 0"):
        Data((X, LABELS + 1), class_names=list("abc"))
    shifted = Data((X, LABELS + 1), loss=lambda out, y: f.cross_entropy(out, y - 1))
    assert list(shifted.metrics) == ["loss"]


@pytest.mark.parametrize("ignored", [255, -100, 3, 0])
@pytest.mark.parametrize("form", [lambda y: y, lambda y: y[:, None], lambda y: y.float()])
def test_a_mask_has_its_classes_and_leaves_out_what_the_loss_does(ignored, form):
    masks, scores = MASKS.clone(), IMAGES + noise(*IMAGES.shape)
    masks[:, 0] = ignored
    loss = nn.CrossEntropyLoss(torch.ones(3), ignore_index=ignored)
    data, kept = Data((IMAGES, form(masks)), loss=loss, class_names=list("abc")), masks != ignored
    assert data.classes == Data((IMAGES, form(masks)), loss=loss).classes == 3
    right = sklearn.accuracy_score(masks[kept], scores.argmax(1)[kept])
    assert data.metrics["accuracy"](scores, form(masks)) == right
    assert data.loss(scores, form(masks)) == loss(scores, masks)


def test_a_label_in_the_middle_may_be_ignored():
    data = Data((IDS, IDS % 5), loss=nn.CrossEntropyLoss(ignore_index=2))
    scores = f.one_hot((IDS % 5).masked_fill(IDS % 5 == 2, 0)).movedim(2, 1).float()
    assert (data.classes, data.metrics["accuracy"](scores, IDS % 5)) == (5, 1)


def test_tokens_may_have_their_scores_last():
    data = Data((IDS, IDS % 5), loss=lambda out, y: f.cross_entropy(out.flatten(0, 1), y.flatten()))
    assert (data.classes, data.metrics["accuracy"](f.one_hot(IDS % 5).float(), IDS % 5)) == (5, 1)


@pytest.mark.parametrize(
    ("targets", "loss", "classes"),
    [
        (MASKS, f.cross_entropy, 3),
        (f.one_hot(MASKS).movedim(3, 1), f.cross_entropy, 3),
        (IMAGES[:, 0] > 0, bce, 1),
        (IMAGES[:, :2] > 0, bce, 2),
        (IMAGES[:, 0], f.mse_loss, 1),
        (IMAGES[:, :2], f.mse_loss, 2),
    ],
)
@pytest.mark.slow
def test_a_space_gets_the_channels_of_a_target_for_each_pixel(targets, loss, classes):
    data = Data((IMAGES, targets), loss=loss)
    row = best(pixels(), Train(data, 15, batch=8), minimize="loss")
    assert (data.classes, row["params"]) == (classes, 32 + 9 * classes)
    assert row["loss"] < 0.1 if loss is f.mse_loss else row["accuracy"] > 0.9


@pytest.mark.parametrize(
    ("targets", "loss", "message"),
    [
        (SEVERAL[:60], None, "can mean several tasks, so pass loss="),
        (MASKS, None, "can mean several tasks, so pass loss="),
        (LABELS[:60].float(), None, "are floats"),
        (2 * YES[:60] - 1, None, "include -1"),
        (MASKS.masked_fill(MASKS == 2, 255), f.cross_entropy, r"ignore_index=255"),
        ((MASKS == 2) * 255, f.cross_entropy, r"ignore_index=255"),
        (MASKS - 1, f.cross_entropy, r"ignore_index=-1"),
        (COUNTS[:60] * 1000, None, "more classes than examples. For regression"),
        (MASKS, nn.CrossEntropyLoss, "give a function of outputs and targets"),
    ],
)
def test_what_is_ambiguous_is_refused(targets, loss, message):
    with pytest.raises(InputError, match=message):
        Data((IMAGES, targets), loss=loss)


@pytest.mark.parametrize("split", ["valid", "test"])
def test_a_label_that_train_lacks_is_refused_unless_it_has_a_name(split):
    given = {split: (X + 1, LABELS + 1)}
    with pytest.raises(InputError, match=f"{split} has labels that train lacks: 3"):
        Data((X, LABELS), **given)
    assert Data((X, LABELS), **given, class_names=list("abcd")).classes == 4
    with pytest.raises(InputError, match=rf"{split} has targets of shape \(3,\)"):
        Data((X, LABELS), **{split: (X + 1, SEVERAL)})


@pytest.mark.parametrize(
    ("targets", "loss"), [(YES, bce), (LABELS[:, None], None), (f.one_hot(LABELS), f.cross_entropy)]
)
@pytest.mark.slow
def test_a_race_and_a_sandwich_judge_by_the_task(targets, loss):
    trial = Subnet(
        Data((X, targets), 0.3, loss=loss), weights=Supernet(15, method="sandwich"), race=True
    )
    results = Search(mlp(), trial, maximize="accuracy", strategy=Grid()).run("run", inline=True)
    with torch.no_grad():
        outputs = results.model(results.best)(inputs := trial.data.valid.inputs)
    right = (
        (outputs[:, 0] > 0) == (inputs.sum(1) > 0)
        if loss is bce
        else outputs.argmax(1) == inputs.argmax(1)
    )
    assert results.best["accuracy"] == pytest.approx(float(right.float().mean()))
    assert results.best["accuracy"] > 0.8


def test_masks_cannot_be_raced():
    trial = Subnet(Data((IMAGES, MASKS), loss=f.cross_entropy), weights=Supernet(1), race=True)
    with pytest.raises(InputError, match="one answer for each example"):
        trial.fit(macro(width=1))


@pytest.mark.parametrize(
    ("counts", "scores", "warns"),
    [
        ([32, 28], [46 / 60] * 100, False),  # Guessing gets 46 right once in 6,000 times.
        ([32, 28], [36 / 60], True),
        ([3, 3], [1.0], False),
        ([950, 50], [0.955], True),
        ([100] * 10, [0.115] * 50, True),
        ([100] * 10, [0.15], False),
    ],
)
def test_only_what_guessing_could_score_is_at_chance(counts, scores, warns):
    labels = np.repeat(range(len(counts)), counts)
    data = Data(*((np.arange(len(labels))[:, None] + at, labels) for at in (0, 0.5)))
    assert bool(at_chance(data, [{"accuracy": x} for x in scores], "")) == warns


def test_chance_follows_the_task():
    rare = (X > 1).float()
    for targets, loss, chance in [(rare, bce, 1 - rare.mean()), (YES, bce, YES.float().mean())]:
        data = Data((X, targets), (X + 1, targets), loss=loss)
        (warning,) = at_chance(data, [{"accuracy": 0.5}], "")
        assert f"({max(chance, 1 - chance):.3f})" in warning


@pytest.mark.parametrize("form", [lambda *pair: pair, lambda *pair: list(zip(*pair, strict=True))])
@pytest.mark.slow
def test_token_ids_stay_whole_and_other_whole_numbers_become_floats(form):
    def model(config):
        if config["embeds"]:
            return nn.Sequential(nn.Embedding(20, 4), nn.Flatten(), nn.Linear(20, 2))
        return nn.Linear(5, 2)

    examples = IDS, IDS[:, 0] % 2
    trial = Train(Data(form(*examples), test=form(19 - IDS, 1 - examples[1])), 40, model=model)
    search = Search(
        {"embeds": tune.choice([False, True])}, trial, maximize="accuracy", finish=trial
    )
    results = search.run("run", inline=True)
    assert [row["status"] for row in results.rows] == ["ok", "ok"]
    assert (results.final[0]["embeds"], results.final[0]["test_accuracy"]) == (True, 1)


def test_bytes_go_into_a_convolution():
    data = Data(((IMAGES > 0).byte(), (IMAGES[:, 0] > 0).long()), loss=f.cross_entropy)
    assert best(pixels(), Train(data, 10, batch=8))["accuracy"] == 1


@pytest.mark.slow
def test_token_ids_reach_every_kind_of_trial_and_the_exported_file(cli):
    data = Data((IDS, IDS[:, 0] % 2))
    proxies = Search(tokens(), Proxy(data), maximize="synflow").run("proxy", inline=True)
    assert [(row["status"], row["macs"]) for row in proxies.rows] == [("ok", 40)] * 2
    search = Search(
        tokens(),
        Subnet(data, weights=Supernet(20), finetune=2),
        strategy=Differentiable(data, 2),
        maximize="accuracy",
    )
    assert search.run("differentiable", inline=True).best["accuracy"] > 0.9


@pytest.mark.parametrize("trial", ["Subnet(data, weights=Supernet(20))", "Train(data, 20)"])
@pytest.mark.slow
def test_a_network_of_tokens_is_exported_for_int64(trial, cli, write):
    config = write(f"""
        import torch
        from torch import nn
        from raynas import Search, Stage, space
        from trials import Data, Subnet, Supernet, Train

        @space
        def tokens(choose, classes):
            yield Stage("embedding", nn.Embedding, 20, width := choose("width", [4, 8]))
            yield Stage("flat", nn.Flatten)
            yield Stage("output", nn.Linear, width, classes)

        ids = torch.arange(400)[:, None] % 20
        data = Data((ids, ids[:, 0] % 2))
        search = Search(tokens(), {trial}, maximize="accuracy")
    """)
    assert cli("search", config, "--inline").status == 0
    assert "It takes int64 of shape (N, 1)" in cli("export", "runs/config", "-o", "a.onnx").out
    (scores,) = onnxruntime.InferenceSession("a.onnx").run(None, {"input": np.arange(20)[:, None]})
    assert scores.argmax(1).tolist() == [0, 1] * 10

"""`shrink` with data: the refit, against least squares from numpy and against cuts by magnitude."""

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional

from raynas import InputError, Search
from raynas.networks.divergence import Divergence
from searchspaces import shrink
from searchspaces.shrinking import covariances, elimination, refitting
from searchspaces.shrinking.layer_calls import layer_calls
from searchspaces.shrinking.sensitivity import sensitive_layers
from trials import Data, Subnet

FP32 = ["fp32"]


def regression(model, shape, count=400):
    inputs = torch.randn(count, *shape, generator=torch.Generator().manual_seed(1))
    with torch.no_grad():
        return inputs, Data((inputs, model.eval()(inputs)), loss=nn.MSELoss())


@torch.no_grad()
def error(space, arch, model, inputs):
    wanted = model(inputs)
    return float((space.build(arch).eval()(inputs) - wanted).square().mean() / wanted.var(0).mean())


def halved(space):
    return dict.fromkeys(space.largest, 0.5)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.mark.parametrize("bias", [True, False])
def test_a_cut_layer_gets_the_least_squares_weights(bias, monkeypatch):
    """With one output and a linear last layer, every example has the same weight."""
    monkeypatch.setattr(elimination, "LEAST_RIDGE", 1e-6)
    monkeypatch.setattr(elimination, "RIDGE", 0)
    model = nn.Sequential(nn.Linear(40, 32), nn.ReLU(), nn.Linear(32, 1, bias))
    _, data = regression(model, (40,))
    space = shrink(model, data=data, precisions=FP32)
    network, inputs = space.build(halved(space)).eval(), data.train.inputs
    first, last = (layer for layer in network.modules() if isinstance(layer, nn.Linear))
    with torch.no_grad():
        features = functional.pad(first(inputs).relu(), (0, int(bias)), value=1).double().numpy()
        wanted = np.linalg.lstsq(features, model(inputs).double().numpy())[0][:, 0]
    found = torch.cat([last.weight[0], *([last.bias] if bias else [])]).detach().numpy()
    assert first.out_features == 16
    np.testing.assert_allclose(found, wanted, atol=2e-4)


def with_twins(layer, axis=0):
    """The second half of its channels repeats the first, so half can go at no loss."""
    with torch.no_grad():
        for tensor in layer.parameters():
            half = tensor.narrow(axis if tensor.ndim > 1 else 0, 0, 8)
            tensor.narrow(axis if tensor.ndim > 1 else 0, 8, 8).copy_(half)
    return layer


class Concatenating(nn.Module):
    def __init__(self):
        super().__init__()
        self.one, self.other = (with_twins(nn.Conv2d(3, 16, 3, padding=1)) for _ in range(2))
        self.reader = nn.Conv2d(35, 4, 3)

    def forward(self, x):
        return self.reader(torch.cat([self.one(x).relu(), x, self.other(x).tanh()], 1))


class Product(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.weight = with_twins(nn.Linear(12, 16)), nn.Parameter(torch.randn(16, 3))

    def forward(self, x):
        return self.first(x).relu() @ self.weight


def shifted_norm(channels):
    norm = nn.BatchNorm2d(channels)
    norm.running_mean.normal_()
    return norm


def after_conv(*rest):
    return nn.Sequential(with_twins(nn.Conv2d(3, 16, 3)), nn.ReLU(), *rest)


READERS = {
    "strided": lambda: (after_conv(nn.Conv2d(16, 4, 3, 2, 1)), (3, 9, 9)),
    "batch norm": lambda: (after_conv(nn.Conv2d(16, 4, 3, bias=False), shifted_norm(4)), (3, 8, 8)),
    "transposed": lambda: (after_conv(nn.ConvTranspose2d(16, 4, 2, 2)), (3, 8, 8)),
    "flattened": lambda: (after_conv(nn.Flatten(), nn.Linear(64, 3)), (3, 4, 4)),
    "concatenated": lambda: (Concatenating(), (3, 6, 6)),
    "matrix product": lambda: (Product(), (12,)),
    "frozen": lambda: (after_conv(nn.Conv2d(16, 4, 1)).requires_grad_(False), (3, 6, 6)),
}


@pytest.mark.parametrize("kind", READERS)
def test_channels_that_repeat_others_go_at_almost_no_loss(kind):
    model, shape = READERS[kind]()
    inputs, data = regression(model, shape)
    refitted, plain = shrink(model, data=data, precisions=FP32), shrink(model, shape=shape)
    assert error(refitted, refitted.largest, model, inputs) < 1e-9
    assert error(refitted, halved(refitted), model, inputs) < 0.002
    assert error(plain, halved(plain), model, inputs) > 0.1


@pytest.mark.parametrize(
    "settings",
    [
        {"kernel_size": (3, 2), "stride": (2, 1), "padding": (1, 2)},
        {"kernel_size": 3, "dilation": 2, "padding": "same"},
        {"kernel_size": 3, "padding": 1, "padding_mode": "reflect"},
    ],
)
def test_a_convolution_is_its_rows_times_its_matrix(settings):
    layer, x = nn.Conv2d(3, 5, bias=False, **settings), torch.randn(2, 3, 7, 8)
    (call,) = layer_calls(layer, x)
    wanted = call.as_rows(layer(x))
    found = call.features(torch.arange(len(wanted))) @ call.matrix(layer.weight).T
    torch.testing.assert_close(found, wanted)


def mlp():
    return nn.Sequential(
        nn.Linear(8, 96), nn.ReLU(), nn.Linear(96, 96), nn.ReLU(), nn.Linear(96, 3)
    )


@pytest.mark.parametrize("case", ["few examples", "dead channels", "in parts", "in passes"])
def test_the_refit_stays_sound(case, monkeypatch):
    """On inputs that it has not seen, it does better than the cut by magnitude."""
    model = mlp()
    if case == "dead channels":
        model[0].bias.data[::2], model[2].bias.data[:60] = -100, -100
    if case == "in parts":
        monkeypatch.setattr(covariances, "MOST_FEATURES", 40)
        monkeypatch.setattr(covariances, "MOST_OUTPUTS", 2)
    if case == "in passes":
        monkeypatch.setattr(refitting, "PASS_BYTES", 1)
    _, data = regression(model, (8,), 12 if case == "few examples" else 400)
    refitted, plain = shrink(model, data=data, precisions=FP32), shrink(model, shape=(8,))
    fresh = torch.randn(500, 8)
    errors = [error(space, halved(space), model, fresh) for space in (refitted, plain)]
    assert errors[0] < errors[1] * (0.9 if case == "few examples" else 0.4)


def test_damage_is_the_divergence_of_that_cut_alone():
    model = mlp()
    _, data = regression(model, (8,), 200)
    space, inputs = shrink(model, data=data, precisions=FP32), data.valid.inputs
    for name, damages in space.family.calibration.damage.items():
        with torch.no_grad():
            cut = space.build(space.largest | {name: 0.5})(inputs)
            assert damages[0.5] == pytest.approx(
                functional.mse_loss(cut, model(inputs)).item(), 1e-3
            )
        assert damages[0.25] > damages[0.5] > damages[0.75] > damages[1.0] == 0


def test_divergence_is_torchs_kl_at_a_temperature_of_two():
    own, original = torch.randn(2, 5, 7) * 3
    logs = [functional.log_softmax(x / 2, 1) for x in (own, original)]
    wanted = 4 * functional.kl_div(*logs, reduction="none", log_target=True).sum(1)
    torch.testing.assert_close(Divergence(1)({"logits": own}, {"logits": original}), wanted)


def test_a_layer_with_an_outlier_in_its_input_stays_in_fp32():
    model = nn.Sequential(*(nn.Linear(32, 32) for _ in range(25)))
    for layer in model:
        nn.init.orthogonal_(layer.weight)
    batches = [torch.randn(64, 32)]
    assert sensitive_layers(model, batches, Divergence(None), is_static=False) == []
    model[6].bias.data[0], model[7].weight.data[:, 0] = 300, 0
    assert sensitive_layers(model, batches, Divergence(None), is_static=False) == ["7"]


def test_the_refit_reads_examples_as_long_as_those_that_are_scored():
    def split(lengths):
        return [torch.randint(9, (n,)).tolist() for n in lengths], [
            n % 2 for n in range(len(lengths))
        ]

    data = Data(split([3, 4] * 900 + [20, 21] * 100), split([20, 21] * 50))
    (column,) = data.train.sample(100, like=data.valid).columns
    assert (column.lengths >= 20).sum() > 40  # A tenth of the training examples are so long.


def test_weights_of_another_model_are_refused():
    model = mlp()
    _, data = regression(model, (8,), 50)
    trial = Subnet(data, weights=mlp().state_dict())
    with pytest.raises(InputError, match="Load these weights into the model before shrink"):
        Search(shrink(model, data=data), trial, minimize="loss").run("run", inline=True)


@pytest.mark.parametrize(
    ("precisions", "message"), [(["int8"], "INT8 needs data="), (["fp16"], "not one of fp32, int8")]
)
def test_bad_precisions(precisions, message):
    with pytest.raises(InputError, match=message):
        shrink(mlp(), shape=(8,), precisions=precisions)

import copy
import pickle
from pathlib import Path

import onnx
import onnx.parser
import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torchvision import models

from raynas import InputError, Results
from raynas.networks import export
from searchspaces import network
from searchspaces.onnx_import import onnx_file, onnx_operators

pytestmark = pytest.mark.filterwarnings("ignore")

SHAPE = (3, 16, 16)


class Mixed(nn.Module):
    """Untouched batch norms, tied weights, computed shapes, attention and a rare operator."""

    def __init__(self):
        super().__init__()
        self.first, self.second = nn.BatchNorm2d(3), nn.BatchNorm2d(8)
        self.conv, self.up = nn.Conv2d(3, 8, 3, 2, 1), nn.ConvTranspose2d(8, 8, 2, 2)
        self.encoder = nn.TransformerEncoderLayer(8, 2, 16, 0, batch_first=True)
        self.twice, self.head = nn.Linear(8, 8), nn.Linear(8, 5)

    def forward(self, x):
        x = self.second(F.elu(self.conv(self.first(x))))
        x = models.shufflenetv2.channel_shuffle(x, 2)
        x = F.max_pool2d(self.up(x) + F.interpolate(x, scale_factor=2), 4)
        x = self.encoder(x.flatten(2).transpose(1, 2)).mean(1)
        return self.head(self.twice(self.twice(x).tanh()))


def old_style(module, shape, open_batch=True, path="net.onnx"):
    axes = {"x": {0: "batch"}} if open_batch else None
    x = torch.zeros(1, *shape)
    torch.onnx.export(module, (x,), path, dynamo=False, input_names=["x"], dynamic_axes=axes)
    return Path(path)


def written(text, opsets='"": 20'):
    onnx.save(
        onnx.parser.parse_model(f"<ir_version: 10, opset_import: [{opsets}]>{text}"), "a.onnx"
    )
    return Path("a.onnx")


@pytest.mark.parametrize("exporter", ["old", "new"])
@pytest.mark.slow
def test_a_loaded_file_trains_as_its_module_does_and_exports_again(exporter):
    torch.manual_seed(0)
    original, x = Mixed().eval(), torch.randn(7, *SHAPE)
    if exporter == "new":  # It would leave out a bias of zeros.
        for name, parameter in original.named_parameters():
            parameter.data += 0.1 * torch.randn_like(parameter) * name.endswith("bias")
    path = old_style(original, SHAPE) if exporter == "old" else Path("net.onnx")
    if exporter == "new":  # With its weights in a second file.
        torch.onnx.export(original, (x,), path, dynamic_shapes=({0: "batch"},), verbose=False)
    assert onnx_file.shape_of(path) == SHAPE
    loaded = pickle.loads(pickle.dumps(copy.deepcopy(onnx_file.load(path))))
    for module in (original, loaded):
        optimizer = torch.optim.SGD(module.parameters(), 0.02)
        for _ in range(3):
            optimizer.zero_grad()
            F.cross_entropy(module(x), torch.arange(7) % 5).backward()
            optimizer.step()
    torch.testing.assert_close(loaded(x), original(x), atol=1e-4, rtol=0)
    fresh = onnx_file.load(path)
    assert not torch.allclose(fresh(x), loaded(x), atol=1e-3)
    fresh.load_state_dict(loaded.state_dict())
    torch.testing.assert_close(fresh(x), loaded(x))
    again, _ = export.export(loaded, x, Path("again.onnx" if exporter == "old" else "a.pt2"), {})
    torch.testing.assert_close(again(x[:3]), original(x[:3]), atol=1e-4, rtol=0)


@pytest.mark.parametrize("make", [Mixed, lambda: nn.Sequential(nn.Flatten(), nn.Linear(768, 2))])
def test_a_file_for_one_input_takes_any_batch(make):
    original, x = make().eval(), torch.randn(5, *SHAPE)
    loaded = onnx_file.load(old_style(original, SHAPE, open_batch=False))
    torch.testing.assert_close(loaded(x), original(x), atol=1e-4, rtol=0)


def test_recurrent_layers_several_inputs_and_branches():
    original, x = nn.LSTM(4, 6, batch_first=True), torch.randn(5, 7, 4)
    loaded = onnx_file.load(old_style(original, (7, 4)))
    torch.testing.assert_close(loaded(x)[0], original(x)[0])
    path = written(
        """g (float[N,M] x, bool c) => (float[N,M] y) {
            r = Neg(x)
            y = If(c) <then_branch = t () => (float[N,M] a) { a = Abs(x) },
                       else_branch = e () => (float[N,M] b) { b = Relu(r) }>
        }"""
    )
    assert onnx_file.shape_of(path) is None
    assert onnx_file.load(path)(torch.tensor([[1.0, -2]]), torch.tensor(False)).tolist() == [[0, 2]]


def test_a_search_trains_a_file_and_exports_it(cli, write):
    torch.manual_seed(0)
    layers = nn.Conv2d(1, 8, 3), nn.ReLU(), nn.BatchNorm2d(8), nn.Flatten(), nn.Linear(288, 10)
    old_style(nn.Sequential(*layers).eval(), (1, 8, 8), open_batch=False)
    config = """
        from ray import tune
        from raynas import Search
        from searchspaces import network
        from trials import Train, digits

        trial = Train(digits(), 3, model=lambda config: network("net.onnx"))
        search = Search({"lr": tune.choice([0.05])}, trial, maximize="accuracy")
    """
    assert cli("search", write(config), "--inline").status == 0
    assert Results.load("runs/config").best["accuracy"] > 0.9
    assert cli("export", "runs/config", "-o", "trained.pt").status == 0
    assert f"{6 * 6 * 8 * 9 + 2880:,}" in cli("stats", "runs/config").out


def test_files_that_cannot_be_loaded_are_explained(monkeypatch):
    whole = old_style(nn.Sequential(nn.Linear(4, 4), nn.Tanh()), (4,)).read_bytes()
    Path("cut.onnx").write_bytes(whole[: len(whole) // 2])
    with pytest.raises(InputError, match=r"cut\.onnx is cut short"):
        network("cut.onnx")
    graph = "g (float[N,4] x) => (float[N,4] y) { y = %s(x) }"
    with pytest.raises(InputError, match=r"operators that torch lacks: acme\.Relu"):
        network(written(graph % "acme.Relu", '"": 20, "acme": 1'))
    with pytest.raises(InputError, match=r"Magic node .* no counterpart"):
        network(written(graph % "Magic"))
    monkeypatch.setitem(onnx_operators._PLAIN, "Tanh", torch.sin)
    with pytest.raises(InputError, match="differ from ONNX Runtime's"):
        network("net.onnx")

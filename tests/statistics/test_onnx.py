from pathlib import Path

import numpy as np
import onnx
import onnx.parser
import pytest
import torch
from onnxruntime import quantization
from torch import nn
from torchvision import models

from raynas import InputError, stats

pytestmark = pytest.mark.filterwarnings("ignore")


def exported(network, *shape, path="net.onnx", axes=None):
    settings = {"input_names": ["x"], "dynamic_axes": {"x": axes or {0: "batch"}}}
    torch.onnx.export(network.eval(), (torch.zeros(2, *shape),), path, dynamo=False, **settings)
    return path


def written(text, domains=""):
    header = f'<ir_version: 10, opset_import: ["": 23{domains}]>'
    onnx.save(onnx.parser.parse_model(header + text), "net.onnx")
    return "net.onnx"


def small():
    layers = nn.Conv2d(3, 8, 3, padding=1), nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten()
    return nn.Sequential(*layers, nn.Linear(8, 5))


SMALL = {"params": 224 + 45, "macs": 221_184 + 40}


def totals(found):
    assert not found.uncounted
    return {"params": found.params, "macs": found.macs}


def test_mobilenet_v2_has_its_published_macs_as_a_module_and_as_a_file():
    assert totals(stats("mobilenet_v2")) == {"params": 3_504_872, "macs": 300_774_272}
    assert totals(stats(exported(models.mobilenet_v2(), 3, 224, 224)))["macs"] == 300_774_272


@pytest.mark.parametrize(
    ("make", "shape"),
    [
        (lambda: models.VisionTransformer(32, 8, 1, 2, 16, 32), (3, 32, 32)),
        (lambda: nn.LSTM(4, 6, 2, batch_first=True, bidirectional=True), (7, 4)),
        (lambda: nn.ConvTranspose2d(4, 6, 3, 2, groups=2), (4, 5, 5)),
    ],
)
def test_a_file_has_the_macs_of_its_module(make, shape):
    assert totals(stats(exported(make(), *shape)))["macs"] == stats(make(), shape).macs


def test_open_sizes_take_a_shape():
    path = exported(small(), 3, 8, 8, axes={0: "n", 2: "height", 3: "width"})
    assert totals(stats(path, (3, 32, 32))) == SMALL
    with pytest.raises(InputError, match=r"open: \[n, 3, height, width\].*--shape"):
        stats(path)
    with pytest.raises(InputError, match="does not fit"):
        stats(path, (1, 32, 32))
    with pytest.raises(
        InputError, match=r"Conv node .* cannot take inputs of shape \[1, 3, 2, 2\]"
    ):
        stats(exported(nn.Conv2d(3, 1, 5), 3, 8, 8, axes={0: "n", 2: "h", 3: "w"}), (3, 2, 2))


def test_a_fixed_batch_is_counted_for_one_input():
    torch.onnx.export(small(), (torch.zeros(4, 3, 32, 32),), "net.onnx", dynamo=False)
    assert totals(stats("net.onnx")) == SMALL


def test_external_data_and_real_inputs(capsys):
    network, images = small(), np.random.default_rng(0).random((3, 3, 32, 32))
    Path("sub").mkdir()
    model = onnx.load(exported(network, 3, 32, 32))
    onnx.save(model, "sub/net.onnx", save_as_external_data=True, location="w", size_threshold=0)
    ours, theirs = stats("sub/net.onnx", inputs=images), stats(network, inputs=images)
    for table in ("parameters", "activations"):
        for row, other in zip(getattr(ours, table), getattr(theirs, table), strict=True):
            assert (row["mean"], row["std"]) == pytest.approx((other["mean"], other["std"]), 1e-3)
    Path("sub/w").write_bytes(Path("sub/w").read_bytes()[:100])
    with pytest.raises(InputError, match="cannot be read"):
        stats("sub/net.onnx")
    Path("sub/w").unlink()
    assert totals(stats("sub/net.onnx")) == SMALL
    assert "sub/w is missing" in capsys.readouterr().err


@pytest.mark.parametrize("form", ["dynamic", "QDQ", "QOperator"])
def test_a_quantised_file_has_the_same_counts_in_fewer_bytes(form):
    class Reader(quantization.CalibrationDataReader):
        left = iter([{"x": np.random.default_rng(0).random((1, 3, 32, 32), np.float32)}])

        def get_next(self):
            return next(self.left, None)

    path = exported(small(), 3, 32, 32)
    if form == "dynamic":
        quantization.quantize_dynamic(path, "q.onnx", weight_type=quantization.QuantType.QUInt8)
    else:
        quantization.quantize_static(path, "q.onnx", Reader(), quantization.QuantFormat[form])
    found = stats("q.onnx")
    assert totals(found) == SMALL
    assert found.as_dict()["param_bytes"] == 216 + 40 + 4 * 13


def test_several_inputs_local_functions_einsum_and_attention():
    path = written(
        """g (float[N,2,5,8] q, float[N,2,7,8] k) => (float[N,2,5,5] y) {
            a = Attention(q, k, k)
            b = Einsum<equation="bhid,bhjd->bhij">(a, q)
            y = mine.Square(b)
        }
        <domain: "mine", opset_import: ["": 23]> Square (x) => (y) { y = MatMul(x, x) }""",
        ', "mine": 1',
    )
    assert [row["macs"] for row in stats(path).operations] == [2 * 2 * 5 * 7 * 8, 400, 250]
    inputs = {"k": np.ones((3, 2, 7, 8)), "q": np.ones((3, 2, 5, 8))}
    assert stats(path, inputs=inputs).activations[-1]["mean"] == pytest.approx(5 * 64)
    with pytest.raises(InputError, match="takes q, k, but the input has k"):
        stats(path, inputs={"k": inputs["k"]})


def test_unknown_operators_and_what_they_hide_are_listed():
    path = written(
        """g (float[N,4,4] x, bool c) => (float[N,4,4] z, float[N,4,4] w) {
            y = acme.MaxPool(x)
            z = MatMul(y, x)
            w = If(c) <then_branch = t () => (float[N,4,4] a) { a = MatMul(x, x) },
                       else_branch = e () => (float[N,4,4] b) { b = Relu(x) }>
        }""",
        ', "acme": 1',
    )
    hidden = {"MatMul of unknown shape": 1, "If around MatMul": 1}
    assert stats(path).uncounted == {"acme.MaxPool": 1} | hidden
    found = stats(path, counts={"acme.MaxPool": lambda inputs, outputs: inputs[0][-1]})
    assert (found.macs, found.uncounted) == (4, hidden)


def test_a_file_cut_anywhere_is_refused():
    whole = Path(exported(nn.Linear(2, 2), 2)).read_bytes()
    for length in range(len(whole)):
        Path("cut.onnx").write_bytes(whole[:length])
        with pytest.raises(InputError, match=r"cut\.onnx is cut short, or is not an ONNX file"):
            stats("cut.onnx")

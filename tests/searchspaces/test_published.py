"""Counts made on the authors' own code, and their text forms."""

import onnxruntime
import pytest
import torch

from raynas import InputError, Stage
from raynas.networks.batch import InputSpec
from raynas.spaces.counting import Counter
from searchspaces import (
    fairnas,
    mobilenetv2,
    mobilenetv2_blocks,
    nasbench201,
    nats_size,
    network,
    spos,
)
from searchspaces.named import SHAPES, shape_of

STANDARD = [4, 4, 5, 1, 0, 4, 4, 2, 0, 4, 4, 3, 0, 4, 5, 2, 0, 4, 7, 2, 0, 4, 9, 0, 0]


def counts(name, shape=None):
    stage = Stage("whole", lambda: network(name, shape=shape))
    return Counter(InputSpec.single(shape or shape_of(name))).count([stage])


@pytest.mark.parametrize(
    ("name", "shape", "params", "macs"),
    [
        ("DARTS_V1", None, 3_169_414, 500_987_520),
        ("DARTS_V2", None, 3_349_342, 528_359_040),
        ("DARTS_V2", (3, 224, 224), 4_718_752, 529_911_552),
        ("SPOS", None, 3_558_464, 322_918_720),
        ("FairNAS_C", None, 4_397_864, 321_024_992),
        ("mobilenet_v2", None, 3_504_872, 300_774_272),
        ("ofa_398", None, 8_386_544, 389_487_856),
    ],
)
@pytest.mark.slow
def test_exact_counts(name, shape, params, macs):
    assert counts(name, shape) == {"params": params, "macs": macs}


@pytest.mark.parametrize(
    ("name", "millions"),
    [("FairNAS_A", 388), ("FairNAS_B", 345), ("ofa_482", 482), ("ofa_595", 595)],
)
@pytest.mark.slow
def test_macs_as_the_papers_round_them(name, millions):
    assert counts(name)["macs"] / 1e6 == pytest.approx(millions, abs=0.99)


@pytest.mark.parametrize("name", SHAPES)
@pytest.mark.slow
def test_every_named_network_takes_another_shape_and_classes(name):
    built = network(name.lower().replace("_", "-"), shape=(1, 18, 21), classes=7)
    assert built(torch.randn(2, 1, 18, 21)).shape == (2, 7)


def test_nats_size_has_the_official_parameters():
    official = {"8:8:8:8:8": 11_714, "8:8:8:16:32": 49_202, "8:8:40:32:40": 144_834}
    space = nats_size()
    assert {arch: space.cost(arch)["params"] for arch in official} == official
    assert space.size == 32_768


def test_tokens_as_logs_print_them():
    space = mobilenetv2()
    assert space.cost(STANDARD)["macs"] == 313_619_328
    numpys = "[" + ", ".join(f"np.int64({token})" for token in STANDARD) + "]"
    for text in (numpys, f"array({STANDARD})", str(STANDARD).replace(",", "\n"), tuple(STANDARD)):
        assert space.format(text) == str(STANDARD)
    with pytest.raises(InputError, match="has 24, not 25 tokens: stage6_kernel is the first"):
        space.parse(str(STANDARD[:-1]))
    message = r"stage1_expansion: 5 is not one of 0, .*4 \(position 1, counted from 0\)"
    with pytest.raises(InputError, match=message):
        space.parse(str([4, 5, *STANDARD[2:]]))


def test_a_mask_gives_the_blocks_and_their_strides():
    space = mobilenetv2_blocks(mask=[1, 0]).only(block0_width=[8], block1_width=[8])
    built = space.build([0, 2, 0, 0, 5, 2, 1, 1])
    assert built[:-1](torch.zeros(2, 3, 32, 32)).shape == (2, 1280, 8, 8)
    with pytest.raises(InputError, match="has 9, not 8 tokens: the last is for block1_kernel"):
        space.parse("0 2 0 0 5 2 1 1 0")
    with pytest.raises(InputError, match="mask"):
        mobilenetv2_blocks(mask=[2]).parse("0 0 0 0")


@pytest.mark.parametrize(
    ("space", "text", "message"),
    [
        (spos, "2101202020230000323", "has 19, not 20 digits"),
        (spos, "41012020202300003233", "layer0: 4 is not one of 0, 1, 2, 3"),
        (fairnas, "e3k3 " * 18 + "e4k3", "layer18: e4k3 is not one of e3k3, e3k5"),
        (nats_size, "8:8:12:8:8", "width2: 12 is not one of 8, 16"),
        (nats_size, "__import__('os').remove('x')", "not 5 widths"),
    ],
)
def test_bad_text_names_its_position(space, text, message):
    with pytest.raises(InputError, match=message):
        space().parse(text)


def test_a_cell_of_nas_bench_201_as_a_tuple():
    assert nasbench201(cells=1).format("(4, 2, 1, 2, 1, 1)") == (
        "|avg_pool_3x3~0|+|nor_conv_1x1~0|skip_connect~1|+"
        "|nor_conv_1x1~0|skip_connect~1|skip_connect~2|"
    )


@pytest.mark.slow
def test_a_named_network_is_exported_with_no_run(cli):
    assert cli("export", "resnet44", "--classes", 3, "--shape", "1x8x8", "-o", "a.pt2").status == 0
    assert torch.export.load("a.pt2").module()(torch.zeros(4, 1, 8, 8)).shape == (4, 3)
    done = cli("export", "macro", "--arch", "00000000", "-o", "b.onnx")
    assert "untrained" in done.out
    session = onnxruntime.InferenceSession("b.onnx")
    assert session.run(None, {"input": torch.zeros(3, 3, 32, 32).numpy()})[0].shape == (3, 10)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["FairNAS_D"], "Did you mean 'FairNAS_"),
        (["darts"], "name one of its networks with --arch"),
        (["FairNAS_C", "--shape", "3,8,8"], "8x8 is too small"),
        (["alexnet", "--shape", "3,8,8"], "cannot take an input of shape (3, 8, 8)"),
        (["FairNAS_C", "--shape", "3,0"], "is not one input's sizes"),
        (["FairNAS_C", "--at-most", "macs=1"], "are for a run"),
    ],
)
def test_exporting_a_name_explains_what_is_wrong(cli, arguments, message):
    done = cli("export", *arguments, "-o", "net.onnx")
    assert (done.status, message in done.err) == (2, True), done.err

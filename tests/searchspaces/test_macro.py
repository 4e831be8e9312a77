import json

import pytest
import torch

from raynas import InputError
from searchspaces import macro


def test_counts_equal_every_row_of_the_published_table(tables):
    table = json.loads((tables / "nas-bench-macro_cifar10.json").read_text())
    space = macro()
    assert sorted(table) == [candidate.arch for candidate in space.everything()]
    for arch, row in table.items():
        assert space.cost(arch) == {"macs": row["flops"], "params": row["params"]}, arch


def test_shape_classes_and_width_can_change():
    network = macro(shape=(1, 28, 28), classes=7, width=8).build("01201212")
    assert network(torch.zeros(2, 1, 28, 28)).shape == (2, 7)


def test_text_form():
    space = macro()
    assert space.format(space.parse(" [0, 0, 1, 2, 0, 0, 0, 2]\n")) == "00120002"
    with pytest.raises(InputError, match=r"has 6, not 8 digits.*layer6 is the first"):
        space.parse("120002")
    with pytest.raises(InputError, match="layer3: 3 is not one of 0, 1, 2"):
        space.parse("00030000")

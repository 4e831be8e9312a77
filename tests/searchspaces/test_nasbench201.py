import csv

import pytest
import torch

from raynas import InputError
from searchspaces import nasbench201

FIRST = "|avg_pool_3x3~0|+|nor_conv_1x1~0|skip_connect~1|+"
FIRST += "|nor_conv_1x1~0|skip_connect~1|skip_connect~2|"


@pytest.mark.slow
def test_counts_and_text_forms_equal_every_row_of_the_published_table(tables):
    space = nasbench201()
    with (tables / "nasbench201.csv").open() as file:
        rows = list(csv.DictReader(file))
    assert len(rows) == space.size == 15_625
    for row in rows:
        assert space.format(row["arch"]) == row["arch"]
        assert space.cost(row["arch"]) == {"macs": int(row["macs"]), "params": int(row["params"])}


def test_a_cell_sums_its_edges_at_each_node():
    network = nasbench201(cells=1).build(FIRST).eval()
    cell, x = network[1:7], torch.randn(2, 16, 8, 8)
    one = torch.nn.functional.avg_pool2d(x, 3, 1, 1, count_include_pad=False)
    two = cell[1].op(x) + one
    assert torch.allclose(cell(x), cell[3].op(x) + one + two, atol=1e-6)


def test_it_takes_odd_sizes():
    network = nasbench201(shape=(1, 7, 7), classes=3, width=4, cells=1).build(FIRST)
    assert network(torch.zeros(2, 1, 7, 7)).shape == (2, 3)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (FIRST[:30], "not six edges"),
        (FIRST.replace("avg", "max"), "edge01: max_pool_3x3 is not one of none, skip_connect"),
        (FIRST.replace("~2", "~3"), "edge23: skip_connect~3 must end in ~2"),
    ],
)
def test_bad_text_names_its_edge(text, message):
    with pytest.raises(InputError, match=message):
        nasbench201().parse(text)

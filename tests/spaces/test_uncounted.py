import pytest
import torch
from torch import nn

from raynas import InputError, Search, Stage, space


class Fourier(nn.Module):
    def forward(self, x):
        return torch.fft.fft2(x.to(torch.cfloat)).real


class Counted(Fourier):
    def count_macs(self, input_shapes, output_shapes):
        return 7


@space
def mixers(choose, layer, shape=(4, 4)):
    yield Stage("mix", layer if choose("mix", ["none", "fourier"]) == "fourier" else nn.Identity)


def run(layer, out, **goal):
    search = Search(mixers(layer=layer), lambda _: {"loss": 0}, **goal)
    return search.run(out, inline=True).rows


@pytest.mark.parametrize(
    "goal", [{"minimize": ["loss", "macs"]}, {"minimize": "loss", "at_most": {"macs": 10}}]
)
@pytest.mark.slow
def test_macs_that_leave_an_operation_out_neither_rank_nor_limit(goal):
    with pytest.raises(InputError, match="cannot count the operation fft_c2c"):
        run(Fourier, "refused", **goal)
    assert sorted(row["macs"] for row in run(Counted, "counted", **goal)) == [0, 7]
    assert len(run(Fourier, "unused", minimize="loss")) == 2

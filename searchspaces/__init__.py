"""Published families of networks."""

from searchspaces.darts_cells.families import darts, darts_widths
from searchspaces.fair_nas import fairnas
from searchspaces.mobilenet_v2 import mobilenetv2, mobilenetv2_blocks
from searchspaces.named import network
from searchspaces.nas_bench_201 import nasbench201
from searchspaces.nas_bench_macro import macro
from searchspaces.nats_bench_size import nats_size
from searchspaces.once_for_all.checkpoint import ofa_weights
from searchspaces.once_for_all.family import ofa
from searchspaces.shrinking.space import shrink
from searchspaces.single_path import spos
from searchspaces.transformer import transformer

__all__ = [
    "darts",
    "darts_widths",
    "fairnas",
    "macro",
    "mobilenetv2",
    "mobilenetv2_blocks",
    "nasbench201",
    "nats_size",
    "network",
    "ofa",
    "ofa_weights",
    "shrink",
    "spos",
    "transformer",
]

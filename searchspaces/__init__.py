"""Published families of networks."""

from searchspaces.nas_bench_201 import nasbench201
from searchspaces.nas_bench_macro import macro
from searchspaces.shrinking.space import shrink

__all__ = ["macro", "nasbench201", "shrink"]

"""Published families of networks."""

from searchspaces.nas_bench_201 import nasbench201
from searchspaces.nas_bench_macro import macro

__all__ = ["macro", "nasbench201"]

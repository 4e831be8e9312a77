"""Accuracy against MACs on Fashion-MNIST, among the 6,561 networks of a narrow NAS-Bench-Macro."""

from raynas import NSGA2, Search
from searchspaces import macro
from trials import Subnet, Supernet, fashion_mnist

search = Search(
    space=macro(width=8),
    trial=Subnet(fashion_mnist(), weights=Supernet(epochs=3), calibrate=2000),
    strategy=NSGA2(population=32),
    maximize="accuracy",
    minimize="macs",
    at_most={"params": 150_000},
    samples=200,
)

"""Search a narrow NAS-Bench-Macro on Fashion-MNIST, then train three finalists and test them."""

from raynas import NSGA2, Search
from searchspaces import macro
from trials import Subnet, Supernet, Train, fashion_mnist

data = fashion_mnist()

search = Search(
    space=macro(width=8),
    trial=Subnet(data, weights=Supernet(epochs=3), calibrate=2000),
    strategy=NSGA2(population=32),
    maximize="accuracy",
    minimize="macs",
    at_most={"params": 150_000},
    samples=200,
    finish=Train(data, epochs=6, inherit=True, lr=0.05, warmup=0.2, label_smoothing=0.1),
    finalists=3,
    require={"test_accuracy": 0.91},
)

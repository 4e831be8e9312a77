from torch import nn

from raynas import Grid, Latency, Search, Stage, space
from trials import Subnet, Supernet, digits


def hidden(width):
    return nn.Sequential(nn.Flatten(), nn.Linear(64, width), nn.ReLU())


@space
def mlp(choose, shape, classes):
    width = choose("width", [8, 16, 32, 64])
    yield Stage("hidden", hidden, width)
    yield Stage("head", nn.Linear, width, classes)


search = Search(
    space=mlp(),
    trial=Subnet(digits(), weights=Supernet(epochs=6)),
    strategy=Grid(),
    costs={"latency_ms": Latency()},
    maximize="accuracy",
    minimize="latency_ms",
    samples=3,
)

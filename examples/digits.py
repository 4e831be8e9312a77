"""A whole search in about a minute: small convolutional networks on scikit-learn's digits."""

from torch import nn

from raynas import NSGA2, Search, Stage, space
from trials import Subnet, Supernet, digits


def conv(w_in, w_out, kernel, stride):
    return nn.Sequential(
        nn.Conv2d(w_in, w_out, kernel, stride, padding=kernel // 2, bias=False),
        nn.BatchNorm2d(w_out),
        nn.ReLU(),
    )


def head(w_in, classes):
    return nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(w_in, classes))


@space
def convnet(choose, shape, classes):
    w_in = shape[0]
    for i in range(choose("depth", [2, 3, 4])):
        w_out = choose(f"w{i}", [2, 4, 8, 16] if i == 0 else [4, 8, 16, 32])
        yield Stage(f"conv{i}", conv, w_in, w_out, kernel=3, stride=2 if i == 1 else 1)
        w_in = w_out
    # Each depth has a head of its own, because the features that reach it differ.
    yield Stage(f"head{i}", head, w_in, classes)


search = Search(
    space=convnet(),
    trial=Subnet(digits(), weights=Supernet(epochs=100), calibrate=500),
    strategy=NSGA2(population=20),
    maximize="accuracy",
    minimize="macs",
    samples=120,
)

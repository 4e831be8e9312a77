from ray import tune
from torch import nn

from raynas import ASHA, Search, Stage, space
from trials import Train, digits


@space
def mlp(choose, shape, classes):
    width = choose("width", [4, 8, 16])
    yield Stage("flatten", nn.Flatten)
    yield Stage("hidden", nn.Linear, 64, width)
    yield Stage("relu", lambda: nn.ReLU())
    yield Stage("head", nn.Linear, width, classes)


search = Search(
    space=mlp() | {"lr": tune.loguniform(1e-3, 0.3)},
    trial=Train(digits(), epochs=4),
    scheduler=ASHA(steps=4, factor=2),
    maximize="accuracy",
    minimize="params",
    samples=8,
)

"""The hyper-parameters of a fixed model, which PBT changes as it trains."""

from ray import tune
from torch import nn

from raynas import PBT, Search
from trials import Train, fashion_mnist


def model(config):
    return nn.Sequential(
        nn.Flatten(),
        nn.Linear(784, 128),
        nn.ReLU(),
        nn.Dropout(config["dropout"]),
        nn.Linear(128, 10),
    )


search = Search(
    space={"lr": tune.loguniform(1e-4, 0.1), "dropout": tune.uniform(0, 0.5)},
    trial=Train(fashion_mnist(), epochs=12, model=model, batch=256, schedule="cosine"),
    scheduler=PBT(population=8, steps=12),
    maximize="accuracy",
)

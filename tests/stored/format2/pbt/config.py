from ray import tune
from torch import nn

from raynas import PBT, Search
from trials import Train, digits

search = Search(
    space={"lr": tune.loguniform(1e-3, 0.3)},
    trial=Train(
        digits(), epochs=4, model=lambda config: nn.Sequential(nn.Flatten(), nn.Linear(64, 10))
    ),
    scheduler=PBT(population=4, steps=4),
    maximize="accuracy",
)

from torch import nn

from raynas import Random, Search
from searchspaces import shrink
from trials import Subnet, Supernet, digits

model = nn.Sequential(
    nn.Conv2d(1, 16, 3),
    nn.BatchNorm2d(16),
    nn.ReLU(),
    nn.Conv2d(16, 16, 3, 2),
    nn.ReLU(),
    nn.Flatten(),
    nn.Linear(64, 10),
)
search = Search(
    space=shrink(model, shape=(1, 8, 8), multiple=4),
    trial=Subnet(digits(), weights=Supernet(epochs=6, lr=0.01), calibrate=200),
    strategy=Random(),
    maximize="accuracy",
    minimize="macs",
    samples=6,
)

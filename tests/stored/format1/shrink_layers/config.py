import torch
from torch import nn

from raynas import Random, Search
from searchspaces import shrink
from trials import Subnet, Supernet, digits


class Net(nn.Module):
    """Its concatenated channels and its heads did not shrink in format 1."""

    def __init__(self):
        super().__init__()
        self.left, self.right = nn.Conv2d(1, 8, 4, 2), nn.Conv2d(1, 8, 4, 2)
        self.layer = nn.TransformerEncoderLayer(16, 2, 32, 0.0, batch_first=True)
        self.head = nn.Linear(9 * 16, 10)

    def forward(self, x):
        x = torch.cat([self.left(x), self.right(x).relu()], 1)
        return self.head(self.layer(x.flatten(2).transpose(1, 2)).flatten(1))


torch.manual_seed(0)
space = shrink(Net(), shape=(1, 8, 8), multiple=4)
search = Search(
    space=space,
    trial=Subnet(digits(), weights=Supernet(epochs=4, start=space.weights, lr=0.01)),
    strategy=Random(),
    maximize="accuracy",
    minimize="macs",
    samples=4,
)

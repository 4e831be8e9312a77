"""Deep500's recipe for ResNet-44 (He et al., 2016) on CIFAR-10. It needs a GPU."""

from torch import nn
from torchvision.models.resnet import BasicBlock

from raynas import Search
from trials import Train, cifar10


def resnet44(config):
    layers, w_in = [nn.Conv2d(3, 16, 3, padding=1, bias=False), nn.BatchNorm2d(16), nn.ReLU()], 16
    for w_out in [16] * 7 + [32] * 7 + [64] * 7:
        stride, shortcut = w_out // w_in, None
        if stride == 2:
            shortcut = nn.Sequential(
                nn.Conv2d(w_in, w_out, 1, 2, bias=False), nn.BatchNorm2d(w_out)
            )
        layers.append(BasicBlock(w_in, w_out, stride, shortcut))
        w_in = w_out
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(64, 10))


search = Search(
    space={},
    trial=Train(
        cifar10(cutout=16, valid=0.01),  # The recipe trains on all 50,000 images.
        epochs=90,
        model=resnet44,
        batch=64,
        lr=0.1,
        weight_decay=1e-4,
        milestones=[81],
    ),
    maximize="accuracy",
    require={"test_accuracy": 0.93},
)

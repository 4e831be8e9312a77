"""Deep500's recipe for ResNet-50 on ImageNet, with train/ and val/ in $IMAGENET. It needs a GPU."""

import os

from torchvision.models import resnet50

from raynas import Search
from trials import Train, imagenet

search = Search(
    space={},
    trial=Train(
        imagenet(os.environ.get("IMAGENET", "imagenet"), size=224),
        epochs=90,
        model=lambda config: resnet50(),
        batch=128,
        lr=0.1,
        weight_decay=1e-4,
        milestones=[30, 60, 80],
        mixed_precision=True,
    ),
    maximize="accuracy",
    require={"accuracy": 0.75},
)

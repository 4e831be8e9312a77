"""The usual recipe for mobile networks on ImageNet, in the folder $IMAGENET. It needs GPUs."""

import os

from raynas import Search
from searchspaces import network
from trials import Train, imagenet

search = Search(
    space={},
    trial=Train(
        imagenet(os.environ.get("IMAGENET", "imagenet"), size=224),
        epochs=150,
        model=lambda config: network("FairNAS_C"),
        batch=256,
        lr=0.05,
        weight_decay=4e-5,
        label_smoothing=0.1,
        ema=0.9999,
        mixed_precision=True,
    ),
    maximize="accuracy",
)

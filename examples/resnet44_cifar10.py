"""Deep500's recipe for ResNet-44 (He et al., 2016) on CIFAR-10. It needs a GPU."""

from raynas import Search
from searchspaces import network
from trials import Train, cifar10

search = Search(
    space={},
    trial=Train(
        cifar10(cutout=16, valid=0.01),  # The recipe trains on all 50,000 images.
        epochs=90,
        model=lambda config: network("ResNet-44"),
        batch=64,
        lr=0.1,
        weight_decay=1e-4,
        milestones=[81],
    ),
    maximize="accuracy",
    require={"test_accuracy": 0.93},
)

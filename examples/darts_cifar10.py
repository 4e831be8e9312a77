"""The recipe that retrains a DARTS genotype on CIFAR-10 (Liu et al., 2019). It needs a GPU."""

from raynas import Search
from searchspaces import network
from trials import Train, cifar10

search = Search(
    space={},
    trial=Train(
        cifar10(cutout=16, valid=0.01),  # The recipe trains on all 50,000 images.
        epochs=600,
        model=lambda config: network("DARTS_V2"),  # Or the text of your own genotype.
        batch=96,
        lr=0.025,
        weight_decay=3e-4,
        clip=5,
        auxiliary=0.4,
        drop_path=0.2,
    ),
    maximize="accuracy",
)

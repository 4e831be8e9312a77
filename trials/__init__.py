"""What a candidate goes through: data, super-net training and scoring."""

from trials.data.data import Data
from trials.data.datasets import (
    cifar10,
    cifar100,
    digits,
    fashion_mnist,
    image_folder,
    imagenet,
    mnist,
)
from trials.data.texts import texts
from trials.differentiable.strategy import Differentiable
from trials.fine_tuning import fine_tuned
from trials.lookup import Lookup
from trials.proxy import Proxy
from trials.subnet import Subnet
from trials.supernet.supernet import Supernet
from trials.train import Train

__all__ = [
    "Data",
    "Differentiable",
    "Lookup",
    "Proxy",
    "Subnet",
    "Supernet",
    "Train",
    "cifar10",
    "cifar100",
    "digits",
    "fashion_mnist",
    "fine_tuned",
    "image_folder",
    "imagenet",
    "mnist",
    "texts",
]

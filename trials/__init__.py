"""What a candidate goes through: data, super-net training and scoring."""

from trials.data import Data
from trials.datasets import cifar10, cifar100, digits, fashion_mnist, image_folder, imagenet, mnist
from trials.lookup import Lookup
from trials.subnet import Subnet
from trials.supernet import Supernet
from trials.train import Train

__all__ = [
    "Data",
    "Lookup",
    "Subnet",
    "Supernet",
    "Train",
    "cifar10",
    "cifar100",
    "digits",
    "fashion_mnist",
    "image_folder",
    "imagenet",
    "mnist",
]

"""What a candidate goes through: data, super-net training and scoring."""

from trials.data import Data
from trials.datasets import digits, fashion_mnist
from trials.lookup import Lookup
from trials.subnet import Subnet
from trials.supernet import Supernet

__all__ = ["Data", "Lookup", "Subnet", "Supernet", "digits", "fashion_mnist"]

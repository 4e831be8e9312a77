# The public names, for type checkers. At run time `__init__.py` loads each on first use.
from trials.data.data import Data as Data
from trials.data.datasets import cifar10 as cifar10
from trials.data.datasets import cifar100 as cifar100
from trials.data.datasets import digits as digits
from trials.data.datasets import fashion_mnist as fashion_mnist
from trials.data.datasets import image_folder as image_folder
from trials.data.datasets import imagenet as imagenet
from trials.data.datasets import mnist as mnist
from trials.data.texts import texts as texts
from trials.differentiable.strategy import Differentiable as Differentiable
from trials.fine_tuning import fine_tuned as fine_tuned
from trials.lookup import Lookup as Lookup
from trials.programs.command import Command as Command
from trials.proxy import Proxy as Proxy
from trials.subnet import Subnet as Subnet
from trials.supernet.supernet import Supernet as Supernet
from trials.train import Train as Train

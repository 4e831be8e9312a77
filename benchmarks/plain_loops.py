"""What `Subnet` is measured against. Each gives the accuracy of one network of a super-net."""

import torch
from torch.optim.swa_utils import update_bn
from torch.utils.data import DataLoader, Dataset

from raynas.spaces.tensors import load_slices

BATCHES = (10, 25, 50, 100, 250, 1000)


def whole(split, device):
    inputs, targets = next(split.in_order(len(split), device))
    return torch.empty(inputs.shape, device=device).copy_(inputs), targets


class PlainLoop:
    """Normalised images in memory, in torch's default layout."""

    batch = 100

    def __init__(self, scorer):
        self.scorer = scorer
        self.calibration = whole(scorer.calibration, scorer.device)[0]
        self.inputs, self.targets = whole(scorer.valid, scorer.device)

    def network(self, candidate):
        network = self.scorer.space.build(candidate.config).to(self.scorer.device)
        load_slices(network, self.scorer.weights)
        return network

    @torch.no_grad()
    def __call__(self, candidate):
        network = self.network(candidate)
        update_bn(self.calibration.split(100), network)
        return self.validate(network.eval())

    @torch.no_grad()
    def validate(self, network):
        guesses = torch.cat([network(x).argmax(1) for x in self.inputs.split(self.batch)])
        return (guesses == self.targets).double().mean().item()


class _Images(Dataset):
    def __init__(self, split):
        from torchvision import transforms

        self.split, self.to_image = split, transforms.functional.to_pil_image
        mean, deviation = (torch.tensor(level).reshape(-1) / 255 for level in split.scale)
        self.transform = transforms.Compose(
            [transforms.ToTensor(), transforms.Normalize(mean, deviation)]
        )
        self.pixels, self.labels = split.inputs.cpu(), split.labels.cpu()

    def __len__(self):
        return len(self.pixels)

    def __getitem__(self, row):
        return self.transform(self.to_image(self.pixels[row])), self.labels[row]


class LoaderLoop(PlainLoop):
    """A `DataLoader` that transforms each image, as most tools have it."""

    @torch.no_grad()
    def __call__(self, candidate):
        scorer, network = self.scorer, self.network(candidate)
        update_bn(DataLoader(_Images(scorer.calibration), 100), network, scorer.device)
        network.eval()
        batches = DataLoader(_Images(scorer.valid), self.batch)
        right = sum((network(x.to(scorer.device)).argmax(1).cpu() == y).sum() for x, y in batches)
        return int(right) / len(scorer.valid)


class AuthorsLoop(PlainLoop):
    """The `ofa` package's subnets, weights and recalibration, on images in memory."""

    def __init__(self, scorer, classes):
        from ofa.imagenet_classification.elastic_nn.networks import OFAMobileNetV3

        super().__init__(scorer)
        lists = {"ks_list": [3, 5, 7], "expand_ratio_list": [3, 4, 6], "depth_list": [2, 3, 4]}
        self.supernet = OFAMobileNetV3(n_classes=classes, **lists).to(scorer.device).eval()

    @torch.no_grad()
    def __call__(self, candidate):
        from ofa.imagenet_classification.elastic_nn.utils import set_running_statistics

        arch = candidate.config
        places = [f"{stage}_{block}" for stage in range(1, 6) for block in range(4)]
        self.supernet.set_active_subnet(
            ks=[arch.get(f"kernel{at}", 3) for at in places],
            e=[arch.get(f"expansion{at}", 3) for at in places],
            d=[arch[f"depth{stage}"] for stage in range(1, 6)],
        )
        network = self.supernet.get_active_subnet().eval()
        resize = next(self.scorer.space.stages(arch)).build()
        set_running_statistics(network, ((resize(x), None) for x in self.calibration.split(100)))
        return self.validate(torch.nn.Sequential(resize, network))

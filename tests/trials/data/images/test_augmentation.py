"""Each change against torchvision's, and the draws against their distributions."""

from collections import Counter

import numpy as np
import pytest
import torch
from scipy import stats
from torch.nn.functional import pad
from torchvision import datasets, transforms
from torchvision.transforms import v2

from raynas import InputError
from raynas.system.scoped import seeded
from trials import Data, cifar10, fashion_mnist
from trials.data.images import augmentation, autoaugment
from trials.data.images.augmentation import Augmentation
from trials.data.images.resident import Augmented
from trials.data.split import CPU


@pytest.fixture(scope="module")
def images(cifar_folder):
    folder = datasets.ImageFolder(cifar_folder / "train", transforms.PILToTensor())
    return torch.stack([folder[index][0] for index in range(0, 200, 10)])


def copies(image, count, loader="torchvision", seed=0, **settings):
    """One batch of that image, augmented and not normalised."""
    split = Augmented(image[None], torch.zeros(1).long(), (0, 1), Augmentation(**settings), loader)
    with seeded(seed):
        return next(split.batches([torch.zeros(count).long()], CPU))[0]


def counted(batch):
    return Counter(image.byte().numpy().tobytes() for image in batch)


def test_each_image_gets_one_of_the_padded_crops_and_flips_all_equally_likely(images, loader):
    padded = v2.functional.pad(images[0], [2])
    crops = [v2.functional.crop(padded, top, left, 32, 32) for top, left in np.ndindex(5, 5)]
    seen = counted(copies(images[0], 1500, loader, crop=2, flip=True))
    assert seen.keys() == counted(crops + [v2.functional.hflip(crop) for crop in crops]).keys()
    assert stats.chisquare(list(seen.values())).pvalue > 0.001


@pytest.mark.parametrize(("width", "height"), [(500, 375), (32, 32), (40, 900)])
def test_resized_crops_are_distributed_as_torchvisions(width, height):
    rng, image = np.random.default_rng(0), torch.empty(3, height, width)
    ours = np.array([augmentation.random_box(width, height, 0.08, rng) for _ in range(1000)])
    draw = transforms.RandomResizedCrop.get_params
    with seeded(0):
        top, left, down, across = np.array(
            [draw(image, (0.08, 1), (3 / 4, 4 / 3)) for _ in range(1000)]
        ).T
    assert (ours >= 0).all() and (ours[:, 2:] <= (width, height)).all()
    for side, theirs in zip(ours.T, (left, top, left + across, top + down), strict=True):
        assert stats.ks_2samp(side, theirs, method="asymp").pvalue > 0.001


def test_a_box_is_enlarged_as_by_torchvision(images, loader):
    rng = np.random.default_rng(0)
    boxes = [augmentation.random_box(32, 32, 0.2, rng) for _ in images]
    zoomed = augmentation.zoomed(images, torch.tensor(boxes))
    for image, ours, (left, top, right, bottom) in zip(images, zoomed, boxes, strict=True):
        theirs = v2.functional.resized_crop(image, top, left, bottom - top, right - left, [32, 32])
        assert (ours.int() - theirs)[:, 2:-2, 2:-2].abs().max() <= 1  # Its edges see no neighbours.
    assert len(counted(copies(images[0], 50, loader, crop=0.2))) > 40


@pytest.mark.parametrize("channels", [1, 3])
def test_jitter_equals_torchvisions(images, channels):
    images = images[:, :channels].float()
    factors = 0.2 + 1.6 * torch.rand(3, len(images), generator=torch.Generator().manual_seed(0))
    jittered = augmentation.jittered(images, factors)
    for image, ours, (first, second, third) in zip(images, jittered, factors.T, strict=True):
        theirs = v2.functional.adjust_brightness(image / 255, float(first))
        theirs = v2.functional.adjust_contrast(theirs, float(second))
        theirs = v2.functional.adjust_saturation(theirs, float(third))
        assert torch.allclose(ours, theirs * 255, atol=0.01)


def test_jitter_draws_a_factor_for_each_image():
    levels = copies(torch.full((1, 4, 4), 100).byte(), 1000, jitter=0.4).mean((1, 2, 3))
    assert stats.kstest(levels, stats.uniform(60, 80).cdf).pvalue > 0.001


def test_cutout_zeroes_one_square_anywhere():
    holes = []
    for top, left in np.ndindex(6, 9):
        canvas = pad(torch.ones(3, 6, 9), [2] * 4)
        holes.append(v2.functional.erase(canvas, top, left, 4, 4, torch.tensor(0))[:, 2:-2, 2:-2])
    assert (
        counted(copies(torch.ones(3, 6, 9).byte(), 800, cutout=4)).keys() == counted(holes).keys()
    )


@pytest.mark.parametrize("channels", [1, 3])
def test_every_operation_of_autoaugment_equals_torchvisions(images, channels):
    images, theirs = images[:3, :channels, :28], transforms.AutoAugment()
    policies = map(transforms.AutoAugment, transforms.AutoAugmentPolicy)
    steps = {(name, level) for p in policies for pair in p.policies for name, _, level in pair}
    for name, level in steps:
        theirs.policies = [((name, 1.0, level),)]
        signs = [1] if name in autoaugment.UNSIGNED else [1, -1]
        ours = [autoaugment.operate(images, name, sign * (level or 0) / 9) for sign in signs]
        for index, image in enumerate(images):
            expected = theirs(image).int()
            gaps = [(batch[index] - expected).abs().gt(1).float().mean() for batch in ours]
            assert min(gaps) < 0.01, (name, level)  # Rounding may pick another nearest pixel.


def test_autoaugment_draws_for_each_image_as_torchvision_does(images):
    transform = transforms.AutoAugment(transforms.AutoAugmentPolicy.CIFAR10)
    with seeded(0):
        theirs = torch.stack([transform(images[0]) for _ in range(1000)]).float()
    ours = copies(images[0], 1000, autoaugment="cifar10")
    changes = [(batch - images[0]).abs().mean((1, 2, 3)).round() for batch in (ours, theirs)]
    assert stats.ks_2samp(*changes, method="asymp").pvalue > 0.001


@pytest.mark.parametrize("seed", range(6))
def test_any_settings_repeat_under_a_seed_and_leave_the_data_alone(images, loader, seed):
    rng, before = np.random.default_rng(seed), images.clone()
    settings = {
        "crop": [0, 0.3, 3][seed % 3],
        "flip": True,
        "cutout": int(rng.integers(33)),
        "jitter": rng.choice([0, 0.1, 1]),
        "autoaugment": str(rng.choice(["", *autoaugment.POLICIES])),
    }
    first, again, other = (copies(images[seed], 30, loader, s, **settings) for s in (1, 1, 2))
    assert torch.equal(first, again) and not torch.equal(first, other)
    assert first.shape == (30, 3, 32, 32) and 0 <= first.min() <= first.max() <= 255
    assert first.is_contiguous(memory_format=torch.channels_last)
    assert torch.equal(images, before)


def test_workers_with_one_seed_draw_differently(images):
    split = Augmented(images[[0] * 40], torch.zeros(40).long(), (0, 1), Augmentation(crop=4))
    shares = []
    for share in torch.arange(40).chunk(2):
        with seeded(0):
            shares.append(next(split.batches([share], CPU))[0])
    assert not torch.equal(*shares)


def test_only_training_is_augmented_and_the_identity_says_so(fashion_folder):
    plain, flipped = fashion_mnist(), fashion_mnist(flip=True, crop=2)
    assert flipped.train.fixed().digest() == plain.train.digest()
    changed = {key for key, _ in flipped.identity.items() - plain.identity.items()}
    assert changed == {"augmentation", "loader", "training examples"}
    assert flipped.test_identity == plain.test_identity != ""
    few = flipped.train.rows(torch.arange(100))
    assert not torch.equal(*(next(few.in_order(100, CPU))[0] for _ in range(2)))
    assert torch.equal(*(next(Data(few).valid.in_order(10, CPU))[0] for _ in range(2)))


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"crop": -1}, "crop: -1 is not a number from 0 to 32"),
        ({"crop": 1.0}, "crop: 1.0 is neither a whole number of pixels"),
        ({"cutout": True}, "cutout: True is not a whole number"),
        ({"jitter": 40}, "jitter: 40 is not a number from 0 to 1"),
        ({"flip": "yes"}, "flip: 'yes' is not True or False"),
        ({"autoaugment": "rand"}, "'rand' is not one of True, False, cifar10, imagenet, svhn"),
        ({"loader": "pil"}, "loader: 'pil' is not one of torchvision, dali"),
        ({"valid": 10}, "valid: 10 is not a number from 0 to 1"),
    ],
)
def test_bad_keywords_are_named(cifar_folder, keywords, message):
    with pytest.raises(InputError, match=message):
        cifar10(cifar_folder, **keywords)

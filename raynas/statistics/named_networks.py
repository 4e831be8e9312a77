"""A network that the command line names, with no run behind it."""

import torch
from torch import nn

import searchspaces
from raynas.errors import InputError
from raynas.spaces.candidate import Arch
from raynas.statistics.fields import Shape
from searchspaces import named

SPACES = {
    name: make
    for name in searchspaces.__all__
    if hasattr(make := getattr(searchspaces, name), "__wrapped__")
}


def shape_of(name: str, arch: Arch | None) -> Shape:
    """The published shape of one input. `spos` is a space with an `arch`, and else a network."""
    if name.lower() in SPACES and (arch is not None or not named.is_named(name)):
        if arch is None:
            raise InputError(f"{name} is a space: name one of its networks with --arch")
        return tuple(SPACES[name.lower()]().network.shape)
    try:
        shape = named.shape_of(name)
    except InputError as error:
        if named.is_named(name):
            raise
        raise InputError(f"there is no run {name[:80]}, and {error}") from None
    if arch is not None:
        raise InputError(f"--arch is for a run or a space, and {name[:60]} is one network")
    return shape


def network(name: str, arch: Arch | None, shape: Shape | None, classes: int | None) -> nn.Module:
    """In `eval` mode, with the same weights every time."""
    if classes is not None and classes < 1:
        raise InputError(f"--classes: {classes} is not 1 or more")
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        if arch is None or name.lower() not in SPACES:
            return named.network(name, shape=shape, classes=classes).eval()
        built: nn.Module = SPACES[name.lower()](shape=shape, classes=classes).build(arch)
        return built.eval()

"""A network that the command line names, with no run behind it."""

import argparse

import torch
from torch import nn

import searchspaces
from raynas.cli import shape as shape_flag
from raynas.errors import InputError
from searchspaces import named

SPACES = {
    name: make
    for name in searchspaces.__all__
    if hasattr(make := getattr(searchspaces, name), "__wrapped__")
}


def is_known(name: str, arch: str | None) -> bool:
    """`spos` is a space where an `arch` follows, and else the network of that name."""
    return (arch is not None and name.lower() in SPACES) or named.is_named(name)


def built(name: str, arguments: argparse.Namespace) -> tuple[nn.Module, tuple[int, ...]]:
    """The network, in `eval` mode and the same every time, and the shape of one input."""
    shape = None if arguments.shape is None else shape_flag.parsed(arguments.shape)
    if arguments.at_most or arguments.config:
        raise InputError(f"--at-most and --config are for a run, and {name[:60]} is not one")
    if arguments.classes is not None and arguments.classes < 1:
        raise InputError(f"--classes: {arguments.classes} is not 1 or more")
    torch.manual_seed(0)
    if arguments.arch is None:
        network = named.network(name, shape=shape, classes=arguments.classes)
        return network.eval(), shape or named.shape_of(name)
    if name.lower() not in SPACES:
        raise InputError(f"--arch is for a run or a space, and {name[:60]} is one network")
    space = SPACES[name.lower()](shape=shape, classes=arguments.classes)
    return space.build(arguments.arch).eval(), space.network.shape


def hint(name: str) -> str:
    """What to add where a name is neither a run nor a network."""
    if name.lower() in SPACES:
        return f"{name} is a space: name one of its networks with --arch"
    try:
        named.shape_of(name)
    except InputError as error:
        return f"there is no run {name[:80]}, and {error}"
    return ""

"""Putting a shrunk network's tensors back into an instance of the user's own class."""

import itertools
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from raynas.errors import InputError, gist, listing
from raynas.networks.batch import Inputs, call, cloned
from raynas.networks.modules import copy_module, recompute_weights
from raynas.networks.outputs import main_output
from raynas.system.progress import say
from raynas.system.scoped import seeded
from searchspaces.shrinking.attention import replace_attention
from searchspaces.shrinking.block import Block, span_sizes, update_sizes
from searchspaces.shrinking.elastic import SKIP, Elastic, check_agreement

MOST_TRIES = 256  # Sets of attributes, for one kind of block.
CLASS_COUNTS = ("num_labels", "num_classes")
DIRECTIONS = ("weight_v", "weight.original1")  # `weight_norm` divides them by their length.

Widths = Mapping[str, int]


@torch.no_grad()
def fill(
    model: nn.Module,
    elastic: Elastic,
    chosen: Mapping[str, Any],
    network: nn.Module,
    example: Inputs,
) -> None:
    """Change a copy of the user's model, in `eval` mode, until it computes what the network does.

    A skipped block becomes `nn.Identity` where it is a module, and else keeps one head or unit of
    zeros. Attributes such as `num_heads` are found by trying. Where none helps, as when the code
    takes the heads' total size from the embedding, the cut heads stay in place as zeros.
    """
    tensors, expected = network.state_dict(), call(network, cloned(example))
    skipped = [block for block in elastic.blocks if chosen.get(block.name) == SKIP]
    removable = [block for block in skipped if block.owner in _modules_of(model, block)]
    cut = elastic.inner | elastic.widths(chosen)
    uncut = {name: size for name, size in cut.items() if name not in elastic.inner}

    def error() -> str | None:
        try:
            check_agreement(call(model, cloned(example)), expected)
        except Exception as fault:  # The model's code may raise anything.
            return gist(fault)
        return None

    def put(blocks: Sequence[Block], widths: Widths) -> None:
        for block in blocks:
            for path, whole in block.tensors().items():
                own = None if block in skipped else tensors[f"{block.name}.{path}"]
                _set(model, block.source(path), _padded(block, path, whole, own, cut, widths), own)
            for path, part in block.parts.items():
                if isinstance(part, nn.Module):
                    recompute_weights(own_part := model.get_submodule(block.sources[path]))
                    own_part.apply(update_sizes)

    put(elastic.blocks, cut)
    if error():
        kinds: dict[str, list[Block]] = {}
        for block in elastic.blocks:
            if block.sizes:
                kinds.setdefault(_unnumbered(block.name), []).append(block)
                put([block], uncut)
        if error():  # Zeros do not undo a block that ends in a ReLU or a norm.
            for block in removable:
                model.set_submodule(block.owner, nn.Identity())
            gone, removable = removable, []
            kinds = {k: [b for b in blocks if b not in gone] for k, blocks in kinds.items()}
        if cause := error():
            raise InputError(
                f"this network does not fit the class {type(model).__name__}: {cause}. That "
                "happens where it runs a layer twice, takes one width from another, or cannot do "
                "without a skipped block. Use `model` or `raynas export` instead"
            )
        for blocks in kinds.values():
            put(blocks, cut)
            if not _set_attributes(model, blocks, cut, elastic.inner, error):
                put(blocks, uncut)
                say(
                    f"The code of {listing([block.name for block in blocks], 3)} fixes its sizes, "
                    "so what was cut there stays in place as zeros, and saves no time"
                )
    for block in removable:
        module = model.get_submodule(block.owner)
        model.set_submodule(block.owner, nn.Identity())
        if error():
            model.set_submodule(block.owner, module)
    scores = main_output(expected)
    if scores is not None and elastic.classes not in (None, scores.shape[-1]):
        _set_classes(model, elastic.classes, scores.shape[-1])
    _check_training(model, elastic, example)


def _set_classes(model: nn.Module, old: int | None, new: int) -> None:
    """After a new head. The model's own loss reads these, and its old labels would mislead."""
    for module in model.modules():
        for holder in (module, getattr(module, "config", None)):
            for name in CLASS_COUNTS:
                if getattr(holder, name, None) == old:
                    setattr(holder, name, new)


def _check_training(model: nn.Module, elastic: Elastic, example: Inputs) -> None:
    """Say so if layers that run only in training, such as auxiliary heads, no longer fit."""
    traced = set(elastic.sources.values())
    others = [name for name, _ in model.named_parameters() if name not in traced]
    if not others:
        return
    try:
        with seeded(0):
            call(copy_module(model).train(), cloned(example))
    except Exception as error:  # The model's code may raise anything.
        layers = dict.fromkeys(name.rpartition(".")[0] or name for name in others)
        say(
            f"This {type(model).__name__} fails in `train` mode ({gist(error)}). The layers "
            f"{listing(layers, 3)} do not run in `eval` mode, so they were not cut. Remove them "
            "before you train it"
        )


def _padded(
    block: Block, path: str, whole: Tensor, own: Tensor | None, cut: Widths, widths: Widths
) -> Tensor:
    """The network's tensor at those widths, with zeros for all that the network lacks."""
    if own is None and path.endswith(DIRECTIONS):
        return whole.clone()
    tensor = torch.zeros_like(whole) if own is None else own.clone()
    for axis, spans in block.axes.get(path, {}).items():
        have, wanted = span_sizes(spans, cut), span_sizes(spans, widths)
        if own is None:
            tensor = tensor.narrow(axis, 0, sum(wanted)).clone()
        elif have != wanted:
            starts = itertools.accumulate(wanted, initial=0)
            places = torch.cat([torch.arange(n) + at for n, at in zip(have, starts, strict=False)])
            shape = *tensor.shape[:axis], sum(wanted), *tensor.shape[axis + 1 :]
            tensor = tensor.new_zeros(shape).index_copy_(axis, places, tensor)
    return tensor


def _set(model: nn.Module, path: str, tensor: Tensor, own: Tensor | None) -> None:
    place, _, name = path.rpartition(".")
    old = getattr(model.get_submodule(place), name, None)
    if old is None or (old.shape == tensor.shape and old.equal(tensor)):
        return  # A constant of the trace, or a tensor that may stay tied to another.
    if isinstance(model.get_submodule(place), nn.MultiheadAttention) and old.shape != tensor.shape:
        replace_attention(model)
    if isinstance(old, nn.Parameter):
        tensor = nn.Parameter(tensor, old.requires_grad and own is not None)
    setattr(model.get_submodule(place), name, tensor)


def _modules_of(model: nn.Module, block: Block) -> list[str]:
    """The paths of the modules whose parameters are all the block's."""
    own = {block.source(path) for path in block.tensors()}
    paths = {".".join(x.split(".")[:n]) for x in own for n in range(1, x.count(".") + 1)}
    return [
        path
        for path in sorted(paths)
        if all(name in own for name, _ in model.get_submodule(path).named_parameters(path))
    ]


def _set_attributes(
    model: nn.Module,
    blocks: Sequence[Block],
    widths: Widths,
    inner: Collection[str],
    error: Callable[[], str | None],
) -> bool:
    """Try the fewest first of the attributes that equal a size that was cut. Say if any worked."""
    changes: dict[str, list[tuple[nn.Module, str, int, int]]] = {}
    for block in blocks:
        every = [x for sizes in block.sizes.values() for x in sizes if x]
        every += [spans for axes in block.axes.values() for spans in axes.values()]
        every = [spans for spans in every if any(name in inner for name, *_ in spans)]
        new = {sum(span_sizes(spans, {})): sum(span_sizes(spans, widths)) for spans in every}
        for path in _modules_of(model, block):
            module = model.get_submodule(path)
            for name, old in vars(module).items():
                is_own = not type(module).__module__.startswith("torch.nn.")
                if is_own and type(old) is int and new.get(old, old) != old:
                    key = f"{_unnumbered(path)}.{name}"
                    changes.setdefault(key, []).append((module, name, old, new[old]))

    def apply(keys: Collection[str]) -> None:
        for key, entries in changes.items():
            for module, name, old, value in entries:
                setattr(module, name, value if key in keys else old)

    sets = (x for n in range(len(changes) + 1) for x in itertools.combinations(changes, n))
    for keys in itertools.islice(sets, MOST_TRIES):
        apply(keys)
        if not error():
            return True
    apply(())
    return False


def _unnumbered(path: str) -> str:
    return re.sub(r"(?<=[._])\d+", "", path)

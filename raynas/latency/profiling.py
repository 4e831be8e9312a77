"""Making a table: time each piece alone, then correct for what being alone changes."""

import dataclasses
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from time import monotonic

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils import _pytree as pytree

from raynas.errors import InputError, SearchError
from raynas.latency import timing
from raynas.latency.cost import Latency
from raynas.latency.pieces import Config, Piece, Pieces
from raynas.latency.table import NETWORK, Entry, Table
from raynas.progress import Bar

PIECE_SECONDS = 0.015
DOUBT = 0.15  # A correction of a tenth must remove an error of 1.5% of one network.


@dataclass(frozen=True)
class Effort:
    piece_seconds: float  # Pieces that are not reached by then are estimated.
    networks: int
    network_seconds: float
    exports: bool  # Whether one network is exported in earnest, which takes long.


FULL = Effort(piece_seconds=300, networks=16, network_seconds=90, exports=True)
ROUGH = Effort(piece_seconds=8, networks=3, network_seconds=4, exports=False)


def profile(pieces: Pieces, latency: Latency, effort: Effort = FULL) -> Table:
    device = timing.require_device(latency)
    with Bar("Profiling") as bar:
        # First, so that a network which the runtime cannot take is found at once.
        configs, times, ratio = _networks(pieces, latency, effort, bar)
        alone, is_sample = _pieces(pieces, latency, effort, bar)
    entries = [Entry(piece.text, piece.input, ms, piece.sizes) for piece, ms in alone.items()]
    table = Table("the table", entries, None, is_sample, device, latency.runtime, latency.threads)

    def features(piece: Piece) -> np.ndarray:
        _, params, numbers = piece.sizes
        ms = table.predict([piece])
        return np.array([ms, 1, numbers, params, 0] if ms else [0] * 5, dtype=float)

    sums = [sum(map(features, pieces.of(config)), np.eye(5)[-1]) for config in configs]
    weights = fit(np.array(sums), np.array(times)) * ratio
    # However the fit comes out, a piece that computes something is not free.
    corrected = [max(features(p) @ weights, ms * ratio / 4) for p, ms in alone.items()]
    entries = [
        dataclasses.replace(e, latency_ms=x) for e, x in zip(entries, corrected, strict=True)
    ]
    network = Entry(NETWORK, pieces.input, weights[-1])
    return Table(table.name, entries, network, is_sample, device, table.runtime, table.threads)


def fit(sums: np.ndarray, times: np.ndarray) -> np.ndarray:
    """Weights that turn each network's sums into its time, with the least relative error.

    The first sum is that of its pieces' times. The others stand for what that one gets wrong: a
    piece alone pays for a call and for reordering its tensors, finds its weights in the cache, and
    is fused with no neighbour. There are few networks, so these are drawn towards zero.
    """
    relative = sums / times[:, None]
    scale = np.where(relative.any(0), relative.mean(0), 1)
    doubts = DOUBT * np.eye(len(scale))[1:]
    targets = np.concatenate([np.ones(len(times)), np.zeros(len(doubts))])
    return np.linalg.lstsq(np.vstack([relative / scale, doubts]), targets)[0] / scale


def _networks(
    pieces: Pieces, latency: Latency, effort: Effort, bar: Bar
) -> tuple[list[Config], list[float], float]:
    """Some whole networks, their times, and how much longer an exported file takes."""
    drawn = itertools.islice(pieces.configs(), effort.networks)
    configs = list({tuple(pieces.of(config)): config for config in drawn}.values())
    end = monotonic() + effort.network_seconds

    def network(config: Config) -> nn.Module:
        return timing.stand_in(lambda: pieces.build(config))

    def calls() -> Iterator[timing.Call]:
        for count, config in enumerate(configs):
            if count < 2 or monotonic() < end:
                bar.show(None, f"{count} of {len(configs)} whole networks")
                yield timing.quick_network(network(config), pieces.shape, latency)

    try:
        times = list(timing.milliseconds(calls(), latency, timing.NETWORK_SECONDS))
        bar.show(None, "an exported file")
        typical = configs[np.argsort(times)[len(times) // 2]]
        ratio = timing.file_ratio(network(typical), pieces.shape, latency) if effort.exports else 1
    except SearchError as error:
        raise InputError(
            f"a network of {pieces.family.name} cannot be timed in {latency.runtime}: {error}",
            argument="costs",
        ) from error
    return configs[: len(times)], times, ratio


def _pieces(
    pieces: Pieces, latency: Latency, effort: Effort, bar: Bar
) -> tuple[dict[Piece, float], bool]:
    """The time of each piece alone, and whether some were left out."""
    end, survey = monotonic() + effort.piece_seconds, pieces.survey()
    alone: dict[Piece, float] = {}
    busy: list[Piece] = []

    def calls() -> Iterator[timing.Call]:
        for piece in survey:
            alone[piece], module = 0.0, _Alone(piece)
            if module.computed:
                busy.append(piece)
                try:
                    yield timing.quick(module, module.inputs, latency)
                except SearchError as error:
                    raise InputError(
                        f"{piece} cannot be timed: {error}", argument="costs"
                    ) from error
            bar.show(None, f"{len(alone):,} stages")
            if busy and monotonic() > end:
                return

    times = list(timing.milliseconds(calls(), latency, PIECE_SECONDS))
    return alone | dict(zip(busy, times, strict=True)), next(survey, None) is not None


class _Alone(nn.Module):
    """A stage as a function of tensors, which returns only those that it computes."""

    def __init__(self, piece: Piece) -> None:
        super().__init__()
        self.stage = timing.stand_in(piece.stage.build)
        self._leaves, self._nesting = pytree.tree_flatten(piece.inputs)
        self.inputs = [timing.noise(x.shape, x.dtype) for x in self._leaves if torch.is_tensor(x)]
        with torch.no_grad():
            outputs = self.eval()._outputs(self.inputs)
        handed_on = {id(x) for x in self.inputs if x._version == 0}  # Not written to in place.
        self.computed = [place for place, x in enumerate(outputs) if id(x) not in handed_on]

    def _outputs(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        given = iter(tensors)
        leaves = [next(given) if torch.is_tensor(leaf) else leaf for leaf in self._leaves]
        outputs = self.stage(self._nesting.unflatten(leaves))
        return [x for x in pytree.tree_leaves(outputs) if torch.is_tensor(x)]

    def forward(self, *tensors: Tensor) -> tuple[Tensor, ...]:
        outputs = self._outputs(tensors)
        return tuple(outputs[place] for place in self.computed)

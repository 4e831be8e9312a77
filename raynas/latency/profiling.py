"""Making a table: time each piece alone, then correct for what being alone changes."""

import contextlib
import dataclasses
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from time import monotonic

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils import _pytree as pytree

from raynas.errors import InputError, SearchError
from raynas.latency import timing
from raynas.latency.cost import Latency
from raynas.latency.stage_instances import Config, StageInstance, StageInstances
from raynas.latency.table import NETWORK, Entry, Table
from raynas.system.progress import Bar

PIECE_SECONDS = 0.4
FEW_PIECES, MANY_PIECES = 120, 1200  # Between these, more pieces get less time each.
NETWORK_SECONDS = 0.5
DOUBT = 0.15  # A correction of a tenth must remove an error of 1.5% of one network.


@dataclass(frozen=True)
class Effort:
    piece_seconds: float  # Pieces that are not reached by then are estimated.
    networks: int
    network_seconds: float
    is_rough: bool  # Then no network is exported in earnest, and each timing is brief.


FULL = Effort(piece_seconds=300, networks=20, network_seconds=90, is_rough=False)
ROUGH = Effort(piece_seconds=8, networks=3, network_seconds=4, is_rough=True)


def profile(pieces: StageInstances, latency: Latency, effort: Effort = FULL) -> Table:
    device = timing.require_device(latency)
    with Bar("Profiling") as bar:
        # First, so that a network which the runtime cannot take is found at once.
        with _timing(f"a network of {pieces.family.name}", latency):
            network = _typical(pieces)
            watch = timing.Stopwatch(timing.quick_network(network, pieces.shape, latency), latency)
            configs, times = _networks(pieces, latency, effort, watch, bar)
        alone, is_sample = _pieces(pieces, latency, effort, watch, bar)
        # So far the unit of time is the yardstick, through the quick exporter.
        ratio = 1.0
        if not effort.is_rough:
            bar.show(None, "an exported file")
            ratio = watch.ratio(timing.real(network, pieces.shape, latency), 4 * NETWORK_SECONDS)
    watch.warn_if_busy()
    times = [x * ratio * watch.reference_ms for x in times]
    alone = {piece: x * ratio * watch.reference_ms for piece, x in alone.items()}
    entries = [Entry(piece.text, piece.input, ms, piece.sizes) for piece, ms in alone.items()]
    table = Table("the table", entries, None, is_sample, device, latency.runtime, latency.threads)

    def features(piece: StageInstance) -> np.ndarray:
        _, params, numbers = piece.sizes
        ms = table.predict([piece])
        return np.array([ms, 1, numbers, params, 0] if ms else [0] * 5, dtype=float)

    sums = [sum(map(features, pieces.of(config)), np.eye(5)[-1]) for config in configs]
    weights = fit(np.array(sums), np.array(times))
    # However the fit comes out, a piece that computes something is not free.
    corrected = [max(features(p) @ weights, ms / 200) for p, ms in alone.items()]
    entries = [
        dataclasses.replace(e, latency_ms=x) for e, x in zip(entries, corrected, strict=True)
    ]
    whole = Entry(NETWORK, pieces.input, weights[-1])
    return Table(table.name, entries, whole, is_sample, device, table.runtime, table.threads)


def fit(sums: np.ndarray, times: np.ndarray) -> np.ndarray:
    """Weights that turn each network's sums into its time, with the least relative error.

    The first sum is that of its pieces' times. The others stand for what that one gets wrong: a
    piece alone pays for a call and for reordering its tensors, finds its weights in the cache, and
    is fused with no neighbour. There are few networks, so these are drawn towards zero.
    """
    relative = sums / times[:, None]
    scale = np.where(relative.any(0), relative.mean(0), 1)
    score_warnings = DOUBT * np.eye(len(scale))[1:]
    targets = np.concatenate([np.ones(len(times)), np.zeros(len(score_warnings))])
    return np.linalg.lstsq(np.vstack([relative / scale, score_warnings]), targets)[0] / scale


def reference_model(pieces: StageInstances, latency: Latency) -> timing.Call:
    return timing.quick_network(_typical(pieces), pieces.shape, latency)


def _typical(pieces: StageInstances) -> nn.Module:
    """The lightest of a few random networks, since it is run beside everything else."""
    drawn = itertools.islice(pieces.configs(), 2, 6)
    config = min(drawn, key=lambda config: sum(piece.sizes[0] for piece in pieces.of(config)))
    return timing.stand_in(partial(pieces.build, config))


@contextlib.contextmanager
def _timing(what: object, latency: Latency) -> Iterator[None]:
    try:
        yield
    except SearchError as error:
        message = f"{what} cannot be timed in {latency.runtime}: {error}"
        raise InputError(message, argument="costs") from error


def _networks(
    pieces: StageInstances, latency: Latency, effort: Effort, watch: timing.Stopwatch, bar: Bar
) -> tuple[list[Config], list[float]]:
    """Some whole networks, and their times."""
    drawn = itertools.islice(pieces.configs(), effort.networks)
    configs = list({tuple(pieces.of(config)): config for config in drawn}.values())
    end, times = monotonic() + effort.network_seconds, list[float]()
    for count, config in enumerate(configs):
        if count >= 2 and monotonic() > end:
            break
        bar.show(None, f"{count} of {len(configs)} whole networks")
        network = timing.stand_in(partial(pieces.build, config))
        call = timing.quick_network(network, pieces.shape, latency)
        times.append(watch.ratio(call, NETWORK_SECONDS))
    return configs[: len(times)], times


def _pieces(
    pieces: StageInstances, latency: Latency, effort: Effort, watch: timing.Stopwatch, bar: Bar
) -> tuple[dict[StageInstance, float], bool]:
    """The time of each piece alone, and whether some were left out."""
    end, trace = monotonic() + effort.piece_seconds, pieces.trace()
    count = (
        MANY_PIECES if effort.is_rough else len([*itertools.islice(pieces.trace(), MANY_PIECES)])
    )
    seconds = PIECE_SECONDS * min(1, FEW_PIECES / count)
    alone: dict[StageInstance, float] = {}
    for piece in trace:
        alone[piece], module = 0.0, _Alone(piece)
        if module.computed:
            with _timing(piece, latency):
                call = timing.quick(module, module.inputs, latency)
            alone[piece] = watch.ratio(call, seconds)
        bar.show(len(alone) / count if count < MANY_PIECES else None, f"{len(alone):,} stages")
        if monotonic() > end and any(alone.values()):
            break
    return alone, next(trace, None) is not None


class _Alone(nn.Module):
    """A stage as a function of tensors, which returns only those that it computes."""

    def __init__(self, piece: StageInstance) -> None:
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

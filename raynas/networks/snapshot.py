"""A trained network in a file of its own, which needs neither the data nor the user's code.

It holds the network's tensors, its graph, and its outputs on made-up inputs. Those outputs show
whether a network that is built from today's code is still the one that was trained. None of the
user's examples is stored.
"""

import contextlib
import json
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from raynas.errors import InputError
from raynas.networks import aten_graph
from raynas.networks.batch import Inputs, InputSpec, call, cloned, parameter_names
from raynas.networks.outputs import top_level
from raynas.networks.weight_files import read_notes, read_weights, write_weights
from raynas.system.scoped import seeded

PROBES = 4
MOST_OUTPUTS = 512
TOLERANCE = 1e-4  # Of the largest output.


@dataclass
class Snapshot:
    tensors: dict[str, Tensor]
    spec: InputSpec
    outputs: list[float]
    graph: aten_graph.Graph | None  # None if what the network runs depends on its input's values.
    notes: dict[str, str]  # For the exported file: how to prepare inputs, and the classes' names.
    validation: str  # A digest of the examples that it was scored on.
    input_names: list[str]

    @classmethod
    def of(
        cls, network: nn.Module, spec: InputSpec, notes: dict[str, str], validation: str
    ) -> "Snapshot":
        tensors = {k: x for k, x in network.state_dict().items() if isinstance(x, Tensor)}
        outputs = _outputs(network, spec.made_up(PROBES))
        snapshot = cls(tensors, spec, outputs, None, notes, validation, parameter_names(network))
        with contextlib.suppress(aten_graph.Unrecordable, RuntimeError, TypeError, IndexError):
            graph, constants = aten_graph.record(network, spec)
            recorded = aten_graph.Recorded(graph, tensors | constants, spec, snapshot.input_names)
            others = [spec, *map(spec.at_length, spec.other_lengths)]
            if snapshot.is_computed_by(recorded) and all(
                _agree(_outputs(recorded, one), _outputs(network, one))
                for one in (other.made_up(1) for other in others)
            ):
                snapshot.graph, snapshot.tensors = graph, tensors | constants
        return snapshot

    def is_computed_by(self, network: nn.Module) -> bool:
        return _agree(_outputs(network, self.spec.made_up(PROBES)), self.outputs)

    def has_graph_of(self, network: nn.Module) -> bool:
        """Whether it runs the same operators and constants, and so agrees on every input."""
        try:
            graph, constants = aten_graph.record(network, self.spec)
        except aten_graph.Unrecordable:
            return False
        return graph == self.graph and all(x.equal(self.tensors[k]) for k, x in constants.items())

    def recorded(self) -> nn.Module | None:
        """The network, from its graph."""
        if self.graph is None:
            return None
        network = aten_graph.Recorded(self.graph, self.tensors, self.spec, self.input_names)
        return network if self.is_computed_by(network) else None

    def write(self, path: Path, base: Path | None, shared: Mapping[str, Tensor]) -> None:
        """`shared` are the tensors in the file `base`. Slices of them are not stored again."""
        places = {k: at for k, x in self.tensors.items() if (at := _place(x, shared.get(k)))}
        about: dict[str, Any] = {"inputs": self.spec.to_json(), "outputs": self.outputs}
        about["input_names"] = self.input_names
        about |= {"graph": self.graph, "notes": self.notes, "validation": self.validation}
        if base and places:
            about |= {"base": base.relative_to(path.parent.parent).as_posix(), "slices": places}
        own = {name: x for name, x in self.tensors.items() if name not in places}
        write_weights(path, own, {"network": json.dumps(about)})

    @classmethod
    def read(cls, path: Path) -> "Snapshot":
        try:
            about, tensors = json.loads(read_notes(path)["network"]), read_weights(path)
            shared = read_weights(path.parent.parent / about["base"]) if "base" in about else {}
            for name, place in about.get("slices", {}).items():
                tensors[name] = shared[name][tuple(slice(*ends) for ends in place)].clone()
            fields = (
                about[key] for key in ("outputs", "graph", "notes", "validation", "input_names")
            )
            return cls(tensors, InputSpec.from_json(about["inputs"]), *fields)
        except (LookupError, TypeError, ValueError) as error:
            raise InputError(f"{path} is damaged ({error})") from None


def base_of(path: Path) -> str | None:
    """The file whose tensors a snapshot refers to, relative to the run directory."""
    with contextlib.suppress(LookupError, ValueError):
        return str(json.loads(read_notes(path)["network"])["base"])
    return None


@torch.no_grad()
def _outputs(network: nn.Module, inputs: Inputs) -> list[float]:
    with seeded(0):
        outputs = top_level(call(network, cloned(inputs))).values()
    values = torch.cat([tensor.flatten().double() for tensor in outputs])
    places = torch.linspace(0, len(values) - 1, min(len(values), MOST_OUTPUTS), dtype=torch.double)
    return [len(values), *values[places.long()].tolist()]


def _agree(found: list[float], expected: list[float]) -> bool:
    """Each list has the number of outputs first."""
    if found[0] != expected[0]:
        return False
    largest = np.abs(np.nan_to_num(expected[1:], posinf=0, neginf=0)).max()
    return np.allclose(found[1:], expected[1:], 0, TOLERANCE * largest, equal_nan=True)


def _place(part: Tensor, whole: Tensor | None) -> list[tuple[int, int]] | None:
    """Where a tensor lies in a larger one: at its leading channels, and a kernel at its centre."""
    if whole is None or (whole.ndim, whole.dtype) != (part.ndim, part.dtype):
        return None
    for is_kernel in (False, True):
        starts = [
            (whole.shape[axis] - size) // 2 if is_kernel and axis >= 2 else 0
            for axis, size in enumerate(part.shape)
        ]
        place = [(at, at + size) for at, size in zip(starts, part.shape, strict=True)]
        if whole[tuple(slice(*ends) for ends in place)].equal(part):
            return place
    return None

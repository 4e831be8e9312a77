"""`ModelCalibration`: all that `shrink` learns from the data, made once and kept in the run."""

import json
import math
import time
from collections import OrderedDict
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from raynas.errors import InputError, SearchError, listing
from raynas.networks import export, int8
from raynas.networks.batch import Inputs, InputSpec, call, each
from raynas.networks.divergence import Divergence
from raynas.networks.weight_files import read_notes, read_weights, write_weights
from raynas.spaces.chain import chained
from raynas.spaces.family import FP32, INT8, PRECISION
from raynas.spaces.tensors import is_correction, part_of, slots
from raynas.system.progress import duration, say
from raynas.system.scoped import seeded
from raynas.tracking.fingerprint import digest
from searchspaces.shrinking.damage import PROBED_SHARES, damage
from searchspaces.shrinking.elastic import Elastic
from searchspaces.shrinking.layer_calls import is_convolutional, layer_calls
from searchspaces.shrinking.refitting import Refit, refit
from searchspaces.shrinking.sensitivity import sensitive_layers

FILE = "refit.safetensors"
ORDER = "order/"
# For each job: the MACs of the model's forward passes that it may take, and the fewest and most
# examples.
REFIT, DAMAGE, QUANTISING = (2e12, 64, 2048), (6e12, 16, 256), (2e11, 16, 128)
BATCH_MACS = 4e10  # That bounds the memory of a batch's activations and gradients.
MOST_BATCH = 64


@dataclass
class _Learnt:
    refit: Refit
    damage: dict[str, list[float]]
    fp32_layers: list[str]
    uses_tracer: bool


class ModelCalibration:
    """Serves as a family's `Calibration`. The work is done when its result is first needed.

    `data` is a `Data` as the model takes it. The refit reads the inputs of its training split.
    Damage is measured on those of its validation split, as a model is more robust on what it has
    learnt.
    """

    def __init__(
        self,
        elastic: Elastic,
        spec: InputSpec,
        input_names: list[str],
        data: Any,
        divergence: Divergence,
        has_int8: bool,
    ) -> None:
        self._elastic, self._spec, self._input_names = elastic, spec, input_names
        self.divergence, self._has_int8 = divergence, has_int8
        whole, example = elastic.whole(), each(Tensor.contiguous, data.valid.example(2))
        self._macs = max(sum(layer.macs for layer in layer_calls(whole, example)) / 2, 1)
        self._is_static = is_convolutional(whole, example)
        self._examples = data.train.sample(self._count(*REFIT), like=data.valid)
        self._unseen = data.valid.sample(DAMAGE[2])
        self.identity = digest(self._examples.digest())
        self._path: Path | None = None
        self._learnt: _Learnt | None = None

    def __getstate__(self) -> dict[str, Any]:
        """A worker gets the results, and only those examples that the quantiser reads."""
        if self._learnt is None:
            return vars(self)
        few = self._examples.rows(torch.arange(min(self._count(*QUANTISING), len(self._examples))))
        return vars(self) | {"_examples": few, "_unseen": None, "_path": None}

    def _count(self, macs: float, least: int, most: int) -> int:
        return int(min(max(macs / self._macs, least), most))

    def _batches(self, count: int, unseen: bool = False) -> list[Inputs]:
        examples = self._unseen if unseen else self._examples
        size = self._count(BATCH_MACS, 2, MOST_BATCH)
        rows = examples.scoring_batches(torch.arange(min(count, len(examples))), size)
        return [each(Tensor.contiguous, x) for x, _ in examples.batches(rows, torch.device("cpu"))]

    # Keeping the results in a run.

    @cached_property
    def _key(self) -> str:
        settings = self.identity, self.divergence.class_axis, self._has_int8
        return digest([self._elastic.identity, settings])

    def use(self, folder: Path) -> None:
        if self._path != folder / FILE:
            self._path = folder / FILE
            if self._learnt and self._is_stored:  # The run's scores were made with its own.
                self._learnt = None
                vars(self).pop("weights", None)

    @property
    def _is_stored(self) -> bool:
        notes = read_notes(self._path) if self._path else {}
        return "key" in notes and notes["key"] == self._key

    @property
    def is_ready(self) -> bool:
        return self._learnt is not None or self._is_stored

    def save(self) -> None:
        if self._path and not self._is_stored:
            learnt = self._results
            tensors = {ORDER + group: order for group, order in learnt.refit.orders.items()}
            about = {key: value for key, value in vars(learnt).items() if key != "refit"}
            notes = {"key": self._key, "about": json.dumps(about)}
            write_weights(self._path, tensors | learnt.refit.corrections, notes)

    @property
    def _results(self) -> _Learnt:
        if self._learnt is None:
            self._learnt = (
                self._read(self._path) if self._path and self._is_stored else self._learn()
            )
        return self._learnt

    def _read(self, path: Path) -> _Learnt:
        tensors = read_weights(path)
        orders = {k.removeprefix(ORDER): x for k, x in tensors.items() if k.startswith(ORDER)}
        corrections = {name: x for name, x in tensors.items() if is_correction(name)}
        try:
            return _Learnt(Refit(orders, corrections), **json.loads(read_notes(path)["about"]))
        except (LookupError, TypeError, ValueError):
            raise InputError(f"{path} is damaged. Delete it, and it is made again") from None

    # What the family asks for.

    @cached_property
    def weights(self) -> dict[str, Tensor]:
        return self._results.refit.applied(self._elastic, self._elastic.tensors)

    def check(self, weights: Mapping[str, Tensor], source: str) -> None:
        if any(map(is_correction, weights)):
            return
        head = self._elastic.head if self._has_new_head(weights) else ()
        for name, own in self._elastic.tensors.items():
            if own.is_floating_point() and name not in head and not own.allclose(weights[name]):
                raise InputError(
                    f"{source} differs from the model that shrink was given ({name}), and the "
                    "refit is for that model. Load these weights into the model before shrink",
                    argument="weights",
                )

    def _has_new_head(self, weights: Mapping[str, Tensor]) -> bool:
        shapes = self._elastic.shapes
        return any(name in weights and weights[name].shape != shapes[name] for name in shapes)

    def refitted(self, weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
        if any(map(is_correction, weights)):  # A super-net that was trained from the refit.
            return dict(weights)
        if self._has_new_head(weights):
            return self._results.refit.applied(self._elastic, weights)
        return dict(self.weights)

    @torch.no_grad()
    def fill(self, network: nn.Module, classes: int | None) -> None:
        is_new = self._elastic.classes is not None and classes not in (None, self._elastic.classes)
        head = self._elastic.head if is_new else ()
        for name, slot, tensor in slots(network):
            if name not in head:
                tensor.copy_(part_of(self.weights, name, slot))

    @property
    def damage(self) -> dict[str, dict[Any, float]]:
        options = self._elastic.options | {PRECISION: [INT8, FP32]}
        return {k: dict(zip(options[k], x, strict=True)) for k, x in self._results.damage.items()}

    @property
    def quantiser(self) -> int8.Quantiser:
        examples = self._batches(self._count(*QUANTISING)) if self._is_static else []
        quantiser = int8.Quantiser(self._is_static, examples)
        if not self.is_ready:
            return quantiser
        learnt = self._results
        return replace(quantiser, fp32_layers=learnt.fp32_layers, uses_tracer=learnt.uses_tracer)

    # The work.

    def _learn(self) -> _Learnt:
        elastic, started = self._elastic, time.monotonic()
        say(f"Refitting the layers that can be cut, on {len(self._examples):,} training examples")
        with seeded(0), torch.inference_mode(False):
            found = refit(elastic, self._batches(len(self._examples)), self.divergence)
            weights = vars(self)["weights"] = found.applied(elastic, elastic.tensors)
            # Each measurement runs half of the model, on average.
            passes = len(elastic.options) * (len(PROBED_SHARES) + 1) / 2
            batches = self._batches(self._count(DAMAGE[0] / passes, *DAMAGE[1:]), unseen=True)
            learnt = _Learnt(
                found, damage(elastic, found, weights, batches, self.divergence), [], True
            )
            if self._has_int8:
                learnt.damage[PRECISION] = [self._try_int8(learnt, batches), 0.0]
        say(f"Refitted in {duration(time.monotonic() - started)}")
        return learnt

    @torch.no_grad()
    def _try_int8(self, learnt: _Learnt, batches: list[Inputs]) -> float:
        """Settle how files are made, and return the divergence of the original's."""
        whole, few = self._elastic.whole(), self._batches(self._count(*QUANTISING))
        learnt.fp32_layers = sensitive_layers(whole, few, self.divergence, self._is_static)
        say("Quantising the original")
        network = chained(OrderedDict(whole.named_children()), self._spec, self._input_names).eval()
        signature = export.signature_of(network, few[0], self._spec)
        quantiser = int8.Quantiser(self._is_static, few, learnt.fp32_layers)
        try:
            try:
                with export.quietly(), export.reporting(".onnx"):
                    model = int8.traced(signature)
                run = export.onnx_runner(model.SerializeToString(), signature.input_names)
                export.checked_gap(network, signature.like_the_network(run), few[0], self._spec)
                content = quantiser.quantised(
                    model, list(map(signature.by_name, few))
                ).SerializeToString()
            except SearchError:
                learnt.uses_tracer = False
                content = replace(quantiser, uses_tracer=False).file(signature)
            forward = export.one_by_one(content, signature)
            found = [self.divergence(call(forward, x), call(network, x)) for x in batches]
        except SearchError as error:
            say(f"warning: this model has no INT8 form, so the search keeps to FP32: {error}")
            return math.inf
        if layers := int8.fp32_layers(content):
            say(f"In INT8 files, these layers stay FP32: {listing(layers)}")
        mean = float(torch.cat(found).mean())
        return mean if math.isfinite(mean) else math.inf

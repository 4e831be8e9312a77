"""Measuring a network on the validation split, as every trial that has data does it."""

import json
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from raynas.errors import InputError
from raynas.goal import Row
from raynas.networks.batch import Inputs, InputSpec, call, check_call, each, tensors_in
from raynas.spaces.family import Family
from raynas.storage.comparison import encoded
from raynas.system.gpu import release, without_tf32
from raynas.system.memory import keep_freed_blocks
from raynas.system.scoped import seeded
from raynas.trial import NetworkEvaluator
from raynas.trial_result import TrialResult
from trials.data.data import Data
from trials.data.split import CPU, Split
from trials.data.task import joined
from trials.training.parallel import device_for

# The most examples and input values in a batch. On a CPU, activations then stay in its cache.
VALIDATION_BATCH = {"cpu": (100, 300_000), "cuda": (1000, 40_000_000)}
LUCK, MOST_TRIES = 0.02, 20  # The p-value of `at_chance`, and its largest Bonferroni factor.
_OUT_OF_MEMORY = (
    "can't allocate memory",  # torch on a CPU.
    "could not create a memory",  # oneDNN.
    "out of memory",  # CUDA's runtime and driver, and MPS.
    "_ALLOC_FAILED",  # cuBLAS and cuDNN.
    "_ALLOCATION_FAILED",
    "when calling `cublasCreate",
)

T = TypeVar("T")


class Validator(NetworkEvaluator):
    """Holds the validation split on a worker's device, and computes a network's metrics on it."""

    def __init__(self, data: Data, family: Family | None) -> None:
        self.metrics, self._notes, self.device = data.metrics, data.input_notes(), CPU
        self.valid = data.valid.fixed()
        self._probe: Inputs | None = None
        self._length, task = data.length, data.classification
        # Networks of a refitted model are compared with the original example by example.
        is_paired = family and family.calibration and task and task.has_one_answer
        self._paired = task if is_paired else None

    def start(self, gpu: bool) -> None:
        keep_freed_blocks()
        self.device, self._probe = device_for(gpu), None
        self.valid = self.valid.to(self.device)

    @property
    def probe(self) -> Inputs:
        """Two inputs on the device, to try a network on."""
        if self._probe is None:
            self._probe = each(lambda x: x.to(self.device), self.example(2))
        return self._probe

    def probe_for(self, network: nn.Module) -> Inputs:
        """The `probe`, of the type that the network takes. Later examples have that type too."""
        check_call(network, self.probe)
        self.valid = self.valid.suited(network.eval(), self.device)
        self._probe = None
        return self.probe

    def example(self, count: int) -> Inputs:
        return self.valid.example(count)

    def input_spec(self) -> InputSpec:
        spec = self.valid.spec()
        return spec.at_length(self._length) if self._length else spec

    def input_notes(self) -> dict[str, str]:
        if names := self.valid.label_names:  # A network may have numbered them anew.
            return self._notes | {"classes": json.dumps(list(names))}
        return self._notes

    @property
    def batch(self) -> int:
        examples, values = VALIDATION_BATCH[self.device.type]
        return max(2, min(examples, values // self.input_values))

    @property
    def input_values(self) -> int:
        return sum(x[0].numel() for x in tensors_in(self.probe))

    def measure(self, forward: Callable[..., Any], split: Split | None = None) -> dict[str, float]:
        metrics: dict[str, float] = self.scored(forward, split).metrics
        return metrics

    @torch.no_grad()
    def scored(self, forward: Callable[..., Any], split: Split | None = None) -> TrialResult:
        examples = (split or self.valid).suited(forward, self.device)

        def run(size: int) -> tuple[Any, Tensor]:
            rows = examples.scoring_batches(torch.arange(len(examples)), size)
            pairs = [(call(forward, x), y) for x, y in examples.batches(rows, self.device)]
            outputs, targets = zip(*pairs, strict=True)
            both = joined(outputs, list(map(len, rows))), torch.cat(targets).cpu()
            return in_order_of(torch.cat(list(rows)), both)

        return self.result(*self.in_batches_that_fit(run))

    def result(self, outputs: Any, targets: Tensor) -> TrialResult:
        """From those of a whole split, in its order."""
        result = TrialResult(self.measured(outputs, targets))
        if self._paired:
            result.correct = {"valid": encoded(self._paired.right(outputs, targets).numpy())}
        return result

    def measured(self, outputs: Any, targets: Tensor) -> dict[str, float]:
        return {name: float(metric(outputs, targets)) for name, metric in self.metrics.items()}

    def in_batches_that_fit(self, work: Callable[[int], T]) -> T:
        batch = self.batch
        while True:
            try:
                with seeded(0), without_tf32():
                    return work(batch)
            except (RuntimeError, MemoryError) as error:
                if batch == 1 or not is_out_of_memory(error):
                    raise
                batch = max(1, batch // 4)
            release()


def in_order_of(rows: Tensor, values: Any) -> Any:
    """Outputs or targets that were made for those rows, sorted by row."""
    if bool((rows.diff() > 0).all()):
        return values
    places = rows.argsort()
    return each(lambda x: x[places] if x.ndim else x, values)


def is_out_of_memory(error: BaseException) -> bool:
    is_named = any(words in str(error) for words in _OUT_OF_MEMORY)
    return is_named or isinstance(error, torch.OutOfMemoryError | MemoryError)


def checked_data(data: Any, trial: str) -> Data:
    if not isinstance(data, Data):
        named = callable(data) and hasattr(data, "__name__")
        hint = f"call it, as in {data.__name__}()" if named else "wrap it in Data(...)"
        raise InputError(f"{trial} needs a Data, not a {type(data).__name__}; {hint}")
    return data


def at_chance(data: Data, rows: Sequence[Row], causes: str) -> list[str]:
    """A warning, if no row is clearly better than always giving the commonest answer."""
    scores = [x for row in rows if isinstance(x := row.get("accuracy"), float) and 0 <= x <= 1]
    if not scores or data.classification is None:
        return []
    from scipy.special import bdtrc

    chance, answers = data.classification.chance(data.valid.targets())
    # The probability that guessing gets as many right. Few examples cannot make it small, so it
    # is also enough to make under half as many mistakes as guessing does.
    by_luck = bdtrc(round(max(scores) * answers) - 1, answers, chance)
    if by_luck < LUCK / min(len(scores), MOST_TRIES) or max(scores) > (1 + chance) / 2:
        return []
    return [
        f"the best accuracy, {max(scores):.3f}, is at chance level ({chance:.3f}). Likely "
        f"causes: {causes}, or labels out of order"
    ]

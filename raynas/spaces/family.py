"""A generator of stages, and the exploration that finds its choices and shared tensors."""

from __future__ import annotations

import functools
import inspect
import random
from collections import OrderedDict
from collections.abc import Callable, Iterator, Mapping, Sequence, Sized
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol

from raynas.errors import InputError
from raynas.input_limits import MOST_NETWORK_OPTIONS, MOST_STAGES, check_choices
from raynas.plain import flatten
from raynas.spaces.choices import Options, unknown_choice
from raynas.spaces.stage import Stage
from raynas.spaces.text_form import parse_text
from raynas.spaces.tune_dict import Reading
from raynas.tracking.fingerprint import parts_of

if TYPE_CHECKING:
    from torch import Tensor, nn

    from raynas.networks.batch import InputSpec
    from raynas.networks.divergence import Divergence
    from raynas.networks.int8 import Quantiser
    from raynas.spaces.counting import Counter
    from raynas.spaces.tensors import Layout

RANDOM_NETWORKS = 200  # Tried when a space is traced.
OF_DATA = ("shape", "classes")  # The generator's arguments that a trial's data can supply.

PRECISION, FP32, INT8 = "precision", "fp32", "int8"  # A choice of `shrink`, and its options.

Decide = Callable[[Options], Any]  # Returns one of the choice's options.


class Calibration(Protocol):
    """What `shrink` learns from data: the refit, each option's damage, and how to quantise.

    That takes minutes, so it is done when first needed, and kept in the run directory.
    """

    divergence: Divergence

    def use(self, folder: Path) -> None:
        """Name the run directory. Results that it holds are read when they are needed."""

    def save(self) -> None:
        """Leave the results in that directory, making them if need be."""

    @property
    def is_ready(self) -> bool:
        """Whether the results are at hand."""

    def check(self, weights: Mapping[str, Tensor], source: str) -> None:
        """Refuse a super-net that the refit does not hold for."""

    def refitted(self, weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """A super-net that has passed `check`, in the refit's order and with its corrections."""

    def fill(self, network: nn.Module, classes: int | None) -> None:
        """Give a network of the family its refitted weights. A new head stays as it is."""

    @property
    def damage(self) -> dict[str, dict[Any, float]]:
        """By choice and option: the divergence from the original when that alone is changed."""

    @property
    def quantiser(self) -> Quantiser:
        """Until the results are at hand, it keeps no layer in FP32."""


class Pretrained(Protocol):
    """The trained model behind a family that `shrink` has made."""

    notes: list[str]  # What will shrink and what will not, for `raynas check`.
    class_names: list[str]  # The model's own names for its outputs, if it has any.
    input_names: list[str]  # Its parameters, unless it is from one tensor to one tensor.

    @property
    def classes(self) -> int | None:
        """The model's own number of them, if it gives one row of scores for each example."""

    @property
    def calibration(self) -> Calibration | None:
        """None if `shrink` was given no data."""

    @property
    def weights(self) -> dict[str, Tensor]:
        """The model's tensors, as a super-net of the family."""

    @property
    def largest(self) -> dict[str, Any]:
        """The choices that give the model itself."""

    def translated(self, weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """A `state_dict` of the model as a super-net of the family. Others stay as they are."""

    def own_model(self, choices: Mapping[str, Any], network: nn.Module) -> nn.Module:
        """A network of the family as an instance of the model's class."""

    def as_first_given(self, weights: Mapping[str, Tensor]) -> Mapping[str, Tensor]:
        """In a family of format 1, what the config's `space.weights` were then. Others stay."""

    def of_format_1(self, shape: tuple[int, ...]) -> Family:
        """The family as it was analysed for runs that were begun in format 1."""


@dataclass
class SpaceTrace:
    """The choices and shared tensors that were found by running a generator many times."""

    layout: Layout
    choices: dict[str, Options] = field(default_factory=dict)
    offered: dict[str, list[Any]] = field(default_factory=dict)  # As the generator lists them.
    # The genes of each network that revealed a new choice, or a new or larger tensor.
    widening: list[dict[str, int]] = field(default_factory=list)
    conditional: bool = False  # Whether some choices are read by some networks only.


@dataclass(frozen=True, eq=False)
class Family:
    """The networks of a space: a generator of stages, with the arguments that it was given.

    The generator calls `choose(name, options)` for each decision, so its choices are known only by
    running it (see `trace`). `masks` holds the options that `Space.only` has kept.
    """

    generator: Callable[..., Iterator[Stage]]
    arguments: Mapping[str, Any]
    parse: Callable[..., Mapping[str, Any]] | None = None
    format: Callable[..., str] | None = None
    examples: Sequence[Mapping[str, Any] | str] = ()
    masks: Mapping[str, Sequence[Any]] = field(default_factory=dict)
    parent: Family | None = None  # The family that `masks` narrow.
    pretrained: Pretrained | None = None
    inputs: InputSpec | None = None  # From the data. Without it, floats of the `shape`.

    @property
    def name(self) -> str:
        return self.generator.__name__

    @property
    def calibration(self) -> Calibration | None:
        return self.pretrained.calibration if self.pretrained else None

    def is_int8(self, config: Mapping[str, Any]) -> bool:
        return self.calibration is not None and config.get(PRECISION) == INT8

    @property
    def has_int8(self) -> bool:
        choice = self.trace.choices.get(PRECISION) if self.calibration else None
        return choice is not None and INT8 in choice.options

    @cached_property
    def _parameters(self) -> dict[str, inspect.Parameter]:
        return dict(list(inspect.signature(self.generator).parameters.items())[1:])

    def _missing(self) -> str | None:
        """An argument that the generator needs and that data could give."""
        for name in OF_DATA:
            wanted = self._parameters.get(name)
            if wanted and wanted.default is wanted.empty and name not in self.arguments:
                return name
        return None

    @cached_property
    def _settings(self) -> dict[str, Any]:
        """The generator's keyword arguments, its defaults included."""
        if missing := self._missing():
            raise self._lacks(missing)
        unused = set(OF_DATA) - self._parameters.keys()
        defaults = {k: p.default for k, p in self._parameters.items() if p.default is not p.empty}
        return defaults | {k: value for k, value in self.arguments.items() if k not in unused}

    def informed(self, function: Callable[..., Any], value: Any) -> Any:
        """Call `parse` or `format`, with those of the generator's arguments that it names."""
        code = getattr(function, "__code__", None)
        names = code.co_varnames[1 : code.co_argcount] if code else ()
        return function(value, **{n: self._settings[n] for n in names if n in self._parameters})

    def _lacks(self, name: str) -> InputError:
        return InputError(
            f"the space {self.name} needs `{name}`, and the trial has no data to take it from. "
            f"Pass it, as in {self.name}(shape=(3, 32, 32), classes=10)",
            argument="space",
        )

    @property
    def shape(self) -> tuple[int, ...] | None:
        return self.arguments.get("shape") or self._settings.get("shape")

    @property
    def input_spec(self) -> InputSpec:
        from raynas.networks.batch import InputSpec

        if self.shape is None:
            raise self._lacks("shape")
        return self.inputs or InputSpec.single(self.shape)

    @property
    def wants_vocabulary(self) -> bool:
        """Whether the generator has `vocabulary=None`, for the data's number of token ids."""
        wanted = self._parameters.get("vocabulary")
        return bool(wanted and wanted.default is None and "vocabulary" not in self.arguments)

    def given_vocabulary(self, size: int) -> Family:
        parent = self.parent and self.parent.given_vocabulary(size)
        return replace(self, arguments={**self.arguments, "vocabulary": size}, parent=parent)

    def taking(self, inputs: InputSpec) -> Family:
        if inputs == self.inputs:
            return self
        family = replace(self, inputs=inputs, parent=self.parent and self.parent.taking(inputs))
        if "trace" in vars(self):  # It is slow to make, and does not depend on them.
            vars(family)["trace"] = self.trace
        return family

    def of_format_1(self) -> Family:
        """The family that a run has which was begun in format 1."""
        if self.pretrained is None:
            return self
        widest = self.pretrained.of_format_1(self.arguments["shape"])
        return widest.narrowed(self.masks) if self.masks else widest

    def fitted(self, shape: tuple[int, ...], classes: int) -> Family:
        """This family for data of that shape and number of classes."""
        found = {"shape": shape, "classes": classes}
        for name, value in found.items():
            if self.arguments.get(name, value) != value:
                leave_out = f"Leave `{name}` out to take it from the data"
                raise InputError(
                    f"the space has {name}={self.arguments[name]}, but the data has {value}. "
                    + ("Make them equal" if self.pretrained else leave_out),
                    argument="space",
                )
        if found.keys() <= self.arguments.keys():
            return self
        parent = self.parent.fitted(shape, classes) if self.parent else None
        return replace(self, arguments={**self.arguments, **found}, parent=parent)

    def narrowed(self, values: Mapping[str, Sequence[Any]]) -> Family:
        family = replace(self, masks={**self.masks, **values}, parent=self.widest)
        if self._missing() is None:  # Else the data has yet to give a shape.
            self.check_masks(values)
        return family

    def check_masks(self, masks: Mapping[str, Sequence[Any]]) -> None:
        for name, values in masks.items():
            if name not in self.trace.choices:
                raise unknown_choice(name, list(self.trace.choices))
            self.trace.choices[name].only(values)

    @property
    def widest(self) -> Family:
        return self.parent or self

    @property
    def identity(self) -> dict[str, str]:
        """Digests of its choices, tensors, code and arguments, by name."""
        choices, slots = self.trace.choices, self.trace.layout.slots
        parts = {name: choice.options for name, choice in choices.items()}
        shapes = sorted((name, slot.shape + slot.parts) for name, slot in slots.items())
        whole = {"its tensors": shapes, "its code": self.generator}
        return parts_of(parts | whole | {"its arguments": sorted(self.arguments.items())})

    def stages(self, decide: Decide) -> Iterator[Stage]:
        """One network's stages. Use each at once: a lambda in it may read a loop's variables."""
        return self._checked(self.trace, decide, self._refuse_missed)

    def replay(self, choose: Callable[[str, Sequence[Any]], Any]) -> Iterator[Stage]:
        """As `stages`, but faster, for a network that has been checked already."""
        return self.generator(choose, **self._settings)

    def _checked(
        self, trace: SpaceTrace, decide: Decide, on_new_choice: Callable[[str, Sequence[Any]], None]
    ) -> Iterator[Stage]:
        def choose(name: str, options: Sequence[Any]) -> Any:
            if name not in trace.choices:
                on_new_choice(name, options)
            _same_options(name, options, trace.offered[name])
            return decide(trace.choices[name])

        names: set[str] = set()
        for stage in self.replay(choose):
            if not isinstance(stage, Stage):
                raise InputError(
                    f"the space {self.name} yielded {type(stage).__name__}; "
                    "yield Stage(name, callable, *arguments)"
                )
            if stage.name in names:
                raise InputError(
                    f"the stage name {stage.name!r} occurs twice in one network. Number "
                    "the stages of a loop, as in f'block{i}'"
                )
            if len(names) == MOST_STAGES:
                raise InputError(
                    f"a network of {self.name} has over {MOST_STAGES:,} stages. Let a stage hold "
                    "several layers"
                )
            names.add(stage.name)
            yield stage
        if not names:
            raise InputError(
                f"the space {self.name} yields no stage. Give it a `yield Stage(...)`",
                argument="space",
            )

    def _refuse_missed(self, name: str, options: Sequence[Any]) -> None:
        raise InputError(
            f"the choice {name} was missed when the space {self.name} was explored. "
            "Show it a network that reads it, with @space(examples=[...])"
        )

    def build(self, decide: Decide) -> nn.Sequential:
        return self.chained(OrderedDict((s.name, s.build()) for s in self.stages(decide)))

    def chained(self, modules: OrderedDict[str, nn.Module]) -> nn.Sequential:
        from raynas.spaces.chain import chained

        return chained(modules, self.inputs, self.pretrained.input_names if self.pretrained else ())

    @cached_property
    def counter(self) -> Counter:
        from raynas.spaces.counting import Counter

        return Counter(self.input_spec)

    @cached_property
    def trace(self) -> SpaceTrace:
        """Run the generator with all first options, all last ones, the examples, and at random.

        Then try every one-choice variation of a network that revealed a new choice or tensor:
        random networks alone miss the end of a long chain of `break`s.
        """
        from raynas.spaces.tensors import Layout

        if self.parent:
            self.parent.check_masks(self.masks)
        trace, rng, read = SpaceTrace(Layout()), random.Random(0), set()
        add_choice = functools.partial(self._add_choice, trace)

        def walk(pick: Callable[[Any], int]) -> None:
            reading, known, grew = Reading(pick), len(trace.choices), False
            for stage in self._checked(trace, reading.option, add_choice):
                _check_name(stage.name)
                grew |= trace.layout.add(stage)
            read.add(frozenset(reading.genes))
            if grew or len(trace.choices) > known:
                trace.widening.append(reading.genes)

        walk(lambda choice: 0)
        walk(lambda choice: choice.size - 1)
        for example in self.examples:
            given = parse_text(example, self) if isinstance(example, str) else flatten(example)
            walk(functools.partial(self._example_gene, given))
        for _ in range(RANDOM_NETWORKS):
            walk(lambda choice: rng.randrange(choice.size))
        for genes in trace.widening:  # It grows during the loop.
            for name in genes:
                for other in set(range(trace.choices[name].size)) - {genes[name]}:
                    near = genes | {name: other}
                    walk(lambda c, near=near: near.get(c.name, rng.randrange(c.size)))  # type: ignore[misc]
        trace.conditional = len(read) > 1
        return trace

    def _add_choice(self, trace: SpaceTrace, name: str, options: Sequence[Any]) -> None:
        is_list = isinstance(options, Sized) and not isinstance(options, str | set | frozenset)
        if not (isinstance(name, str) and is_list):
            raise InputError(f"choose takes a name and a list, not {name!r} and {options!r}")
        if len(options) > MOST_NETWORK_OPTIONS:
            raise InputError(
                f"{name} has {len(options):,} options, and a network's choice takes at most "
                f"{MOST_NETWORK_OPTIONS:,}. List fewer, as in range(8, 4097, 8)",
                argument="space",
            )
        trace.offered[name] = list(options)
        check_choices(len(trace.offered), sum(map(len, trace.offered.values())))
        choice = Options(name, options)
        trace.choices[name] = choice.only(self.masks[name]) if name in self.masks else choice

    def _example_gene(self, example: Mapping[str, Any], choice: Options) -> int:
        try:
            return choice.match(example) or 0
        except InputError:
            if choice.name in self.masks:
                return 0
            raise


def _same_options(name: str, options: Sequence[Any], first: list[Any]) -> None:
    if list(options) != first and Options(name, options).labels != Options(name, first).labels:
        raise InputError(
            f"the options of {name} vary: {Options(name, first)} in one network, "
            f"{Options(name, options)} in another. Give each list of options its own name"
        )


@functools.lru_cache(MOST_STAGES)
def _check_name(name: str) -> None:
    from torch import nn

    if not isinstance(name, str) or not name or "." in name or hasattr(nn.Sequential, name):
        raise InputError(
            f"{name!r} cannot name a stage: torch wants text without a dot that is not "
            "already an attribute of nn.Sequential"
        )

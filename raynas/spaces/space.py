"""`Space`: a family of networks, a Tune dict, or both; and the candidates in it."""

from __future__ import annotations

import functools
import inspect
import itertools
import math
import random
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any

from raynas.errors import InputError, listing
from raynas.input_limits import check_choices, check_depth
from raynas.plain import flatten, plain, to_text
from raynas.spaces.candidate import Arch, Candidate
from raynas.spaces.choices import Choice, Computed, Options, Pick, is_data, unknown_choice
from raynas.spaces.distributions import with_domains
from raynas.spaces.family import Decide, Family, Pretrained
from raynas.spaces.stage import Stage
from raynas.spaces.text_form import format_text, parse_text
from raynas.spaces.tune_dict import Branch, Constant, Reading, leaves, tree_of, within
from raynas.tracking import reads
from raynas.tracking.fingerprint import digest, parts_of

if TYPE_CHECKING:
    from torch import Tensor, nn


class Space:
    """A search space: a `family` of networks, a dict of Tune parameters (`hyper`), or both.

    Make one by calling a function decorated with `@space`, and add a Tune dict with `|`.

    A candidate sets each active choice to a *gene*: an option's index, or the number itself for a
    range. A *unit* is a gene as a position in 0..1, such that uniform units follow the choice's
    distribution. A *point* has a unit for each of `choices`, and is what strategies work on.
    """

    def __init__(self, family: Family | None = None, hyper: Mapping[str, Any] | None = None):
        self.family, self.hyper = family, dict(hyper or {})
        self._tree = {key: tree_of(item, str(key), str(key)) for key, item in self.hyper.items()}

    def __repr__(self) -> str:
        parts = []
        if self.family:
            arguments = ", ".join(f"{k}={v!r}" for k, v in self.family.arguments.items())
            parts.append(f"{self.family.name}({arguments})")
        if self.hyper or not self.family:
            parts.append(f"{{{listing(self.hyper)}}}")
        return " | ".join(parts)

    def __or__(self, other: Space | Mapping[str, Any]) -> Space:
        other = as_space(other)
        if self.family and other.family:
            raise InputError("a space has one network; `|` adds a dict of Tune parameters to it")
        return Space(self.family or other.family, self.hyper | other.hyper)

    def __ror__(self, other: Mapping[str, Any]) -> Space:
        return as_space(other) | self

    @property
    def params(self) -> dict[str, Any]:
        """The Tune parameter space, for a plain `tune.Tuner`."""
        from ray import tune

        network = self.family.trace.choices if self.family else {}
        hyper = with_domains(self.hyper)
        return {name: tune.choice(choice.options) for name, choice in network.items()} | hyper

    def build(self, arch: Arch) -> nn.Module:
        """The network, with fresh weights or, from `shrink`, its part of the model's."""
        family = self.network
        network = family.build(self.decide(arch))
        if family.calibration:
            family.calibration.fill(network, family.arguments.get("classes"))
        return network

    def cost(self, arch: Arch) -> dict[str, int]:
        """Multiply-adds for one input, and the number of parameters."""
        return self.network.counter.count(self.stages(arch))

    def parse(self, text: str) -> dict[str, Any]:
        """The choices that a text form names."""
        return self._part(text).config

    def format(self, arch: Arch) -> str:
        """The text form: the published one where there is one, else `name=value,...`."""
        return str(self._part(arch))

    def only(self, **options: Sequence[Any]) -> Space:
        """A smaller space whose networks still fit the same super-net."""
        masks, hyper = {}, dict(self.hyper)
        for name, values in options.items():
            values = values if isinstance(values, list | tuple | range) else [values]
            choice = self._tree.get(name)
            if type(choice) is Options:
                from ray import tune

                hyper[name] = tune.choice(choice.only(values).options)
            elif name in hyper:
                raise InputError(f"{name} is not a list of options; replace it with `| {{...}}`")
            else:
                masks[name] = values
        if masks and self.family is None:
            self._refuse_unknown(masks)
        return Space(self.network.narrowed(masks) if masks else self.family, hyper)

    @property
    def weights(self) -> dict[str, Tensor]:
        """Of a space from `shrink`: the model's own weights, as a super-net."""
        return self._pretrained("weights").weights

    @property
    def largest(self) -> dict[str, Any]:
        """Of a space from `shrink`: the choices that give the model itself."""
        return self._pretrained("largest").largest

    def own_model(self, arch: Arch) -> nn.Module:
        """Of a space from `shrink`: the network as an instance of the model's own class."""
        pretrained = self._pretrained("own_model")
        return pretrained.own_model(self._part(arch).config, self.build(arch))

    def _pretrained(self, wanted: str) -> Pretrained:
        if self.family is None or self.family.pretrained is None:
            raise AttributeError(f"only a space made by shrink(...) has `{wanted}`")
        return self.family.pretrained

    # The rest serves strategies and trials.

    @property
    def network(self) -> Family:
        if self.family is None:
            raise InputError("this space has no network, only a Tune dict", argument="space")
        return self.family

    @cached_property
    def choices(self) -> list[Choice]:
        """Every choice that some candidate reads."""
        hyper = [leaf for _, leaf in leaves(self._tree) if isinstance(leaf, Choice)]
        if self.family and (clashes := self.family.widest.trace.choices.keys() & self.hyper):
            name = min(clashes)
            raise InputError(
                f"{name} is a choice of the network and a key of the dict; "
                f"to narrow the choice, use .only({name}=[...])",
                argument="space",
            )
        choices = [*(self.family.trace.choices.values() if self.family else ()), *hyper]
        check_choices(len(choices), sum(c.size for c in choices if isinstance(c, Options)))
        return choices

    @cached_property
    def places(self) -> dict[str, int]:
        return {choice.name: place for place, choice in enumerate(self.choices)}

    @cached_property
    def known_keys(self) -> set[str]:
        """The flat keys of all choices and constants."""
        network = self.family.widest.trace.choices if self.family else {}
        return {*network, *(key for key, _ in leaves(self._tree))}

    @cached_property
    def row_keys(self) -> list[str]:
        """The keys under which rows may hold a candidate's values."""
        keys = [choice.key for choice in self.choices]
        for branch in self.choices:
            for key, leaf in leaves(branch, branch.key):
                if isinstance(leaf, Constant):
                    keys += flatten({key: leaf.value})
        return list(dict.fromkeys(keys))

    def point(self, genes: Mapping[str, Any]) -> list[float]:
        """A unit for each choice, NaN where the genes leave it unread."""
        return [c.unit(genes[c.name]) if c.name in genes else math.nan for c in self.choices]

    def walk(self, pick: Pick) -> Candidate:
        """The candidate that results when `pick` decides each choice as it is read."""
        reading = Reading(pick)
        config, arch = {}, None
        if self.family:
            for _ in self.family.stages(reading.option):
                pass
            choices = self.family.trace.choices
            config = {name: choices[name].options[gene] for name, gene in reading.genes.items()}
            arch = format_text(reading.values, self.family)
        if self._tree:
            config = reading.finish(config | reading.read(self._tree))
        return Candidate(reading.genes, reading.values, config, arch)

    def named(self, given: Arch) -> dict[str, Any]:
        """The values that a row or text form gives: a whole network, and any other choices."""
        values = self._values_of(given)
        if self.family:
            values |= Space(self.family).candidate(values).values
        whole = self.walk(lambda choice: choice.match_or(values, 0.5))
        return {key: value for key, value in whole.values.items() if key in values}

    def spell(self, values: Mapping[str, Any]) -> str:
        """The text form, followed by the choices that it does not cover."""
        if self.family is None:
            return format_text(values, None)
        others = {k: v for k, v in values.items() if k not in self.family.trace.choices}
        return ",".join(filter(None, [self.format(values), format_text(others, None)]))

    def stages(self, arch: Arch) -> Iterator[Stage]:
        return self.network.stages(self.decide(arch))

    def counts(self, candidate: Candidate) -> dict[str, int]:
        """As `cost`, without the checks that a candidate has passed already."""
        config = candidate.config
        return self.network.counter.count(self.network.replay(lambda name, _: config[name]))

    def sample(self, rng: random.Random) -> Candidate:
        return self.walk(lambda choice: choice.gene(rng.random()))

    def from_genes(self, genes: Mapping[str, Any], repeat: int = 0) -> Candidate:
        candidate = self.walk(lambda choice: genes[choice.name])
        candidate.repeat = repeat
        return candidate

    def candidate(self, given: Arch, rng: random.Random | None = None) -> Candidate:
        """The candidate that a dict, row or text form names. `rng` decides what it leaves open."""
        values = self._values_of(given)
        if rng is None:
            return self.walk(functools.partial(_required, values))
        if "status" not in values:  # A row has metrics beside its choices.
            self._refuse_unknown(values if isinstance(given, str) else flatten(given))
        return self.walk(lambda choice: choice.match_or(values, rng.random()))

    def everything(self) -> Iterator[Candidate]:
        """Each candidate of a finite space, in the order written."""
        path: list[int] = []
        sizes: list[int] = []

        def pick(choice: Choice) -> Any:
            sizes.append(choice.size or 1)
            if len(path) < len(sizes):
                path.append(0)
            return choice.nth(path[len(sizes) - 1])

        while True:
            sizes.clear()
            yield self.walk(pick)
            while path and path[-1] + 1 == sizes[len(path) - 1]:
                path.pop()
            if not path:
                return
            path[-1] += 1

    @cached_property
    def size(self) -> float:
        """The number of candidates. For a large conditional space it is Knuth's estimate."""
        sizes = {choice.name: choice.size or 0 for choice in self.choices}
        if not all(sizes.values()):
            return math.inf
        rng = random.Random(0)
        products = [math.prod(map(sizes.__getitem__, self.sample(rng).genes)) for _ in range(200)]
        if not self.conditional:
            return products[0]
        if max(products) <= 20_000:
            counted = sum(1 for _ in itertools.islice(self.everything(), 20_001))
            if counted <= 20_000:
                return counted
        return max(20_001, sum(products) // len(products))

    @cached_property
    def conditional(self) -> bool:
        """Whether some choices are read only by some candidates."""
        in_network = self.family is not None and self.family.trace.conditional
        return in_network or any(choice.name != choice.key for choice in self.choices)

    @property
    def identity(self) -> dict[str, str]:
        """What must stay the same for recorded scores to hold, part by part.

        Ranges, lists of options and `only` are not among it: they say which candidates there are,
        and alter the score of none.
        """
        parts = dict(self.family.widest.identity) if self.family else {}
        fixed: dict[str, Any] = {}
        for key, leaf in _trunk(self._tree):
            if isinstance(leaf, Constant):
                fixed[key] = leaf.value
            else:
                fixed[key] = leaf.function if isinstance(leaf, Computed) else "a choice"
        return parts | parts_of(fixed)

    @property
    def option_identities(self) -> dict[str, str]:
        """A digest of each option that rows only give a name for, such as a function or a model."""
        found: dict[str, list[Any]] = {}
        for key, leaf in leaves(self._tree):
            if isinstance(leaf, Computed):
                found.setdefault(key, []).append(leaf.function)
            elif isinstance(leaf, Constant):
                for name, value in flatten({key: leaf.value}).items():
                    if not is_data(value):
                        found.setdefault(f"{name}={to_text(plain(value))}", []).append(value)
            elif type(leaf) is Options:
                for label, option in zip(leaf.labels, leaf.options, strict=True):
                    if not is_data(option):
                        found.setdefault(f"{key}={to_text(label)}", []).append(option)
                    elif isinstance(option, str):
                        reads.mention(option)
        # Several branches may hold one option.
        return {
            name: digest(sorted({digest(parts_of({"": value})) for value in values}))
            for name, values in found.items()
        }

    def recorded(self, choices: Mapping[str, Any]) -> Candidate | None:
        """The candidate of an earlier result, or None if the space no longer has it."""
        try:
            candidate = self.candidate(choices)
        except InputError:
            return None
        return candidate if candidate.values == choices else None

    def _values_of(self, given: Arch) -> dict[str, Any]:
        """The given values under flat keys, not yet checked against the choices' options."""
        if self.family and self.family.parse and self._is_unquoted_text(given):
            given = repr(given)
        if isinstance(given, str):
            values = parse_text(given, self.family, list(map(str, self.hyper)))
            self._refuse_unknown(values)
            return values
        if not isinstance(given, Mapping):
            raise InputError(f"{given!r} is neither a dict of choices nor a text form in quotes")
        return flat_values(given)

    def _is_unquoted_text(self, given: Any) -> bool:
        """Some published text forms are Python literals: a list of tokens, or a dict of lists."""
        if isinstance(given, Mapping):
            has_lists = any(isinstance(value, list) for value in given.values())
            return has_lists and self.known_keys.isdisjoint(given)
        return isinstance(given, list | tuple)

    def _refuse_unknown(self, values: Mapping[str, Any]) -> None:
        for name in values.keys() - self.known_keys:
            if not any(within(name, key) or within(key, name) for key in self.known_keys):
                raise unknown_choice(name, [choice.key for choice in self.choices])

    def decide(self, arch: Arch) -> Decide:
        values = self._values_of(arch)
        return lambda choice: choice.options[_required(values, choice)]

    def _part(self, arch: Arch) -> Candidate:
        """What a text form covers: the network alone, if there is one."""
        if self.family and self.hyper:
            return Space(self.family).candidate(self._values_of(arch))
        return self.candidate(arch)


def flat_values(values: Mapping[str, Any], depth: int = 1) -> dict[str, Any]:
    """Each container appears both whole and item by item."""
    flat = {str(key): value for key, value in values.items()}
    for key, value in list(flat.items()):
        check_depth(key, depth)
        if isinstance(value, Mapping | list | tuple):
            items = value.items() if isinstance(value, Mapping) else enumerate(value)
            flat |= flat_values({f"{key}/{name}": item for name, item in items}, depth + 1)
    return flat


def _trunk(tree: Mapping[str, Any]) -> Iterator[tuple[str, Choice | Constant]]:
    """The choices and constants that every candidate has."""
    branches: list[str] = []
    for key, leaf in leaves(tree):
        if not any(within(key, branch) for branch in branches):
            yield key, leaf
            if isinstance(leaf, Branch):
                branches.append(key)


def _required(values: Mapping[str, Any], choice: Choice) -> Any:
    gene = choice.match(values)
    if gene is None:
        raise InputError(f"{choice.key} is missing; it is one of {choice}")
    return gene


def as_space(value: Any) -> Space:
    if isinstance(value, Space):
        return value
    if isinstance(value, Mapping):
        return Space(hyper=value)
    hint = f"; call it, as in {value.__name__}()" if inspect.isfunction(value) else ""
    raise InputError(
        f"space: {plain(value)} is neither a Space nor a dict of Tune parameters{hint}",
        argument="space",
    )

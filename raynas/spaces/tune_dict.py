"""Tune's parameter dicts, as trees whose leaves are choices and constants."""

import math
import random
import zlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from raynas.errors import InputError, listing
from raynas.input_limits import check_choices, check_depth
from raynas.isolation.configs import copied
from raynas.plain import flatten, from_text, plain
from raynas.spaces.choices import Choice, Computed, Options, Pick, Range
from raynas.spaces.distributions import as_domain, contents, is_grid, refuse_domains_inside
from raynas.system.scoped import seeded


@dataclass
class Constant:
    value: Any


class Branch(Options):
    """A choice among dicts or further domains. Rows hold the chosen one's leaves."""

    def __init__(self, name: str, key: str, trees: list[Any]) -> None:
        super().__init__(name, [f"#{index}" for index in range(len(trees))], key)
        self.trees = trees

    def match(self, given: Mapping[str, Any]) -> int | None:
        mine = {key: plain(value) for key, value in given.items() if within(key, self.key)}
        wanted = flatten(mine, lists=True)
        if not wanted:
            return None
        fits, reasons = [], []
        for gene, tree in enumerate(self.trees):
            reading = Reading(lambda choice: choice.match_or(given, 0.5))
            try:
                reading.read(tree, self.key, chosen=True)
            except InputError as error:
                reasons.append(str(error))
                continue
            offered = flatten(reading.values, lists=True)
            if all(
                key in offered and _equals(value, offered[key]) for key, value in wanted.items()
            ):
                fits.append((len(offered), gene))
        if not fits:
            values = listing(f"{key}={value}" for key, value in wanted.items())
            raise InputError("; ".join([f"{self.key}: no option has {values}", *reasons]))
        return min(fits)[1]

    def __str__(self) -> str:
        return f"{self.size} alternatives"


def _equals(given: Any, value: Any) -> bool:
    return bool(given == value or (isinstance(given, str) and from_text(given) == value))


def within(key: str, parent: str) -> bool:
    return key == parent or key.startswith(f"{parent}/")


def _children(node: Any) -> list[tuple[Any, Any]]:
    if isinstance(node, dict):
        return list(node.items())
    return list(enumerate(node)) if type(node) in (list, tuple) else []


def _like(node: Any, children: list[tuple[Any, Any]]) -> Any:
    return dict(children) if isinstance(node, dict) else type(node)(item for _, item in children)


def _join(parent: str, child: Any) -> str:
    return f"{parent}/{child}" if parent else str(child)


def tree_of(node: Any, name: str = "", key: str = "", depth: int = 1) -> Any:
    """Put a `Choice` in place of each Tune domain, and a `Constant` around all else."""
    from ray.tune.search import sample

    check_depth(key, depth)
    node = as_domain(node, key)
    if is_grid(node):
        node = sample.Categorical(node["grid_search"])
    if isinstance(node, sample.Categorical):
        check_choices(1, len(node.categories))
        trees = [
            tree_of(item, f"{name}[{i}]", key, depth + 1) for i, item in enumerate(node.categories)
        ]
        if all(isinstance(tree, Constant) and not isinstance(tree.value, dict) for tree in trees):
            return Options(name, node.categories, key)
        return Branch(name, key, trees)
    if isinstance(node, sample.Function):
        return Computed(name, key, node.func if node.pass_config else lambda _: node.func())
    if isinstance(node, sample.Float | sample.Integer):
        return _range(node, name, key)
    if isinstance(node, sample.Domain):
        return Computed(name, key, lambda _: node.sample())
    children = [
        (k, tree_of(item, _join(name, k), _join(key, k), depth + 1)) for k, item in _children(node)
    ]
    if not children:
        refuse_domains_inside(node, key)
    if all(isinstance(child, Constant) for _, child in children):
        return Constant(node)
    return _like(node, children)


def _range(domain: Any, name: str, key: str) -> Range:
    from ray.tune.search import sample

    sampler, step = domain.get_sampler(), None
    if isinstance(sampler, sample.Quantized):
        step = sampler.q
        sampler = sampler.sampler
    low, high = float(domain.lower), float(domain.upper)
    if isinstance(domain, sample.Integer):
        step = int(step or 1)
        # Tune leaves out the upper bound of integers, unless they come in larger steps.
        low, high = math.ceil(low / step) * step, int(high - (step == 1)) // step * step
    elif step is not None:
        step = float(step)
    if not low <= high:
        raise InputError(f"{key}: the range {domain.domain_str} is empty", argument="space")
    normal = (sampler.mean, sampler.sd) if isinstance(sampler, sample.Normal) else None
    return Range(name, key, low, high, step, isinstance(sampler, sample.LogUniform), normal)


def leaves(tree: Any, key: str = "") -> Iterator[tuple[str, Choice | Constant]]:
    """Every choice and constant, on every branch, with its key."""
    if isinstance(tree, Choice | Constant):
        yield key, tree
    if isinstance(tree, Branch):
        for option in tree.trees:
            yield from leaves(option, key)
    for name, child in _children(tree):
        yield from leaves(child, _join(key, name))


class Reading:
    """One pass through a space, which keeps the genes picked and the values for the row."""

    def __init__(self, pick: Pick) -> None:
        self.pick = pick
        self.genes: dict[str, Any] = {}
        self.values: dict[str, Any] = {}
        self._computing: set[str] = set()
        self._has_computed = False

    def option(self, choice: Options) -> Any:
        gene = self.genes.get(choice.name)
        if gene is None:
            gene = self.genes[choice.name] = self.pick(choice)
            self.values[choice.key] = choice.labels[gene]
        return choice.options[gene]

    def read(self, node: Any, key: str = "", chosen: bool = False) -> Any:
        """The values of a tree. `Computed` choices stay in place until `finish`."""
        if isinstance(node, Constant):
            if chosen:  # What tells one branch from another belongs in the row.
                self.values.update(flatten({key: plain(node.value)}))
            return node.value
        if isinstance(node, Branch):
            gene = self.genes[node.name] = self.pick(node)
            return self.read(node.trees[gene], key, chosen=True)
        if isinstance(node, Options):
            return self.option(node)
        if isinstance(node, Range):
            self.values[key] = self.genes[node.name] = self.pick(node)
            return self.values[key]
        if isinstance(node, Computed):
            self._has_computed = True
            gene = self.genes[node.name] = self.pick(node)
            self.values[key] = plain(gene[0]) if isinstance(gene, tuple) else None
            return node
        return _like(node, [(k, self.read(v, _join(key, k), chosen)) for k, v in _children(node)])

    def finish(self, config: Any) -> Any:
        """Run the `sample_from` functions, each after those whose values it reads."""
        return self.resolve(config, config) if self._has_computed else config

    def resolve(self, node: Any, config: Any) -> Any:
        """A part of `config`, with values in place of its `Computed` choices."""
        if isinstance(node, Computed):
            return self._compute(node, config)
        children = _children(node)
        resolved = [(key, self.resolve(child, config)) for key, child in children]
        same = all(old is new for (_, old), (_, new) in zip(children, resolved, strict=True))
        return node if same else _like(node, resolved)

    def _compute(self, choice: Computed, config: Any) -> Any:
        if not isinstance(self.genes[choice.name], tuple):
            if choice.name in self._computing:
                raise InputError(f"{choice.key}: sample_from depends on its own value")
            self._computing.add(choice.name)
            seeds = [gene for gene in self.genes.values() if not isinstance(gene, tuple)]
            with seeded(zlib.crc32(repr((choice.name, seeds)).encode())):
                value = choice.function(_View(config, self, config))
                if any(map(is_grid, contents(value))):
                    raise InputError(
                        f"{choice.key}: sample_from gives one value for each candidate, so its "
                        "grid_search would not be swept. Search a position with "
                        "tune.grid_search([0, 1]), and let sample_from return the value there",
                        argument="space",
                    )
                inner = Reading(lambda other: other.gene(random.random()))  # It may be a domain.
                value = inner.finish(inner.read(tree_of(value, choice.name, choice.key)))
            self.genes[choice.name] = (value,)
            self.values[choice.key] = plain(value)
        return self.genes[choice.name][0]


class _View(Mapping[str, Any]):
    """The config as `sample_from` reads it: `config["a"]`, or the older `spec.config.a`."""

    def __init__(self, node: dict[str, Any], reading: Reading, config: Any) -> None:
        self._node, self._reading, self._config = node, reading, config
        self._given: dict[str, Any] = {}

    def __getitem__(self, key: str) -> Any:
        if key not in self._given and isinstance(self._node[key], dict):
            self._given[key] = _View(self._node[key], self._reading, self._config)
        elif key not in self._given:
            value = self._reading.resolve(self._node[key], self._config)
            # Copied to protect the space, but for a model: an optimizer needs the config's own.
            self._given[key] = value if hasattr(value, "parameters") else copied(value)
        return self._given[key]

    def __getattr__(self, key: str) -> Any:
        if key in self._node:
            return self[key]
        if key == "config":
            return self
        raise AttributeError(f"the config has no {key!r}")

    def __iter__(self) -> Iterator[str]:
        return iter(self._node)

    def __len__(self) -> int:
        return len(self._node)

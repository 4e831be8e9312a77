"""Networks as chains of stage instances, which are the rows of a latency table."""

import itertools
import random
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from types import CellType, FunctionType, MethodType
from typing import Any

import torch
from torch import Tensor, nn

from raynas.networks.modules import with_closure
from raynas.spaces.counting import Counter, Shapes, StageCount
from raynas.spaces.family import PRECISION, Family
from raynas.spaces.stage import Stage
from raynas.spaces.tensors import outline
from raynas.tracking.fingerprint import digest

PATIENCE = 2000  # `trace` ends after so many networks in a row without a new instance.
MOST_ARGUMENT_CHARACTERS = 200
IN_INT8 = " int8"  # The ending of the text of a stage that is quantised.

Config = Mapping[str, Any]
Sizes = tuple[int, int, int]  # MACs, parameters, and the numbers that it reads and writes.


@dataclass(frozen=True, eq=False)
class StageInstance:
    """A stage together with the shape of its input."""

    text: str  # With `input`, it names the instance in a table.
    input: str
    sizes: Sizes
    stage: Stage
    inputs: Any  # With its tensors on the meta device.

    @property
    def is_int8(self) -> bool:
        return self.text.endswith(IN_INT8)

    @property
    def layers(self) -> str:
        """Equal for a model's blocks that differ only in their names and weights."""
        is_block = isinstance(self.stage.make, MethodType) and "#" in self.text
        return self.text.rpartition("#")[2] if is_block else self.text

    def __str__(self) -> str:
        return f"{self.text} on the input {self.input}"


class StageInstances:
    """Lists the stage instances of a family's networks, with shapes from the counter of MACs."""

    def __init__(self, family: Family, batch: int) -> None:
        self.family, self.spec = family, family.input_spec
        self.input = " + ".join("x".join(map(str, [batch, *x.shape])) for x in self.spec)
        self._counter = family.counter if batch == 1 else Counter(self.spec, batch)
        self._by_count: dict[StageCount, StageInstance] = {}
        self._by_text: dict[tuple[str, str], StageInstance] = {}
        self._in_int8: dict[StageInstance, StageInstance] = {}

    def of(self, config: Config) -> list[StageInstance]:
        chain, shapes = [], self._counter.input_shapes
        for stage in self.family.replay(lambda name, _: config[name]):
            counted = self._counter.counted(stage, shapes)
            if counted not in self._by_count:
                new = self._instance(stage, shapes, counted)
                self._by_count[counted] = self._by_text.setdefault((new.text, new.input), new)
            chain.append(self._by_count[counted])
            shapes = counted.outputs(shapes + counted.made)
        return list(map(self._quantised, chain)) if self.family.is_int8(config) else chain

    def _quantised(self, instance: StageInstance) -> StageInstance:
        if instance not in self._in_int8:
            self._in_int8[instance] = replace(instance, text=instance.text + IN_INT8)
        return self._in_int8[instance]

    def build(self, config: Config) -> nn.Module:
        return self.family.build(lambda choice: config[choice.name])

    def _instance(self, stage: Stage, shapes: Shapes, counted: StageCount) -> StageInstance:
        """Tensors that the stage only passes through do not count as its input."""
        nesting, *given = self._counter.examples(shapes)
        values = self._counter.examples(shapes + counted.made)
        _, *outputs = counted.outputs(tuple(range(len(values))))
        read = [x for place, x in enumerate(given, 1) if place not in outputs]
        written = [values[at] for at in outputs if at >= len(shapes)]
        numbers = sum(x.numel() for x in (*read, *written) if isinstance(x, Tensor))
        sizes = counted.macs, counted.params, numbers
        inputs = nesting.unflatten(given)
        return StageInstance(_text(stage), _shapes(read), sizes, _fixed(stage), inputs)

    def configs(self, seed: int = 0) -> Iterator[Config]:
        """The networks of all first and of all last options, then random ones without end."""
        rng = random.Random(seed)
        for place in (0, -1):
            yield self._config(dict.fromkeys(self.family.trace.choices, place), rng)
        precisions = self.family.trace.choices[PRECISION].size if self.family.has_int8 else 0
        for number in itertools.count():  # Precisions take turns, so that few networks cover both.
            yield self._config({PRECISION: number % precisions} if precisions else {}, rng)

    def _config(self, genes: Mapping[str, int], rng: random.Random) -> Config:
        choices = self.family.trace.choices.items()
        return {name: c.options[genes.get(name, rng.randrange(c.size))] for name, c in choices}

    def trace(self) -> Iterator[StageInstance]:
        """The distinct instances, in the order of `configs`, so common ones come early."""
        found: set[StageInstance] = set()

        def new(config: Config) -> list[StageInstance]:
            instances = [x for x in dict.fromkeys(self.of(config)) if x not in found]
            found.update(instances)
            return instances

        fruitless, configs, rng = 0, self.configs(), random.Random(0)
        while fruitless < PATIENCE:
            yield from (instances := new(next(configs)))
            fruitless = 0 if instances else fruitless + 1
        for genes in self.family.trace.widening:  # These reach branches that chance does not.
            yield from new(self._config(genes, rng))


def _shapes(leaves: Iterable[Any]) -> str:
    """Like `1x3x32x32`, and with a `+` between the parts of a tuple."""
    texts = ("x".join(map(str, x.shape)) if isinstance(x, Tensor) else str(x) for x in leaves)
    return " + ".join(texts) or "nothing"


def _text(stage: Stage) -> str:
    """The call as its author wrote it. Where that does not say all, a digest of its layers does."""
    names = [*[""] * len(stage.args), *(f"{name}=" for name in stage.kwargs)]
    make, *values = map(_written, [stage.make, *stage.args, *stage.kwargs.values()])
    arguments = ", ".join(f"{k}{x or '...'}" for k, x in zip(names, values, strict=True))
    if make and all(values) and len(arguments) <= MOST_ARGUMENT_CHARACTERS:
        return f"{make}({arguments})"
    module = outline(stage)
    # A method's object tells stages apart, as their names do. Lambdas may be alike under any name.
    name = stage.name if isinstance(stage.make, MethodType) else type(module).__name__
    return f"{name}({arguments[:MOST_ARGUMENT_CHARACTERS]}) #{_structure(module)}"


def _written(value: Any) -> str | None:
    if value is None or type(value) in (bool, int, float, str):
        return repr(value)
    if isinstance(value, list | tuple):
        items = list(map(_written, value))
        return None if None in items else f"[{', '.join(filter(None, items))}]"
    if isinstance(value, type | FunctionType) and "<" not in value.__qualname__:
        return value.__qualname__
    return None


def _structure(module: nn.Module) -> str:
    """A digest of layers and sizes, which is the same on another machine and with other weights."""
    layers = []
    for path, layer in module.named_modules():
        settings: Any = layer.extra_repr()
        if isinstance(layer, torch.fx.GraphModule):
            settings = [node.name for node in layer.graph.nodes]
        elif not type(layer).__module__.startswith("torch."):  # Theirs change with the release.
            settings = {k: _written(x) for k, x in vars(layer).items() if not k.startswith("_")}
            if "train" in settings:  # Being held in `eval` mode does not change its latency.
                del settings["train"]
                settings["training"] = True
        layers.append((path, type(layer).__name__, settings))
    return digest([layers, [list(tensor.shape) for tensor in module.parameters()]])[:8]


def _fixed(stage: Stage) -> Stage:
    """The stage, with a snapshot of its closures' variables, which the generator's loop changes."""

    def fixed(value: Any) -> Any:
        if not (isinstance(value, FunctionType) and value.__closure__):
            return value
        return with_closure(value, [CellType(cell.cell_contents) for cell in value.__closure__])

    kwargs = {name: fixed(value) for name, value in stage.kwargs.items()}
    return Stage(stage.name, fixed(stage.make), *map(fixed, stage.args), **kwargs)

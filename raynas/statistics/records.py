"""What is found out about a network, whether it is a module or an ONNX file."""

from __future__ import annotations

import math
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from raynas.plain import metric_value
from raynas.statistics import fields, tables
from raynas.statistics.fields import Shape

Row = dict[str, Any]


@dataclass
class Values:
    """One tensor. Its mean and deviation are over all the arrays that it has observed."""

    dtype: str
    shape: Shape | None
    bits: int
    seen: int = 0
    mean: float = 0.0
    squares: float = 0.0  # The sum of squared distances from the mean.

    def observe(self, array: np.ndarray) -> None:
        if array.size and array.dtype.kind not in "OSUc":
            with np.errstate(all="ignore"):
                wide = array.astype(np.float64 if array.size < 2**24 else np.float32)
                self.merge(array.size, float(wide.mean()), float(wide.var()) * array.size)

    def merge(self, count: int, mean: float, squares: float) -> None:
        if count:
            gap, total = mean - self.mean, self.seen + count
            self.squares += squares + gap * gap * self.seen * count / total
            self.mean, self.seen = self.mean + gap * count / total, total

    def row(self, batch: int = 1) -> Row:
        count = None if self.shape is None else math.prod(self.shape) // batch
        return {
            "dtype": self.dtype,
            "shape": None if self.shape is None else list(self.shape),
            "mean": self.mean if self.seen else None,
            "std": math.sqrt(self.squares / self.seen) if self.seen else None,
            "count": count,
            "bits": self.bits,
            "bytes": None if count is None else -(-count * self.bits // 8),
        }


@dataclass
class Layer:
    """One call of a layer, or one operation outside any."""

    name: str
    kind: str
    inputs: list[Shape | None]
    outputs: list[Values]
    macs: int = 0
    uncounted: list[str] = field(default_factory=list)
    reads: list[str] = field(default_factory=list)  # The layers and inputs that it reads.
    receptive_field: list[int | str] | None = None
    stride: list[float] | None = None

    def with_field(self, reach: fields.Field | None) -> Layer:
        self.receptive_field, self.stride = fields.summary(reach)
        return self


class Statistics:
    """What `stats` returns. Print it for the tables. All counts are for one input."""

    def __init__(
        self,
        inputs: dict[str, Shape],
        parameters: dict[str, Values],
        layers: list[Layer],
        batch: int = 1,
    ) -> None:
        self.inputs = {name: list(shape) for name, shape in inputs.items()}
        self.parameters: list[Row] = [{"name": name} | x.row() for name, x in parameters.items()]
        self.operations: list[Row] = [
            {
                "name": layer.name,
                "class": layer.kind,
                "inputs": [None if shape is None else list(shape) for shape in layer.inputs],
                "outputs": [values.row()["shape"] for values in layer.outputs],
                "receptive_field": layer.receptive_field,
                "stride": layer.stride,
                "macs": layer.macs // batch,
                "uncounted": layer.uncounted,
                "reads": layer.reads,
            }
            for layer in layers
        ]
        self.activations = [
            {"name": layer.name + (f":{place}" if place else ""), "class": layer.kind}
            | values.row(batch)
            for layer in layers
            for place, values in enumerate(layer.outputs)
        ]
        self.params: int = sum(row["count"] for row in self.parameters)
        self.macs: int = sum(layer.macs // batch for layer in layers)
        self.uncounted = dict(Counter(name for layer in layers for name in layer.uncounted))

    def __repr__(self) -> str:
        missing = f", without {', '.join(self.uncounted)}" if self.uncounted else ""
        return f"<Statistics: {self.params:,} parameters, {self.macs:,} MACs{missing}>"

    def __str__(self) -> str:
        return tables.text(self)

    def as_dict(self) -> Row:
        """As `raynas stats --json` prints it. JSON has no NaN, so such a mean is None."""

        def finite(rows: list[Row]) -> list[Row]:
            return [row | {key: metric_value(row[key]) for key in ("mean", "std")} for row in rows]

        return {
            "params": self.params,
            "macs": self.macs,
            "param_bytes": tables.total(self.parameters, "bytes"),
            "activation_count": tables.total(self.activations, "count"),
            "activation_bytes": tables.total(self.activations, "bytes"),
            "uncounted": self.uncounted,
            "inputs": self.inputs,
            "parameters": finite(self.parameters),
            "operations": self.operations,
            "activations": finite(self.activations),
        }

    def write_graph(self, folder: Path | str) -> None:
        """Write the operations as a graph, for `tensorboard --logdir FOLDER`."""
        from raynas.statistics import board

        board.write(self, Path(folder).expanduser())


def unique(name: str, taken: Counter[str]) -> str:
    """`conv`, then `conv#2` for its second call."""
    taken[name] += 1
    return name if taken[name] == 1 else unique(f"{name}#{taken[name]}", taken)

"""The statistics of an ONNX file, from its graph."""

import contextlib
import re
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from onnx import NodeProto, helper

from raynas.errors import InputError, listing
from raynas.input_limits import checked_shape
from raynas.networks.macs import Counts, supplied
from raynas.networks.onnx_graph import Graph, dims_of, dtype_of, every, operator, type_name
from raynas.statistics import arrays, fields, onnx_fields
from raynas.statistics.arrays import Arrays
from raynas.statistics.fields import Shape
from raynas.statistics.onnx_macs import macs_of
from raynas.statistics.onnx_shapes import Shapes
from raynas.statistics.records import Layer, Statistics, Values, unique
from raynas.system.progress import say

_VIEWS = ("Reshape", "Flatten", "Squeeze", "Unsqueeze", "Transpose", "Identity", "Dropout")


def measure(path: Path, shape: Shape | None, real: Arrays | None, counts: Counts) -> Statistics:
    graph = Graph(path)
    batch = _batch(graph)
    given = _matched(graph, real, batch) if real else _zeros(graph, shape)
    first = next(arrays.batches(given, batch))
    inputs = {name: array.shape for name, array in first.items()}
    shapes = Shapes(graph, inputs)
    made = [x for node in graph.nodes for x in node.output if x and shapes.is_tensor(x)]
    if real or any(shapes.of(name) is None for name in made):
        # Shapes may depend on values, or come from operators that only ONNX Runtime knows.
        with contextlib.nullcontext() if real else contextlib.suppress(InputError):
            seen = _run(graph, made, arrays.batches(given, batch), shapes)
    outputs = {name: _values(shapes.element(name), shapes.of(name)) for name in made}
    if real:
        for name, values in seen.items():
            outputs[name].merge(values.seen, values.mean, values.squares)
    if batch and batch > 1:
        say(f"{path} takes batches of {batch} only. Shapes show that; counts are for one input")
    layers = list(_layers(graph, shapes, inputs, outputs, counts))
    return Statistics(inputs, _parameters(graph), layers, batch or 1)


def _batch(graph: Graph) -> int | None:
    """The size that every input and output starts with, or 1 if it is open."""
    inputs, outputs = list(map(dims_of, graph.inputs)), list(map(dims_of, graph.model.graph.output))
    leading = {dims[0] if isinstance(dims[0], int) else 1 for dims in inputs if dims} or {1}
    if leading != {1}:  # It may be the length of a sequence.
        leading |= {dims[0] for dims in outputs if dims and isinstance(dims[0], int)}
    is_batched = any(dims is None or len(dims) > 1 for dims in inputs)
    # Sequences often come as (time, batch, features).
    seconds = [dims[1] for dims in inputs if dims and len(dims) == 3 and dims[0] != 1]
    if any("batch" in str(dim) or (dim == 1 and leading != {1}) for dim in seconds):
        return None
    return leading.pop() if len(leading) == 1 and is_batched else None


def _fits(dims: list[Any] | None, shape: Shape) -> bool:
    pairs = zip(dims or (), shape, strict=False)
    same_rank = dims is None or len(dims) == len(shape)
    return same_rank and all(isinstance(dim, str) or dim == size for dim, size in pairs)


def _written(dims: list[Any] | None) -> str:
    return "unknown" if dims is None else f"[{', '.join(str(dim or '?') for dim in dims)}]"


def _zeros(graph: Graph, shape: Shape | None) -> Arrays:
    """Zeros. `shape` is that of the first input, and of any other that is open and like it."""
    given = {}
    symbols: dict[Any, int] = {}
    for place, value in enumerate(graph.inputs):
        dims: Any = dims_of(value)
        sizes = [symbols.get(dim, dim) for dim in dims or ()]
        if sizes and isinstance(sizes[0], str):
            sizes[0] = 1
        is_open = dims is None or any(isinstance(size, str) for size in sizes)
        if shape is not None and (is_open or not place):
            sizes = [sizes[0] if sizes else 1, *shape]
        elif sum(isinstance(size, str) for size in sizes) == 1 and "batch" in str(sizes):
            sizes = [1 if isinstance(size, str) else size for size in sizes]
        elif is_open:
            raise InputError(
                f"{graph.path} leaves the shape of its input {value.name} open: {_written(dims)}. "
                "Give it without the batch, as in --shape 3,224,224, or give a real --input"
            )
        if not _fits(dims, tuple(sizes)):
            raise InputError(
                f"{graph.path}: its input {value.name} has the shape {_written(dims)}, which "
                f"{sizes} does not fit. --shape leaves out the batch; inputs of several shapes "
                "need a real --input"
            )
        symbols |= {
            d: s for d, s in zip(dims or (), sizes, strict=False) if d and isinstance(d, str)
        }
        checked_shape(sizes[1:])
        given[value.name] = np.broadcast_to(np.zeros((), dtype_of(value)), sizes)
    return given


def _matched(graph: Graph, real: Arrays, batch: int | None) -> Arrays:
    """The arrays under the names of the file's inputs, and in their types."""
    names = [value.name for value in graph.inputs]
    is_unnamed = len(real) == 1 or all(name.startswith("arr_") for name in real)
    in_order = is_unnamed and len(real) == len(names)
    if set(real) != set(names) and not in_order:
        raise InputError(f"{graph.path} takes {listing(names)}, but the input has {listing(real)}")
    named, given = dict(zip(names, real.values(), strict=True)) if in_order else real, {}
    for value in graph.inputs:
        dims, array = dims_of(value), named[value.name]
        array = array[None] if dims and array.ndim == len(dims) - 1 else array
        if not _fits(["", *dims[1:]] if batch and dims else dims, array.shape):
            raise InputError(
                f"{graph.path}: its input {value.name} has the shape {_written(dims)}, which an "
                f"array of shape {list(array.shape)} does not fit"
            )
        if batch and array.ndim and len(array) % batch:
            raise InputError(
                f"{graph.path} takes batches of {batch}; there are {len(array)} inputs"
            )
        given[value.name] = array.astype(dtype_of(value), copy=False)
    return given


def _run(
    graph: Graph, names: list[str], batches: Iterator[Arrays], shapes: Shapes
) -> dict[str, Values]:
    seen = {name: Values("", None, 0) for name in names}
    try:
        session = graph.session(names)
        for batch in batches:
            inputs = {name: np.array(array, order="C") for name, array in batch.items()}
            for name, array in zip(names, session.run(names, inputs), strict=True):
                if isinstance(array, np.ndarray):
                    seen[name].observe(array)
                    if shapes.of(name) is None:
                        shapes.note(name, helper.np_dtype_to_tensor_dtype(array.dtype), array.shape)
    except Exception as error:  # Its errors share no other class.
        raise InputError(f"ONNX Runtime cannot run {graph.path} on this input: {error}") from error
    return seen


def _values(element: int, shape: Shape | None) -> Values:
    name = type_name(element)
    bits = re.search(r"\d+", name)
    return Values(name, shape, int(bits[0]) if bits else 8)


def _parameters(graph: Graph) -> dict[str, Values]:
    parameters = {}
    for name, tensor in graph.parameters.items():
        parameters[name] = values = _values(tensor.data_type, tuple(tensor.dims))
        if not graph.missing_file(tensor):
            values.observe(graph.array(name))
    for file in sorted(filter(None, set(map(graph.missing_file, graph.parameters.values())))):
        say(f"{file} is missing, so its weights have no mean or deviation")
    return parameters


def _layers(
    graph: Graph,
    shapes: Shapes,
    inputs: dict[str, Shape],
    outputs: dict[str, Values],
    counts: Counts,
) -> Iterator[Layer]:
    """As for a module, there is no row for work on weights or shapes alone, nor for a view."""
    sources = {name: [name] for name in inputs}
    image = next((name for name, shape in inputs.items() if len(shape) > 2), None)
    reaches: dict[str, fields.Field | None] = {}
    if image:
        reaches[image] = fields.of_input(inputs[image])
    taken = Counter(list(inputs))
    for node in graph.nodes:
        reaches |= dict(zip(node.output, onnx_fields.follow(node, shapes, reaches), strict=True))
        read = [name for inner in every([node]) for name in inner.input if sources.get(name)]
        reads = list(dict.fromkeys(source for name in read for source in sources[name]))
        made, macs = list(filter(None, node.output)), _count(node, shapes, counts)
        if macs == 0 and (not read or node.op_type in _VIEWS or node.op_type in ("Shape", "Size")):
            sources |= dict.fromkeys(made, reads if node.op_type in _VIEWS else [])
            continue
        name = unique(node.name.strip("/") or made[0], taken)
        sources |= {key: [name] for key in made}
        given, results = list(map(shapes.of, read)), [outputs[x] for x in made if x in outputs]
        layer = Layer(name, operator(node), given, results, reads=reads)
        if isinstance(macs, str):
            layer.uncounted = [macs]
        else:
            layer.macs = macs
        yield layer.with_field(reaches[made[0]])


def _count(node: NodeProto, shapes: Shapes, counts: Counts) -> int | str:
    if count := counts.get(operator(node)) or counts.get(node.op_type):
        ends: Any = ([shapes.of(x) for x in names if x] for names in (node.input, node.output))
        return supplied(operator(node), count, *ends)
    return macs_of(node, shapes.of)

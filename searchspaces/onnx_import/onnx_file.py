"""Someone else's ONNX file as a module that can be trained."""

import warnings
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

from raynas.errors import InputError
from raynas.networks.onnx_graph import Graph, dims_of, dtype_of
from raynas.system.progress import say
from searchspaces.onnx_import.onnx_network import OnnxNetwork

OPEN_SIZES = (64, 224)  # Tried in turn where the file leaves a size open.


def shape_of(path: Path) -> tuple[int, ...] | None:
    """The shape of one input, if the file has a single input and fixes its shape."""
    inputs = Graph(Path(path)).inputs
    dims = dims_of(inputs[0]) if len(inputs) == 1 else None
    sizes = tuple(dim for dim in (dims or ())[1:] if isinstance(dim, int))
    return sizes if dims and len(sizes) == len(dims) - 1 else None


def load(path: Path) -> nn.Module:
    """The file's network in `eval` mode, once it has given the outputs that ONNX Runtime gives."""
    graph = Graph(Path(path))
    leading = {dims[0] for dims in map(dims_of, graph.inputs) if dims}
    batch = next((size for size in leading if isinstance(size, int) and len(leading) == 1), None)
    with warnings.catch_warnings(action="ignore"), torch.random.fork_rng(devices=[]):
        network = OnnxNetwork(graph, batch).eval()
        examples = _examples(graph)
        # Two batches as one show whether the graph takes other sizes than the file names.
        if batch and _invalid_reason(network, *map(_stacked, zip(*examples, strict=True))):
            network.only_batch = batch
        for inputs, outputs in examples:
            if reason := _invalid_reason(network, inputs, outputs):
                raise InputError(f"{path} cannot be loaded: as a torch module, {reason}")
    if network.only_batch:
        say(f"{path} works only on batches of {batch}, so larger ones are run in parts, slowly")
    return network


def _examples(graph: Graph) -> list[tuple[list[np.ndarray], list[Any]]]:
    """Two sets of random inputs, with ONNX Runtime's outputs."""
    rng = np.random.default_rng(0)

    def example(session: Any, batch: int, size: int) -> tuple[list[np.ndarray], list[Any]]:
        inputs = {}
        for value in graph.inputs:
            dims, dtype = dims_of(value), dtype_of(value)
            if dims is None:
                raise InputError(f"its input {value.name} has no shape")
            shape = [d if isinstance(d, int) else size if i else batch for i, d in enumerate(dims)]
            drawn = rng.standard_normal(shape) if dtype.kind == "f" else rng.integers(2, size=shape)
            inputs[value.name] = np.asarray(drawn, dtype)
        return list(inputs.values()), session.run(None, inputs)

    # Some files name an open batch, yet take only the one that they were exported with.
    for batch, size in [(batch, size) for batch in (3, 1) for size in OPEN_SIZES]:
        try:
            session = graph.session()
            return [example(session, 1, size), example(session, batch, size)]
        except Exception as error:  # Its errors share no other class.
            cause = error
    raise InputError(f"ONNX Runtime cannot run {graph.path}, so it cannot be checked: {cause}")


def _stacked(parts: Any) -> list[np.ndarray]:
    return [
        np.concatenate(pair) if np.ndim(pair[0]) else pair[0] for pair in zip(*parts, strict=True)
    ]


@torch.no_grad()
def _invalid_reason(
    network: nn.Module, inputs: list[np.ndarray], expected: list[Any]
) -> str | None:
    try:
        given = network(*map(torch.from_numpy, inputs))
    except Exception as error:
        return " ".join(["it fails", *getattr(error, "__notes__", ()), f"with {error!r}"])
    outputs = given if isinstance(given, tuple) else [given]
    for tensor, wanted in zip(outputs, expected, strict=True):
        if not isinstance(wanted, np.ndarray):
            return "it would have an output that is no tensor"
        if tensor.shape != wanted.shape:
            return f"it has an output of shape {list(tensor.shape)}, not {list(wanted.shape)}"
        ours, theirs = tensor.double().numpy(), wanted.astype(float)
        scale = np.abs(theirs[np.isfinite(theirs)]).max(initial=1)
        tolerance = scale * (1e-2 if wanted.dtype == np.float16 else 1e-4)
        if not np.allclose(ours, theirs, 0, tolerance, equal_nan=True):
            return f"its outputs differ from ONNX Runtime's by {np.abs(ours - theirs).max():.2g}"
    return None

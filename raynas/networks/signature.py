"""`Signature`: the names and order of an exported file's inputs and outputs."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, fx, nn

from raynas.networks.batch import Inputs, InputSpec, call, cloned, parameter_names, tensors_in
from raynas.networks.outputs import as_outputs, shaped_like, top_level


class Signature:
    """A network as a `module` that takes tensors in the order of `input_names`.

    From one tensor to one tensor, they are called "input" and "output". Otherwise they have the
    network's own names, and the inputs its order.
    """

    def __init__(self, network: nn.Module, spec: InputSpec, example: Inputs) -> None:
        with torch.no_grad():
            self._outputs = call(network, cloned(example))
        self.is_by_name, own = isinstance(example, dict), parameter_names(network)
        is_plain = spec.is_single and isinstance(self._outputs, Tensor)
        if isinstance(example, dict):
            self.input_names = [name for name in dict.fromkeys([*own, *example]) if name in example]
            specs = sorted(spec, key=lambda x: self.input_names.index(str(x.name)))
            self.example = tuple(example[name] for name in self.input_names)
        else:
            specs, self.example = list(spec), tuple(tensors_in(example))
            self.input_names = ["input"] if is_plain else own[: len(specs)]
        if len(self.input_names) < len(specs):
            self.input_names = [f"input_{place}" for place in range(len(specs))]
        keys = list(top_level(self._outputs))
        self.output_names = [key if isinstance(key, str) else f"output_{key}" for key in keys]
        if isinstance(self._outputs, Tensor):
            self.output_names = ["output"]
        self.free_axes = tuple(
            {0: "batch", 1: x.length} if x.length else {0: "batch"} for x in specs
        )
        tensors = zip(self.output_names, top_level(self._outputs).values(), strict=True)
        self.output_axes = {name: {0: "batch"} for name, x in tensors if x.ndim}
        is_direct = is_plain and not hasattr(network, "input_names")
        self.module = network if is_direct else self._wrapped(network)

    def _wrapped(self, network: nn.Module) -> nn.Module:
        """A module whose `forward` has those parameters, and returns only tensors."""
        graph = fx.Graph()
        inputs = {name: graph.placeholder(name) for name in self.input_names}
        args, named = ((), inputs) if self.is_by_name else (tuple(inputs.values()), {})
        outputs = graph.call_module("network", args, dict(named))
        graph.output(graph.call_function(_only_tensors, (outputs,)))
        module = fx.GraphModule({"network": network}, graph, type(network).__name__)
        module.training = False
        return module

    def by_name(self, inputs: Inputs) -> dict[str, Tensor]:
        if isinstance(inputs, dict):
            return inputs
        return dict(zip(self.input_names, tensors_in(inputs), strict=True))

    def like_the_network(self, run: Callable[..., Any]) -> Callable[..., Any]:
        """Give a function of tensors in order the network's way to be called and to return."""

        def forward(*args: Tensor, **named: Tensor) -> Any:
            tensors = [*args, *(named[name] for name in self.input_names[len(args) :])]
            # In the default layout, as users will pass them.
            tensors = [x.clone(memory_format=torch.contiguous_format) for x in tensors]
            return as_outputs(shaped_like(self._outputs, tensors_in(run(*tensors))))

        return forward


def _only_tensors(outputs: Any) -> Any:
    return shaped_like(outputs, list(top_level(outputs).values()))

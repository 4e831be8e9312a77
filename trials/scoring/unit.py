"""One stage on its shared weights, ready to calibrate or to validate."""

from collections.abc import Mapping

import torch
from torch import Tensor, nn
from torch.utils import _pytree as pytree

from raynas.spaces.stage import Stage
from raynas.spaces.tensors import part_of, slots
from raynas.system.scoped import seeded
from trials.scoring.cuda_graphs import Graphs
from trials.scoring.fusion import fuse
from trials.scoring.graph import Call, Key
from trials.scoring.joint_calibration import JointNorms
from trials.scoring.stage_trace import UNREAD
from trials.training.batch_norm import norms_to_calibrate, start_averaging
from trials.training.channels_last import in_order, set_layout

Outputs = list[Tensor]  # `UNREAD` in place of an input that is passed through.


def built(stage: Stage, weights: Mapping[str, Tensor], device: torch.device) -> nn.Module:
    """The stage's module on its slices. It is seeded, as random tensors may not be saved."""
    with seeded(0), torch.no_grad():
        module = stage.build()
        module.to(device)
        for path, slot, tensor in slots(module):
            tensor.copy_(part_of(weights, f"{stage.name}.{path}", slot))
    return module


class Unit:
    """A stage's module with fused layers, which can switch between calibration and validation."""

    def __init__(self, module: nn.Module, call: Call) -> None:
        self._module, self._norms = module, norms_to_calibrate(module)
        set_layout(module, call.trace.default_layout)
        module.eval()
        self._fused = [] if call.trace.default_layout else fuse(module, call.trace.chains)
        self._statistics = [
            tensor
            for norm in self._norms
            if norm.track_running_stats
            for tensor in (norm.running_mean, norm.running_var)
        ]
        # Folding makes a second copy of the weights.
        self.size = 2 * sum(parameter.nbytes for parameter in module.parameters())

    def calibrate(self) -> None:
        for norm in self._norms:
            start_averaging(norm)
        for fused in self._fused:
            fused.calibrate()

    def statistics(self) -> list[Tensor]:
        return [tensor.clone() for tensor in self._statistics]

    def validate(self, statistics: list[Tensor] | None) -> None:
        if statistics:
            torch._foreach_copy_(self._statistics, statistics)
        for norm in self._norms:
            norm.eval()
        for fused in self._fused:
            fused.validate()

    def __call__(self, call: Call, values: Mapping[Key, Outputs]) -> Outputs:
        return self._forward(call, _inputs_of(call, values))

    def jointly(
        self, call: Call, values: Mapping[Key, Outputs], shape: tuple[int, ...], graphs: Graphs
    ) -> tuple[Outputs, list[Tensor]]:
        """Calibrate on several batches at once. Also gives the moments that `JointNorms` does."""
        for norm in self._norms:
            norm.train()
        for fused in self._fused:
            fused.calibrate()
        inputs, norms = _inputs_of(call, values), JointNorms(self._norms, *shape)
        unread = [x is UNREAD for x in inputs]

        def run(read: list[Tensor]) -> list[Tensor]:
            with norms.replaced() as moments:
                outputs = self._forward(call, _with_unread(read, unread))
            return [*(y for y in outputs if y is not UNREAD), *moments]

        read = [x for x in inputs if x is not UNREAD]
        # A folded weight is made anew for each call, so a graph cannot hold its address.
        is_pure = all(fused.is_plain for fused in self._fused) and self._norms
        found = graphs.call((call.unit, shape), run, read) if is_pure else run(read)
        passed = [at in call.trace.passed_through for at in range(len(call.trace.forms))]
        return _with_unread(found, passed), found[passed.count(False) :]

    def _forward(self, call: Call, inputs: list[Tensor]) -> Outputs:
        trace = call.trace
        if trace.default_layout:
            inputs = [in_order(x) for x in inputs]
        elif trace.writes:
            inputs = [x.clone() for x in inputs]
        outputs = pytree.tree_leaves(self._module(call.nesting.unflatten(inputs)))
        return [
            UNREAD if at in trace.passed_through else _compact(y) for at, y in enumerate(outputs)
        ]


def _inputs_of(call: Call, values: Mapping[Key, Outputs]) -> list[Tensor]:
    return [values[value[0]][value[1]] if value else UNREAD for value in call.inputs]


def _with_unread(tensors: list[Tensor], are_unread: list[bool]) -> list[Tensor]:
    rest = iter(tensors)
    return [UNREAD if is_unread else next(rest) for is_unread in are_unread]


def _compact(tensor: Tensor) -> Tensor:
    """A slice would keep all that it was cut from in the cache."""
    return tensor.clone() if tensor.untyped_storage().nbytes() > tensor.nbytes else tensor

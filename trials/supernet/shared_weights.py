"""Running any network of a family on views of one dict of tensors."""

from collections import OrderedDict
from collections.abc import Collection, Hashable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from raynas.spaces.family import Decide, Family
from raynas.spaces.stage import Stage
from raynas.spaces.tensors import Slot, is_correction, part_of, slots
from trials.data.split import laid_out
from trials.training.channels_last import in_order, is_layout_fault, prepare_training

MOST_MODULES = 512


def by_genes(genes: Mapping[str, int]) -> Decide:
    return lambda choice: choice.options[genes[choice.name]]


def initial_weights(family: Family, names: Collection[str] = ()) -> dict[str, Tensor]:
    """Each tensor, or those in `names`, as initialised by its layer at that layer's largest."""
    trace = family.trace
    wanted = {name: trace.layout.slots[name] for name in names or trace.layout.slots}
    stages = {name.partition(".")[0] for name in wanted}
    found: dict[str, Tensor] = {}
    built = set()
    for genes in trace.widening:
        for stage in family.stages(by_genes(genes)):
            if (stage.name in stages or not names) and (stage.name, stage.recipe) not in built:
                built.add((stage.name, stage.recipe))
                for path, _, tensor in slots(stage.build()):
                    name = f"{stage.name}.{path}"
                    if name not in found or tensor.numel() > found[name].numel():
                        found[name] = tensor.detach().clone()
    for name, slot in wanted.items():
        if found[name].shape != slot.shape:  # No network has it at its largest on every axis.
            values = found[name].flatten()
            found[name] = values[torch.randint(len(values), slot.shape)]
    return {name: found[name] for name in wanted}


class SharedWeights:
    """A super-net's tensors. `forward` runs one network of the family on slices of them.

    The slices are views, so gradients and batch-norm updates go to the shared tensors.
    """

    def __init__(self, family: Family, weights: dict[str, Tensor], device: torch.device) -> None:
        self.family, self.device = family, device
        self.tensors = {
            k: laid_out(x.to(device)) for k, x in weights.items() if not is_correction(k)
        }
        corrections = {k: x.to(device) for k, x in weights.items() if is_correction(k)}
        self._all = self.tensors | corrections
        self.parameters = {
            name: self.tensors[name].requires_grad_()
            for name, slot in family.trace.layout.slots.items()
            if slot.is_trained
        }
        self._modules: OrderedDict[Hashable, tuple[nn.Module, dict[str, Slot]]] = OrderedDict()
        self._in_order: set[Hashable] = set()  # Stages that cannot run channels-last.

    def forward(self, decide: Decide, x: Any) -> Any:
        for stage in self.family.stages(decide):
            x = self.run(stage, x)
        return x

    def run(self, stage: Stage, x: Any) -> Any:
        module, parts = self._module(stage)
        views = {p: part_of(self._all, f"{stage.name}.{p}", slot) for p, slot in parts.items()}
        # Other networks may train a tensor that this one has frozen.
        views |= {p: views[p].detach() for p, slot in parts.items() if not slot.is_trained}
        outputs = self._call(stage, module, views, x)
        for path, slot in parts.items():
            if slot.scattered and not slot.is_trained and len(slot.shape) == 1:
                slot.write_back(views[path], self.tensors[f"{stage.name}.{path}"].data)
        return outputs

    def _call(self, stage: Stage, module: nn.Module, views: dict[str, Tensor], x: Any) -> Any:
        if stage.recipe not in self._in_order:
            try:
                return torch.func.functional_call(module, views, (x,))
            except RuntimeError as error:
                if not is_layout_fault(error):
                    raise
                self._in_order.add(stage.recipe)
        kernels = {path: in_order(view) for path, view in views.items() if view.ndim == 4}
        return torch.func.functional_call(module, views | kernels, (in_order(x),))

    def _module(self, stage: Stage) -> tuple[nn.Module, dict[str, Slot]]:
        recipe = stage.recipe
        if recipe not in self._modules:
            # A resumed training builds other modules, and must draw the same random numbers.
            with torch.random.fork_rng(devices=[]):
                module = stage.build()
            module.to(self.device)
            prepare_training(module)
            self._modules[recipe] = module, {path: slot for path, slot, _ in slots(module)}
            if len(self._modules) > MOST_MODULES:
                self._modules.popitem(last=False)
        self._modules.move_to_end(recipe)
        return self._modules[recipe]

"""The baseline of `refit.py`: Torch-Pruning at one ratio for all layers, and its distillation."""

import copy

import torch
import torch_pruning
from torch import nn

from raynas.networks.batch import call, cloned, tensors_in
from raynas.networks.divergence import Divergence
from raynas.networks.outputs import main_output
from raynas.system.scoped import seeded
from trials.data.data import shuffled
from trials.data.split import CPU
from trials.training.batch_norm import norms_of
from trials.training.channels_last import lay_out, standalone
from trials.training.distillation import FEATURES, LABELS
from trials.training.loop import epoch_seed
from trials.training.network import NetworkTraining

HEAD = 64  # The size of an attention head, in DistilBERT and ViT alike.


def pruned(model, example, ratio):
    """By magnitude: every channel of a ResNet, or the heads and MLP units of a transformer."""
    model, options = copy.deepcopy(model).eval().requires_grad_(True), {}
    linear = {name: x for name, x in model.named_modules() if isinstance(x, nn.Linear)}
    ignored = [list(linear.values())[-1]]
    if hasattr(model, "config"):
        width = model.config.hidden_size
        projections = [
            x for name, x in linear.items() if name.split(".")[-1][:2] in ("q_", "k_", "v_")
        ]
        cut = {*projections, *(x for x in linear.values() if x.out_features > width)} - {*ignored}
        ignored = [x for x in model.modules() if not list(x.children()) and x not in cut]
        ignored = [x for x in ignored if list(x.parameters()) and not isinstance(x, nn.LayerNorm)]
        options = {"num_heads": dict.fromkeys(projections, width // HEAD), "prune_head_dims": False}
        options |= {"prune_num_heads": True, "head_pruning_ratio": ratio - 1e-6}
    with torch.enable_grad():
        torch_pruning.pruner.MetaPruner(
            model,
            example,
            torch_pruning.importance.GroupMagnitudeImportance(p=2),
            pruning_ratio=ratio,
            ignored_layers=ignored,
            round_to=8,
            forward_fn=lambda network, inputs: main_output(call(network, inputs)),
            **options,
        ).step()
    return model


@torch.no_grad()
def recalibrated(network, data):
    """With batch norm's statistics taken again, if the validation split prefers that."""
    if not norms_of(network):
        return network
    other, train = copy.deepcopy(network), data.train.fixed()
    batches = train.rows(shuffled(len(train), 0)).in_order(100, CPU)
    torch.optim.swa_utils.update_bn((inputs for inputs, _ in batches), other)
    return max(network, other.eval(), key=lambda x: accuracy(x, data.valid))


@torch.no_grad()
def accuracy(forward, split):
    batches = split.fixed().in_order(16, CPU)
    right = [main_output(call(forward, x)).argmax(1) == y for x, y in batches]
    return float(torch.cat(right).double().mean())


class Teacher:
    """The loss of `Train(distill=True)`, on the outputs of a ResNet's or DistilBERT's blocks."""

    def __init__(self, original, student):
        self.original, self.channels = original, {}
        for name, block in student.named_modules():
            if type(block).__name__ == "TransformerBlock":
                self.channels[name] = slice(None)
            elif type(block).__name__ == "BasicBlock":  # Its biases tell which were kept.
                biases = original.get_submodule(name).bn2.bias
                self.channels[name] = (block.bn2.bias[:, None] - biases).abs().argmin(1)

    def _run(self, network, inputs):
        found = []
        hooks = [
            network.get_submodule(name).register_forward_hook(
                lambda _, __, y: found.append(tensors_in(y)[-1])
            )
            for name in self.channels
        ]
        outputs = call(network, cloned(inputs))
        for hook in hooks:
            hook.remove()
        return outputs, found

    def outputs_and_loss(self, student, inputs):
        with torch.no_grad():
            original, wanted = self._run(self.original, inputs)
        outputs, found = self._run(student, inputs)
        wanted = [y[:, kept] for y, kept in zip(wanted, self.channels.values(), strict=True)]
        errors = [
            (x - y).square().mean() / y.square().mean() for x, y in zip(found, wanted, strict=True)
        ]
        loss = (1 - LABELS) * Divergence(1)(outputs, original).mean()
        return outputs, loss + FEATURES[bool(norms_of(student))] * torch.stack(errors).mean()


def distilled(student, original, data, recipe, seed):
    student, original = copy.deepcopy(student), copy.deepcopy(original)
    for network in (student, original):
        lay_out(network, data.valid.example(2))
    with seeded(seed):
        training = NetworkTraining(student, recipe, data, CPU, Teacher(original, student))
    train, steps = data.train, len(data.train) // recipe.batch
    for epoch in range(recipe.epochs):
        order = epoch_seed(seed, epoch)
        training.epoch(
            train, train.training_batches(shuffled(len(train), order), steps), epoch, order
        )
    return standalone(student)

"""`fine_tuned`: a trained model, taught the user's own classes."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from raynas.errors import InputError, counted, require_number
from raynas.networks.batch import Inputs, call
from raynas.networks.modules import copy_module
from raynas.networks.outputs import main_output
from raynas.networks.weight_files import read_notes, read_weights, write_weights
from raynas.system.progress import Bar, say
from raynas.system.scoped import seeded
from raynas.tracking.fingerprint import digest
from trials.data.data import Data, shuffled
from trials.data.split import CPU
from trials.training.batch_norm import norms_of
from trials.training.channels_last import lay_out, standalone
from trials.training.loop import epoch_seed
from trials.training.network import NetworkTraining
from trials.training.parallel import device_for
from trials.training.recipe import Recipe, fine_tuning_rate
from trials.training.validation import checked_data

PROBE_EXAMPLES = 4096
BATCH = 32
GENTLER = 5  # The head fits already, so the learning rate is so many times below the usual one.


def fine_tuned(
    model: nn.Module,
    data: Data,
    epochs: int,
    *,
    lr: float | None = None,
    cache: Path | str | None = None,
) -> nn.Module:
    """A copy of a classifier with a new last layer, trained on the data's classes.

    That layer is fitted by logistic regression, and then all layers train for `epochs`, which may
    be 0. The weights are kept in the .safetensors file `cache`, and reused while the arguments stay
    the same.
    """
    require_number("epochs", epochs, 0, whole=True)
    if checked_data(data, "fine_tuned").class_axis != 1 or data.train.targets().ndim != 1:
        raise InputError("fine_tuned needs data with one class for each example", argument="data")
    path = None if cache is None else Path(cache).expanduser()
    if path and (
        path.suffix != ".safetensors" or (path.exists() and "key" not in read_notes(path))
    ):
        raise InputError(f"cache: {path} is not a new .safetensors file", argument="cache")
    network = copy_module(model)
    network.to(CPU, torch.float32)
    network.eval()
    trained_on = {k: x for k, x in data.identity.items() if k.startswith("training")}
    key = digest([network.state_dict(), trained_on, data.classes, epochs, lr])
    with seeded(0):
        head = _new_head(network, data)
        if path and read_notes(path).get("key") == key:
            network.load_state_dict(read_weights(path))
            return network
        say(f"Fine-tuning the model for {data.classes:,} classes: {counted(epochs, 'epoch')}")
        data = data.for_network(network)
        _fit_head(lay_out(network, data.train.example(2)), head, data)
        if epochs:
            usual = fine_tuning_rate("adamw", bool(norms_of(network))) / GENTLER
            _train(network, data, Recipe(epochs, "adamw", lr or usual, BATCH, warmup=epochs / 10))
    standalone(network)
    if path:
        path.parent.mkdir(parents=True, exist_ok=True)
        write_weights(path, network.state_dict(), {"key": key})
    return network


@torch.no_grad()
def _new_head(network: nn.Module, data: Data) -> nn.Linear:
    """Replace the linear layer that gives the scores, and what the model says of its classes."""
    example: Inputs = data.for_network(network).train.example(2)
    outputs: dict[str, Tensor] = {}
    hooks = [
        layer.register_forward_hook(lambda _, __, y, name=name: outputs.update({name: y}))
        for name, layer in network.named_modules()
        if isinstance(layer, nn.Linear)
    ]
    scores = main_output(call(lay_out(network, example), example))
    for hook in hooks:
        hook.remove()
    standalone(network)
    heads = [name for name, y in outputs.items() if scores is not None and y.equal(scores)]
    if not heads:
        raise InputError(
            f"no nn.Linear gives the scores of {type(network).__name__}, so fine_tuned cannot give "
            f"it a new head. Give it {data.classes:,} outputs, and train it yourself",
            argument="model",
        )
    old: Any = network.get_submodule(heads[-1])
    network.set_submodule(heads[-1], head := nn.Linear(old.in_features, data.classes).eval())
    _rename_classes(network, data.class_names or list(map(str, range(data.classes))))
    return head


def _rename_classes(network: Any, names: Sequence[str]) -> None:
    if hasattr(getattr(network, "config", None), "id2label"):
        network.config.id2label = dict(enumerate(names))
        network.config.label2id = {name: label for label, name in enumerate(names)}
    for attribute in ("num_labels", "num_classes"):
        if attribute in vars(network):
            setattr(network, attribute, len(names))


@torch.no_grad()
def _fit_head(network: nn.Module, head: nn.Linear, data: Data) -> None:
    from sklearn.linear_model import LogisticRegression

    examples, features, labels = data.train.sample(PROBE_EXAMPLES), list[Tensor](), []
    batches = examples.scoring_batches(torch.arange(len(examples)), BATCH)
    with head.register_forward_pre_hook(lambda _, x: features.append(x[0])), Bar("The head") as bar:
        for done, (inputs, targets) in enumerate(examples.batches(batches, CPU)):
            bar.show(done / len(batches), f"{done}/{len(batches)} batches")
            call(network, inputs)
            labels.append(targets)
    rows = torch.cat(features)
    scale = float(rows.var(0).mean().sqrt().clamp(min=1e-12))
    fit = LogisticRegression(C=0.1, max_iter=500).fit(rows / scale, torch.cat(labels))
    weight, bias = torch.tensor(fit.coef_ / scale).float(), torch.tensor(fit.intercept_).float()
    if len(weight) == 1:  # For two classes, it gives the second one's score over the first's.
        weight, bias = torch.cat([-weight, weight]) / 2, torch.cat([-bias, bias]) / 2
    head.weight.zero_()[fit.classes_] = weight
    head.bias.fill_(float(bias.min()) - 10)[fit.classes_] = bias  # A class may have no example.


def _train(network: nn.Module, data: Data, recipe: Recipe) -> None:
    device = device_for(True)
    network.to(device)
    training, train = (
        NetworkTraining(network, recipe, data, device, keeps_statistics=True),
        data.train.to(device),
    )
    with Bar("Fine-tuning") as bar:
        for epoch in range(recipe.epochs):
            bar.show(epoch / recipe.epochs, f"epoch {epoch + 1}/{recipe.epochs}")
            seed, steps = epoch_seed(0, epoch), max(1, len(train) // recipe.batch)
            training.epoch(
                train, train.training_batches(shuffled(len(train), seed), steps), epoch, seed
            )

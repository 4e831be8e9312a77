"""Training one network by a `Recipe`."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from raynas.errors import InputError
from raynas.networks.batch import Inputs, call
from raynas.networks.modules import copy_module, hold_in_eval
from trials.data.data import Data
from trials.data.split import Split
from trials.training.batch_norm import norms_of
from trials.training.channels_last import prepare_training
from trials.training.distillation import LABELS, Teacher
from trials.training.loop import EpochSteps, TrainingLoop, parameter_groups
from trials.training.recipe import Recipe

CHECK_STEPS = 50  # Between two checks for divergence.
PRIVATE = "training/"  # The prefix of a checkpoint's tensors that only further training needs.
STATE_KEYS = ("momentum_buffer", "exp_avg", "exp_avg_sq", "step")  # Of SGD and AdamW.


class NetworkTraining:
    """Runs the training loop on one network, with the recipe's precision, regularisers and EMA.

    Gradients go to `training_copy`. After each epoch, `network` holds the weights to score: the
    copy's, or their moving average.
    """

    def __init__(
        self,
        network: nn.Module,
        recipe: Recipe,
        data: Data,
        device: torch.device,
        teacher: Teacher | None = None,
        keeps_statistics: bool = False,
    ) -> None:
        self.network, self.recipe, self.device, self._teacher = network, recipe, device, teacher
        self.training_copy = copy = copy_module(network)
        prepare_training(copy)
        if keeps_statistics or teacher:  # Those of augmented batches would spoil a good start.
            for norm in norms_of(copy):
                hold_in_eval(norm)
        if teacher:  # The original runs without dropout, and its outputs are to be matched.
            for dropout in (x for x in copy.modules() if isinstance(x, nn.Dropout)):
                dropout.p = 0.0
        parameters = {name: p for name, p in copy.named_parameters() if p.requires_grad}
        if not parameters:
            raise InputError("the network has no weights to train")
        self._heads = _AuxiliaryHeads(copy).to(device) if recipe.auxiliary else None
        self._extra = dict(self._heads.named_parameters(f"{PRIVATE}heads")) if self._heads else {}
        parameters |= self._extra
        self._droppable = _droppable(copy) if recipe.drop_path else []
        self._pairs = list(zip(_tensors(network).values(), _tensors(copy).values(), strict=True))
        self._loss = data.loss
        if recipe.label_smoothing:
            self._loss = partial(data.cross_entropy, label_smoothing=recipe.label_smoothing)
        # Only cards without bfloat16 take float16, whose gradients must be scaled.
        old = device.type == "cuda" and not torch.cuda.is_bf16_supported(including_emulation=False)
        self._dtype = torch.float16 if old else torch.bfloat16
        scaler = torch.amp.GradScaler(device.type, enabled=old and bool(recipe.mixed_precision))
        groups, decay = parameter_groups(parameters), recipe.decay
        optimizer = (
            torch.optim.SGD(groups, 0, recipe.momentum, weight_decay=decay, foreach=True)
            if recipe.optimizer == "sgd"
            else torch.optim.AdamW(
                groups, 0, (float(recipe.momentum), 0.999), weight_decay=decay, foreach=True
            )
        )
        prefixes = {key: f"{PRIVATE}{recipe.optimizer}/{key}/" for key in STATE_KEYS}
        self.loop = TrainingLoop(
            "the network", parameters, optimizer, device, recipe.rate, recipe.clip, prefixes, scaler
        )

    def epoch(self, train: Split, batches: Sequence[Tensor], epoch: int, seed: int) -> float:
        """One step for each batch of indices. Returns the mean loss."""
        for layer in self._droppable:
            layer.drop_path = self.recipe.drop_path * epoch / self.recipe.epochs
        steps = self._with_ema(self.loop.steps(train, batches, epoch, seed, self._backward))
        # Read lazily, as a forward pass may replace a buffer.
        buffers = (x for module in (self.training_copy, self.network) for x in module.buffers())
        *_, (_, loss) = self.loop.mean_losses(steps, len(batches), epoch, CHECK_STEPS, buffers)
        if not self.recipe.ema:
            self._update_network(1.0)
        return loss

    def _backward(self, inputs: Inputs, targets: Tensor) -> Tensor:
        with torch.autocast(self.device.type, self._dtype, bool(self.recipe.mixed_precision)):
            if self._teacher:
                outputs, distilled = self._teacher.outputs_and_loss(self.training_copy, inputs)
                loss: Tensor = distilled + LABELS * self._loss(outputs, targets)
            else:
                loss = self._loss(call(self.training_copy, inputs), targets)
            extra = [self._loss(y, targets) for y in self._heads.take()] if self._heads else []
        total = loss + self.recipe.auxiliary * sum(extra) if extra else loss
        self.loop.scaler.scale(total).backward()
        return loss

    def _with_ema(self, steps: EpochSteps) -> EpochSteps:
        for step in steps:
            if ema := self.recipe.ema:  # The first weights are noise, so the decay starts low.
                self._update_network(1 - min(ema, (1 + step.number) / (10 + step.number)))
            yield step

    @torch.no_grad()
    def _update_network(self, share: float) -> None:
        """Move the network's tensors by that share of the way to the copy's."""
        floats = [pair for pair in self._pairs if pair[0].is_floating_point() and share < 1]
        if floats:
            torch._foreach_lerp_([a for a, _ in floats], [b for _, b in floats], share)
        for scored, trained in self._pairs:
            if share == 1 or not scored.is_floating_point():
                scored.copy_(trained)

    def state(self, whole: bool) -> dict[str, Tensor]:
        """The network's `state_dict` and, if `whole`, all else that it takes to resume."""
        state = _tensors(self.network)
        if not whole:
            return state
        if self.recipe.ema:
            state |= {f"{PRIVATE}last/{k}": x for k, x in _tensors(self.training_copy).items()}
        return state | self._extra | self.loop.optimizer_state()

    @torch.no_grad()
    def load(self, state: Mapping[str, Tensor]) -> None:
        load_weights(self.network, state)
        for name, tensor in _tensors(self.training_copy).items():
            tensor.copy_(state.get(f"{PRIVATE}last/{name}", state[name]))
        for name in self._extra.keys() & state.keys():
            self._extra[name].copy_(state[name])
        self.loop.load_optimizer_state(state)


class _AuxiliaryHeads(nn.ModuleList):
    """The head of each layer with a method `auxiliary_head`. The network never holds them."""

    def __init__(self, network: nn.Module) -> None:
        layers: list[Any] = [m for m in network.modules() if hasattr(m, "auxiliary_head")]
        if not layers:
            raise InputError(
                "auxiliary: no layer of this network has a method `auxiliary_head`, as the DARTS "
                "networks do",
                argument="auxiliary",
            )
        super().__init__(layer.auxiliary_head() for layer in layers)
        self._outputs: list[Tensor] = []
        for layer, head in zip(layers, self, strict=True):
            layer.register_forward_hook(lambda _, __, y, head=head: self._outputs.append(head(y)))

    def take(self) -> list[Tensor]:
        """The heads' outputs in the network's last forward pass."""
        outputs, self._outputs = self._outputs, []
        return outputs


def _droppable(network: nn.Module) -> list[Any]:
    layers = [m for m in network.modules() if isinstance(getattr(m, "drop_path", None), float)]
    if not layers:
        raise InputError(
            "drop_path: no layer of this network has a number `drop_path`, as the DARTS networks "
            "do",
            argument="drop_path",
        )
    return layers


def _tensors(network: nn.Module) -> dict[str, Tensor]:
    return {name: x for name, x in network.state_dict().items() if isinstance(x, Tensor)}


def load_weights(network: nn.Module, state: Mapping[str, Tensor]) -> None:
    for name, tensor in _tensors(network).items():
        if name not in state or state[name].shape != tensor.shape:
            raise InputError(
                f"the checkpoint is of another network: its {name} is missing or of another shape. "
                "Under PBT, leave choices that change the network out of `mutate`"
            )
        tensor.copy_(state[name])

"""Auxiliary heads and drop-path, for networks whose layers offer them, as DARTS's do."""

from typing import Any

from torch import Tensor, nn

from raynas.errors import InputError


class AuxiliaryHeads(nn.ModuleList):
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


def droppable(network: nn.Module) -> list[Any]:
    layers = [m for m in network.modules() if isinstance(getattr(m, "drop_path", None), float)]
    if not layers:
        raise InputError(
            "drop_path: no layer of this network has a number `drop_path`, as the DARTS networks "
            "do",
            argument="drop_path",
        )
    return layers

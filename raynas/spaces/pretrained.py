"""What a family knows of the trained model that it was cut from."""

from collections.abc import Mapping
from typing import Any, Protocol

from torch import Tensor


class Pretrained(Protocol):
    notes: list[str]  # What will shrink and what will not, for `raynas check`.

    @property
    def weights(self) -> dict[str, Tensor]:
        """The model's tensors, as a super-net of the family."""

    @property
    def largest(self) -> dict[str, Any]:
        """The choices that give the model itself."""

    def translated(self, weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """A `state_dict` of the model as a super-net of the family. Others stay as they are."""

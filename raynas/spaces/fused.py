"""torch's layers that keep several matrices in one tensor: attention and recurrent layers."""

import re
from typing import Any

from torch import nn

_GATES = {"LSTM": 4, "GRU": 3}


def fused_parts(layer: Any, name: str) -> tuple[int, ...]:
    """The number of equal parts along each axis of a layer's tensor, or () if it is not fused."""
    # Pruning and weight norm keep a tensor under its name and one of these endings.
    name = re.sub(r"_(orig|mask|g|v)$", "", name)
    if isinstance(layer, nn.MultiheadAttention):  # Query, key and value.
        return {"in_proj_weight": (3, 1), "in_proj_bias": (3,)}.get(name, ())
    if isinstance(layer, nn.RNNBase):
        gates = _GATES.get(layer.mode, 1)
    elif isinstance(layer, nn.RNNCellBase):
        gates = 4 if isinstance(layer, nn.LSTMCell) else 3 if isinstance(layer, nn.GRUCell) else 1
    else:
        return ()
    found = re.fullmatch(r"(weight|bias)_(ih|hh|hr)(?:_l(\d+))?(?:_reverse)?", name)
    if found is None:
        return ()
    kind, role, level = found.groups()
    if kind == "bias":
        return (gates,)
    # An upper layer reads the forward outputs of the one below, and then the backward ones.
    reads_both = role == "ih" and int(level or 0) > 0 and layer.bidirectional
    return 1 if role == "hr" else gates, 2 if reads_both else 1

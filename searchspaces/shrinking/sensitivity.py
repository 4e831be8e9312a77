"""Finding the layers that INT8 harms far more than their share of the work explains."""

from collections import Counter
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from raynas.networks.batch import Inputs
from raynas.networks.divergence import Divergence
from raynas.system.progress import Bar
from raynas.system.scoped import seeded
from searchspaces.shrinking.layer_calls import LayerCall, with_gradients

LEAST_SHARE = 0.1  # Of all layers' error, for a layer to stay in FP32.
WORTH = 5  # That share must also be so many times its share of the MACs.
MOST_MACS = 0.05  # The share of all MACs that may stay in FP32.


@torch.no_grad()
def sensitive_layers(
    network: nn.Module, batches: Sequence[Inputs], divergence: Divergence, is_static: bool
) -> list[str]:
    """Each layer's input and weights are rounded, and the error is weighed by its gradient."""
    tensors, errors, macs = network.state_dict(), dict[str, float](), Counter[str]()
    with Bar("Finding layers that INT8 harms") as bar, seeded(0):
        for done, batch in enumerate(batches):
            bar.show(done / len(batches), f"{done}/{len(batches)} batches")
            for call in with_gradients(network, batch, divergence):
                layer = call.weight.rpartition(".")[0]
                macs[layer] += call.macs
                if is_static or not call.kernel:
                    errors[layer] = errors.get(layer, 0) + _error(call, tensors[call.weight])
    total, kept, spent = sum(errors.values()), [], 0.0
    for layer in sorted(errors, key=lambda name: -errors[name] / macs[name]):
        harm, work = errors[layer] / (total or 1), macs[layer] / macs.total()
        if harm >= max(LEAST_SHARE, WORTH * work) and spent + work <= MOST_MACS:
            kept.append(layer)
            spent += work
    return kept


def _error(call: LayerCall, weight: Tensor) -> float:
    """Rounding errors are independent, so their squares add up."""
    assert call.gradient is not None
    x, outputs = call.input, 1 - call.axis
    step = ((x.max().clamp(min=0) - x.min().clamp(max=0)) / 255).clamp(min=1e-30)
    others = [axis for axis in range(weight.ndim) if axis != outputs]
    steps = (weight.abs().amax(others, keepdim=True) / 64).clamp(min=1e-30)
    change = call.apply((x / step).round() * step, (weight / steps).round() * steps)
    change = (change - call.apply(x, weight)) * call.gradient
    return float(call.as_rows(change).sum(1).square().sum())

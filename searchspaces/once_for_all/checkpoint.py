"""The authors' checkpoints of the Once-for-All super-net, as the shared tensors of `ofa`."""

import re
from collections.abc import Mapping
from pathlib import Path

import torch
from torch import Tensor

from raynas import InputError
from raynas.networks.weight_files import read_weights
from searchspaces.once_for_all.family import DEEPEST, KERNELS, STAGES

_BLOCKS = {
    f"blocks.{1 + stage * DEEPEST + index}.conv": f"block{stage + 1}_{index}"
    for stage in range(len(STAGES))
    for index in range(DEEPEST)
}
_IN_BLOCK = {
    "inverted_bottleneck.conv": "expand.0",
    "inverted_bottleneck.bn": "expand.1",
    "depth_conv.conv": "depthwise.kernel7",
    "depth_conv.bn": "depthwise.norm",
    "depth_conv.se.fc.reduce": "excite.reduce",
    "depth_conv.se.fc.expand": "excite.expand",
    "point_linear.conv": "project.0",
    "point_linear.bn": "project.1",
}
_LAYERS = {  # Theirs, and ours.
    "first_conv.conv": "stem.0",
    "first_conv.bn": "stem.1",
    "blocks.0.conv.depth_conv.conv": "first.0.0",
    "blocks.0.conv.depth_conv.bn": "first.0.1",
    "blocks.0.conv.point_linear.conv": "first.1.0",
    "blocks.0.conv.point_linear.bn": "first.1.1",
    "final_expand_layer.conv": "expand.0",
    "final_expand_layer.bn": "expand.1",
    "feature_mix_layer.conv": "head.1",
    "classifier.linear": "head.4",
} | {f"{a}.{b}": f"{_BLOCKS[a]}.{_IN_BLOCK[b]}" for a in _BLOCKS for b in _IN_BLOCK}


def ofa_weights(path: Path | str) -> dict[str, Tensor]:
    """A checkpoint of the authors' `OFAMobileNetV3`, as `weights` for the `ofa` space."""
    refusal, tensors = f"{path} is not a Once-for-All super-net", {}
    for key, tensor in read_weights(Path(path).expanduser()).items():
        # Their older files name the block otherwise, and an elastic layer wraps a plain one.
        name = re.sub(r"\.(conv|bn|linear)\.\1\.", r".\1.", key)
        layer, _, part = name.replace(".mobile_inverted_conv.", ".conv.").rpartition(".")
        if layer not in _LAYERS:
            raise InputError(f"{refusal}: theirs has no tensor {key}", argument="weights")
        tensors[f"{_LAYERS[layer]}.{part}"] = tensor
    for theirs, block in _BLOCKS.items():
        largest = tensors.get(f"{block}.depthwise.kernel7.weight")
        if largest is None or largest.shape[1:] != (1, 7, 7):
            raise InputError(f"{refusal}: {theirs} has no 7x7 kernel", argument="weights")
        tensors |= _smaller_kernels(tensors, f"{block}.depthwise", refusal)
    return {name: x for name, x in tensors.items() if not name.endswith("_matrix")}


def _smaller_kernels(tensors: Mapping[str, Tensor], layer: str, refusal: str) -> dict[str, Tensor]:
    """Each is the centre of the next larger one, through a learned matrix if there is one."""
    kernel, found = tensors[f"{layer}.kernel7.weight"], {}
    for size in reversed(KERNELS[:-1]):
        matrix = tensors.get(f"{layer}.kernel7.{size + 2}to{size}_matrix", torch.eye(size**2))
        if matrix.shape != (size**2, size**2):
            raise InputError(f"{refusal}: a matrix of {layer} has shape {list(matrix.shape)}")
        centre = kernel[..., 1:-1, 1:-1].flatten(2)
        kernel = (centre @ matrix.T.to(centre.dtype)).unflatten(2, (size, size))
        found[f"{layer}.kernel{size}.weight"] = kernel
    return found

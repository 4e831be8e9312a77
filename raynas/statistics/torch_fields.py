"""What each of torch's operations does to a receptive field."""

import re
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from raynas.networks.batch import tensors_in
from raynas.networks.macs import ACTIVATIONS, MOVES, short_name
from raynas.statistics import fields
from raynas.statistics.fields import LOST, Field

FieldOf = Callable[[Any], Field | None]

_LOOSE_VIEWS = "as_strided|view_as_(real|complex)"  # They read memory, not elements.
_FRESH = ".*_like|new_.*"  # They take only a shape from their argument.


def follow(
    operation: Any, args: Any, kwargs: Any, outputs: list[Tensor], field_of: FieldOf
) -> Sequence[Field | None]:
    """The field of each output."""
    name, operands = short_name(operation), tensors_in((args, kwargs))
    if not outputs or all(field_of(x) is None for x in operands) or re.fullmatch(_FRESH, name):
        return [None] * len(outputs)
    if any(field_of(x) == LOST for x in operands) or not hasattr(operation, "_schema"):
        return [LOST] * len(outputs)
    if torch.Tag.inplace_view in operation.tags:  # Its argument's old shape is gone.
        return [fields.rearranged(field_of(args[0]), outputs[0].ndim)]
    schema = operation._schema.arguments
    given = {a.name: a.default_value for a in schema} | kwargs
    given |= {a.name: value for a, value in zip(schema, args, strict=False)}
    if not (operation.is_view or re.fullmatch(MOVES, name)):
        return [_computed(operation, given, operands, outputs[0], field_of)] * len(outputs)
    data = tensors_in(args[:2] if name.endswith("scatter") else args[0])
    chosen_by_input = any(field_of(x) for x in operands[len(data) :])
    retyped = data[0].dtype != outputs[0].dtype and name == "view"
    if chosen_by_input or retyped or re.fullmatch(_LOOSE_VIEWS, name):
        return [LOST] * len(outputs)

    def move(arrays: list[np.ndarray]) -> list[np.ndarray]:
        stand_ins = {id(x): torch.from_numpy(a.copy()) for x, a in zip(data, arrays, strict=True)}
        inputs = pytree.tree_map_only(Tensor, lambda x: stand_ins.get(id(x), x.cpu()), args)
        return [x.numpy() for x in tensors_in(operation(*inputs, **kwargs))]

    found = fields.moved([(field_of(x), tuple(x.shape)) for x in data], move)
    if name == "slice":
        dim = given["dim"] % data[0].ndim
        return [fields.strided(found[0], field_of(data[0]), dim, given["step"])]
    return found


def _computed(
    operation: Any, given: dict[str, Any], operands: list[Tensor], output: Tensor, field_of: FieldOf
) -> Field | None:
    name, x = short_name(operation), operands[0]
    field, shapes = field_of(x), (tuple(x.shape), tuple(output.shape))
    if torch.Tag.pointwise in operation.tags or re.fullmatch(ACTIVATIONS, name):
        return fields.joined(map(field_of, operands), output.ndim)
    if name in ("mm", "addmm", "bmm", "baddbmm"):
        *bias, left, right = map(field_of, operands)
        return fields.joined([*bias, fields.product(left, right, [output.ndim])], output.ndim)
    if name.startswith("scaled_dot_product"):
        return fields.attended(field, map(field_of, operands[1:3]), output.ndim)
    if any(map(field_of, operands[1:])):  # Weights or places that are made from the input.
        return LOST
    if name == "convolution":
        kernel = given["weight"].shape[2:]
        settings = [_spread(given[key], len(kernel)) for key in ("stride", "padding", "dilation")]
        return fields.convolved(field, shapes, kernel, *settings, given["transposed"])
    if pool := re.fullmatch(r"(max|avg)_pool(\d)d(_with_indices)?", name):
        kernel = given["kernel_size"]
        window = kernel, given["stride"] or kernel, given["padding"], given.get("dilation", 1)
        k, s, p, d = (_spread(setting, int(pool[2])) for setting in window)
        return fields.windowed(field, shapes, k, s, p, d)
    if mode := re.match(r"adaptive_.*(pool)|upsample_(?:bi|tri)?(nearest|linear|cubic)\dd$", name):
        return fields.resized(field, shapes, mode[1] or mode[2], bool(given.get("align_corners")))
    if re.fullmatch(r"constant_pad_nd|(reflection|replication)_pad\dd", name):
        start = list(given.get("pad") or given["padding"])[::2]
        return fields.padded(field, shapes, [0] * (x.ndim - len(start)) + start[::-1])
    if "batch_norm" in name:  # In training mode, it is an instance norm.
        return fields.mixed(field, range(2, x.ndim)) if given.get("training") else field
    if name == "native_group_norm":
        return fields.joined([field, fields.mixed(field, range(1, x.ndim))], x.ndim)
    if name in ("native_layer_norm", "fused_rms_norm"):
        dims = range(-len(given["normalized_shape"]), 0)
        return fields.joined([field, fields.mixed(field, dims)], x.ndim)
    if name.endswith("softmax") or name == "glu":
        return fields.mixed(field, [given["dim"]])
    if torch.Tag.reduction in operation.tags:
        dim = given.get("dim")
        reduced = [dim] if isinstance(dim, int) else dim or range(x.ndim)
        return fields.mixed(field, reduced, output.ndim == x.ndim) if x.ndim else field
    return LOST


def _spread(setting: Any, count: int) -> list[int]:
    values = [setting] if isinstance(setting, int) else list(setting)
    return values * count if len(values) == 1 else values

"""What each ONNX operator does to a receptive field."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from onnx import NodeProto

from raynas.networks.onnx_graph import attributes
from raynas.statistics import fields
from raynas.statistics.fields import LOST, Field
from raynas.statistics.onnx_macs import ELEMENTWISE, is_familiar
from raynas.statistics.onnx_shapes import Shapes

_MOVES = "Reshape|Flatten|Squeeze|Unsqueeze|Transpose|Expand|Concat|Split|Slice|Gather|DepthToSpace"


def follow(
    node: NodeProto, shapes: Shapes, known: Mapping[str, Field | None]
) -> Sequence[Field | None]:
    """The field of each output."""
    given, count = [known.get(name) for name in node.input], len(node.output)
    if node.op_type in ("Shape", "Size") or all(field is None for field in given):
        return [None] * count
    inputs: list[Any] = [shapes.of(name) if name else () for name in node.input]
    outputs: list[Any] = [shapes.of(name) if name else () for name in node.output]
    if LOST in given or None in (*inputs, *outputs) or not is_familiar(node):
        return [LOST] * count

    def setting(key: str, place: int, default: Any) -> Any:
        """Later versions of ONNX turned many attributes into inputs."""
        name = node.input[place] if place < len(node.input) else ""
        return shapes.constants[name].tolist() if name else attributes(node).get(key, default)

    try:
        if re.fullmatch(_MOVES, node.op_type):
            return _moved(node, given, inputs, outputs, setting)
        return [_computed(node, given, inputs, outputs[0], setting)] * count
    except KeyError:  # A setting is known only when the file runs.
        return [LOST] * count


def _moved(
    node: NodeProto, given: list[Field | None], inputs: list[Any], outputs: list[Any], setting: Any
) -> Sequence[Field | None]:
    kind, settings, rank = node.op_type, attributes(node), len(inputs[0])
    axis, slices = settings.get("axis", 0), [slice(None)] * rank
    if kind == "Slice":
        starts, ends = setting("starts", 1, None), setting("ends", 2, None)
        axes, steps = setting("axes", 3, range(len(starts))), setting("steps", 4, [1] * len(starts))
        for dim, *bounds in zip(axes, starts, ends, steps, strict=True):
            slices[dim] = slice(*bounds)

    def move(arrays: list[np.ndarray]) -> Sequence[np.ndarray]:
        x = arrays[0]
        match kind:
            case "Concat":
                return [np.concatenate(arrays, axis)]
            case "Split":
                return np.split(x, np.cumsum([shape[axis] for shape in outputs[:-1]]), axis)
            case "Transpose":
                return [x.transpose(settings.get("perm"))]
            case "Expand":
                return [np.broadcast_to(x, outputs[0])]
            case "Slice":
                return [x[tuple(slices)]]
            case "Gather":
                return [x.take(np.array(setting("indices", 1, None), int), axis)]
            case "DepthToSpace":
                size = settings["blocksize"]
                return [x.min(1, keepdims=True).repeat(size, 2).repeat(size, 3)]
        return [x.reshape(outputs[0])]

    if kind != "Concat" and given[0] is None:
        return [LOST] * len(outputs)
    operands = (
        list(zip(given, inputs, strict=True)) if kind == "Concat" else [(given[0], inputs[0])]
    )
    found: Sequence[Field | None] = fields.moved(operands, move)
    for dim, part in enumerate(slices):
        if part.step:
            found = [fields.strided(found[0], given[0], dim, part.step)]
    return found


def _computed(
    node: NodeProto, given: list[Field | None], inputs: list[Any], output: Any, setting: Any
) -> Field | None:
    kind, settings, field = node.op_type, attributes(node), given[0]
    shapes, rank = (inputs[0], output), len(inputs[0])
    if re.fullmatch(ELEMENTWISE, kind):
        return fields.joined(given, len(output))
    if re.fullmatch("(QLinear)?MatMul(Integer|NBits)?|Q?Gemm", kind) and not settings.get("transA"):
        other = 3 if kind.startswith("Q") else 1
        if settings.get("transB") and given[other]:
            return LOST
        return fields.product(field, given[other], [rank, len(inputs[other])])
    if kind == "Attention":
        return fields.attended(field, given[1:3], len(output))
    if any(given[1:]):
        return LOST
    if re.fullmatch("(QLinear|Fused)?Conv(Integer|Transpose)?", kind):
        kernel, back = inputs[3 if kind == "QLinearConv" else 1][2:], kind == "ConvTranspose"
        return fields.convolved(field, shapes, *_window(settings, kernel, shapes), back)
    if re.fullmatch("(QLinear)?(Max|Average|Lp)Pool", kind):
        return fields.windowed(field, shapes, *_window(settings, settings["kernel_shape"], shapes))
    if re.fullmatch("(QLinear)?Global.*Pool|InstanceNormalization", kind):
        return fields.mixed(field, range(2, rank))
    if kind in ("LayerNormalization", "RMSNormalization", "GroupNormalization"):
        first = 1 if kind == "GroupNormalization" else settings.get("axis", -1) % rank
        return fields.joined([field, fields.mixed(field, range(first, rank))], rank)
    if kind.endswith("Softmax"):
        return fields.mixed(field, [settings.get("axis", -1)])
    if kind.startswith("Reduce"):
        return fields.mixed(field, setting("axes", 1, None) or range(rank), len(output) == rank)
    if kind == "Pad" and len(pads := setting("pads", 1, ())) == 2 * rank:
        return fields.padded(field, shapes, pads[:rank])
    if kind in ("Resize", "Upsample") and not settings.get("antialias"):
        corners = settings.get("coordinate_transformation_mode") == "align_corners"
        return fields.resized(field, shapes, settings.get("mode", "nearest"), corners)
    return LOST


def _window(
    settings: dict[str, Any], kernel: Sequence[int], shapes: Any
) -> tuple[Any, Any, Any, Any]:
    count = len(kernel)
    strides, gaps = settings.get("strides", [1] * count), settings.get("dilations", [1] * count)
    pads = settings.get("pads", [0] * count)[:count]
    if (mode := settings.get("auto_pad", "")).startswith("SAME"):
        sizes = zip(shapes[0][2:], shapes[1][2:], kernel, strides, gaps, strict=True)
        needed = [(min(a, b) - 1) * s + (k - 1) * d + 1 - max(a, b) for a, b, k, s, d in sizes]
        pads = [(max(total, 0) + (mode == "SAME_LOWER")) // 2 for total in needed]
    return kernel, strides, pads, gaps

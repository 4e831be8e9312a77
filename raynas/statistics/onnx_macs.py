"""The multiply-adds of one ONNX node."""

import math
import re
from collections.abc import Callable
from typing import Any

import torch
from onnx import NodeProto

from raynas.networks.macs import MacCounter
from raynas.networks.onnx_graph import attributes, every, operator

# The inputs' shapes, the first output's, and the node's attributes.
Formula = Callable[[list[Any], Any, dict[str, Any]], int]

ELEMENTWISE = (
    "Abs|A?(Cos|Sin|Tan|cos|sin|tan)h?|Add|Sub|Mul|Div|Mod|Pow|Neg|Sum|Mean|Max|Min|And|Or|Xor|Not"
    "|Bit.*|Cast|CastLike|Ceil|Floor|Round|Sign|Clip|[CS]elu|Elu|.*Relu|.*Gelu|Erf|Exp|Log|Sqrt"
    "|Reciprocal|Equal|(Less|Greater)(OrEqual)?|Is(Inf|NaN)|Where|Identity|Dropout|Shrink|Mish"
    "|(Hard)?(Sigmoid|Swish)|Softplus|Softsign|Trilu|BatchNormalization|.*(Q|q)uantizeLinear|LRN"
    "|QLinear(Add|Mul|Sigmoid)"
)
_FREE = re.compile(
    f"{ELEMENTWISE}|.*(Pool|Unpool|Normalization|Softmax|Loss|Concat|Pad|Sequence|Window|Like).*"
    "|(Reduce|Arg|Gather|Scatter|Random|Constant|Optional|Cum|String).*|If|Loop|Scan|Shape|Size"
    "|Reshape|Flatten|Squeeze|Unsqueeze|Transpose|Expand|Tile|Slice|Split|Range|Resize|Upsample"
    "|DepthToSpace|SpaceToDepth|Col2Im|GridSample|TopK|NonZero|OneHot|Unique|Compress|Hardmax"
    "|Bernoulli|Multinomial|RotaryEmbedding"
)


def _conv(weight: int) -> Formula:
    return lambda inputs, output, _: math.prod(output) * math.prod(inputs[weight][1:])


def _matmul(inputs: list[Any], output: Any, settings: dict[str, Any]) -> int:
    return math.prod(output) * inputs[0][-2 if settings.get("transA") else -1]


def _recurrent(inputs: list[Any], output: Any, settings: dict[str, Any]) -> int:
    return math.prod(inputs[0][:2]) * (math.prod(inputs[1]) + math.prod(inputs[2]))


def _attention(inputs: list[Any], output: Any, settings: dict[str, Any]) -> int:
    past = inputs[4][-2] if len(inputs) > 4 and inputs[4] else 0
    return (math.prod(inputs[0]) + math.prod(output)) * (inputs[1][-2] + past)


def _einsum(inputs: list[Any], output: Any, settings: dict[str, Any]) -> int:
    """As torch runs the same equation."""
    operands = [torch.empty(shape, device="meta") for shape in inputs]
    with MacCounter() as counter:
        torch.einsum(settings["equation"], *operands)
    return counter.macs


_FORMULAS: dict[str, Formula] = {
    **dict.fromkeys(["Conv", "ConvInteger", "DeformConv", "com.microsoft.FusedConv"], _conv(1)),
    "QLinearConv": _conv(3),
    "ConvTranspose": lambda inputs, *_: math.prod(inputs[0]) * math.prod(inputs[1][1:]),
    **dict.fromkeys(["Gemm", "MatMul", "MatMulInteger", "QLinearMatMul"], _matmul),
    **{
        f"com.microsoft.{name}": _matmul
        for name in ("FusedGemm", "QGemm", "MatMulNBits", "DynamicQuantizeMatMul")
    },
    **dict.fromkeys(["RNN", "GRU", "LSTM"], _recurrent),
    "Attention": _attention,
    "Einsum": _einsum,
}


def is_familiar(node: NodeProto) -> bool:
    """Whether it is in a domain whose operators are known by name."""
    return node.domain in ("", "ai.onnx", "com.microsoft")


def _is_free(node: NodeProto) -> bool:
    return is_familiar(node) and bool(_FREE.fullmatch(node.op_type))


def macs_of(node: NodeProto, shape_of: Callable[[str], Any]) -> int | str:
    """The count or, if there is none, a name for what could not be counted."""
    name = operator(node)
    if name not in _FORMULAS:
        costly = sorted({operator(inner) for inner in every([node]) if not _is_free(inner)})
        if not costly:
            return 0
        return name if name in costly else f"{name} around {' and '.join(costly)}"
    inputs = [shape_of(x) if x else () for x in node.input]
    output = shape_of(next(filter(None, node.output)))
    if output is None or None in inputs:
        return f"{name} of unknown shape"
    return _FORMULAS[name](inputs, output, attributes(node))

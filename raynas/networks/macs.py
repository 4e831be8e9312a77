"""Counting the multiply-adds of one forward pass, and naming what cannot be counted.

torch's own counter takes an operation that it has no formula for as free, such as an LSTM or
attention on a CPU. Here an operation is free only if it is known to be.
"""

import contextlib
import functools
import math
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from numbers import Real
from typing import Any

import torch
from torch import nn
from torch.utils import flop_counter
from torch.utils._python_dispatch import TorchDispatchMode

from raynas.errors import InputError
from raynas.networks.batch import tensors_in
from raynas.system.progress import say

Shape = tuple[int, ...]
Count = Callable[[list[Shape], list[Shape]], float]  # MACs, from the input and output shapes.
Counts = Mapping[str | type, Count]  # By a layer's class or its name, or an operation's name.

aten = torch.ops.aten

# What torch has no formula for, from the operation's arguments.
_FORMULAS: dict[Any, Callable[..., int]] = {
    aten.mv: lambda matrix, *_: matrix.numel(),
    aten.addmv: lambda _, matrix, *__: matrix.numel(),
    aten.dot: lambda vector, *_: vector.numel(),
    aten.vdot: lambda vector, *_: vector.numel(),
    aten.addr: lambda _, left, right: left.numel() * right.numel(),
    aten.addbmm: lambda _, left, right: left.numel() * right.shape[-1],
    aten._int_mm: lambda left, right: left.numel() * right.shape[-1],
    aten.mkldnn_rnn_layer: lambda x, inward, recurrent, *_: (
        math.prod(x.shape[:-1]) * (inward.numel() + recurrent.numel())
    ),
    aten._scaled_dot_product_flash_attention_for_cpu: lambda query, key, value, *_: (
        math.prod(query.shape[:-1]) * key.shape[-2] * (key.shape[-1] + value.shape[-1])
    ),
}

# Operations with no convolution or matrix product in them, which torch's tags do not reveal.
ACTIVATIONS = (
    "abs|gelu|hard(swish|tanh)|mish|prelu_kernel|log_sigmoid_forward|threshold|rrelu_with_noise"
    "|rsub|eq|ne|ge|gt|le|lt|floor_divide|masked_fill|native_dropout|to_copy|copy|fill|zero|tril|triu"
    "|fake_quantize.*|(de)?quantize(_per.*)?"
)
MOVES = (
    "cat|stack|unsafe_view|unsafe_split.*|t|transpose|(un)?squeeze|detach|flip|roll|rot90|repeat"
    "|(unsafe_)?index(_select)?|gather|pixel_(un)?shuffle|channel_shuffle|(select|slice)_scatter"
    "|(view|permute|expand|slice|select|split.*|unbind|narrow|transpose|alias)_copy"
)
_FREE = re.compile(
    f"{ACTIVATIONS}|{MOVES}|.*(pool|pad|upsample|softmax|_norm|_loss|scatter|grid_sampler).*"
    "|.*_like|new_.*|embedding.*|index_.*|masked_.*|unique.*|cum.*|assert.*|nonzero.*|sym_.*|is_.*"
    "|glu|im2col|col2im|sort|topk|kthvalue|(nan)?median|mode|local_scalar_dense|repeat_interleave"
    "|bernoulli|uniform|normal|random|exponential|multinomial|bucketize|searchsorted|take|put|set"
    "|resize|as_strided|lift.*|diag_embed|complex|polar|isin|allclose|equal|bincount"
    "|pack_padded_sequence"
)


def short_name(operation: Any) -> str:
    """`add` for `aten.add_.Tensor`, and `torchvision.nms` for another library's."""
    name = str(getattr(operation, "_overloadpacket", operation))
    return name.removeprefix("aten.").strip("_")


def shapes_in(value: Any) -> list[Shape]:
    return [tuple(tensor.shape) for tensor in tensors_in(value)]


def supplied(name: str, count: Count, inputs: list[Shape], outputs: list[Shape]) -> int:
    """Call a user's function that counts MACs, and check its result."""
    try:
        macs: Any = count(inputs, outputs)
    except Exception as error:
        raise InputError(
            f"the count for {name} failed on the input shapes {inputs} and the output shapes "
            f"{outputs}: {type(error).__name__}: {error}"
        ) from error
    if not (isinstance(macs, Real) and 0 <= float(macs) < math.inf):
        raise InputError(f"the count for {name} gave {macs!r}, not a number of 0 or more")
    return round(float(macs))


@functools.cache
def _is_composite(operation: Any) -> bool:
    """Whether torch's C++ decomposes it. Python decompositions turn upsampling into indexing."""
    has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key
    is_plain = isinstance(operation, torch._ops.OpOverload) and operation.namespace == "aten"
    return is_plain and has_kernel(operation.name(), "CompositeImplicitAutograd")


@functools.cache
def _is_free(operation: Any) -> bool:
    if not isinstance(operation, torch._ops.OpOverload):
        return False
    if operation.is_view or {torch.Tag.pointwise, torch.Tag.reduction} & set(operation.tags):
        return True
    if operation.namespace != "aten":
        return operation.namespace in ("prim", "profiler")
    is_factory = not any("Tensor" in str(a.type) for a in operation._schema.arguments)
    return is_factory or bool(_FREE.fullmatch(short_name(operation)))


@contextlib.contextmanager
def without_fused_attention() -> Iterator[None]:
    """The fast path runs a whole transformer layer as one operation, which ONNX too lacks."""
    before = torch.backends.mha.get_fastpath_enabled()
    torch.backends.mha.set_fastpath_enabled(False)
    try:
        yield
    finally:
        torch.backends.mha.set_fastpath_enabled(before)


class MacCounter(TorchDispatchMode):
    """Adds up the MACs of the operations that run under it, and names those it cannot count.

    A layer's own `count_macs` method, or its entry in `counts`, replaces all that the layer runs.
    """

    supports_higher_order_operators = True

    def __init__(self, counts: Counts | None = None) -> None:
        super().__init__()
        self.macs = 0
        self.uncounted: set[str] = set()
        self._counts = counts or {}
        self._custom_depth = 0  # How many running layers give their own count.

    def run(self, network: nn.Module, *args: Any, **kwargs: Any) -> Any:
        with contextlib.ExitStack() as stack:
            for layer in network.modules():
                if self.watches(layer) and not isinstance(layer, torch.jit.ScriptModule):
                    stack.enter_context(layer.register_forward_pre_hook(self.enter))
                    stack.enter_context(layer.register_forward_hook(self.leave, with_kwargs=True))
            with without_fused_attention(), torch.no_grad(), self:
                return network(*args, **kwargs)

    def count_of(self, layer: nn.Module) -> Count | None:
        for kind in type(layer).__mro__:
            if count := self._counts.get(kind) or self._counts.get(kind.__name__):
                return count
        return getattr(layer, "count_macs", None)

    def watches(self, layer: nn.Module) -> bool:
        return self.count_of(layer) is not None

    def enter(self, layer: nn.Module, args: Any) -> None:
        self._custom_depth += self.count_of(layer) is not None

    def leave(self, layer: nn.Module, args: Any, kwargs: Any, outputs: Any) -> None:
        if count := self.count_of(layer):
            self._custom_depth -= 1
            if not self._custom_depth:
                shapes = shapes_in((args, kwargs)), shapes_in(outputs)
                self.macs += supplied(type(layer).__name__, count, *shapes)

    def ran(self, operation: Any, args: Any, kwargs: Any, outputs: Any, macs: int | None) -> None:
        if macs is None:
            self.uncounted.add(short_name(operation))
        else:
            self.macs += macs

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        packet = getattr(func, "_overloadpacket", func)
        formula = flop_counter.flop_registry.get(packet)
        count = self._counts.get(short_name(func)) if self._counts else None
        if not (formula or count):
            if func is torch.ops.higher_order.cond:
                branch = args[1] if args[0] else args[2]
                with self:
                    return branch(*args[3])
            if _is_composite(func):  # These arrive whole only in inference mode.
                with self:
                    return func.decompose(*args, **kwargs)
        outputs = func(*args, **kwargs)
        macs: int | None
        if self._custom_depth:
            macs = 0
        elif count:
            macs = supplied(short_name(func), count, shapes_in((args, kwargs)), shapes_in(outputs))
        elif formula:
            macs = formula(*args, **kwargs, out_val=outputs) // 2
        elif packet in _FORMULAS:
            macs = _FORMULAS[packet](*args)
        else:
            macs = 0 if _is_free(func) else None
        self.ran(func, args, kwargs, outputs, macs)
        return outputs


def count_macs(
    network: nn.Module, inputs: Any, counter: MacCounter | None = None
) -> tuple[Any, int, set[str]]:
    """A network's outputs, the MACs that they took, and the operations that those leave out."""
    counter = counter or MacCounter()
    outputs = counter.run(network, inputs)
    for name in sorted(counter.uncounted):
        _warn_once(name)
    return outputs, counter.macs, counter.uncounted


@functools.cache
def _warn_once(name: str) -> None:
    say(
        f"Warning: macs leaves out the operation {name}, which raynas cannot count. "
        "Give the layer that runs it a method count_macs(self, input_shapes, output_shapes)"
    )

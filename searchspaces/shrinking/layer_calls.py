"""What each linear layer and convolution of a network reads and writes on a batch."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from raynas.networks.batch import Inputs, cloned
from raynas.networks.divergence import Divergence

_CONVOLUTIONS = (torch.conv1d, torch.conv2d, torch.conv3d)
_TRANSPOSED = (torch.conv_transpose1d, torch.conv_transpose2d, torch.conv_transpose3d)
_PRODUCTS = (torch.matmul, torch.mm, Tensor.matmul, Tensor.__matmul__)


@dataclass(eq=False)
class LayerCall:
    """One call of a layer, seen as a matrix product: a row of features for each token or pixel."""

    weight: str  # The tensor's name in the network.
    bias: str | None
    axis: int  # Of the weight: the one that meets the input's channels.
    input: Tensor
    apply: Callable[[Tensor, Tensor], Tensor]  # From an input and a weight to the output.
    macs: int
    kernel: tuple[int, ...] = ()  # Of a convolution.
    groups: int = 1
    geometry: Any = None  # A convolution's stride, padding and dilation. None if it is transposed.
    running_mean: str | None = None  # Of the batch norm that reads its output.
    gradient: Tensor | None = None  # Of the output, from `with_gradients`.

    @property
    def is_transposed(self) -> bool:
        """Then a row is one pixel of the input, and the output has no matching row."""
        return bool(self.kernel) and self.geometry is None

    def matrix(self, weight: Tensor) -> Tensor:
        """The weight with a row for each output and a column for each feature."""
        return weight.flatten(1) if self.axis else weight.flatten(1).T

    def as_rows(self, values: Tensor) -> Tensor:
        """A tensor with channels where the input has them, as rows of channels."""
        values = values.movedim(1, -1) if self.kernel else values
        return values.reshape(-1, values.shape[-1])

    def features(self, rows: Tensor) -> Tensor:
        """Those rows. In a convolution's, the kernel's taps of one channel lie together."""
        if self.geometry is None:
            return self.as_rows(self.input)[rows]
        strides, paddings, dilations = self.geometry
        windows = functional.pad(self.input, [n for pair in reversed(paddings) for n in pair])
        for axis, sizes in enumerate(zip(self.kernel, strides, dilations, strict=True), 2):
            taps, stride, dilation = sizes
            windows = windows.unfold(axis, (taps - 1) * dilation + 1, stride)[..., ::dilation]
        places = 1 + len(self.kernel)
        windows = windows.movedim(1, places)
        return windows[torch.unravel_index(rows, windows.shape[:places])].flatten(1)


@torch.no_grad()
def layer_calls(network: nn.Module, inputs: Inputs) -> list[LayerCall]:
    with _Recorder(network) as recorder:
        network(cloned(inputs))
    return recorder.calls


def is_convolutional(network: nn.Module, inputs: Inputs) -> bool:
    """Whether convolutions have most of its MACs."""
    return sum(x.macs if x.kernel else -x.macs for x in layer_calls(network, inputs)) > 0


def with_gradients(network: nn.Module, inputs: Inputs, divergence: Divergence) -> list[LayerCall]:
    """The calls, each with a random gradient whose square says how much its output matters."""
    with torch.enable_grad():
        with _Recorder(network) as recorder:
            outputs = network(cloned(inputs))
        projection = divergence.random_projection(outputs)
    gradients: Any = map(torch.ones_like, recorder.probes)
    if projection.requires_grad and recorder.probes:
        gradients = torch.autograd.grad(projection, recorder.probes, materialize_grads=True)
    for call, gradient in zip(recorder.calls, gradients, strict=True):
        call.gradient = gradient.nan_to_num(0, 0, 0)
    return recorder.calls


class _Recorder(TorchFunctionMode):
    """Adds a probe of zeros to each layer's output, so frozen layers have gradients too."""

    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        tensors = reversed(network.state_dict(keep_vars=True).items())
        self._names = {id(tensor): name for name, tensor in tensors}
        self.calls: list[LayerCall] = []
        self.probes: list[Tensor] = []
        self._outputs: dict[int, tuple[Tensor, LayerCall]] = {}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is functional.batch_norm and id(args[0]) in self._outputs:
            output, call = self._outputs[id(args[0])]
            if not output._version:  # An activation has not changed it in place.
                call.running_mean = self._names.get(id(args[1]))
        output = func(*args, **kwargs)
        if (found := self._call(func, args, kwargs, output)) is None:
            return output
        self.calls.append(found)
        self.probes.append(torch.zeros((), dtype=output.dtype).expand_as(output).requires_grad_())
        output = output + self.probes[-1]
        self._outputs[id(output)] = output, found
        return output

    def _call(self, func: Any, args: Any, kwargs: Any, output: Any) -> LayerCall | None:
        place = 1 if func is torch.addmm else 0  # Of the input. The weight follows it.
        is_convolution = func in _CONVOLUTIONS or func in _TRANSPOSED
        if not (is_convolution or func in (functional.linear, torch.addmm, *_PRODUCTS)):
            return None
        if len(args) < place + 2 or id(args[place + 1]) not in self._names:
            return None
        x, weight = args[place : place + 2]
        if (weight.ndim != x.ndim) if is_convolution else (weight.ndim != 2 or output.ndim < 1):
            return None
        names = ["bias", "stride", "padding", "dilation", "groups"]
        if func in _TRANSPOSED:
            names[3] = "output_padding"
        given = dict(zip(names, args[2:], strict=False)) | kwargs
        bias = args[0] if func is torch.addmm else given.get("bias")

        def apply(x: Tensor, weight: Tensor) -> Any:
            return func(*args[:place], x, weight, *args[place + 2 :], **kwargs)

        axis = int(func is functional.linear or func in _CONVOLUTIONS)
        macs = x.numel() * weight[0].numel() if axis == 0 else output.numel() * weight[0].numel()
        name, bias_name = self._names[id(weight)], self._names.get(id(bias))
        call = LayerCall(name, bias_name, axis, x.detach().clone(), apply, macs)
        if is_convolution:
            call.kernel, call.groups = tuple(weight.shape[2:]), given.get("groups", 1)
        if func in _CONVOLUTIONS:
            call.geometry = _geometry(call.kernel, given)
        return call


def _geometry(kernel: tuple[int, ...], given: dict[str, Any]) -> tuple[Any, ...]:
    def each_axis(value: Any) -> list[int]:
        values = list(value) if isinstance(value, tuple | list) else [value]
        return values * (len(kernel) // len(values))

    strides, dilations = (each_axis(given.get(name, 1)) for name in ("stride", "dilation"))
    padding = given.get("padding", 0)
    if padding == "same":
        totals = [(taps - 1) * dilation for taps, dilation in zip(kernel, dilations, strict=True)]
        return strides, [(n // 2, n - n // 2) for n in totals], dilations
    return strides, [(n, n) for n in each_axis(0 if padding == "valid" else padding)], dilations

"""Networks in the channels-last layout, which is the fast one, wherever they can run in it."""

import functools
from typing import Any

import torch
from torch import Tensor, nn

from raynas.networks.batch import Inputs, call, cloned, each, tensors_in
from raynas.networks.modules import recompute_weights
from trials.data.split import laid_out
from trials.training.depthwise import split_wide_kernel

WIDE = 64  # Input channels from which `spare_padding` pays.


def is_layout_fault(error: Exception) -> bool:
    """As from `x.view(len(x), -1)`, which many networks have before their classifier."""
    return "view size is not compatible" in str(error)


def in_order(value: Any) -> Any:
    """In torch's default layout. `.contiguous()` would leave one channel as it is."""
    return each(lambda x: x.clone(memory_format=torch.contiguous_format), value)


def _inputs_in_order(_: nn.Module, args: Any, kwargs: Any) -> Any:
    return in_order((args, kwargs))


def set_layout(module: nn.Module, ordered: bool) -> None:
    """Put its parameters in the default layout if `ordered`, and else in channels-last."""
    for parameter in module.parameters():
        parameter.data = (in_order if ordered else laid_out)(parameter.data)


@torch.no_grad()
def lay_out(network: nn.Module, example: Inputs) -> nn.Module:
    """Make the network ready for channels-last inputs, and leave it in `eval` mode."""
    network.eval()
    if any(map(nn.parameter.is_lazy, network.state_dict(keep_vars=True).values())):
        call(network, in_order(example))  # It gives lazy layers their shapes.
    if any(x.ndim == 4 for x in tensors_in(example)):
        set_layout(network, ordered=False)
    try:
        call(network, cloned(example))
    except RuntimeError as error:
        if not is_layout_fault(error):
            raise
        set_layout(network, ordered=True)
        network.register_forward_pre_hook(_inputs_in_order, with_kwargs=True)
    return network


def standalone(network: nn.Module) -> nn.Module:
    """The network on the CPU, in the default layout and without raynas's hooks."""
    hooks = network._forward_pre_hooks
    for key in [key for key, hook in hooks.items() if hook is _inputs_in_order]:
        del hooks[key], network._forward_pre_hooks_with_kwargs[key]
    network.cpu()
    for tensor in network.state_dict(keep_vars=True).values():
        tensor.data = in_order(tensor.data)
    recompute_weights(network)
    return network


def prepare_training(network: nn.Module) -> None:
    """Set `train` mode, and replace convolutions whose backward pass is faulty or slow."""
    for layer in network.modules():
        subsample_first(layer)
        spare_padding(layer)
        split_wide_kernel(layer)
    network.train()


def subsample_first(layer: nn.Module) -> None:
    """Turn a strided 1x1 convolution into a slice and an unstrided one, which is the same.

    On a CPU, torch 2.14's channels-last backward pass of the strided form gives wrong gradients
    or crashes when there are few input channels.
    """
    is_pointwise = type(layer) is nn.Conv2d and layer.kernel_size == (1, 1)
    if is_pointwise and layer.stride != (1, 1) and layer.padding in ((0, 0), "valid"):
        conv: Any = layer
        (down, across), conv.stride = conv.stride, (1, 1)
        conv.register_forward_pre_hook(lambda _, x: laid_out(x[0][..., ::down, ::across]))


def spare_padding(layer: nn.Module) -> None:
    """Where a convolution's output is one pixel, leave out the taps that see only padding.

    That happens to ImageNet models on small images, and on a CPU those layers' backward pass would
    take longer than all the rest.
    """
    if type(layer) is nn.Conv2d and layer.groups == 1 and layer.in_channels >= WIDE:
        is_plain = layer.padding_mode == "zeros" and layer.dilation == (1, 1)
        if is_plain and not isinstance(layer.padding, str) and any(layer.padding):
            layer._conv_forward = functools.partial(_convolve, layer)  # type: ignore[method-assign]


def _convolve(conv: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    sides = list(zip(x.shape[-2:], conv.kernel_size, conv.padding, conv.stride, strict=True))
    if not all(n + pad <= k <= n + 2 * pad < k + stride for n, k, pad, stride in sides):
        return nn.Conv2d._conv_forward(conv, x, weight, bias)
    rows, columns = (slice(pad, pad + n) for n, _, pad, _ in sides)
    taps = weight[..., rows, columns].flatten(1)
    return nn.functional.linear(x.flatten(-3), taps, bias)[..., None, None]

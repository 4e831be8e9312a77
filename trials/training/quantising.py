"""An INT8 candidate's file, made where the candidate is scored."""

from torch import Tensor, nn

from raynas.networks import export, int8
from raynas.networks.export import Forward
from raynas.networks.modules import copy_module
from raynas.networks.signature import Signature
from raynas.trial import NetworkEvaluator
from trials.training.channels_last import in_order, standalone


def quantised(
    network: nn.Module, quantiser: int8.Quantiser, evaluator: NetworkEvaluator
) -> tuple[dict[str, Tensor], Forward]:
    """The file, as an entry of a checkpoint, and a function that runs it."""
    network = standalone(copy_module(network))
    signature = export.signature_of(network, evaluator.example(2), evaluator.input_spec())
    content = quantiser.file(signature)
    return int8.as_tensors(content), export.one_by_one(content, signature)


def runner_of(content: bytes, network: nn.Module, evaluator: NetworkEvaluator) -> Forward:
    """A function that runs the file which was made of that network."""
    signature = Signature(network, evaluator.input_spec(), in_order(evaluator.example(2)))
    return export.one_by_one(content, signature)

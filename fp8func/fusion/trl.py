"""The head's gradients under TRL, whose trainers read the head's weight and never call it.

TRL's own function still computes each token's log-probability, so its losses and metrics keep their bits. Only the way
back changes: the model's output gets the same values, with their gradient going through our loss. Whatever else TRL's
function gives, such as the entropy, keeps TRL's backward pass.
"""

import functools
import inspect
from typing import Any

import torch
from torch import Tensor, nn

from fp8func import compat
from fp8func.fusion.head import active_copy, head_obstacle
from fp8func.nn import record
from fp8func.nn.convert import is_prepared_head
from fp8func.nn.idle import warn_of_trl_head
from fp8func.nn.projection import run_modules
from fp8func.stages.call import Call, Loss

_ARGUMENTS_IN_1_20 = [
    "ctx", "hidden", "weight", "bias", "targets", "temperature", "chunk_size", "final_logit_softcapping", "logit_scale",
    "outputs", "support_ids", "score_ids",
]  # fmt: skip
# TRL's function in 1.20 and in 1.21. One that takes other arguments may compute something else, and is left alone.
_KNOWN_ARGUMENTS = (_ARGUMENTS_IN_1_20, [*_ARGUMENTS_IN_1_20, "vocab_size"])
_KNOWN_SAVED = 13  # how many tensors it saves for its backward pass
_SUPPORT = 8  # the index among them of `support_ids`, the classes to which a sampler was restricted


def _trl_node(log_probs: Tensor) -> Any:
    """The autograd node of TRL's function, found behind any views and masks. None if it is not the known function."""
    node: Any = log_probs.grad_fn
    while node is not None and node.name().startswith(("View", "Masked", "Clone")):
        node = next((each for each, _ in node.next_functions if each is not None), None)
    if node is None or node.name() != "ChunkedLogProbFunctionBackward":
        return None
    arguments = list(inspect.signature(compat.function_of(node).forward).parameters)
    return node if arguments in _KNOWN_ARGUMENTS else None


def _losses(head: Any, node: Any) -> Tensor | None:
    """Zeros with the gradient of each token's loss; None if ours is not the loss that TRL has computed."""
    saved = node.saved_tensors
    if len(saved) != _KNOWN_SAVED or saved[_SUPPORT] is not None:
        return None
    x, weight, bias, target = saved[:4]
    classes = getattr(node, "vocab", len(weight))  # TRL 1.20 has no such attribute, and scores every row
    if classes != len(weight):  # the head is padded, and TRL has left the padding out of the softmax
        return None
    scale = node.logit_scale / node.temperature
    if not (x.shape[0] and scale > 0 and weight.shape == head.fp8_features and compat.has_memory(weight)):
        return None
    if scale != 1:
        x = x * scale
        bias = None if bias is None else bias * scale
    cap = node.softcap / node.temperature if node.softcap else None
    loss = Loss(-100, summed=False, mean=False, smoothing=0.0, cap=cap, is_known=True)
    call = Call(x, (head.fp8_layer(weight, bias),), target=target, loss=loss)
    is_mixed = not x.dtype == weight.dtype == node.compute_dtype
    with torch.autocast(x.device.type, node.compute_dtype if is_mixed else None, is_mixed):
        losses = run_modules((head,), call)[0].view(-1)
    return losses - losses.detach()


def _warn_if_bypassed(head: Any, grads: tuple[Tensor | None, ...]) -> None:
    """A hook on TRL's autograd node, whose first output is the log-probabilities.

    Those still get a gradient there if the user differentiates the output's `loss`, which TRL made before our hook ran.
    """
    if grads[0] is not None:
        warn_of_trl_head(head)


def take_trl_gradients(model: nn.Module, _: Any, output: Any) -> None:
    """A forward hook that sends the gradient of TRL's log-probabilities through our loss. Pickles use its name."""
    if type(output).__name__ != "FusedCausalLMOutput" or not output.log_probs.requires_grad:
        return
    head = active_copy(getattr(model, "get_output_embeddings", lambda: None)())
    if not is_prepared_head(head):
        return
    if torch.compiler.is_compiling():  # compiled code has no autograd node of TRL's to read
        return warn_of_trl_head(head)
    if compat.is_traced():
        return
    if hasattr(output.log_probs, "fp8_is_ours"):  # this hook has already run, on a model inside this one
        return
    # The warning cannot wait for the step's end, which a recipe without a state never reaches.
    if compat.has_saved_tensor_hooks() or head_obstacle(head) or (node := _trl_node(output.log_probs)) is None:
        return warn_of_trl_head(head)
    mask = output.label_mask
    if (losses := _losses(head, node)) is None:
        if head.fp8_record.under_trl != record.BYPASSED and mask.any():  # a batch without labels loses nothing
            warn_of_trl_head(head)
        return
    if losses.numel() == mask.numel():
        losses = losses.view(mask.shape).masked_fill(~mask, 0.0)
    else:  # on a GPU, TRL keeps only the tokens that count
        losses = losses.new_zeros(mask.shape).masked_scatter(mask, losses)
    output.log_probs = output.log_probs.detach() - losses
    output.log_probs.fp8_is_ours = True
    head.fp8_record.under_trl = record.OUR_LOSS
    node.register_prehook(functools.partial(_warn_if_bypassed, head))

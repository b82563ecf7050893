"""`fuse`: find a converted model's norms, shared inputs, MLPs and loss, and run them through the fused functions.

Each is found by its structure and by what its own forward method does to a probe. It gets a `Patch`, which checks
on every call that nothing has changed since, and otherwise calls that method.
"""

from typing import TypeVar

from torch import nn
from torch.jit import ScriptModule

from fp8func.fusion import probe
from fp8func.fusion.adapter import find_adapter
from fp8func.fusion.block import FusedBlock
from fp8func.fusion.head import find_loss
from fp8func.fusion.mlp import find_mlp
from fp8func.fusion.norm import FusedNorm, find_norm
from fp8func.fusion.pairs import find_pairs
from fp8func.fusion.positions import find_positions
from fp8func.fusion.readers import find_readers, overwritten
from fp8func.nn.experts import Float8Experts
from fp8func.nn.fused import RMSNormLinear, SwiGLUMLP
from fp8func.nn.patch import Patch, is_free, unfuse
from fp8func.nn.projection import Projection, projection_in

Model = TypeVar("Model", bound=nn.Module)


def _norms_in(module: nn.Module, patches: dict[nn.Module, Patch]) -> list[FusedNorm]:
    """The fused norms that may read the module's input: the module itself, or its children."""
    return [patch for each in (module, *module.children()) if isinstance(patch := patches.get(each), FusedNorm)]


def _spare_overwritten_norms(module: nn.Module, patches: dict[nn.Module, Patch]) -> None:
    """Unfuse the norms whose input this module later overwrites. A fused norm needs its input in the backward pass."""
    widths = {norm.width for child in module.children() for norm in _norms_in(child, patches)}
    for child in {child for width in widths for child in overwritten(module, width)}:
        for norm in _norms_in(child, patches):
            unfuse(norm.module)


def _find(module: nn.Module, patches: dict[nn.Module, Patch], loss: bool) -> Patch | None:
    """The patch for a module, or None. `patches` already has those of its children."""
    children = list(module.children())
    if not children:
        return find_norm(module)
    if projection_in(module) is not None:
        return find_adapter(module)
    _spare_overwritten_norms(module, patches)
    if (head := find_loss(module)) is not None:
        return head if loss else None
    readers, mlp = find_readers(module), find_mlp(module)
    if mlp or readers:
        return FusedBlock(module, readers, mlp)
    return find_pairs(module) or find_positions(module)


def _walk(module: nn.Module, patches: dict[nn.Module, Patch], loss: bool) -> None:
    if module in patches or isinstance(module, Projection | Float8Experts | RMSNormLinear | SwiGLUMLP | ScriptModule):
        return
    for child in module.children():
        _walk(child, patches, loss)
    patch = _find(module, patches, loss) if is_free(module) else None
    unfuse(module)
    if patch is not None:
        patches[module] = patch
        patch.install()


def fuse(model: Model, *, loss: bool = True) -> Model:
    """Run a converted model's norms, shared inputs and MLPs through the fused functions, in place, and return it.

    With `loss`, a language model's head and loss go through `linear_cross_entropy`: in the head's recipe, or in high
    precision if it is not converted. Classes, parameters and hooks stay as they are, and `revert` undoes it.

    >>> import transformers
    >>> sizes = dict(vocab_size=8, hidden_size=32, intermediate_size=32, num_hidden_layers=1, num_attention_heads=1)
    >>> model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes))
    >>> model = fp8func.convert(model, filter_fn=lambda module, name: name != "lm_head")
    >>> ids = torch.tensor([[1, 2, 3]])
    >>> fuse(model)(ids, labels=ids).loss.shape
    torch.Size([])
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"fuse takes a torch.nn.Module, got {type(model).__name__}")
    if not isinstance(loss, bool):
        raise TypeError(f"loss must be True or False, got {loss!r}")
    if not (layers := [module for module in model.modules() if isinstance(module, Projection)]):
        raise ValueError("fuse found no float8 layer in this model; call fp8func.convert(model) first")
    with probe.one_thread():
        # The fused loss has no second derivative.
        _walk(model, {}, loss and not any(layer.recipe.higher_order for layer in layers))
    return model

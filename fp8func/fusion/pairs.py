"""A norm and the block after it as one call, where nothing but that block's first layers reads the norm's output.

That output is then never computed. The parent's own forward method runs on a view, in which the norm returns a
`_Skipped`, and the block runs the fused call. This spares the host a kernel and several module calls.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from fp8func import compat
from fp8func.fusion import dataflow
from fp8func.fusion.attention import with_overrides
from fp8func.fusion.block import FusedBlock
from fp8func.fusion.norm import FusedNorm
from fp8func.fusion.view import View, inside_decorators, with_call
from fp8func.nn.patch import Patch
from fp8func.nn.projection import can_join, run_together
from fp8func.stages.call import Call


class _Skipped:
    """Stands for a norm's output. It has that tensor's layout, and no values."""

    def __init__(self, start: Call) -> None:
        self.start = start  # the fused call, without its layers
        self.shape = start.x.shape
        self.outputs: list[Tensor | None] = []  # of the block's readers, until each takes its own

    def __getattr__(self, name: str) -> Any:
        if name not in dataflow.LAYOUT:
            raise AttributeError(name)
        return getattr(self.start.x, name)


class Pair(NamedTuple):
    norm_name: str
    norm: FusedNorm
    block_name: str
    block: FusedBlock
    reader_names: tuple[str, ...]  # of `block.readers`; empty if the block is an MLP


def _are_readers_free(pair: Pair) -> bool:
    children, readers = compat.children(pair.block.module), pair.block.readers
    return tuple(map(children.get, pair.reader_names)) == readers and can_join(*readers)


def _start(parent: nn.Module, pair: Pair, x: Any) -> Call | None:
    """The fused call without its layers; None if the norm and the block must each be called."""
    if not torch.is_grad_enabled() or compat.is_traced():
        return None
    children, norm, block = compat.children(parent), pair.norm, pair.block
    if children.get(pair.norm_name) is not norm.module or children.get(pair.block_name) is not block.module:
        return None
    if not (norm.is_in_place() and block.is_in_place()) or compat.has_hooks(norm.module, block.module):
        return None
    if (gain := norm.gain_for(x)) is None or not (x.requires_grad or gain.requires_grad):
        return None
    is_ready = _are_readers_free(pair) if block.mlp is None else block.mlp.takes(x)
    return Call(x, (), gain, norm.eps) if is_ready else None


def _run_norm(parent: nn.Module, pair: Pair, x: Any) -> Any:
    start = _start(parent, pair, x)
    return getattr(parent, pair.norm_name)(x) if start is None else _Skipped(start)


def _run_reader(layer: nn.Module, i: int, input: Any) -> Any:
    if type(input) is not _Skipped:  # the block has handed itself to other code
        return layer(input)
    output, input.outputs[i] = input.outputs[i], None
    return output


def _run_block(parent: nn.Module, pair: Pair, forward: Any, /, *args: Any, **kwargs: Any) -> Any:
    block = pair.block
    normed = kwargs[block.first] if block.first in kwargs else args[0]
    if type(normed) is not _Skipped:
        return getattr(parent, pair.block_name)(*args, **kwargs)
    if block.mlp is not None:
        return block.mlp.run_from(normed.start)
    normed.outputs += run_together(block.readers, normed.start)
    return forward(block.module, *args, **kwargs)


def _on_view(view: View, function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda _, /, *args, **kwargs: function(view, *args, **kwargs)


def _block_forward(pair: Pair) -> Any:
    """The block's own forward method, in which the readers take their outputs from a `_Skipped`."""
    if pair.block.mlp is not None:
        return None
    overrides = {}
    for i, (name, layer) in enumerate(zip(pair.reader_names, pair.block.readers, strict=True)):
        overrides[name] = with_call(layer, functools.partial(_run_reader, layer, i))
    view = View(pair.block.module, overrides)
    return inside_decorators(pair.block.examined, lambda inner: _on_view(view, with_overrides(inner)))


class FusedPairs(Patch):
    def __init__(self, module: nn.Module, pairs: list[Pair]) -> None:
        super().__init__(module)
        self.pairs = pairs

    @functools.cached_property
    def forward(self) -> Callable[..., Any]:
        overrides = {}
        for pair in self.pairs:
            overrides[pair.norm_name] = functools.partial(_run_norm, self.module, pair)
            overrides[pair.block_name] = functools.partial(_run_block, self.module, pair, _block_forward(pair))
        return inside_decorators(self.examined, functools.partial(_on_view, View(self.module, overrides)))

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "forward"}

    def run(self, module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        forward = self.examined if torch.compiler.is_compiling() else self.forward
        return forward(module, *args, **kwargs)


def _reader_names(block: FusedBlock) -> tuple[str, ...] | None:
    """None unless the block's input goes to its readers, and to nothing else."""
    method = dataflow.method_of(block.examined)
    if method is None or not dataflow.has_only_known_decorators(block.examined):
        return None
    by_layer = {layer: name for name, layer in block.module.named_children()}
    names = tuple([by_layer.get(reader, "") for reader in block.readers])
    if not names or method.sole_readers(block.first) != set(names):
        return None
    # The readers run before the block's own code, which must not be able to change them first.
    return names if method.calls_only_children_before(set(names), set(by_layer.values())) else None


def _pair(chain: dataflow.Chain, norm: Patch | None, block: Patch | None) -> Pair | None:
    if not (isinstance(norm, FusedNorm) and isinstance(block, FusedBlock) and chain.keyword in (None, block.first)):
        return None
    names: tuple[str, ...] | None
    if block.mlp is not None:
        names = () if chain.is_only_argument and not block.mlp.before else None
    else:
        names = _reader_names(block)
    return None if names is None else Pair(chain.maker, norm, chain.reader, block, names)


def find_pairs(module: nn.Module) -> FusedPairs | None:
    """The module's children must have their patches."""
    patches = {name: vars(child).get("fp8_patch") for name, child in module.named_children()}
    if not any(isinstance(patch, FusedBlock) for patch in patches.values()):
        return None
    method = dataflow.method_of(type(module).forward)
    chains = [] if method is None else method.chains()
    found = [_pair(chain, patches.get(chain.maker), patches.get(chain.reader)) for chain in chains]
    pairs = [pair for pair in found if pair is not None]
    return FusedPairs(module, pairs) if pairs else None

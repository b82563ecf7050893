"""A byte-level Llama as pure functions of its parameters and its float8 state.

Activations are `[position, batch, width]`. The embedding and the head stay in high precision, and so does
any projection whose state is `()`: that is how the baseline runs the same code.
"""

from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import fp8func
from fp8func.recipe import Recipe

VOCABULARY = 256
EPS = 1e-6
Params = Any  # a pytree of tensors
State = Any  # a pytree of layer states


@dataclass(frozen=True)
class Shape:
    width: int  # a multiple of 16
    hidden: int
    layers: int

    @property
    def head_size(self) -> int:
        """The largest size that leaves four heads or more."""
        return next((size for size in (128, 64, 32) if self.width % size == 0 and self.width >= 4 * size), 16)

    @property
    def kv_width(self) -> int:
        """Four query heads share a key and a value where they divide evenly, as in Llama 3."""
        return self.width if self.width % (4 * self.head_size) else self.width // 4


def init_params(shape: Shape, seed: int, device: torch.device) -> Params:
    """Float32 master weights."""
    generator = torch.Generator(device).manual_seed(seed)
    width, residual_gain = shape.width, (2 * shape.layers) ** -0.5

    def matrix(rows: int, columns: int, gain: float = 1.0) -> Tensor:
        return torch.empty(rows, columns, device=device).normal_(0, gain * columns**-0.5, generator=generator)

    def block() -> Params:
        return {
            "attention_norm": torch.ones(width, device=device),
            "qkv": matrix(width + 2 * shape.kv_width, width),
            "out": matrix(width, width, residual_gain),
            "mlp_norm": torch.ones(width, device=device),
            "gate_up": matrix(2 * shape.hidden, width),
            "down": matrix(width, shape.hidden, residual_gain),
        }

    return {
        "embedding": matrix(VOCABULARY, width, width**0.5),
        "blocks": [block() for _ in range(shape.layers)],
        "norm": torch.ones(width, device=device),
        "head": matrix(VOCABULARY, width, 0.5),
    }


def init_state(shape: Shape, recipe: Recipe | None, device: torch.device) -> State:
    """A fresh state for each projection. Without a recipe they all run in high precision."""

    def fresh() -> Any:
        return () if recipe is None else fp8func.init_state(recipe, device=device)

    return [{"qkv": fresh(), "out": fresh(), "mlp": (fresh(), fresh())} for _ in range(shape.layers)]


def rotations(context: int, head_size: int) -> Tensor:
    """RoPE as one matrix for each position.

    Without a compiler, a batched matmul rotates in one pass over memory and the elementwise formula in four.
    """
    frequencies = 10000.0 ** -(torch.arange(0, head_size, 2) / head_size)
    angles = torch.outer(torch.arange(context), frequencies)
    cos, sin = angles.cos().diag_embed(), angles.sin().diag_embed()
    return torch.cat([torch.cat([cos, sin], -1), torch.cat([-sin, cos], -1)], -2)


def linear(x: Tensor, w: Tensor, state: Any) -> tuple[Tensor, Any]:
    return (F.linear(x, w), state) if state == () else fp8func.linear(x, w, state)


def rms_norm_linear(x: Tensor, norm_weight: Tensor, w: Tensor, state: Any) -> tuple[Tensor, Any]:
    if state != ():
        return fp8func.rms_norm_linear(x, norm_weight, w, state, eps=EPS)
    return F.linear(F.rms_norm(x, norm_weight.shape, norm_weight, EPS), w), state


def swiglu_mlp(x: Tensor, w_gate_up: Tensor, w_down: Tensor, state: Any, *, norm_weight: Tensor) -> tuple[Tensor, Any]:
    if state[0] != ():
        return fp8func.swiglu_mlp(x, w_gate_up, w_down, state, norm_weight=norm_weight, eps=EPS)
    gate, up = rms_norm_linear(x, norm_weight, w_gate_up, ())[0].chunk(2, -1)
    return F.linear(F.silu(gate) * up, w_down), state


def attention(qkv: Tensor, rope: Tensor, width: int) -> Tensor:
    (context, batch, total), head_size = qkv.shape, rope.shape[-1]
    kv_width = (total - width) // 2
    q, k, v = qkv.split([width, kv_width, kv_width], -1)
    q, k = (torch.bmm(part.reshape(context, -1, head_size), rope) for part in (q, k))
    q, k, v = (part.reshape(context, batch, -1, head_size).permute(1, 2, 0, 3) for part in (q, k, v))
    mixed = F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=kv_width != width)
    return mixed.permute(2, 0, 1, 3).reshape(context, batch, width)


def block(params: Params, state: dict[str, Any], x: Tensor, rope: Tensor) -> tuple[Tensor, dict[str, Any]]:
    projected, qkv = rms_norm_linear(x, params["attention_norm"], params["qkv"], state["qkv"])
    attended, out = linear(attention(projected, rope, x.shape[-1]), params["out"], state["out"])
    x = x + attended
    y, mlp = swiglu_mlp(x, params["gate_up"], params["down"], state["mlp"], norm_weight=params["mlp_norm"])
    return x + y, {"qkv": qkv, "out": out, "mlp": mlp}


def loss_fn(params: Params, state: State, tokens: Tensor, rope: Tensor) -> tuple[Tensor, State]:
    """The mean loss of predicting each next byte, in nats, computed in `rope`'s dtype."""
    params = fp8func.tree.map(lambda p: p.to(rope.dtype), params)
    # With so few rows in the table, a matmul's backward is quicker than a lookup's, which sorts the tokens.
    one_hot = tokens[:-1, :, None] == torch.arange(VOCABULARY, device=tokens.device)
    x = one_hot.to(rope.dtype) @ params["embedding"]
    new_state = []
    for block_params, block_state in zip(params["blocks"], state, strict=True):
        x, block_state = block(block_params, block_state, x, rope)
        new_state.append(block_state)
    logits = F.linear(F.rms_norm(x, x.shape[-1:], params["norm"], EPS), params["head"])
    return F.cross_entropy(logits.flatten(0, 1).float(), tokens[1:].flatten()), new_state

"""A byte-level Llama as pure functions of its parameters and its float8 state.

Activations are `[position, batch, width]`. The embedding and the head stay in high precision, and so does
any projection whose state is `()`: that is how the baseline runs the same code.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import fp8func
from fp8func.recipe import Recipe

VOCABULARY = 256
EPS = 1e-6
TOP = 2
_BALANCE = 0.01  # the weight of Switch Transformer's loss, which keeps all the experts in use
Params = Any  # a pytree of tensors
State = Any  # a pytree of layer states


@dataclass(frozen=True)
class Shape:
    width: int  # a multiple of 16
    hidden: int
    layers: int
    experts: int = 0  # experts in place of each MLP; a token takes `TOP` of them, which together are as wide as the MLP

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

    def matrix(*sizes: int, gain: float = 1.0) -> Tensor:
        return torch.empty(sizes, device=device).normal_(0, gain * sizes[-1] ** -0.5, generator=generator)

    stack = (shape.experts,) if shape.experts else ()
    hidden = 16 * math.ceil(shape.hidden / (16 * TOP)) if shape.experts else shape.hidden

    def block() -> Params:
        return {
            "attention_norm": torch.ones(width, device=device),
            "qkv": matrix(width + 2 * shape.kv_width, width),
            "out": matrix(width, width, gain=residual_gain),
            "mlp_norm": torch.ones(width, device=device),
            "gate_up": matrix(*stack, 2 * hidden, width),
            "down": matrix(*stack, width, hidden, gain=residual_gain),
        } | ({"router": matrix(shape.experts, width)} if shape.experts else {})

    return {
        "embedding": matrix(VOCABULARY, width, gain=width**0.5),
        "blocks": [block() for _ in range(shape.layers)],
        "norm": torch.ones(width, device=device),
        "head": matrix(VOCABULARY, width, gain=0.5),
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


def _grouped_mm(x: Tensor, w: Tensor, offsets: Tensor) -> Tensor:
    return F.grouped_mm(x, w, offs=offsets)


def sorted_experts(
    x: Tensor,
    index: Tensor,
    weights: Tensor,
    w_gate_up: Tensor,
    w_down: Tensor,
    multiply: Callable[..., Tensor] = _grouped_mm,
) -> Tensor:
    """`swiglu_experts` as it is usually written, around torch's grouped GEMM."""
    experts, order = index.flatten().sort()
    offsets = (experts[:, None] <= torch.arange(w_down.shape[0], device=x.device)).sum(0, dtype=torch.int32)
    gate, up = multiply(x[order // index.shape[1]], w_gate_up.mT, offsets).chunk(2, -1)
    copies = multiply(F.silu(gate) * up, w_down.mT, offsets) * weights.flatten()[order, None]
    places = torch.empty_like(order).scatter_(0, order, torch.arange(order.shape[0], device=x.device))
    return copies[places].unflatten(0, index.shape).sum(1)


def experts(params: Params, state: Any, x: Tensor) -> tuple[Tensor, Any, Tensor]:
    """The output, the state, and the loss that balances the routing."""
    tokens = F.rms_norm(x, x.shape[-1:], params["mlp_norm"], EPS).flatten(0, 1)
    scores = F.linear(tokens, params["router"]).float().softmax(-1)
    weights, index = scores.topk(TOP)
    arguments = tokens, index, (weights / weights.sum(-1, keepdim=True)).to(x.dtype), params["gate_up"], params["down"]
    y, state = (sorted_experts(*arguments), state) if state[0] == () else fp8func.swiglu_experts(*arguments, state)
    shares = torch.zeros_like(scores).scatter_(1, index, 1 / TOP).mean(0)
    return y.view(x.shape), state, _BALANCE * len(shares) * (shares * scores.mean(0)).sum()


def attention(qkv: Tensor, rope: Tensor, width: int) -> Tensor:
    context, batch, total = qkv.shape
    head_size = rope.shape[-1]
    kv_width = (total - width) // 2
    q, k, v = qkv.split([width, kv_width, kv_width], -1)
    q, k = (torch.bmm(part.reshape(context, -1, head_size), rope) for part in (q, k))
    q, k, v = (part.reshape(context, batch, -1, head_size).permute(1, 2, 0, 3) for part in (q, k, v))
    mixed = F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=kv_width != width)
    return mixed.permute(2, 0, 1, 3).reshape(context, batch, width)


def block(params: Params, state: dict[str, Any], x: Tensor, rope: Tensor) -> tuple[Tensor, dict[str, Any], Any]:
    """The output, the state, and an auxiliary loss."""
    projected, qkv = rms_norm_linear(x, params["attention_norm"], params["qkv"], state["qkv"])
    attended, out = linear(attention(projected, rope, x.shape[-1]), params["out"], state["out"])
    x = x + attended
    if "router" in params:
        y, mlp, balance = experts(params, state["mlp"], x)
        return x + y, {"qkv": qkv, "out": out, "mlp": mlp}, balance
    y, mlp = swiglu_mlp(x, params["gate_up"], params["down"], state["mlp"], norm_weight=params["mlp_norm"])
    return x + y, {"qkv": qkv, "out": out, "mlp": mlp}, None


def loss_fn(params: Params, state: State, tokens: Tensor, rope: Tensor) -> tuple[Tensor, State]:
    """The mean loss of predicting each next byte, in nats, computed in `rope`'s dtype."""
    params = fp8func.tree.map(lambda p: p.to(rope.dtype), params)
    # With so few rows in the table, a matmul's backward is quicker than a lookup's, which sorts the tokens.
    one_hot = tokens[:-1, :, None] == torch.arange(VOCABULARY, device=tokens.device)
    x = one_hot.to(rope.dtype) @ params["embedding"]
    new_state, balances = [], []
    for block_params, block_state in zip(params["blocks"], state, strict=True):
        x, block_state, balance = block(block_params, block_state, x, rope)
        if balance is not None:
            balances.append(balance - balance.detach())  # it adds its gradient, but nothing to the reported loss
        new_state.append(block_state)
    logits = F.linear(F.rms_norm(x, x.shape[-1:], params["norm"], EPS), params["head"])
    return sum(balances, F.cross_entropy(logits.flatten(0, 1).float(), tokens[1:].flatten())), new_state

"""`train`'s Llama written in plain torch and transformed, beside the hand-threaded one and torchao."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import fp8func
from fp8func.cli import model
from fp8func.cli.bench.harness import Bench, Entry, sample
from fp8func.cli.bench.problem import to_torchao
from fp8func.cli.bench.report import Figure, Target, profiles

_LAYERS = 2
_OURS, _THREADED, _PEER = "transformed-compiled", "threaded-compiled", "torchao-compiled"
_TARGETS = {_THREADED: Target(0.95), _PEER: Target(1.00)}
Linear = Callable[[Tensor, Tensor], Tensor]


def plain_loss(params: model.Params, tokens: Tensor, rope: Tensor, linear: Linear = F.linear) -> Tensor:
    """`model.loss_fn` with no state. `linear` is for the blocks' projections."""

    def norm(x: Tensor, gain: Tensor) -> Tensor:
        return F.rms_norm(x, x.shape[-1:], gain, model.EPS)

    params = fp8func.tree.map(lambda p: p.to(rope.dtype), params)
    one_hot = tokens[:-1, :, None] == torch.arange(model.VOCABULARY, device=tokens.device)
    x = one_hot.to(rope.dtype) @ params["embedding"]
    for block in params["blocks"]:
        qkv = linear(norm(x, block["attention_norm"]), block["qkv"])
        x = x + linear(model.attention(qkv, rope, x.shape[-1]), block["out"])
        gate, up = linear(norm(x, block["mlp_norm"]), block["gate_up"]).chunk(2, -1)
        x = x + linear(F.silu(gate) * up, block["down"])
    logits = F.linear(norm(x, params["norm"]), params["head"])
    return F.cross_entropy(logits.flatten(0, 1).float(), tokens[1:].flatten())


class Llama:
    """The weights and the batch, which all the entries share. Each step gives the loss and the gradients."""

    def __init__(self, bench: Bench) -> None:
        batch, length, width, hidden = bench.sizes.block[:4]
        self.bench, self.shape = bench, model.Shape(width, hidden, _LAYERS)
        self.params = model.init_params(self.shape, 0, bench.device)
        generator = torch.Generator(bench.device).manual_seed(0)
        tokens = torch.randint(model.VOCABULARY, (length + 1, batch), generator=generator, device=bench.device)
        self.batch = tokens, model.rotations(length, self.shape.head_size).to(bench.device, torch.bfloat16)

    def _with_state(self, loss_fn: Callable[..., Any], state: Any) -> Entry:
        @self.bench.compile
        def compiled(params: model.Params, state: Any, *batch: Tensor) -> Any:
            (loss, state), grads = fp8func.value_and_grad(loss_fn)(params, state, *batch)
            return loss, fp8func.update_state(state), grads

        def step() -> list[Tensor]:
            nonlocal state
            loss, state, grads = compiled(self.params, state, *self.batch)
            return [loss[None], *fp8func.tree.leaves(grads)]

        return Entry(step)

    def threaded(self) -> Entry:
        return self._with_state(model.loss_fn, model.init_state(self.shape, fp8func.Recipe(), self.bench.device))

    def transformed(self) -> Entry:
        f = fp8func.transform(plain_loss, {"blocks.*": "delayed"})
        return self._with_state(f, f.init(self.params, *self.batch))

    def by_autograd(self, loss_fn: Callable[..., Tensor]) -> Entry:
        params = fp8func.tree.map(lambda p: p.detach().requires_grad_(), self.params)
        leaves = fp8func.tree.leaves(params)

        def step() -> list[Tensor]:
            loss = loss_fn(params, *self.batch)
            return [loss.detach()[None], *torch.autograd.grad(loss, leaves)]

        return Entry(step)

    def torchao(self) -> Entry:
        """Its layers have no state, so one serves all the weights. They do not run under torch.func.grad."""
        (layer,) = to_torchao(self.bench, nn.Sequential(nn.Linear(16, 16, bias=False, device="meta"))).children()

        def linear(x: Tensor, w: Tensor) -> Tensor:
            return torch.func.functional_call(layer, {"weight": w}, (x,))

        return self.by_autograd(self.bench.compile(partial(plain_loss, linear=linear)))


def transform(bench: Bench) -> Iterable[Figure]:
    """train's Llama with two layers of Llama-3-8B's size: loss, gradients and state update, with no optimizer"""
    llama = Llama(bench)
    builders = {_PEER: llama.torchao, _THREADED: llama.threaded, _OURS: llama.transformed}
    outcome = bench.measure("llama", builders, lambda: list(map(sample, llama.by_autograd(plain_loss).step())), 0.3)
    for name in builders:
        yield Figure(name, "time", outcome.seconds[name] * 1e3, "ms")
    for baseline, target in _TARGETS.items():
        yield Figure(_OURS, f"over {baseline}", outcome.speedup(_OURS, baseline), "x", target)
    yield from profiles(bench, outcome, (_THREADED, _OURS))

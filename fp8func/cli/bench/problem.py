"""One linear layer's forward and backward pass: the data, the reference, and the ways to compute it."""

import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import fp8func
from fp8func.cli.bench.harness import Bench, Entry, sample


@functools.cache
def _torchao_config(recipe: str, options: tuple[tuple[str, bool], ...]) -> Any:
    """Cached, so that layers built at different times can share compiled code."""
    from torchao.float8 import Float8LinearConfig

    return replace(Float8LinearConfig.from_recipe_name(recipe), **dict(options))


def to_torchao(
    bench: Bench,
    model: nn.Module,
    recipe: str = "tensorwise",
    filter_fn: Callable[[nn.Module, str], bool] | None = None,
    **options: bool,
) -> nn.Module:
    """The model converted with torchao's own preset."""
    from torchao.float8 import convert_to_float8_training

    config = _torchao_config(recipe, (("emulate", not bench.on_gpu), *options.items()))
    return convert_to_float8_training(model, config=config, module_filter_fn=filter_fn)


def randn(bench: Bench, *shape: int, seed: int, std: float = 1.0) -> Tensor:
    generator = torch.Generator(bench.device).manual_seed(seed)
    return torch.empty(shape, dtype=torch.bfloat16, device=bench.device).normal_(0, std, generator=generator)


def observe(state: Any, x: Tensor, w: Tensor, grad_output: Tensor) -> tuple[Any, Tensor]:
    """The state after it has recorded all three operands, and the weight's gradient."""

    def loss(w: Tensor, state: Any) -> tuple[Tensor, Any]:
        y, state = fp8func.linear(x, w, state)
        return (y * grad_output).sum(), state

    (_, state), grad = fp8func.value_and_grad(loss)(w, state)
    return state, grad


@dataclass
class Problem:
    """Tensors are made on first use, so that a case which is not selected costs nothing."""

    bench: Bench
    tokens: int
    inputs: int
    outputs: int

    @property
    def name(self) -> str:
        return f"{self.inputs}x{self.outputs}"

    @functools.cached_property
    def x(self) -> Tensor:
        return randn(self.bench, self.tokens, self.inputs, seed=0)

    @functools.cached_property
    def w(self) -> Tensor:
        return randn(self.bench, self.outputs, self.inputs, seed=1, std=0.02)

    @functools.cached_property
    def grad_output(self) -> Tensor:
        return randn(self.bench, self.tokens, self.outputs, seed=2)

    def reference(self) -> list[Tensor]:
        """Sampled rows of the output and of both gradients, in float32."""
        x, w, grad = self.x, self.w.float(), self.grad_output
        return [sample(x) @ w.T, sample(grad) @ w, sample(grad.T) @ x.float()]

    def leaves(self) -> tuple[Tensor, Tensor]:
        return self.x.detach().requires_grad_(), self.w.detach().requires_grad_()

    def warm_state(self, recipe: str | None = None) -> Any:
        """The state as it is from the second step of training on."""
        state: Any = fp8func.init_state(recipe, device=self.bench.device)
        if not fp8func.tree.leaves(state):
            return state
        return fp8func.update_state(observe(state, self.x, self.w, self.grad_output)[0])

    def module(self) -> nn.Sequential:
        layer = nn.Linear(self.inputs, self.outputs, bias=False, device="meta")
        layer.weight = nn.Parameter(self.w)
        return nn.Sequential(layer)

    def differentiate(self, forward: Callable[[Tensor, Tensor], Tensor], w: Tensor | None = None) -> Entry:
        x, own = self.leaves()
        weight, grad_output = own if w is None else w, self.grad_output

        def step() -> tuple[Tensor, ...]:
            y = forward(x, weight)
            return y.detach(), *torch.autograd.grad(y, (x, weight), grad_output)

        return Entry(step)

    def bf16(self) -> Entry:
        return self.differentiate(F.linear)

    def ours(self, recipe: str | None = None) -> Entry:
        state = self.warm_state(recipe)
        return self.differentiate(lambda x, w: fp8func.linear(x, w, state)[0])

    def torchao(self, recipe: str = "tensorwise", *, compiled: bool = True) -> Entry:
        (layer,) = to_torchao(self.bench, self.module(), recipe).children()
        forward = self.bench.compile(layer.forward) if compiled else layer
        return self.differentiate(lambda x, _: forward(x), layer.get_parameter("weight"))._replace(slow=not compiled)


def llama_problems(bench: Bench) -> Iterator[Problem]:
    """One at a time, so that each one's tensors are freed before the next one's are made."""
    return (Problem(bench, bench.sizes.tokens, *shape) for shape in bench.sizes.shapes)

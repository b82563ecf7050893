"""The fused modules, and what a compiled block holds."""

import pytest
import torch
import torch.nn.functional as F
from functorch.compile import nop
from torch import nn

import fp8func
from tests.helpers import assert_identical, error


class Block(nn.Module):
    def __init__(self, fused):
        super().__init__()
        torch.manual_seed(0)
        self.fused = fused
        self.qkv = fp8func.RMSNormLinear(nn.RMSNorm(64, 1e-6), nn.Linear(64, 192, False))
        self.out = nn.Linear(64, 64, False)
        self.mlp = fp8func.SwiGLUMLP(nn.Linear(64, 448, False), nn.Linear(224, 64, False), nn.RMSNorm(64, 1e-6))

    def forward(self, x):
        qkv = self.qkv(x) if self.fused else self.qkv.linear(self.qkv.norm(x))
        q, k, v = qkv.unflatten(-1, (3, 1, 64)).permute(2, 0, 3, 1, 4)
        x = x + self.out(F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2))
        if self.fused:
            return x + self.mlp(x)
        gate, up = self.mlp.gate_up(self.mlp.norm(x)).chunk(2, -1)
        return x + self.mlp.down(F.silu(gate) * up)


def train(model, x, call=None):
    results = []
    for _ in range(2):
        model.zero_grad()
        y = (model if call is None else call)(x)
        y.backward(x.detach())
        fp8func.update_model(model)
        results += [y, *(p.grad for p in model.parameters())]
    return results + [s.grad_output.amax_history for s in fp8func.get_state(model).values()]


@pytest.mark.parametrize("compiled", [False, True], ids=["eager", "compiled"])
@pytest.mark.parametrize("fused", [True, False], ids=["fused", "converted"])
def test_a_block_equals_the_unfused_eager_one(device, fused, compiled):
    x = torch.randn(2, 128, 64, device=device, dtype=torch.bfloat16)
    model, expected = (fp8func.convert(Block(each).to(x)) for each in (fused, False))
    backend = "inductor" if device == "cuda" else "aot_eager"
    call = torch.compile(model, fullgraph=True, backend=backend) if compiled else None
    # Inductor skips roundings to bfloat16 between the layers, which moves some values by a float8 step.
    tolerance = 0.1 if compiled and device == "cuda" else 0.03
    for a, b in zip(train(model, x, call), train(expected, x), strict=True):
        assert error(a, b) < tolerance


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_the_compilers_second_cast_gives_the_same_gradient(device, dtype):
    """The input is recomputed inside the cast's kernel, and must round as it did when it was stored."""
    layer = fp8func.Linear(272, 64, False, device, dtype)
    a, b = torch.randn(2, 200, 272, device=device, dtype=dtype)
    g = torch.randn(200, 64, device=device, dtype=dtype)
    grads = []
    for f in (lambda: layer(a * b), torch.compile(lambda: layer(a * b), fullgraph=True)):
        grads.append(torch.autograd.grad(f(), layer.weight, g))
    assert_identical(*grads)


def held_bytes(model, x):
    """What Inductor's partitioner saves, without generating any code."""
    from torch._dynamo.backends.common import aot_autograd
    from torch._inductor import compile_fx, decomposition

    backend = aot_autograd(
        fw_compiler=nop, decompositions=decomposition.select_decomp_table(), partition_fn=compile_fx.partition_fn
    )
    storages = {}

    def pack(tensor):
        storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
        torch.compile(model, fullgraph=True, backend=backend)(x)
    own = {t.untyped_storage().data_ptr() for t in (x, *model.parameters(), *model.buffers())}
    return sum(size for address, size in storages.items() if address not in own)


@pytest.mark.parametrize("fused", [True, False], ids=["fused", "converted"])
def test_a_compiled_block_holds_no_float8_copy(fused):
    x = torch.randn(2, 256, 64, dtype=torch.bfloat16, requires_grad=True)
    # qkv, attention's output, the residual, and gate and up in bfloat16; a few floats for each token.
    needed = 512 * (2 * (192 + 64 + 64 + 448) + 3 * 4)
    assert held_bytes(fp8func.convert(Block(fused).to(x)), x) <= needed + 256


def test_hooks_and_unconverted_children_still_run():
    block, x = Block(True), torch.randn(1, 8, 64)
    assert_identical(block(x), Block(False)(x))
    calls = []
    fp8func.convert(block).mlp.down.register_forward_hook(lambda *_: calls.append(1))
    block(x)
    assert calls == [1]


def test_functional_call_records_what_the_stateful_loop_does():
    model, x = fp8func.convert(Block(True)), torch.randn(1, 8, 64)

    def loss_fn(params, state):
        y, state = fp8func.functional_call(model, params, state, (x,))
        return y.square().sum(), state

    params = {name: p.detach() for name, p in model.named_parameters()}
    (_, state), grads = fp8func.value_and_grad(loss_fn)(params, fp8func.get_state(model))
    model(x).square().sum().backward()
    assert_identical((state, grads), (fp8func.get_state(model), {n: p.grad for n, p in model.named_parameters()}))


def test_bad_children():
    with pytest.raises(TypeError, match="RMSNorm"):
        fp8func.RMSNormLinear(nn.LayerNorm(4), nn.Linear(4, 4))
    with pytest.raises(ValueError, match="must give 8"):
        fp8func.SwiGLUMLP(nn.Linear(4, 4), nn.Linear(4, 4))


def test_a_forward_method_set_on_a_child_still_runs():
    model = fp8func.convert(fp8func.RMSNormLinear(nn.RMSNorm(4), nn.Linear(4, 4)))
    model.linear.forward = torch.zeros_like
    assert not model(torch.randn(2, 4)).any()

"""Converted models under the rest of torch: counters, checkpoint policies, pipelines, export and nested tensors."""

import functools

import pytest
import torch
from torch import nn
from torch.distributed.pipelining._backward import stage_backward_input, stage_backward_weight
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts
from torch.utils.flop_counter import FlopCounterMode

import fp8func
from fp8func.ops.gemm import reference
from tests.helpers import assert_identical, error
from tests.nn.models import batch, converted, gradients, loss_of, mlp, recorded, snapshot, train


@pytest.fixture
def gemms(monkeypatch):
    """The GEMMs that really run on the CPU, compiled or not."""
    calls, matmul = [], reference.matmul
    monkeypatch.setattr(reference, "matmul", lambda *args: calls.append(1) or matmul(*args))
    return calls


@pytest.mark.parametrize("recipe", ["delayed", "blockwise"])
def test_flops_are_the_plain_models(recipe):
    def flops(model):
        with FlopCounterMode(display=False) as counter:
            model(torch.randn(3, 7, 20, requires_grad=True)).sum().backward()
            torch.vmap(model)(torch.randn(2, 5, 20))
        return counter.get_total_flops()

    assert flops(fp8func.Linear(20, 9, recipe=recipe)) == flops(nn.Linear(20, 9)) == 2 * 20 * 9 * (3 * 21 + 10)


@pytest.mark.parametrize("compiled", [False, True])
def test_selective_checkpointing_saves_the_gemms(gemms, compiled):
    def step(**options):
        model = converted()
        call = lambda x: checkpoint(lambda x: model(x).tanh(), x, use_reentrant=False, **options)  # noqa: E731
        call = torch.compile(call, fullgraph=True, backend="aot_eager") if compiled else call
        gemms.clear()
        call(batch().requires_grad_()).sum().backward()
        return len(gemms), gradients(model)

    everything = step()
    selective = step(context_fn=functools.partial(create_selective_checkpoint_contexts, fp8func.GEMM_OPS))
    assert (everything[0], selective[0]) == (8, 6)
    assert_identical(selective[1], everything[1])


def test_the_compilers_memory_budget_recomputes_cheap_things_first(gemms):
    """Half the memory is to be had from the norms and activations alone."""
    blocks = [(nn.Linear(64, 64), nn.GELU(), nn.LayerNorm(64), nn.Softmax(-1)) for _ in range(3)]
    model = fp8func.convert(nn.Sequential(*(module for block in blocks for module in block)))
    with torch._functorch.config.patch(activation_memory_budget=0.6):
        torch.compile(model, backend="aot_eager")(torch.randn(512, 64, requires_grad=True)).sum().backward()
    assert len(gemms) == 9


@pytest.mark.parametrize("mode", ["eager", "compiled", "no_grad", "eval"])
def test_a_frozen_first_layer_learns_its_scales(device, mode):
    model, x = converted(device), batch(0, device)
    first = model[0].requires_grad_(False).train(mode != "eval")
    call = torch.compile(first, fullgraph=True, backend="aot_eager") if mode == "compiled" else first
    for _ in range(2):
        with torch.set_grad_enabled(mode != "no_grad"):
            hidden = call(x)
        assert not hidden.requires_grad
        loss_of(model[2](hidden)).backward()
        fp8func.update_model(model)
    wanted = [x.abs().max().item(), first.weight.bfloat16().abs().max().item(), 0]
    assert recorded(first, 1) == recorded(first, 2) == wanted
    before = snapshot(model)
    with torch.no_grad():
        model.eval()(x * 100)
    assert_identical(snapshot(model), before)


def test_a_frozen_layer_inside_a_fused_module_learns_its_scales():
    model = fp8func.convert(fp8func.SwiGLUMLP(nn.Linear(16, 64, False).requires_grad_(False), nn.Linear(32, 16)))
    assert min(recorded(train(model).gate_up, 1)[:2] + recorded(model.down, 1)) > 0


@pytest.mark.parametrize("recipe", ["delayed", "dynamic"])
def test_a_zero_bubble_backward_pass_runs_each_gemm_once_and_records(gemms, recipe):
    model, whole, x = converted(recipe=recipe), converted(recipe=recipe), batch().requires_grad_()
    whole(x).backward(batch(1))
    wanted, x.grad = x.grad, None
    gemms.clear()
    y = model(x)  # torch 2.11's schedule does not keep a Python Function's node alive by itself
    (grad,), groups = stage_backward_input([y.clone()], [batch(1)], [x], model.parameters())
    assert len(gemms) == 4
    stage_backward_weight(model.parameters(), groups)
    assert len(gemms) == 6
    assert_identical((grad, gradients(model), snapshot(model)), (wanted, gradients(whole), snapshot(whole)))


def test_a_backward_pass_for_chosen_inputs_records():
    model, whole = converted(), converted()
    loss_of(model(batch())).backward(inputs=list(model.parameters()))
    loss_of(whole(batch())).backward()
    assert_identical(snapshot(model), snapshot(whole))


def fused():
    down = fp8func.SwiGLUMLP(nn.Linear(16, 64, False), nn.Linear(32, 16), nn.RMSNorm(16, 3e-6))
    return fp8func.convert(nn.Sequential(fp8func.RMSNormLinear(nn.RMSNorm(16, 3e-6), nn.Linear(16, 16)), down))


def test_fused_layers_compile_with_symbolic_numbers():
    model = fused()
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager", dynamic=True)
    for tokens, eps in ((48, 3e-6), (7, 3e-6), (48, 0.5)):
        x, model[0].norm.eps = torch.randn(tokens, 16), eps
        assert_identical(compiled(x), model(x))


def test_functions_compile_with_symbolic_numbers():
    def run(x, eps, scaling, state):
        y = fp8func.rms_norm_linear(x, x[0], x[:5], state, eps=eps)[0]
        return y, fp8func.quantize(x, scaling).data, fp8func.update_state(state)

    compiled = torch.compile(run, fullgraph=True, backend="aot_eager", dynamic=True)
    for eps, amax in ((1e-6, 3.0), (0.5, 2.5)):
        scaling = fp8func.Static(amax=amax)
        args = (batch(), eps, scaling, fp8func.init_state(fp8func.Recipe(input=scaling)))
        assert_identical(compiled(*args), run(*args))


@pytest.mark.filterwarnings("error:.*requires gradient")
@pytest.mark.parametrize("strict", [False, True])
@pytest.mark.parametrize("build", [converted, fused, lambda: fp8func.to_inference(converted())])
def test_an_exported_model_runs_with_grad_enabled_and_refuses_backward(build, strict):
    model = build()
    exported = torch.export.export(model, (batch(),), strict=strict)
    assert not any("probes" in name for name in (*exported.constants, *exported.state_dict))
    for program in (exported, exported.run_decompositions()):  # the second has lost its detaches
        y = program.module()(batch(1).requires_grad_())
        assert_identical(y, model(batch(1)))
        with pytest.raises(RuntimeError, match="exported float8 layer has no backward"):
            y.sum().backward()


@pytest.mark.filterwarnings("ignore:.*nested tensors")
@pytest.mark.parametrize("layout", [torch.jagged, torch.strided], ids=str)
def test_nested_input(layout):
    model, dense = converted(), converted()
    x = torch.nested.nested_tensor(list(batch().split([5, 11])), layout=layout)
    y = torch.cat((model(x) + x).unbind())
    wanted = dense(batch()) + batch()
    for out in (y, wanted):
        loss_of(out).backward()
    assert_identical((y, gradients(model)), (wanted, gradients(dense)))
    assert error(y, mlp()(batch()) + batch()) < 0.1


def test_jagged_input_through_compiled_and_fused_layers():
    model, x = fused(), torch.nested.nested_tensor(list(batch().split([5, 11])), layout=torch.jagged)
    compiled = torch.compile(model, backend="aot_eager")
    assert_identical([model(x).values(), compiled(x).values()], [model(batch())] * 2)


def test_a_frozen_layer_inside_cond():
    model, x = converted().requires_grad_(False), batch().abs()
    branched = torch.compile(
        lambda x: torch.cond(x.sum() > 0, lambda x: model(x), lambda x: x + 1, (x,)),
        backend="aot_eager",
        fullgraph=True,
    )
    assert_identical(branched(x), model(x))

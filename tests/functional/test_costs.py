"""What a call keeps, computes and waits for."""

import weakref

import pytest
import torch

import fp8func
from fp8func import Recipe
from tests import oracles
from tests.functional.layer import (
    MIXED,
    ORDINARY,
    PRESETS,
    Calls,
    assert_same_products,
    assert_within,
    count_bytes,
    operands,
    run,
    run_backward,
    saved_tensors,
)
from tests.helpers import assert_identical

# The input is far larger than the weight, and nothing needs padding.
TALL = (1024, 256, 128)


@pytest.mark.parametrize("recipe", PRESETS)
def test_backward_keeps_float8_copies_only(device, recipe):
    x, w, _ = (t.requires_grad_() for t in operands(device, TALL, torch.bfloat16))
    saved = saved_tensors(lambda: fp8func.linear(x, w, fp8func.init_state(recipe, device=device)))
    limit = 0.52 if recipe in ("blockwise", "mxfp8") else 0.51  # a byte of scales for each 32 values
    assert x.numel() <= count_bytes(saved) - w.numel() <= limit * x.nbytes


@pytest.mark.parametrize(
    ("recipe", "kept"),
    [(Recipe(), False), (Recipe(high_precision=("grad_weight",)), True), (Recipe(higher_order=True), True)],
    ids=["default", "high_precision", "higher_order"],
)
def test_the_input_is_freed_unless_the_recipe_needs_it(recipe, kept):
    leaf, w, _ = (t.requires_grad_() for t in operands())
    x = leaf + 1
    storage = weakref.ref(x.untyped_storage())
    y, _ = fp8func.linear(x, w, fp8func.init_state(recipe))
    del x
    assert y.requires_grad and (storage() is not None) == kept


@pytest.mark.parametrize("frozen", ["weight", "input"])
def test_a_frozen_operand_costs_no_gemm_and_no_memory(device, frozen):
    x, w, g = operands(device, TALL)
    trained, still, index = (x, w, 1) if frozen == "weight" else (w, x, 2)
    trained.requires_grad_()
    state = fp8func.init_state(device=device)
    assert count_bytes(saved_tensors(lambda: fp8func.linear(x, w, state))) < 1.05 * still.numel()
    y, _ = fp8func.linear(x, w, state)
    with Calls() as calls:
        y.backward(g)
    assert calls.gemms == 1 and still.grad is None
    assert_same_products(trained.grad, oracles.float8_layer(x, w, g, Recipe())[index])


def test_value_and_grad_runs_no_gemm_for_a_frozen_weight():
    x, w, g = operands()

    def loss_fn(x, state):
        y, state = fp8func.linear(x, w, state)
        return (y * g).sum(), state

    with Calls() as calls:
        (_, state), _ = fp8func.value_and_grad(loss_fn)(x, fp8func.init_state())
    assert calls.gemms == 2
    assert state.grad_output.amax_history[0] == g.abs().max()


def test_only_the_bias_trains():
    x, w, g = operands()
    bias = torch.zeros(len(w), requires_grad=True)
    with Calls() as calls:
        fp8func.linear(x, w, fp8func.init_state(), bias=bias)[0].backward(g)
    assert calls.gemms == 1
    torch.testing.assert_close(bias.grad, g.sum(0))


@pytest.mark.parametrize("recipe", PRESETS)
def test_nothing_is_cast_for_backward_under_no_grad(recipe):
    x, w, _ = (t.requires_grad_() for t in operands(shape=TALL))
    with torch.no_grad(), Calls() as calls:
        y, _ = fp8func.linear(x, w, fp8func.init_state(recipe))
    assert not y.requires_grad
    assert {t.shape for t in calls.float8} == {x.shape, w.shape}


@pytest.mark.gpu
@pytest.mark.parametrize("recipe", [*PRESETS, MIXED], ids=[*PRESETS, "mixed"])
def test_a_step_never_waits_for_the_device(recipe):
    x, w, g = operands("cuda")

    def steps():
        state = fp8func.init_state(recipe, device="cuda")
        for factor in (1, 1, 1000):
            results, state = run(x * factor, w, g, state, g[0])
            plain, other = run_backward(x * factor, w, g, state, g[0])
            state = fp8func.update_state(fp8func.merge_state(state, other))
        return results, plain, state

    expected = steps()
    torch.cuda.set_sync_debug_mode("error")
    try:
        actual = steps()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert_identical(actual, expected)


@pytest.mark.gpu
@pytest.mark.parametrize("recipe", ["delayed", "rowwise", "blockwise"])
@pytest.mark.parametrize(("inputs", "outputs"), [(2**14, 128), (128, 2**14)])
def test_more_than_2_to_the_31_elements(recipe, inputs, outputs):
    torch.cuda.empty_cache()
    if torch.cuda.mem_get_info()[0] < 24 * 2**30:
        pytest.skip("needs 24 GiB of free GPU memory")
    tokens = 2**17 + 256
    shapes = (tokens, inputs), (outputs, inputs), (tokens, outputs)
    x, w, g = (torch.randn(shape, dtype=torch.bfloat16, device="cuda") for shape in shapes)
    # The tokens beyond 2**31 elements hold the amax and dominate grad_weight.
    x[-256:] *= 16
    g[-256:] *= 16
    (y, grad_x, grad_w), state = run_backward(x, w, g, fp8func.init_state(recipe, device="cuda"))
    for rows in (slice(256), slice(-256, None)):
        assert_within((y[rows], grad_x[rows]), oracles.exact_layer(x[rows], w, g[rows])[:2], ORDINARY)
    chunks = zip(g.split(2**13), x.split(2**13), strict=True)
    assert_within(grad_w, sum(a.float().T @ b.float() for a, b in chunks), ORDINARY)
    assert state.input is None or state.input.amax_history[0] == x[-256:].abs().max()

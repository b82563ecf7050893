"""The dynamic, rowwise and blockwise recipes."""

import pytest
import torch

import fp8func
from fp8func import Dynamic, Recipe
from tests import oracles
from tests.functional.layer import (
    EVEN,
    ORDINARY,
    RAGGED,
    assert_ordinary_error,
    assert_same_products,
    assert_within,
    operands,
    run,
    run_backward,
)
from tests.helpers import error

FINE = pytest.mark.parametrize("recipe", ["rowwise", "blockwise"])
LINES, SQUARES = Dynamic(granularity=(1, 128)), Dynamic(granularity=(128, 128))


def check(x, w, g, recipe, bias=None):
    state = fp8func.init_state(recipe, device=x.device)
    results, _ = run_backward(x, w, g, state, bias)
    assert [result.dtype for result in results] == [x.dtype] * 3
    assert_same_products(results, oracles.float8_layer(x, w, g, state.recipe, bias))
    assert_ordinary_error(results, x, w, g, bias)


@pytest.mark.parametrize("recipe", ["dynamic", "rowwise", "blockwise"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
def test_each_dtype_with_and_without_a_bias(device, recipe, dtype):
    x, w, g = operands(device, EVEN, dtype)
    check(x, w, g, recipe)
    check(x, w, g, recipe, 8 * torch.randn(len(w)).to(x))


@FINE
@pytest.mark.parametrize("shape", [RAGGED, (2, 65, 257, 129), (3, 130, 300)], ids=str)
def test_ragged_shapes(device, recipe, shape):
    x, w, g = operands(device, shape)
    check(x, w, g, recipe, torch.randn(len(w), device=device))


@FINE
def test_transposed_operands(device, recipe):
    check(*(t.T.contiguous().T for t in operands(device, (144, 160, 272))), recipe)


@pytest.mark.parametrize("weight", [LINES, SQUARES], ids=["lines", "squares"])
def test_other_arrangements_of_blocks(device, weight):
    x = SQUARES if weight == LINES else Dynamic(granularity=(1, 128), power_of_two=True)
    check(*operands(device, (256, 384, 128)), Recipe.blockwise(input=x, weight=weight))


@pytest.mark.parametrize("shape", [(256, 384, 640), (384, 640, 256), (640, 128, 384)], ids=str)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_blocks_of_very_different_magnitudes(device, shape, dtype):
    """The magnitudes cancel along each contracted axis, so a scale read from the wrong block always shows."""
    t, k, n = ((10.0 ** torch.randperm(size // 128)).repeat_interleave(128).to(device) for size in shape)
    x, w, g = operands(device, shape)
    x, w, g = (v.to(dtype) for v in (x * t.outer(k), w * n.outer(1 / k), g / t.outer(n)))
    results, _ = run(x, w, g, fp8func.init_state("blockwise", device=device))

    def levelled(results):
        return results[0] / t.outer(n), results[1] * t.outer(k), results[2] * n.outer(1 / k)

    bound = (3e-3 if device == "cuda" else 1e-5) + torch.finfo(dtype).eps / 2
    assert_within(levelled(results), levelled(oracles.float8_layer(x, w, g, Recipe.blockwise())), bound)
    assert_within(levelled(results), levelled(oracles.exact_layer(x, w, g)), ORDINARY)


@pytest.mark.parametrize(("recipe", "name", "bound"), [("dynamic", "tensorwise", 2e-3), ("rowwise", "rowwise", 1e-5)])
def test_a_layer_agrees_with_torchao(recipe, name, bound):
    pytest.importorskip("torchao")
    x, w, g = operands()
    expected = oracles.torchao_layer(x, w.bfloat16().float(), g, name)
    assert_within(run(x, w, g, fp8func.init_state(recipe))[0], expected, bound)


@pytest.mark.parametrize(("recipe", "survives"), [("dynamic", False), ("rowwise", True), ("blockwise", True)])
def test_one_token_a_million_times_the_others(device, recipe, survives):
    x, w, g = operands(device)
    x[0] *= 1e6
    g[0] *= 1e6
    (y, grad_x, _), _ = run(x, w, g, fp8func.init_state(recipe, device=device))
    exact = oracles.exact_layer(x, w, g)
    assert (error(y[1:], exact[0][1:]) < ORDINARY) == survives
    assert error(y[0], exact[0][0]) < ORDINARY and error(grad_x[1:], exact[1][1:]) < ORDINARY


@pytest.mark.parametrize(("recipe", "survives"), [("dynamic", False), ("rowwise", False), ("blockwise", True)])
def test_one_block_a_million_times_the_others(device, recipe, survives):
    x, w, g = operands(device, (32, 384, 48))
    x[:, :128] *= 1e6
    w[:, :128] = 0  # so that the output shows the other blocks alone
    y, _ = fp8func.linear(x, w, fp8func.init_state(recipe, device=device))
    assert (error(y, oracles.exact_layer(x, w, g)[0]) < ORDINARY) == survives

"""The figures in a report, against real float8 layers and against ml_dtypes."""

import math

import ml_dtypes
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fp8func
from fp8func import Delayed, Dynamic, Recipe, Static
from fp8func.diagnostics import diagnose, diagnose_fn, meter
from tests import oracles
from tests.helpers import error

CLASSIC = Recipe(input=Delayed(guard=False, margin=0, power_of_two=False))


def weighted_sum(w, state, x, g):
    y, state = fp8func.linear(x, w, state)
    return (y * g).sum(), state


def measure(x, w, g, recipe, state=None):
    state = state or fp8func.init_state(device=x.device)
    (row,) = diagnose_fn(weighted_sum, w, state, x, g, recipes=[recipe]).rows
    return row


def operands(device="cpu"):
    """Heavy tails, so that the recipes differ, and ragged blocks."""
    shapes = ((150, 140), (130, 140), (150, 130))
    return [torch.randn(shape, device=device) * torch.randn(shape, device=device).mul(2).exp() for shape in shapes]


@pytest.mark.parametrize("preset", ["delayed", "dynamic", "rowwise", "blockwise"])
def test_gemm_errors_and_cost_are_those_of_a_real_layer(preset, device):
    x, w, g = operands(device)
    row = measure(x, w, g, preset)
    state = fp8func.init_state(getattr(Recipe, preset)(emulate=True), device=device)
    y, pullback = torch.func.vjp(lambda x, w: fp8func.linear(x, w, state)[0], x, w)
    grad_x, grad_w = pullback(g)
    assert row["output_error"] == pytest.approx(error(y, x @ w.T), rel=1e-3)
    assert row["grad_input_error"] == pytest.approx(error(grad_x, g @ w), rel=1e-3)
    assert row["grad_weight_error"] == pytest.approx(error(grad_w, g.T @ x), rel=1e-3)
    per_token = ((y - x @ w.T) * g).sum(-1)
    assert row["loss_cost"] == pytest.approx(150 / 2 * per_token.square().sum().item(), rel=1e-3)
    assert (row["tokens"], row["in_features"], row["out_features"]) == (150, 140, 130)


def test_casts_agree_with_ml_dtypes():
    tensors = operands()
    tensors[0][:50] = 0
    row = measure(*tensors, Recipe(input=Static(amax=7), weight=Static(amax=448), grad_output=Static(amax=57344)))
    formats = [(ml_dtypes.float8_e4m3fn, 448, 7), (ml_dtypes.float8_e4m3fn, 448, 448)]
    formats.append((ml_dtypes.float8_e5m2, 57344, 57344))
    for name, tensor, (dtype, top, amax) in zip(("input", "weight", "grad_output"), tensors, formats, strict=True):
        values = tensor.numpy()[tensor.numpy() != 0]
        seen = oracles.as_seen(values, name)
        cast = (seen * (top / amax)).clip(-top, top).astype(dtype).astype(np.float64) * (amax / top)
        assert row[f"{name}_amax"] == np.abs(values).max()
        assert row[f"{name}_underflow"] == pytest.approx((cast == 0).mean())
        assert row[f"{name}_saturation"] == pytest.approx((np.abs(seen) > amax).mean())
        assert row[f"{name}_cast_error"] == pytest.approx(np.linalg.norm(cast - values) / np.linalg.norm(values), 1e-4)
    assert row["input_saturation"] > 0.05 and row["weight_underflow"] > 0.001


def test_a_measured_scale_never_saturates():
    for _ in range(10):
        report = diagnose_fn(
            weighted_sum, torch.randn(5, 7), fp8func.init_state(), torch.randn(9, 7), torch.randn(9, 5)
        )
        assert {value for row in report.rows for key, value in row.items() if "saturation" in key} == {0}


def test_an_outlier_token_underflows_one_scale_but_not_finer_ones():
    x, w, g = torch.randn(64, 32), torch.randn(16, 32), torch.randn(64, 16)
    x[0] *= 1e7
    forward_only = {"high_precision": ("grad_weight",)}
    assert measure(x, w, g, Recipe.dynamic(**forward_only))["input_underflow"] > 0.95
    assert measure(x, w, g, Recipe.rowwise(**forward_only))["input_underflow"] < 0.01
    # grad_weight contracts the tokens, so there the outlier shares every scale.
    assert 0.3 < measure(x, w, g, "rowwise")["input_underflow"] < 0.5


def test_a_stale_state_shows_as_saturation_only_without_the_guard():
    x, w, g = torch.randn(64, 32), torch.randn(16, 32), torch.randn(64, 16)
    for recipe, expected in ((CLASSIC, (10 * x.abs() > x.abs().max()).float().mean().item()), (Recipe(), 0)):
        stale = fp8func.update_state(fp8func.linear(x, w, fp8func.init_state(recipe))[1])
        assert measure(10 * x, w, g, recipe, stale)["input_saturation"] == pytest.approx(expected)
        assert measure(10 * x, w, g, "dynamic", stale)["input_saturation"] == 0


def test_high_precision_gemms_have_no_error():
    row = measure(*operands(), Recipe(high_precision=("output", "grad_weight")))
    assert row["output_error"] == row["grad_weight_error"] == row["loss_cost"] == row["input_cast_error"] == 0
    assert row["grad_input_error"] > 0.01


@pytest.mark.parametrize("factor", [2.0**-80, 2.0**80])
def test_relative_figures_ignore_magnitude(factor):
    x, w, g = operands()
    plain, scaled = measure(x, w, g, "delayed"), measure(x * factor, w, g, "delayed")
    for key in ("output_error", "grad_weight_error", "input_cast_error", "input_underflow"):
        assert scaled[key] == pytest.approx(plain[key], rel=1e-4)


def test_zero_weights_are_exact_and_nan_is_never_kept():
    x, w, g = operands()
    row = measure(x, torch.zeros_like(w), g, "delayed")
    assert row["output_error"] == row["weight_cast_error"] == row["weight_underflow"] == 0
    x[0, 0] = torch.inf
    report = diagnose_fn(weighted_sum, w, fp8func.init_state(), x, g)
    assert math.isnan(report.rows[0]["output_error"]) and math.isfinite(report.rows[0]["input_amax"])
    assert not report.filter_fn(max_error=1e9)(None, "")


def test_the_cost_estimates_the_kl_divergence_of_a_classifier():
    layer, x = nn.Linear(64, 32), 3 * torch.randn(4096, 64)
    exact = layer(x).log_softmax(-1).detach()
    labels = torch.multinomial(exact.exp(), 1)[:, 0]
    recipe = Recipe(input=Dynamic(), weight=Dynamic())
    (row,) = diagnose(layer, lambda m: F.cross_entropy(m(x), labels), recipes=recipe).rows
    rounded = fp8func.convert(layer, recipe)(x).log_softmax(-1)
    divergence = F.kl_div(rounded, exact, log_target=True, reduction="batchmean").item()
    assert row["loss_cost"] == pytest.approx(divergence, rel=0.15)


def test_large_enough_is_judged_by_the_largest_call(monkeypatch):
    monkeypatch.setattr(meter, "BREAK_EVEN", 8 * 4 * 2)

    def large(*counts):
        report = diagnose(nn.Linear(4, 2), lambda m: sum(m(torch.randn(n, 4)).sum() for n in counts))
        return report.rows[0]["large_enough"]

    assert large(8, 1) and large(1, 8) and not large(7, 7)

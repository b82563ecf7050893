import copy
import gc
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import fp8func
from fp8func.diagnostics import diagnose, diagnose_fn, meter
from tests.helpers import assert_identical


def mlp():
    return nn.Sequential(nn.Linear(16, 32), nn.ReLU(inplace=True), nn.Linear(32, 8, bias=False))


def squares(x):
    return lambda model: model(x).float().square().mean()


def assert_same_rows(report, expected, names=None):
    theirs = {((names or {}).get(row["layer"], row["layer"]), row["recipe"]): row for row in expected.rows}
    assert {(row["layer"], row["recipe"]) for row in report.rows} == set(theirs)
    for row in report.rows:
        for key, value in theirs[row["layer"], row["recipe"]].items():
            assert key == "layer" or row[key] == (pytest.approx(value, 1e-3) if type(value) is float else value)


def test_the_model_runs_in_high_precision_converted_or_not(device):
    model, x, losses = mlp().to(device), torch.randn(4, 6, 16, device=device), []

    def run(model):
        losses.append(squares(x)(model))
        return losses[-1]

    run(model)
    plain = diagnose(model, run)
    assert_same_rows(diagnose(fp8func.convert(model, "rowwise"), run), plain)
    torch.testing.assert_close(losses[1:], losses[:1] * 2)
    assert list(plain.recipes) == ["delayed", "dynamic", "rowwise", "blockwise"] and len(plain.rows) == 8


@pytest.mark.parametrize("convert", [False, True])
def test_conv1d_is_measured_as_the_linear_layer_that_it_is(convert):
    conv = pytest.importorskip("transformers.pytorch_utils").Conv1D(24, 16)
    linear, run = nn.Linear(16, 24), squares(torch.randn(9, 16))
    linear.load_state_dict({"weight": conv.weight.T, "bias": conv.bias})
    assert_same_rows(diagnose(fp8func.convert(conv) if convert else conv, run), diagnose(linear, run))


def test_layers_inside_fused_modules_are_seen_by_both_entry_points():
    first = fp8func.RMSNormLinear(nn.RMSNorm(16), nn.Linear(16, 16))
    model = nn.Sequential(first, fp8func.SwiGLUMLP(nn.Linear(16, 32), nn.Linear(16, 16), nn.RMSNorm(16)))
    x = torch.randn(12, 16)
    plain = diagnose(model, squares(x))
    assert {row["layer"] for row in plain.rows} == {"0.linear", "1.gate_up", "1.down"}
    assert_same_rows(diagnose(fp8func.convert(model), squares(x)), plain)

    def loss_fn(params, state):
        y, state = fp8func.functional_call(model, params, state, (x,))
        return y.square().mean(), state

    assert_same_rows(diagnose_fn(loss_fn, dict(model.named_parameters()), fp8func.get_state(model)), plain)


@pytest.mark.parametrize("ending", ["returns", "raises", "calls backward"])
def test_everything_is_left_as_it_was(ending, device):
    model = fp8func.convert(nn.Sequential(mlp(), nn.BatchNorm1d(8), nn.Dropout(), nn.Linear(8, 2)).to(device))
    x = torch.randn(10, 16, device=device)
    squares(x)(model).backward()
    model[3].weight.grad = None

    def snapshot():
        grads = {name: p.grad for name, p in model.named_parameters() if p.grad is not None}
        random = torch.get_rng_state() if device == "cpu" else torch.cuda.get_rng_state()
        return copy.deepcopy((dict(model.state_dict()), grads, fp8func.get_state(model), random))

    def outline():
        modules = [(set(vars(m)), m.training, len(m._forward_pre_hooks)) for m in model.modules()]
        return modules, [buffer.data_ptr() for buffer in model.buffers()]

    def run(model):
        loss = squares(100 * x)(model)
        model.eval()
        if ending == "calls backward":
            loss.backward(retain_graph=True)
        if ending == "raises":
            raise KeyError("no such batch")
        return loss

    before, shape = snapshot(), outline()
    if ending == "raises":
        with pytest.raises(KeyError, match="no such batch"):
            diagnose(model, run)
    else:
        diagnose(model, run)
    assert_identical(snapshot(), before)
    assert outline() == shape


def test_a_layers_tensors_are_freed_before_the_next_is_measured(monkeypatch):
    model, refs, alive = nn.Sequential(*(nn.Linear(8, 8) for _ in range(6))), [], []
    add = meter.Meter.add

    def watched(self, x, w, g):
        alive.append(sum(ref() is not None for ref in refs))
        refs.extend([weakref.ref(x.untyped_storage()), weakref.ref(g.untyped_storage())])
        add(self, x, w, g)

    monkeypatch.setattr(meter.Meter, "add", watched)
    gc.disable()
    try:
        report = diagnose(model, lambda m: m(torch.randn(4, 8)).square().mean())
    finally:
        gc.enable()
    assert len(alive) == 6 and max(alive) <= 1
    assert all(type(value) in (str, int, float, bool) for row in report.rows for value in row.values())


def test_frozen_checkpointed_and_compiled_models_and_no_grad_callers_change_nothing():
    model, x = mlp(), torch.randn(12, 16)
    expected = diagnose(model, squares(x))
    assert_same_rows(diagnose(model, lambda m: checkpoint(m, x, use_reentrant=False).square().mean()), expected)
    assert_same_rows(diagnose(model, lambda m: squares(x)(torch.compile(m, backend="eager"))), expected)
    for mode in (torch.no_grad, torch.inference_mode):
        with mode():
            assert_same_rows(diagnose(model, squares(x)), expected)
    assert_same_rows(diagnose(model.requires_grad_(False), squares(x)), expected)


def test_autocast_and_bfloat16_give_ordinary_errors(device):
    model, x = mlp().to(device), torch.randn(64, 16, device=device)
    with torch.autocast(device, torch.bfloat16):
        rows = diagnose(model, squares(x)).rows
    rows += diagnose(model.bfloat16(), squares(x.bfloat16())).rows
    assert all(0.02 < row["output_error"] < 0.06 for row in rows)


def test_layers_without_a_gradient_or_without_a_call_are_told_apart():
    model = nn.ModuleDict({name: nn.Linear(8, 8) for name in ("teacher", "student", "unused", "idle")})
    model["encoder"] = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True).eval()
    x = torch.randn(1, 5, 8)

    def run(model):
        with torch.no_grad():
            target = model["encoder"](model["teacher"](x))
        return F.mse_loss(model["student"](input=x), target) + model["idle"](x[:0]).sum()

    report = diagnose(model, run, recipes="delayed")
    rows = {row["layer"]: row for row in report.rows}
    assert set(rows) == {"student", "teacher", "encoder.linear1", "encoder.linear2"}
    assert rows["teacher"]["output_error"] > 0.01
    assert rows["teacher"]["loss_cost"] is rows["teacher"]["grad_output_amax"] is None
    assert set(report.skipped) == {"unused", "idle", "encoder.self_attn.out_proj"}
    assert [name for name in model if report.filter_fn()(None, name)] == ["teacher", "student"]
    assert "Not measured: unused" in str(report)


def test_a_frozen_encoder_with_padding_is_measured():
    encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 16, batch_first=True), 1).eval()
    x, padding = torch.randn(2, 4, 8), torch.arange(8).view(2, 4) == 3

    def run(model):
        return model(x, src_key_padding_mask=padding).pow(3).mean()

    expected = diagnose(encoder, run)
    assert_same_rows(diagnose(encoder.requires_grad_(False), run), expected)
    assert torch.backends.mha.get_fastpath_enabled()


def two_layers(params, state, x):
    h, up = fp8func.linear(x, params["up"], state["block"][0])
    y, down = fp8func.linear(h.relu(), params["down"], state["block"][1])
    return y.square().mean(), {"block": (up, down)}


def cast_once(params, state, x):
    up, first = fp8func.quantize_weight(params["up"], state["block"][0])
    return two_layers(params | {"up": up}, {"block": (first, state["block"][1])}, x)


@pytest.mark.parametrize("recipe", ["delayed", "rowwise"])
@pytest.mark.parametrize(
    "fn", [two_layers, cast_once, fp8func.remat(two_layers), torch.compile(two_layers, backend="eager")]
)
def test_a_function_is_measured_like_the_same_model(fn, recipe, device):
    model, x = mlp().to(device), torch.randn(12, 16, device=device)
    model[0].bias = None
    params = {"up": model[0].weight, "down": model[2].weight}
    state = {"block": (fp8func.init_state(recipe, device=device),) * 2}
    before = copy.deepcopy(state)
    report = diagnose_fn(fn, params, state, x)
    assert_same_rows(report, diagnose(model, squares(x)), {"0": "block.0", "2": "block.1"})
    assert_identical(state, before)
    assert all(p.grad is None for p in params.values())


def test_fused_functions_are_measured_like_their_parts():
    params = {"norm": torch.rand(16), "w": torch.randn(16, 16), "up": torch.randn(32, 16), "down": torch.randn(16, 16)}
    state, x = {"in": fp8func.init_state(), "mlp": (fp8func.init_state(),) * 2}, torch.randn(12, 16)

    def fused(p, state):
        h, _ = fp8func.rms_norm_linear(x, p["norm"], p["w"], state["in"])
        return fp8func.swiglu_mlp(h, p["up"], p["down"], state["mlp"])[0].square().mean(), state

    def parts(p, state):
        h, _ = fp8func.linear(F.rms_norm(x, (16,), p["norm"], 1e-6), p["w"], state["in"])
        gate, up = fp8func.linear(h, p["up"], state["mlp"][0])[0].chunk(2, -1)
        return fp8func.linear(F.silu(gate) * up, p["down"], state["mlp"][1])[0].square().mean(), state

    report = diagnose_fn(fused, params, state)
    assert {row["layer"] for row in report.rows} == {"in", "mlp.0", "mlp.1"}
    assert_same_rows(report, diagnose_fn(parts, params, state))


def test_vmap_over_a_stacked_state_pools_like_a_loop():
    w, x = torch.randn(3, 8, 16), torch.randn(12, 16)
    stacked = fp8func.tree.map(lambda t: torch.stack([t] * 3), fp8func.init_state())

    def mapped(w, state):
        y, state = torch.vmap(lambda w, state: fp8func.linear(x, w, state))(w, state)
        return y.square().sum(), state

    def looped(w, state):
        return sum(fp8func.linear(x, each, state)[0].square().sum() for each in w), state

    assert_same_rows(diagnose_fn(mapped, w, stacked), diagnose_fn(looped, w, fp8func.init_state()))


def cached():
    return fp8func.runtime.options.stage_for.cache_info().currsize, sum(map(len, fp8func.tracing.plans.cache.values()))


def test_training_is_untouched_and_repeated_diagnoses_cache_nothing_more():
    model, x, graphs = fp8func.convert(mlp()), torch.randn(12, 16), []
    compiled = torch.compile(model, backend=lambda graph, _: graphs.append(graph) or graph, fullgraph=True)
    before = compiled(x)
    diagnose(model, squares(x))
    plans = cached()
    diagnose(model, squares(x))
    assert cached() == plans
    assert torch.equal(compiled(x), before) and len(graphs) == 1


X = torch.ones(3, 16)


@pytest.mark.parametrize(
    ("call", "kind", "message"),
    [
        (lambda: diagnose(two_layers, squares(X)), TypeError, "see diagnose_fn"),
        (lambda: diagnose(mlp(), X), TypeError, "run must be a function"),
        (lambda: diagnose(nn.ReLU(), squares(X)), ValueError, "no nn.Linear"),
        (lambda: diagnose(nn.LazyLinear(2), squares(X)), ValueError, "run the model once"),
        (lambda: diagnose(mlp().to("meta"), squares(X)), ValueError, "whole weights"),
        (lambda: diagnose(mlp(), lambda m: m(X)), TypeError, r"scalar loss, got .* \(3, 8\)"),
        (lambda: diagnose(mlp(), lambda m: m(X).sum().item()), TypeError, "got float"),
        (lambda: diagnose(mlp(), lambda m: m(X).sum().detach()), ValueError, "no gradient"),
        (lambda: diagnose(mlp(), lambda m: mlp()(X).sum()), ValueError, "model that run is given"),
        (
            lambda: diagnose(mlp(), lambda m: checkpoint(m[2], m[0](X), use_reentrant=True).sum()),
            ValueError,
            "use_reentrant=False",
        ),
        (lambda: diagnose(mlp(), squares(X), recipes=[]), ValueError, "recipes is empty"),
        (lambda: diagnose(mlp(), squares(X), recipes=["row"]), ValueError, "unknown preset"),
        (lambda: diagnose_fn(two_layers, {}, X), TypeError, "init_state"),
        (lambda: diagnose_fn(lambda w, s: (w.sum(), s), X, fp8func.init_state()), ValueError, "no linear layer"),
    ],
)
def test_mistakes_are_named(call, kind, message):
    with pytest.raises(kind, match=message):
        call()

"""transformers' mixtures of experts, converted."""

import copy
import pickle
import re
import warnings

import pytest
import torch
from torch import nn

import fp8func
from fp8func import Recipe
from fp8func.recipe import GEMMS
from tests.fusion.models import batch, body, build, results, stages, watching_calls
from tests.helpers import assert_identical, error

transformers = pytest.importorskip("transformers")

KINDS = {
    "qwen3_moe": {},
    "mixtral": {},
    "deepseek_v3": {"head_dim": ..., "qk_nope_head_dim": 8, "qk_rope_head_dim": 8, "v_head_dim": 16},
    "gpt_oss": {"swiglu_limit": 0.5},
    "nemotron_h": {"layers_block_type": ["full_attention", "moe"], "num_hidden_layers": ...},
    "lfm2_moe": {"num_dense_layers": 0, "layer_types": ["full_attention"] * 2},
    "llama4_text": {"intermediate_size_mlp": 48},
}
ACTIVATIONS = {"qwen3_moe": "silu", "gpt_oss": "quick_gelu", "nemotron_h": "relu2", "lfm2_moe": "silu"}
EXACT = Recipe(high_precision=tuple(GEMMS))


def moe(kind="qwen3_moe", **options):
    model = build(kind, **KINDS[kind] | options)
    model.set_experts_implementation("eager")
    return model


def converted(model, recipe=None, **options):
    return fp8func.convert(copy.deepcopy(model), recipe, filter_fn=body, experts=True, **options)


def experts_of(model):
    return [module for name, module in model.named_modules() if name.endswith(".experts")][-1]


def routed(device="cpu", dtype=torch.float32):
    weights, index = torch.randn(60, 4).softmax(-1).topk(2)
    return torch.randn(60, 32).to(device, dtype), index.to(device), weights.to(device, dtype)


def pass_through(module, x, index, weights):
    leaves = [x.detach().requires_grad_(), weights.detach().requires_grad_()]
    y = module(leaves[0], index, leaves[1])
    return y.detach(), *torch.autograd.grad(y, [*leaves, *(p for p in module.parameters() if p.requires_grad)], x)


@pytest.mark.parametrize("kind", KINDS)
def test_in_high_precision_it_is_the_same_model(kind):
    model = moe(kind)
    for got, expected in zip(results(converted(model, EXACT), batch()), results(model, batch()), strict=True):
        assert error(got, expected) < 1e-5


@pytest.mark.parametrize("recipe", ["delayed", "rowwise", "blockwise"])
@pytest.mark.parametrize("kind", ACTIVATIONS)
def test_the_experts_run_in_float8(device, kind, recipe):
    model, inputs = moe(kind, swiglu_limit=7.0).to(device, torch.bfloat16), routed(device, torch.bfloat16)
    with stages() as counts:
        ours = pass_through(experts_of(converted(model, recipe)), *inputs)
    assert counts == {f"norm+{ACTIVATIONS[kind]}": 1}
    errors = [error(*pair) for pair in zip(ours, pass_through(experts_of(model), *inputs), strict=True)]
    assert 0.01 < errors[0] <= max(errors) < 0.13


def apart(module):
    """The same experts, which now run as two grouped GEMMs around the model's own code."""
    module = copy.deepcopy(module)
    module._apply_gate = module._apply_gate
    return module


@pytest.mark.parametrize("recipe", ["delayed", "rowwise", "blockwise"])
@pytest.mark.parametrize("frozen", ["", "gate_up_proj$|down_proj$", "bias", "."])
def test_fused_experts_clamp_and_add_their_biases_as_the_model_s_code_does(device, recipe, frozen):
    """Both ways clamp the same values. Their float8 roundings differ only in the backward pass."""
    module, (x, index, weights) = experts_of(converted(moe("gpt_oss"), recipe)).to(device), routed(device)
    index[:5, 0], weights[:5, 0], weights[index == 1] = -1, torch.nan, 1e-3
    for name, parameter in module.named_parameters():
        parameter.requires_grad_(not (frozen and re.search(frozen, name)))
    with stages() as counts:
        ours, expected = (pass_through(each, x, index, weights) for each in (module, apart(module)))
    assert counts == {"norm+quick_gelu": 1, "1": 2}
    assert error(ours[0], expected[0]) < 0.01
    # Up to four roundings lie between two gradients, of about 5.3% each in e5m2 and half that in e4m3.
    assert max(map(error, ours, expected)) < (0.13 if recipe == "delayed" else 0.08)
    if module.down_proj_bias.requires_grad:  # no cast lies on its way
        assert error(ours[-1], expected[-1]) < 1e-5


def test_the_routing_weights_gradient_counts_the_bias(device):
    model, inputs = moe("gpt_oss").to(device), routed(device)
    nn.init.zeros_(experts_of(model).down_proj)
    ours, expected = (pass_through(experts_of(each), *inputs) for each in (converted(model), model))
    assert error(ours[2], expected[2]) < 1e-5


def test_a_clamped_gate_with_another_slope_is_still_called():
    model, inputs = moe("gpt_oss"), routed()
    experts_of(model).alpha = -1.0
    assert error(experts_of(converted(model))(*inputs), experts_of(model)(*inputs)) < 0.1


def llama4_pass(module, x, grad):
    y = module(hidden_states=(x := x.detach().requires_grad_()))
    return y.detach(), *torch.autograd.grad(y, [x, *(p for p in module.parameters() if p.requires_grad)], grad)


def llama4_rows(device="cpu"):
    """As the model gives them: most are zero, though their cotangents are not. The last expert is idle."""
    x, grad = torch.randn(2, 4 * 30, 32)
    x[(torch.arange(120) % 3 > 0) | (torch.arange(120) >= 90)] = 0
    return x.to(device), grad.to(device)


@pytest.mark.parametrize("recipe", ["delayed", "rowwise", "blockwise"])
def test_llama_4_s_experts_run_in_float8(device, recipe):
    model, (x, grad) = moe("llama4_text").to(device), llama4_rows(device)
    with stages() as counts:
        ours = llama4_pass(experts_of(converted(model, recipe)), x, grad)
    assert counts == {"norm+silu": 1}
    errors = list(map(error, ours, llama4_pass(experts_of(model), x, grad)))
    assert 0.01 < errors[0] <= max(errors) < 0.13
    assert not any(each.any() for each in (ours[0][1::3], ours[1][1::3], ours[2][-1], ours[3][-1]))


@pytest.mark.parametrize(("activation", "slots"), [("silu", 30), ("sigmoid", 120)])
def test_llama_4_s_zero_rows_are_skipped_only_where_that_changes_nothing(activation, slots):
    model, inputs, filled = moe("llama4_text", hidden_act=activation), llama4_rows(), set()
    with watching_calls(lambda call: filled.add(int((call.route.slots >= 0).sum()))):
        ours = llama4_pass(experts_of(converted(model, EXACT)), *inputs)
    assert filled == {slots}
    assert max(map(error, ours, llama4_pass(experts_of(model), *inputs))) < 1e-5


def test_llama_4_s_experts_are_measured_frozen_and_reverted():
    original, (x, grad) = moe("llama4_text"), llama4_rows()
    report = fp8func.diagnostics.diagnose(original, lambda model: model(**batch()).loss, recipes="dynamic")
    errors = [row["output_error"] for row in report.rows if ".experts.fp8_" in row["layer"]]
    assert len(errors) == 4 and all(0.02 < each < 0.08 for each in errors)
    model = train(converted(original), steps=1)
    with pytest.raises(ValueError, match="each of the 4 experts must get as many rows"):
        experts_of(model)(x[1:])
    expected = experts_of(model)(x).detach()
    assert_identical(llama4_pass(experts_of(fp8func.to_inference(model)), x, grad)[0], expected)
    assert type(experts_of(fp8func.revert(model))) is type(experts_of(original))
    assert error(experts_of(model)(x), expected) < 0.1


@pytest.mark.slow
def test_llama_4_s_experts_compile(device):
    module, inputs = experts_of(converted(moe("llama4_text"))).to(device), llama4_rows(device)
    expected = llama4_pass(module, *inputs)
    module.compile(fullgraph=True, dynamic=True, backend="inductor" if device == "cuda" else "aot_eager")
    assert max(map(error, llama4_pass(module, *inputs), expected)) < 0.02


def test_another_activation_or_a_hooked_one_is_still_called():
    model, inputs = moe(hidden_act="relu"), routed()
    assert error(experts_of(converted(model))(*inputs), experts_of(model)(*inputs)) < 0.1
    ours = experts_of(converted(moe()))
    ours.act_fn.register_forward_hook(lambda module, args, y: y * 0)
    assert not ours(*inputs).any()


def test_the_filter_is_asked_about_experts_only_with_the_flag():
    model = moe()
    with pytest.warns(UserWarning, match="experts=True"):
        fp8func.convert(model, filter_fn=lambda module, name: module.in_features > 0)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        fp8func.convert(model, filter_fn=lambda module, name: ".0." in name, experts=True)
    stacks = [name for name in fp8func.get_state(model) if "experts" in name]
    assert stacks == ["model.layers.0.mlp.experts.fp8_in", "model.layers.0.mlp.experts.fp8_out"]
    assert type(model.model.layers[0].mlp.gate) is type(moe().model.layers[0].mlp.gate)


@pytest.mark.parametrize("kind", ["qwen3_moe", "llama4_text"])
def test_experts_with_a_forward_method_of_their_own_are_left(kind):
    model = moe(kind)
    original = type(experts_of(model))
    experts_of(model).__class__ = type("Doubled", (original,), {"forward": lambda *args: 2 * original.forward(*args)})
    with pytest.warns(UserWarning, match="Doubled has a forward method of its own"):
        assert not hasattr(experts_of(converted(model)), "fp8_in")


def train(model, device="cpu", steps=2):
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    with fp8func.update_after_step(model, optimizer):
        for step in range(steps):
            model(**batch(device=device, seed=step)).loss.backward()
            optimizer.step()
            optimizer.zero_grad()
    return model


@pytest.mark.parametrize("kind", ["mixtral", "gpt_oss"])
def test_checkpoints_and_revert(kind, tmp_path):
    original = moe(kind)
    model, other = train(converted(original)), converted(original)
    assert all(operand.initialized for s in fp8func.get_state(model).values() for operand in (s.input, s.grad_output))
    assert [name for name in model.state_dict() if "fp8_" not in name] == list(original.state_dict())
    other.load_state_dict(model.state_dict())
    assert_identical(fp8func.get_state(other), fp8func.get_state(model))
    other.load_state_dict({}, strict=False)
    assert_identical(fp8func.get_state(other), fp8func.get_state(model))
    other.load_state_dict(original.state_dict())
    assert not any(leaf.any() for leaf in fp8func.tree.leaves(fp8func.get_state(other)))
    assert list(map(type, fp8func.revert(other).modules())) == list(map(type, original.modules()))
    assert_identical(results(other, batch()), results(original, batch()))
    fp8func.convert(model, filter_fn=body, persistent=False, experts=True).save_pretrained(tmp_path)
    assert_identical(dict(type(original).from_pretrained(tmp_path).state_dict()), dict(model.state_dict()))


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_has_its_own_weights(duplicate):
    module, inputs = experts_of(converted(moe())), routed()
    twin, expected = duplicate(module), module(*inputs)
    nn.init.zeros_(module.down_proj)
    assert_identical(twin(*inputs), expected)


def test_meta_initialisation(device):
    model = converted(moe()).to(device)
    with torch.device("meta"):
        empty = transformers.AutoModelForCausalLM.from_config(model.config)
    empty = experts_of(converted(empty)).to_empty(device=device)
    empty.load_state_dict(experts_of(model).state_dict())
    inputs = routed(device)
    assert_identical(empty(*inputs), experts_of(model)(*inputs))


@pytest.mark.parametrize("kind", ["deepseek_v3", "gpt_oss"])
def test_with_fuse_checkpointing_and_functional_call(device, kind):
    model, inputs = converted(moe(kind)).to(device).train(), batch(device=device)
    expected = results(model, inputs)
    params, state = dict(model.named_parameters()), fp8func.get_state(converted(moe(kind)).to(device))

    def loss_fn(params, state):
        output, state = fp8func.functional_call(model, params, state, kwargs=inputs)
        return output.loss, state

    (_, state), grads = fp8func.value_and_grad(loss_fn)(params, state)
    assert error(torch.cat([grads[name].flatten() for name in params]), expected[2]) < 1e-5
    assert state["model.layers.1.mlp.experts.fp8_in"].grad_output.initialized
    fused = results(fp8func.fuse(model), inputs)
    assert error(fused[0], expected[0]) < 0.01
    for reentrant in (False, True):
        model.gradient_checkpointing_enable({"use_reentrant": reentrant})
        assert error(results(model, inputs)[2], fused[2]) < 1e-5


@pytest.mark.parametrize("kind", [pytest.param(kind, marks=pytest.mark.slow) for kind in ACTIVATIONS][1:])
def test_other_forms_compile(device, kind):
    module, inputs = experts_of(converted(moe(kind))).to(device), routed(device)
    expected = pass_through(module, *inputs)
    module.compile(fullgraph=True, dynamic=True, backend="inductor" if device == "cuda" else "aot_eager")
    assert max(map(error, pass_through(module, *inputs), expected)) < 0.02


def test_layers_compile_once(device):
    model = fp8func.fuse(converted(moe(use_cache=False))).to(device)
    expected, backend = results(model, batch(device=device)), "inductor" if device == "cuda" else "aot_eager"
    for layer in model.model.layers:
        layer.compile(fullgraph=True, backend=backend)
    with torch.compiler.config.patch(recompile_limit=1):
        assert error(results(model, batch(device=device))[0], expected[0]) < 0.01
        train(model, device)


@pytest.mark.parametrize("recipe", ["delayed", "blockwise", "mxfp8"])
@pytest.mark.parametrize("kind", ["qwen3_moe", "gpt_oss"])
def test_to_inference(device, kind, recipe):
    model, inputs = train(converted(moe(kind), recipe).to(device), device, 1), routed(device)
    expected, weight = pass_through(experts_of(model), *inputs), experts_of(model).down_proj.detach()
    frozen = experts_of(fp8func.to_inference(model))
    ours = pass_through(frozen, *inputs)
    assert_identical(ours[0], expected[0])
    assert error(ours[1], expected[1]) < 0.1  # grad_output's scale is now measured
    assert all(parameter.ndim < 3 for parameter in frozen.parameters() if parameter.requires_grad)
    assert 0 < error(frozen.down_proj, weight) < 0.04
    with pytest.raises(RuntimeError, match="to_inference"):
        frozen.down_proj.zero_()
    blank = experts_of(fp8func.to_inference(converted(moe(kind, initializer_range=1.0), recipe).to(device)))
    blank.load_state_dict(frozen.state_dict())
    assert_identical(blank(*inputs), expected[0])
    assert all(tensor.is_contiguous() for tensor in frozen.state_dict().values())


@pytest.mark.parametrize("kind", ["qwen3_moe", "gpt_oss"])
def test_diagnose_measures_experts_converted_or_not(device, kind):
    model = moe(kind).to(device)
    reports = [
        fp8func.diagnostics.diagnose(m, lambda m: m(**batch(device=device)).loss) for m in (model, converted(model))
    ]
    rows = [{(r["layer"], r["recipe"]): r for r in report.rows} for report in reports]
    assert rows[0].keys() == rows[1].keys()
    row = rows[0]["model.layers.1.mlp.experts.fp8_in", "dynamic"]
    assert (row["tokens"], row["in_features"]) == (36 * 2 // 4, 32)
    assert all(0.02 < row[f"{gemm}_error"] < 0.08 for gemm in GEMMS)
    assert row["weight_amax"] == experts_of(model).gate_up_proj.abs().max()
    assert hasattr(experts_of(fp8func.convert(model, filter_fn=reports[0].filter_fn(), experts=True)), "fp8_in")


def test_experts_keep_their_own_names_for_arguments():
    experts, (x, index, weights) = experts_of(converted(moe("gpt_oss"))), routed("cpu", torch.float32)
    assert_identical(experts(x, routing_weights=weights, router_indices=index), experts(x, index, weights))

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fp8func
from fp8func import Recipe
from fp8func.diagnostics import describe
from tests.fusion.models import batch, body, build, stages, watching_calls


def rows(model):
    """By the last part of the name, from the first layer that has it."""
    return {row["name"].rpartition(".")[2]: row for row in reversed(describe(model).rows)}


def fused(model):
    return {row["name"] for row in describe(model).rows if row["fused"] and row["float8"]}


def really_fused(model):
    """The layers that a forward pass runs with a producer, an activation or another layer."""
    names, seen = {id(m.weight): n for n, m in model.named_modules() if hasattr(m, "recipe")}, set()

    def note(call):
        if call.layers[1:] or call.gain is not None or call.norm:
            seen.update(names[id(layer.weight)] for layer in call.layers)

    with watching_calls(note):
        model(batch()["input_ids"])
    return seen


def llama(recipe=None):
    return fp8func.fuse(fp8func.convert(build("llama"), recipe, filter_fn=body))


def test_flags_totals_and_text(device):
    model = llama().to(device)
    found, described = rows(model), describe(model)
    assert [found["up_proj"][key] for key in ("recipe", "float8", "fused", "native")] == [
        "delayed",
        True,
        True,
        device == "cuda",
    ]
    assert ("emulated: cpu" in found["up_proj"]["note"]) == (device == "cpu")
    assert not found["o_proj"]["fused"] and "nothing to join" in found["o_proj"]["note"]
    assert [found["lm_head"][key] for key in ("float8", "fused", "note")] == [False, True, "convert left it out"]
    weights = {name: m.weight.numel() for name, m in model.named_modules() if isinstance(m, nn.Linear)}
    assert {row["name"]: row["weights"] for row in described.rows} == weights
    assert described.totals["float8"] == pytest.approx(1 - weights["lm_head"] / sum(weights.values()))
    assert repr(described).count("model.layers.*.mlp.up_proj") == 1 and f"{described.totals['float8']:.1%}" in repr(
        described
    )


def hook(path):
    return lambda model: model.get_submodule(f"model.layers.0.{path}").register_forward_hook(lambda *_: None)


def step(model, **inputs):
    model(**batch() | inputs).loss.backward()
    fp8func.update_model(model)
    return model


def test_before_any_call_it_tells_what_fuse_has_found():
    model = llama()
    assert "has not run" in rows(model)["down_proj"]["note"]
    assert fused(model) == really_fused(model)


@pytest.mark.parametrize(
    ("change", "layer", "note"),
    [
        (hook("self_attn.k_proj"), "q_proj", "a hook is on model.layers.0.self_attn.k_proj"),
        (hook("mlp.up_proj"), "down_proj", "a hook is on model.layers.0.mlp.up_proj"),
        (hook("mlp.act_fn"), "down_proj", "a hook is on model.layers.0.mlp.act_fn"),
        (lambda model: fp8func.convert(fp8func.revert(model), filter_fn=body), "q_proj", "call fuse"),
    ],
)
def test_fused_is_what_ran(change, layer, note):
    change(model := step(llama()))
    assert really_fused(model) == fused(model)
    assert not rows(model)[layer]["fused"] and note in rows(model)[layer]["note"]


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("recipe", [None, Recipe(high_precision=("grad_weight",))])
def test_a_group_that_fits_no_stage_runs_as_plain_layers(recipe, compiled):
    model = llama(recipe)
    for layer in model.model.layers if compiled else ():
        layer.compile(backend="aot_eager", fullgraph=True)
    step(model, use_cache=False)
    assert len(fused(model)) == (0 if recipe else 12)
    assert ("high_precision" in rows(model)["q_proj"]["note"]) == bool(recipe)


@pytest.mark.parametrize(
    ("hooked", "layer"), [("self_attn", "q_proj"), ("input_layernorm", "q_proj"), ("mlp", "gate_proj")]
)
def test_a_hook_that_parts_a_norm_from_its_layers(hooked, layer):
    model = step(llama())
    hook(hooked)(model)
    assert "hook" not in repr(describe(model))  # it has not been in the way yet
    with stages() as counts:
        step(model)
    assert counts["norm+3"] + counts["norm+silu"] == 3 and rows(model)[layer]["fused"]
    assert f"a hook is on model.layers.0.{hooked}, so no norm" in rows(model)[layer]["note"]


def test_a_global_hook_an_adapter_and_a_changed_module():
    import peft

    model = llama()
    with nn.modules.module.register_module_forward_hook(lambda *_: None):
        assert really_fused(model) == fused(model) == set() and "global hook" in rows(model)["q_proj"]["note"]
    peft.inject_adapter_in_model(peft.LoraConfig(target_modules=["up_proj", "lm_head"]), model)
    found = {row["name"]: row for row in describe(step(model)).rows}
    for name in ("model.layers.0.mlp.down_proj", "lm_head.base_layer"):
        assert not found[name]["fused"] and "adapter" in found[name]["note"]


def test_cross_attention():
    model = fp8func.fuse(fp8func.convert(build("t5", decoder_start_token_id=0), filter_fn=body))
    names = {id(module.weight): name for name, module in model.named_modules() if hasattr(module, "recipe")}
    last_calls = {}
    with watching_calls(lambda call: last_calls.update({names.get(id(each.weight)): call for each in call.layers})):
        step(model)
    assert fused(model) == {
        name for name, call in last_calls.items() if name and (call.layers[1:] or call.gain is not None)
    }
    assert not any("EncDecAttention.k" in name for name in fused(model))


def test_a_layer_whose_weight_the_model_uses_itself():
    model = fp8func.fuse(fp8func.convert(build("mamba"), filter_fn=body))
    weights, called = {name: m.weight for name, m in model.named_modules() if hasattr(m, "recipe")}, set()
    with watching_calls(lambda call: called.update(id(layer.weight) for layer in call.layers)):
        step(model)
    in_float8 = {row["name"] for row in describe(model).rows if row["float8"]}
    assert in_float8 == {name for name, weight in weights.items() if id(weight) in called}
    assert in_float8


def test_a_loss_outside_the_model():
    model = step(llama())
    assert rows(model)["lm_head"]["fused"]
    model(batch()["input_ids"]).logits.sum().backward()
    assert not rows(model)["lm_head"]["fused"] and "labels" in rows(model)["lm_head"]["note"]


def in_bfloat16(self, x):
    gate, up = (F.linear(x, layer.weight) for layer in (self.gate_proj, self.up_proj))
    return F.linear(F.silu(gate) * up, self.down_proj.weight)


@pytest.mark.parametrize("trained_before", [False, True])
def test_layers_that_another_library_has_taken_over_get_one_warning(trained_before):
    model = step(llama()) if trained_before else llama()
    mlp = model.model.layers[0].mlp
    mlp.forward = in_bfloat16.__get__(mlp)
    with pytest.warns(UserWarning, match=r"3 float8 layers did not run.*model\.layers\.0\.mlp") as caught:
        step(step(step(model)))
    assert sum("did not run" in str(each.message) for each in caught) == 1
    row = rows(model)["up_proj"]
    assert not (row["float8"] or row["fused"]) and "replaced the forward method of model.layers.0.mlp" in row["note"]


def test_a_replaced_forward_that_calls_its_layers_and_an_unused_layer_get_no_warning(recwarn):
    model = llama()
    mlp, model.unused = model.model.layers[0].mlp, fp8func.Linear(16, 16)
    mlp.forward = lambda x: mlp.down_proj(mlp.gate_proj(x) * mlp.up_proj(x))
    found = rows(step(model))
    assert not any("did not run" in str(each.message) for each in recwarn)
    assert found["up_proj"]["float8"] and not found["up_proj"]["fused"]
    assert not found["unused"]["float8"] and "did not run in the last step" in found["unused"]["note"]


def test_a_state_that_is_never_updated_and_a_layer_that_has_not_run():
    model, x = fp8func.convert(nn.ModuleList([nn.Linear(16, 16), nn.Linear(16, 16)])), torch.randn(4, 16)
    model[0](x).sum().backward()
    assert "never been updated" in rows(model)["0"]["note"] and "has not run" in rows(model)["1"]["note"]
    fp8func.update_model(model)
    model[0](x).sum().backward()
    assert "updated" not in rows(model)["0"]["note"] and "has not run" not in rows(model)["0"]["note"]
    for _ in range(119):
        model[0](x).sum().backward()
    assert "last updated about 1" in rows(model)["0"]["note"]


@pytest.mark.filterwarnings("ignore:fp8func.convert left")
def test_experts_and_frozen_layers():
    model = fp8func.convert(build("mixtral"), filter_fn=body)
    size = sum(parameter.numel() for parameter in model.model.layers[0].mlp.experts.parameters())
    assert "experts=True" in rows(model)["experts"]["note"] and rows(model)["experts"]["weights"] == size
    fp8func.convert(model, "rowwise", filter_fn=body, experts=True)
    for _ in range(2):
        assert [rows(model)["experts"][key] for key in ("recipe", "float8", "fused", "weights")] == [
            "rowwise",
            True,
            True,
            size,
        ]
        fp8func.to_inference(model)
    assert rows(model)["q_proj"]["float8"] and "dropped" not in repr(describe(model))
    assert rows(fp8func.convert(build("gpt_oss"), experts=True))["experts"]["fused"]
    unfused = rows(fp8func.convert(build("mixtral", hidden_act="sigmoid"), experts=True))["experts"]
    assert not unfused["fused"] and "an activation or a norm of their own" in unfused["note"]
    own = nn.ModuleDict({"experts": nn.ParameterDict({"w": torch.zeros(4, 8, 8)})})
    assert rows(own)["experts"]["weights"] == 256 and not rows(own)["experts"]["float8"]


@pytest.mark.filterwarnings("ignore:fp8func.convert left")
def test_obstacles_fused_modules_and_names_that_stay_text():
    mlp = fp8func.SwiGLUMLP(nn.Linear(16, 32), nn.Linear(16, 16), nn.RMSNorm(16))
    model = fp8func.convert(nn.ModuleDict({"attention": nn.MultiheadAttention(16, 2), "<b>": mlp}))
    assert "never calls it" in rows(model)["out_proj"]["note"] and fused(model) == {"<b>.gate_up", "<b>.down"}
    assert "<b>" not in describe(model)._repr_html_() and "&lt;b&gt;.down" in describe(model)._repr_html_()
    assert describe(model.to("meta")).totals["native"] == 0
    with pytest.raises(ValueError, match=r"found no nn\.Linear"):
        describe(nn.ReLU())


def test_a_compiled_checkpoint_is_not_recorded_and_other_models_still_are():
    class Checkpointed(nn.Module):
        def __init__(self):
            super().__init__()
            self.layer = nn.Linear(16, 16)

        def forward(self, x):
            return torch.utils.checkpoint.checkpoint(self.layer, x, use_reentrant=False)

    compiled = fp8func.convert(Checkpointed())
    compiled.compile(backend="aot_eager", fullgraph=True)
    compiled(torch.randn(4, 16)).sum().backward()
    assert rows(compiled)["layer"]["float8"] and "recorded no call" in rows(compiled)["layer"]["note"]
    model = llama()
    model.unused = fp8func.Linear(16, 16)
    assert "did not run" in rows(step(model))["unused"]["note"]


def test_a_prepared_model_is_not_told_to_call_fuse():
    layers = [torch.nn.Linear(32, 64), torch.nn.Tanh(), torch.nn.Linear(64, 32)]
    text = str(describe(fp8func.prepare(torch.nn.Sequential(*layers), min_width=32)))
    assert "fuse found nothing to join it with" in text
    assert "call fuse" not in text

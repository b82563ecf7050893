import copy
import pickle
import weakref

import pytest
import torch
from torch import nn

import fp8func
from fp8func import Dynamic, Recipe
from tests.helpers import assert_identical, error
from tests.nn.models import batch, conv1d, converted, loss_of, mlp, snapshot, train
from tests.nn.test_checkpoints import through_safetensors, through_torch

RECIPES = ["delayed", "dynamic", "rowwise", "blockwise", "mxfp8"]


def odd_model(device="cpu", recipe=None, seed=0):
    torch.manual_seed(seed)
    return fp8func.convert(nn.Sequential(nn.Linear(16, 150), conv1d(7, 150)).to(device), recipe)


@pytest.mark.parametrize("recipe", RECIPES)
def test_the_outputs_stay_the_same_through_saving_and_loading(device, recipe):
    model = train(odd_model(device, recipe)).bfloat16()
    inputs = [(batch(0, device) * size).bfloat16() for size in (1, 1e3, 1e-3)]
    wanted = [model(x) for x in inputs]
    assert fp8func.to_inference(model) is model
    twins = [model, copy.deepcopy(model), pickle.loads(pickle.dumps(model))]
    for through in (through_torch, through_safetensors):
        twins.append(fp8func.to_inference(odd_model(device, recipe, seed=1).bfloat16()))
        twins[-1].load_state_dict(through(model.state_dict()))
    for twin in twins:
        with torch.inference_mode():
            assert_identical([twin(x) for x in inputs], wanted)


@pytest.mark.parametrize("recipe", RECIPES)
def test_it_holds_half_the_bytes(recipe):
    layer = fp8func.Linear(256, 384, dtype=torch.bfloat16, recipe=recipe)
    before, weight = sum(p.nbytes for p in layer.parameters()), weakref.ref(layer.weight)
    fp8func.to_inference(layer)
    held = (*layer.weight.stored(), layer.bias, *layer.buffers())
    assert sum(t.untyped_storage().nbytes() for t in held) <= 0.52 * before
    assert weight() is None


@pytest.mark.parametrize("recipe", ["delayed", "blockwise"])
def test_it_compiles(device, recipe):
    model, x = fp8func.to_inference(train(odd_model(device, recipe))), batch(0, device)
    backend = "aot_eager" if device == "cpu" else "inductor"
    compiled = torch.compile(lambda x: model(x.to(model[0].weight.dtype)), fullgraph=True, backend=backend)
    assert_identical(compiled(x), model(x))
    with torch.no_grad():
        assert_identical(compiled(x), model(x))


@pytest.mark.parametrize(
    "recipe", [*RECIPES, Recipe(high_precision=("grad_input",)), Recipe(higher_order=True)], ids=str
)
def test_gradients_still_reach_the_input_and_bias(recipe, device):
    def grads(model):
        x, model = batch().to(device).requires_grad_(), model.to(device)
        return torch.autograd.grad(loss_of(model(x)), (x, model[0].bias))

    wanted = grads(fp8func.revert(odd_model()))
    assert max(map(error, grads(fp8func.to_inference(odd_model(recipe=recipe))), wanted)) < 0.15


@pytest.mark.parametrize(
    "ask",
    [
        lambda layer: torch.func.functional_call(layer, {"weight": batch()}, batch()),
        lambda layer: setattr(layer, "weight", nn.Parameter(batch())),
        lambda layer: layer.weight.add_(1),
        lambda layer: layer.weight.__setitem__(0, 1),
        lambda layer: layer.weight.data.add_(1),
        lambda layer: setattr(layer.weight, "data", batch()[:3]),
        lambda layer: layer.weight.detach().mul_(2),
        lambda layer: layer.weight[3].zero_(),
        lambda layer: layer.weight.t()[:, :2].fill_(1),
        lambda layer: layer.weight.chunk(2)[1].normal_(),
        lambda layer: torch.mul(batch(), 2, out=layer.weight),
        lambda layer: torch._foreach_add_([layer.weight], 1),
        lambda layer: nn.init.xavier_uniform_(layer.weight),
        lambda layer: layer.reset_parameters(),
        lambda layer: layer.register_parameter("weight", nn.Parameter(batch())),
        lambda layer: torch.compile(lambda: layer.weight[0].add_(1) + 1, backend="aot_eager")(),
        lambda layer: torch.compile(lambda: layer.weight.data.add_(1) + 1, backend="aot_eager")(),
        fp8func.convert,
    ],
)
def test_the_weight_cannot_be_trained_or_set(ask):
    with pytest.raises((RuntimeError, ValueError), match="to_inference"):
        ask(fp8func.to_inference(fp8func.Linear(16, 16)))


def test_autograd_refuses_the_weight_as_it_does_any_frozen_parameter():
    layer = fp8func.to_inference(fp8func.Linear(16, 16))
    with pytest.raises(RuntimeError, match="does not require grad"):
        torch.autograd.grad(layer(batch()).sum(), layer.weight)
    with pytest.raises(RuntimeError, match=r"require.* grad|requires_grad=False"):
        layer(batch()).sum().backward(inputs=[layer.weight])


@pytest.mark.parametrize("recipe", RECIPES)
def test_the_weight_shows_its_old_dtype_shape_and_values(recipe):
    model = odd_model(recipe=recipe).bfloat16()
    weights = [layer.weight for layer in model]
    for layer, weight in zip(fp8func.to_inference(model), weights, strict=True):
        assert (layer.weight.dtype, layer.weight.shape) == (torch.bfloat16, weight.shape)
        assert 0 < error(layer.weight, weight) < 0.04


def test_a_tied_head_leaves_the_embedding_alone():
    model = nn.Sequential(nn.Embedding(50, 16), nn.Linear(16, 50, bias=False))
    table = model[1].weight = model[0].weight
    tokens, values = torch.arange(7), table.clone()
    wanted = fp8func.convert(model)(tokens)
    fp8func.to_inference(model)
    assert model[0].weight is table
    assert_identical((table, model(tokens)), (values, wanted))


@pytest.mark.parametrize("cast", [nn.Module.half, lambda model: model.type(torch.float16)])
def test_a_cast_changes_neither_data_nor_scales(cast):
    model = fp8func.to_inference(train(converted()))
    before, wanted = snapshot(model), model(batch())
    after = snapshot(cast(model))
    assert_identical(after, before | {"0.bias": before["0.bias"].half()})
    assert model[2].weight.dtype == torch.float16 and error(model(batch().half()), wanted) < 0.05


@pytest.mark.parametrize("assign", [False, True])
def test_loading_never_needs_the_high_precision_weights(assign):
    model, empty = fp8func.to_inference(train(converted())), fp8func.to_inference(converted("meta"))
    (empty if assign else empty.to_empty(device="cpu")).load_state_dict(model.state_dict(), assign=assign)
    assert_identical((empty(batch()), snapshot(empty)), (model(batch()), snapshot(model)))


def test_a_checkpoint_that_does_not_fit_is_refused():
    def served(columns=16, dtype=None):
        weight = Dynamic(dtype)
        recipe = Recipe.dynamic(weight=weight, grad_output=Dynamic(torch.float8_e4m3fn))
        return fp8func.to_inference(fp8func.Linear(columns, 4, recipe=recipe))

    for other in (served(columns=15), served(dtype=torch.float8_e5m2)):
        with pytest.raises(RuntimeError, match="fp8_weight_layout"):
            served().load_state_dict(other.state_dict())
    partial = {name: tensor for name, tensor in snapshot(served()).items() if name != "fp8_weight_scales"}
    with pytest.raises(RuntimeError, match="fp8_weight_scales"):
        served().load_state_dict(partial, strict=False)
    with pytest.raises(RuntimeError, match="before calling to_inference"):
        served().load_state_dict(nn.Linear(16, 4).state_dict())


def test_a_refused_model_is_left_whole():
    with pytest.raises(ValueError, match="convert"):
        fp8func.to_inference(mlp())
    model = converted().append(fp8func.Linear(16, 4, recipe=Recipe(high_precision=("output",))))
    with pytest.raises(ValueError, match=r"take 3.*high precision"):
        fp8func.to_inference(model)
    model[3] = nn.utils.parametrizations.weight_norm(fp8func.Linear(16, 4))
    with pytest.raises(ValueError, match=r"take 3.*computed"):
        fp8func.to_inference(model)
    assert type(model[0]) is fp8func.Linear


def test_the_weight_can_be_read_in_other_ways():
    layer = fp8func.to_inference(fp8func.Linear(16, 16, bias=False))
    values, weight = layer(torch.eye(16)).T, layer.weight
    compiled = torch.compile(lambda x: x @ layer.weight.T, fullgraph=True, backend="aot_eager")
    copies = [weight.clone(), copy.deepcopy(weight), torch.tensor(weight.tolist()), torch.tensor(weight.numpy())]
    assert_identical([*copies, compiled(torch.eye(16)).T], [values] * 5)
    with pytest.raises(ValueError, match="read-only"):
        weight.numpy()[0] = 1


def with_adapter(layer, size=0.01, **options):
    """A frozen layer under an adapter whose change is `size` times the weight, in norm."""
    import peft

    config = peft.LoraConfig(r=8, target_modules=["0"], fan_in_fan_out=layer.fp8_transposed, **options)
    model = peft.get_peft_model(fp8func.to_inference(nn.Sequential(layer)), config)
    adapter = model.base_model.model[0]
    with torch.no_grad():
        adapter.lora_B["default"].weight.normal_()
        adapter.lora_B["default"].weight *= size * layer.weight.norm() / adapter.get_delta_weight("default").norm()
        return model, adapter.get_delta_weight("default")


def exact_weight(layer):
    return copy.deepcopy(layer).float().weight.clone()


def share_kept(change, wanted):
    return ((change * wanted).sum() / wanted.square().sum()).item()


@pytest.mark.parametrize("size", [0.01, 0.003])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("recipe", RECIPES)
def test_merging_keeps_the_adapter(device, recipe, dtype, size):
    layer = fp8func.Linear(500, 300, device=device, dtype=dtype, recipe=recipe)
    model, wanted = with_adapter(layer, size)
    before, keys = exact_weight(layer), snapshot(layer).keys()
    assert model.merge_and_unload()[0] is layer
    change = exact_weight(layer) - before
    assert 0.9 < share_kept(change, wanted) < 1.1
    assert error(before + change, before + wanted) < 0.03  # less than a fresh cast's
    assert snapshot(layer).keys() == keys and not layer.weight.fp8_merges


def test_a_safe_merge_in_bfloat16_keeps_a_small_adapter_too():
    layer = fp8func.Linear(512, 512, dtype=torch.bfloat16, recipe="rowwise")
    nn.init.normal_(layer.weight, std=0.02)
    model, wanted = with_adapter(layer, 0.003)
    before = exact_weight(layer)
    model.merge_and_unload(safe_merge=True)
    assert 0.9 < share_kept(exact_weight(layer) - before, wanted) < 1.1


@pytest.mark.parametrize("options", [{}, {"use_dora": True}], ids=["lora", "dora"])
@pytest.mark.parametrize("safe", [False, True])
@pytest.mark.parametrize("recipe", ["delayed", "blockwise"])
def test_a_merged_layer_computes_what_the_adapter_did(recipe, safe, options):
    layer, x = fp8func.convert(conv1d(150, 40), recipe), torch.randn(64, 40)
    model, _ = with_adapter(layer, 3.0, **options)  # large enough to outgrow the scales
    wanted, untuned = model(x), layer(x)
    assert error(model.merge_and_unload(safe_merge=safe)(x), wanted) < 0.08 < 0.5 < error(untuned, wanted)


@pytest.mark.parametrize(("safe", "options"), [(False, {}), (True, {}), (False, {"use_dora": True})])
def test_unmerging_brings_back_the_very_bytes(device, safe, options):
    layer = fp8func.Linear(200, 150, device=device, dtype=torch.bfloat16, recipe="blockwise")
    model, _ = with_adapter(layer, 0.03, **options)
    before, results = snapshot(layer), []
    for _ in range(2):
        model.merge_adapter(safe_merge=safe)
        results.append(snapshot(layer))
        model.unmerge_adapter()
        assert_identical(snapshot(layer), before)
    assert_identical(*results)
    assert not torch.equal(results[0]["fp8_weight_data"], before["fp8_weight_data"])


def test_a_merge_leaves_other_models_compilable():
    """Slicing a list of layers runs every module registration hook in the process."""
    with_adapter(fp8func.Linear(16, 16), 0.03)[0].merge_and_unload()
    layers, x = nn.ModuleList([nn.Linear(16, 16), nn.Linear(16, 16)]), batch()
    compiled = torch.compile(lambda x: layers[:1][0](x), backend="eager", fullgraph=True)
    assert_identical(compiled(x), layers[0](x))


def test_assigning_the_data_sets_the_weight():
    layer, wanted = fp8func.to_inference(fp8func.Linear(48, 32)), torch.randn(32, 48)
    layer.weight.data = wanted
    assert error(exact_weight(layer), wanted) < 0.05


def test_changes_add_up_and_leave_the_random_stream_alone():
    layer = fp8func.to_inference(fp8func.Linear(300, 300, recipe="blockwise"))
    before = exact_weight(layer)
    change, stream = torch.randn(300, 300) * 0.003 * before.std(), torch.get_rng_state()
    layer.weight.data.copy_(layer.weight.clone())
    assert_identical(exact_weight(layer), before)
    for _ in range(5):
        layer.weight.data += change
    assert 0.9 < share_kept(exact_weight(layer) - before, 5 * change) < 1.1
    assert torch.equal(torch.get_rng_state(), stream)


@pytest.mark.parametrize("recipe", RECIPES)
def test_merging_into_zeros(recipe):
    layer, change = fp8func.Linear(16, 16, recipe=recipe), batch()
    nn.init.zeros_(layer.weight)
    fp8func.to_inference(layer).weight.data += change
    assert error(layer.weight, change) < 0.06


def test_a_broken_adapter_is_refused_and_loses_nothing():
    layer = fp8func.to_inference(fp8func.Linear(16, 16))
    before = snapshot(layer)
    with pytest.raises(ValueError, match="not finite"):
        layer.weight.data += batch() / 0
    assert_identical(snapshot(layer), before)


def test_a_frozen_model_has_no_state_to_pass_around():
    model = fp8func.to_inference(converted())
    wanted = model(batch())
    fp8func.set_state(model, fp8func.get_state(model))
    fp8func.update_model(model)
    assert_identical(fp8func.functional_call(model, {}, {}, (batch(),)), (wanted, {}))
    assert not torch.equal(train(model)(batch()), wanted)  # its bias trains, with the hook on the optimizer

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.utils.checkpoint import checkpoint

import fp8func
from tests.helpers import assert_identical, error
from tests.nn.models import batch, conv1d, converted, gradients, loss_of, snapshot, train


def loss_for(model):
    def loss_fn(params, state, x):
        y, state = fp8func.functional_call(model, params, state, x)
        return loss_of(y), state

    return loss_fn


def step_for(model):
    def step(params, state, x):
        (_, state), grads = fp8func.value_and_grad(loss_for(model))(params, state, x)
        params = {name: params[name].add(grads[name], alpha=-0.01).detach() for name in params}
        return params, fp8func.update_state(state)

    return step


def start(model):
    return dict(model.named_parameters()), fp8func.get_state(model)


@pytest.mark.parametrize("recipe", ["delayed", "rowwise"])
def test_the_two_loops_are_bit_identical(device, recipe):
    model = fp8func.convert(converted(device).append(conv1d(16, 16).to(device)), recipe)
    (params, state), before = start(model), snapshot(model)
    for step in range(4):
        params, state = step_for(model)(params, state, batch(step, device))
    assert_identical(snapshot(model), before)
    assert not gradients(model)
    assert_identical((params, state), start(train(model, range(4))))


def test_with_reuse_the_amaxes_agree():
    layer = fp8func.Linear(16, 16)
    model = nn.Sequential(layer, layer, layer)
    (_, state), grads = fp8func.value_and_grad(loss_for(model))(*start(model), batch())
    loss_of(model(batch())).backward()
    for operand in ("input", "weight", "grad_output"):
        a, b = (getattr(each["0"], operand).amax_history[0] for each in (state, fp8func.get_state(model)))
        assert 0.8 <= a / b <= 1.25
    assert error(grads["0.weight"], layer.weight.grad) < 0.01


@pytest.mark.parametrize("compiled", [False, True])
def test_a_module_with_two_names_gets_its_own_parameters_back(compiled):
    block = converted()
    model = nn.Sequential(block, block)
    params, state = start(model)
    zeros = fp8func.tree.map(torch.zeros_like, params)
    step = torch.compile(step_for(model), fullgraph=True, backend="aot_eager") if compiled else step_for(model)
    assert not step(zeros, state, batch())[0]["0.2.weight"].any()
    assert all(parameter is params[name] for name, parameter in model.named_parameters())


def test_the_given_parameters_and_state_are_the_ones_used():
    recipe = fp8func.Recipe(input=fp8func.Delayed(guard=False))
    layer, w, x = fp8func.Linear(16, 16, bias=False, recipe=recipe), batch(1), batch()
    state = fp8func.linear(x / 100, w, fp8func.init_state(recipe))[1]
    y, new = fp8func.functional_call(layer, {"weight": w}, {"": state}, kwargs={"input": x})
    assert_identical((y, new[""]), fp8func.linear(x, w, state))
    assert error(y, x @ w.T) > 0.5  # the stale scale saturated


def test_under_grad_and_backward():
    model = converted()
    params, state = start(model)
    grads, new = torch.func.grad(loss_for(model), has_aux=True)(params, state, batch())
    assert new["0"].input.amax_history[0] == batch().abs().max()
    loss_for(model)(params, state, batch())[0].backward()
    assert_identical(gradients(model), grads)
    assert_identical(fp8func.get_state(model), state)
    model.zero_grad()
    loss_of(model(batch())).backward()
    assert_identical(gradients(model), grads)


def test_an_ensemble_under_vmap_equals_a_loop():
    models = [train(converted(seed=seed)) for seed in range(2)]
    step = step_for(models[0])

    def stacked(trees):
        return fp8func.tree.map(lambda *leaves: torch.stack(leaves).detach(), *trees)

    actual = torch.vmap(step, (0, 0, None))(*stacked(map(start, models)), batch())
    wanted = stacked([step(*start(model), batch()) for model in models])
    torch.testing.assert_close(fp8func.tree.leaves(actual), fp8func.tree.leaves(wanted))


def test_compiled_steps_equal_eager_ones():
    model = converted()
    step = torch.compile(step_for(model), fullgraph=True, backend="aot_eager")
    (params, state), before = start(model), snapshot(model)
    params = fp8func.tree.map(torch.Tensor.detach, params)
    for index in range(3):
        params, state = step(params, state, batch(index))
    assert_identical(snapshot(model), before)
    assert_identical((params, state), start(train(model)))


def test_other_buffers_behave_as_in_torch():
    model = converted().insert(0, nn.BatchNorm1d(16, momentum=1.0))
    fp8func.functional_call(model, *start(model), batch())
    torch.testing.assert_close(model[0].running_mean, batch().mean(0))


def test_a_failed_call_leaves_the_model_as_it_was():
    model = converted()
    with pytest.raises(ValueError, match="in_features"):
        fp8func.functional_call(model, *start(model), torch.ones(2, 3))
    assert_identical(snapshot(train(model)), snapshot(train(converted())))


@pytest.mark.parametrize("reentrant", [False, True])
def test_torchs_checkpoint_is_refused_and_remat_works(reentrant):
    class Checkpointed(nn.Sequential):
        def forward(self, x):
            return checkpoint(super().forward, x, use_reentrant=reentrant)

    model = converted()
    with pytest.raises(RuntimeError, match="remat"):
        fp8func.functional_call(Checkpointed(*model), *start(model), batch().requires_grad_())
    plain, recomputed = (
        fp8func.value_and_grad(fn)(*start(model), batch()) for fn in (loss_for(model), fp8func.remat(loss_for(model)))
    )
    assert_identical(recomputed, plain)


def test_bad_input():
    model = converted()
    params, state = start(model)
    with pytest.raises(ValueError, match=r"unexpected: \['9'\]"):
        fp8func.functional_call(model, params, state | {"9": state["0"]}, batch())
    with pytest.raises(TypeError, match="get_state"):
        fp8func.functional_call(model, params, batch())


def test_the_given_states_recipe_is_the_one_that_runs():
    model, other = converted(), converted(recipe="blockwise")
    assert_identical(fp8func.functional_call(model, {}, fp8func.get_state(other), (batch(),))[0], other(batch()))


def test_a_sharded_model_refuses_other_parameters_than_its_own():
    model, x = fp8func.convert(nn.Sequential(nn.Linear(32, 32), nn.Linear(32, 32))), torch.randn(8, 32)
    expected = model(x)
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        fully_shard(model[1], mesh=dist.init_device_mesh("cpu", (1,)))
        params, state = {name: p.detach().clone() for name, p in model.named_parameters()}, fp8func.get_state(model)
        with pytest.raises(NotImplementedError, match=r"FSDP.*no gradient"):
            fp8func.value_and_grad(loss_for(model))(params, state, x)
        allowed = {"0.weight": params["0.weight"], "1.weight": model[1].weight}
        assert_identical(fp8func.functional_call(model, allowed, state, x)[0], expected)
    finally:
        dist.destroy_process_group()


def test_a_hook_that_replaces_a_given_parameter_is_refused():
    model = fp8func.convert(nn.Sequential(nn.Linear(16, 16)))
    own = model[0].weight
    model[0].register_forward_pre_hook(lambda layer, _: setattr(layer, "weight", own))
    params = {"0.weight": (given := own.detach().clone())}
    with pytest.raises(NotImplementedError, match=r"replaced its parameter '0\.weight'"):
        fp8func.functional_call(model, params, fp8func.get_state(model), torch.randn(4, 16))
    assert params["0.weight"] is given and model[0].weight is own

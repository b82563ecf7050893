import copy
import pickle

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

import fp8func
from fp8func import Delayed, Dynamic, Recipe, Static
from tests.helpers import assert_identical, error
from tests.nn.models import batch, converted, gradients, loss_of, mlp, recorded, sgd, snapshot, train

MIXED = Recipe(input=Static(amax=20), weight=Delayed(history_len=4), grad_output=Dynamic())


class Operators(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if not func.is_view:
            self.calls.append(str(func))
        return func(*args, **(kwargs or {}))


@pytest.mark.parametrize("recipe", ["delayed", "dynamic", "rowwise", "blockwise", MIXED], ids=str)
def test_the_module_computes_what_the_function_does(device, recipe):
    layer = fp8func.Linear(20, 9, device=device, dtype=torch.bfloat16, recipe=recipe)
    x = torch.randn(1, 7, 20, device=device, dtype=torch.bfloat16, requires_grad=True)
    state = fp8func.init_state(recipe, device=device)
    outputs = layer(x), fp8func.linear(x, layer.weight, state, bias=layer.bias)[0]
    exact = nn.functional.linear(x, layer.weight, layer.bias)
    g = torch.randn_like(exact)
    ours, theirs, wanted = ((y, *torch.autograd.grad(y, (x, *layer.parameters()), g)) for y in (*outputs, exact))
    assert_identical(ours, theirs)
    assert 0 < max(map(error, ours, wanted)) < 0.12


def test_forward_mutates_nothing():
    layer = train(converted())[0]
    attributes, buffers, before = dict(vars(layer)), dict(layer.named_buffers()), snapshot(layer)
    versions = [buffer._version for buffer in layer.buffers()]
    layer(batch() * 100)
    assert vars(layer).keys() == attributes.keys()
    assert all(vars(layer)[name] is value for name, value in attributes.items())
    assert all(buffers[name] is buffer for name, buffer in layer.named_buffers())
    assert [buffer._version for buffer in layer.buffers()] == versions
    assert_identical(snapshot(layer), before)
    assert recorded(layer) == [0, 0, 0]


def test_the_backward_pass_records_exact_amaxes(device):
    layer, x, g = fp8func.Linear(16, 16, device=device), batch(0, device), batch(1, device)
    layer(x).backward(g)
    amaxes = [tensor.abs().max().item() for tensor in (x, layer.weight.bfloat16(), g)]
    assert recorded(layer) == amaxes
    fp8func.update_model(layer)
    assert (recorded(layer), recorded(layer, 1)) == ([0, 0, 0], amaxes)


def test_the_probe_is_hidden():
    model = converted()
    assert [name for name, _ in model.named_parameters()] == ["0.weight", "0.bias", "2.weight"]
    assert "probe" not in repr(model) + "".join(model.state_dict())
    assert repr(model[0]) == "Linear(in_features=16, out_features=32, bias=True, recipe=Recipe.delayed())"


def assert_probes_can_learn(model):
    assert not any(buffer.requires_grad for buffer in model.buffers())
    for layer in (model[0], model[2]):
        probes = vars(layer)["fp8_probes"]
        assert probes.is_leaf and probes.requires_grad and not probes.is_inference()
        for tensor in (probes, probes.grad):
            assert (tensor.shape, tensor.dtype, tensor.device) == ((3, 1024), torch.float32, layer.weight.device)


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
@pytest.mark.parametrize(
    "change",
    [
        lambda model: model,
        lambda model: model.half(),
        lambda model: model.to("meta").to_empty(device="cpu"),
        lambda model: fp8func.convert(model, MIXED),
        lambda model: fp8func.convert(fp8func.revert(model)),
        copy.deepcopy,
        lambda model: pickle.loads(pickle.dumps(model)),
    ],
    ids=["new", "half", "to_empty", "recipe", "revert", "deepcopy", "pickle"],
)
def test_the_probes_are_no_buffer_and_always_have_a_gradient(device, change, mode):
    model = converted(device)
    with mode():
        model = change(model)
    assert_probes_can_learn(model)


def test_layers_that_cannot_learn_have_no_probes():
    assert converted(recipe="dynamic")[0].fp8_probes is None
    assert not hasattr(fp8func.revert(converted())[0], "fp8_probes")
    only_the_weight = fp8func.Recipe.dynamic(weight=fp8func.Delayed())
    assert fp8func.to_inference(converted(recipe=only_the_weight))[0].fp8_probes is None


def test_a_deep_copy_has_the_amaxes_of_the_step_in_progress():
    model = converted()
    loss_of(model(batch())).backward()
    twin, wanted = copy.deepcopy(model), recorded(model[0])
    fp8func.update_model(model)
    assert recorded(twin[0]) == wanted and min(wanted) > 0


@pytest.mark.parametrize(
    "damage",
    [
        lambda layer: setattr(layer.fp8_probes, "grad", None),
        lambda layer: setattr(layer, "fp8_probes", layer.fp8_probes.detach()),
        lambda layer: setattr(layer, "fp8_probes", layer.fp8_probes.clone()),
        lambda layer: setattr(layer, "fp8_probes", torch.zeros(3, 1024, device="meta", requires_grad=True)),
    ],
    ids=["no grad", "detached", "no leaf", "another device"],
)
@pytest.mark.parametrize("mend", [fp8func.update_model, sgd], ids=["update_model", "update_after_step"])
def test_damaged_probes_are_mended_and_the_buffers_stay(damage, mend):
    model = train(converted(), range(1))
    addresses = [buffer.data_ptr() for buffer in model.buffers()]
    damage(model[0])
    mend(model)
    assert_probes_can_learn(model)
    assert [buffer.data_ptr() for buffer in model.buffers()] == addresses
    assert_identical(snapshot(train(model, range(1, 3))), snapshot(train(converted())))


def test_a_data_parallel_replica_on_the_same_device_records_for_its_original():
    layer, plain = converted()[0], converted()[0]
    replica = layer._replicate_for_data_parallel()
    replica.weight, replica.bias = layer.weight.clone(), layer.bias.clone()
    for each in (replica, plain):
        loss_of(each(batch())).backward()
    assert recorded(layer) == recorded(plain) and min(recorded(layer)) > 0


@pytest.mark.gpu
@pytest.mark.parametrize("compiled", [False, True])
def test_probes_that_fsdp_left_on_the_cpu_learn_from_the_first_step(compiled):
    model = converted()
    for tensor in (*model.parameters(), *model.buffers()):
        tensor.data = tensor.data.cuda()
    call = torch.compile(model, fullgraph=True, backend="aot_eager") if compiled else model
    wanted = converted("cuda")
    for step in range(2):
        for each, forward in ((model, call), (wanted, wanted)):
            loss_of(forward(batch(step, "cuda"))).backward()
            fp8func.update_model(each)
        assert_probes_can_learn(model)
        torch.testing.assert_close(snapshot(model), snapshot(wanted))


def test_clipping_weight_decay_and_zero_grad_never_touch_the_state():
    model = converted()
    loss_of(model(batch())).backward()
    before = fp8func.get_state(model)
    optimizer = torch.optim.AdamW(model.parameters(), weight_decay=0.5)
    norm = torch.cat([g.flatten() for g in gradients(model).values()]).norm()
    torch.testing.assert_close(nn.utils.clip_grad_norm_(model.parameters(), 1e-6), norm)
    optimizer.step()
    optimizer.zero_grad(set_to_none=False)
    model.zero_grad()
    assert_identical(fp8func.get_state(model), before)
    assert min(recorded(model[0])) > 0


def test_validation_between_steps_changes_nothing():
    model = converted()

    def validate_first(x):
        model.eval()
        for mode in (torch.no_grad, torch.inference_mode, torch.enable_grad):
            with mode():
                model(x * 1000)
        return model.train()(x)

    assert_identical(snapshot(train(model, call=validate_first)), snapshot(train(converted())))


@pytest.mark.parametrize("reentrant", [False, True])
def test_activation_checkpointing_from_the_first_step(device, reentrant):
    model = converted(device)
    train(model, call=lambda x: checkpoint(model, x.requires_grad_(), use_reentrant=reentrant))
    assert_identical(snapshot(model), snapshot(train(converted(device))))


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_compiled_training_equals_eager_without_recompiling(device, backend):
    model = converted(device)
    compiled = torch.compile(model, fullgraph=True, backend=backend)
    train(model, range(1), compiled)
    with torch.compiler.set_stance("fail_on_recompile"):
        train(model, range(1, 4), compiled)
    torch.testing.assert_close(snapshot(model), snapshot(train(converted(device), range(4))))


def test_compiled_checkpointing():
    model = converted()
    call = torch.compile(lambda x: checkpoint(model, x, use_reentrant=False), fullgraph=True, backend="aot_eager")
    assert_identical(snapshot(train(model, call=call)), snapshot(train(converted())))


def test_a_frozen_layer_stays_frozen_and_skips_its_gemm():
    def gemms(layer):
        y = layer(batch().requires_grad_())
        with Operators() as seen:
            y.sum().backward()
        return sum("matmul" in call for call in seen.calls)

    frozen = fp8func.Linear(16, 16).requires_grad_(False)
    assert not frozen(batch()).requires_grad
    assert (gemms(frozen), gemms(fp8func.Linear(16, 16))) == (1, 2)
    assert frozen.weight.grad is None and recorded(frozen)[2] == 1


def test_no_tokens():
    layer = fp8func.Linear(16, 8)
    y = layer(torch.zeros(0, 16))
    y.sum().backward()
    assert y.shape == (0, 8) and not layer.weight.grad.any()
    assert recorded(layer)[::2] == [0, 0]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_autocast(device, dtype):
    model, plain = converted(device), mlp(device)
    with torch.autocast(device, dtype):
        y, wanted = model(batch(0, device)), plain(batch(0, device))
    loss_of(y).backward()
    assert y.dtype == wanted.dtype and model[0].weight.grad.dtype == torch.float32
    assert error(y, wanted) < 0.1


@pytest.mark.parametrize("cast", ["bfloat16", "half", "double", "type"])
def test_a_cast_leaves_the_state_alone(cast):
    model = train(converted())
    loss_of(model(batch())).backward()
    before, wanted = fp8func.get_state(model), model(batch())
    model.type(torch.float16) if cast == "type" else getattr(model, cast)()
    assert_identical(fp8func.get_state(model), before)
    assert model[0].weight.dtype != torch.float32
    assert error(model(batch().to(model[0].weight.dtype)), wanted) < 0.1


@pytest.mark.gpu
def test_the_state_follows_the_device():
    model = train(converted())
    loss_of(model(batch())).backward()
    before = fp8func.get_state(model)
    assert all(buffer.is_cuda for buffer in model.cuda().buffers())
    assert_identical(fp8func.tree.map(torch.Tensor.cpu, fp8func.get_state(model)), before)
    assert_identical(fp8func.get_state(model.cpu()), before)


@pytest.mark.parametrize("fill", ["initialize", "load"])
def test_meta_device_and_to_empty(device, fill):
    with torch.device("meta"):
        model = converted("meta")
        assert model(torch.empty(3, 16)).shape == (3, 16)
    model.to_empty(device=device)
    direct = converted(device)
    if fill == "load":
        model.load_state_dict(train(direct).state_dict())
    else:
        for each in (model, direct):
            torch.manual_seed(1)
            each[0].reset_parameters()
            each[2].reset_parameters()
    assert_identical(snapshot(train(model)), snapshot(train(direct)))


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_trains_alike_and_apart(clone):
    model = train(converted())
    twin, before = clone(model), snapshot(model)
    train(twin)
    assert_identical(snapshot(model), before)
    assert_identical(snapshot(twin), snapshot(train(model)))


def test_gradients_that_bypass_the_probe_are_right():
    model, reference = converted(), converted()
    grads = torch.autograd.grad(loss_of(model(batch())), list(model.parameters()))
    params = dict(model.named_parameters())
    by_func = torch.func.grad(lambda p: loss_of(torch.func.functional_call(model, p, batch())))(params)
    loss_of(reference(batch())).backward()
    assert_identical(list(grads), list(gradients(reference).values()))
    assert_identical(by_func, gradients(reference))
    assert recorded(model[0]) == recorded(reference[0])  # from `autograd.grad`; the transform records nothing


def test_bad_input():
    with pytest.raises(ValueError, match="unknown preset"):
        fp8func.Linear(4, 4, recipe="fast")
    with pytest.raises(ValueError, match="in_features"):
        fp8func.Linear(4, 4)(torch.ones(3, 5))

import copy
import gc
import itertools
import weakref
from unittest import mock

import pytest
import torch
from torch import nn

import fp8func
from fp8func.nn import update
from tests.helpers import assert_identical, error
from tests.nn.models import batch, converted, gradients, loss_of, mlp, recorded, sgd, snapshot, train
from tests.nn.test_linear import MIXED, Operators


def test_operator_calls_do_not_grow_with_the_layers():
    def calls(count):
        layers = nn.ModuleList(fp8func.Linear(4, 4, recipe=r) for r in [None, MIXED, "dynamic"] * count)
        for layer in layers[:-3]:
            layer(torch.ones(1, 4)).sum().backward()
        with Operators() as seen:
            fp8func.update_model(layers)
        assert recorded(layers[0], 1)[::2] == [1, 1]
        return seen.calls

    assert calls(2) == calls(12)


def test_update_model_is_update_state():
    model = train(converted())
    loss_of(model(batch(5))).backward()
    wanted = fp8func.update_state(fp8func.get_state(model))
    addresses = [buffer.data_ptr() for buffer in model.buffers()]
    fp8func.update_model(model)
    assert_identical(fp8func.get_state(model), wanted)
    assert [buffer.data_ptr() for buffer in model.buffers()] == addresses


@pytest.mark.parametrize("amaxes", sorted(set(itertools.permutations([100, 1, 1]))))
def test_accumulation_records_the_largest_microbatch(amaxes):
    layer = fp8func.Linear(4, 4)
    for amax in amaxes:
        layer(torch.full((1, 4), 1.0 * amax)).backward(torch.full((1, 4), 1.0 * amax))
    assert recorded(layer)[::2] == [100, 100]
    torch.testing.assert_close(layer.weight.grad, torch.full((4, 4), 10002.0), rtol=0.1, atol=0)


def test_a_layer_used_twice_records_the_larger_amax():
    layer, x = fp8func.Linear(4, 4), torch.ones(1, 4)
    (3 * layer(x) + 5 * layer(x)).sum().backward()
    x_amax, w_amax, g_amax = recorded(layer)
    assert g_amax == 5 and 1 <= x_amax <= 1.25 and 1 <= w_amax / layer.weight.bfloat16().abs().max().item() <= 1.25


def test_an_idle_layer_keeps_its_state():
    model = train(converted())
    before = fp8func.get_state(model)
    train(model, call=model[0])
    after = fp8func.get_state(model)
    assert_identical(after["2"], before["2"])
    assert after["0"].input.amax_history.count_nonzero() == 6


@pytest.mark.parametrize("compiled", [False, True])
def test_two_optimizers_with_an_update_between_a_forward_and_its_backward(compiled):
    def run(early):
        model = nn.ModuleList([converted(), converted(seed=1)])
        optimizers = [torch.optim.SGD(part.parameters(), lr=0.01) for part in model]
        for optimizer in optimizers[not early :]:
            fp8func.update_after_step(model, optimizer)
        parts = [torch.compile(p, fullgraph=True, backend="aot_eager") if compiled else p for p in model]
        for step in range(3):
            losses = [loss_of(part(batch(step))) for part in parts]
            for loss, optimizer in zip(losses, optimizers, strict=True):
                loss.backward()
                optimizer.step()
                optimizer.zero_grad()
        assert fp8func.get_state(model)["1.2"].grad_output.amax_history.count_nonzero() == 3
        return snapshot(model)

    assert_identical(run(early=True), run(early=False))


def test_a_new_scale_between_a_forward_and_its_backward_is_harmless():
    model, plain = train(converted()), mlp()
    plain.load_state_dict(model.state_dict(), strict=False)
    loss = loss_of(model(batch()))
    (1e6 * loss_of(model(batch() * 1e3))).backward()
    fp8func.update_model(model)
    model.zero_grad()
    loss.backward()
    loss_of(plain(batch())).backward()
    assert max(map(error, gradients(model).values(), gradients(plain).values())) < 0.2


def test_forgetting_to_update_costs_no_accuracy():
    layer = fp8func.Linear(16, 16, bias=False)
    for step, size in enumerate([1.0, 1e4, 1e-6, 1.0]):
        x, g = batch(step) * size, batch(step + 1) * size
        y = layer(x)
        y.backward(g)
        assert error(y, x @ layer.weight.T) < 0.06 and error(layer.weight.grad, g.T @ x) < 0.1
        layer.zero_grad()


@pytest.mark.parametrize("fused", [False, True])
def test_grad_scaler_skips_an_overflowed_step(device, fused):
    model = converted(device)
    optimizer = torch.optim.AdamW(model.parameters(), fused=fused)
    fp8func.update_after_step(model, optimizer)
    scaler = torch.amp.GradScaler(device, init_scale=2.0**40, backoff_factor=2.0**-30)
    plain = mlp(device)
    loss_of(plain(batch(0, device))).backward()
    for overflows in (True, False):
        optimizer.zero_grad()
        with torch.autocast(device, torch.float16):
            loss = loss_of(model(batch(0, device)))
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        assert torch.equal(model[2].weight, plain[2].weight) == overflows
        assert scaler.get_scale() == 2.0**10
        assert all(leaf.isfinite().all() for leaf in fp8func.tree.leaves(fp8func.get_state(model)))
    assert error(model[2].weight.grad, plain[2].weight.grad) < 0.15
    assert min(recorded(model[0], 1)) > 0


def test_the_hook_can_be_removed():
    model = converted()
    optimizer = torch.optim.SGD(model.parameters())
    fp8func.update_after_step(model, optimizer).remove()
    loss_of(model(batch())).backward()
    optimizer.step()
    assert recorded(model[0], 1) == [0, 0, 0] and min(recorded(model[0])) > 0


def test_get_state_copies_and_set_state_replaces():
    model = train(converted())
    state = fp8func.get_state(model)
    kept = fp8func.tree.map(torch.clone, state)
    loss_of(train(model)(batch())).backward()
    assert_identical(state, kept)
    fp8func.set_state(model, state)
    assert_identical(fp8func.get_state(model), kept)


def test_bad_input():
    model = converted()
    with pytest.raises(ValueError, match=r"convert\(model\)"):
        fp8func.update_model(mlp())
    with pytest.raises(TypeError, match="Module"):
        fp8func.update_after_step(torch.optim.SGD(model.parameters()), model)
    with pytest.raises(ValueError, match=r"missing: \['2'\]"):
        fp8func.set_state(model, {"0": fp8func.init_state()})
    with pytest.raises(ValueError, match="recipe"):
        fp8func.set_state(model, fp8func.get_state(converted(recipe="dynamic")))


def accumulate(model, optimizer, microbatch, steps):
    for step in steps:
        for part in range(2):
            microbatch(batch(2 * step + part, "cuda"))
        optimizer.step()
        optimizer.zero_grad(set_to_none=False)
    return snapshot(model)


def eager_accumulation(steps):
    model = converted("cuda")
    return accumulate(model, sgd(model), lambda x: loss_of(model(x)).backward(), steps)


@pytest.mark.gpu
def test_cuda_graph_replay_with_accumulation():
    model, x = converted("cuda"), batch(0, "cuda")
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01, foreach=False)
    hook = fp8func.update_after_step(model, optimizer)
    stream = torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        accumulate(model, optimizer, lambda x: loss_of(model(x)).backward(), range(2))
    torch.cuda.current_stream().wait_stream(stream)
    hook.remove()
    passes, update = torch.cuda.CUDAGraph(), torch.cuda.CUDAGraph()
    with torch.cuda.graph(passes, stream=stream):
        loss_of(model(x)).backward()
    with torch.cuda.graph(update, stream=stream):
        fp8func.update_model(model)
    optimizer.register_step_post_hook(lambda *_: update.replay())

    def replay(values):
        x.copy_(values)
        passes.replay()

    assert_identical(accumulate(model, optimizer, replay, range(2, 5)), eager_accumulation(range(5)))


@pytest.mark.gpu
def test_reduce_overhead_with_accumulation():
    model = converted("cuda")
    compiled = torch.compile(model, fullgraph=True, mode="reduce-overhead")
    for parameter in model.parameters():  # or it would adopt the graph's own memory as its gradient
        parameter.grad = torch.zeros_like(parameter)

    def microbatch(x):
        torch.compiler.cudagraph_mark_step_begin()
        loss_of(compiled(x)).backward()

    actual = accumulate(model, sgd(model), microbatch, range(4))
    torch.testing.assert_close(actual, eager_accumulation(range(4)), rtol=1e-3, atol=1e-4)


@pytest.mark.gpu
def test_a_step_never_waits_for_the_gpu():
    model, x = train(converted("cuda"), range(1)), batch(1, "cuda")
    optimizer = sgd(model)
    torch.cuda.set_sync_debug_mode("error")
    try:
        loss_of(model(x)).backward()
        optimizer.step()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert_identical(snapshot(model), snapshot(train(converted("cuda"), range(2))))


def test_the_update_follows_changes_to_the_model():
    model, changed = train(converted()), converted()
    train(changed, range(1))
    changed[0].fp8_input_scale.data = changed[0].fp8_input_scale.clone()
    changed[2].fp8_weight_amax_history = changed[2].fp8_weight_amax_history.clone()
    train(changed, range(1, 2))
    changed[0] = copy.deepcopy(changed[0])
    assert_identical(snapshot(train(changed, range(2, 3))), snapshot(model))
    gone = weakref.ref(changed)
    del changed
    gc.collect()
    assert gone() is None


@pytest.mark.parametrize("captured", [False, True])
@pytest.mark.parametrize("change", ["convert", "drop"])
def test_what_an_update_used_outlives_the_model_only_if_it_was_captured(monkeypatch, captured, change):
    monkeypatch.setattr(update, "_captured", [])
    monkeypatch.setattr(update, "is_capturing", lambda: captured)
    model = converted()
    fp8func.update_model(model)
    staging = update.stacks_of(model, [model[0], model[2]]).staging
    used = [weakref.ref(t) for t in (staging[0][0], model[0].fp8_input_scale, model[0].fp8_probes.grad)]
    del staging
    model[0].fp8_probes.grad = None
    if change == "convert":
        fp8func.update_model(fp8func.convert(model, MIXED))
    else:
        del model
    gc.collect()
    assert [tensor() is not None for tensor in used] == [captured] * 3


@pytest.mark.gpu
def test_the_update_s_kernels_follow_changes_and_equal_update_state():
    layers = nn.Sequential(*(fp8func.Linear(32, 32, recipe=r) for r in [None, MIXED, "dynamic", None])).cuda()
    changes = [
        lambda: None,
        lambda: None,
        lambda: setattr(layers[0].fp8_probes, "grad", None),
        lambda: setattr(layers[3], "fp8_input_scale", layers[3].fp8_input_scale.clone()),
        lambda: layers.cpu().cuda(),
    ]
    for i, change in enumerate(changes):
        change()
        for _ in range(2):
            layers(torch.randn(16, 32, device="cuda") * 3.0**i).square().sum().backward()
        wanted = fp8func.update_state(fp8func.get_state(layers))
        with mock.patch.object(update, "advance", side_effect=AssertionError):
            fp8func.update_model(layers)
        assert_identical(fp8func.get_state(layers), wanted)

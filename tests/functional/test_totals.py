"""A weight's gradient may be added to its `.grad` inside the GEMM. Nothing that watches gradients may notice."""

import contextlib
import math

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.autograd.graph import get_gradient_edge, register_multi_grad_hook
from torch.utils.checkpoint import checkpoint

import fp8func
from fp8func import Recipe, tracing
from fp8func.runtime import eager, totals
from tests.functional.layer import PRESETS, assert_within, clone


@pytest.fixture
def compare(monkeypatch):
    """Runs a function with the addition left to autograd, and then not. It gives how many the GEMMs were handed."""
    handed = []

    def noting(function, edges):
        found = totals.weight_totals(function, edges)
        addresses = [total.data_ptr() for total in found if total is not None]
        assert len(set(addresses)) == len(addresses), "a stage's GEMMs may be one launch, whose additions would race"
        handed.extend(addresses)
        return found

    def compare(run, bound=1e-6):  # sums may be taken in another order
        results = []
        for least in (math.inf, 0):
            assert not handed
            monkeypatch.setattr(totals, "LEAST_BYTES", least)
            tracing.forget()
            torch.manual_seed(0)
            results.append(fp8func.tree.flatten(run()))
        (expected, expected_spec), (actual, spec) = results
        assert spec == expected_spec
        assert_within(actual, expected, bound)
        return len(handed)

    monkeypatch.setattr(eager, "weight_totals", noting)
    return compare


def layer_with_grad(device):
    """A layer that has a `.grad` already, an input, and a loss."""
    layer = fp8func.Linear(32, 48, True, device)
    layer.weight.grad = torch.randn_like(layer.weight)
    x = torch.randn(16, 32, device=device, requires_grad=True)
    return layer, x, layer(x).square().sum()


def accumulate(loss_fn, tensors, device):
    """The gradients after each of three microbatches."""
    results = []
    for tokens in (16, 16, 7):
        loss_fn(torch.randn(tokens, 32, device=device, dtype=tensors[0].dtype)).backward()
        results.append(clone([tensor.grad for tensor in tensors if tensor.requires_grad]))
    return results


@pytest.mark.parametrize("recipe", [*PRESETS, Recipe(high_precision=("grad_weight",))])
def test_microbatches(compare, device, recipe):
    def run():
        mlp = fp8func.SwiGLUMLP(nn.Linear(32, 128), nn.Linear(64, 32, False), nn.RMSNorm(32))
        model = fp8func.convert(nn.Sequential(mlp, nn.Linear(32, 50)).to(device), recipe)
        return accumulate(lambda x: model(x).square().sum(), list(model.parameters()), device)

    assert compare(run) == 2 * 3


@pytest.mark.parametrize("dtype, autocast", [(torch.float32, False), (torch.float32, True), (torch.bfloat16, False)])
def test_autograd_is_left_nothing_to_add(compare, device, dtype, autocast):
    sums = []

    def run():
        layer, x, _ = layer_with_grad(device)
        with torch.autocast(device, torch.bfloat16, autocast):
            loss = layer.to(dtype)(x.to(dtype)).square().sum()
        expected = layer.weight.grad + torch.autograd.grad(loss, layer.weight, retain_graph=True)[0]
        with torch.autograd.profiler.profile() as profile:
            loss.backward()
        callers = [event.cpu_parent.name for event in profile.function_events if event.name == "aten::add_"]
        sums.append(callers.count("torch::autograd::AccumulateGrad"))
        assert_within(layer.weight.grad, expected, torch.finfo(dtype).eps)
        return layer.weight.grad

    assert compare(run, torch.finfo(dtype).eps) == 1 and sums == [1, 0]


@pytest.mark.parametrize("frozen", [None, 0, 1])
def test_each_of_a_function_s_weights_gets_its_own(compare, device, frozen):
    def run():
        ws = [torch.randn(32, 32, device=device, requires_grad=i != frozen) for i in range(3)]
        gain, bias = (torch.randn(32, device=device, requires_grad=True) for _ in range(2))
        states = tuple(fp8func.init_state(device=device) for _ in ws)

        def loss_fn(x):
            q, k, v = fp8func.rms_norm_linear(x, gain, ws, states, bias=(bias, None, None))[0]
            return (q * k + v).square().sum()

        return accumulate(loss_fn, [*ws, gain, bias], device)

    assert compare(run) == 2 * (3 if frozen is None else 2)


def linear(x, w):
    state = fp8func.init_state(device=x.device)
    return fp8func.linear(x, w, (state,) * len(w) if isinstance(w, tuple) else state)[0]


def cast_once(x, w):
    w, state = fp8func.quantize_weight(w, fp8func.init_state(device=x.device))
    return fp8func.linear(fp8func.linear(x, w, state)[0], w, state)[0]


USES = {
    "twice": lambda x, w: linear(linear(x, w), w),
    "twice in one call": lambda x, w: math.prod(linear(x, (w, w))),
    "tied to an embedding": lambda x, w: linear(w[x.argmax(1)], w),
    "with a penalty": lambda x, w: linear(x, w) + w.square().mean(),
    "as its own input": lambda x, w: linear(w, w),
    "transposed": lambda x, w: linear(x, w.T),
    "scaled": lambda x, w: linear(x, w * 2),
    "with an unused output": lambda x, w: linear(x, (w * 2, w))[0],
    "cast once": cast_once,
    "checkpointed": lambda x, w: checkpoint(linear, x, w, use_reentrant=False),
    "checkpointed, reentrant": lambda x, w: checkpoint(linear, x, w, use_reentrant=True),
}


@pytest.mark.parametrize("use", USES)
def test_other_uses_of_a_weight(compare, device, use):
    def run():
        w = torch.randn(32, 32, device=device, requires_grad=True)
        return accumulate(lambda x: USES[use](x, w).square().sum(), [w], device)

    compare(run)


def doubling(see):
    return lambda grad: see(grad) or grad * 2


def doubling_all(see):
    return lambda grads, *_: see(grads) or tuple(None if grad is None else grad * 2 for grad in grads)


HOOKS = {
    "tensor": lambda w, node, see: w.register_hook(doubling(see)),
    "several tensors": lambda w, node, see: register_multi_grad_hook([w], see),
    "post-accumulate": lambda w, node, see: w.register_post_accumulate_grad_hook(lambda w: see(w.grad)),
    "before the leaf's node": lambda w, node, see: get_gradient_edge(w).node.register_prehook(doubling_all(see)),
    "after the leaf's node": lambda w, node, see: get_gradient_edge(w).node.register_hook(lambda _, grads: see(grads)),
    "before the layer's node": lambda w, node, see: node.register_prehook(doubling_all(see)),
    "after the layer's node": lambda w, node, see: node.register_hook(doubling_all(see)),
}


@pytest.mark.parametrize("hook", HOOKS)
def test_hooks(compare, device, hook):
    """Looking for hooks must neither stop later ones, nor mistake removed ones."""

    def run():
        layer, x, _ = layer_with_grad(device)
        y, seen = layer(x), []
        y.backward(y.detach(), retain_graph=True)
        handle = HOOKS[hook](layer.weight, y.grad_fn, lambda grads: seen.append(clone(grads)))
        for _ in range(2):
            y.backward(y.detach(), retain_graph=True)
        handle.remove()
        y.backward(y.detach())
        assert len(seen) == 2
        return seen, layer.weight.grad

    assert compare(run) == (4 if hook == "before the layer's node" else 2)


PASSES = {
    "grad of the weight": (0, lambda loss, x, w: torch.autograd.grad(loss, w)),
    "grad of its edge": (0, lambda loss, x, w: torch.autograd.grad(loss, get_gradient_edge(w))),
    "grad of the input": (0, lambda loss, x, w: torch.autograd.grad(loss, x)),
    "into the input": (0, lambda loss, x, w: loss.backward(inputs=[x])),
    "into the weight": (1, lambda loss, x, w: loss.backward(inputs=[w])),
    "create_graph": (0, lambda loss, x, w: loss.backward(create_graph=True)),
    "retain_graph": (2, lambda loss, x, w: [loss.backward(retain_graph=keeps) for keeps in (True, False)]),
    "in two": (0, lambda loss, x, w: [loss.backward(inputs=[each], retain_graph=each is x) for each in (x, w)]),
}


@pytest.mark.filterwarnings("ignore:Using backward")
@pytest.mark.parametrize("kind", PASSES)
def test_kinds_of_backward_pass(compare, device, kind):
    additions, backward = PASSES[kind]

    def run():
        layer, x, loss = layer_with_grad(device)
        before = layer.weight.grad
        return backward(loss, x, layer.weight), x.grad, layer.weight.grad, before

    assert compare(run) == additions


GRADS = {
    "transposed": lambda grad: grad.T.contiguous().T,
    "strided": lambda grad: grad.repeat(1, 2)[:, ::2],
    "unaligned": lambda grad: grad.flatten().repeat(2)[1 : 1 + grad.numel()].view_as(grad),
    "sparse": torch.Tensor.to_sparse,
    "tracked": torch.Tensor.requires_grad_,
    "cleared": lambda grad: None,
}


@pytest.mark.filterwarnings("ignore:grad and param do not obey")
@pytest.mark.parametrize("kind", GRADS)
def test_kinds_of_grad(compare, device, kind):
    def run():
        layer, _, loss = layer_with_grad(device)
        loss.backward(retain_graph=True)  # which leaves a plan for the usual kind
        layer.weight.grad = GRADS[kind](layer.weight.grad)
        loss.backward()
        return layer.weight.grad

    compare(run)


def test_a_graph_that_saved_the_grad_notices_the_write(compare, device):
    def run():
        layer, _, loss = layer_with_grad(device)
        penalty = (layer.weight * layer.weight.grad).sum()
        loss.backward()
        with pytest.raises(RuntimeError, match="modified by an inplace"):
            penalty.backward()

    assert compare(run) == 1


@pytest.mark.parametrize("recipe", ["delayed", Recipe(high_precision=("output",))])
@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
def test_the_fused_head(compare, device, recipe, reduction):
    def run():
        w, bias = (torch.randn(shape, device=device, requires_grad=True) for shape in [(50, 32), (50,)])
        state = fp8func.init_state(recipe, device=device)

        def loss_fn(x):
            ids, target = torch.randint(50, (2, len(x)), device=device)
            loss = fp8func.linear_cross_entropy(x + w[ids], w, target, state, bias=bias, reduction=reduction)[0].sum()
            (loss * 3).backward(retain_graph=True)
            return loss / 7

        return accumulate(loss_fn, [w, bias], device)

    assert compare(run) == 5


@pytest.fixture
def one_rank():
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    yield
    dist.destroy_process_group()


@pytest.mark.parametrize("option", [None, "gradient_as_bucket_view", "find_unused_parameters"])
def test_ddp(compare, one_rank, option):
    def run():
        model, seen = fp8func.convert(nn.Sequential(nn.Linear(32, 48), nn.Linear(48, 16))), []
        ddp = nn.parallel.DistributedDataParallel(model, **({option: True} if option else {}))

        def halve(_, bucket):  # as the mean with another rank's zeros would
            seen.append(bucket.buffer().clone())
            future = torch.futures.Future()
            future.set_result(bucket.buffer().div_(2))
            return future

        ddp.register_comm_hook(None, halve)
        for set_to_none in (False, True, False):
            for context in (ddp.no_sync, contextlib.nullcontext):
                with context():
                    ddp(torch.randn(16, 32)).square().sum().backward()
            seen.append(clone([parameter.grad for parameter in model.parameters()]))
            model.zero_grad(set_to_none)
        return seen

    assert compare(run) == 2 * 4

"""A fused norm may run the next block's first stage. The unfused model says what every result must be."""

import copy
import gc
import pickle
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import fp8func
from fp8func import Recipe
from tests.functional.layer import assert_within, clone
from tests.fusion.models import batch, build, pair, results, watching_calls

WIDTH = 32


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.q, self.k, self.v, self.out = (nn.Linear(WIDTH, WIDTH, False) for _ in range(4))

    def forward(self, x):
        return self.out(F.scaled_dot_product_attention(self.q(x), self.k(x), self.v(x)))


class MLP(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate, self.up, self.out = nn.Linear(WIDTH, 48), nn.Linear(WIDTH, 48), nn.Linear(48, WIDTH)

    def forward(self, x):
        return self.out(F.silu(self.gate(x)) * self.up(x))


class Residual(nn.Module):
    def __init__(self, block):
        super().__init__()
        self.norm, self.block = nn.RMSNorm(WIDTH), block
        nn.init.normal_(self.norm.weight, 1, 0.3)

    def forward(self, x):
        return x + self.block(self.norm(x))


blocks = pytest.mark.parametrize("block", [Attention, MLP])


def first_layer(model):
    return next(model.block.children())


def train(model, x):
    y = model(x)
    y.square().sum().backward()
    return y


def compare(model, run=train, device="cpu", recipe=None):
    """Checks `run(model, x)` and the gradients that it leaves. It gives how many stages a norm ran ahead."""
    x, outcomes, ahead = torch.randn(2, 8, WIDTH, device=device), [], []
    for each in pair(model.to(device), recipe, None):
        torch.manual_seed(1)
        with watching_calls(lambda call: ahead.append(call.keeps_normed)):
            result = run(each, given := x.clone().requires_grad_())
        grads = {name: p.grad for name, p in [("x", given), *each.named_parameters()] if p.grad is not None}
        outcomes.append(fp8func.tree.flatten((result, grads)))
    (expected, expected_spec), (actual, spec) = outcomes
    assert spec == expected_spec
    assert_within(actual, expected, 1e-4 if device == "cpu" else 0.03)
    return sum(ahead)


@pytest.mark.parametrize("reentrant", [None, False, True])
def test_llama(device, reentrant):
    converted, fused = pair(build("llama", use_cache=False).to(device))
    if reentrant is not None:
        fused.gradient_checkpointing_enable({"use_reentrant": reentrant})
    ahead = []
    with watching_calls(lambda call: ahead.append(call.keeps_normed)):
        loss, _, gradient = results(fused, batch(device=device))
    assert sum(ahead) == (8 if reentrant is False else 4)  # two norms in each of two layers, whenever grad is on
    assert_within((loss, gradient), results(converted, batch(device=device))[::2], 1e-4 if device == "cpu" else 0.03)


@blocks
@pytest.mark.parametrize(
    "recipe, ahead", [("delayed", 3), ("dynamic", 3), ("rowwise", 0), (Recipe(high_precision=("output",)), 0)]
)
def test_steps_of_training(device, block, recipe, ahead):
    def run(model, x):
        outputs = []
        for factor in (1, 1, 100):
            outputs.append(train(model, x * factor))
            fp8func.update_model(model)
        return outputs, fp8func.get_state(model)

    assert compare(Residual(block()), run, device, recipe) == ahead


class AlsoReads(Residual):
    def forward(self, x):
        h = self.norm(x)
        return h * x + self.block(h)


class Returns(Residual):
    def forward(self, x):
        h = self.norm(x)
        return h, self.block(h)


class Overwrites(Residual):
    def forward(self, x):
        h = self.norm(x)
        h *= 2
        return self.block(h)


@blocks
@pytest.mark.parametrize("parent", [AlsoReads, Overwrites])
def test_the_parent_uses_the_norm_s_output_too(device, block, parent):
    assert compare(parent(block()), device=device) == 1


@blocks
@pytest.mark.parametrize("used", [(0,), (1,), (0, 1)])
def test_either_result_may_be_unused(device, block, used):
    def run(model, x):
        outputs = model(x)
        sum((outputs[i] * torch.randn_like(x)).sum() for i in used).backward()
        return outputs

    assert compare(Returns(block()), run, device) == 1


@blocks
def test_the_norm_s_output_has_a_second_derivative(block):
    """No float8 layer lies between it and the input."""

    def run(model, x):
        (grad,) = torch.autograd.grad(model(x)[0].pow(3).sum(), x, create_graph=True)
        grad.square().sum().backward()

    compare(Returns(block()), run)


@blocks
@pytest.mark.parametrize("place", ["norm", "block", "first layer", "everywhere"])
@pytest.mark.parametrize("kind", ["forward_pre_hook", "forward_hook", "full_backward_hook"])
def test_module_hooks(block, place, kind):
    def run(model, x):
        seen = []

        def double(module, *values):
            changed = values[-1] if kind == "forward_hook" else values[0]
            seen.append(clone(changed))
            return fp8func.tree.map(lambda tensor: tensor * 2, changed)

        if place == "everywhere":
            register = getattr(nn.modules.module, f"register_module_{kind}")
        else:
            register = getattr(
                first_layer(model) if place == "first layer" else getattr(model, place), f"register_{kind}"
            )
        with register(double):
            return train(model, x), seen

    assert compare(Residual(block()), run) == 0


def watch(model, h):
    h.retain_grad()


def rescale_gradient(model, h):
    h.register_hook(lambda grad: grad * 3)


def write_to_the_output(model, h):
    h.add_(1)


def write_to_a_weight(model, h):
    with torch.no_grad():
        first_layer(model).weight.mul_(2)


def replace_a_weight(model, h):
    first_layer(model).weight = nn.Parameter(first_layer(model).weight.detach() * 2)


def hook_a_layer(model, h):
    first_layer(model).register_forward_hook(lambda module, args, y: y * 2)


@blocks
@pytest.mark.parametrize(
    "between", [watch, rescale_gradient, write_to_the_output, write_to_a_weight, replace_a_weight, hook_a_layer]
)
def test_the_children_are_called_by_hand(block, between):
    def run(model, x):
        h = model.norm(x)
        between(model, h)
        return train(model.block, h), h.grad if h.retains_grad else None

    compare(Residual(block()), run)


@blocks
def test_the_block_is_called_twice_on_the_norm_s_output(block):
    def run(model, x):
        h = model.norm(x)
        return train(lambda h: model.block(h).mul_(2) + model.block(h), h)

    compare(Residual(block()), run)


class CrossAttention(Attention):
    def forward(self, x, memory=None):
        memory = x if memory is None else memory
        return self.out(F.scaled_dot_product_attention(self.q(x), self.k(memory), self.v(memory)))


class Decoder(Residual):
    def forward(self, x, memory=None):
        return x + self.block(self.norm(x), memory)


def test_cross_attention_is_not_run_ahead():
    assert compare(Decoder(CrossAttention()), lambda model, x: train(lambda x: model(x, x.flip(0) * 2), x)) == 0


class Branches(Residual):
    skips = False

    def forward(self, x):
        h = self.norm(x)
        return h if self.skips else self.block(h)


@blocks
@pytest.mark.parametrize("skips", [False, True])
def test_a_parent_with_branches_runs_nothing_ahead(block, skips):
    def run(model, x):
        model.skips = skips
        return train(model, x)

    assert compare(Branches(block()), run) == 0


@blocks
@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("region", ["both", "norm", "block"])
def test_checkpointing(device, block, reentrant, region):
    def run(model, x):
        def checkpointed(module):
            return lambda x: checkpoint(module, x, use_reentrant=reentrant)

        norm, rest = (checkpointed(child) if name == region else child for name, child in model.named_children())
        return train(checkpointed(model) if region == "both" else lambda x: rest(norm(x)), x)

    assert compare(Residual(block()), run, device) or (reentrant and region == "norm")


@blocks
@pytest.mark.parametrize("frozen", ["x", "norm", "block", "first", "x norm", "x block", "norm block", "x norm first"])
def test_frozen_parts(device, block, frozen):
    def run(model, x):
        parts = {"x": x, "norm": model.norm, "block": model.block, "first": first_layer(model)}
        for name in frozen.split():
            parts[name].requires_grad_(False)
        y = train(model, x)
        fp8func.update_model(model)
        return y, fp8func.get_state(model)

    assert compare(Residual(block()), run, device) == (not frozen.startswith("x norm"))


REPLACEMENTS = {
    "the block": lambda model: setattr(model, "block", nn.Tanh()),
    "a layer": lambda model: setattr(model.block, next(iter(model.block._modules)), doubled(first_layer(model))),
    "the block's forward": lambda model: setattr(model.block, "forward", torch.tanh),
    "all, by revert": lambda model: fp8func.revert(model.block),
    "all, by to_inference": lambda model: fp8func.to_inference(model.block),
}


def doubled(layer):
    layer = copy.deepcopy(layer)
    layer.weight.data *= 2
    return layer


@blocks
@pytest.mark.parametrize("replaced", REPLACEMENTS)
def test_a_replaced_child(block, replaced):
    def run(model, x):
        REPLACEMENTS[replaced](model)
        return train(model, x)

    ahead = compare(Residual(block()), run)
    assert not (ahead and replaced.startswith("the block"))


@blocks
@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_runs_its_own_block(block, duplicate):
    def run(model, x):
        twin = duplicate(model)
        first_layer(twin).weight.data *= 2
        return train(twin, x), [parameter.grad for parameter in twin.parameters()]

    assert compare(Residual(block()), run) == 1


@blocks
@pytest.mark.parametrize("is_collected", [False, True])
def test_nothing_waits_for_the_garbage_collector(block, is_collected):
    model = pair(Residual(block()), filter_fn=None)[1]
    gc.disable()
    try:
        x = torch.randn(2, 8, WIDTH, requires_grad=True) * 2
        h = model.norm(x)
        held = [weakref.ref(t.untyped_storage()) for t in (x, h, *dict(h.fp8_handover.outputs).values())]
        if is_collected:
            model.block(h)
        del x, h
        assert not any(each() is not None for each in held)
    finally:
        gc.enable()

"""A norm and the block after it may run as one call. The unfused model says what every result must be."""

import copy
import functools
import gc
import pickle
import runpy
import weakref
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import fp8func
from fp8func import Recipe
from fp8func.nn.handover import Skipped
from tests.functional.layer import assert_within, clone
from tests.fusion.models import batch, build, pair, results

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


def watching_skips():
    return mock.patch.object(Skipped, "__init__", autospec=True, side_effect=Skipped.__init__)


def compare(model, run=train, device="cpu", recipe=None):
    """Checks `run(model, x)` and the gradients that it leaves. It gives how many norms were skipped."""
    x, outcomes = torch.randn(2, 8, WIDTH, device=device), []
    for each in pair(model.to(device), recipe, None):
        torch.manual_seed(1)
        with watching_skips() as skips:
            result = run(each, given := x.clone().requires_grad_())
        grads = {name: p.grad for name, p in [("x", given), *each.named_parameters()] if p.grad is not None}
        outcomes.append(fp8func.tree.flatten((result, grads)))
    (expected, expected_spec), (actual, spec) = outcomes
    assert spec == expected_spec
    assert_within(actual, expected, 1e-4 if device == "cpu" else 0.03)
    return skips.call_count


@pytest.mark.parametrize("reentrant", [None, False, True])
def test_llama(device, reentrant):
    converted, fused = pair(build("llama", use_cache=False).to(device))
    if reentrant is not None:
        fused.gradient_checkpointing_enable({"use_reentrant": reentrant})
    with watching_skips() as skips:
        loss, _, gradient = results(fused, batch(device=device))
    assert skips.call_count == (4 if reentrant is None else 8)  # two norms in each of two layers, in each pass
    assert_within((loss, gradient), results(converted, batch(device=device))[::2], 1e-4 if device == "cpu" else 0.03)


@blocks
@pytest.mark.parametrize("recipe", ["delayed", "dynamic", "rowwise", Recipe(high_precision=("output",))])
def test_steps_of_training(device, block, recipe):
    def run(model, x):
        outputs = []
        for factor in (1, 1, 100):
            outputs.append(train(model, x * factor))
            fp8func.update_model(model)
        return outputs, fp8func.get_state(model)

    assert compare(Residual(block()), run, device, recipe) == 3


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
    assert compare(parent(block()), device=device) == 0


@blocks
@pytest.mark.parametrize("used", [(0,), (1,), (0, 1)])
def test_either_result_may_be_unused(device, block, used):
    def run(model, x):
        outputs = model(x)
        sum((outputs[i] * torch.randn_like(x)).sum() for i in used).backward()
        return outputs

    assert compare(Returns(block()), run, device) == 0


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


def write_unseen(model, h):
    h.data.add_(1)


def write_to_a_weight(model, h):
    with torch.no_grad():
        first_layer(model).weight.mul_(2)


def replace_a_weight(model, h):
    first_layer(model).weight = nn.Parameter(first_layer(model).weight.detach() * 2)


def hook_a_layer(model, h):
    first_layer(model).register_forward_hook(lambda module, args, y: y * 2)


@blocks
@pytest.mark.parametrize(
    "between",
    [watch, rescale_gradient, write_to_the_output, write_unseen, write_to_a_weight, replace_a_weight, hook_a_layer],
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


def test_cross_attention_is_no_pair():
    assert compare(Decoder(CrossAttention()), lambda model, x: train(lambda x: model(x, x.flip(0) * 2), x)) == 0


class Branches(Residual):
    skips = False

    def forward(self, x):
        h = self.norm(x)
        return h if self.skips else self.block(h)


@blocks
@pytest.mark.parametrize("skips", [False, True])
def test_a_parent_with_branches_skips_nothing(block, skips):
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

    assert bool(compare(Residual(block()), run, device)) == (region == "both")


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

    assert compare(Residual(block()), run, device) == 1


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

    skipped = compare(Residual(block()), run)
    assert not (skipped and replaced.startswith("the block"))


@blocks
@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_runs_its_own_block(block, duplicate):
    def run(model, x):
        model(x)
        twin = duplicate(model)
        first_layer(twin).weight.data *= 2
        return train(twin, x), [parameter.grad for parameter in twin.parameters()]

    assert compare(Residual(block()), run) == 2


@blocks
def test_nothing_waits_for_the_garbage_collector(block):
    model = pair(Residual(block()), filter_fn=None)[1]
    gc.disable()
    try:
        x = torch.randn(2, 8, WIDTH, requires_grad=True) * 2
        held = [weakref.ref(tensor.untyped_storage()) for tensor in (x, model(x))]
        del x
        assert not any(each() is not None for each in held)
    finally:
        gc.enable()


class InTwoSteps(Residual):
    def forward(self, x):
        h = self.norm(x)
        h = self.block(x=h)
        return x + h


class WritesBetween(Residual):
    def forward(self, x):
        h = self.norm(x)
        first_layer(self).weight.data.mul_(2)
        return self.block(h)


class CallsTheNormAgain(Residual):
    def forward(self, x):
        return self.block(self.norm(x)) + self.norm(2 * x)


class HandsItselfOn(Residual):
    def forward(self, x):
        return self.block(self.norm(x)) + Residual.forward(self, 2 * x)


class ReadsLater(Residual):
    def forward(self, x):
        def later():
            return h

        h = self.norm(x)
        return self.block(h) + later()


class Loops(Residual):
    def forward(self, x):
        h = self.norm(x)
        return sum([self.block(h) for _ in range(2)])


class ChangesTheMode(Residual):
    def forward(self, x):
        h = self.norm(x)
        with torch.no_grad():
            h = self.block(h)
        return x * h


@blocks
@pytest.mark.parametrize(
    "parent", [InTwoSteps, WritesBetween, CallsTheNormAgain, HandsItselfOn, ReadsLater, Loops, ChangesTheMode]
)
def test_only_a_direct_hand_over_is_a_pair(block, parent):
    assert compare(parent(block())) == (parent is InTwoSteps)


class ReadsTheLayout(Attention):
    def forward(self, x):
        factor = torch.full((x.size(-1),), x.ndim * x.dim() / x.shape[0], dtype=x.dtype, device=x.device)
        x = self.q(x) * self.k(x) + self.v(x)
        return self.out(x) * factor + x


class ReadsTheValues(Attention):
    def forward(self, x):
        return self.out(self.q(x) * self.k(x) + self.v(x)) + x


class ReadsTheValuesOfLongInputs(Attention):
    def forward(self, x):
        y = self.out(self.q(x) * self.k(x) + self.v(x))
        return y + x if x.shape[1] > 5 else y


def project_again(module, y):
    return module.q(y) * module.q.weight.norm()


class LendsItsLayers(Attention):
    def forward(self, x):
        y = self.q(x) * self.k(x) + self.v(x)
        return self.out(y) + project_again(self, y)


def adds_the_input(forward):
    @functools.wraps(forward)
    def wrapper(self, x):
        assert isinstance(self, nn.Module) and type(self).forward is wrapper
        return forward(self, x) + x

    return wrapper


class ReadsTheValuesInADecorator(Attention):
    forward = adds_the_input(Attention.forward)


@pytest.mark.parametrize(
    "block", [ReadsTheLayout, LendsItsLayers, ReadsTheValues, ReadsTheValuesOfLongInputs, ReadsTheValuesInADecorator]
)
def test_a_block_may_read_the_layout_but_not_the_values(block):
    assert compare(Residual(block())) == (block in (ReadsTheLayout, LendsItsLayers))


class ConstrainsItsWeights(Attention):
    def constrain(self):
        self.q.weight.data.clamp_(-0.01, 0.01)

    def forward(self, x):
        self.constrain()
        return self.out(self.q(x) * self.k(x) + self.v(x))


class HasItsOwnCall(Attention):
    def __call__(self, x):
        return 2 * super().__call__(x)


@pytest.mark.parametrize("block", [ConstrainsItsWeights, HasItsOwnCall])
def test_a_block_s_other_methods_run_in_their_turn(block):
    assert compare(Residual(block())) == 0


def test_a_block_finds_itself_in_a_table():
    class LooksItselfUp(Attention):
        def forward(self, x):
            y = self.out(self.q(x) * self.k(x) + self.v(x))
            return y * factors.get(self, 1)

    def run(model, x):
        factors[model.block] = 3
        return train(model, x)

    factors = {}
    assert compare(Residual(LooksItselfUp()), run) == 1


class Decorated(Residual):
    @adds_the_input
    def forward(self, x):
        return self.block(self.norm(x))


@blocks
def test_a_parent_keeps_its_decorators(block):
    assert compare(Decorated(block())) == 1


@pytest.mark.parametrize("is_edited", [False, True])
def test_source_that_has_changed_since_the_import_is_not_trusted(tmp_path, is_edited):
    path = tmp_path / "model.py"
    text = "class Parent(Residual):\n    def forward(self, x):\n        h = self.norm(x)\n        return self.block(h)"
    path.write_text(text + " + h" * is_edited)
    parent = runpy.run_path(str(path), {"Residual": Residual})["Parent"]
    path.write_text(text)
    assert compare(parent(MLP())) == (not is_edited)

"""Plans serve both passes of ordinary training, and a new token count needs no new plan."""

import contextlib
import functools
from unittest import mock

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import fp8func
from fp8func import Recipe, tracing
from fp8func.ops.casts.producers import norm
from fp8func.runtime import general
from fp8func.stages.experts import Experts
from fp8func.stages.head import Head
from fp8func.stages.linear import Linear
from fp8func.stages.mlp import MLP
from fp8func.stages.stage import Stage
from tests.functional.layer import CLASSIC, MIXED, PRESETS, Calls
from tests.helpers import assert_identical, randn

RECIPES = {name: name for name in PRESETS} | {
    "classic": Recipe(input=CLASSIC, weight=CLASSIC, grad_output=CLASSIC),
    "mixed": MIXED,
    "exact output": Recipe(high_precision=("output",)),
    "exact gradients": Recipe(high_precision=("grad_input", "grad_weight")),
}
TOKENS = 37, 45  # alike in every way that a kernel's choice depends on


@contextlib.contextmanager
def only_existing_plans():
    """A stage's own code runs only to be traced, or where no plan serves."""
    passes = [(kind, "forward") for kind in (Linear, MLP, Experts, Head)] + [(Stage, "backward")]
    with contextlib.ExitStack() as stack:
        for owner, name in [*passes, (general, "gradients"), (tracing.plans, "Trace")]:
            stack.enter_context(mock.patch.object(owner, name, side_effect=AssertionError(f"{name} ran")))
        yield


def assert_planned(step):
    """`step(tokens)` must give the dispatched path's bits for a new count, by the plans of an earlier one."""
    first, second = TOKENS
    step(first)
    torch.manual_seed(1)
    with only_existing_plans():
        actual = step(second)
    torch.manual_seed(1)
    with Calls():
        assert_identical(actual, step(second))


def stepping(forward, parameters, device, dtype=torch.bfloat16, grad_input=True):
    def step(tokens):
        x = torch.randn(1, tokens, 64, device=device, dtype=dtype, requires_grad=grad_input)
        y = forward(x)
        return y, torch.autograd.grad(y, [t for t in (x, *parameters) if t.requires_grad], torch.randn_like(y))

    return step


def block(device, recipe=None, dtype=torch.bfloat16):
    """Each kind of dense stage, with biases and without."""
    mlp = fp8func.SwiGLUMLP(nn.Linear(64, 256, False), nn.Linear(128, 64), nn.RMSNorm(64))
    model = nn.Sequential(nn.Linear(64, 64), mlp, fp8func.RMSNormLinear(nn.RMSNorm(64), nn.Linear(64, 48, False)))
    return fp8func.convert(model.to(device, dtype), recipe)


@pytest.mark.parametrize("recipe", RECIPES)
def test_every_recipe(device, recipe):
    model = block(device, RECIPES[recipe])
    assert_planned(stepping(model, list(model.parameters()), device))


@pytest.mark.parametrize("recipe", ["delayed", "rowwise"])
def test_autocast(device, recipe, monkeypatch):
    # The dispatched path has no kernel for the norm's backward pass, and float32 would show the order of its sums.
    monkeypatch.setattr(norm, "gradients_by_kernel", lambda _, source: norm.gradients_by_formula(source))
    model = block(device, recipe, torch.float32)
    assert_planned(
        stepping(torch.autocast(device, torch.bfloat16)(model), [*model.parameters()], device, torch.float32)
    )


@pytest.mark.parametrize("recipe", ["delayed", "blockwise"])
@pytest.mark.parametrize("how", ["requires_grad", "to_inference", "before the first that trains"])
def test_frozen_layers(device, recipe, how):
    model = block(device, recipe).requires_grad_(False)
    if how == "to_inference":
        fp8func.to_inference(model)
    model[2].norm.requires_grad_()
    assert_planned(stepping(model, list(model.parameters()), device, grad_input=how != "before the first that trains"))


def offloaded(forward, x):
    with torch.autograd.graph.saved_tensors_hooks(lambda t: t.detach().to("cpu", copy=True), lambda t: t.to(x.device)):
        return forward(x)


checkpointed = functools.partial(checkpoint, use_reentrant=False)
SAVING = {"plain": lambda forward, x: forward(x), "offloaded": offloaded, "checkpointed": checkpointed}


def weights(device, *shapes):
    return [nn.Parameter(randn(*shape, device=device) / 8) for shape in shapes]


def modules(device, recipe):
    model = block(device, recipe)
    return model, list(model.parameters())


def shared_input(device, recipe):
    ws, states = weights(device, (64, 64), (32, 64), (32, 64)), (fp8func.init_state(recipe, device=device),) * 3
    return lambda x: torch.cat(fp8func.linear(x, ws, states)[0], -1), ws


def cast_once(device, recipe):
    (w,), state = weights(device, (64, 64)), fp8func.init_state(recipe, device=device)

    def forward(x):
        cast = fp8func.quantize_weight(w, state)[0]
        return fp8func.linear(fp8func.linear(x, cast, state)[0], cast, state)[0]

    return forward, [w]


def experts(device, recipe):
    ws, states = weights(device, (4, 64, 64), (4, 64, 32)), (fp8func.init_state(recipe, device=device),) * 2

    def forward(x):
        shares, index = x[..., :4].softmax(-1).topk(2)
        return fp8func.swiglu_experts(x, index, shares, *ws, states)[0]

    return forward, ws


def grouped(device, recipe):
    (w, bias), state = weights(device, (3, 48, 64), (3, 48)), fp8func.init_state(recipe, device=device)
    offsets = torch.tensor([5, 5, 30], device=device)
    return lambda x: fp8func.grouped_linear(x[0], w, offsets, state, bias=bias)[0], [w, bias]


def head(device, recipe, reduction="mean"):
    (w, bias), state = weights(device, (80, 64), (80,)), fp8func.init_state(recipe, device=device)
    options = {"bias": bias, "reduction": reduction}
    return lambda x: fp8func.linear_cross_entropy(x, w, x.argmax(-1), state, **options)[0], [w, bias]


def head_by_token(device, recipe):
    return head(device, recipe, "none")


stages = pytest.mark.parametrize("build", [modules, shared_input, cast_once, experts, grouped, head, head_by_token])


@stages
@pytest.mark.parametrize("recipe", ["delayed", "rowwise"])
@pytest.mark.parametrize("saving", SAVING)
def test_every_stage(device, build, recipe, saving):
    forward, parameters = build(device, recipe)
    assert_planned(stepping(functools.partial(SAVING[saving], forward), parameters, device))


@stages
@pytest.mark.parametrize("recipe", ["delayed", "blockwise"])
@pytest.mark.parametrize("dispatched", [0, 1], ids=["first run", "recomputation"])
def test_a_checkpoint_s_two_runs_may_take_different_routes(device, build, recipe, dispatched):
    forward, parameters = build(device, recipe)

    def contexts():
        return [Calls() if i == dispatched else contextlib.nullcontext() for i in range(2)]

    results = []
    for run in (forward, functools.partial(checkpointed, forward, context_fn=contexts)):
        torch.manual_seed(1)
        results.append(stepping(run, parameters, device)(TOKENS[0]))
    assert_identical(*results)


@stages
def test_the_number_of_plans_does_not_grow_with_the_token_counts(build):
    step, counts = stepping(*build("cpu", "delayed"), "cpu"), []
    for tokens in [(1, 2, 16, 31, 32, 128, 129, 256), (3, 17, 48, 64, 100, 127, 300, 384)]:
        for each in tokens:
            step(each)
        counts.append(sum(map(len, tracing.plans.cache.values())))
    assert counts[0] == counts[1]


@pytest.mark.parametrize("vector", ["target", "gain"])
def test_a_vector_may_be_overwritten_once_a_hook_has_copied_it(device, vector):
    """As a loader does that fills one buffer with each microbatch's targets. torch's own operators allow it."""
    x, w = weights(device, (16, 64), (80, 64))
    target, gain = torch.randint(80, (16,), device=device), randn(64, device=device)
    state = fp8func.init_state(device=device)

    def forward(x):
        if vector == "gain":
            return fp8func.rms_norm_linear(x, gain, w, state)[0].sum()
        return fp8func.linear_cross_entropy(x, w, target, state, reduction="none")[0].sum()

    expected, loss = torch.autograd.grad(forward(x), (x, w)), offloaded(forward, x)
    target.zero_()
    gain.mul_(2)
    assert_identical(torch.autograd.grad(loss, (x, w)), expected)

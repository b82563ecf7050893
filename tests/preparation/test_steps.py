"""A prepared model ends its own steps. The reference is the same model with `update_model` called by hand."""

import copy
import gc
import itertools
import pickle
import weakref
from unittest import mock

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import fp8func
from fp8func.diagnostics import describe, metrics
from fp8func.nn import steps
from tests.helpers import assert_identical

# Under this recipe any change of a scale changes the results' bits.
SENSITIVE = fp8func.Recipe(**dict.fromkeys(("input", "weight", "grad_output"), fp8func.Delayed(power_of_two=False)))


class Block(nn.Module):
    reentrant = None  # whether its checkpoint is; None without one

    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(16, 32), nn.Linear(32, 16)

    def branch(self, x):
        return self.down(self.up(x).tanh())

    def forward(self, x):
        return x + (
            self.branch(x) if self.reentrant is None else checkpoint(self.branch, x, use_reentrant=self.reentrant)
        )


def plain(device="cpu", reentrant=None):
    torch.manual_seed(0)
    model = nn.Sequential(nn.LayerNorm(16), Block(), Block(), nn.Linear(16, 2)).to(device)
    model[1].reentrant = model[2].reentrant = reentrant
    return model


def prepared(*args, **options):
    return fp8func.prepare(plain(*args, **options), SENSITIVE, min_width=16)


def converted(*args, **options):
    return fp8func.convert(plain(*args, **options), SENSITIVE, filter_fn=lambda _, name: name != "3")


def loss_of(model, seed):
    x = torch.randn(8, 16, generator=torch.Generator().manual_seed(seed))
    return model(x.to(next(model.parameters()).device)).square().mean() * (1 + seed)


def train(model, count=4, micro=3, by_hand=(), style="usual", call=None):
    """The losses, the weights and the state. After the steps in `by_hand`, it calls `update_model`."""
    optimizer, losses, call = torch.optim.AdamW(model.parameters(), 0.01, fused=True), [], call or model
    for step in range(count):
        seeds = range(step * micro, (step + 1) * micro)
        pending = (loss_of(call, seed) for seed in seeds)
        for i, loss in enumerate(list(pending) if style == "forwards first" else pending):
            if style == "late zero_grad" and not i:
                optimizer.zero_grad()
            if style == "evaluation":
                with torch.no_grad():
                    loss_of(call, 99)
            loss.backward()
            losses.append(loss.detach())
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        if step in by_hand:
            fp8func.update_model(model)
        if style != "late zero_grad":
            optimizer.zero_grad(set_to_none=style != "zeros")
    return losses, [each.detach() for each in model.parameters()], fp8func.get_state(model)


@pytest.fixture
def updates():
    """Counts the steps that end by themselves."""
    with mock.patch.object(steps, "update_model", wraps=steps.update_model) as counter:
        yield counter


STYLES = ("usual", "zeros", "late zero_grad", "forwards first", "evaluation")
QUICK = [("usual", None, 1), *zip(STYLES, (True, None, None, False, False), [3] * 5, strict=True)]
MATRIX = itertools.product(STYLES, (None, False, True), (1, 3))


@pytest.mark.parametrize(
    ("style", "reentrant", "micro"),
    [*QUICK, *(pytest.param(*case, marks=pytest.mark.slow) for case in MATRIX if case not in QUICK)],
)
def test_each_step_but_the_first_ends_with_its_last_backward_pass(device, style, reentrant, micro):
    expected = train(converted(device, reentrant), micro=micro, style=style, by_hand=(1, 2, 3))
    assert_identical(train(prepared(device, reentrant), micro=micro, style=style), expected)


@pytest.mark.parametrize(("whole", "reentrant"), [(True, None), (False, False)])
def test_compiled(device, whole, reentrant, updates):
    def run(model, **options):
        settings = {"fullgraph": True, "backend": "aot_eager" if device == "cpu" else "inductor"}
        for block in () if whole else model[1:3]:
            block.compile(**settings)
        call = torch.compile(model, **settings) if whole else model
        call.parameters = model.parameters
        loss_of(call, 0)
        with torch.compiler.set_stance("fail_on_recompile"):
            return train(model, call=call, **options)

    actual = run(prepared(device, reentrant))
    assert updates.call_count == 3
    assert_identical(actual, run(fp8func.fuse(converted(device, reentrant)), by_hand=(1, 2, 3)))


def test_it_stands_aside_while_the_user_ends_steps(updates):
    model = prepared()
    assert_identical(train(model, by_hand=range(4)), train(converted(), by_hand=range(4)))
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    with fp8func.update_after_step(model, optimizer):
        for seed in range(80):
            loss_of(model, 0).backward()
            if seed % 40 == 39:
                assert metrics(model)["predictions"] == 12
                optimizer.step()
                optimizer.zero_grad()
    for _ in range(20):
        loss_of(model, 0).backward()
        fp8func.set_state(model, fp8func.update_state(fp8func.get_state(model)))
        model.zero_grad()
    assert updates.call_count == 0
    train(model, count=20, micro=1)  # the user has stopped
    assert updates.call_count == 5


def test_a_short_step_does_not_make_the_next_end_early(updates):
    model, ended = prepared(), []
    for length in (3, 3, 1, 3, 3):
        for seed in range(length):
            before = updates.call_count
            loss_of(model, seed).backward()
            ended.append(updates.call_count - before)
        model.zero_grad()
    assert ended == [0, 0, 0, 0, 0, 1, 0, 0, 0, 1, 0, 0, 1]


def test_where_gradients_show_no_steps_every_31st_pass_ends_one(updates):
    model = prepared()
    for _ in range(65):
        torch.autograd.grad(loss_of(model, 0), list(model.parameters()))
    assert updates.call_count == 2 and fp8func.get_state(model)["1.up"].input.amax_history[1:].count_nonzero() == 2


def test_a_backward_pass_that_fails_does_not_stop_it(updates):
    def fail(_):
        raise torch.OutOfMemoryError

    model = prepared()
    with model[0].weight.register_hook(fail), pytest.raises(torch.OutOfMemoryError):
        loss_of(model, 0).backward()
    train(model)
    assert updates.call_count == 3


@pytest.mark.parametrize(
    "change",
    [
        copy.deepcopy,
        lambda model: pickle.loads(pickle.dumps(model)),
        lambda model: fp8func.prepare(model, min_width=16),
        lambda model: fp8func.prepare(nn.Sequential(model), min_width=16)[0],
        lambda model: model.to("meta").to_empty(device="cpu"),
    ],
    ids=["copied", "pickled", "twice", "inside another", "moved"],
)
def test_it_goes_on_after(change):
    model = prepared()
    model = change(model)
    model.load_state_dict(plain().state_dict())
    assert_identical(train(model), train(converted(), by_hand=(1, 2, 3)))


def test_a_copy_of_a_block_leaves_the_model_behind_and_a_dropped_model_is_freed():
    model = prepared()
    train(model)
    assert len(pickle.dumps(model[1])) < len(pickle.dumps(model)) * 0.6
    weight = weakref.ref(model[1].up.weight)
    del model
    gc.collect()
    assert weight() is None


def test_diagnostics_know_of_it():
    model = prepared()
    train(model, count=1)
    assert "update_model" not in str(describe(model))
    train(model, count=1)
    with pytest.raises(ValueError, match=r"has ended the step.*update_after_step"):
        metrics(model)


def test_nothing_global_changes():
    from torch.optim import optimizer

    with mock.patch.dict(optimizer._global_optimizer_post_hooks, clear=True):  # another test's `reuse_weights` adds one
        train(prepared(), count=2)
        assert not (optimizer._global_optimizer_pre_hooks or optimizer._global_optimizer_post_hooks)
    assert not nn.modules.module._has_any_global_hook()

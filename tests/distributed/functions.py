"""`gather_weight`. The reference is `linear` on whole weights, with gradients averaged by hand."""

import contextlib

import pytest
import torch
import torch.distributed as dist

import fp8func
from fp8func import Recipe, Static
from fp8func.distributed import gather_weight
from tests.distributed.common import WIDTH, Collectives, batch, loss_of, mesh_of
from tests.distributed.launch import case
from tests.helpers import assert_identical


def mine(tensor):
    return tensor.chunk(dist.get_world_size())[dist.get_rank()].clone()


def mean_over_ranks(tensor):
    dist.all_reduce(tensor)
    return tensor / dist.get_world_size()


def stepper(group, sharded):
    def loss_fn(params, states, x):
        new = []
        for w, state in zip(params, states, strict=True):
            if sharded:
                w, state = gather_weight(w, state, group=group)
            x, state = fp8func.linear(x, w, state)
            new.append(state)
        return loss_of(x), new

    def step(params, states, x):
        (loss, states), grads = fp8func.value_and_grad(loss_fn)(params, states, x)
        return loss, fp8func.update_state(states, group=group), grads

    return step


def assert_matches_whole_weights(device, recipe, step, requires_grad=False):
    weights = [torch.randn(shape, device=device) / 8 for shape in ((36, WIDTH), (WIDTH, 36))]
    states = [fp8func.init_state(recipe, device=device) for _ in weights]
    for index in range(3):
        x = batch(device, index)
        actual = step([mine(w).requires_grad_(requires_grad) for w in weights], states, x)
        loss, states, grads = stepper(dist.group.WORLD, False)(weights, states, x)
        grads = [mean_over_ranks(grad) for grad in grads]
        assert_identical(actual[1:], (states, [mine(grad) for grad in grads]))
        torch.testing.assert_close(actual[0], loss, rtol=1e-6, atol=0)  # Inductor sums the loss in its own order
        weights = [w - grad / 8 for w, grad in zip(weights, grads, strict=True)]


@case(
    1, 2,
    delayed={"recipe": Recipe()}, dynamic={"recipe": Recipe.dynamic()},
    static={"recipe": Recipe(weight=Static(amax=0.3))}, rowwise={"recipe": Recipe.rowwise(), "told": True},
    high_precision={"recipe": Recipe(high_precision=("grad_input",)), "told": True},
)  # fmt: skip
def gather_weight_eager(device, recipe, told=False):
    with pytest.warns(UserWarning, match="in high precision") if told else contextlib.nullcontext():
        assert_matches_whole_weights(device, recipe, stepper(mesh_of(device), True))


@case(1, 2)
def gather_weight_compiled(device):
    step = torch.compile(stepper(dist.group.WORLD, True), fullgraph=True, backend="aot_eager")
    assert_matches_whole_weights(device, Recipe(), step)


@case(slow=(2,), inductor={"backend": "inductor"}, parameters={"backend": "aot_eager", "requires_grad": True})
def gather_weight_compiled_more(device, backend, **options):
    step = torch.compile(stepper(mesh_of(device), True), fullgraph=True, backend=backend)
    assert_matches_whole_weights(device, Recipe(), step, **options)


@case(1, 2)
def gather_weight_sends_bytes_and_works_under_func_grad(device):
    w, x, state = torch.randn(WIDTH, WIDTH, device=device), batch(device, 0), fp8func.init_state(device=device)
    rows = mine(w)
    with Collectives() as seen:
        gather_weight(rows, state, group=dist.group.WORLD)
    assert (seen.all_gather, seen.all_reduce) == ([rows.numel()], [8])

    def loss(w):
        return loss_of(fp8func.linear(x, w, state)[0])

    actual = torch.func.grad(lambda rows: loss(gather_weight(rows, state, group=dist.group.WORLD)[0]))(rows)
    assert_identical(actual, mine(mean_over_ranks(torch.func.grad(loss)(w))))
    with pytest.raises(TypeError, match="ProcessGroup"):
        gather_weight(rows, state, group=None)

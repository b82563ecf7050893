"""The step's one all-reduce. The reference is `merge_state` over all ranks' states, updated with no group."""

import pytest
import torch
import torch.distributed as dist

import fp8func
from fp8func import Delayed, Recipe
from tests.distributed.common import (
    WIDTH,
    Collectives,
    assert_same_on_all_ranks,
    batch,
    build,
    from_all_ranks,
    loss_of,
    mesh_of,
    shard,
    silence,
)
from tests.distributed.launch import case
from tests.helpers import assert_identical

RECIPES = (Recipe(), Recipe(input=Delayed(history_len=3, margin=0, power_of_two=False)), Recipe.dynamic())


def recorded(device, states, step):
    """Layer 1 is idle on all ranks but the last."""

    def loss_fn(w, states):
        x, states = batch(device, step), list(states)
        for i in range(len(states)):
            if i != 1 or dist.get_rank() == dist.get_world_size() - 1:
                x, states[i] = fp8func.linear(x, w, states[i])
        return loss_of(x), states

    return fp8func.value_and_grad(loss_fn)(torch.randn(WIDTH, WIDTH, device=device), states)[0][1]


def expected_after(states, device):
    merged = fp8func.merge_state(*from_all_ranks(states))
    return fp8func.update_state(fp8func.tree.map(lambda leaf: leaf.to(device), merged))


@case(1, 2, 4)
def one_all_reduce_for_all_layers(device):
    states = [fp8func.init_state(recipe, device=device) for recipe in RECIPES]
    for step, group in enumerate((dist.group.WORLD, mesh_of(device), mesh_of(device, "dp", "tp"))):
        with silence():
            states = recorded(device, states, step)
            fp8func.update_state(states)
        expected = expected_after(states, device)
        with Collectives() as seen:
            states = fp8func.update_state(states, group=group)
        assert (seen.all_reduce, seen.all_gather, seen.other) == ([6 * 4], [], [])
        assert_identical(states, expected)
    assert states[1].input.initialized


@case(1, 2)
def nothing_to_reduce(device):
    with silence():
        fp8func.update_state(fp8func.init_state("dynamic", device=device), group=dist.group.WORLD)
        fp8func.update_model(build(device, "rowwise"), group=dist.group.WORLD)


@case(1, slow=(2,))
def update_state_under_inductor(device):
    update = torch.compile(lambda states: fp8func.update_state(states, group=dist.group.WORLD), fullgraph=True)
    states = [fp8func.init_state(RECIPES[1], device=device) for _ in range(2)]
    for step in range(3):
        states = recorded(device, states, step)
        expected, states = expected_after(states, device), update(states)
        assert_identical(states, expected)


@case(1, slow=(2,), plain={"gather": None}, precompute={"gather": "precompute"})
def update_model_compiles(device, gather):
    mesh = mesh_of(device)
    models = [build(device, hidden=(37,)) for _ in range(2)]
    models = [shard(model, mesh, gather) for model in models] if gather else models
    compiled = torch.compile(fp8func.update_model, fullgraph=True, backend="aot_eager")
    for step in range(3):
        losses = [loss_of(model(batch(device, step))) for model in models]
        for loss, model, update in zip(losses, models, (fp8func.update_model, compiled), strict=True):
            loss.backward()
            model.zero_grad()  # torch 2.11 cannot trace a wrapped shard that has a gradient
            update(model, group=mesh)
        assert_identical(*losses)
        assert_identical(*map(fp8func.get_state, models))
        if gather:
            assert_identical(*(model[0].up.fp8_gather.agreed for model in models))
    assert_same_on_all_ranks(fp8func.get_state(models[1]))


@case(2)
def update_model_with_a_layer_idle_on_one_rank(device):
    model = build(device)
    loss_of(model[: 1 + dist.get_rank()](batch(device, 0))).backward()
    expected = expected_after(fp8func.get_state(model), device)
    with Collectives() as seen:
        fp8func.update_model(model, group=dist.group.WORLD)
    assert seen.all_reduce == [4 * 3 * 4]
    assert_identical(fp8func.get_state(model), expected)


@case(4)
def pipeline_stages_talk_only_to_their_own_group(device):
    """The stages differ in their layers and in their number of steps, so any wider collective would hang."""
    mesh = mesh_of(device, "stage", "dp")
    stage = mesh["stage"].get_local_rank()
    model = shard(build(device, hidden=(64,) * (1 + stage)), mesh["dp"], "precompute")
    for step in range(1 + stage):
        loss_of(model(batch(device, step))).backward()
        fp8func.update_model(model, group=mesh["dp"])
    states = from_all_ranks(fp8func.get_state(model))
    assert_identical(states[0::2], states[1::2])


@case(1, 2)
def a_wrong_group_is_named(device):
    with pytest.raises(TypeError, match="ProcessGroup"):
        fp8func.update_state(fp8func.init_state(device=device), group="world")

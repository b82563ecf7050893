"""A float8 gather survives or warns, and `describe` tells which."""

import warnings

import pytest
import torch
from torch import nn

import fp8func
from fp8func.distributed import float8_all_gather
from tests.distributed.common import WIDTH, batch, build, mesh_of, shard, train
from tests.distributed.launch import case
from tests.helpers import assert_identical


def gathers(model):
    return {row["name"]: (row["gather"], row["note"]) for row in fp8func.diagnostics.describe(model).rows}


@case(2)
def a_lost_gather_warns(device):
    def rebuilt():
        model = float8_all_gather(build(device, hidden=(64,)), precompute=True)
        model[0].up.weight = nn.Parameter(model[0].up.weight.detach() + 0)
        return model

    mesh, model = mesh_of(device), rebuilt()
    with pytest.warns(UserWarning, match="lost its float8 gather"):
        result = train(shard(model, mesh), device, mesh, range(2))
    found = gathers(model)
    assert [found[name][0] for name in ("0.up", "0.down")] == ["high precision", "float8"]
    assert "replaced after float8_all_gather" in found["0.up"][1]
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*lost its float8 gather")
        model = shard(rebuilt(), mesh, "precompute")  # a second call restores it
        assert_identical(train(model, device, mesh, range(2)), result)
    assert {gather for gather, _ in gathers(model).values()} == {"float8"}


@case(2)
def describe_shows_each_gather(device):
    model = nn.Sequential(*[nn.Linear(WIDTH, WIDTH, device=device) for _ in range(5)])
    for layer, recipe in zip(model, ("delayed", "rowwise", "delayed", "delayed"), strict=False):
        fp8func.convert(layer, recipe)
    fp8func.to_inference(model[3])
    assert "gather" not in repr(fp8func.diagnostics.describe(model))
    with pytest.warns(UserWarning, match="in high precision"):
        float8_all_gather(model[:2])
    found = list(gathers(shard(model, mesh_of(device))).values())
    assert [gather for gather, _ in found] == ["float8", "high precision", "high precision", "float8", "high precision"]
    assert "gathered in high precision: " in found[1][1] and "call float8_all_gather" in found[2][1]
    assert "gather" in repr(fp8func.diagnostics.describe(model)).splitlines()[0]


@case(slow=(2,))
def a_lost_gather_warns_when_compiled(device):
    model = float8_all_gather(build(device, hidden=(64,)))
    model[0].up.weight = nn.Parameter(model[0].up.weight.detach() + 0)
    model[0].forward = torch.compile(model[0].forward, backend="aot_eager", fullgraph=True)
    with pytest.warns(UserWarning, match="lost its float8 gather"):
        shard(model, mesh_of(device))(batch(device, 0))


@case(2)
def a_layer_that_was_left_out_gets_its_gather_from_a_second_call(device):
    """Its checkpoint then holds no wrapper, and loading one drops the scale that was precomputed for other weights."""
    mesh, model = mesh_of(device), build(device, "rowwise", (64,))
    with pytest.warns(UserWarning, match="in high precision"):
        float8_all_gather(model)
    shard(fp8func.convert(model, "dynamic"), mesh, "precompute")
    fp8func.update_model(model, group=mesh)
    reference = shard(build(device, "dynamic", (64,)), mesh)
    with torch.no_grad():
        reference[0].up.weight.mul_(100)
    assert not any("Sharded" in repr(tensor) for tensor in model.state_dict().values())
    model.load_state_dict(reference.state_dict())
    assert_identical(model(batch(device, 0)), reference(batch(device, 0)))

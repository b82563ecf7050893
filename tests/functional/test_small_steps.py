"""A small update of a wider copy of a bfloat16 checkpoint must not become a large one in float8."""

import ast
import copy
import pickle

import pytest
import torch

import fp8func
from fp8func import Recipe, Static
from fp8func.distributed.fsdp import Gather
from tests import oracles
from tests.functional.layer import CLASSIC, PRESETS
from tests.helpers import assert_identical

RECIPES = {name: getattr(Recipe, name)() for name in PRESETS}
RECIPES |= {"classic": Recipe(weight=CLASSIC), "static": Recipe(weight=Static(amax=0.109375))}


def as_cast(w, recipe):
    """The values that the output GEMM multiplies by."""
    cast = fp8func.quantize_weight(w, fp8func.init_state(recipe, device=w.device))[0].rows
    return fp8func.scaling.dequantize(cast.data, cast.scale, recipe.rules[1].block)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.float64], ids=str)
@pytest.mark.parametrize("recipe", RECIPES)
def test_the_cast_moves_by_no_more_than_the_step(device, recipe, dtype):
    w = (0.02 * torch.randn(1024, 1024)).bfloat16().to(device, torch.float64)
    direction = torch.randn_like(w).sign()
    before = as_cast(w.to(dtype), RECIPES[recipe])
    for step in (1e-6, 3e-6, 1e-5, 3e-5, 1e-4):
        moved = (as_cast((w + step * direction).to(dtype), RECIPES[recipe]) - before) * direction
        assert moved.mean() / step < 1.5
    assert moved.mean() / step > 0.5  # a step that bfloat16 can show does arrive


@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("recipe", RECIPES)
def test_every_path_sees_the_bfloat16_weight(device, recipe, autocast):
    layer = fp8func.Linear(128, 128, False, device, recipe=RECIPES[recipe])
    x, g = torch.randn(2, 128, 128, device=device)
    state = fp8func.init_state(RECIPES[recipe], device=device)

    def results(forward):
        with torch.autocast(device, torch.bfloat16, autocast):
            y = forward(x.requires_grad_())
        return y, torch.autograd.grad(y, x, g.to(y.dtype))

    w = layer.weight
    expected = results(lambda x: fp8func.linear(x, w.bfloat16().float(), state)[0])
    paths = [
        lambda x: fp8func.linear(x, w, state)[0],
        lambda x: fp8func.linear(x, *fp8func.quantize_weight(w, state))[0],
        layer,
        torch.compile(layer, fullgraph=True, backend="aot_eager"),
    ]
    assert_identical([results(path) for path in paths], [expected] * len(paths))


@pytest.mark.parametrize("recipe", PRESETS)
def test_the_largest_values_stay_finite_and_infinite_ones_do_not(device, recipe):
    w = torch.randn(128, 128) * 1e37
    w[0, :3] = torch.tensor([torch.finfo().max, -torch.finfo().max, torch.inf])
    cast = fp8func.quantize_weight(w.to(device), fp8func.init_state(recipe, device=device))[0].rows
    data = oracles.quantize(w.numpy(), RECIPES[recipe].weight, "weight")[0].astype("float32")
    assert_identical(cast.data.float().cpu(), torch.from_numpy(data))
    assert cast.data.float().isnan().sum() == 1


def test_a_pickled_recipe_takes_this_releases_rules():
    old = Recipe()
    vars(old).update(rules=(), key="")
    assert pickle.loads(pickle.dumps(old)).key == Recipe().key


def test_pickles_of_earlier_releases():
    x, w = torch.randn(2, 16, 16)
    cast, state = fp8func.quantize_weight(w, fp8func.init_state())
    old = object.__new__(type(cast))
    vars(old).update(zip(("data", "scale", "data_t", "scale_t"), (*cast.rows, *cast.columns), strict=True))
    vars(old).update(source=w, amax=None, recipe=cast.recipe)
    assert torch.equal(fp8func.linear(x, copy.deepcopy(old), state)[0], fp8func.linear(x, w, state)[0])
    rules, *options = ast.literal_eval(Recipe().key)
    gather = Gather(repr((tuple(rule[:7] for rule in rules), *options)), False)
    assert pickle.loads(pickle.dumps(gather)).key == Recipe().key

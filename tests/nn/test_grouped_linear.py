"""`GroupedLinear`. The function's own tests are in tests/functional/test_experts.py."""

import copy
import pickle

import pytest
import torch
from torch import nn

import fp8func
from fp8func import GroupedLinear
from tests.functional.test_experts import differentiate, looped_linear
from tests.helpers import assert_identical, error

ENDS = [5, 5, 21]


def inputs(device="cpu"):
    return torch.randn(24, 32, device=device), torch.tensor(ENDS, device=device), torch.randn(24, 48, device=device)


def gradients(layer, x, offsets, g):
    x = x.detach().requires_grad_()
    y = layer(x, offsets)
    y.backward(g)
    return y.detach(), x.grad, layer.weight.grad, layer.bias.grad


@pytest.mark.parametrize("recipe", ["delayed", "rowwise"])
def test_it_is_the_function_and_near_a_loop_over_linear_layers(device, recipe):
    layer, (x, offsets, g) = GroupedLinear(3, 32, 48, device=device, recipe=recipe), inputs(device)
    state, leaves = fp8func.init_state(recipe, device=device), (x, layer.weight, layer.bias)
    same = differentiate(lambda x, w, bias: fp8func.grouped_linear(x, w, offsets, state, bias=bias)[0], g, *leaves)
    exact = differentiate(lambda *wide: looped_linear(*wide, ENDS), g, *[leaf.double() for leaf in leaves])
    for ours, function, loop in zip(gradients(layer, x, offsets, g), same, exact, strict=True):
        assert error(ours, function) < 1e-3
        assert error(ours, loop) < 0.1


def test_its_state_learns_and_is_saved():
    layer, (x, offsets, g) = GroupedLinear(3, 32, 48), inputs()
    gradients(layer, x, offsets, g)
    fp8func.update_model(layer)
    state = fp8func.get_state(layer)[""]
    for operand, tensor in ((state.input, x[:21]), (state.weight, layer.weight), (state.grad_output, g[:21])):
        assert operand.amax_history[1].item() == pytest.approx(tensor.abs().max().item(), rel=0.01)
    loaded = GroupedLinear(3, 32, 48)
    loaded.load_state_dict(layer.state_dict())
    for other in (loaded, pickle.loads(pickle.dumps(layer))):
        assert_identical((other(x, offsets), fp8func.get_state(other)), (layer(x, offsets), {"": state}))


def test_each_group_starts_as_a_linear_layer_does():
    layer, plain = GroupedLinear(4, 64, 256), nn.Linear(64, 1024)
    for ours, theirs in zip(layer.parameters(), plain.parameters(), strict=True):
        assert ours.std().item() == pytest.approx(theirs.std().item(), rel=0.06)
    assert list(dict(GroupedLinear(4, 64, 256, bias=False).named_parameters())) == ["weight"]


def test_it_compiles():
    layer, given = GroupedLinear(3, 32, 48), inputs()
    twin = copy.deepcopy(layer)
    twin.compile(backend="aot_eager", fullgraph=True)
    assert_identical(gradients(twin, *given), gradients(layer, *given))


class Experts(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = GroupedLinear(3, 32, 48), GroupedLinear(3, 48, 32)

    def forward(self, x, offsets):
        return self.down(self.up(x, offsets).relu(), offsets)


@pytest.mark.filterwarnings("error:fp8func.convert")
def test_the_functions_of_models_know_it():
    model, (x, offsets, _) = Experts(), inputs()
    fp8func.convert(model, "dynamic")
    before = model(x, offsets)
    assert_identical(fp8func.prepare(model, min_width=0)(x, offsets), before)
    rows = fp8func.diagnostics.describe(model).rows
    assert [(row["name"], row["recipe"], row["float8"], row["weights"]) for row in rows] == [
        (name, "dynamic", True, 3 * 32 * 48) for name in ("up", "down")
    ]
    report = fp8func.diagnostics.diagnose(model, lambda model: model(x, offsets).square().mean(), recipes="delayed")
    assert len(report.rows) == 2
    for refused in (fp8func.revert, fp8func.to_inference):
        with pytest.raises(ValueError, match="no other class for the GroupedLinear up"):
            refused(model)


def test_bad_arguments():
    with pytest.raises(ValueError, match="groups must be 1 or more"):
        GroupedLinear(0, 32, 48)
    with pytest.raises(TypeError, match="in_features must be an integer"):
        GroupedLinear(3, 32.0, 48)
    with pytest.raises(ValueError, match="one end for each of 2 groups"):
        GroupedLinear(2, 32, 48)(*inputs()[:2])

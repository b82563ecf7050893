import copy
import pickle
import subprocess
import sys

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations, parametrize, prune
from torch.testing._internal.two_tensor import TwoTensor

import fp8func
from tests.helpers import assert_identical, error
from tests.nn.models import batch, conv1d, converted, loss_of, mlp, recorded, snapshot, train


class Doubled(nn.Linear):
    def forward(self, x):
        return 2 * super().forward(x)


class Named(nn.Linear):
    def name(self):
        return "kept"


def test_convert_keeps_everything_else():
    model = nn.Sequential(nn.Linear(16, 16), nn.Linear(16, 16).eval(), nn.Linear(16, 16))
    model[1].weight = model[0].weight
    model.append(model[2])
    model[0].bias.requires_grad_(False)
    model[1].register_forward_hook(lambda module, args, y: -y)
    params, wanted = dict(model.named_parameters()), model(batch())
    optimizer, before = torch.optim.SGD(model.parameters(), lr=0.1), model[2].weight.clone()
    assert fp8func.convert(model) is model
    assert all(type(layer) is fp8func.Linear for layer in model)
    assert [(n, id(p)) for n, p in model.named_parameters()] == [(n, id(p)) for n, p in params.items()]
    assert model[1].weight is model[0].weight and model[3] is model[2] and not model[0].bias.requires_grad
    assert [layer.training for layer in model] == [True, False, True, True]
    assert 0 < error(model(batch()), wanted) < 0.1
    loss_of(model(batch())).backward()
    optimizer.step()
    torch.testing.assert_close(model[2].weight, before - 0.1 * model[2].weight.grad)


def test_converting_again():
    model = train(converted())
    before = snapshot(model)
    assert_identical(snapshot(fp8func.convert(model, "delayed")), before)
    fp8func.convert(model, "rowwise", filter_fn=lambda module, name: name == "0")
    assert (model[0].recipe, model[2].recipe) == (fp8func.Recipe.rowwise(), fp8func.Recipe())
    state = fp8func.init_state("rowwise")
    assert_identical(model[0](batch()), fp8func.linear(batch(), model[0].weight, state, bias=model[0].bias)[0])
    assert_identical(fp8func.get_state(fp8func.convert(model))["0"], fp8func.init_state())


@pytest.mark.parametrize("make", [nn.Linear, Named, conv1d])
def test_revert_undoes_it(make):
    layer = make(16, 16)
    cls, names, before, wanted = type(layer), set(vars(layer)), snapshot(layer), layer(batch())
    fp8func.convert(layer)
    assert isinstance(layer, cls) and not torch.equal(layer(batch()), wanted)
    for twin in (pickle.loads(pickle.dumps(layer)), copy.deepcopy(layer)):
        assert type(twin) is type(layer) and torch.equal(twin(batch()), layer(batch()))
    assert fp8func.revert(layer) is layer
    assert type(layer) is cls and set(vars(layer)) == names and not list(layer.buffers())
    assert_identical((snapshot(layer), layer(batch())), (before, wanted))


def test_conv1d_is_a_linear_layer_transposed(device):
    conv, linear = fp8func.convert(conv1d(24, 16).to(device)), fp8func.Linear(16, 24, device=device)
    linear.load_state_dict({"weight": conv.weight.T, "bias": conv.bias})
    train(conv), train(linear)
    assert_identical(snapshot(conv), snapshot(linear) | {"weight": linear.weight.T})
    assert "Conv1D" in repr(conv) and "delayed" in repr(conv)


def test_transformers_is_not_imported():
    code = "import sys, torch, fp8func; fp8func.convert(torch.nn.Linear(2, 2)); print('transformers' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "False"


def altered(**attributes):
    layer = nn.Linear(4, 4)
    for name, value in attributes.items():
        setattr(layer, name, nn.Parameter(value, False) if name == "weight" else value)
    return layer


@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (lambda: Doubled(4, 4), "forward method of its own"),
        (lambda: nn.LazyLinear(4), "lazy"),
        (lambda: nn.MultiheadAttention(4, 1), "never calls it"),
        (lambda: altered(forward=torch.relu), "replaced"),
        (lambda: altered(recipe="soup"), "recipe"),
        (lambda: altered(weight=torch.ones(4, 4, dtype=torch.int8)), "int8"),
        (lambda: altered(weight=torch.eye(4).to_sparse()), "sparse"),
        (lambda: altered(weight=TwoTensor(torch.eye(4), torch.eye(4))), "TwoTensor"),
    ],
)
def test_an_unfaithful_conversion_is_left_out_and_explained(make, reason):
    model = nn.ModuleDict({"odd": make(), "plain": nn.Linear(4, 4)})
    with pytest.warns(UserWarning, match=f"odd.*{reason}"):
        fp8func.convert(model)
    assert list(fp8func.get_state(model)) == ["plain"]
    with pytest.raises(ValueError, match=reason):
        fp8func.convert(make())


def test_the_filter_sees_linear_layers_and_their_names():
    model, seen = nn.ModuleDict({"body": mlp()}), {}
    fp8func.convert(model, filter_fn=lambda module, name: seen.setdefault(name, module).out_features == 32)
    assert seen == {"body.0": model.body[0], "body.2": model.body[2]}
    assert list(fp8func.get_state(model)) == ["body.0"]


@pytest.mark.parametrize("convert_first", [False, True])
@pytest.mark.parametrize(
    "wrap",
    [
        parametrizations.weight_norm,
        parametrizations.spectral_norm,
        lambda layer: prune.l1_unstructured(layer, "weight", 0.5),
    ],
)
def test_a_computed_weight_keeps_its_meaning(wrap, convert_first):
    def build(before, after):
        torch.manual_seed(0)
        return after(wrap(before(nn.Linear(16, 16))))

    plain = build(lambda m: m, lambda m: m)
    layer = build(fp8func.convert, lambda m: m) if convert_first else build(lambda m: m, fp8func.convert)
    assert_identical({name: layer.state_dict()[name] for name in snapshot(plain)}, snapshot(plain))
    y, wanted = layer(batch()), plain(batch())
    y.sum().backward()
    assert 0 < error(y, wanted) < 0.06 and min(recorded(layer)) > 0
    layer.load_state_dict(plain.state_dict())
    assert recorded(layer) == [0, 0, 0]
    assert_identical(fp8func.revert(layer)(batch()), plain(batch()))


def test_a_parametrization_can_be_removed_after_converting():
    layer = fp8func.convert(parametrizations.weight_norm(nn.Linear(16, 16)))
    wanted = layer(batch())
    parametrize.remove_parametrizations(layer, "weight")
    assert type(layer) is fp8func.Linear and torch.equal(layer(batch()), wanted)


@pytest.mark.filterwarnings("ignore:fp8func.convert left", "ignore:.*nested tensors")
@pytest.mark.parametrize("finish", [lambda model: model, fp8func.to_inference])
def test_torchs_encoder_stays_float8_in_evaluation(finish):
    model = nn.TransformerEncoder(nn.TransformerEncoderLayer(16, 2, 32, 0.0, batch_first=True), 2).eval()
    x, padding = torch.randn(2, 5, 16), torch.arange(5) >= torch.tensor([[5], [3]])
    with torch.no_grad():
        exact = model(x, src_key_padding_mask=padding)
        reverted = fp8func.revert(fp8func.convert(copy.deepcopy(model)))
        assert_identical(reverted(x, src_key_padding_mask=padding), exact)
    wanted = fp8func.convert(model).train()(x, src_key_padding_mask=padding)[~padding]
    with torch.no_grad():
        y = finish(model).eval()(x, src_key_padding_mask=padding)[~padding]
    assert error(y, wanted) < 1e-3 < error(y, exact[~padding]) < 0.05


def test_bad_input():
    class Mine(fp8func.Linear):
        pass

    with pytest.raises(ValueError, match=r"no nn\.Linear"):
        fp8func.convert(nn.ReLU())
    with pytest.raises(ValueError, match="filter_fn"):
        fp8func.convert(mlp(), filter_fn=lambda module, name: False)
    with pytest.raises(TypeError, match="Module"):
        fp8func.convert(mlp().state_dict())
    model = converted().append(Mine(16, 4))
    with pytest.raises(ValueError, match="Mine adds to 3"):
        fp8func.revert(model)
    assert len(fp8func.get_state(model)) == 3

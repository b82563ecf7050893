"""peft's LoRA inside the stages. The reference is peft's own code, around layers that are only converted."""

import contextlib
import copy
import pickle

import pytest
import torch
from torch import nn
from torch._dynamo.testing import CompileCounterWithBackend

import fp8func
from fp8func.diagnostics import describe
from tests.fusion.models import batch, body, build, pair, stages, watching_calls
from tests.helpers import assert_identical, error

peft = pytest.importorskip("peft")

FUSED = {"norm+3": 2, "1": 2, "norm+silu": 2, "loss": 1}


def with_lora(model, targets="all-linear", name="default", **options):
    torch.manual_seed(len(name))
    config = peft.LoraConfig(r=4, lora_alpha=3, target_modules=targets, init_lora_weights=False, **options)
    return peft.inject_adapter_in_model(config, model, name)


def twins(model, recipe=None, frozen=False, fuse_first=False, **options):
    """A converted model with adapters, and a fused one."""
    converted = fp8func.convert(model.train(), recipe, filter_fn=body)
    if frozen:
        fp8func.to_inference(converted.requires_grad_(False))
    fused = copy.deepcopy(converted)
    fused = with_lora(fp8func.fuse(fused), **options) if fuse_first else fp8func.fuse(with_lora(fused, **options))
    return with_lora(converted, **options), fused


def outcome(model, inputs, autocast=False, call=None):
    """The loss, and each trained parameter's gradient by itself."""
    torch.manual_seed(1)
    with torch.autocast(next(model.parameters()).device.type, torch.bfloat16, enabled=autocast):
        loss = (call or model)(**inputs).loss
    loss.backward()
    grads = {name: p.grad for name, p in model.named_parameters() if p.grad is not None}
    model.zero_grad()
    return {"loss": loss.detach(), **grads}


def assert_alike(actual, expected, tolerance=None):
    """On a GPU, the fused kernels' last bits move a few values to the next float8."""
    assert actual.keys() == expected.keys()
    for name, value in expected.items():
        assert actual[name].dtype == value.dtype
        assert error(actual[name], value) < (tolerance or (0.1 if value.is_cuda else 1e-4)), name


@contextlib.contextmanager
def adapters_in_stages():
    found = []
    with watching_calls(lambda call: found.extend(each for each in call.adapters if each is not None)):
        yield found


def note_of(model, suffix):
    return next(row["note"] for row in describe(model).rows if row["name"].endswith(suffix))


@pytest.mark.parametrize("fuse_first", [False, True])
@pytest.mark.parametrize("frozen", [False, True])
def test_all_linear_stays_fused(device, frozen, fuse_first):
    converted, fused = twins(build("llama").to(device), frozen=frozen, fuse_first=fuse_first)
    for length in (12, 7):
        inputs = batch(length=length, device=device)
        with stages() as counts, adapters_in_stages() as found:
            actual = outcome(fused, inputs)
        assert counts == FUSED and len(found) == 14
        assert len(actual) == 1 + 28
        assert_alike(actual, outcome(converted, inputs))
    assert list(fused.state_dict()) == list(converted.state_dict())
    assert all(row["fused"] for row in describe(fused).rows if row["float8"])


@pytest.mark.parametrize("recipe", ["rowwise", "blockwise", fp8func.Recipe(high_precision=("grad_weight",))], ids=str)
def test_other_recipes_with_a_base_that_trains(device, recipe):
    models = [model.requires_grad_() for model in twins(build("llama").to(device), recipe)]
    expected, actual = (outcome(model, batch(device=device)) for model in models)
    assert "model.layers.0.mlp.up_proj.base_layer.weight" in expected
    assert_alike(actual, expected)


@pytest.mark.parametrize("kind", ["phi3", "gpt2", "bert", "opt"])
def test_other_architectures(kind):
    """Merged gate and up; Conv1D with LayerNorm and biases; inputs that are shared without a norm; ReLU."""
    converted, fused = twins(build(kind))
    with adapters_in_stages() as found:
        actual = outcome(fused, batch())
    assert len(found) >= 8
    assert_alike(actual, outcome(converted, batch()))


@pytest.mark.parametrize("targets", [["k_proj"], ["down_proj"], ["up_proj", "o_proj"]], ids="+".join)
def test_some_layers_only(targets):
    converted, fused = twins(build("llama"), frozen=True, fuse_first=True, targets=targets)
    with adapters_in_stages() as found:
        actual = outcome(fused, batch())
    assert len(found) >= len(targets)  # in the first layer, a group whose input needs no gradient may be composed
    assert_alike(actual, outcome(converted, batch()))


def test_a_frozen_first_matrix_gets_no_gradient():
    models = twins(build("llama"))
    for name, parameter in (item for model in models for item in model.named_parameters()):
        parameter.requires_grad_("lora_B" in name)
    expected, actual = (outcome(model, batch()) for model in models)
    assert_alike(actual, expected)


@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_the_adapter_keeps_its_precision(device, dtype, autocast):
    """On a weight of zeros the adapter's term is all there is, so float8's rounding cannot hide its error."""
    model = nn.Sequential(nn.Linear(64, 80, bias=False, device=device, dtype=dtype))
    nn.init.zeros_(model[0].weight)
    model = fp8func.fuse(with_lora(fp8func.convert(model), ["0"]))
    a, b = (part["default"].float().weight for part in (model[0].lora_A, model[0].lora_B))
    x, g = torch.randn(3, 7, 64, device=device, dtype=dtype, requires_grad=True), torch.randn(3, 7, 80, device=device)
    with torch.autocast(device, torch.bfloat16, enabled=autocast), adapters_in_stages() as found:
        y = model(x)
    assert len(found) == 1 and y.dtype == (torch.bfloat16 if autocast else dtype)
    exact = 0.75 * x.double() @ a.double().T @ b.double().T
    actual = y, *torch.autograd.grad(y, (x, a, b), g.to(y.dtype))
    expected = exact, *torch.autograd.grad(exact, (x, a, b), g.to(y.dtype).double())
    for ours, theirs in zip(actual, expected, strict=True):
        assert error(ours, theirs) < (8e-3 if autocast else 1e-5 if ours.dtype == torch.float32 else 3e-3)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_autocast_and_checkpointing(device, dtype):
    converted, fused = twins(build("llama").to(device, dtype), frozen=True)
    inputs = batch(device=device)
    whole = outcome(fused, inputs, autocast=True)
    assert_alike(whole, outcome(converted, inputs, autocast=True), 0.4)
    fused.gradient_checkpointing_enable({"use_reentrant": False})
    fused.enable_input_require_grads()
    assert_alike(outcome(fused, inputs, autocast=True), whole, 1e-6)


@pytest.mark.parametrize("options", [{"lora_dropout": 0.3}, {"use_dora": True}, {"lora_bias": True}], ids=str)
def test_other_kinds_run_through_peft_and_still_share_the_input(options):
    converted, fused = twins(build("llama"), **options)
    with stages() as counts, adapters_in_stages() as found:
        actual = outcome(fused, batch())
    assert counts["3"] == counts["2"] == 2 and not found
    assert_alike(actual, outcome(converted, batch()))
    assert "dropout or a bias, or is a variant" in note_of(fused, "down_proj.base_layer")


class Lending(nn.Module):
    """A user's own adapter, which calls its layer with another weight."""

    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, x):
        return torch.func.functional_call(self.inner, {"weight": 2 * self.inner.weight}, (x,))


@pytest.mark.parametrize("kind", ["before fuse", "after fuse", "a user's own"])
def test_a_layer_that_is_lent_another_weight_stays_out_of_its_group(kind):
    model = build("llama", num_hidden_layers=1)
    if kind == "a user's own":
        converted, fused = pair(model)
        for layer in (converted.model.layers[0], fused.model.layers[0]):
            layer.self_attn.k_proj, layer.mlp.up_proj = Lending(layer.self_attn.k_proj), Lending(layer.mlp.up_proj)
    else:
        lent = ["k_proj.weight", "up_proj.weight"]
        converted, fused = twins(model, fuse_first=kind == "after fuse", targets=[], target_parameters=lent)
    with stages() as counts:
        actual = outcome(fused, batch())
    assert_alike(actual, outcome(converted, batch()))
    assert counts["2"] == 1  # the queries and the values


def test_dropout_is_no_obstacle_in_evaluation():
    converted, fused = (model.eval() for model in twins(build("llama"), lora_dropout=0.3))
    with stages() as counts:
        actual = outcome(fused, batch())
    assert counts == FUSED
    assert_alike(actual, outcome(converted, batch()))


def _layers(model):
    return [module for module in model.modules() if isinstance(module, peft.tuners.lora.LoraLayer)]


SWITCHES = {
    "disabled": lambda layer: layer.enable_adapters(False),
    "merged": lambda layer: layer.merge(),
    "merged, then disabled": lambda layer: (layer.merge(), layer.enable_adapters(False)),
    "scaled": lambda layer: layer.scale_layer(2.5),
    "the other": lambda layer: layer.set_adapter("other"),
    "both": lambda layer: layer.set_adapter(["default", "other"]),
    "deleted": lambda layer: layer.delete_adapter("default"),
    "a hook on it": lambda layer: layer.register_forward_hook(lambda module, args, y: 0.5 * y),
    "a hook inside": lambda layer: layer.lora_A["default"].register_forward_hook(lambda module, args, y: 2 * y),
    "another forward": lambda layer: setattr(layer, "forward", layer.base_layer.forward),
}


@pytest.mark.parametrize("switch", SWITCHES)
def test_each_call_reads_peft_s_switches(switch):
    logits = []
    for model in twins(build("llama", num_hidden_layers=1)):
        with_lora(model, ["q_proj", "down_proj"], "other")
        for layer in _layers(model):
            layer.set_adapter("default")
        before = model(batch()["input_ids"]).logits
        for layer in _layers(model):
            SWITCHES[switch](layer)
        logits.append(model(batch()["input_ids"]).logits)
        assert error(logits[-1], before) > 1e-3
    assert error(*logits) < 1e-4


def test_a_batch_of_mixed_adapters():
    config = peft.LoraConfig(target_modules="all-linear", init_lora_weights=False)
    converted = peft.get_peft_model(fp8func.convert(build("llama"), filter_fn=body), config).eval()
    fused, names = fp8func.fuse(copy.deepcopy(converted)), ["default", "__base__", "default"]
    assert error(*(model(batch()["input_ids"], adapter_names=names).logits for model in (fused, converted))) < 1e-4


def test_unloading_leaves_a_fused_model():
    config = peft.LoraConfig(target_modules="all-linear", init_lora_weights=False)
    converted = peft.get_peft_model(fp8func.convert(build("llama"), filter_fn=body), config)
    fused = fp8func.fuse(copy.deepcopy(converted)).merge_and_unload().requires_grad_()
    with stages() as counts:
        actual = outcome(fused, batch())
    assert counts == FUSED
    assert_alike(actual, outcome(converted.merge_and_unload().requires_grad_(), batch()))


class Inspecting(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(32, 48), nn.Linear(48, 32)

    def forward(self, x):
        return self.down(self.up(x).relu() if isinstance(self.up, nn.Linear) else self.up(x))


class Aliased(Inspecting):
    def __init__(self):
        super().__init__()
        self.first = self.up

    def forward(self, x):
        return self.down(self.first(x).relu())


@pytest.mark.parametrize("kind", [Inspecting, Aliased])
def test_an_mlp_whose_code_an_adapter_changes_or_misses(kind):
    converted, fused = twins(kind(), fuse_first=True, targets=["up"])
    x = torch.randn(5, 32)
    assert error(fused(x), converted(x)) < 1e-5


def test_a_frozen_base_learns_its_scales_from_the_first_layer_on():
    models = twins(build("llama"))
    for model in models:
        outcome(model, batch())
        fp8func.update_model(model)
    expected, actual = ({k: v for k, v in model.state_dict().items() if k.endswith("_scale")} for model in models)
    assert_identical(list(actual.values()), list(expected.values()))


def test_copies_and_revert():
    converted, fused = twins(build("llama"))
    for twin in (copy.deepcopy(fused), pickle.loads(pickle.dumps(fused))):
        with stages() as counts:
            actual = outcome(twin, batch())
        assert counts == FUSED
        assert_alike(actual, outcome(converted, batch()))
    assert not any("forward" in vars(module) for module in fp8func.revert(fused).modules())


@pytest.mark.parametrize("frozen", [False, True])
def test_compiled_layers_share_one_graph(device, frozen):
    converted, fused = twins(build("llama", num_hidden_layers=3, use_cache=False).to(device), frozen=frozen)
    backend = CompileCounterWithBackend("inductor" if device == "cuda" else "aot_eager")
    for model in (converted, fused):
        model.enable_input_require_grads()
    for layer in fused.model.layers:
        layer.compile(backend=backend, fullgraph=True)
    with adapters_in_stages() as found:
        actual = outcome(fused, batch(device=device))
    assert found and backend.frame_count == 1
    assert_alike(actual, outcome(converted, batch(device=device)))


def test_adapters_added_after_fuse_compile_rightly():
    converted, fused = twins(build("llama", num_hidden_layers=1, use_cache=False), fuse_first=True)
    fused.model.layers[0].compile(backend="aot_eager", fullgraph=True)
    assert_alike(outcome(fused, batch()), outcome(converted, batch()))


@pytest.mark.parametrize("transform", ["grad", "jacrev", "vmap"])
def test_transforms(transform):
    def run(model):
        parameters = {name: p.detach() for name, p in model.named_parameters() if p.requires_grad}

        def loss(parameters, x):
            return torch.func.functional_call(model, parameters, (x,)).square().sum()

        differentiate = torch.func.jacrev if transform == "jacrev" else torch.func.grad
        function = torch.func.vmap(differentiate(loss), (None, 0)) if transform == "vmap" else differentiate(loss)
        return function(parameters, x)

    x = torch.randn(2, 5, 32)
    mlp = nn.Sequential(nn.RMSNorm(32), nn.Linear(32, 48), nn.GELU(), nn.Linear(48, 32))
    expected, actual = map(run, twins(mlp, targets=["1", "3"]))
    assert_alike(actual, expected)


def test_a_second_derivative_is_refused_or_right():
    def second(model):
        (grad,) = torch.autograd.grad(model(x).square().sum(), x, create_graph=True)
        return torch.autograd.grad(grad.square().sum(), model[0].lora_A["default"].weight)[0]

    x = torch.randn(5, 32, requires_grad=True)
    with pytest.raises(RuntimeError, match="higher_order"):
        second(twins(nn.Sequential(nn.Linear(32, 32)), targets=["0"])[1])
    models = twins(nn.Sequential(nn.Linear(32, 32)), fp8func.Recipe(higher_order=True), targets=["0"])
    assert error(*map(second, models)) < 1e-5

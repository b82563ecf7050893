"""A fused model is still the user's model, and works with what that worked with."""

import copy
import inspect
import pickle
import weakref

import pytest
import torch
from torch import nn
from torch._dynamo.testing import CompileCounterWithBackend

import fp8func
from tests.fusion.models import Block, batch, body, build, gradient, pair, results, stages
from tests.helpers import assert_identical, error

FUSED = {"norm+3": 2, "1": 2, "norm+silu": 2, "loss": 1}


@pytest.fixture
def models(device):
    return pair(build("llama").to(device).train())


@pytest.fixture
def inputs(device):
    return batch(device=device)


def assert_alike(actual, expected):
    """On a GPU, the fused kernels' last bits move a few values to the next float8."""
    for ours, theirs in zip(actual, expected, strict=True):
        assert error(ours, theirs) < (0.03 if ours.is_cuda else 1e-4)


def test_nothing_visible_changes_and_revert_undoes_it():
    model = build("llama")
    attributes, expected = [set(vars(module)) for module in model.modules()], results(model, batch())

    def visible():
        signatures = [inspect.signature(module.forward) for module in model.modules()]
        parameters = [(name, id(parameter)) for name, parameter in model.named_parameters()]
        return repr(model), list(map(type, model.modules())), parameters, list(model.state_dict()), signatures

    fp8func.convert(model)
    before = visible()
    assert fp8func.fuse(fp8func.fuse(model)) is model
    assert visible() == before
    fp8func.revert(model)
    assert [set(vars(module)) for module in model.modules()] == attributes
    assert_identical(results(model, batch()), expected)


def test_another_model_of_the_class_is_not_affected():
    converted = pair(build("llama"))[0]
    with stages() as counts:
        converted(**batch())
    assert counts == {"1": 14}


@pytest.mark.parametrize(
    "call, kind, message",
    [
        (lambda: fp8func.fuse(nn.Linear(4, 4)), ValueError, "call fp8func.convert"),
        (lambda: fp8func.fuse({}), TypeError, "takes a torch.nn.Module"),
        (lambda: fp8func.fuse(fp8func.Linear(4, 4), loss="no"), TypeError, "True or False"),
    ],
)
def test_bad_arguments(call, kind, message):
    with pytest.raises(kind, match=message):
        call()


def test_training_follows_the_converted_model_as_token_counts_change(models, device):
    losses = []
    for model in models:
        optimizer = torch.optim.SGD(model.parameters(), 1e-3)
        fp8func.update_after_step(model, optimizer)
        for length in (12, 5, 33, 2):
            losses.append(model(**batch(length=length, device=device)).loss)
            losses[-1].backward()
            optimizer.step()
            optimizer.zero_grad()
    assert error(torch.stack(losses[4:]), torch.stack(losses[:4])) < 5e-3
    for ours, theirs in zip(*(fp8func.tree.leaves(fp8func.get_state(model)) for model in models), strict=True):
        assert error(ours, theirs) < 0.5


@pytest.mark.parametrize("copier", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_is_fused_and_has_its_own_weights(models, inputs, copier):
    twin, expected = copier(models[1]), results(models[1], inputs)
    for parameter in models[1].parameters():
        parameter.data.zero_()
    with stages() as counts:
        actual = results(twin, inputs)
    assert_alike(actual, expected)
    assert counts == FUSED


@pytest.mark.parametrize("reentrant", [False, True])
def test_gradient_checkpointing(models, inputs, reentrant):
    expected = results(models[1], inputs)
    models[1].gradient_checkpointing_enable({"use_reentrant": reentrant})
    assert_alike(results(models[1], inputs), expected)


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoint_between_a_norm_and_its_reader(reentrant):
    class Layer(nn.Module):
        def __init__(self):
            super().__init__()
            self.norm, self.mlp = nn.RMSNorm(32), Block().mlp[1:4]

        def forward(self, x):
            return torch.utils.checkpoint.checkpoint(self.mlp, self.norm(x), use_reentrant=reentrant)

    x, models = torch.randn(8, 32), pair(Layer())
    for model in models:
        with torch.autograd.graph.save_on_cpu():
            model(x).square().sum().backward()
    assert error(*map(gradient, models)) < 1e-5


def test_a_checkpoint_inside_compiled_code():
    x, (converted, fused) = torch.randn(2, 8, 32), pair(Block().eval())
    call = torch.compile(
        lambda x: torch.utils.checkpoint.checkpoint(fused, x, use_reentrant=False), backend="aot_eager", fullgraph=True
    )
    for y in (converted(x), call(x)):
        y.square().sum().backward()
    assert error(gradient(fused), gradient(converted)) < 1e-5


@pytest.mark.parametrize("frozen", [False, True])
def test_generate(models, inputs, frozen):
    options = {"max_new_tokens": 3, "do_sample": False, "output_logits": True, "return_dict_in_generate": True}
    models = [fp8func.to_inference(model) if frozen else model for model in models]
    theirs, ours = (model.eval().generate(inputs["input_ids"], **options) for model in models)
    assert_alike(ours.logits[:1], theirs.logits[:1])
    assert ours.sequences.is_cuda or torch.equal(ours.sequences, theirs.sequences)


def test_layers_compile_once_with_their_norms_fused(models, inputs, device):
    counter, fused = CompileCounterWithBackend("inductor" if device == "cuda" else "aot_eager"), models[1]
    inputs = inputs | {"use_cache": False}
    expected = results(fused, inputs)
    for layer in fused.model.layers:
        layer.compile(backend=counter, fullgraph=True)
    with stages() as counts:
        assert_alike(results(fused, inputs), expected)
    assert counter.frame_count == 1
    assert counts["norm+3"] == counts["norm+silu"] > 0
    assert len(counter.graphs[0].graph.output_node().args[0]) == 1  # no note escapes
    for length in (7, 9, 20):
        assert fused(**batch(length=length, device=device), use_cache=False).loss.isfinite()
    assert counter.frame_count == 2


@pytest.mark.parametrize("kind", ["llama", "gemma2", "gpt2"])
def test_the_whole_model_compiles(kind):
    converted, fused = pair(build(kind, num_hidden_layers=1).eval())
    fused.loss_type = "ForCausalLM"  # GPT-2 would log that it has none, which breaks the graph
    compiled, inputs = torch.compile(fused, backend="aot_eager", fullgraph=True), batch() | {"use_cache": False}
    assert_alike(results(fused, inputs, compiled), results(converted, inputs))


@pytest.mark.parametrize("transform", [False, True])
def test_functional_call(inputs, device, transform):
    model = pair(build("llama").to(device), filter_fn=None if not transform else body)[1]
    state, params = fp8func.get_state(model), {name: p * 1.5 for name, p in model.named_parameters()}
    twin = copy.deepcopy(model)
    twin.load_state_dict(params, strict=False)

    def loss_of(params, state):
        output, state = fp8func.functional_call(model, params, state, (), inputs)
        return output.loss, state

    with stages() as counts:
        if transform:
            (loss, new), grads = fp8func.value_and_grad(loss_of)(params, state)
        else:
            loss, new = loss_of(params, state)
            grads = dict(zip(params, torch.autograd.grad(loss, list(params.values())), strict=True))
    assert counts["norm+3"] == counts["norm+silu"] == 2
    expected = results(twin, inputs)
    assert_alike((loss, torch.cat([grads[name].flatten() for name in params])), expected[::2])
    assert all(each.input.amax_history[0] > 0 for each in new.values())
    assert_identical(fp8func.get_state(model), state)


def test_second_derivatives():
    def curvature(model):
        weight = model.model.norm.weight
        (grad,) = torch.autograd.grad(model(**batch()).loss, weight, create_graph=True)
        return torch.autograd.grad(grad.square().sum(), weight)

    assert_alike(*map(curvature, pair(build("llama"), fp8func.Recipe(higher_order=True))))


def test_meta_initialisation(models, inputs, device):
    with torch.device("meta"):
        model = fp8func.fuse(fp8func.convert(type(models[0])(models[0].config), filter_fn=body))
    model.to_empty(device=device).load_state_dict(models[0].state_dict())
    model.model.rotary_emb = models[0].model.rotary_emb
    with stages() as counts:
        actual = results(model, inputs)
    assert counts == FUSED
    assert_alike(actual, results(models[0], inputs))


@pytest.mark.parametrize("fuse_first", [True, False])
def test_lora(fuse_first):
    import peft

    def adapted(model):
        torch.manual_seed(0)
        targets = ["q_proj", "v_proj", "up_proj", "lm_head"]
        return peft.get_peft_model(model, peft.LoraConfig(target_modules=targets, init_lora_weights=False))

    converted, fused = pair(build("llama"))
    fused = adapted(fused) if fuse_first else fp8func.fuse(adapted(copy.deepcopy(converted)))
    with stages() as counts:
        actual = results(fused, batch())
    # A head with an adapter computes its logits. The first keys depend on nothing that trains, which parts their group.
    assert counts == {"norm+3": 1, "1": 2 + 3, "norm+silu": 2}
    assert_alike(actual, results(adapted(converted), batch()))


def test_hidden_states_and_attentions():
    def outputs(model):
        output = model(**batch(), output_hidden_states=True, output_attentions=True)
        return *output.hidden_states, *output.attentions, *torch.autograd.grad(output.loss, output.hidden_states)

    assert_alike(*map(outputs, pair(build("llama", attn_implementation="eager"))))


def test_trainer_with_mixed_precision(tmp_path):
    import transformers

    rows, losses = [{key: value[i] for key, value in batch().items()} for i in (0, 1, 2, 0)], []
    options = {"bf16": True, "use_cpu": True, "per_device_train_batch_size": 2, "gradient_accumulation_steps": 2}
    for model in pair(build("llama")):
        arguments = transformers.TrainingArguments(tmp_path, max_steps=1, save_strategy="no", **options)
        trainer = transformers.Trainer(model, arguments, train_dataset=rows)
        with stages() as counts:
            losses.append(trainer.train().training_loss)
        assert trainer.predict(rows).predictions.shape == (4, 12, 80)
    assert counts["loss"] == 2
    assert losses[1] == pytest.approx(losses[0], rel=5e-3)
    assert type(fp8func.revert(model)(**batch()).logits) is torch.Tensor  # accelerate has wrapped the patch


def test_diagnose_measures_the_same():
    reports = [
        fp8func.diagnostics.diagnose(model, lambda m: m(**batch()).loss, recipes="delayed")
        for model in pair(build("llama"))
    ]
    for ours, theirs in zip(reports[1].rows, reports[0].rows, strict=True):
        assert ours.keys() == theirs.keys()
        for key, value in theirs.items():
            assert ours[key] == (pytest.approx(value, rel=1e-2, abs=1e-4) if isinstance(value, float) else value)


def test_an_mlp_and_its_norm_hold_only_their_input_and_gate_and_up():
    layer = build("llama").bfloat16().model.layers[0]
    model = pair(nn.Sequential(layer.post_attention_layernorm, layer.mlp))[1]
    x, saved = torch.randn(1, 256, 32, dtype=torch.bfloat16, requires_grad=True), []
    with torch.autograd.graph.saved_tensors_hooks(
        lambda t: saved.append(weakref.ref(t := t.detach())) or t, lambda t: t
    ):
        y = model(x)
    held = {t.data_ptr(): t.nbytes for t in (each() for each in saved) if t is not None and t.numel() > 48 * 32}
    assert y.requires_grad
    assert sum(held.values()) == 256 * 2 * (32 + 48 + 48)


@pytest.mark.parametrize("compiled", [False, True])
def test_the_hooks_that_transformers_leaves_for_router_logits_part_no_norm(compiled):
    converted, fused = pair(build("qwen3_moe", use_cache=False), filter_fn=lambda _, name: "attn" in name)
    inputs = batch() | {"output_router_logits": True}
    expected = results(converted, inputs)
    results(fused, inputs)
    for layer in fused.model.layers if compiled else ():
        layer.compile(backend="aot_eager")
    with stages() as counts:
        assert_alike(results(fused, inputs), expected)
    assert counts["norm+3"] and not counts["3"]


def test_those_hooks_may_come_between_a_checkpointed_pass_and_its_recomputation():
    def run(model):
        model.gradient_checkpointing_enable({"use_reentrant": False})
        losses = [model(**batch(), output_hidden_states=wanted).loss for wanted in (False, True)]
        sum(losses).backward()
        return [gradient(model)]

    assert_alike(*map(run, pair(build("llama", use_cache=False).train())))


@pytest.mark.parametrize("path", ["input_layernorm", "self_attn.q_proj", "mlp.gate_proj"])
def test_a_tensor_that_a_hook_kept_gets_its_whole_gradient(path):
    def run(model):
        kept = []
        module = model.model.layers[0].get_submodule(path)
        module.register_forward_hook(lambda _, args, y: kept.append(y if "norm" in path else args[0]))
        return torch.autograd.grad(model(**batch()).loss, kept)

    assert_alike(*map(run, pair(build("llama"))))


@pytest.mark.parametrize("compiled", [False, True])
def test_a_layer_that_gets_a_subclass_as_from_fsdp(models, inputs, compiled):
    for layer in models[1].model.layers:
        layer.__class__ = type("Sharded", (type(layer),), {})
        if compiled:
            layer.compile(backend="aot_eager", fullgraph=True)
    inputs = inputs | {"use_cache": False}
    with stages() as counts:
        actual = results(models[1], inputs)
    assert counts.keys() == FUSED.keys()
    assert_alike(actual, results(models[0], inputs))

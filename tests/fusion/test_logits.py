"""With labels the loss is fused, and the logits are still there for whoever reads them."""

import copy
import gc
import io
import weakref

import pytest
import torch
import torch.nn.functional as F

import fp8func
from tests.fusion.models import VOCABULARY, LanguageModel, batch, build, gradient, pair, results, stages
from tests.helpers import error

EXACT = fp8func.Recipe(high_precision=("output", "grad_input", "grad_weight"))


@pytest.fixture
def models():
    """In float8, the last bit of a gradient could tip a rounding, and hide a small fault in the loss."""
    return pair(build("gemma2", final_logit_softcapping=2.0), EXACT)


def assert_alike(models, fn):
    for ours, theirs in zip(*([torch.as_tensor(x) for x in fn(model)] for model in models), strict=True):
        assert ours.dtype == theirs.dtype
        assert error(ours, theirs) < 1e-4


@pytest.mark.parametrize(
    "extra",
    [
        {"num_items_in_batch": 7},
        {"num_items_in_batch": torch.tensor(7)},
        {"shift_labels": batch(seed=1)["labels"]},
        {"ignore_index": 5, "labels": batch()["input_ids"]},
        {"logits_to_keep": 4, "labels": batch(length=4)["labels"]},
    ],
)
def test_the_options_of_transformers_loss(models, extra):
    with stages() as counts:
        assert_alike(models, lambda model: results(model, batch() | extra))
    assert counts["loss"] == 1


def test_logits_are_computed_once_and_only_when_they_are_read(models):
    output = models[1](**batch())
    with stages() as counts:
        output.loss.backward()
        assert output.logits.float().detach().shape == (3, 12, VOCABULARY)
        assert not counts
        assert output.logits.min() < output.logits.max()
    assert counts == {"1": 1}


def test_logits_that_are_read_after_the_step_are_those_from_before(models):
    def read_late(model):
        output = model(**batch())
        output.loss.backward()
        torch.optim.SGD(model.parameters(), 10.0).step()
        return [output.logits]

    assert_alike(models, read_late)
    assert_alike(pair(build("llama"), filter_fn=None), read_late)


def saved(x):
    torch.save(x, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()))


def written_through_a_view(logits):
    earlier = logits * 2
    logits.view(-1, VOCABULARY)[3:5].mul_(0.5)
    logits[..., 0] = 9.0
    return logits + earlier


class Twice(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x * 2)
    backward = staticmethod(lambda ctx, g: g * 2)


READERS = {
    "accuracy": lambda logits: logits[..., :-1, :].contiguous().argmax(-1),
    "numpy": lambda logits: logits.detach().cpu().numpy(),
    "list": lambda logits: logits.tolist(),
    "data": lambda logits: logits.data + 0,
    "saved": lambda logits: saved(logits.detach()),
    "copied": lambda logits: copy.deepcopy(logits.detach()),
    "joined": lambda logits: torch.cat([logits, logits.half().float()]),
    "written": written_through_a_view,
    "function": Twice.apply,
    "compiled": lambda logits: torch.compile(lambda x: x.softmax(-1), backend="aot_eager", fullgraph=True)(logits),
    "loss": lambda logits: F.cross_entropy(logits.flatten(0, 1), batch()["input_ids"].flatten()),
}


@pytest.mark.parametrize("name", READERS)
def test_readers(models, name):
    def read(model):
        output = model(**batch())
        value = torch.as_tensor(READERS[name](output.logits))
        (output.loss + (value.square().mean() if value.requires_grad else 0)).backward()
        return value, gradient(model)

    assert_alike(models, read)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_evaluation(models, mode):
    def evaluate(model):
        with mode():
            output = model.eval()(**batch())
        return output.loss, output.logits

    with stages() as counts:
        assert_alike(models, evaluate)
    assert counts["loss"] == 1


@pytest.mark.parametrize("inputs, options", [({"labels": None}, {}), ({}, {"loss": False})])
def test_logits_are_plain_without_labels_or_on_request(inputs, options):
    model = fp8func.fuse(pair(build("llama"))[1], **options)
    assert type(model(**batch() | inputs).logits) is torch.Tensor


LOSSES = {
    "weighted": lambda logits, labels: F.cross_entropy(logits, labels, torch.arange(float(VOCABULARY))),
    "z-loss": lambda logits, labels: F.cross_entropy(logits, labels) + logits.logsumexp(-1).square().mean(),
    "negated": lambda logits, labels: F.cross_entropy(logits * -1, labels),
    "fewer classes": lambda logits, labels: F.cross_entropy(logits[:, :40], labels % 40),
    "each token": lambda logits, labels: F.cross_entropy(logits / 2, labels, reduction="none").square().mean(),
    "hooked": lambda logits, labels: (logits.register_hook(lambda g: g * 2), F.cross_entropy(logits, labels))[1],
    "detached": lambda logits, labels: F.cross_entropy(logits.detach(), labels) * F.cross_entropy(logits, labels),
}


@pytest.mark.parametrize("name", LOSSES)
def test_a_loss_function_of_the_users(name):
    def run(model):
        model.loss_function = lambda logits, labels, **_: LOSSES[name](logits.flatten(0, 1), labels.flatten())
        return results(model, batch())

    converted, fused = pair(build("llama"))
    for ours, theirs in zip(run(fused), run(converted), strict=True):
        assert error(ours, theirs) < 1e-3


def test_a_compiled_loss_function_is_fused_too(models):
    for model in models:
        model.loss_function = torch.compile(model.loss_function, backend="aot_eager", fullgraph=True)
    with stages() as counts:
        assert_alike(models, lambda model: results(model, batch()))
    assert counts["loss"] == 1


def test_a_hook_on_the_head_takes_effect(models):
    for model in models:
        model.lm_head.register_forward_hook(lambda module, args, logits: logits * 3)
    assert_alike(models, lambda model: results(model, batch()))


def test_a_users_own_language_model():
    def run(model):
        torch.manual_seed(0)
        loss, logits = model(*batch().values())
        loss.backward()
        return loss, logits, gradient(model)

    models = pair(LanguageModel())
    with stages() as counts:
        run(models[1])
    assert counts == {"norm+3": 2, "1": 2, "norm+gelu": 2, "loss": 1}
    assert_alike(models, run)


def test_a_converted_head_learns_its_scales():
    model = pair(build("llama"), filter_fn=None)[1]
    model(**batch()).loss.backward()
    fp8func.update_model(model)
    assert all(state.input.initialized and state.weight.initialized for state in fp8func.get_state(model).values())


@pytest.mark.parametrize("keep", [lambda logits: logits[:, -1:].clone(), lambda logits: (logits.max(), logits)])
def test_logits_that_are_kept_hold_no_copy_of_the_weight(models, keep):
    with torch.no_grad():
        logits = models[1](**batch()).logits
    weight, kept = weakref.ref(logits.fp8_pending.call.layers[0].weight), keep(logits)
    del logits
    gc.collect()
    assert weight() is None and kept is not None


def test_logits_that_the_loss_passed_by_refuse_to_retain_a_gradient(models):
    with pytest.raises(RuntimeError, match="loss=False"):
        models[1](**batch()).logits.retain_grad()


def test_a_head_does_not_learn_its_input_from_scaled_logits():
    model = fp8func.fuse(fp8func.convert(build("granite", logits_scaling=8.0)))
    model(**batch()).loss.backward()
    assert not fp8func.get_state(model)["lm_head"].input.initialized


def test_fusing_again_after_accelerate_has_unwrapped_the_model(models):
    accelerator = pytest.importorskip("accelerate").Accelerator(mixed_precision="bf16", cpu=True)
    try:
        model = accelerator.unwrap_model(accelerator.prepare(models[1]), keep_fp32_wrapper=False)
    finally:
        accelerator.state._reset_state(reset_partial_state=True)
    assert "call fuse again" in fp8func.diagnostics.describe(model).rows[-1]["note"]
    with stages() as counts:
        fp8func.fuse(model)(**batch())
    assert counts["loss"] == 1

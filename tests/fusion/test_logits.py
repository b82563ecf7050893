"""With labels the loss is fused, and the logits are still there for whoever reads them."""

import copy
import gc
import io
import weakref
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

import fp8func
from tests.fusion.models import VOCABULARY, LanguageModel, batch, build, gradient, head_gemms, pair, results, stages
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
    assert head_gemms(lambda: (output.loss.backward(), output.logits.float().detach())) == 0
    assert head_gemms(lambda: (output.logits.min(), output.logits.max())) == 1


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


class Reversed(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x.clone())
    backward = staticmethod(lambda ctx, g: -g)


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
    "transformed": lambda logits: torch.vmap(lambda factor: factor * logits)(torch.arange(2.0)),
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


def resized(logits, mode):
    return F.interpolate(logits.view(1, *logits.shape), scale_factor=1.02, mode=mode)


# For tracing, torch has Python versions of the first three, which differ from what eager code runs.
OPERATORS = {
    "nearest": lambda logits: resized(logits, "nearest"),
    "bilinear": lambda logits: resized(logits, "bilinear"),
    "dropout": lambda logits: F.dropout(logits, 0.3, training=False).neg_(),
    "mul into another": lambda logits: torch.mul(logits, 2, out=torch.empty(logits.shape)),
    "div into itself": lambda logits: torch.div(logits, 2, out=logits),
    "divide into itself": lambda logits: torch.divide(logits, 2, out=logits),
    "tanh into itself": lambda logits: torch.tanh(logits, out=logits),
}


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("name", OPERATORS)
def test_an_operator_does_what_it_does_to_plain_logits(models, name, mode):
    def apply(model):
        logits = model(**batch()).logits
        return OPERATORS[name](logits), logits

    with mode():
        assert_alike(models, apply)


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
    "later classes": lambda logits, labels: F.cross_entropy(logits[:, 40:], labels % 40),
    "even classes": lambda logits, labels: F.cross_entropy(logits[:, ::2], labels % 40),
    "own gradient": lambda logits, labels: F.cross_entropy(Reversed.apply(logits), labels),
    "checkpointed": lambda logits, labels: checkpoint(F.cross_entropy, logits, labels, use_reentrant=False),
    "reentrant": lambda logits, labels: checkpoint(F.cross_entropy, logits, labels, use_reentrant=True),
    "added to": lambda logits, labels: F.cross_entropy(logits, labels, reduction="sum").add_(1).div_(30),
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
    weight, kept = weakref.ref(logits.fp8_pending.inputs.layer.weight), keep(logits)
    del logits
    gc.collect()
    assert weight() is None and kept is not None


def hooked(output):
    seen = []
    output.logits.register_hook(lambda grad: seen.append(grad) or grad * torch.arange(VOCABULARY))
    output.loss.backward()
    return seen[0]


def hooked_and_dropped(output):
    output.logits.register_hook(lambda grad: -grad)
    loss = output.loss
    output.logits = torch.zeros(())
    loss.backward()
    return loss


def hooked_after_a_write(output):
    output.logits.data = torch.zeros_like(output.logits)
    return hooked(output)


def retained(output):
    output.logits.retain_grad()
    output.loss.backward()
    return output.logits.grad


def asked_for(output):
    loss = output.loss + output.logits.square().mean()
    (grad,) = torch.autograd.grad(loss, output.logits, retain_graph=True)
    loss.backward()
    return grad


@pytest.mark.parametrize("ask", [hooked, hooked_and_dropped, hooked_after_a_write, retained, asked_for])
def test_the_gradient_of_logits_that_the_loss_passed_by(models, ask):
    with stages() as counts:
        assert_alike(models, lambda model: (ask(model(**batch())), gradient(model)))
    assert counts["loss"] == 1


def test_logits_among_the_inputs_of_backward(models):
    def run(model):
        output = model(**batch())
        output.loss.backward(inputs=[output.logits, model.lm_head.weight])
        return output.logits.grad, gradient(model)

    assert_alike(models, run)


def test_a_second_derivative_through_the_logits():
    def run(model):
        weights = [model.head.weight, model.head.bias]
        penalty = model(*batch().values())[1].logsumexp(-1).square().mean()
        grads = torch.autograd.grad(penalty, weights, create_graph=True)
        return torch.autograd.grad(penalty + 100 * sum(grad.square().sum() for grad in grads), weights)

    assert_alike(pair(LanguageModel().eval(), EXACT), run)


@pytest.mark.parametrize("through", ["float8 logits", "loss", "hooked loss"])
def test_a_second_derivative_that_is_not_offered_raises(through):
    model = pair(build("llama", tie_word_embeddings=False), filter_fn=None)[1]
    output, weight = model(**batch()), model.lm_head.weight
    if through == "hooked loss":
        output.logits.register_hook(torch.neg)
    loss = output.logits.square().mean() if through == "float8 logits" else output.loss
    with pytest.raises((RuntimeError, NotImplementedError), match="second derivative"):
        (grad,) = torch.autograd.grad(loss, weight, create_graph=True)
        torch.autograd.grad(loss + grad.square().sum(), weight)


def replaced(logits):
    earlier = logits.detach()
    logits.data = torch.arange(6.0).view(2, 3)
    return torch.cat([logits.flatten() * logits.shape[0], earlier.flatten()])


def written_by_dlpack(logits):
    logits.data_ptr()
    torch.from_dlpack(torch.utils.dlpack.to_dlpack(logits)).neg_()
    return logits


IN_MEMORY = {
    "data": replaced,
    "shared": lambda logits: logits.share_memory_() + logits.is_shared(),
    "applied": lambda logits: logits.apply_(abs),
    "dlpack": torch.from_dlpack,
    "capsule": written_by_dlpack,
    "transposed": lambda logits: logits.transpose_(0, 1).reshape(logits.shape[0], -1),
    "resized": lambda logits: torch.add(torch.ones(5), 1, out=logits.resize_(0)).view(logits.shape),
    "parameter": lambda logits: torch.nn.Parameter(logits) + 0,
}


@pytest.mark.parametrize("name", IN_MEMORY)
def test_users_of_the_logits_memory(models, name):
    assert_alike(models, lambda model: [IN_MEMORY[name](model(**batch()).logits.detach())])


@pytest.mark.parametrize("use", [torch.utils.dlpack.to_dlpack, lambda x: torch.zeros(x.shape).map_(x, max)])
def test_code_that_takes_the_memory_unseen_raises(models, use):
    with pytest.raises((RuntimeError, TypeError), match=r"Cannot access data pointer|subclass"):
        use(models[1](**batch()).logits.detach())


def test_a_failed_read_can_be_tried_again(models):
    expected, logits = (model(**batch()).logits for model in models)
    with mock.patch.object(F, "linear", side_effect=torch.OutOfMemoryError), pytest.raises(torch.OutOfMemoryError):
        logits.max()
    assert error(logits.detach(), expected.detach()) < 1e-4


@pytest.mark.parametrize("reads", [False, True])
def test_a_kept_loss_holds_no_copy_of_the_weight(models, reads):
    output = models[1](**batch())
    weight = weakref.ref(output.logits.fp8_pending.inputs.layer.weight)
    loss = output.loss + (output.logits.logsumexp(-1).mean() if reads else 0)
    loss.backward()
    del output
    assert weight() is None


def test_a_graph_that_is_retained_serves_the_logits_later(models):
    def run(model):
        output = model(**batch())
        output.loss.backward(retain_graph=True)
        output.logits.square().mean().backward()
        return [gradient(model)]

    assert_alike(models, run)


def test_a_head_does_not_learn_its_input_from_scaled_logits():
    model = fp8func.fuse(fp8func.convert(build("granite", logits_scaling=8.0)))
    model(**batch()).loss.backward()
    assert not fp8func.get_state(model)["lm_head"].input.initialized


def test_the_loss_stays_fused_when_accelerate_unwraps_the_model(models):
    accelerator = pytest.importorskip("accelerate").Accelerator(mixed_precision="bf16", cpu=True)
    model = accelerator.unwrap_model(accelerator.prepare(models[1]), keep_fp32_wrapper=False)
    with stages() as counts:
        model(**batch())
    assert counts["loss"] == 1 and fp8func.diagnostics.describe(model).rows[-1]["fused"]

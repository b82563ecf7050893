"""Whatever a model does with its logits, from the second step on the fused loss runs no more of the head's GEMMs."""

import copy
import pickle

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import fp8func
from fp8func.stages import chunks
from tests.fusion.models import VOCABULARY, batch, build, gradient, head_gemms, pair, stages
from tests.helpers import error
from tests.ops.faked import forget

EXACT = fp8func.Recipe(high_precision=("output", "grad_input", "grad_weight"))
CLASSES = 67  # of a padded vocabulary
IDS = batch()["input_ids"]
LABELS = torch.where(IDS % 7 == 0, -100, IDS % CLASSES)


def plain(logits, labels, **options):
    return F.cross_entropy(logits.flatten(0, 1), labels.flatten(), **options)


def z_loss(logits):
    return 0.1 * logits.logsumexp(-1).square().mean()


def entropy(logits):
    with torch.no_grad():
        return torch.special.entr(logits[:, :-1].contiguous().softmax(-1)).mean()


class Model(nn.Module):
    def __init__(self, loss=plain):
        super().__init__()
        torch.manual_seed(0)
        self.embedding, self.body = nn.Embedding(VOCABULARY, 32), nn.Linear(32, 32)
        self.head, self.loss = nn.Linear(32, VOCABULARY), loss

    def forward(self, ids, labels=None):
        logits = self.head(self.body(self.embedding(ids)))
        return logits if labels is None else (self.loss(logits, labels), logits)


def step(model, outside=None):
    loss, logits = model(IDS, LABELS)
    loss = loss if outside is None else loss + outside(logits)
    if loss.requires_grad:
        loss.backward()
    return [loss.detach(), gradient(model)] if loss.requires_grad else [loss]


def assert_alike(ours, theirs, tolerance=1e-5):
    for actual, expected in zip(ours, theirs, strict=True):
        assert error(actual, expected) < tolerance


def capped_and_padded(logits, labels):
    logits = (logits[:, :-1, :CLASSES].float() / 3).tanh() * 2
    return plain(logits.contiguous(), labels[:, 1:], label_smoothing=0.1)


# The model's loss, what its caller adds, and a word of the reason that the loss ends up unfused.
USES = {
    "z-loss inside": (lambda logits, labels: plain(logits, labels) + z_loss(logits), None, "z-loss"),
    "z-loss first": (lambda logits, labels: z_loss(logits) + plain(logits, labels), None, "z-loss"),
    "z-loss outside": (plain, z_loss, "z-loss"),
    "metric inside": (lambda logits, labels: plain(logits, labels) + entropy(logits), None, ""),
    "metric outside": (plain, entropy, ""),
    "metric of a capped loss": (capped_and_padded, entropy, ""),
    "metric of each token's loss": (lambda *args: plain(*args, reduction="none").square().mean(), entropy, "none"),
    "two losses": (lambda logits, labels: plain(logits, labels) + plain(logits, labels.flip(1)), None, "several"),
    "class weights": (lambda *args: plain(*args, weight=torch.arange(float(VOCABULARY))), None, "weights"),
    "checkpointed": (lambda *args: checkpoint(plain, *args, use_reentrant=False), None, "checkpointed"),
    "hook": (plain, lambda logits: logits.requires_grad and bool(logits.register_hook(torch.neg)), "hook"),
}


@pytest.mark.parametrize("name", USES)
def test_training(name):
    loss, outside, reason = USES[name]
    unfused, fused = pair(Model(loss), EXACT)
    for _ in range(3):
        assert_alike(step(fused, outside), step(unfused, outside))
    assert head_gemms(lambda: step(unfused, outside)) == 3
    assert 1 <= head_gemms(lambda: step(fused, outside)) <= 3
    assert reason in fused.fp8_patch.reason
    assert bool(reason) == bool(fused.fp8_patch.reason)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("name", USES)
def test_evaluation(name, mode):
    loss, outside, _ = USES[name]
    unfused, fused = pair(Model(loss), EXACT)
    with mode():
        for _ in range(2):
            assert_alike(step(fused, outside), step(unfused, outside))
        assert head_gemms(lambda: step(fused, outside)) == 1


def test_few_tokens_are_evaluated_with_one_gemm():
    fused = pair(Model(), EXACT)[1]
    with torch.no_grad():
        assert head_gemms(lambda: fused(IDS[:1], LABELS[:1])[1].max()) == 1


RECIPES = {
    "exact": EXACT,
    "exact logits": fp8func.Recipe(high_precision=("output",)),
    "float8": fp8func.Recipe(),
    "rowwise": "rowwise",
}


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("recipe", RECIPES)
@pytest.mark.parametrize("sequences", [1, 9])
def test_evaluation_has_the_loss_of_training_whether_or_not_it_reads_the_logits(sequences, recipe, mode):
    """GPT-2's logits share a large offset. Plain float8 logits round it, and the fused loss takes it out first."""
    model = Model()
    with torch.no_grad():
        model.head.weight += 3
    ids, labels = IDS[:1].repeat(sequences, 1), LABELS[:1].repeat(sequences, 1)
    exact = plain(model(ids), labels)
    fp8func.convert(model.head, RECIPES[recipe])
    fused = fp8func.fuse(model)
    with mode():
        evaluated, logits = fused(ids, labels)
        entropy(logits)
        after_a_read, _ = fused(ids, labels)
    trained, _ = fused(ids, labels)
    assert error(after_a_read, trained) < 1e-6
    assert error(evaluated, trained) < 1e-6
    assert error(evaluated, exact) < 2e-3


COMPOSITES = {
    "flatten": lambda logits: logits.flatten(0, 1),
    "unflatten": lambda logits: logits.flatten(0, 1).unflatten(0, (2, -1)).flatten(0, 1),
    "reshape_as": lambda logits: logits.reshape_as(torch.empty(IDS.numel(), VOCABULARY)),
    "type_as": lambda logits: logits.type_as(torch.empty(0)).view(-1, VOCABULARY),
    "divide": lambda logits: logits.divide(2).view(-1, VOCABULARY),
}


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("name", COMPOSITES)
def test_composite_operators_leave_the_loss_fused(name, mode):
    model = Model(lambda logits, labels: F.cross_entropy(COMPOSITES[name](logits), labels.flatten()))
    unfused, fused = pair(model, EXACT)
    with mode(), stages() as counts:
        assert_alike(step(fused), step(unfused))
    assert counts["loss"] == 1


@pytest.fixture
def several_chunks(monkeypatch):
    monkeypatch.setattr(chunks, "LOGIT_BYTES", 1)
    forget()
    yield
    forget()


@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("recipe", RECIPES)
@pytest.mark.parametrize("loss", [plain, capped_and_padded])
def test_a_loss_that_shares_its_logits(loss, recipe, autocast, several_chunks):
    def run(model):
        with torch.autocast("cpu", enabled=autocast):
            loss, logits = model(IDS.repeat(9, 1), LABELS.repeat(9, 1))
        loss.backward()
        return loss.detach(), logits.detach() + 0, gradient(model)

    reference, model = Model(loss), Model(loss)
    fp8func.convert(model.body, EXACT)
    fp8func.fuse(fp8func.convert(model, RECIPES[recipe], filter_fn=lambda _, name: name == "head"))
    tolerance = 0.08 if recipe != "exact" else 0.01 if autocast else 1e-5
    for _ in range(3):
        with stages() as counts:
            ours = run(model)
        assert counts["loss"] == 1
        assert_alike(ours, run(reference), tolerance)
        fp8func.update_model(model)


def test_a_head_that_shares_float8_logits_learns_its_own_weight():
    def learned(model):
        step(model, entropy)
        fp8func.update_model(model)
        step(model, entropy)
        return fp8func.get_state(model)["head"].weight.amax_history[0]

    assert torch.equal(*map(learned, pair(Model(), filter_fn=None)))


@pytest.mark.parametrize("recipe", RECIPES)
@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_a_padded_vocabulary_stays_fused(recipe, reduction):
    def loss(logits, labels):
        return plain(logits[..., :70][..., :CLASSES].float(), labels, reduction=reduction, label_smoothing=0.1).sum()

    reference, model = Model(loss), Model(loss)
    fp8func.convert(model.body, EXACT)
    fp8func.fuse(fp8func.convert(model, RECIPES[recipe], filter_fn=lambda _, name: name == "head"))
    for each in (reference, model):
        each.head.weight.data[CLASSES:] = 100.0  # so that a padded row would show, in the scale too
    for _ in range(2):
        assert_alike(step(model), step(reference), 1e-5 if recipe == "exact" else 0.08)
        assert not model.fp8_patch.reason
    model(IDS, LABELS)[0].backward()
    assert not model.head.weight.grad[CLASSES:].any()
    assert not model.head.bias.grad[CLASSES:].any()


@pytest.mark.parametrize("outside", [entropy, z_loss])
def test_a_head_that_is_stored_in_float8(outside):
    unfused = fp8func.to_inference(fp8func.convert(Model(capped_and_padded)))
    fused = fp8func.fuse(copy.deepcopy(unfused))
    for _ in range(2):
        assert_alike(step(fused, outside), step(unfused, outside), 0.08)
    assert bool(fused.fp8_patch.reason) == (outside is z_loss)


def test_a_target_in_the_padding_raises():
    fused = pair(Model(lambda logits, labels: plain(logits[..., :20], labels)))[1]
    with pytest.raises(RuntimeError, match="out of range"):
        fused(IDS, LABELS)


def test_what_evaluation_reads_changes_nothing_in_training():
    fused = pair(Model(), EXACT)[1]
    with torch.no_grad():
        step(fused, entropy)
    logits = fused(IDS, LABELS)[1]
    assert head_gemms(logits.max) == 1


@pytest.mark.parametrize("anew", [fp8func.fuse, copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_model_finds_out_anew(anew):
    fused = pair(Model(), EXACT)[1]
    step(fused, z_loss)
    with stages() as counts:
        step(fused)
        assert not counts["loss"]
        step(anew(fused))
    assert counts["loss"] == 1


@pytest.mark.parametrize("use_reentrant", [False, True])
@pytest.mark.parametrize("name", ["z-loss inside", "two losses", "metric inside"])
def test_a_checkpoint_repeats_each_call_as_it_first_ran(name, use_reentrant):
    """The second call's backward pass comes after the first has taught the model, and after the third call."""

    def run(model):
        def forward():
            scale = torch.ones((), requires_grad=True)
            return checkpoint(lambda scale: model(IDS, LABELS)[0] * scale, scale, use_reentrant=use_reentrant)

        first, second = forward(), forward()
        first.backward()
        third = forward()
        second.backward()
        third.backward()
        return gradient(model), torch.tensor(float(head_gemms(lambda: forward().backward())))

    (expected, most), (actual, gemms) = map(run, pair(Model(USES[name][0]), EXACT))
    assert error(actual, expected) < 1e-5
    assert gemms <= most + 2 * (not USES[name][2] and not use_reentrant)  # a fused loss's forward pass has all three


@pytest.mark.parametrize("use_reentrant", [False, True])
def test_a_head_that_is_checkpointed_with_its_loss_stays_fused(use_reentrant):
    class Checkpointed(Model):
        def forward(self, ids, labels):
            hidden = self.body(self.embedding(ids))
            return checkpoint(lambda x: plain(self.head(x), labels), hidden, use_reentrant=use_reentrant), None

    unfused, fused = pair(Checkpointed(), EXACT)
    for _ in range(2):
        assert_alike(step(fused), step(unfused))
        assert not fused.fp8_patch.reason


def test_logits_that_are_shared_are_still_those_from_before_the_step():
    def run(model):
        for _ in range(2):
            output = model(**batch())
            output.loss.backward()
            torch.optim.SGD(model.parameters(), 0.1).step()
            logits = output.logits.detach() + 0
        return logits, gradient(model)

    assert_alike(*map(run, pair(build("llama"), EXACT)), 1e-4)


def test_reasons():
    fused = pair(Model(), EXACT)[1]
    fused(IDS)
    assert "without labels" in fused.fp8_patch.reason
    with fused.head.register_forward_hook(lambda *_: None):
        fused(IDS, LABELS)
    assert "hook is on the head" in fused.fp8_patch.reason
    fused(IDS, LABELS)
    assert not fused.fp8_patch.reason
    fused.loss = lambda logits, labels: None
    fused(IDS, LABELS)
    assert "does not give the logits to F.cross_entropy" in fused.fp8_patch.reason

"""`linear_cross_entropy` against torch's loss in float64."""

import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
from torch.utils.flop_counter import FlopCounterMode

import fp8func
from fp8func import Delayed, Dynamic, Recipe, Static
from fp8func.ops.gemm import reference as gemm_reference
from fp8func.stages import chunks
from tests.functional.layer import PRESETS, assert_within, saved_tensors
from tests.helpers import assert_identical, error

EXACT_LOGITS = {name: getattr(Recipe, name)(high_precision=("output",)) for name in PRESETS}
PLAIN = Recipe(high_precision=("output", "grad_input", "grad_weight"))
RECIPES = {name: getattr(Recipe, name)() for name in PRESETS} | {
    "exact logits": EXACT_LOGITS["delayed"],
    "exact grad_input": Recipe(high_precision=("grad_input",)),
    "exact grad_weight": Recipe.rowwise(high_precision=("grad_weight",), higher_order=True),
    "e4m3 gradient": Recipe(input=Static(amax=8.0), weight=Dynamic(), grad_output=Delayed(torch.float8_e4m3fn)),
    "e5m2 weight": Recipe(weight=Delayed(torch.float8_e5m2), grad_output=Dynamic(torch.float8_e4m3fn)),
}
OPTIONS = {
    "default": {},
    "sum": {"reduction": "sum", "ignore_index": 3},
    "none": {"reduction": "none"},
    "smoothing": {"label_smoothing": 0.2},
    "softcap": {"softcap": 2.0},
    "all": {"reduction": "none", "label_smoothing": 0.1, "softcap": 3.0},
    "z_loss": {"z_loss": 0.05},
    "padded": {"num_classes": 400, "label_smoothing": 0.1, "reduction": "sum"},
    "pre-training": {"z_loss": 0.05, "num_classes": 400, "reduction": "none", "label_smoothing": 0.1, "softcap": 3.0},
}


@pytest.fixture(autouse=True)
def small_chunks(monkeypatch):
    """Three chunks of tokens, and three slices of classes of which the last is ragged."""
    monkeypatch.setattr(chunks, "LOGIT_BYTES", 1)
    monkeypatch.setattr(chunks, "CLASSES", 256)


def problem(device="cpu", dtype=torch.float32, tokens=(3, 100), classes=523, ignored=-100):
    x, w, bias = torch.randn(*tokens, 128) + 0.5, torch.randn(classes, 128) / 6 + 0.05, torch.randn(classes)
    target = torch.randint(classes // 2, tokens).masked_fill(torch.rand(tokens) < 0.1, ignored)
    return *(t.to(device, dtype) for t in (x, w, bias)), target.to(device)


def differentiate(loss_of, *leaves):
    leaves = [t.detach().requires_grad_() for t in leaves]
    loss = loss_of(*leaves)
    cotangent = torch.randn(loss.shape, generator=torch.Generator().manual_seed(0), dtype=torch.float32)
    return loss.detach(), *torch.autograd.grad(loss, leaves, cotangent.to(loss))


def reference(x, w, bias, target, softcap=None, z_loss=0.0, num_classes=None, **options):
    def loss_of(x, w, bias):
        logits = F.linear(x, w, bias)[..., :num_classes]
        logits = logits if softcap is None else softcap * torch.tanh(logits / softcap)
        loss = F.cross_entropy(logits.reshape(-1, logits.shape[-1]), target.flatten(), **options)
        if z_loss:
            counted = target.flatten() != options.get("ignore_index", -100)
            z = z_loss * counted * logits.logsumexp(-1).flatten().square()
            loss = loss + (z if loss.ndim else z.sum() / (1 if options.get("reduction") == "sum" else counted.sum()))
        return loss.view(target.shape) if loss.ndim else loss

    return differentiate(loss_of, x.double(), w.double(), bias.double())


def ours(x, w, bias, target, recipe, function=fp8func.linear_cross_entropy, **options):
    state = fp8func.init_state(recipe, device=x.device)
    return differentiate(lambda x, w, bias: function(x, w, target, state, bias=bias, **options)[0], x, w, bias)


@pytest.mark.parametrize("options", OPTIONS)
def test_in_high_precision_it_is_torchs_loss(device, options):
    args = problem(device, ignored=OPTIONS[options].get("ignore_index", -100))
    assert_within(ours(*args, PLAIN, **OPTIONS[options]), reference(*args, **OPTIONS[options]), 1e-5)


@pytest.mark.parametrize("options", ["default", "all"])
@pytest.mark.parametrize("recipe", RECIPES)
def test_every_recipe(device, recipe, options):
    args = problem(device, torch.bfloat16)
    actual, expected = ours(*args, RECIPES[recipe], **OPTIONS[options]), reference(*args, **OPTIONS[options])
    assert [t.dtype for t in actual] == [torch.float32] + [torch.bfloat16] * 3
    assert_within(actual[0], expected[0], 0.003 if recipe == "exact logits" else 0.02)
    assert_within(actual, expected, 0.05)


@pytest.mark.parametrize("level", [0, -20], ids=["ordinary", "negative factor"])
@pytest.mark.parametrize("recipe", ["delayed", "rowwise", "exact logits", "exact grad_input"])
def test_z_loss_sees_the_row_that_all_classes_share(device, recipe, level):
    x, w, bias, target = problem(device)
    args, options = (x, w + 2 * w[0], bias + level, target), {"z_loss": 0.1, "num_classes": 500}
    actual, expected = ours(*args, RECIPES[recipe], **options), reference(*args, **options)
    assert_within(actual[0], expected[0], 0.005)
    assert_within(actual, expected, 0.06)
    assert not (actual[2][500:].any() or actual[3][500:].any())


def test_z_loss_and_num_classes_add_no_gemm_and_compile(device):
    args, options, flops = problem(device), {"z_loss": 0.05, "num_classes": 400}, []
    for each in ({}, options):
        with FlopCounterMode(display=False) as counter:
            ours(*args, Recipe(), **each)
        flops.append(counter.get_total_flops())
    assert flops[1] * 523 == flops[0] * 400
    compiled = torch.compile(fp8func.linear_cross_entropy, fullgraph=True, backend="aot_eager")
    assert_within(ours(*args, Recipe(), compiled, **options), ours(*args, Recipe(), **options), 1e-4)


def test_diagnose_fn_keeps_the_z_loss():
    x, w, bias, target = problem()
    losses = []

    def loss_fn(w, state):
        loss, state = fp8func.linear_cross_entropy(x, w, target, state, bias=bias, z_loss=0.05, num_classes=400)
        losses.append(loss)
        return loss, state

    fp8func.diagnostics.diagnose_fn(loss_fn, w, fp8func.init_state(), recipes="delayed")
    assert_within(losses[0], reference(x, w, bias, target, z_loss=0.05, num_classes=400)[0], 1e-5)


def test_bad_z_loss_and_num_classes():
    args = problem()
    for options in [
        *({"z_loss": value} for value in (-1.0, float("nan"), torch.ones(()))),
        *({"num_classes": value} for value in (0, 524, 4.0, True)),
        {"z_loss": 0.1, "softcap": 30.0, "label_smoothing": 0.1},
    ]:
        with pytest.raises(ValueError, match=next(iter(options))):
            ours(*args, Recipe(), **options)
    with pytest.raises(RuntimeError, match="out of range"):
        ours(*args, Recipe(), num_classes=10)


@pytest.mark.parametrize("smoothing", [0.0, 0.1])
@pytest.mark.parametrize(
    "recipe",
    [*EXACT_LOGITS.values(), Recipe(grad_output=Dynamic(torch.float8_e4m3fn), high_precision=("output",))],
    ids=str,
)
def test_rare_classes_keep_their_gradient(device, recipe, smoothing):
    x, w, bias, target = problem(device)
    bias[261:] -= 11

    def grad(loss_of):
        return differentiate(loss_of, w)[1][261:]

    state, options = fp8func.init_state(recipe, device=device), {"label_smoothing": smoothing}
    actual = grad(lambda w: fp8func.linear_cross_entropy(x, w, target, state, bias=bias, **options)[0])
    expected = grad(lambda w: F.cross_entropy(F.linear(x, w, bias).flatten(0, 1), target.flatten(), **options))
    assert ((actual - expected).norm(dim=1) / expected.norm(dim=1)).median() < 0.05


def test_a_row_that_all_classes_and_tokens_share_costs_nothing(device):
    x, w, bias, target = problem(device)
    args = (x + 5 * torch.randn_like(x[0, 0]).sign() / 6, w + 10 * w[0], bias, target)
    assert_within(ours(*args, Recipe())[:2], reference(*args)[:2], 0.05)


@pytest.mark.parametrize("recipe", [PLAIN, EXACT_LOGITS["delayed"]], ids=["plain", "float8"])
def test_the_weights_gradient_is_as_accurate_over_many_chunks(device, recipe, monkeypatch):
    x, w, bias, target = problem(device, torch.bfloat16, (8192,), 144)
    args = (x + 3 * torch.randn_like(x[0]), w / 16, bias, target)
    expected, many = reference(*args)[2], ours(*args, recipe)[2]
    monkeypatch.setattr(chunks, "LOGIT_BYTES", 2**30)
    assert error(many, expected) < 1.05 * error(ours(*args, recipe)[2], expected) < 0.01


@pytest.mark.parametrize(
    ("tokens", "classes"), [((), 5), ((1,), 2), ((129,), 256), ((7,), 50257), ((2,), 262144)], ids=str
)
def test_shapes(device, tokens, classes, monkeypatch):
    monkeypatch.setattr(chunks, "CLASSES", 32768)
    args = problem(device, tokens=tokens, classes=classes, ignored=0)
    assert_within(ours(*args, EXACT_LOGITS["delayed"]), reference(*args), 0.08)


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@pytest.mark.parametrize("tokens", [(0,), (40,)], ids=["no token", "all ignored"])
def test_nothing_to_learn_from_gives_what_torch_gives(device, tokens, reduction):
    x, w, bias, target = problem(device, tokens=tokens)
    args = (x, w, bias, target.fill_(-100))
    expected = [t.float() for t in reference(*args, reduction=reduction)]
    assert_identical(list(ours(*args, Recipe(), reduction=reduction)), expected)


def test_masked_classes_and_a_confident_model(device):
    x, w, bias, target = problem(device, ignored=0)
    bias[261:] = -torch.inf
    x = x + 6 * w[target]
    assert_within(ours(x, w, bias, target, EXACT_LOGITS["delayed"]), reference(x, w, bias, target), 0.05)


@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_the_state_records_and_predicts(device, reduction):
    x, w, _, target = problem(device)

    def loss_fn(params, state):
        loss, state = fp8func.linear_cross_entropy(*params, target, state, reduction=reduction)
        return 3 * loss.sum(), state

    state, results = fp8func.init_state(device=device), []
    for _ in range(2):
        (loss, state), grads = fp8func.value_and_grad(loss_fn)((x, w), state)
        state = fp8func.update_state(state)
        results.append((loss, grads))
    share = 1 if reduction == "none" else 1 / (target >= 0).sum()
    seen = [operand.amax_history[2] for operand in (state.input, state.weight, state.grad_output)]
    assert_within(
        seen,
        [x.abs().max(), (w - w[target[target >= 0]].mean(0)).abs().max(), torch.as_tensor(3.0 * share, device=device)],
        0.01,
    )
    assert_within(*results, 0.01)


@pytest.mark.parametrize(("trained", "gemms"), [("", 1), ("x", 2), ("w", 2), ("x w", 3)])
def test_only_the_work_that_is_needed(trained, gemms, monkeypatch):
    x, w, _, target = problem(tokens=(128,), classes=256)
    calls, matmul = [], gemm_reference.matmul
    monkeypatch.setattr(gemm_reference, "matmul", lambda *args: calls.append(1) or matmul(*args))
    x, w = x.requires_grad_("x" in trained or not trained), w.requires_grad_("w" in trained)
    with torch.set_grad_enabled(bool(trained)), FlopCounterMode(display=False) as counter:
        loss, _ = fp8func.linear_cross_entropy(x, w, target, fp8func.init_state())
        if trained:
            loss.backward()
    assert len(calls) == gemms and counter.get_total_flops() == gemms * 2 * 128 * 128 * 256


@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_no_logits_are_held(reduction):
    x, w, _, target = problem()
    leaves, state = (x.requires_grad_(), w.requires_grad_()), fp8func.init_state()
    saved = saved_tensors(lambda: fp8func.linear_cross_entropy(*leaves, target, state, reduction=reduction))
    assert max(t.numel() for t in saved) == w.numel()


def test_a_weight_tied_to_the_embedding_and_two_backward_passes():
    _, table, _, target = problem(ignored=0)
    state = fp8func.init_state(EXACT_LOGITS["delayed"])
    loss, _ = fp8func.linear_cross_entropy(table.requires_grad_()[target.flip(0)], table, target, state)
    first, second = (torch.autograd.grad(loss * factor, table, retain_graph=True)[0] for factor in (1, 2))
    exact = F.cross_entropy((table[target.flip(0)] @ table.T).flatten(0, 1), target.flatten())
    assert error(first, torch.autograd.grad(exact, table)[0]) < 0.03 and error(2 * first, second) < 1e-6


@pytest.mark.parametrize("recipe", ["delayed", "blockwise"])
def test_a_weight_cast_once(device, recipe):
    x, w, bias, target = problem(device)

    def function(x, w, target, state, bias):
        cast, state = fp8func.quantize_weight(w, state)
        return fp8func.linear_cross_entropy(x, cast, target, state, bias=bias)

    assert_within(ours(x, w, bias, target, recipe, function), reference(x, w, bias, target), 0.06)


@pytest.mark.parametrize("recipe", [PLAIN, EXACT_LOGITS["delayed"]], ids=["plain", "float8"])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_autocast_with_a_grad_scaler(device, dtype, recipe):
    x, w, bias, target = problem(device)
    bias[261:] -= 11
    hidden, weight = x.to(dtype).requires_grad_(), w.clone().requires_grad_()
    scaler, optimizer = torch.amp.GradScaler(device, 2.0**40, backoff_factor=2.0**-26), torch.optim.SGD([weight], 0.0)
    for overflows in (True, False):
        hidden.grad = weight.grad = None
        with torch.autocast(device, dtype):
            loss, _ = fp8func.linear_cross_entropy(
                hidden, weight, target, fp8func.init_state(recipe, device=device), bias=bias
            )
        scaler.scale(loss).backward()
        assert hidden.grad.isfinite().all() != (overflows and dtype == torch.float16)
        scaler.step(optimizer)
        scaler.update(2.0**14)
    expected = torch.autograd.grad(
        F.cross_entropy(F.linear(x, w.requires_grad_(), bias).flatten(0, 1), target.flatten()), w
    )[0]
    assert error(weight.grad, expected) < 0.03 and error(weight.grad[261:], expected[261:]) < 0.06


@pytest.mark.parametrize("options", ["default", "all"])
def test_compiled_with_any_token_count(device, options):
    backend = "inductor" if device == "cuda" else "aot_eager"
    function = torch.compile(fp8func.linear_cross_entropy, fullgraph=True, backend=backend, dynamic=True)
    for i, tokens in enumerate((300, 77)):
        args = problem(device, torch.bfloat16, (tokens,))
        with torch.compiler.set_stance("fail_on_recompile" if i else "default"):
            actual = ours(*args, Recipe(), function, **OPTIONS[options])
        assert_within(actual, ours(*args, Recipe(), **OPTIONS[options]), 5e-3 if device == "cuda" else 1e-7)


@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_transforms(reduction):
    x, w, _, target = problem(tokens=(20,))
    state = fp8func.init_state(Recipe(higher_order=reduction == "none"))

    def loss_fn(w, state):
        loss, state = fp8func.linear_cross_entropy(x, w, target, state, reduction=reduction)
        return loss.sum(), state

    def loss(w):
        return loss_fn(w, state)[0]

    expected = fp8func.value_and_grad(loss_fn)(w, state)
    step = torch.compile(fp8func.value_and_grad(loss_fn), fullgraph=True, backend="aot_eager")
    assert_identical((step(w.clone().requires_grad_(), state), torch.func.grad(loss)(w)), (expected, expected[1]))
    assert_identical(fp8func.value_and_grad(fp8func.remat(loss_fn))(w, state)[1], expected[1])
    assert len(fp8func.diagnostics.diagnose_fn(loss_fn, w, state).rows) == 4
    for refused in (
        lambda: torch.vmap(loss)(w[None]),
        lambda: torch.func.jvp(loss, (w,), (w,)),
        lambda: torch.func.grad(lambda w: torch.func.grad(loss)(w).sum())(w),
    ):
        with pytest.raises((NotImplementedError, RuntimeError), match=r"linear_cross_entropy.*F\.cross_entropy"):
            refused()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"target": torch.tensor([0, 5])}, "out of range"),
        ({"target": torch.tensor([-1, 0])}, "out of range"),
        ({"target": torch.zeros(2)}, "class indices"),
        ({"target": torch.zeros(3, dtype=torch.long)}, r"\(2,\)"),
        ({"reduction": "average"}, "reduction"),
        ({"label_smoothing": 2}, "label_smoothing"),
        ({"softcap": 0}, "softcap"),
        ({"state": {}}, "LinearState"),
        ({"w": torch.ones(5, 7)}, "in_features"),
    ],
    ids=str,
)
def test_bad_input(change, message):
    given = {
        "x": torch.ones(2, 8),
        "w": torch.ones(5, 8),
        "target": torch.tensor([0, 1]),
        "state": fp8func.init_state(),
    }
    with pytest.raises((TypeError, ValueError, RuntimeError), match=message):
        fp8func.linear_cross_entropy(**given | change)


@pytest.mark.gpu
def test_a_target_out_of_range_fails_on_the_gpu():
    """In a process of its own, which the failure ends."""
    program = (
        "import torch, fp8func; x = torch.ones(16, 16).cuda(); target = torch.full((16,), 2**40).cuda();"
        "print(fp8func.linear_cross_entropy(x, x, target, fp8func.init_state(device='cuda'))[0].item())"
    )
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert done.returncode and "out of range" in done.stdout + done.stderr


@pytest.mark.gpu
@pytest.mark.parametrize("recipe", [Recipe(), EXACT_LOGITS["rowwise"], PLAIN], ids=str)
def test_it_is_deterministic_and_never_waits(recipe):
    x, w, bias, target = problem("cuda", torch.bfloat16, (4000,))
    leaves, state = [t.requires_grad_() for t in (x, w, bias)], fp8func.init_state(recipe, device="cuda")

    def step():
        return torch.autograd.grad(fp8func.linear_cross_entropy(x, w, target, state, bias=bias)[0], leaves)

    expected = step()
    torch.cuda.set_sync_debug_mode("error")
    try:
        actual = step()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert_identical(actual, expected)


@pytest.mark.gpu
def test_more_than_2_to_the_31_logits(monkeypatch):
    monkeypatch.undo()
    x, w, bias, target = problem("cuda", torch.bfloat16, (8448,), 262144)
    actual = ours(x, w, bias, target, EXACT_LOGITS["delayed"], reduction="sum")
    parts = [reference(a, w, bias, b, reduction="sum") for a, b in zip(x.split(256), target.split(256), strict=True)]
    loss, grad_x, grad_w, grad_bias = zip(*parts, strict=True)
    assert_within(actual, (sum(loss), torch.cat(grad_x), sum(grad_w), sum(grad_bias)), 0.04)


def test_a_static_amax_that_fits_the_input_never_clips():
    x, w, bias, target = problem()
    x[..., 0], x[:, ::16, 0] = 30, -30
    args, recipe = (x, w * 0.3, bias, target), Recipe(input=Static(amax=32.0))
    assert (ours(*args, recipe, reduction="none")[0] - reference(*args, reduction="none")[0]).abs().max() < 0.6


@pytest.mark.parametrize("exact", ["output", "grad_input"])
def test_a_weight_cast_once_is_not_used_for_exact_gemms(exact):
    def function(x, w, target, state, bias):
        cast, state = fp8func.quantize_weight(w, state)
        return fp8func.linear_cross_entropy(x, cast, target, state, bias=bias)

    x, w, bias, target = problem()
    args = x, w + 1, bias, target
    assert error(ours(*args, Recipe(high_precision=(exact,)), function)[1], reference(*args)[1]) < 0.03


def test_an_unguarded_state_does_not_scale_the_centred_weight_by_the_whole_one():
    x, w, _, target = problem()
    w, recipe = w / 3000 + 1, Recipe(weight=Delayed(guard=False), high_precision=("output",))
    x, state = x.requires_grad_(), fp8func.init_state(recipe)
    for _ in range(2):
        loss, state = fp8func.linear_cross_entropy(x, w, target, state, reduction="none")
        state = fp8func.update_state(state)
    exact = F.cross_entropy(F.linear(x.double(), w.double()).flatten(0, 1), target.flatten(), reduction="sum")
    assert error(*torch.autograd.grad(loss.sum(), x), *torch.autograd.grad(exact, x)) < 0.02


def test_a_mean_over_any_count_is_not_biased_in_bfloat16(device):
    """1 / 251 is 0.34% from the nearest bfloat16."""
    x, w, bias, target = problem(device, torch.bfloat16, (251,), ignored=0)
    loss, state = fp8func.linear_cross_entropy, fp8func.init_state(PLAIN, device=device)
    losses = [loss(x, w.requires_grad_(), target, state, bias=bias, reduction=each)[0] for each in ("mean", "sum")]
    mean, total = (torch.autograd.grad(each, w)[0].double() for each in losses)
    assert ((mean * total).sum() / total.square().sum()).item() * 251 == pytest.approx(1, abs=1e-3)

"""Runs the kernels' host code with no GPU: `compile` builds each for sm_90, `interpret` checks its indexing,
and `simulate` and `experts` train a block and some experts by the plans that a GPU would get.

A program of its own, because Triton reads TRITON_INTERPRET when it is imported.
"""

import collections
import functools
import itertools
import re
import sys
from unittest import mock

import torch
import triton
from torch import nn
from triton.backends.compiler import GPUTarget

import fp8func
from fp8func import compat, ops, tracing
from fp8func.distributed import shard
from fp8func.nn.projection import run_together
from fp8func.ops import Float8, exact, launch, support, verify
from fp8func.ops.attention import repeat, rotary
from fp8func.ops.casts import launches, unquantized
from fp8func.ops.casts.producers import norm
from fp8func.ops.gemm import cublaslt, grouped, scaled
from fp8func.ops.gemm.batched import batched_matmul
from fp8func.stages.call import Adapter, Call
from tests.functional.layer import integers
from tests.functional.test_fused import FUNCTIONS
from tests.fusion.models import Block
from tests.helpers import assert_identical, error
from tests.ops import grouped_cases, simulated, small_cases, step_cases
from tests.ops.cases import (
    GUARDED,
    JOINED,
    NORMS,
    PREDICTIONS,
    PRODUCERS,
    SPECS,
    SUMMED,
    SUMMED_PRODUCERS,
    arguments,
    assert_column_sums,
    assert_gated_sums,
    assert_joined_sums,
    assert_norm_cast,
    assert_norm_gradients,
    by_gated_kernel,
    by_kernel,
    by_reference,
    gated_calls,
    joined_and_by_reference,
    joined_calls,
    junk_arguments,
    like_products,
    norm_case,
    norm_source,
    one_by_one,
)


def rotate(*tensors):
    with mock.patch.object(support, "has_triton", lambda device: True):
        return rotary.rotate(*tensors)


def repeated(width, repeats=3):
    """Results and gradients by the kernel, and by torch. Small integers have exact sums."""
    given = [torch.randint(9, (2, 37, heads, width)).float().transpose(1, 2) for heads in (2 * repeats, 2, 2)]
    given = tuple(x.requires_grad_() for x in given)
    targets = tuple(repeat.Target(2 * repeats, torch.float16, by_token) for by_token in (True, False, False))
    grads = [torch.randint(9, given[0].shape).half() for _ in given]
    with mock.patch.object(support, "has_triton", lambda device: True):
        results = repeat.repeat_heads(given, targets), tuple(map(repeat.reference, given, targets))
        return [(ys, torch.autograd.grad(ys, given, grads)) for ys in results]


def multiply_together(form, fast, products, dtype):
    with mock.patch.object(scaled, "is_native", lambda *_: True), mock.patch.object(cublaslt, "_library", lambda: True):
        return ops.matmul_together(ops.GemmSpec((0, 0), (0, 0), dtype, fast, False), products, form == "grad_input")


def compile_all(variants):
    """Builds the first `variants` launches of each kernel."""
    target = GPUTarget("cuda", 90, 32)
    driver = mock.Mock(get_current_target=lambda: target, get_current_device=lambda: 0)
    triton.runtime.driver.set_active(driver)
    built, counts = {}, collections.Counter()

    def build(kernel, *args, **options):
        assert "enable_fp_fusion" in options, f"{kernel.fn.__name__} depends on a default that Triton 3.10 reverses"
        counts[kernel.fn] += 1
        if counts[kernel.fn] <= variants:
            compiled = kernel.warmup(*args, grid=(1,), **options)
            built[compiled.hash] = compiled

    def launcher_of_nothing(kernel, examples, options, device):
        build(kernel, *examples, **options)
        return launch.Launcher(lambda *_: None, (), list)

    launch.compile_kernel = launcher_of_nothing
    with mock.patch.object(triton.JITFunction, "__getitem__", lambda kernel, grid: functools.partial(build, kernel)):
        for spec in [SUMMED["gradient"], *(SPECS | PRODUCERS).values(), *SUMMED.values(), *SUMMED_PRODUCERS.values()]:
            dtype = torch.float32 if spec.rule.via_bfloat16 else torch.bfloat16
            launches.cast(spec, *arguments(torch.randn(256, 4096, dtype=dtype), spec))
        data, scale = torch.zeros(2, 128, 128, dtype=torch.float8_e4m3fn), torch.ones(2)
        for spec in (PRODUCERS["softmax"], PRODUCERS["softmax-rowwise"]):
            source = arguments(torch.randn(256, 4096, dtype=torch.bfloat16), spec)[0]
            unquantized.sums_by_kernel(spec, source), unquantized.produce_by_kernel(spec, source, torch.bfloat16)
        launches.transpose(None, data[0])
        for sums in ("", "float32"):
            by_gated_kernel(*gated_calls(torch.randn(256, 4096, dtype=torch.bfloat16), sums=(sums, sums)))
        for name in JOINED:
            joined_and_by_reference(joined_calls(name, [torch.randn(256, n) for n in (4096, 128)]))
        for form, fast in [("output", True), ("grad_input", False), ("grad_weight", False)]:
            multiply_together(form, fast, like_products(form, 300, torch.bfloat16, "cpu"), "bfloat16")
        for kind in NORMS:
            norm.gradients_by_kernel(None, norm_case(kind, 64, 2048, torch.bfloat16, torch.float32, "cpu")[0])
        step_cases.by_kernels(*step_cases.operands(GUARDED, 16, "cpu"))
        x, table = torch.randn(2, 3, 5, 64), torch.randn(1, 5, 64)
        rotate(x, x[:, :1], table, table)
        repeated(64)
        with mock.patch.object(compat, "assert_async", lambda *_: None):  # no kernel has written what it reads
            small_cases.target_passes(300, 0.3, "cpu", False)
        for rank in (16, 96):
            small_cases.low_rank_products(300, 1024, rank, torch.bfloat16, "cpu")
        batched_matmul(Float8(data, scale), Float8(data, scale), torch.ones(2, 128), torch.bfloat16, False)
        exact.scale_by_kernel(True, x, scale[0], x.clone())
        for run, _ in grouped_cases.routes("cpu"):
            run()
        for name in grouped_cases.PRODUCTS:
            for run, _ in grouped_cases.products(name, [700], 1024, 256, torch.bfloat16, "cpu"):
                run()
        if support.triton_release() in support.GLUON_RELEASES:
            from fp8func.ops.gemm import grouped_hopper

            dtypes = itertools.cycle([torch.float32, torch.bfloat16])
            for name, dtype in zip(reversed(grouped_cases.FLOAT8_PRODUCTS), dtypes, strict=False):
                for run, _ in grouped_cases.products(name, [700], 1024, 256, dtype, "cpu", grouped_hopper):
                    run()
        for spec in grouped_cases.WEIGHTED.values():
            source = grouped_cases.activation_case("weighted_grad", 128, 256, torch.bfloat16, "cpu")[1]
            launches.cast(spec, source, ops.Scales(), ops.Amaxes())
        for name in grouped_cases.ACTIVATIONS:
            spec, source, _ = grouped_cases.activation_case(name, 128, 256, torch.bfloat16, "cpu")
            unquantized.produce_with_sums_by_kernel(spec, source, torch.bfloat16)
        for run, _ in grouped_cases.sums(torch.bfloat16, "cpu"):
            run()
    assert all(
        compiled.metadata.shared <= support.properties(0).shared_memory_per_block_optin for compiled in built.values()
    )
    return built.values()


def interpret_all():
    """Powers of two need no rounding, in which the interpreter's arithmetic may differ from a GPU's."""
    for name, spec in SPECS.items():
        spec = spec._replace(rule=spec.rule._replace(power_of_two=spec.rule.kind != "static", amax=56.0))
        for shape in [(150, 260), (2, 20, 130)]:
            x = 2.0 ** torch.randint(-3, 3, shape) * torch.randn(shape).sign()
            x[..., 130:, :] *= 4
            for prediction in PREDICTIONS.values() if spec.rule.guard else [2.0]:
                args = arguments(x, spec, prediction)
                assert_identical(by_kernel(spec, args), by_reference(spec, args))
        if name in ("guarded", "classic"):
            for args in junk_arguments(x[0], spec):
                assert_identical(by_kernel(spec, args), by_reference(spec, args))
        print(name)
    for name, shape in itertools.product(("softmax", "softmax-rowwise"), [(5, 130), (19, 9000)]):
        spec = PRODUCERS[name]._replace(emulate=True)
        source = arguments(torch.randn(shape) * 3, spec)[0]
        torch.testing.assert_close(
            unquantized.sums_by_kernel(spec, source), unquantized.softmax_sums(spec, source), rtol=1e-4, atol=1e-3
        )
        torch.testing.assert_close(
            unquantized.produce_by_kernel(spec, source, torch.float32), unquantized.produce(spec, source, torch.float32)
        )
    for length in (37, 5):
        q, k = torch.randn(2, length, 3, 20).transpose(1, 2), torch.randn(2, 2, length, 20)
        leaves, tables = (q.requires_grad_(), k.requires_grad_()), torch.randn(2, 2, length, 20).unbind()
        grads = [torch.randn(x.shape) for x in leaves]
        results = rotate(*leaves, *tables), tuple(rotary.reference(x, *tables) for x in leaves)
        assert_identical(*((ys, torch.autograd.grad(ys, leaves, grads)) for ys in results))
    assert_identical(*repeated(20))
    for rule, length in step_cases.CASES:
        operands = step_cases.operands(rule, length, "cpu")
        assert_identical(step_cases.by_reference(*operands), step_cases.by_kernels(*operands))
    for predictions in [(64.0, 2.0**-4), (0.0, 64.0)]:
        calls = gated_calls(torch.randn(70, 140), "relu2", predictions=predictions)
        assert_identical(by_gated_kernel(*calls), [launches.cast(*call) for call in calls])
    for name, shapes in itertools.product(JOINED, [[(70, 260), (70, 20), (70, 130)], [(70, 260), (33, 20)]]):
        calls = joined_calls(name, [2.0 ** torch.randint(-3, 3, shape) for shape in shapes])
        assert_identical(*joined_and_by_reference(calls))
    for form in ("output", "grad_input", "grad_weight"):
        products = like_products(form, 150, torch.float32, "cpu")
        expected = one_by_one(ops.GemmSpec((0, 0), (0, 0), "float32", False, True), products, form == "grad_input")
        assert max(map(error, multiply_together(form, False, products, "float32"), expected)) < 1e-5
    interpret_activations()
    interpret_norms()
    interpret_column_sums()
    interpret_first_use()
    interpret_experts()
    for features, rank in [(300, 5), (48, 70)]:
        small_cases.assert_low_rank_products(150, features, rank, torch.float16, "cpu")
    for tokens, ignored in [(4300, 0.3), (5, 1.0)]:
        small_cases.assert_target_passes(tokens, ignored, "cpu")


def check_experts_gemm(name):
    """Run the first-use check of both forms of a grouped product."""

    def checked(spec, a, b, bias, groups, ends, rows, columns):
        return grouped._product(spec, a, b, ops.Extent(rows, columns, a.data.shape[1]), bias, groups, ends)

    with mock.patch.object(support, "is_native", lambda *_: True):
        for run, _ in grouped_cases.products(
            name, [20], 32, 32, torch.float32, "cpu", mock.Mock(grouped_matmul=checked)
        ):
            run()


def interpret_first_use():
    """The checks that an untested GPU would run must accept sound kernels."""
    specs = [spec for name, spec in PRODUCERS.items() if name.startswith("layer_norm")]
    specs += SUMMED_PRODUCERS["gelu_grad"], SUMMED["lines"]
    with verify.everywhere():
        tracing.forget()
        for spec in specs:
            by_kernel(spec, arguments(torch.randn(20, 32), spec))
        source = grouped_cases.activation_case("weighted_grad", 20, 128, torch.float32, "cpu")[1]
        by_kernel(grouped_cases.WEIGHTED["lines"], (source, ops.Scales(), ops.Amaxes()))
        by_gated_kernel(*gated_calls(torch.randn(20, 32), sums=("float32", "float32")))
        for name in ("promoted", "rowwise", "squares"):
            check_experts_gemm(name)
    assert sum(what == "experts' GEMM" for what, *_ in verify.outcomes) == 6
    assert len(verify.outcomes) > len(specs) and not any(verify.outcomes.values())


def interpret_norms():
    for kind in NORMS:
        assert_norm_cast(kind, norm_source(kind, 70, 300, torch.float32, torch.float32, "cpu"))
        assert_norm_gradients(*norm_case(kind, 430, 300, torch.float32, torch.float32, "cpu"), 1e-6)


def interpret_column_sums():
    for name, spec in SUMMED.items():
        assert_column_sums(spec, integers(2, 70, 40) if name in ("gradient", "lines") else integers(140, 130))
    assert_column_sums(SUMMED["gradient"], integers(40, 70).T)
    for spec in SUMMED_PRODUCERS.values():
        assert_column_sums(spec, torch.randn(70, 160), 1e-5)
    for sums in [("float32", "float32"), ("", "float32")]:
        assert_gated_sums(torch.randn(70, 140), sums, 1e-5)
    assert_joined_sums([integers(70, columns) for columns in (140, 20)])


def interpret_activations():
    """Against torch's autograd."""
    x, grad = torch.randn(2, 20, 70) * 3
    x[0, 0] = 0
    for name, function in FUNCTIONS.items():
        y, pull = torch.func.vjp(function, x)
        for spec, expected in [(PRODUCERS[name], y), (PRODUCERS[f"{name}_grad"], *pull(grad))]:
            torch.testing.assert_close(unquantized.produce_by_kernel(spec, ops.Source(x, grad=grad), x.dtype), expected)


def interpret_experts():
    for name in grouped_cases.WEIGHTED:
        hidden = 80 if name.startswith("rowwise") else 256
        grouped_cases.assert_weighted_cast(name, 20 if "-" in name else 150, hidden, torch.float32, "cpu")
    for name in ("gathered", "gathered-rowwise", "gathered-lines"):
        spec = PRODUCERS[name]._replace(rule=PRODUCERS[name].rule._replace(power_of_two=True))
        args = arguments(2.0 ** torch.randint(-3, 3, (150, 140)), spec)
        assert_identical(by_kernel(spec, args), by_reference(spec, args))
    for name in grouped_cases.ACTIVATIONS:
        grouped_cases.assert_activation_gradients(name, 70, 80, torch.float32, "cpu")
    for name in [name for name in PRODUCERS if name.startswith(("ungated", "clamped"))]:
        args = arguments(torch.randn(70, 160), PRODUCERS[name])
        got = by_kernel(PRODUCERS[name], args)
        for key, expected in by_reference(PRODUCERS[name], args).items():
            assert error(got[key].float(), expected.float()) < 2e-3, (name, key)
    cases = [
        grouped_cases.products(name, [0, 1, 530, 0], 656, 144, torch.float32, "cpu") for name in grouped_cases.PRODUCTS
    ]
    for run, expected in itertools.chain(*cases, grouped_cases.sums(torch.float32, "cpu")):
        assert error(run(), expected) < 1e-5
    for run, expected in grouped_cases.routes("cpu"):
        assert_identical(run(), expected)
    data, x = torch.randint(256, (3, 130, 40), dtype=torch.uint8).view(torch.float8_e4m3fn), torch.randn(9000)
    assert_identical(launches.transpose(None, data), ops.transpose(Float8(data, None), True).data)
    for factor in torch.tensor([1.0, 0.3]):
        for add, expected in [(False, x * factor), (True, x * factor + 1)]:
            exact.scale_by_kernel(add, x, factor, out := torch.ones_like(x))
            assert_identical(out, expected)
        exact.scale_by_kernel(False, out := x.clone(), factor, None)
        assert_identical(out, x * factor)


def train_block(seed):
    """Two microbatches a step, in a new length each time, so that the later steps' plans are the first one's."""
    torch.manual_seed(seed)
    block = Block()
    block.k.bias = None  # a softmax ignores it, so its gradient is nothing but the rounding of a sum
    mlp = fp8func.SwiGLUMLP(nn.Linear(32, 64, False), nn.Linear(32, 32), nn.RMSNorm(32))
    model, results = fp8func.fuse(fp8func.convert(nn.Sequential(block, mlp, PreNorm(), Encoder()).eval())), []
    for lengths in [(5, 21), (16, 3)]:
        model.zero_grad()
        for length in lengths:
            y = model(x := torch.randn(2, length, 32, requires_grad=True))
            y.square().sum().backward()
            results += [y, x.grad]
        fp8func.update_model(model)
        results += [p.grad for p in model.parameters()]
    states = fp8func.get_state(model).values()
    return results + [each.amax_history for s in states for each in (s.input, s.weight, s.grad_output)]


class PaddedHead(nn.Module):
    def __init__(self, classes):
        super().__init__()
        self.embedding, self.head, self.classes = nn.Embedding(80, 32), nn.Linear(32, 80, False), classes

    def forward(self, ids, labels):
        logits = self.head(self.embedding(ids))[:, : self.classes]
        return nn.functional.cross_entropy(logits, labels), logits


def train_heads(seed):
    """From its second call on, a loss shares its logits with their reader."""
    results = []
    for classes in (80, 67):
        torch.manual_seed(seed)
        model = fp8func.fuse(fp8func.convert(PaddedHead(classes), fp8func.Recipe(high_precision=("output",))))
        for length in (21, 21, 9):
            loss, logits = model(torch.randint(80, (length,)), torch.randint(classes, (length,)))
            results += [loss, logits + 0, *torch.autograd.grad(loss, list(model.parameters()))]
    return results


class Gated(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate, self.up, self.down = nn.Linear(32, 48, False), nn.Linear(32, 48, False), nn.Linear(48, 32, False)

    def forward(self, x):
        return self.down(self.gate(x).relu().square() * self.up(x))


class PreNorm(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.mlp = nn.RMSNorm(32), Gated()

    def forward(self, x):
        normed = self.norm(x)
        return normed + self.mlp(normed)


class Encoder(nn.Module):
    """A vision transformer's two stages, each with a LayerNorm and biases."""

    def __init__(self):
        super().__init__()
        self.gain, self.shift = nn.Parameter(torch.rand(32) + 0.5), nn.Parameter(torch.randn(32))
        self.qkv = nn.ModuleList(nn.Linear(32, 32) for _ in range(3))
        self.mlp = nn.ModuleList([nn.Linear(32, 48), nn.Linear(48, 32)])

    def forward(self, x):
        q, k, v = run_together(self.qkv, Call(x, (), self.gain, 1e-5, norm="layer", shift=self.shift))
        x = x + q * k + v
        return x + run_together(self.mlp, Call(x, (), self.gain, 1e-5, "gelu", norm="layer", shift=self.shift))[0]


def train_adapters(seed):
    """Adapters read what is otherwise only cast: a norm's result, an activation, and its gradients."""
    results = []
    for outputs, merged, kind in [((48, 48), False, "rms"), ((96,), True, "layer")]:
        torch.manual_seed(seed)
        layers = [fp8func.Linear(*sizes, False) for sizes in (*[(32, size) for size in outputs], (48, 32))]
        adapters = [
            Adapter(torch.randn(4, each.in_features), torch.randn(each.out_features, 4), 0.1) for each in layers
        ]
        x, gain = torch.randn(2, 21, 32), torch.rand(32) + 0.5
        leaves = [tensor.requires_grad_() for tensor in (x, gain, *[m for each in adapters for m in each[:2]])]
        (y,) = run_together(layers, Call(x, (), gain, 1e-5, "relu2", merged, norm=kind, adapters=tuple(adapters)))
        results += [y, *torch.autograd.grad(y.square().sum(), leaves)]
    return results


def cast_shards():
    """What FSDP2's hook and a precomputing update launch, on a shard that needs padding and on one that does not."""
    torch.manual_seed(0)
    results, known = [], torch.tensor(True)
    for recipe, rows in itertools.product((fp8func.Recipe(), fp8func.Recipe.dynamic()), (32, 19)):
        w, is_delayed = torch.randn(rows, 48), recipe.rules[1].kind == "delayed"
        predictions = torch.tensor([2.0**-5, 0.0, 2.0**-30]) if is_delayed else None
        with mock.patch.object(compat, "all_reduce_max", lambda own, group: own):
            agreed = shard.agree(w, recipe.key, *((predictions[0], known) if is_delayed else (None, None)), "")
        several = shard.statistics_from(shard.measure(w, recipe.key).repeat(3), predictions, recipe.key)
        results += [agreed, several, *shard.cast_shard(w, recipe.key, 32, several[1])]
    return results


def source_of_plans():
    return "".join(plan.source for plans in tracing.plans.cache.values() for plan in plans)


def assert_same_on_hopper(trainings, tolerance):
    """Each of `trainings` takes a seed, and must give the reference's results by an H100's plans too.

    Now and then a sum's last bit moves a value by one float8 step, and with it all that follows. With which seeds it
    does so depends on the CPU. A fault shows with every seed, so each training must agree for one.
    """
    seeds = (1, 2, 3, 4)
    expected = {train: {seed: train(seed) for seed in seeds} for train in trainings}
    simulated.pass_for_hopper()
    for train, wanted in expected.items():
        runs = (zip(train(seed), wanted[seed], strict=True) for seed in seeds)
        assert any(all(error(*pair) < tolerance for pair in run) for run in runs), train


def simulate_plans():
    """Whole plans as an H100 gets them."""
    shards = cast_shards()
    assert_same_on_hopper([train_block, train_heads, train_adapters], 1e-5)
    assert_identical(cast_shards(), shards)
    source = source_of_plans()
    steps = (
        "first_pass",
        "guard",
        "joint_first_pass",
        "joint_guard",
        "products",
        "gated_pass",
        "norm_rows",
        "add_parts",
        "sum_tokens",
        "gradients",
        "gemm",
        "fill_by_reference",
        "product",
    )
    print(*[name for name in steps if re.search(rf" {name}\d*\(", source)])


def train_experts(kind, recipe, seed):
    from tests.nn.test_experts import converted, experts_of, moe, pass_through, routed  # transformers loads slowly

    experts = experts_of(converted(moe(kind, moe_intermediate_size=128), recipe))
    torch.manual_seed(seed)
    return pass_through(experts, *routed())


def simulate_experts():
    cases = itertools.product(("qwen3_moe", "gpt_oss", "nemotron_h"), ("delayed", "rowwise", "blockwise"))
    assert_same_on_hopper([functools.partial(train_experts, *case) for case in cases], 1e-3)
    source = source_of_plans()
    print(*[name for name in ("produce", "gradients", "by_reference") if re.search(rf"[ _]{name}\d*\(", source)])


if __name__ == "__main__":
    if sys.argv[1] == "compile":
        simulated.describe_gpu(9)
        print(*{compiled.name for compiled in compile_all(float(sys.argv[2])) if compiled.asm["cubin"]})
    else:
        simulated.interpret_kernels()
        {"interpret": interpret_all, "simulate": simulate_plans, "experts": simulate_experts}[sys.argv[1]]()

"""Runs the kernels' host code with no GPU: `compile` builds each for sm_90, `interpret` checks its indexing.

A program of its own, because Triton reads TRITON_INTERPRET when it is imported.
"""

import collections
import itertools
import sys
from unittest import mock

import torch
import triton
from triton.backends.compiler import GPUTarget

from fp8func import compat, ops
from fp8func.ops import Float8, exact, kernels, rotary
from fp8func.ops.kernels import host
from tests.helpers import assert_identical, error
from tests.ops import grouped_cases, step_cases
from tests.ops.cases import (
    GUARDED,
    PREDICTIONS,
    PRODUCERS,
    SPECS,
    arguments,
    by_kernel,
    by_reference,
    gated_calls,
    junk_arguments,
    norm_case,
)


def compile_all(variants):
    """Builds the first `variants` launches of each kernel."""
    target = GPUTarget("cuda", 90, 32)
    driver = mock.Mock(get_current_target=lambda: target, get_current_device=lambda: 0)
    triton.runtime.driver.set_active(driver)
    built, launches = {}, collections.Counter()

    def build(kernel, grid):
        def instead_of_launching(*args, **options):
            launches[kernel.fn] += 1
            if launches[kernel.fn] <= variants:
                compiled = kernel.warmup(*args, grid=grid, **options)
                built[compiled.hash] = compiled

        return instead_of_launching

    with mock.patch.object(triton.JITFunction, "__getitem__", build):
        for spec in (SPECS | PRODUCERS).values():
            dtype = torch.float32 if spec.rule.via_bfloat16 else torch.bfloat16
            kernels.cast(spec, *arguments(torch.randn(256, 4096, dtype=dtype), spec))
        data, scale = torch.zeros(2, 128, 128, dtype=torch.float8_e4m3fn), torch.ones(2)
        for spec in (PRODUCERS["softmax"], PRODUCERS["softmax-rowwise"]):
            source = arguments(torch.randn(256, 4096, dtype=torch.bfloat16), spec)[0]
            kernels.softmax_sums(spec, source), kernels.produce(spec, source, torch.bfloat16)
        kernels.transpose(data[0])
        kernels.cast_gated(*gated_calls(torch.randn(256, 4096, dtype=torch.bfloat16)))
        kernels.norm_gradients(norm_case(64, 2048, torch.bfloat16, torch.float32, "cpu")[0])
        step_cases.by_kernels(*step_cases.operands(GUARDED, 16, "cpu"))
        x, table = torch.randn(2, 3, 5, 64), torch.randn(1, 5, 64)
        kernels.rotate(x, table, table, x, True)
        kernels.batched_matmul(Float8(data, scale), Float8(data, scale), torch.ones(2, 128), torch.bfloat16, False)
        kernels.scale_(x, scale[0], x)
        for run, _ in grouped_cases.routes("cpu"):
            run()
        for name in grouped_cases.PRODUCTS:
            for run, _ in grouped_cases.products(name, [700], 1024, 256, torch.bfloat16, "cpu"):
                run()
        for run, _ in grouped_cases.sums(torch.bfloat16, "cpu"):
            run()
    assert all(
        compiled.metadata.shared <= host.properties(0).shared_memory_per_block_optin for compiled in built.values()
    )
    return built.values()


def interpret_all():
    """The interpreter rounds to float8 in its own way, so these values need no rounding: powers of two."""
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
            kernels.softmax_sums(spec, source), exact.softmax_sums(spec, source), rtol=1e-4, atol=1e-3
        )
        torch.testing.assert_close(
            kernels.produce(spec, source, torch.float32), exact.produce(spec, source, torch.float32)
        )
    x, (cos, sin) = torch.randn(2, 37, 3, 20).transpose(1, 2).requires_grad_(), torch.randn(2, 2, 37, 20)
    ours, theirs, grad = rotary.rotate(x, cos, sin), rotary.reference(x, cos, sin), torch.randn(x.shape)
    assert_identical(*((y, torch.autograd.grad(y, x, grad)) for y in (ours, theirs)))
    for rule, length in step_cases.CASES:
        operands = step_cases.operands(rule, length, "cpu")
        assert_identical(step_cases.by_reference(*operands), step_cases.by_kernels(*operands))
    for predictions in [(64.0, 2.0**-4), (0.0, 64.0)]:
        calls = gated_calls(torch.randn(70, 140), "relu2", predictions=predictions)
        assert_identical(kernels.cast_gated(*calls), [kernels.cast(*call) for call in calls])
    source, expected = norm_case(430, 300, torch.float32, torch.float32, "cpu")
    assert max(map(error, kernels.norm_gradients(source), expected)) < 1e-6
    interpret_experts()


def interpret_experts():
    for name in ("gathered", "gathered-rowwise", "gathered-lines"):
        spec = PRODUCERS[name]._replace(rule=PRODUCERS[name].rule._replace(power_of_two=True))
        args = arguments(2.0 ** torch.randint(-3, 3, (150, 140)), spec)
        assert_identical(by_kernel(spec, args), by_reference(spec, args))
    cases = [
        grouped_cases.products(name, [0, 1, 530, 0], 656, 144, torch.float32, "cpu") for name in grouped_cases.PRODUCTS
    ]
    for run, expected in itertools.chain(*cases, grouped_cases.sums(torch.float32, "cpu")):
        assert error(run(), expected) < 1e-5
    for run, expected in grouped_cases.routes("cpu"):
        assert_identical(run(), expected)
    data, x = torch.randint(256, (3, 130, 40), dtype=torch.uint8).view(torch.float8_e4m3fn), torch.randn(9000)
    assert_identical(kernels.transpose(data), ops.transpose(Float8(data, None), True).data)
    for factor in torch.tensor([1.0, 0.3]):
        assert_identical(x * factor, kernels.scale_(x, factor, torch.empty_like(x)))
        assert_identical(x * factor, kernels.scale_(x, factor, x))


def empty(shape, strides, dtype):
    assert type(shape) is type(strides) is tuple  # the real one takes no torch.Size
    return torch.empty_strided(shape, strides, dtype=dtype)


def pretend_gpu(major):
    gpu = mock.Mock(major=major, multi_processor_count=3, shared_memory_per_block_optin=232448)
    host.properties = lambda index: gpu
    compat.current_device = lambda: -1
    compat.empty_on_current_gpu = empty


if __name__ == "__main__":
    if sys.argv[1] == "compile":
        pretend_gpu(9)
        print(*{compiled.name for compiled in compile_all(float(sys.argv[2])) if compiled.asm["cubin"]})
    else:
        pretend_gpu(8)  # the interpreter has no overlapping launches
        interpret_all()

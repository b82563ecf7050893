"""A GPU on the CPU, for what a plan does with addresses. Triton's interpreter runs the kernels, and torch the GEMMs.

Triton reads TRITON_INTERPRET when it is imported, so this needs a process of its own.
"""

import ctypes
import functools
import math
from unittest import mock

import torch
import triton
import triton.language.extra.cuda
from triton.runtime import interpreter

from fp8func import compat
from fp8func.ops import launch, support
from fp8func.ops.activations import gelu_tanh, silu
from fp8func.ops.gemm import cublaslt
from tests.ops.faked import forget, nvidia


def at_address(address, dtype, *shape):
    memory = (ctypes.c_char * (math.prod(shape) * dtype.itemsize)).from_address(address)
    return torch.frombuffer(memory, dtype=dtype).view(shape)


def interpreting_launcher(kernel, examples, options, device):
    """Like a compiled kernel's, it is given only addresses. It checks all that Triton would have assumed."""

    def restored(example, value, parameter):
        if isinstance(example, tuple):
            values = [restored(*pair, parameter) for pair in zip(example, value, strict=True)]
            return example._make(values) if hasattr(example, "_make") else tuple(values)
        is_specialized = not (parameter.do_not_specialize or parameter.do_not_specialize_on_alignment)
        if hasattr(example, "data_ptr"):
            assert value % 16 == 0 or not (is_specialized and example.is_aligned)
            return at_address(value, example.dtype, 1)
        if type(example) is int and is_specialized:
            assert (value % 16 == 0 or example % 16) and (value == 1 or example != 1)
        if isinstance(example, triton.language.constexpr):
            assert example.value == value
            return example
        assert not parameter.is_constexpr or example == value
        return value

    def launcher(programs, _, __, stream, *values):
        kernel[(programs,)](*[restored(*each) for each in zip(examples, values, kernel.params, strict=True)])

    return launch.Launcher(launcher, (), list)


def gemm_by_address(kind, rows, columns, depth, a, a_scale, b, b_scale, bias, out, adds, stream):
    assert not any(address % 16 for address in (a, a_scale, b, b_scale, bias or 0, out))
    left = at_address(a, kind.dtypes[0], rows, depth).float() * at_address(a_scale, torch.float32, 1)
    right = at_address(b, kind.dtypes[1], columns, depth).float() * at_address(b_scale, torch.float32, 1)
    total, product = at_address(out, kind.dtypes[2], rows, columns), torch.empty(rows, columns)
    torch.mm(left, right.T, out=product)
    total.copy_(product + (0 if bias is None else at_address(bias, kind.dtypes[2], columns)) + (total if adds else 0))


def convert(builder, values, kind, rounding, original=interpreter.InterpreterBuilder.create_fp_to_fp):
    """To float8 as the GPU rounds, in place of the interpreter's own way."""
    if not kind.scalar.is_fp8():
        return original(builder, values, kind, rounding)
    dtype = torch.float8_e5m2 if kind.scalar.is_fp8e5() else torch.float8_e4m3fn
    clamped = torch.tensor(values.data).clamp(-torch.finfo(dtype).max, torch.finfo(dtype).max)
    return interpreter.TensorHandle(clamped.to(dtype).view(torch.uint8).numpy(), kind.scalar)


def repeat_scalar(builder, kind, scalar, original=interpreter.InterpreterBuilder.create_splat):
    """The interpreter labels a comparison's result with its operands' dtype, and would repeat it as that."""
    if scalar.data.dtype == bool:
        scalar = interpreter.TensorHandle(scalar.data, triton.language.int1)
    return original(builder, kind, scalar)


def describe_gpu(major):
    gpu = mock.Mock(major=major, multi_processor_count=3, shared_memory_per_block_optin=232448)
    support.properties = lambda index: gpu
    compat.raw_stream = lambda index: 0


def interpret_kernels():
    """From here on, whatever launches a kernel on CPU tensors runs it."""
    describe_gpu(9)
    cuda = triton.language.extra.cuda
    cuda.gdc_wait = cuda.gdc_launch_dependents = lambda: None  # the interpreter has no overlapping launches
    interpreter.InterpreterBuilder.create_fp_to_fp = convert
    interpreter.InterpreterBuilder.create_splat = repeat_scalar
    silu.sigmoid = gelu_tanh.sigmoid = triton.language.sigmoid  # the interpreter runs no assembly
    launch.compile_kernel = interpreting_launcher
    interpreted = interpreter.InterpretedFunction
    parameters = functools.cache(lambda kernel: triton.JITFunction(kernel.fn, **kernel.kwargs).params)
    interpreted.params = property(parameters)


def pass_for_hopper():
    """From here on, the CPU gets the plans that an H100 would. Its experts get the plain Triton kernel."""
    support.hardware = lambda device: nvidia(9, 0)
    support.GLUON_RELEASES = ()  # the interpreter cannot run Gluon
    cublaslt._library = lambda: True
    cublaslt._launch = gemm_by_address
    forget()

"""A Triton kernel's launch as a step of a plan.

`kernel[grid](...)` finds the compiled kernel anew on every call, which is most of its host time. Here that is done
once, when the plan is made, and the plan hands addresses to the kernel's launcher.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from fp8func import compat, tracing
from fp8func.tracing import Size, Step, Symbol


class Pointer:
    """Stands for a tensor while Triton compiles a kernel. Triton reads only the dtype and the address's alignment."""

    def __init__(self, dtype: torch.dtype, is_aligned: bool) -> None:
        self.dtype, self.is_aligned = dtype, is_aligned

    def data_ptr(self) -> int:
        return 0 if self.is_aligned else self.dtype.itemsize


class Launcher(NamedTuple):
    function: Any
    handles: tuple[Any, ...]  # the function's arguments after the stream, and before those of the kernel
    select: Callable[[list[Any]], list[Any]]  # from all the kernel's arguments, those that the function takes


def is_aligned(tensor: Any) -> bool:
    return not tensor.data_ptr() % 16


def aligned(tensor: Any) -> Any:
    """The tensor as kernels take it: contiguous, and on a boundary of 16 bytes. None stays None."""
    usual = tensor is None or (tensor.is_contiguous() and is_aligned(tensor))
    return tensor if usual else tensor.clone(memory_format=torch.contiguous_format)


def _example(parameter: Any, value: Any) -> Any:
    """The value for which Triton is to compile a parameter. Each test of a symbol becomes a condition of the plan."""
    is_specialized = not (parameter.do_not_specialize or parameter.do_not_specialize_on_alignment)
    if isinstance(value, Symbol):
        return Pointer(value.dtype, not is_specialized or is_aligned(value))
    if not isinstance(value, Size):
        return value
    if parameter.is_constexpr or (is_specialized and value == 1):
        return int(value)
    if is_specialized:  # Triton makes these two tests, so the plan must record them
        bool(value % 16)
        bool(value < 2**31)
    return value.value


def compile_kernel(kernel: Any, examples: list[Any], options: dict[str, Any], device: torch.device) -> Launcher:
    with torch.cuda.device(device):
        compiled = kernel.warmup(*examples, grid=(1,), **options)
        return Launcher(*compat.triton_launcher(compiled), functools.partial(compat.triton_arguments, compiled))


class Launch(NamedTuple):
    """A launch that is not compiled yet."""

    kernel: Any
    programs: Any
    values: list[Any]  # for each of the kernel's parameters
    examples: list[Any]  # for each parameter, what Triton compiles for
    options: dict[str, Any]

    def symbols(self) -> list[Symbol]:
        return [leaf for leaf in tracing.leaves(self.values) if isinstance(leaf, Symbol)]

    def step(self, name: str = "") -> Step:
        first = self.symbols()[0]
        launcher = compile_kernel(self.kernel, self.examples, self.options, first.device)
        addressed = tracing.map_leaves(lambda leaf: leaf.data_ptr() if isinstance(leaf, Symbol) else leaf, self.values)
        grid_and_stream = (self.programs, 1, 1, tracing.stream_for(first))
        arguments = (*grid_and_stream, *launcher.handles, *launcher.select(addressed))
        return Step(launcher.function, arguments, None, name or self.kernel.fn.__name__.strip("_"))


def prepare(kernel: Any, programs_in_all: Any, warps: int, /, **arguments: Any) -> Launch:
    """Match arguments to a kernel's parameters by name. Missing ones are None, and unknown ones are ignored.

    Two more names are options of the compiler: `stages` and `FUSE_MULTIPLY_ADD`.
    """
    values = [arguments.get(parameter.name) for parameter in kernel.params]
    first, *others = (leaf for leaf in tracing.leaves(values) if isinstance(leaf, Symbol))
    if strays := [symbol.device for symbol in others if symbol.device != first.device]:
        raise ValueError(f"a float8 kernel got tensors on {first.device} and on {strays[0]}; move them to one device")
    examples = [
        tracing.map_leaves(functools.partial(_example, parameter), value)
        for value, parameter in zip(values, kernel.params, strict=True)
    ]
    # In a cast, fused multiply-adds could round differently from one pass over a tile to the next.
    fuses = arguments.get("FUSE_MULTIPLY_ADD", False)
    overlaps = "OVERLAP" in kernel.arg_names and arguments["OVERLAP"]
    options = {"num_warps": warps, "enable_fp_fusion": fuses, "launch_pdl": overlaps}
    if "stages" in arguments:
        options["num_stages"] = arguments["stages"]
    return Launch(kernel, programs_in_all, values, examples, options)


def launch(kernel: Any, programs_in_all: Any, warps: int, /, **arguments: Any) -> None:
    """Add a launch to the trace that the symbols among the arguments belong to."""
    prepared = prepare(kernel, programs_in_all, warps, **arguments)
    prepared.symbols()[0].trace.steps.append(prepared.step())

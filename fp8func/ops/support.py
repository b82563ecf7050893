"""Which device runs which scaling natively. Everything else takes the reference path, with one warning."""

import functools
import importlib
import warnings
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fp8func import tracing
from fp8func.recipe import GEMMS, OPERANDS, Block, Recipe, as_recipe, family


class Hardware(NamedTuple):
    backend: str  # a torch device type, or "rocm"
    capability: tuple[int, int] = (0, 0)
    cuda: tuple[int, ...] = (0, 0)
    triton: bool = False
    torch: tuple[int, ...] = (2, 11)
    triton_release: tuple[int, ...] = (3, 6)


class Cell(NamedTuple):
    """Some GPUs that have a GEMM, and the CUDA that it needs."""

    first: tuple[int, int]  # the range of compute capabilities
    last: tuple[int, int]
    cuda: tuple[int, int]  # the oldest CUDA release
    cutlass: bool = False  # torch runs its own kernel, not cuBLAS; see `_rowwise` in `gemm/scaled.py`


# AMD is absent because MI300 computes in the fnuz formats, which hold other values.
NATIVE = {
    "tensorwise": [Cell((8, 9), (12, 9), (12, 0))],
    "rowwise": [Cell((9, 0), (9, 0), (12, 9)), Cell((8, 9), (12, 9), (12, 0), cutlass=True)],
    "blockwise": [Cell((9, 0), (9, 0), (12, 9))],
    "mxfp8": [Cell((10, 0), (10, 9), (12, 8))],
}
# On any other GPU, or with a later torch or Triton, `verify` checks each kernel before its first use.
TESTED = Cell((9, 0), (9, 0), (12, 9))
TESTED_TORCH = (2, 11)
TESTED_TRITON = (3, 6)
# Gluon is experimental, and changes between Triton's releases. Our kernel is known to compile with these.
GLUON_RELEASES = ((3, 6), (3, 7), (3, 8), (3, 9))


def _release(version: str) -> tuple[int, ...]:
    """The major and minor numbers."""
    return tuple(map(int, version.split(".")[:2]))


def triton_release() -> tuple[int, ...]:
    """Triton's version, or () without Triton. Its distributions have several names, so the module is asked."""
    try:
        return _release(importlib.import_module("triton").__version__)
    except ImportError:
        return ()


def hardware(device: torch.device) -> Hardware:
    if device.type != "cuda":
        return Hardware(device.type)
    if torch.version.cuda is None:
        return Hardware("rocm")
    cuda = tuple(map(int, torch.version.cuda.split(".")))
    capability = torch.cuda.get_device_capability(device)
    triton = triton_release()
    return Hardware("cuda", capability, cuda, bool(triton), _release(torch.__version__), triton)


def _cells(found: Hardware, scaling: str) -> list[Cell]:
    return [cell for cell in NATIVE[scaling] if cell.first <= found.capability <= cell.last]


@functools.cache
def uses_cutlass(device: torch.device) -> bool:
    found = hardware(device)
    return all(cell.cutlass for cell in _cells(found, "rowwise") if found.cuda >= cell.cuda)


@functools.cache
def is_untested(device: torch.device) -> bool:
    """Whether the GPU tests have not run on such a GPU, or not with so new a torch or Triton."""
    found = hardware(device)
    tested_gpu = TESTED.first <= found.capability <= TESTED.last and found.cuda >= TESTED.cuda
    tested_software = found.torch <= TESTED_TORCH and found.triton_release <= TESTED_TRITON
    return found.backend == "cuda" and not (tested_gpu and tested_software)


@functools.cache
def has_triton(device: torch.device) -> bool:
    """Whether the device runs those of our kernels that need no float8 hardware."""
    return hardware(device).triton and hardware(device).capability >= (8, 0)


def can_launch(first: Tensor, *others: Tensor | None) -> bool:
    """Whether such a kernel can take these tensors. They must be symbols or plain, and the first must not be empty."""
    return tracing.is_direct(first, *others) and has_triton(first.device) and first.numel() > 0


@functools.cache
def has_gluon(device: torch.device) -> bool:
    """Whether the experts' GEMM for Hopper runs there. Elsewhere a slower kernel in plain Triton takes its place."""
    found = hardware(device)
    return found.capability == (9, 0) and found.triton_release in GLUON_RELEASES


@functools.cache
def properties(index: int) -> Any:
    return torch.cuda.get_device_properties(index)


def obstacle(found: Hardware, scaling: str, float32_output: bool = False, grouped: bool = False) -> str | None:
    """Why this hardware cannot run a family of scalings natively, or None if it can."""
    if found.backend != "cuda":
        return f"{found.backend} has no supported float8 tensor cores"
    chip = "sm_{}{}".format(*found.capability)
    if not (cells := _cells(found, scaling)):
        return f"{chip} has no {scaling} float8 GEMM"
    if not (recent := [cell for cell in cells if found.cuda >= cell.cuda]):
        return "{} scaling needs a torch built for CUDA {}.{} or later".format(scaling, *cells[-1].cuda)
    if grouped and scaling == "mxfp8":
        return "experts have no mxfp8 GEMM"
    if float32_output and not grouped and found.torch < (2, 14) and all(cell.cutlass for cell in recent):
        return f"without autocast or torch 2.14, {scaling} GEMMs on {chip} write only bfloat16 and float16"
    return None if found.triton else "Triton is not installed"


@functools.cache
def _warn_once(reason: str) -> None:
    warnings.warn(
        f"fp8func is emulating float8, because {reason}. The casts are the same, but there is no speed-up. "
        "Pass emulate=True in the recipe to accept this without a warning.",
        stacklevel=2,
    )


@functools.cache
def is_native(device: torch.device, block: Block, float32_output: bool = False, grouped: bool = False) -> bool:
    reason = obstacle(hardware(device), family(block), float32_output, grouped)
    if reason is not None:
        _warn_once(reason)
    return reason is None


def why_emulated(
    recipe: Recipe, device: torch.device, float32_output: bool = False, grouped: bool = False
) -> str | None:
    """Why some of a recipe's float8 GEMMs are emulated on a device, or None if none is."""
    blocks = {name: rule.block for name, rule in zip(OPERANDS, recipe.rules, strict=True)}
    used = [family(blocks[a]) for gemm, (a, _) in GEMMS.items() if gemm not in recipe.high_precision]
    reasons = (obstacle(hardware(device), each, float32_output, grouped) for each in used)
    return "emulate=True" if recipe.emulate else next(filter(None, reasons), None)


def describe_path(recipe: Recipe | str | None, device: torch.device | str) -> str:
    """One line that says how a recipe runs on a device, for 16-bit tensors."""
    reason = why_emulated(as_recipe(recipe), torch.device(device))
    return f"reference path ({reason})" if reason else "tuned path (Triton casts, float8 tensor cores)"

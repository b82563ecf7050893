"""On a GPU where the tests have not run, each kind of cast and GEMM is checked on a small case before its first use.

A kind is a spec and its tensors' dtypes. The case is made from those. It runs through the same function that was
called, and is compared with the reference on the CPU.
"""

import contextlib
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from fp8func import compat, tracing
from fp8func.ops import support
from fp8func.ops.spec import ceil_div
from fp8func.recipe import TENSOR, Block, family
from fp8func.state.types import tree

# The sizes of a case. Neither is a whole number of tiles. The columns span three blocks of 128, which is enough to
# expose blockwise scales in a wrong layout.
ROWS, COLUMNS = 144, 272

Case = Callable[[torch.device], tuple[list[Tensor], list[Tensor]]]  # gives a device's results, and the expected ones
outcomes: dict[Any, str | None] = {}  # for each kind that was checked, its error message or None
postponed: dict[Any, Callable[[], None]] = {}  # the checks that wait for the end of a graph capture
_forced = False


class KernelError(RuntimeError):
    """A kernel does not give the reference's results on this GPU."""


@contextlib.contextmanager
def everywhere() -> Iterator[None]:
    """Check on tested GPUs too."""
    global _forced
    before, _forced = _forced, True
    try:
        yield
    finally:
        _forced = before


@contextlib.contextmanager
def _isolated(device: torch.device) -> Iterator[None]:
    """Switch off the caller's modes, autocast and sync warnings, which must neither change a check nor see it."""
    with contextlib.ExitStack() as stack, compat.without_dispatch_modes(), torch.no_grad(), torch.device("cpu"):
        for kind in {device.type, "cpu"}:
            stack.enter_context(torch.autocast(kind, enabled=False))
        if device.type == "cuda" and (mode := torch.cuda.get_sync_debug_mode()):
            stack.callback(torch.cuda.set_sync_debug_mode, mode)
            torch.cuda.set_sync_debug_mode(0)
        yield


def _fault(case: Case, device: torch.device, tolerance: float) -> str | None:
    """Run a case, and return what is wrong with it, or None."""
    try:
        with _isolated(device):
            pairs = [(got.cpu().double(), wanted.double()) for got, wanted in zip(*case(device), strict=True)]
            errors = [(got - wanted).norm() / wanted.norm().clamp(min=1e-300) for got, wanted in pairs]
            worst = float(torch.stack(errors).max())
    except (KernelError, torch.OutOfMemoryError):
        raise
    except Exception as error:
        return f"fails with {type(error).__name__}: {str(error).strip().partition(chr(10))[0]}"
    return None if worst <= tolerance else f"is wrong by a relative error of {worst:.2g}"


def _message(what: str, block: Block, dtype: Any, device: torch.device, fault: str) -> str:
    recipe = "delayed" if block == TENSOR else family(block)
    served = "the delayed and dynamic recipes" if block == TENSOR else f"the {recipe} recipe"
    chip = "sm_{}{}".format(*support.hardware(device).capability)
    return (
        f"on this GPU ({chip}) with torch {torch.__version__}, the {what} of {served} "
        f"in {str(dtype).removeprefix('torch.')} {fault}. Use another "
        f"recipe or dtype, or Recipe.{recipe}(emulate=True). `python -m fp8func check` shows what works here; please "
        "send its output in a bug report"
    )


def once(kind: Any, case: Case, tolerance: float, what: str, block: Block, dtype: Any, like: Any) -> None:
    """Check a kind on the device of `like`, unless that was done before. A fault raises every time."""

    def check() -> None:
        if key not in outcomes:
            outcomes[key] = None  # the case calls `once` for this kind again, which must then do nothing
            try:
                fault = _fault(case, device, tolerance)
            except BaseException:
                del outcomes[key]
                raise
            outcomes[key] = fault and _message(what, block, dtype, device, fault)
        if outcomes[key]:
            raise KernelError(outcomes[key])

    device = like.device
    key = (what, kind, device)
    if not (device.type == "cuda" and torch.cuda.is_current_stream_capturing()):
        check()
        while postponed:
            postponed.popitem()[1]()
    elif key in outcomes:
        check()
    else:
        postponed[key] = check
        if isinstance(like, tracing.Symbol):  # a cached plan would skip the check in later calls
            like.trace.is_reusable = False
        warnings.warn(
            "fp8func cannot check its kernels on this untested GPU, torch or Triton during a graph capture; "
            "run one step before capturing, or run `python -m fp8func check`",
            stacklevel=1,
        )


def is_due(device: torch.device) -> bool:
    return _forced or support.is_untested(device)


def dtypes_of(*tensors: Tensor | None) -> tuple[torch.dtype | None, ...]:
    return tuple([None if tensor is None else tensor.dtype for tensor in tensors])


def moved(values: Any, device: torch.device) -> Any:
    return tree.map(lambda tensor: tensor.to(device, copy=True), values)


def sample(*shape: int, seed: int = 0) -> Tensor:
    """Random values whose magnitudes differ between rows and blocks, so that misplaced scales change the result."""
    draw: dict[str, Any] = {"generator": torch.Generator().manual_seed(seed), "dtype": torch.float32}
    values = torch.randn(shape, **draw)
    sizes = torch.rand(*shape[:-1], ceil_div(shape[-1], 32), **draw)
    return values * (4**sizes / 2).repeat_interleave(32, -1)[..., : shape[-1]]

"""On a GPU that the tests have not run on, each kind of cast and GEMM first proves itself on a small case.

A kind is a spec and its tensors' dtypes. Its case is made up from those, runs through the very function that was
called, and is compared with the reference on the CPU.
"""

import contextlib
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from fp8func import compat, scaling
from fp8func.formats import NAMES
from fp8func.ops import reference, support
from fp8func.ops.producers import PRODUCERS
from fp8func.ops.spec import CastSpec, GemmSpec, postponed
from fp8func.ops.values import GROUP_ROWS, NO_AMAXES, NO_SCALES, Amaxes, Extent, Float8, Scales, Source
from fp8func.recipe import TENSOR, Block, Rule, family
from fp8func.state.types import tree

# Neither is a whole number of tiles. A depth of three blocks of 128 shows blockwise scales in a wrong layout.
_ROWS, COLUMNS = 144, 272
# Relative errors. On sm_89 Triton casts through float16, which moves about 0.4% of the values by one step:
# in e5m2 that can reach 0.016.
_CAST_TOLERANCE, _GEMM_TOLERANCE = 0.04, 0.01

Case = Callable[[torch.device], tuple[list[Tensor], list[Tensor]]]  # what a device gives, and what it should
outcomes: dict[Any, str | None] = {}  # by kind: what is wrong with it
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
def _aside(device: torch.device) -> Iterator[None]:
    """Whatever the caller has switched on must neither change a check nor see it."""
    with contextlib.ExitStack() as stack, compat.without_dispatch_modes(), torch.no_grad(), torch.device("cpu"):
        for kind in {device.type, "cpu"}:
            stack.enter_context(torch.autocast(kind, enabled=False))
        if device.type == "cuda" and (mode := torch.cuda.get_sync_debug_mode()):
            stack.callback(torch.cuda.set_sync_debug_mode, mode)
            torch.cuda.set_sync_debug_mode(0)
        yield


def _fault(case: Case, device: torch.device, tolerance: float) -> str | None:
    try:
        with _aside(device):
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
        f"on this GPU ({chip}), the {what} of {served} in {str(dtype).removeprefix('torch.')} {fault}. Use another "
        f"recipe or dtype, or Recipe.{recipe}(emulate=True). `python -m fp8func check` shows what works here; please "
        "send its output in a bug report"
    )


def _once(kind: Any, case: Case, tolerance: float, what: str, block: Block, dtype: Any, device: torch.device) -> None:
    def check() -> None:
        if key not in outcomes:
            outcomes[key] = None  # the case itself comes here again
            try:
                fault = _fault(case, device, tolerance)
            except BaseException:
                del outcomes[key]
                raise
            outcomes[key] = fault and _message(what, block, dtype, device, fault)
        if outcomes[key]:
            raise KernelError(outcomes[key])

    key = (what, kind, device)
    if not (device.type == "cuda" and torch.cuda.is_current_stream_capturing()):
        check()
        while postponed:
            postponed.popitem()[1]()
    elif key in outcomes:
        check()
    else:
        postponed[key] = check
        warnings.warn(
            "fp8func cannot check its kernels on this untested GPU during a graph capture; "
            "run one step before capturing, or run `python -m fp8func check`",
            stacklevel=1,
        )


def _is_due(device: torch.device) -> bool:
    return _forced or support.is_untested(device)


def _dtypes(*tensors: Tensor | None) -> tuple[torch.dtype | None, ...]:
    return tuple([None if tensor is None else tensor.dtype for tensor in tensors])


def _moved(values: Any, device: torch.device) -> Any:
    return tree.map(lambda tensor: tensor.to(device, copy=True), values)


def _sample(*shape: int, seed: int = 0) -> Tensor:
    """Magnitudes differ between rows and between blocks, since scales in a wrong layout raise no error."""
    draw = {"generator": torch.Generator().manual_seed(seed), "dtype": torch.float32}
    values, sizes = torch.randn(shape, **draw), torch.rand(*shape[:-1], -(-shape[-1] // 32), **draw)  # type: ignore[call-overload]
    return values * (4**sizes / 2).repeat_interleave(32, -1)[..., : shape[-1]]


def _cast_arguments(spec: CastSpec, batch: tuple[int, ...], dtypes: tuple[Any, ...]) -> tuple[Source, Scales, Amaxes]:
    x, line, one = _sample(*batch, _ROWS, COLUMNS * PRODUCERS[spec.producer].reads), _sample(_ROWS), torch.ones(batch)
    weight = _sample(2 * GROUP_ROWS) if spec.producer == "gathered" else line
    source = Source(
        x, gain=_sample(COLUMNS), rstd=line.abs()[:, None], up=_sample(*x.shape, seed=1),
        grad=_sample(_ROWS, COLUMNS, seed=2), hidden_scale=one / 8, centre=_sample(COLUMNS), weight=weight,
        target=torch.arange(_ROWS), lse=x.logsumexp(-1), picks=torch.arange(2 * GROUP_ROWS) % (_ROWS + 1) - 1,
    )  # fmt: skip
    scale = scaling.scale_of(scaling.block_amax(x, TENSOR), spec.rule)
    every: Any = (*source, *Scales(torch.zeros(*batch, 4), scale, one), *Amaxes(one, 3 * one))
    given: Any = iter([None if dtype is None else each.to(dtype) for each, dtype in zip(every, dtypes, strict=True)])
    return tuple(cls(*[next(given) for _ in cls._fields]) for cls in (Source, Scales, Amaxes))  # type: ignore[return-value]


def _cast_values(spec: CastSpec, buffers: dict[str, Tensor]) -> list[Tensor]:
    buffers = dict(sorted(_moved(buffers, torch.device("cpu")).items()))
    for suffix in ("", "_t") if spec.rule.block != TENSOR else ():
        if (name := "data" + suffix) in buffers:
            buffers[name] = scaling.dequantize(buffers[name], buffers.pop("scale" + suffix), spec.rule.block)
    return [values.sum(-1) if name == "seen" else values.float() for name, values in buffers.items()]


def cast(run: Callable[..., dict[str, Tensor]], spec: CastSpec, source: Source, *state: Any) -> None:
    if not _is_due(source.x.device):
        return
    batch, dtypes = (2,) * (source.x.ndim > 2), _dtypes(*source, *state[0], *state[1])

    def case(device: torch.device) -> Any:
        arguments = _cast_arguments(spec, batch, dtypes)
        results = run(spec, *_moved(arguments, device)), reference.cast(spec, *arguments)
        return [_cast_values(spec, each) for each in results]

    _once((spec, batch, dtypes), case, _CAST_TOLERANCE, "cast", spec.rule.block, source.x.dtype, source.x.device)


def transpose(run: Callable[[Tensor], Tensor], data: Tensor) -> None:
    dtype = data.dtype

    def case(device: torch.device) -> Any:
        values = _sample(_ROWS, COLUMNS).abs().to(dtype)
        return [run(values.to(device))], [values.T]

    if _is_due(data.device):
        _once(dtype, case, 0.0, "transpose", TENSOR, dtype, data.device)


def _operand(block: Block, dtypes: tuple[Any, ...], *shape: int, shared: bool = False) -> Float8:
    """Of these dtypes. With `shared`, the matrices of a tensorwise stack have one scale."""
    values = _sample(*shape, seed=shape[-2])
    if dtypes[1] is None:
        return Float8(values.to(dtypes[0]), None)  # type: ignore[arg-type]
    spec = CastSpec(Rule("dynamic", NAMES[dtypes[0]], block, power_of_two=True), rows=True)
    made = reference.cast(spec, Source(values), NO_SCALES, NO_AMAXES)
    return Float8(made["data"], made["scale"].max() if shared and block == TENSOR else made["scale"])


def _check_gemm(what: str, run: Any, spec: GemmSpec, kind: Any, arguments: Any, device: torch.device) -> None:
    def case(device: torch.device) -> Any:
        a, b, extent, *rest = arguments()
        got = run(spec, *_moved((a, b), device), extent, *_moved(rest, device))
        return [got], [run(spec._replace(emulate=True), a, b, extent, *rest)]

    _once((spec, kind), case, _GEMM_TOLERANCE, what, spec.a_block, spec.dtype, device)


def matmul(run: Callable[..., Tensor], spec: GemmSpec, a: Float8, b: Float8, bias: Tensor | None) -> None:
    if not _is_due(a.data.device):
        return
    batch, dtypes = (2,) * (a.data.ndim > 2), _dtypes(*a, *b, bias)

    def arguments() -> Any:
        left = _operand(spec.a_block, dtypes[:2], *batch, _ROWS, COLUMNS)
        right = _operand(spec.b_block, dtypes[2:4], *batch, 256, COLUMNS)
        added = None if dtypes[4] is None else (8 * _sample(*batch, 256)).to(dtypes[4])
        return left, right, Extent(_ROWS, 256, COLUMNS), added

    _check_gemm("GEMM", run, spec, (batch, dtypes), arguments, a.data.device)


def grouped_matmul(run: Callable[..., Tensor], spec: GemmSpec, a: Float8, b: Float8, bias: Tensor | None) -> None:
    if not _is_due(a.data.device):
        return
    by_depth, dtypes, slots = b.data.ndim == 2, _dtypes(*a, *b, bias), 4 * GROUP_ROWS

    def arguments() -> Any:
        groups, ends = torch.tensor([0, 0, 0, 2]).int(), torch.tensor([3, 3, 4]).int() * GROUP_ROWS
        extent = Extent(_ROWS, 256, slots) if by_depth else Extent(slots, 256, COLUMNS)
        left = _operand(spec.a_block, dtypes[:2], extent.rows, extent.depth)
        right = _operand(spec.b_block, dtypes[2:4], *(() if by_depth else (3,)), 256, extent.depth, shared=True)
        return left, right, extent, None if dtypes[4] is None else (8 * _sample(3, 256)).to(dtypes[4]), groups, ends

    _check_gemm("experts' GEMM", run, spec, (by_depth, dtypes), arguments, a.data.device)

"""`python -m fp8func check`: what runs natively here, and whether it is right."""

import argparse
import warnings
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import fp8func
from fp8func.cli import options, report
from fp8func.ops import support, verify
from fp8func.recipe import NAMED, Recipe, as_recipe

DTYPES = {"bfloat16": torch.bfloat16, "float16": torch.float16, "float32": torch.float32}
# Float8's rounding through two layers and back stays under 0.13. A wrong result is off by about 1.
_TOLERANCE = 0.2
_TOKENS, _WIDTH, _EXPERTS = 64, verify.COLUMNS, 2  # so that the checks and the functions share their kernels
_DTYPES_HELP = "the first is tried in every function, and the others in `linear` (default: all)"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--device", help=options.DEVICE_HELP)
    add("--recipes", nargs="+", choices=NAMED, default=list(NAMED), help="what to check (default: all)")
    add("--dtypes", nargs="+", choices=DTYPES, default=list(DTYPES), help=_DTYPES_HELP)


# Each function takes a state, the input, a stack of weights and a vector, and gives its result and a new state.
# With None as the state, it runs plain torch.
def _linear(state: Any, x: Tensor, w: Tensor, v: Tensor) -> tuple[Tensor, Any]:
    if state is None:
        return F.linear(x, w[0], v), None
    return fp8func.linear(x, w[0], state, bias=v)


def _mlp(state: Any, x: Tensor, w: Tensor, v: Tensor) -> tuple[Tensor, Any]:
    if state is None:
        x = F.rms_norm(x, v.shape, v, 1e-6)
        return (F.silu(x @ w[0].T) * (x @ w[1].T)) @ w[2].T, None
    y, states = fp8func.mlp(x, (w[0], w[1]), w[2], (state,) * 3, activation="silu", norm_weight=v)
    return y, states[0]


def _loss(state: Any, x: Tensor, w: Tensor, v: Tensor) -> tuple[Tensor, Any]:
    target = torch.arange(len(x), device=x.device)
    if state is None:
        return F.cross_entropy(F.linear(x, w[0], v), target), None
    return fp8func.linear_cross_entropy(x, w[0], target, state, bias=v)


def _experts(state: Any, x: Tensor, w: Tensor, v: Tensor) -> tuple[Tensor, Any]:
    index, weights = torch.arange(len(x), device=x.device) % _EXPERTS, v[: len(x), None]
    gate_up, down = w[: 2 * _EXPERTS].view(_EXPERTS, -1, _WIDTH), w[2 * _EXPERTS :]
    if state is None:
        gate, up = (gate_up[index] @ x[..., None]).chunk(2, 1)
        return weights * (down[index] @ (F.silu(gate) * up))[..., 0], None
    y, states = fp8func.swiglu_experts(x, index[:, None], weights, gate_up, down, (state, state))
    return y, states[0]


FUNCTIONS = {"linear": _linear, "mlp": _mlp, "linear_cross_entropy": _loss, "swiglu_experts": _experts}


def _results(function: Callable[..., Any], state: Any, device: torch.device, dtype: torch.dtype) -> list[Tensor]:
    """The output and the gradients."""
    generator = torch.Generator().manual_seed(0)
    shapes = {(_TOKENS, _WIDTH): 1.0, (3 * _EXPERTS, _WIDTH, _WIDTH): _WIDTH**-0.5, (_WIDTH,): 1.0}
    leaves = tuple((torch.randn(s, generator=generator) * std).to(device, dtype) for s, std in shapes.items())
    grad = torch.randn(_TOKENS, _WIDTH, generator=generator).to(device, dtype)

    def loss(leaves: tuple[Tensor, ...], state: Any) -> tuple[Tensor, Any]:
        y, state = function(state or None, *leaves)
        return (y * grad).sum() if y.ndim else y, (state or (), y)

    (_, (_, y)), grads = fp8func.value_and_grad(loss, has_aux=True)(leaves, state or ())
    return [each.double().cpu() for each in (y, *grads)]


def _failure(name: str, recipe: Recipe, device: torch.device, dtype: torch.dtype) -> str | None:
    expected = _results(FUNCTIONS[name], None, torch.device("cpu"), torch.float64)
    try:
        results = _results(FUNCTIONS[name], fp8func.init_state(recipe, device=device), device, dtype)
    except Exception as error:  # a failure is reported in the table, and the other checks still run
        return f"{name}: {type(error).__name__}: {error}"
    errors = torch.stack([(got - wanted).norm() / wanted.norm() for got, wanted in zip(results, expected, strict=True)])
    return None if errors.max() <= _TOLERANCE else f"{name}: wrong by a relative error of {errors.max():.2g}"


def run(args: argparse.Namespace) -> int:
    device = options.select_device(args.device)
    system = report.describe_system(device)
    print("\n".join(f"{key}: {value}" for key, value in system.items() if value and key != "path"), flush=True)
    if device.type == "cuda":
        print("\nCompiling and checking the kernels. The first time, this takes a few minutes.", flush=True)
    rows = [["recipe", *args.dtypes]]
    reasons, failures = [], []
    with verify.everywhere(), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "fp8func is emulating")  # the table says so
        for label in args.recipes:
            rows.append([label])
            print(f"Checking {label}...", flush=True)
            for name in args.dtypes:
                functions = FUNCTIONS if name == args.dtypes[0] else ["linear"]  # each dtype has kernels of its own
                found = [_failure(each, as_recipe(label), device, DTYPES[name]) for each in functions]
                failures += [f"Failed: {label}, {name}, {each}" for each in found if each]
                reason = support.why_emulated(as_recipe(label), device, name == "float32")
                rows[-1].append("failed" if any(found) else "emulated" if reason else "native")
                reasons.append(reason or support.why_emulated(as_recipe(label), device, grouped=True))
    notes = [f"Emulated because {reason}." for reason in dict.fromkeys(reasons) if reason]
    print("", report.table(rows), "", *notes, *failures, sep="\n")
    print(f"{len(verify.outcomes)} kinds of cast and GEMM were compared with the reference.")
    return 1 if failures else 0

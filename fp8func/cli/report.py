"""What the commands show: the set-up, tables and the loss plot."""

import importlib.metadata
import platform
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

import fp8func
from fp8func.cli.errors import UsageError
from fp8func.cli.loop import Plan, Result, compute_dtype
from fp8func.cli.options import check_writable
from fp8func.ops import describe_path


def baseline_name(device: torch.device) -> str:
    return str(compute_dtype(device)).removeprefix("torch.")


def device_name(device: torch.device) -> str:
    return torch.cuda.get_device_name(device) if device.type == "cuda" else "CPU"


def _version(package: str) -> str | None:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return None


def describe_system(device: torch.device) -> dict[str, Any]:
    on_gpu = device.type == "cuda"
    return {
        "card": torch.cuda.get_device_name(device) if on_gpu else "cpu",
        "capability": "sm_{}{}".format(*torch.cuda.get_device_capability(device)) if on_gpu else None,
        "path": describe_path(None, device),
        "fp8func": fp8func.__version__,
        "python": platform.python_version(),
        "torch": torch.__version__,
        "cuda": torch.version.cuda,
        **{package: _version(package) for package in ("triton", "optree", "torchao", "liger-kernel", "transformers")},
    }


def describe_plan(plan: Plan, parameters: int) -> str:
    shape = f"width {plan.shape.width}, hidden {plan.shape.hidden}, layers {plan.shape.layers}"
    shape += f", experts {plan.shape.experts}" if plan.shape.experts else ""
    return (
        f"Model:  {parameters:,} parameters ({shape})\n"
        f"Run:    {plan.steps} steps of {plan.batch} x {plan.context} tokens, {plan.tokens:,} in all"
    )


def table(rows: Sequence[Sequence[str]]) -> str:
    """Columns of text, the first aligned left and the others right."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("   ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])]) for row in rows)


def cell(value: float | None, spec: str) -> str:
    return "-" if value is None else format(value, spec)


def comparison(results: dict[str, Result], entropy: float) -> str:
    """The table for a baseline and a float8 run, in that order."""
    rows = [["", "training loss", "validation loss", "tokens/s", "miss rate"]]
    for name, run in results.items():
        losses = f"{run.training_loss:.4f}", f"{run.validation_loss:.4f}"
        rows.append([name, *losses, f"{run.tokens_per_second:,.0f}", cell(run.miss_rate, ".2%")])
    (name, baseline), (_, float8) = results.items()
    loss = float8.validation_loss / baseline.validation_loss - 1 if baseline.validation_loss else None
    speed = float8.tokens_per_second / baseline.tokens_per_second
    return (
        f"{table(rows)}\n\n"
        f"Float8 against {name}: validation loss {cell(loss, '+.2%')}, speed {speed:.2f}x.\n"
        f"Losses are in nats per byte. Byte frequencies alone give {entropy:.4f}."
    )


def check_plot(path: Path) -> None:
    from matplotlib.backend_bases import FigureCanvasBase

    formats = FigureCanvasBase.get_supported_filetypes()
    if path.suffix[1:].lower() not in formats:
        raise UsageError(f"--plot {path} does not name an image format; end it in .png, .svg or .pdf")
    check_writable("--plot", path)


def save_plot(path: Path, results: dict[str, Result], entropy: float) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(7, 4), dpi=150, layout="constrained")
    axes = figure.subplots()
    # The curves nearly coincide, so the baseline is drawn wide, underneath.
    for (name, run), linewidth in zip(results.items(), (3, 1), strict=True):
        label = f"{name} (validation {run.validation_loss:.3f})"
        axes.plot(range(1, len(run.losses) + 1), run.losses, label=label, linewidth=linewidth)
    axes.axhline(entropy, color="gray", linestyle=":", label="byte-frequency entropy")
    axes.set(xlabel="step", ylabel="training loss (nats per byte)")
    axes.legend()
    try:
        figure.savefig(path)
    except OSError as error:
        raise UsageError(f"cannot write --plot {path}: {error.strerror}") from error

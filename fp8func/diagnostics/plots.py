"""Figures of a report, and of states over time. matplotlib is imported only when one is drawn."""

import itertools
import math
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from fp8func.diagnostics.names import counted, named_states, shown
from fp8func.diagnostics.rows import MAX_ERROR, Row, by_layer, largest_error, severity
from fp8func.recipe import OPERANDS
from fp8func.state.types import LinearState, is_state

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_NAMED = 12  # how many layers get their name on an axis
_MOST_LINES = 6  # beyond this many layers, a history is drawn as an image
_CEILING = "ceiling (scale x the format's maximum)"


def _figure(width: float, height: float) -> "Figure":
    try:
        from matplotlib import pyplot
    except ImportError as error:
        raise ImportError("plots need matplotlib; run `pip install matplotlib`") from error
    # Made through pyplot so that a notebook can show it, and closed so that it shows only once.
    figure = pyplot.figure(figsize=(width, height), layout="constrained")
    pyplot.close(figure)
    return figure


def _text(name: str, most: int = 44) -> str:
    """A name that fits beside an axis, and that matplotlib takes neither for a formula nor for a hidden label."""
    name = shown(name)
    name = name if len(name) <= most else "..." + name[3 - most :]
    return (" " if name.startswith("_") else "") + name.replace("$", r"\$")


def _positive(values: Iterable[float | None]) -> list[float]:
    """The values, with NaN in place of those that a logarithmic axis cannot show."""
    return [value if value and math.isfinite(value) else math.nan for value in values]


def plot_report(rows: list[Row], labels: list[str]) -> "Figure":
    """The figure of `Report.plot`. `rows` are in the model's order."""
    layers = by_layer(rows)
    worst = list(by_layer(sorted(rows, key=severity, reverse=True)))[:_NAMED]
    figure = _figure(12, 5.5)
    axes = figure.subplot_mosaic([["cost", "worst"], ["error", "worst"]], width_ratios=[5, 2])
    for label, marker in zip(labels, itertools.cycle("os^Dv")):
        style: Any = {"marker": marker, "linestyle": "", "fillstyle": "none"}
        own, size = [layer[label] for layer in layers.values()], 6 if len(layers) <= 60 else 3
        axes["cost"].plot(_positive(row["loss_cost"] for row in own), ms=size, label=_text(label), **style)
        axes["error"].plot(_positive(map(largest_error, own)), ms=size, **style)
        axes["worst"].plot(_positive(layers[n][label]["loss_cost"] for n in worst), range(len(worst)), **style)
    axes["error"].axhline(MAX_ERROR, color="gray", linestyle="--", linewidth=1)
    axes["error"].sharex(axes["cost"])
    axes["error"].set(xlabel="layer, in the model's order", ylabel="largest GEMM error", yscale="log")
    axes["error"].xaxis.get_major_locator().set_params(integer=True, min_n_ticks=1)  # type: ignore[call-arg]
    axes["cost"].set(ylabel="estimated loss cost", title="All layers")
    axes["worst"].set(xlabel="estimated loss cost", title="Costliest layers", ylim=(len(worst) - 0.5, -0.5))
    if any(map(math.isfinite, _positive(row["loss_cost"] for row in rows))):
        axes["cost"].set_yscale("log")
        axes["worst"].set_xscale("log")
        axes["worst"].tick_params("x", which="minor", labelrotation=90, labelsize=7)
    places = {name: place for place, name in enumerate(layers)}
    axes["worst"].set_yticks(range(len(worst)), [f"{_text(n)} ({places[n]})" for n in worst], fontsize=9)
    for axis in axes.values():
        axis.grid(alpha=0.25)
    figure.legend(loc="outside lower center", ncols=min(len(labels), 4), frameon=False)
    return figure


def _series(states: list[LinearState], name: str) -> Tensor:
    """An operand's amax and ceiling at each step, with NaN where there is none."""
    operands = [getattr(state, name) for state in states]
    if operands[0].scale.ndim:
        raise ValueError("plot_history got a stacked state; pick one member, or use merge_state(state, dim=0)")
    history = torch.stack([operand.amax_history[:2] for operand in operands]).cpu().double()
    scale = torch.stack([operand.scale for operand in operands]).cpu().double()
    amax = torch.where(history[:, 0] > 0, history[:, 0], history[:, -1])  # update_state moves it to slot 1
    # A state's scale is for the step after it.
    ceiling = torch.cat([scale.new_zeros(1), scale[:-1]]) * states[0].recipe.rules[OPERANDS.index(name)].largest
    series = torch.stack([amax, ceiling])
    return series.where(series > 0, torch.nan)


def _histories(states: Iterable[Any]) -> dict[str, dict[str, Tensor]]:
    """The `_series` of each delayed operand, by operand and then by layer."""
    if is_state(states) or isinstance(states, dict):
        raise TypeError("plot_history takes a list of states, one for each step, but got a single state")
    steps = [named_states(state, "plot_history, for each step,") for state in states]
    recipes = [{layer: state.recipe for layer, state in step.items()} for step in steps]
    if not steps or any(each != recipes[0] for each in recipes):
        raise ValueError("plot_history needs at least one state, and the same layers and recipes in all")
    histories: dict[str, dict[str, Tensor]] = {}
    for name, (layer, state) in itertools.product(OPERANDS, steps[0].items()):
        if getattr(state, name) is not None:
            histories.setdefault(name, {})[layer] = _series([step[layer] for step in steps], name)
    if not histories:
        raise ValueError("these states have no history to plot: only Delayed operands keep one")
    return histories


def _draw_lines(figure: "Figure", histories: dict[str, dict[str, Tensor]], layers: list[str]) -> None:
    handles: dict[str, Any] = {}
    for axis, (name, own) in zip(figure.subplots(1, len(histories), squeeze=False)[0], histories.items(), strict=True):
        for layer, (amax, ceiling) in own.items():
            color = f"C{layers.index(layer)}"
            (handles[_text(layer)],) = axis.plot(amax.tolist(), ".-", color=color, linewidth=1, markersize=2)
            axis.plot(ceiling.tolist(), "--", color=color, linewidth=1, drawstyle="steps-mid")
        seen = any(series.isfinite().any() for series in own.values())
        axis.set(title=name if seen else f"{name}: nothing recorded", xlabel="step", yscale="log" if seen else "linear")
        axis.grid(alpha=0.25)
    figure.suptitle(f"Solid: amax. Dashed: {_CEILING}", fontsize=10)
    figure.legend(handles.values(), handles, loc="outside lower center", ncols=3, frameon=False)


def _draw_images(figure: "Figure", histories: dict[str, dict[str, Tensor]], layers: list[str]) -> None:
    """Draw each history as a row of an image, relative to the layer's median amax, since layers differ widely."""
    grid = figure.subplots(2, len(histories), sharex=True, sharey=True, squeeze=False)
    ticks = range(0, len(layers), -(-len(layers) // _NAMED))
    for column, (name, own) in zip(grid.T, histories.items(), strict=True):
        blank = torch.full_like(next(iter(own.values())), torch.nan)
        series = torch.stack([own.get(layer, blank) for layer in layers], 1)
        octaves = (series / series[0].nanmedian(-1, keepdim=True).values).log2()
        for axis, values, title in zip(column, octaves, ("amax", "ceiling"), strict=True):
            image = axis.imshow(values.tolist(), "RdBu_r", aspect="auto", interpolation="nearest", vmin=-6, vmax=6)
            axis.set(title=f"{name}: {title}", facecolor="gray")
            axis.set_yticks(ticks, [_text(layers[i]) for i in ticks], fontsize=8)
        column[1].set_xlabel("step")
    label = f"log2 of the amax or the {_CEILING}, over the layer's median amax"
    figure.colorbar(image, ax=grid, label=label, extend="both", aspect=40)


def plot_history(states: Iterable[Any]) -> "Figure":
    """Each delayed operand's amax and scale over a sequence of states, one from the end of each step.

    The scale is drawn as its ceiling: the largest value that it can hold, at the step that it was predicted for.
    An amax above the ceiling is cast again by the guard, or clipped without one.

    >>> _, state = fp8func.linear(torch.ones(4, 16), torch.ones(32, 16), fp8func.init_state())
    >>> type(plot_history([fp8func.update_state(state)])).__name__
    'Figure'
    """
    histories = _histories(states)
    layers = sorted({layer for own in histories.values() for layer in own}, key=counted)
    few = len(layers) <= _MOST_LINES
    figure = _figure(12, 3.6 if few else 8)
    (_draw_lines if few else _draw_images)(figure, histories, layers)
    return figure

"""Figures, and their tables and plot."""

import importlib.util
import math
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

from fp8func.cli.bench.harness import Bench, Outcome
from fp8func.cli.errors import UsageError

MEAN = "geomean"
_DECIMALS = {"ms": 3, "us": 1, "s": 1, "x": 3, "%": 2, "MiB": 1, "TB/s": 2}


class Target(NamedTuple):
    """What a figure should reach on an H100."""

    bound: float
    at_most: bool = False

    def met_by(self, value: float) -> bool:
        return value <= self.bound if self.at_most else value >= self.bound

    def __str__(self) -> str:
        return f"{'<=' if self.at_most else '>='} {self.bound:g}"


class Figure(NamedTuple):
    """One cell of a table: `name` is its row and `case` its column."""

    case: str
    name: str
    value: float
    unit: str
    target: Target | None = None
    section: str = ""

    def as_dict(self) -> dict[str, Any]:
        verdict = {"target": str(self.target), "met": self.target.met_by(self.value)} if self.target else {}
        return {key: value for key, value in self._asdict().items() if value not in (None, "")} | verdict

    def __str__(self) -> str:
        text = f"{self.value:.{_DECIMALS[self.unit]}f}"
        if self.target is None:
            return text
        return f"{text} (target {self.target}: {'met' if self.target.met_by(self.value) else 'MISSED'})"


def with_means(figures: Iterable[Figure], targets: dict[str, Target]) -> Iterable[Figure]:
    """The figures, then each ratio's geometric mean over the cases: NaN unless all of them ran."""
    ratios: dict[str, list[float]] = {}
    for figure in figures:
        yield figure
        if figure.unit == "x":
            ratios.setdefault(figure.name, []).append(figure.value)
    for name, values in ratios.items():
        yield Figure(MEAN, name, math.prod(values) ** (1 / len(values)), "x", targets.get(name))


def profiles(bench: Bench, outcome: Outcome, names: Iterable[str], case: str = "") -> Iterable[Figure]:
    """With --profile, these entries' time by kernel."""
    for name in names:
        if bench.profile and name in outcome.entries:
            for kernel, spent in bench.kernels(outcome.entries[name].step, outcome.seconds[name]).items():
                yield Figure(name, kernel, spent, "ms", section=f"{case} {name} by kernel".lstrip())


def _table(section: str, figures: list[Figure]) -> str:
    cases = list(dict.fromkeys(figure.case for figure in figures))
    cells: dict[tuple[str, str], dict[str, str]] = {}
    for figure in figures:
        cells.setdefault((figure.name, figure.unit), {})[figure.case] = str(figure)
    rows = [[section, *cases]]
    for (name, unit), row in cells.items():
        rows.append([f"{name[:80]} ({unit})", *(row.get(case, "") for case in cases)])
    first, *widths = (max(map(len, column)) for column in zip(*rows, strict=True))
    return "\n".join("  ".join([name.ljust(first), *map(str.rjust, rest, widths)]).rstrip() for name, *rest in rows)


def render(title: str, figures: list[Figure]) -> str:
    sections = dict.fromkeys(figure.section for figure in figures)
    tables = [_table(name, [figure for figure in figures if figure.section == name]) for name in sections]
    return "\n\n".join([f"\n{title}", *tables])


def check_plot(path: Path) -> None:
    if path.suffix not in (".png", ".svg", ".pdf"):
        raise UsageError(f"--plot writes .png, .svg or .pdf, got {path}")
    if importlib.util.find_spec("matplotlib") is None:
        raise UsageError("--plot needs matplotlib: pip install matplotlib")


def plot_sizes(figures: list[dict[str, Any]], card: str, path: Path) -> None:
    """Speed-up over bf16 against layer size."""
    import matplotlib.figure

    ratios = [figure for figure in figures if figure["unit"] == "x"]
    if not ratios:
        raise UsageError("--plot has no speed-up to draw; the sizes suite must time bf16 and another entry")
    canvas = matplotlib.figure.Figure(figsize=(6.4, 4), layout="constrained")
    axes = canvas.subplots()
    for name in dict.fromkeys(figure["name"] for figure in ratios):
        points = [(int(figure["case"]), figure["value"]) for figure in ratios if figure["name"] == name]
        axes.plot(*zip(*points, strict=True), marker="o", label=name.removesuffix(" over bf16"))
    axes.axhline(1, color="gray", linestyle="--", label="bf16")
    axes.set(xscale="log", xlabel="tokens = inputs = outputs", ylabel="speed over bf16")
    axes.set_title(f"One layer, forward and backward, in a CUDA graph\n{card}")
    ticks = sorted({int(figure["case"]) for figure in ratios})
    axes.set_xticks(ticks, [str(tick) for tick in ticks])
    axes.minorticks_off()
    axes.legend()
    canvas.savefig(path, dpi=150)

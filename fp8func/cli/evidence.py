"""Statistics over the runs of `quality`: each recipe against the baseline, paired by seed."""

import math
from typing import NamedTuple

from fp8func.cli.loop import Result
from fp8func.cli.report import cell, table
from fp8func.ops import required

TARGET = 0.005
# Student's t for a two-sided 95% interval, by degrees of freedom. Between entries, the wider one is used.
_T95 = {1: 12.706, 2: 4.303, 3: 3.182, 4: 2.776, 5: 2.571, 6: 2.447, 7: 2.365, 9: 2.262, 14: 2.145, 29: 2.045}

Runs = dict[str, dict[int, Result]]  # by recipe, the baseline first, then by seed


class Summary(NamedTuple):
    """One recipe over its seeds. Differences are shares of the baseline's loss; a spread is a sample's sd."""

    seeds: int
    validation_loss: float
    spread: float | None
    difference: float | None
    difference_spread: float | None
    interval: float | None  # half the width of the difference's 95% confidence interval
    miss_rate: float | None


def _mean(values: list[float]) -> float:
    return sum(values) / len(values)


def _spread(values: list[float]) -> float | None:
    # statistics.stdev raises on the NaN of a run that diverged.
    if len(values) < 2:
        return None
    return math.sqrt(sum((value - _mean(values)) ** 2 for value in values) / (len(values) - 1))


def _summarize(runs: dict[int, Result], baseline: dict[int, Result]) -> Summary:
    losses = [run.validation_loss for run in runs.values()]
    rates = [run.miss_rate for run in runs.values() if run.miss_rate is not None]
    difference = spread = interval = None
    if runs is not baseline:
        paired = [run.validation_loss / baseline[seed].validation_loss - 1 for seed, run in runs.items()]
        difference, spread = _mean(paired), _spread(paired)
    if spread is not None:
        interval = _T95[max(df for df in _T95 if df < len(runs))] * spread / math.sqrt(len(runs))
    miss_rate = _mean(rates) if rates else None
    return Summary(len(runs), _mean(losses), _spread(losses), difference, spread, interval, miss_rate)


def summarize(runs: Runs) -> dict[str, Summary]:
    baseline = next(iter(runs.values()))
    return {name: _summarize(by_seed, baseline) for name, by_seed in runs.items()}


def in_high_precision(runs: Runs) -> Runs:
    """The same runs, judged by the loss that their trained weights have without float8."""

    def judged(run: Result) -> Result:
        return run._replace(validation_loss=required(run.high_precision_loss), miss_rate=None)

    return {name: {seed: judged(run) for seed, run in by_seed.items()} for name, by_seed in runs.items()}


def verdict(summary: Summary, baseline: str) -> str:
    """What the runs show about one recipe, and what they cannot."""
    difference, interval = summary.difference, summary.interval
    if difference is None or not math.isfinite(difference):
        return "a run diverged"
    mean = f"the mean is {'within' if abs(difference) <= TARGET else 'outside'} {TARGET:.1%}"
    if interval is None:
        return f"{mean}, but one seed shows no spread"
    if abs(difference) <= TARGET:
        mean += ", and so is the interval" if abs(difference) + interval <= TARGET else ", the interval is not"
    if abs(difference) <= interval:
        return f"{mean}; these runs cannot tell it from {baseline}"
    return f"{mean}; measurably {'worse' if difference > 0 else 'better'} than {baseline}"


def describe(summaries: dict[str, Summary]) -> str:
    rows = [["", "validation loss", "sd", "paired difference", "sd", "95% interval", "miss rate"]]
    for name, row in summaries.items():
        interval = "-" if row.interval is None else f"+/-{row.interval:.2%}"
        paired = cell(row.difference, "+.2%"), cell(row.difference_spread, ".2%"), interval
        loss = cell(row.validation_loss, ".4f"), cell(row.spread, ".4f")
        rows.append([name, *loss, *paired, cell(row.miss_rate, ".2%")])
    (baseline, own), *recipes = summaries.items()
    lines = [table(rows), ""]
    if own.spread is not None:
        lines.append(f"{baseline}'s own sd over {own.seeds} seeds is {own.spread / own.validation_loss:.2%}.")
    return "\n".join(lines + [f"{name}: {verdict(row, baseline)}." for name, row in recipes])

"""How a report's rows compare."""

import math
from typing import Any

from fp8func.recipe import GEMMS

Row = dict[str, Any]

# Ordinary float8 rounding gives a GEMM an error of about 0.04, or 0.06 with an e5m2 operand.
MAX_ERROR = 0.1


def _rank(value: float | None) -> float:
    return 0.0 if value is None else math.inf if math.isnan(value) else value


def largest_error(row: Row) -> float:
    """The largest error of the GEMMs that were measured; NaN if any is."""
    return max((row[f"{gemm}_error"] or 0.0 for gemm in GEMMS), key=_rank)


def severity(row: Row) -> tuple[float, float]:
    return _rank(row["loss_cost"]), _rank(largest_error(row))


def by_layer(rows: list[Row]) -> dict[str, dict[str, Row]]:
    """The rows by layer and then by recipe, layers in order of first appearance."""
    layers: dict[str, dict[str, Row]] = {}
    for row in rows:
        layers.setdefault(row["layer"], {})[row["recipe"]] = row
    return layers

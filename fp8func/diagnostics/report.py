"""The result of a diagnosis."""

from collections.abc import Callable
from typing import TYPE_CHECKING

from torch import nn

from fp8func.diagnostics import plots, tables
from fp8func.diagnostics.rows import MAX_ERROR, Row, largest_error, severity
from fp8func.nn.experts import STACKS
from fp8func.recipe import Recipe, as_recipe

if TYPE_CHECKING:
    from matplotlib.figure import Figure


class Report:
    """What each recipe would do to each layer. Prints as a table, and shows as HTML in a notebook."""

    rows: list[Row]
    """One flat dict for each layer and recipe, worst first. docs/diagnostics.md lists the keys."""
    recipes: dict[str, Recipe]
    """The recipes, by the labels that the rows carry."""
    skipped: dict[str, str]
    """Why each of the other linear layers has no rows."""

    def __init__(self, rows: list[Row], recipes: dict[str, Recipe], skipped: dict[str, str]) -> None:
        self.rows, self.recipes, self.skipped = sorted(rows, key=severity, reverse=True), recipes, skipped
        self._in_order = rows

    def filter_fn(
        self,
        recipe: Recipe | str | None = None,
        *,
        max_error: float = MAX_ERROR,
        max_cost: float | None = None,
        large_only: bool = False,
    ) -> Callable[[nn.Module, str], bool]:
        """A filter for `convert` that keeps the layers whose three GEMMs' errors are within `max_error`.

        It leaves out layers without rows, those whose `loss_cost` is above `max_cost`, and with `large_only` those that
        are too small to gain speed. `recipe` is one of the report's, or its label. None means the default recipe, or
        the report's first if that was not measured.
        """
        for name, bound in (("max_error", max_error), ("max_cost", 0 if max_cost is None else max_cost)):
            if isinstance(bound, bool) or not (isinstance(bound, int | float) and bound >= 0):
                raise ValueError(f"{name} must be a number of at least 0, got {bound!r}")
        if not isinstance(large_only, bool):
            raise TypeError(f"large_only must be True or False, got {large_only!r}")
        label = self._label(recipe)
        rows = [row for row in self.rows if row["recipe"] == label and largest_error(row) <= max_error]
        rows = [row for row in rows if max_cost is None or (row["loss_cost"] or 0.0) <= max_cost]
        kept = {row["layer"] for row in rows if row["large_enough"] or not large_only}
        return lambda module, name: name in kept or all(f"{name}.{child}".lstrip(".") in kept for child in STACKS)

    def plot(self) -> "Figure":
        """Every layer's cost and error in the model's order, and the costliest layers by name."""
        return plots.plot_report(self._in_order, list(self.recipes))

    def _label(self, recipe: Recipe | str | None) -> str:
        if isinstance(recipe, str) and recipe in self.recipes:
            return recipe
        wanted = as_recipe(recipe)
        labels = [label for label, measured in self.recipes.items() if measured == wanted]
        if not labels and recipe is not None:
            raise ValueError(
                f"the report has no rows for {wanted}, only for {', '.join(self.recipes)}; "
                "diagnose again with it among the recipes"
            )
        return (labels or list(self.recipes))[0]

    def __repr__(self) -> str:
        return tables.as_text(self.rows, list(self.recipes), self.skipped)

    def _repr_html_(self) -> str:
        return tables.as_html(self.rows, list(self.recipes), self.skipped)

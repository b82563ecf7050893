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
        self, recipe: Recipe | str | None = None, *, max_error: float = MAX_ERROR
    ) -> Callable[[nn.Module, str], bool]:
        """A filter for `convert` that keeps the layers whose three GEMMs' errors are within `max_error`.

        `recipe` is one of the report's, or its label. None means the default recipe, or the report's first if
        that was not measured. Layers without rows are left out.
        """
        if isinstance(max_error, bool) or not (isinstance(max_error, int | float) and max_error >= 0):
            raise ValueError(f"max_error must be a number of at least 0, got {max_error!r}")
        label = self._label(recipe)
        kept = {row["layer"] for row in self.rows if row["recipe"] == label and largest_error(row) <= max_error}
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

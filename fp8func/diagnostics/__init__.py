"""Is float8 safe for this model, with which recipe, and on which layers? docs/diagnostics.md has the user's view."""

from fp8func.diagnostics.entry import diagnose, diagnose_fn
from fp8func.diagnostics.plots import plot_history
from fp8func.diagnostics.report import Report

__all__ = ["Report", "diagnose", "diagnose_fn", "plot_history"]

"""Is float8 safe for this model, and what does a run really do? docs/diagnostics.md has the user's view."""

from fp8func.diagnostics.description import describe
from fp8func.diagnostics.entry import diagnose, diagnose_fn
from fp8func.diagnostics.plots import plot_history
from fp8func.diagnostics.report import Report
from fp8func.diagnostics.watch import metrics

__all__ = ["Report", "describe", "diagnose", "diagnose_fn", "metrics", "plot_history"]

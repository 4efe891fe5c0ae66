"""Statistics, reports and plots, read from run folders. Loads without PyTorch."""

from canter.analysis.reports import Report, report

__all__ = ["Report", "report"]

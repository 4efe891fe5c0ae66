"""How each run under a folder stands, read from its files. Loads without PyTorch."""

from canter.status.runs import RunStatus
from canter.status.survey import Survey
from canter.status.table import table

__all__ = ["RunStatus", "Survey", "table"]

"""Why a run does not learn, from what it has recorded. Loads without PyTorch, and opens no env."""

from canter.core.findings import Finding
from canter.diagnosis.findings import diagnose, stored_findings

__all__ = ["Finding", "diagnose", "stored_findings"]

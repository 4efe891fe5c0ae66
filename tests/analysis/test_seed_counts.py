import re
from pathlib import Path

from canter.analysis.seed_counts import _MEASURED


def test_the_warning_quotes_the_documented_measurements():
    manual = (Path(__file__).parents[2] / "docs" / "reports.md").read_text(encoding="utf-8")
    documented = {}
    for line in re.findall(r"^\| 1 \|.*", manual, re.MULTILINE):
        _, seeds, *coverage, alarms = map(int, re.findall(r"\d+", line))
        documented[seeds] = (min(coverage), max(coverage), alarms)
    assert _MEASURED.items() <= documented.items()

"""``python -m canter``."""

import sys

from canter.cli.main import run

sys.exit(run())

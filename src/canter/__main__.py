"""``python -m canter``."""

import sys

from canter.cli.main import main

sys.exit(main())

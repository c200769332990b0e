"""Run the command line as `python -m topodiag`."""

import sys

from topodiag.cli.main import main

sys.exit(main())

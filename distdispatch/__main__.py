"""`python -m distdispatch` is the `distdispatch` command."""

import sys

from distdispatch.cli.main import main

sys.exit(main())

#!/usr/bin/env python3
"""The launcher script: the `distdispatch` command, with `run` as its default."""

import sys

from distdispatch.cli.main import main

if __name__ == "__main__":
    sys.exit(main(sys.argv[1:] or ["run"]))

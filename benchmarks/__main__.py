"""Runs the benchmarks named, or all, each in a new process. Flags go to the one that is named."""

import subprocess
import sys

NAMES = (
    "calls",
    "steps",
    "startup",
    "cuts",
    "memory",
    "patches",
    "soak",
    "threads",
    "fusing",
    "bandit",
    "cluster",
    "cluster_soak",
    "checkpoints",
    "kills",
    "records",
    "picks",
    "surgery",
    "large_files",
)
NEED_DATA = (
    "text",
    "versus",
    "predicting",
    "public_tasks",
    "pytorch",
)  # These run only when they are named.

named, flags = sys.argv[1:2], sys.argv[2:]
if named and named[0] not in NAMES + NEED_DATA:
    sys.exit(f"Name one of {', '.join(NAMES + NEED_DATA)}, or none to run them all.")
for name in named or NAMES:
    print(f"\n## {name}\n", flush=True)
    subprocess.run([sys.executable, "-m", f"benchmarks.{name}", *flags], check=True)

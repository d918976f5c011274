"""`python -m tests.gpu.null_gpus COUNT ARGUMENTS...` is `python ARGUMENTS...` on null GPUs."""

import os
import sys

from tests.gpu import null_gpus

if reason := null_gpus.why_unavailable():
    sys.exit(reason)
count, *arguments = sys.argv[1:]
variables = {**os.environ, **null_gpus.environment(int(count))}
os.execve(sys.executable, [sys.executable, *arguments], variables)

"""`python -m tests.gpu.null_gpus COUNT ARGUMENTS...` is `python ARGUMENTS...` on null GPUs."""

import os
import sys

from tests.gpu import null_gpus

count, *arguments = sys.argv[1:]
variables = {**os.environ, **null_gpus.environment(int(count))}
os.execve(sys.executable, [sys.executable, *arguments], variables)

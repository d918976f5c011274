"""Imports TensorFlow once, then forks a process for each case.

A case thus has a runtime of its own, which it may hang or crash, without paying for the import.
Each line on standard input names a case's folder, and is answered with the case's exit status.
"""

import faulthandler
import gc
import os
import pickle
import sys
import traceback
from pathlib import Path

import cloudpickle

import distdispatch as dd
from tests.gpu import null_gpus


def run_case(folder):
    with (folder / "output").open("w") as output, open(os.devnull) as nothing:
        os.dup2(nothing.fileno(), 0)
        os.dup2(output.fileno(), 1)
        os.dup2(output.fileno(), 2)
    count, seconds, case = pickle.loads((folder / "case").read_bytes())
    os.environ.update(null_gpus.environment(count))
    faulthandler.enable()
    faulthandler.dump_traceback_later(seconds, exit=True)
    (folder / "result").write_bytes(cloudpickle.dumps(pickle.loads(case)()))


def serve():
    for name in dd.__all__:
        getattr(dd, name)
    gc.freeze()
    while line := sys.stdin.readline():
        child = os.fork()
        if not child:
            try:
                run_case(Path(line.rstrip("\n")))
            except BaseException:
                traceback.print_exc()
            finally:
                sys.stdout.flush()
                sys.stderr.flush()
                os._exit(0)
        print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), flush=True)


if __name__ == "__main__":
    serve()
    os._exit(0)

"""The `distdispatch` command: finds the command, parses its flags, and reports how it ended."""

import importlib
import logging
import os
import signal
import sys
import traceback
from collections.abc import Sequence

from absl import flags

import distdispatch
from distdispatch.cli import flagfiles, parsing
from distdispatch.cli.errors import UsageError, needs_traceback
from distdispatch.recipes import BUILT_IN
from distdispatch.text import printable, suggestion

COMMANDS = {
    "run": "Run a job file or a recipe across the devices.",
    "check": "Check that a recipe trains on several devices as on one.",
    "plan": "Show the mix that weights and a policy give.",
    "show": "Show where runs stand, or plot them.",
    "evaluate": "Evaluate a run's best weights, or else its last.",
    "predict": "Write a file's rows with the answers of a job file's run.",
    "export": "Write a run's weights as one SavedModel.",
    "devices": "Show the devices that a run would use.",
    "inspect": "List the tensors in a weights file.",
    "merge": "Fuse weights files into one.",
}
_HELP = ("--help", "-h", "-help", "--helpfull", "--helpshort")


def main(argv: Sequence[str] | None = None) -> int:
    """Returns the exit status: 0 done, 1 failed, 2 wrong usage, 130 interrupted, 143 terminated."""
    logger, handler = logging.getLogger("distdispatch"), logging.StreamHandler()
    settings = logger.level, logger.propagate
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    logger.propagate = False
    for stream in (sys.stdout, sys.stderr):
        if hasattr(stream, "reconfigure"):
            stream.reconfigure(errors="backslashreplace")
    try:
        return _dispatch(list(sys.argv[1:] if argv is None else argv))
    except UsageError as error:
        return _fail(str(error), 2)
    except KeyboardInterrupt:
        return _fail("Interrupted.", 128 + signal.SIGINT)
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # For the flush at exit.
        return 1
    except Exception as error:
        if needs_traceback(error):
            traceback.print_exc()
            return 1
        return _fail(" ".join([str(error), *getattr(error, "__notes__", ())]), 1)
    finally:
        logger.removeHandler(handler)
        logger.setLevel(settings[0])
        logger.propagate = settings[1]


def _dispatch(arguments: list[str]) -> int:
    first = arguments[0] if arguments else "--help"
    if first in (*_HELP, "help"):
        commands = "\n".join(f"  {name:9} {summary}" for name, summary in COMMANDS.items())
        print(f"Usage: distdispatch COMMAND [flags]\n\n{commands}\n\nEach command takes --help.")
        return 0
    if first == "--version":
        print(distdispatch.__version__)
        return 0
    if first.startswith("-") or first in BUILT_IN or ":" in first or first.endswith(".toml"):
        arguments.insert(0, "run")
    name, *rest = arguments
    if name not in COMMANDS:
        raise UsageError(f"There is no command {name!r}. {suggestion(name, COMMANDS)}")
    command = importlib.import_module(f"distdispatch.cli.{name}")
    values = flags.FlagValues()
    command.define_flags(values)
    if any(argument in _HELP for argument in rest):
        print(f"{COMMANDS[name]}\n\nUsage: {command.USAGE}\n\nFlags:\n{parsing.describe(values)}")
        return 0
    command.execute(values, flagfiles.expand(rest))
    sys.stdout.flush()
    return 0


def _fail(message: str, status: int) -> int:
    print(f"distdispatch: {printable(message)}", file=sys.stderr)
    return status

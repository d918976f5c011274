"""Runs a function on a cluster of local processes."""

import inspect
import os
import pickle
import sys
import tempfile
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any

from distdispatch import atomic
from distdispatch.checks import whole_number
from distdispatch.devices.cluster import launcher_link
from distdispatch.devices.cluster import processes as local_cluster

_GRACE_SECONDS = 3.0


def run_workers(
    fn: Callable[..., Any], num_workers: int = 2, *, timeout: float = 300.0
) -> list[Any]:
    """Returns what `fn` returns in each of `num_workers` new processes, the chief's first.

    A worker's exception is raised here, with its traceback as a note.

    Args:
        fn: Takes the strategy, or takes nothing and calls `dd.cluster_strategy()` itself.
            TF_CONFIG is set for it.
        num_workers: The size of the cluster.
        timeout: The seconds after which the workers are ended.

    Raises:
        TimeoutError: A worker had not finished after `timeout`.
    """
    count = whole_number("num_workers", num_workers, least=1)
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "task").write_bytes(pickle.dumps((sys.path, _pickled(fn), timeout)))
        code = f"from {__name__} import serve; serve({name!r})"
        with local_cluster.started([sys.executable, "-c", code], count) as workers:
            ended = local_cluster.wait(workers, grace=_GRACE_SECONDS, timeout=timeout)
        results, errors = {}, []
        for index in ended:
            if not (path := folder / str(index)).exists():
                status = workers[index].returncode
                errors.append(RuntimeError(f"Worker {index} ended with status {status}."))
                continue
            results[index], error = pickle.loads(path.read_bytes())
            if error is not None:
                errors.append(error)
    if errors:
        # The others' ConnectionErrors are only the consequence.
        raise min(errors, key=lambda error: isinstance(error, ConnectionError))
    if late := [index for index in range(count) if index not in results]:
        raise TimeoutError(f"Workers {late} had not finished after {timeout:g} s.")
    return [results[index] for index in range(count)]


def serve(folder: str) -> None:
    """Runs the task in `folder` as one worker, and writes its result or its exception there."""
    import cloudpickle

    launcher_link.attach()
    index = local_cluster.worker_index()
    sys.path[:], task, timeout = pickle.loads(Path(folder, "task").read_bytes())
    failed = False
    try:
        fn, arguments = pickle.loads(task), []
        if any(
            p.default is p.empty and p.kind <= p.POSITIONAL_OR_KEYWORD
            for p in inspect.signature(fn).parameters.values()
        ):
            from distdispatch.devices.cluster.strategy import cluster_strategy

            arguments.append(cluster_strategy(timeout=timeout))
        outcome = cloudpickle.dumps((fn(*arguments), None))
    except BaseException as error:
        failed, text = True, f"Raised on worker {index}:\n{traceback.format_exc()}"
        try:
            error.add_note(text)
            pickle.loads(outcome := cloudpickle.dumps((None, error)))
        except Exception:
            outcome = pickle.dumps((None, RuntimeError(text)))
    atomic.write_bytes(Path(folder, str(index)), outcome)
    if failed:
        sys.stdout.flush()
        os._exit(1)  # An orderly exit would wait for the other workers.


def _pickled(fn: Callable[..., Any]) -> bytes:
    """Copies the function's own module by value, since pytest's test modules cannot be imported."""
    import cloudpickle

    module = inspect.getmodule(getattr(fn, "func", fn))
    if module is None or module.__name__ in cloudpickle.list_registry_pickle_by_value():
        return bytes(cloudpickle.dumps(fn))
    cloudpickle.register_pickle_by_value(module)
    try:
        return bytes(cloudpickle.dumps(fn))
    finally:
        cloudpickle.unregister_pickle_by_value(module)

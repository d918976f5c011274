"""The lock, and writes that go wrong or are interrupted."""

import errno
import json
import os
import shutil
import signal
import socket
import threading
import time
import zipfile

import numpy as np
import pytest
import tensorflow as tf

from distdispatch import run_format
from distdispatch.training.reporting.standing import read_standing
from distdispatch.training.saving import checkpoints, variables
from tests.toys import assert_identical, heads, state_of
from tests.training.runs import logged, one_head, run_of


@pytest.fixture
def on_write(monkeypatch):
    """Makes all writes background ones. Returns a list of functions to call, one in each write."""
    actions, write = [], run_format.write_checkpoint

    def disturbed(path, manifest, arrays):
        def values():
            if actions:
                actions.pop(0)()
            yield from arrays

        write(path, manifest, values())

    monkeypatch.setattr(checkpoints, "BACKGROUND_BYTES", 0)
    monkeypatch.setattr(run_format, "write_checkpoint", disturbed)
    return actions


def files_of(directory):
    return sorted(path.name[-5:] for path in (directory / "checkpoints").iterdir())


def test_a_held_lock_names_its_holder_and_the_remedy(tmp_path):
    def second(_):
        for _ in range(2):
            with pytest.raises(BlockingIOError) as refusal:
                run_of(tmp_path, one_head)
            messages.append(str(refusal.value))

    messages = []
    run_of(tmp_path, one_head)[0].train(1, callbacks=[second])
    assert f"process {os.getpid()} on host {socket.gethostname()}" in messages[1]
    assert f"delete {tmp_path / '.lock'}" in messages[1]


def test_a_run_that_has_lost_its_marker_is_resumed(tmp_path):
    run_of(tmp_path, one_head)[0].train(2)
    (tmp_path / "run.json").unlink()
    assert run_of(tmp_path, one_head)[0].train(3).counts == {"a": 3}
    assert [line["step"] for line in logged(tmp_path)] == [2, 3] and (
        tmp_path / "run.json"
    ).exists()


def test_a_checkpoint_with_any_bad_manifest_is_a_damaged_one(tmp_path, caplog):
    run_of(tmp_path / "good", one_head, checkpoint_every=1)[0].train(2)
    with zipfile.ZipFile(run_format.list_checkpoints(tmp_path / "good")[0]) as file:
        members = {name: file.read(name) for name in file.namelist()}
    good = json.loads(members["manifest.json"])
    edits = [
        {"format": "3"},
        {"format": 2},
        {"counts": []},
        {"metrics": {"a": 1}},
        {"variables": good["variables"][:1]},
        {"variables": [record | {"dtype": "object"} for record in good["variables"]]},
        {"state": None},
        *({"state": good["state"] | {name: [1]}} for name in good["state"]),
    ]
    texts = ["not JSON", "{}", "[]", "[" * 100_000, *(json.dumps(good | edit) for edit in edits)]
    models = one_head()
    for number, text in enumerate(texts):
        directory = shutil.copytree(tmp_path / "good", tmp_path / str(number))
        with zipfile.ZipFile(run_format.list_checkpoints(directory)[0], "w") as file:
            for name, content in (members | {"manifest.json": text}).items():
                file.writestr(name, content)
        caplog.clear()
        assert read_standing(directory, []).entries["a"].picks in (1, 2)
        assert run_of(directory, lambda: models)[0].step == 1 and "is damaged" in caplog.text


def test_steps_go_on_during_a_write_which_holds_the_values_of_its_own_step(tmp_path, on_write):
    def note(report):
        states[report.step] = state_of(models)
        if report.step == 3:
            has_gone_on.set()

    has_gone_on, states, waited = threading.Event(), {}, []
    on_write.append(lambda: waited.append(has_gone_on.wait(30)))
    trainer, models = run_of(tmp_path, one_head, checkpoint_every=2, steps_per_loop=1)
    trainer.train(3, callbacks=[note])
    assert waited == [True] and files_of(tmp_path) == ["2.zip", "3.zip"]
    run_format.list_checkpoints(tmp_path)[0].unlink()
    assert_identical(state_of(run_of(tmp_path, one_head)[1]), states[2])


@pytest.mark.slow
def test_each_checkpoint_has_its_own_values_though_their_memory_is_reused(tmp_path, on_write):
    def note(report):
        states[report.step] = state_of(models)

    states = {}
    trainer, models = run_of(tmp_path, lambda: heads("adam"), checkpoint_every=1, keep=4)
    trainer.train(4, callbacks=[note])
    for path in run_format.list_checkpoints(tmp_path):
        trainer, models = run_of(tmp_path, lambda: heads("adam"))
        assert_identical(state_of(models), states.pop(trainer.step))
        path.unlink()
    assert not states


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "int64", "bool", "string"])
@pytest.mark.parametrize("shape", [(), (0,), (2, 3)])
def test_a_variable_is_copied_whatever_memory_is_spare(dtype, shape):
    def filled(number):
        return tf.fill(shape, str(number) if dtype == "string" else tf.cast(number, dtype))

    variable = tf.Variable(filled(0))
    [first] = variables.copied([variables.view(variable)], [np.ones(5)])
    variable.assign(filled(1))
    np.testing.assert_array_equal(first, filled(0).numpy())
    assert next(variables.copied([variables.view(variable)], [first])) is first
    np.testing.assert_array_equal(first, filled(1).numpy())


def test_a_write_that_fails_in_the_background_ends_the_run_and_is_tried_again(tmp_path, on_write):
    def full():
        raise OSError(errno.ENOSPC, "No space left on device")

    on_write += [lambda: None, full]
    trainer, _ = run_of(tmp_path, one_head, checkpoint_every=2)
    with pytest.raises(OSError, match=r"No space.*intact"):
        trainer.train(4)
    on_write += [full, full]
    with pytest.raises(OSError, match="No space"):
        trainer.train(99)
    assert trainer.step <= 8 and run_of(tmp_path, one_head)[0].step == 4


@pytest.mark.parametrize("presses, files", [(1, ["2.zip", "3.zip"]), (2, ["2.zip"])])
def test_ctrl_c_during_a_save_leaves_whole_checkpoints(presses, files, tmp_path, on_write):
    def press():
        for _ in range(presses):
            os.kill(os.getpid(), signal.SIGINT)
            time.sleep(0.4)

    trainer, _ = run_of(tmp_path, one_head)
    trainer.train(2)
    on_write.append(press)
    with pytest.raises(KeyboardInterrupt):
        trainer.train(3)
    assert files_of(tmp_path) == files
    trainer.train(3)
    assert files_of(tmp_path) == ["2.zip", "3.zip"]

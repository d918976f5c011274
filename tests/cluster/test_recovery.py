"""Real workers, which fail at step 130 of 200."""

import json
import os
import subprocess
import sys

import pytest

from distdispatch import run_format
from distdispatch.devices.cluster.processes import tf_configs
from tests.processes import isolated

pytestmark = pytest.mark.slow
SLURM = {"JOB_ID": "100", "STEP_ID": "0", "NODEID": "0", "STEP_NODELIST": "localhost"}


@isolated
def launched(folder, way, victim=None, fault=""):
    """Returns each launcher's status, standard output and standard error."""
    slurm = {f"SLURM_{k}": v for k, v in {**SLURM, "STEP_TASKS_PER_NODE": "2"}.items()}
    flags, environments = {
        "local": (["--local_workers=2"], [{}]),
        "tf_config": ([], [{"TF_CONFIG": config} for config in tf_configs(2)]),
        "slurm": (["--slurm"], [{**slurm, "SLURM_LOCALID": task} for task in "01"]),
    }[way]
    command = [sys.executable, "-m", "distdispatch", "run", "tests.cluster.scenarios:faulty_job"]
    command += ["--steps=200", "--steps_per_loop=10", "--checkpoint_every=50", "--json"]
    command += ["--cluster_timeout=10", f"--run_dir={folder / 'run'}", *flags]
    plan = {"FAULT": json.dumps([victim, fault, str(folder / "has_failed")])}
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    launchers = [
        subprocess.Popen(command, env=os.environ | e | plan, **pipes) for e in environments
    ]
    try:
        outputs = [launcher.communicate(timeout=120) for launcher in launchers]
    finally:
        for launcher in launchers:
            launcher.kill()
    return [(one.returncode, *output) for one, output in zip(launchers, outputs, strict=True)]


def weights_and_log(folder):
    checkpoint = run_format.Checkpoint(run_format.list_checkpoints(folder / "run")[0])
    arrays = [checkpoint.array(i).tobytes() for i in range(len(checkpoint.manifest["variables"]))]
    lines = map(json.loads, (folder / "run/metrics.jsonl").read_text().splitlines())
    return arrays, [line | dict.fromkeys(["time", "steps_per_second", "seconds"]) for line in lines]


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    folder = tmp_path_factory.mktemp("unbroken")
    ((status, result, messages),) = launched(folder, "local")
    assert status == 0, messages
    return json.loads(result), weights_and_log(folder)


@pytest.mark.parametrize(
    "way, victim, fault",
    [
        ("local", 1, "kill"),
        ("tf_config", 0, "kill"),
        ("slurm", 1, "kill"),
        ("tf_config", 0, "freeze"),
        ("tf_config", 1, "hang"),
    ],
)
def test_a_run_goes_on_by_itself_and_equals_an_unbroken_one(tmp_path, unbroken, way, victim, fault):
    statuses, results, messages = zip(*launched(tmp_path, way, victim, fault), strict=True)
    print(*messages, sep="\n")  # pytest shows it if the test fails.
    assert set(statuses) == {0} and all("Restart 1 of 3" in m for m in messages)
    assert "Resuming from step 1" in messages[0]
    assert (json.loads("".join(results)), weights_and_log(tmp_path)) == unbroken


@pytest.mark.parametrize("way, victim", [("local", 1), ("tf_config", 0), ("tf_config", 1)])
def test_an_error_on_one_worker_restarts_none(tmp_path, way, victim):
    statuses, results, messages = zip(*launched(tmp_path, way, victim, "raise"), strict=True)
    text = "\n".join(messages)
    assert set(statuses) == {1} and not any(results) and "Restart" not in text, text
    assert "KeyError: 'mine'" in text and "Another worker has ended with an error" in text


def test_a_loss_that_is_not_finite_restarts_none(tmp_path):
    statuses, _, messages = zip(*launched(tmp_path, "tf_config", 1, "nan"), strict=True)
    print(*messages, sep="\n")  # pytest shows it if the test fails.
    assert set(statuses) == {1} and not any("Restart" in m for m in messages)
    assert "is nan at step" in messages[0]

import json

import pytest

import distdispatch as dd
from distdispatch.devices.cluster import strategy as cluster
from distdispatch.devices.cluster.config import parse_tf_config


def config(jobs=None, **task):
    jobs = jobs or {"worker": ["127.0.0.1:1", "127.0.0.1:2"]}
    return json.dumps({"cluster": jobs, "task": {"type": "worker", "index": 0, **task}})


@pytest.mark.parametrize(
    "text, expected",
    [
        ("", "is not set"),
        ("{'cluster': 1}", "is not JSON"),
        ("[]", 'no "cluster"'),
        (config(index=2), "not in its cluster"),
        (config({"ps": ["127.0.0.1:1"]}), "'ps'"),
        (config({"worker": ["127.0.0.1"]}), "HOST:PORT"),
        (config({"worker": ["127.0.0.1:1"] * 2}), "twice"),
    ],
)
def test_a_malformed_tf_config_is_explained(monkeypatch, text, expected):
    monkeypatch.setenv("TF_CONFIG", text)
    with pytest.raises(ValueError, match=expected):
        dd.cluster_strategy()


def test_the_chief_comes_first():
    found = parse_tf_config(config({"worker": ["127.0.0.1:1"], "chief": ["127.0.0.1:2"]}))
    assert (list(found.jobs), found.address) == (["chief", "worker"], "127.0.0.1:1")


def test_slurms_environment_gives_every_task_an_address(monkeypatch):
    with pytest.raises(ValueError, match="srun"):
        dd.cluster_strategy(slurm=True)
    for name, value in {
        "JOB_ID": "10007",
        "PROCID": "2",
        "STEP_NUM_TASKS": "3",
        "STEP_NODELIST": "node[01-02]",
        "STEP_TASKS_PER_NODE": "2,1",
    }.items():
        monkeypatch.setenv(f"SLURM_{name}", value)
    found = cluster._from_slurm()
    assert found.jobs == {"worker": ["node01:20007", "node01:20008", "node02:20007"]}
    assert found.index == 2


def test_slurms_ranks_keep_the_order_of_its_node_list(monkeypatch):
    variables = {"JOB_ID": "1", "PROCID": "0", "STEP_TASKS_PER_NODE": "1(x3)"}
    for name, value in {**variables, "STEP_NODELIST": "node[9-10],a"}.items():
        monkeypatch.setenv(f"SLURM_{name}", value)
    assert cluster._from_slurm().jobs == {"worker": ["node9:20001", "node10:20001", "a:20001"]}

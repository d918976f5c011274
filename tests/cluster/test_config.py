import json

import pytest

import distdispatch as dd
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


def test_hosts_are_listed_once_and_without_brackets():
    found = parse_tf_config(config({"worker": ["[::1]:1", "[::1]:2", "localhost:3"]}))
    assert found.hosts == ["::1", "localhost"]

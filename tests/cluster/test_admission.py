"""Who can connect to a worker. Every address here is on a loopback interface."""

import contextlib
import ipaddress
import json
import os
import socket
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

from distdispatch.devices.cluster import admission
from distdispatch.devices.cluster.config import ClusterConfig, parse_tf_config
from distdispatch.devices.cluster.processes import tf_configs
from tests.processes import isolated, loopback_only

needs_namespace = pytest.mark.skipif(not loopback_only(), reason="Needs a network namespace.")


def connects(source, port):
    target = "::1" if ":" in source else "127.0.0.1"
    try:
        socket.create_connection((target, port), 0.3, (source, 0)).close()
    except OSError:
        return False
    return True


@pytest.mark.parametrize(
    "given, expected",
    [
        ((), []),
        ("10.0.0.0/8, fd00::/8,", ["10.0.0.0/8", "fd00::/8"]),
        (["10.1.2.3/24,10.0.0.1", ipaddress.ip_network("::1")], ["10.1.2.0/24", "10.0.0.1", "::1"]),
        ("::ffff:10.0.0.0/104", ["10.0.0.0/8"]),
        ("All", ["0.0.0.0/0", "::/0"]),
    ],
)
def test_allow_from_takes_addresses_networks_and_all(given, expected):
    assert admission.parse_networks(given) == list(map(ipaddress.ip_network, expected))


@pytest.mark.parametrize("given", ["node1", "10.0.0.0/33", "10.0.*", "*", True])
def test_anything_else_in_allow_from_is_refused(given):
    with pytest.raises(ValueError, match=r"allow_from has .* such as 10\.0\.0\.0/8"):
        admission.parse_networks(given)


@isolated
def where_no_filter_is_possible(cause):
    def refuse(*arguments):
        raise OSError(92, "Protocol not available")

    if cause == "system":
        sys.platform = "darwin"
    else:
        admission.address_filter._attach = refuse
    config = parse_tf_config(tf_configs(2)[0])
    with pytest.raises(OSError) as refusal, admission.members_only(config, [], 1):
        pytest.fail("TensorFlow would have started.")
    with admission.members_only(config, admission.parse_networks("all"), 1):
        return str(refusal.value)


@pytest.mark.parametrize("cause", ["system", pytest.param("kernel", marks=pytest.mark.slow)])
def test_without_a_filter_a_worker_starts_only_if_all_are_allowed(cause):
    assert "--allow_from=all" in where_no_filter_is_possible(cause)


@isolated
def admitted_with_a_late_name(answers, timeout):
    """The peer's name gives each answer in turn, and then the last. None is a failed lookup."""
    look_up = socket.getaddrinfo

    def getaddrinfo(host, *rest, **options):
        if host == "peer":
            host = answers.pop(0) if len(answers) > 1 else answers[0]
        if host is None:
            raise socket.gaierror
        return look_up(host, *rest, **options)

    socket.getaddrinfo = getaddrinfo
    config = ClusterConfig({"worker": ["127.0.1.1:2222", "peer:2222"]}, "worker", 0)
    sources = [f"127.0.0.{n}" for n in (1, 5, 6, 9)]
    try:
        with admission.members_only(config, [], timeout):
            server = socket.create_server(
                ("", 2222), family=socket.AF_INET6, dualstack_ipv6=True, reuse_port=True
            )
            during = [source for source in sources if connects(source, 2222)]
    except ConnectionError as error:
        return str(error)
    with server:
        return during, [source for source in sources if connects(source, 2222)]


@needs_namespace
@pytest.mark.slow
def test_a_name_that_resolves_late_or_moves_is_admitted():
    during, after = admitted_with_a_late_name([None, None, "127.0.0.5", "127.0.0.6"], 30)
    assert during == ["127.0.0.1", "127.0.0.5"] and after == [*during, "127.0.0.6"]


@needs_namespace
@pytest.mark.slow
def test_a_name_that_never_resolves_is_named():
    assert "No address was found for 'peer' within 1 s" in admitted_with_a_late_name([None], 1)


def listeners(process, port):
    found = psutil.Process(process.pid).net_connections("tcp")
    return sum(c.status == psutil.CONN_LISTEN and c.laddr.port == port for c in found)


@isolated
def admitted_by_real_workers(host, has_ipv6):
    """Returns who reaches the chief while it waits and after the join."""
    if not has_ipv6:
        Path("/proc/sys/net/ipv6/conf/lo/disable_ipv6").write_text("1")
    sources = ["127.0.0.1", "127.0.0.9", "127.0.8.8", "::1"]
    program = """
import distdispatch as dd, urllib.request
dd.cluster_strategy(timeout=40, allow_from="127.0.8.0/24")
print(urllib.request.getproxies()["http"], flush=True)
input()
"""
    with contextlib.ExitStack() as stack:
        proxy = stack.enter_context(socket.create_server(("127.0.0.1", 0)))
        url = f"http://127.0.0.1:{proxy.getsockname()[1]}"

        def start(index):
            cluster = {"worker": [f"{host}:2222", f"{host}:2223"]}
            config = json.dumps({"cluster": cluster, "task": {"type": "worker", "index": index}})
            variables = {"TF_CONFIG": config, "http_proxy": url, "https_proxy": url, "no_proxy": ""}
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
            worker = subprocess.Popen(
                [sys.executable, "-c", program], env=os.environ | variables, **pipes
            )
            stack.callback(worker.kill)
            return worker

        chief = start(0)
        while listeners(chief, 2222) < 2:  # The gate, and TensorFlow.
            assert chief.poll() is None
            time.sleep(0.05)
        during = [source for source in sources if connects(source, 2222)]
        assert start(1).stdout.readline() == chief.stdout.readline() == f"{url}\n"
        assert listeners(chief, 2222) == 1
        return during, [source for source in sources if connects(source, 2222)]


@needs_namespace
@pytest.mark.slow
@pytest.mark.parametrize(
    "host, has_ipv6, member",
    [("127.0.0.1", True, "127.0.0.1"), ("127.0.0.1", False, "127.0.0.1"), ("[::1]", True, "::1")],
)
def test_workers_join_past_a_proxy_and_admit_no_stranger_at_any_time(host, has_ipv6, member):
    during, after = admitted_by_real_workers(host, has_ipv6)
    assert set(during) == set(after) == {member, "127.0.8.8"}

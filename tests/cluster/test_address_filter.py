"""The kernel's verdicts, beside those of `ipaddress`. Datagrams make a drop quick to see."""

import ipaddress
import random
import select
import socket
import sys

import pytest

from distdispatch.devices.cluster import address_filter

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="Only Linux has these filters.")


def arrives(source, networks):
    family, home = (socket.AF_INET6, "::1") if ":" in source else (socket.AF_INET, "127.0.0.1")
    with (
        socket.socket(family, socket.SOCK_DGRAM) as receiver,
        socket.socket(family, socket.SOCK_DGRAM) as sender,
    ):
        receiver.bind((home, 0))
        address_filter.drop_others(receiver, networks)
        sender.bind((source, 0))
        sender.sendto(b"hello", receiver.getsockname())
        return bool(select.select([receiver], [], [], 0.005)[0])


def test_ipv4_packets_arrive_from_the_networks_and_from_nowhere_else():
    rng, verdicts = random.Random(0), []

    def address():
        return f"127.{rng.randrange(2)}.{rng.randrange(4)}.{rng.randrange(1, 20)}"

    for _ in range(80):
        lengths = rng.choices([16, 23, 24, 29, 31, 32, 32, 32], k=rng.randrange(5))
        networks = [ipaddress.ip_network((address(), n), strict=False) for n in lengths]
        networks.append(ipaddress.ip_network("::/0"))
        source = address()
        verdicts.append(any(ipaddress.ip_address(source) in network for network in networks))
        assert arrives(source, networks) == verdicts[-1], (source, networks)
    assert 10 < sum(verdicts) < 70


@pytest.mark.parametrize(
    "names",
    [
        "::1",
        "::/0",
        "::/127",
        "::2 ::1",
        "::2",
        "1::1",
        "0:0:1::1",
        "::1:0:1",
        "fd00::/8",
        "0.0.0.0/0",
    ],
)
def test_ipv6_packets_are_judged_by_all_128_bits(names):
    try:
        socket.create_server(("::1", 0), family=socket.AF_INET6).close()
    except OSError:
        pytest.skip("This machine has no IPv6.")
    networks = [ipaddress.ip_network(name) for name in names.split()]
    assert arrives("::1", networks) == any(ipaddress.ip_address("::1") in n for n in networks)


def test_a_filter_holds_512_scattered_hosts():
    hosts = [f"127.0.{n // 100}.{2 * (n % 100) + 2}" for n in range(512)]
    networks = list(map(ipaddress.ip_network, hosts))
    assert arrives(hosts[-1], networks) and not arrives("127.0.0.9", networks)

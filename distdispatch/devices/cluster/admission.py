"""Lets only a cluster's members connect to a worker.

TensorFlow listens on every interface, and runs code for whoever connects. It opens its socket
inside the call that waits for the other workers, and holds the GIL until they have all joined, so
no thread can put a filter on that socket in time. A gate therefore listens on the port first, and
shares it. The kernel sends members to TensorFlow and strangers to the gate, which drops them.
After the join, TensorFlow's socket gets a filter of its own and the gate closes.
"""

import contextlib
import errno
import ipaddress
import os
import socket
import sys
import time
from collections.abc import Iterable, Iterator, Sequence

import psutil

from distdispatch.devices.cluster import address_filter
from distdispatch.devices.cluster.address_filter import Network
from distdispatch.devices.cluster.config import ClusterConfig, host_and_port
from distdispatch.text import listing

_EVERYONE = (ipaddress.ip_network("0.0.0.0/0"), ipaddress.ip_network("::/0"))
_LOOKUP_SECONDS = 0.5
_SHARE_PORT = "TF_GRPC_REUSE_PORT"
# A filter for this many is small, so the kernel must have refused it for another reason.
_FEW_NETWORKS = 64


def parse_networks(allow_from: str | Iterable[str]) -> list[Network]:
    """Returns the networks that `allow_from` names.

    Args:
        allow_from: Addresses, networks such as "10.0.0.0/8", or "all". Commas separate them.

    Raises:
        ValueError: One is none of these.
    """
    texts = allow_from if isinstance(allow_from, Iterable) else [allow_from]
    text = allow_from if isinstance(allow_from, str) else ",".join(map(str, texts))
    networks: list[Network] = []
    for name in text.replace(",", " ").split():
        try:
            networks += _EVERYONE if name.lower() == "all" else [_network(name)]
        except ValueError:
            raise ValueError(
                f"allow_from has {name!r}. Give addresses, networks such as 10.0.0.0/8 and "
                "fd00::/8, or all."
            ) from None
    return networks


@contextlib.contextmanager
def members_only(config: ClusterConfig, extra: Sequence[Network], timeout: float) -> Iterator[None]:
    """Surrounds the call in which TensorFlow starts to listen. The filter outlasts the block.

    Args:
        config: The cluster, whose members are admitted.
        extra: Other networks to admit.
        timeout: The seconds to wait until every member's name resolves.

    Raises:
        OSError: The port is in use, or this system cannot filter it.
        ConnectionError: A member's name did not resolve in time.
    """
    if all(network in extra for network in _EVERYONE):
        _require_free_port(config.address)
        yield
        return
    if sys.platform != "linux":
        raise _cannot_filter("only Linux can")
    admitted = [*extra, *_wait_for_addresses(config.hosts, timeout)]
    port = _require_free_port(config.address)
    with _gate(port, admitted) as gate:
        try:
            yield
            # A member may have moved while this worker waited.
            admitted += [network for host in config.hosts for network in _addresses(host)]
        finally:
            # TensorFlow goes on listening after a join that failed, too.
            is_filtered = _filter_listeners(port, gate, admitted)
    if not is_filtered:
        raise _cannot_filter("TensorFlow's socket was not found")


@contextlib.contextmanager
def _gate(port: int, admitted: Sequence[Network]) -> Iterator[socket.socket]:
    with _like_tensorflows_socket() as gate:
        try:
            gate.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, 1)
            address_filter.drop_others(gate, [])
            gate.bind(("", port))
            gate.listen()
            address_filter.steer(gate, admitted)
        except OSError as error:
            if len(admitted) > _FEW_NETWORKS:
                raise OSError(
                    f"The kernel refuses a filter for {len(admitted)} addresses ({error}). Name "
                    "the networks that hold the workers in --allow_from, or allow_from=."
                ) from None
            raise _cannot_filter(str(error)) from None
        before = os.environ.get(_SHARE_PORT)
        os.environ[_SHARE_PORT] = "true"
        try:
            yield gate
        finally:
            del os.environ[_SHARE_PORT]
            os.environ.update({} if before is None else {_SHARE_PORT: before})


def _like_tensorflows_socket() -> socket.socket:
    """Only sockets of one family share a port. gRPC's is IPv6 wherever ::1 can be bound."""
    try:
        socket.create_server(("::1", 0), family=socket.AF_INET6).close()
    except OSError:
        made = socket.socket(socket.AF_INET)
    else:
        made = socket.socket(socket.AF_INET6)
        made.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY, 0)
    made.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    return made


def _filter_listeners(port: int, gate: socket.socket, admitted: Sequence[Network]) -> bool:
    """Filters this process's other sockets that listen on `port`. Returns whether it has any."""
    descriptors = [
        connection.fd
        for connection in psutil.Process().net_connections("tcp")
        if connection.status == psutil.CONN_LISTEN
        and connection.laddr.port == port
        and connection.fd != gate.fileno()
    ]
    for descriptor in descriptors:
        with socket.socket(fileno=os.dup(descriptor)) as listener:
            address_filter.drop_others(listener, admitted)
    return bool(descriptors)


def _wait_for_addresses(hosts: Sequence[str], timeout: float) -> list[Network]:
    """A pod's name, for one, resolves only once the pod has started."""
    deadline = time.monotonic() + timeout
    found = {host: _addresses(host) for host in hosts}
    while unknown := [host for host in hosts if not found[host]]:
        if time.monotonic() > deadline:
            raise ConnectionError(
                f"No address was found for {listing(unknown)} within {timeout:g} s. Check the "
                "cluster's host names, and that every worker was started."
            )
        time.sleep(_LOOKUP_SECONDS)
        found |= {host: _addresses(host) for host in unknown}
    return list(set().union(*found.values()))


def _addresses(host: str) -> set[Network]:
    """Returns a host's addresses, and those from which this machine would connect to them.

    The chief connects to itself, and not always from the address that its name has: Debian gives
    a machine's own name 127.0.1.1, which is reached from 127.0.0.1.
    """
    try:
        answers = socket.getaddrinfo(host, 1, type=socket.SOCK_DGRAM)
    except (OSError, UnicodeError):
        return set()
    found = set()
    for family, kind, _, _, address in answers:
        found.add(_network(str(address[0])))
        with contextlib.suppress(OSError), socket.socket(family, kind) as route:
            route.connect(address)  # For UDP this only looks up the route, and sends nothing.
            found.add(_network(route.getsockname()[0]))
    return found


def _network(text: str) -> Network:
    """Reads ::ffff:10.0.0.1 as 10.0.0.1, which is what its packets carry."""
    network = ipaddress.ip_network(text, strict=False)
    if network.version == 6 and (mapped := network.network_address.ipv4_mapped):
        return ipaddress.ip_network((mapped, network.prefixlen - 96))
    return network


def _require_free_port(address: str) -> int:
    port = host_and_port(address)[1]
    with _like_tensorflows_socket() as probe:
        try:
            probe.bind(("", port))
        except OSError as error:
            cause = "is in use" if error.errno == errno.EADDRINUSE else f"is closed ({error})"
            raise OSError(
                f"This worker's port, {address}, {cause}. End the process that holds it, or "
                "choose another port."
            ) from None
    return port


def _cannot_filter(cause: str) -> OSError:
    return OSError(
        f"Cannot keep strangers away from this worker's port ({cause}), and whoever connects to it "
        "can run code. On a network that you trust, pass --allow_from=all, or allow_from='all'."
    )

"""A classic BPF program that tells IP packets apart by their source address."""

import ctypes
import ipaddress
import socket
import struct
from collections.abc import Iterable, Sequence

Network = ipaddress.IPv4Network | ipaddress.IPv6Network
# The operation, the instructions to skip if its test holds, those if it does not, and its operand.
_Instruction = tuple[int, int, int, int]

# From Linux's <asm/socket.h> and <linux/filter.h>. Python's socket module lacks them.
_SO_ATTACH_FILTER, _SO_ATTACH_REUSEPORT_CBPF = 26, 51
_LOAD_WORD, _LOAD_BYTE, _LOAD_STORED, _STORE = 0x20, 0x30, 0x60, 0x02
_AND, _JUMP, _JUMP_IF_EQUAL, _RETURN = 0x54, 0x05, 0x15, 0x06
_IP_HEADER = 2**32 - 0x100000
_ALL_BITS = 2**32 - 1
# For each IP version, the offset of the source address in the header, and its 32-bit words.
_SOURCES = {4: (12, 1), 6: (8, 4)}


def drop_others(listener: socket.socket, networks: Sequence[Network]) -> None:
    """Makes the kernel drop a socket's packets unless they come from one of `networks`."""
    _attach(listener, _SO_ATTACH_FILTER, _program(networks, inside=_ALL_BITS, outside=0))


def steer(first: socket.socket, networks: Sequence[Network]) -> None:
    """Sends connections from `networks` to the second socket on a shared port, and others here.

    Args:
        first: The first socket to listen on its port, with SO_REUSEPORT.
        networks: Those that may reach the socket that listens there next.
    """
    _attach(first, _SO_ATTACH_REUSEPORT_CBPF, _program(networks, inside=1, outside=0))


def _program(networks: Sequence[Network], inside: int, outside: int) -> list[_Instruction]:
    program: list[_Instruction] = []
    for version, (offset, words) in _SOURCES.items():
        part: list[_Instruction] = []
        for word in range(words):
            part += [(_LOAD_WORD, 0, 0, _IP_HEADER + offset + 4 * word), (_STORE, 0, 0, word)]
        for network in _collapsed(n for n in networks if n.version == version):
            part += _return_if_in(network, inside)
        program += [
            (_LOAD_BYTE, 0, 0, _IP_HEADER),
            (_AND, 0, 0, 0xF0),
            (_JUMP_IF_EQUAL, 1, 0, version << 4),
            (_JUMP, 0, 0, len(part)),  # A conditional jump cannot skip more than 255.
            *part,
        ]
    return [*program, (_RETURN, 0, 0, outside)]


def _collapsed(networks: Iterable[Network]) -> Iterable[Network]:
    return ipaddress.collapse_addresses(networks)  # type: ignore[type-var]


def _return_if_in(network: Network, value: int) -> list[_Instruction]:
    """Compares the stored address word by word. A word that differs skips the rest."""
    wanted = struct.iter_unpack("!I", network.network_address.packed)
    masks = struct.iter_unpack("!I", network.netmask.packed)
    rest: list[_Instruction] = [(_RETURN, 0, 0, value)]
    for word, ((bits,), (mask,)) in enumerate(zip(wanted, masks, strict=True)):
        masking = [] if mask == _ALL_BITS else [(_AND, 0, 0, mask)]
        rest = [(_LOAD_STORED, 0, 0, word), *masking, (_JUMP_IF_EQUAL, 0, len(rest), bits), *rest]
    return rest


def _attach(target: socket.socket, option: int, program: Sequence[_Instruction]) -> None:
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *line) for line in program))
    description = struct.pack("HP", len(program), ctypes.addressof(code))
    target.setsockopt(socket.SOL_SOCKET, option, description)

"""Asks the kernel which account is at the other end of a loopback TCP connection.

The structures are those of sock_diag(7) and <linux/inet_diag.h>. The kernel finds one socket by its addresses, so the
time does not grow with the number of open sockets, as reading /proc/net/tcp would.
"""

import ipaddress
import socket
import struct
import sys
from functools import cache
from pathlib import Path

_NETLINK_SOCK_DIAG, _SOCK_DIAG_BY_FAMILY, _NLM_F_REQUEST = 4, 20, 1
_TCP_ESTABLISHED, _TCP_FIN_WAIT1, _TCP_FIN_WAIT2 = 1, 4, 5
# A client may shut down its sending half while it waits for the answer.
_CONNECTED = (_TCP_ESTABLISHED, _TCP_FIN_WAIT1, _TCP_FIN_WAIT2)
_ANY_STATE = _ANY_COOKIE = 0xFFFFFFFF

# nlmsghdr and inet_diag_req_v2: length, type, flags, family, protocol, states, ports and addresses, cookie.
_REQUEST = struct.Struct("=IHH8x BB2xI 36s4xII")
_PORTS_AND_ADDRESSES = struct.Struct("!HH16s16s")
# nlmsghdr and inet_diag_msg: type, state, uid, inode.
_REPLY = struct.Struct("=4xH10x xB2x 48x 12xII")
_INITIAL_UID_MAP = ["0", "0", "4294967295"]


def peer_uid(connection: socket.socket) -> int | None:
    """The uid at the other end of an accepted connection. None if the kernel cannot tell."""
    if sys.platform != "linux":
        return None
    try:
        uid = _owner_of(connection.getpeername(), connection.getsockname())
        # This raises after a reset, when another account's new connection may have taken the same addresses.
        connection.getpeername()
        return None if uid == _unmapped_uid() else uid
    except OSError:
        return None


def can_identify_peers(host: str) -> bool:
    """False on a system without sock_diag, or one that forbids it."""
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    with (
        socket.create_server((host, 0), family=family) as listener,
        socket.create_connection(listener.getsockname()[:2]),
        listener.accept()[0] as accepted,
    ):
        return peer_uid(accepted) is not None


def is_loopback(host: str) -> bool:
    try:
        return host == "localhost" or parse_address(host).is_loopback
    except ValueError:
        return False


def parse_address(host: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address:
    address = ipaddress.ip_address(host)
    return getattr(address, "ipv4_mapped", None) or address


def _owner_of(client: tuple[str, int], server: tuple[str, int]) -> int | None:
    source, destination = parse_address(client[0]), parse_address(server[0])
    if not source.is_loopback:
        return None
    family = socket.AF_INET if source.version == 4 else socket.AF_INET6
    ends = _PORTS_AND_ADDRESSES.pack(client[1], server[1], source.packed, destination.packed)
    header = _REQUEST.size, _SOCK_DIAG_BY_FAMILY, _NLM_F_REQUEST
    request = _REQUEST.pack(*header, family, socket.IPPROTO_TCP, _ANY_STATE, ends, _ANY_COOKIE, _ANY_COOKIE)
    # The kernel answers before `send` returns, so nothing waits here.
    with socket.socket(socket.AF_NETLINK, socket.SOCK_DGRAM | socket.SOCK_NONBLOCK, _NETLINK_SOCK_DIAG) as kernel:
        kernel.connect((0, 0))
        kernel.send(request)
        reply = kernel.recv(8192)
    if len(reply) < _REPLY.size:
        return None
    kind, state, uid, inode = _REPLY.unpack_from(reply)
    # A socket that its process has closed has no inode, and may show uid 0. If the client's socket is gone, the kernel
    # answers with an error, or with any socket that listens on its port.
    return uid if kind == _SOCK_DIAG_BY_FAMILY and state in _CONNECTED and inode else None


@cache
def _unmapped_uid() -> int | None:
    """In a user namespace, the one uid that the kernel reports for all accounts outside it."""
    uid_map = Path("/proc/self/uid_map")  # absent if the kernel has no user namespaces
    if not uid_map.exists() or uid_map.read_text().split() == _INITIAL_UID_MAP:
        return None
    return int(Path("/proc/sys/kernel/overflowuid").read_text())

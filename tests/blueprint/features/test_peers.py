"""The uid behind a connection, from this machine's kernel. tests/live/test_local_users_live.py has other accounts."""

import os
import select
import socket
import struct
from contextlib import contextmanager

import pytest

from gpu_attribution.blueprint.features.access import peers
from gpu_attribution.blueprint.features.access.peers import can_identify_peers, peer_uid


@contextmanager
def connected(listen="127.0.0.1", connect="127.0.0.1"):
    """The client's socket and the server's."""
    options = {"family": socket.AF_INET6, "dualstack_ipv6": "ffff" in listen} if ":" in listen else {}
    try:
        listener = socket.create_server((listen, 0), **options)
    except (OSError, ValueError):
        pytest.skip(f"this machine has no {listen}")
    with listener, socket.socket(socket.AF_INET6 if ":" in connect else socket.AF_INET) as client:
        client.connect((connect, listener.getsockname()[1]))
        with listener.accept()[0] as accepted:
            yield client, accepted


def reset(client):
    client.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
    client.close()


def until_closed(accepted):
    assert select.select([accepted], [], [], 60)[0]


@pytest.mark.parametrize(
    ("listen", "connect"),
    [
        ("127.0.0.1", "127.0.0.1"),
        ("127.0.1.1", "127.0.1.1"),
        ("::1", "::1"),
        ("127.0.0.1", "::ffff:127.0.0.1"),
        ("::ffff:127.0.0.1", "127.0.0.1"),
    ],
)
def test_a_loopback_client_is_known_also_once_it_has_stopped_sending(listen, connect):
    with connected(listen, connect) as (client, accepted):
        assert peer_uid(accepted) == os.geteuid()
        client.shutdown(socket.SHUT_WR)
        until_closed(accepted)
        assert peer_uid(accepted) == os.geteuid()


@pytest.mark.parametrize("end", [socket.socket.close, reset])
def test_a_client_that_has_gone_is_not_taken_for_root(end):
    with connected() as (client, accepted):
        end(client)
        until_closed(accepted)
        assert peer_uid(accepted) is None


def test_a_socket_in_time_wait_or_a_listener_on_the_clients_port_is_not_the_client():
    with connected() as (client, accepted):
        ends = accepted.getpeername(), accepted.getsockname()
        client.close()
        until_closed(accepted)
    assert peers._owner_of(*ends) is None
    with socket.create_server(("127.0.0.1", 0)) as listener:
        assert peers._owner_of(listener.getsockname(), ends[1]) is None


def test_a_connection_that_is_reset_during_the_lookup_is_nobodys(monkeypatch):
    with connected() as (client, accepted):

        def finds_roots_new_connection(*_):
            reset(client)
            until_closed(accepted)
            return 0

        monkeypatch.setattr(peers, "_owner_of", finds_roots_new_connection)
        assert peer_uid(accepted) is None


def test_a_system_without_the_lookup_is_noticed(monkeypatch):
    assert can_identify_peers("127.0.0.1")
    monkeypatch.setattr(peers.sys, "platform", "darwin")
    assert not can_identify_peers("127.0.0.1")

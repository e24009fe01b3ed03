"""Opens the listening socket and runs the server, with a start-up token if no access is configured."""

import asyncio
import logging
import os
import secrets
import signal
import socket
import stat
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

import uvicorn
from uvicorn.protocols.http.h11_impl import H11Protocol

from gpu_attribution.api.app import create_app
from gpu_attribution.blueprint.core.settings.service import ServerSettings
from gpu_attribution.blueprint.features.access.peers import can_identify_peers, is_loopback, peer_uid
from gpu_attribution.blueprint.runtime.service import Service
from gpu_attribution.dashboard.admission import PEER_UID
from gpu_attribution.engine import InputError

_SHUTDOWN_GRACE_SECONDS = 30
_READABLE_BY_OTHERS = stat.S_IRGRP | stat.S_IROTH

log = logging.getLogger(__name__)


class _HttpWithPeerUid(H11Protocol):
    """Puts the uid behind a connection in the state of each of its requests. No header can change it."""

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self.app_state = {**self.app_state, PEER_UID: peer_uid(transport.get_extra_info("socket"))}


def listen(settings: ServerSettings) -> socket.socket:
    place = f"{settings.host}:{settings.port}"
    try:
        family, _, _, _, address = socket.getaddrinfo(settings.host, settings.port, type=socket.SOCK_STREAM)[0]
        if settings.host == "localhost":  # clients differ on whether that is ::1
            family, address = socket.AF_INET, ("127.0.0.1", settings.port)
        listener = socket.create_server(address, family=family, backlog=1024)
    except (OSError, UnicodeError) as error:
        raise InputError(f"cannot listen on {place}: {getattr(error, 'strerror', None) or error}") from error
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def listener_url(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


def serve(service: Service, listener: socket.socket, *, demo: bool = False) -> None:
    # While a diagnosis runs, a request waits this long each time that it needs the GIL, which is many times.
    sys.setswitchinterval(0.0005)
    settings, host = service.config.server, listener.getsockname()[0]
    is_unconfigured = not (settings.is_configured or settings.is_open)
    # Accounts are trusted only on loopback. A service on another address is often in a container, where a forwarded
    # port's connections seem to come from root.
    by_account = is_unconfigured and is_loopback(host) and can_identify_peers(host)
    log.info("listening on %s", listener_url(listener))
    with _startup_token(knows_local_accounts=by_account) if is_unconfigured else nullcontext() as token:
        config = uvicorn.Config(
            create_app(service, demo=demo, startup_token=token),
            http=_HttpWithPeerUid if by_account else "auto",
            log_config=None,
            server_header=False,
            timeout_graceful_shutdown=_SHUTDOWN_GRACE_SECONDS,
            # A proxy is recognised by its address, which uvicorn would take from any local caller's X-Forwarded-For.
            proxy_headers=not settings.proxy,
        )
        uvicorn.Server(config).run([listener])


@contextmanager
def _startup_token(*, knows_local_accounts: bool) -> Iterator[str]:
    """Creates an operator's token, and prints it, or else the path of a private file that holds it until the end."""
    token = secrets.token_hex(24)
    if knows_local_accounts:
        _print_notice("This account and root are operators, and other local accounts see their own jobs.")
    else:
        _print_notice("Callers cannot be identified by their account here, so each needs a token.")
    if _may_print(needed_by_all=not knows_local_accounts):
        _print_notice(f"An operator's token, valid until the service stops: {token}")
        yield token
        return
    with tempfile.NamedTemporaryFile("w", prefix="attribution-token-") as file:

        def remove_file_and_stop(*_: object) -> None:
            file.close()
            signal.signal(signal.SIGTERM, earlier_handler)
            signal.raise_signal(signal.SIGTERM)

        # By default, SIGTERM ends the process without leaving this block.
        earlier_handler = signal.signal(signal.SIGTERM, remove_file_and_stop)
        print(token, file=file, flush=True)
        _print_notice(
            f"Others may read this log, so an operator's token, valid until the service stops, is in {file.name}"
        )
        yield token


def _may_print(*, needed_by_all: bool) -> bool:
    """Whether to print the token. A pipe may lead to a shared log, but it is a container's only output."""
    mode = os.fstat(sys.stderr.fileno()).st_mode
    if stat.S_ISREG(mode):
        return not mode & _READABLE_BY_OTHERS
    return sys.stderr.isatty() or needed_by_all


def _print_notice(text: str) -> None:
    print(text, file=sys.stderr, flush=True)

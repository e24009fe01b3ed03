"""Times the lookup of a local caller's uid, with few and with many open sockets."""

import argparse
import resource
import socket
import statistics
import time
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from pathlib import Path

from gpu_attribution.blueprint.features.access.peers import peer_uid


def median_microseconds(work: Callable[[], object], repeats: int) -> float:
    times = []
    for _ in range(repeats):
        began = time.perf_counter()
        work()
        times.append(time.perf_counter() - began)
    return statistics.median(times) * 1e6


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sockets", type=int, default=18_000, help="no more than `ulimit -Hn` allows")
    most = parser.parse_args().sockets
    limit = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (limit, limit))
    with socket.create_server(("127.0.0.1", 0)) as listener, ExitStack() as sockets:
        accepted: list[socket.socket] = []
        for count in (2, most):
            while 2 * len(accepted) < count:
                sockets.enter_context(socket.create_connection(listener.getsockname()))
                accepted.append(sockets.enter_context(listener.accept()[0]))
            if peer_uid(accepted[0]) is None:
                raise SystemExit("this system cannot tell a connection's uid")
            lookup = median_microseconds(partial(peer_uid, accepted[0]), 2000)
            table = median_microseconds(Path("/proc/net/tcp").read_bytes, 20)
            print(f"{count:>7,} sockets: {lookup:,.0f} µs a lookup; {table:,.0f} µs to read /proc/net/tcp instead")


if __name__ == "__main__":
    main()

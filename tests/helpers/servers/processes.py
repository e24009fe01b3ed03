"""Starts servers on loopback. A missing program is a failure, never a skip."""

import os
import shutil
import socket
import subprocess
import time
from contextlib import contextmanager, suppress
from itertools import cycle, islice

import pytest

# Each of pytest-xdist's workers has its own ports, below those that the kernel hands out. Nothing else in the test run
# can then take a port between `free_port` and the start of its server.
_PORTS_PER_WORKER = 300
_FIRST_PORT = 11_000 + int(os.environ.get("PYTEST_XDIST_WORKER", "gw0")[2:]) % 64 * _PORTS_PER_WORKER
# The start varies, so that two test runs on one host seldom meet.
_ports = islice(cycle(range(_FIRST_PORT, _FIRST_PORT + _PORTS_PER_WORKER)), os.getpid() % _PORTS_PER_WORKER, None)


def program(name, path=None):
    return shutil.which(name, path=path) or pytest.fail(f"{name} is not installed; `make test-live` installs it")


def free_port():
    for port in islice(_ports, _PORTS_PER_WORKER):
        with socket.socket() as probe, suppress(OSError):
            probe.bind(("127.0.0.1", port))
            return port
    raise OSError("every port of this test process is in use")


def is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def wait_for(condition, what, seconds=120):
    """The first true value that `condition` gives."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, f"gave up waiting for {what}"
        time.sleep(0.02)
    return value


@contextmanager
def running(command, port, log, **options):
    """A process that listens on a loopback port, ended on the way out."""
    with log.open("ab") as output:
        process = subprocess.Popen(list(map(str, command)), stdout=output, stderr=output, **options)
    try:
        wait_for(lambda: process.poll() is not None or is_listening(port), command[0])
        assert process.poll() is None, log.read_text()
        yield process
    finally:
        process.terminate()
        try:
            process.wait(20)
        except subprocess.TimeoutExpired:
            process.kill()

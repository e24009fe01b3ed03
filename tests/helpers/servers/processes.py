"""Starts real servers for the live tests. A missing one is a failure, never a skip."""

import shutil
import socket
import subprocess
import time
from contextlib import contextmanager

import pytest


def program(name, path=None):
    return shutil.which(name, path=path) or pytest.fail(f"{name} is not installed; `make test-live` installs it")


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def wait_for(condition, what, seconds=120):
    """The first true value that `condition` gives."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, f"gave up waiting for {what}"
        time.sleep(0.1)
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

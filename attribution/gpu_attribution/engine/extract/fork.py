"""Runs a function in a forked copy of this process, which starts in milliseconds with the rules already loaded."""

import os
import pickle
import signal
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import TypeVar

T = TypeVar("T")


def available_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


@contextmanager
def run_in_fork(work: Callable[[], T]) -> Iterator[Callable[[], T | None]]:
    """Yields a function that waits for the result. It returns None if the child could not start, or failed."""
    try:
        # Unlike a pipe, a file takes the whole result at once, so the child ends and frees its memory.
        result_file = os.fdopen(os.memfd_create("result"), "w+b")
        child = os.fork()
    except (OSError, AttributeError):
        yield lambda: None
        return
    if child == 0:
        try:
            pickle.dump(work(), result_file, pickle.HIGHEST_PROTOCOL)
            result_file.flush()
            os._exit(0)
        finally:
            os._exit(1)
    running = True

    def result() -> T | None:
        nonlocal running
        succeeded, running = _wait_for_success(child), False
        result_file.seek(0)
        return pickle.load(result_file) if succeeded else None

    with result_file:
        try:
            yield result
        finally:
            if running:
                with suppress(ProcessLookupError):
                    os.kill(child, signal.SIGKILL)
                _wait_for_success(child)


def _wait_for_success(child: int) -> bool:
    try:
        return os.waitpid(child, 0)[1] == 0
    except ChildProcessError:  # SIGCHLD is ignored, as inherited from our parent, so no status was kept
        return False

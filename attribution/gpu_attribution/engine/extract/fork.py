"""Does a piece of work in a copy of this process, which starts in milliseconds with the rules already loaded."""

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
    """Gives a function that waits for the result. That is None if no helper could start, or it failed in any way."""
    try:
        # Unlike a pipe, a file takes the whole result at once, so the helper ends and frees its memory.
        answer = os.fdopen(os.memfd_create("answer"), "w+b")
        helper = os.fork()
    except (OSError, AttributeError):
        yield lambda: None
        return
    if helper == 0:
        try:
            pickle.dump(work(), answer, pickle.HIGHEST_PROTOCOL)
            answer.flush()
            os._exit(0)
        finally:
            os._exit(1)
    running = True

    def result() -> T | None:
        nonlocal running
        succeeded, running = _ends_well(helper), False
        answer.seek(0)
        return pickle.load(answer) if succeeded else None

    with answer:
        try:
            yield result
        finally:
            if running:
                with suppress(ProcessLookupError):
                    os.kill(helper, signal.SIGKILL)
                _ends_well(helper)


def _ends_well(helper: int) -> bool:
    try:
        return os.waitpid(helper, 0)[1] == 0
    except ChildProcessError:  # whoever started us ignores SIGCHLD, so no status is kept
        return False

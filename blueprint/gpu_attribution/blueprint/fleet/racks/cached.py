"""An answer that is slow to get, shared by all who ask for it."""

import threading
import time
from collections.abc import Callable
from typing import Generic, NamedTuple, TypeVar

from gpu_attribution.blueprint.core.connectors import BackendError
from gpu_attribution.engine import InputError

T = TypeVar("T")

_RETRY_SECONDS = 60


class Answer(NamedTuple, Generic[T]):
    # The last one that came, if any did.
    value: T | None
    # Why there is no newer one.
    problem: str | None


class Cached(Generic[T]):
    """One call at a time, in a thread of its own, so that nobody waits for a hung scheduler longer than they choose."""

    def __init__(self, load: Callable[[], T], seconds: float) -> None:
        self._load, self._seconds = load, seconds
        self._lock = threading.Lock()
        self._answer: Answer[T] = Answer(None, None)
        self._expires = self._began = 0.0
        self._thread: threading.Thread | None = None

    def get(self, patience: float) -> Answer[T]:
        """Patience runs from when the call began, so one that hangs delays only the first to ask."""
        with self._lock:
            if time.monotonic() >= self._expires and not (self._thread and self._thread.is_alive()):
                self._began = time.monotonic()
                self._thread = threading.Thread(target=self._renew, name="racks", daemon=True)
                self._thread.start()
            thread, began = self._thread, self._began
        if thread:
            thread.join(max(0, began + patience - time.monotonic()))
        return Answer(self._answer.value, "no answer yet") if thread and thread.is_alive() else self._answer

    def _renew(self) -> None:
        try:
            self._answer, seconds = Answer(self._load(), None), self._seconds
        except Exception as error:  # nothing that goes wrong here may cost a diagnosis
            problem = str(error) if isinstance(error, BackendError | InputError) else f"{type(error).__name__}: {error}"
            self._answer, seconds = Answer(self._answer.value, problem), min(self._seconds, _RETRY_SECONDS)
        self._expires = time.monotonic() + seconds

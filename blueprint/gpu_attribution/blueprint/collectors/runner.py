"""Runs collectors in parallel threads, so that one that fails or hangs costs only its own evidence."""

import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime, timedelta
from functools import partial
from types import SimpleNamespace

from gpu_attribution.blueprint.collectors.clusters import sources_with_exclusions
from gpu_attribution.blueprint.collectors.local.reader import LARGE_LOG_END_SUFFIX
from gpu_attribution.blueprint.core.backend import RetrySettings
from gpu_attribution.blueprint.core.connectors import Attempt, BackendError, Collector, Question, Request, traits_of
from gpu_attribution.blueprint.evidence.evidence_set import EvidenceItem, EvidenceSet
from gpu_attribution.blueprint.evidence.manifest import Header
from gpu_attribution.blueprint.evidence.spool import Rereadable, Spool
from gpu_attribution.blueprint.evidence.stored_evidence import StoredEvidence
from gpu_attribution.engine import Coverage, Observation
from gpu_attribution.engine.model.diagnosis import CoverageStatus
from gpu_attribution.engine.model.inputs import WINDOW_GRACE_SECONDS
from gpu_attribution.engine.text.wording import printable, shorten

# A collector that keeps to its deadline needs a moment more to hand over what it has.
_HANDOVER_SECONDS = 2
_SEVERITY: tuple[CoverageStatus, ...] = ("ok", "empty", "partial", "error")
_MAX_FAILURES_IN_A_ROW = 3
_BREAKER_PAUSE_SECONDS = 60

# The collectors by name, each with its timeout and retries.
Collectors = Mapping[str, tuple[Collector, RetrySettings]]


@dataclass
class Collected:
    items: list[EvidenceItem] = field(default_factory=list)
    coverage: list[Coverage] = field(default_factory=list)


def serving(collectors: Collectors, scheduler: str | None) -> Collectors:
    """The collectors that have something to read for a scheduler's jobs."""
    return {name: entry for name, entry in collectors.items() if traits_of(entry[0]).serves(scheduler)}


def collect(collectors: Collectors, attempt: Attempt, timezone: str, *, only_ending: bool = False) -> Collected:
    """Runs the collectors. Each gets one coverage entry under its name, followed by its entries for single sources."""
    workload, collected = attempt.workload, Collected()
    if workload.start is None:
        return collected
    graced_end = workload.end and workload.end + timedelta(seconds=WINDOW_GRACE_SECONDS)
    start = workload.start
    end = max(start, min(filter(None, (datetime.now(UTC), graced_end, attempt.next_start))))
    runs = []
    for name, (collector, settings) in collectors.items():
        deadline, retries = time.monotonic() + settings.timeout, settings.retries
        request = Request(
            attempt=attempt,
            start=start,
            end=end,
            timezone=timezone,
            deadline=deadline,
            retries=retries,
            only_ending=only_ending,
        )
        runs.append(_CollectorThread(name, collector, request, settings.timeout))
    for run in runs:
        evidence, coverage = run.result()
        collected.items += evidence
        collected.coverage += coverage
    return collected


def collect_endings(collectors: Collectors, attempt: Attempt, timezone: str) -> Collected:
    """The last lines of the job's own logs, from the collectors that can read just those."""
    capable = {name: entry for name, entry in collectors.items() if traits_of(entry[0]).reads_endings}
    return collect(serving(capable, attempt.workload.scheduler), attempt, timezone, only_ending=True)


def collect_second_look(
    collectors: Collectors, attempt: Attempt, timezone: str, question: Question, first: Collected
) -> Collected:
    """Returns `first`, with what the collectors that have a `second_look` method find for the question."""
    # A collector that failed would only be waited for again, and may have missed the boot that ended an earlier fault.
    failed = {each.collector for each in first.coverage if each.error and each.status != "empty" and not each.source}
    capable = {
        name: (SimpleNamespace(collect=partial(collector.second_look, question=question)), settings)
        for name, (collector, settings) in collectors.items()
        if hasattr(collector, "second_look") and name not in failed
    }
    found = collect(capable, attempt, timezone)
    replaced = {item.header.source + end for item in found.items for end in ("", LARGE_LOG_END_SUFFIX)}
    # Each collector keeps one entry under its name, which fails if its second look did.
    failed = {each.collector for each in found.coverage if each.status == "error"}
    coverage = [replace(e, status="error") if e.collector in failed and not e.source else e for e in first.coverage]
    notes = [replace(each, source=each.source or "second look") for each in found.coverage if each.error]
    return Collected(
        [*found.items, *(item for item in first.items if item.header.source not in replaced)],
        [*coverage, *(note for note in notes if note not in coverage)],
    )


def filter_stored(
    collectors: Collectors, stored: Sequence[StoredEvidence], fresh: EvidenceSet, attempt: Attempt
) -> list[StoredEvidence]:
    """Returns the stored evidence that may still be used beside what has just been collected."""
    # Evidence that was stored before its source was known to hold two clusters may be the other cluster's.
    mixed = sources_with_exclusions(fresh.coverage)
    usable = [each for each in stored if not each.header.source.startswith(mixed)]
    for collector, _ in collectors.values():
        if hasattr(collector, "filter_stored"):
            usable = collector.filter_stored(usable, fresh, attempt)
    return usable


class _CollectorThread:
    def __init__(self, name: str, collector: Collector, request: Request, timeout: float) -> None:
        self._name, self._collector, self._request, self._timeout = name, collector, request, timeout
        self._items: list[EvidenceItem | Coverage] = []
        self._error: str | None = None
        # The thread is a daemon, because nothing can end a call that is stuck on a dead mount.
        self._thread = threading.Thread(target=self._collect, name=f"collect-{name}", daemon=True)
        self._thread.start()

    def result(self) -> tuple[list[EvidenceItem], list[Coverage]]:
        """Waits until the deadline, and returns what the collector has yielded by then."""
        self._thread.join(max(0, self._request.deadline - time.monotonic()) + min(_HANDOVER_SECONDS, self._timeout))
        error = f"timed out after {self._timeout:g} s" if self._thread.is_alive() else self._error
        items = list(self._items)
        evidence = [item for item in items if isinstance(item, EvidenceItem)]
        notes = [item for item in items if isinstance(item, Coverage)]
        if error:
            notes.append(Coverage(collector=self._name, status="error", error=error))
        general = [note for note in notes if note.source is None]
        statuses = [note.status for note in notes if note.status != "empty"]
        summary = Coverage(
            collector=self._name,
            status=max(["ok" if evidence else "empty", *statuses], key=_SEVERITY.index),
            missing_nodes=tuple(dict.fromkeys(node for note in general for node in note.missing_nodes)),
            error="; ".join(dict.fromkeys(note.error for note in general if note.error)) or None,
        )
        entries = []
        for entry in (summary, *(note for note in notes if note.source is not None)):
            source, error = (text and shorten(printable(text), 1000) for text in (entry.source, entry.error))
            entries.append(replace(entry, collector=self._name, source=source, error=error))
        return evidence, entries

    def _collect(self) -> None:
        try:
            self._request.retry(self._try_once)
        except BackendError as error:
            self._error = str(error)
        except Exception as error:  # a site's collector may raise anything
            self._error = f"{type(error).__name__}: {error}"

    def _try_once(self) -> None:
        items: list[EvidenceItem | Coverage] = []
        spool = Spool()
        try:
            for item in self._collector.collect(self._request):
                items.append(self._spooled(item, spool))
                if len(items) >= len(self._items):  # keeps the items of whichever try got furthest
                    self._items = items
        except OSError as error:
            raise BackendError(str(error), transient=True) from error

    def _spooled(self, item: Observation | Coverage, spool: Spool) -> EvidenceItem | Coverage:
        """Copies a stream that can be read only once to the spool, since evidence is read several times."""
        if isinstance(item, Coverage):
            return item
        if not isinstance(item, Observation):
            raise BackendError(f"it gave a {type(item).__name__}, not an Observation or a Coverage")
        stream = item.stream
        if not isinstance(stream, Rereadable):
            stream = spool.stream(map(spool.add, iter(partial(stream.read, 2**20), b"")))
        return EvidenceItem(Header.of(replace(item, collector=self._name)), stream)


class CircuitBreaker:
    """Spares a sweep a dead backend's timeout for every job.

    After a few failures in a row, it raises the last error at once for a while. Those jobs are retried like any other.
    """

    def __init__(self, collector: Collector) -> None:
        self._collector = collector
        self.traits = traits_of(collector)
        self._failures = 0
        self._error = ""
        self._paused_until = 0.0
        # The deadline of each call that has not returned.
        self._pending: dict[object, float] = {}

    def collect(self, request: Request) -> Iterator[Observation | Coverage]:
        now = time.monotonic()
        if sum(deadline < now for deadline in list(self._pending.values())) >= _MAX_FAILURES_IN_A_ROW:
            raise BackendError("not asked, as earlier calls are still stuck")
        if now < self._paused_until:
            raise BackendError(self._error)
        error, gave_evidence, call = None, False, object()
        self._pending[call] = request.deadline
        try:
            for item in self._collector.collect(request):
                gave_evidence = gave_evidence or isinstance(item, Observation)
                if isinstance(item, Coverage) and item.status == "error" and item.source is None:
                    error = item.error
                yield item
        except (BackendError, OSError) as failure:
            error = str(failure)
            raise
        finally:
            del self._pending[call]
            self._failures = self._failures + 1 if error and not gave_evidence else 0
            if error and self._failures >= _MAX_FAILURES_IN_A_ROW:
                self._error, self._paused_until = error, time.monotonic() + _BREAKER_PAUSE_SECONDS


def with_breakers(collectors: Collectors) -> Collectors:
    """Adds breakers, but not for job logs: one user's dead mount or one kubelet says nothing about the next job."""
    return {
        name: (collector if traits_of(collector).reads_only_job_logs else CircuitBreaker(collector), settings)
        for name, (collector, settings) in collectors.items()
    }

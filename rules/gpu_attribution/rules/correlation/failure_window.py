"""When did the job fail? Every rule that needs to know asks `failure_window`."""

from functools import cached_property
from itertools import pairwise
from statistics import median

from gpu_attribution.engine import Event, Timeline
from gpu_attribution.engine.correlate.timeline import cached_between_rulings
from gpu_attribution.engine.correlate.tolerances import COLLECTIVE_TIMEOUT, STALL_UNCERTAINTY
from gpu_attribution.rules.correlation.common import follows_kill, starts_again, timeout_of

# The earliest and the latest time, in seconds since the epoch.
Span = tuple[float, float]

# A job ends within this time of its failure: a default watchdog of ten minutes, and time to stop.
_MAX_FAILURE_TO_END_SECONDS = 900
# A scheduler's signal can reach the workers this long before its notice reaches the log.
_MAX_SIGNAL_TO_NOTICE_SECONDS = 30
# Progress has stopped if it is silent for longer than both of these.
_MIN_STALL_SECONDS = 60
_MIN_STALL_STEPS = 3


class FailureWindow:
    """The times that bound a failure, given the rulings so far. Each is computed when it is first needed.

    `span` is the general answer. The other members each come from one kind of evidence, for the rules that compare an
    event with just that kind. Times are seconds since the epoch, and None where the evidence does not give them.
    """

    def __init__(self, job: Timeline) -> None:
        self._job = job
        self.job_end = job.workload.end.timestamp() if job.workload.end else None

    @cached_property
    def span(self) -> Span | None:
        """The earliest and the latest time at which the failure can have begun; None if nothing shows a failure."""
        spans = [span for sign in self.signs if (span := self._span_implied_by(sign))]
        if spans:
            earliest, latest = min(low for low, _ in spans), min(high for _, high in spans)
        elif self.kills:
            if not self.silence_before(self.kills[0]):
                return None
            earliest = self.step_times[-1]
            latest = earliest + self.step_interval
        elif self.job_end is not None:
            earliest, latest = self.job_end - _MAX_FAILURE_TO_END_SECONDS, self.job_end
        else:
            return None
        if self.step_times and earliest < self.step_times[-1] <= latest:
            earliest = self.step_times[-1]
        return earliest, latest

    @cached_property
    def signs(self) -> list[Event]:
        """The job's own errors, timeouts and exits, without those that a kill brought about."""
        signs = [event for event in self._errors if not follows_kill(self._job, event)]
        if not self.kills:
            return signs
        return [event for event in signs if "timeout" in event.tags or self._is_before_signal(event, self.kills[0])]

    @cached_property
    def kills(self) -> list[Event]:
        """The scheduler's kills that are still candidates, earliest first."""
        return self._job.in_order(event for event in self._job.candidates if "kill" in event.tags)

    @cached_property
    def first_timeout(self) -> Event | None:
        return next(iter(self._job.in_order(self._job.tagged("timeout"))), None)

    @cached_property
    def first_stop(self) -> Event | None:
        """The first line in which a launcher reports a worker's exit, or begins to stop the job."""
        stops = (event for event in self._job.tagged("stop", "exit") if event.from_job and not event.cause)
        return next(iter(self._job.in_order(stops)), None)

    @cached_property
    def stall_and_error_times(self) -> tuple[float | None, float | None]:
        """When collectives stopped completing (a timeout before a watchdog fired), and when another error first came.

        Both come from one pass, because a large job has an error from every rank.
        """
        stalls, errors = [], []
        for event in self._errors:
            at = self._job.onset(event)
            estimate = at.estimate
            if estimate is None:
                continue
            timeout = timeout_of(event) or (COLLECTIVE_TIMEOUT if "timeout" in event.tags else 0)
            if timeout:
                stalls.append((at.earliest or estimate) - timeout)
            else:
                errors.append(estimate - event.signature.lag)
        return min(stalls, default=None), min(errors, default=None)

    @cached_property
    def step_times(self) -> list[float]:
        """The distinct times of the last launch's dated progress lines, in order."""
        marks = (mark for mark in self._job.progress if not starts_again(self._job, mark))
        return sorted({mark.at.time for mark in marks if mark.at.time is not None})

    @cached_property
    def step_interval(self) -> float:
        """The median seconds between progress lines; 0 if fewer than two are dated."""
        return median([later - earlier for earlier, later in pairwise(self.step_times)] or [0])

    @cached_property
    def log_start(self) -> float | None:
        """The first dated line of the job's own logs."""
        return min((log.first_time for log in self._job.job_logs if log.first_time), default=None)

    @cached_property
    def log_end(self) -> float | None:
        """The last dated line of the job's own logs."""
        return max((log.last_time for log in self._job.job_logs if log.last_time), default=None)

    def silence_before(self, kill: Event) -> float | None:
        """For how many seconds progress had stopped: 0 if it went on until the kill, None if the logs cannot tell."""
        if not self.step_times or kill.first.time is None:
            return None
        silence = kill.first.time - self.step_times[-1]
        if silence <= max(_MIN_STALL_SECONDS, _MIN_STALL_STEPS * self.step_interval):
            return 0
        return silence if self.step_interval else None

    def signs_before(self, kill: Event) -> list[Event]:
        """The timeouts and exits which show that the job had already failed when it was killed."""
        signs = []
        for event in self._job.tagged("timeout", "exit"):
            if follows_kill(self._job, event) or not self._job.precedes(event, kill):
                continue
            # A preemption signals the job a grace time before the kill, so an early exit shows no failure.
            if "timeout" in event.tags or (kill.cause != "scheduler.preempted" and self._is_before_signal(event, kill)):
                signs.append(event)
        return signs

    @cached_property
    def _errors(self) -> list[Event]:
        printed = (event for event in self._job.related if event.from_job and "kill" not in event.tags)
        return [event for event in printed if not (event.cause and self._job.weight(event) == "weak")]

    def _is_before_signal(self, event: Event, kill: Event) -> bool:
        return (self._job.gap(event, kill) or 0) > _MAX_SIGNAL_TO_NOTICE_SECONDS

    def _span_implied_by(self, sign: Event) -> Span | None:
        at = self._job.onset(sign)
        latest = at.latest or self.job_end or at.earliest
        if latest is None:
            return None
        earliest = max(at.earliest or 0, latest - _MAX_FAILURE_TO_END_SECONDS)
        if timeout := timeout_of(sign):
            return earliest - timeout, latest - timeout + STALL_UNCERTAINTY
        return earliest - (COLLECTIVE_TIMEOUT if "timeout" in sign.tags else sign.signature.lag), latest


failure_window = cached_between_rulings(FailureWindow)

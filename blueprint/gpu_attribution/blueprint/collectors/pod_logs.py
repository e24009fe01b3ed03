"""The collector `pod_logs`: reads the logs of an attempt's containers from their kubelets, and reports lost ones."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from datetime import datetime, timedelta
from functools import partial
from http import HTTPStatus
from typing import NamedTuple

from gpu_attribution.blueprint.collectors.loki.lines import JobLineDater
from gpu_attribution.blueprint.collectors.loki.times import nanoseconds
from gpu_attribution.blueprint.core.connectors import (
    ENDING_LINES,
    ENDING_LOGS,
    BackendError,
    CollectorTraits,
    Pod,
    PodLog,
    Request,
)
from gpu_attribution.blueprint.core.settings.backends import KUEUE, KueueSettings
from gpu_attribution.blueprint.core.settings.loki import LokiSettings
from gpu_attribution.blueprint.evidence.spool import Spool
from gpu_attribution.blueprint.schedulers.kueue.api import KubernetesApi, KubernetesError
from gpu_attribution.engine import Coverage, Observation
from gpu_attribution.engine.model.diagnosis import CoverageStatus
from gpu_attribution.engine.text.wording import listed, plural

_NAME = "pod_logs"
_MIN_LINES = 200
_BYTES_PER_LINE = 1024
# The size at which the kubelet rotates a log by default.
_MAX_BYTES = 10 * 2**20
# A log that begins this long after its container did has been rotated, or its program was silent.
_LATE_START = timedelta(minutes=10)
# One log gets a third of the timeout, so that a silent kubelet does not use up the time of all the others.
_TIMEOUT_DIVISOR = 3
# The kubelet answers with one of these, and status 200, for a container that has been removed.
_REMOVED_MESSAGES = (b"unable to retrieve container logs for ", b"failed to try resolving symlinks in path ")
_SHIP_TO_LOKI = "Ship pods' logs to Loki, and run `attribution sweep --watch`: a deleted pod's log is gone."


class _Problem(NamedTuple):
    status: CoverageStatus
    text: str
    # Whether the log was not read at all.
    unread: bool = True


class _Result(NamedTuple):
    observation: Observation | None = None
    problem: _Problem | None = None
    detail: str = ""


class PodLogs:
    traits = CollectorTraits(
        reads=("job_logs",),
        reads_endings=True,
        serves=lambda scheduler: scheduler == KUEUE,
        label="pod logs",
        fixes={"no Loki stream": _SHIP_TO_LOKI, "pods/log": "Grant `get` on pods/log."},
    )

    def __init__(self, settings: KueueSettings, loki: LokiSettings | None) -> None:
        self._settings, self._api = settings, KubernetesApi(settings)
        self._loki_has_pods = bool(loki and any(stream.pod_label for stream in loki.streams))

    def collect(self, request: Request) -> Iterator[Observation | Coverage]:
        problems: defaultdict[_Problem, list[Pod]] = defaultdict(list)
        details: dict[_Problem, str] = {}
        for pod in request.attempt.pods:
            if pod.missing and self._loki_has_pods:
                problems[_Problem("empty", f"{pod.missing}, so left to Loki")].append(pod)
            elif pod.missing:
                problems[_Problem("partial", f"{pod.missing}, and no Loki stream has a pod_label")].append(pod)
        logs = [(pod, log) for pod in request.attempt.pods if not pod.missing for log in pod.logs]
        limit = self._settings.max_logs
        if request.only_ending:
            logs = logs[:ENDING_LOGS]
        for pod, _ in logs[limit:]:
            problems[_Problem("partial", f"beyond the first {plural(limit, 'log')} (kueue.max_logs)")].append(pod)
        logs = logs[:limit]
        lines = max(min(_MIN_LINES, self._settings.max_lines), self._settings.max_lines // (len(logs) or 1))
        if request.only_ending:
            lines = min(lines, ENDING_LINES)
        with ThreadPoolExecutor(self._settings.parallel, _NAME) as pool:
            results = pool.map(partial(self._read_or_explain, request, Spool(), lines), logs)
            for (pod, _), (observation, problem, detail) in zip(logs, results, strict=True):
                if observation:
                    yield observation
                if problem:
                    problems[problem].append(pod)
                    details.setdefault(problem, detail)
        yield from (_as_coverage(problem, pods, details.get(problem)) for problem, pods in problems.items())

    def _read_or_explain(self, request: Request, spool: Spool, lines: int, wanted: tuple[Pod, PodLog]) -> _Result:
        try:
            return request.retry(partial(self._read, request, spool, lines, *wanted))
        except BackendError as error:
            status = error.status if isinstance(error, KubernetesError) else None
            if status == HTTPStatus.NOT_FOUND:
                return _Result(problem=_Problem("partial", "deleted just now, or on a node that is gone"))
            if status == HTTPStatus.BAD_REQUEST:
                return _Result(problem=_Problem("partial", "the kubelet no longer has a log"), detail=str(error))
            if status == HTTPStatus.FORBIDDEN:
                return _Result(problem=_Problem("error", "pods/log needs a grant of its own"), detail=str(error))
            return _Result(problem=_Problem("error", "not read"), detail=str(error))

    def _read(self, request: Request, spool: Spool, lines: int, pod: Pod, log: PodLog) -> _Result:
        namespace = (request.workload.id or "").partition("/")[0]
        # sinceTime is not used, because it is cut to whole seconds. Each line's own time is compared with the window.
        chunks = self._api.stream(
            f"/api/v1/namespaces/{namespace}/pods/{pod.name}/log",
            request.deadline - max(0, request.seconds_left() - self._settings.timeout / _TIMEOUT_DIVISOR),
            container=log.container,
            previous=str(log.previous).lower(),
            timestamps="true",
            tailLines=lines,
        )
        body, was_cut = _last_bytes(chunks, min(_MAX_BYTES, max(lines, _MIN_LINES) * _BYTES_PER_LINE))
        if body.startswith(_REMOVED_MESSAGES):
            return _Result(problem=_Problem("partial", "the kubelet no longer has a log"))
        entries = list(_entries(body.decode(errors="replace"), request.end))
        problem = None
        if was_cut or len(entries) >= lines:
            problem = _Problem("empty", f"read from the end, up to {plural(lines, 'line')} (kueue.max_lines)", False)
        elif entries and log.started and entries[-1][0] - log.started > _LATE_START:
            problem = _Problem("empty", "the log begins late; the kubelet serves only its newest file", False)
        dater = JobLineDater()
        dated = [dater.render(nanoseconds(at), text) for at, text in entries if request.start <= at <= request.end]
        if not dated:
            return _Result(problem=problem)
        suffix = "-previous" if log.previous else ""
        observation = Observation(
            source=f"pods/{pod.name}/{log.container}{suffix}.log",
            stream=spool.stream([spool.add("".join(reversed(dated)).encode(errors="replace"))]),
            node=pod.node,
            rank=pod.rank,
            # A container keeps UTC unless its image says otherwise, whatever the zone of its node.
            timezone="UTC",
            first_line=None,
        )
        return _Result(observation, problem)


def _as_coverage(problem: _Problem, pods: Sequence[Pod], detail: str | None) -> Coverage:
    names = list(dict.fromkeys(pod.name for pod in pods))
    return Coverage(
        collector=_NAME,
        status=problem.status,
        missing_nodes=tuple(dict.fromkeys(pod.node for pod in pods if problem.unread)),
        error=f"{plural(len(names), 'pod')} ({listed(names)}): {problem.text}" + (f": {detail}" if detail else ""),
    )


def _last_bytes(chunks: Iterable[bytes], limit: int) -> tuple[bytes, bool]:
    """Keeps the end of a log. The API's own limitBytes would keep the beginning, and the failure is at the end."""
    tail, total = bytearray(), 0
    for chunk in chunks:
        tail += chunk
        total += len(chunk)
        del tail[:-limit]
    return bytes(tail), total > limit


def _entries(text: str, time: datetime) -> Iterator[tuple[datetime, str]]:
    """Yields each line with its time, newest first. A line whose stamp was cut off takes the next line's time."""
    if not text:
        return
    for line in reversed(text.removesuffix("\n").split("\n")):
        stamp, _, rest = line.partition(" ")
        try:
            stated = datetime.fromisoformat(stamp)
        except ValueError:
            stated = None
        if stated and stated.tzinfo:
            time, line = stated, rest
        yield time, line

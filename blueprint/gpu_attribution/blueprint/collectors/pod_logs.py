"""Reads the logs of an attempt's containers from their kubelets, and says which are gone."""

from collections import defaultdict, deque
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from datetime import datetime, timedelta
from functools import partial
from http import HTTPStatus
from typing import NamedTuple, Self

from gpu_attribution.blueprint.collectors.loki.lines import JobLineDater
from gpu_attribution.blueprint.collectors.loki.times import nanoseconds
from gpu_attribution.blueprint.core.config import Config
from gpu_attribution.blueprint.core.connectors import BackendError, CollectorTraits, Pod, PodLog, Request
from gpu_attribution.blueprint.core.settings.backends import KUEUE, KueueSettings
from gpu_attribution.blueprint.evidence.spool import Spool
from gpu_attribution.blueprint.schedulers.kueue.api import KubernetesApi, KubernetesError
from gpu_attribution.engine import Coverage, Observation
from gpu_attribution.engine.correlate.ruleset import Ruleset
from gpu_attribution.engine.model.diagnosis import CoverageStatus
from gpu_attribution.engine.text.wording import listed, plural

POD_LOGS = "pod_logs"

_FEWEST_LINES = 200
_BYTES_A_LINE = 1024
# What the kubelet keeps in one file by default.
_MOST_BYTES = 10 * 2**20
# A log that begins this long after its container did has been rotated, or its program was silent.
_LATE_BEGINNING = timedelta(minutes=10)
# One silent kubelet must not use up the time of all the others.
_SHARE_OF_THE_TIME = 3


class _Remark(NamedTuple):
    status: CoverageStatus
    text: str
    # Whether the log was not read at all.
    unread: bool = True


class _Result(NamedTuple):
    observation: Observation | None = None
    remark: _Remark | None = None
    detail: str = ""


class PodLogs:
    traits = CollectorTraits(
        reads=("job_logs",),
        serves=lambda scheduler: scheduler == KUEUE,
        label="pod logs",
        fixes={
            "no Loki stream": (
                "Ship pods' logs to Loki, and run `attribution sweep --watch`: a deleted pod's log is gone."
            ),
            "pods/log": "Grant `get` on pods/log.",
        },
    )

    def __init__(self, settings: KueueSettings, *, loki_has_pods: bool) -> None:
        self._settings, self._api, self._loki_has_pods = settings, KubernetesApi(settings), loki_has_pods

    @classmethod
    def from_config(cls, config: Config, ruleset: Ruleset) -> Self:
        loki_has_pods = bool(config.loki and any(stream.pod_label for stream in config.loki.streams))
        return cls(config.kueue or KueueSettings(), loki_has_pods=loki_has_pods)

    def collect(self, request: Request) -> Iterator[Observation | Coverage]:
        remarks: defaultdict[_Remark, list[Pod]] = defaultdict(list)
        details: dict[_Remark, str] = {}
        for pod in request.attempt.pods:
            if pod.missing and self._loki_has_pods:
                remarks[_Remark("empty", f"{pod.missing}, so left to Loki")].append(pod)
            elif pod.missing:
                remarks[_Remark("partial", f"{pod.missing}, and no Loki stream has a pod_label")].append(pod)
        logs = [(pod, log) for pod in request.attempt.pods if not pod.missing for log in pod.logs]
        most = self._settings.max_logs
        for pod, _ in logs[most:]:
            remarks[_Remark("partial", f"beyond the first {plural(most, 'log')} (kueue.max_logs)")].append(pod)
        logs = logs[:most]
        lines = max(min(_FEWEST_LINES, self._settings.max_lines), self._settings.max_lines // (len(logs) or 1))
        with ThreadPoolExecutor(self._settings.parallel, POD_LOGS) as pool:
            results = pool.map(partial(self._result, request, Spool(), lines), logs)
            for (pod, _), (observation, remark, detail) in zip(logs, results, strict=True):
                if observation:
                    yield observation
                if remark:
                    remarks[remark].append(pod)
                    details.setdefault(remark, detail)
        yield from (_as_coverage(remark, pods, details.get(remark)) for remark, pods in remarks.items())

    def _result(self, request: Request, spool: Spool, lines: int, wanted: tuple[Pod, PodLog]) -> _Result:
        try:
            return request.retry(partial(self._read, request, spool, lines, *wanted))
        except BackendError as error:
            status = error.status if isinstance(error, KubernetesError) else None
            if status == HTTPStatus.NOT_FOUND:
                return _Result(remark=_Remark("partial", "deleted just now, or on a node that is gone"))
            if status == HTTPStatus.BAD_REQUEST:
                return _Result(remark=_Remark("partial", "the kubelet no longer has a log"), detail=str(error))
            if status == HTTPStatus.FORBIDDEN:
                return _Result(remark=_Remark("error", "pods/log needs a grant of its own"), detail=str(error))
            return _Result(remark=_Remark("error", "not read"), detail=str(error))

    def _read(self, request: Request, spool: Spool, lines: int, pod: Pod, log: PodLog) -> _Result:
        namespace = (request.workload.id or "").partition("/")[0]
        # With no sinceTime, which is cut to whole seconds: the lines' own times are held against the window.
        chunks = self._api.stream(
            f"/api/v1/namespaces/{namespace}/pods/{pod.name}/log",
            request.deadline - max(0, request.seconds_left() - self._settings.timeout / _SHARE_OF_THE_TIME),
            container=log.container,
            previous=str(log.previous).lower(),
            timestamps="true",
            tailLines=lines,
        )
        tail = read_tail(
            chunks, min(_MOST_BYTES, max(lines, _FEWEST_LINES) * _BYTES_A_LINE), request.start, request.end
        )
        if tail is None:
            return _Result(remark=_Remark("partial", "the kubelet no longer has a log"))
        remark = None
        if tail.cut or tail.lines >= lines:
            remark = _Remark("empty", f"read from the end, up to {plural(lines, 'line')} (kueue.max_lines)", False)
        elif tail.first_time and log.started and tail.first_time - log.started > _LATE_BEGINNING:
            remark = _Remark("empty", "the log begins late; the kubelet serves only its newest file", False)
        if not tail.text:
            return _Result(remark=remark)
        observation = Observation(
            source=f"pods/{pod.name}/{log.container}" + "-previous" * log.previous + ".log",
            stream=spool.stream([spool.add(tail.text)]),
            node=pod.node,
            rank=pod.rank,
            # A container keeps UTC unless its image says otherwise, whatever the zone of its node.
            timezone="UTC",
            first_line=None,
        )
        return _Result(observation, remark)


def _as_coverage(remark: _Remark, pods: Sequence[Pod], detail: str | None) -> Coverage:
    names = list(dict.fromkeys(pod.name for pod in pods))
    return Coverage(
        collector=POD_LOGS,
        status=remark.status,
        missing_nodes=tuple(dict.fromkeys(pod.node for pod in pods if remark.unread)),
        error=f"{plural(len(names), 'pod')} ({listed(names)}): {remark.text}" + (f": {detail}" if detail else ""),
    )


# The kubelet answers so, with 200, for a container that has been removed.
_REMOVED = (b"unable to retrieve container logs for ", b"failed to try resolving symlinks in path ")


@dataclass(frozen=True)
class Tail:
    text: bytes
    lines: int
    # Whether bytes were dropped from its start.
    cut: bool
    first_time: datetime | None


def read_tail(chunks: Iterable[bytes], most_bytes: int, start: datetime, end: datetime) -> Tail | None:
    """The lines within a window, dated as Loki's are. None if the log has been removed."""
    body, cut = _last_bytes(chunks, most_bytes)
    if body.startswith(_REMOVED):
        return None
    entries = list(_entries(body.decode(errors="replace"), end))
    dated = JobLineDater()
    lines = [dated.render(nanoseconds(time), text) for time, text in entries if start <= time <= end]
    first_time = entries[-1][0] if entries else None
    return Tail("".join(reversed(lines)).encode(errors="replace"), len(entries), cut, first_time)


def _last_bytes(chunks: Iterable[bytes], most: int) -> tuple[bytes, bool]:
    """The API's own limitBytes would keep the beginning, and the failure is at the end."""
    held: deque[bytes] = deque()
    size = total = 0
    for chunk in chunks:
        held.append(chunk)
        size, total = size + len(chunk), total + len(chunk)
        while size - len(held[0]) >= most:
            size -= len(held.popleft())
    return b"".join(held)[-most:], total > most


def _entries(text: str, time: datetime) -> Iterator[tuple[datetime, str]]:
    """Newest first. A line whose stamp was cut off has the time of the one below it."""
    for line in reversed(text.removesuffix("\n").split("\n") if text else []):
        stamp, _, rest = line.partition(" ")
        try:
            stated = datetime.fromisoformat(stamp)
        except ValueError:
            stated = None
        time, line = (stated, rest) if stated and stated.tzinfo else (time, line)
        yield time, line

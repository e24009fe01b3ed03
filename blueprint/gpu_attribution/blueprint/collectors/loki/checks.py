"""What `attribution check` asks of Loki. A wrong tenant or label gets an empty answer, so it finds out why."""

import time
from collections.abc import Iterator, Sequence
from functools import partial

from gpu_attribution.blueprint.collectors.clusters import CLUSTER_LABELS, Domains, domain_of
from gpu_attribution.blueprint.collectors.loki.client import LokiClient, LokiEntry, LokiError
from gpu_attribution.blueprint.collectors.loki.queries import JobQueries, build_query
from gpu_attribution.blueprint.collectors.loki.times import HOUR, SECOND, nanoseconds
from gpu_attribution.blueprint.core.backend import Check, standalone_request
from gpu_attribution.blueprint.core.connectors import Attempt, BackendError
from gpu_attribution.blueprint.core.logql import LabelMatcher
from gpu_attribution.blueprint.core.settings.loki import DEFAULT_STREAMS, LokiSettings, LokiStream
from gpu_attribution.engine.model.inputs import WINDOW_GRACE_SECONDS
from gpu_attribution.engine.text.wording import listed, printable, shorten

_HOURS_BACK = 24
_SAMPLE_LINES = 200
_MAX_JOBS = 5


def check_streams(
    settings: LokiSettings, client: LokiClient, recent: Sequence[Attempt], domains: Domains
) -> Iterator[Check]:
    now = time.time_ns()
    try:
        client.query(standalone_request(settings), '{job="attribution-check"}', now - 60 * SECOND, now, limit=1)
    except BackendError as error:
        yield Check("loki", "failed", str(error), "check `url`, `tenant` and the credentials under [loki]")
        return
    yield Check("loki", "ok", f"{settings.url} answers queries" + (f" as {settings.tenant}" if settings.tenant else ""))
    for stream in settings.streams:
        if stream.pod_label and stream in DEFAULT_STREAMS and not any(attempt.pods for attempt in recent):
            continue
        check = _StreamCheck(settings, client, stream, domains)
        try:
            yield from check.run(recent)
        except BackendError as error:
            bad_query = isinstance(error, LokiError) and "parse error" in error.text
            yield check.result("failed", str(error), "correct `selector` or `line_regex`" if bad_query else None)


class _StreamCheck:
    def __init__(self, settings: LokiSettings, client: LokiClient, stream: LokiStream, domains: Domains) -> None:
        self._settings, self._stream, self._domains = settings, stream, domains
        self._query = partial(client.query, standalone_request(settings), direction="backward", limit=_SAMPLE_LINES)
        self.result = partial(Check, f"loki stream {stream.name}")

    def run(self, recent: Sequence[Attempt]) -> Iterator[Check]:
        stream = self._stream
        tied = [entry for label in stream.tying_labels for entry in self._sample(label)]
        sample = tied or self._sample()
        if not sample:
            wanted = stream.selector if stream.matchers else f"the label {' or '.join(stream.tying_labels)}"
            fix = f"check `tenant` (now {self._settings.tenant or 'unset'}), since a wrong one looks empty"
            fix += "; then the stream's `selector`, its labels and `structured_metadata`"
            yield self.result("warning", f"no lines with {wanted} in the last {_HOURS_BACK} hours", fix)
        elif stream.tying_labels and not tied:
            yield self.result("failed", *self._explain_absent(f"{stream.kind}_label", stream.tying_labels, sample))
        else:
            yield from self._check_optional_labels(sample)
            yield self._check_recent_jobs([attempt for attempt in recent if any(JobQueries(stream, attempt))], sample)

    def _sample(self, *labels: str) -> list[LokiEntry]:
        """The latest lines that have all of these labels, each indexed or as metadata as the settings say."""
        conditions = [LabelMatcher(label, "=~", "`.+`") for label in labels]
        indexed = [each for each in conditions if each.label not in self._stream.structured_metadata]
        if not any(each.narrows for each in (*self._stream.matchers, *indexed)):
            return []
        now, query = time.time_ns(), build_query(self._stream, conditions, filtered=False)
        return self._query(query, now - _HOURS_BACK * HOUR, now).entries

    def _check_optional_labels(self, sample: list[LokiEntry]) -> Iterator[Check]:
        stream = self._stream
        tie = [label for label in stream.tying_labels if sample[0].get(label)][:1]
        for setting in ("cluster_label", "namespace_label"):
            if (label := getattr(stream, setting)) and not self._sample(*tie, label):
                yield self.result("failed", *self._explain_absent(setting, [label], sample))
        hints = {"rank_label": [stream.rank_label] if stream.rank_label else [], "node_label": stream.node_label}
        for setting, labels in hints.items():
            if labels and not _label_values(sample, labels) and stream not in DEFAULT_STREAMS:
                summary, fix = self._explain_absent(setting, labels, sample)
                yield self.result("warning", summary, f"{fix}, or leave it out")
        repeats = "whose node names and job ids may repeat"
        if stream.cluster_label:
            return
        for label in CLUSTER_LABELS:
            if len(clusters := _label_values(sample, [label])) > 1:
                summary = f"lines come from several clusters ({listed(clusters)}), {repeats}"
                yield self.result("warning", summary, f'set cluster_label = "{label}"')
        domains = sorted(set(map(domain_of, _label_values(sample, stream.node_label))) - {""})
        if len(domains) > 1 and self._domains is None:
            summary = f"hosts are in several domains ({listed(domains)}), {repeats}"
            yield self.result("warning", summary, "set node_domains to the domains of this cluster's hosts")

    def _explain_absent(self, setting: str, labels: Sequence[str], sample: list[LokiEntry]) -> tuple[str, str]:
        """Returns a summary and a fix for labels that the sampled lines lack."""
        for label in labels:
            if any(label in entry.metadata for entry in sample):
                return f"{label} is structured metadata, not an indexed label", "add it to `structured_metadata`"
        present = sorted({printable(name) for entry in sample for name in (*entry.labels, *entry.metadata)})
        return f"recent lines have no label {' or '.join(labels)}", f"set `{setting}` to one of: {listed(present, 20)}"

    def _check_recent_jobs(self, attempts: list[Attempt], sample: list[LokiEntry]) -> Check:
        stream, tried = self._stream, attempts[:_MAX_JOBS]
        if not tried:
            return self.result("ok", "has recent lines; there is no recent job to try its labels on")
        if found := next(filter(self._has_lines, tried), None):
            subject = "the nodes of job" if stream.kind == "node" else "job"
            return self.result("ok", f"has lines for {subject} {found.workload.id}")
        workload = tried[0].workload
        if stream.cluster_label and workload.cluster:
            clusters = _label_values(sample, [stream.cluster_label])
            if clusters and workload.cluster not in clusters:
                summary = f"{stream.cluster_label} is {listed(clusters)}, but the scheduler says {workload.cluster}"
                return self.result("warning", summary, "leave out `cluster_label`, and name the cluster in `selector`")
        summary = f"has recent lines, but none for job {listed([str(attempt.workload.id) for attempt in tried])}"
        fixes = ["check that `line_regex` is not too narrow"] if stream.line_regex else []
        if stream.tying_labels:
            wanted = listed(workload.nodes) if stream.kind == "node" else workload.id
            summary += f": Loki has {listed(_label_values(sample, stream.tying_labels))}, the scheduler {wanted}"
            fixes.insert(0, f"set `{stream.kind}_label` to a label that is spelled as the scheduler does")
        return self.result("warning", summary, "; ".join(fixes) or None)

    def _has_lines(self, attempt: Attempt) -> bool:
        job, end = JobQueries(self._stream, attempt), time.time_ns()
        # A job's output ends with the job. A node may be quiet for all of a short job, so its search ends now.
        if self._stream.kind == "job" and attempt.workload.end:
            end = nanoseconds(attempt.workload.end) + WINDOW_GRACE_SECONDS * SECOND
        return any(any(map(job.owns, self._query(query, end - _HOURS_BACK * HOUR, end).entries)) for query in job)


def _label_values(sample: list[LokiEntry], labels: Sequence[str]) -> list[str]:
    values = {value for entry in sample for label in labels if (value := entry.get(label))}
    return sorted(shorten(printable(value), 80) for value in values)

"""Turns saved answers of the Prometheus HTTP API into events, by what the ruleset says each metric means.

Changes of one device that follow each other closely are an *episode*, and each episode is one event.
"""

import json
import math
import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import TypeVar

from gpu_attribution.engine.extract.folding import MAX_RESUMPTIONS
from gpu_attribution.engine.extract.metrics.changes import DeviceSeries, MetricChange, SeriesChange, find_changes
from gpu_attribution.engine.model.definitions import NODE_LABELS, Metric, Signature
from gpu_attribution.engine.model.events import METRICS, Event, Occurrence, Source
from gpu_attribution.engine.model.hosts import Hosts
from gpu_attribution.engine.model.inputs import ExtractionRules, Scope
from gpu_attribution.engine.model.series import Series, node_from_labels, to_series
from gpu_attribution.engine.text.clock import iso_time
from gpu_attribution.engine.text.reading import Readable, as_utf8, read_raw
from gpu_attribution.engine.text.wording import plural, printable, shorten

T = TypeVar("T")

# The limit is for all sources together. Each sample takes over a hundred bytes.
MAX_SAMPLES_HELD = 10_000_000
MAX_SOURCE_BYTES = 256 * 2**20
# Parsed JSON takes twenty times the memory of its text, so a larger source is parsed one series at a time.
MAX_SERIES_BYTES = 16 * 2**20
MAX_SERIES = 1_000_000
LABEL_IN_TEMPLATE = re.compile(r"\{(\w+)\}")

# A longer gap between two changes starts a new episode.
_MAX_GAP_SECONDS = 300
_MAX_EPISODES = 8
_MAX_LABEL_LENGTH = 100
_LIST = re.compile(r'\A\s*+\[|"result"\s*+:\s*+\[')
_BETWEEN = re.compile(r"[\s,]*")
# The attributes of a metric that its events' signature takes over.
_SIGNATURE_FIELDS = "id role summary cause weight tags tag_fields blames_node drain finding file line"

# The node; the source, if the node is not known; and the values of the metric's key.
_Device = tuple[str, str, tuple[str, ...]]


class MetricReader:
    """Holds all series until the last is read, because one device's series may be spread over several sources."""

    def __init__(self, ruleset: ExtractionRules, scope: Scope) -> None:
        self._scope, self._hosts, self._decoders = scope, Hosts(scope.workload.nodes), ruleset.decoders
        self._metrics = {metric.id: metric for metric in ruleset.metrics}
        self._by_name: defaultdict[str, list[Metric]] = defaultdict(list)
        for metric in ruleset.metrics:
            for name in metric.names:
                self._by_name[name].append(metric)
        # The key is the metric's id, the device and, for a counter, the series' name.
        self._series: defaultdict[tuple[str, _Device, str], list[DeviceSeries]] = defaultdict(list)
        self._samples_held = 0

    def read(self, stream: Readable, source: Source) -> None:
        source.format, source.log_class, source.first_line = METRICS, "node", None
        opens, closes = self._scope.window
        stated_node = source.stated_node and self._hosts.canonical_name(source.stated_node)
        nodes: set[str | None] = set()
        sampled_in_window: set[str | None] = set()
        for series in _read_series(stream, source):
            metrics = self._by_name.get(series.name, [])
            self._samples_held += len(series.samples) if metrics else 0
            if self._samples_held > MAX_SAMPLES_HELD:
                source.error = f"the metrics hold more than the limit of {MAX_SAMPLES_HELD:,} samples"
                break
            node_labels = metrics[0].node_labels if metrics else NODE_LABELS
            node = stated_node or node_from_labels(series.labels, node_labels, self._hosts)
            first, last = series.samples[0].time, series.samples[-1].time
            nodes.add(node)
            if first <= closes and last >= opens:
                sampled_in_window.add(node)
            source.lines_read += len(series.samples)
            source.first_time = min(first, source.first_time or first)
            source.last_time = max(last, source.last_time or last)
            for metric in metrics:
                self._add(metric, series, node, source)
        source.hosts = frozenset(filter(None, nodes))
        source.silent_hosts = source.hosts - sampled_in_window

    def events(self) -> Iterator[Event]:
        for (metric_id, device, _), series in sorted(self._series.items(), key=lambda item: item[0]):
            metric = self._metrics[metric_id]
            if metric.kind == "heartbeat":
                continue
            heartbeats = self._series.get((metric.heartbeat or "", device, ""), [])
            episodes = self._episodes(metric, find_changes(metric, series, heartbeats))
            if not episodes:
                continue
            # A job's label comes and goes a little late, so a device is another job's only if it never had this one's.
            jobs = {fields_of(metric, each.labels).get("job") for each in (*series, *heartbeats)}
            of_another_job = bool(self._scope.job_ids) and self._scope.job_ids.isdisjoint(jobs)
            for episode in _first_and_last(episodes, _MAX_EPISODES):
                yield self._event(metric, episode, device[0] or None, of_another_job)

    def _add(self, metric: Metric, series: Series, node: str | None, source: Source) -> None:
        samples = [
            sample
            for sample in series.samples
            if sample.value >= 0 and not any(low <= sample.value <= high for low, high in metric.blanks)
        ]
        fields = fields_of(metric, series.labels)
        device = node or "", "" if node else source.name, tuple(fields.get(name, "") for name in metric.key)
        # A gauge's names are aliases of one another, but a counter's names may each count something else.
        key = metric.id, device, series.name if metric.kind == "counter" else ""
        if samples:
            self._series[key].append(DeviceSeries(source, series.labels, samples))

    def _episodes(self, metric: Metric, changes: Sequence[SeriesChange]) -> list[list[SeriesChange]]:
        opens, closes = self._scope.window
        episodes: list[list[SeriesChange]] = []
        until, previous_kind = -math.inf, None
        for change, series in changes:
            begins = _earliest_time(metric, change) or -math.inf
            # An episode also ends at a new code, and at the edges of the window. A weak fault, which jobs survive,
            # stays one episode across the job's start, so that it shows as chronic.
            code = change.after.value if metric.kind in ("code", "start_time") else 0
            kind = code, begins < opens and metric.weight != "weak", begins > closes
            if kind != previous_kind or begins - until > _MAX_GAP_SECONDS:
                episodes.append([])
            episodes[-1].append((change, series))
            until, previous_kind = max(until, change.until), kind
        return episodes

    def _event(self, metric: Metric, episode: Sequence[SeriesChange], node: str | None, of_another_job: bool) -> Event:
        change, series = episode[0]
        rise = sum(each.after.value - each.before.value for each, _ in episode if each.before)
        values = {"value": _number(change.after.value), "rise": _number(rise) if metric.kind == "counter" else ""}
        if metric.kind == "flag":
            values["until"] = _number(max(each.until for each, _ in episode))
        labelled = {name: printable(text) for name, text in fields_of(metric, series.labels).items()}
        if not of_another_job:
            labelled.pop("job", None)
        fields: Mapping[str, str] = labelled | values
        attributes = {name: getattr(metric, name) for name in _SIGNATURE_FIELDS.split()}
        signature = Signature(pattern="", log="node", **attributes)
        if metric.kind == "counter" and rise < metric.at_least:
            signature = replace(signature, role="context", cause=None)
        if metric.decoder:
            signature, fields = self._decoders[metric.decoder](signature, fields)
        first, *later = (self._occurrence(metric, *each) for each in _first_and_last(episode, MAX_RESUMPTIONS))
        last = later.pop() if later else first
        if change.before is None and last is first:
            last = first._replace(latest=change.until)
        device = fields.get("device")
        return Event(signature, series.source, first, last, fields, len(episode), tuple(later), node, device=device)

    def _occurrence(self, metric: Metric, change: MetricChange, series: DeviceSeries) -> Occurrence:
        latest, end = change.after.time, self._scope.workload.end
        if change.missed_scrape is not None:
            # If the restart came after the job's end, only the silence before it can have mattered to the job.
            started = min(latest, change.after.value)
            latest = started if end and started <= end.timestamp() else min(started, change.missed_scrape)
        text = _describe(metric, change, series.labels)
        return Occurrence(0, text.encode(errors="replace"), None, _earliest_time(metric, change), latest)


def fields_of(metric: Metric, labels: Mapping[str, str]) -> dict[str, str]:
    """Fills each of the metric's fields from the first of its templates whose labels the series has."""
    fields: dict[str, str] = {}
    for name, templates in metric.fields.items():
        for template in templates:
            if all(map(labels.get, LABEL_IN_TEMPLATE.findall(template))):
                fields[name] = LABEL_IN_TEMPLATE.sub(lambda label: labels[label[1]][:_MAX_LABEL_LENGTH], template)
                break
    return fields


def _first_and_last(items: Sequence[T], count: int) -> list[T]:
    """The first item, and the last `count` of the others."""
    return [*items[:1], *items[1:][-count:]]


def _earliest_time(metric: Metric, change: MetricChange) -> float | None:
    if change.before is None:
        return None
    return min(change.before.time, change.after.value if metric.kind == "start_time" else math.inf) - metric.delay


def _describe(metric: Metric, change: MetricChange, labels: Mapping[str, str]) -> str:
    """The text that is quoted as evidence, in place of a log's line."""

    def shown(value: float) -> str:
        if metric.kind == "start_time":
            return iso_time(value)
        if math.isnan(value):
            return "absent"
        return hex(int(value)) if metric.bits else _number(value)

    before, after = change.before, change.after
    if before is None:
        text = f"was already {shown(after.value)} at {iso_time(after.time)}"
    else:
        text = f"went from {shown(before.value)} to {shown(after.value)}"
        text += f" between {iso_time(before.time)} and {iso_time(after.time)}"
    templates = "".join(template for each in metric.fields.values() for template in each)
    used = labels.keys() & {*metric.node_labels, *LABEL_IN_TEMPLATE.findall(templates)}
    pairs = ", ".join(f'{name}="{shorten(labels[name], _MAX_LABEL_LENGTH)}"' for name in sorted(used))
    return f"{labels['__name__']} {text} {{{pairs}}}"


def _number(value: float) -> str:
    return f"{value:.15g}"


def _read_series(stream: Readable, source: Source) -> Iterator[Series]:
    """Yields the valid series that hold samples, trusting nothing. What is wrong is recorded on `source`."""
    problems: Counter[str] = Counter()
    count = 0
    try:
        text = _read_text(stream, source)
        entries = _find_result(json.loads(text)) if len(text) <= MAX_SERIES_BYTES else _decode_in_windows(text)
        for count, entry in enumerate(entries, 1):
            if count > MAX_SERIES:
                raise ValueError(f"it holds more than the limit of {MAX_SERIES:,} series")
            try:
                series = to_series(entry)
            except ValueError as error:
                problems[str(error)] += 1
                continue
            if series.samples:
                yield series
    except (ValueError, RecursionError) as error:
        source.error = source.error or shorten(printable(f"not readable as series: {error}"), 300)
        return
    if problems:
        source.error = f"{plural(problems.total(), 'result')} of {count:,} not read: {min(problems)}"


def _read_text(stream: Readable, source: Source) -> str:
    content = bytearray()
    for block in as_utf8(read_raw(stream, source, 2**20), source):
        content += block
        if len(content) > MAX_SOURCE_BYTES:
            raise ValueError(f"it is larger than the limit of {MAX_SOURCE_BYTES >> 20} MiB")
    return content.decode("utf-8-sig", errors="replace").rstrip("\0")


def _decode_in_windows(text: str) -> Iterator[object]:
    """Decodes each series from a window of the text. A streaming parser would put no limit on a series' size."""
    if not (opening := _LIST.search(text, 0, MAX_SERIES_BYTES)):
        raise ValueError("it holds no list under data.result")
    decoder, start, used = json.JSONDecoder(), opening.end(), 0
    window = text[start : start + MAX_SERIES_BYTES]
    while True:
        used = _BETWEEN.match(window, used).end()  # type: ignore[union-attr]
        if window.startswith("]", used):
            return
        try:
            entry, used = decoder.raw_decode(window, used)
        except json.JSONDecodeError:
            if not used:
                limit = f"{MAX_SERIES_BYTES >> 20} MiB"
                raise ValueError(f"a series is damaged, or larger than the limit of {limit}") from None
            start, used = start + used, 0
            window = text[start : start + MAX_SERIES_BYTES]
        else:
            yield entry


def _find_result(document: object) -> list[object]:
    if isinstance(document, dict) and document.get("status") == "error":
        raise ValueError(f"the query failed: {document.get('error')}")
    for key in ("data", "result"):
        if isinstance(document, dict):
            document = document.get(key, document)
    if not isinstance(document, list):
        raise ValueError("it holds no list under data.result")
    return document

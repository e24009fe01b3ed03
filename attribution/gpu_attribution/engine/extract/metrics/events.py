"""Turns the moves of series into events, by what the ruleset says that each metric means."""

import math
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from datetime import UTC, datetime
from typing import TypeVar

from gpu_attribution.engine.extract.folding import MAX_RESUMPTIONS
from gpu_attribution.engine.extract.metrics.changes import Piece, Sighting, follow
from gpu_attribution.engine.extract.metrics.series import read_series
from gpu_attribution.engine.model.definitions import NODE_LABELS, Metric, Signature
from gpu_attribution.engine.model.events import METRICS, Event, Occurrence, Source
from gpu_attribution.engine.model.extraction_rules import ExtractionRules
from gpu_attribution.engine.model.hosts import Hosts
from gpu_attribution.engine.model.inputs import Scope
from gpu_attribution.engine.model.series import Series, node_from_labels
from gpu_attribution.engine.text.reading import Readable
from gpu_attribution.engine.text.wording import printable, shorten

T = TypeVar("T")

# Moves with less quiet than this between them are one episode, and one event.
_QUIET = 300
_MOST_EPISODES = 8
# Of all sources together. Each takes over a hundred bytes.
MAX_SAMPLES_HELD = 10_000_000

# The node, or else the source; then the values of the metric's key.
Device = tuple[str, str, tuple[str, ...]]


class MetricReader:
    """Holds all series until the last is read, because one device's may be spread over several sources."""

    def __init__(self, ruleset: ExtractionRules, scope: Scope) -> None:
        self._scope, self._hosts, self._decoders = scope, Hosts(scope.workload.nodes), ruleset.decoders
        self._metrics = {metric.id: metric for metric in ruleset.metrics}
        self._by_name: defaultdict[str, list[Metric]] = defaultdict(list)
        for metric in ruleset.metrics:
            for name in metric.names:
                self._by_name[name].append(metric)
        self._tracks: defaultdict[tuple[str, Device, str], list[Piece]] = defaultdict(list)
        self._held = 0

    def read(self, stream: Readable, source: Source) -> None:
        source.format, source.log_class, source.first_line = METRICS, "node", None
        opens, closes = self._scope.window
        heard: dict[str | None, bool] = {}
        for series in read_series(stream, source):
            metrics = self._by_name.get(series.name, [])
            self._held += len(series.samples) if metrics else 0
            if self._held > MAX_SAMPLES_HELD:
                source.error = f"the metrics hold more than the limit of {MAX_SAMPLES_HELD:,} samples"
                break
            labels = metrics[0].node_labels if metrics else NODE_LABELS
            stated = source.stated_node and self._hosts.canonical_name(source.stated_node)
            node = stated or node_from_labels(series.labels, labels, self._hosts)
            first, last = series.samples[0].time, series.samples[-1].time
            heard[node] = heard.get(node, False) or (first <= closes and last >= opens)
            source.lines_read += len(series.samples)
            source.first_time, source.last_time = (
                min(first, source.first_time or first),
                max(last, source.last_time or 0),
            )
            for metric in metrics:
                self._add(metric, series, node, source)
        source.hosts = frozenset(filter(None, heard))
        source.silent_hosts = frozenset(node for node in source.hosts if not heard[node])

    def events(self) -> Iterator[Event]:
        for (metric_id, device, _), pieces in sorted(self._tracks.items(), key=lambda track: track[0]):
            metric = self._metrics[metric_id]
            if metric.kind == "heartbeat":
                continue
            heartbeats = self._tracks.get((metric.heartbeat or "", device, ""), [])
            episodes = self._episodes(metric, follow(metric, pieces, heartbeats))
            owners = (
                {fields_of(metric, piece.labels).get("job") for piece in (*pieces, *heartbeats)} if episodes else ()
            )
            # A job's label comes and goes a little late, so only a device that never bore this job's is another's.
            foreign = bool(self._scope.job_ids) and self._scope.job_ids.isdisjoint(owners)
            for episode in _first_and_last(episodes, _MOST_EPISODES):
                yield self._event(metric, episode, device[0] or None, foreign)

    def _add(self, metric: Metric, series: Series, node: str | None, source: Source) -> None:
        samples = [
            sample
            for sample in series.samples
            if sample.value >= 0 and not any(low <= sample.value <= high for low, high in metric.blanks)
        ]
        fields = fields_of(metric, series.labels)
        device = node or "", "" if node else source.name, tuple(fields.get(name, "") for name in metric.key)
        # A gauge's names are aliases of one another, but a counter's may each count something else.
        track = metric.id, device, series.name if metric.kind == "counter" else ""
        if samples:
            self._tracks[track].append(Piece(source, series.labels, samples))

    def _episodes(self, metric: Metric, sightings: Sequence[Sighting]) -> list[list[Sighting]]:
        opens, closes = self._scope.window

        def kind(sighting: Sighting) -> tuple[float, bool, bool]:
            begins = _earliest(metric, sighting) or -math.inf
            # What jobs survive is chronic if it began before them. Anything else is new each time.
            early = begins < opens and metric.weight != "weak"
            return sighting.move.after.value if metric.kind in ("code", "start_time") else 0, early, begins > closes

        episodes: list[list[Sighting]] = []
        until = -math.inf
        for sighting in sightings:
            begins = _earliest(metric, sighting) or -math.inf
            if not episodes or begins - until > _QUIET or kind(sighting) != kind(episodes[-1][-1]):
                episodes.append([])
            episodes[-1].append(sighting)
            until = max(until, sighting.move.until)
        return episodes

    def _event(self, metric: Metric, episode: Sequence[Sighting], node: str | None, foreign: bool) -> Event:
        move, piece = episode[0]
        rise = sum(each.after.value - each.before.value for each, _ in episode if each.before)
        values = {"value": as_text(move.after.value), "rise": as_text(rise) if metric.kind == "counter" else ""}
        if metric.kind == "flag":
            values["until"] = as_text(max(each.until for each, _ in episode))
        stated = {name: printable(text) for name, text in fields_of(metric, piece.labels).items()}
        if not foreign:
            stated.pop("job", None)
        fields: Mapping[str, str] = stated | values
        signature = _signature(metric)
        if metric.kind == "counter" and rise < metric.at_least:
            signature = replace(signature, role="context", cause=None)
        if metric.decoder:
            signature, fields = self._decoders[metric.decoder](signature, fields)
        first, *later = (self._occurrence(metric, each) for each in _first_and_last(episode, MAX_RESUMPTIONS))
        last = later.pop() if later else first
        if move.before is None and last is first:
            last = first._replace(latest=move.until)
        device = fields.get("device")
        return Event(signature, piece.source, first, last, fields, len(episode), tuple(later), node, device=device)

    def _occurrence(self, metric: Metric, sighting: Sighting) -> Occurrence:
        move, earliest, end = sighting.move, _earliest(metric, sighting), self._scope.workload.end
        latest = move.after.time
        if move.missed is not None:
            # Of a start after the job's end, only the silence before it can have mattered to the job.
            started = min(latest, move.after.value)
            latest = started if end and started <= end.timestamp() else min(started, move.missed)
        return Occurrence(0, describe(metric, sighting).encode(errors="replace"), None, earliest, latest)


def _first_and_last(items: Sequence[T], most: int) -> list[T]:
    return [*items[:1], *items[1:][-most:]]


def _earliest(metric: Metric, sighting: Sighting) -> float | None:
    move = sighting.move
    if move.before is None:
        return None
    return min(move.before.time, move.after.value if metric.kind == "start_time" else math.inf) - metric.delay


def _signature(metric: Metric) -> Signature:
    shared = (
        "id",
        "role",
        "summary",
        "cause",
        "weight",
        "tags",
        "tag_fields",
        "blames_node",
        "drain",
        "finding",
        "file",
        "line",
    )
    return Signature(pattern="", log="node", **{name: getattr(metric, name) for name in shared})


LABEL_IN_TEMPLATE = re.compile(r"\{(\w+)\}")
_LONGEST_LABEL = 100


def fields_of(metric: Metric, labels: Mapping[str, str]) -> dict[str, str]:
    found: dict[str, str] = {}
    for name, templates in metric.fields.items():
        for template in templates:
            if all(map(labels.get, LABEL_IN_TEMPLATE.findall(template))):
                found[name] = LABEL_IN_TEMPLATE.sub(lambda at: labels[at[1]][:_LONGEST_LABEL], template)
                break
    return found


def describe(metric: Metric, sighting: Sighting) -> str:
    move, labels = sighting.move, sighting.piece.labels

    def shown(value: float) -> str:
        if metric.kind == "start_time":
            return _moment(value)
        return "absent" if math.isnan(value) else hex(int(value)) if metric.bits else as_text(value)

    if move.before is None:
        change = f"was already {shown(move.after.value)} at {_moment(move.after.time)}"
    else:
        change = f"went from {shown(move.before.value)} to {shown(move.after.value)}"
        change += f" between {_moment(move.before.time)} and {_moment(move.after.time)}"
    used = {*metric.node_labels, *LABEL_IN_TEMPLATE.findall("".join(map("".join, metric.fields.values())))}
    pairs = ", ".join(f'{name}="{shorten(labels[name], _LONGEST_LABEL)}"' for name in sorted(used & labels.keys()))
    return f"{labels['__name__']} {change} {{{pairs}}}"


def as_text(value: float) -> str:
    return f"{value:.15g}"


def _moment(time: float) -> str:
    return f"{datetime.fromtimestamp(time, UTC):%Y-%m-%dT%H:%M:%SZ}"

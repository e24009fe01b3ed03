"""Builds an alert as JSON, whose fields docs/how-to/alerts.md lists, and as text for Slack."""

import json
import re
import secrets
import socket
from collections.abc import Iterator, Sequence
from datetime import UTC, datetime
from typing import Any

from gpu_attribution.blueprint.core.config import Config
from gpu_attribution.blueprint.core.records import Record
from gpu_attribution.engine import cache
from gpu_attribution.engine.model.diagnosis import to_json
from gpu_attribution.engine.text.wording import plural, printable, shorten

Content = dict[str, Any]

# The most jobs, actions or pieces of advice that one alert lists.
MAX_LISTED = 50

_DIAGNOSIS_FIELDS = ("summary", "cause", "sub_domain", "confidence", "restart", "origin", "stalled_since")
_JOB_FIELDS = ("id", "attempt", "name", "user", "account", "partition", "start", "end", "gpu_count")

# Slack advises no more than this, and splits what is longer.
MAX_SLACK_CHARACTERS = 4000
_MAX_SLACK_NODES = 3
_MAX_SLACK_JOBS = 10
_ESCAPES = str.maketrans({"&": "&amp;", "<": "&lt;", ">": "&gt;", "`": "'"})
# Chats turn @name into a mention, and scheme://, [text](target) or a bare domain into a link.
_MENTION_OR_LINK = re.compile(r"(?<=@)|(?<=:)(?=//)|(?<=\])(?=\()")
_DOMAIN = re.compile(r"(?<=\w\.)(?=[^\W\d])")
_ZERO_WIDTH_SPACE = "\u200b"


def alert_id(*identity: object) -> str:
    """A digest, so that the id is the same in every process, for every webhook and try."""
    return cache.digest(json.dumps(identity).encode())


def alert_content(uid: str, kind: str, title: str, nodes: Sequence[str], record: Record) -> Content:
    diagnosis, job = record.diagnosis, record.diagnosis.workload
    actions = [each for each in diagnosis.actions if not nodes or each.node in (None, *nodes)]
    job_fields = {name: getattr(job, name) for name in _JOB_FIELDS} | {"node_count": len(job.nodes)}
    diagnosis_fields = {name: getattr(diagnosis, name) for name in _DIAGNOSIS_FIELDS} | {
        "id": str(record.id),
        "provisional": record.provisional is not None,
        "actions": actions[:MAX_LISTED],
        "workload": {name: _clean_text(value) for name, value in job_fields.items()},
    }
    return _envelope(uid, kind, title, job.cluster, nodes, diagnosis_fields)


def sample_alert() -> Content:
    title = "A test of Attribution's alerts; nothing is wrong"
    return _envelope(secrets.token_hex(8), "test", title, None, (), None) | {"current_advice": []}


def with_links(content: Content, jobs: Sequence[tuple[str, int]], config: Config) -> Content:
    """Adds the URLs and the jobs at each try, so that a late alert lists all jobs so far."""
    base = dashboard_url(config)
    listed = [{"id": job, "url": f"{base}/diagnoses/{diagnosis}"} for job, diagnosis in jobs[:MAX_LISTED]]
    page = f"diagnoses/{content['diagnosis']['id']}" if content["diagnosis"] else ""
    return content | {"url": f"{base}/{page}", "job_count": len(jobs), "jobs": listed}


def dashboard_url(config: Config) -> str:
    if config.alerts.dashboard_url:
        return config.alerts.dashboard_url.rstrip("/")
    host = socket.gethostname() if config.server.host in ("", "0.0.0.0", "::") else config.server.host
    if ":" in host:
        host = f"[{host}]"
    return f"http://{host}:{config.server.port}"


def _envelope(
    uid: str, kind: str, title: str, cluster: str | None, nodes: Sequence[str], diagnosis: Content | None
) -> Content:
    fields = {"schema_version": 1, "id": uid, "kind": kind, "created_at": datetime.now(UTC).replace(microsecond=0)}
    fields |= {"title": _clean_text(title), "cluster": cluster, "nodes": list(nodes), "diagnosis": diagnosis}
    content: Content = json.loads(to_json(fields))
    return content


def _clean_text(value: object) -> object:
    return shorten(printable(value), 300) if isinstance(value, str) else value


def format_for_slack(alert: Content) -> Content:
    """The `text` that incoming webhooks of Slack, Mattermost and Rocket.Chat take."""
    lines, room = [], MAX_SLACK_CHARACTERS
    for line in _slack_lines(alert):
        if len(line) < room:
            lines.append(line)
            room -= len(line) + 1
    return {"text": "\n".join(lines), "unfurl_links": False, "unfurl_media": False}


def _slack_lines(alert: Content) -> Iterator[str]:
    """The most important lines come first, since those that do not fit are left out."""
    cluster = f" ({_escape(alert['cluster'], 80)})" if alert["cluster"] else ""
    yield f"*{_escape(alert['title'], 400)}*{cluster}"
    diagnosis = alert["diagnosis"]
    link = f"<{alert['url'].translate(_ESCAPES)}|Open the {'diagnosis' if diagnosis else 'dashboard'}>"
    if not diagnosis:
        yield link
        return
    yield _escape(diagnosis["summary"], 800)
    job = diagnosis["workload"]
    facts = (
        job["name"] and f"`{_escape(job['name'], 120)}`",
        job["user"] and f"user {_escape(job['user'], 80)}",
        plural(job["gpu_count"], "GPU") if job["gpu_count"] else plural(job["node_count"], "node"),
        alert["kind"] != "stall" and f"{diagnosis['confidence']} confidence",
        alert["kind"] != "stall" and diagnosis["provisional"] and "provisional",
        link,
    )
    yield " · ".join(filter(None, facts))
    if alert["job_count"] > 1:
        ids = [_escape(each["id"], 60) for each in alert["jobs"][:_MAX_SLACK_JOBS]]
        more = ", ..." if alert["job_count"] > len(ids) else ""
        yield f"{plural(alert['job_count'], 'job')} so far: {', '.join(ids)}{more}"
    for summary in list(dict.fromkeys(each["summary"] for each in alert["current_advice"]))[:_MAX_SLACK_NODES]:
        yield _escape(summary, 400)
    for command in [each["command"] for each in alert["current_advice"] if each["command"]][:_MAX_SLACK_NODES]:
        # People copy the command, so it is left out if it cannot be shown unchanged.
        if not (_MENTION_OR_LINK.search(command) or "`" in command) and printable(command) == command:
            yield f"```{command.translate(_ESCAPES)}```"


def _escape(text: str, max_length: int) -> str:
    """Puts users' text on one line that no chat interprets. It is never cut inside an escape."""
    one_line = " ".join(printable(text).split())
    harmless = _DOMAIN.sub(_ZERO_WIDTH_SPACE, _MENTION_OR_LINK.sub(_ZERO_WIDTH_SPACE, one_line))
    escaped = harmless.translate(_ESCAPES)
    return escaped if len(escaped) <= max_length else re.sub(r"&[a-z]*$", "", escaped[: max_length - 4]) + " ..."

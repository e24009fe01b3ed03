"""Builds the JSON of an alert. docs/how-to/alerts.md lists its fields."""

import json
import secrets
import socket
from collections.abc import Sequence
from datetime import UTC, datetime
from typing import Any

from gpu_attribution.blueprint.core.config import Config
from gpu_attribution.blueprint.core.records import Record
from gpu_attribution.engine import cache
from gpu_attribution.engine.model.diagnosis import to_json
from gpu_attribution.engine.text.wording import printable, shorten

Content = dict[str, Any]

# The most jobs, actions or pieces of advice that one alert lists.
MAX_LISTED = 50

_DIAGNOSIS_FIELDS = ("summary", "cause", "sub_domain", "confidence", "restart", "origin", "stalled_since")
_JOB_FIELDS = ("id", "attempt", "name", "user", "account", "partition", "start", "end", "gpu_count")


def alert_id(*identity: object) -> str:
    """A digest, so that an alert has the same id in every process, for every webhook and at every try."""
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
    """Adds the URLs and the jobs. This is done at each try, so that a late alert lists all the jobs so far."""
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

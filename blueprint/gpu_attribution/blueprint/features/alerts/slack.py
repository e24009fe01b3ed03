"""Formats an alert as the `text` that incoming webhooks of Slack, Mattermost and Rocket.Chat take."""

import re
from collections.abc import Iterator

from gpu_attribution.blueprint.features.alerts.content import Content
from gpu_attribution.engine.text.wording import plural, printable

# Slack advises no more than this, and splits what is longer.
MAX_SLACK_CHARACTERS = 4000

_MAX_SLACK_NODES = 3
_MAX_SLACK_JOBS = 10
_ESCAPES = str.maketrans({"&": "&amp;", "<": "&lt;", ">": "&gt;", "`": "'"})
# Chats turn @name into a mention, and scheme://, [text](target) or a bare domain into a link.
_MENTION_OR_LINK = re.compile(r"(?<=@)|(?<=:)(?=//)|(?<=\])(?=\()")
_DOMAIN = re.compile(r"(?<=\w\.)(?=[^\W\d])")
_ZERO_WIDTH_SPACE = "\u200b"


def format_for_slack(alert: Content) -> Content:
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
    """Puts users' text on one line, with nothing that a chat would interpret. It is never cut inside an escape."""
    one_line = " ".join(printable(text).split())
    harmless = _DOMAIN.sub(_ZERO_WIDTH_SPACE, _MENTION_OR_LINK.sub(_ZERO_WIDTH_SPACE, one_line))
    escaped = harmless.translate(_ESCAPES)
    return escaped if len(escaped) <= max_length else re.sub(r"&[a-z]*$", "", escaped[: max_length - 4]) + " ..."

"""An alert as the `text` that Slack's incoming webhooks take, and those of Mattermost and Rocket.Chat."""

import re
from collections.abc import Iterator

from gpu_attribution.blueprint.features.alerts.content import Content
from gpu_attribution.engine.text.wording import plural, printable

# Slack advises no more than this, and splits what is longer.
MAX_CHARACTERS = 4000

_MOST_NODES = 3
_MOST_JOBS = 10
_ESCAPES = str.maketrans({"&": "&amp;", "<": "&lt;", ">": "&gt;", "`": "'"})
# Chats make a mention of @name, and a link of scheme://, of [text](target) and of a bare domain.
_MENTION_OR_LINK = re.compile(r"(?<=@)|(?<=:)(?=//)|(?<=\])(?=\()")
_DOMAIN = re.compile(r"(?<=\w\.)(?=[^\W\d])")
_ZERO_WIDTH_SPACE = "\u200b"


def format_for_slack(alert: Content) -> Content:
    lines, room = [], MAX_CHARACTERS
    for line in _lines(alert):
        if len(line) < room:
            lines.append(line)
            room -= len(line) + 1
    return {"text": "\n".join(lines), "unfurl_links": False, "unfurl_media": False}


def _lines(alert: Content) -> Iterator[str]:
    """The most needed first, as what does not fit is left out."""
    cluster = f" ({_text(alert['cluster'], 80)})" if alert["cluster"] else ""
    yield f"*{_text(alert['title'], 400)}*{cluster}"
    link = (
        f"<{alert['url'].translate(_ESCAPES)}|{'Open the diagnosis' if alert['diagnosis'] else 'Open the dashboard'}>"
    )
    if not (diagnosis := alert["diagnosis"]):
        yield link
        return
    yield _text(diagnosis["summary"], 800)
    job = diagnosis["workload"]
    facts = (
        job["name"] and f"`{_text(job['name'], 120)}`",
        job["user"] and f"user {_text(job['user'], 80)}",
        plural(job["gpu_count"], "GPU") if job["gpu_count"] else plural(job["node_count"], "node"),
        alert["kind"] != "stall" and f"{diagnosis['confidence']} confidence",
        alert["kind"] != "stall" and diagnosis["provisional"] and "provisional",
        link,
    )
    yield " · ".join(filter(None, facts))
    if alert["job_count"] > 1:
        ids = [_text(each["id"], 60) for each in alert["jobs"][:_MOST_JOBS]]
        yield f"{plural(alert['job_count'], 'job')} so far: {', '.join(ids)}{', ...' * (alert['job_count'] > len(ids))}"
    for summary in list(dict.fromkeys(each["summary"] for each in alert["current_advice"]))[:_MOST_NODES]:
        yield _text(summary, 400)
    for command in [each["command"] for each in alert["current_advice"] if each["command"]][:_MOST_NODES]:
        # It is there to be copied: whole and unchanged, or not at all.
        if not (_MENTION_OR_LINK.search(command) or "`" in command) and printable(command) == command:
            yield f"```{command.translate(_ESCAPES)}```"


def _text(text: str, most: int) -> str:
    """Users' words, on one line and with no meaning to the chat. No cut falls inside an escape."""
    inert = _DOMAIN.sub(_ZERO_WIDTH_SPACE, _MENTION_OR_LINK.sub(_ZERO_WIDTH_SPACE, " ".join(printable(text).split())))
    escaped = inert.translate(_ESCAPES)
    return escaped if len(escaped) <= most else re.sub(r"&[a-z]*$", "", escaped[: most - 4]) + " ..."

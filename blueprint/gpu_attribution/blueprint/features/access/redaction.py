"""Redacts processes, users and other jobs from the lines of a node's or a scheduler's log.

The job's own processes are redacted too. Only its log could show which they are, and its owner writes that log.
"""

import re
from collections.abc import Collection

HIDDEN = "[hidden]"

# The text that each capturing group matches is replaced with HIDDEN.
_PATTERNS = tuple(
    re.compile(pattern, re.IGNORECASE)
    for pattern in (
        r"\b(?:name|task|comm)=(?!'?<unknown>)(\"[^\"]*\"|[^,]*)",
        r"\b(?:task_memcg|oom_memcg|cpuset|user|pod|namespace)=([^,\s]+)",
        r"\bprocess (\d+)(?: \((.{0,16})\)| uid \d+ \"([^\"]*)\")?",
        r"\bprocess (\S+) \(pid",
        r"\b(?:task|killing) (.{1,16}?):(\d+)\b",
        r"\b(?:comm:? |task:)(\S+)",
        r"\[([^\[\]]{1,16}):(\d+)\]$",
        r"([^\s\[]+)\[(\d+)\]:? (?=segfault|general protection|trap)",
        r"\b(?:segfault|general protection|trap)\b.* in (\S+)",
        r"(\S+) invoked oom-killer",
        r"\bLustre(?:Error)?: (\d+):",
        r"\b(?:p?pid|tgid|uid|jobuid)[=: ] ?'?(\d+\b(?!-)|[0-9a-f][0-9a-f-]*\b)",
        r"^user (\d+)",
        r"(/\S*(?:\.slice|\.scope|/uid_\d|/kubepods)\S*)",
        r"\b(?:preemptor path:|preempted by(?: pod)?) (\S+)",
    )
)
_JOB_ID = re.compile(r"\b(?:job|jobid|stepid|job_id)[ =_:#]+(\d+(?:[_+]\d+)?)", re.IGNORECASE)


def redact(text: str, job_ids: Collection[str]) -> str:
    """`job_ids` are the caller's own jobs, whose ids stay."""
    for pattern in _PATTERNS:
        text = pattern.sub(_hide_groups, text)
    return _JOB_ID.sub(lambda match: match[0] if match[1] in job_ids else _hide_groups(match), text)


def _hide_groups(match: re.Match[str]) -> str:
    text = match[0]
    for start, end in reversed([match.span(number) for number, group in enumerate(match.groups(), 1) if group]):
        text = text[: start - match.start()] + HIDDEN + text[end - match.start() :]
    return text

"""Path templates: `{placeholders}` and `*`. Whatever fills a placeholder stays text."""

import glob
import os
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from string import Formatter
from typing import NamedTuple

from gpu_attribution.blueprint.core.connectors import Attempt
from gpu_attribution.engine.model.hosts import short_name

NODE_FIELDS = ("node", "short_node", "cluster")
JOB_FIELDS = (
    *NODE_FIELDS,
    *("job_id", "raw_job_id", "array_job_id", "array_task_id", "attempt", "name", "user", "account", "partition"),
    *("work_dir", "rank", "number"),
)
_NUMBERS = {"rank": r"(\d{1,9})", "number": r"\d+"}


class PathMatch(NamedTuple):
    path: str
    node: str | None
    rank: int | None
    # Why the folder at `path` could not be searched.
    error: OSError | None = None


def escape_template(text: str) -> str:
    return text.replace("{", "{{").replace("}", "}}").replace("*", "{star}")


def validate_template(template: str, allowed: Collection[str]) -> str:
    for _, name, spec, conversion in Formatter().parse(template):
        if name is not None and (name not in allowed or spec or conversion):
            raise ValueError(f"{{{name}}} is not a placeholder here; use {', '.join(allowed)}")
    if not template.startswith(("/", "{work_dir}")):
        raise ValueError(f"{template} should be an absolute path")
    return template


def fixed_folder(template: str) -> str:
    """The folder that all of a template's paths lie in."""
    return re.split(r"[{*]", template)[0].rpartition("/")[0] or "/"


def placeholder_values(attempt: Attempt) -> dict[str, str]:
    workload = attempt.workload
    values = {name: getattr(workload, name) for name in ("cluster", "name", "user", "account", "partition", "attempt")}
    values |= {"job_id": workload.id, "raw_job_id": workload.id, "star": "*", **attempt.placeholders}
    return {name: str(value) for name, value in values.items() if value}


def expand(template: str, values: Mapping[str, str], nodes: Sequence[str]) -> Iterator[PathMatch]:
    """Without a wildcard, a path is given whether or not it exists. With a value missing, there is no path."""
    pieces = [(text, name) for text, name, _, _ in Formatter().parse(template)]
    names = {name for _, name in pieces if name}
    if not names <= {*values, *_NUMBERS, "node", "short_node"}:
        return
    for node in nodes if names & {"node", "short_node"} else (None,):
        known = {**values, "node": node, "short_node": short_name(node)} if node else values
        if not names & _NUMBERS.keys() and not any("*" in text for text, _ in pieces):
            yield PathMatch(_tidy("".join(text + (known[name] if name else "") for text, name in pieces)), node, None)
            continue
        wildcard = pattern = ""
        for text, name in pieces:
            value = known.get(name or "", "")
            wildcard += "*".join(map(glob.escape, text.split("*"))) + ("*" if name in _NUMBERS else glob.escape(value))
            pattern += "[^/]*".join(map(re.escape, text.split("*"))) + _NUMBERS.get(name or "", re.escape(value))
        folder = re.split(r"(?<!\[)\*", wildcard)[0].rpartition("/")[0]
        try:
            os.scandir(re.sub(r"\[(.)\]", r"\1", folder) or "/").close()
        except (OSError, ValueError) as error:  # glob would take it for an empty folder
            if isinstance(error, OSError):
                yield PathMatch(error.filename, node, None, error)
            continue
        for path in sorted(glob.iglob(_tidy(wildcard))):  # noqa: PTH207
            if match := re.fullmatch(_tidy(pattern), path):
                yield PathMatch(path, node, int(match[1]) if "rank" in names else None)


def _tidy(path: str) -> str:
    return re.sub(r"/(?:\\?\./|/)+", os.sep, path)

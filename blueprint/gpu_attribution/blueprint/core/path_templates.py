"""Path templates, which hold `{placeholders}` and `*`. A placeholder's value is never read as a wildcard."""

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
_NUMBER_PATTERNS = {"rank": r"(\d{1,9})", "number": r"\d+"}


class PathMatch(NamedTuple):
    path: str
    node: str | None
    rank: int | None
    # Why the folder at `path` could not be searched.
    error: OSError | None = None


def escape_template(text: str) -> str:
    """A template that matches exactly this text."""
    return text.replace("{", "{{").replace("}", "}}").replace("*", "{star}")


def validate_template(template: str, allowed: Collection[str]) -> str:
    for _, name, spec, conversion in Formatter().parse(template):
        if name is not None and (name not in allowed or spec or conversion):
            raise ValueError(f"{{{name}}} is not a placeholder here; use {', '.join(allowed)}")
    if not template.startswith(("/", "{work_dir}")):
        raise ValueError(f"{template} should be an absolute path")
    return template


def fixed_folder(template: str) -> str:
    """The deepest folder that holds all the paths of a template."""
    return re.split(r"[{*]", template)[0].rpartition("/")[0] or "/"


def placeholder_values(attempt: Attempt) -> dict[str, str]:
    workload = attempt.workload
    values = {name: getattr(workload, name) for name in ("cluster", "name", "user", "account", "partition", "attempt")}
    values |= {"job_id": workload.id, "raw_job_id": workload.id, "star": "*", **attempt.placeholders}
    return {name: str(value) for name, value in values.items() if value}


def expand(template: str, values: Mapping[str, str], nodes: Sequence[str]) -> Iterator[PathMatch]:
    """Yields a template's paths; none if a value is missing. A path without wildcards need not exist."""
    parts = [(text, name or "") for text, name, _, _ in Formatter().parse(template)]
    names = {name for _, name in parts if name}
    if not names <= {*values, *_NUMBER_PATTERNS, "node", "short_node"}:
        return
    has_wildcard = bool(names & _NUMBER_PATTERNS.keys()) or any("*" in text for text, _ in parts)
    each_node: Sequence[str | None] = nodes if names & {"node", "short_node"} else [None]
    for node in each_node:
        known = {**values, "node": node, "short_node": short_name(node)} if node else values
        if has_wildcard:
            yield from _search(parts, known, node)
        else:
            yield PathMatch(_normalize("".join(text + known.get(name, "") for text, name in parts)), node, None)


def _search(parts: Sequence[tuple[str, str]], values: Mapping[str, str], node: str | None) -> Iterator[PathMatch]:
    """A glob lists the candidates, and a regular expression checks their numbers and captures the rank."""
    wildcard = pattern = ""
    for text, name in parts:
        value = values.get(name, "")
        wildcard += "*".join(map(glob.escape, text.split("*")))
        wildcard += "*" if name in _NUMBER_PATTERNS else glob.escape(value)
        pattern += "[^/]*".join(map(re.escape, text.split("*"))) + _NUMBER_PATTERNS.get(name, re.escape(value))
    folder = re.split(r"(?<!\[)\*", wildcard)[0].rpartition("/")[0]
    try:
        os.scandir(re.sub(r"\[(.)\]", r"\1", folder) or "/").close()
    except OSError as error:  # glob would treat an unreadable folder as empty
        yield PathMatch(error.filename, node, None, error)
        return
    except ValueError:
        return
    for path in sorted(glob.iglob(_normalize(wildcard))):  # noqa: PTH207
        if match := re.fullmatch(_normalize(pattern), path):
            yield PathMatch(path, node, int(match[1]) if match.groups() else None)


def _normalize(path: str) -> str:
    return re.sub(r"/(?:\\?\./|/)+", os.sep, path)

"""Reads and checks the TOML files that hold signatures, metrics and causes. Every error names its file and line."""

import re
import tomllib
from collections.abc import Iterator
from dataclasses import dataclass, field, fields, replace
from functools import partial
from pathlib import Path
from string import Formatter
from typing import Any, TypeVar

from pydantic import TypeAdapter, ValidationError

from gpu_attribution.engine.errors import RuleError
from gpu_attribution.engine.model.definitions import Cause, Metric, Signature
from gpu_attribution.engine.text.patterns import MIN_TRIGGER_BYTES, find_triggers, tests_digits
from gpu_attribution.engine.text.reading import decode
from gpu_attribution.rules.loading.backtracking import SHORT_LINE, try_patterns

T = TypeVar("T", Cause, Metric, Signature)

_DERIVED = {"file", "line", "triggers", "tests_digits", "from_site", "mentioned"}
_TABLES = ("signature", "metric", "cause", "defaults", "disable")
_ADAPTERS: dict[type, TypeAdapter[Any]] = {kind: TypeAdapter(kind) for kind in (Cause, Metric, Signature)}
_PREFIX_FIELDS = {"node", "rank", "task", "pid"}
_MOVE_FIELDS = {"value", "rise"}
_METRIC_DECODERS = (None, "gpu-labels", "xid-gauge")


@dataclass
class Definitions:
    signatures: list[Signature] = field(default_factory=list)
    metrics: list[Metric] = field(default_factory=list)
    causes: list[Cause] = field(default_factory=list)
    disabled: list[str] = field(default_factory=list)


def read_definitions(path: Path, content: bytes, *, from_site: bool = False) -> Definitions:
    text = decode(content)
    try:
        document = tomllib.loads(text)
    except (ValueError, RecursionError) as error:
        place = re.search(r"at line (\d+)", str(error))
        raise RuleError(f"{path}:{place[1] if place else text.count(chr(10)) + 1}: not valid TOML: {error}") from error
    if unknown := sorted(document.keys() - set(_TABLES)):
        raise RuleError(f"{path}:{line_of(text, unknown[0])}: unknown key {unknown[0]!r}; use {', '.join(_TABLES)}")
    defaults, disabled = document.get("defaults", {}), document.get("disable", [])
    if not isinstance(defaults, dict):
        raise RuleError(f"{path}:{line_of(text, 'defaults')}: write [defaults] as a table")
    if not isinstance(disabled, list) or not all(isinstance(name, str) for name in disabled):
        raise RuleError(
            f"{path}:{line_of(text, 'disable')}: `disable` is a list of signature ids, metric ids and rule names"
        )

    found = Definitions(disabled=disabled)
    for line, table in _tables(path, text, document, "cause"):
        found.causes.append(_validated(Cause, table, f"{path}:{line}"))
    for line, table in _tables(path, text, document, "signature"):
        signature = _validated(Signature, _with_defaults(table, defaults, Signature), f"{path}:{line}")
        found.signatures.append(_analysed(replace(signature, file=str(path), line=line, from_site=from_site)))
    for line, table in _tables(path, text, document, "metric"):
        metric = _validated(Metric, _with_defaults(table, defaults, Metric), f"{path}:{line}")
        found.metrics.append(_checked(replace(metric, file=str(path), line=line)))
    return found


def _with_defaults(table: dict[str, Any], defaults: dict[str, Any], kind: type[T]) -> dict[str, Any]:
    """A file may hold both signatures and metrics, so each is spared the keys that only the other has."""
    not_its_own = {each.name for each in (*fields(Signature), *fields(Metric))} - {each.name for each in fields(kind)}
    merged = {name: value for name, value in defaults.items() if name not in not_its_own} | table
    if isinstance(defaults.get("tags"), list) and isinstance(table.get("tags"), list):
        merged["tags"] = defaults["tags"] + table["tags"]
    return merged


def line_of(text: str, fragment: str, start: int = 1) -> int:
    """The first line from `start` on that holds the fragment, else `start`."""
    lines = enumerate(text.split("\n")[start - 1 :], start)
    return next((number for number, line in lines if fragment in line), start)


def _tables(path: Path, text: str, document: dict[str, Any], name: str) -> Iterator[tuple[int, dict[str, Any]]]:
    tables = document.get(name, [])
    if not isinstance(tables, list) or not all(isinstance(table, dict) for table in tables):
        raise RuleError(f"{path}:{line_of(text, name)}: write each {name} under [[{name}]]")
    lines = [number for number, line in enumerate(text.split("\n"), 1) if line.strip().startswith(f"[[{name}]]")]
    yield from zip(lines + [1] * len(tables), tables, strict=False)


def _validated(kind: type[T], table: dict[str, Any], place: str) -> T:
    subject = f"{place}: {kind.__name__.lower()} {table.get('id', 'without an id')}"
    if unknown := sorted(table.keys() - ({each.name for each in fields(kind)} - _DERIVED)):
        raise RuleError(f"{subject}: unknown key {unknown[0]!r}")
    try:
        value: T = _ADAPTERS[kind].validate_python(table)
    except ValidationError as error:
        first = error.errors()[0]
        raise RuleError(f"{subject}: {first['loc'][0]}: {first['msg'].lower()}") from error
    return value


def _refusal(definition: Signature | Metric, problem: str) -> RuleError:
    kind = type(definition).__name__.lower()
    return RuleError(f"{definition.file}:{definition.line}: {kind} {definition.id}: {problem}")


def _fields_used(definition: Signature | Metric) -> set[str]:
    """Checks the role and the summary, and gives the fields that the summary and the key need."""
    if (definition.role == "cause") != (definition.cause is not None):
        raise _refusal(definition, 'role = "cause" needs a `cause`, and no other role takes one')
    try:
        shown = {(name, spec, how) for _, name, spec, how in Formatter().parse(definition.summary) if name is not None}
    except ValueError as error:
        raise _refusal(definition, f"summary: {error}") from error
    if any(spec or how for _, spec, how in shown):
        raise _refusal(definition, "summary takes plain {fields}, without formats")
    return {*(name for name, _, _ in shown), *definition.key}


def _summary_of(definition: Signature | Metric) -> str:
    return definition.summary or definition.id.replace("-", " ").replace("{", "").replace("}", "")


def _checked(metric: Metric) -> Metric:
    if not metric.names:
        raise _refusal(metric, "`names` is empty")
    if metric.decoder not in _METRIC_DECODERS:
        raise _refusal(metric, f"decoder {metric.decoder!r} does not read series")
    used = _fields_used(metric) - ({"what", "code"} if metric.decoder == "xid-gauge" else set())
    if missing := sorted(used - {*metric.fields, *_MOVE_FIELDS}):
        raise _refusal(metric, f"`fields` has none named {missing[0]!r}")
    for key, kind in (("bits", "flag"), ("unless_bits", "flag"), ("at_least", "counter"), ("heartbeat", "code")):
        if getattr(metric, key) and metric.kind != kind:
            raise _refusal(metric, f'`{key}` is only for kind = "{kind}"')
    return replace(metric, summary=_summary_of(metric))


def _analysed(signature: Signature) -> Signature:
    refuse = partial(_refusal, signature)
    groups = set(_PREFIX_FIELDS)
    for name in ("pattern", "traceback", "before", "after", "writer", "lead_in"):
        try:
            groups.update(re.compile((getattr(signature, name) or "").encode(), re.MULTILINE).groupindex)
        except (re.error, OverflowError, RecursionError) as error:
            raise refuse(f"{name} is not a regular expression: {error}") from error
    if (missing := sorted(_fields_used(signature) - groups)) and not signature.decoder:
        raise refuse(f"no pattern has a group named {missing[0]!r}")
    triggered = signature.role not in ("progress", "noise")
    if signature.search and signature.role != "note":
        raise refuse('`search` is only for role = "note"')
    triggers = (signature.search,) if signature.search else find_triggers(signature.pattern) if triggered else ()
    if triggered and not triggers:
        raise refuse(f"every alternative of the pattern needs {MIN_TRIGGER_BYTES} or more characters of fixed text")
    if signature.from_site:
        try_patterns(signature, SHORT_LINE)
    summary = _summary_of(signature)
    return replace(signature, summary=summary, triggers=triggers, tests_digits=tests_digits(signature.pattern))

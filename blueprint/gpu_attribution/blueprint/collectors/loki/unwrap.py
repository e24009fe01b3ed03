"""Takes the message out of the JSON that a shipper or a logger put around it."""

import json
from collections.abc import Sequence
from typing import Any, NamedTuple

from gpu_attribution.rules.parsers.formats import journal_sender

# A logger's JSON inside a container runtime's, inside a shipper's.
_DEEPEST = 3


class EntryMessage(NamedTuple):
    text: str
    program: str | None = None


def unwrap(line: str, keys: Sequence[str]) -> EntryMessage:
    """A line that is no JSON object, or that has none of the keys, is its own message."""
    program = None
    for _ in range(_DEEPEST):
        if not (record := _as_object(line)):
            break
        texts = [text.rstrip("\r\n") for key in keys if (text := _as_text(_look_up(record, key))) is not None]
        if not texts:
            break
        line = "\n".join(filter(None, dict.fromkeys(texts)))
        program = journal_program(record) or program
    return EntryMessage(line.rstrip("\r\n"), program)


def _as_object(line: str) -> dict[str, Any] | None:
    if not line.startswith("{"):
        return None
    try:
        record: dict[str, Any] = json.loads(line)
    except (ValueError, RecursionError):
        return None
    return record


def _look_up(record: dict[str, Any], key: str) -> object:
    if key in record:
        return record[key]
    outer, dot, inner = key.partition(".")
    return _look_up(record[outer], inner) if dot and isinstance(record.get(outer), dict) else None


def _as_text(value: object) -> str | None:
    # The journal writes bytes that are not UTF-8 as numbers.
    if isinstance(value, list) and value and all(isinstance(byte, int) and 0 <= byte < 256 for byte in value):
        return bytes(value).decode(errors="replace")
    return value if isinstance(value, str) else None


def journal_program(record: dict[str, Any]) -> str | None:
    """A process that only calls itself `kernel` gets another name, so that no prefix in its text can pass for one."""
    sender = journal_sender(record)
    return sender and ("user" if sender.startswith("kernel[") else sender.removesuffix("[0]"))

"""Reads the parts that all Kubernetes objects share. Times are whole seconds since the epoch."""

from datetime import datetime
from typing import Any, NamedTuple

from gpu_attribution.engine.text.wording import printable, shorten

KubeObject = dict[str, Any]

_MAX_MESSAGE_LENGTH = 600


class Condition(NamedTuple):
    type: str
    status: str
    reason: str
    message: str
    time: int

    @property
    def is_true(self) -> bool:
        return self.status == "True"


def dig(value: Any, *keys: str) -> Any:
    """The value under a path of keys; None if any of them is missing."""
    for key in keys:
        value = value.get(key) if isinstance(value, dict) else None
    return value


def parse_time(stamp: str | None) -> int | None:
    """Seconds since the epoch. None for no stamp, and for the zero time that a container that never ran may have."""
    time = int(datetime.fromisoformat(stamp.upper()).timestamp()) if stamp else 0
    return time if time > 0 else None


def clean_word(text: object) -> str:
    """Keeps only a name's characters, so that whoever writes a status cannot forge another field of a record."""
    return "".join(each for each in str(text or "")[:253] if each.isascii() and (each.isalnum() or each in "._-"))


def clean_message(text: object) -> str:
    return shorten(printable(" ".join(str(text or "").split())), _MAX_MESSAGE_LENGTH)


def conditions_of(resource: KubeObject) -> dict[str, Condition]:
    conditions = {}
    for each in dig(resource, "status", "conditions") or ():
        if time := parse_time(each.get("lastTransitionTime")):
            name, status, reason = clean_word(each["type"]), clean_word(each["status"]), clean_word(each.get("reason"))
            conditions[name] = Condition(name, status, reason, clean_message(each.get("message")), time)
    return conditions


def gpus_of(container: KubeObject) -> int:
    limits = (dig(container, "resources", "requests") or {}) | (dig(container, "resources", "limits") or {})
    return sum(int(count) for name, count in limits.items() if name.endswith("/gpu") and str(count).isdecimal())

"""Reads the parts that all Kubernetes objects share. Times are whole seconds since the epoch."""

from datetime import datetime
from typing import Any, NamedTuple

from gpu_attribution.engine.text.wording import printable, shorten

KubeObject = dict[str, Any]

_LONGEST_MESSAGE = 600


class Condition(NamedTuple):
    type: str
    status: str
    reason: str
    message: str
    time: int

    @property
    def holds(self) -> bool:
        return self.status == "True"


def dig(value: Any, *keys: str) -> Any:
    for key in keys:
        value = value.get(key) if isinstance(value, dict) else None
    return value


def parse_time(stamp: str | None) -> int | None:
    """None also for the zero time, which a container that never ran may have."""
    time = int(datetime.fromisoformat(stamp.upper()).timestamp()) if stamp else 0
    return time if time > 0 else None


def clean_word(text: object) -> str:
    """Anyone who may write a status chooses its words, and none may pass for another field of a record."""
    return "".join(each for each in str(text or "")[:253] if each.isascii() and (each.isalnum() or each in "._-"))


def clean_message(text: object) -> str:
    return shorten(printable(" ".join(str(text or "").split())), _LONGEST_MESSAGE)


def conditions_of(thing: KubeObject) -> dict[str, Condition]:
    found = (
        Condition(
            clean_word(each["type"]),
            clean_word(each["status"]),
            clean_word(each.get("reason")),
            clean_message(each.get("message")),
            at,
        )
        for each in dig(thing, "status", "conditions") or ()
        if (at := parse_time(each.get("lastTransitionTime")))
    )
    return {each.type: each for each in found}


def gpus_of(container: KubeObject) -> int:
    limits = (dig(container, "resources", "requests") or {}) | (dig(container, "resources", "limits") or {})
    return sum(int(count) for name, count in limits.items() if name.endswith("/gpu") and str(count).isdecimal())

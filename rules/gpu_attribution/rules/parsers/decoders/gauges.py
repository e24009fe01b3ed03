"""Reads what dcgm-exporter says of a GPU: which one it is, and the code of its last Xid."""

import re
from collections.abc import Mapping
from dataclasses import replace

from gpu_attribution.engine.model.definitions import Signature
from gpu_attribution.rules.parsers.decoders.xid import decode_xid

_BUS_ID = re.compile(r"[0-9a-f]{0,4}([0-9a-f]{4}:[0-9a-f]{2}:[0-9a-f]{2})(?:\.\d)?")
_RECOVERY_ACTION = 154
# Only the rest of their line, or the Xid before them, tells a fault from an echo or from something harmless.
_NEED_THEIR_LINE = (74, 109, *range(144, 151), _RECOVERY_ACTION, 155)
# The rules on bursts and links order lines by the second and read their error words. A gauge has neither.
_TAGS_OF_LINES = ("xid", "nvlink")


def decode_gpu_labels(signature: Signature, fields: Mapping[str, str]) -> tuple[Signature, Mapping[str, str]]:
    found = dict(fields)
    if address := _BUS_ID.fullmatch(found.pop("bus", "").lower()):
        found["device"] = found["gpu"] = address[1]
    return signature, found


def decode_xid_gauge(signature: Signature, fields: Mapping[str, str]) -> tuple[Signature, Mapping[str, str]]:
    code = int(float(fields["value"]))
    meaning, found = decode_xid(signature, {**decode_gpu_labels(signature, fields)[1], "code": str(code)})
    if code == _RECOVERY_ACTION:
        meaning = replace(meaning, role="cause", cause="gpu.fault")
        found = {**found, "what": "changed its recovery action"}
    return replace(
        meaning,
        id=f"{signature.id}-{code}",
        summary=signature.summary,
        # Every GPU of a killed job may report a clean-up, which says nothing of its node.
        role="cause" if meaning.role == "cause" else "context",
        weight="weak" if code in _NEED_THEIR_LINE else meaning.weight,
        tags=tuple(tag for tag in meaning.tags if tag not in _TAGS_OF_LINES),
    ), found

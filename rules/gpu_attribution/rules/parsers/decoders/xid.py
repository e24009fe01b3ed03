"""Decodes the NVIDIA driver's error codes: a GPU's Xid, in a log line or in a gauge, and an NVSwitch's SXid."""

import re
from collections.abc import Mapping
from dataclasses import replace
from functools import lru_cache

from gpu_attribution.engine.model.definitions import Decoded, Signature
from gpu_attribution.rules.parsers.decoders.nvlink import LinkError, decode_nvlink5, decode_xid_74
from gpu_attribution.rules.parsers.decoders.tables import by_code

_NVLINK_ERROR = 74
_CONTAINED_MEMORY_ERROR = 94
_NVLINK5_CODES = range(144, 151)
_RECOVERY_ACTION = 154
# The table classes this SXid as non-fatal, yet it stalls traffic.
_INVALID_ACL = 11004
# How many seconds the driver waits before it reports each of these timeouts.
_LAGS = {8: 10, 109: 10, 119: 45}
_MAX_LAG_SECONDS = 300
_FINDINGS = {63: "gpu.row_remap_pending", 92: "gpu.corrected_errors", 156: "gpu.reset_pending"}
# Each of these may be a fault, a consequence or harmless. Only its line or the Xid before it shows which, and a gauge
# has neither.
_UNCERTAIN_IN_A_GAUGE = (_NVLINK_ERROR, 109, *_NVLINK5_CODES, _RECOVERY_ACTION, 155)
# The rules that read these tags need exact times and error words, which a gauge lacks.
_TAGS_OF_LINES_ONLY = ("xid", "nvlink")

_BUS_ID = re.compile(r"[0-9a-f]{0,4}([0-9a-f]{4}:[0-9a-f]{2}:[0-9a-f]{2})(?:\.\d)?")
_TPC = re.compile(r"\((GPC \d+, TPC \d+)")
_PREVIOUS_XID = re.compile(r"caused by previous Xid (\d{1,6})")
_TIMEOUT = re.compile(r"Timeout after (\d{1,4})s")
_NEW_ACTION = re.compile(r"to 0x\w+ \(([^)]+)\)")


def decode_address(signature: Signature, fields: Mapping[str, str]) -> Decoded:
    """Spells the PCI address in `device` as an Xid line does: 0000:3b:00."""
    found = dict(fields)
    if bus_id := fields.get("bus_id"):  # NCCL prints the address as one number
        number = int(bus_id, 16)
        found["device"] = f"{number >> 20:04x}:{number >> 12 & 0xFF:02x}:{number >> 4 & 0xFF:02x}"
    elif device := fields.get("device"):
        found["device"] = device.lower()[-10:]
    return signature, found


def decode_gpu_labels(signature: Signature, fields: Mapping[str, str]) -> Decoded:
    """Takes a GPU's PCI address from the label that dcgm-exporter gives it."""
    found = dict(fields)
    if address := _BUS_ID.fullmatch(found.pop("bus", "").lower()):
        found["device"] = found["gpu"] = address[1]
    return signature, found


def decode_xid(signature: Signature, fields: Mapping[str, str]) -> Decoded:
    """Gives an Xid line its meaning, from the table and from the rest of the line."""
    if not fields.get("code", "").isdecimal():  # a site's pattern may lack the group
        return signature, fields
    code, detail = int(fields["code"]), fields.get("detail", "")
    found = {**decode_address(signature, fields)[1], "label": f"Xid {code}"}
    row = by_code("xid").get(code)
    if row is None:
        found["what"] = "raised an Xid that the table does not list"
        return replace(_renamed(signature, code), finding="gpu.unlisted_xid"), found
    if error := _find_link_error(code, detail):
        found |= {"what": error.description, "kind": error.description, "link": str(error.link), "origin": error.origin}
        return _link_error_signature(signature, code, error), _without_pid(found)
    if code == _RECOVERY_ACTION:
        new_action = _NEW_ACTION.search(detail)
        action = new_action[1] if new_action else "None"
        found |= {"what": f"needs recovery: {action}", "kind": action}
        return _recovery_signature(signature, action), found
    if previous := _PREVIOUS_XID.search(detail):
        earlier = by_code("xid").get(int(previous[1]))
        if earlier and earlier["role"] in ("cause", "application"):
            # The earlier Xid's own line may have been lost, so this one is a weak candidate for its cause.
            found |= {"what": f"was cleaned up after Xid {previous[1]}, {earlier['short_name']}", "kind": previous[1]}
            return replace(_renamed(signature, code), role="cause", cause=earlier["cause"], weight="weak"), found

    found["what"] = f"reported: {row['short_name']}"
    listed = _table_signature(signature, code)
    if timeout := _TIMEOUT.search(detail):
        return replace(listed, lag=min(int(timeout[1]), _MAX_LAG_SECONDS)), _without_pid(found)
    if tpc := _TPC.search(detail):
        found["unit"] = tpc[1]
    if row["role"] == "cause" and code != _CONTAINED_MEMORY_ERROR:
        found = _without_pid(found)
    return listed, found


def decode_xid_gauge(signature: Signature, fields: Mapping[str, str]) -> Decoded:
    """Gives a meaning to dcgm-exporter's gauge, whose value is the code of a GPU's last Xid."""
    if "value" not in fields:  # only a metric has one
        return signature, fields
    code = int(float(fields["value"]))
    meaning, found = decode_xid(signature, {**decode_gpu_labels(signature, fields)[1], "code": str(code)})
    if code == _RECOVERY_ACTION:
        meaning = replace(meaning, role="cause", cause="gpu.fault")
        found = {**found, "what": "changed its recovery action"}
    meaning = replace(
        meaning,
        id=f"{signature.id}-{code}",
        summary=signature.summary,
        # Every GPU of a killed job may report a clean-up, which says nothing about its node.
        role="cause" if meaning.role == "cause" else "context",
        weight="weak" if code in _UNCERTAIN_IN_A_GAUGE else meaning.weight,
        tags=tuple(tag for tag in meaning.tags if tag not in _TAGS_OF_LINES_ONLY),
    )
    return meaning, found


def decode_sxid(signature: Signature, fields: Mapping[str, str]) -> Decoded:
    """Gives an NVSwitch error its meaning, whether the driver or Fabric Manager logged it."""
    if not fields.get("code", "").isdecimal():
        return signature, fields
    code = int(fields["code"])
    row = by_code("sxid").get(code)
    is_fatal = row["class"] != "non-fatal" if row else fields.get("severity", "").lower() in ("fatal", "severity 1")
    found = dict(decode_address(signature, fields)[1])
    found |= {
        "label": f"SXid {code}",
        "what": row["short_name"] if row else "an error that the table does not list",
        "switch": found.get("device") or found.get("switch", ""),
        "class": "fatal" if is_fatal else "non-fatal",
    }
    summary = "NVSwitch {switch} reported: {what} ({class} SXid {code})"
    renamed = replace(signature, id=f"sxid-{code}", summary=summary, tags=("xid", "switch"))
    if is_fatal or code == _INVALID_ACL:
        return replace(renamed, role="cause", cause="nvlink.switch", weight="firm" if is_fatal else "weak"), found
    return replace(renamed, finding="nvlink.switch_errors"), found


def _find_link_error(code: int, detail: str) -> LinkError | None:
    if code in _NVLINK5_CODES:
        return decode_nvlink5(code, detail)
    return decode_xid_74(detail) if code == _NVLINK_ERROR else None


def _without_pid(fields: dict[str, str]) -> dict[str, str]:
    """The pid in a hardware fault's line is just whichever process happened to call the driver."""
    return {name: value for name, value in fields.items() if name != "pid"}


def _renamed(signature: Signature, code: int, *tags: str) -> Signature:
    summary = "GPU {device} {what} (Xid {code})"
    return replace(signature, id=f"xid-{code}", summary=summary, tags=(*signature.tags, "xid", *tags))


@lru_cache(maxsize=1024)
def _table_signature(signature: Signature, code: int) -> Signature:
    """What a code means according to the table alone."""
    row = by_code("xid")[code]
    cause, role = row["cause"], row["role"]
    if role == "info" or code in _FINDINGS:
        return replace(_renamed(signature, code), finding=_FINDINGS.get(code))
    if cause == "unknown":
        return replace(_renamed(signature, code), role="downstream")
    tags = []
    if cause.startswith("app.") or code == _CONTAINED_MEMORY_ERROR:
        tags = ["per-process"]
    elif cause.startswith("nvlink."):
        tags = ["nvlink"]
    return replace(
        _renamed(signature, code, *tags),
        role="cause",
        cause=cause,
        weight="vague" if role == "follows" else "firm",
        lag=_LAGS.get(code, 0),
        drain=False if "does not justify a drain" in row["note"] else None,
    )


def _recovery_signature(signature: Signature, action: str) -> Signature:
    """Xid 154 names a remedy, not a cause. By itself it shows that the node needs attention, but not why."""
    if action == "None":
        return _renamed(signature, _RECOVERY_ACTION)
    needs_reset = "IMEX" not in action
    tags = ["needs-reset"] if needs_reset else []
    renamed = _renamed(signature, _RECOVERY_ACTION, *tags)
    return replace(renamed, role="cause", cause="unknown", weight="weak", drain=needs_reset)


def _link_error_signature(signature: Signature, code: int, error: LinkError) -> Signature:
    tags = ["nvlink", "link-down"] if error.fatal else ["nvlink"]
    renamed = _renamed(signature, code, *tags)
    if error.role == "info":
        return replace(renamed, finding="nvlink.bit_errors" if error.origin == "physical" else None)
    if error.role == "cause":
        return replace(renamed, role="cause", cause=error.cause)
    if error.fatal:
        return replace(renamed, role="cause", cause=error.cause, weight="vague")
    return replace(renamed, role="cause", cause=error.cause, weight="weak", blames_node=False)

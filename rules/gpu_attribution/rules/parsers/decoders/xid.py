"""Gives an Xid line its meaning, from the table and from the line's own words."""

import re
from collections.abc import Mapping
from dataclasses import replace
from functools import lru_cache

from gpu_attribution.engine.model.definitions import Signature
from gpu_attribution.rules.parsers.decoders.nvlink import LinkError, decode_nvlink5, decode_xid_74
from gpu_attribution.rules.parsers.decoders.pci import with_address
from gpu_attribution.rules.parsers.decoders.tables import Row, by_code

_NVLINK5_CODES = range(144, 151)
_RECOVERY_ACTION = 154
_CONTAINED_MEMORY_ERROR = 94
# How long the driver waits before it reports these timeouts.
_LAGS = {8: 10, 109: 10, 119: 45}
_FINDINGS = {63: "gpu.row_remap_pending", 92: "gpu.corrected_errors", 156: "gpu.reset_pending"}
_SM = re.compile(r"\((GPC \d+, TPC \d+)")
_PREVIOUS = re.compile(r"caused by previous Xid (\d{1,6})")
_WAITED = re.compile(r"Timeout after (\d{1,4})s")
_NEW_ACTION = re.compile(r"to 0x\w+ \(([^)]+)\)")


def decode_xid(signature: Signature, fields: Mapping[str, str]) -> tuple[Signature, Mapping[str, str]]:
    if not fields.get("code", "").isdecimal():  # a site's pattern may lack the group
        return signature, fields
    code, detail = int(fields["code"]), fields.get("detail", "")
    found = with_address(fields) | {"label": f"Xid {code}"}
    row = by_code("xid").get(code)
    if row is None:
        found["what"] = "raised an Xid that the table does not list"
        return replace(_named(signature, code), finding="gpu.unlisted_xid"), found
    error = decode_nvlink5(code, detail) if code in _NVLINK5_CODES else decode_xid_74(detail) if code == 74 else None
    if error:
        found |= {"what": error.description, "kind": error.description, "link": str(error.link), "origin": error.origin}
        return _link_error(signature, code, error), _without_pid(found)
    found["what"] = f"reported: {row['short_name']}"
    if code == _RECOVERY_ACTION:
        action = match[1] if (match := _NEW_ACTION.search(detail)) else "None"
        found |= {"what": f"needs recovery: {action}", "kind": action}
        return _recovery_action(signature, action), found
    previous = _PREVIOUS.search(detail)
    if previous and (earlier := by_code("xid").get(int(previous[1]))) and earlier["role"] in ("cause", "application"):
        # If the line of the Xid that it names was lost, this one stands in for it.
        found |= {"what": f"was cleaned up after Xid {previous[1]}, {earlier['short_name']}", "kind": previous[1]}
        return replace(_named(signature, code), role="cause", cause=earlier["cause"], weight="weak"), found
    if waited := _WAITED.search(detail):
        return replace(_listed(signature, code), lag=min(int(waited[1]), 300)), _without_pid(found)
    if sm := _SM.search(detail):
        found["unit"] = sm[1]
    if row["role"] == "cause" and code != _CONTAINED_MEMORY_ERROR:
        found = _without_pid(found)
    return _listed(signature, code), found


def _without_pid(fields: dict[str, str]) -> dict[str, str]:
    """A hardware fault names whichever process happened to call the driver."""
    return {name: value for name, value in fields.items() if name != "pid"}


def _named(signature: Signature, code: int, *tags: str) -> Signature:
    summary = "GPU {device} {what} (Xid {code})"
    return replace(signature, id=f"xid-{code}", summary=summary, tags=(*signature.tags, "xid", *tags))


@lru_cache(maxsize=1024)
def _listed(signature: Signature, code: int) -> Signature:
    row: Row = by_code("xid")[code]
    cause, role = row["cause"], row["role"]
    if role == "info" or code in _FINDINGS:
        return replace(_named(signature, code), finding=_FINDINGS.get(code))
    if cause == "unknown":
        return replace(_named(signature, code), role="downstream")
    tags = ("per-process",) if cause.startswith("app.") or code == _CONTAINED_MEMORY_ERROR else ()
    return replace(
        _named(signature, code, *tags, *(("nvlink",) if cause.startswith("nvlink.") else ())),
        role="cause",
        cause=cause,
        weight="vague" if role == "follows" else "firm",
        lag=_LAGS.get(code, 0),
        drain=False if "does not justify a drain" in row["note"] else None,
    )


def _recovery_action(signature: Signature, action: str) -> Signature:
    named = _named(signature, _RECOVERY_ACTION)
    if action == "None":
        return named
    # A remedy, not a cause: alone, it shows that the node needs attention but not why.
    needs_reset = "IMEX" not in action
    tags = (*named.tags, "needs-reset") if needs_reset else named.tags
    return replace(named, role="cause", cause="unknown", weight="weak", drain=needs_reset, tags=tags)


def _link_error(signature: Signature, code: int, error: LinkError) -> Signature:
    named = _named(signature, code, "nvlink", *(("link-down",) if error.fatal else ()))
    if error.role == "info":
        return replace(named, finding="nvlink.bit_errors" if error.origin == "physical" else None)
    if error.role == "cause":
        return replace(named, role="cause", cause=error.cause)
    if error.fatal:
        return replace(named, role="cause", cause=error.cause, weight="vague")
    return replace(named, role="cause", cause=error.cause, weight="weak", blames_node=False)

"""Gives an NVSwitch error its meaning, whether the driver or Fabric Manager logged it."""

from collections.abc import Mapping
from dataclasses import replace

from gpu_attribution.engine.model.definitions import Signature
from gpu_attribution.rules.parsers.decoders.pci import with_address
from gpu_attribution.rules.parsers.decoders.tables import by_code

# Classed as non-fatal, yet it stalls traffic.
_INVALID_ACL = 11004


def decode_sxid(signature: Signature, fields: Mapping[str, str]) -> tuple[Signature, Mapping[str, str]]:
    if not fields.get("code", "").isdecimal():  # a site's pattern may lack the group
        return signature, fields
    code = int(fields["code"])
    row = by_code("sxid").get(code)
    fatal = row["class"] != "non-fatal" if row else fields.get("severity", "").lower() in ("fatal", "severity 1")
    found = with_address(fields)
    found |= {
        "label": f"SXid {code}",
        "what": row["short_name"] if row else "an error that the table does not list",
        "switch": found.get("device") or found.get("switch", ""),
        "class": "fatal" if fatal else "non-fatal",
    }
    summary = "NVSwitch {switch} reported: {what} ({class} SXid {code})"
    named = replace(signature, id=f"sxid-{code}", summary=summary, tags=("xid", "switch"))
    if fatal or code == _INVALID_ACL:
        return replace(named, role="cause", cause="nvlink.switch", weight="firm" if fatal else "weak"), found
    return replace(named, finding="nvlink.switch_errors"), found

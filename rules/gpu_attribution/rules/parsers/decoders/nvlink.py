"""Reads the error words of Xid 74 (NVLink 4 and earlier) and Xid 144-150 (NVLink5)."""

import re
from typing import NamedTuple

from gpu_attribution.rules.parsers.decoders.tables import Row, rows


class LinkError(NamedTuple):
    cause: str
    # `cause`, `follows` or `info`, as in the tables.
    role: str
    # Where the fault lies, such as `physical`, `local` or `secondary`.
    origin: str
    fatal: bool
    link: int | None
    description: str
    unit: str = ""
    action: str = ""
    down_reason: int | None = None


_NVLINK5 = re.compile(
    r"(?P<unit>[A-Z][\w/]*(?: [a-z]+)?) +(?P<severity>Fatal|Non-?fatal) +XC\d +i\d +Link +(?P<link>-?\d{1,4})"
    r"(?: +\((?P<intrinfo>0x[0-9a-fA-F]{1,8}),? (?P<status>0x[0-9a-fA-F]{1,8}))?"
)
_DOWN_REASONS = {
    "no_link_down_indication": "no reason given",
    "hi_ber": "bit error rate too high",
    "alignment_loss": "alignment lost",
    "physical_layer_retransmission_timeout": "retransmission timed out",
    "received_ts1": "the peer is retraining",
    "l1_exit_failure": "it could not leave low power",
    "too_many_link_error_recoveries": "too many error recoveries",
}


def decode_nvlink5(code: int, detail: str) -> LinkError | None:
    if not (line := _NVLINK5.search(detail)):
        return None
    unit, link, fatal = line["unit"], int(line["link"]), line["severity"] == "Fatal"
    place = f"link {link}" if link >= 0 else "NVLink"
    description = f"{place} had a {'fatal' if fatal else 'non-fatal'} error in {unit}"
    row = line["intrinfo"] and _find_row(code, unit, int(line["intrinfo"], 16), int(line["status"], 16))
    if not row:
        return LinkError("nvlink.link", "cause" if fatal else "follows", "unstated", fatal, link, description, unit)
    reason = row["down_reason"]
    if reason:
        description = f"{place} went down: {_DOWN_REASONS.get(reason, reason.replace('_', ' '))}"
    elif row["origin"] == "physical":
        description = f"{place} has a high bit error rate"
    down_reason = int(row["down_reason_code"]) if reason else None
    return LinkError(
        row["cause"], row["role"], row["origin"], fatal, link, description, unit, row["action"], down_reason
    )


def _find_row(code: int, unit: str, intrinfo: int, status: int) -> Row | None:
    """The row of nvlink5.csv that fits. Driver R575 changed the layout of the bits; the two never conflict."""
    bits = f"{intrinfo:032b}"

    def fits(row: Row) -> bool:
        layouts = (row["intrinfo_before_r575"], row["intrinfo_from_r575"])
        return (
            int(row["xid"]) == code
            and unit.lower() in row["unit"].lower().split("/")
            and (row["error_status"] == "any" or f"{status:#010x}" in row["error_status"].split("/"))
            and any(all(want in ("-", bit) for want, bit in zip(layout, bits, strict=True)) for layout in layouts)
        )

    return next(filter(fits, rows("nvlink5")), None)


_XID_74 = re.compile(r"link (?P<link>\d{1,4}) ?\((?P<words>0x[0-9a-fA-F]+(?:, ?0x[0-9a-fA-F]+)*)")


def _bits(*by_register: tuple[int, ...]) -> frozenset[tuple[int, int]]:
    """Pairs of a register and a bit, from the bits of each register in turn."""
    return frozenset((register, bit) for register, bits in enumerate(by_register, 1) for bit in bits)


# The classes of Xid 74's error bits.
_SIGNAL_INTEGRITY = _bits((21, 22))
_MECHANICAL = _bits((8, 9, 12, 16, 17, 24, 28))
_PARITY = _bits((4, 5), (), (0, 1, 2, 6), (), (18, 19, 21, 22, 24, 25, 27, 28))
_SECONDARY = _bits((1, 20), (), (), (16, 17, 18))
_HARMLESS = _bits((0, 23, 30), (), (), (), (20, 23, 26, 29))


def decode_xid_74(detail: str) -> LinkError | None:
    if not (line := _XID_74.search(detail)):
        return None
    link = int(line["link"])
    words = [int(word, 16) for word in line["words"].split(",")]
    raised = _bits(*(tuple(bit for bit in range(32) if word >> bit & 1) for word in words))
    errors = raised - _HARMLESS

    def error(cause: str, role: str, origin: str, what: str) -> LinkError:
        return LinkError(cause, role, origin, role != "info", link, f"link {link} {what}")

    if raised and not errors:
        return error("none", "info", "benign", "raised only harmless error bits")
    if errors and errors <= _SECONDARY:
        return error("nvlink.link", "follows", "secondary", "reported an error that began elsewhere")
    if errors and errors <= _SIGNAL_INTEGRITY:
        return error("nvlink.signal_integrity", "cause", "physical", "has a marginal signal")
    if errors & _MECHANICAL:
        return error("nvlink.link", "cause", "local", "failed, possibly for a mechanical reason")
    if errors & _PARITY:
        return error("nvlink.link", "cause", "local", "had an ECC or parity error")
    return error("nvlink.link", "cause", "unstated", "had a fatal error")

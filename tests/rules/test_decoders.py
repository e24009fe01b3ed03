from fnmatch import fnmatchcase

import pytest

from gpu_attribution.rules.parsers.decoders.nvlink import decode_nvlink5, decode_xid_74
from gpu_attribution.rules.parsers.decoders.tables import rows
from helpers.support import events_in, ruleset, xid


@pytest.mark.parametrize("layout", ["intrinfo_before_r575", "intrinfo_from_r575"])
@pytest.mark.parametrize("free_bits", "01")
def test_every_nvlink5_row_decodes_in_both_layouts(layout, free_bits):
    for row in rows("nvlink5"):
        intrinfo = int(row[layout].replace("-", free_bits), 2)
        status = row["error_status"].replace("any", "0x00000abc").split("/")[-1]
        error = decode_nvlink5(
            int(row["xid"]), f"{row['unit'].split('/')[-1]} Fatal   XC0 i0 Link 03 ({intrinfo:#010x} {status} 0x0)"
        )
        assert (error.cause, error.role, error.origin, error.action, error.link) == (
            row["cause"],
            row["role"],
            row["origin"],
            row["action"],
            3,
        )


@pytest.mark.parametrize(("severity", "role"), [("Fatal", "cause"), ("Nonfatal", "follows")])
def test_an_unmatched_nvlink5_line_keeps_its_printed_severity(severity, role):
    assert decode_nvlink5(149, f"NEW_UNIT {severity} XC0 i0 Link -1 (0x1 0x1)").role == role


@pytest.mark.parametrize(
    ("words", "cause", "role"),
    [
        ("0x200000, 0x0, 0x0", "nvlink.signal_integrity", "cause"),
        ("0x400001, 0x0, 0x0", "nvlink.signal_integrity", "cause"),
        ("0x200100, 0x0, 0x0", "nvlink.link", "cause"),
        ("0x0, 0x0, 0x40", "nvlink.link", "cause"),
        ("0x2, 0x0, 0x0, 0x10000", "nvlink.link", "follows"),
        ("0x1, 0x0, 0x0, 0x0, 0x100000", "none", "info"),
    ],
)
def test_xid_74_by_its_registers(words, cause, role):
    assert decode_xid_74(f"NVLink: fatal error detected on link 14({words})")[:2] == (cause, role)


def test_every_xid_has_its_tables_meaning():
    for row in rows("xid"):
        (event,) = events_in(xid(row["code"], "pid=5, name=python"))
        assert row["short_name"] in event.summary or row["code"] == "154"
        if row["role"] != "follows":
            assert event.cause == (None if row["role"] == "info" else row["cause"])
        else:
            assert event.cause is None or event.signature.weight != "firm"


def test_every_sxid_has_its_tables_class():
    for row in rows("sxid"):
        (event,) = events_in(f"nvidia-nvswitch0: SXid (PCI:0000:05:00.0): {row['code']}, Severity 0 Engine instance 1")
        assert (event.cause == "nvlink.switch" and event.signature.weight == "firm") == (row["class"] != "non-fatal")


@pytest.mark.parametrize(("severity", "cause"), [("Fatal", "nvlink.switch"), ("Non-fatal", None)])
def test_an_unlisted_sxid_goes_by_its_line(severity, cause):
    assert events_in(f"nvidia-nvswitch0: SXid (PCI:0000:05:00.0): 99999, {severity}, Link 3 new")[0].cause == cause


def test_every_cause_has_a_signature_or_a_table_row():
    named = (
        {signature.cause for signature in ruleset().signatures}
        | {row["cause"] for row in rows("xid")}
        | {"nvlink.switch"}
    )
    assert ruleset().causes.keys() - named == {"ambiguous"}


def test_what_a_cause_explains_exists():
    names = {*ruleset().causes, *(signature.id for signature in ruleset().signatures)}
    globs = {glob for cause in ruleset().causes.values() for globs in cause.explains.values() for glob in globs}
    assert {glob for glob in globs if not any(fnmatchcase(name, glob) for name in names)} == set()

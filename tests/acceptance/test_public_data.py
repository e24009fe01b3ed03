"""Real logs from other projects, read in place. The expected values are those of their SOURCES.md."""

import csv
import json

import pytest

from gpu_attribution.rules.parsers.decoders.nvlink import decode_nvlink5
from helpers.support import SHARED_DATA, diagnose_paths, drained, events_in, needs_shared_data, verdict

pytestmark = needs_shared_data


def counts(diagnosis):
    total = {}
    for symptom in diagnosis.symptoms:
        total[symptom.name] = total.get(symptom.name, 0) + symptom.count
    return total


def test_memory_error_burst():
    diagnosis = diagnose_paths(SHARED_DATA / "kernel/xid-48-63-94.log")
    assert verdict(diagnosis) == ("gpu.memory", [], [], [None])
    assert diagnosis.origin.gpu.pci_address == "0000:19:00"
    assert counts(diagnosis) == {"xid-48": 1, "xid-63": 1, "xid-94": 9, "driver-notice": 30}
    assert [symptom.name for symptom in diagnosis.symptoms if symptom.role == "root"] == ["xid-48"]


def test_program_faults_spread_over_one_gpu():
    diagnosis = diagnose_paths(SHARED_DATA / "kernel/xid-13-43.log")
    assert verdict(diagnosis) == ("app.cuda_error", [], [], [])
    assert counts(diagnosis) == {"xid-13": 629, "xid-43": 7}


def test_firmware_timeouts_with_a_call_trace():
    diagnosis = diagnose_paths(SHARED_DATA / "kernel/xid-119.log")
    assert (diagnosis.cause, diagnosis.alternatives) == ("gpu.firmware", ())
    assert diagnosis.origin.gpu.pci_address == "0000:9b:00"
    assert diagnosis.origin.gpu.uuid.startswith("GPU-") and diagnosis.origin.gpu.serial.isdecimal()
    assert counts(diagnosis)["xid-119"] == 5


def test_a_healthy_boot_shows_no_fault():
    diagnosis = diagnose_paths(SHARED_DATA / "kernel/boot-no-xid.log")
    assert verdict(diagnosis) == ("unknown", [], [], [])
    assert diagnosis.findings == ()


def test_non_fatal_switch_errors_are_no_cause():
    for name, errors in (("restart-after-12028.log", 18), ("multicast-traffic.log", 1)):
        diagnosis = diagnose_paths(SHARED_DATA / "fabric-manager" / name)
        assert (diagnosis.cause, drained(diagnosis)) == ("unknown", [])
        assert counts(diagnosis)["sxid-12028"] == errors
        assert "fabric_manager" in [entry.collector for entry in diagnosis.coverage]


def test_every_nvlink5_line_decodes_as_expected():
    lines = (SHARED_DATA / "nvlink5/lines.log").read_text().splitlines()
    rows = list(csv.DictReader((SHARED_DATA / "nvlink5/expected.csv").read_text().splitlines()))
    for line, row in zip(lines, rows, strict=True):
        (event,) = events_in(line)
        error = decode_nvlink5(int(event.fields["code"]), event.fields["detail"])
        reason = "" if error.down_reason is None else str(error.down_reason)
        decoded = [event.fields["code"], error.unit, error.action, reason, error.origin, error.cause, error.role]
        assert decoded == [
            row[name] for name in ("xid", "unit", "action", "down_reason_code", "origin", "cause", "role")
        ]


def test_real_accounting_records():
    diagnosis = diagnose_paths(SHARED_DATA / "slurm/sacct-states.txt", job="39125549")
    assert (diagnosis.cause, diagnosis.terminal_state) == ("scheduler.cancelled", "cancelled")


@pytest.mark.parametrize("form", ["pickle", "json"])
@pytest.mark.parametrize("run", ["gpu_error_1st", "gpu_error_2nd", "lock_gil_1st", "lock_gil_2nd"])
def test_flight_recorder_dumps_name_exactly_the_injected_ranks(run, form):
    folder = SHARED_DATA / "flight-recorder" / run
    injected = json.loads((folder / "injected.txt").read_text().splitlines()[0].partition(": ")[2])
    assert verdict(diagnose_paths(folder / form)) == ("app.hang", [], injected, [])
    # Whichever dump is lost, no other rank is named in its place.
    for lost in sorted((folder / form).iterdir()):
        named = diagnose_paths(*(path for path in (folder / form).iterdir() if path != lost)).responsible_ranks
        assert set() < set(named) <= set(injected)

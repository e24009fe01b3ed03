"""Bursts of Xids on a node, and NVLink faults across a rack."""

import pytest

from helpers.builders.scenarios import PEER, PHYSICAL, STALL, UNKNOWN, blames, run
from helpers.support import BAD_ADDRESS, drained, findings, link_event, progress, raised, verdict, xid


class TestBursts:
    @pytest.mark.parametrize(
        ("codes", "expected"),
        [
            ((31, 43, 109), ("app.cuda_error", [], [], [])),
            ((109,), blames("gpu.fault", "gpu-2")),
            ((13, 79), blames("gpu.off_bus", "gpu-2")),
            ((74, 79), blames("gpu.off_bus", "gpu-2")),
            ((8,), ("gpu.fault", ["gpu-2"], [], [])),
            ((45,), UNKNOWN),
            ((63,), UNKNOWN),
        ],
    )
    def test_the_leading_xid(self, codes, expected):
        assert (
            verdict(run(STALL, *((f"12:00:0{2 * index}", "gpu-2", xid(code)) for index, code in enumerate(codes))))
            == expected
        )

    def test_an_unlisted_xid_is_reported_and_not_presumed_hardware(self):
        diagnosis = run(STALL, ("12:00:00", "gpu-2", xid(201, "something new")))
        assert (verdict(diagnosis), findings(diagnosis)) == (UNKNOWN, ["gpu.unlisted_xid"])

    def test_a_needed_reset_is_drained_even_without_a_cause(self):
        diagnosis = run(
            STALL,
            ("12:00:00", "gpu-2", xid(154, "GPU recovery action changed from 0x0 (None) to 0x1 (GPU Reset Required)")),
        )
        assert (diagnosis.cause, drained(diagnosis)) == ("unknown", ["gpu-2"])

    def test_a_clean_up_line_stands_in_for_the_xid_that_it_names(self):
        assert run(STALL, ("12:00:00", "gpu-2", xid(45, "Ch 1 caused by previous Xid 79"))).cause == "gpu.off_bus"

    @pytest.mark.parametrize(("units", "cause"), [((3, 3, 3), "gpu.fault"), ((3, 4, 3), "app.cuda_error")])
    def test_bursts_that_keep_to_one_tpc(self, units, cause):
        lines = [
            (time, "gpu-2", xid(13, f"Graphics SM Warp Exception on (GPC 1, TPC {unit}, SM 0)"))
            for time, unit in zip(("02:00:00", "06:00:00", "12:00:00"), units, strict=True)
        ]
        assert run([progress(), raised(5, BAD_ADDRESS)], *lines).cause == cause


class TestNvlinkRack:
    @pytest.mark.parametrize("reason", [PEER, PHYSICAL])
    def test_one_link_down_on_every_tray_is_the_switch(self, reason):
        diagnosis = run(STALL, *(("12:00:00", f"gpu-{tray}", link_event(7, reason)) for tray in range(1, 5)))
        assert (verdict(diagnosis), diagnosis.origin.link, diagnosis.origin.node) == (
            ("nvlink.switch", [], [], []),
            7,
            None,
        )

    def test_unless_one_tray_has_a_fault_of_its_own(self):
        lines = [("12:00:00", f"gpu-{tray}", link_event(7, PEER)) for tray in (1, 2, 4)]
        assert verdict(run(STALL, *lines, ("12:00:02", "gpu-3", link_event(7, PHYSICAL)))) == blames(
            "nvlink.signal_integrity", "gpu-3"
        )

    def test_trays_that_only_lost_a_peer_are_not_blamed(self):
        assert verdict(run(STALL, *(("12:00:00", f"gpu-{tray}", link_event(tray, PEER)) for tray in (1, 2)))) == (
            "nvlink.link",
            [],
            [],
            [],
        )

    def test_a_fabric_fault_outranks_another_nodes_cuda_error(self):
        diagnosis = run([progress(), raised(13, BAD_ADDRESS)], ("12:00:00", "gpu-2", link_event(7, PHYSICAL)))
        assert (verdict(diagnosis), diagnosis.symptoms[1].rule) == (
            blames("nvlink.signal_integrity", "gpu-2"),
            "Gb200PriorityRootCause",
        )

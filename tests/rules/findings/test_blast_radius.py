"""What a diagnosis says of racks, given a synthetic topology in its folder."""

import json

import pytest

from helpers.support import OFF_THE_BUS, diagnose, findings, job, kernel, link_event, progress, timeouts, verdict, xid

RACKS = "BlockName=a Nodes=gpu-[1-8]\nBlockName=b Nodes=gpu-[9-16]\nBlockName=c Nodes=gpu-[17-24]\n"
ECHO = xid(145, "RLW_SRC_TRACK Nonfatal XC0 i0 Link 03 (0x00000007 0x00000008 0x00000000 0x00000000)")


def state(*states, suspects=""):
    domains = {"a": "gpu-[1-8]", "b": "gpu-[9-16]", "c": "gpu-[17-24]"}
    listed = [{"nodes": nodes, "state": word} for nodes, word in (("gpu-[1-24]", "idle"), *states)]
    return json.dumps(
        {"nvlink_domains": domains, "as_of": "2026-03-04T12:15:00Z", "states": listed, "suspects": suspects}
    )


def lost_gpu(topology, nodes="gpu-[1-4]", **more):
    files = {"job.toml": job(nodes=nodes), "slurm-77.out": [progress(), timeouts([8, 9])]}
    files["gpu-2/syslog"] = [kernel("12:00:00", "gpu-2", OFF_THE_BUS)]
    return diagnose(files | ({"racks.txt": topology} if topology else {}) | more)


def test_the_spare_is_idle_and_neither_the_jobs_own_nor_drained_suspect_or_faulty():
    faulty = {"gpu-7/syslog": [kernel("09:00:00", "gpu-7", OFF_THE_BUS)]}
    diagnosis = lost_gpu(state(("gpu-5", "drained"), suspects="gpu-6"), **faulty)
    (radius,), (found,) = diagnosis.racks.blast_radius, diagnosis.racks.replacements
    assert (radius.domain, radius.scope, radius.failed, len(radius.slice)) == ("a", "node", ("gpu-2",), 4)
    assert (found.outcome, found.spares) == ("spare", ("gpu-8",)) and "as of 2026-03-04 12:15 UTC" in found.summary


def test_with_no_spare_the_slice_moves_to_the_tightest_domain_that_holds_it():
    busy = state(("gpu-[5-7]", "allocated"), ("gpu-8", "down"), ("gpu-[17-20]", "allocated"))
    (found,) = lost_gpu(busy).racks.replacements
    assert (found.outcome, found.spares, found.move_to) == ("move", (), "c")
    assert "must move" in found.summary and "3 allocated, 1 down" in found.summary


@pytest.mark.parametrize(("nodes", "outcome"), [("gpu-[1-4]", "unknown"), ("gpu-[1-8]", "move")])
def test_without_states_no_node_is_called_idle(nodes, outcome):
    (found,) = lost_gpu(RACKS, nodes).racks.replacements
    assert (found.outcome, found.spares, found.as_of) == (outcome, (), None)


def test_two_lost_nodes_need_two_spares():
    second = {"gpu-3/syslog": [kernel("12:00:00", "gpu-3", OFF_THE_BUS)]}
    outcomes = [
        lost_gpu(state((busy, "allocated")), **second).racks.replacements[0] for busy in ("gpu-[5-6]", "gpu-[5-7]")
    ]
    assert [(each.outcome, each.spares) for each in outcomes] == [("spare", ("gpu-7", "gpu-8")), ("move", ())]


@pytest.mark.parametrize("topology", [RACKS, "BlockName=x Nodes=other-[1-4]\n", state()])
def test_a_topology_changes_neither_verdict_nor_confidence(topology):
    plain, placed = lost_gpu(None), lost_gpu(topology)
    assert (verdict(placed), placed.confidence, plain.racks) == (verdict(plain), plain.confidence, None)


def test_a_failed_switch_reaches_the_whole_domain():
    logs = {f"gpu-{n}/syslog": [kernel("12:00:00", f"gpu-{n}", link_event(8, 4))] for n in range(1, 5)}
    diagnosis = diagnose({"job.toml": job(), "state.json": state(), **logs})
    (radius,), (found,) = diagnosis.racks.blast_radius, diagnosis.racks.replacements
    assert (diagnosis.cause, radius.scope, radius.failed, len(radius.neighbours)) == ("nvlink.switch", "domain", (), 4)
    assert (found.outcome, found.spares) == ("move", ())


def test_a_programs_error_has_no_blast_radius():
    files = {"job.toml": job(), "state.json": state(), "slurm-77.out": ["ModuleNotFoundError: No module named 'x'"]}
    racks = diagnose(files).racks
    assert ([each.used for each in racks.domains], racks.blast_radius, racks.replacements) == ([4], (), ())


@pytest.mark.parametrize("topology", [RACKS, None])
def test_rack_mates_echoes_are_no_finding_against_them(topology):
    diagnosis = lost_gpu(topology, **{f"gpu-{n}/syslog": [kernel("12:00:01", f"gpu-{n}", ECHO)] for n in (1, 3)})
    assert (verdict(diagnosis)[1], findings(diagnosis)) == (["gpu-2"], [])
    assert not topology or diagnosis.racks.blast_radius[0].echoes == ("gpu-1", "gpu-3")


@pytest.mark.parametrize(("node", "time"), [("gpu-9", "12:00:01"), ("gpu-3", "11:58:00"), ("gpu-3", "12:06:00")])
def test_an_error_in_another_domain_or_at_another_time_is_no_echo(node, time):
    diagnosis = lost_gpu(RACKS, "gpu-[1-9]", **{f"{node}/syslog": [kernel(time, node, ECHO)]})
    assert "rack_echoes" not in diagnosis.rules_fired


NVL72 = "".join(f"BlockName=r{rack} Nodes=r{rack}-[01-18]\n" for rack in range(10))


@pytest.mark.parametrize(
    ("shares", "segment", "needed"),
    [
        ((16,), None, None),
        ((8, 8), None, 1),
        ((8, 8), 8, None),
        ((8, 4, 4), 8, 2),
        ((8, 8), 32, 1),
        ((18, 2), None, None),
        ((12, 12, 12), None, 2),
        ((16,) * 10, None, None),
        ((1, 1, 1), 1, None),
    ],
)
def test_a_job_in_more_domains_than_it_needed(shares, segment, needed):
    nodes = ",".join(f"r{rack}-[01-{count:02}]" for rack, count in enumerate(shares))
    log = [f"SLURM_JOB_SEGMENT_SIZE={segment}"] * bool(segment) + progress()
    diagnosis = diagnose({"job.toml": job("COMPLETED", nodes=nodes), "topology.conf": NVL72, "slurm-77.out": log})
    found = [each for each in diagnosis.findings if each.id == "perf.placement"]
    assert (diagnosis.cause, len(found)) == ("none", int(bool(needed)))
    for each in found:
        assert f"where {needed} would" in each.summary and "plan place" in each.fix and each.confirm and not each.nodes

"""Printouts as people save them, and whose they are. All output is synthetic."""

import gzip
import io
import random

import pytest

from gpu_attribution.engine.analysis import analyse
from gpu_attribution.engine.extract import printouts as picking
from gpu_attribution.engine.model.inputs import Observation, Scope, Tuning
from gpu_attribution.rules.findings.speed.equipment import collect_node_facts
from helpers.builders.printouts import (
    BRAKE,
    H100,
    findings_with_nodes,
    ibstat,
    labelled,
    nvlink,
    passed,
    perf_report,
    port,
    query,
    script_header,
    topology,
    turbostat,
)
from helpers.support import DAY, diagnose, findings, job, progress, raised, ruleset, timeouts, verdict

UP, LINKS = port(), [25] * 12
WELL = [*query({}, {}), *nvlink(LINKS, LINKS), *topology(), *ibstat(UP, UP, UP), *turbostat(deep=97)]
WELL += perf_report((3, "python", "clear_page"))
ILL = [
    *query({}, BRAKE),
    *nvlink([*LINKS[1:], None], LINKS),
    *topology(near=range(7)),
    *ibstat(UP, port(0), UP),
    *turbostat(),
    *perf_report((24, "CPU 0/KVM", "arm_smmu_cmdq_issue_cmdlist"), children=True),
]
IDS = ["gpu_throttled", "nvlink_degraded", "gpu_nic_distance", "ib_port_down", "smmu_command_queue", "cpu_idle_states"]
END = "### end of attribution capture"
TEXT = "\n".join(ILL) + "\n"


def everything_on(*nodes):
    return [(f"perf.{name}", list(nodes)) for name in IDS]


def analysed(lines, tuning=None):
    observation = Observation(source="log", stream=io.BytesIO("\n".join(lines).encode()))
    return analyse(Scope(), [observation], ruleset(), tuning=tuning)


SAVED = {
    "gpu-2.txt.gz": gzip.compress(TEXT.encode()),
    "gpu-2/windows.txt": TEXT.replace("\n", "\r\n"),
    "gpu-2/powershell.txt": TEXT.replace("\n", "\r\n").encode("utf-16"),
    "gpu-2/colours.txt": [f"\x1b[32m{line}\x1b[0m" for line in ILL],
    "gpu-2/pasted.txt": TEXT.expandtabs(),
    "gpu-2/padded.txt": [f"{line}  " for line in ILL],
    "gpu-2/returns.txt": TEXT.replace("\n", "\r"),
    "gpu-2/from-a-chat.txt": TEXT.replace(": ", ":\N{NO-BREAK SPACE}"),
    "gpu-2/indented.txt": [f"    {line}" for line in ILL],
    "nvidia-smi-gpu-2.txt": TEXT,
    "prompt.txt": ["[root@gpu-2 ~]# ./look", *ILL],
    "heading.txt": ["=== gpu-1 ===", *WELL, "=== gpu-2 ===", *ILL, "=== gpu-3 ===", *WELL],
    "dshbak.txt": ["-" * 15, "gpu-2", "-" * 15, *ILL, "-" * 15, "gpu-[1,3-4] (3)", "-" * 15, *WELL],
    "scripts.txt": [*script_header("gpu-2"), *ILL, END, *script_header("gpu-1"), *WELL],
}


@pytest.mark.parametrize("name", SAVED)
def test_several_printouts_in_a_file_of_any_form(name):
    assert findings_with_nodes(passed({name: SAVED[name]})) == everything_on("gpu-2")


@pytest.mark.parametrize(
    "label",
    ["{task}: ", " {task}: ", "gpu-{node}: ", "gpu-{node}.example.org: ", f"{DAY}T11:00:00.123Z gpu-{{node}}: "],
)
def test_the_lines_of_several_nodes_may_take_turns(label):
    outputs = {label.format(task=task, node=task + 1): ILL if task == 1 else WELL for task in range(4)}
    assert findings_with_nodes(passed({"all.txt": labelled(outputs)})) == everything_on("gpu-2")


@pytest.mark.parametrize(
    ("name", "lines"),
    [
        ("two-of-four-tasks.txt", labelled({"0: ": WELL, "1: ": ILL})),
        ("gpu-1/over-ssh.txt", ["ana@gpu-1:~$ ssh gpu-3 ./look", *ILL]),
        ("gpu-1/gathered.txt", ["-" * 15, "gpu-[3-4] (2)", "-" * 15, *ILL]),
        ("infiniband/ibstat-2.txt", ILL),
        ("hostnames.txt", ["gpu-3", "gpu-4", *ILL]),
        ("unlabelled.txt", [*script_header("gpu-2"), *script_header("gpu-1"), *query({}), END, *ILL, END]),
        ("from-a-pod.txt", ["root@trainer-x7k2p:/workspace# ./look", *ILL]),
    ],
)
def test_no_node_is_guessed(name, lines):
    assert findings_with_nodes(passed({name: lines})) == everything_on()


def test_mixed_lines_without_labels_make_no_finding():
    assert findings_with_nodes(passed({"all.txt": labelled({"": WELL, " ": WELL})})) == []


def test_a_file_with_much_other_text_keeps_the_node_of_its_path():
    assert findings_with_nodes(
        passed({"gpu-2/report.txt": [*["see the manual, or ask"] * 3000, *ILL]})
    ) == everything_on("gpu-2")


def test_a_folder_of_captures_is_no_node_even_without_an_allocation():
    files = {"captures-77/a.txt": ILL, "nvidia-smi/b.txt": WELL, "logs/c.txt": WELL}
    assert findings_with_nodes(diagnose(files)) == everything_on()


def test_another_jobs_node_is_out_of_scope():
    assert findings_with_nodes(passed({"gpu-9/smi.txt": query(BRAKE)})) == [("fault.out_of_scope", ["gpu-9"])]


def test_a_log_that_holds_printouts_is_still_a_log():
    outputs = labelled({f"{task}: ": ILL if task == 1 else WELL for task in range(4)})
    log = [*outputs[:90], progress()[0], *outputs[90:], progress(), raised(5, "KeyError: 'labels'")]
    diagnosis = diagnose({"job.toml": job(), "slurm-77.out": log})
    assert (verdict(diagnosis), findings_with_nodes(diagnosis)) == (
        ("app.exception", [], [5], []),
        everything_on("gpu-2"),
    )
    assert diagnosis.coverage[0].sources_read == 1


def test_so_is_one_that_says_little_else():
    diagnosis = diagnose({"slurm-77.out": [query(*[{}] * 8), ["loading the next shard of the data"] * 30]})
    assert (diagnosis.coverage[0].collector, diagnosis.coverage[0].sources_read) == ("job_logs", 1)


def test_a_file_of_printouts_is_no_job_log():
    read = {entry.collector: entry.sources_read for entry in diagnose({"a.txt": WELL}).coverage if entry.sources_read}
    assert read == dict.fromkeys(
        ["captures", "gpu_topology", "ibstat", "nvidia_smi", "nvlink_status", "perf_report", "turbostat"], 1
    )


@pytest.mark.parametrize("tuning", [Tuning(chunk_bytes=997), Tuning(chunk_bytes=20_000, storm_hits=2)])
def test_chunks_and_storms_change_nothing(tuning):
    filler = ["loading the next shard of the data"] * 2500
    lines = [*filler, *labelled({"0: ": ILL, "1: ": WELL * 20}), *filler, *timeouts(range(50)), *ILL, *filler]
    whole = analysed(lines).diagnosis
    assert (analysed(lines, tuning).diagnosis.to_json(), len(whole.findings)) == (whole.to_json(), len(IDS))


def test_reading_stops_at_a_limit_and_coverage_says_so(monkeypatch):
    monkeypatch.setattr(picking, "MAX_LINES", 500)
    diagnosis = analysed([*query(BRAKE), *WELL * 10, *ibstat(UP, port(0), UP)]).diagnosis
    assert findings(diagnosis) == ["perf.gpu_throttled"]
    assert "were read up to line 501" in diagnosis.coverage[-1].error


def test_damaged_printouts_of_a_healthy_node_break_nothing_and_blame_no_one():
    chance = random.Random(6)
    for _ in range(60):
        lines = [line[: chance.randrange(90)] if chance.random() < 0.1 else line for line in WELL + ILL[-80:]]
        lines = chance.sample(lines, len(lines) // 2) if chance.random() < 0.3 else lines[chance.randrange(60) :]
        assert verdict(analysed(lines).diagnosis)[1:] == ([], [], [])


def test_other_checks_are_told_what_each_node_has():
    on_host = script_header("gpu-1", "NCCL_TOPO_FILE=/etc/t.xml", "topology_file=readable", place="host")
    inside = script_header("gpu-1", "NCCL_DEBUG=INFO", "topology_file=unset")
    analysis = analysed([*on_host, *query({}), *nvlink(LINKS), *ibstat(UP, port(0)), END, *inside])
    [facts] = collect_node_facts(analysis.timeline)
    assert (facts.node, facts.gpu_model, facts.driver_version, facts.has_nvlink) == ("gpu-1", H100, "570.124.06", True)
    assert [(each.name, each.rate) for each in facts.rdma_ports] == [("mlx5_0:1", 400)]
    assert (facts.host.variables, facts.host.topology_file_readable) == ({"NCCL_TOPO_FILE": "/etc/t.xml"}, True)
    assert (facts.container.variables, facts.container.topology_file_readable) == ({"NCCL_DEBUG": "INFO"}, None)
    assert analysis.diagnosis.workload.gpu_model == H100

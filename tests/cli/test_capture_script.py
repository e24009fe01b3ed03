"""Runs the capture script on a fake node, whose tools print synthetic output."""

import re
import shutil
import subprocess
from datetime import datetime, timedelta

import pytest

from helpers.builders.hung_jobs import ALL_REDUCE, LOADER, behind, dump, ras
from helpers.builders.printouts import (
    BASIC_TOOLS,
    BRAKE,
    findings_with_nodes,
    ibstat,
    nvlink,
    perf_report,
    port,
    query,
    topology,
    turbostat,
)
from helpers.command import attribution
from helpers.support import diagnose, diagnose_paths, write

pytestmark = pytest.mark.slow

PORT = "sys/class/infiniband/mlx5_{}/ports/1/"


@pytest.fixture(scope="module")
def script(tmp_path_factory):
    code, text, _ = attribution("capture-script")
    assert code == 0
    return write(tmp_path_factory.mktemp("script"), {"capture.sh": text}) / "capture.sh"


class Node:
    def __init__(self, folder, script):
        self.folder, self.script = folder, script
        for name in ("bin", "root", "work", "scratch"):
            (folder / name).mkdir()
        for name in BASIC_TOOLS:
            (folder / "bin" / name).symlink_to(shutil.which(name))

    def tool(self, name, body="", **outputs):
        """It prints the output whose name is among its arguments."""
        write(self.folder / name, outputs)
        cases = "".join(f"*{word}*) cat {self.folder / name / word} ;;\n" for word in outputs)
        write(self.folder / "bin", {name: f'#!/bin/sh\n{body}\ncase "$*" in\n{cases}esac\n'})
        (self.folder / "bin" / name).chmod(0o755)

    def run(self, *arguments, **variables):
        settings = {"CAPTURE_PATH": "bin", "CAPTURE_ROOT": "root", "TMPDIR": "scratch"}
        settings = {name: str(self.folder / path) for name, path in settings.items()}
        settings |= {"SLURMD_NODENAME": "gpu-2", "SLURM_JOB_ID": "77", "CAPTURE_SECONDS": "1", **variables}
        command = ["/bin/sh", self.script, *arguments]
        result = subprocess.run(
            command, env=settings, cwd=self.folder / "work", capture_output=True, text=True, timeout=60
        )
        assert (result.returncode, list((self.folder / "scratch").iterdir())) == (0, [])
        return result


@pytest.fixture
def node(tmp_path, script):
    return Node(tmp_path, script)


def test_what_it_saves_gives_every_finding(node):
    root = write(node.folder / "root", {PORT.format(0) + "hw_counters/np_cnp_sent": "5\n"})
    write(root, {"proc/self/status": "Cpus_allowed_list:\t0-55\n"})
    node.tool("nvidia-smi", topo=topology(near=range(7)), nvlink=nvlink([25, None], [25, 25]), q=query(BRAKE))
    node.tool(
        "ibstat",
        f"echo 900000 >{root / PORT.format(0)}/hw_counters/np_cnp_sent; set -- all",
        all=ibstat(port(), port(), port(0)),
    )
    node.tool("turbostat", interval=turbostat())
    node.tool("perf", report=perf_report((24, "CPU 0/KVM", "arm_smmu_cmdq_issue_cmdlist")))
    node.tool(
        "ps", psr=["3 90.0 0::/system.slice/a.service telegraf", "4 99.0 0::/system.slice/slurmstepd.scope python"]
    )
    assert re.findall(r"not captured: (\S+)", node.run().stderr) == ["py-spy", "ncclras"]
    diagnosis = diagnose_paths(node.folder / "work" / "captures-77")
    names = "gpu_throttled nvlink_degraded gpu_nic_distance ib_port_down fabric_congestion smmu_command_queue cpu_idle_states"
    assert findings_with_nodes(diagnosis) == [(f"perf.{name}", ["gpu-2"]) for name in names.split()]
    assert "host services (telegraf) take 0.9" in diagnosis.findings[-1].summary


def test_a_slow_first_reading_of_the_counters_does_not_shorten_the_sample(node):
    write(node.folder / "root", {PORT.format(0) + "hw_counters/np_cnp_sent": "5\n"})
    node.tool("ethtool", "[ -e read-once ] || sleep 2; : >read-once")
    saved = node.run("-", CAPTURE_SECONDS="2").stdout
    first, second = map(datetime.fromisoformat, re.findall(r"### port counters\ndate (.+)", saved))
    assert second - first >= timedelta(seconds=2)


def test_with_no_tools_it_says_what_is_missing(node):
    errors = node.run("out").stderr
    assert all(f"not captured: {tool}" in errors for tool in ("nvidia-smi -q", "ibstat", "turbostat", "perf", "port"))
    diagnosis = diagnose_paths(node.folder / "work" / "out")
    assert (diagnosis.findings, diagnosis.symptoms) == ((), ())
    assert [entry.collector for entry in diagnosis.coverage if entry.sources_read] == ["captures", "capture_script"]


def test_without_ibstat_it_reads_the_ports_from_sysfs(node):
    for index, state in enumerate(["4: ACTIVE", "1: DOWN", "4: ACTIVE"]):
        values = {"state": state, "phys_state": "2: Polling", "rate": "400 Gb/sec (4X NDR)", "link_layer": "InfiniBand"}
        write(node.folder / "root", {PORT.format(index) + name: value for name, value in values.items()})
    [finding] = diagnose({"out.txt": node.run("-").stdout}).findings
    assert "On gpu-2, mlx5_1:1 is Down (Polling), while sibling ports are active at 400" in finding.summary


def test_a_tool_that_hangs_or_fails_is_left_behind(node):
    node.tool("nvidia-smi", "exec sleep 50")
    node.tool("turbostat", "echo 'turbostat: no /dev/cpu/0/msr' >&2; exit 1")
    saved = node.run("-", CAPTURE_TIMEOUT="1").stdout
    assert "nvidia-smi -q (no answer in 1 s)" in saved
    assert "(exit 1: turbostat: no /dev/cpu/0/msr)" in saved
    assert saved.endswith("### end of attribution capture\n")


def test_of_the_environment_it_keeps_only_nccls_settings(node):
    secrets = {"HF_TOKEN": "s3cret", "NCCL_PLUGIN_TOKEN": "s3cret", "OTHER": "x\nNCCL_X=s3cret", "NCCL_Y": "u:s3cret@h"}
    saved = node.run("-", **secrets, NCCL_TOPO_FILE="/absent.xml", ENROOT_PID="7").stdout
    assert "s3cret" not in saved
    assert "place=container\nNCCL_TOPO_FILE=/absent.xml\ntopology_file=unreadable\n" in saved


def test_where_it_cannot_write_it_prints(node):
    write(node.folder / "work", {"taken": ""})
    assert node.run("taken/folder").stdout.startswith("### attribution capture\nnode=gpu-2\n")


@pytest.mark.skipif(not shutil.which("shellcheck"), reason="shellcheck is not installed")
def test_it_is_posix_sh(script):
    assert subprocess.run(["shellcheck", "--shell=sh", script], capture_output=True, text=True).stdout == ""


def python_process(node, pid, parent=400, program="/usr/bin/python3.11", uid=1000, **variables):
    files = {
        "maps": f"00400000-0041f000 r--p 00000000 08:01 12 {program}\n",
        "status": f"Name:\tpt_main_thread\nPPid:\t{parent}\nUid:\t{uid}\t{uid}\n",
        "environ": "".join(f"{name}={value}\0" for name, value in variables.items()),
    }
    write(
        node.folder / "root" / "proc",
        {f"{pid}/{name}": text for name, text in files.items()} | {"self/status": "Uid:\t1000\n"},
    )


def dumped(saved):
    return re.findall(r"### py-spy dump: pid (\d+), parent 400, rank (\d+)", saved)


def test_it_dumps_only_the_jobs_ranks_twice_and_saves_nothing_else_of_them(node):
    task = {"SLURM_JOB_ID": 77, "SLURM_PROCID": 1, "HF_TOKEN": "s3cret", "NOTE": "s3cret\nRANK=9"}
    python_process(node, 400, 1, **task, RANK=1)
    python_process(node, 501, **task, RANK=4, LOCAL_RANK=0)
    python_process(node, 502, **task, RANK=5, LOCAL_RANK=1)
    python_process(node, 503, program="/usr/bin/sleep", **task, RANK=5, LOCAL_RANK=1)
    python_process(node, 600, SLURM_JOB_ID=78, RANK=0, LOCAL_RANK=0)
    outputs = {"501": dump(ALL_REDUCE, 501), "502": ["Process 502: python --key s3cret", *dump(LOADER, 502)[1:]]}
    node.tool("py-spy", **outputs)
    saved = node.run("-").stdout
    assert dumped(saved) == [("501", "4"), ("502", "5")] * 2
    assert "s3cret" not in saved
    diagnosis = diagnose({"out.txt": saved})
    assert (diagnosis.cause, diagnosis.origin.rank, diagnosis.origin.node) == ("app.hang", 5, "gpu-2")


def test_outside_a_slurm_job_it_dumps_the_users_own_ranks_unless_they_are_of_several_jobs(node):
    python_process(node, 501, OMPI_COMM_WORLD_RANK=3)
    python_process(node, 502, uid=1001, OMPI_COMM_WORLD_RANK=4)
    node.tool("py-spy", dump=dump(ALL_REDUCE))
    assert dumped(node.run("-", SLURM_JOB_ID="").stdout) == [("501", "3")] * 2
    python_process(node, 503, SLURM_JOB_ID=78, SLURM_PROCID=0)
    saved = node.run("-", SLURM_JOB_ID="").stdout
    assert (dumped(saved), "several jobs run here; set SLURM_JOB_ID" in saved) == ([], True)


def test_it_says_why_py_spy_failed(node):
    python_process(node, 501, SLURM_JOB_ID=77, SLURM_PROCID=3)
    node.tool("py-spy", "echo 'Permission Denied: Try running again with elevated permissions' >&2; exit 1")
    assert "not captured: py-spy of rank 3 (exit 1: Permission Denied" in node.run("-").stdout


def test_only_the_first_two_nodes_ask_for_the_ras_report(node):
    node.tool("ncclras", 'echo "$*" >>asked', v=ras(warnings=behind(6)))
    node.tool("hostname", I="10.0.0.2 \n")
    assert "### ncclras" not in node.run("-", SLURM_NODEID="2").stdout
    diagnosis = diagnose({"out.txt": node.run("-", SLURM_NODEID="1", NCCL_RAS_ADDR="[::1]:5").stdout})
    assert (node.folder / "work" / "asked").read_text() == "-v -h ::1 -p 5\n" * 2
    assert (diagnosis.cause, diagnosis.origin.rank, diagnosis.origin.node) == ("app.hang", 6, "gpu-2")

"""The actions of a diagnosis: their order, their commands and their bound. The logs are synthetic."""

import shlex
import subprocess

import pytest

from gpu_attribution.engine import Workload
from gpu_attribution.engine.model.diagnosis import Action
from gpu_attribution.rules.advice import commands as advice
from helpers.builders.scenarios import ECC, PHYSICAL, STALL, run
from helpers.support import LINK_DOWN, OFF_THE_BUS, diagnose, drained, job, link_event, raised, verdict, xid

TESTED = ["run_diagnostics", "test_links", "return_node"]
NEEDS_A_REBOOT = xid(154, "GPU recovery action changed from 0x0 (None) to 0x2 (Node Reboot Required)")
NEEDS_A_RESET = xid(154, "GPU recovery action changed from 0x0 (None) to 0x1 (GPU Reset Required)")


def on_gpu_2(*lines, **described):
    return run(STALL, *(("12:00:00", "gpu-2", line) for line in lines), **described)


def commands(diagnosis, node="gpu-2"):
    return {action.kind: action.command for action in diagnosis.actions if action.node == node}


@pytest.mark.parametrize(
    ("lines", "steps"),
    [
        ([ECC], ["save_bug_report", "reset_gpu"]),
        ([xid(119, "Timeout after 6s of waiting for RPC response from GPU0 GSP!")], ["save_bug_report", "reset_gpu"]),
        ([NEEDS_A_RESET], ["save_bug_report", "reset_gpu"]),
        ([ECC, NEEDS_A_REBOOT], ["save_bug_report", "reboot_node"]),
        ([OFF_THE_BUS], ["save_bug_report", "reboot_node"]),
        ([link_event(8, PHYSICAL), NEEDS_A_RESET], ["save_bug_report", "inspect_hardware"]),
        ([LINK_DOWN], ["save_logs", "inspect_hardware"]),
    ],
)
def test_evidence_is_saved_before_the_remedy_and_tests_come_before_the_return(lines, steps):
    assert list(commands(on_gpu_2(*lines))) == ["drain_node", *steps, *TESTED]


def test_a_reset_names_its_gpu_unless_several_failed_and_waits_for_the_drain():
    guard = "sinfo -hN -n gpu-2 -o %T | grep -qE '^(drained|down)' && ssh -- gpu-2 sudo nvidia-smi --gpu-reset"
    assert commands(on_gpu_2(ECC))["reset_gpu"] == f"{guard} -i 0000:3b:00.0"
    assert commands(on_gpu_2(ECC, ECC.replace("3b", "5e")))["reset_gpu"] == guard


def test_a_lost_node_gets_no_reset_and_one_that_was_set_down_no_repair():
    def lost(reason):
        events = f"NodeName|TimeStart|TimeEnd|State|Reason\ngpu-2|2026-03-04T12:10:59|Unknown|DOWN|{reason}\n"
        files = {"job.toml": job("NODE_FAIL"), "slurm-77.out": ["srun: error: Node failure on gpu-2"], "events": events}
        return diagnose(files)

    assert list(commands(lost("Not responding"))) == ["drain_node", "save_logs", *TESTED]
    upgraded = lost("firmware upgrade")
    assert list(commands(upgraded)) == ["drain_node", "collect_evidence"]
    assert "(firmware upgrade), and may be healthy" in upgraded.actions[-1].reason


def test_a_program_s_fault_gets_no_steps_and_an_unnamed_node_no_commands():
    assert [action.kind for action in run(raised(1, "KeyError: 1")).actions] == ["fix_job"]
    unnamed = commands(diagnose({"dmesg": [f"[  12.000000] {ECC}"]}), None)
    assert "reset_gpu" in unnamed and not any(unnamed.values())


@pytest.mark.parametrize(
    ("failed", "limit", "escalates"), [(8, None, False), (9, None, True), (3, 2, True), (9, 9, False)]
)
def test_above_the_limit_the_nodes_stay_named_and_none_is_drained(failed, limit, escalates):
    nodes = [f"gpu-{number}" for number in range(1, failed + 1)]
    more = "" if limit is None else f"max_drain_nodes = {limit}"
    found = run([], *(("12:10:50", node, OFF_THE_BUS) for node in nodes), nodes="gpu-[1-12]", more=more)
    assert verdict(found) == ("gpu.off_bus", nodes, [], [] if escalates else nodes)
    assert [action.node for action in found.actions if action.kind == "escalate"] == nodes * escalates
    assert found.restart == "other_nodes"
    assert ("reboot_node" in commands(found)) != escalates


def test_every_slurm_command_goes_to_the_job_s_cluster():
    found = on_gpu_2(ECC, more='cluster = "east"')
    calls = [part for command in commands(found).values() for part in command.replace("&&", "|").split(" | ")]
    slurms = [call.strip() for call in calls if call.strip().startswith(("scontrol", "sinfo"))]
    assert drained(found) == ["gpu-2"] and len(slurms) == 5 and all(call.endswith(" -M east") for call in slurms)


@pytest.mark.parametrize(
    ("shown", "updates"),
    [
        ("NodeName=n State=IDLE\n\n", True),
        ("NodeName=n\n   Reason=fan [root@now]\n   Comment=a\nb\n\n", False),
        ("", False),
    ],
)
def test_a_shell_drains_only_a_node_that_was_read_and_has_no_reason(shown, updates):
    reason = "it's $(odd); `text`"
    scontrol = (
        f'scontrol() {{ if [ "$1" = show ]; then printf %s {shlex.quote(shown)}; else printf "%s\\n" "$@"; fi; }}'
    )
    done = subprocess.run(
        ["sh", "-c", f"{scontrol}; {advice.drain('n', reason, Workload())}"], capture_output=True, text=True
    )
    assert done.stdout.splitlines() == ["update", "NodeName=n", "State=DRAIN", f"Reason={reason}"] * updates


def test_the_command_of_an_earlier_release_is_made_safe():
    old = "scontrol update NodeName=n State=DRAIN Reason='Xid 79, job 7'"
    action = Action(kind="drain_node", node="n", reason="", confidence="high", command=old)
    assert advice.safe_command(action, Workload()) == f"scontrol show node n | grep -qzv Reason= && {old}"

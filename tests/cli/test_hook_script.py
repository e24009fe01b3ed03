"""The script that `hook-script` prints, with a fake squeue and command, and edge cases of the hook."""

import fcntl
import json
import os
import re
import subprocess
from datetime import UTC, datetime
from functools import partial
from pathlib import Path

import httpx
import pytest

from gpu_attribution.blueprint.core.backend import HttpBackend
from gpu_attribution.blueprint.core.connectors import BackendError
from gpu_attribution.blueprint.runtime.requeue.controller import JobControl
from gpu_attribution.blueprint.runtime.requeue.decision import AttemptFailure
from gpu_attribution.blueprint.runtime.requeue.hook import Journal, JournalEntry, ask_service
from gpu_attribution.engine import Workload
from gpu_attribution.engine.errors import InputError, WrongCall
from helpers.command import PROGRAM
from helpers.support import diagnose_paths

ROOT = Path(__file__).parents[2]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    made = tmp_path_factory.mktemp("it's $(odd)")
    for name, body in {"squeue": 'printf "$FACTS\\n"', "attribution": 'echo "ran $3"; exit 1'}.items():
        (made / name).write_text(f"#!/bin/sh\n{body}\n")
        (made / name).chmod(0o755)
    flags = ["--folder", made, "--log", made / "log", "--parallel", "1", "--deadline", "2s"]
    script = subprocess.check_output([PROGRAM, "hook-script", *flags], env={"PATH": str(made)}, text=True)
    assert f"\nATTRIBUTION={PROGRAM}\n" in script
    (made / "hook").write_text(script.replace(PROGRAM, "attribution"))
    return made


def reported(folder, facts, code="0", **more):
    (folder / "log").write_text("")
    environment = {"SLURM_JOB_ID": "12", "SLURM_JOB_EXIT_CODE": code, "FACTS": facts, **more}
    subprocess.run(["/bin/sh", folder / "hook"], env=environment, check=True)
    return re.sub(r"(?m)^\S+ ", "", (folder / "log").read_text())


@pytest.mark.parametrize(("facts", "code"), [("1|0|None", "0"), ("1|0|None\n1|0|None", "0"), ("0|0|None", "256")])
def test_a_success_or_an_interactive_job_starts_no_python(folder, facts, code):
    assert reported(folder, facts, code) == ""


@pytest.mark.parametrize(
    ("facts", "code"), [("1|0|None", "256"), ("1|10|None", "0"), ("1|0|TimeLimit", "0"), ("", "0")]
)
def test_anything_else_is_handled(folder, facts, code):
    assert reported(folder, facts, code) == "job 12: ran 12\n"


def test_an_arrays_task_is_named_and_a_component_is_left_to_its_leader(folder):
    assert reported(folder, "", SLURM_ARRAY_JOB_ID="12", SLURM_ARRAY_TASK_ID="0") == "job 12_0: ran 12_0\n"
    assert reported(folder, "", SLURM_HET_JOB_OFFSET="1") == ""


def test_the_deadline_holds_while_it_waits_its_turn(folder):
    with (folder / "slot-0").open("a") as slot:
        fcntl.flock(slot, fcntl.LOCK_EX)
        assert "the deadline passed while other jobs were handled" in reported(folder, "")


def test_the_script_under_deploy_can_be_run():
    assert os.access(ROOT / "deploy/slurm/attribution-hook", os.X_OK)


def test_the_journal_ignores_an_earlier_job_with_the_same_id_and_names_its_damage(tmp_path):
    old, new = (
        JournalEntry(datetime(year, 1, 1, tzinfo=UTC), AttemptFailure(cause="host.down")) for year in (2025, 2026)
    )
    journal = Journal(tmp_path, "lab", "12")
    journal.write([old, new])
    journal.forget_old_jobs()
    assert journal.read([new.start]) == [new]
    (path := tmp_path / "jobs/lab-12.json").write_text("[{")
    with pytest.raises(InputError, match=r"lab-12\.json is damaged"):
        journal.read([new.start])
    os.utime(path, (0, 0))
    journal.forget_old_jobs()
    assert journal.read([new.start]) == []


class Answers:
    def __init__(self, *outputs):
        self.outputs = list(outputs)

    def run(self, *command):
        return self.outputs.pop(0)


def test_a_whole_array_is_never_taken_for_one_job():
    with pytest.raises(WrongCall, match="an array's task"):
        JobControl(Answers("12_1|FAILED|1767614400|n1|batch|1|||(null)|(null)\n")).read("12")


def test_eligible_nodes_are_in_its_partition_and_reservation_and_have_its_features():
    nodes = "n1|batch|h100,ib\nn2|batch|h100\nn3|batch|a100\nn4|debug|h100\nn5|batch|h100\n"
    reservation = "ReservationName=team\n   Nodes=n[1-4] NodeCnt=4\n"
    queue = JobControl(
        Answers("12|FAILED|1767614400|n1|batch|1|||team|h100|b200\n", "12|1|1|0|(null)\x1f\n", nodes, reservation)
    )
    assert queue.with_eligible_nodes(queue.read("12"), ["n1"]).components[0].eligible == {"n1", "n2"}


PENDING = (202, {"id": "a", "state": "pending"})


def diagnose_at_service(monkeypatch, *answers):
    responses = (httpx.Response(status, json=body) for status, body in answers)
    transport = httpx.MockTransport(lambda request: next(responses))
    monkeypatch.setattr(httpx, "Client", partial(httpx.Client, transport=transport))
    return ask_service(HttpBackend(url="http://service.invalid"), Workload(id="12"))


def test_a_slow_service_is_followed(monkeypatch):
    diagnosis = diagnose_paths(ROOT / "examples/nvlink-signal-integrity")
    done = {"id": "a", "state": "done", "diagnosis": {"id": "3", **json.loads(diagnosis.to_json())}}
    assert diagnose_at_service(monkeypatch, PENDING, (200, done)) == diagnosis


@pytest.mark.parametrize(
    ("answers", "problem"),
    [
        ([(401, {"detail": "no token"})], "401.*no token"),
        ([(200, {"hello": 1})], "not understood"),
        ([PENDING, (200, {"state": "failed", "error": {"status": 503, "detail": "sacct failed"}})], "sacct failed"),
        ([PENDING, (200, {"state": "failed", "error": {"detail": "sacct failed"}})], "not understood.*status"),
        ([PENDING, (200, {"state": "failed", "error": None})], "not understood"),
        ([(403, {"message": "blocked by the proxy"})], "403.*blocked by the proxy"),
    ],
)
def test_a_services_refusal_is_named(monkeypatch, answers, problem):
    with pytest.raises(BackendError, match=problem):
        diagnose_at_service(monkeypatch, *answers)


@pytest.mark.parametrize(
    ("status", "body", "transient"),
    [
        (502, "Bad Gateway", True),
        (503, {"detail": "store down"}, True),
        (403, {"detail": "no"}, False),
        (200, "", False),
    ],
)
def test_only_a_busy_or_absent_service_is_asked_again(monkeypatch, status, body, transient):
    with pytest.raises(BackendError) as raised:
        diagnose_at_service(monkeypatch, (status, body))
    assert raised.value.transient == transient

"""Dumps and running jobs, through the service. The dumps are synthetic."""

import json
import os
import pwd
import time
from types import SimpleNamespace

import pytest

from helpers.builders.dump_jobs import NOON, data_parallel
from helpers.sites import Site, errors
from helpers.support import diagnose_paths, timeouts, verdict, write

HANG = ("app.hang", [], [6], [])
END = int(NOON) + 660
DUMP_SIGNAL = "[rank0]:[E304 12:10:00.1 ProcessGroupNCCL.cpp:1743] [PG ID 0 PG GUID 0(default_pg) Rank 0] Received a dump signal due to a collective timeout"


def leave_dumps(folder, name="rank_{}", modified=END - 30):
    for rank, data in enumerate(data_parallel(cpu_stops={6: 11}).run().files().values()):
        write(folder, {name.format(rank): data})
        os.utime(folder / name.format(rank), (modified, modified))


@pytest.fixture
def hung(site, slurm):
    slurm.add("77", start=END - 7200, end=END, log=timeouts([0]))
    leave_dumps(slurm.work / "traces-77")
    return site


def test_dumps_are_found_where_the_configuration_says(hung, slurm):
    (slurm.work / "traces-77").rename(slurm.work / "train")
    assert hung.diagnose("77").cause == "unknown"
    hung.configure(files={"artifacts": ["{work_dir}/{name}/rank_{rank}"]})
    assert verdict(hung.diagnose("77", refresh=True)) == HANG


def test_a_jobs_dumps_are_found_by_its_id_and_shown_on_its_page(hung):
    with hung.client() as client:
        answer = client.post("/v1/diagnoses", json={"job_id": "77"}).json()
        assert (answer["cause"], answer["responsible_ranks"], answer["origin"]["node"]) == ("app.hang", [6], "gpu-1")
        assert "never entered all_reduce 12" in client.get(f"/diagnoses/{answer['id']}").text
    assert "16 Flight Recorder dumps" in " ".join(hung.run("diagnose", "--job", "77")[1].split())


@pytest.mark.slow
def test_a_bundle_and_a_remote_engine_give_the_same_verdict(hung, tmp_path):
    assert hung.run("bundle", "--job", "77", tmp_path / "case")[0] == 0
    assert verdict(diagnose_paths(tmp_path / "case" / "input")) == HANG
    with Site(tmp_path / "remote").serving() as remote:
        diagnosis = hung.configure(engine={"url": str(remote.base_url)}).diagnose("77")
    assert (verdict(diagnosis), errors(diagnosis)) == (HANG, "")


def test_dumps_that_a_later_run_overwrote_are_kept(hung, slurm):
    assert verdict(hung.diagnose("77")) == HANG
    leave_dumps(slurm.work / "traces-77", modified=END + 3600)
    assert [verdict(hung.diagnose("77", refresh=True)) for _ in range(2)] == [HANG, HANG]


@pytest.mark.parametrize("modified", [END - 86400, END + 3600])
def test_dumps_that_were_written_at_another_time_are_not_read(hung, slurm, modified):
    leave_dumps(slurm.work / "traces-77", modified=modified)
    assert hung.diagnose("77").cause == "unknown"


@pytest.mark.parametrize(("line", "cause"), [(DUMP_SIGNAL, "app.hang"), ("", "unknown")])
def test_pytorchs_default_place_is_read_if_the_log_tells_of_a_dump(site, slurm, tmp_path, monkeypatch, line, cause):
    slurm.add("77", start=END - 7200, end=END, log=[*timeouts([0]), line])
    leave_dumps(tmp_path / "home/.cache/torch", "comm_lib_trace_rank_{}")
    monkeypatch.setattr(pwd, "getpwuid", lambda uid: SimpleNamespace(pw_dir=str(tmp_path / "home")))
    assert site.diagnose("77").cause == cause


def test_dumps_are_uploaded_as_parts_of_any_name(site):
    dumps = data_parallel(cpu_stops={6: 11}).run().files().values()
    observations = [{"source": f"dump-{chr(97 + rank)}", "kind": "artifact", "rank": rank} for rank in range(16)]
    parts = [
        ("manifest", (None, json.dumps({"observations": observations}))),
        *(("stream", (None, each)) for each in dumps),
    ]
    with site.client() as client:
        assert client.post("/v1/attributions", files=parts).json()["responsible_ranks"] == [6]


@pytest.mark.parametrize("dated", [True, False])
@pytest.mark.parametrize(("silent_for", "stalled"), [(3600, True), (20, False)])
def test_a_running_job_says_since_when_it_has_made_no_progress(site, slurm, dated, silent_for, stalled):
    last = int(time.time()) - silent_for
    stamps = (
        time.strftime("%Y-%m-%d %H:%M:%S ", time.gmtime(second)) * dated for second in range(last - 600, last + 1, 10)
    )
    slurm.add("78", "RUNNING", start=last - 700)
    slurm.write("slurm-78.out", [f"{stamp}step {step} loss 2.5" for step, stamp in enumerate(stamps)], modified=last)
    diagnosis = site.diagnose("78")
    assert (diagnosis.terminal_state, diagnosis.stalled_since and diagnosis.stalled_since.timestamp()) == (
        "running",
        last if stalled else None,
    )

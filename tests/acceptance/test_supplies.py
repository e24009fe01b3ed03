"""Files that a job's owner supplies. The jobs and logs are synthetic."""

import errno
import gzip
import json
from datetime import UTC, datetime, timedelta

import pytest

from gpu_attribution.blueprint.core.file_access import FileAccess
from gpu_attribution.blueprint.core.records import key_of
from gpu_attribution.blueprint.diagnosis.lookup import Lookup
from gpu_attribution.blueprint.evidence import supplies
from gpu_attribution.blueprint.evidence.evidence_set import EvidenceItem
from gpu_attribution.blueprint.evidence.manifest import Header
from gpu_attribution.blueprint.evidence.spool import InMemory
from gpu_attribution.blueprint.store.fleet_tables import device_events, failures
from gpu_attribution.blueprint.store.tables import AT_FAULT, attempt_nodes, retries
from helpers.sites import NO_MODULE, OUT_OF_MEMORY, errors
from helpers.support import CASES, read
from helpers.users import bearer, token_for

END = datetime.now(UTC).replace(microsecond=0) - timedelta(minutes=10)
XID_79 = "NVRM: Xid (PCI:0000:3b:00): 79, pid=1, name=python, GPU has fallen off the bus."


def dated(seconds, text):
    return f"{(END + timedelta(seconds=seconds)).isoformat()} {text}\n"


def supply(site, files, job="1", replace=False, **header):
    service = site.service()
    contents = {name: text.encode() if isinstance(text, str) else text for name, text in files.items()}
    items = [EvidenceItem(Header(source=name, **header), InMemory(content)) for name, content in contents.items()]
    return service.diagnose_with_uploads(service.pipeline.find(Lookup(job_id=job)), items, replace=replace).record


def rows(site, query):
    with site.database.reading() as connection:
        return connection.execute(query).all()


def with_syslog(site, text):
    (site.folder / "syslog").write_text(text)
    site.configure(files={"node_logs": [f"{site.folder}/syslog"]})


def findings(record):
    return {each.id: each for each in record.diagnosis.findings}


def test_a_private_log_is_no_failure_and_its_coverage_says_what_to_run(site, slurm, monkeypatch):
    def denied(self, path):
        raise PermissionError(errno.EACCES, "Permission denied")

    monkeypatch.setattr(FileAccess, "open", denied)
    slurm.add("1", log=[OUT_OF_MEMORY])
    site.sweep()
    (record,) = site.stored()
    assert record.provisional is None and not rows(site, retries.select())
    assert "attribution diagnose --job 1 --server URL" in errors(record.diagnosis)
    joined = supply(site, {"slurm-1.out": OUT_OF_MEMORY})
    assert (joined.diagnosis.cause, joined.supersedes, errors(joined.diagnosis)) == ("app.gpu_oom", record.id, "")


@pytest.mark.parametrize(
    ("name", "text", "header"),
    [
        ("train.log", XID_79, {"node": "gpu-2"}),
        ("gpu-2/syslog", dated(-5, f"gpu-2 kernel: {XID_79}"), {"collector": "node_files"}),
        ("train.log", "srun: error: Node failure on gpu-2", {}),
        ("train.log", "RuntimeError: CUDA error: uncorrectable ECC error encountered", {"node": "gpu-2"}),
        ("sacct", "JobID|State|ExitCode|NodeList\n1|NODE_FAIL|0:0|gpu-2\n", {"kind": "fact"}),
        ("job.toml", 'state = "NODE_FAIL"\nnodes = ["gpu-2"]\nuser = "bo"', {}),
        ("train.log", "Fatal Python error: Segmentation fault", {"node": "gpu-2"}),
    ],
)
def test_no_supplied_file_counts_against_a_node(site, slurm, name, text, header):
    slurm.add("1", end=END)
    for record in (supply(site, {name: text}, **header), site.answer("1", refresh=True).record):
        diagnosis = record.diagnosis
        assert diagnosis.sub_domain in ("unattributed", "application") and not diagnosis.responsible_nodes
        assert not [each for each in diagnosis.actions if each.kind == "drain_node"]
        assert (diagnosis.workload.user, diagnosis.workload.state) == ("u1", "FAILED")
    assert not rows(site, attempt_nodes.select().where(AT_FAULT)) and not rows(site, device_events.select())
    assert [(row.blamed, row.origins) for row in rows(site, failures.select())] in ([], [("", "")])


def test_an_accusation_is_a_finding_and_leaves_the_real_fault_standing(site, slurm):
    slurm.add("1", end=END)
    with_syslog(site, dated(-5, f"gpu-1 kernel: {XID_79}"))
    record = supply(site, {"syslog": dated(-90, f"gpu-2 kernel: {XID_79}")})
    assert record.diagnosis.responsible_nodes == ("gpu-1",)
    assert "gpu-2" in findings(record)["supplied.unconfirmed"].summary
    assert findings(record)["supplied.unconfirmed"].evidence[0].source == "supplied:syslog"


def test_a_verdict_that_a_supplied_log_changes_leaves_a_trace(site, slurm):
    slurm.add("1", end=END)
    with_syslog(site, dated(-200, "gpu-1 kernel: NVRM: Xid (PCI:0000:3b:00): 48, pid=1, name=python, DBE"))
    before = site.answer("1").record
    steps = "".join(dated(-190 + 10 * step, f"step {step} loss 1.0") for step in range(18))
    after = supply(site, {"train.log": steps + dated(-2, NO_MODULE)})
    assert (before.diagnosis.responsible_nodes, after.diagnosis.cause) == (("gpu-1",), "app.environment")
    assert findings(after)["supplied.changed_verdict"].nodes == ("gpu-1",) and after.supersedes == before.id
    assert after.diagnosis.device_events == before.diagnosis.device_events != ()


@pytest.mark.parametrize("state", ["FAILED", "COMPLETED"])
def test_a_sweep_and_a_refresh_keep_what_was_supplied(any_site, slurm, state):
    site = any_site.configure(settle="1h")
    slurm.add("1", state)
    first = supply(site, {"a.log": f"token=hunter2hunter2\n{OUT_OF_MEMORY}\n"})
    supply(site, {"b.log": "starting\n"})
    service = site.configure(settle="0s").service()
    swept = service.diagnose_swept(service.pipeline.find(Lookup(job_id="1")), service.pipeline.collectors).record
    assert first.provisional and not swept.provisional
    for diagnosis in (swept.diagnosis, site.diagnose("1", refresh=True)):
        assert diagnosis.cause == first.diagnosis.cause
        assert next(each.sources_read for each in diagnosis.coverage if each.collector == "supplied") == 2
    kept = supplies.from_stored(service.diagnoses.stored_evidence(key_of(first.diagnosis.workload)))
    assert b"hunter2" not in b"".join(item.open().read(999) for item in kept.items)
    supply(site, {}, replace=True)
    assert "supplied" not in {each.collector for each in site.diagnose("1", refresh=True).coverage}


def test_of_a_large_log_the_quoted_lines_are_kept(site, slurm, monkeypatch):
    monkeypatch.setattr(supplies, "_MAX_WHOLE_LOG_BYTES", 2**20)
    slurm.add("1")
    filler = "loading a shard of the data\n" * 40_000
    supply(site, {"a.log.gz": gzip.compress(f"{filler}{OUT_OF_MEMORY}\n{filler}".encode())})
    again = site.diagnose("1", refresh=True)
    assert (again.cause, again.symptoms[0].evidence[0].line) == ("app.gpu_oom", 40_001)


def test_a_damaged_upload_is_not_retried(site, slurm):
    slurm.add("1")
    record = supply(site, {"a.log.gz": gzip.compress(f"{OUT_OF_MEMORY}\n".encode() * 99)[:-12]})
    assert "cut short" in errors(record.diagnosis) and record.provisional is None


def test_an_upload_cannot_describe_the_job(site, slurm):
    slurm.add("1")
    with site.configure(server={"operators": ["olga"]}).client(headers=bearer(token_for(site, "u1"))) as client:
        body = {"workload": {"state": "NODE_FAIL"}, "observations": [{"source": "a", "text": "b"}]}
        assert client.post("/v1/supplies?job_id=1", json=body).status_code == 422


@pytest.mark.slow
def test_the_command_sends_files_and_dumps_and_links_to_the_page(site, slurm, tmp_path):
    case = next(each / "input" for each in CASES if each.name == "stuck-rank-flight-recorder-pickle")
    folder, token = tmp_path / "dumps", tmp_path / "token"
    folder.mkdir()
    for name, content in read(case).items():
        if content.startswith(b"\x80"):
            (folder / name.rpartition("/")[2]).write_bytes(content)
    (folder / "train.py").write_text("raise ValueError('never sent')")
    slurm.add("1", "TIMEOUT", log=["starting"], start=datetime(2020, 1, 1, tzinfo=UTC))
    slurm.add("2", User="bo")
    token.write_text(token_for(site, "u1") + "\n")
    with site.configure(server={"operators": ["olga"]}).serving() as client:
        url = str(client.base_url).rstrip("/")

        def run(*arguments):
            return site.run("diagnose", "--server", url, *arguments, ATTRIBUTION_TOKEN_FILE=str(token))

        token.chmod(0o644)
        assert "chmod 600" in run("--job", "1")[2]
        token.chmod(0o600)
        code, out, err = run("--job", "1", folder, "--json")
        assert code == 0 and "train.py" not in err, err
        diagnosis = json.loads(out)
        assert (diagnosis["cause"], diagnosis["url"]) == ("app.hang", f"{url}/diagnoses/{diagnosis['id']}")
        assert run("--job", "2")[0] == 2
    assert site.diagnose("1", refresh=True).cause == "app.hang"

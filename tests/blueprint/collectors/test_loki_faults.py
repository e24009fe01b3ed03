"""What only the fake Loki can be made to do: fail, stall, have other limits, or ask for TLS."""

import ssl
import threading
import time
from dataclasses import replace
from datetime import UTC, datetime, timedelta

import pytest
import trustme

from gpu_attribution.blueprint.collectors.loki import log_builder
from gpu_attribution.blueprint.collectors.loki.collector import LokiCollector
from gpu_attribution.blueprint.collectors.runner import collect
from gpu_attribution.blueprint.core.connectors import Attempt, BackendError, Request
from gpu_attribution.blueprint.core.settings.loki import LokiOutputSettings, LokiSettings
from gpu_attribution.blueprint.outputs.loki import LokiOutput
from gpu_attribution.engine import Workload
from helpers.fakes.loki import FakeLoki, Refusal, push

END = datetime.now(UTC).replace(microsecond=0) - timedelta(minutes=5)
JOB = Attempt(workload=Workload(id="77", nodes=("gpu-1", "gpu-2"), start=END - timedelta(hours=9), end=END))
ONE_STREAM = [{"name": "job", "kind": "job", "job_label": "job_id"}]
RECORD = {"id": 1, "created_at": END.isoformat(), "cause": "unknown", "workload": {"cluster": None}}
STEPS = [f"step {number}" for number in range(300)]


@pytest.fixture
def loki():
    with FakeLoki(backfill=True) as loki:
        push(loki.url, "lab", {"job_id": "77"}, [(END - timedelta(seconds=300 - n), STEPS[n]) for n in range(300)])
        loki.calls.clear()
        yield loki


def read(loki, job=JOB, **settings):
    settings = LokiSettings(**{"url": loki.url, "tenant": "lab", "retries": 0, "streams": ONE_STREAM} | settings)
    found = collect({"loki": (LokiCollector(settings), settings)}, job, "UTC")
    text = "".join(item.content.again().read(2**30).decode() for item in found.items)
    return [line for line in text.splitlines() if not line.startswith("-- ")], *found.coverage


def output(loki, **settings):
    return LokiOutput(LokiOutputSettings(**{"url": loki.url, "tenant": "lab", "retries": 0} | settings))


def refuse(loki, status, text, when=lambda call: True):
    def intercept(call):
        if when(call):
            raise Refusal(status, text)

    loki.intercept = intercept


def test_the_url_alone_reads_usual_node_logs_and_only_this_jobs_output():
    with FakeLoki(auth=False) as loki:
        for labels in ({"job": "systemd-journal", "hostname": "gpu-1"}, {"slurm_job_id": "77"}):
            push(loki.url, None, labels, [(END, "ours")])
        for labels in ({"job": "slurm", "job_id": "78", "host": "gpu-1"}, {"job": "syslog", "host": "gpu-3"}):
            push(loki.url, None, labels, [(END, "theirs")])
        settings = LokiSettings(url=loki.url)
        found = collect({"loki": (LokiCollector(settings), settings)}, JOB, "UTC")
        assert {each.status for each in LokiCollector(settings).check([JOB])} == {"ok"}
    assert [item.header.source for item in found.items] == ["loki/syslog/gpu-1", "loki/job/output"]
    assert not any(b"theirs" in item.content.again().read(1000) for item in found.items)
    assert [(each.missing_nodes, each.error) for each in found.coverage] == [(("gpu-2",), None)]


def test_a_wrong_tenant_is_empty_with_an_explanation_that_lowers_nothing(loki):
    lines, summary, note = read(loki, tenant="other")
    assert (lines, summary.status, summary.error, note.status) == ([], "empty", None, "empty")
    assert "tenant other" in note.error


def test_a_job_without_nodes_asks_for_no_nodes_logs(loki):
    streams = [{"name": "syslog", "kind": "node", "node_label": "host"}]
    *_, note = read(loki, replace(JOB, workload=replace(JOB.workload, nodes=())), streams=streams)
    assert (note.error, loki.calls) == ("not asked: the job's nodes are not known", [])


def test_backfilled_lines_are_read_once_flushed():
    with FakeLoki() as loki:
        push(loki.url, "lab", {"job_id": "77"}, [(END - timedelta(hours=5), "old")])
        assert read(loki)[1].status == "empty"
        loki.flush()
        assert read(loki)[0] == ["old"]


def test_lower_limits_on_entries_and_range_are_adapted_to(loki):
    loki.max_entries, loki.max_hours = 40, 1
    lines, coverage = read(loki)
    assert (lines, coverage.status) == (STEPS, "ok")
    assert sum(call.params["limit"] == "5000" for call in loki.calls) == 1


def test_an_answer_too_large_for_loki_is_asked_for_in_smaller_pages(loki):
    text = "rpc error: code = ResourceExhausted desc = grpc: received message larger than max (5552719 vs. 4194304)"
    refuse(loki, 500, text, lambda call: int(call.params["limit"]) > 100)
    assert read(loki)[0] == STEPS


@pytest.mark.parametrize(("ties", "kept"), [(15, 15), (50, 20)])
def test_an_overfull_timestamp_is_read_from_both_ends(loki, ties, kept):
    push(loki.url, "ties", {"job_id": "77"}, [(END, line) for line in STEPS[:ties]])
    loki.max_entries = 10
    lines, coverage = read(loki, tenant="ties")
    assert (lines, coverage.status) == (STEPS[:10] + STEPS[ties - kept + 10 : ties], "partial")


def test_a_small_budget_does_not_page_through_a_long_log(loki):
    loki.max_entries = 5
    assert read(loki, max_lines=3)[0] == STEPS[-3:]
    assert len(loki.calls) < 20


def test_spooling_in_many_pieces_changes_nothing(loki, monkeypatch):
    monkeypatch.setattr(log_builder, "_MAX_BUFFERED_BYTES", 100)
    assert read(loki)[0] == STEPS


def test_a_failure_keeps_the_end_and_says_from_when_it_is_complete(loki):
    loki.max_entries = 20
    refuse(loki, 503, "too many unhealthy instances", lambda call: len(loki.calls) > 12)
    lines, coverage = read(loki)
    assert coverage.status == "error"
    assert "503 (too many unhealthy instances)" in coverage.error
    since = datetime.fromisoformat(coverage.error.rpartition("complete only from ")[2].rstrip(")"))
    complete = (END - since) // timedelta(seconds=1)
    assert 0 < complete < 300
    assert lines[-complete:] == STEPS[-complete:]
    assert lines == [step for step in STEPS if step in lines]


def test_the_deadline_leaves_the_end_of_every_batch_of_nodes(loki, monkeypatch):
    nodes = tuple(f"a-rather-long-node-name-{number:04}" for number in range(1000))
    for node in (nodes[0], nodes[-1]):
        push(loki.url, "lab", {"host": node}, [(END - timedelta(hours=8), "early"), (END, "late")])
    loki.calls.clear()
    # Time runs out once Loki is asked for a second period.
    real = Request.seconds_left
    monkeypatch.setattr(
        Request,
        "seconds_left",
        lambda self: real(replace(self, deadline=0) if len({c.params["end"] for c in loki.calls}) > 1 else self),
    )
    streams = [{"name": "syslog", "kind": "node", "node_label": "host"}]
    lines, coverage = read(loki, replace(JOB, workload=replace(JOB.workload, nodes=nodes)), streams=streams)
    assert [line.split()[1::2] for line in lines] == [[nodes[0], "late"], [nodes[-1], "late"]]
    assert coverage.status == "error"
    assert coverage.error.startswith("timed out (syslog is complete only from")


def test_a_server_that_never_answers(loki):
    release = threading.Event()
    loki.intercept = lambda call: release.wait()
    try:
        assert "timed out" in read(loki, timeout=0.2)[1].error
        with pytest.raises(BackendError, match="timed out"):
            output(loki, timeout=0.2).publish([RECORD])
    finally:
        release.set()


@pytest.mark.parametrize("status", [429, 502])
def test_a_passing_failure_costs_one_call(loki, status):
    refuse(loki, status, "busy", lambda call: len(loki.calls) == 2)
    lines, coverage = read(loki, retries=1)
    assert (lines, coverage.status) == (STEPS, "ok")
    assert loki.calls[1].params == loki.calls[2].params != loki.calls[0].params


@pytest.mark.parametrize(
    ("status", "text", "advice"),
    [
        (401, "no org id\n", "401 (no org id): set `tenant`"),
        (401, "<html>Unauthorized</html>", "401: check `token`"),
        (404, "404 page not found", "base address"),
        (302, "", "redirects"),
        (200, "<html>Sign in</html>", "not Loki's"),
    ],
)
def test_a_refusal_names_its_fix_and_is_not_retried(loki, status, text, advice):
    refuse(loki, status, text)
    assert advice in read(loki, retries=3)[1].error
    with pytest.raises(BackendError) as raised:
        output(loki, retries=3).publish([RECORD])
    assert advice in str(raised.value)
    assert len(loki.calls) == 2
    for [check] in (LokiCollector(LokiSettings(url=loki.url)).check([]), output(loki).check()):
        assert (check.status, advice in check.summary) == ("failed", True)


def test_a_connection_that_is_dropped(loki):
    def drop(call):
        raise ConnectionResetError

    loki.intercept = drop
    assert f"cannot reach {loki.url}" in read(loki)[1].error


def test_a_renewed_token_is_used(loki, tmp_path):
    token = tmp_path / "token"
    publisher = output(loki, token_file=token)
    for text in ("one", "two"):
        token.write_text(f"{text}\n")
        publisher.publish([RECORD])
    read(loki, token="three")
    assert [call.headers["Authorization"] for call in loki.calls[:3]] == ["Bearer one", "Bearer two", "Bearer three"]


def test_late_diagnoses_are_published_where_the_credentials_may_not_query():
    with FakeLoki() as loki:
        refuse(loki, 403, "write only", lambda call: call.params)
        output(loki).publish([RECORD | {"created_at": (END - timedelta(days=8)).isoformat()}])
        stamp = int(loki.calls[-1].body.partition('[["')[2].partition('"')[0])
    assert stamp % (600 * 10**9) == 0
    assert (END - timedelta(minutes=10)).timestamp() < stamp / 1e9 <= time.time()


@pytest.mark.parametrize("mutual", [False, True])
def test_tls(tmp_path, mutual):
    authority, context = trustme.CA(), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    authority.issue_cert("127.0.0.1").configure_cert(context)
    authority.configure_trust(context)
    context.verify_mode = ssl.CERT_REQUIRED if mutual else ssl.CERT_NONE
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    authority.issue_cert("client.example").private_key_and_cert_chain_pem.write_to_path(tmp_path / "client.pem")
    trusting = {"ca_file": tmp_path / "ca.pem"}
    complete = trusting | ({"cert_file": tmp_path / "client.pem"} if mutual else {})
    with FakeLoki(tls=context) as loki:
        assert "set `ca_file`" in read(loki)[1].error
        with pytest.raises(BackendError, match="set `ca_file`"):
            output(loki).publish([RECORD])
        assert "cannot load" in read(loki, ca_file=tmp_path / "absent.pem")[1].error
        assert (
            read(loki, verify=False)[1].status == read(loki, **trusting)[1].status == ("error" if mutual else "empty")
        )
        assert read(loki, **complete)[1].status == "empty"
        output(loki, **complete).publish([RECORD])
        assert loki.calls[-1].path.endswith("/push")

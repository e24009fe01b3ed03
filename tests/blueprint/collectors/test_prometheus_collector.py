"""The collector against a scripted server: failures, retries, warnings and TLS. PromQL itself is tested live."""

import json
import re
import ssl
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs

import pytest
import trustme
from hypothesis import given
from hypothesis import strategies as st

from gpu_attribution.blueprint.collectors.prometheus import collector, promql
from gpu_attribution.blueprint.collectors.prometheus.collector import PrometheusCollector
from gpu_attribution.blueprint.collectors.prometheus.queries import load_queries
from gpu_attribution.blueprint.core.settings.backends import PrometheusSettings
from gpu_attribution.engine import InputError
from helpers.servers.prometheus import collect, gpu, series
from helpers.support import ruleset, write

ECC = "DCGM_FI_DEV_ECC_DBE_VOL_TOTAL"
SEARCHED = "prometheus/nodes-searched.json"


def answer(*result, **more):
    return 200, json.dumps({"status": "success", "data": {"result": result}, **more})


def row(value="1", **labels):
    return {"metric": labels, "value": [0, value]}


def mover(node, value="1"):
    return row(value, attribution_query="gpu-ecc", attribution_metric=ECC, attribution_label="Hostname", Hostname=node)


CENSUS = answer(row(Hostname="gpu-1"), row(Hostname="gpu-2"), row(attribution_metric=ECC, attribution_label="Hostname"))
SAMPLES = answer(series(ECC, gpu("gpu-2"), {"09:45:00": 0, "12:00:00": 1}))
NODES = ["gpu-1", "gpu-2"]


@contextmanager
def scripted(*replies, tls=None):
    """Gives the replies in turn, and the last of them from then on. None is no reply at all."""
    calls, over = [], threading.Event()

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            self.form = parse_qs(self.rfile.read(int(self.headers.get("Content-Length", 0))).decode())
            calls.append(self)
            if (reply := replies[min(len(calls), len(replies)) - 1]) is None:
                over.wait()
                return
            self.send_response(reply[0])
            self.end_headers()
            self.wfile.write(reply[1].encode())

        do_GET = do_POST

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        if tls:
            server.socket = tls.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield f"http{'s' if tls else ''}://127.0.0.1:{server.server_port}", calls
        finally:
            over.set()
            server.shutdown()


def said(notes):
    return [(note.status, note.error) for note in notes]


def test_a_healthy_job_costs_two_form_posts_and_shows_which_nodes_had_metrics():
    with scripted(CENSUS, answer()) as (url, calls):
        files, notes = collect(url + "/prom", [*NODES, "gpu-3"], token="sesame", tenant="lab")
    assert [(call.command, call.path) for call in calls] == [("POST", "/prom/api/v1/query")] * 2
    assert (calls[0].headers["Authorization"], calls[0].headers["X-Scope-OrgID"]) == ("Bearer sesame", "lab")
    assert [each["metric"]["node"] for each in json.loads(files.pop(SEARCHED))["data"]["result"]] == NODES
    assert (files, said(notes), notes[0].missing_nodes) == ({}, [("partial", None)], ("gpu-3",))


def test_a_transient_failure_repeats_only_its_own_call():
    with scripted(CENSUS, (503, "busy"), answer(mover("gpu-2")), SAMPLES) as (url, calls):
        files, notes = collect(url, NODES, retries=1)
    assert (list(files), notes, len(calls)) == (["prometheus/gpu-2.json", SEARCHED], [], 4)


@pytest.mark.parametrize(
    ("reply", "tries", "status", "words"),
    [
        ((503, '{"status": "error", "error": "query timed out"}'), 2, "error", "HTTP 503: query timed out"),
        ((429, "slow down"), 2, "error", "HTTP 429: slow down"),
        ((401, "no org id"), 1, "error", "check `token`"),
        ((404, ""), 1, "error", "before /api/v1"),
        ((302, ""), 1, "error", "redirects"),
        ((422, '{"status": "error", "error": "too many samples"}'), 1, "partial", "too many samples"),
        ((200, "<html>Sign in</html>"), 1, "error", "not that of a Prometheus query"),
        (answer({"metric": {"Hostname": 7}}), 1, "error", "not that of a Prometheus query"),
    ],
)
def test_a_failure_is_explained(reply, tries, status, words):
    with scripted(reply) as (url, calls):
        files, [note] = collect(url, NODES, retries=1)
    assert (files, len(calls), note.status, note.missing_nodes) == ({}, tries, status, tuple(NODES))
    assert words in note.error


def test_a_server_that_never_answers_costs_only_the_deadline():
    with scripted(None) as (url, _):
        _, [note] = collect(url, NODES, seconds_allowed=0.5, retries=5)
    assert (note.status, note.error[-9:]) == ("error", "timed out")


def test_what_was_read_outlives_a_failure():
    with scripted(CENSUS, answer(mover("gpu-2")), (500, "down")) as (url, _):
        files, notes = collect(url, NODES)
    assert (list(files), said(notes)) == ([SEARCHED], [("error", "HTTP 500: down")])


def test_warnings_mark_the_answer_as_partial():
    with scripted(CENSUS, answer(warnings=["store 2 is down"])) as (url, _):
        assert said(collect(url, NODES)[1]) == [("partial", "the server warns: store 2 is down")]


@pytest.mark.parametrize(
    ("more", "provisional"),
    [
        (
            {"warnings": ["receive series from Addr: 10.0.0.2:10901: rpc error: code = Unavailable"]},
            "prometheus failed",
        ),
        ({"isPartial": True}, "prometheus failed"),
        ({"isPartial": False, "infos": ["PromQL info: metric might not be a counter"]}, None),
        ({"warnings": ["PromQL info: metric might not be a counter"]}, None),
    ],
)
def test_a_partial_answer_is_asked_for_again_and_a_remark_is_not(site, slurm, more, provisional):
    slurm.add("1", log=["ModuleNotFoundError: No module named 'apex'"])
    with scripted(CENSUS, answer(**more)) as (url, _):
        record = site.configure(prometheus={"url": url}).answer("1").record
    assert (record.provisional, record.diagnosis.confidence) == (provisional, "medium" if provisional else "high")


def test_no_series_at_all_is_explained_and_is_no_error():
    with scripted(answer()) as (url, calls):
        files, [note] = collect(url, NODES)
    assert (files, note.status, len(calls)) == ({}, "empty", 1)
    assert "attribution check" in note.error


def test_when_too_much_moved_the_largest_moves_are_read_and_the_cut_is_reported(monkeypatch):
    monkeypatch.setattr(collector, "MAX_CHANGED_SERIES", 1)
    monkeypatch.setattr(collector, "MAX_SERIES_SECONDS", 3600)
    with scripted(CENSUS, answer(mover("gpu-1", "2"), mover("gpu-2", "50")), SAMPLES) as (url, calls):
        _, notes = collect(url, NODES)
    assert re.search(r'Hostname=~"gpu-2".*\[3600s\]', calls[-1].form["query"][0])
    assert [note.status for note in notes] == ["empty", "partial"]


def test_a_job_without_a_cluster_is_not_given_another_clusters_metrics():
    with scripted(CENSUS) as (url, calls):
        files, [note] = collect(url, NODES, cluster_label="cluster")
    assert (files, calls, note.status) == ({}, [], "error")


def test_tls_with_a_private_authority_and_a_client_certificate(tmp_path):
    authority, context = trustme.CA(), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    authority.issue_cert("127.0.0.1").configure_cert(context)
    authority.configure_trust(context)
    context.verify_mode = ssl.CERT_REQUIRED
    trust = {"ca_file": tmp_path / "ca.pem", "cert_file": tmp_path / "client.pem"}
    authority.cert_pem.write_to_path(trust["ca_file"])
    authority.issue_cert("client.example").private_key_and_cert_chain_pem.write_to_path(trust["cert_file"])
    with scripted(CENSUS, answer(), answer(), (200, json.dumps({"data": [ECC]})), tls=context) as (url, calls):
        assert "set `ca_file`" in collect(url, NODES)[1][0].error
        assert collect(url, NODES, **trust)[1] == []
        checks = list(PrometheusCollector(PrometheusSettings(url=url, token="sesame", **trust)).check([]))
    assert [check.status for check in checks[:2]] == ["ok", "ok"]
    assert (calls[-1].command, calls[-1].headers["Authorization"]) == ("GET", "Bearer sesame")


def test_check_fails_on_wrong_credentials():
    with scripted((401, "Unauthorized")) as (url, _):
        [check] = PrometheusCollector(PrometheusSettings(url=url)).check([])
    assert (check.status, check.summary[:8]) == ("failed", "HTTP 401")


@given(st.sets(st.text('ab01-+*|"\\`^]', min_size=1, max_size=4), min_size=66, max_size=90), st.integers(1, 65))
def test_the_pattern_of_nodes_matches_those_nodes_and_no_other(names, count):
    names = sorted(names)
    for chosen in (names[:count], names[:65]):
        pattern = re.compile(json.loads(promql.any_node(chosen)))
        assert [name for name in names if pattern.fullmatch(f"{name.upper()}.example:9400")] == chosen


def test_thousands_of_nodes_in_a_row_make_a_short_pattern():
    assert len(promql.any_node(f"node-{number:04}" for number in range(4096))) < 200


def test_the_shipped_queries_fetch_what_the_shipped_rules_read():
    fetched = {name for query in load_queries() for name in query.names}
    assert fetched == {name for metric in ruleset().metrics for name in metric.names}


def test_a_site_adds_replaces_and_disables_queries(tmp_path):
    text = (
        'disable = ["reboots"]\n[[query]]\nid = "gpu-ecc"\nmetrics = ["ecc"]\n[[query]]\nid = "leak"\nmetrics = ["wet"]'
    )
    queries = {query.id: query.metrics for query in load_queries(write(tmp_path, {"q.toml": text}) / "q.toml")}
    assert (queries["gpu-ecc"], queries["leak"], "reboots" in queries) == (("ecc",), ("wet",), False)


@pytest.mark.parametrize(
    ("text", "problem"),
    [
        ("[[query]", "not valid TOML"),
        ('disable = ["xid"]', "cannot disable 'xid'"),
        ('[[query]]\nid = "a"\nmetrics = ["a{b}"]', "query 1 metrics 1"),
        ('[[query]]\nid = "a"\nmetrics = ["a"]\nmoved = "$nodes"', "should use .window"),
    ],
)
def test_a_wrong_queries_file_is_refused(tmp_path, text, problem):
    with pytest.raises(InputError, match=f"q.toml: .*{problem}"):
        load_queries(write(tmp_path, {"q.toml": text}) / "q.toml")

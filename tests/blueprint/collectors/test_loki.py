"""The collector and the output, over HTTP alone: against the fake Loki, or against the Loki at LOKI_URL."""

import json
import os
import re
import uuid
from dataclasses import replace
from datetime import UTC, datetime, timedelta

import httpx
import pytest

from gpu_attribution.blueprint.collectors.loki.collector import LokiCollector
from gpu_attribution.blueprint.collectors.runner import collect
from gpu_attribution.blueprint.core.backend import standalone_request
from gpu_attribution.blueprint.core.connectors import Attempt
from gpu_attribution.blueprint.core.settings.loki import LokiOutputSettings, LokiSettings
from gpu_attribution.blueprint.outputs.loki import LokiOutput
from gpu_attribution.engine import Workload
from helpers.fakes.loki import SECOND, FakeLoki, nanoseconds, push_streams


class Site:
    """One test's own tenant and `site` label, and a job that ran for ten minutes a moment ago."""

    def __init__(self, url):
        self.url, self.name = url, f"t{uuid.uuid4().hex}"
        self.start = datetime.now(UTC).replace(microsecond=0) - timedelta(minutes=15)

    def at(self, seconds):
        return nanoseconds(self.start) + seconds * SECOND

    def push(self, *streams):
        push_streams(self.url, self.name, [({"site": self.name, **labels}, entries) for labels, entries in streams])

    def attempt(self, aliases=(), **workload):
        usual = {"id": "77", "cluster": "east", "nodes": ("gpu-1", "gpu-2"), "start": self.start}
        end = self.start + timedelta(minutes=10)
        return Attempt(workload=Workload(**usual | workload, end=end), aliases=frozenset(aliases))

    def settings(self, kind, max_lines=100_000, **stream):
        label = {"node": {"node_label": "host"}, "job": {"job_label": "job_id"}}[kind]
        stream = {"name": "log", "kind": kind, "selector": f'{{site="{self.name}"}}', **label, **stream}
        return LokiSettings(url=self.url, tenant=self.name, streams=[stream], max_lines=max_lines)

    def read(self, kind, attempt=None, **stream):
        """Each log's lines by the last part of its source, and the collector's coverage."""
        settings = self.settings(kind, **stream)
        found = collect({"loki": (LokiCollector(settings), settings)}, attempt or self.attempt(), "UTC")
        self.observations = [item.header.with_stream(item.content.again()) for item in found.items]
        texts = {each.source.removeprefix("loki/log/"): each.stream.read(2**30).decode() for each in self.observations}
        lines = {name: [line for line in text.splitlines() if line[:3] != "-- "] for name, text in texts.items()}
        return lines, found.coverage[0]

    def check(self, kind, **stream):
        return list(LokiCollector(self.settings(kind, **stream)).check([self.attempt()]))

    def output(self):
        return LokiOutput(LokiOutputSettings(url=self.url, tenant=self.name, labels={"site": self.name}))

    def published(self):
        params = {"query": f'{{site="{self.name}"}}', "start": self.at(-7200), "end": self.at(3600)}
        answer = httpx.get(f"{self.url}/loki/api/v1/query_range", params=params, headers={"X-Scope-OrgID": self.name})
        return [(each["stream"], *value) for each in answer.json()["data"]["result"] for value in each["values"]]


@pytest.fixture(scope="module")
def url():
    if real := os.environ.get("LOKI_URL"):
        yield real.rstrip("/")
    else:
        with FakeLoki() as loki:
            yield loki.url


@pytest.fixture
def site(url):
    return Site(url)


def test_the_window_holds_both_of_its_ends_and_nothing_beyond(site):
    opens, closes = site.at(0), site.at(660)
    entries = [(opens - 1, "early"), (opens, "first"), (closes, "last"), (closes + 1, "late")]
    site.push(({"job_id": "77"}, entries))
    assert site.read("job")[0] == {"output": ["first", "last"]}


def test_paging_gives_each_line_once_and_in_order_though_pages_end_amid_ties(site):
    lines = {pod: [f"{pod} line {number}" for number in range(5600)] for pod in ("a", "b")}
    site.push(
        *(
            ({"job_id": "77", "pod": pod}, [(site.at(number // 37), line) for number, line in enumerate(lines[pod])])
            for pod in lines
        )
    )
    read, coverage = site.read("job")
    assert (read, coverage.status) == (lines, "ok")


@pytest.mark.parametrize(("ties", "status"), [(5000, "partial"), (4999, "ok")])
def test_a_timestamp_that_fills_a_page_is_passed_and_reported(site, ties, status):
    entries = [(site.at(1), "before"), *((site.at(2), f"tie {n}") for n in range(ties)), (site.at(2) + 1, "after")]
    site.push(({"job_id": "77"}, entries))
    read, coverage = site.read("job")
    assert (read["output"], coverage.status) == ([line for _, line in entries], status)
    assert ("share a timestamp" in (coverage.error or "")) == (status == "partial")


def test_the_budget_keeps_the_end_of_every_log_and_says_how_far_back_it_got(site):
    site.push(*(({"job_id": "77", "pod": pod}, [(site.at(n), f"step {n}") for n in range(100)]) for pod in "ab"))
    read, coverage = site.read("job", max_lines=4)
    assert read == {"a": ["step 98", "step 99"], "b": ["step 98", "step 99"]}
    assert coverage.status == "partial"
    assert f"last 4 lines, back to {site.start + timedelta(seconds=97):%Y-%m-%dT%H:%M:%S}" in coverage.error
    assert site.read("job", max_lines=200)[1].status == "ok"


def test_a_job_longer_than_lokis_longest_query(site):
    site.push(({"job_id": "77"}, [(site.at(5), "the end")]))
    read, coverage = site.read("job", site.attempt(start=site.start - timedelta(hours=800)))
    assert (read, coverage.status) == ({"output": ["the end"]}, "ok")


def test_thousands_of_nodes_whose_names_exceed_a_query(site):
    nodes = tuple(f"hall-north-row-{number // 100}-rack-{number % 100}-tray" for number in range(5000))
    logging_nodes = nodes[::499]
    site.push(*(({"host": node}, [(site.at(1), "hello")]) for node in (*logging_nodes, "hall-south")))
    read, coverage = site.read("node", site.attempt(nodes=nodes))
    assert set(read) == set(logging_nodes)
    assert coverage.missing_nodes == tuple(node for node in nodes if node not in logging_nodes)
    assert (coverage.status, coverage.error) == ("partial", None)


@pytest.mark.parametrize("name", ["7.7", "77|78", ".+", 'a"} |= "', "a`b", "a\\", "77_[1-3]", "77+0", "ü ${x}"])
def test_ids_names_and_clusters_stay_text(site, name):
    def labels(value, cluster):
        return {"job_id": value, "host": value, "cluster": cluster}

    others = [(labels(other, name), [(site.at(1), "theirs")]) for other in ("777", "77", "78", "a", "77_1", "770")]
    site.push((labels(name, name), [(site.at(1), "ours")]), (labels(name, "west"), [(site.at(1), "theirs")]), *others)
    attempt = site.attempt(id=name, nodes=(name,), cluster=name)
    for kind in ("job", "node"):
        settings = site.settings(kind, cluster_label="cluster")
        request = replace(standalone_request(settings), attempt=attempt, start=site.start)
        [found] = LokiCollector(settings).collect(request)
        assert re.findall("ours|theirs", found.stream.read(10_000).decode()) == ["ours"]
        assert re.fullmatch(r"loki/log/[\w.-]+", found.source)


def test_all_of_a_jobs_ids_and_no_other_jobs(site):
    site.push(*(({"job_id": job}, [(site.at(n), job)]) for n, job in enumerate(("70_7", "77", "777", "70_70"))))
    assert site.read("job", site.attempt(id="70_7", aliases=["77"]))[0] == {"output": ["70_7", "77"]}


def test_a_kubernetes_job_is_found_by_its_name_in_its_namespace(site):
    site.push(*(({"job_id": "train", "namespace": space}, [(site.at(1), space)]) for space in ("ml", "other")))
    assert site.read("job", site.attempt(id="ml/train"), namespace_label="namespace")[0] == {"output": ["ml"]}


def test_full_host_names_get_the_schedulers_spelling(site):
    hosts = ("gpu-1.hpc.example", "gpu-2:9100", "gpu-3", "gpu-10", "gpu-4.west.example")
    site.push(*(({"host": host}, [(site.at(1), "hello")]) for host in hosts))
    _, coverage = site.read("node", site.attempt(nodes=("gpu-1", "GPU-2", "gpu-3.east.example", "gpu-4.east.example")))
    assert {each.node for each in site.observations} == {"gpu-1", "GPU-2", "gpu-3.east.example"}
    assert coverage.missing_nodes == ("gpu-4.east.example",)


def test_a_line_with_two_of_the_node_labels_comes_once(site):
    site.push(
        ({"host": "gpu-1", "hostname": "gpu-1"}, [(site.at(1), "both")]),
        ({"host": "relay", "hostname": "gpu-2"}, [(site.at(1), "second")]),
    )
    read, _ = site.read("node", node_label=["host", "hostname"])
    assert {node: len(lines) for node, lines in read.items()} == {"gpu-1": 1, "gpu-2": 1}


def test_detected_levels_do_not_reorder_a_stream(site):
    lines = ["WARN one", "two", "ERROR three", "INFO four"]
    site.push(({"job_id": "77"}, [(site.at(1), line) for line in lines]))
    assert site.read("job")[0] == {"output": lines}


def test_structured_metadata_selects_and_gives_the_node_and_rank(site):
    entries = [(site.at(1), f"from {job}", {"job_id": job, "rank": "5", "node": "gpu-2"}) for job in ("77", "177")]
    site.push(({}, entries))
    read, _ = site.read("job", rank_label="rank", node_label="node", structured_metadata=["job_id", "rank", "node"])
    assert read == {"gpu-2_rank5": ["from 77"]}
    assert [(each.node, each.rank, each.first_line) for each in site.observations] == [("gpu-2", 5, None)]


@pytest.mark.parametrize("regex", ["CUDA.*(memory|error)", "CUDA.*memory|CUDA.*error", r"of memory\.$"])
def test_line_regexes_that_loki_gets_wrong_still_match(site, regex):
    site.push(({"job_id": "77"}, [(site.at(1), "step 1"), (site.at(2), "torch: CUDA out of memory.")]))
    assert site.read("job", line_regex=regex)[0] == {"output": ["torch: CUDA out of memory."]}


def test_json_wrapped_lines(site):
    entries = [(site.at(1), json.dumps({"log": "0: Killed\n", "stream": "stderr"})), (site.at(1), '{"loss": 2}')]
    site.push(({"job_id": "77"}, entries))
    assert site.read("job")[0] == {"output": ["0: Killed", '{"loss": 2}']}


def test_check_passes_a_stream_that_fits(site):
    site.push(({"host": "gpu-2.example", "job_id": "77", "cluster": "east"}, [(site.at(1), "hello")]))
    for kind in ("node", "job"):
        assert [each.status for each in site.check(kind, cluster_label="cluster")] == ["ok", "ok"]


@pytest.mark.parametrize(
    ("labels", "metadata", "stream", "status", "advice"),
    [
        ({"site": "elsewhere"}, {}, {}, "warning", "check `tenant`"),
        ({"machine": "gpu-1"}, {}, {}, "failed", "machine"),
        ({}, {"host": "gpu-1"}, {}, "failed", "add it to `structured_metadata`"),
        ({"host": "10.0.0.1"}, {}, {}, "warning", "Loki has 10.0.0.1, the scheduler gpu-1"),
        ({"host": "gpu-1"}, {}, {"cluster_label": "region"}, "failed", "set `cluster_label` to one of"),
        ({"host": "gpu-1", "cluster": "e1"}, {}, {"cluster_label": "cluster"}, "warning", "the scheduler says east"),
        ({"host": "gpu-1"}, {}, {"line_regex": "Xid"}, "warning", "`line_regex`"),
        ({"host": "gpu-1"}, {}, {"line_regex": "a**+"}, "failed", "correct `selector` or `line_regex`"),
    ],
)
def test_check_says_what_to_fix(site, labels, metadata, stream, status, advice):
    site.push((labels, [(site.at(1), "hello", metadata)]))
    problem = next(each for each in site.check("node", **stream) if each.status != "ok")
    assert problem.status == status
    assert advice in f"{problem.summary} {problem.fix}"


def test_check_notices_clusters_that_share_node_names(site):
    site.push(*(({"host": "gpu-1", "cluster": cluster}, [(site.at(1), "hello")]) for cluster in ("east", "west")))
    assert 'set cluster_label = "cluster"' in [each.fix for each in site.check("node")]


def record(created, number=1, nodes=("gpu-1",)):
    verdict = {"cause": "gpu.memory", "sub_domain": "hardware", "responsible_nodes": ["gpu-1"]}
    workload = {"id": "77", "cluster": "east", "nodes": list(nodes)}
    return {"id": number, "created_at": created.isoformat(), "provisional": False, "workload": workload, **verdict}


def test_a_diagnosis_offered_twice_is_published_once(site):
    site.output().publish([record(site.start)])
    site.output().publish([dict(reversed(record(site.start).items()))])
    [(labels, stamp, line)] = site.published()
    assert (int(stamp), json.loads(line)) == (site.at(0), record(site.start))
    expected = {"job": "attribution", "cluster": "east", "sub_domain": "hardware", "cause": "gpu.memory"}
    assert expected.items() <= labels.items()
    assert set(labels) <= {*expected, "site", "service_name", "detected_level"}


@pytest.mark.parametrize("age", [timedelta(days=8), timedelta(minutes=90)], ids=["too old", "too far behind"])
def test_a_diagnosis_that_comes_too_late_for_its_time_is_still_published_once(site, age):
    for each in (record(site.start, 10), record(site.start - age, 1), record(site.start - age, 1)):
        site.output().publish([each])
    assert sorted(json.loads(line)["id"] for *_, line in site.published()) == [1, 10]


def test_a_diagnosis_offered_again_after_its_time_has_closed_is_not_repeated(site):
    old = record(site.start - timedelta(minutes=90))
    site.output().publish([record(site.start, 2), old])
    site.output().publish([old])
    assert sorted(int(stamp) for _, stamp, _ in site.published()) == [site.at(-5400), site.at(0)]


def test_a_diagnosis_of_thousands_of_nodes_fits_a_line(site):
    nodes = [f"hall-north-rack-{number}" for number in range(20_000)]
    symptoms = [{"nodes": nodes[:4000], "ranks": [[0, 7]]}] * 10
    site.output().publish([record(site.start, nodes=nodes) | {"symptoms": symptoms}])
    [(_, _, line)] = site.published()
    assert len(line.encode()) <= 65_536
    assert json.loads(line)["truncated"] == ["symptoms", "workload"]
    assert json.loads(line)["responsible_nodes"] == ["gpu-1"]


def test_checking_the_output_publishes_nothing(site):
    assert [each.status for each in site.output().check()] == ["ok"]
    assert site.published() == []

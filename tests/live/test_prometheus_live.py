"""The collector's PromQL on a real Prometheus. Each scenario has nodes of its own in one backfilled server."""

import json
import time
from datetime import UTC, datetime, timedelta

import pytest

from gpu_attribution.blueprint.collectors.prometheus.client import PrometheusClient
from gpu_attribution.blueprint.collectors.prometheus.collector import PrometheusCollector
from gpu_attribution.blueprint.core.connectors import Attempt
from gpu_attribution.blueprint.core.settings.backends import PrometheusSettings
from gpu_attribution.engine import Workload
from helpers.servers.prometheus import collect, gpu, prometheus, seconds, series, xid_gauge
from helpers.support import diagnose, job, progress, timeouts, verdict, write

pytestmark = pytest.mark.live

ECC, XID, TEMP = "DCGM_FI_DEV_ECC_DBE_VOL_TOTAL", "DCGM_FI_DEV_XID_ERRORS", "DCGM_FI_DEV_GPU_TEMP"
CLOCKS, BOOT, LINK = "DCGM_FI_DEV_CLOCKS_EVENT_REASONS", "node_boot_time_seconds", "node_infiniband_link_downed_total"
BEFORE, NOON = "09:30:15", "12:00:15"
SEARCHED = "prometheus/nodes-searched.json"
ODD_NAMES = ["007", "1e3", "a+b", 'q"}or{x', "back`tick", "back\\slash", "a|well", "knöt"]


def host(node, **more):
    return {"instance": f"{node}.cluster.example:9100", **more}


SCENARIOS = {
    "split": ("gpu.off_bus", xid_gauge(gpu("split"), {BEFORE: 0, NOON: 79})),
    "lower": ("gpu.memory", xid_gauge(gpu("lower"), {BEFORE: 119, NOON: 48})),
    "appears": ("gpu.off_bus", [series(XID, gpu("appears"), {NOON: 79}), series(TEMP, gpu("appears"), {BEFORE: 60})]),
    "starts": ("unknown", [series(XID, gpu("starts"), {NOON: 79}), series(TEMP, gpu("starts"), {NOON: 60})]),
    "renamed": ("gpu.off_bus", xid_gauge({"hostname": "RENAMED"}, {BEFORE: 0, NOON: 79}, "DCGM_FI_DEV_XID_ERROR")),
    "seam": (
        "gpu.memory",
        [
            series(ECC, gpu("seam", exported_pod="train-0"), {BEFORE: 0}, until="11:59:45"),
            series(ECC, gpu("seam"), {NOON: 1}),
        ],
    ),
    "dips": ("unknown", [series(ECC, gpu("dips"), {BEFORE: 4, "11:59:15": 0, "11:59:45": "NaN", NOON: 4})]),
    "straddles": ("unknown", [series(ECC, gpu("straddles"), {BEFORE: 0, "10:00:15": 1})]),
    "remap": ("gpu.memory", [series("DCGM_FI_DEV_ROW_REMAP_FAILURE", gpu("remap"), {BEFORE: 0, NOON: 1})]),
    "crc": (
        "nvlink.signal_integrity",
        [series("DCGM_FI_DEV_NVLINK_CRC_FLIT_ERROR_TOTAL", gpu("crc"), {BEFORE: 7, NOON: 9000})],
    ),
    "hot": ("gpu.thermal", [series(CLOCKS, gpu("hot"), {BEFORE: 4, NOON: 0x48, "12:00:45": 1})]),
    "braked": ("gpu.power", [series(CLOCKS, gpu("braked"), {BEFORE: 4, NOON: 0x88})]),
    "flaps": ("network.link", [series(LINK, host("flaps", device="mlx5_0", port="1"), {BEFORE: 2, NOON: 3})]),
    "boots": (
        "host.down",
        [series(BOOT, host("boots"), {BEFORE: 1.7e9, NOON: None, "12:31:15": seconds("12:30:00")}, until="12:40:00")],
    ),
}
WELL = [
    series(TEMP, gpu("well"), {BEFORE: 60, NOON: 70}),
    series(ECC, gpu("well"), {BEFORE: 3}),
    series(ECC, gpu("well", 1), {BEFORE: 0}),
    series(CLOCKS, gpu("well"), {BEFORE: 4, NOON: 1}),
    series(BOOT, host("well"), {BEFORE: 1.7e9, NOON: 1.7e9 + 1}),
    *xid_gauge(gpu("well"), {BEFORE: 79}),
    *(series(ECC, gpu(name), {BEFORE: 0, NOON: 1}) for name in ("well-2", "aab", "7")),
]
OTHERS = [
    *(series(ECC, gpu(name), {BEFORE: 0, NOON: 1}) for name in ODD_NAMES),
    series(ECC, gpu("twin", cluster="east"), {BEFORE: 0}),
    series(ECC, gpu("twin", cluster="west", UUID="GPU-west"), {BEFORE: 0, NOON: 1}),
    series(ECC, {"kubernetes_node": "pod-host", "Hostname": "exporter-x7k2p"}, {BEFORE: 0, NOON: 1}),
    *(
        series(ECC, gpu(f"big-{n:04}"), {"11:58:15": 0, NOON: int(n == 2999)}, until="12:11:15", every=60)
        for n in range(3000)
    ),
]


@pytest.fixture(scope="module")
def url(tmp_path_factory):
    everything = [*(each for _, own in SCENARIOS.values() for each in own), *WELL, *OTHERS]
    with prometheus(tmp_path_factory.mktemp("prometheus"), everything) as url:
        yield url


@pytest.fixture
def calls(monkeypatch):
    asked, query = [], PrometheusClient.query
    monkeypatch.setattr(
        PrometheusClient, "query", lambda self, text, *rest: asked.append(text) or query(self, text, *rest)
    )
    return asked


@pytest.mark.parametrize("node", SCENARIOS)
def test_from_the_server_to_the_verdict(url, node):
    files, notes = collect(url, ["well", node])
    logs = {"job.toml": job(nodes=f"well,{node}"), "slurm-77.out": [progress(), timeouts(range(8))]}
    cause = SCENARIOS[node][0]
    assert (notes, sorted(files)) == ([], sorted([SEARCHED, f"prometheus/{node}.json"]))
    assert verdict(diagnose(files | logs))[:2] == (cause, [] if cause == "unknown" else [node])


def test_a_healthy_job_costs_two_calls_and_still_has_coverage(url, calls):
    files, [note] = collect(url, ["well", "absent"])
    assert (list(files), len(calls), note.missing_nodes) == ([SEARCHED], 2, ("absent",))
    coverage = diagnose(files | {"job.toml": job(nodes="well,absent")}).coverage
    assert [entry.missing_nodes for entry in coverage if entry.collector == "metrics"] == [("absent",)]


def test_samples_keep_their_true_times_and_a_baseline_and_little_else(url):
    files, _ = collect(url, ["appears"])
    found = {
        each["metric"]["__name__"]: each["values"]
        for each in json.loads(files["prometheus/appears.json"])["data"]["result"]
    }
    assert found[XID][0] == [seconds(NOON), "79.0"]
    assert [time for time, _ in found[TEMP][:2]] == [seconds("09:45:15"), seconds("11:59:45")]
    assert len(found[TEMP]) < 8


@pytest.mark.parametrize("padding", [0, 100], ids=["listed", "factored"])
def test_node_names_stay_text(url, padding):
    files, _ = collect(url, [*ODD_NAMES, *(f"spare-{n}" for n in range(padding))])
    del files[SEARCHED]
    fetched = [each for content in files.values() for each in json.loads(content)["data"]["result"]]
    assert sorted(each["metric"]["Hostname"] for each in fetched) == sorted(ODD_NAMES)
    assert all(name.count("/") == 1 and name.isascii() for name in files)


@pytest.mark.parametrize(("cluster", "moved"), [("east", False), ("west", True)])
def test_a_name_that_repeats_across_clusters(url, cluster, moved):
    by_label = collect(url, ["twin"], cluster=cluster, cluster_label="cluster")
    assert by_label == collect(url, ["twin"], matchers={"cluster": cluster})
    assert ("prometheus/twin.json" in by_label[0], by_label[1]) == (moved, [])


def test_a_site_names_its_node_label(url):
    assert collect(url, ["pod-host"])[0] == {}
    assert "prometheus/pod-host.json" in collect(url, ["pod-host"], node_labels=["kubernetes_node"])[0]


def test_three_thousand_nodes_for_ten_days_take_few_calls(url, calls):
    files, notes = collect(url, [f"big-{n:04}" for n in range(3000)], start=seconds("12:00:00") - 10 * 86400)
    assert (list(files), notes) == (["prometheus/big-2999.json", SEARCHED], [])
    assert len(calls) < 40


def test_a_query_that_the_server_refuses_spares_the_others(url, tmp_path):
    write(tmp_path, {"q.toml": f'[[query]]\nid = "typo"\nmetrics = ["{ECC}"]\nmoved = "changs($window)"'})
    files, [note] = collect(url, ["seam"], queries=tmp_path / "q.toml")
    assert ("prometheus/seam.json" in files, note.status, note.error[:20]) == (True, "partial", "query typo: HTTP 400")
    checks = PrometheusCollector(PrometheusSettings(url=url, queries=tmp_path / "q.toml")).check([])
    assert [check.subject for check in checks if check.status == "failed"] == ["prometheus query typo"]


def test_check_says_what_is_absent_and_whether_labels_fit(tmp_path):
    now = int(time.time())
    recent = [
        series(TEMP, gpu("gpu-1"), {now - 5 * 3600: 60}, until=now - 4 * 3600),
        series(BOOT, {"instance": "192.0.2.7:9100"}, {now - 5 * 3600: 1.7e9}, until=now - 4 * 3600),
    ]
    end = datetime.fromtimestamp(now - 4 * 3600, UTC)

    def check(node):
        attempt = Attempt(workload=Workload(nodes=(node,), start=end - timedelta(hours=1), end=end))
        return {each.subject: each for each in PrometheusCollector(PrometheusSettings(url=url)).check([attempt])}

    with prometheus(tmp_path, recent) as url:
        fitting, misnamed = check("gpu-1"), check("node-1")
    assert (fitting["prometheus"].status, "prometheus query gpu-xid" in fitting) == ("ok", False)
    assert "counters file" in fitting["prometheus query gpu-ecc"].fix
    assert fitting["prometheus nodes"].summary.startswith("the series of reboots name no node")
    assert misnamed["prometheus nodes"].status == "failed"
    assert 'Hostname="gpu-1"' in misnamed["prometheus nodes"].summary

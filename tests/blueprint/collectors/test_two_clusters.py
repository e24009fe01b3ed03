"""Another cluster's node of the same name, or job of the same id, is never taken for this one's."""

import pytest

from gpu_attribution.blueprint.core.config import load_config
from gpu_attribution.blueprint.core.errors import ConfigError
from helpers.builders.node_logs import BLAMED, END, FAILED, HOUR, UNEXPLAINED, XID, add_job, at, blame, line
from helpers.fakes.loki import FakeLoki, Refusal, push
from helpers.fakes.slurm import NOW
from helpers.servers.prometheus import gpu, prometheus, series
from helpers.sites import NO_MODULE, errors

SECRET = "ValueError: the other user's secret"


@pytest.fixture
def loki(site):
    with FakeLoki(backfill=True, auth=False) as server:
        site.configure(loki={"url": server.url})
        yield server


def ship(loki, labels, time, text="systemd[1]: Started a session.", own_name=None):
    host = own_name or labels.get("host") or labels["hostname"]
    push(loki.url, None, {"job": "syslog", **labels}, [(at(time), line(time, text, host))])


# This cluster's labels, the other's, and the setting that is asked for; None if the labels decide.
PAIRS = [
    ({"host": "gpu-2"}, {"host": "gpu-2.other.example"}, "node_domains"),
    ({"host": "gpu-2.east.example"}, {"host": "gpu-2.other.example"}, "node_domains"),
    ({"hostname": "gpu-2.east.example"}, {"host": "gpu-2.other.example:514"}, "node_domains"),
    ({"host": "gpu-2.lab.example"}, {"host": "gpu-2.other.example"}, None),
    ({"host": "gpu-2", "cluster": "lab"}, {"host": "gpu-2", "cluster": "other"}, None),
    ({"host": "gpu-2", "cluster": "e1"}, {"host": "gpu-2", "cluster": "e2"}, "cluster_label"),
    ({"host": "gpu-2", "k8s_cluster_name": "Lab"}, {"host": "gpu-2", "k8s_cluster_name": "other"}, None),
]


@pytest.mark.parametrize("ours_logs_at", [END + 5, END - 5 * HOUR], ids=["both log", "ours is quiet"])
@pytest.mark.parametrize(("ours", "theirs", "setting"), PAIRS)
def test_loki_drains_no_node_for_its_namesake(site, slurm, loki, ours, theirs, setting, ours_logs_at):
    add_job(slurm)
    ship(loki, ours, ours_logs_at)
    ship(loki, theirs, FAILED - 1, XID)
    record = site.answer("1").record
    assert blame(record.diagnosis) == UNEXPLAINED and "fallen off" not in record.diagnosis.to_json()
    assert (record.provisional == "loki failed") == bool(setting)
    assert (setting or "from another cluster") in errors(record.diagnosis)


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [({}, {"cluster": "other"}), ({"cluster": "lab"}, {}), ({"site": "a"}, {"site": "b"}), ({}, {})],
)
def test_nor_where_only_one_is_labelled_or_only_the_lines_tell(site, slurm, loki, ours, theirs):
    add_job(slurm)
    ship(loki, {"host": "gpu-2", **ours}, END + 5)
    ship(loki, {"host": "gpu-2", **theirs}, FAILED - 1, XID, None if ours or theirs else "gpu-2.other.example")
    record = site.answer("1").record
    assert (blame(record.diagnosis), record.provisional) == (UNEXPLAINED, "loki failed")


@pytest.mark.parametrize(
    ("ours", "theirs", "settings"),
    [
        ({"host": "gpu-2.east.example"}, {"host": "gpu-2.other.example"}, {"node_domains": ["East.example"]}),
        ({"host": "gpu-2"}, {"host": "gpu-2.other.example"}, {"node_domains": []}),
        ({"host": "gpu-2", "cluster": "lab"}, {"host": "gpu-2", "cluster": "other"}, {}),
        ({"host": "gpu-2", "cluster": "e1"}, {"host": "gpu-2", "cluster": "e2"}, {"selector": '{cluster="e1"}'}),
        ({"host": "gpu-2.dc.example", "cluster": "e1"}, {"host": "gpu-9.dc.example", "cluster": "e1"}, {}),
    ],
)
def test_this_clusters_own_fault_is_still_found(site, slurm, loki, ours, theirs, settings):
    if "selector" in settings:
        settings = {
            "loki": {"url": loki.url, "streams": [{"name": "s", "kind": "node", "node_label": "host", **settings}]}
        }
    add_job(slurm)
    ship(loki, ours, FAILED - 1, XID)
    ship(loki, theirs, END + 5)
    record = site.configure(**settings).answer("1").record
    assert (blame(record.diagnosis), record.provisional) == (BLAMED, None)


@pytest.mark.parametrize("ours_is_shipped", [True, False])
@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        ({"cluster": "lab"}, {"cluster": "other"}),
        ({"cluster": "e1"}, {"cluster": "e2"}),
        ({"host": "gpu-2.east.example"}, {"host": "gpu-7.other.example"}),
        ({"user": "u1"}, {"user": "u2"}),
    ],
)
def test_loki_shows_no_traceback_of_another_job_with_the_same_id(site, slurm, loki, ours, theirs, ours_is_shipped):
    slurm.add("1")
    ship(loki, {"host": "gpu-2", **ours}, END - 3 * HOUR)
    push(loki.url, None, {"job_id": "1", **theirs}, [(at(FAILED), SECRET)])
    if ours_is_shipped:
        push(loki.url, None, {"job_id": "1", **ours}, [(at(FAILED), NO_MODULE)])
    answer = site.answer("1")
    collected = b"".join(item.open().read(9999) for item in answer.outcome.evidence.items)
    assert "secret" not in answer.record.diagnosis.to_json() and b"secret" not in collected and b"u2" not in collected
    decided = ours_is_shipped and ours in ({"cluster": "lab"}, {"user": "u1"})
    assert answer.record.diagnosis.cause == ("app.environment" if decided else "unknown")


@pytest.mark.parametrize(
    ("ours", "domains", "failed"),
    [
        ("gpu-2.east.example", None, True),
        ("gpu-2", None, True),
        ("gpu-2.lab.example", None, False),
        ("gpu-2.east.example", ["east.example"], False),
    ],
)
def test_a_central_syslog_with_two_domains(site, slurm, ours, domains, failed):
    site.configure(files={"node_logs": [f"{slurm.work}/central.log"]}, node_domains=domains)
    add_job(slurm)
    filler = [line(END - HOUR, host=f"login-{number}") for number in range(500)]
    slurm.write("central.log", [*filler, line(FAILED - 1, XID, "gpu-2.other.example"), line(NOW, host=ours)])
    record = site.answer("1").record
    assert (blame(record.diagnosis), record.provisional) == (UNEXPLAINED, "node_files failed" if failed else None)
    assert "node_domains" in errors(record.diagnosis) and "fallen off" not in record.diagnosis.to_json()
    if not failed:
        slurm.write("central.log", [*filler, line(FAILED - 1, XID, ours), line(NOW, host="gpu-2.other.example")])
        diagnosis = site.diagnose("1", refresh=True)
        assert (blame(diagnosis), diagnosis.symptoms[0].evidence[0].line) == (BLAMED, 501)


def test_a_nodes_own_file_that_two_hosts_are_logged_to(site, slurm):
    site.configure(files={"node_logs": [f"{slurm.work}/{{node}}.log"]}, node_domains=["east.example"])
    add_job(slurm)
    slurm.write("gpu-2.log", [line(FAILED - 1, XID, "gpu-2.other.example"), line(NOW, host="gpu-2.east.example")])
    assert blame(site.diagnose("1")) == UNEXPLAINED
    slurm.set(nodes={"gpu-2": "idle"})
    code, out, _ = site.run("diagnose", "--node", "gpu-2", "--json")
    assert (code, "from another cluster" in out, "fallen off" in out) == (0, True, False)


def test_what_was_kept_of_the_other_cluster_does_not_come_back(site, slurm, loki):
    add_job(slurm)
    ship(loki, {"host": "gpu-2.other.example"}, FAILED - 1, XID)
    assert blame(site.diagnose("1")) == BLAMED
    assert blame(site.configure(node_domains=["east.example"]).diagnose("1", refresh=True)) == UNEXPLAINED


@pytest.mark.parametrize("ours_logs", [True, False])
@pytest.mark.parametrize("name", ["syslog", "renamed"])
def test_nor_once_a_selector_excludes_it(site, slurm, loki, name, ours_logs):
    add_job(slurm)
    ship(loki, {"host": "gpu-2", "fleet": "theirs"}, FAILED - 1, XID)
    if ours_logs:
        ship(loki, {"host": "gpu-2", "fleet": "ours"}, END + 5)
    assert blame(site.diagnose("1")) == BLAMED
    stream = {"name": name, "kind": "node", "node_label": "host", "selector": '{job="syslog", fleet="ours"}'}
    site.configure(loki={"url": loki.url, "streams": [stream]})
    assert blame(site.diagnose("1", refresh=True)) == UNEXPLAINED


def test_a_kept_line_that_loki_has_dropped_does_come_back(site, slurm, loki):
    add_job(slurm)
    ship(loki, {"host": "gpu-2"}, FAILED - 1, XID)
    assert blame(site.diagnose("1")) == BLAMED
    with FakeLoki(backfill=True, auth=False) as later:
        ship(later, {"host": "gpu-2", "job": "kept-for-longer"}, FAILED)
        assert blame(site.configure(loki={"url": later.url}).diagnose("1", refresh=True)) == BLAMED


def test_lines_in_doubt_are_not_read_if_loki_does_not_say_what_else_it_holds(site, slurm, loki):
    def intercept(call):
        if "other" in call.params.get("query", ""):
            raise Refusal(400, "too many chunks")

    add_job(slurm)
    ship(loki, {"host": "gpu-2.other.example"}, FAILED - 1, XID)
    loki.intercept = intercept
    record = site.answer("1").record
    assert (blame(record.diagnosis), record.provisional) == (UNEXPLAINED, "loki failed")


def test_a_wrong_domain_is_named(site):
    with pytest.raises(ConfigError, match="what follows a host's name"):
        load_config(site.configure(node_domains=["*.example"]).path)


ECC = "DCGM_FI_DEV_ECC_DBE_VOL_TOTAL"
# The name of each node's one GPU in this cluster and in the other, where only the other's counter moves.
SERIES = {
    "a": (gpu("a", cluster="lab"), gpu("a", cluster="other")),
    "b": (gpu("b.east.example"), gpu("b.other.example")),
    "c": (gpu("c", instance="c.east.example:9400"), gpu("c", instance="c.other.example:9400")),
    "d": (gpu("d"), gpu("d.other.example")),
    "e": (gpu("not-e", cluster="lab"), gpu("e", cluster="other")),
}


@pytest.fixture(scope="module")
def metrics(tmp_path_factory):
    still, moving = {END - HOUR: 0}, {END - HOUR: 0, FAILED - 30: 2}
    found = [
        series(ECC, labels, steps, until=NOW)
        for pair in SERIES.values()
        for labels, steps in zip(pair, (still, moving), strict=True)
    ]
    # One cluster, whose exporters spell a host in two ways.
    found += [series(ECC, gpu("f"), moving, until=NOW)]
    found += [series("node_boot_time_seconds", {"instance": "f.east.example:9100"}, still, until=NOW)]
    with prometheus(tmp_path_factory.mktemp("prometheus"), found) as url:
        yield {"url": url}


@pytest.mark.live
@pytest.mark.parametrize(("node", "decided"), [("a", True), ("b", False), ("c", False), ("d", False), ("e", True)])
def test_prometheus_drains_no_node_for_its_namesake(site, slurm, metrics, node, decided):
    add_job(slurm, nodes=node)
    record = site.configure(prometheus=metrics).answer("1").record
    assert (blame(record.diagnosis), record.provisional) == (UNEXPLAINED, None if decided else "prometheus failed")
    assert ("from another cluster" if decided else "node_domains") in errors(record.diagnosis)


@pytest.mark.live
@pytest.mark.parametrize(("node", "domains"), [("b", ["other.example"]), ("f", None)])
def test_prometheus_still_shows_this_clusters_own_fault(site, slurm, metrics, node, domains):
    add_job(slurm, nodes=node)
    record = site.configure(prometheus=metrics, node_domains=domains).answer("1").record
    assert (blame(record.diagnosis), record.provisional) == (("gpu.memory", [node], [node]), None)

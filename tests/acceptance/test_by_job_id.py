"""`diagnose --job`, `bundle` and `check`, over files, Loki, Prometheus and a remote engine."""

import json
import os
import sqlite3
import time
from datetime import UTC, datetime

import httpx
import pytest

from gpu_attribution.blueprint.core.compression import zstd
from gpu_attribution.blueprint.core.config import load_config
from gpu_attribution.blueprint.core.errors import ConfigError
from helpers.command import attribution
from helpers.fakes.loki import FakeLoki, push
from helpers.fakes.slurm import FakeSlurm
from helpers.servers.processes import free_port
from helpers.servers.prometheus import gpu, prometheus, series, xid_gauge
from helpers.sites import OUT_OF_MEMORY, Site, coverage, errors
from helpers.support import EXAMPLE, ROOT, diagnose_paths, read, verdict

DAY = "2026-07-25"
NODES = ("node-01", "node-02", "node-03")
TOKEN = "hf_" + "aB3" * 11


def at(clock):
    return datetime.fromisoformat(f"{DAY}T{clock}").replace(tzinfo=UTC)


@pytest.fixture
def example(slurm):
    """The NVLink example's job and its own log. Its nodes' logs are left to each test."""
    log = (EXAMPLE / "slurm-75641.out").read_text()
    slurm.add(
        "75641", start=at("10:00:00"), end=at("12:11:00"), log=log, NodeList="node-[01-03]", AllocTRES="gres/gpu=12"
    )


@pytest.fixture
def loki():
    with FakeLoki(backfill=True) as server:
        for node in NODES:
            lines = (EXAMPLE / node / "syslog").read_text().splitlines()
            push(
                server.url,
                "ops",
                {"job": "syslog", "host": f"{node}.dc.example"},
                [(at(line[7:15]), line) for line in lines],
            )
        yield {"url": server.url, "tenant": "ops"}


def dead():
    return {"url": f"http://127.0.0.1:{free_port()}", "retries": 0}


def steps(diagnosis):
    return [
        (each.kind, each.node, each.reason, (each.command or "").replace(" -M lab", "")) for each in diagnosis.actions
    ]


def same_verdict(one, other):
    """Metrics may add the GPU's UUID, and Slurm adds the cluster to commands."""
    return [
        (verdict(each), each.summary, each.confidence, each.origin.link, each.origin.time, steps(each))
        for each in (one, other)
    ]


@pytest.mark.live
def test_the_example_split_over_a_job_log_loki_and_prometheus(site, example, loki, tmp_path):
    crc, bad = "DCGM_FI_DEV_NVLINK_CRC_FLIT_ERROR_COUNT_TOTAL", gpu("node-02", pci_bus_id="00000009:01:00.0")
    samples = [
        series(name, gpu(node, 1), {"09:00:00": 40}, day=DAY)
        for node in NODES
        for name in ("DCGM_FI_DEV_GPU_TEMP", crc)
    ]
    samples += [
        series(crc, bad, {"09:00:00": 0, "12:00:10": 9000}, day=DAY),
        *xid_gauge(bad, {"09:00:00": 0, "12:00:10": 149}, day=DAY),
    ]
    with prometheus(tmp_path / "prometheus", samples) as url:
        whole = site.configure(loki=loki, prometheus={"url": url}).answer("75641").record
        assert site.run("bundle", "--job", "75641", tmp_path / "case")[0] == 0
        without = Site(tmp_path / "other", **site.settings | {"database_url": None, "loki": dead()})
        code, report, _ = without.run("diagnose", "--job", "75641")
    one, other = same_verdict(whole.diagnosis, diagnose_paths(EXAMPLE))
    assert one == other and whole.provisional is None
    assert [coverage(whole.diagnosis, name).status for name in ("job_files", "loki", "prometheus")] == ["ok"] * 3
    assert diagnose_paths(tmp_path / "case").symptoms == whole.diagnosis.symptoms

    [record] = without.stored()
    assert (code, verdict(record.diagnosis), record.diagnosis.confidence) == (0, verdict(whole.diagnosis), "low")
    assert (coverage(record.diagnosis, "loki").status, record.provisional) == ("error", "loki failed")
    assert "Not read" in report and "It may still change: loki failed" in report and "metrics of 3/3 nodes" in report


def test_with_loki_down_it_says_so_blames_no_node_and_is_made_good_by_a_sweep(site, example, loki):
    record = site.configure(loki=dead()).answer("75641").record
    assert (verdict(record.diagnosis)[1::2], record.diagnosis.confidence, record.provisional) == (
        ([], []),
        "medium",
        "loki failed",
    )
    site.configure(loki=loki).sweep()
    one, other = same_verdict(site.stored()[0].diagnosis, diagnose_paths(EXAMPLE))
    assert one == other


def test_a_sweep_publishes_to_loki_once(site, slurm):
    slurm.add("1", log=[OUT_OF_MEMORY])
    with FakeLoki() as server:
        site.configure(outputs={"loki": {"url": server.url, "tenant": "ops"}})
        assert [site.run("sweep")[0] for _ in range(2)] == [0, 0]
        now = time.time_ns()
        query = {"query": '{job="attribution"}', "start": now - 3600 * 10**9, "end": now + 10**9, "limit": 10}
        answer = httpx.get(f"{server.url}/loki/api/v1/query_range", params=query, headers={"X-Scope-OrgID": "ops"})
    [stream] = answer.json()["data"]["result"]
    assert [json.loads(line) for _, line in stream["values"]] == [each.as_dict() for each in site.stored()]


def test_what_loki_has_since_dropped_is_kept(site, example, loki):
    before = site.configure(loki=loki).diagnose("75641")
    after = site.configure(loki=loki | {"tenant": "emptied"}).diagnose("75641", refresh=True)
    assert after.symptoms == before.symptoms


@pytest.mark.slow
def test_a_remote_engine_and_a_bundle_give_the_same_bytes(site, example, loki, tmp_path):
    here = site.configure(loki=loki, timezone="Etc/UTC").diagnose("75641").to_json()
    assert site.run("bundle", "--job", "75641", tmp_path / "case")[0] == 0
    assert diagnose_paths(tmp_path / "case" / "input").to_json() == here
    assert attribution("eval", tmp_path / "case")[:2] == (
        0,
        "high confidence: 1/1 right (100%), 0 false blames\n1/1 right (100%), 0 false blames, 0 not diagnosed\n",
    )
    assert site.run("bundle", "--job", "75641", tmp_path / "case")[0] == 2

    with Site(tmp_path / "remote", server={"write_tokens": ["w" * 16]}).serving() as remote:
        answer = site.configure(engine={"url": str(remote.base_url), "token": "w" * 16}).answer("75641", refresh=True)
        assert (answer.outcome.timeline, answer.record.diagnosis.to_json()) == (None, here)
        refused = site.configure(engine={"url": str(remote.base_url)}).answer("75641", refresh=True).record
    assert (refused.diagnosis.cause, refused.provisional) == ("nvlink.signal_integrity", "engine failed")
    assert "401" in errors(refused.diagnosis)


def test_secrets_are_neither_shown_nor_stored(site, slurm, tmp_path):
    log = [f"+ export HF_TOKEN={TOKEN}", f"RuntimeError: 401 for https://me:hunter2@hub.example with {TOKEN}"]
    slurm.add("1", log=log, JobName=f"run {TOKEN}", SubmitLine=f"sbatch --export=HF_TOKEN={TOKEN} train.sh")
    site.configure(outputs={"jsonl": {"path": tmp_path / "out.jsonl"}})
    shown = [site.run("diagnose", "--job", "1", *flags)[1] for flags in ((), ("--json", "--explain"))]
    shown += [site.run("bundle", "--job", "1", tmp_path / "case")[1], attribution("diagnose", slurm.work)[1]]
    with sqlite3.connect(site.folder / "store.db") as store:
        packed = store.execute("SELECT body FROM diagnoses UNION ALL SELECT content FROM evidence").fetchall()
        stored = [*(zstd.decompress(blob).decode() for (blob,) in packed), *store.iterdump()]
    everything = "".join(
        [*shown, *stored, (tmp_path / "out.jsonl").read_text(), *map(bytes.decode, read(tmp_path / "case").values())]
    )
    assert len(packed) == 4 and all("RuntimeError: 401" in text for text in shown)
    assert "hunter2" not in everything and TOKEN[:12] not in everything


def test_with_no_configuration_it_asks_the_slurm_on_path_and_stores_in_the_data_folder(tmp_path):
    slurm = FakeSlurm(tmp_path)
    slurm.add("1", log=[OUT_OF_MEMORY])
    environment = os.environ | {"PATH": f"{slurm.bin}:{os.environ['PATH']}", "XDG_DATA_HOME": str(tmp_path / "data")}
    first, second = (attribution("diagnose", "--job", "1", "--json", env=environment) for _ in range(2))
    assert (first[0], json.loads(first[1])["cause"], first[1]) == (
        0,
        "app.gpu_oom",
        second[1],
    ) and "--refresh" in second[2]
    assert (tmp_path / "data" / "gpu-attribution" / "attribution.db").exists()
    assert attribution("diagnose", "--job", "2", env=environment)[0] == 2
    code, _, err = attribution("diagnose", "--job", "1", env=environment | {"PATH": str(tmp_path)})
    assert (code, "sacct is not on PATH" in err) == (1, True)


def test_a_store_that_cannot_be_opened_does_not_cost_the_diagnosis(site, slurm):
    slurm.add("1", log=[OUT_OF_MEMORY])
    code, out, err = site.run(
        "diagnose", "--job", "1", "--json", ATTRIBUTION_DATABASE_URL=f"sqlite:///{site.path}/store.db"
    )
    assert (code, json.loads(out)["id"], json.loads(out)["cause"], "not stored" in err) == (
        0,
        None,
        "app.gpu_oom",
        True,
    )


def test_a_window_from_the_command_line_and_the_bundle_of_one(site, tmp_path):
    site.configure(files={"node_logs": [f"{EXAMPLE}/{{node}}/syslog"]}, timezone="Asia/Tokyo")
    window = ("--nodes", "node-[01-03]", "--start", f"{DAY}T10:00", "--end", f"{DAY} 12:11:00")
    found = json.loads(site.run("diagnose", *window, "--json")[1])
    assert (found["responsible_nodes"], found["origin"]["time"]) == (["node-02"], f"{DAY}T03:00:00Z")
    assert site.run("bundle", *window, tmp_path / "case")[0] == 0
    assert diagnose_paths(tmp_path / "case").origin.time == at("03:00:00")


def test_check_says_what_to_fix(site, slurm):
    slurm.add("1", log=["fine"])
    slurm.add("2", UID=os.getuid() + 1, log=["another user's"])
    slurm.add("3", log=["fine"])
    slurm.add("4")
    site.configure(
        loki=dead(),
        prometheus=dead(),
        engine=dead(),
        files={"node_logs": [f"{slurm.work}/{{node}}"]},
        outputs={"jsonl": {"path": slurm.work / "no" / "x"}},
    )
    code, out, _ = site.run("check", "--json")
    checks = json.loads(out)["checks"]
    assert code == 1
    assert {each["subject"] for each in checks if each["status"] == "failed" and each["fix"]} == {
        "node_files",
        "loki",
        "prometheus",
        "engine",
        "output jsonl",
    }
    [logs] = [each for each in checks if each["subject"] == "job_files"]
    assert (
        "2 of 4 recent jobs (50%)" in logs["summary"]
        and "files.roots" in logs["fix"]
        and "files.job_logs" in logs["fix"]
    )


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("[loki]\nadress = 'x'\nurl = 'http://a'", "loki.adress: unknown key"),
        ("[loki]\nurl = 'loki:3100'", "loki.url: should be an address"),
        ("settle = 'soon'", "settle: should be a length of time"),
        ("timezone = 'Mars'", "unknown time zone"),
        ("[files]\nnode_logs = ['/logs/{host}']", "{host} is not a placeholder"),
        ("[files]\njob_logs = ['{job_id}.out']", "absolute path"),
        ("[server]\nread_tokens = ['hunter2']", "16 or more"),
        ("_env_file = 'x'", "unknown key"),
        ("[server", "not valid TOML"),
    ],
)
def test_a_wrong_configuration_is_named(tmp_path, text, message):
    (tmp_path / "a.toml").write_text(text)
    with pytest.raises(ConfigError) as raised:
        load_config(tmp_path / "a.toml")
    assert message in str(raised.value) and "a.toml" in str(raised.value) and "hunter2" not in str(raised.value)


def test_variables_override_single_keys(tmp_path, monkeypatch):
    (tmp_path / "a.toml").write_text("settle = '5m'\n[loki]\nurl = 'http://a'\ntenant = 'one'\n")
    variables = {
        "LOKI__TENANT": "2",
        "SETTLE": "1h30m",
        "SERVER__READ_TOKENS": f"{'a' * 16},{'1' * 16}",
        "SLURM__CLUSTERS": '["a"]',
    }
    for name, value in variables.items():
        monkeypatch.setenv(f"ATTRIBUTION_{name}", value)
    config = load_config(tmp_path / "a.toml")
    assert (config.loki.url, config.loki.tenant, config.settle.total_seconds()) == ("http://a", "2", 5400)
    assert (len(config.server.read_tokens), config.slurm.clusters) == (2, ("a",))


def test_the_shipped_configuration_loads():
    config = load_config(ROOT / "deploy" / "attribution.toml")
    assert config.files.node_logs and config.database().startswith("sqlite:////var/lib/")

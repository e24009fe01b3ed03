"""A diagnosis under other settings than the site's is computed, and stores nothing. The jobs are synthetic."""

import json
from datetime import UTC, datetime, timedelta

import pytest

from helpers.builders.corrected_jobs import NO_SEAT, SEAT_RULE
from helpers.sites import contents_of
from helpers.support import write

END = datetime.now(UTC).replace(microsecond=0) - timedelta(minutes=10)
XID = "NVRM: Xid (PCI:0000:3b:00): 79, pid=7, name=python, GPU has fallen off the bus."


@pytest.fixture
def rules(tmp_path):
    return write(tmp_path / "rules", {"site.toml": SEAT_RULE})


@pytest.fixture
def lab(site, slurm):
    """Only the site's rule explains job 1. Job 2 lost a GPU."""
    slurm.add("1", log=[NO_SEAT.format(0, 1, 3)], NodeList="gpu-[5-6]")
    slurm.add("2", end=END, log=["RuntimeError: CUDA error: unspecified launch failure"])
    (site.folder / "syslog").write_text(f"{END - timedelta(seconds=5):%Y-%m-%d %H:%M:%S} gpu-1 kernel: {XID}\n")
    return site.configure(
        files={"node_logs": [site.folder / "syslog"]}, outputs={"jsonl": {"path": site.folder / "out.jsonl"}}
    )


def diagnose(site, job, *flags, **variables):
    code, out, err = site.run("diagnose", "--job", job, "--json", *flags, **variables)
    assert code == 0, err
    return json.loads(out) | {"log": err}


def published(site):
    file = site.folder / "out.jsonl"
    return [json.loads(line)["cause"] for line in file.read_text().splitlines()] if file.exists() else []


@pytest.mark.parametrize("swept", [False, True])
def test_a_trial_of_rules_is_computed_and_changes_no_row_until_it_is_asked_to(lab, rules, swept):
    if swept:
        lab.sweep()
    before = contents_of(lab.database), published(lab)
    for more in ((), ("--refresh", "--explain", "--baseline", "2")):
        tried = diagnose(lab, "1", "--rules", rules, *more)
        assert (tried["cause"], tried["id"], tried["supersedes"]) == ("app.environment", None, None)
        assert "a trial with --rules" in tried["log"] and "--store" in tried["log"]
    assert (contents_of(lab.database), published(lab)) == before
    assert diagnose(lab, "1")["cause"] == "app.exception"
    stored = diagnose(lab, "1", "--rules", rules, "--store", "--baseline", "2")
    assert (diagnose(lab, "1")["id"], published(lab)[-1]) == (stored["id"], "app.environment")
    assert len(lab.stored(job_id="2")) == swept


def test_no_other_command_stores_what_it_tries(lab, rules, tmp_path, slurm):
    lab.sweep()
    before = contents_of(lab.database), published(lab)
    for call in (
        ("diagnose", "--job", "2"),
        ("diagnose", "--nodes", "gpu-1", "--start", (END - timedelta(minutes=5)).isoformat(), "--end", END.isoformat()),
        ("diagnose", slurm.work / "slurm-1.out", "--baseline", "2"),
        ("diagnose", "--node", "gpu-1"),
        ("bundle", "--job", "2", tmp_path / "bundle"),
    ):
        assert lab.run(*call, "--timezone", "Asia/Tokyo", "--rules", rules)[0] == 0
        assert (contents_of(lab.database), published(lab)) == before, call


@pytest.mark.slow
@pytest.mark.parametrize(
    ("in_file", "variable", "value", "is_trial"),
    [
        ({}, "ATTRIBUTION_TIMEZONE", "Asia/Tokyo", True),
        ({"timezone": None}, "ATTRIBUTION_TIMEZONE", "Asia/Tokyo", True),
        ({"timezone": None}, "TZ", "Pacific/Chatham", True),
        ({}, "ATTRIBUTION_RULES", "{rules}", True),
        ({}, "ATTRIBUTION_FILES__NODE_LOGS", '["{rules}/none"]', True),
        ({}, "attribution_files", '{{"node_logs": []}}', True),
        ({}, "TZ", "Pacific/Chatham", False),
        ({}, "ATTRIBUTION_TIMEZONE", "UTC", False),
        ({}, "ATTRIBUTION_FILES__MAX_LOG_MIB", "64", False),
        ({}, "ATTRIBUTION_SLURM__RETRIES", "1", False),
        ({"server": {"port": 1}}, "ATTRIBUTION_SERVER__PORT", "2", False),
    ],
)
def test_a_variable_that_departs_from_the_file_makes_a_trial(lab, rules, in_file, variable, value, is_trial):
    found = diagnose(lab.configure(**in_file), "2", "--refresh", **{variable: value.format(rules=rules)})
    assert (found["id"] is None, f"a trial with {variable}" in found["log"]) == (is_trial, is_trial)
    assert len(lab.stored()) == (not is_trial)


def test_with_no_file_the_variables_are_the_configuration(lab, slurm, rules):
    variables = {"DATABASE_URL": lab.settings["database_url"], "SLURM__BIN_FOLDER": slurm.bin, "RULES": rules}
    diagnose(lab, "1", ATTRIBUTION_CONFIG="", **{f"ATTRIBUTION_{name}": str(each) for name, each in variables.items()})
    assert [each.diagnosis.cause for each in lab.stored()] == ["app.environment"]


@pytest.mark.slow
def test_what_the_sites_remote_engine_did_not_judge_is_a_trial(lab, rules):
    with lab.serving() as remote:
        lab.configure(engine={"url": str(remote.base_url)})
        assert diagnose(lab, "1", "--explain")["id"] is None
        assert diagnose(lab, "1", "--rules", rules)["cause"] == "app.environment"
    assert lab.stored() == []


def test_a_trial_reads_kept_evidence_and_is_governed_by_a_correction(lab, slurm, rules):
    lab.sweep()
    (slurm.work / "slurm-1.out").unlink()
    assert lab.run("correct", "--job", "1", "--cause", "storage.full", "--reason", "the disk was full")[0] == 0
    tried = diagnose(lab, "1", "--rules", rules)
    assert (tried["id"], tried["cause"], tried["engine_verdict"]["cause"]) == (None, "storage.full", "app.environment")


@pytest.mark.parametrize("call", [("a.log",), ("--node", "gpu-1"), ("--job", "1", "--server", "not-a-url")])
def test_store_is_refused_where_nothing_would_be_stored(site, call):
    code, _, err = site.run("diagnose", *call, "--store")
    assert code == 2 and ("--store is for" in err or "--node goes only with" in err)

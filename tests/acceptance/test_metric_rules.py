"""A site's own [[metric]] tables."""

import pytest

from gpu_attribution.blueprint import diagnose
from gpu_attribution.engine import RuleError
from gpu_attribution.rules.loading.catalog import load_ruleset
from helpers.command import attribution
from helpers.servers.prometheus import gpu, response, series
from helpers.support import job, write

LEAK = """
[[metric]]
id = "coolant-leak"
names = ["bmc_leak_detected"]
kind = "flag"
role = "cause"
cause = "gpu.thermal"
node_labels = ["target"]
fields.sensor = ["{sensor}"]
summary = "the sensor {sensor} is wet"
matches = ["0 1"]
"""
HARMLESS_ECC = '[[metric]]\nid = "gpu-double-bit-errors"\nnames = ["DCGM_FI_DEV_ECC_DBE_VOL_TOTAL"]\nkind = "counter"'


def judged(tmp_path, rules, name, labels):
    moves = response([series(name, labels, {"09:45:00": 0, "12:00:00": 1})])
    write(tmp_path, {"rules/site.toml": rules, "job/job.toml": job(), "job/metrics.json": moves})
    return diagnose(tmp_path / "job", rules=tmp_path / "rules")


def test_a_site_adds_a_metric(tmp_path):
    diagnosis = judged(tmp_path, LEAK, "bmc_leak_detected", {"target": "gpu-3", "sensor": "tray"})
    assert diagnosis.summary == "Job 77 failed: GPU overheating on gpu-3 (the sensor tray is wet)."


@pytest.mark.parametrize("rules", ['disable = ["gpu-double-bit-errors"]', HARMLESS_ECC])
def test_a_site_disables_or_replaces_one(tmp_path, rules):
    assert judged(tmp_path, rules, "DCGM_FI_DEV_ECC_DBE_VOL_TOTAL", gpu("gpu-2")).cause == "unknown"


@pytest.mark.parametrize(
    ("old", "new", "problem"),
    [
        ("gpu.thermal", "gpu.wet", "unknown cause"),
        ('"flag"', '"gauge"', "kind"),
        ("fields.sensor", "fields.probe", "none named 'sensor'"),
        ("matches", "at_least = 3\nmatches", "only for kind"),
        ("matches", 'decoder = "xid"\nmatches', "does not read series"),
        ('"flag"', '"code"\nheartbeat = "pulse"', "unknown heartbeat"),
    ],
)
def test_a_wrong_table_is_named_with_its_line(tmp_path, old, new, problem):
    with pytest.raises(RuleError, match=f"site.toml:2: metric coolant-leak: .*{problem}"):
        load_ruleset([write(tmp_path, {"site.toml": LEAK.replace(old, new)})])


def test_the_command_lists_shows_and_checks_metrics(tmp_path):
    write(tmp_path, {"site.toml": LEAK + 'ignores = ["0 0 1"]'})
    assert "coolant-leak" in attribution("rules", "list", "--rules", tmp_path)[1]
    assert "Metric xid-gauge" in attribution("rules", "show", "DCGM_FI_DEV_XID_ERRORS")[1]
    code, output, _ = attribution("rules", "check", "--rules", tmp_path)
    assert (code, output.splitlines()[:-1]) == (
        1,
        [f"{tmp_path}/site.toml:12: coolant-leak: should ignore, but matches: 0 0 1"],
    )

"""A site's own causes, defined in one TOML file, take part in everything that built-in causes do."""

import json
import re
from dataclasses import replace

import pytest

from gpu_attribution.engine import RuleError
from gpu_attribution.rules.loading.catalog import load_ruleset
from gpu_attribution.rules.loading.causes import INHERITED_KEYS
from helpers.builders import history_jobs, node_logs
from helpers.builders.corrected_jobs import say
from helpers.builders.node_logs import END, FAILED, HOUR, blame, line
from helpers.support import ROOT, findings, ruleset, write

pytest_plugins = ["helpers.builders.alert_jobs"]

RULES = r"""
[[cause]]
id = "site.coolant"
title = "coolant leak"
sub_domain = "hardware"
restart = "other_nodes"
blames_node = true
drain = true
hardware_only = true
action = "resubmit"
advice = "Resubmit on other nodes."
repair = ["save-kernel-log", "dry-the-tray", "run-diagnostics"]
explains.node = ["site.pump_alarm"]

[[repair_step]]
id = "dry-the-tray"
kind = "inspect_hardware"
reason = "Dry the tray, and replace its coupling."
command = "leakctl status --format {name}"

[[signature]]
id = "coolant-leak"
pattern = 'leakd: sensor (?P<sensor>\w+) is wet'
log = "node"
role = "cause"
cause = "site.coolant"
matches = ["leakd: sensor 2 is wet"]

[[cause]]
id = "site.pump_alarm"
title = "stopped by the trainer's own guard"
sub_domain = "application"
restart = "fix_first"
action = "fix_job"
advice = "Look at the guard's thresholds."

[[signature]]
id = "guard-tripped"
pattern = 'guard tripped'
role = "cause"
cause = "site.pump_alarm"
weight = "vague"
matches = ["guard tripped"]

[[cause]]
id = "site.stall"
title = "stalled trainer"
sub_domain = "application"
restart = "unknown"
may_be_node_fault = true
action = "collect_evidence"
advice = "Run it again."

[[signature]]
id = "trainer-stalled"
pattern = 'trainer made no progress'
role = "cause"
cause = "site.stall"
matches = ["trainer made no progress"]

[[cause]]
id = "site.cache"
title = "dataset cache lost"
sub_domain = "system_software"
component = "storage"
restart = "fix_first"
action = "check_storage"
advice = "Restart the cache."

[[signature]]
id = "cache-lost"
pattern = 'datacache: lease expired'
role = "cause"
cause = "site.cache"
matches = ["datacache: lease expired"]
"""
LEAK = "leakd: sensor 2 is wet"
USERS = ("ann", "bob", "cy", "dee", "eve", "fay")


@pytest.fixture
def site(site, tmp_path):
    return site.configure(rules=[write(tmp_path / "rules", {"site.toml": RULES})])


def steps(diagnosis):
    return [action.kind for action in diagnosis.actions if action.node]


def test_it_is_drained_repaired_and_alerted(fleet):
    job = fleet.establish().killed("gpu-1", 600, LEAK)
    assert fleet.sweep() == [("node", ["gpu-1"], 1)]
    diagnosis = fleet.site.diagnose(job)
    assert steps(diagnosis) == ["drain_node", "save_logs", "inspect_hardware", "run_diagnostics", "return_node"]
    assert "ssh -- gpu-1 leakctl status --format '{name}'" in [action.command for action in diagnosis.actions]
    assert fleet.receiver.taken[0]["diagnosis"]["cause"] == "site.coolant"


def test_an_operator_who_names_it_gets_its_repair_steps(site):
    fleet = history_jobs.Fleet(site)
    job = fleet.run(2, "ann")
    assert (
        site.run("correct", "--job", job.workload.id, "--cause", "site.coolant", "--nodes", "gpu-1", "--reason", "wet")[
            0
        ]
        == 0
    )
    [record] = site.stored(cause="site.coolant")
    assert "inspect_hardware" in steps(record.diagnosis)


def test_the_second_look_waits_for_the_log_of_a_node_that_may_show_it(site, slurm):
    site.configure(files={"node_logs": [f"{slurm.work}/hosts/{{node}}/syslog"]})
    node_logs.add_job(slurm, error="guard tripped")
    before = [line(END - HOUR), line(END - 100)]
    slurm.write("hosts/gpu-2/syslog", before)
    first = site.answer("1").record
    assert first.diagnosis.cause == "site.pump_alarm" and "gpu-2 does not reach the failure" in first.provisional
    slurm.write("hosts/gpu-2/syslog", [*before, line(FAILED - 1, f"kernel: {LEAK}"), line(END + 30)])
    assert blame(site.diagnose("1")) == ("site.coolant", ["gpu-2"], ["gpu-2"])


@pytest.mark.parametrize(("hardware_only", "suspects"), [("true", ["gpu-3"]), ("false", [])])
def test_one_users_jobs_make_a_suspect_only_if_no_program_can_cause_it(site, hardware_only, suspects):
    write(site.settings["rules"][0], {"site.toml": RULES.replace("only = true", f"only = {hardware_only}")})
    fleet = history_jobs.Fleet(site)
    for day in range(1, 6):
        fleet.run(24 * day, "ann", "gpu-3", kernel={"gpu-3": [LEAK]})
    survey = json.loads(site.run("fleet", "suspects", "--json")[1])
    assert [each["name"] for each in survey["suspects"]] == suspects


def test_failures_that_a_node_may_cause_enter_its_history(site):
    fleet = history_jobs.Fleet(site)
    for day, user in enumerate(USERS, 2):
        fleet.run(24 * day, user, "gpu-1", state="COMPLETED", hours=400)
        fleet.run(24 * day, user, "gpu-5", ["trainer made no progress"])
        fleet.run(24 * day, user, "gpu-6", ["guard tripped"])
    assert (fleet.suspects(), fleet.survey().failures) == ([("node", "gpu-5")], len(USERS))
    assert "history.node" in findings(fleet.run(1, "gus", "gpu-5", ["trainer made no progress"]))


def test_failures_of_a_shared_component_are_one_incident(site):
    fleet = history_jobs.Fleet(site)
    for number, user in enumerate(USERS, 1):
        fleet.run(5, user, f"gpu-{number}", ["datacache: lease expired"])
    [incident] = fleet.survey().incidents
    assert (incident.kind, incident.cause, incident.job_count) == ("file_system", "site.cache", len(USERS))


def test_stored_jobs_still_count_once_their_cause_is_no_longer_defined(site):
    fleet = history_jobs.Fleet(site)
    for day, user in enumerate(USERS, 1):
        fleet.run(24 * day, user, "gpu-3", kernel={"gpu-3": [LEAK]})
    fleet.reconfigure(rules=None)
    say(site, fleet.answer.record)
    assert fleet.suspects() == [("node", "gpu-3")]


def test_copies_of_the_built_in_causes_keep_the_attributes_that_they_leave_out(tmp_path):
    text = (ROOT / "rules/gpu_attribution/rules/data/causes.toml").read_text().partition("[[repair_step]]")[0]
    copies = re.sub(rf"(?m)^(?:{'|'.join(INHERITED_KEYS)}) = .*\n", "", text)
    causes = load_ruleset([write(tmp_path, {"causes.toml": copies})]).causes
    for built_in in ruleset().causes.values():
        assert causes[built_in.id].from_site
        assert replace(causes[built_in.id], file=built_in.file, line=built_in.line, from_site=False) == built_in


def test_a_site_replaces_a_repair_step_of_the_built_in_causes(tmp_path):
    own = load_ruleset([write(tmp_path, {"site.toml": RULES.replace("dry-the-tray", "reboot")})])
    [reset] = [step for step in own.causes["gpu.memory"].steps if step.id == "reset-gpu"]
    assert reset.fallback_step.command.startswith("leakctl") and reset.fallback_step in own.causes["host.kernel"].steps


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"save-kernel-log"', '"save-log"', "site.toml:2: cause site.coolant: unknown repair step 'save-log'"),
        ('"inspect_hardware"', '"drain_node"', "site.toml:15: repair_step dry-the-tray: kind: input should be"),
        ("command =", 'fallback = "mop"\ncommand =', "site.toml:15: .* unknown repair step 'mop'"),
        ('"storage"', '"disk"', "cause site.cache: component: input should be"),
    ],
)
def test_a_mistake_is_named_with_its_line(tmp_path, old, new, message):
    with pytest.raises(RuleError, match=message):
        load_ruleset([write(tmp_path, {"site.toml": RULES.replace(old, new)})])

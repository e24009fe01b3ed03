"""Each case of a rule keeps its own id: a diagnosis names it, and a site disables or replaces it alone."""

import pytest

from gpu_attribution.blueprint import diagnose
from gpu_attribution.rules.correlation.scope.neighbours import names_another_job
from helpers.support import DAY, write

JOB = f'id = "77"\nstate = "FAILED"\nnodes = "gpu-1"\nstart = {DAY}T10:00:00Z\nend = {DAY}T12:00:02Z\n'
ERRORS = f"""\
{DAY}T12:00:00+0000 gpu-1 slurmstepd[9]: error: Detected 1 oom_kill event in StepId=78.0. Some of the step tasks have been OOM Killed.
{DAY}T12:00:00+0000 gpu-1 backup[8]: OSError: [Errno 28] No space left on device
"""
REPLACEMENT = """\
from gpu_attribution.engine import Phase, rule, unrelated

@rule(Phase.SCOPE)
def names_another_job(job):
    return [unrelated(event, "the site says so") for event in job.candidates if "job" in event.fields]
"""


@pytest.fixture
def job(tmp_path):
    return write(tmp_path / "job", {"job.toml": JOB, "slurm-77.out": "starting\n", "gpu-1/syslog": ERRORS})


def test_a_diagnosis_names_the_cases_that_fired(job):
    assert diagnose(job).rules_fired[:2] == ("names_another_job", "another_program")


def test_a_site_disables_one_case_and_keeps_the_others(job, tmp_path):
    site = write(tmp_path / "site", {"off.toml": 'disable = ["names_another_job"]'})
    fired = diagnose(job, rules=site).rules_fired
    assert "names_another_job" not in fired
    assert "another_program" in fired


def test_a_site_replaces_one_case_in_its_place(job, tmp_path):
    diagnosis = diagnose(job, rules=write(tmp_path / "site", {"own.py": REPLACEMENT}))
    assert diagnosis.rules_fired[:2] == ("names_another_job", "another_program")
    assert "the site says so" in {symptom.reason for symptom in diagnosis.symptoms}


def test_a_case_is_located_at_its_own_definition():
    assert "scope/neighbours.py:" in names_another_job.place

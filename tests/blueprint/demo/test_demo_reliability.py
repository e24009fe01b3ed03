"""The demo's jobs and outages give the reliability page something to show."""

from datetime import UTC, datetime

import pytest

from gpu_attribution.blueprint.core.config import Config
from gpu_attribution.blueprint.demo import schedule
from gpu_attribution.blueprint.demo.evidence import make_evidence
from gpu_attribution.blueprint.demo.fleet import record_gpu_models, record_outages
from gpu_attribution.blueprint.demo.submissions import PRETRAINING
from gpu_attribution.blueprint.diagnosis.from_files import analyse_evidence
from gpu_attribution.blueprint.fleet.reliability.report import build_report, last_days
from gpu_attribution.blueprint.store.diagnoses import Diagnoses
from helpers.support import ruleset

pytestmark = pytest.mark.slow


def test_every_part_of_the_report_is_filled(site):
    now = datetime.now(UTC).replace(microsecond=0)
    jobs = schedule.month(now)
    record_gpu_models(site.database)
    for job in (job for job in jobs if job.project is PRETRAINING):
        Diagnoses(site.database).save(analyse_evidence(make_evidence(job), ruleset()).diagnosis, ruleset().causes)
    record_outages(site.database, jobs, now)
    found = build_report(site.database, Config(), last_days(28))
    assert [group.name for group in found.by["gpu_model"]] == ["gb200"]
    assert found.total.measured_share > 0.9 and found.total.unproductive.recoveries > 0
    assert found.best_intervals[0].stall_measured and not found.completeness.gaps
    assert 1 < found.nodes.total.faults_per_1000_node_days.value < 7 and found.nodes.previous.faults

"""Stores for the dashboard's tests."""

import time
from dataclasses import replace
from datetime import UTC, datetime, timedelta

from gpu_attribution.blueprint.store.diagnoses import Diagnoses
from helpers.support import EXAMPLE, diagnose, diagnose_paths, ruleset

MARKUP = """"><img src=x onerror=alert(1)></script><script>alert(2)</script>{{7*7}}"""
FORMULA = '=HYPERLINK("http://x.example";"y")'


def stored(site, diagnosis, hours_ago=1.0, hours=2, **workload):
    """As if the job had ended lately."""
    end = datetime.fromtimestamp(int(time.time()), UTC) - timedelta(hours=hours_ago)
    workload = replace(diagnosis.workload, start=end - timedelta(hours=hours), end=end, **workload)
    return Diagnoses(site.database).save(replace(diagnosis, workload=workload), ruleset().causes)[0]


def nvlink():
    return diagnose_paths(EXAMPLE)


def success():
    return diagnose({"job.toml": 'id = "1"\nstate = "COMPLETED"\nnodes = "node-[01-02]"\ngpus_per_node = 4'})


def with_markup():
    """Markup in a log's line and name; the caller puts it in the workload."""
    files = {"<b onclick=x>.log": [f"[rank1]: ValueError: {MARKUP}"], "job.toml": 'state = "FAILED"\nnodes = "node-01"'}
    return diagnose(files)

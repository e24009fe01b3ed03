"""Synthetic attempts for the reliability report, placed by the hour after the start of March 2026."""

from dataclasses import replace
from datetime import UTC, datetime, timedelta
from functools import cache

from gpu_attribution.blueprint.core.config import load_config
from gpu_attribution.blueprint.core.periods import Period
from gpu_attribution.blueprint.fleet.reliability.report import build_report
from gpu_attribution.blueprint.store.diagnoses import Diagnoses
from gpu_attribution.engine import Workload
from helpers.support import OFF_THE_BUS, diagnose, job, kernel, raised, ruleset

MARCH = datetime(2026, 3, 1, tzinfo=UTC)
_FILES = {
    "none": {"job.toml": job("COMPLETED")},
    "unknown": {"job.toml": job()},
    "app.exception": {"job.toml": job(), "out.log": raised(0, "ValueError: bad batch")},
    "gpu.off_bus": {"job.toml": job(), "syslog": [kernel("12:10:00", "gpu-2", OFF_THE_BUS)]},
    "scheduler.time_limit": {"job.toml": job("TIMEOUT")},
    "scheduler.cancelled": {"job.toml": job("CANCELLED")},
}


def at(hours):
    return MARCH + timedelta(hours=hours)


def second(hours):
    return int(at(hours).timestamp())


@cache
def _verdict(cause):
    diagnosis = diagnose(_FILES[cause])
    assert diagnosis.cause == cause
    return diagnosis


def attempt(name, start, end, cause="none", gpus=80, training=None, **workload):
    nodes = tuple(f"gpu-{number}" for number in range(max(1, gpus // 8)))
    stated = {"id": str(name), "cluster": "lab", "start": at(start), "end": end and at(end), "nodes": nodes}
    return replace(_verdict(cause), workload=Workload(**stated | {"gpu_count": gpus} | workload), training=training)


def store(site, *attempts):
    diagnoses = Diagnoses(site.database)
    for each in attempts:
        diagnoses.save(each, ruleset().causes)


def report(site, first=0, days=10, **options):
    period = Period(second(24 * first), second(24 * (first + days)))
    return build_report(site.database, load_config(site.path), period, **options)

"""Moving every clock to another zone or date changes no verdict. The seeds are fixed."""

import random
import re
from dataclasses import replace
from datetime import UTC, datetime, timedelta
from zoneinfo import ZoneInfo, available_timezones

import pytest

from helpers.builders.clock_jobs import (
    BOOT,
    DAY,
    ECC,
    FORMS,
    HOUR,
    LOST,
    NO_GPU,
    ROUTINE,
    SPARED,
    Job,
    lost_at,
    outcome,
)
from helpers.support import CASES, diagnose, raised, read, verdict

pytestmark = pytest.mark.slow

ZONES = [ZoneInfo(name) for name in sorted(available_timezones()) if "/" in name]
RECORDS = ("named", "named utc", "offset", "utc", "zoneless", "sacct", "none")
EARLY = (-3 * HOUR, ROUTINE)

# Each is given a job, and returns it as it ran, its log, gpu-2's lines, gpu-1's lines and the verdict.
STORIES = {
    "a loss stalls the job": lambda job: (job, job.stall(), [EARLY, lost_at(0)], [EARLY], LOST),
    "another node's older loss": lambda job: (
        job,
        job.stall(),
        [EARLY, lost_at(0)],
        [lost_at(-5 * HOUR), (-5 * HOUR + 300, BOOT)],
        LOST,
    ),
    "a loss hours before": lambda job: (job, job.stall(), [lost_at(-5 * HOUR), (-4 * HOUR, BOOT)], [EARLY], SPARED),
    "a loss days after": lambda job: (job, job.stall(), [EARLY, lost_at(2 * DAY)], [EARLY], SPARED),
    "a survived fault": lambda job: (job, job.stall(), [EARLY, (-HOUR - 60, ECC)], [EARLY], SPARED),
    "a slow clock": lambda job: (replace(job, ended=30), job.crash(), [EARLY, lost_at(-200)], [EARLY], LOST),
    "a fast clock": lambda job: (replace(job, ended=30), job.crash(), [EARLY, lost_at(200)], [EARLY], LOST),
    "a loss before the job": lambda job: (
        replace(job, began=-30, ended=10),
        [f"{job.at(-20):%F %T} starting", *raised(9, NO_GPU)],
        [EARLY, lost_at(-HOUR)],
        [EARLY],
        LOST,
    ),
}


def across_new_year(draw, zone):
    """A time such that midnight falls anywhere from hours before the job to just after it."""
    return datetime(draw.randrange(2024, 2031), 1, 1, tzinfo=zone) + timedelta(seconds=draw.randrange(-900, 6 * HOUR))


def any_day(draw, zone):
    """Any day but those on which the clocks change, when a log's times can be ambiguous."""
    while True:
        time = datetime(2026, 1, 1, tzinfo=UTC) + timedelta(seconds=draw.randrange(3 * 365 * DAY))
        if len({(time + timedelta(days=days)).astimezone(zone).utcoffset() for days in (-1, 3)}) == 1:
            return time


@pytest.mark.parametrize("when", [any_day, across_new_year])
@pytest.mark.parametrize("story", STORIES)
def test_no_zone_date_or_form_changes_a_verdict(story, when):
    draw = random.Random(f"{story} {when.__name__}")
    for _ in range(25):
        zone, record, form = draw.choice(ZONES), draw.choice(RECORDS), draw.choice(list(FORMS))
        job, out, lines, other, expected = STORIES[story](Job(when(draw, zone), zone))
        files = job.files(out, *lines, record=record, form=form, other=other)
        assert outcome(files) == expected, (job, record, form)


_ISO = re.compile(rb"(\d{4}-\d\d-\d\d)([T _])(\d\d:\d\d:\d\d)([.,]\d+)?(Z\b|\+00:?00)?")
_SYSLOG = re.compile(rb"^(Mar [ \d]\d \d\d:\d\d:\d\d)", re.MULTILINE)
_GLOG = re.compile(rb"(\[?)([IWE])(0?3\d\d \d\d:\d\d:\d\d)")


def moved(text, by, zone):
    """The same log, had the job run `by` later at a site in `zone`."""

    def later(written, form):
        return (datetime.strptime(written.decode(), form).replace(tzinfo=UTC) + by).astimezone(zone)

    def iso(match):
        time = later(match[1] + match[3], "%Y-%m-%d%H:%M:%S")
        offset = time.isoformat()[19:] if match[5] else ""
        return f"{time:%F}{match[2].decode()}{time:%T}{(match[4] or b'').decode()}{offset}".encode()

    def syslog(match):
        time = later(b"2026 " + match[1], "%Y %b %d %H:%M:%S")
        return f"{time:%b} {time.day:2} {time:%T}".encode()

    def glog(match):
        time = later(b"2026" + match[3].zfill(13), "%Y%m%d %H:%M:%S")
        return match[1] + match[2] + f"{time.month:0{1 if match[1] else 2}}{time:%d %T}".encode()

    return _GLOG.sub(glog, _SYSLOG.sub(syslog, _ISO.sub(iso, text)))


# The composed cases that are written in UTC on one day, which `moved` can rewrite.
MOVABLE = [
    case
    for case in CASES
    if case.parent.name in ("composed", "traps")
    and b"2026-03-04T" in b"".join(files := read(case / "input").values())
    and not re.search(
        rb"timezone|\d[+-](?!00)\d\d:00|^(?!Mar)\S{3,4} [ \d]\d \d\d:|\[\w{3} Mar", b"\n".join(files), re.MULTILINE
    )
]


@pytest.mark.parametrize("case", MOVABLE, ids=lambda case: case.name)
def test_no_zone_or_date_changes_the_verdict_of_a_case(case):
    draw, files = random.Random(case.name), read(case / "input")
    expected = verdict(diagnose(files))
    for when in (any_day, across_new_year) * 2:
        zone = draw.choice(ZONES)
        by = when(draw, zone) - Job().failure
        assert verdict(diagnose({name: moved(text, by, zone) for name, text in files.items()})) == expected, (zone, by)

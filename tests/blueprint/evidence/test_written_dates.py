import time

import pytest

from gpu_attribution.blueprint.core.written_dates import AmbiguousDate, IncompleteDate, find_date_order, parse_date


@pytest.mark.parametrize(
    ("text", "order", "expected"),
    [
        ("2026/03/04 10:00", "dmy", "2026-03-04T10:00:00"),
        ("2026.03.04 10:00", None, "2026-03-04T10:00:00"),
        ("04/03/26 1:30 PM", "dmy", "2026-03-04T13:30:00"),
        ("04/03/75 13:30", "mdy", "2075-04-03T13:30:00"),
        ("03/03/2026 13:30", None, "2026-03-03T13:30:00"),
        ("Wed Mar  4 10:00:00 UTC 2026", None, "2026-03-04T10:00:00+00:00"),
        ("March 4, 2026 at 10:00 GMT+2", None, "2026-03-04T10:00:00+02:00"),
        ("4-Mar-26 10:00:00 -0500", "mdy", "2026-03-04T10:00:00-05:00"),
        ("20260304100000", "dmy", "2026-03-04T10:00:00"),
    ],
)
def test_it_is_read(text, order, expected):
    written = parse_date(text, order)
    assert (written.time.isoformat(), written.has_time_of_day) == (expected, True)


@pytest.mark.parametrize(
    ("text", "order", "error"),
    [
        ("03/04/2026", None, AmbiguousDate),
        ("10:00 03/04/2026", None, AmbiguousDate),
        ("4 Mar 10:00", None, IncompleteDate),
        ("Wed 10:00:00", None, IncompleteDate),
        ("March 2026", None, IncompleteDate),
        ("03/14/2026", "dmy", ValueError),
        ("9" * 90, None, ValueError),
    ],
)
def test_what_is_not_one_date_is_refused(text, order, error):
    with pytest.raises(error):
        parse_date(text, order)


def test_a_zones_name_is_refused_even_on_a_host_in_that_zone(monkeypatch):
    monkeypatch.setattr(time, "tzname", ("CST", "CDT"))
    with pytest.raises(ValueError, match="CST may be any of several zones"):
        parse_date("4 Mar 2026 10:00 CST", None)


def test_one_date_settles_the_order_unless_another_contradicts_it():
    files = [["01/02/2026", "13/02/2026"], ["2/13/26"], ["01.02.2026"], ["13/02/26", "02/13/26"], ["2026-03-14"]]
    assert list(map(find_date_order, files)) == ["dmy", "mdy", "dmy", None, None]

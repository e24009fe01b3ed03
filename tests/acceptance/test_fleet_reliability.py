"""`fleet report` and `fleet import`, their routes and their page, as users meet them."""

import json
import re

import pytest

from helpers.builders.dashboard_data import MARKUP, nvlink, stored, success
from helpers.support import SHARED_DATA, needs_shared_data

TRACE = SHARED_DATA / "fleet" / "infinitehbd-fault-trace.json"


def squeezed(text):
    return " ".join(re.sub(r"<[^>]+>", " ", text).split())


@needs_shared_data
def test_the_published_trace_gives_its_figures(site):
    size = ("--nodes", 400, "--days", 348)
    runs = [("import", TRACE, *size, "--dry-run"), ("import", TRACE, *size, "--start", "2024-03-30"), ("report",)]
    for arguments in runs:
        code, output, _ = site.run("fleet", *arguments)
        assert code == 0
        assert "Faults 584 Faults per 1,000 node-days 4.20 " in squeezed(output)
        assert "Unavailability 2.32% " in squeezed(output) and "median hours 20.4 " in squeezed(output)
    with site.client() as client:
        assert "Unavailability 2.32% " in squeezed(client.get("/fleet").text)


def test_the_command_the_route_and_the_page_agree_and_keep_text_as_text(site):
    stored(site, nvlink(), account=MARKUP + "\x1b[2J")
    stored(site, success(), hours=4)
    printed = json.loads(site.run("fleet", "report", "--json", "--gpus", 1024)[1])
    table = site.run("fleet", "report")[1]
    with site.client() as client:
        served = client.get("/v1/fleet/report?gpus=1024").json()
        page, overview = client.get("/fleet?by=account").text, client.get("/").text
    assert printed | {"until": None, "completeness": None} == served | {"until": None, "completeness": None}
    [loss] = printed["losses"]
    assert (loss["gpu_hours_held"], printed["total"]["mtbi_job_hours"]["value"]) == (24, 6)
    assert "GPU-hours in failed jobs 24 " in squeezed(overview)
    assert "MTBI, job-hours 6.00 (1.08-237)" in squeezed(table) and "MTBI, in job-hours 6.00 " in squeezed(page)
    assert "assumed to save every 1 h" in squeezed(table) and "assumed to save every 1 h" in page
    assert "\x1b" not in table and "<img" not in page and "&lt;img" in page


def test_an_empty_store_says_what_to_do(site):
    code, output, _ = site.run("fleet", "report")
    assert code == 0 and "attribution sweep" in output and "attribution fleet import" in output


@pytest.mark.parametrize(
    ("arguments", "code", "problem"),
    [
        (("report", "--since", "March"), 2, "--since: 'March' is not an age"),
        (("report", "--since", "1d", "--until", "2d"), 2, "--since: should be before until"),
        (("report", "--checkpoint-interval", "0"), 2, "--checkpoint-interval: should be between 1s and 16h"),
        (("report", "--cluster", "basalt"), 2, "no cluster 'basalt', but lab"),
        (("import", "missing.csv", "--cluster", "a\x1b"), 2, "--cluster: should be a name"),
        (("import", "missing.csv"), 1, "missing.csv: No such file"),
    ],
)
def test_wrong_calls_name_the_cause(site, arguments, code, problem):
    stored(site, success(), cluster="lab")
    result = site.run("fleet", *arguments)
    assert result[:2] == (code, "") and problem in result[2]


def test_the_routes_refuse_what_they_do_not_understand_and_need_a_token(site):
    with site.client() as client:
        for query in ("since=x", "clutser=a", "by=user", "gpus=0", "since=1990-01-01&until=2199-01-01"):
            assert client.get(f"/v1/fleet/report?{query}").status_code == 422
    with site.configure(server={"read_tokens": ["r" * 16]}).client(follow_redirects=False) as client:
        assert [client.get(f"/v1/fleet/{name}").status_code for name in ("report", "availability")] == [401, 401]
        assert client.get("/fleet").status_code != 200

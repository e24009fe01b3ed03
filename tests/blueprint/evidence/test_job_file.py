"""A job.toml and a request's `workload` take the same values, and refuse the same ones in the same words."""

import subprocess
import sys
from datetime import UTC, datetime, timedelta, timezone

import pytest
from pydantic import BaseModel, ValidationError

from gpu_attribution.blueprint.core.errors import first_problem
from gpu_attribution.blueprint.evidence.job_file import JobFile


class Request(BaseModel):
    workload: JobFile


TEN = datetime(2026, 3, 4, 10, tzinfo=UTC)


@pytest.mark.parametrize(
    ("key", "given", "expected"),
    [
        ("id", 4711, "4711"),
        ("user", " ann\u00a0", "ann"),
        ("name", None, None),
        ("attempt", "2", 2),
        ("exit_code", 1.0, 1),
        ("exit_code", "1:0", 1),
        ("start", "2026-03-04T12:00:00+02:00", TEN.astimezone(timezone(timedelta(hours=2)))),
        ("start", "4 March 2026 10:00 UTC", TEN),
        ("start", TEN.timestamp(), TEN),
        ("start", f"{TEN.timestamp() * 1000:.0f}", TEN),
        ("end", "2026-03-04", datetime.fromisoformat("2026-03-04T23:59:59")),
        ("nodes", "n[1-2]", ("n1", "n2")),
        ("nodes", ["7"], ("7",)),
    ],
)
def test_a_value_is_converted_and_survives_json(key, given, expected):
    request = Request(workload={key: given})
    assert request.workload == JobFile.parse({key: given}) == JobFile(**{key: expected})
    assert Request.model_validate_json(request.model_dump_json(exclude_defaults=True)) == request


@pytest.mark.parametrize(
    ("key", "given", "problem"),
    [
        ("node", "a", "unknown key"),
        ("id", True, "should be a valid string"),
        ("attempt", 0, "should be greater than or equal to 1"),
        ("gpus_per_node", 1025, "should be less than or equal to 1024"),
        ("signal", "KILL", "should be a valid integer, unable to parse string as an integer"),
        ("gpu_count", 1.5, "should be a valid integer, got a number with a fractional part"),
        ("start", [], "should be a valid datetime"),
        ("start", "1970-01-01T00:00:00Z", "the year 1970 is out of range"),
    ],
)
def test_a_refusal_names_the_key(key, given, problem):
    with pytest.raises(ValueError, match=f"^{key}: {problem}$"):
        JobFile.parse({key: given})
    with pytest.raises(ValidationError) as raised:
        Request(workload={key: given})
    assert first_problem(raised.value) == f"workload.{key}: {problem}"


def test_the_json_schema_shows_the_forms_and_ranges():
    schema = Request.model_json_schema()["$defs"]["JobFile"]
    assert schema["additionalProperties"] is False
    assert schema["properties"]["attempt"]["anyOf"][0] == {"type": "integer", "minimum": 1}
    assert {"type": "string"} in schema["properties"]["nodes"]["anyOf"]


def test_diagnosing_a_folder_imports_no_slow_library(tmp_path):
    (tmp_path / "job.toml").write_text('id = 7\nexit_code = "1:0"\nstart = 2026-03-04\n')
    script = "import sys; from gpu_attribution.blueprint import diagnose; diagnose(sys.argv[1]); print(*sys.modules)"
    for _ in range(2):  # the first run may have to fill the cache of rules
        imported = subprocess.check_output([sys.executable, "-c", script, tmp_path], text=True).split()
    assert {"pydantic", "pydantic_core", "dateutil", "tarfile"}.isdisjoint(imported)

"""A job.toml that is read without pydantic means what it would with it."""

import tomllib
from dataclasses import fields
from itertools import product

import pytest

from gpu_attribution.blueprint.evidence.description import Description, parse_job_file
from gpu_attribution.blueprint.evidence.job_file import JobFile, validated
from gpu_attribution.engine import InputError

VALUES = [
    *('"a"', '" a"', '"a\\u00a0"', '""', '"7"', '"n[1-3]"', '"n[3-"', '"Europe/Paris"', '"2026-03-04T10:00:00Z"'),
    *("0", "1", "-1", "1024", "1025", "4294967296", "1.0", "true", "[]", '["a", "b"]', "[1]", "{}", "10:00:00"),
    *("2026-03-04T10:00:00+02:00", "2026-03-04T10:00:00", "2026-03-04", "1970-01-01T00:00:00Z"),
    *('"1:0"', '"2026-03-04"', '"4 March 2026 10:00"', '["7"]'),
]


def outcome(read, given):
    try:
        return repr(read("job.toml", given))
    except InputError as error:
        return str(error)


def test_both_have_the_same_keys_and_defaults():
    assert {each.name: each.default for each in fields(Description)} == dict(JobFile())


@pytest.mark.parametrize("key", [*JobFile.model_fields, "other"])
def test_every_value_gives_the_same_or_the_same_error(key):
    for value, beside in product(VALUES, ["", "start = 2026-03-04T09:00:00Z\n" * (key != "start")]):
        text = f"{beside}{key} = {value}"
        assert outcome(parse_job_file, text) == outcome(validated, tomllib.loads(text))

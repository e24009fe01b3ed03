import gzip
import pickle

import pytest

from gpu_attribution.blueprint.diagnosis.evaluation import find_cases, read_label, score_case, score_diagnosis
from helpers.support import CASES, SHARED_DATA, diagnose, needs_shared_data, read, ruleset


def gzipped(files):
    return {
        name if name == "job.toml" else f"{name}.gz": data if name == "job.toml" else gzip.compress(data)
        for name, data in files.items()
    }


def texts(files):
    return {name: data for name, data in files.items() if not data.startswith(pickle.PROTO)}


def windows(files):
    return files | {name: b"\xef\xbb\xbf" + data.replace(b"\n", b"\r\n") for name, data in texts(files).items()}


def utf16(files):
    return files | {name: data.decode(errors="replace").encode("utf-16") for name, data in texts(files).items()}


@pytest.mark.parametrize(
    "saved_as", [dict, *(pytest.param(form, marks=pytest.mark.slow) for form in (gzipped, windows, utf16))]
)
@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_case_gets_its_label(case, saved_as):
    diagnosis = diagnose(saved_as(read(case / "input")))
    assert score_diagnosis(case.name, read_label(case, ruleset()), diagnosis).faults == ()


@needs_shared_data
@pytest.mark.slow
@pytest.mark.parametrize("folder", ["data/whole-logs", "data/successes", "cases/gpu"])
def test_whole_logs_get_their_labels(folder):
    cases = find_cases(SHARED_DATA.parent / folder)
    faults = {case.name: score_case(case, case.name, ruleset()).faults for case in cases}
    assert faults
    assert {name: each for name, each in faults.items() if each} == {}

import json
import os
import subprocess
import sys
import sysconfig

import pytest

from gpu_attribution import blueprint, engine
from helpers.support import EXAMPLE, ROOT

pytestmark = pytest.mark.slow


def test_a_wheel_diagnoses_a_job_outside_the_checkout(tmp_path):
    pip = [sys.executable, "-m", "pip", "--quiet", "--disable-pip-version-check"]
    subprocess.run(
        [*pip, "install", "--no-deps", "--no-index", "--no-build-isolation", "--target", tmp_path, ROOT], check=True
    )
    # -S leaves out the editable install, which would hide a file that the wheel lacks.
    environment = os.environ | {"PYTHONPATH": f"{tmp_path}{os.pathsep}{sysconfig.get_path('purelib')}"}
    command = [sys.executable, "-S", tmp_path / "bin" / "attribution", "diagnose", EXAMPLE, "--json"]
    result = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, check=True)
    assert json.loads(result.stdout)["cause"] == "nvlink.signal_integrity"
    assert {path.name for path in tmp_path.iterdir() if not path.name.endswith("-info")} == {"bin", "gpu_attribution"}


def test_the_public_interface():
    """A name may be added here, and never taken away."""
    model = "Action Alternative Coverage Diagnosis Evidence Finding Gpu InputError Observation Origin RuleError Symptom Workload"
    for_rules = "Event Phase Progress Ruling Timeline derived doubtful downstream located noted rule unrelated upheld"
    assert set(engine.__all__) == {*model.split(), *for_rules.split()}
    connectors = "Attempt BackendError Collector Output Request Scheduler"
    assert set(blueprint.__all__) == {"diagnose", *connectors.split()}

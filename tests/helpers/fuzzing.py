"""Runs schemathesis against the service."""

import os
import subprocess
import sys
from pathlib import Path

CHECKS = "not_a_server_error,status_code_conformance,content_type_conformance,response_schema_conformance"


def server_errors(site):
    """Its report, if it found a 5xx or an answer that the OpenAPI document does not describe."""
    examples = os.environ.get("FUZZ_EXAMPLES", "25")
    with site.serving() as client:
        command = [
            Path(sys.executable).with_name("schemathesis"),
            "run",
            f"{client.base_url}/openapi.json",
            "--checks",
            CHECKS,
        ]
        options = [
            "--max-examples",
            examples,
            "--seed",
            "1",
            "--phases",
            "examples,coverage,fuzzing",
            "--suppress-health-check",
            "all",
        ]
        done = subprocess.run([*command, *options], cwd=site.folder, capture_output=True, text=True)
    return done.stdout + done.stderr if done.returncode else None

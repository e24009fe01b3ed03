"""`capture-script`."""

import sys
from importlib.resources import files


def capture_script() -> None:
    """Print a read-only script that saves the state of a job's nodes, for `diagnose` to read."""
    sys.stdout.write(files("gpu_attribution.cli").joinpath("capture.sh").read_text(encoding="utf-8"))

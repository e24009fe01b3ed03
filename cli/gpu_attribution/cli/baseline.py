"""`diagnose --baseline`: finds the good run, by its path or its job's id."""

import os
import re
from collections.abc import Callable

from gpu_attribution.engine import Diagnosis
from gpu_attribution.engine.errors import InputError, WrongCall
from gpu_attribution.rules.findings.speed.baseline import compare_with_baseline

# Slurm's ids, and Kubernetes' namespace/name.
_JOB_ID = re.compile(r"\d+(?:[_+]\d+)?|[a-z0-9-]+/[a-z0-9.-]+(?<!\.log)(?<!\.out)(?<!\.txt)")

Diagnose = Callable[[str], Diagnosis]


def compared(diagnosis: Diagnosis, baseline: str, *, of_path: Diagnose, of_job: Diagnose) -> Diagnosis:
    """A path that exists is a path, as everywhere in a shell."""
    is_path = baseline == "-" or os.path.lexists(baseline) or not _JOB_ID.fullmatch(baseline)
    try:
        good = of_path(baseline) if is_path else of_job(baseline)
    except InputError as error:
        tried = "" if is_path else f"there is no file {baseline}, and as a job: "
        raise (WrongCall if isinstance(error, WrongCall) else InputError)(f"--baseline: {tried}{error}") from error
    name = "standard input" if baseline == "-" else baseline if is_path else f"job {baseline}"
    return compare_with_baseline(diagnosis, good, name)

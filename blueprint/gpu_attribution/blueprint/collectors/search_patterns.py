"""The patterns and time limits for searching a node's log beyond the job's window."""

from gpu_attribution.blueprint.core.connectors import Attempt
from gpu_attribution.engine.correlate.ruleset import Ruleset
from gpu_attribution.engine.model.definitions import Signature
from gpu_attribution.rules.correlation.gpu_state import CONDITION_SIGNATURES

# How far before a job to look for a lasting fault: one that only a boot ends.
LOOK_BACK_SECONDS = 30 * 86400


def launch_pattern(attempt: Attempt) -> str | None:
    """Matches slurmd's lines on starting the job, which show a node's clock. None if the job ran more than once."""
    job = attempt.placeholders.get("raw_job_id") or attempt.workload.id or ""
    ran_once = job.isdecimal() and len(attempt.all_starts) < 2
    return rf"Launching batch job {job} |launch task (?:StepId=)?{job}\.\d" if ran_once else None


def system_triggers(ruleset: Ruleset) -> list[str]:
    """Regular expressions that between them match every line of a node or controller that a signature knows."""
    return _triggers([each for each in ruleset.signatures if each.log != "job" and each.role not in ("noise", "note")])


def condition_triggers(ruleset: Ruleset) -> list[str]:
    """Regular expressions for the lines that begin or end a lasting fault, such as a lost GPU and a boot."""
    kept = [each for each in ruleset.signatures if each.id in CONDITION_SIGNATURES or "node-condition" in each.tags]
    return _triggers(kept)


def _triggers(signatures: list[Signature]) -> list[str]:
    return list(dict.fromkeys(trigger for each in signatures for trigger in each.triggers))

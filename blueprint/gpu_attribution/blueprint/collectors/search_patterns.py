"""Which lines of a node's log are worth a search beyond the job's own time."""

from gpu_attribution.blueprint.core.connectors import Attempt
from gpu_attribution.engine.correlate.ruleset import Ruleset
from gpu_attribution.engine.model.definitions import Signature
from gpu_attribution.rules.correlation.lost_gpus import CONDITION_SIGNATURES

# How far before a job a fault that lasts until a boot is looked for.
LOOK_BACK_SECONDS = 30 * 86400
# The most by which two time zones differ.
WIDEST_ZONE_GAP = 26 * 3600


def launch_pattern(attempt: Attempt) -> str | None:
    """For slurmd's lines on starting the job, which show a node's clock. None if the job ran more than once."""
    job = attempt.placeholders.get("raw_job_id") or attempt.workload.id or ""
    once = job.isdecimal() and len(attempt.all_starts) < 2
    return rf"Launching batch job {job} |launch task (?:StepId=)?{job}\.\d" if once else None


def system_triggers(ruleset: Ruleset) -> list[str]:
    """Expressions, one of which is in every line of a node's or a controller's log that a signature knows."""
    return _triggers([each for each in ruleset.signatures if each.log != "job" and each.role not in ("noise", "note")])


def condition_triggers(ruleset: Ruleset) -> list[str]:
    """The same for the lines that begin or end a lasting fault, such as a lost GPU and a boot."""
    return _triggers(
        [each for each in ruleset.signatures if each.id in CONDITION_SIGNATURES or "node-condition" in each.tags]
    )


def boots(ruleset: Ruleset) -> list[Signature]:
    return [each for each in ruleset.signatures if "boot" in each.tags]


def _triggers(signatures: list[Signature]) -> list[str]:
    return list(dict.fromkeys(trigger for each in signatures for trigger in each.triggers))

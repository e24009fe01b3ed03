"""What evidence a diagnosis went without."""

from gpu_attribution.engine import Diagnosis


def gaps_in(diagnosis: Diagnosis) -> list[str]:
    """The collectors that failed, and the kinds of log that were not there for every node."""
    return sorted(
        {
            entry.collector
            for entry in diagnosis.coverage
            if entry.status in ("error", "partial") or (entry.status == "empty" and entry.collector.endswith("_logs"))
        }
    )

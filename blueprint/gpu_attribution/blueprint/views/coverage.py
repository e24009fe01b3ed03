"""The words for a diagnosis's coverage: what was read, and what was missing."""

from gpu_attribution.engine import Coverage, Diagnosis
from gpu_attribution.engine.text.wording import listed, plural
from gpu_attribution.rules.parsers.formats import FORMATS

# Only the names that would read badly by themselves. A new collector needs no entry.
_LABELS = {
    "sacct": "Slurm accounting",
    "sacctmgr": "Slurm node events",
    "node_events": "Slurm node events",
    "job_files": "Job log files",
    "node_files": "Node log files",
    "store": "Kept from an earlier diagnosis",
    "engine": "Remote engine",
    "files": "File",
    "flight_recorder": "Flight Recorder dumps",
    "last_writes": "Time of the last output",
    "nvidia_smi": "nvidia-smi -q",
    "nvlink_status": "nvidia-smi nvlink",
    "gpu_topology": "nvidia-smi topo",
    "perf_report": "perf report",
    "topology": "NVLink domains",
    "history": "Earlier events",
}
# A coverage entry is either about a kind of evidence or about the collector that fetched it. The one-line summary
# names only the kinds: the logs, and the two tables below.
_LOG_KINDS = {"job_logs", "kernel_logs", *(each.name for each in FORMATS)}
_COUNTED_KINDS = {"flight_recorder": "Flight Recorder dump", "captures": "capture"}
_UNCOUNTED_KINDS = {"sacct": "sacct", "node_events": "node events", "store": "evidence kept from an earlier diagnosis"}


def coverage_label(collector: str) -> str:
    return _LABELS.get(collector) or collector.replace("_", " ").capitalize()


def summarise_coverage(diagnosis: Diagnosis) -> str:
    """What was read, in one line: "2 job logs, kernel logs of 3/4 nodes (not gpu-2), sacct, no metrics"."""
    parts, metrics = [], "no metrics"
    node_count = len(diagnosis.workload.nodes)
    for entry in diagnosis.coverage:
        kind = entry.collector
        if kind == "metrics":
            if entry.status != "empty":
                metrics = f"metrics{_share_of_nodes(entry, node_count)}"
        elif kind == "kernel_logs" and entry.sources_read and node_count:
            parts.append(f"kernel logs{_share_of_nodes(entry, node_count)}")
        elif kind in _COUNTED_KINDS:
            parts.append(plural(entry.sources_read, _COUNTED_KINDS[kind]))
        elif kind in _UNCOUNTED_KINDS:
            parts.append(_UNCOUNTED_KINDS[kind])
        elif kind in _LOG_KINDS:
            noun = kind.replace("_", " ").removesuffix(" logs") + " log"
            parts.append(plural(entry.sources_read, noun) if entry.sources_read else f"no {noun}")
    return ", ".join([*parts, metrics])


def has_only_captures(diagnosis: Diagnosis) -> bool:
    """Whether the input was tools' output with no log, so that there is no job to give a verdict on."""
    read = {entry.collector for entry in diagnosis.coverage if entry.sources_read}
    nothing_failed = (diagnosis.cause, diagnosis.terminal_state) == ("unknown", "unknown") and not diagnosis.symptoms
    return nothing_failed and "captures" in read and read.isdisjoint(_LOG_KINDS)


def _share_of_nodes(entry: Coverage, node_count: int) -> str:
    if not node_count:
        return ""
    missing = f" (not {listed(entry.missing_nodes)})" if entry.missing_nodes else ""
    return f" of {node_count - len(entry.missing_nodes):,}/{node_count:,} nodes{missing}"

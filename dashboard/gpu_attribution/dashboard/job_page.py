"""The page of one job: as the dashboard serves it, and as one file that needs nothing else."""

import hashlib
from base64 import b64encode
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from markupsafe import Markup

from gpu_attribution.dashboard.allocation import PARTS, Allocation
from gpu_attribution.dashboard.rendering import STATIC, render
from gpu_attribution.dashboard.spread import Spread, offset
from gpu_attribution.dashboard.steps import Steps
from gpu_attribution.engine import Diagnosis
from gpu_attribution.engine.conclude.coverage import find_gaps
from gpu_attribution.engine.conclude.verdict import headline
from gpu_attribution.engine.model.definitions import Cause
from gpu_attribution.engine.text.wording import printable

if TYPE_CHECKING:
    from gpu_attribution.blueprint.features.advice.current import CurrentAdvice

_RESTARTS = {
    "same_nodes": "Can be resubmitted as it is",
    "other_nodes": "Resubmit on other nodes",
    "fix_first": "Fix before resubmitting",
}
COLLECTORS = {
    "job_logs": "Job logs",
    "kernel_logs": "Kernel logs",
    "metrics": "Metrics",
    "sacct": "Slurm accounting",
    "sacctmgr": "Slurm node events",
    "node_events": "Slurm node events",
    "job_files": "Job log files",
    "node_files": "Node log files",
    "pod_logs": "Pod logs",
    "loki": "Loki",
    "prometheus": "Prometheus",
    "store": "Kept from an earlier diagnosis",
    "engine": "Remote engine",
    "files": "File",
    "flight_recorder": "Flight Recorder dumps",
    "last_writes": "Time of the last output",
    "captures": "Captures",
    "capture_script": "Capture script",
    "nvidia_smi": "nvidia-smi -q",
    "nvlink_status": "nvidia-smi nvlink",
    "gpu_topology": "nvidia-smi topo",
    "perf_report": "perf report",
    "port_counters": "Port counters",
    "topology": "NVLink domains",
    "history": "Earlier events",
}


def job_values(
    diagnosis: Diagnosis, causes: Mapping[str, Cause], provisional: str | None, current: Sequence["CurrentAdvice"] = ()
) -> dict[str, Any]:
    # A stored diagnosis may have a cause that today's rules no longer know.
    cause = causes.get(diagnosis.cause)
    named = (diagnosis.responsible_nodes, diagnosis.responsible_ranks)
    title = headline(diagnosis.workload, diagnosis.terminal_state, cause, *named) if cause else diagnosis.summary
    title = printable(title)
    detail = (
        diagnosis.summary.removeprefix(title).removesuffix(".").strip() if diagnosis.summary.startswith(title) else ""
    )
    return {
        "diagnosis": diagnosis,
        "workload": diagnosis.workload,
        "title": title,
        "detail": detail[1:-1] if detail.startswith("(") else "",
        "restart": _RESTARTS.get(diagnosis.restart),
        "provisional": provisional,
        "steps": Steps(diagnosis, current),
        "spread": Spread(diagnosis),
        "allocation": Allocation(diagnosis),
        "causes": causes,
        "offset": offset,
        "gaps": [COLLECTORS.get(name, name) for name in find_gaps(diagnosis)] if diagnosis.cause == "unknown" else [],
        "PARTS": PARTS | {"responsible": "Candidate"} if diagnosis.cause == "ambiguous" else PARTS,
        "COLLECTORS": COLLECTORS,
    }


def standalone_page(diagnosis: Diagnosis, causes: Mapping[str, Cause], provisional: str | None = None) -> str:
    style, script = (
        "\n".join(path.read_text("utf-8") for path in sorted(STATIC.glob(kind))) for kind in ("*.css", "*.js")
    )
    policy = f"default-src 'none'; style-src {_hash(style)}; script-src {_hash(script)}; img-src data:"
    inline = {"style": Markup(style), "script": Markup(script), "policy": policy}
    values = job_values(diagnosis, causes, provisional)
    return render("job.html", inline=inline, record=None, attempts=[], history=[], demo=False, **values)


def _hash(text: str) -> str:
    return f"'sha256-{b64encode(hashlib.sha256(text.encode()).digest()).decode()}'"

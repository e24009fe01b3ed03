"""One job's page: as the dashboard serves it, and as the single file that `--html` writes."""

import hashlib
from base64 import b64encode
from typing import Any

from markupsafe import Markup

from gpu_attribution.blueprint.views.coverage import coverage_label
from gpu_attribution.blueprint.views.job_report import JobReport
from gpu_attribution.dashboard.allocation import Allocation
from gpu_attribution.dashboard.rendering import STATIC, render
from gpu_attribution.dashboard.timeline import NodeTimeline
from gpu_attribution.engine.conclude.coverage import find_gaps

_RESTART_ADVICE = {
    "same_nodes": "Can be resubmitted as it is",
    "other_nodes": "Resubmit on other nodes",
    "fix_first": "Fix before resubmitting",
}


def job_page_values(report: JobReport) -> dict[str, Any]:
    """The values that `job.html` needs whether or not there is a store."""
    diagnosis = report.diagnosis
    return {
        "report": report,
        "diagnosis": diagnosis,
        "workload": diagnosis.workload,
        "causes": report.causes,
        "steps": report.steps,
        "restart": _RESTART_ADVICE.get(diagnosis.restart),
        # Missing or incomplete evidence may explain an unknown cause.
        "gaps": [coverage_label(name) for name in find_gaps(diagnosis)] if diagnosis.cause == "unknown" else [],
        "timeline": NodeTimeline(diagnosis),
        "allocation": Allocation(diagnosis),
    }


def standalone_page(report: JobReport) -> str:
    """The page with its styles and script inlined, and with no links to a service."""
    style, script = _read_static("*.css"), _read_static("*.js")
    policy = f"default-src 'none'; style-src {_csp_hash(style)}; script-src {_csp_hash(script)}; img-src data:"
    inline = {"style": Markup(style), "script": Markup(script), "policy": policy}
    return render("job.html", inline=inline, record=None, attempts=[], demo=False, **job_page_values(report))


def _read_static(pattern: str) -> str:
    return "\n".join(path.read_text("utf-8") for path in sorted(STATIC.glob(pattern)))


def _csp_hash(text: str) -> str:
    return f"'sha256-{b64encode(hashlib.sha256(text.encode()).digest()).decode()}'"

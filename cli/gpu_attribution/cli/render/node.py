"""The report of `diagnose --node`."""

from collections.abc import Iterator

from gpu_attribution.blueprint.features.advice.node_report import JobOnNode, NodeReport
from gpu_attribution.blueprint.views.job_report import NextSteps
from gpu_attribution.cli.render.report import SymptomTable, finding_rows, step_rows, wrap
from gpu_attribution.cli.render.terminal import LABEL_WIDTH, Line, labelled, width
from gpu_attribution.engine import Workload
from gpu_attribution.engine.text.wording import plural, shorten

_COLOURS = {"faulty": "red", "doubtful": "yellow", "out_of_service": "yellow", "healthy": "green"}
_NO_EVIDENCE_ADVICE = "Set files.node_logs, [loki] or [prometheus], and try `attribution check`; or widen --since."


def render_node(report: NodeReport) -> list[Line]:
    room = width() - LABEL_WIDTH
    errors = [f"{entry.source or entry.collector}: {entry.error}" for entry in report.coverage if entry.error]
    if report.health == "unknown" and not errors:
        next_rows = wrap([_NO_EVIDENCE_ADVICE], room)
    else:
        place = Workload(scheduler=report.scheduler, cluster=report.cluster)
        next_rows = list(step_rows(NextSteps(report.actions, place, report.current_advice), room))
    sections = {
        "Fault": SymptomTable(report.symptoms, (), room).roots(),
        "Found": [row for finding in report.findings for row in finding_rows(finding, room)],
        "Now": wrap([report.present.description], room),
        "Jobs": wrap(_jobs(report), room),
        "History": wrap(_history(report), room),
        "Next": next_rows,
        "Read": wrap([f"{_what_was_read(report)}, from {report.since:%Y-%m-%d %H:%M:%S} UTC to now"], room),
        "Not read": wrap(errors, room),
    }
    return [[(report.summary, f"bold {_COLOURS.get(report.health, '')}")], [], *labelled(sections)]


def _jobs(report: NodeReport) -> list[str]:
    if report.jobs:
        return [_format_job(job) for job in sorted(report.jobs, key=lambda job: not job.at_fault)]
    lookup_failed = any(entry.collector == "jobs" for entry in report.coverage)
    return ["not known" if lookup_failed else "none"]


def _format_job(job: JobOnNode) -> str:
    when = f"ended {job.end:%m-%d %H:%M}" if job.end else "not ended"
    verdict = shorten(job.summary, 200) if job.summary and job.cause != "none" else f"Job {job.id}: {job.state}."
    return f"{verdict.removesuffix('.')}; {', '.join(filter(None, (job.user, when)))}"


def _history(report: NodeReport) -> Iterator[str]:
    history = report.history
    if not history:
        return
    for suspect in history.suspects:
        yield f"Suspect: {suspect.name}. {suspect.reason}."
    if events := [event for event in history.events if not event.void]:
        yield f"{plural(len(events), 'stored event')}; the last on {events[0].time:%Y-%m-%d}: {events[0].summary}"
    if history.repairs:
        yield f"Last repaired on {max(repair.time for repair in history.repairs):%Y-%m-%d %H:%M} UTC."
    if history.returns:
        yield f"Last came back into service on {history.returns[0]:%Y-%m-%d %H:%M} UTC."


def _what_was_read(report: NodeReport) -> str:
    read = {each.collector for each in report.coverage if each.status in ("ok", "partial") and not each.missing_nodes}
    kernel_log = "kernel log" if "kernel_logs" in read else "no kernel log"
    metrics = "metrics" if "metrics" in read else "no metrics"
    return f"{kernel_log}, {metrics}"

"""`diagnose --node`: from a node's name to what is known of it."""

import logging
import sys
from collections.abc import Iterator
from contextlib import redirect_stdout
from datetime import timedelta

from gpu_attribution.blueprint.core.config import Config
from gpu_attribution.blueprint.core.errors import StoreError
from gpu_attribution.blueprint.diagnosis.pipeline import Pipeline
from gpu_attribution.blueprint.features.advice.node_jobs import JobOnNode
from gpu_attribution.blueprint.features.advice.node_report import NodeReport
from gpu_attribution.blueprint.features.advice.node_report import diagnose_node as report_on
from gpu_attribution.blueprint.store.database import Database
from gpu_attribution.cli import options
from gpu_attribution.cli.render import report, terminal
from gpu_attribution.cli.render.terminal import Line
from gpu_attribution.cli.sections import steps
from gpu_attribution.engine import Workload
from gpu_attribution.engine.model.diagnosis import to_json
from gpu_attribution.engine.text.wording import plural, shorten

_COLOURS = {"faulty": "red", "doubtful": "yellow", "out_of_service": "yellow", "healthy": "green"}
_WHERE_TO_LOOK = "Set files.node_logs, [loki] or [prometheus], and try `attribution check`; or widen --since."

log = logging.getLogger(__name__)


def diagnose_node(config: Config, node: str, since: str | None, cluster: str | None, as_json: bool) -> None:
    period = options.checked_duration("--since", since)
    period = timedelta(hours=1) if period is None else period
    options.start_logging()
    with redirect_stdout(sys.stderr):  # a site's rule may print
        pipeline = Pipeline(config)
        try:
            found = report_on(pipeline, Database(config.database()), node, period, cluster)
        except StoreError as error:
            log.warning("stored verdicts and the node's history are left out: %s", error)
            found = report_on(pipeline, None, node, period, cluster)
    if as_json:
        print(to_json(found))
    else:
        terminal.show(render(found, terminal.width()))


def render(found: NodeReport, width: int) -> list[Line]:
    room = width - report.MARGIN

    def wrap(*sentences: str) -> list[Line]:
        return report.wrapped(sentences, room)

    place = Workload(scheduler=found.scheduler, cluster=found.cluster)
    unheard = found.health == "unknown" and not any(each.error for each in found.coverage)
    sections = {
        "Fault": report.Table(found.symptoms, (), room).roots(),
        "Found": [row for each in found.findings for row in report.finding_rows(each, room)],
        "Now": wrap(found.present.in_words),
        "Jobs": wrap(*map(_job, sorted(found.jobs, key=lambda job: not job.at_fault))) or wrap(_no_jobs(found)),
        "History": wrap(*_history(found)),
        "Next": wrap(_WHERE_TO_LOOK) if unheard else list(steps.rows(found.actions, place, found.current_advice, wrap)),
        "Read": wrap(f"{_read(found)}, from {found.since:%Y-%m-%d %H:%M:%S} UTC to now"),
        "Not read": wrap(*(f"{each.source or each.collector}: {each.error}" for each in found.coverage if each.error)),
    }
    return [[(found.summary, f"bold {_COLOURS.get(found.health, '')}")], [], *report.labelled(sections)]


def _job(job: JobOnNode) -> str:
    when = f"ended {job.end:%m-%d %H:%M}" if job.end else "not ended"
    verdict = shorten(job.summary, 200) if job.summary and job.cause != "none" else f"Job {job.id}: {job.state}."
    return f"{verdict.removesuffix('.')}; {', '.join(filter(None, (job.user, when)))}"


def _no_jobs(found: NodeReport) -> str:
    return "not known" if any(each.collector == "jobs" for each in found.coverage) else "none"


def _history(found: NodeReport) -> Iterator[str]:
    if not (history := found.history):
        return
    yield from (f"Suspect: {each.name}. {each.reason}." for each in history.suspects)
    if events := [each for each in history.events if not each.void]:
        yield f"{plural(len(events), 'stored event')}; the last on {events[0].time:%Y-%m-%d}: {events[0].summary}"
    if history.repairs:
        yield f"Last repaired on {max(each.time for each in history.repairs):%Y-%m-%d %H:%M} UTC."
    if history.returns:
        yield f"Last came back into service on {history.returns[0]:%Y-%m-%d %H:%M} UTC."


def _read(found: NodeReport) -> str:
    read = {each.collector for each in found.coverage if each.status in ("ok", "partial") and not each.missing_nodes}
    return ", ".join(
        words if name in read else f"no {words}"
        for name, words in (("kernel_logs", "kernel log"), ("metrics", "metrics"))
    )

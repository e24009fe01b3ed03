"""Suspects, repairs and a GPU's history, for a terminal."""

import shlex
import textwrap
from collections.abc import Iterator, Sequence

from gpu_attribution.blueprint.fleet.suspects.gpu_history import GpuHistory
from gpu_attribution.blueprint.fleet.suspects.model import KINDS, Incident, Survey, Suspect
from gpu_attribution.blueprint.fleet.suspects.repairs import RecordedRepair
from gpu_attribution.cli.render.terminal import Line, heading, note, table, width
from gpu_attribution.engine.text.wording import plural, printable

_JOBS_NAMED = 6
_MINUTE = "%Y-%m-%d %H:%M"


def of_survey(found: Survey) -> list[Line]:
    period = f"{found.since:%Y-%m-%d} to {found.until:{_MINUTE}} UTC"
    if not found.nodes and not found.suspects:
        return note(f"No stored job ended from {period}. `attribution sweep` stores them.")
    title = f"{plural(len(found.suspects), 'suspect')} among {plural(found.nodes, 'node')}, {period}"
    lines = heading(title.replace("0 suspects", "No suspect", 1) if not found.suspects else title)[1:]
    several = len({each.cluster for each in (*found.suspects, *found.undecided)}) > 1
    lines += [[], *_suspects(found.suspects, several)] if found.suspects else []
    if found.undecided:
        lines += [*heading("Undecided, and not excluded"), *_suspects(found.undecided, several)]
    if found.incidents:
        rows = [(f"{e.start:{_MINUTE}}", KINDS[e.kind], e.cluster, e.job_count) for e in found.incidents]
        header, *own = table(["Began", "Kind", "Cluster", ">Jobs"], rows)
        lines += [*heading("Incidents, which count against no node"), header]
        for line, each in zip(own, found.incidents, strict=True):
            lines += [line, *_below(f"{each.summary}. {_jobs(each)}")]
    if found.exclude:
        lines += heading("To keep jobs off them")
        for cluster, nodes in found.exclude.items():
            lines += [
                [(printable(f"--exclude={shlex.quote(nodes)}"), ""), (printable(f"  on {cluster}") * several, "dim")]
            ]
    return lines + [line for each in found.notes for line in ([], *note(each, "dim"))]


def _suspects(suspects: Sequence[Suspect], several: bool) -> Iterator[Line]:
    rows = [
        (
            f"{e.name} ({e.cluster})" if several else e.name,
            KINDS[e.kind],
            f"{e.count:,}",
            f"{e.expected:,.1f}",
            e.users,
            f"{e.last_time:{_MINUTE}}",
        )
        for e in suspects
    ]
    header, *lines = table(["What", "Kind", ">Seen", ">Usual", ">Users", "Last"], rows)
    yield header
    for line, each in zip(lines, suspects, strict=True):
        uuid = f" {each.gpu.uuid}." if each.gpu and each.gpu.uuid else ""
        yield line
        yield from _below(f"{each.reason}.{uuid} {_jobs(each)}")
        yield from _below(each.advice)


def _jobs(shown: Suspect | Incident) -> str:
    ids = list(dict.fromkeys(job.job_id for job in shown.jobs[:_JOBS_NAMED]))
    more = shown.job_count - len(shown.jobs[:_JOBS_NAMED])
    return f"Jobs {', '.join(ids)}{f' and {more:,} more' if more else ''}." if ids else ""


def _below(text: str) -> list[Line]:
    rows = textwrap.wrap(printable(text), width() - 4, break_long_words=False, break_on_hyphens=False)
    return [[(f"    {row}", "dim")] for row in rows]


def of_repairs(repairs: Sequence[RecordedRepair]) -> list[Line]:
    rows = [(each.id, f"{each.time:{_MINUTE}}", each.cluster, each.name, each.part, each.note) for each in repairs]
    return (
        table([">Id", "Time (UTC)", "Cluster", "Name", "Part", "Note"], rows)
        if rows
        else note("No repair is recorded.")
    )


def of_gpu(found: GpuHistory) -> list[Line]:
    facts = (found.model, found.serial and f"serial {found.serial}", f"last seen in {found.node}")
    lines = [*heading(found.uuid)[1:], *note(", ".join(filter(None, facts))), []]
    rows = [
        (f"{e.time:{_MINUTE}:%S}", e.node, e.driver_version, e.count, " ".join(filter(None, (e.summary, e.detail))))
        for e in found.events
    ]
    rows += [(f"{each:{_MINUTE}:%S}", "", "", 1, "A repair was recorded") for each in found.repairs]
    rows.sort(key=lambda row: row[0])
    lines += table(["Time (UTC)", "Node", "Driver", ">Count", "Event"], rows) if rows else note("It reported no error.")
    if found.link_readings:
        counts = [(f"{e.time:{_MINUTE}}", f"{e.errors:,.0f}", f"{e.recoveries:,.0f}") for e in found.link_readings]
        lines += [*heading("NVLink counters"), *table(["Six hours from", ">Errors", ">Recoveries"], counts)]
    return lines

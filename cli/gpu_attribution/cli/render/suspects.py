"""Suspects, repairs and a GPU's history."""

import shlex
from collections.abc import Sequence

from gpu_attribution.blueprint.fleet.suspects.device_history import GpuHistory
from gpu_attribution.blueprint.fleet.suspects.model import KINDS, Incident, Survey, Suspect
from gpu_attribution.blueprint.fleet.suspects.repairs import RecordedRepair
from gpu_attribution.cli.render.terminal import Line, heading, note, table
from gpu_attribution.engine.text.wording import plural, printable

_MAX_JOBS_NAMED = 6
_MINUTE = "%Y-%m-%d %H:%M"


def render_survey(survey: Survey) -> list[Line]:
    period = f"{survey.since:%Y-%m-%d} to {survey.until:{_MINUTE}} UTC"
    if not survey.nodes and not survey.suspects:
        return note(f"No stored job ended from {period}. `attribution sweep` stores them.")
    count = plural(len(survey.suspects), "suspect") if survey.suspects else "No suspect"
    lines: list[Line] = [[(f"{count} among {plural(survey.nodes, 'node')}, {period}", "bold")]]
    name_clusters = len({each.cluster for each in (*survey.suspects, *survey.undecided)}) > 1
    if survey.suspects:
        lines += [[], *_suspect_table(survey.suspects, name_clusters)]
    if survey.undecided:
        lines += [*heading("Undecided, and not excluded"), *_suspect_table(survey.undecided, name_clusters)]
    if survey.incidents:
        lines += [*heading("Incidents, which count against no node"), *_incident_table(survey.incidents)]
    if survey.exclude:
        lines += heading("To keep jobs off them")
        for cluster, nodes in survey.exclude.items():
            place = f"  on {cluster}" if name_clusters else ""
            lines.append([(printable(f"--exclude={shlex.quote(nodes)}"), ""), (printable(place), "dim")])
    for text in survey.notes:
        lines += [[], *note(text, "dim")]
    return lines


def render_repairs(repairs: Sequence[RecordedRepair]) -> list[Line]:
    if not repairs:
        return note("No repair is recorded.")
    rows = [(each.id, f"{each.time:{_MINUTE}}", each.cluster, each.name, each.part, each.note) for each in repairs]
    return table([">Id", "Time (UTC)", "Cluster", "Name", "Part", "Note"], rows)


def render_gpu(gpu: GpuHistory) -> list[Line]:
    facts = (gpu.model, gpu.serial and f"serial {gpu.serial}", f"last seen in {gpu.node}")
    lines = [*note(gpu.uuid, "bold"), *note(", ".join(filter(None, facts))), []]
    rows = []
    for event in gpu.events:
        text = " ".join(filter(None, (event.summary, event.detail)))
        rows.append((f"{event.time:{_MINUTE}:%S}", event.node, event.driver_version, event.count, text))
    rows += [(f"{time:{_MINUTE}:%S}", "", "", 1, "A repair was recorded") for time in gpu.repairs]
    rows.sort(key=lambda row: row[0])
    lines += table(["Time (UTC)", "Node", "Driver", ">Count", "Event"], rows) if rows else note("It reported no error.")
    if gpu.link_readings:
        counts = [
            (f"{reading.time:{_MINUTE}}", f"{reading.errors:,.0f}", f"{reading.recoveries:,.0f}")
            for reading in gpu.link_readings
        ]
        lines += heading("NVLink counters") + table(["Six hours from", ">Errors", ">Recoveries"], counts)
    return lines


def _suspect_table(suspects: Sequence[Suspect], name_clusters: bool) -> list[Line]:
    rows, notes = [], []
    for suspect in suspects:
        name = f"{suspect.name} ({suspect.cluster})" if name_clusters else suspect.name
        seen, usual, last = f"{suspect.count:,}", f"{suspect.expected:,.1f}", f"{suspect.last_time:{_MINUTE}}"
        rows.append((name, KINDS[suspect.kind], seen, usual, suspect.users, last))
        uuid = f" {suspect.gpu.uuid}." if suspect.gpu and suspect.gpu.uuid else ""
        reason = f"{suspect.reason}.{uuid} {_name_jobs(suspect)}"
        notes.append(note(reason, "dim", indent=4) + note(suspect.advice, "dim", indent=4))
    return table(["What", "Kind", ">Seen", ">Usual", ">Users", "Last"], rows, notes)


def _incident_table(incidents: Sequence[Incident]) -> list[Line]:
    rows = [(f"{each.start:{_MINUTE}}", KINDS[each.kind], each.cluster, each.job_count) for each in incidents]
    notes = [note(f"{each.summary}. {_name_jobs(each)}", "dim", indent=4) for each in incidents]
    return table(["Began", "Kind", "Cluster", ">Jobs"], rows, notes)


def _name_jobs(subject: Suspect | Incident) -> str:
    named = subject.jobs[:_MAX_JOBS_NAMED]
    if not named:
        return ""
    ids = ", ".join(dict.fromkeys(job.job_id for job in named))
    more = subject.job_count - len(named)
    return f"Jobs {ids} and {more:,} more." if more else f"Jobs {ids}."

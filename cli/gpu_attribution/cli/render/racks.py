"""Racks, slice sizes and placements."""

import shlex
from datetime import UTC, datetime

from gpu_attribution.blueprint.fleet.racks.placement import JobPlacement, SchedulerRequest
from gpu_attribution.blueprint.fleet.racks.status import HOW_TO_GIVE_DOMAINS, RackSurvey
from gpu_attribution.blueprint.views.racks import nodes_needing_attention
from gpu_attribution.cli.render.terminal import Line, heading, note, table
from gpu_attribution.engine.text.hostlist import fold
from gpu_attribution.engine.text.wording import plural, printable, shorten

_STATE_COLUMNS = ("allocated", "reserved", "drained", "down", "unknown")


def render_racks(survey: RackSurvey) -> list[Line]:
    problem = note(f"Could not ask: {survey.problem}", "yellow") if survey.problem else []
    if not survey.racks:
        return heading(f"{survey.cluster}: no NVLink domains are known") + problem + note(HOW_TO_GIVE_DOMAINS)
    states = [state for state in _STATE_COLUMNS if any(state in rack.states for rack in survey.racks)]
    rows = []
    for rack in survey.racks:
        counts = [rack.states.get(state, 0) for state in states]
        rows.append([rack.name, rack.size, rack.free if survey.as_of else None, *counts, rack.suspects])
    title = f"{survey.cluster}: {plural(len(rows), 'NVLink domain')}, from {survey.source}{_as_of(survey.as_of)}"
    headers = ["Domain", ">Nodes", ">Free", *(f">{state.capitalize()}" for state in states), ">Suspect"]
    lines = heading(title) + problem + table(headers, rows)
    node_rows = [
        (rack.name, node.name, f"{node.state}, suspect" if node.suspect else node.state, node.reason)
        for rack, node in nodes_needing_attention(survey)
    ]
    if node_rows:
        lines += heading("Out of service or suspect") + table(["Domain", "Node", "State", "Reason"], node_rows)
    return lines


def render_placement(placement: JobPlacement, request: SchedulerRequest) -> list[Line]:
    basis = f"Nodes' states{_as_of(placement.as_of) or ' from the file'}"
    if placement.suspects_avoided:
        basis += f"; avoiding {shorten(fold(placement.suspects_avoided), 200)}"
    lines = note(placement.summary, "bold") + note(f"{basis}.")
    if not placement.fits:
        return lines
    domains = [(each.domain, len(each.nodes), fold(each.nodes)) for each in placement.domains]
    lines += [[], *table(["Domain", ">Nodes", ""], domains)]
    if placement.preempt:
        rows = [(job.id, job.user, job.name, len(job.nodes), f"{job.cost:,.1f}") for job in placement.preempt]
        lines += heading("Preempt") + table(["Job", "User", "Name", ">Nodes", ">GPU-hours lost"], rows)
    if request.pod_template:
        import yaml  # type: ignore[import-untyped,unused-ignore]  # slow to import, and only Kueue needs it

        template = yaml.safe_dump(request.pod_template, default_flow_style=False, sort_keys=False)
        lines += heading("Add to the pod template, with one pod a node") + _verbatim(template.splitlines())
    else:
        lines += heading("Submit with") + _verbatim([f"sbatch {shlex.join(request.slurm_flags)}"])
    if placement.preempt:
        lines += heading("Then make room") + _verbatim(request.preempt_commands)
        lines += heading("Once it runs, let them queue again") + _verbatim(request.release_commands)
    return lines


def _verbatim(texts: list[str]) -> list[Line]:
    return [[(printable(text), "")] for text in texts]


def _as_of(time: datetime | None) -> str:
    return f" as of {time.astimezone(UTC):%Y-%m-%d %H:%M:%S} UTC" if time else ""

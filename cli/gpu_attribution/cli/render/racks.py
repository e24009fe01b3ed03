"""Racks, slice sizes and placements, as a terminal shows them."""

import shlex
from datetime import UTC, datetime
from typing import TYPE_CHECKING

from gpu_attribution.blueprint.fleet.racks.placement import JobPlacement, SchedulerRequest
from gpu_attribution.blueprint.fleet.racks.slices import SlicePlan
from gpu_attribution.cli.render.terminal import Line, heading, note, table
from gpu_attribution.engine.text.hostlist import fold
from gpu_attribution.engine.text.wording import plural, printable, shorten

if TYPE_CHECKING:
    from gpu_attribution.blueprint.fleet.racks.status import RackSurvey

_BASES = {"given": "", "measured": ", as measured", "assumed": " (assumed: the store has no node events)"}
_BAR = 40


def racks(found: "RackSurvey") -> list[Line]:
    from gpu_attribution.blueprint.fleet.racks.status import HOW_TO_GIVE_DOMAINS

    problem = note(f"Could not ask: {found.problem}", "yellow") if found.problem else []
    if not found.racks:
        return [*heading(f"{found.cluster}: no NVLink domains are known"), *problem, *note(HOW_TO_GIVE_DOMAINS)]
    shown = ("allocated", "reserved", "drained", "down", "unknown")
    states = [state for state in shown if any(state in rack.states for rack in found.racks)]
    rows = [
        [
            rack.name,
            rack.size,
            rack.free if found.as_of else None,
            *(rack.states.get(each, 0) for each in states),
            rack.suspects,
        ]
        for rack in found.racks
    ]
    notable = [
        (rack.name, node.name, node.state + ", suspect" * node.suspect, node.reason)
        for rack in found.racks
        for node in rack.nodes
        if node.suspect or node.state in ("drained", "down")
    ]
    return [
        *heading(f"{found.cluster}: {plural(len(rows), 'NVLink domain')}, from {found.source}{_when(found.as_of)}"),
        *problem,
        *table(["Domain", ">Nodes", ">Free", *(f">{each.capitalize()}" for each in states), ">Suspect"], rows),
        *(
            heading("Out of service or suspect") + table(["Domain", "Node", "State", "Reason"], notable)
            if notable
            else ()
        ),
    ]


def slices(plan: SlicePlan) -> list[Line]:
    title = f"{plural(plan.racks, 'rack')}, {plural(plan.nodes, 'node')}, {plan.unavailable:.2%} unavailable"
    rows = [
        (each.size, f"{each.usable_nodes:,.1f}", f"{each.share:.1%}", "#" * round(_BAR * each.share))
        for each in plan.slices
    ]
    best, whole = plan.slices[plan.best_large_size - 1], plan.slices[-1]
    advice = f"Of the even sizes above half a rack, {best.size} leaves the most nodes usable"
    if best is not whole:
        advice += f": {best.usable_nodes:,.0f}, against {whole.usable_nodes:,.0f} for whole racks"
    return [
        *heading(title + _BASES[plan.unavailable_basis])[1:],
        *table([">Slice", ">Usable nodes", ">Share", ""], rows),
        [],
        *note(f"{advice}. This assumes a full queue, and nodes that fail independently."),
    ]


def placement(plan: JobPlacement, advice: SchedulerRequest) -> list[Line]:
    lines = note(plan.summary, "bold")
    avoided = [shorten(fold(plan.suspects_avoided), 200)] if plan.suspects_avoided else []
    lines += note(
        f"Nodes' states{_when(plan.as_of) or ' from the file'}"
        + "".join(f"; avoiding {each}" for each in avoided)
        + "."
    )
    if not plan.fits:
        return lines
    lines += [[], *table(["Domain", ">Nodes", ""], [(e.domain, len(e.nodes), fold(e.nodes)) for e in plan.domains])]
    if plan.preempt:
        rows = [(job.id, job.user, job.name, len(job.nodes), f"{job.cost:,.1f}") for job in plan.preempt]
        lines += heading("Preempt") + table(["Job", "User", "Name", ">Nodes", ">GPU-hours lost"], rows)
    if advice.pod_template:
        import yaml  # type: ignore[import-untyped,unused-ignore]

        request = yaml.safe_dump(advice.pod_template, default_flow_style=False, sort_keys=False).splitlines()
        lines += heading("Add to the pod template, with one pod a node") + _verbatim(request)
    else:
        lines += heading("Submit with") + _verbatim([f"sbatch {shlex.join(advice.slurm_flags)}"])
    if plan.preempt:
        lines += heading("Then make room") + _verbatim(advice.preempt_commands)
        lines += heading("Once it runs, let them queue again") + _verbatim(advice.release_commands)
    return lines


def _verbatim(texts: list[str]) -> list[Line]:
    return [[(printable(text), "")] for text in texts]


def _when(time: datetime | None) -> str:
    return f" as of {time.astimezone(UTC):%Y-%m-%d %H:%M:%S} UTC" if time else ""

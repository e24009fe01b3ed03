"""Operators' corrections, changed verdicts and unrecognised lines."""

from collections.abc import Sequence

from gpu_attribution.blueprint.core.corrections import Entry
from gpu_attribution.blueprint.features.corrections.rediagnosis import VerdictChange
from gpu_attribution.blueprint.features.corrections.unrecognised import Unrecognised
from gpu_attribution.cli.render.terminal import Line, note, table
from gpu_attribution.engine.text.wording import plural, printable, shorten


def render_entries(entries: Sequence[Entry]) -> list[Line]:
    rows = []
    for entry in entries:
        created, job = f"{entry.created_at:%Y-%m-%d %H:%M}", _job_name(entry.job_id, entry.attempt, entry.cluster)
        what = f"{entry.kind}: {entry.ruling.verdict}" if entry.ruling else f"withdrew entry {entry.withdraws}"
        status, reason = entry.status if entry.ruling else None, entry.reason and shorten(entry.reason, 80)
        rows.append((entry.id, created, job, what, status, entry.author, entry.ticket, reason))
    return table((">Id", "UTC", "Job", "Entry", "Now", "Author", "Ticket", "Reason"), rows)


def format_change(change: VerdictChange) -> str:
    text = f"Job {_job_name(change.job_id, change.attempt, change.cluster)}: {change.old} -> {change.new}"
    if change.evidence == "kept":
        text += " (from kept evidence)"
    correction = change.correction
    if correction and correction.ruling:
        stance = "agrees with" if change.operator == "agrees" else "CONTRADICTS"
        text += f"; {stance} {correction.ruling.verdict}, as {correction.kind} by {correction.author}"
    return printable(text)


def render_unrecognised(found: Unrecognised) -> list[Line]:
    basis = plural(found.attempts_read, "unknown verdict")
    if found.truncated:
        basis = f"the latest {basis}"
    if found.attempts_without_lines:
        basis += f", of which {found.attempts_without_lines:,} show no such line"
    if not found.items:
        return note(f"No unrecognised line recurs in {basis}.")
    lines: list[Line] = []
    for item in found.items:
        lines += note(f"{plural(item.jobs, 'job')}, {plural(item.users, 'user')}: {item.line}", "bold")
        details = [f"job {example.job_id}: {shorten(example.text, 200)}" for example in item.examples]
        details += [f"operators found {cause} in {count:,}" for cause, count in item.corrected_to.items()]
        lines += [[(f"  {printable(detail)}", "")] for detail in details]
        lines.append([])
    return lines + note(f"From {basis}. --signatures drafts a signature for each.", "dim")


def _job_name(job_id: str | None, attempt: int | None, cluster: str | None) -> str:
    number = f" attempt {attempt}" if (attempt or 1) > 1 else ""
    return f"{job_id}{number}" + (f" on {cluster}" if cluster else "")

"""Operators' words and unrecognised lines, for a person to read."""

import textwrap
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from gpu_attribution.cli.render.terminal import Line
from gpu_attribution.engine.text.wording import plural, printable, shorten

if TYPE_CHECKING:
    from gpu_attribution.blueprint.core.corrections import Entry
    from gpu_attribution.blueprint.features.corrections.unrecognised import Unrecognised
from gpu_attribution.cli.render.terminal import note, table

_MARGIN = 13


def beside_a_diagnosis(fields: Mapping[str, Any], width: int) -> list[Line]:
    """From the `correction` and `engine_verdict` of a stored diagnosis, as JSON has them."""
    if not (word := fields.get("correction")):
        return []
    who = ", ".join(filter(None, (f"by {word['author']} on {word['created_at'][:10]}", word["ticket"])))
    sections = {word["kind"].capitalize(): f"{who}: {word['reason']}" if word["reason"] else who}
    if fields["engine_verdict"]["overruled"]:
        sections["Overruled"] = f"The engine said: {fields['engine_verdict']['summary']}"
    return [
        [(("" if index else label).ljust(_MARGIN), "bold"), (row, "")]
        for label, text in sections.items()
        for index, row in enumerate(textwrap.wrap(printable(text), width - _MARGIN, break_on_hyphens=False))
    ]


def job_name(job_id: str | None, attempt: int | None, cluster: str | None) -> str:
    number = f" attempt {attempt}" if (attempt or 1) > 1 else ""
    return f"{job_id}{number}" + (f" on {cluster}" if cluster else "")


def entries(found: Sequence["Entry"]) -> list[Line]:
    rows = [
        (
            *(each.id, f"{each.created_at:%Y-%m-%d %H:%M}", job_name(each.job_id, each.attempt, each.cluster)),
            f"{each.kind}: {each.ruling.verdict}" if each.ruling else f"withdrew entry {each.withdraws}",
            *(each.status if each.ruling else None, each.author, each.ticket, each.reason and shorten(each.reason, 80)),
        )
        for each in found
    ]
    return table((">Id", "UTC", "Job", "Entry", "Now", "Author", "Ticket", "Reason"), rows)


def candidates(found: "Unrecognised") -> list[Line]:
    lines: list[Line] = []
    for each in found.items:
        lines += note(f"{plural(each.jobs, 'job')}, {plural(each.users, 'user')}: {each.line}", "bold")
        notes = [f"job {example.job_id}: {shorten(example.text, 200)}" for example in each.examples]
        notes += [f"operators found {cause} in {count:,}" for cause, count in each.corrected_to.items()]
        lines += [*([(f"  {printable(note)}", "")] for note in notes), []]
    read = f"{'the latest ' if found.truncated else ''}{plural(found.attempts_read, 'unknown verdict')}"
    silent = f", of which {found.attempts_without_lines:,} show no such line" if found.attempts_without_lines else ""
    if not found.items:
        return note(f"No unrecognised line recurs in {read}{silent}.")
    return lines + note(f"From {read}{silent}. --signatures drafts a signature for each.", "dim")

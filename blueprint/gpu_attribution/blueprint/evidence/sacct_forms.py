"""Saved `sacct` output that is not in its standard form: times in another SLURM_TIME_FORMAT, or no header."""

import re
from collections.abc import Collection, Sequence

# What the documented command prints.
_DOCUMENTED = "JobID|JobIDRaw|JobName|User|Account|Partition|State|ExitCode|Start|End|NodeList|AllocTRES"
_STATE = re.compile(
    r"(?:BOOT_FAIL|CANCELLED|COMPLETED|DEADLINE|FAILED|NODE_FAIL|OUT_OF_ME(?:MORY)?|PENDING|PREEMPTED|RUNNING"
    r"|REQUEUED|RESIZING|SUSPENDED|TIMEOUT)(?: by \d+)?\+?"
)
_ID = re.compile(r"\d{1,10}(?:[_+][\d\[\]%,-]{1,100})?(?:\.[\w+]{1,20})?")
_EXIT_CODE = re.compile(r"\d{1,3}:\d{1,3}")
_CELL = re.compile(r"CANCELLED by \d+|\S+")
_STANDARD = re.compile(r"|Unknown|None|N/A|\d{10}|\d{4}-\d\d-\d\d[T ]\d\d:\d\d:\d\d(?:Z|[+-]\d\d:?\d\d)?")
_SAVE_AGAIN = "save sacct's output again with SLURM_TIME_FORMAT=standard, or give start and end in job.toml"

NO_HEADER = (
    "sacct output without its header: only the job's id, state and exit code can be told; "
    "save it again without --noheader"
)


def is_headless(lines: Sequence[str]) -> bool:
    """Whether every line is a row of sacct's: a job's id, a state, and an exit code or a time."""
    return bool(lines) and all(
        _ID.fullmatch((cells := cells_of(line))[0])
        and any(map(_STATE.fullmatch, cells))
        and ("|" in line or any(_EXIT_CODE.fullmatch(cell) or re.match(r"\d{4}-\d\d-\d\dT", cell) for cell in cells))
        for line in lines
    )


def cells_of(line: str) -> list[str]:
    delimiter = next((each for each in "|\t;" if each in line), "," if " " not in line.strip() else None)
    return [cell.strip() for cell in line.split(delimiter)] if delimiter else _CELL.findall(line) or [""]


def documented_header(lines: Sequence[str]) -> str | None:
    """The header of the documented command, if the rows have its columns."""
    rows = [line.split("|") for line in lines]
    fit = all(
        len(cells) == _DOCUMENTED.count("|") + 1
        and _ID.fullmatch(cells[1])
        and _STATE.fullmatch(cells[6])
        and _EXIT_CODE.fullmatch(cells[7])
        and all(map(_STANDARD.fullmatch, cells[8:10]))
        and (not cells[11] or "=" in cells[11])
        for cells in rows
    )
    return _DOCUMENTED if fit else None


def known_by_form(line: str) -> dict[str, str]:
    """The values of a row that no other column can hold. Start cannot be told from Submit, nor a node from a name."""
    cells = cells_of(line)
    states, codes = (list(filter(form.fullmatch, cells)) for form in (_STATE, _EXIT_CODE))
    return {"jobid": cells[0], "state": states[-1] if states else "", "exitcode": codes[0] if len(codes) == 1 else ""}


def standard_times(texts: Collection[str]) -> tuple[dict[str, str], dict[str, str]]:
    """Of a file's times that are in another format: each in the standard one, and why each of the rest is not read."""
    others = [text for text in texts if not _STANDARD.fullmatch(text)]
    if not others:
        return {}, {}
    from gpu_attribution.blueprint.core import written_dates  # dateutil is slow to import

    order, read, refused = written_dates.order_of(others), {}, {}
    for text in others:
        try:
            if written_dates.may_begin_with_its_year(text):
                raise written_dates.AmbiguousDate("it may have its year or its day first")
            written = written_dates.read_date(text, order)
            if not written.has_time_of_day:
                raise written_dates.IncompleteDate("it has no time of day")
            read[text] = written.time.isoformat()
        except ValueError as error:
            is_known = isinstance(error, written_dates.AmbiguousDate | written_dates.IncompleteDate)
            why = str(error) if is_known else "it is no date and time"
            refused[text] = f"the time {text[:40]!r} is not read, as {why}; {_SAVE_AGAIN}"
    return read, refused

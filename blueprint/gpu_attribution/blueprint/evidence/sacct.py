"""Reads saved `sacct` output: --parsable2 or --parsable with any usual delimiter, or the default table."""

import csv
import re
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import UTC, datetime, tzinfo
from typing import NamedTuple

from gpu_attribution.engine.errors import InputError
from gpu_attribution.engine.text import hostlist

_HEADER = re.compile(
    r"^(?=.*\bJob[ _]?ID(?:[ _]?Raw)?\b)(?=.*\b(?:State|Exit[ _]?Code)\b)[\w |\x1f,;\t\"]+$",
    re.MULTILINE | re.IGNORECASE,
)
_JOB_ID = re.compile(r"\d+[\w+.\[\]%,-]*")
_LINE_END = re.compile(r"(?<!\r)\r*+\n|\r")
_FILLER = re.compile(r"[-=`|,;\s]*")
_RULER = re.compile(r"[- ]+")
_MAY_BE_A_ROW = re.compile(r"\s*\d[\w+.\[\]%,-]{0,120}[ |\t;,][^\n]{0,2000}?[A-Z_]{6}")
_TIMES = ("start", "end")
_LINES_BEFORE_HEADER = 10
# A file's head of this many characters may end within a line.
_CUT_SHORT_FROM = 2000
_WIDEST_TABLE = 20_000


class SacctRow(NamedTuple):
    source: str
    line: int
    # By lower-cased column name.
    values: Mapping[str, str]
    # Why its start and end are left out, and what to do about it.
    times_refused: str | None = None

    def get(self, column: str) -> str | None:
        return self.values.get(column) or None

    @property
    def id(self) -> str:
        return self.get("jobid") or self.get("jobidraw") or ""

    @property
    def state(self) -> str:
        return self.get("state") or ""

    @property
    def exit(self) -> tuple[int | None, int | None]:
        """The exit code and the signal."""
        match = re.fullmatch(r"(\d{1,5}):(\d{1,5})", self.get("exitcode") or "")
        return (int(match[1]), int(match[2]) or None) if match else (None, None)


@dataclass(eq=False)
class SacctRun:
    row: SacctRow
    start: datetime | None
    end: datetime | None
    number: int = 1
    # The other components of a heterogeneous job.
    components: list[SacctRow] = field(default_factory=list)
    steps: list[SacctRow] = field(default_factory=list)

    @property
    def state(self) -> str:
        return self.row.state

    @property
    def aliases(self) -> set[str]:
        return {raw for row in (self.row, *self.components) if (raw := row.get("jobidraw"))}

    @property
    def nodes(self) -> tuple[str, ...]:
        """Empty if none were assigned, or if the column was cut short."""
        return self._node_list[0]

    @property
    def nodes_refused(self) -> str | None:
        return self._node_list[1]

    @property
    def _node_list(self) -> tuple[tuple[str, ...], str | None]:
        try:
            lists = [row.get("nodelist") or "" for row in (self.row, *self.components)]
            return () if any(text.startswith("None") for text in lists) else hostlist.expand(",".join(lists)), None
        except InputError as error:
            return (), str(error) if isinstance(error, hostlist.HostlistTooLarge) else None

    @property
    def gpu_count(self) -> int | None:
        counts = [
            re.search(r"gres/gpu=(\d{1,7})\b", row.get("alloctres") or "") for row in (self.row, *self.components)
        ]
        return sum(int(count[1]) for count in counts if count) or None

    def describe(self) -> str:
        started = f", started {self.start:%Y-%m-%d %H:%M:%S} UTC" if self.start else ""
        return f"{self.number} ({self.state}{started})"


def is_sacct(head: str) -> bool:
    top = head.splitlines()[: _LINES_BEFORE_HEADER + 1]
    if any(_HEADER.match(line) for line in top if "job" in line.lower()):
        return True
    if not _MAY_BE_A_ROW.match(head):
        return False
    lines = list(filter(str.strip, _LINE_END.split(head)))
    return is_headless(lines[:-1] if len(head) > _CUT_SHORT_FROM and lines[1:] else lines)


def parse_sacct(source: str, text: str) -> tuple[list[SacctRow], list[int]]:
    """The rows, and the numbers of the lines that are not rows."""
    lines = _LINE_END.split(text)
    rows, unread = _under_a_header(source, lines) if any(map(_HEADER.match, lines)) else _headless(source, lines)
    read, refused = standard_times({row.values.get(name, "") for row in rows for name in _TIMES})
    return [_with_times(row, read, refused) for row in rows] if read or refused else rows, unread


def _with_times(row: SacctRow, read: Mapping[str, str], refused: Mapping[str, str]) -> SacctRow:
    """Both of a row's times or neither: half a window would let in all that came before or after it."""
    texts = {name: row.values.get(name, "") for name in _TIMES}
    why = next((refused[text] for text in texts.values() if text in refused), None)
    times = {name: "" if why else read.get(text, text) for name, text in texts.items()}
    return row._replace(values={**row.values, **times}, times_refused=why)


def _headless(source: str, lines: list[str]) -> tuple[list[SacctRow], list[int]]:
    numbered = [(number, line) for number, line in enumerate(lines, 1) if line.strip()]
    unread = [number for number, line in numbered if not is_headless([line])]
    if header := documented_header([line for _, line in numbered]):
        rows, unread = _under_a_header(source, [header, *lines])
        return [row._replace(line=row.line - 1) for row in rows], [number - 1 for number in unread]
    left_out = set(unread)
    known = ((number, known_by_form(line)) for number, line in numbered if number not in left_out)
    return [SacctRow(source, number, values, NO_HEADER) for number, values in known], unread


def _under_a_header(source: str, lines: list[str]) -> tuple[list[SacctRow], list[int]]:
    top = next((index for index, line in enumerate(lines) if _HEADER.match(line)), 0)
    delimiter = next((each for each in "\x1f|;\t," if each in lines[top]), None)
    columns = [re.sub(r'[ _"]', "", name).lower() for name in lines[top].split(delimiter)]
    body = [
        (number, line) for number, line in enumerate(lines[top + 1 :], top + 2) if line.strip() and line != lines[top]
    ]
    # A spreadsheet's empty row, or a Markdown fence. The default table's ruler gives the columns' widths.
    body = [each for each in body if not _FILLER.fullmatch(each[1]) or (not delimiter and _RULER.fullmatch(each[1]))]
    records = _delimited(body, delimiter, columns) if delimiter else _aligned(body)
    rows, unread = [], []
    for number, values in records:
        row = SacctRow(source, number, dict(zip(columns, map(str.strip, values), strict=False)))
        if len(values) == len(columns) and _JOB_ID.fullmatch(row.id):
            rows.append(row)
        else:
            unread.append(number)
    return rows, unread


def _delimited(lines: list[tuple[int, str]], delimiter: str, columns: list[str]) -> Iterator[tuple[int, list[str]]]:
    """A job's name may hold the delimiter and line breaks, unescaped."""
    if delimiter not in "\x1f|" or (lines and lines[0][1].startswith('"')):
        # Other fields hold these delimiters too, so only a row that is quoted where it must be can be read.
        yield from ((number, next(csv.reader([line[:100_000]], delimiter=delimiter))) for number, line in lines)
        return
    name = columns.index("jobname") if "jobname" in columns else None
    held: list[tuple[int, str]] = []
    found = 0
    for numbered in lines:
        own = numbered[1].count(delimiter)
        if held and own >= len(columns) - 1:
            yield held[0][0], []
            held = []
        found = own + (found if held else 0)
        held.append(numbered)
        if (spare := found + 1 - len(columns)) < 0:
            continue
        values = " ".join(line for _, line in held).split(delimiter)
        if spare and name is not None:
            values[name : name + spare + 1] = [delimiter.join(values[name : name + spare + 1])]
        yield held[0][0], values
        held = []
    if held:
        yield held[0][0], []


def _aligned(lines: list[tuple[int, str]]) -> Iterator[tuple[int, list[str]]]:
    ruler = lines[0][1] if lines and _RULER.fullmatch(lines[0][1]) else ""
    spans = [slice(*column.span()) for column in re.finditer(r"-+", ruler[:_WIDEST_TABLE])]
    for number, line in lines[1:] if ruler else lines:
        words = re.findall(r"CANCELLED by \d+|\S+", line)
        yield number, [line[span] for span in spans] if spans and len(words) != len(spans) else words


def attempts_by_job(rows: Sequence[SacctRow], zone: tzinfo) -> dict[str, list[SacctRun]]:
    """Each job's attempts, oldest first. They share an id and step numbers, and differ in their start."""
    jobs: defaultdict[str, dict[datetime | None, SacctRun]] = defaultdict(dict)
    latest: dict[str, SacctRun] = {}
    for row in rows:
        name, _, step = row.id.partition(".")
        job, _, component = name.partition("+")
        start = read_time(row.get("start"), zone)
        if step or (component.strip("0") and job in latest):
            if attempt := _attempt_at(jobs.get(job, {}), start) or latest.get(job):
                (attempt.steps if step else attempt.components).append(row)
        else:
            latest[job] = jobs[job][start] = SacctRun(row, start, read_time(row.get("end"), zone))
    found = {}
    for job, by_start in jobs.items():
        found[job] = _without_resizes([by_start[start] for start in sorted(filter(None, by_start))]) or [by_start[None]]
        for number, attempt in enumerate(found[job], 1):
            attempt.number = number
    return found


def _without_resizes(runs: list[SacctRun]) -> list[SacctRun]:
    """A job that shrinks gets a new record, but runs on. It keeps its first start, and all the nodes that it had."""
    merged: list[SacctRun] = []
    for run in runs:
        if merged and merged[-1].state == "RESIZING":
            first = merged.pop()
            kept = {name: value for name, value in first.row.values.items() if name in ("start", "nodelist")}
            run.row = run.row._replace(values={**run.row.values, **kept})
            run.start, run.steps = first.start, first.steps + run.steps
        merged.append(run)
    return merged


def _attempt_at(by_start: Mapping[datetime | None, SacctRun], time: datetime | None) -> SacctRun | None:
    earlier = [start for start in by_start if start and time and start <= time]
    return by_start[max(earlier)] if earlier else None


def read_time(text: str | None, zone: tzinfo) -> datetime | None:
    """None for `Unknown` and `None`. Times are in the zone of whoever ran sacct, or seconds since the epoch."""
    try:
        time = (
            datetime.fromtimestamp(int(text), UTC) if text and text.isdecimal() else datetime.fromisoformat(text or "")
        )
    except (ValueError, OverflowError, OSError):
        return None
    return time.replace(tzinfo=time.tzinfo or zone).astimezone(UTC) if 1980 < time.year < 2200 else None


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

    order, read, refused = written_dates.find_date_order(others), {}, {}
    for text in others:
        try:
            if written_dates.may_start_with_year(text):
                raise written_dates.AmbiguousDate("it may have its year or its day first")
            written = written_dates.parse_date(text, order)
            if not written.has_time_of_day:
                raise written_dates.IncompleteDate("it has no time of day")
            read[text] = written.time.isoformat()
        except ValueError as error:
            is_known = isinstance(error, written_dates.AmbiguousDate | written_dates.IncompleteDate)
            why = str(error) if is_known else "it is no date and time"
            refused[text] = f"the time {text[:40]!r} is not read, as {why}; {_SAVE_AGAIN}"
    return read, refused

"""Parses the report of NCCL's RAS subsystem (`ncclras`), as text or JSON. NCCL writes it in ras/client_support.cc."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from gpu_attribution.engine.model.artifacts import ArtifactReader, PrintoutLine, PrintoutReader
from gpu_attribution.engine.model.events import Source
from gpu_attribution.engine.text.reading import decode
from gpu_attribution.rules.parsers.tools.json_documents import HEADING, read_documents

REMOTE_ERROR = "Remote process error"
# These are keyed by ncclResult_t. 0 is success, and 7 an operation in progress.
_ERRORS = {
    1: "Unhandled CUDA error",
    2: "System error",
    3: "Internal error",
    4: "Invalid argument",
    5: "Invalid usage",
    6: REMOTE_ERROR,
}
_NO_ERROR = (0, 7)
_STATE = (
    r"(?:ha(?:s|ve) (?:launched up to operation (?P<count>\d{1,20})|(?P<none>not launched any operations)"
    r"|status (?P<status>[A-Z]+))|reported (?P<error>[A-Z][A-Za-z ]+?))"
)
_COMMUNICATOR = r"#(?P<group>\d{1,9})-\d+ \((?P<hash>[0-9a-f]{1,16})\) (?:MISMATCH|INCOMPLETE|ERROR)$"
_ABSENT = r"Missing communicator data from \d+ job process|\d+ job process(?:es are| is) (?P<dead>considered dead)"
_COMMUNICATOR_LINE, _ABSENT_LINE = re.compile(_COMMUNICATOR), re.compile(_ABSENT)
_GROUP_ROW = re.compile(
    r"(?P<group>\d{1,9}) +\d+ +\d+ +[\d-]+ +(?P<size>\d{1,9}) +(?P<ranks>\d{1,9}) +[A-Z]+ +[A-Z,]+$"
)
_OPERATION = re.compile(r"Communicator ranks have different (\w+) operation counts")
_SEVERAL_RANKS = re.compile(rf"(?P<size>\d{{1,9}}) ranks {_STATE}$")
_ONE_RANK = re.compile(
    rf"Rank (?P<rank>\d{{1,9}})(?: {_STATE})?(?: -- (?:GPU .* process (?P<pid>\d{{1,9}}) on node (?P<host>\S+)|\[.*))?$"
)
_PROCESS = re.compile(r"Process (?P<pid>\d{1,9}) on node (?P<host>\S+) managing")
# NCCL 2.24 and 2.25 list the missing ranks on one line.
_MISSING_RANKS = re.compile(r"The missing ranks?: ([\d, ]+)")
_JSON_START = r'\{\s*"nccl_version": ?"[^"]*",\s*"cuda_runtime_version"'

Aspect = Literal["missing", "error", "status", "count"]


class Member(NamedTuple):
    """A process, with its rank within one communicator. The host is an IP address."""

    rank: int | None
    host: str | None
    pid: int | None
    line: PrintoutLine


@dataclass
class RankSet:
    """The ranks of a communicator that have one state. The text lists its members only if they are few."""

    aspect: Aspect
    # A count of launched operations, or the name of a status or an error.
    value: int | str
    operation: str = ""
    size: int = 0
    members: list[Member] = field(default_factory=list)


@dataclass
class Communicator:
    size: int | None
    sets: list[RankSet] = field(default_factory=list)


@dataclass
class RasReport:
    # These are keyed by their hashes. The text has only the communicators that show a problem.
    communicators: dict[str, Communicator] = field(default_factory=dict)
    # How many ranks the job has, at least.
    world_size: int = 0
    # The processes that did not answer. One is dead if it has not answered for a minute.
    unresponsive: list[Member] = field(default_factory=list)
    dead: list[Member] = field(default_factory=list)


@dataclass(frozen=True)
class RasFile:
    """The reports in one file of JSON, each with the line that gives its time."""

    reports: tuple[tuple[RasReport, str], ...]


def _read_text(lines: Sequence[PrintoutLine]) -> RasReport | None:
    report, operation = RasReport(), ""
    sizes: dict[str, int] = {}
    sets: list[RankSet] = []
    absent: list[Member] = []
    for line in lines:
        text = line.text.strip()
        if row := _GROUP_ROW.match(text):
            sizes[row["group"]] = int(row["size"])
            report.world_size = max(report.world_size, int(row["size"]), int(row["ranks"]))
        elif heading := _ABSENT_LINE.match(text):
            absent = report.dead if heading["dead"] else report.unresponsive
        elif process := _PROCESS.match(text):
            absent.append(Member(None, process["host"], int(process["pid"]), line))
        elif heading := _COMMUNICATOR_LINE.match(text):
            new = Communicator(sizes.get(heading["group"]))
            sets = report.communicators.setdefault(heading["hash"].lstrip("0"), new).sets
            if text.endswith("INCOMPLETE"):
                sets.append(RankSet("missing", ""))
        elif counts := _OPERATION.match(text):
            operation = counts[1]
        elif several := _SEVERAL_RANKS.match(text):
            sets.append(_rank_set(several, operation, int(several["size"])))
        elif one := _ONE_RANK.match(text):
            if one["count"] or one["none"] or one["status"] or one["error"]:
                sets.append(_rank_set(one, operation, 1))
            if sets:
                sets[-1].members.append(Member(int(one["rank"]), one["host"], int(one["pid"] or 0) or None, line))
        elif sets and (missing := _MISSING_RANKS.match(text)):
            sets[-1].members += [Member(int(rank), None, None, line) for rank in re.findall(r"\d{1,9}", missing[1])]
    return report if sizes or report.communicators or report.dead or report.unresponsive else None


def _rank_set(match: re.Match[str], operation: str, size: int) -> RankSet:
    if match["status"]:
        return RankSet("status", match["status"], size=size)
    if match["error"]:
        return RankSet("error", match["error"], size=size)
    return RankSet("count", int(match["count"] or 0), operation, size)


READER = PrintoutReader(
    name="nccl_ras",
    triggers=(
        "### ncclras",
        " compiled with CUDA ",
        r"Communicators\.\.\.",
        r"\) (?:MISMATCH|INCOMPLETE|ERROR)",
        " job process",
    ),
    opens=r"(?P<unit>### ncclras|NCCL version(?= \S+ compiled with CUDA )|Communicators\.\.\.)"
    rf"|{_COMMUNICATOR}|{_ABSENT}",
    holds=r"$|=+$|CUDA runtime version|Job summary|Nodes |\(total\)|per (?:node|process)|Processes "
    r"|Group +Comms|# +in group|No communicator"
    r"|\d+ +\d|\d+ ranks |Rank \d|Process \d+ on node|Node \S+ running|The (?:missing|outlier)|Communicator ranks"
    r"|Missing communicator|(?:Errors|Warnings|INCOMPLETE|DEAD|TIMEOUT)$|Encountered \d|\[could not find"
    r"|(?:Initialization|Asynchronous) errors? on",
    dated_by="^### ncclras",
    read=_read_text,
)


def _read_report(document: dict[str, Any], number: int, _heading: str) -> tuple[RasReport, str]:
    report = RasReport()
    devices: set[tuple[str, int, int]] = set()
    for entry in document["communicators"]:
        name = entry["hash"].removeprefix("0x").lstrip("0")
        sets: dict[tuple[Aspect, int | str, str], RankSet] = {}
        for rank in (*entry["ranks"], *entry["missing_ranks"]):
            host, pid, status = str(rank["host"]), int(rank["pid"]), rank["status"]
            devices.add((host, pid, int(rank["cuda_dev"])))
            text = f"rank {rank['rank']} of communicator {name}: process {pid} on node {host}"
            member = Member(int(rank["rank"]), host, pid, PrintoutLine(number, text))
            if status.get("considered_dead") or status.get("unresponsive"):
                (report.dead if status["considered_dead"] else report.unresponsive).append(member._replace(rank=None))
            for state in _states(rank):
                ranks = sets.setdefault(state, RankSet(*state))
                ranks.size += 1
                ranks.members.append(member)
        values = Counter((aspect, operation) for aspect, _, operation in sets)
        # A status that all ranks share says nothing. Equal counts are kept, since a later report may show them rise.
        kept = [each for each in sets.values() if each.aspect != "status" or values["status", ""] > 1]
        report.communicators[name] = Communicator(int(entry["size"]), kept)
        report.world_size = max(report.world_size, int(entry["size"]), len(devices))
    return report, str(document["timestamp"])


def _states(rank: dict[str, Any]) -> list[tuple[Aspect, int | str, str]]:
    """A rank's states, in the words that the text uses."""
    status = rank["status"]
    if "unresponsive" in status:
        return [("missing", "", "") if status["unresponsive"] else ("status", "NOCOMM", "")]
    name = "INIT" if status["init_state"] else "RUNNING"
    if status["abort_flag"]:
        name = "ABORT"
    elif status["finalize_called"] or status["destroy_flag"]:
        name = "FINALIZE"
    states: list[tuple[Aspect, int | str, str]] = [("status", name, "")]
    states += [("count", int(count), operation) for operation, count in rank["collective_counts"].items()]
    codes = [code for code in (status["init_state"], status["async_error"]) if code not in _NO_ERROR]
    states += [("error", _ERRORS.get(code, "Unexpected error"), "") for code in codes[:1]]
    return states


def _read_json(data: bytes, _source: Source, _shared: dict[Any, Any]) -> RasFile:
    return RasFile(tuple(read_documents(data, _JSON_START, "ncclras", _read_report)))


def _is_json(head: bytes) -> bool:
    return b'"nccl_version"' in head and bool(re.match(HEADING + _JSON_START, decode(head)))


JSON_READER = ArtifactReader(name="nccl_ras", recognises=_is_json, read=_read_json, max_bytes=256 * 2**20)

"""Reads NVLink domains from Slurm's block topology, a table of nodes, or a saved state."""

import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

from gpu_attribution.engine import InputError
from gpu_attribution.engine.model.artifacts import ArtifactReader
from gpu_attribution.engine.model.events import Source
from gpu_attribution.engine.text.csv_tables import NoHeader, csv_rows
from gpu_attribution.engine.text.hostlist import expand, shared_name_limit
from gpu_attribution.engine.text.reading import decode
from gpu_attribution.rules.parsers.topology.model import Topology, group_by_domain

Members = Iterator[tuple[str, str]]

_BLOCK_LINE = re.compile(r"(?:BlockName|AggregatedBlock|BlockSizes)\s*=", re.IGNORECASE)
_PAIR = re.compile(r'(\w+)\s*=\s*"?([^\s"]*)')
_PROMPT = re.compile(r"\A\s*[^\n]{0,80}[$#>] (?:scontrol show topo|kubectl get no|cat )[^\n]*")
_STATE_FILE = re.compile(r'\s*\{.*"nvlink_domains"\s*:', re.DOTALL)
_YAML = re.compile(r"-\s+topology\s*:")
_NODE_COLUMN = re.compile(r"(?:node|host)(?:s|[ _]?(?:name|list))?", re.IGNORECASE)
_DOMAIN_COLUMN = re.compile(
    r"(?:(?:nvlink[ _]?)?domain|rack|block|(?:gpu\.)?clique)(?:[ _]?(?:name|id))?", re.IGNORECASE
)
# A wider table with such a column is about something else: events, cables or lines of a log.
_COLUMN_OF_ANOTHER_TABLE = re.compile(r"start|\bend|time|port|switch|message|msg|log|line|text|error", re.IGNORECASE)
_HOSTLIST = re.compile(r"(?:[\w.\[\]-]|, ?)*")
_COMMENT = re.compile(r"(?:^|[ \t])#.*", re.MULTILINE)
_ERROR = re.compile(r"error|exception|fatal|killed|traceback|xid|nccl warn", re.IGNORECASE)
_KUBECTL_HEADING = re.compile(r"NAME +STATUS .* GPU\.CLIQUE\b")
# Every form has one. Looking for them first spares parsing the head of each of a job's thousands of logs.
_TELLING_WORDS = (b"block", b"topology", b"domain", b"rack", b"clique")
# After such a first line, which is no comment and no prompt, the rest cannot matter.
_DATED_LINE = re.compile(rb"[\w\[][^\n#$>]{0,40}?\d\d:\d\d:\d\d[^\n#$>\\]*\n")
_CSV_HEADER = re.compile(rb"(?:domain|rack|block|clique)[^\n,;\t|]{0,12}(?:[,;\t|\r\n]|$)")
_LONGEST_TITLE, _MOST_REMARKS = 1024, 4
_LARGEST = 16 * 2**20
# YAML is slow to parse, and each alias can multiply what it holds.
_LARGEST_YAML, _MOST_ALIASES = 2**20, 100
_EXPECTED = "Slurm's blocks (topology.conf, topology.yaml), a CSV with the columns node and domain, or a saved state"


@shared_name_limit()
def parse_topology(text: str) -> Topology:
    """Raises ValueError. A topology of Slurm's that has no blocks has no domains."""
    text = _PROMPT.sub("", text)
    if _STATE_FILE.match(text):
        from gpu_attribution.rules.parsers.topology import state_file

        return state_file.load(text)
    members = _format_of(_statements(text)[:1]) or _csv_table
    try:
        return Topology(domains=group_by_domain(members(text)))
    except NoHeader as error:
        raise ValueError(f"not a list of NVLink domains; expected {_EXPECTED}") from error
    except InputError as error:
        raise ValueError(str(error)) from error


def _recognises(head: bytes) -> bool:
    top = head[:_LONGEST_TITLE].lower()
    may_be_csv = b"\0" in head or (any(map(top.__contains__, _TELLING_WORDS)) and _CSV_HEADER.search(top))
    telling = dated[0] if (dated := _DATED_LINE.match(head)) else head
    if not (may_be_csv or any(map(telling.lower().__contains__, _TELLING_WORDS))):
        return False
    text = _PROMPT.sub("", decode(head))
    lines = _statements(text)
    # The last line may be cut short.
    lines = lines[:-1] if len(head) > 4000 and lines[1:] else lines
    return bool(_STATE_FILE.match(text) or _format_of(lines) or (may_be_csv and _is_csv_table(lines)))


def _read(data: bytes, source: Source, shared: dict[Any, Any]) -> Topology:
    topology = parse_topology(decode(data))
    return replace(topology, source=topology.source or source.name)


def _statements(text: str) -> list[str]:
    lines = (line.partition("#")[0].strip() for line in re.sub(r"\\\r?\n[ \t]*", " ", text).splitlines())
    return [line for line in lines if line and line != "---" and not line.startswith("%YAML")]


def _format_of(lines: list[str]) -> Callable[[str], Members] | None:
    """By every line given, since a job's log may begin by printing the topology."""
    if not lines:
        return None
    if all(map(_BLOCK_LINE.match, lines)):
        return _blocks
    if _YAML.match(lines[0]):
        return _yaml_blocks
    if _KUBECTL_HEADING.match(lines[0]) and all(re.match(r"\S+ +(?:Not)?Ready|\S+ +Unknown", row) for row in lines[1:]):
        return _kubectl_table
    return None


def _blocks(text: str) -> Members:
    """topology.conf and `scontrol show topology`, whose aggregated blocks are unions of the others."""
    for line in _statements(text):
        if not _BLOCK_LINE.match(line):
            raise ValueError(f"{line[:60]!r} is not a line of a block topology")
        values = {key.lower(): value for key, value in _PAIR.findall(line)}
        if (name := values.get("blockname")) and values.get("nodes", "") not in ("", "(null)"):
            yield from ((name, node) for node in expand(values["nodes"]))


def _yaml_blocks(text: str) -> Members:
    """The default topology if it has blocks, and the others' blocks for nodes that it leaves out."""
    import yaml  # type: ignore[import-untyped,unused-ignore]

    if len(text) > _LARGEST_YAML or len(re.findall(r"[\s\[{,:]\*[\w-]", text)) > _MOST_ALIASES:
        raise ValueError(f"YAML beyond the limit of {_LARGEST_YAML >> 20} MiB or of {_MOST_ALIASES} aliases")
    try:
        # Every value stays text: a block may be named 01.
        topologies = yaml.load(text, yaml.BaseLoader)
        topologies.sort(key=lambda each: each.get("cluster_default", "").lower() != "true")
        listed = [
            (each["topology"].strip(), block["block"].strip(), expand(block["nodes"].strip()))
            for each in topologies
            for block in (each.get("block") or {}).get("blocks") or ()
            if block.get("nodes") not in (None, "", "null", "~")
        ]
    except (yaml.YAMLError, RecursionError) as error:
        raise ValueError(f"not valid YAML: {' '.join(str(error).split())}") from None
    except (AttributeError, KeyError, TypeError):
        raise ValueError("not laid out as Slurm's topology.yaml is") from None
    homes: dict[str, str] = {}
    owners: dict[str, str] = {}
    for topology, name, nodes in listed:
        if all(homes.get(node, topology) == topology for node in nodes):
            homes |= dict.fromkeys(nodes, topology)
            unique = name if owners.setdefault(name, topology) == topology else f"{topology}/{name}"
            yield from ((unique, node) for node in nodes)


def _columns(header: Sequence[str]) -> dict[str, int]:
    nodes, domains = (
        [place for place, name in enumerate(header) if column.fullmatch(name)]
        for column in (_NODE_COLUMN, _DOMAIN_COLUMN)
    )
    is_another_table = len(list(filter(None, header))) > 3 and any(map(_COLUMN_OF_ANOTHER_TABLE.search, header))
    return {"node": nodes[0], "domain": domains[0]} if nodes and domains and not is_another_table else {}


def _csv_table(text: str) -> Members:
    for row in (each for each in csv_rows(_COMMENT.sub("", text), _columns) if not each.is_footer):
        try:
            if row.cells["domain"]:
                yield from ((row.cells["domain"], node) for node in expand(row.cells["node"]))
        except InputError as error:
            raise InputError(f"{row.place}: {error}") from error


def _is_csv_table(lines: Sequence[str]) -> bool:
    """Not a job's log that prints such a table: more than a few remarks, or an error, follow that."""
    has_no_title = bool(lines and _columns(re.split(r' ?[,;\t|"]+ ?', lines[0])))
    try:
        rows = list(csv_rows("\n".join(lines), _columns))
    except NoHeader:
        return False
    except InputError:  # reading it will say what is wrong
        return has_no_title
    remarks = [row for row in rows if row.is_footer or not (has_no_title or _HOSTLIST.fullmatch(row.cells["node"]))]
    texts = [*(cell for row in remarks for cell in row.cells.values()), *lines[: -len(rows) - 1]]
    return len(remarks) <= _MOST_REMARKS and not any(map(_ERROR.search, texts))


def _kubectl_table(text: str) -> Members:
    """`kubectl get nodes -L nvidia.com/gpu.clique`, where a node without the label has a blank."""
    heading, *lines = _statements(text)
    column = heading.index("GPU.CLIQUE")
    for line in lines:
        if clique := line[column:].partition(" ")[0]:
            yield from ((clique, node) for node in expand(line.split()[0]))


READER = ArtifactReader(name="topology", recognises=_recognises, read=_read, most_bytes=_LARGEST)

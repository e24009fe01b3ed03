"""Recognises and parses NVLink domains in Slurm's block topology, a CSV or kubectl table, or a saved state."""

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

# Pairs of a domain and one of its nodes.
_Members = Iterator[tuple[str, str]]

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
# Every format has one of these words. Looking for them first avoids parsing the start of thousands of logs.
_KEYWORDS = (b"block", b"topology", b"domain", b"rack", b"clique")
# A file that starts with a dated line, which is neither a comment nor a prompt, is judged by that line alone.
_DATED_LINE = re.compile(rb"[\w\[][^\n#$>]{0,40}?\d\d:\d\d:\d\d[^\n#$>\\]*\n")
_CSV_HEADER = re.compile(rb"(?:domain|rack|block|clique)[^\n,;\t|]{0,12}(?:[,;\t|\r\n]|$)")
_MAX_TITLE_BYTES, _MAX_REMARKS = 1024, 4
_MAX_FILE_BYTES = 16 * 2**20
# YAML is slow to parse, and each alias can multiply what it holds.
_MAX_YAML_BYTES, _MAX_YAML_ALIASES = 2**20, 100
_EXPECTED = "Slurm's blocks (topology.conf, topology.yaml), a CSV with the columns node and domain, or a saved state"


@shared_name_limit()
def parse_topology(text: str) -> Topology:
    """Raises ValueError for text in no known format. A Slurm topology without blocks gives no domains."""
    text = _PROMPT.sub("", text)
    if _STATE_FILE.match(text):
        from gpu_attribution.rules.parsers.topology import state_file

        return state_file.load(text)
    parser = _choose_parser(_content_lines(text)[:1]) or _parse_csv
    try:
        return Topology(domains=group_by_domain(parser(text)))
    except NoHeader as error:
        raise ValueError(f"not a list of NVLink domains; expected {_EXPECTED}") from error
    except InputError as error:
        raise ValueError(str(error)) from error


def _recognises(head: bytes) -> bool:
    top = head[:_MAX_TITLE_BYTES].lower()
    may_be_csv = b"\0" in head or (any(map(top.__contains__, _KEYWORDS)) and _CSV_HEADER.search(top))
    dated = _DATED_LINE.match(head)
    relevant = dated[0] if dated else head
    if not (may_be_csv or any(map(relevant.lower().__contains__, _KEYWORDS))):
        return False
    text = _PROMPT.sub("", decode(head))
    lines = _content_lines(text)
    if len(head) > 4000 and len(lines) > 1:  # the last line may be cut short
        lines.pop()
    return bool(_STATE_FILE.match(text) or _choose_parser(lines) or (may_be_csv and _is_csv_table(lines)))


def _read(data: bytes, source: Source, shared: dict[Any, Any]) -> Topology:
    topology = parse_topology(decode(data))
    return replace(topology, source=topology.source or source.name)


def _content_lines(text: str) -> list[str]:
    lines = (line.partition("#")[0].strip() for line in re.sub(r"\\\r?\n[ \t]*", " ", text).splitlines())
    return [line for line in lines if line and line != "---" and not line.startswith("%YAML")]


def _choose_parser(lines: list[str]) -> Callable[[str], _Members] | None:
    """All the given lines must fit the format, since a job's log may begin by printing the topology."""
    if not lines:
        return None
    if all(map(_BLOCK_LINE.match, lines)):
        return _parse_blocks
    if _YAML.match(lines[0]):
        return _parse_yaml
    if _KUBECTL_HEADING.match(lines[0]) and all(re.match(r"\S+ +(?:Not)?Ready|\S+ +Unknown", row) for row in lines[1:]):
        return _parse_kubectl
    return None


def _parse_blocks(text: str) -> _Members:
    """Parses topology.conf and `scontrol show topology`. Aggregated blocks only join other blocks, and are skipped."""
    for line in _content_lines(text):
        if not _BLOCK_LINE.match(line):
            raise ValueError(f"{line[:60]!r} is not a line of a block topology")
        values = {key.lower(): value for key, value in _PAIR.findall(line)}
        name = values.get("blockname")
        if name and values.get("nodes", "") not in ("", "(null)"):
            yield from ((name, node) for node in expand(values["nodes"]))


def _parse_yaml(text: str) -> _Members:
    """Parses topology.yaml. The default topology's blocks win, and other topologies cover the remaining nodes."""
    import yaml  # type: ignore[import-untyped,unused-ignore]

    if len(text) > _MAX_YAML_BYTES or len(re.findall(r"[\s\[{,:]\*[\w-]", text)) > _MAX_YAML_ALIASES:
        raise ValueError(f"YAML beyond the limit of {_MAX_YAML_BYTES >> 20} MiB or of {_MAX_YAML_ALIASES} aliases")
    try:
        # BaseLoader keeps every value as text, since a block may be named 01.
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
    topology_by_node: dict[str, str] = {}
    topology_by_block: dict[str, str] = {}
    for topology, name, nodes in listed:
        if all(topology_by_node.get(node, topology) == topology for node in nodes):
            topology_by_node |= dict.fromkeys(nodes, topology)
            unique = name if topology_by_block.setdefault(name, topology) == topology else f"{topology}/{name}"
            yield from ((unique, node) for node in nodes)


def _find_columns(header: Sequence[str]) -> dict[str, int]:
    nodes, domains = (
        [place for place, name in enumerate(header) if column.fullmatch(name)]
        for column in (_NODE_COLUMN, _DOMAIN_COLUMN)
    )
    is_another_table = len(list(filter(None, header))) > 3 and any(map(_COLUMN_OF_ANOTHER_TABLE.search, header))
    return {"node": nodes[0], "domain": domains[0]} if nodes and domains and not is_another_table else {}


def _parse_csv(text: str) -> _Members:
    for row in csv_rows(_COMMENT.sub("", text), _find_columns):
        if row.is_footer or not row.cells["domain"]:
            continue
        try:
            yield from ((row.cells["domain"], node) for node in expand(row.cells["node"]))
        except InputError as error:
            raise InputError(f"{row.place}: {error}") from error


def _is_csv_table(lines: Sequence[str]) -> bool:
    """Rules out a job's log that merely prints such a table: it has an error, or more than a few other lines."""
    has_no_title = bool(lines and _find_columns(re.split(r' ?[,;\t|"]+ ?', lines[0])))
    try:
        rows = list(csv_rows("\n".join(lines), _find_columns))
    except NoHeader:
        return False
    except InputError:  # reading it will say what is wrong
        return has_no_title
    remarks = [row for row in rows if row.is_footer or not (has_no_title or _HOSTLIST.fullmatch(row.cells["node"]))]
    texts = [*(cell for row in remarks for cell in row.cells.values()), *lines[: -len(rows) - 1]]
    return len(remarks) <= _MAX_REMARKS and not any(map(_ERROR.search, texts))


def _parse_kubectl(text: str) -> _Members:
    """Parses `kubectl get nodes -L nvidia.com/gpu.clique`. The column is blank for a node without the label."""
    heading, *lines = _content_lines(text)
    column = heading.index("GPU.CLIQUE")
    for line in lines:
        if clique := line[column:].partition(" ")[0]:
            yield from ((clique, node) for node in expand(line.split()[0]))


READER = ArtifactReader(name="topology", recognises=_recognises, read=_read, max_bytes=_MAX_FILE_BYTES)

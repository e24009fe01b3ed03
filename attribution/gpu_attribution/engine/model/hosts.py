"""Resolves host names in log lines and paths to nodes, whether or not the job's nodes are known."""

import posixpath
import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from pathlib import PurePosixPath

from gpu_attribution.engine.model.events import Source

_DIGITS = re.compile(r"\d+")
_ADDRESS = re.compile(r"[\d.]+|.*:.*")
_INTERFACE_SUFFIX = re.compile(r"[-_](?:ib|eth|hsn|rdma|mgmt|opa)\d*$")
_SMALL_NUMBER = re.compile(r"(?<!\d)(?<!\d{4}-)(?<!\d{4}-\d\d-)\d{1,3}(?!\d)")
_GPU_WORDS = ("gpu", "dgx", "hgx")
_CONTAINER_ID = re.compile(r"[0-9a-f]{12}")
# Kubernetes draws a generated suffix from these characters.
_GENERATED_POD_SUFFIX = re.compile(r"-(?!\d{5})[bcdfghjklmnpqrstvwxz24-9]{5}$(?<!\d{3})")
# A pod's index is never padded with zeros. A JobSet gives each pod two.
_POD_INDEX, _TWO_POD_INDEXES = re.compile(r"-(?:0|[1-9]\d{0,3})$"), re.compile(r"[a-z]-0-(?:0|[1-9]\d{0,3})$")
_WORKLOAD_WORD = re.compile(
    r"(?:^|-)(?:launcher|head|chief|pod|job|\w{0,20}job|\w{0,20}train\w{0,3}|(?:worker|master)s?(?=-(?:0|[1-9]\d{0,3})(?:-|$)))(?:-|$)"
)
_MACHINE_WORD = re.compile(
    r"(?:^|-)(?:node|gpu|dgx|hgx|host|compute|rack|tray|server|g?[abhlv][1-9]00|st|dy)s?\d{0,9}-"
)
_GPU_MODEL = re.compile(r"(?:(?:dgx|hgx|gpu)[-_]?)?(?:g?[abhlv][1-9]00|a[14]0|l40s?|t4)", re.IGNORECASE)
_HOST_NAME = re.compile(r"[A-Za-z][A-Za-z0-9_.-]*")
_USUAL_HOST_NAME = re.compile(
    r"(?:node|gpu|dgx|hgx|host|compute|cn|nid|ip)(?:[-_]?[a-z]{0,4}\d++)+[a-z]?", re.IGNORECASE
)
_LOG_WORDS = (
    r"syslog|messages|dmesg|vmcore|kern(?:el)?|journal(?:ctl)?|fabric-?manager|imex|nvidia|bug-report|slurmd?|nhc"
    r"|health(?:-?check)?|daemon|logs?|txt|out|err|json|all|full|gz|xz|zst|bz2|tar|tgz|zip|old"
)
_LOG_WORD = re.compile(rf"(?:^|[-_.])(?:{_LOG_WORDS})(?=$|[-_.])|[-.]\d{{8,}}$|\.\d+(?=$|\.[a-z])", re.IGNORECASE)
_NOT_A_HOST = re.compile(
    r"(?:job|run|exp|experiment|attempt|rank|task|step|case|ticket|issue|incident|bundle|evidence|crash|debug|test"
    r"|pytest|input|output|result|data|file|part|copy|backup|before|after|boot|today|yesterday|report|sosreport"
    r"|home|download|desktop|var|tmp\w*|temp|system|sys|stdin|localhost|unknown|none|v)s?(?:$|[-_.\d].*)"
    r"|(?:node|host|gpu|rack)s?|rack[-_]?\d+",
    re.IGNORECASE,
)


def short_name(host: str) -> str:
    return host if "." not in host or _ADDRESS.fullmatch(host) else host.partition(".")[0]


def may_be_one_host(one: str, other: str) -> bool:
    """Two names with the same first part are one host unless their domains disagree."""
    domains = (name.lower().rstrip(".").split(".")[1:] for name in (one, other))
    short, long = sorted(domains, key=len)
    return short == long[: len(short)] or short == long[len(long) - len(short) :]


def is_named_like_a_machine(host: str) -> bool:
    """Whether a name that only a job's own process gives may be taken for a node's, and not a pod's or a container's.

    Kubernetes ends a pod's name with its index or with five random characters.
    """
    name = short_name(host)
    if ".svc" in host or _GENERATED_POD_SUFFIX.search(name):
        return False
    if _USUAL_HOST_NAME.fullmatch(name) or _ADDRESS.fullmatch(name) or name != name.lower():
        return True
    if _WORKLOAD_WORD.search(name):
        return False
    if _POD_INDEX.search(name):
        return name != host or bool(_MACHINE_WORD.search(name) and not _TWO_POD_INDEXES.search(name))
    return name != host or "-" not in name or bool(_DIGITS.search(name))


class Hosts:
    """Resolves names against one job's nodes."""

    def __init__(self, allocation: Sequence[str], namesakes: Iterable[str] = ()) -> None:
        """`namesakes` are the full names of other hosts whose first part is also that of a node."""
        self._allocation = {short_name(node).lower(): node for node in allocation}
        self._namesakes = frozenset(name.lower() for name in namesakes)

    @cached_property
    def _name_patterns(self) -> set[str]:
        return set(map(_mask_digits, self._allocation))

    def allocated(self, host: str) -> str | None:
        """The scheduler's spelling of a host, if the job had it."""
        name = short_name(host).lower()
        node = self._allocation.get(name) or self._allocation.get(_INTERFACE_SUFFIX.sub("", name))
        return None if node is None or self._is_a_namesake(host) else node

    def canonical_name(self, host: str) -> str | None:
        """The name to show for any host. None for one that cannot be a node, such as a container's id."""
        name = self.allocated(host) or (host if self._is_a_namesake(host) else short_name(host))
        return None if name.lower() in ("localhost", "") or _CONTAINER_ID.fullmatch(name) else name

    def _is_a_namesake(self, host: str) -> bool:
        if short_name(host) == host:
            return False
        node = self._allocation.get(short_name(host).lower(), "")
        return host.lower() in self._namesakes or not may_be_one_host(host, node)

    def is_named_like_a_node(self, host: str) -> bool:
        """Whether the name differs from one of the job's nodes only in its numbers."""
        return _mask_digits(short_name(host).lower()) in self._name_patterns

    def nodes_in_paths(self, sources: Sequence[Source], named_in_logs: Iterable[str]) -> dict[Source, str | None]:
        """The node that each file's own name, or one of its folders, stands for."""
        known = self._allocation or {name.lower(): name for name in named_in_logs}
        nodes = {
            each: (each.stated_node and self.canonical_name(each.stated_node)) or _find_known_node(each, known)
            for each in sources
        }
        unplaced = [source for source, node in nodes.items() if not node]
        if unplaced:
            series = Counter(map(_mask_digits, {source.log for source in sources}))
            folders = {posixpath.dirname(source.log) for source in sources}
            for source in unplaced:
                in_series = series[_mask_digits(source.log)] > 1
                nodes[source] = self._guess_from_path(source, in_series, len(folders) > 1)
        return nodes

    def _guess_from_path(self, source: Source, in_series: bool, among_folders: bool) -> str | None:
        for depth, part in enumerate(PurePosixPath(source.log).parts[::-1][: source.depth + 1]):
            name = _LOG_WORD.sub("", part).strip("-_.")
            if not _HOST_NAME.fullmatch(name) or _NOT_A_HOST.fullmatch(name) or _GPU_MODEL.fullmatch(name):
                continue
            if _GENERATED_POD_SUFFIX.search(name):
                continue
            name = short_name(name)
            # Beside a job's own log, "gpu8" more likely counts GPUs.
            if _USUAL_HOST_NAME.fullmatch(name) and (source.log_class == "node" or name[:3].lower() not in _GPU_WORDS):
                return name
            # Any other name is a host's only if it labels system logs: a folder of them, or one of a numbered series.
            if source.log_class != "node" or depth >= source.depth:
                continue
            is_numbered = any(character.isdigit() for character in name)
            is_plain_folder = depth == 1 and name == short_name(part) and not self._allocation and among_folders
            if is_plain_folder or (is_numbered and (depth or in_series)):
                return name
        return None


def _mask_digits(name: str) -> str:
    return _DIGITS.sub("0", name)


def _find_known_node(source: Source, known: Mapping[str, str]) -> str | None:
    for part in source.log.lower().split("/")[::-1]:
        name = _LOG_WORD.sub("", part)
        for words in filter(known.__contains__, _word_runs(part)):
            # With another small number beside it, as in gpu-1-12, it is part of some other host's name.
            if source.log_class == "job" or not _SMALL_NUMBER.search(short_name(name).replace(words, "")):
                return known[words]
    return None


def _word_runs(part: str) -> list[str]:
    """Every run of whole words in a file name, the longest first."""
    cuts = [-1, *(separator.start() for separator in re.finditer(r"[-_. ]", part)), len(part)][:24]
    runs = [part[low + 1 : high] for index, low in enumerate(cuts) for high in cuts[index + 1 :]]
    return sorted(runs, key=len, reverse=True)

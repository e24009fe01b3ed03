"""A first look at every file: which are logs, which describe the job, and which are neither."""

import posixpath
import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from pathlib import PurePosixPath
from typing import TYPE_CHECKING

from gpu_attribution.blueprint.evidence.description import Description, parse_job_file, resembles_a_job_file
from gpu_attribution.blueprint.evidence.files.streams import describe_error, read_all
from gpu_attribution.blueprint.evidence.files.walk import FoundFile, PlainFile, Walkable
from gpu_attribution.blueprint.evidence.sacct import SacctRow, is_sacct, parse_sacct
from gpu_attribution.engine.errors import InputError
from gpu_attribution.engine.model.artifacts import ArtifactReader
from gpu_attribution.engine.model.diagnosis import Coverage
from gpu_attribution.engine.model.series import is_series
from gpu_attribution.engine.text.reading import decode, is_binary
from gpu_attribution.engine.text.wording import printable

if TYPE_CHECKING:
    from gpu_attribution.blueprint.evidence.manifest import Header, Manifest

MANIFEST = "attribution-manifest.json"
_LARGEST_RECORD = 64 * 2**20
_LARGEST_JOB_FILE = 16 * 2**20
_MOST_SACCT_LINES = 1_000_000
# As Windows, editors and browsers save it: job.TOML, job.toml.txt, "job (1).toml".
_JOB_FILE = re.compile(r"job(?: ?\(\d+\))?\.toml(?:\.toml|\.txt)?", re.IGNORECASE)
_COMPRESSED = re.compile(r"\.(?:gz|xz|zst|zstd|bz2)$")
# Programs and notes quote errors that never happened.
_SOURCE_SUFFIXES = {
    *(".py", ".pyi", ".ipynb", ".sh", ".sbatch", ".c", ".cc", ".cpp", ".cu", ".cuh", ".h", ".hpp", ".go", ".rs"),
    *(".js", ".html", ".md", ".rst", ".toml", ".patch", ".diff"),
}
_HINTS: dict[tuple[bytes, ...], str] = {
    (b"LPKSHHRH",): "not text; save it with `journalctl --file`",
    tuple(bytes([0x80, protocol]) for protocol in range(2, 6)): "refused: a pickle, and no Flight Recorder dump",
}


@dataclass
class FileSurvey:
    # Those whose names have yet to show whose they are, and those that are read whatever their names.
    logs: list[str] = field(default_factory=list)
    collected: list[str] = field(default_factory=list)
    # Files that a reader knows. A number in such a name is a rank, and not a job's id.
    artifacts: list[str] = field(default_factory=list)
    plain: dict[str, PlainFile] = field(default_factory=dict)
    headers: dict[str, "Header"] = field(default_factory=dict)
    manifests: dict[str, "Manifest"] = field(default_factory=dict)
    # By the folder that each is in.
    job_files: dict[str, Description] = field(default_factory=dict)
    job_file_names: dict[str, str] = field(default_factory=dict)
    sacct: list[SacctRow] = field(default_factory=list)
    not_read: list[Coverage] = field(default_factory=list)


def without_compression(name: str) -> str:
    return _COMPRESSED.sub("", name)


def is_job_file(name: str) -> bool:
    return bool(_JOB_FILE.fullmatch(name))


def not_read(name: str, *, error: str | None = None, skipped: str | None = None) -> Coverage:
    reason = printable(error or f"skipped: {skipped}")
    return Coverage(collector="files", status="error" if error else "empty", source=printable(name), error=reason)


def survey_files(paths: Walkable, readers: Sequence[ArtifactReader]) -> FileSurvey:
    found = FileSurvey()
    for entry in paths.walk():
        if entry.plain:
            found.plain[entry.name] = entry.plain
        try:
            _classify(entry, found, readers)
        except OSError as error:
            found.not_read.append(not_read(entry.name, error=describe_error(error)))
    return found


def apply_manifests(found: FileSurvey, elsewhere: Collection[str]) -> list[Coverage]:
    """A bundle's manifest outranks what its files look like. Returns the coverage that the bundle was made with."""
    coverage: list[Coverage] = []
    for name, manifest in found.manifests.items():
        if name in elsewhere:
            continue
        folder = PurePosixPath(name).parent
        headers = {str(folder / path): header for path, header in manifest.files.items()}
        found.headers |= headers
        trusted = {path for path, header in headers.items() if header.collector}
        found.logs = [path for path in found.logs if path not in trusted]
        found.artifacts = [path for path in found.artifacts if path not in trusted]
        found.sacct = [row for row in found.sacct if row.source not in trusted]
        found.not_read = [each for each in found.not_read if each.source not in trusted or each.status == "error"]
        found.collected += trusted
        coverage += manifest.coverage
    return coverage


def _is_source(name: str, head: bytes) -> bool:
    """A job's log may begin with its own batch script."""
    suffix = posixpath.splitext(name)[1]
    return suffix in _SOURCE_SUFFIXES or (head.startswith(b"#!") and suffix not in (".out", ".err", ".log"))


def _add_job_file(found: FileSurvey, name: str, text: str) -> None:
    folder, described = str(PurePosixPath(name).parent), parse_job_file(name, text)
    other = found.job_file_names.setdefault(folder, name)
    if found.job_files.setdefault(folder, described) != described:
        raise InputError(f"{other} and {name} both describe the job, and differ; remove one")


def _classify(entry: FoundFile, found: FileSurvey, readers: Sequence[ArtifactReader]) -> None:
    name = posixpath.basename(without_compression(entry.name))
    if entry.stream is None:
        found.not_read.append(not_read(entry.name, error=entry.error, skipped=entry.skipped))
    elif entry.header and (entry.header.collector or entry.header.kind == "series"):
        found.collected.append(entry.name)
    elif name == MANIFEST:
        from gpu_attribution.blueprint.evidence.manifest import parse_manifest  # most folders need no pydantic

        found.manifests[entry.name] = parse_manifest(entry.name, decode(read_all(entry.stream, _LARGEST_RECORD)))
    elif is_job_file(name):
        _add_job_file(found, entry.name, decode(read_all(entry.stream, _LARGEST_JOB_FILE)))
    elif resembles_a_job_file(entry.stream.head):
        found.not_read.append(not_read(entry.name, skipped="it describes a job; rename it job.toml"))
    elif any(reader.recognises(entry.stream.head) for reader in readers):
        found.artifacts.append(entry.name)
    elif hint := next((hint for magic, hint in _HINTS.items() if entry.stream.head.startswith(magic)), None):
        found.not_read.append(not_read(entry.name, skipped=hint))
    elif is_binary(entry.stream.head):
        found.not_read.append(not_read(entry.name, skipped="not text"))
    elif is_sacct(decode(entry.stream.head)):
        text = decode(read_all(entry.stream, _LARGEST_RECORD))
        if len(found.sacct) + max(text.count("\n"), text.count("\r")) > _MOST_SACCT_LINES:
            raise OSError(f"more than the limit of {_MOST_SACCT_LINES:,} lines of sacct output; ask it for one job")
        rows, unread = parse_sacct(entry.name, text)
        found.sacct += rows
        if refused := next((row.times_refused for row in rows if row.times_refused), None):
            found.not_read.append(not_read(entry.name, error=refused))
        if unread:
            found.not_read.append(not_read(entry.name, error=f"line {unread[0]} does not fit the sacct header"))
        elif not rows:
            found.not_read.append(not_read(entry.name, skipped="sacct output without rows"))
    elif is_series(entry.stream.head):
        from gpu_attribution.blueprint.evidence.manifest import Header

        found.logs.append(entry.name)
        found.headers[entry.name] = Header(source=entry.name[-4096:], kind="series", first_line=None)
    elif entry.depth and _is_source(name, entry.stream.head):
        found.not_read.append(not_read(entry.name, skipped="source code or notes"))
    else:
        found.logs.append(entry.name)

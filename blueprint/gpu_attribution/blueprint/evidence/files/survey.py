"""Classifies every file by its first bytes: a log, a description of the job, another known kind, or one to skip."""

import posixpath
import re
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import PurePosixPath
from typing import TYPE_CHECKING

from gpu_attribution.blueprint.evidence.files.streams import FileStream, describe_error
from gpu_attribution.blueprint.evidence.files.walk import FoundFile, PlainFile
from gpu_attribution.blueprint.evidence.job_file import JobFile, parse_job_file, resembles_a_job_file
from gpu_attribution.blueprint.evidence.sacct import SacctRow, is_sacct, parse_sacct
from gpu_attribution.engine import Coverage, InputError
from gpu_attribution.engine.model.artifacts import ArtifactReader
from gpu_attribution.engine.model.series import is_series
from gpu_attribution.engine.text.reading import decode, is_binary, read_all
from gpu_attribution.engine.text.wording import printable

if TYPE_CHECKING:  # it imports pydantic, which only a bundle needs
    from gpu_attribution.blueprint.evidence.manifest import Header, Manifest

MANIFEST = "attribution-manifest.json"

_MAX_RECORD_BYTES = 64 * 2**20
_MAX_JOB_FILE_BYTES = 16 * 2**20
_MAX_SACCT_LINES = 1_000_000
# Windows, editors and browsers may save it as job.TOML, job.toml.txt or "job (1).toml".
_JOB_FILE = re.compile(r"job(?: ?\(\d+\))?\.toml(?:\.toml|\.txt)?", re.IGNORECASE)
_COMPRESSION_SUFFIX = re.compile(r"\.(?:gz|xz|zst|zstd|bz2)$")
# Programs and notes are skipped, because they quote errors that never happened.
_SOURCE_CODE_SUFFIXES = {
    *(".py", ".pyi", ".ipynb", ".sh", ".sbatch", ".c", ".cc", ".cpp", ".cu", ".cuh", ".h", ".hpp", ".go", ".rs"),
    *(".js", ".html", ".md", ".rst", ".toml", ".patch", ".diff"),
}
_JOURNAL_MAGIC = b"LPKSHHRH"
_PICKLE_MAGIC = tuple(bytes([0x80, protocol]) for protocol in range(2, 6))


@dataclass
class FileSurvey:
    """The names of the files of each kind, and the content of those that describe the job."""

    # Logs and series, whose names may show that they belong to another job.
    logs: list[str] = field(default_factory=list)
    series: set[str] = field(default_factory=set)
    # What a collector found for this job. It is read whatever its name is.
    collected: list[str] = field(default_factory=list)
    # Files that an artifact reader recognises. A number in such a name is a rank, and not a job's id.
    artifacts: list[str] = field(default_factory=list)
    plain: dict[str, PlainFile] = field(default_factory=dict)
    manifests: dict[str, "Manifest"] = field(default_factory=dict)
    # The header of each file that a manifest lists.
    headers: dict[str, "Header"] = field(default_factory=dict)
    # Both are keyed by folder.
    job_files: dict[str, JobFile] = field(default_factory=dict)
    job_file_names: dict[str, str] = field(default_factory=dict)
    sacct: list[SacctRow] = field(default_factory=list)
    not_read: list[Coverage] = field(default_factory=list)


def without_compression(name: str) -> str:
    return _COMPRESSION_SUFFIX.sub("", name)


def is_job_file(name: str) -> bool:
    return bool(_JOB_FILE.fullmatch(name))


def not_read(name: str, *, error: str | None = None, skipped: str | None = None) -> Coverage:
    """The coverage entry of a file that could not be read, or that was skipped on purpose."""
    reason = printable(error or f"skipped: {skipped}")
    return Coverage(collector="files", status="error" if error else "empty", source=printable(name), error=reason)


def survey_files(files: Iterable[FoundFile], readers: Sequence[ArtifactReader]) -> FileSurvey:
    survey = FileSurvey()
    for file in files:
        if file.plain:
            survey.plain[file.name] = file.plain
        try:
            if file.stream is None:
                survey.not_read.append(not_read(file.name, error=file.error, skipped=file.skipped))
            elif reason := _classify(file, file.stream, survey, readers):
                survey.not_read.append(not_read(file.name, skipped=reason))
        except OSError as error:
            survey.not_read.append(not_read(file.name, error=describe_error(error)))
    return survey


def apply_manifests(survey: FileSurvey, of_other_jobs: Collection[str]) -> list[Coverage]:
    """Lets a bundle's manifest overrule the survey. Returns the coverage that the bundle was made with."""
    coverage: list[Coverage] = []
    for name, manifest in survey.manifests.items():
        if name in of_other_jobs:
            continue
        folder = PurePosixPath(name).parent
        headers = {str(folder / path): header for path, header in manifest.files.items()}
        survey.headers |= headers
        collected = {path for path, header in headers.items() if header.collector}
        survey.logs = [path for path in survey.logs if path not in collected]
        survey.artifacts = [path for path in survey.artifacts if path not in collected]
        survey.sacct = [row for row in survey.sacct if row.source not in collected]
        survey.not_read = [each for each in survey.not_read if each.source not in collected or each.status == "error"]
        survey.collected += collected
        coverage += manifest.coverage
    return coverage


def _classify(file: FoundFile, stream: FileStream, survey: FileSurvey, readers: Sequence[ArtifactReader]) -> str | None:
    """Adds the file to the survey, or returns why it is skipped."""
    name, head = posixpath.basename(without_compression(file.name)), stream.head
    if file.header and (file.header.collector or file.header.kind == "series"):
        survey.collected.append(file.name)
    elif name == MANIFEST:
        from gpu_attribution.blueprint.evidence.manifest import parse_manifest

        survey.manifests[file.name] = parse_manifest(file.name, decode(read_all(stream, _MAX_RECORD_BYTES)))
    elif is_job_file(name):
        _add_job_file(survey, file.name, decode(read_all(stream, _MAX_JOB_FILE_BYTES)))
    elif resembles_a_job_file(head):
        return "it describes a job; rename it job.toml"
    elif any(reader.recognises(head) for reader in readers):
        survey.artifacts.append(file.name)
    elif head.startswith(_JOURNAL_MAGIC):
        return "not text; save it with `journalctl --file`"
    elif head.startswith(_PICKLE_MAGIC):
        return "refused: a pickle, and no Flight Recorder dump"
    elif is_binary(head):
        return "not text"
    elif is_sacct(decode(head)):
        _add_sacct(survey, file.name, decode(read_all(stream, _MAX_RECORD_BYTES)))
    elif is_series(head):
        survey.logs.append(file.name)
        survey.series.add(file.name)
    elif file.depth and _is_source_code(name, head):
        return "source code or notes"
    else:
        survey.logs.append(file.name)
    return None


def _is_source_code(name: str, head: bytes) -> bool:
    suffix = posixpath.splitext(name)[1]
    # A job's log may begin with its own batch script.
    return suffix in _SOURCE_CODE_SUFFIXES or (head.startswith(b"#!") and suffix not in (".out", ".err", ".log"))


def _add_job_file(survey: FileSurvey, name: str, text: str) -> None:
    job_file = parse_job_file(name, text)
    folder = str(PurePosixPath(name).parent)
    other = survey.job_file_names.setdefault(folder, name)
    if survey.job_files.setdefault(folder, job_file) != job_file:
        raise InputError(f"{other} and {name} both describe the job, and differ; remove one")


def _add_sacct(survey: FileSurvey, name: str, text: str) -> None:
    if len(survey.sacct) + max(text.count("\n"), text.count("\r")) > _MAX_SACCT_LINES:
        raise OSError(f"more than the limit of {_MAX_SACCT_LINES:,} lines of sacct output; ask it for one job")
    rows, invalid_lines = parse_sacct(name, text)
    survey.sacct += rows
    if problem := next((row.time_problem for row in rows if row.time_problem), None):
        survey.not_read.append(not_read(name, error=problem))
    if invalid_lines:
        survey.not_read.append(not_read(name, error=f"line {invalid_lines[0]} does not fit the sacct header"))
    elif not rows:
        survey.not_read.append(not_read(name, skipped="sacct output without rows"))

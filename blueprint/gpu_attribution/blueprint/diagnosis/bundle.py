"""Saves a job's evidence as a case folder, which gives the same verdict offline."""

import re
import shutil
import tempfile
from collections.abc import Iterator, Mapping
from dataclasses import replace
from itertools import count
from pathlib import Path, PurePosixPath
from typing import Any

import tomli_w

from gpu_attribution.blueprint.core.corrections import Correction
from gpu_attribution.blueprint.diagnosis.pipeline import Outcome
from gpu_attribution.blueprint.evidence import excerpts
from gpu_attribution.blueprint.evidence.evidence_set import EvidenceSet
from gpu_attribution.blueprint.evidence.files.survey import MANIFEST, is_job_file, without_compression
from gpu_attribution.blueprint.evidence.manifest import Header, Manifest
from gpu_attribution.engine import Diagnosis, InputError
from gpu_attribution.engine.errors import WrongCall
from gpu_attribution.engine.text.masking import mask

_MAX_NAME_CHARACTERS = 120


def require_unused(folder: Path) -> None:
    if folder.exists() and not (folder.is_dir() and not any(folder.iterdir())):
        raise WrongCall(f"{folder} is in use; name a new or an empty folder")


def write_bundle(outcome: Outcome, folder: Path, correction: Correction | None = None) -> int:
    return write_case(outcome.evidence, make_label(outcome.diagnosis, correction), folder)


def make_label(diagnosis: Diagnosis, correction: Correction | None) -> dict[str, Any]:
    """The content of expected.toml: an operator's verdict if there is one, else the engine's."""
    if not (correction and correction.ruling):
        return {
            "causes": [diagnosis.cause],
            "nodes": diagnosis.responsible_nodes,
            "drain": bool(diagnosis.drains),
            "why": diagnosis.summary,
            "basis": "the verdict when the bundle was made; correct it if it is wrong",
        }
    ruling, verdict = correction.ruling, correction.ruling.verdict
    label = {
        "causes": [verdict.cause],
        # To `eval`, a drain of a node that `nodes` leaves out is a false blame.
        "nodes": verdict.nodes if set(verdict.drains) <= set(verdict.nodes) else None,
        "ranks": verdict.ranks if ruling.ranks_stated else None,
        "drain": any(action.is_drain for action in ruling.actions),
        "why": correction.reason or ruling.headline,
        "basis": f"operator: {correction.kind} by {correction.author} on {correction.created_at:%Y-%m-%d}",
        "source": correction.ticket or None,
    }
    return {key: value for key, value in label.items() if value is not None}


def write_case(evidence: EvidenceSet, label: Mapping[str, Any], folder: Path) -> int:
    """Writes all of the case or nothing, readable by this user alone. Returns the number of items written."""
    require_unused(folder)
    folder.mkdir(parents=True, exist_ok=True)
    draft = Path(tempfile.mkdtemp(prefix=".input-", dir=folder))
    try:
        files: dict[str, Header] = {}
        for item in evidence.items:
            name = next(name for name in _candidate_paths(item.header) if name not in files)
            files[name] = item.header
            (draft / name).parent.mkdir(exist_ok=True)
            result = excerpts.ReadResult()
            with (draft / name).open("wb") as file:
                file.writelines(excerpts.read_masked(item, result))
            if result.error and not result.bytes_read:
                raise InputError(f"{item.header.source}: {result.error}")
        manifest = Manifest(version=1, files=files, coverage=list(evidence.coverage))
        (draft / MANIFEST).write_text(manifest.model_dump_json(indent=2, exclude_defaults=True) + "\n", "utf-8")
        job = replace(evidence.job, name=evidence.job.name and mask(evidence.job.name))
        (draft / "job.toml").write_text(tomli_w.dumps(job.to_dict()), "utf-8")
        draft.rename(folder / "input")
    finally:
        shutil.rmtree(draft, ignore_errors=True)
    (folder / "expected.toml").touch(0o600)  # its summary quotes the log
    (folder / "expected.toml").write_text(tomli_w.dumps(label), "utf-8")
    return len(files)


def _candidate_paths(header: Header) -> Iterator[str]:
    """Paths for an item, the preferred one first. They are flat, so that no source's name leads out of the case."""
    name = without_compression(PurePosixPath(header.source).name)
    if header.node and header.node not in name:
        name = f"{header.node}-{name}"
    name = re.sub(r"[^\w.+-]", "_", name, flags=re.ASCII).lstrip(".")[-_MAX_NAME_CHARACTERS:] or "log"
    # These names would give the file another meaning when the case is read.
    if name == MANIFEST or name.endswith(".zip"):
        name += ".txt"
    elif is_job_file(name):
        name += ".log"
    folder = f"{header.collector.strip('.')}/" if header.collector else ""
    yield folder + name
    yield from (f"{folder}{number}-{name}" for number in count(2))

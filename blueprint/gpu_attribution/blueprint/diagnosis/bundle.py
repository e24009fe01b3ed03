"""Saves a job's evidence as a case folder, which gives the same verdict offline."""

import re
import shutil
import tempfile
from collections.abc import Iterator, Mapping
from itertools import count
from pathlib import Path, PurePosixPath
from typing import Any

import tomli_w

from gpu_attribution.blueprint.core.corrections import Correction
from gpu_attribution.blueprint.diagnosis.pipeline import Outcome
from gpu_attribution.blueprint.evidence import excerpts
from gpu_attribution.blueprint.evidence.evidence_set import EvidenceItem, EvidenceSet
from gpu_attribution.blueprint.evidence.files.survey import MANIFEST, is_job_file, without_compression
from gpu_attribution.blueprint.evidence.manifest import Header, Manifest
from gpu_attribution.engine import Diagnosis, InputError
from gpu_attribution.engine.errors import WrongCall
from gpu_attribution.engine.model.events import Source
from gpu_attribution.engine.text.masking import mask

_LONGEST_NAME = 120


def require_unused(folder: Path) -> None:
    if folder.exists() and not (folder.is_dir() and not any(folder.iterdir())):
        raise WrongCall(f"{folder} is in use; name a new or an empty folder")


def write_bundle(outcome: Outcome, folder: Path, correction: Correction | None = None) -> int:
    return write_case(outcome.evidence, make_label(outcome.diagnosis, correction), folder)


def make_label(diagnosis: Diagnosis, correction: Correction | None) -> dict[str, Any]:
    """An operator's verdict if there is one, else the engine's."""
    if not (correction and (ruling := correction.ruling)):
        return {
            "causes": [diagnosis.cause],
            "nodes": diagnosis.responsible_nodes,
            "drain": any(action.kind == "drain_node" for action in diagnosis.actions),
            "why": diagnosis.summary,
            "basis": "the verdict when the bundle was made; correct it if it is wrong",
        }
    verdict = ruling.verdict
    return {
        "causes": [verdict.cause],
        # To `eval`, a drain of a node that `nodes` leaves out is a false blame.
        **({"nodes": verdict.nodes} if set(verdict.drains) <= set(verdict.nodes) else {}),
        **({"ranks": verdict.ranks} if ruling.ranks_stated else {}),
        "drain": any(action.kind == "drain_node" for action in ruling.actions),
        "why": correction.reason or ruling.headline,
        "basis": f"operator: {correction.kind} by {correction.author} on {correction.created_at:%Y-%m-%d}",
        **({"source": correction.ticket} if correction.ticket else {}),
    }


def write_case(dossier: EvidenceSet, label: Mapping[str, Any], folder: Path) -> int:
    """All of it or nothing, readable by this user alone. Returns how many pieces of evidence it holds."""
    require_unused(folder)
    folder.mkdir(parents=True, exist_ok=True)
    draft = Path(tempfile.mkdtemp(prefix=".input-", dir=folder))
    try:
        files: dict[str, Header] = {}
        for piece in dossier.items:
            name = next(name for name in _names(piece.header) if name not in files)
            files[name] = piece.header
            _copy(piece, draft / name)
        manifest = Manifest(version=1, files=files, coverage=list(dossier.coverage))
        (draft / MANIFEST).write_text(manifest.model_dump_json(indent=2, exclude_defaults=True) + "\n", "utf-8")
        (draft / "job.toml").write_text(tomli_w.dumps(_described(dossier)), "utf-8")
        draft.rename(folder / "input")
    finally:
        shutil.rmtree(draft, ignore_errors=True)
    (folder / "expected.toml").touch(0o600)  # its summary quotes the log
    (folder / "expected.toml").write_text(tomli_w.dumps(label), "utf-8")
    return len(files)


def _described(dossier: EvidenceSet) -> dict[str, Any]:
    values = dossier.job.model_dump(exclude_none=True)
    return values | ({"name": mask(values["name"])} if "name" in values else {})


def _names(header: Header) -> Iterator[str]:
    """Flat within each collector's folder, so that no source's name can lead out of it."""
    parts = [*filter(None, [header.node]), without_compression(PurePosixPath(header.source).name)]
    parts = parts[1:] if parts[0] in parts[-1] and len(parts) > 1 else parts
    name = re.sub(r"[^\w.+-]", "_", "-".join(parts), flags=re.ASCII).lstrip(".")[-_LONGEST_NAME:] or "log"
    name = f"{name}.txt" if name == MANIFEST or name.endswith(".zip") else f"{name}.log" if is_job_file(name) else name
    folder = f"{header.collector.strip('.')}/" if header.collector else ""
    return (f"{folder}{number}-{name}" if number > 1 else folder + name for number in count(1))


def _copy(piece: EvidenceItem, path: Path) -> None:
    source = Source(name="", log="")
    path.parent.mkdir(exist_ok=True)
    with path.open("wb") as file:
        file.writelines(excerpts.read_masked(piece, source))
    if source.error and not source.bytes_read:
        raise InputError(f"{piece.header.source}: {source.error}")

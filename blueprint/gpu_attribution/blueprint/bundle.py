"""Saves a job's evidence as a case folder, which gives the same verdict offline."""

import re
import shutil
import tempfile
from collections.abc import Iterator
from itertools import count
from pathlib import Path, PurePosixPath

import tomli_w

from gpu_attribution.blueprint.dossier import Piece
from gpu_attribution.blueprint.files.survey import without_compression
from gpu_attribution.blueprint.manifest import MANIFEST, Header, Manifest
from gpu_attribution.blueprint.pipeline import Outcome
from gpu_attribution.engine import InputError
from gpu_attribution.engine.errors import WrongCall
from gpu_attribution.engine.events import Source
from gpu_attribution.engine.extract import text
from gpu_attribution.engine.masking import mask_blocks

_LONGEST_NAME = 120


def require_unused(folder: Path) -> None:
    if folder.exists() and not (folder.is_dir() and not any(folder.iterdir())):
        raise WrongCall(f"{folder} is in use; name a new or an empty folder")


def write_bundle(outcome: Outcome, folder: Path) -> int:
    """All of it or nothing, readable by this user alone. Returns how many pieces of evidence it holds."""
    require_unused(folder)
    folder.mkdir(parents=True, exist_ok=True)
    draft = Path(tempfile.mkdtemp(prefix=".input-", dir=folder))
    try:
        files: dict[str, Header] = {}
        for piece in outcome.dossier.pieces:
            name = next(name for name in _names(piece.header) if name not in files)
            files[name] = piece.header
            _copy(piece, draft / name)
        manifest = Manifest(version=1, files=files, coverage=list(outcome.dossier.coverage))
        (draft / MANIFEST).write_text(manifest.model_dump_json(indent=2, exclude_defaults=True) + "\n", "utf-8")
        (draft / "job.toml").write_text(tomli_w.dumps(outcome.dossier.described.model_dump(exclude_none=True)), "utf-8")
        draft.rename(folder / "input")
    finally:
        shutil.rmtree(draft, ignore_errors=True)
    diagnosis = outcome.diagnosis
    label = {
        "causes": [diagnosis.cause],
        "nodes": diagnosis.responsible_nodes,
        "drain": any(action.kind == "drain_node" for action in diagnosis.actions),
        "why": diagnosis.summary,
        "basis": "the verdict when the bundle was made; correct it if it is wrong",
    }
    (folder / "expected.toml").write_text(tomli_w.dumps(label), "utf-8")
    return len(files)


def _names(header: Header) -> Iterator[str]:
    """Flat within each collector's folder, so that no source's name can lead out of it."""
    parts = [*filter(None, [header.node]), without_compression(PurePosixPath(header.source).name)]
    parts = parts[1:] if parts[0] in parts[-1] and len(parts) > 1 else parts
    name = re.sub(r"[^\w.+-]", "_", "-".join(parts), flags=re.ASCII).lstrip(".")[-_LONGEST_NAME:] or "log"
    name = f"{name}.txt" if name in ("job.toml", MANIFEST) or name.endswith(".zip") else name
    folder = f"{header.collector.strip('.')}/" if header.collector else ""
    return (f"{folder}{number}-{name}" if number > 1 else folder + name for number in count(1))


def _copy(piece: Piece, path: Path) -> None:
    source = Source(name="", log="")
    chunks = text.chunks(text.read_blocks(piece._replace(deadline=None).open(), source, 2**20))
    path.parent.mkdir(exist_ok=True)
    with path.open("wb") as file:
        file.writelines(mask_blocks(chunk.buffer[chunk.start : chunk.end] for chunk in chunks))
    if source.error and not source.bytes_read:
        raise InputError(f"{piece.header.source}: {source.error}")

"""Reads the body of an upload: JSON, or a multipart manifest and its streams."""

from collections import defaultdict, deque
from dataclasses import dataclass, field
from functools import partial

from anyio import to_thread
from fastapi import HTTPException, Request
from pydantic import ValidationError
from python_multipart import MultipartParser
from python_multipart.exceptions import FormParserError
from python_multipart.multipart import parse_options_header

from gpu_attribution.api.body_limits import MIB
from gpu_attribution.api.schemas import MOST_OBSERVATIONS, AttributionRequest
from gpu_attribution.blueprint.core.errors import first_problem
from gpu_attribution.blueprint.core.settings.service import ServerSettings
from gpu_attribution.blueprint.evidence.evidence_set import EvidenceItem, EvidenceSet
from gpu_attribution.blueprint.evidence.files.streams import is_compressed, is_tar
from gpu_attribution.blueprint.evidence.job_file import JobFile
from gpu_attribution.blueprint.evidence.manifest import Header
from gpu_attribution.blueprint.evidence.spool import Segment, Spool

_LONGEST_HEADERS = 16 * 1024


async def read_dossier(request: Request, settings: ServerSettings, *, may_be_empty: bool = False) -> EvidenceSet:
    dossier = await _read(request, settings)
    if not (may_be_empty or dossier.items or dossier.job != JobFile()):
        raise HTTPException(422, "there is nothing to diagnose: give `observations`, or a `workload` with its state")
    return dossier


async def _read(request: Request, settings: ServerSettings) -> EvidenceSet:
    """Whatever takes time is done in a thread, so that other requests are served meanwhile."""
    media_type, options = parse_options_header(request.headers.get("content-type", "").encode("latin-1"))
    if media_type.lower() == b"application/json":
        body = await request.body()
        return await to_thread.run_sync(lambda: _assemble(_manifest(body), []))
    if media_type.lower() != b"multipart/form-data" or not options.get(b"boundary"):
        raise HTTPException(415, "send application/json, or multipart/form-data with a boundary")
    try:
        form = _Form(options[b"boundary"], settings)
        async for chunk in request.stream():
            await to_thread.run_sync(form.parser.write, chunk)
    except (FormParserError, ValueError) as error:
        raise HTTPException(400, f"the multipart body is malformed: {error}") from error
    if not (form.ended and form.manifest):
        raise HTTPException(400, "the multipart body is cut short, or has no manifest as its first part")
    return await to_thread.run_sync(form.dossier)


@dataclass
class _Part:
    spool: Spool
    name: str = ""
    filename: str = ""
    segments: list[Segment] = field(default_factory=list)

    def piece(self, header: Header) -> EvidenceItem:
        return EvidenceItem(header, self.spool.stream(self.segments))


class _Form:
    """Starlette's own parser holds a file open for each part, and a job may have thousands of logs."""

    def __init__(self, boundary: bytes, settings: ServerSettings) -> None:
        self._settings, self._spool = settings, Spool()
        self._parts: list[_Part] = []
        self._headers, self._first = bytearray(), bytearray()
        self.manifest: AttributionRequest | None = None
        self.ended = False
        self.parser = MultipartParser(
            boundary,
            {
                "on_header_value": self._on_header,
                "on_header_end": lambda: self._headers.extend(b"\n"),
                "on_headers_finished": self._on_headers_finished,
                "on_part_data": self._on_data,
                "on_part_end": self._on_part_end,
                "on_end": partial(setattr, self, "ended", True),
            },
        )

    def dossier(self) -> EvidenceSet:
        assert self.manifest is not None
        dossier = _assemble(self.manifest, self._parts)
        for piece in dossier.items:
            if is_tar(head := piece.open().head) or head.startswith(b"PK\x03\x04"):
                raise HTTPException(422, f"{piece.header.source} is an archive; send each of its files as a part")
        room = self._settings.max_upload_mib * MIB
        for piece in (piece for piece in dossier.items if is_compressed(piece.content.again().read(16))):
            stream = piece.open()
            try:
                while room >= 0 and (block := stream.read(MIB)):
                    room -= len(block)
            except OSError:  # the diagnosis names a damaged stream
                continue
        if room < 0:
            raise HTTPException(
                413, f"it unpacks to more than {self._settings.max_upload_mib} MiB (server.max_upload_mib)"
            )
        return dossier

    def _on_header(self, data: bytes, start: int, end: int) -> None:
        self._headers += data[start:end]
        if len(self._headers) > _LONGEST_HEADERS:
            raise HTTPException(400, "a part's headers are too long")

    def _on_headers_finished(self) -> None:
        disposition = next((line for line in bytes(self._headers).split(b"\n") if line.startswith(b"form-data")), b"")
        self._headers.clear()
        if self.manifest is not None:
            if len(self._parts) == MOST_OBSERVATIONS:
                raise HTTPException(413, f"there are more than {MOST_OBSERVATIONS:,} streams")
            options = parse_options_header(disposition)[1]
            names = (options.get(key, b"").decode(errors="replace") for key in (b"name", b"filename"))
            self._parts.append(_Part(self._spool, next(names), next(names)))

    def _on_data(self, data: bytes, start: int, end: int) -> None:
        if self.manifest is not None:
            self._parts[-1].segments.append(self._spool.add(data[start:end]))
            return
        self._first += data[start:end]
        if len(self._first) > self._settings.max_json_mib * MIB:
            limit = self._settings.max_json_mib
            raise HTTPException(413, f"the first part is the manifest, and is larger than {limit} MiB")

    def _on_part_end(self) -> None:
        self.manifest = self.manifest or _manifest(bytes(self._first))


def _manifest(body: bytes) -> AttributionRequest:
    try:
        return AttributionRequest.model_validate_json(body)
    except ValidationError as error:
        raise HTTPException(
            400 if error.errors()[0]["type"] == "json_invalid" else 422, first_problem(error)
        ) from error


def _assemble(manifest: AttributionRequest, parts: list[_Part]) -> EvidenceSet:
    """A part goes to the observation that it is named for, else to the next without content, else stands alone."""
    waiting = {each.source for each in manifest.observations if each.text is None}
    by_source: defaultdict[str | None, deque[_Part]] = defaultdict(deque)
    for part in parts:
        by_source[next((name for name in (part.filename, part.name) if name in waiting), None)].append(part)
    pieces = []
    for each in manifest.observations:
        header = Header.model_construct(**each.model_dump(exclude={"text"}))
        if each.text is not None:
            pieces.append(EvidenceItem.of_text(header, each.text))
        elif queue := by_source[each.source] or by_source[None]:
            pieces.append(queue.popleft().piece(header))
        else:
            raise HTTPException(422, f"the observation {each.source} has no `text`, and no part holds its content")
    for part in (part for queue in by_source.values() for part in queue):
        pieces.append(part.piece(Header(source=(part.filename or part.name or "stream")[-4096:])))
    return EvidenceSet(manifest.workload, pieces, manifest.coverage)

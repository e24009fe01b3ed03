"""Reads the body of an upload: JSON, or a multipart manifest and its streams."""

from collections import defaultdict, deque
from dataclasses import dataclass, field
from functools import partial
from itertools import chain

from anyio import to_thread
from fastapi import HTTPException, Request
from pydantic import ValidationError
from python_multipart import MultipartParser
from python_multipart.exceptions import FormParserError
from python_multipart.multipart import parse_options_header

from gpu_attribution.api.body_limits import MIB
from gpu_attribution.api.schemas import MAX_OBSERVATIONS, AttributionRequest
from gpu_attribution.blueprint.core.errors import first_problem
from gpu_attribution.blueprint.core.settings.service import ServerSettings
from gpu_attribution.blueprint.evidence.evidence_set import EvidenceItem, EvidenceSet, fit_within
from gpu_attribution.blueprint.evidence.files.streams import is_compressed, is_tar
from gpu_attribution.blueprint.evidence.job_file import JobFile
from gpu_attribution.blueprint.evidence.manifest import Header
from gpu_attribution.blueprint.evidence.spool import Segment, Spool

_MAX_HEADER_BYTES = 16 * 1024


async def read_upload(request: Request, settings: ServerSettings, *, may_be_empty: bool = False) -> EvidenceSet:
    evidence = await _read(request, settings)
    if not (may_be_empty or evidence.items or evidence.job != JobFile()):
        raise HTTPException(422, "there is nothing to diagnose: give `observations`, or a `workload` with its state")
    return evidence


async def _read(request: Request, settings: ServerSettings) -> EvidenceSet:
    """Parsing runs in a thread, so that other requests are served meanwhile."""
    media_type, options = parse_options_header(request.headers.get("content-type", "").encode("latin-1"))
    if media_type.lower() == b"application/json":
        body = await request.body()
        return await to_thread.run_sync(lambda: _assemble(_parse_manifest(body), []))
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
    return await to_thread.run_sync(form.to_evidence)


@dataclass
class _Part:
    spool: Spool
    name: str = ""
    filename: str = ""
    segments: list[Segment] = field(default_factory=list)

    def to_item(self, header: Header) -> EvidenceItem:
        return EvidenceItem(header, self.spool.stream(self.segments))


class _Form:
    """Parses a multipart body into one spool. Starlette's parser opens a file for each part, which is too many."""

    def __init__(self, boundary: bytes, settings: ServerSettings) -> None:
        self._settings, self._spool = settings, Spool()
        self._parts: list[_Part] = []
        self._headers, self._manifest_bytes = bytearray(), bytearray()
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

    def to_evidence(self) -> EvidenceSet:
        assert self.manifest is not None
        evidence = _assemble(self.manifest, self._parts)
        for item in evidence.items:
            head = item.open().head
            if is_tar(head) or head.startswith(b"PK\x03\x04"):
                raise HTTPException(422, f"{item.header.source} is an archive; send each of its files as a part")
        limit = self._settings.max_upload_mib
        compressed = (item for item in evidence.items if is_compressed(item.content.again().read(16)))
        if not fit_within(compressed, limit * MIB):
            raise HTTPException(413, f"it unpacks to more than {limit} MiB (server.max_upload_mib)")
        return evidence

    def _on_header(self, data: bytes, start: int, end: int) -> None:
        self._headers += data[start:end]
        if len(self._headers) > _MAX_HEADER_BYTES:
            raise HTTPException(400, "a part's headers are too long")

    def _on_headers_finished(self) -> None:
        disposition = next((line for line in bytes(self._headers).split(b"\n") if line.startswith(b"form-data")), b"")
        self._headers.clear()
        if self.manifest is not None:
            if len(self._parts) == MAX_OBSERVATIONS:
                raise HTTPException(413, f"there are more than {MAX_OBSERVATIONS:,} streams")
            options = parse_options_header(disposition)[1]
            name, filename = (options.get(key, b"").decode(errors="replace") for key in (b"name", b"filename"))
            self._parts.append(_Part(self._spool, name, filename))

    def _on_data(self, data: bytes, start: int, end: int) -> None:
        if self.manifest is not None:
            self._parts[-1].segments.append(self._spool.add(data[start:end]))
            return
        self._manifest_bytes += data[start:end]
        if len(self._manifest_bytes) > self._settings.max_json_mib * MIB:
            limit = self._settings.max_json_mib
            raise HTTPException(413, f"the first part is the manifest, and is larger than {limit} MiB")

    def _on_part_end(self) -> None:
        self.manifest = self.manifest or _parse_manifest(bytes(self._manifest_bytes))


def _parse_manifest(body: bytes) -> AttributionRequest:
    try:
        return AttributionRequest.model_validate_json(body)
    except ValidationError as error:
        status = 400 if error.errors()[0]["type"] == "json_invalid" else 422
        raise HTTPException(status, first_problem(error)) from error


def _assemble(manifest: AttributionRequest, parts: list[_Part]) -> EvidenceSet:
    """Gives each part to the observation of its name, or else to the next one without content, or else to a new one."""
    waiting = {each.source for each in manifest.observations if each.text is None}
    by_source: defaultdict[str | None, deque[_Part]] = defaultdict(deque)
    for part in parts:
        source = next((name for name in (part.filename, part.name) if name in waiting), None)
        by_source[source].append(part)
    items = []
    for each in manifest.observations:
        header = Header.model_construct(**each.model_dump(exclude={"text"}))
        if each.text is not None:
            items.append(EvidenceItem.of_text(header, each.text))
        elif queue := by_source[each.source] or by_source[None]:
            items.append(queue.popleft().to_item(header))
        else:
            raise HTTPException(422, f"the observation {each.source} has no `text`, and no part holds its content")
    for part in chain.from_iterable(by_source.values()):
        items.append(part.to_item(Header(source=(part.filename or part.name or "stream")[-4096:])))
    return EvidenceSet(manifest.workload, items, manifest.coverage)

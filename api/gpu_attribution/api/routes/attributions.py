"""Diagnoses uploaded evidence with the engine alone."""

from anyio import to_thread
from fastapi import APIRouter, Depends, Request, Response

from gpu_attribution.api.context import State, may_write
from gpu_attribution.api.problems import documented
from gpu_attribution.api.uploads import read_upload
from gpu_attribution.blueprint.diagnosis.from_files import analyse_evidence
from gpu_attribution.engine import Diagnosis

router = APIRouter()

_MANIFEST = {"$ref": "#/components/schemas/AttributionRequest"}
_STREAMS = {"type": "array", "items": {"type": "string", "format": "binary"}}
UPLOAD = {
    "required": True,
    "content": {
        "application/json": {"schema": _MANIFEST},
        "multipart/form-data": {
            "schema": {
                "type": "object",
                "required": ["manifest"],
                "properties": {"manifest": _MANIFEST, "stream": _STREAMS},
            },
            "encoding": {"manifest": {"contentType": "application/json"}},
        },
    },
}


@router.post(
    "/v1/attributions",
    dependencies=[Depends(may_write)],
    response_model=Diagnosis,
    responses=documented(400, 401, 403, 413, 415, 422),
    openapi_extra={"requestBody": UPLOAD},
)
async def attribute(request: Request, state: State) -> Response:
    """Diagnose the evidence in the request. Nothing is collected, and nothing is stored."""
    evidence = await read_upload(request, state.service.config.server)

    def diagnose() -> str:
        return analyse_evidence(evidence, state.service.pipeline.ruleset).diagnosis.to_json()

    return Response(await to_thread.run_sync(diagnose, limiter=state.upload_threads), media_type="application/json")

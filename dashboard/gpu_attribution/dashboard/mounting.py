"""Adds the dashboard to an application."""

from fastapi import APIRouter, FastAPI, HTTPException, Response
from fastapi.responses import FileResponse

from gpu_attribution.dashboard import pages, sign_in
from gpu_attribution.dashboard.rendering import STATIC
from gpu_attribution.dashboard.site import Site

_assets = APIRouter()


@_assets.get("/static/{name}")
def asset(name: str) -> Response:
    if name not in {path.name for path in STATIC.iterdir()}:
        raise HTTPException(404, "There is no such file.")
    return FileResponse(STATIC / name, headers={"Cache-Control": "public, max-age=31536000, immutable"})


def mount(app: FastAPI, site: Site) -> None:
    app.state.site = site
    for router in (_assets, sign_in.router, pages.router):
        app.include_router(router, include_in_schema=False)

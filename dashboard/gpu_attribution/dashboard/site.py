"""What every page works with, and how a page is sent."""

from dataclasses import dataclass
from http import HTTPStatus
from typing import Annotated, Any

from fastapi import Depends, Request
from fastapi.responses import HTMLResponse

from gpu_attribution.blueprint.config import ServerSettings
from gpu_attribution.blueprint.store.database import Database
from gpu_attribution.dashboard.rendering import render
from gpu_attribution.engine.ruleset import Ruleset

HEADERS = {
    "Content-Security-Policy": (
        "default-src 'none'; style-src 'self'; script-src 'self'; img-src 'self'; "
        "form-action 'self'; base-uri 'none'; frame-ancestors 'none'"
    ),
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "same-origin",
    "Cache-Control": "no-store",
}


@dataclass(frozen=True)
class Site:
    database: Database
    ruleset: Ruleset
    server: ServerSettings
    demo: bool = False

    def page(self, template: str, status: int = 200, **values: Any) -> HTMLResponse:
        common = {"inline": None, "demo": self.demo, "signed_in": self.server.has_tokens, "causes": self.ruleset.causes}
        return HTMLResponse(render(template, **common | values), status, HEADERS)

    def error_page(self, status: int, detail: str) -> HTMLResponse:
        return self.page("error.html", status, title=HTTPStatus(status).phrase, detail=detail, signed_in=False)


async def site_of(request: Request) -> Site:
    site: Site = request.app.state.site
    return site


Here = Annotated[Site, Depends(site_of)]

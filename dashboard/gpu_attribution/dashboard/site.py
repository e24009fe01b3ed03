"""What every page works with, and how a page is sent."""

from dataclasses import dataclass, field, replace
from functools import cached_property
from http import HTTPStatus
from typing import Annotated, Any

from fastapi import Depends, Request
from fastapi.responses import HTMLResponse

from gpu_attribution.blueprint.core.callers import OPERATOR, Caller
from gpu_attribution.blueprint.core.config import Config
from gpu_attribution.blueprint.core.records import Record
from gpu_attribution.blueprint.core.settings.service import ServerSettings
from gpu_attribution.blueprint.features.access.credentials import Credentials
from gpu_attribution.blueprint.features.access.visibility import UserView
from gpu_attribution.blueprint.store.database import Database
from gpu_attribution.blueprint.store.diagnoses import Diagnoses
from gpu_attribution.blueprint.store.search import DiagnosisSearch
from gpu_attribution.dashboard.rendering import render
from gpu_attribution.engine.correlate.ruleset import Ruleset

COOKIE = "attribution_session"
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
    config: Config
    demo: bool = False
    startup_token: str | None = field(default=None, repr=False)
    # Whether the request has a session's cookie.
    signed_in: bool = False
    # Only the pages that are open to users are given these.
    caller: Caller = OPERATOR
    url: str = "URL"

    @property
    def server(self) -> ServerSettings:
        return self.config.server

    @property
    def credentials(self) -> Credentials:
        return Credentials(self.server, self.database, self.startup_token)

    @cached_property
    def view(self) -> UserView:
        return UserView(self.config, self.ruleset)

    @property
    def search(self) -> DiagnosisSearch:
        return DiagnosisSearch(self.database, self.caller)

    def record(self, diagnosis_id: int) -> Record | None:
        """As the caller may see it; None if it is another's."""
        record = Diagnoses(self.database).get(diagnosis_id)
        if record is None or not (self.caller.is_operator or self.caller.may_see(record.diagnosis.workload)):
            return None
        return self.view.shown(record, self.caller)

    def page(self, template: str, status: int = 200, **values: Any) -> HTMLResponse:
        common = {"inline": None, "demo": self.demo, "signed_in": self.signed_in, "causes": self.ruleset.causes}
        text = render(
            template, operator=self.caller.is_operator, caller=self.caller, site_url=self.url, **common | values
        )
        return HTMLResponse(text, status, HEADERS)

    def error_page(self, status: int, detail: str) -> HTMLResponse:
        return self.page("error.html", status, title=HTTPStatus(status).phrase, detail=detail, signed_in=False)


async def site_of(request: Request) -> Site:
    site: Site = request.app.state.site
    return replace(site, signed_in=COOKIE in request.cookies)


Here = Annotated[Site, Depends(site_of)]

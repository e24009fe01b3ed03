"""The state that every page needs, and the sending of a page."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Annotated, Any, NamedTuple

from fastapi import Depends, Request
from fastapi.responses import HTMLResponse
from pydantic import BeforeValidator

from gpu_attribution.blueprint.core.callers import OPERATOR, Caller
from gpu_attribution.blueprint.core.settings.service import ServerSettings
from gpu_attribution.blueprint.diagnosis.lookup import Name
from gpu_attribution.blueprint.features.access.credentials import Credentials
from gpu_attribution.blueprint.runtime.deployment import Deployment
from gpu_attribution.blueprint.views.jobs import JobViews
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

# A form sends its empty fields too.
BLANK_IS_NONE = BeforeValidator(lambda value: (value.strip() or None) if isinstance(value, str) else value)
OptionalName = Annotated[Name | None, BLANK_IS_NONE]


class NavigationLink(NamedTuple):
    label: str
    path: str
    is_for_users: bool


@dataclass(frozen=True)
class Site:
    """There is one for the application. Each request gets a copy, with the last three fields filled in."""

    deployment: Deployment
    ruleset: Ruleset
    jobs: JobViews
    demo: bool = False
    startup_token: str | None = field(default=None, repr=False)
    navigation: Sequence[NavigationLink] = ()
    has_session_cookie: bool = False
    caller: Caller = OPERATOR
    # The address at which the caller reached the service.
    url: str = "URL"

    @property
    def server(self) -> ServerSettings:
        return self.deployment.config.server

    @property
    def credentials(self) -> Credentials:
        return self.deployment.credentials(self.startup_token)

    def page(self, template: str, status: int = 200, **values: Any) -> HTMLResponse:
        is_operator = self.caller.is_operator
        common = {
            "inline": None,
            "demo": self.demo,
            "signed_in": self.has_session_cookie,
            "caller": self.caller,
            "site_url": self.url,
            "navigation": [link for link in self.navigation if is_operator or link.is_for_users],
            "causes": self.ruleset.causes,
        }
        return HTMLResponse(render(template, operator=is_operator, **common | values), status, HEADERS)


async def get_site(request: Request) -> Site:
    site: Site = request.app.state.site
    return replace(site, has_session_cookie=COOKIE in request.cookies)


# The site before the caller is identified. A page uses `admission.CallerSite` instead.
PublicSite = Annotated[Site, Depends(get_site)]

"""Signs a browser in with a token, and out again. These routes are public."""

import re
from typing import Annotated

from fastapi import APIRouter, Form, Request, Response
from fastapi.responses import RedirectResponse

from gpu_attribution.dashboard.admission import uses_tls
from gpu_attribution.dashboard.site import COOKIE, PublicSite, Site

_SESSION_SECONDS = 12 * 3600
# A path on this site, so that the form cannot be made to redirect to another.
_LOCAL_PATH = re.compile(r"/(?![/\\])[!-~]*")

router = APIRouter()


@router.get("/sign-in")
def form(site: PublicSite, next: str = "/") -> Response:
    return RedirectResponse("/", 303) if site.server.is_open else _form(site, next, refused=False)


@router.post("/sign-in")
def sign_in(
    request: Request, site: PublicSite, token: Annotated[str, Form()] = "", next: Annotated[str, Form()] = "/"
) -> Response:
    response = RedirectResponse(next if _LOCAL_PATH.fullmatch(next) else "/", 303)
    if site.server.is_open:
        return response
    credentials = site.credentials
    if not credentials.caller_for_token(token.strip()):
        return _form(site, next, refused=True)
    # The new cookie replaces the browser's earlier one, whose session could then never be ended.
    credentials.end_session(request.cookies.get(COOKIE, ""))
    cookie = credentials.begin_session(token.strip(), _SESSION_SECONDS)
    response.set_cookie(COOKIE, cookie, _SESSION_SECONDS, httponly=True, secure=uses_tls(request), samesite="lax")
    return response


@router.post("/sign-out")
def sign_out(request: Request, site: PublicSite) -> Response:
    response = RedirectResponse("/sign-in", 303)
    # Another site's form posts without the cookie. Deleting the cookie then would leave a session that nobody can end.
    if COOKIE in request.cookies:
        site.credentials.end_session(request.cookies[COOKIE])
        response.delete_cookie(COOKIE)
    return response


def _form(site: Site, next: str, *, refused: bool) -> Response:
    status = 401 if refused else 200
    has_token = bool(site.startup_token)
    return site.page("sign_in.html", status, next=next, refused=refused, has_startup_token=has_token, signed_in=False)

"""Signs a browser in with a token, and out again."""

import re
from dataclasses import replace
from typing import Annotated

from fastapi import APIRouter, Depends, Form, HTTPException, Request, Response
from fastapi.responses import RedirectResponse

from gpu_attribution.blueprint.core.callers import Caller
from gpu_attribution.dashboard.admission import admit, identify
from gpu_attribution.dashboard.rendering import url
from gpu_attribution.dashboard.site import COOKIE, Here, Site

_SECONDS = 12 * 3600
_OWN_PAGE = re.compile(r"/(?![/\\])[!-~]*")

router = APIRouter()


def require_sign_in(request: Request, site: Here) -> Caller:
    """Admits operators, and users to the pages that are marked `for_users`."""
    if caller := identify(request, site, by_cookie=True):
        return admit(request, caller)
    asked = request.scope["raw_path"].partition(b"?")[0] + b"?" + request.scope["query_string"]
    raise HTTPException(303, "sign in first", {"Location": url("/sign-in", next=asked.decode("latin-1").rstrip("?"))})


def _is_secure(request: Request) -> bool:
    return "https" in (request.url.scheme, request.headers.get("x-forwarded-proto"))


def _as_seen(request: Request, site: Here, caller: Annotated[Caller, Depends(require_sign_in)]) -> Site:
    scheme = "https" if _is_secure(request) else "http"
    return replace(site, caller=caller, url=f"{scheme}://{request.url.netloc}")


# The site, with the caller of this request.
Seen = Annotated[Site, Depends(_as_seen)]


@router.get("/sign-in")
def form(site: Here, next: str = "/") -> Response:
    return RedirectResponse("/", 303) if site.server.is_open else _form(site, next, refused=False)


@router.post("/sign-in")
def sign_in(
    request: Request, site: Here, token: Annotated[str, Form()] = "", next: Annotated[str, Form()] = "/"
) -> Response:
    response = RedirectResponse(next if _OWN_PAGE.fullmatch(next) else "/", 303)
    if site.server.is_open:
        return response
    credentials = site.credentials
    if not credentials.of_token(token.strip()):
        return _form(site, next, refused=True)
    # The browser forgets its earlier cookie now, and could never sign that session out.
    credentials.end_session(request.cookies.get(COOKIE, ""))
    cookie = credentials.begin_session(token.strip(), _SECONDS)
    response.set_cookie(COOKIE, cookie, _SECONDS, httponly=True, secure=_is_secure(request), samesite="lax")
    return response


@router.post("/sign-out")
def sign_out(request: Request, site: Here) -> Response:
    response = RedirectResponse("/sign-in", 303)
    # Another site's form posts without the cookie. Deleting it then would leave a session that nobody can end.
    if COOKIE in request.cookies:
        site.credentials.end_session(request.cookies[COOKIE])
        response.delete_cookie(COOKIE)
    return response


def _form(site: Site, next: str, *, refused: bool) -> Response:
    status, printed = 401 if refused else 200, bool(site.startup_token)
    return site.page("sign_in.html", status, next=next, refused=refused, printed=printed, signed_in=False)

"""With tokens configured, a page needs a token or the cookie that signing in with one gives."""

import hmac
import re
import time
from typing import Annotated

from fastapi import APIRouter, Form, HTTPException, Request, Response
from fastapi.responses import RedirectResponse

from gpu_attribution.blueprint.tokens import scope_of
from gpu_attribution.dashboard.rendering import url
from gpu_attribution.dashboard.site import Here

COOKIE = "attribution_session"

_SECONDS = 12 * 3600
_OWN_PAGE = re.compile(r"/(?![/\\])[!-~]*")

router = APIRouter()


async def require_sign_in(request: Request, site: Here) -> None:
    scheme, _, token = request.headers.get("authorization", "").partition(" ")
    if scope_of(site.server, token if scheme.lower() == "bearer" else None):
        return
    cookie = request.cookies.get(COOKIE, "")
    if (match := re.match(r"[0-9]{1,12}(?=\.)", cookie)) and int(match[0]) > time.time():
        for each in (*site.server.read_tokens, *site.server.write_tokens):
            if hmac.compare_digest(
                cookie.encode(errors="replace"), _session(each.get_secret_value(), match[0]).encode()
            ):
                return
    asked = request.scope["raw_path"].partition(b"?")[0] + b"?" + request.scope["query_string"]
    raise HTTPException(303, "sign in first", {"Location": url("/sign-in", next=asked.decode("latin-1").rstrip("?"))})


@router.get("/sign-in")
def form(site: Here, next: str = "/") -> Response:
    if not site.server.has_tokens:
        return RedirectResponse("/", 303)
    return site.page("sign_in.html", next=next, refused=False, signed_in=False)


@router.post("/sign-in")
def sign_in(
    request: Request, site: Here, token: Annotated[str, Form()] = "", next: Annotated[str, Form()] = "/"
) -> Response:
    if not scope_of(site.server, token.strip()):
        return site.page("sign_in.html", 401, next=next, refused=True, signed_in=False)
    response = RedirectResponse(next if _OWN_PAGE.fullmatch(next) else "/", 303)
    secure = "https" in (request.url.scheme, request.headers.get("x-forwarded-proto"))
    session = _session(token.strip(), str(int(time.time()) + _SECONDS))
    response.set_cookie(COOKIE, session, _SECONDS, httponly=True, secure=secure, samesite="lax")
    return response


@router.post("/sign-out")
def sign_out() -> Response:
    response = RedirectResponse("/sign-in", 303)
    response.delete_cookie(COOKIE)
    return response


def _session(token: str, expires: str) -> str:
    """Not the token itself, so it opens only pages. It ends when the token is withdrawn, and needs nothing stored."""
    return f"{expires}.{hmac.digest(token.encode(), f'dashboard {expires}'.encode(), 'sha256').hex()}"

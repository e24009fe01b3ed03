"""Identifies the caller of a page or an API route. Operators may use all of them, and users only the marked ones."""

from collections.abc import Callable
from dataclasses import replace
from typing import Annotated, Any, TypeVar
from urllib.parse import urlsplit

from fastapi import Depends, HTTPException, Request

from gpu_attribution.blueprint.core.callers import OPERATOR, Caller
from gpu_attribution.blueprint.features.access.peers import is_loopback
from gpu_attribution.dashboard.rendering import url
from gpu_attribution.dashboard.site import COOKIE, PublicSite, Site

# The key in a request's state that holds the uid behind its connection, if the server knows it.
PEER_UID = "peer_uid"

_PROXY_HEADERS = ("forwarded", "via", "x-forwarded-", "x-real-ip")

_Endpoint = TypeVar("_Endpoint", bound=Callable[..., Any])
_user_endpoints: set[Callable[..., Any]] = set()


def for_users(endpoint: _Endpoint) -> _Endpoint:
    """Opens a route to every known user. The route must then show only the caller's own jobs."""
    _user_endpoints.add(endpoint)
    return endpoint


def is_for_users(endpoint: object) -> bool:
    return endpoint in _user_endpoints


def identify(request: Request, site: Site, *, by_cookie: bool) -> Caller | None:
    """The caller by their token, a proxy's header, their session or their local account, tried in that order."""
    if site.server.is_open:
        _refuse_cross_site_post(request)
        return OPERATOR
    credentials = site.credentials
    scheme, _, token = request.headers.get("authorization", "").partition(" ")
    if scheme.lower() == "bearer" and (caller := credentials.caller_for_token(token.strip())):
        return caller
    if caller := credentials.caller_for_proxy(request.client.host if request.client else "", request.headers.getlist):
        _refuse_cross_site_post(request)
        return caller
    if by_cookie and (caller := credentials.caller_for_session(request.cookies.get(COOKIE, ""))):
        return caller
    if caller := _local_account(request, site):
        _refuse_cross_site_post(request)
    return caller


def admit(request: Request, caller: Caller) -> Caller:
    """Remembers the caller for the error handler, and refuses a user on a route that is for operators."""
    request.state.caller = caller
    if not (caller.is_operator or is_for_users(request.scope.get("endpoint"))):
        raise HTTPException(403, f"this is for operators, and {caller.name} is not one")
    return caller


def require_sign_in(request: Request, site: PublicSite) -> Caller:
    """Admits the caller of a page, or redirects to the sign-in form."""
    if caller := identify(request, site, by_cookie=True):
        return admit(request, caller)
    target = request.scope["raw_path"].partition(b"?")[0] + b"?" + request.scope["query_string"]
    raise HTTPException(303, "sign in first", {"Location": url("/sign-in", next=target.decode("latin-1").rstrip("?"))})


def uses_tls(request: Request) -> bool:
    return "https" in (request.url.scheme, request.headers.get("x-forwarded-proto"))


async def _get_caller_site(
    request: Request, site: PublicSite, caller: Annotated[Caller, Depends(require_sign_in)]
) -> Site:
    scheme = "https" if uses_tls(request) else "http"
    return replace(site, caller=caller, jobs=site.jobs.seen_by(caller), url=f"{scheme}://{request.url.netloc}")


# The site as the caller of this request sees it.
CallerSite = Annotated[Site, Depends(_get_caller_site)]


def _local_account(request: Request, site: Site) -> Caller | None:
    """The account that holds the connection, unless it may be forwarding someone else's request."""
    uid = getattr(request.state, PEER_UID, None)
    if uid is None or site.server.is_configured or any(name.startswith(_PROXY_HEADERS) for name in request.headers):
        return None
    try:
        host = urlsplit(f"//{request.headers.get('host', 'localhost')}").hostname or ""
    except ValueError:
        return None
    # Any other host name belongs to a proxy, or to a web site that points its name at loopback (DNS rebinding).
    return site.credentials.caller_for_account(uid) if is_loopback(host) or host == site.server.host.lower() else None


def _refuse_cross_site_post(request: Request) -> None:
    """Guards against CSRF: any web page can make a browser post, as the browser's account and with a proxy's cookie."""
    origin = request.headers.get("sec-fetch-site", "unknown" if "origin" in request.headers else "none")
    if request.method not in ("GET", "HEAD") and origin not in ("none", "same-origin"):
        raise HTTPException(403, "another site's page may not post here")

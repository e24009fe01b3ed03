"""Who may use a route or a page: operators, and users only where it is marked as theirs too."""

from collections.abc import Callable
from typing import Any, TypeVar
from urllib.parse import urlsplit

from fastapi import HTTPException, Request

from gpu_attribution.blueprint.core.callers import OPERATOR, Caller
from gpu_attribution.blueprint.features.access.peers import is_loopback
from gpu_attribution.dashboard.site import COOKIE, Site

# The key in a request's state under which the server puts the uid behind its connection, if that is known.
PEER_UID = "peer_uid"

_PROXY_HEADERS = ("forwarded", "via", "x-forwarded-", "x-real-ip")

_Endpoint = TypeVar("_Endpoint", bound=Callable[..., Any])
_FOR_USERS: set[Callable[..., Any]] = set()


def for_users(endpoint: _Endpoint) -> _Endpoint:
    """Opens a route to every known user. It must then keep to the caller's own jobs."""
    _FOR_USERS.add(endpoint)
    return endpoint


def identify(request: Request, site: Site, *, by_cookie: bool) -> Caller | None:
    credentials = site.credentials
    if site.server.is_open:
        _refuse_other_sites(request)
        return OPERATOR
    scheme, _, token = request.headers.get("authorization", "").partition(" ")
    if scheme.lower() == "bearer" and (caller := credentials.of_token(token.strip())):
        return caller
    if caller := credentials.of_proxy(request.client.host if request.client else "", request.headers.getlist):
        _refuse_other_sites(request)
        return caller
    if by_cookie and (caller := credentials.of_session(request.cookies.get(COOKIE, ""))):
        return caller
    if caller := _local_account(request, site):
        _refuse_other_sites(request)
    return caller


def admit(request: Request, caller: Caller) -> Caller:
    request.state.caller = caller
    if not (caller.is_operator or request.scope.get("endpoint") in _FOR_USERS):
        raise HTTPException(403, f"this is for operators, and {caller.name} is not one")
    return caller


def admitted(request: Request) -> Caller | None:
    """None if the request failed before its caller was known."""
    return getattr(request.state, "caller", None)


def _local_account(request: Request, site: Site) -> Caller | None:
    """Only if the account that holds the connection is also the one that asks."""
    uid = getattr(request.state, PEER_UID, None)
    if uid is None or site.server.is_configured or any(name.startswith(_PROXY_HEADERS) for name in request.headers):
        return None
    try:
        host = urlsplit(f"//{request.headers.get('host', 'localhost')}").hostname or ""
    except ValueError:
        return None
    # Any other name is a proxy's, or that of a web site that has pointed it at loopback to use a local browser.
    return site.credentials.of_account(uid) if is_loopback(host) or host == site.server.host.lower() else None


def _refuse_other_sites(request: Request) -> None:
    """Any page can make a browser post, with the browser's own account and the proxy's cookie."""
    place = request.headers.get("sec-fetch-site", "unknown" if "origin" in request.headers else "none")
    if request.method not in ("GET", "HEAD") and place not in ("none", "same-origin"):
        raise HTTPException(403, "another site's page may not post here")

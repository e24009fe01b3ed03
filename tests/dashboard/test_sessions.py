"""A browser's session ends on the server."""

import time

import pytest
from sqlalchemy import select, update

from gpu_attribution.blueprint.store.credentials import PersonalTokens
from gpu_attribution.blueprint.store.tables import sessions
from gpu_attribution.dashboard.site import COOKIE
from helpers.users import token_for

SHARED = "r" * 16


def sign_in(client, token):
    assert client.post("/sign-in", data={"token": token}).url.path == "/"
    cookie = client.cookies[COOKIE]
    client.cookies.clear()
    return cookie


def with_cookie(cookie):
    return {"Cookie": f"{COOKIE}={cookie}"}


def opens(client, cookie):
    return client.get("/jobs", headers=with_cookie(cookie), follow_redirects=False).status_code == 200


def rows(site):
    with site.database.reading() as connection:
        return connection.execute(select(sessions)).all()


@pytest.mark.slow
@pytest.mark.parametrize("personal", [False, True])
def test_signing_out_ends_that_session_in_every_process_and_no_other_session(any_site, personal):
    site = any_site.configure(server={"read_tokens": [SHARED]})
    token = token_for(site, "ana") if personal else SHARED
    with site.serving() as first, site.client() as second:
        laptop, phone = sign_in(second, token), sign_in(second, token)
        assert opens(first, laptop) and opens(second, laptop)
        assert "Max-Age=0" in first.post("/sign-out", headers=with_cookie(laptop)).headers["set-cookie"]
        assert [opens(each, cookie) for cookie in (laptop, phone) for each in (first, second)] == [0, 0, 1, 1]
    with site.client() as restarted:
        assert (opens(restarted, laptop), opens(restarted, phone)) == (False, True)
    assert not [secret for secret in (phone, token) if secret in str(rows(site))]


def test_a_session_ends_with_its_token(site):
    site.configure(server={"write_tokens": [SHARED]})
    with site.client() as client:
        shared, personal = sign_in(client, SHARED), sign_in(client, token_for(site, "ana"))
        assert client.get("/fleet", headers=with_cookie(personal)).status_code == 403
        tokens = PersonalTokens(site.database)
        tokens.revoke([each.id for each in tokens.for_user("ana")])
        assert (opens(client, shared), opens(client, personal)) == (True, False)
    with site.configure(server={"write_tokens": ["n" * 16]}).client() as client:
        assert not opens(client, shared)


def test_an_expired_session_opens_nothing_and_the_next_sign_in_deletes_it(site):
    with site.configure(server={"read_tokens": [SHARED]}).client() as client:
        old = sign_in(client, SHARED)
        with site.database.writing() as connection:
            connection.execute(update(sessions).values(expires=int(time.time())))
        assert not opens(client, old)
        assert opens(client, sign_in(client, SHARED)) and len(rows(site)) == 1


def test_signing_in_again_ends_the_browsers_earlier_session(site):
    with site.configure(server={"read_tokens": [SHARED]}).client() as client:
        old = sign_in(client, SHARED)
        client.post("/sign-in", data={"token": "x" * 16}, headers=with_cookie(old))
        assert opens(client, old)
        client.post("/sign-in", data={"token": SHARED}, headers=with_cookie(old))
        assert not opens(client, old)


@pytest.mark.parametrize("cookie", [b"", b"9999999999." + b"0" * 64, b"\xff\xfe", b'"\\000"', b"x" * 5000])
def test_a_cookie_that_is_no_sessions_leads_to_the_sign_in(site, cookie):
    headers = {"Cookie": COOKIE.encode() + b"=" + cookie}
    with site.configure(server={"read_tokens": [SHARED]}).client(headers=headers) as client:
        assert client.get("/").url.path == client.post("/sign-out").url.path == "/sign-in"

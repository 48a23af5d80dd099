"""Token authentication for every route of a shared dashboard, including Streamlit's uploads."""

import functools
import html
import os
import re
import secrets
import sys
import time
from collections.abc import Mapping
from urllib.parse import parse_qs, quote

import streamlit as st
from starlette.requests import HTTPConnection, Request
from starlette.responses import HTMLResponse, PlainTextResponse, RedirectResponse, Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from trainer.runs import access
from trainer.utils.errors import EvenhandError

SIGNED_OUT_MESSAGE = "You are signed out. Reload the page to sign in."

_SESSION_LIFETIME_SECONDS = 7 * 86_400
_MAX_FORM_BYTES = 4096
_CLOSE_MESSAGE = {"type": "websocket.close", "code": 1008}  # Policy violation.
_PAGE_TEMPLATE = """<!doctype html>
<html lang="en"><meta charset="utf-8"><title>Evenhand</title>
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta name="color-scheme" content="light dark">
<style>input, button {{ font: inherit; padding: .4rem }}</style>
<body style="font:16px/1.5 system-ui,sans-serif;max-width:24rem;margin:15vh auto;padding:0 1rem">
<h1>Evenhand</h1>
{body}
"""
_FORM_TEMPLATE = """<form method="post" style="display:grid;gap:.5rem">
<label for="token">Access token</label>
<input id="token" name="token" type="password" required autofocus>
<small>{hint}</small>
<button>Sign in</button>
</form>
<p role="alert"><b>{error}</b></p>
"""

# Session id to expiry time. It is server-side state, so that signing out revokes the cookie.
# The times are wall-clock times: a monotonic clock stops while the machine sleeps.
_session_expiries: dict[str, float] = {}


def get_access_policy() -> access.AccessPolicy:
    """Return the policy for this server's address and environment."""
    return access.AccessPolicy.from_environment(st.get_option("server.address"))


def is_signed_in(cookies: Mapping[str, str]) -> bool:
    """Return whether `cookies` hold a session id that is neither expired nor revoked."""
    return _session_expiries.get(cookies.get(_get_cookie_name(), ""), 0) > time.time()


def sign_out(cookies: Mapping[str, str]) -> None:
    """Revoke the session id in `cookies`, which signs out every tab of that browser."""
    _session_expiries.pop(cookies.get(_get_cookie_name(), ""), None)


class AuthenticationMiddleware:
    """ASGI middleware that requires sign-in if it is on, and else refuses forwarded requests."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            await self._app(scope, receive, send)
        elif get_access_policy().rejects_request(HTTPConnection(scope).headers):
            await _reject_forwarded_request(scope, receive, send)
        elif not get_access_policy().needs_login:
            await self._app(scope, receive, send)
        elif scope["type"] == "websocket":
            await self._serve_websocket(scope, receive, send)
        else:
            request = Request(scope, receive)
            is_page = "/_stcore/" not in scope["path"]
            is_health_check = request.method == "GET" and scope["path"] == "/_stcore/health"
            if request.method == "POST" and is_page:
                response = await _handle_sign_in(request)
                await response(scope, receive, send)
            elif is_health_check or is_signed_in(request.cookies):
                await self._app(scope, receive, send)
            elif is_page:
                await _make_form_response()(scope, receive, send)
            else:  # An open tab shows this body in a dialog, until its poll reloads the page.
                await PlainTextResponse(SIGNED_OUT_MESSAGE, 401)(scope, receive, send)

    async def _serve_websocket(self, scope: Scope, receive: Receive, send: Send) -> None:
        """Serve a signed-in websocket, and close it at its first message after sign-out."""
        cookies = HTTPConnection(scope).cookies

        async def receive_authenticated() -> Message:
            message = await receive()
            if message["type"] != "websocket.receive" or is_signed_in(cookies):
                return message
            await send(_CLOSE_MESSAGE)
            return _CLOSE_MESSAGE | {"type": "websocket.disconnect"}

        if is_signed_in(cookies):
            await self._app(scope, receive_authenticated, send)
        else:
            await send(_CLOSE_MESSAGE)


async def _reject_forwarded_request(scope: Scope, receive: Receive, send: Send) -> None:
    _print_rejection_once()
    if scope["type"] == "websocket":
        await send(_CLOSE_MESSAGE)
    else:
        message = re.sub("`(.*)`", r"<code>\1</code>", access.FORWARDED_REQUEST_MESSAGE)
        await _make_response(f'<p role="alert">{message}</p>', 403)(scope, receive, send)


@functools.cache
def _print_rejection_once() -> None:
    """Print the reason to stderr: a browser shows none for a rejected websocket."""
    print(f"evenhand: {access.FORWARDED_REQUEST_MESSAGE}", file=sys.stderr, flush=True)


async def _handle_sign_in(request: Request) -> Response:
    """Return a redirect with a session cookie if `request` posts the token, or else the form."""
    body = b""
    async for chunk in request.stream():
        body += chunk
        if len(body) > _MAX_FORM_BYTES:
            return _make_form_response("That is not the token.")
    token = parse_qs(body.decode(errors="replace")).get("token", [""])[0]
    if _get_configuration_error() or not get_access_policy().accepts_token(token.strip()):
        return _make_form_response("That is not the token.")
    session_id = secrets.token_urlsafe(32)
    _session_expiries[session_id] = time.time() + _SESSION_LIFETIME_SECONDS
    # A relative URL also works behind a proxy, and cannot redirect to another host.
    page = quote(request.scope["path"].rpartition("/")[2])
    query = request.url.query
    response = RedirectResponse(f"./{page}?{query}" if query else f"./{page}", 303)
    is_tls = "https" in (request.url.scheme, request.headers.get("x-forwarded-proto"))
    name = _get_cookie_name()
    response.set_cookie(name, session_id, secure=is_tls, httponly=True, samesite="lax")
    return response


def _make_form_response(error: str = "") -> Response:
    hint = f"It is the value that {access.TOKEN_VARIABLE} had when Evenhand was started."
    if os.environ.get(access.PRINTED_VARIABLE):
        hint = "Evenhand printed it in the terminal when it started."
    error = html.escape(_get_configuration_error() or error)
    return _make_response(_FORM_TEMPLATE.format(hint=hint, error=error), 401)


def _make_response(body: str, status_code: int) -> Response:
    headers = {"Cache-Control": "no-store", "X-Frame-Options": "DENY"}
    return HTMLResponse(_PAGE_TEMPLATE.format(body=body), status_code, headers)


def _get_configuration_error() -> str:
    """Return why sign-in is impossible, such as a public address with no token, or ""."""
    try:
        get_access_policy().require_usable_token()
    except EvenhandError as error:
        return str(error)
    return ""


def _get_cookie_name() -> str:
    """Return a name that includes the port, since cookies are shared by all ports of a host."""
    return f"evenhand-{st.get_option('server.port')}"

"""Serves the chat page and the reference."""

import base64
import hashlib
import re
from functools import cache
from importlib import resources

from starlette.responses import HTMLResponse


def _hashes(html: str, tag: str) -> str:
    sources = re.findall(rf"<{tag}\b[^>]*>(.*?)</{tag}>", html, re.DOTALL)
    digests = (base64.b64encode(hashlib.sha256(each.encode()).digest()) for each in sources)
    return " ".join(f"'sha256-{digest.decode()}'" for digest in digests) or "'none'"


@cache
def _policy(html: str) -> str:
    """Only the page's own script and style may run, and they may reach only this server."""
    return (
        f"default-src 'none'; script-src {_hashes(html, 'script')}; "
        f"style-src {_hashes(html, 'style')}; connect-src 'self'; img-src data:; "
        "base-uri 'none'; form-action 'none'; frame-ancestors 'none'"
    )


@cache
def chat_html() -> str:
    return resources.files("quantkit.runtime.server").joinpath("chat.html").read_text("utf-8")


def page(html: str) -> HTMLResponse:
    headers = {
        "Content-Security-Policy": _policy(html),
        "X-Content-Type-Options": "nosniff",
        "Cache-Control": "no-cache",
    }
    return HTMLResponse(html, headers=headers)

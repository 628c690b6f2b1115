"""The page at `/`, to chat on."""

import base64
import hashlib
import re
from pathlib import Path

from fastapi import APIRouter
from starlette.responses import HTMLResponse

_HTML = Path(__file__).with_name("page.html").read_text(encoding="utf-8")


def _allow(tag: str) -> str:
    (source,) = re.findall(f"<{tag}>(.*)</{tag}>", _HTML, re.DOTALL)
    return f"{tag}-src 'sha256-{base64.b64encode(hashlib.sha256(source.encode()).digest()).decode()}'"


# The browser runs the page's own script and no other, and lets it call this server alone.
_POLICY = "; ".join(
    ["default-src 'none'", _allow("script"), _allow("style"), "connect-src 'self'", "img-src data:"]
    + [f"{name} 'none'" for name in ("base-uri", "form-action", "frame-ancestors")]
)


def add_route(router: APIRouter) -> None:
    @router.get("/", include_in_schema=False)
    async def page() -> HTMLResponse:
        return HTMLResponse(_HTML, headers={"Content-Security-Policy": _POLICY})

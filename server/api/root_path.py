"""--root-path: serve behind a proxy that routes by a prefix, whether or not it takes the prefix off."""

from fastapi import FastAPI
from starlette.responses import RedirectResponse
from starlette.types import Receive, Scope, Send


class RootPath:
    """It stands in front of everything, so that access rules, errors and metrics know each route by one path."""

    def __init__(self, app: FastAPI, prefix: str) -> None:
        self._app, self._prefix = app, prefix
        app.servers.append({"url": prefix})
        app.router.redirect_slashes = False  # they would lead out of the prefix, to whatever else the proxy serves

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["path"] == self._prefix:  # a page's relative links need the slash
            return await RedirectResponse(f"{self._prefix}/")(scope, receive, send)
        if scope["path"].startswith(f"{self._prefix}/"):
            scope["path"] = scope["path"].removeprefix(self._prefix)
        return await self._app(scope, receive, send)

"""`forkgym view`: serve runs to a browser on this machine."""

import asyncio
import contextlib
import json
from collections.abc import AsyncIterator

from aiohttp import web
from aiohttp.typedefs import Handler

from forkgym.core.concurrency import run_sync
from forkgym.core.errors import UsageError
from forkgym.core.ports import is_below_secret, new_secret
from forkgym.harness.viewer import page, questions
from forkgym.harness.viewer.forking.routes import acting
from forkgym.harness.viewer.runs import plotly_script
from forkgym.harness.viewer.workbench import Workbench

_HOSTS = ("127.0.0.1", "localhost")
_NOT_SNIFFED = {"X-Content-Type-Options": "nosniff"}
_WRONG_SECRET = (
    "Open the whole address that `forkgym view` printed. Each start prints a new one. "
    "For the same view, add the part of the old one from # on."
)


def _application(workbench: Workbench, secret: str) -> web.Application:
    """The page, and the answers to its questions, which are worked out on threads."""
    html = page.served()

    async def show_page(request: web.Request) -> web.Response:
        return web.Response(text=html, content_type="text/html")

    async def answer(request: web.Request) -> web.Response:
        asked = (workbench, request.match_info["name"], request.query)
        try:
            text = await asyncio.to_thread(lambda: json.dumps(questions.answer(*asked)))
        except UsageError as error:
            return web.Response(status=409, text=str(error), headers=_NOT_SNIFFED)
        return web.json_response(text=text, headers=_NOT_SNIFFED)

    @web.middleware
    async def only_with_secret(request: web.Request, handler: Handler) -> web.StreamResponse:
        """Refuse a request without the secret, since every user of the machine can reach a port."""
        if not is_below_secret(request.path, secret):
            return web.Response(status=403, text=_WRONG_SECRET)
        return await handler(request)

    application = web.Application(middlewares=[_only_as_localhost, only_with_secret])
    application.add_routes(
        [
            web.get("/{secret}/", show_page),
            web.get("/{secret}/plotly.js", _send_plotly),
            web.get("/{secret}/api/{name}", answer),
            web.post("/{secret}/do/{name}", acting(workbench)),
        ]
    )
    return application


async def _send_plotly(request: web.Request) -> web.Response:
    """Plotly's script. The browser may keep it, since each server has a new secret in its path."""
    headers = _NOT_SNIFFED | {"Cache-Control": "private, max-age=604800, immutable"}
    return web.Response(text=plotly_script.source(), headers=headers)


@web.middleware
async def _only_as_localhost(request: web.Request, handler: Handler) -> web.StreamResponse:
    """Refuse a request for any host but localhost.

    Any site could otherwise point a name of its own at this address, and then read the run.
    """
    if request.host.partition(":")[0] not in _HOSTS:
        return web.Response(status=403, text="Open this page as localhost.")
    return await handler(request)


@contextlib.asynccontextmanager
async def serving(workbench: Workbench, port: int = 0) -> AsyncIterator[str]:
    """Run the viewer's server, and yield the page's address, which holds a new secret."""
    secret = new_secret()
    runner = web.AppRunner(_application(workbench, secret), access_log=None, shutdown_timeout=1)
    await runner.setup()
    try:
        try:
            await web.TCPSite(runner, _HOSTS[0], port).start()
        except OSError as error:
            raise UsageError(f"Cannot use the port {port}: {error.strerror}.") from None
        yield f"http://{_HOSTS[0]}:{runner.addresses[0][1]}/{secret}/"
    finally:
        await runner.cleanup()
        if workbench.forker:
            await asyncio.to_thread(workbench.forker.close)


def serve(workbench: Workbench, port: int) -> None:
    """Serve the viewer until Ctrl-C."""

    async def forever() -> None:
        async with serving(workbench, port) as address:
            print(f"Showing {workbench.folder} at {address} until Ctrl-C.", flush=True)
            await asyncio.Event().wait()

    with contextlib.suppress(KeyboardInterrupt):
        run_sync(forever())

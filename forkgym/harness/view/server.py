"""`forkgym view`: serve one run to a browser on this machine."""

import asyncio
import contextlib
import json
from collections.abc import AsyncIterator, Callable
from typing import Any

from aiohttp import web

from forkgym.core.concurrency import Worker, run_sync
from forkgym.core.errors import UsageError
from forkgym.harness.view import page
from forkgym.harness.view.source import Source

_HOSTS = ("127.0.0.1", "localhost")


@contextlib.asynccontextmanager
async def serving(source: Source, port: int = 0) -> AsyncIterator[str]:
    """Yields the page's address."""
    worker, html = Worker(), page.html()
    routes: dict[str, Callable[[Any], Any]] = {
        "/api/run": lambda query: source.overview(),
        "/api/tasks": lambda query: source.indexes[query["set"]].rows(
            int(query["version"]), int(query["since"])
        ),
        "/api/tree": lambda query: source.tree(query["set"], int(query["offset"])),
    }

    async def answer(request: web.BaseRequest) -> web.Response:
        # Any site could point a name of its own at this address, and then read the run.
        if request.host.partition(":")[0] not in _HOSTS:
            return web.Response(status=403, text="Open this page as localhost.")
        if request.path == "/":
            return web.Response(text=html, content_type="text/html")
        try:
            route = routes[request.path]
            text = await worker.call(lambda: json.dumps(route(request.query)))
        except UsageError as error:
            return web.Response(status=409, text=str(error))
        except (KeyError, ValueError):
            return web.Response(status=404, text="There is no such page.")
        return web.json_response(text=text, headers={"X-Content-Type-Options": "nosniff"})

    runner = web.ServerRunner(web.Server(answer, access_log=None), shutdown_timeout=1)
    await runner.setup()
    try:
        try:
            await web.TCPSite(runner, _HOSTS[0], port).start()
        except OSError as error:
            raise UsageError(f"Cannot use the port {port}: {error.strerror}.") from None
        yield f"http://{_HOSTS[0]}:{runner.addresses[0][1]}/"
    finally:
        await runner.cleanup()


def serve(source: Source, port: int) -> None:
    async def forever() -> None:
        async with serving(source, port) as address:
            print(f"Showing {source.run.folder} at {address} until Ctrl-C.", flush=True)
            await asyncio.Event().wait()

    with contextlib.suppress(KeyboardInterrupt):
        run_sync(forever())

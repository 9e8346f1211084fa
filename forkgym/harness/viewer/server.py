"""`forkgym view`: serve one run to a browser on this machine."""

import asyncio
import contextlib
import json
from collections.abc import AsyncIterator, Callable, Mapping
from typing import Any

from aiohttp import web
from aiohttp.typedefs import Handler

from forkgym.core.concurrency import Worker, run_sync
from forkgym.core.errors import UsageError
from forkgym.core.ports import is_below_secret, new_secret
from forkgym.harness.viewer import page
from forkgym.harness.viewer.run_data import RunData

_HOSTS = ("127.0.0.1", "localhost")


def _application(source: RunData, secret: str) -> web.Application:
    """The page, and the JSON that it asks for. The run's files are read on a thread."""
    worker, html = Worker(), page.html()

    async def show_page(request: web.Request) -> web.Response:
        return web.Response(text=html, content_type="text/html")

    def as_json(read: Callable[[Mapping[str, str]], Any]) -> Handler:
        async def answer(request: web.Request) -> web.Response:
            try:
                text = await worker.call(lambda: json.dumps(read(request.query)))
            except UsageError as error:
                return web.Response(status=409, text=str(error))
            except (KeyError, ValueError):
                return web.Response(status=404, text="There is no such page.")
            return web.json_response(text=text, headers={"X-Content-Type-Options": "nosniff"})

        return answer

    def task_rows(query: Mapping[str, str]) -> Any:
        return source.indexes[query["set"]].rows(int(query["version"]), int(query["since"]))

    def tree(query: Mapping[str, str]) -> Any:
        return source.tree(query["set"], int(query["offset"]))

    @web.middleware
    async def only_with_secret(request: web.Request, handler: Handler) -> web.StreamResponse:
        """Refuse a request without the secret, since every user of the machine can reach a port."""
        if not is_below_secret(request.path, secret):
            return web.Response(status=403, text="Open the whole address that was printed.")
        return await handler(request)

    application = web.Application(middlewares=[_only_as_localhost, only_with_secret])
    application.add_routes(
        [
            web.get("/{secret}/", show_page),
            web.get("/{secret}/api/run", as_json(lambda query: source.overview())),
            web.get("/{secret}/api/tasks", as_json(task_rows)),
            web.get("/{secret}/api/tree", as_json(tree)),
        ]
    )
    return application


@web.middleware
async def _only_as_localhost(request: web.Request, handler: Handler) -> web.StreamResponse:
    """Refuse a request for any host but localhost.

    Any site could otherwise point a name of its own at this address, and then read the run.
    """
    if request.host.partition(":")[0] not in _HOSTS:
        return web.Response(status=403, text="Open this page as localhost.")
    return await handler(request)


@contextlib.asynccontextmanager
async def serving(source: RunData, port: int = 0) -> AsyncIterator[str]:
    """Run the viewer's server, and yield the page's address, which holds a new secret."""
    secret = new_secret()
    runner = web.AppRunner(_application(source, secret), access_log=None, shutdown_timeout=1)
    await runner.setup()
    try:
        try:
            await web.TCPSite(runner, _HOSTS[0], port).start()
        except OSError as error:
            raise UsageError(f"Cannot use the port {port}: {error.strerror}.") from None
        yield f"http://{_HOSTS[0]}:{runner.addresses[0][1]}/{secret}/"
    finally:
        await runner.cleanup()


def serve(source: RunData, port: int) -> None:
    """Serve the viewer until Ctrl-C."""

    async def forever() -> None:
        async with serving(source, port) as address:
            print(f"Showing {source.run.folder} at {address} until Ctrl-C.", flush=True)
            await asyncio.Event().wait()

    with contextlib.suppress(KeyboardInterrupt):
        run_sync(forever())

"""The server's route for requests that act. They can run code, so each is checked here."""

import asyncio
import json

from aiohttp import web
from aiohttp.typedefs import Handler

from forkgym.core.errors import ForkgymError, describe
from forkgym.core.redaction import masked
from forkgym.harness.viewer.workbench import Workbench

_MOST_BYTES = 2**24


def acting(workbench: Workbench) -> Handler:
    """The handler of a POST to `do/NAME`, where NAME is one of `actions.ACTIONS`."""

    async def act(request: web.Request) -> web.Response:
        forker = workbench.forker
        if forker is None:
            return _refused(403, "Forking is off. Start the viewer with --fork.")
        # A browser names the page that posts. Another site's form cannot send JSON either.
        own_origin = f"http://{request.host}"
        if request.headers.get("Origin", own_origin) != own_origin:
            return _refused(403, "Only the viewer's own page may ask for this.")
        if request.content_type != "application/json":
            return _refused(415, "The request must be JSON.")
        from forkgym.harness.viewer.forking.actions import ACTIONS

        action = ACTIONS.get(request.match_info["name"])
        if action is None:
            return _refused(404, "There is no such action.")
        try:
            body = json.loads(await request.clone(client_max_size=_MOST_BYTES).read())
        except (ValueError, RecursionError):
            return _refused(400, "The request must be JSON.")
        try:
            answer = await asyncio.to_thread(action, workbench, forker, body)
        except Exception as error:  # a run's files can be damaged in any way
            return _refused(409 if isinstance(error, ForkgymError) else 500, describe(error))
        return web.json_response(masked(answer))

    return act


def _refused(status: int, text: str) -> web.Response:
    return web.Response(status=status, text=text, headers={"X-Content-Type-Options": "nosniff"})

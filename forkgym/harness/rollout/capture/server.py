"""An episode's own chat-completions server, on this machine's loopback address."""

import asyncio
import contextlib
import contextvars
import time
from collections.abc import AsyncIterator

from aiohttp import web
from aiohttp.typedefs import Handler

from forkgym.core.errors import EnvError, TemplateError
from forkgym.core.ports import is_below_secret, new_secret
from forkgym.harness.rollout.capture.openai_format import BadRequest, ChatRequest, events
from forkgym.harness.rollout.capture.recording import BudgetSpent, Recording

MAX_BYTES = 32 * 2**20


class Endpoint:
    """The HTTP server that one episode's agent calls. It hands each request to a `Recording`."""

    def __init__(self, recording: Recording, model: str) -> None:
        self.failure: asyncio.Future[Exception] = asyncio.get_running_loop().create_future()
        """Set to an error that must end the episode.

        The agent is sent the error too, but might swallow it and return a reward of 0.
        """
        self._recording, self._model = recording, model
        # Other users of the machine, and agents of ended episodes, can reach the port too.
        self._secret = new_secret()
        self._context = contextvars.copy_context()  # which says whose episode pays for a call
        self._calls: set[asyncio.Task[dict[str, object]]] = set()
        self._idle, self._since = 0.0, time.monotonic()
        self._is_open = True

    @property
    def idle_seconds(self) -> float:
        """The time for which no call has been waiting for the model."""
        return self._idle + (0 if self._calls else time.monotonic() - self._since)

    @contextlib.asynccontextmanager
    async def serving(self) -> AsyncIterator[str]:
        """Run the server and yield its base URL. Calls still unanswered at the end are dropped."""
        # A reply that the agent has stopped waiting for has no part in the episode.
        runner = web.AppRunner(
            self._application(), access_log=None, handler_cancellation=True, shutdown_timeout=0.1
        )
        await runner.setup()
        try:
            try:
                await web.TCPSite(runner, "127.0.0.1", 0).start()
            except OSError as error:
                raise EnvError(f"The agent's endpoint did not start: {error.strerror}.") from None
            yield f"http://127.0.0.1:{runner.addresses[0][1]}/{self._secret}/v1"
        finally:
            self._is_open = False
            for call in self._calls:
                call.cancel()
            await asyncio.gather(*self._calls, return_exceptions=True)
            await runner.cleanup()

    def _application(self) -> web.Application:
        application = web.Application(client_max_size=MAX_BYTES)
        # Agents join the base URL and a path by hand, with any number of slashes.
        base = "/{secret}/v1{slashes:/*}"
        application.add_routes(
            [
                web.get(base + "models{end:/*}", self._guarded(self._models)),
                web.post(base + "chat/completions{end:/*}", self._guarded(self._chat_completions)),
                web.route("*", base + "{path:.*}", self._guarded(self._not_served)),
            ]
        )
        return application

    def _guarded(self, handler: Handler) -> Handler:
        """Wrap a handler, so that only requests with the episode's secret reach it.

        This is no middleware, since aiohttp keeps the last 1024 handlers that have one in a global
        cache. That would keep their episodes, and the model, in memory.
        """

        async def guarded(request: web.Request) -> web.StreamResponse:
            if is_below_secret(request.path, self._secret):
                response = await handler(request)
            else:
                response = _error(404, "There is no such episode.")
            response.force_close()  # a client that is never closed would otherwise hold its socket
            return response

        return guarded

    async def _models(self, _: web.Request) -> web.Response:
        model = {"id": self._model, "object": "model", "created": 0, "owned_by": "forkgym"}
        return web.json_response({"object": "list", "data": [model]})

    async def _not_served(self, request: web.Request) -> web.Response:
        path = request.match_info["path"]
        text = f"Only /chat/completions is served below the base URL, not /{path:.80}."
        if request.method == "POST":
            return self._fail(EnvError(text))
        return _error(404, text)

    async def _chat_completions(self, request: web.Request) -> web.Response:
        try:
            ask = ChatRequest.read(await request.read())
            whole = await self._answer(ask)
        except BudgetSpent as spent:
            if spent.args == ("context",):
                text = "This request exceeds the model's maximum context length."
                return _error(400, text, "context_length_exceeded")
            return _error(400, f"The episode has used up its budget ({spent}).", "budget_spent")
        except ConnectionError:
            return _error(400, "The request was cut off.")
        except web.HTTPRequestEntityTooLarge:
            return self._fail(EnvError(f"The agent sent a request of over {MAX_BYTES >> 20} MB."))
        except (BadRequest, TemplateError) as error:
            return self._fail(EnvError(f"The agent's request was refused: {error}."))
        except Exception as error:
            return self._fail(error)
        if ask.stream:
            return web.Response(text=events(ask, whole), content_type="text/event-stream")
        return web.json_response(whole)

    async def _answer(self, ask: ChatRequest) -> dict[str, object]:
        if not self._is_open:
            raise ConnectionError
        self._idle = self.idle_seconds
        call = asyncio.create_task(self._recording.answer(ask), context=self._context.copy())
        self._calls.add(call)
        try:
            return await call
        finally:
            self._calls.discard(call)
            self._since = time.monotonic()

    def _fail(self, error: Exception) -> web.Response:
        if not self.failure.done():
            self.failure.set_result(error)
        return _error(400, f"The episode has ended. {error}")


def _error(status: int, message: str, code: str | None = None) -> web.Response:
    """An error response in OpenAI's format.

    `status` is never one that clients retry, since the run has done its own retries.
    """
    error = {"message": message, "type": "invalid_request_error", "param": None, "code": code}
    return web.json_response({"error": error}, status=status)

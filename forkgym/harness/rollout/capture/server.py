"""An episode's own model server, on this machine's loopback address."""

import asyncio
import contextlib
import contextvars
import functools
import time
from collections.abc import AsyncIterator, Awaitable, Callable

from aiohttp import web
from aiohttp.typedefs import Handler

from forkgym.core.errors import EnvError, TemplateError, UsageError
from forkgym.core.ports import is_below_secret, new_secret
from forkgym.harness.rollout.capture import chat_api
from forkgym.harness.rollout.capture.bodies import Json, ResponseBody
from forkgym.harness.rollout.capture.messages_api import MessagesApi
from forkgym.harness.rollout.capture.model_call import Answer, BadRequest, ModelCall, Reply
from forkgym.harness.rollout.capture.recording import BudgetSpent, Recording
from forkgym.harness.rollout.capture.responses_api import ResponsesApi

MAX_BYTES = 32 * 2**20
ANTHROPIC_PATH = "/anthropic"
"""Ends the URL in a command's `ANTHROPIC_BASE_URL`, to tell which calls came by that variable."""

_Respond = Callable[[bytes, Answer], Awaitable[ResponseBody]]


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
        self._calls: set[asyncio.Task[list[Reply]]] = set()
        self._responses = ResponsesApi()
        self._url_endings: set[str] = set()
        """For the calls so far, whether the base URL ended in `ANTHROPIC_PATH` or in nothing."""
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
        # Agents join the base URL and a path by hand, with any number of slashes. Anthropic's SDK
        # adds a `/v1` of its own.
        base = f"/{{secret}}/v1{{ending:(?:{ANTHROPIC_PATH})?}}{{joint:/*(?:v1/+)?}}"
        apis: dict[str, _Respond] = {
            "chat/completions": chat_api.respond,
            "responses": self._responses.respond,
            "messages": MessagesApi().respond,
        }
        routes = [
            web.post(base + path + "{end:/*}", self._guarded(functools.partial(self._call, api)))
            for path, api in apis.items()
        ]
        routes += [
            web.get(base + "models{end:/*}", self._guarded(self._models)),
            web.get(base + "responses/{id}", self._guarded(self._stored_response)),
            web.route("*", base + "{path:.*}", self._guarded(self._not_served)),
        ]
        application.add_routes(routes)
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
                response = _error(request, 404, "There is no such episode.")
            response.force_close()  # a client that is never closed would otherwise hold its socket
            return response

        return guarded

    async def _models(self, request: web.Request) -> web.Response:
        name = self._model
        if _is_anthropics(request):
            created = "1970-01-01T00:00:00Z"
            model: Json = {"id": name, "type": "model", "display_name": name, "created_at": created}
            page = {"has_more": False, "first_id": name, "last_id": name}
            return web.json_response({"data": [model | {"lifecycle": "active"}]} | page)
        model = {"id": name, "object": "model", "created": 0, "owned_by": "forkgym"}
        return web.json_response({"object": "list", "data": [model]})

    async def _stored_response(self, request: web.Request) -> web.Response:
        if response := self._responses.stored.get(request.match_info["id"]):
            return web.json_response(response)
        return _error(request, 404, "This episode has stored no such response.")

    async def _not_served(self, request: web.Request) -> web.Response:
        text = (
            "Only /chat/completions, /responses and /messages are served below the base URL, "
            f"not /{request.match_info['path']:.80}."
        )
        if request.method == "POST":
            return self._fail(request, EnvError(text))
        return _error(request, 404, text)

    async def _call(self, respond: _Respond, request: web.Request) -> web.Response:
        """Answer a call to the model, in the API that `respond` speaks."""
        try:
            self._check_one_url(request)
            body = await respond(await request.read(), self._answer)
        except BudgetSpent as spent:
            if spent.args == ("context",):
                # Agents recognise this error by its words, so it has those of both providers.
                text = "The prompt is too long: it exceeds the model's maximum context length."
                return _error(request, 400, text, "context_length_exceeded")
            text = f"The episode has used up its budget ({spent})."
            return _error(request, 400, text, "budget_spent")
        except ConnectionError:
            return _error(request, 400, "The request was cut off.")
        except web.HTTPRequestEntityTooLarge:
            text = f"The agent sent a request of over {MAX_BYTES >> 20} MB."
            return self._fail(request, EnvError(text))
        except (BadRequest, TemplateError) as error:
            return self._fail(request, EnvError(f"The agent's request was refused: {error}."))
        except Exception as error:
            return self._fail(request, error)
        if isinstance(body, str):
            return web.Response(text=body, content_type="text/event-stream")
        return web.json_response(body)

    def _check_one_url(self, request: web.Request) -> None:
        """Stop the run if a command calls by both providers' variables.

        One of its clients is then likely to be a judge, which the model would play and learn from.
        """
        self._url_endings.add(request.match_info["ending"])
        if len(self._url_endings) > 1:
            raise UsageError(
                "The agent called both ANTHROPIC_BASE_URL and OPENAI_BASE_URL, and each leads to "
                "the run's model. If one client is a judge, unset its variable, as in --agent "
                "'env -u ANTHROPIC_BASE_URL python agent.py'. If both are meant for the model, "
                "give both the URL in OPENAI_BASE_URL."
            )

    async def _answer(self, ask: ModelCall) -> list[Reply]:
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

    def _fail(self, request: web.Request, error: Exception) -> web.Response:
        if not self.failure.done():
            self.failure.set_result(error)
        return _error(request, 400, f"The episode has ended. {error}")


def _is_anthropics(request: web.Request) -> bool:
    """Whether a request comes from a client of Anthropic's API."""
    return "anthropic-version" in request.headers or request.path.rstrip("/").endswith("/messages")


def _error(
    request: web.Request, status: int, message: str, code: str | None = None
) -> web.Response:
    """An error response in the format of the request's API.

    `status` is never one that clients retry, since the run has done its own retries.
    """
    error: Json = {"type": "invalid_request_error", "message": message}
    if _is_anthropics(request):
        if status == 404:
            error["type"] = "not_found_error"
        return web.json_response({"type": "error", "error": error}, status=status)
    return web.json_response({"error": error | {"param": None, "code": code}}, status=status)

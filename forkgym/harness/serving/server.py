"""The server of `forkgym serve`: who may connect, the WebSocket, and the HTTP pages beside it."""

import asyncio
import contextlib
import ipaddress
import json
import os
import secrets
import signal
from collections.abc import AsyncIterator, Callable

from aiohttp import web
from aiohttp.typedefs import Handler
from pydantic import Field

from forkgym.core.concurrency import run_sync, uninterrupted
from forkgym.core.errors import UsageError
from forkgym.core.ports import is_below_secret, new_secret
from forkgym.core.settings import Settings
from forkgym.core.task import GROUP, digest
from forkgym.envs.resource_pool import closing_idle
from forkgym.harness.config.schema import Budgets
from forkgym.harness.serving.connection import CLOSING_SECONDS, Connection
from forkgym.harness.serving.session import Action, Frame, Session, SharedState, error
from forkgym.harness.tasksets.taskset import TaskSet

_SHORTEST_TOKEN = 16


class Hosting(Settings):
    host: str = Field("127.0.0.1", min_length=1)
    port: int = Field(8000, ge=0, le=65535)
    token_env: str = "FORKGYM_TOKEN"
    max_sessions: int = Field(128, ge=1)
    max_forks: int = Field(4096, ge=0)
    max_message_kb: int = Field(1024, ge=1)
    idle_seconds: float = Field(900, gt=0)

    def token(self) -> str:
        token = os.environ.get(self.token_env, "").strip()
        if not token and not _is_loopback(self.host):
            raise UsageError(
                f"Other machines could reach {self.host}, so it needs a token. Put a secret of "
                f"{_SHORTEST_TOKEN} or more characters in ${self.token_env}."
            )
        if token and not (
            len(token) >= _SHORTEST_TOKEN and token.isascii() and token.isprintable()
        ):
            raise UsageError(f"${self.token_env} needs {_SHORTEST_TOKEN} or more ASCII characters.")
        return token


class Server:
    """Serves one task set, with a `Session` for each WebSocket connection."""

    def __init__(self, taskset: TaskSet, name: str, hosting: Hosting) -> None:
        self._taskset, self._name, self._hosting = taskset, name, hosting
        self._token = hosting.token()
        self._secret = "" if self._token else new_secret()
        """The first part of every path, unless the user has set a token for clients to send."""
        self._sessions: dict[str, Connection] = {}

    @contextlib.asynccontextmanager
    async def serving(self) -> AsyncIterator[str]:
        """Load the tasks, run the server, and yield its address, with any secret in it."""
        hosting = self._hosting
        await self._taskset.load()
        self._shared = SharedState(self._taskset, hosting.max_forks)
        self._most = 1 if self._taskset.exclusive else hosting.max_sessions
        runner = web.AppRunner(
            self._application(),
            access_log=None,
            keepalive_timeout=15,
            shutdown_timeout=CLOSING_SECONDS,
        )
        await runner.setup()
        sweeping = asyncio.create_task(self._sweep())
        try:
            try:
                await web.TCPSite(runner, hosting.host, hosting.port).start()
            except OSError as problem:
                raise UsageError(
                    f"Cannot listen on {hosting.host}, port {hosting.port}: {problem.strerror}."
                ) from None
            host = f"[{hosting.host}]" if ":" in hosting.host else hosting.host
            yield f"http://{host}:{runner.addresses[0][1]}/{self._secret}".removesuffix("/")
        finally:
            self._most = 0
            tasks = [sweeping, *(each.task for each in self._sessions.values())]
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)
            await runner.cleanup()
            await self._shared.points.release([*self._shared.points])

    async def _sweep(self) -> None:
        while True:
            await asyncio.sleep(self._hosting.idle_seconds / 4)
            await uninterrupted(self._shared.points.expire(self._hosting.idle_seconds))

    def _application(self) -> web.Application:
        def page(content: Callable[[], object], status: int = 200) -> Handler:
            async def answer(request: web.Request) -> web.Response:
                return web.json_response(content(), status=status)

            return answer

        async def rpc(request: web.Request) -> web.Response:
            return web.json_response(await self._rpc(request))

        routes = {
            "/health": page(lambda: {"status": "healthy"}),
            "/ws": self._connection,
            "/mcp": rpc,
            "/metadata": page(self._metadata),
            "/schema": page(_schema),
            "/tasks": page(self._tasks),
            "/forkgym": page(self._status),
            "/{other:.*}": page(lambda: {"detail": "An episode lives on /ws."}, status=404),
        }
        application = web.Application(middlewares=[self._admit])
        if self._secret:
            below_secret = {"/{secret}" + path: handler for path, handler in routes.items()}
            routes = {"/health": routes["/health"], **below_secret}
        application.add_routes(web.route("*", path, handler) for path, handler in routes.items())
        return application

    @web.middleware
    async def _admit(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        """Let a request through if it has the token, or is a local program's with the secret."""
        if request.path == "/health":
            return await handler(request)
        if self._token:
            given = request.headers.get("Authorization", "").encode("utf-8", "replace")
            if not secrets.compare_digest(given, f"Bearer {self._token}".encode()):
                return web.json_response({"detail": "A valid token is required."}, status=401)
        elif not is_below_secret(request.path, self._secret):
            return web.json_response({"detail": "Use the whole printed address."}, status=403)
        elif "Origin" in request.headers or not _is_loopback(_host_of(request.host)):
            # Browsers and proxies keep addresses in their logs, so a path is no secret there.
            return web.json_response({"detail": "Web pages and proxies need a token."}, status=403)
        return await handler(request)

    def _metadata(self) -> Frame:
        name = os.path.basename(self._name) if ".py:" in self._name else self._name
        return {"name": name, "description": self._taskset.kind.__doc__ or ""}

    def _status(self) -> Frame:
        return {
            "protocol": 1,
            "forks": self._taskset.fork_mode != "none" and self._shared.max_forks > 0,
            "max_turns": self._taskset.fitted(Budgets()).max_turns,
            "sessions": len(self._sessions),
            "saved_forks": len(self._shared.points),
        }

    def _tasks(self) -> list[Frame]:
        """List the tasks: enough for a client to choose and hold out, but none of the answers."""
        listed = []
        for task in self._taskset.tasks:
            entry: Frame = {"id": task.id, "key": task.fingerprint}
            if task.split:
                entry["split"] = task.split
            if GROUP in task:
                entry[GROUP] = digest(task[GROUP])
            listed.append(entry)
        return listed

    async def _connection(self, request: web.Request) -> web.StreamResponse:
        size = self._hosting.max_message_kb << 10
        socket = web.WebSocketResponse(timeout=CLOSING_SECONDS, max_msg_size=size, compress=False)
        name = request.query.get("session_id") or secrets.token_urlsafe(16)
        if not socket.can_prepare(request):
            return web.json_response({"detail": "/ws is a WebSocket."}, status=400)
        with contextlib.suppress(ConnectionError, TimeoutError):
            await socket.prepare(request)
            if len(self._sessions) >= self._most:
                full = f"The server has its {self._most} sessions already."
                await socket.send_json(error("CAPACITY_REACHED", full))
            elif name in self._sessions:
                await socket.send_json(error("SESSION_ERROR", "That session_id is in use."))
            else:
                connection = Connection(socket, Session(self._shared), self._hosting.idle_seconds)
                self._sessions[name] = connection
                connection.task.add_done_callback(lambda _: self._sessions.pop(name))
                await asyncio.wait([connection.task])
            await asyncio.wait_for(socket.close(), 2 * CLOSING_SECONDS)
        if request.transport:
            request.transport.abort()  # with whatever a client that does not read has left unsent
        return socket

    async def _rpc(self, request: web.Request) -> Frame:
        """Answer a JSON-RPC call to `/mcp`.

        OpenEnv's tool client gets a session id here, opens a WebSocket under that id, and then
        sends its tool calls here.
        """
        try:
            body = await request.clone(client_max_size=self._hosting.max_message_kb << 10).read()
            call = json.loads(body)
            head, method = {"jsonrpc": "2.0", "id": call.get("id")}, call["method"]
            connection = self._sessions.get(call.get("params", {}).get("session_id"))
        except (
            ValueError,
            LookupError,
            TypeError,
            AttributeError,
            RecursionError,
            ConnectionError,
        ):
            return {"jsonrpc": "2.0", "id": None, "error": {"code": -32600, "message": "Bad call."}}
        if method in ("openenv/session/create", "openenv/session/close"):  # its socket does both
            return head | {"result": {"session_id": secrets.token_urlsafe(16)}}
        answer = error("SESSION_ERROR", "No connection has that session_id.")
        if connection:
            answer = await connection.ask(json.dumps({"type": "mcp", "data": call}))
        if answer["type"] == "error":
            return head | {"error": {"code": -32603, "message": answer["data"]["message"]}}
        return dict(answer["data"])


def serve(taskset: TaskSet, name: str, hosting: Hosting) -> None:
    """Serve an environment until Ctrl-C or SIGTERM."""

    async def forever() -> None:
        async with Server(taskset, name, hosting).serving() as address:
            print(f"Serving {name} at {address} until Ctrl-C.", flush=True)
            await asyncio.Event().wait()

    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that environments are closed
    with contextlib.suppress(KeyboardInterrupt):
        run_sync(closing_idle(forever()))


def _schema() -> Frame:
    observation = {"type": "object", "properties": {"text": {"type": "string"}}}
    state = {"episode_id": "string", "step_count": "integer", "done": "boolean"}
    return {
        "action": Action.model_json_schema(),
        "observation": observation,
        "state": {"type": "object", "properties": {k: {"type": v} for k, v in state.items()}},
    }


def _host_of(header: str) -> str:
    return header[1:].partition("]")[0] if header.startswith("[") else header.partition(":")[0]


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"

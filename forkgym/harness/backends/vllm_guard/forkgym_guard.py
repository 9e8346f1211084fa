"""An ASGI middleware that moves all of a vLLM server's routes below a secret path.

vLLM's own `--api-key` guards only `/v1` and a few other prefixes. It leaves open the control
routes, such as `/collective_rpc`, through which anyone could make the server load weights.
"""

import contextlib
import os
import secrets
import signal
import socket
from typing import Any

VARIABLE = "FORKGYM_VLLM_SECRET"
"""The variable that holds the secret. Other users of the machine could read it in a flag."""
_BACKLOG = 2**14
_END = "/forkgym/end"
"""The route by which a run ends a server that is stuck, so that its node starts it again."""


class SecretPath:
    """Passes `/SECRET/path` on to the server as `/path`, and refuses any other request."""

    def __init__(self, app: Any) -> None:
        self._app = app
        self._prefix = f"/{os.environ[VARIABLE]}"
        self._has_served = False

    async def __call__(self, scope: dict[str, Any], receive: Any, send: Any) -> None:
        if scope["type"] == "lifespan":
            await self._app(scope, receive, send)
            return
        if not self._has_served:  # only now is the server sure to be listening
            self._has_served = True
            lengthen_backlogs()
        head, path = scope["path"][: len(self._prefix)], scope["path"][len(self._prefix) :]
        if secrets.compare_digest(head.encode("utf-8", "replace"), self._prefix.encode()):
            if path == _END:  # a kill, since vLLM's own shutdown would wait for its engine
                print("The run has found this server stuck, and ends it.", flush=True)
                os.kill(os.getpid(), signal.SIGKILL)
            await self._app(scope | {"path": path, "raw_path": path.encode()}, receive, send)
        elif scope["type"] == "websocket":
            await send({"type": "websocket.close"})
        else:
            await send({"type": "http.response.start", "status": 403, "headers": []})
            await send({"type": "http.response.body"})


def lengthen_backlogs() -> None:
    """Let a whole step's connections wait at this process's ports, as far as the kernel allows.

    vLLM has no flag for it, and leaves it at 2,048. Listening again changes only the backlog.
    """
    for name in os.listdir("/dev/fd"):
        with contextlib.suppress(OSError):  # most descriptors are no sockets
            port = socket.socket(fileno=int(name))
            try:
                if port.getsockopt(socket.SOL_SOCKET, socket.SO_ACCEPTCONN):
                    port.listen(_BACKLOG)
            finally:
                port.detach()

"""How the ranks of a job find each other, also after torchrun has restarted them.

torchrun's key-value store outlives a restart, so it still holds the addresses of the ranks that
died. `TORCHELASTIC_RESTART_COUNT` cannot tell the attempts apart, since each host counts only its
own failures. So each rank posts a new random name, and the first rank answers under that name.
"""

import contextlib
import logging
import os
import secrets
import socket
import time
from datetime import timedelta
from functools import cache
from typing import Any

import torch.distributed as dist

from forkgym.core.errors import ForkgymError, UsageError
from forkgym.core.ports import new_secret
from forkgym.engine.settings import place

log = logging.getLogger(__name__)

Store = Any
"""torch's `Store`, which it does not export to type checkers."""

_PATIENCE = timedelta(minutes=15)
"""For all ranks to start Python, which can take minutes on a cluster's file system."""
_SECONDS_UNTIL_NOTICE = 60
_POLL_SECONDS = 0.1
_GREETING_SECONDS = 10


def is_one_host() -> bool:
    """Whether the launcher says that all ranks are on this machine."""
    return os.environ.get("LOCAL_WORLD_SIZE") == os.environ.get("WORLD_SIZE")


@cache
def job_store() -> Store:
    """Connect to the launcher's key-value store."""
    if not {"RANK", "MASTER_ADDR", "MASTER_PORT"} <= os.environ.keys():
        raise UsageError(
            "WORLD_SIZE is set, but not all of RANK, MASTER_ADDR and MASTER_PORT. Start several "
            "ranks with torchrun, or unset WORLD_SIZE."
        )
    try:
        store, _, _ = next(dist.rendezvous("env://", timeout=_PATIENCE))  # type: ignore[attr-defined]
    except dist.DistError as error:
        raise _unreachable(error) from None
    return below("forkgym", store)


def below(prefix: str, store: Store) -> Store:
    """A view of a store in which all keys have this prefix."""
    return dist.PrefixStore(prefix, store)  # type: ignore[attr-defined]


def connect() -> dict[int, socket.socket]:
    """Connect the first rank with each of the others. Returns this rank's sockets by peer."""
    rank, size = place()
    store = job_store()
    try:
        return {0: _call_first(store, rank)} if rank else _accept_others(store, size)
    except (dist.DistError, OSError) as error:
        raise _unreachable(error) from None


def _call_first(store: Store, rank: int) -> socket.socket:
    name = secrets.token_hex(16)
    store.set(f"rank/{rank}", name)
    port, secret = store.get(f"invitation/{name}").split()
    host = "127.0.0.1" if is_one_host() else os.environ["MASTER_ADDR"]
    connection = socket.create_connection((host, int(port)), _PATIENCE.total_seconds())
    connection.sendall(secret)
    connection.settimeout(None)
    return connection


def _accept_others(store: Store, size: int) -> dict[int, socket.socket]:
    """Invite each rank with a secret of its own. The port is closed once all have come."""
    secret_of = {rank: new_secret() for rank in range(1, size)}
    connections: dict[int, socket.socket] = {}
    began, has_told = time.monotonic(), False
    with _listener() as listener:
        port = listener.getsockname()[1]
        while missing := [rank for rank in secret_of if rank not in connections]:
            waited = time.monotonic() - began
            if waited > _PATIENCE.total_seconds():
                raise ForkgymError(f"Ranks {missing} have not started. Their hosts' logs say why.")
            if waited > _SECONDS_UNTIL_NOTICE and not has_told:
                log.warning("Waiting for ranks %s to start.", missing)
                has_told = True
            for rank in missing:
                if store.check([f"rank/{rank}"]):
                    name = store.get(f"rank/{rank}").decode()
                    store.set(f"invitation/{name}", f"{port} {secret_of[rank]}")
            with contextlib.suppress(TimeoutError):
                while len(connections) < size - 1:
                    connections |= _admitted(listener.accept()[0], secret_of)
    return dict(sorted(connections.items()))


def _listener() -> socket.socket:
    if is_one_host():
        listener = socket.create_server(("127.0.0.1", 0))
    elif socket.has_dualstack_ipv6():
        listener = socket.create_server(("", 0), family=socket.AF_INET6, dualstack_ipv6=True)
    else:
        listener = socket.create_server(("", 0))
    listener.settimeout(_POLL_SECONDS)
    return listener


def _admitted(connection: socket.socket, secret_of: dict[int, str]) -> dict[int, socket.socket]:
    """The connection under the rank whose secret it sends. Any other is closed."""
    connection.settimeout(_GREETING_SECONDS)
    with contextlib.suppress(OSError):
        sent = connection.recv(len(secret_of[1]), socket.MSG_WAITALL)
        for rank, secret in secret_of.items():
            if secrets.compare_digest(sent, secret.encode()):
                connection.settimeout(None)
                return {rank: connection}
    connection.close()
    return {}


def _unreachable(error: Exception) -> ForkgymError:
    return ForkgymError(
        f"The ranks cannot meet at {os.environ['MASTER_ADDR']}, which is the first rank's host. "
        "Its log may say why. If the other hosts do not know it by that name, give each torchrun "
        f"its host's address as --local-addr. ({str(error).splitlines()[0]})"
    )

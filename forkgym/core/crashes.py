"""Decide whose fault an exception is, when the user's code raises it on a reply of the model.

If such an episode were left out of the scores, a model could crash the grader to escape a penalty.
So the exception is the model's failure, unless it shows that a service or the machine failed.
"""

import errno
import re
import socket
import traceback
from collections.abc import Mapping

from forkgym.core.errors import CrashError, EnvError

_NETWORK_PACKAGES = (
    *"aiohttp botocore grpc http httpcore httpcore2 httpx httpx2 mcp playwright redis".split(),
    *"requests socket ssl urllib.error urllib.request urllib3 websocket websockets".split(),
)
_MACHINE_FAULTS = {
    *(errno.ENOSPC, errno.EDQUOT, errno.EIO),  # the disk
    *(errno.EMFILE, errno.ENFILE, errno.ENOMEM),  # the process's limits
    *(errno.ENETDOWN, errno.ENETUNREACH, errno.EHOSTUNREACH),
}
_UNAVAILABLE = (401, 429, 502, 503, 504)
_ADDRESS = re.compile(r"(\w+://\S+|[\w-]+(\.[\w-]+)+(:\d+)?(/\S*)?|localhost\S*)", re.ASCII)


def error_for(error: BaseException, message: str) -> EnvError:
    """Wrap an exception: as an `EnvError` if it is an outage, and otherwise as a `CrashError`."""
    if any(_is_outage(cause) for cause in causes_of(error)):
        return EnvError(message)
    return CrashError(message)


def is_outage_in_tool(error: BaseException, arguments: Mapping[str, object]) -> bool:
    """Whether a tool raised because the machine or a service of its own has failed.

    This is narrower than for a grader. A service's refusal of a bad argument, or the failure of an
    address that the model chose, is a result from which the model can go on.
    """
    causes = causes_of(error)
    if any(isinstance(each, OSError) and each.errno == errno.ENOSPC for each in causes):
        return True
    if any(isinstance(each, str) and _ADDRESS.fullmatch(each) for each in arguments.values()):
        return False
    return any(map(_is_unavailable, causes))


def _is_unavailable(error: BaseException) -> bool:
    # Without a number it is the tool's own, as where a task has a flaky tool on purpose.
    if isinstance(error, ConnectionError | socket.gaierror) and error.errno is not None:
        return True
    if isinstance(error, OSError) and error.errno in _MACHINE_FAULTS:
        return True
    if "Timeout" in type(error).__name__ and _passed_through_network_code(error):
        return True
    holders = (error, getattr(error, "response", None))
    names = ("status_code", "status")
    return any(getattr(each, name, None) in _UNAVAILABLE for each in holders for name in names)


def causes_of(error: BaseException) -> list[BaseException]:
    """An exception, and all that it was raised from, raised during, or groups."""
    causes = [error]
    for cause in causes:
        earlier = (cause.__cause__, cause.__context__, *getattr(cause, "exceptions", ()))
        causes += [each for each in earlier if each is not None and each not in causes]
    return causes


def _is_outage(error: BaseException) -> bool:
    # No reply can cause a missing package or a method that was never written.
    if isinstance(error, ConnectionError | ImportError | NotImplementedError):
        return True
    if isinstance(error, EnvError):
        return not isinstance(error, CrashError)
    if isinstance(error, OSError) and error.errno in _MACHINE_FAULTS:
        return True
    if hasattr(error, "status_code"):  # as providers' SDKs report a server's refusal
        return True
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    if frames and frames[-1].f_code.co_qualname == "_Environ.__getitem__":  # a variable is not set
        return True
    return _passed_through_network_code(error)


def _passed_through_network_code(error: BaseException) -> bool:
    modules = [kind.__module__ for kind in type(error).__mro__]
    for frame, _ in traceback.walk_tb(error.__traceback__):
        modules.append(str(frame.f_globals.get("__name__")))
    return any(_is_network_code(module) for module in modules)


def _is_network_code(module: str) -> bool:
    return any(f"{module}.".startswith(f"{package}.") for package in _NETWORK_PACKAGES)

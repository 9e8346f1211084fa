"""Decide whose fault an exception is, when the user's code raises it on a reply of the model.

If such an episode were left out of the scores, a model could crash the grader to escape a penalty.
So the exception is the model's failure, unless it shows that a service or the machine failed.
"""

import errno
import traceback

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


def error_for(error: BaseException, message: str) -> EnvError:
    """Wrap an exception: as an `EnvError` if it is an outage, and otherwise as a `CrashError`."""
    if any(_is_outage(cause) for cause in causes_of(error)):
        return EnvError(message)
    return CrashError(message)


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
    modules = [kind.__module__ for kind in type(error).__mro__]
    for frame, _ in traceback.walk_tb(error.__traceback__):
        modules.append(str(frame.f_globals.get("__name__")))
    return any(_is_network_code(module) for module in modules)


def _is_network_code(module: str) -> bool:
    return any(f"{module}.".startswith(f"{package}.") for package in _NETWORK_PACKAGES)

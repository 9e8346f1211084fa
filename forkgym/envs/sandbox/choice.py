"""Build the sandbox that an environment's arguments ask for."""

import copy
from collections.abc import Mapping, Sequence
from typing import Any

from forkgym.core.errors import UsageError
from forkgym.core.loading import load_object
from forkgym.core.settings import checked
from forkgym.envs.sandbox.base import Sandbox, Unconfined
from forkgym.envs.sandbox.bubblewrap import Bubblewrap
from forkgym.envs.sandbox.process import Limits

_NAMED = {"bubblewrap": Bubblewrap, "unconfined": Unconfined}


def choose(
    sandbox: str | Sandbox, limits: Mapping[str, Any] | None, packages: Sequence[str], **usual: Any
) -> Sandbox:
    """Make a sandbox from a name or `FILE.py:Class`, or copy a given one.

    `limits` override the sandbox's limits, and `packages` are added to its packages. `usual` holds
    the environment's default limits, which apply where a sandbox given by name sets none.
    """
    if isinstance(sandbox, str):
        kind = load_object(sandbox) if ":" in sandbox else _NAMED.get(sandbox.lower())
        if not (isinstance(kind, type) and issubclass(kind, Sandbox)):
            raise UsageError(
                "env_args.sandbox must be bubblewrap, unconfined, or a subclass of Sandbox as "
                f"FILE.py:Class, not {sandbox!r}."
            )
        sandbox = kind()
        sandbox.limits = Limits(**usual | sandbox.limits.model_dump(exclude_unset=True))
    chosen = copy.copy(sandbox)
    values = chosen.limits.model_dump() | dict(limits or {})
    chosen.limits = checked(Limits, values, "env_args.limits")
    chosen.packages = (*chosen.packages, *packages)
    return chosen

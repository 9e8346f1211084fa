"""The workload that a config asks for, and the workers that play it."""

import os
from contextlib import AbstractAsyncContextManager, nullcontext
from typing import TYPE_CHECKING, Any

from forkgym.core.errors import require
from forkgym.core.protocols import Policy
from forkgym.harness.config import NO_ENV, RunConfig, TrainConfig
from forkgym.harness.mix import Mix
from forkgym.harness.workload import NoEnv, Workload

if TYPE_CHECKING:
    from forkgym.harness.workers.pool import Workers


def workload_of(config: RunConfig, objects: dict[str, Any]) -> Workload:
    env, data = objects.get("env", config.env), objects.get("data", config.data)
    if isinstance(config, TrainConfig) and env == NO_ENV:
        return NoEnv(config)
    if config.agent:
        from forkgym.harness.capture.workload import AgentWorkload

        return AgentWorkload(config, objects.get("agent", config.agent), data)
    if config.mix:
        return Mix(config, data)
    return Workload(env, config.env_args, data, config.columns, config.wrappers)


def workers_of(
    config: RunConfig, objects: dict[str, Any], workload: Workload, policy: Policy
) -> AbstractAsyncContextManager["Workers | None"]:
    if not config.ray.workers:
        return nullcontext()
    require("ray", "ray.workers", "ray")
    if not config.ray.address:  # Ray reads this when it is imported, and then keeps to loopback
        os.environ.setdefault("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")
    from forkgym.harness.workers.pool import hired

    return hired(config, objects, workload, policy)

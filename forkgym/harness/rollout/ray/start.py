"""Start Ray workers where the config asks for them. Only then is Ray imported."""

import os
from contextlib import AbstractAsyncContextManager, nullcontext
from typing import TYPE_CHECKING

from forkgym.core.errors import require
from forkgym.core.protocols import Policy
from forkgym.harness.config.objects import LiveObjects
from forkgym.harness.config.schema import RunConfig
from forkgym.harness.tasksets.taskset import TaskSet

if TYPE_CHECKING:
    from forkgym.harness.rollout.ray.pool import Workers


def workers_of(
    config: RunConfig, objects: LiveObjects, taskset: TaskSet, policy: Policy
) -> AbstractAsyncContextManager["Workers | None"]:
    """A context that yields the run's Ray workers, or None if the config asks for none."""
    if not config.ray.workers:
        return nullcontext()
    require("ray", "ray.workers", "ray")
    if not config.ray.address:  # Ray reads this when it is imported, and then keeps to loopback
        os.environ.setdefault("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")
    from forkgym.harness.rollout.ray.pool import started_workers

    return started_workers(config, objects, taskset, policy)

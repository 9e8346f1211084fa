"""The run's side of the workers' sampling from vLLM."""

import itertools
from collections.abc import Awaitable, Callable

from forkgym.agents.vllm.replicas import Replicas
from forkgym.agents.vllm.sampler import InUse
from forkgym.agents.vllm.shared_call import SharedCall
from forkgym.core.errors import ForkgymError
from forkgym.harness.rollout.ray.samplers import Access, ServersState, network_id


class SharedServers:
    """The run's vLLM servers, as its workers are told of them.

    Each job also carries the state in which it starts. So no job samples from weights that were
    replaced before it began, even on a worker that was slow to hear of that.
    """

    def __init__(
        self, replicas: Replicas, tell: Callable[[ServersState], Awaitable[InUse]]
    ) -> None:
        """`tell` sends a state to all workers, and returns what their requests are using."""
        self.replicas = replicas
        self._serials = itertools.count()
        self._members = {member.client.url: member for member in replicas.members}
        # All servers change at once, and one message to each worker tells of them all.
        tell_workers = SharedCall(lambda: tell(self.state()))
        for member in replicas.members:
            member.tell_workers = tell_workers

    def state(self) -> ServersState:
        servings = {url: member.serving for url, member in self._members.items()}
        live = {member.client.url for member in self.replicas.live}
        return ServersState(next(self._serials), servings, frozenset(servings.keys() - live))

    def access(self) -> Access:
        return Access(self.state(), self.replicas.members[0].client.variables, network_id())

    async def has_failed(self, url: str, error: ForkgymError) -> bool:
        return await self.replicas.has_failed(self._members[url], error)

    def close(self) -> None:
        for member in self.replicas.members:
            member.tell_workers = None

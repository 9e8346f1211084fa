"""Several vLLM servers as one sampler, which outlives any of them."""

import asyncio
import contextlib
import itertools
import logging
from collections import Counter
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence

from forkgym.agents.vllm.generator import Abandoned
from forkgym.agents.vllm.sampler import VllmSampler
from forkgym.agents.vllm.watchdog import Silent, Stalled
from forkgym.agents.vllm.weight_sync import OutdatedWeightsError, ServerLostError
from forkgym.core.concurrency import gather
from forkgym.core.errors import ForkgymError, PolicyError, UsageError
from forkgym.core.ports import has_secret_path
from forkgym.core.redaction import masked_error
from forkgym.core.sampling import Completion, Sampling, affinity

log = logging.getLogger(__name__)

Act = Callable[[VllmSampler], Awaitable[object]]
_REMEMBERED_TREES = 2**16


class Replicas:
    """A sampler that spreads trees over vLLM servers, and moves work away from any that fails."""

    def __init__(
        self, members: Sequence[VllmSampler], patience: float, restart: Act | None = None
    ) -> None:
        """`restart` brings back a server that forkgym has started itself."""
        self.members = list(members)
        self.max_context = min(filter(None, (m.max_context for m in members)), default=None)
        self._patience, self._restart = patience, restart
        self._lost: dict[VllmSampler, asyncio.Task[None]] = {}
        self._homes: dict[int, VllmSampler] = {}
        self._visits = {member: Counter[int]() for member in members}
        """For each server, the trees that are using it."""
        self._chosen_at = dict.fromkeys(members, -1)
        self._choices = itertools.count()
        self._load: Act | None = None
        self._changing = asyncio.Lock()
        self._is_asleep = False
        self._sleeps_without_weights = False
        self._has_slept = False

    @property
    def live(self) -> list[VllmSampler]:
        return [member for member in self.members if member not in self._lost]

    async def complete(
        self, ids: Sequence[int], sampling: Sampling, *, seed: int, stop_ids: Sequence[int]
    ) -> Completion:
        for retries_left in reversed(range(len(self.members) + 2)):
            async with self.visit(affinity.get()) as member:
                try:
                    return await member.complete(ids, sampling, seed=seed, stop_ids=stop_ids)
                except (PolicyError, UsageError) as error:
                    if not retries_left or not await self.has_failed(member, error):
                        raise
        raise AssertionError("unreachable")

    @contextlib.asynccontextmanager
    async def visit(self, tree: int) -> AsyncIterator[VllmSampler]:
        """Yield a tree's server, awake. Meanwhile the tree counts towards that server's load."""
        await self.wake()
        member = await self._home(tree)
        visits = self._visits[member]
        visits[tree] += 1
        try:
            yield member
        finally:
            visits[tree] -= 1
            if not visits[tree]:
                del visits[tree]

    async def load(self, load: Act, check: Act | None = None) -> None:
        """Run `load` and then `check` on each live server. A lost one is loaded on its return."""
        async with self._changing:
            self._load = load
            await self._wake_and_load(load)
        if check:
            await self._each(check)

    async def sleep(self, *, drop_weights: bool = False) -> None:
        """Have the servers free their GPU memory until `wake`.

        Weights that are dropped need no copy in the computer's memory, but must be loaded again.
        """
        if self._restart and self._lost and not self._is_asleep:
            # One that is starting would take its share of the card in the middle of the update.
            await asyncio.wait(self._lost.values(), timeout=self._patience)
        async with self._changing:
            self._is_asleep = self._has_slept = True
            self._sleeps_without_weights |= drop_weights
            level = 2 if drop_weights else 1
            await self._each(lambda member: member.control(f"/sleep?level={level}"))

    async def wake(self) -> None:
        """Wake the servers if they are asleep."""
        if self._is_asleep:
            async with self._changing:
                if self._is_asleep:
                    await self._wake_and_load(self._load if self._sleeps_without_weights else None)

    async def _wake_and_load(self, load: Act | None) -> None:
        # The cache takes its memory last, which leaves room for weights on their way in.
        if self._is_asleep:
            await self._each(lambda member: member.control("/wake_up?tags=weights"))
        if load:
            await self._each(load)
        if self._is_asleep:
            await self._each(lambda member: member.control("/wake_up?tags=kv_cache"))
        self._is_asleep = self._sleeps_without_weights = False

    async def close(self) -> None:
        """Stop waiting for lost servers, and leave the user's own servers as they were found."""
        for returning in self._lost.values():
            returning.cancel()
        await asyncio.gather(*self._lost.values(), return_exceptions=True)
        self._load = None
        if not self._restart:  # servers that forkgym started are about to be stopped anyway
            with contextlib.suppress(ForkgymError):
                await self.wake()
            await gather(member.tidy() for member in self.live)

    async def _each(self, act: Act) -> None:
        async def one(member: VllmSampler) -> None:
            try:
                await act(member)
            except ForkgymError as error:
                is_gone = isinstance(error, ServerLostError | Silent | Abandoned)
                is_usable = not is_gone and await member.is_up()
                if is_usable or not await self.has_failed(member, error):
                    raise

        await gather(map(one, self.live))

    async def _home(self, tree: int) -> VllmSampler:
        """A tree's server: at first the least loaded, whose cache then holds its prefixes."""
        while not (live := self.live):
            returning = [task for task in self._lost.values() if not task.done()]
            done: set[asyncio.Task[None]] = set()
            if returning:
                done, _ = await asyncio.wait(
                    returning, timeout=self._patience, return_when=asyncio.FIRST_COMPLETED
                )
            if not done:
                raise ForkgymError("No vLLM server answers any more. Restart one, and resume.")
        if self._homes.get(tree) not in live:
            chosen = min(live, key=lambda each: (len(self._visits[each]), self._chosen_at[each]))
            self._chosen_at[chosen] = next(self._choices)
            self._homes[tree] = chosen
            if len(self._homes) > _REMEMBERED_TREES:
                del self._homes[next(iter(self._homes))]
        return self._homes[tree]

    async def has_failed(self, member: VllmSampler, error: ForkgymError) -> bool:
        """Whether a server is to blame for an error, so that a retry may do better.

        If so, the server is marked as lost, and a task starts waiting for its return.
        """
        if isinstance(error, Abandoned) or member in self._lost:
            return True
        losses = member.serving.losses
        if not isinstance(error, Silent) and await member.is_up():
            if await member.has_its_weights():
                return losses != member.serving.losses
        elif len(self.members) == 1 and not self._is_restarted(member):
            return False
        if losses == member.serving.losses:  # no other request has found it out meanwhile
            log.warning("Warning: %s is lost. Its work moves on.", _name(member))
            member.abandon()
            self._lost[member] = asyncio.create_task(self._welcome(member, error))
        return True

    def _is_restarted(self, member: VllmSampler) -> bool:
        """Whether forkgym brings a server back: from here or, on a cluster, from its own node."""
        return self._restart is not None or has_secret_path(member.client.url)

    async def _welcome(self, member: VllmSampler, cause: ForkgymError) -> None:
        """Wait for a lost server to return, restarting it if possible, and load its weights."""
        await member.announce()
        is_stuck = isinstance(cause, Stalled | ServerLostError)
        if is_stuck and not self._restart and has_secret_path(member.client.url):
            await member.end()  # its node sees only `/health`, which a stuck server answers
        try:
            while True:
                if self._restart:
                    while self._is_asleep:  # the learner has the cards
                        await asyncio.sleep(0.1)
                    await self._restart(member)
                while not await member.is_up():
                    await asyncio.sleep(1)
                with contextlib.suppress(PolicyError):
                    if isinstance(cause, Stalled) and not self._restart:
                        await member.check_engine()
                    while not await self._readmit(member):
                        await asyncio.sleep(1)
                    return log.warning("%s is back, with the current weights.", _name(member))
                await asyncio.sleep(1)
        except ForkgymError as error:
            log.warning("Warning: %s is given up: %s", _name(member), error)

    async def _readmit(self, member: VllmSampler) -> bool:
        """Load a server that has returned. False means that there are no weights for it yet."""
        async with self._changing:
            if self._is_asleep:  # the learner has the cards
                return False
            await member.check_model()
            if self._has_slept:  # it may have been lost in its sleep
                await member.control("/wake_up")
            try:
                if self._load:
                    await self._load(member)
            except OutdatedWeightsError:
                return False
            del self._lost[member]
            return True


def _name(member: VllmSampler) -> str:
    """A server's address without its secret path, since others can often read a job's output."""
    return masked_error(member.client.url)

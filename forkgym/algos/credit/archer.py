"""ArCHer's credit rule: a turn-level critic that learns off-policy, from a replay buffer."""

import random
from collections.abc import Mapping, Sequence
from statistics import fmean
from typing import Any

from pydantic import Field, PrivateAttr

from forkgym.algos.credit.learned import Learned, successors
from forkgym.algos.credit.replay import Replay, Transition
from forkgym.core.batch import Path
from forkgym.core.critics import Critic, CriticSpec, Target, after, before
from forkgym.core.tree import Tree, Turn

Q, V = (0, 1), (2, 3)
"""The indices of the critic's two Q heads, and of its two V heads."""


class ArCHer(Learned):
    """ArCHer (arXiv 2402.19446) trains on new actions in replayed states, scored by a critic.

    The critic has two Q heads and two V heads. An action's advantage is min Q minus min V.
    """

    gamma: float = Field(0.95, ge=0, le=1)
    tau: float = Field(0.1, gt=0, le=1)
    """How far the target network (the slow copy) moves towards the critic after each update."""
    capacity: int = Field(100_000, ge=1)
    """The size of the replay buffer, in turns."""
    critic_steps: int = Field(50, ge=1)
    critic_batch: int = Field(32, ge=1)
    """The replayed turns in each update of the critic."""
    actor_batch: int = Field(96, ge=1)
    """The replayed states in which the policy samples a new action to train on, in each step."""
    warmup_steps: int = Field(20, ge=0)
    bootstrap: bool = False
    """Whether a truncated episode is credited with the critic's value of its next state."""

    _replay: Replay = PrivateAttr()

    def model_post_init(self, context: Any) -> None:
        self._replay = Replay(self.capacity)

    @property
    def critic(self) -> CriticSpec:
        return CriticSpec(heads=4, lr=self.critic_lr, slow_copy=True)

    async def __call__(self, trees: Sequence[Tree], critic: Critic) -> list[Path]:
        for tree in trees:
            self._replay.add(successors([tree], critic, bootstrap=self.bootstrap))
        rng = random.Random(critic.seed)
        stored = self._replay.transitions()
        critic.report(replay_turns=len(stored))
        warms_up = self._warms_up(critic)
        if not stored:
            return []
        batches = [rng.choices(stored, k=self.critic_batch) for _ in range(self.critic_steps)]
        # The policy stands still while the critic learns, so all its actions are drawn at once.
        turns = [*dict.fromkeys(each.turn for batch in batches for each in batch)]
        fresh = dict(zip(turns, await critic.propose(turns), strict=True))
        for batch in batches:
            await critic.fit(await self._targets(batch, fresh, critic), follow=self.tau)
        if warms_up:
            return []

        states = [each.turn for each in rng.choices(stored, k=self.actor_batch)]
        proposed = await critic.propose(states)
        actions = [(turn, after(turn), before(turn)) for turn in proposed if turn]
        values = await critic.values([at for _, end, start in actions for at in (end, start)])
        paths = []
        for group, (turn, end, start) in enumerate(actions):
            q_value = min(values[end][0][head] for head in Q)
            state_value = min(values[start][0][head] for head in V)
            paths.append(Path.per_turn([turn], [q_value - state_value], group=group))
        return paths

    async def _targets(
        self, batch: list[Transition], fresh: Mapping[Turn, Turn | None], critic: Critic
    ) -> list[Target]:
        """Q's target is the reward plus the next state's V. V's target is a fresh action's Q."""
        ends: dict[Turn, Turn] = {}
        for turn, _ in batch:
            fresh_action = fresh[turn]
            if fresh_action:
                ends[turn] = after(fresh_action)
        later = [state for _, following in batch for state in following]
        slow = await critic.values([*later, *ends.values()], slow=True)
        targets = []
        for turn, following in batch:
            end, start = after(turn), before(turn)
            for q, v in zip(Q, V, strict=True):
                next_value = fmean([slow[state][0][v] for state in following]) if following else 0.0
                targets.append(Target(end, turn.reward + self.gamma * next_value, head=q))
                if turn in ends:
                    targets.append(Target(start, slow[ends[turn]][0][q], head=v))
        return targets

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"replay": self._replay.texts()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        self._replay = Replay(self.capacity)
        for text in state["replay"]:
            self._replay.load(text)

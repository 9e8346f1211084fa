"""What all bonuses share: which episodes are paid, and how the pay fades over a run."""

import logging
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import ClassVar, Literal

from pydantic import Field, PrivateAttr

from forkgym.core.settings import Settings
from forkgym.core.tree import GUIDED, Episode, Tree, Turn

log = logging.getLogger(__name__)

Gate = Literal["always", "successes", "all_fail", "all_succeed"]
Fade = Literal["linear", "abrupt"]
Earnings = Mapping[Turn, float]
"""What one episode earns, by its turns."""

_IDLE_STEPS = 10
"""After so many steps in a row without any pay, the user is told."""


class Bonus(Settings):
    """The base of the bonuses. A subclass writes `earnings`, and this class gates and fades them.

    No bonus is negative, so an episode gains nothing by ending early.
    """

    label: ClassVar[str]
    """The shaper's name in a config, in warnings, and in its metric `LABEL_bonus`."""

    gate: Gate = "always"
    """Who is paid: every episode, the successes, or the episodes of a group that all failed or all
    succeeded. An episode that crashed is never paid."""
    steps: int | None = Field(None, ge=1)
    """In how many of the run's first steps it is paid. By default in all."""
    fade: Fade = "linear"
    """Whether it falls in a line over those steps, or stays whole until they are over."""

    _strength: float = PrivateAttr(1.0)
    _patience: int = PrivateAttr(_IDLE_STEPS)
    _idle_steps: int = PrivateAttr(0)
    _mean_paid: float = PrivateAttr(0.0)

    def earnings(self, tree: Tree, episodes: Sequence[Episode]) -> list[Earnings]:
        """What each of a group's episodes earns, before the gate and the fading.

        It is called once for each tree of a step, with the kept episodes that did not crash.
        """
        raise NotImplementedError

    def begin_step(self, step: int, steps: int) -> None:
        """Set the share of the bonus that this step pays."""
        last_step = self.steps or steps
        self._patience = min(_IDLE_STEPS, last_step, steps)
        if step > last_step:
            self._strength = 0.0
        elif self.fade == "linear":
            self._strength = 1 - (step - 1) / last_step
        else:
            self._strength = 1.0

    def pay(self, trees: Sequence[Tree], episode_tokens: int) -> dict[Turn, float]:
        """The further reward of each turn that earns one."""
        paid: dict[Turn, float] = {}
        totals = []
        for tree in trees if self._strength else ():
            group = tree.kept()
            own = self._pay_group(tree, group)
            paid |= own
            totals += [sum(own.get(turn, 0.0) for turn in episode.turns) for episode in group]
        self._mean_paid = sum(totals) / max(len(totals), 1)
        return paid

    def adapt(self, metrics: Mapping[str, float]) -> dict[str, float]:
        """Report the step's mean bonus for an episode, and warn if it has long been 0."""
        is_idle = self._strength > 0 and not self._mean_paid
        self._idle_steps = self._idle_steps + 1 if is_idle else 0
        if self._idle_steps == self._patience:
            log.warning(
                "Warning: for %d steps, the shaper %r has paid nothing, so it has had no effect. "
                "Its gate is %r.",
                self._idle_steps,
                self.label,
                self.gate,
            )
        return {f"{self.label}_bonus": self._mean_paid}

    def _pay_group(self, tree: Tree, group: Sequence[Episode]) -> dict[Turn, float]:
        """Pay each episode that passes the gate its earnings, and each other episode nothing."""
        episodes = [episode for episode in group if not episode.crash]
        earned = zip(episodes, self.earnings(tree, episodes), strict=True)
        passes = self._outcomes_paid(group)
        winners = {episode.last: own for episode, own in earned if episode.solved in passes}
        unpaid = {
            turn for episode in group if episode.last not in winners for turn in episode.turns
        }
        paid: dict[Turn, float] = {}
        for last, own in winners.items():
            placed: defaultdict[Turn, float] = defaultdict(float)
            for turn, amount in own.items():
                # An unpaid fork would inherit what a shared turn gets, so that waits for the end.
                placed[last if turn in unpaid else turn] += amount * self._strength
            paid |= placed
        # A turn without a reply is no part of an episode's reward.
        return {turn: amount for turn, amount in paid.items() if amount and turn.message}

    def _outcomes_paid(self, group: Sequence[Episode]) -> set[bool]:
        """The values of `Episode.solved` that pass the gate in this group."""
        outcomes = {episode.solved for episode in group}
        if self.gate == "always":
            return outcomes
        if self.gate == "successes":
            return {True}
        wanted = {self.gate == "all_succeed"}
        return wanted if outcomes == wanted else set()


def is_payable(turn: Turn) -> bool:
    """Whether a turn is an action of the policy's own, none of whose calls failed."""
    if turn.kind == "summary" or GUIDED in turn.marks:
        return False
    return not any(message.is_error for message in turn.observation)

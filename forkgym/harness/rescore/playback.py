"""Step an environment with an episode's stored replies, and check that it answers as it did.

A stored reply counts only if the model would have been shown the same before it. An episode in
which that fails has *diverged*. Rescoring grades an episode in this way, and the viewer brings an
environment to a turn in order to fork there.
"""

import logging
from collections.abc import Sequence

from forkgym.core.concurrency import uninterrupted
from forkgym.core.errors import EnvError, UsageError
from forkgym.core.messages import Message
from forkgym.core.task import Task
from forkgym.core.tree import ADDED, CUT_OFF, Turn, offered
from forkgym.envs import user_words
from forkgym.envs.driver import Driver, StepResult
from forkgym.envs.forking.seeds import reseed
from forkgym.envs.user_words import UserWords
from forkgym.envs.wrappers.simulated_user import STOP
from forkgym.harness.rescore.differences import Noise, described, first_difference, shown
from forkgym.harness.rollout.branch import cued
from forkgym.harness.rollout.seeds import branch_seeds
from forkgym.harness.tasksets.taskset import TaskSet

log = logging.getLogger(__name__)


class Diverged(Exception):
    """The model would not have given the stored replies. Lines after the first hold the details."""

    def __init__(self, cause: str, stored: Sequence[str] = (), now: Sequence[str] = ()) -> None:
        """`stored` and `now` are the texts that were compared, if any were."""
        super().__init__(cause)
        self.stored = stored
        self.now = now


class Playback:
    """Plays the turns of one episode, with the seeds and the simulated user's words that it had."""

    def __init__(
        self, turns: Sequence[Turn], seed: int, noise: Noise, *, is_retry: bool, is_same_task: bool
    ) -> None:
        """Prepare to play `turns`, which lead down from the root of a tree with this `seed`.

        `is_retry` says that the episode is a later attempt, whose task is followed by advice.
        `is_same_task` says that the task's content is as it was when the episode was played.
        """
        self.seeds = branch_seeds(seed, turns)
        """The seed of the branch that played each turn."""
        self.has_noise = False
        """Whether some text has differed, but only in parts that may differ."""
        self.words_of_reset: list[dict[str, object]] = []
        """What a simulated user said to open the episode."""
        self._first = turns[0]
        self._seed = seed
        self._noise = noise
        self._is_retry = is_retry
        self._is_same_task = is_same_task
        # A turn that the viewer has added has the words even if its run stored none.
        of_the_run = [turn for turn in turns if ADDED not in turn.marks]
        self._has_user_words = any(user_words.MARK in turn.marks for turn in of_the_run)
        self._first_words = self._words_of(self._first)

    async def reset(self, driver: Driver, task: Task | None) -> StepResult:
        """Start the episode. Raises `Diverged` if it opens otherwise than it did."""
        words = self._first_words
        stored = [*words.replies]
        with words.in_use():
            try:
                outcome = await driver.reset(self._seed, task)
            finally:
                _check_user(words)
        self.words_of_reset = stored[: len(stored) - len(words.replies)]
        self._check_opening(outcome.messages)
        return outcome

    def begin(self, driver: Driver, turn: Turn) -> None:
        """Give the environment the randomness that it had before a turn, and check the tools."""
        assert driver.last is not None
        starts_a_branch = turn.parent is None or turn.rank > 0
        if starts_a_branch:
            reseed(driver.env, self.seeds[turn])
        self._check("the tools differ", described(offered(turn)), described(driver.last.tools))

    async def step(self, driver: Driver, turn: Turn) -> StepResult:
        """Step the environment with a turn's reply."""
        assert turn.message is not None
        words = self._first_words if turn is self._first else self._words_of(turn)
        with words.in_use():
            try:
                return await driver.step(turn.message)
            finally:
                if words.problem and turn.error:  # the user's outage is what ended the episode
                    raise EnvError(turn.error)
                _check_user(words)

    def check_answer(self, turn: Turn, outcome: StepResult, number: int) -> None:
        """Raise `Diverged` unless the turn with this number got the observation that it stores."""
        cause = f"the environment answers differently\nIn turn {number}"
        self._check(cause, shown(turn.observation), shown(outcome.messages))

    def _check_opening(self, messages: Sequence[Message]) -> None:
        first = self._first
        stored, now = shown(first.prompt), shown(cued(messages, first.marks.get("cue")))
        if self._is_retry:
            # Advice follows the task. The first attempt had none, and was compared whole.
            now = shown(messages)
            stored = stored[: len(now)]
            if self._noise.removed_from(stored[-1]).startswith(self._noise.removed_from(now[-1])):
                stored[-1] = now[-1]
        self._check("the prompt differs", stored, now)

    def _check(self, cause: str, stored: list[str], now: list[str]) -> None:
        """Raise `Diverged` unless the model is shown the same as before, apart from noise."""
        if stored == now:
            return
        quiet_stored = [*map(self._noise.removed_from, stored)]
        quiet_now = [*map(self._noise.removed_from, now)]
        if quiet_stored != quiet_now:
            joint = ", " if "\n" in cause else "\n"
            raise Diverged(
                f"{cause}{joint}{first_difference(quiet_stored, quiet_now)}", stored, now
            )
        self.has_noise = True

    def _words_of(self, turn: Turn) -> UserWords:
        """What a simulated user said in a turn, for the environment to get back."""
        if self._has_user_words or ADDED in turn.marks:
            return UserWords([*turn.marks.get(user_words.MARK, ())], is_replay=True)
        # Such a run has no hash of the user's brief, which a changed task may have changed.
        said = _heard(turn) if self._is_same_task and not self._is_retry else []
        return UserWords([{"said": text} for text in said], is_replay=True)


def _heard(turn: Turn) -> list[str]:
    """The user's words as the model heard them, for a run that stored them nowhere else."""
    said = []
    if turn.parent is None and turn.prompt:
        cue = turn.marks.get("cue")
        opening = turn.prompt[-1].content
        said.append(opening.removesuffix(f"\n\n{cue}") if cue else opening)
    if turn.terminated:
        return [*said, STOP]
    return said + [message.content for message in turn.observation if message.role == "user"]


def reached_environment(turn: Turn) -> bool:
    """Whether the environment got a turn's reply. It gets no summary, and none that was cut off."""
    if turn.message is None or turn.kind == "summary":
        return False
    # The reason `episode_tokens` is also that of a whole reply which used the budget up.
    has_effect = bool(turn.observation) or turn.next_state_key != turn.state_key
    return has_effect or turn.reason not in CUT_OFF


def refuse_outside_effects(taskset: TaskSet, remedy: str) -> None:
    """Raise `UsageError` if a replay may change things outside its episode."""
    if taskset.exclusive or taskset.fork_mode == "none":
        raise UsageError(
            f"{taskset.kind.__name__} does not fork, so its episodes may change things outside "
            "it. A replay runs every stored call again, writes included. If that is safe, "
            f"{remedy}."
        )


def _check_user(words: UserWords) -> None:
    if words.problem:
        raise Diverged(words.problem)


async def close(driver: Driver) -> None:
    """Close a replay's environment, even if the replay was cancelled. A failure only warns."""
    try:
        await uninterrupted(driver.close())
    except EnvError as error:
        log.warning("An environment did not close: %s", error)

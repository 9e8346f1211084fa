"""Grade one stored episode again, by playing its replies through the environment as it is now.

An episode that diverges on the way becomes an error.
"""

from collections.abc import Sequence

from forkgym.core.errors import EnvError
from forkgym.core.llm_client import spending
from forkgym.core.task import Task
from forkgym.core.tree import CRASHES, Turn, acts
from forkgym.envs.driver import Driver, StepResult
from forkgym.harness.config.schema import Budgets
from forkgym.harness.rescore.differences import Noise
from forkgym.harness.rescore.playback import Diverged, Playback, close, reached_environment
from forkgym.harness.rollout.branch import Begin, is_cut_off_text, record_step

REPLAY = "replay"
"""The key in `Turn.marks`, on an episode's last turn, of how its replay differed, if it did."""
DIVERGED, ENDED_EARLIER, NOISE = "diverged", "ended_earlier", "noise"


def diverge(turns: Sequence[Turn], cause: str) -> None:
    """Make an episode an error, since its replies cannot be graded."""
    fail(turns, f"Diverged: {cause}")
    turns[-1].marks[REPLAY] = DIVERGED


def fail(turns: Sequence[Turn], error: str) -> None:
    """End an episode's last `turns` in an error, and take their grades. What was said stays."""
    for turn in turns:
        turn.reward, turn.rewards, turn.details, turn.success = 0.0, {}, {}, None
    turns[-1].terminated, turns[-1].error = False, error


class Replay:
    """Grades one episode again, by changing its turns in place."""

    def __init__(
        self, last: Turn, noise: Noise, budgets: Budgets, *, is_retry: bool, is_same_task: bool
    ) -> None:
        """Prepare to replay the episode that ends with the turn `last`.

        `is_retry` says that the episode is a later attempt, whose task is followed by advice.
        `is_same_task` says that the task's content is as it was when the episode was played.
        """
        self._turns = last.lineage()
        self._graded = 0
        """How many of the turns have their new rewards."""
        self._is_same_task = is_same_task
        self._noise = noise
        self._budgets = budgets
        self._is_retry = is_retry

    async def run(
        self, begin: Begin, task: Task, seed: int, account: spending.Account | None
    ) -> Turn:
        """Replay the episode from its tree's `seed`, and return its last turn."""
        last = self._turns[-1]
        has_no_reply = len(self._turns) == 1 and _is_unanswered(last)
        if has_no_reply or last.marks.get(REPLAY) == DIVERGED:
            return last
        last.marks.pop(REPLAY, None)  # that of an earlier rescoring
        meter = spending.Meter(account)
        token = spending.meter.set(meter)
        driver = None
        try:
            env, given = await begin(task)
            driver = Driver(env)
            last = await self._play(driver, given, seed)
        except Diverged as error:
            diverge(self._turns, str(error))
        except EnvError as error:
            # As in an evaluation, the turns before an error keep their rewards.
            fail(self._turns[self._graded :], str(error))
        finally:
            spending.meter.reset(token)
            if driver:
                await close(driver)
        last.cost = meter.take()
        return last

    async def _play(self, driver: Driver, task: Task | None, seed: int) -> Turn:
        last = self._turns[-1]
        playback = Playback(
            self._turns, seed, self._noise, is_retry=self._is_retry, is_same_task=self._is_same_task
        )
        await playback.reset(driver, task)
        for number, turn in enumerate(self._turns, 1):
            self._graded = number - 1
            if _is_unanswered(turn):
                raise EnvError(turn.error or "The episode has no reply.")
            playback.begin(driver, turn)
            is_graded_anyway = self._budgets.grade_cut_off and is_cut_off_text(turn)
            if not (reached_environment(turn) or is_graded_anyway):
                continue
            outcome = await playback.step(driver, turn)
            if turn is last:
                self._end(turn, outcome)
            elif outcome.terminated or outcome.truncated:
                return self._end_earlier(turn, outcome, number)
            else:
                playback.check_answer(turn, outcome, number)
                # Its observation stays, since the later turns' tokens were sampled after that one.
                turn.reward, turn.rewards = outcome.reward, outcome.rewards
                turn.success, turn.details = outcome.success, outcome.details
        last.error = None
        if playback.has_noise:
            last.marks.setdefault(REPLAY, NOISE)
        return last

    def _end(self, turn: Turn, outcome: StepResult) -> None:
        """Grade the last reply. The model never saw what follows it, so that may differ."""
        budget = None
        if not (outcome.terminated or outcome.truncated):
            budget = self._spent_budget(turn)
            if budget is None and turn.error:
                raise EnvError(turn.error)  # the step works now, but no later reply was sampled
            if budget is None:
                raise Diverged("the episode now goes on after its last stored reply")
        record_step(turn, outcome)
        if budget:
            turn.truncated, turn.reason = True, budget

    def _spent_budget(self, last: Turn) -> str | None:
        """The budget that would have stopped the model after the last reply, if there is one."""
        if len(acts(self._turns)) >= self._budgets.max_turns:
            return "max_turns"
        return last.reason if last.reason == "episode_tokens" or is_cut_off_text(last) else None

    def _end_earlier(self, turn: Turn, outcome: StepResult, number: int) -> Turn:
        """Drop the later turns. The model was shown the same up to here, so the score holds."""
        if outcome.reason in CRASHES:  # a busy machine can cause that, and the model did go on
            crash = outcome.details.get("crash", CRASHES[outcome.reason])
            raise Diverged(f"the environment now fails before the end\nIn turn {number}: {crash}")
        record_step(turn, outcome)
        turn.children = []
        turn.marks[REPLAY] = ENDED_EARLIER
        return turn


def _is_unanswered(turn: Turn) -> bool:
    """Whether an error, and not a limit, kept the model from replying in this turn."""
    return turn.message is None and not turn.truncated

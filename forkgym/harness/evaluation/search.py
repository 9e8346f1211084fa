"""Search at test time: spend forks on each task, and report that score apart from the plain one."""

import asyncio
import json
import os
import re
from collections import Counter
from collections.abc import Callable, Coroutine, Iterator, Sequence
from pathlib import Path
from typing import Any

from forkgym.algos.credit.expectation import CHANCE
from forkgym.algos.growth.builder import TreeBuilder
from forkgym.algos.growth.draws import effect_of
from forkgym.algos.growth.search import Search
from forkgym.core.concurrency import gather
from forkgym.core.errors import EnvError, UsageError
from forkgym.core.llm_client.spending import Account
from forkgym.core.loading import load_object, located
from forkgym.core.messages import Message
from forkgym.core.protocols import Policy
from forkgym.core.rewards import read_reward
from forkgym.core.syntax.python_calls import PYTHON_CALLS
from forkgym.core.syntax.replies import final_answer, write_reply
from forkgym.core.task import Task, digest
from forkgym.core.tree import CUT_OFF, Episode, Tree, Turn
from forkgym.envs.chat_model import ChatModel
from forkgym.harness.config.schema import EvalConfig, EvalSearch
from forkgym.harness.metrics import stats
from forkgym.harness.rollout.play_tasks import eval_seed
from forkgym.harness.rollout.rollouts import Rollouts
from forkgym.harness.rollout.setup import agent_of
from forkgym.harness.runs import atomic
from forkgym.harness.runs.resume import fingerprint
from forkgym.harness.tasksets.taskset import TaskSet

FILE = "search.jsonl"
Row = dict[str, Any]
"""The outcome of one task at one number of draws. docs/formats.md describes its keys."""
Rate = Callable[[list[Message]], Coroutine[Any, Any, float]]
_OF_THE_LAST_TURN = ("terminated", "truncated", "reason", "success", "error")
_TO_THE_JUDGE = (
    "Below is an agent's attempt at a task. Judge how likely it is to have solved the task. End "
    "your reply with a line such as `Score: 7`, from 0 (surely not) to 10 (surely)."
)


class SearchedEvaluation:
    """The searches of one evaluation. Its file resumes, like the plain episodes."""

    def __init__(self, settings: EvalSearch, tasks: Sequence[Task], folder: Path) -> None:
        self._settings, self._tasks, self._path = settings, tasks, folder / FILE
        self._rate = _rater(settings)
        critic_file = (settings.critic or "").rpartition(":")[0]
        code = fingerprint(Path(critic_file)) if os.path.isfile(critic_file) else ""
        self._chooser = digest(settings.model_dump(mode="json", exclude={"draws"}), code)
        stored = self._path.read_bytes() if self._path.exists() else b""
        *whole_lines, unfinished = stored.split(b"\n")
        if unfinished:
            os.truncate(self._path, len(stored) - len(unfinished))
        rows = (row for row in map(json.loads, whole_lines) if row["chooser"] == self._chooser)
        self._rows = {(row["draws"], row["index"]): row for row in rows}

    def lacking(self) -> list[tuple[int, int]]:
        """The number of draws and the task's index of each search that is missing or failed."""
        wanted = [(n, index) for n in self._settings.draws for index in range(len(self._tasks))]
        return [key for key in wanted if key not in self._rows or self._rows[key]["error"]]

    async def play(
        self, config: EvalConfig, taskset: TaskSet, policy: Policy, account: Account
    ) -> None:
        """Make the lacking searches."""
        shared: dict[str, Any] = {
            "agent": agent_of(config, taskset),
            "slots": asyncio.Semaphore(config.concurrency),
            "account": account,
            "forks_cheaply": taskset.forks_cheaply(has_agent=bool(config.agent)),
        }

        async def work(queue: Iterator[tuple[int, int]]) -> None:
            for draws, index in queue:
                # With the plain episodes' seed, so that an environment poses the same problem.
                seed = eval_seed(config.seed)
                async with Rollouts(taskset.begin, policy, config, seed, **shared) as rollouts:
                    found = await self._search(self._tasks[index], draws, rollouts)
                row = {"chooser": self._chooser, "draws": draws, "index": index, **found}
                self._rows[draws, index] = row
                atomic.append(self._path, [json.dumps(row).encode()])

        queue = iter(self.lacking())
        await gather(work(queue) for _ in range(config.concurrency))

    def figures(self) -> list[Row]:
        """For each number of draws, the chosen episodes' scores and the cost of a task."""
        return [self._figures(draws) for draws in self._settings.draws]

    def _figures(self, draws: int) -> Row:
        rows = [self._rows[draws, index] for index in range(len(self._tasks))]
        tally = stats.Tally(samples=1)
        for task, row in zip(self._tasks, rows, strict=True):
            ending = {name: row[name] for name in ("reward", *_OF_THE_LAST_TURN)}
            tally.add(Tree(task, [Turn(message=Message("assistant"), **ending)]))
        counted = tally.figures()
        counted |= counted.get("with_errors", {})
        return {
            "draws": draws,
            "choose": self._settings.choose,
            **{name: counted[name] for name in ("mean_reward", "success_rate", "errors")},
            "estimates": {k: v for k, v in counted["estimates"].items() if k in counted},
            **{
                f"mean_{name}": sum(row[name] for row in rows) / len(rows)
                for name in ("tokens", "turns", "ratings")
            },
        }

    async def _search(self, task: Task, draws: int, rollouts: Rollouts) -> Row:
        builder = TreeBuilder(task, rollouts)
        if rollouts.forks_cheaply:
            await Search(builder, reads_rewards=False).round(draws)
        else:
            for episode in await builder.start(draws, save=False):
                episode.last.marks[CHANCE] = 1 / draws
        ended = [episode for episode in builder.tree.episodes() if episode.last.done]
        candidates = [episode for episode in ended if episode.last.error is None]
        # A reply that was cut off is no answer. An episode that ran out of turns or crashed stays
        # in: where only a win ends an episode, leaving the others out would choose by the reward.
        answered = [episode for episode in candidates if episode.last.reason not in CUT_OFF]
        try:
            chosen = await choose(answered, self._rate) if answered else (candidates or ended)[0]
        except EnvError as error:
            chosen = Episode([], Turn(error=str(error)))
        reply = chosen.last.message
        return {
            "task": task.id,
            "reward": chosen.reward,
            **{name: getattr(chosen.last, name) for name in _OF_THE_LAST_TURN},
            "reply": write_reply(reply, PYTHON_CALLS) if reply else None,
            "tokens": rollouts.usage.tokens,
            "turns": sum(1 for _ in builder.tree.turns()),
            "ratings": len(answered) if self._rate else 0,
        }


async def choose(episodes: Sequence[Episode], rate: Rate | None) -> Episode:
    """The best-rated episode. The vote on the answers settles a tie, and alone without `rate`."""
    votes: Counter[object] = Counter()
    for episode in episodes:
        votes[_answer(episode)] += episode.last.marks.get(CHANCE, 0.0)
    ratings = [0.0] * len(episodes)
    if rate:
        ratings = await gather(rate(_as_the_agent_saw_it(episode)) for episode in episodes)
    ranks = [
        (rating, votes[_answer(episode)], episode.last.marks.get(CHANCE, 0.0))
        for episode, rating in zip(episodes, ratings, strict=True)
    ]
    return episodes[ranks.index(max(ranks))]


def _answer(episode: Episode) -> object:
    reply = episode.last.message
    if reply is None or reply.tool_calls:
        return effect_of(episode.last)
    return " ".join(final_answer(reply).casefold().split()).rstrip(".")


def _as_the_agent_saw_it(episode: Episode) -> list[Message]:
    """The conversation without the last observation, which may tell the grade."""
    messages = episode.last.conversation()
    return messages[: len(messages) - len(episode.last.observation)]


def _rater(settings: EvalSearch) -> Rate | None:
    if settings.judge:
        judge = settings.judge
        return lambda messages: _judged(judge, messages)
    if not settings.critic:
        return None
    critic = load_object(settings.critic)

    async def rate(messages: list[Message]) -> float:
        try:
            return read_reward(critic(messages), "the critic's value")
        except Exception as error:
            raise UsageError(f"search.critic failed: {located(error)}") from error

    return rate


async def _judged(judge: ChatModel, messages: list[Message]) -> float:
    # As JSON, so that nothing which the agent wrote can pass for another speaker's words.
    shown = json.dumps([[m.role, write_reply(m, PYTHON_CALLS)] for m in messages], indent=1)
    verdict = await judge.reply([Message("system", _TO_THE_JUDGE), Message("user", shown)], seed=0)
    scores = re.findall(r"score\W*(\d+(?:\.\d+)?)", verdict, re.IGNORECASE)
    if not scores:
        raise EnvError(f"The judge {judge.model} gave no score: {verdict[-80:]!r}")
    return float(scores[-1])

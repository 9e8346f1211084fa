"""`forkgym/Tau2-v0`: τ²-bench's conversation between an agent, a user and their tools."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal

from pydantic import PositiveInt

from forkgym.core.errors import EnvError, UsageError, describe
from forkgym.core.messages import Message, ToolCall, ToolSchema
from forkgym.core.rewards import Score
from forkgym.core.settings import checked_options
from forkgym.core.task import SOURCE, Task, digest
from forkgym.envs.builtin.tool_use.tau2 import files
from forkgym.envs.builtin.tool_use.tau2.customer import Customer, is_leaving
from forkgym.envs.builtin.tool_use.tau2.domains.base import result_text
from forkgym.envs.builtin.tool_use.tau2.grading import needs_a_change, official_parts
from forkgym.envs.builtin.tool_use.tau2.judge import Judge
from forkgym.envs.builtin.tool_use.tau2.oracle import oracle
from forkgym.envs.builtin.tool_use.tau2.strict import CHANGE, NO_CHANGE, strict_checks
from forkgym.envs.builtin.tool_use.tau2.tasks import (
    needs_judge,
    read_task,
    scenario_text,
    starting_world,
)
from forkgym.envs.builtin.tool_use.tau2.transcript import Transcript
from forkgym.envs.data import fields
from forkgym.envs.env import Env
from forkgym.envs.registry import register
from forkgym.envs.wrappers.simulated_user import Player

Ending = Literal[
    "user_stop", "agent_stop", "max_steps", "too_many_errors", "agent_error", "user_error"
]
"""τ²-bench's termination reasons. Only an episode with one of the first two is graded."""


@register("forkgym/Tau2-v0")
class Tau2(Env):
    """Serve a simulated customer of an airline, a shop or a phone company, as in τ²-bench."""

    timeout = None  # the user and the judge have their own deadlines, and missing one is an error
    shared = ("task",)
    oracle = staticmethod(oracle)

    @checked_options
    def __init__(
        self,
        *,
        folder: str | os.PathLike[str] | None = None,
        domain: Literal["airline", "retail", "telecom"] | None = None,
        user: Player | None = None,
        judge: Player | None = None,
        scoring: Literal["strict", "official"] = "strict",
        task_set: str = "base",
        solo: bool = False,
        workflow: bool = False,
        max_steps: PositiveInt = 200,
        max_errors: PositiveInt = 10,
    ) -> None:
        """Load a domain, and choose who plays the user and the judge.

        Args:
            folder: Your copy of tau2-bench, or its folder `data/tau2`. It is required.
            domain: The domain, which is required too.
            user: The settings of a chat endpoint, a `function(brief, messages)`, the name of one as
                `FILE.py:function`, or `"script"` for tests. It is required unless `solo` is set.
            judge: The same for the judge, whose function takes `(assertions, messages)`. It is
                required if a task is graded on assertions in natural language, as in retail.
            scoring: `official` pays τ²-bench's reward. `strict` withholds it from an agent that
                idles, guesses or ends the conversation early.
            task_set: A list in `split_tasks.json`, such as `base`, or telecom's `full` or `small`.
            solo: In telecom, give the agent a ticket and the phone's tools, and no user.
            workflow: In telecom, give the agent the support workflow in place of the manual.
            max_steps: The limit on steps. Each message is one, and so are its calls' results.
            max_errors: The number of failed calls, by either side, that ends an episode.

        Raises:
            UsageError: If an option is missing or not valid, or the folder lacks a file.

        Example:
            env = Tau2(folder="tau2-bench", domain="airline", user="script")
        """
        if folder is None or domain is None:
            raise UsageError(
                "Tau2 needs env_args.folder, your copy of tau2-bench, and env_args.domain: "
                "airline, retail or telecom."
            )
        if (solo or workflow) and domain != "telecom":
            raise UsageError("env_args.solo and env_args.workflow are only for telecom.")
        if solo and user is not None:
            raise UsageError("With env_args.solo there is no user. Leave out env_args.user.")
        if not solo and user is None:
            raise UsageError(
                "Tau2 needs a user: env_args.user.model (and .base_url), or env_args.user=script."
            )
        self.home = files.domain_folder(Path(folder).expanduser(), domain)
        self.setting = files.load_setting(self.home, domain, solo=solo, workflow=workflow)
        wording = self.setting.wording
        self.customer = None if user is None else Customer(user, self.setting)
        self.judge = None if judge is None else Judge(judge, wording)
        self.scoring, self.task_set, self.solo = scoring, task_set, solo
        self.max_steps, self.max_errors = max_steps, max_errors
        self.max_turns = max_steps // 2 + 1  # a turn and its answer take two steps at least
        rules = wording.solo.replace("{stop_function_name}", files.DONE) if solo else wording.agent
        self.system_prompt = (
            f"<instructions>\n{rules}\n</instructions>\n"
            f"<policy>\n{self.setting.domain.policy}\n</policy>"
        )

    def load_tasks(self) -> list[Task]:
        return files.own_tasks(self.home, self.task_set)

    def prepare_tasks(self, rows: Sequence[Task]) -> list[Task]:
        def read(row: Task) -> dict[str, Any]:
            task = read_task(row, self.setting)
            if self.solo and not task["ticket"]:
                raise fields.missing(row, "ticket")
            if needs_judge(task) and self.judge is None:
                raise ValueError("a model must judge its nl_assertions. Give env_args.judge.model")
            kind = CHANGE if needs_a_change(task, self.setting) else NO_CHANGE
            return task | {"kind": kind, "solo": self.solo, SOURCE: self.setting.domain.hash}

        return fields.convert(rows, read)

    async def start(self, task: Task) -> str:
        self.world = starting_world(task, self.setting)
        self.transcript = Transcript()
        self.errors = 0
        self.ending: Ending | None = None
        self.fingerprint = task.fingerprint
        if self.solo:
            self.steps = -1  # the original does not count a lone agent's first message
            return f"<ticket>\n{task['ticket']}\n</ticket>"
        self.steps = 0
        first = await self._users_turn()
        if self.ending:
            raise EnvError(f"The user ended the episode before the agent's turn ({self.ending}).")
        return first[0].content

    async def _respond(self, message: Message) -> list[Message]:
        answers = await self._agents_turn(message)
        if self.ending is None:
            return answers
        self.add_details(
            termination_reason=self.ending, official_wording=self.setting.wording.is_official
        )
        if self.ending in ("max_steps", "user_error"):
            self.add_details(official_success=0.0)
            self._running().cut = self.ending
        else:
            self.finish()
        return answers

    async def _agents_turn(self, message: Message) -> list[Message]:
        """Play the agent's message, and return its calls' results or else the user's answer."""
        if self.solo and any(call.name == files.DONE for call in message.tool_calls):
            self._end_step("agent_stop")  # as in the original, the other calls are not run
            return [_result(call, "The episode has ended.") for call in message.tool_calls]
        if message.tool_calls:
            return self._run_calls("assistant", message)
        self.transcript = self.transcript.after(Message("assistant", message.content))
        is_mistake = self.solo or not message.content.strip()
        self._end_step("agent_error" if is_mistake else None)
        return [] if self.ending else await self._users_turn()

    async def _users_turn(self) -> list[Message]:
        """Let the user call tools until it speaks. Returns what it says, unless that is the end."""
        assert self.customer is not None
        brief = scenario_text(self.task)
        while self.ending is None:
            seed = int(self.np_random.integers(2**31))
            message = await self.customer.reply(brief, self.transcript.known_to_user(), seed)
            if message is None:
                self._end_step("user_error")
            elif message.tool_calls:
                self._run_calls("user", message)
            else:
                self.transcript = self.transcript.after(message)
                self._end_step("user_stop" if is_leaving(message) else None)
                if self.ending is None:
                    return [Message("user", message.content)]
        return []

    def _run_calls(self, side: Literal["assistant", "user"], message: Message) -> list[Message]:
        """Run all of a message's calls. The message is one step, and the results are another."""
        results = [self._run(side, call) for call in message.tool_calls]
        said = Message(
            side, message.content, message.tool_calls, provider_data=message.provider_data
        )
        self.transcript = self.transcript.after(said, tuple(results))
        self.errors += sum(result.is_error for result in results)
        self.steps += 1
        self._end_step(None)
        return results

    def _run(self, side: str, call: ToolCall) -> Message:
        if call.error:
            return _error(call, f"this call was not run, because {call.error}.")
        if self.solo and call.name in self.world.user.tools():
            side = "user"
        if call.name not in self.world.toolkit(side).tools():
            return _error(call, f"you have no tool {call.name!r}.")
        try:
            return _result(call, result_text(self.world.run(side, call.name, call.arguments)))
        except (LookupError, ValueError) as refusal:
            return _error(call, str(refusal))
        except Exception as error:  # such as a division by zero
            return _error(call, describe(error))

    def _end_step(self, ending: Ending | None) -> None:
        """Count a step. As in the original, a limit overrides any other ending in the same step."""
        self.steps += 1
        if self.errors >= self.max_errors:
            self.ending = "too_many_errors"
        elif self.steps >= self.max_steps:
            self.ending = "max_steps"
        else:
            self.ending = ending

    async def score(self, answer: str) -> Score:
        """Succeed if every part of the task's `reward_basis` holds, and any strict checks do."""
        if self.ending not in ("user_stop", "agent_stop"):
            self.add_details(official_success=0.0, **{str(self.ending): 1.0})
            return {"success": False}
        parts = official_parts(self.task, self.setting, self.world, self.transcript)
        if needs_judge(self.task) and all(parts.values()):  # otherwise it could change nothing
            parts["NL_ASSERTION"] = await self._verdict()
        is_official = all(parts.values())
        checks = strict_checks(self.task, self.setting, self.transcript)
        success = is_official and (self.scoring == "official" or all(checks.values()))
        self.add_details(
            official_success=float(is_official),
            solved_by_a_change=success and self.task["kind"] == CHANGE,
            reward_breakdown=parts,
            **checks,
        )
        return {"success": success}

    async def _verdict(self) -> bool:
        assert self.judge is not None  # or `prepare_tasks` would have refused the task
        criteria = self.task["evaluation_criteria"]
        verdict = await self.judge.passes(criteria, self.transcript.messages())
        if verdict is None:
            self.add_details(not_judged=1.0)
        return bool(verdict)

    key_holds_history = True  # so a bonus must not count these keys as states

    def state_key(self) -> str:
        seen = (self.transcript.talk, sorted(self.transcript.learned))
        return digest(self.fingerprint, self.world.db.changes(), seen, self.steps, self.errors)

    def _tool_schemas(self) -> list[ToolSchema]:
        return self.setting.agent_tools


def _result(call: ToolCall, text: str) -> Message:
    return Message("tool", text, name=call.name, tool_call_id=call.id)


def _error(call: ToolCall, text: str) -> Message:
    return Message("tool", f"Error: {text}", name=call.name, tool_call_id=call.id, is_error=True)

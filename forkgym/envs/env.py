"""The base of forkgym's text environments."""

import copy
import functools
import inspect
import json
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from typing import Any, ClassVar, Literal, Self, TypeVar

import gymnasium

from forkgym.core.concurrency import DeadlineError, Worker, run_sync
from forkgym.core.crashes import error_for
from forkgym.core.episode_clock import doing
from forkgym.core.errors import CrashError, EnvError, ForkgymError, UsageError
from forkgym.core.loading import located
from forkgym.core.messages import Message, ToolSchema, observation_text
from forkgym.core.rewards import Score, read_reward, read_score
from forkgym.core.syntax.python_calls import PYTHON_CALLS
from forkgym.core.syntax.replies import final_answer, parse_reply
from forkgym.core.task import Task, digest
from forkgym.envs.data.rows import Columns
from forkgym.envs.data.splits import with_role
from forkgym.envs.data.tasks import TaskSource, as_tasks, find_task, load_tasks
from forkgym.envs.forking.forkable import EpisodeState, Forkable, SharedByCopies
from forkgym.envs.forking.replay_log import Record
from forkgym.envs.forking.saving import afork
from forkgym.envs.own_state import copy_arguments, copy_class_state
from forkgym.envs.spaces import Reply, TextSpace

T = TypeVar("T")
Action = str | Message | Mapping[str, Any]
Step = tuple[str, float, bool, bool, dict[str, Any]]


class Env(Forkable):
    """A text environment that can be forked. Write `start` and `score`, and `respond` for dialogue.

    The class docstring is the system prompt. Each of these methods may be async. The blocking ones
    run on the environment's own thread, under the deadline `timeout`.

        class Guess(forkgym.Env):
            def start(self, task):
                return "Guess my number."

            def respond(self, message):
                if message.content == self.task["number"]:
                    self.finish(message.content)
                return "No."

            def score(self, answer):
                return 1.0
    """

    fork_mode: Literal["copy", "replay", "none"] = "copy"
    """How a fork is made: by a deep `copy`, or by a `replay` of the episode's steps.

    `none` forbids forks, and is for environments with outside effects.
    """
    shared: Sequence[str] = ()
    """Attributes that copies share. `close` then runs once, for the last copy."""
    timeout: float | None = 60.0
    """Seconds for one call of a method or a tool. None suits methods with their own deadlines."""
    load_timeout: float | None = 3600.0
    """Seconds for `load_tasks` and `prepare_tasks`, which may download or index a data set."""
    max_turns: int | None = None
    """The turn limit of a run that sets none itself, for episodes that are long by nature."""
    exclusive = False
    """Whether episodes share outside state, so that a run must play them one at a time."""
    system_prompt: str = ""
    worked_examples: Sequence[Message] = ()
    """Messages shown between the system prompt and the task, in each model's own call syntax."""
    task: Task

    _source: ClassVar[TaskSource | None] = None
    _is_closed = False
    _is_closing = False

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        # Here and not in `__init__`, which a subclass may override without calling.
        self = super().__new__(cls)
        vars(self).update(observation_space=TextSpace(), action_space=TextSpace())
        if cls.fork_mode == "replay":  # a replay needs them as they were before any episode
            kwargs = copy_arguments(cls, kwargs)
        self._family = SharedByCopies((args, kwargs), cls._source)
        self._worker = Worker()
        copy_class_state(self, Env)
        return self

    def __init__(self) -> None:
        """Take no options, so that a subclass without a constructor refuses unknown ones."""

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        own = vars(cls)
        if own["__doc__"] and "system_prompt" not in own:
            cls.system_prompt = inspect.cleandoc(own["__doc__"])
        if not hasattr(cls.close, "_managed"):
            cls.close = _managed(cls.close)  # type: ignore[method-assign, assignment]
        if cls.fork_mode not in ("copy", "replay", "none"):
            raise UsageError(f"{cls.__name__}.fork_mode must be 'copy', 'replay' or 'none'.")
        for name, value in own.items():
            method = getattr(value, "__func__", value)
            if not hasattr(method, "_tool_name"):
                continue
            is_plain_method = method is value  # not a static method or a class method
            is_tool_env = hasattr(cls, "_tools")
            if not (is_plain_method and is_tool_env):
                raise UsageError(f"The tool {name} must be a plain method of a forkgym.ToolEnv.")
        if isinstance(cls.shared, str):
            cls.shared = (cls.shared,)

    # What a subclass writes.

    def setup(self) -> Awaitable[None] | None:
        """Acquire resources, once, before the first episode. Release them in `close`."""
        return None

    def start(self, task: Task) -> str | Awaitable[str]:
        """Begin an episode. Every subclass writes this method.

        Args:
            task: A copy of the episode's task, which is also `self.task`.

        Returns:
            The first observation, which the model sees as a user message.
        """
        raise NotImplementedError("the environment has no start method")

    def respond(self, message: Message) -> str | Awaitable[str | None] | None:
        """Answer a reply of the model. By default the first reply is the final answer.

        Args:
            message: The model's reply.

        Returns:
            The next observation. It may be None after a call of `finish`.
        """
        self.finish(final_answer(message))
        return None

    def score(self, answer: str) -> Score | Awaitable[Score]:
        """Score an episode that `finish` has ended.

        Args:
            answer: The text that was given to `finish`.

        Returns:
            A number, which is a success at 1 or more. Or a dict of named rewards, which are added
            up, and a `"success"` entry that is true or false.
        """
        raise NotImplementedError("the environment has no score method")

    def load_tasks(self) -> Iterable[Mapping[str, Any]]:
        """Return all tasks, by default those given to `register`. A `split` field divides them."""
        return () if self._family.source is None else self._read_source(self._family.source)

    def _read_source(
        self, source: TaskSource, columns: Columns | None = None, encoding: str | None = None
    ) -> list[Task]:
        """Read a source's rows. An environment with files of a special kind reads them itself."""
        return load_tasks(source, columns, encoding)

    def prepare_tasks(self, rows: Sequence[Task]) -> Iterable[Mapping[str, Any]]:
        """Check and reshape the rows of a task source, once, before any episode.

        Args:
            rows: The rows as they were read. The method must also accept its own output here.

        Returns:
            The tasks that `start` will be given.
        """
        return rows

    def state_key(self) -> str:
        """A key for the current state, by which credit rules can match turns across episodes.

        Two keys may be equal only where the hidden state and all that the agent has learned are
        equal. A key must not tell whether the episode can still be won. The default hashes the
        history.
        """
        return self._running().history

    def snapshot(self) -> Mapping[str, Any] | Awaitable[Mapping[str, Any]]:
        """Save the attributes that a fork cannot deep-copy, as plain data by attribute name."""
        return {}

    def restore(self, snapshot: Mapping[str, Any]) -> Awaitable[None] | None:
        """Rebuild the attributes that `snapshot` saved, in a new copy that has all the others."""
        if snapshot:
            raise NotImplementedError("the environment has a snapshot method but no restore")
        return None

    # What a subclass calls.

    def reward(self, amount: float, name: str = "reward") -> None:
        """Add to the current turn's reward.

        Args:
            amount: The reward, which may be negative.
            name: The part of the reward that it is recorded under.

        Raises:
            EnvError: If `amount` is not a number within 1e12 of 0.
        """
        amount = read_reward(amount, name)
        rewards = self._running().rewards
        rewards[name] = rewards.get(name, 0.0) + amount

    def add_details(self, **values: Any) -> None:
        """Store values with the current turn. They earn no reward, and the model never sees them.

        Args:
            **values: JSON data by name. A run's summary averages the numbers.

        Raises:
            EnvError: If a value is not JSON data.
        """
        try:
            self._running().details.update(json.loads(json.dumps(values, allow_nan=False)))
        except (TypeError, ValueError) as error:
            raise CrashError(f"Details must be JSON data: {error}.") from None

    def finish(self, answer: str = "") -> None:
        """End the episode with this turn, and have `score` judge `answer`."""
        self._running().answer = "" if answer is None else answer

    def recorded(self, function: Callable[..., T], *args: Any) -> T:
        """Call something outside the environment, such as a user or a judge, and log its reply.

        A fork by replay gets the logged reply, and does not call the function again.

        Args:
            function: A blocking or async function.
            *args: Its arguments.

        Returns:
            What the function returns, which must be awaited if the function is async.

        Example:
            verdict = self.recorded(ask_judge, answer)
        """
        if self._record is None:
            return function(*args)
        reply: T = self._record.ask(function, *args)
        return reply

    # Gymnasium's interface, and its async twin.

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[str, dict[str, Any]]:
        """Start an episode, as in Gymnasium. Async code must await `areset` instead.

        Args:
            seed: The seed of `self.np_random`.
            options: Its `"task"` is a row, an id or an index. Without one, the seed picks a task.

        Returns:
            The first observation, and an info dict with `messages`, `tools` and `state_key`.

        Raises:
            UsageError: If no task has that id or index.
            EnvError: If `setup` or `start` fails.

        Example:
            observation, info = env.reset(seed=0, options={"task": {"number": "7"}})
        """
        return run_sync(self.areset(seed=seed, options=options))

    def step(self, action: Action) -> Step:
        """Play one reply, as in Gymnasium. Async code must await `astep` instead.

        Args:
            action: A `Message`, its dict, or text in which tool calls are written as in Python.

        Returns:
            The observation, the reward, `terminated`, `truncated` and an info dict. The dict has
            the keys of `reset`, the reward's parts as `rewards`, and at the end `success`.

        Raises:
            gymnasium.error.ResetNeeded: If no episode is running.
            EnvError: If `respond` or `score` fails.

        Example:
            observation, reward, terminated, truncated, info = env.step("7")
        """
        return run_sync(self.astep(action))

    def close(self) -> Any:
        """Release what `setup` acquired."""

    async def areset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[str, dict[str, Any]]:
        """The async form of `reset`."""
        with self._playing():
            return await self._reset(seed, options)

    async def astep(self, action: Action) -> Step:
        """The async form of `step`."""
        with self._playing():
            return await self._step(action)

    async def afork(self, seed: int | None = None) -> Self:
        """The async form of `forkgym.fork`, for this environment without its wrappers."""
        return await afork(self, seed)

    async def aclose(self) -> None:
        """The async form of `close`. With `shared` attributes, only the last copy runs `close`."""
        if self._is_closed:
            return
        self._is_closed = True
        self._family.members -= 1
        self._progress = None
        if self.shared and self._family.members:
            return  # copies still use the shared attributes, and their thread
        try:
            if self._worker.stuck:
                self._worker = Worker()
            overrides_close = inspect.unwrap(type(self).close) is not Env.close
            if self._is_set_up and overrides_close:
                self._is_closing = True
                with self._playing():
                    await self._hook(self.close)
        finally:
            self._is_closing = self._is_set_up = False
            self._worker.stop()

    # The inside.

    async def _reset(
        self, seed: int | None, options: dict[str, Any] | None
    ) -> tuple[str, dict[str, Any]]:
        super().reset(seed=seed)
        self._progress = None
        if self._worker.stuck:
            self._worker = Worker()
            self._is_set_up = False
        if self._is_closed:
            self._is_closed = False
            self._family.members += 1
        if not self._is_set_up:
            rng_state = self.np_random.bit_generator.state
            await self._hook(self.setup)
            self.np_random.bit_generator.state = rng_state  # every episode starts alike
            self._is_set_up = True
        task = await self._pick((options or {}).get("task"))
        self.task = copy.deepcopy(task)  # an episode may change it
        is_replaying = self._record is not None and self._record.replaying
        if self.fork_mode == "replay" and not is_replaying:
            self._record = Record(self.np_random.bit_generator.state, copy.deepcopy(task))
            self._record.settings = self._assignments()
        self._progress = progress = EpisodeState(task.fingerprint)
        try:
            first = await self._hook(self.start, self.task)
            if not isinstance(first, str):
                raise EnvError(f"start must return text, not {first!r:.80}.")
        except BaseException:
            self._progress = None
            raise
        if hidden := vars(self).keys() & {"reward", "finish", "score", "respond", "state_key"}:
            name = min(hidden)
            raise UsageError(f"self.{name} hides the method Env.{name}. Rename the attribute.")
        if self._record:
            self._record.first = first
        progress.history = digest(progress.history, first)
        system = [Message("system", self.system_prompt)] if self.system_prompt else []
        try:
            examples = [Message.from_dict(message) for message in self.worked_examples]
        except (ValueError, TypeError, AttributeError) as error:
            raise UsageError(f"worked_examples must be messages: {error}") from None
        return first, await self._info([*system, *examples, Message("user", first)])

    async def _step(self, action: Action) -> Step:
        progress = self._running()
        if isinstance(action, Reply):
            action = action.message
        elif isinstance(action, str):
            action = parse_reply(action, PYTHON_CALLS, self._tool_schemas())
        message = Message.from_dict(action)
        success = None
        try:
            replies = await self._respond(message)
            if progress.answer is not None:
                with doing("grading"):
                    success = await self._grade(progress.answer)
            observation = observation_text(replies)
            calls = [(c.name, c.arguments, c.text) for c in message.tool_calls]
            progress.history = digest(progress.history, message.content, calls, observation)
            info = await self._info(replies)
        except BaseException:
            progress.done = True
            raise
        terminated = progress.answer is not None
        truncated = progress.cut is not None and not terminated
        progress.done = terminated or truncated
        info["rewards"] = progress.rewards
        progress.rewards = {}
        if progress.details:
            info["details"] = progress.details
            progress.details = {}
        if progress.done:
            info["success"] = bool(success)
        if progress.cut:
            info["reason"] = progress.cut
        step = (observation, float(sum(info["rewards"].values())), terminated, truncated)
        if self._record:
            self._record.events.append((message, step))
        return (*step, info)

    @property
    def _has_snapshot(self) -> bool:
        return type(self).snapshot is not Env.snapshot

    async def _take_snapshot(self) -> Any:
        return await self._hook(self.snapshot)

    async def _restore_snapshot(self, snapshot: Mapping[str, Any]) -> None:
        await self._hook(self.restore, snapshot)

    def _tool_schemas(self) -> list[ToolSchema]:
        return []

    async def _respond(self, message: Message) -> list[Message]:
        try:
            reply = await self._hook(self.respond, message)
        except DeadlineError:
            self._running().cut = "timeout"
            return []
        if reply is None and self._running().answer is not None:
            return []
        if not isinstance(reply, str):
            raise CrashError(f"respond must return text or call finish, but gave {reply!r:.80}.")
        return [Message("user", reply)]

    async def _grade(self, answer: str) -> bool:
        try:
            score = await self._hook(self.score, answer)
        except DeadlineError:
            # A failure and not an error, or a policy could learn to stall its way out of a penalty.
            self._running().cut = "score_timeout"
            return False
        rewards, success = read_score(score)
        for name, amount in rewards.items():
            self.reward(amount, name)
        return success

    async def _info(self, messages: list[Message]) -> dict[str, Any]:
        key = self._running().history
        if type(self).state_key is not Env.state_key and not self._worker.stuck:
            key = str(await self._hook(self.state_key))
        return {
            "messages": [message.to_dict() for message in messages],
            "tools": _copied(self._tool_schemas()),  # a wrapper may edit them
            "state_key": key,
        }

    async def _hook(self, method: Callable[..., Any], *args: Any) -> Any:
        """Run one of the subclass's methods, and turn an exception into an `EnvError`."""
        name = f"{type(self).__name__}.{method.__name__}"
        try:
            return await self._worker.call(method, *args, timeout=self.timeout)
        except DeadlineError as error:
            raise DeadlineError(f"{name} failed: {error}") from None
        except ForkgymError:
            raise
        except Exception as error:
            raise error_for(error, f"{name} failed: {located(error)}") from error

    def _running(self) -> EpisodeState:
        if self._progress is None or self._progress.done:
            raise gymnasium.error.ResetNeeded("No episode is running: call reset first.")
        return self._progress

    async def _pick(self, choice: object) -> Task:
        if isinstance(choice, Task) and choice.prepared:
            return choice
        if isinstance(choice, Mapping):
            rows = [Task(choice)]
            tasks: list[Task] = await self._worker.call(
                prepare, self, rows, timeout=self.load_timeout
            )
            return tasks[0]
        if self._family.tasks is None:
            self._family.tasks = await self._worker.call(prepare, self, timeout=self.load_timeout)
        tasks = self._family.tasks or []
        if choice is not None:
            return find_task(tasks, choice)
        pool = with_role(tasks, "train") or tasks
        return pool[self.np_random.integers(len(pool))] if pool else Task()


def prepare(env: Env, rows: Sequence[Task] | None = None) -> list[Task]:
    """Pass `rows`, or else the environment's own tasks, through its `prepare_tasks`."""
    tasks = list(as_tasks(env.load_tasks()) if rows is None else rows)
    if tasks and type(env).prepare_tasks is not Env.prepare_tasks:
        tasks = as_tasks(env.prepare_tasks(tasks))
        if not tasks:
            raise UsageError(f"{type(env).__name__}.prepare_tasks left no tasks.")
    for task in tasks:
        task.prepared = True
    return tasks


def _copied(data: Any) -> Any:
    """Deep-copy JSON data. `copy.deepcopy` would take several times as long, at every turn."""
    if isinstance(data, dict):
        return {key: _copied(value) for key, value in data.items()}
    return [_copied(item) for item in data] if isinstance(data, list) else data


def _managed(close: Callable[[Any], Any]) -> Callable[[Env], Any]:
    """Wrap a subclass's `close` so that it goes through `aclose`.

    It then runs once, on the environment's thread, and not while a copy uses shared attributes.
    """

    @functools.wraps(close)
    def managed(self: Env) -> Any:
        return close(self) if self._is_closing else run_sync(self.aclose())

    managed._managed = True  # type: ignore[attr-defined]
    return managed

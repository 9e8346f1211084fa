"""The settings of a run. A flag and a top-level key of a config file have the same name."""

from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, field_validator, model_validator

from forkgym.agents.context import Context
from forkgym.agents.settings import Chat, Vllm
from forkgym.core.llm_client.makers import CHAT_BACKENDS, ChatBackend
from forkgym.core.llm_client.settings import ServerSettings
from forkgym.core.protocols import OWN_TEACHERS
from forkgym.core.sampling import Sampling
from forkgym.core.settings import Settings, check_url
from forkgym.engine.settings import Compute, Learning
from forkgym.envs.chat_model import ChatModel

MIX = "mix"
"""The `env` of a run that has several."""
AGENT_ENV = "agent"
"""The `env` of a run whose episodes the user's own agent plays."""
NO_ENV = "none"
"""The `env` of a supervised run that only reads files."""
_MOST_STOPS = 4
_ONE_OR_MORE = BeforeValidator(lambda value: [value] if isinstance(value, str) else value)
_ONE_OR_MORE_NUMBERS = BeforeValidator(
    lambda value: [value] if isinstance(value, int | str) else value
)


class Budgets(Settings):
    """The limits of an episode, and how its turns are sampled.

    An episode that reaches a limit ends truncated, and keeps the rewards it has.
    """

    max_turns: int = Field(16, ge=1)
    max_episode_tokens: int | None = Field(None, ge=1)
    """Tokens that the model may write in one episode."""
    max_context: int | None = Field(None, ge=2)
    """The most tokens of prompt and reply together; by default the model's or server's limit."""
    sampling: Sampling = Field(default_factory=Sampling)
    context: Context = Field(default_factory=Context)
    concurrency: int = Field(32, ge=1)
    """Episodes in progress at once. It changes no random draw."""
    cue: str | None = Field(None, min_length=1)
    """Text that follows each task, for a model that was trained to act on it."""
    grade_cut_off: bool = False
    """In an evaluation, grade the text of a reply that `max_tokens` or the context cut off."""

    @model_validator(mode="after")
    def _has_room(self) -> Self:
        self.check_room(self.max_context)
        return self

    def check_room(self, limit: int | None) -> None:
        """Raise `ValueError` if `limit` tokens of context are too few for the context strategy."""
        if self.context.strategy != "full" and limit:
            longest = self.context.longest(limit, self.sampling.max_tokens) or 0
            room = self.context.least_room(limit, self.sampling.max_tokens)
            if not 0 < longest <= limit - room:
                raise ValueError(
                    f"The context of {limit} tokens must hold a prompt and {room} for "
                    "the replies. Lower sampling.max_tokens, or context.tokens or summary_tokens"
                )

    @property
    def summary_sampling(self) -> Sampling:
        """The sampling settings for a summary. They have no stop strings, which are for actions."""
        own = {"max_tokens": self.context.summary_tokens, "stop": ()}
        return self.sampling.model_copy(update=own)

    @property
    def turn_tokens(self) -> int:
        """The most tokens that the model may write for one turn, including a summary before it."""
        replies = [self.sampling.max_tokens]
        if self.context.summarises:
            replies.append(self.context.summary_tokens)
        return sum(min(budget, self.max_context or budget) for budget in replies)

    @property
    def episode_tokens(self) -> int:
        """The most tokens that these budgets allow the model to write in an episode."""
        most = self.max_turns * self.turn_tokens
        return min(most, self.max_episode_tokens or most)


class Member(Settings):
    """One environment of a mix."""

    env: str = Field(min_length=1)
    name: str | None = None
    weight: float = Field(1, gt=0)
    """Its share of the training tasks, against the others' weights."""
    env_args: dict[str, Any] = Field(default_factory=dict)
    wrappers: list[dict[str, Any]] = Field(default_factory=list)
    data: str | None = None
    eval_data: str | None = None
    columns: dict[str, str] = Field(default_factory=dict)
    encoding: str | None = Field(None, min_length=1)


class Ray(Settings):
    """The settings for playing episodes on Ray workers."""

    workers: int = Field(0, ge=0)
    """Actors that play the episodes, with their environments. 0 is this process."""
    address: str | None = None
    """The address of the Ray cluster. By default a new cluster is started on this machine."""

    @model_validator(mode="after")
    def _has_workers(self) -> Self:
        if self.address and not self.workers:
            raise ValueError("address has no effect without workers")
        return self


class RunConfig(Budgets):
    """The settings that training and evaluation share: the environment, model and backend."""

    benchmark: str | None = None
    """A name from `forkgym list`, which supplies the environment, the data and their settings."""
    env: str = Field(min_length=1)
    env_args: dict[str, Any] = Field(default_factory=dict)
    wrappers: list[dict[str, Any]] = Field(default_factory=list)
    """The environment's wrappers, innermost first. Each has a `name` and its arguments."""
    data: str | None = None
    columns: dict[str, str] = Field(default_factory=dict)
    """For each field that the environment reads, the column of the data that holds it."""
    encoding: str | None = Field(None, min_length=1)
    """The encoding of task files that are not UTF-8, such as `cp1252`."""
    mix: list[Member] = Field(default_factory=list)
    agent: str | tuple[str, ...] | None = Field(None, min_length=1)
    """In place of `env`: a function as `FILE.py:name`, or the words of a command."""
    agent_timeout: float = Field(600, gt=0)
    """Seconds for an agent's episode, not counting its waits for the model."""
    model: str = Field(min_length=1)
    backend: Literal["local", "vllm", ChatBackend] = "local"
    base_url: str | None = None
    seed: int = 0
    out: str | None = Field(None, min_length=1)
    chat: Chat = Field(default_factory=Chat)
    server: ServerSettings = Field(default_factory=ServerSettings)
    vllm: Vllm = Field(default_factory=Vllm)
    ray: Ray = Field(default_factory=Ray)
    compute: Compute = Field(default_factory=Compute)

    @model_validator(mode="before")
    @classmethod
    def _one_env_or_a_mix(cls, values: Any) -> Any:
        if not (isinstance(values, dict) and values.get("mix")):
            return values
        names_an_env = values.get("env", MIX) != MIX
        if names_an_env or any(map(values.get, ("env_args", "columns", "encoding"))):
            raise ValueError(
                "With a mix, give env, env_args, columns and encoding in each member's table"
            )
        return values | {"env": MIX}

    @model_validator(mode="before")
    @classmethod
    def _an_env_or_an_agent(cls, values: Any) -> Any:
        if not (isinstance(values, dict) and "agent" in values):
            return values
        if values.get("env", AGENT_ENV) != AGENT_ENV or values.get("mix"):
            raise ValueError("An agent takes the place of the environment. Give one of them")
        return values | {"env": AGENT_ENV}

    @model_validator(mode="after")
    def _leaves_the_loop_to_the_agent(self) -> Self:
        if not self.agent:
            return self
        attempts = getattr(self, "attempts", None)  # only an evaluation has this setting
        is_set = {
            "env_args": bool(self.env_args),
            "wrappers": bool(self.wrappers),
            "cue": bool(self.cue),
            "grade_cut_off": self.grade_cut_off,
            "context": self.context.strategy != "full",
            "attempts": attempts is not None and attempts.count > 1,
        }
        for name in is_set:
            if is_set[name]:
                raise ValueError(f"An agent runs its own loop, so {name} would have no effect")
        return self

    @model_validator(mode="after")
    def _server_matches_backend(self) -> Self:
        if self.backend == "vllm" and bool(self.base_url) == bool(self.vllm.start):
            raise ValueError(
                "The vllm backend needs --base-url, such as http://localhost:8000/v1, or else "
                "vllm.start=1"
            )
        if self.backend == "vllm" and len(self.sampling.stop) > _MOST_STOPS:
            raise ValueError(f"vLLM takes at most {_MOST_STOPS} strings in sampling.stop")
        if self.backend != "vllm" and self.vllm != Vllm():
            raise ValueError("The vllm settings need --backend vllm")
        if self.ray.workers and getattr(self, "max_cost", None) is not None:
            raise ValueError("max_cost cannot be kept across Ray's workers")
        if self.backend == "local" and self.base_url:
            raise ValueError("The local backend uses no server. Drop base_url or backend")
        if self.base_url is not None:
            # Checked here and not as a field, whose complaint would repeat a secret in it.
            check_url(self.base_url, "base_url", "v1")
        return self

    @model_validator(mode="after")
    def _chat_fields_have_an_effect(self) -> Self:
        for name in ("reasoning_effort", "extra_body"):
            if getattr(self.server, name) and self.backend not in CHAT_BACKENDS:
                raise ValueError(
                    f"server.{name} is for a chat endpoint. With the {self.backend} backend, give "
                    "the chat template its variables in chat.template_args"
                )
        for name in self.server.extra_body:
            if name in Sampling.model_fields:  # or the trees would record another value
                raise ValueError(f"Give sampling.{name} in place of server.extra_body.{name}")
        return self


class Attempts(Settings):
    """Each sample may be a series of attempts, in which the later ones learn from the earlier."""

    count: int = Field(1, ge=1)
    method: Literal["reflect", "icrl", "icrl_choice"] = "reflect"
    max_chars: int = Field(8000, ge=100)
    """The most characters of a prompt about earlier attempts. The oldest are dropped first."""

    @model_validator(mode="after")
    def _has_a_use(self) -> Self:
        if self.count == 1 and self.method != "reflect":
            raise ValueError("with a count of 1 the method has no effect")
        return self


class EvalSearch(Settings):
    """A search on each task of an evaluation, whose score is reported beside the plain one."""

    draws: Annotated[tuple[Annotated[int, Field(ge=1)], ...], _ONE_OR_MORE_NUMBERS] = ()
    """The replies that are drawn at each turn. Each number gives a score of its own."""
    critic: str | None = Field(None, pattern=r".:\w+$")
    """A function as `FILE.py:name`, which rates a branch's messages. By default branches vote."""
    judge: ChatModel | None = None
    """A model that rates each branch, in place of the vote."""

    @property
    def choose(self) -> str:
        """The name of the way in which a branch is chosen."""
        if self.judge:
            return "judge"
        return "critic" if self.critic else "vote"

    @model_validator(mode="after")
    def _has_one_chooser(self) -> Self:
        if self.critic and self.judge:
            raise ValueError("Give critic or judge, not both")
        if (self.critic or self.judge) and not self.draws:
            raise ValueError("Give draws, or there is no search")
        return self


class Holdout(Settings):
    """How a training run holds tasks out of its data. An evaluation of it then plays no others."""

    tasks: int = Field(64, ge=0)
    """The training's `validation.tasks`."""
    seed: int = 0
    """The seed by which the training chooses them."""


class EvalConfig(RunConfig):
    """The settings of an evaluation."""

    samples: int = Field(1, ge=1)
    """Episodes per task."""
    limit: int | None = Field(None, ge=1)
    """Take only the first tasks."""
    shuffle: bool = False
    """Put the tasks in a random order first, by the seed."""
    split: str | None = None
    holdout: Holdout | None = None
    """It is taken from the training config or the run that is evaluated."""
    by: Annotated[tuple[str, ...] | None, _ONE_OR_MORE] = None
    """The tasks' fields to break the scores down by."""
    max_cost: float | None = Field(None, ge=0)
    require: Annotated[tuple[str, ...], _ONE_OR_MORE] = ()
    max_error_rate: float | None = Field(None, ge=0, le=1)
    attempts: Attempts = Field(default_factory=Attempts)
    search: EvalSearch = Field(default_factory=EvalSearch)
    trust: bool = False
    """Run the code that the model's folder names, even if someone else wrote that folder."""

    @model_validator(mode="after")
    def _can_search(self) -> Self:
        if self.search.draws and self.max_cost is not None:
            raise ValueError("max_cost would leave a search unfinished. Lower limit instead")
        if self.search.draws and not self.sampling.temperature:
            raise ValueError("At a temperature of 0 all of a search's draws would be equal")
        return self


class Validation(Settings):
    """Held-out tasks are played before training, after it, and every so often."""

    tasks: int = Field(64, ge=0)
    """The most held-out tasks to play; 0 turns validation off."""
    samples: int = Field(1, ge=1)
    every: int = Field(10, ge=0)
    """Steps between validations; 0 is only before and after."""
    temperature: float | None = Field(None, ge=0)
    """The sampling temperature; by default the one used in training."""
    end_on_best: bool = False
    """If the last validation is clearly below the best, the best checkpoint is the run's model."""


class Guiding(Settings):
    """The guide, which recipes such as `auto` and `jump_start` use where the model fails."""

    source: str = Field("auto", min_length=1)
    """`oracle`, a run's folder or a file of trees, or `none`. `auto` is the oracle, if any."""
    endpoint: ChatModel | None = None
    """A stronger model, in place of `source`."""

    @model_validator(mode="after")
    def _is_one_guide(self) -> Self:
        if self.endpoint and self.source != "auto":
            raise ValueError("Give source or endpoint, not both")
        return self


class Replay(Settings):
    """The store of a run's latest trees, and how many of them are trained on again."""

    trees: int = Field(0, ge=0)
    """Stored trees that join each step's new ones."""
    size: int = Field(128, ge=1)
    """The most trees in the store."""
    megabytes: float = Field(64, gt=0)
    """The most that the store may add to a checkpoint."""


class Stage(Settings):
    """A stretch of a training run. What it leaves unset is as in the run's own settings."""

    steps: int = Field(ge=1)
    weights: dict[str, Annotated[float, Field(gt=0)]] = Field(default_factory=dict)
    """The weights of a mix's members by name. A member that is not named is not trained on."""
    max_turns: int | None = Field(None, ge=1)
    max_episode_tokens: int | None = Field(None, ge=1)
    episodes: int | None = Field(None, ge=2)
    """In place of `growth.episodes`."""


class WarmStart(Settings):
    """Supervised steps on demonstrations, before RL. It is off unless it has a length."""

    steps: int = Field(0, ge=0)
    epochs: float | None = Field(None, gt=0)
    """In place of `steps`: passes over the demonstrations."""
    tasks_per_step: int = Field(16, ge=1)
    """Demonstrations in a step."""
    demonstrations: Annotated[tuple[str, ...], _ONE_OR_MORE] = ()
    """Run folders, files of trees or of chats, and `oracle`, which is the default."""
    min_reward: float | None = None
    """The reward that makes a played episode a good demonstration, in place of its success."""
    lr: float | None = Field(None, gt=0)
    """The learning rate of the supervised steps; by default `learner.lr`."""
    lr_schedule: tuple[tuple[int, float], ...] = ()
    """Like `learner.lr_schedule`, which counts only the updates of RL."""

    @property
    def is_on(self) -> bool:
        return bool(self.steps or self.epochs)

    @field_validator("lr_schedule")
    @classmethod
    def _is_a_schedule(cls, points: Any) -> Any:
        return Learning(lr_schedule=points).lr_schedule

    @model_validator(mode="after")
    def _has_one_length(self) -> Self:
        if self.steps and self.epochs:
            raise ValueError("Give steps or epochs, not both")
        given = self.model_fields_set
        if given and not given & {"steps", "epochs"}:
            raise ValueError("Give steps or epochs, or there is no warm start")
        return self


class TrainConfig(RunConfig):
    """The settings of a training run, whether reinforcement learning or supervised."""

    algo: str = "graph"
    """The recipe. `resolve` makes it `auto` where neither it nor any of its parts is set."""
    steps: int = Field(20, ge=0)
    epochs: float | None = Field(None, gt=0)
    """In place of `steps`: passes over the tasks or, in a supervised run, the demonstrations."""
    tasks_per_step: int = Field(4, ge=1)
    tokens_per_task: int | None = Field(None, ge=1)
    """Sampled tokens after which a task's tree starts no new episode or fork."""
    staleness: int = Field(0, ge=0)
    """How many steps the weights that sampled a token may lag behind. 0 is synchronous."""
    eval_data: str | None = None
    time_limit: float | None = Field(None, gt=0)
    """Seconds after which no new step starts. The run is then validated and saved as usual."""
    token_limit: int | None = Field(None, ge=1)
    """Sampled tokens, over all of the run's steps, after which no new step starts."""
    patience: int = Field(0, ge=0)
    """Stop after this many steps in a row that had nothing to teach. 0 never stops."""
    checkpoint_every: int | None = Field(None, ge=1)
    """Steps between checkpoints; by default 1 for LoRA and 10 for full weights."""
    keep_checkpoints: int = Field(2, ge=1)
    """How many of the latest checkpoints to keep, beside the best one."""
    growth: dict[str, Any] = Field(default_factory=dict)
    credit: dict[str, Any] = Field(default_factory=dict)
    loss: dict[str, Any] = Field(default_factory=dict)
    schedule: dict[str, Any] = Field(default_factory=dict)
    shaping: dict[str, Any] = Field(default_factory=dict)
    """Each shaper's settings by its label, in order. False leaves out a shaper of the recipe."""
    curriculum: dict[str, Any] = Field(default_factory=dict)
    teacher: str | None = Field(None, min_length=1)
    """A model, or `self` or `start` for the trained model with its current or its first weights."""
    note: dict[str, Any] = Field(default_factory=dict)
    demonstrations: Annotated[tuple[str, ...], _ONE_OR_MORE] = ()
    """Run folders, files of trees or of chats, and `oracle`, which is the default."""
    min_reward: float | None = None
    """The reward that makes a played episode a good demonstration, in place of its success."""
    track: Annotated[tuple[Literal["tensorboard", "wandb"], ...], _ONE_OR_MORE] = ()
    """The trackers that get a copy of the metrics."""
    guide: Guiding = Field(default_factory=Guiding)
    replay: Replay = Field(default_factory=Replay)
    stages: list[Stage] = Field(default_factory=list)
    """Stretches of the run, in order. Their steps are its length, unless `steps` is given."""
    warm_start: WarmStart = Field(default_factory=WarmStart)
    learner: Learning = Field(default_factory=Learning)
    validation: Validation = Field(default_factory=Validation)

    @property
    def teacher_model(self) -> str | None:
        """The teacher, if it is a second model that has to be loaded."""
        return None if self.teacher in OWN_TEACHERS else self.teacher

    @field_validator("backend")
    @classmethod
    def _gives_tokens(cls, backend: str) -> str:
        if backend in CHAT_BACKENDS:
            raise ValueError("a chat endpoint gives no token ids to train on. Use local or vllm")
        return backend

    @field_validator("shaping")
    @classmethod
    def _are_sections(cls, shaping: dict[str, Any]) -> dict[str, Any]:
        for label, section in shaping.items():
            if not isinstance(section, dict | bool):
                raise ValueError(
                    f"{label} must be true, false or a table, as in shaping.overlong.limit = 1000"
                )
        return shaping

    @model_validator(mode="after")
    def _is_on_policy(self) -> Self:
        if self.epochs and "steps" in self.model_fields_set:
            raise ValueError("Give steps or epochs, not both")
        if self.epochs and self.stages:
            raise ValueError("Stages count steps, so give no epochs")
        if self.grade_cut_off:
            raise ValueError("grade_cut_off is for evaluations. It would teach a model not to stop")
        if self.sampling.reshapes or not self.sampling.temperature:
            raise ValueError(
                "Training needs samples from the model's own distribution: a temperature above 0, "
                "and no top_p, top_k, min_p or repetition_penalty"
            )
        if self.vllm.sleep and self.staleness:
            raise ValueError("A server that sleeps cannot sample ahead. Unset staleness")
        return self

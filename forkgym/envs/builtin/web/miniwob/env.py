"""`forkgym/MiniWoB-v0`: the small web tasks of MiniWoB++ (Liu et al., 2018), in Chromium."""

import functools
import importlib.metadata
import importlib.util
import mimetypes
import os
from collections.abc import Awaitable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any

from pydantic import Field, PositiveInt

from forkgym.core.errors import EnvError, UsageError, require, suggest
from forkgym.core.messages import Message, ToolCall
from forkgym.core.rewards import Score
from forkgym.core.settings import checked_options
from forkgym.core.task import Task, digest
from forkgym.envs.builtin.web import scripting
from forkgym.envs.builtin.web.browser import find_chromium
from forkgym.envs.builtin.web.browser_tab import BrowserTab
from forkgym.envs.builtin.web.browsing import Browsing
from forkgym.envs.builtin.web.miniwob.scripts import SCRIPTS
from forkgym.envs.builtin.web.miniwob.unsolvable import UNSOLVABLE
from forkgym.envs.builtin.web.site import Request, Response
from forkgym.envs.data import fields
from forkgym.envs.registry import register

_TICK = 1000
"""The milliseconds by which a page's clock moves after each action."""
_FIRST_TRAINING_SEED = 1_000_000
# The view leaves out the request, which is given separately, and the benchmark's own display.
_SKIPPED = "#query, #reward-display, #sync-task-cover, #click-canvas"
_START = """([seed, mode]) => {
  addEventListener("submit", event => event.preventDefault());  // it would load the page anew
  core.endEpisode(0);
  core.setDataMode(mode);
  Math.seedrandom(seed);
  core.EPISODE_MAX_TIME = 1e9;
  core.startEpisodeReal();
  const said = core.getUtterance();
  const swatches = [...document.querySelectorAll("#query *")]
    .map(element => forkgym.look(element, getComputedStyle(element))).filter(Boolean);
  // Some pages add the answer's fields to the utterance.
  return [said.utterance ?? said, ...swatches.map(colour => `(${colour})`)].join(" ");
}"""
_REWARD = "() => WOB_DONE_GLOBAL ? WOB_RAW_REWARD_GLOBAL : null"


@register("forkgym/MiniWoB-v0")
class MiniWoB(Browsing):
    """Do the task on the web page by acting on its numbered elements. The page ends the task
    itself. A reply without a call gives up."""

    fork_mode = "replay"
    max_turns = 30
    tab: BrowserTab | None = None

    @checked_options
    def __init__(
        self,
        *,
        kinds: Annotated[Sequence[str], Field(min_length=1)] | None = None,
        negative_rewards: bool = False,
        chromium: str | os.PathLike[str] | None = None,
        window: PositiveInt = 80,
        train_seeds: PositiveInt = 100,
        test_seeds: Annotated[int, Field(ge=1, le=_FIRST_TRAINING_SEED)] = 10,
    ) -> None:
        """Choose the kinds of task, and how many seeds of each to play.

        Args:
            kinds: The names of the tasks, such as `click-button`. The default is all that are not
                in `UNSOLVABLE`.
            negative_rewards: Whether a page's negative reward is paid. By default it becomes 0,
                since giving up earns 0, and would otherwise pay better than a wrong try.
            chromium: The browser's program. The default is `$FORKGYM_CHROMIUM`, or one on `PATH`.
            window: How many lines of a page are shown at once.
            train_seeds: The number of training seeds for each kind. They count from 1,000,000.
            test_seeds: The number of test seeds for each kind. They count from 0.

        Raises:
            UsageError: If the `[miniwob]` extra or Chromium is missing, or an option is not valid.

        Example:
            env = MiniWoB(kinds=["click-button", "login-user"])
        """
        require("miniwob", "MiniWoB", "miniwob")
        self.program = find_chromium(chromium, "MiniWoB", "miniwob")
        for kind in kinds or ():
            if kind not in all_kinds():
                raise UsageError(f"MiniWoB has no task {kind!r}. {suggest(kind, all_kinds())}")
        solvable = [kind for kind in all_kinds() if kind not in UNSOLVABLE]
        self.kinds = [*dict.fromkeys(kinds or solvable)]
        self.negative_rewards, self.window = negative_rewards, window
        training = range(_FIRST_TRAINING_SEED, _FIRST_TRAINING_SEED + train_seeds)
        self.seeds = {"train": training, "test": range(test_seeds)}

    def load_tasks(self) -> Iterator[dict[str, Any]]:
        for split, seeds in self.seeds.items():
            for seed in seeds:  # seed by seed, so that the first few tasks are of many kinds
                for kind in self.kinds:
                    yield {"id": f"{kind}-{seed}", "split": split, "kind": kind, "seed": seed}

    def prepare_tasks(self, rows: Sequence[Task]) -> list[Task]:
        version = importlib.metadata.version("miniwob")

        def read(row: Task) -> dict[str, Any]:
            kind = fields.needed(row, "kind").strip()
            if kind not in all_kinds():
                raise ValueError(f"there is no task {kind!r}. {suggest(kind, all_kinds())}")
            seed = fields.needed(row, "seed").strip().removesuffix(".0")
            if not seed.isdecimal() or len(seed) > 15:
                raise ValueError(f"a seed is a whole number of up to 15 digits, not {seed!r}")
            mode = "test" if row.split == "test" else "train"
            return {"kind": kind, "seed": int(seed), "mode": mode, "version": version}

        return fields.convert(rows, read)

    async def start(self, task: Task) -> str:
        await self._leave()
        self.raw_reward: float | None = None
        self.actions = task.fingerprint
        """A running hash of the task and the actions so far, for the state key."""
        self.tab = tab = BrowserTab(self.program, _pages, skipped=_SKIPPED, tick=_TICK)
        await self._visit(f"/miniwob/{task['kind']}.html")
        request = await tab.run(_START, [task["seed"], task["mode"]])
        await tab.scroll(None, "top")  # a tick, for the pages that build themselves in a timer
        return f"{request}\n\n{await self._look()}"

    async def _invoke(self, call: ToolCall) -> tuple[str, bool]:
        if call.name == "type" and "<" in str(call.arguments.get("text")):
            # Some pages paste typed text into their HTML, where it could set its own reward.
            return "the sign < cannot be typed here.", True
        self.call = call
        return await super()._invoke(call)

    async def _act(self, action: Awaitable[None]) -> str:
        # The action counts even if the page refuses it, since the page may have scrolled by then.
        self.actions = digest(self.actions, self.call.name, self.call.arguments, self.view.lines)
        return await super()._act(action)

    async def _acted(self) -> None:
        assert self.tab is not None
        if self.tab.loads > 1:
            raise EnvError("The task's page was left, and its state with it.")
        if (reward := await self.tab.run(_REWARD)) is not None:
            self.raw_reward = float(reward)
            self.finish()

    def score(self, answer: str) -> Score:
        raw = self.raw_reward or 0.0
        self.add_details(raw_reward=raw, positive=raw > 0, finished=self.raw_reward is not None)
        return {"success": raw >= 1, "score": raw if self.negative_rewards else max(raw, 0.0)}

    key_holds_history = True  # so a bonus must not count these keys as states

    def state_key(self) -> str:
        """Hash the actions so far, and the view.

        A page's scripts hide state, so only equal actions are sure to lead to equal states.
        """
        return digest(self.actions, self.view.lines, self.top)

    @staticmethod
    def oracle(task: Mapping[str, Any], messages: Sequence[Message]) -> Message:
        """Follow the script for the task's kind, which sees only what a model sees."""
        if task["kind"] not in SCRIPTS:
            raise NotImplementedError(
                f"{task['kind']} has no script. Set env_args.kinds to some of: {', '.join(SCRIPTS)}"
            )
        return scripting.next_reply(SCRIPTS[task["kind"]], messages)


@functools.cache
def _folder() -> Path:
    """Find the folder of the `miniwob` package's pages, without importing the package.

    An import would load Selenium and register the package's own environments.
    """
    spec = importlib.util.find_spec("miniwob")
    assert spec is not None and spec.origin is not None
    return Path(spec.origin).parent / "html"


@functools.cache
def _files() -> dict[str, Path]:
    found = (path for path in _folder().rglob("*") if path.is_file())
    return {f"/{path.relative_to(_folder()).as_posix()}": path for path in found}


@functools.cache
def all_kinds() -> tuple[str, ...]:
    """The names of all the tasks in the installed `miniwob` package."""
    return tuple(sorted(path.stem for path in (_folder() / "miniwob").glob("*.html")))


def _pages(request: Request) -> Response:
    """The `Site` that serves the package's files."""
    if (path := _files().get(request.path)) is None:
        return Response(status=404)
    kind = mimetypes.guess_type(path)[0] or "application/octet-stream"
    return Response(path.read_bytes(), content_type=kind)

"""`forkgym/GEM-v0`: the environments of GEM (arXiv 2510.01051)."""

import contextlib
import logging
from collections.abc import Iterator, Mapping
from typing import Any

from forkgym.core.errors import UsageError, require, suggest
from forkgym.core.messages import Message
from forkgym.core.settings import checked_options
from forkgym.core.task import Task
from forkgym.envs.adapters.bridge import Bridge, Dice
from forkgym.envs.registry import register


@register("forkgym/GEM-v0")
class GEM(Bridge):
    """A game of GEM, or an environment that you have registered there."""

    system_prompt = ""
    max_turns = 200

    @checked_options
    def __init__(
        self,
        *,
        name: str = "game:GuessTheNumber-v0-easy",
        options: Mapping[str, Any] | None = None,
        unconfined: bool = False,
    ) -> None:
        require("gem", "GEM", "gem")
        with _own_logging():
            from gem.envs.registration import ENV_REGISTRY
        if name not in ENV_REGISTRY:
            raise UsageError(f"GEM has no environment {name!r}. {suggest(name, ENV_REGISTRY)}")
        maker = ENV_REGISTRY[name].entry_point
        module = maker if isinstance(maker, str) else maker.__module__
        if module.startswith("gem.") and ".game_env." not in module and not unconfined:
            raise UsageError(
                f"{name} is no game, and GEM's other graders may run the model's text as code, "
                "outside the sandbox. Use forkgym's Math, Code, Search or ReasoningGym, or accept "
                "that with env_args.unconfined=true."
            )
        self.name, self.options = name, dict(options or {})

    def start(self, task: Task) -> str:
        import gem

        self.dice = Dice(seed := int(self.np_random.integers(2**31)))
        with self.dice.as_global():
            self.game = gem.make(self.name, **self.options)
            return _text(*self.game.reset(seed=seed))

    def respond(self, message: Message) -> str:
        with self.dice.as_global():
            seen, reward, terminated, truncated, info = self.game.step(message.content)
        self.reward(reward, "game")
        if not (terminated or truncated):
            return _text(seen, info)
        # GEM sets both flags at its limit on turns, and also for a last move that wins.
        self.end(bool(reward >= 1), None if terminated else "environment")
        return str(seen)


def _text(seen: object, info: Mapping[str, Any]) -> str:
    """The board of a game is in its suffix."""
    parts = (info.get("prefix"), seen, info.get("suffix"))
    return "\n".join(str(part).strip("\n") for part in parts if part)


@contextlib.contextmanager
def _own_logging() -> Iterator[None]:
    """Importing GEM would turn on every library's notices."""
    logging.root.addHandler(guard := logging.NullHandler())
    try:
        yield
    finally:
        logging.root.removeHandler(guard)

"""`forkgym/GEM-v0`: the environments of GEM (arXiv 2510.01051)."""

import contextlib
import logging
from collections.abc import Iterator, Mapping
from typing import Any

from forkgym.core.errors import UsageError, require, suggest
from forkgym.core.settings import checked_options
from forkgym.envs.adapters.game import Game
from forkgym.envs.registry import register


@register("forkgym/GEM-v0")
class GEM(Game):
    """A game of GEM, or an environment that you have registered there."""

    system_prompt = ""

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

    def _begin(self, seed: int) -> str:
        import gem

        self.game, self.total = gem.make(self.name, **self.options), 0.0
        return _text(*self.game.reset(seed=seed))

    def _move(self, text: str) -> str:
        seen, reward, terminated, truncated, info = self.game.step(text)
        self.reward(reward, "game")
        self.total += reward
        if not (terminated or truncated):
            return _text(seen, info)
        # Its games report a win only in words, and their partial credit can add up to 1.
        is_own = type(self.game).__module__.startswith("gem.envs.game_env.")
        won = str(seen).startswith("Congratulations") if is_own else bool(self.total >= 1 - 1e-9)
        self.end(won, None if terminated else "environment")  # at its limit on turns, it sets both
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

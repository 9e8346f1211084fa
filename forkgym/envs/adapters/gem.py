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
        """Choose one of GEM's environments.

        Args:
            name: The environment's id in GEM's registry.
            options: Keyword arguments for `gem.make`.
            unconfined: Whether to allow GEM's built-in environments that are not games. Their
                graders may run the model's text as code, outside the sandbox.

        Raises:
            UsageError: If GEM is not installed, or `name` is unknown or needs `unconfined`.

        Example:
            env = GEM(name="game:GuessTheNumber-v0-easy")
        """
        require("gem", "GEM", "gem")
        with _own_logging():
            from gem.envs.registration import ENV_REGISTRY
        if name not in ENV_REGISTRY:
            raise UsageError(f"GEM has no environment {name!r}. {suggest(name, ENV_REGISTRY)}")
        maker = ENV_REGISTRY[name].entry_point
        module = maker if isinstance(maker, str) else maker.__module__
        may_run_code = module.startswith("gem.") and ".game_env." not in module
        if may_run_code and not unconfined:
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
        if type(self.game).__module__.startswith("gem.envs.game_env."):
            # GEM's games report a win only in words, and their partial credit can add up to 1.
            won = str(seen).startswith("Congratulations")
        else:
            won = bool(self.total >= 1 - 1e-9)
        # At its limit on turns, GEM sets both `terminated` and `truncated`.
        self.end(won, None if terminated else "environment")
        return str(seen)


def _text(seen: object, info: Mapping[str, Any]) -> str:
    """Join an observation with its prefix and its suffix, which holds a game's board."""
    parts = (info.get("prefix"), seen, info.get("suffix"))
    return "\n".join(str(part).strip("\n") for part in parts if part)


@contextlib.contextmanager
def _own_logging() -> Iterator[None]:
    """Keep the import of GEM from turning on every library's log messages."""
    logging.root.addHandler(guard := logging.NullHandler())
    try:
        yield
    finally:
        logging.root.removeHandler(guard)

"""`forkgym/TextArena-v0`: the single-player games of TextArena (arXiv 2504.11442)."""

from collections.abc import Mapping
from typing import Any

from forkgym.core.errors import UsageError, require, suggest
from forkgym.core.messages import Message
from forkgym.core.settings import checked_options
from forkgym.core.task import Task
from forkgym.envs.adapters.bridge import Bridge, Dice
from forkgym.envs.registry import register


@register("forkgym/TextArena-v0")
class TextArena(Bridge):
    """A single-player game of TextArena."""

    system_prompt = ""
    max_turns = 200

    @checked_options
    def __init__(
        self, *, name: str = "GuessTheNumber-v0", options: Mapping[str, Any] | None = None
    ) -> None:
        require("textarena", "TextArena", "textarena")
        from textarena.envs.registration import ENV_REGISTRY

        if name not in ENV_REGISTRY:
            raise UsageError(f"TextArena has no game {name!r}. {suggest(name, ENV_REGISTRY)}")
        self.name, self.options = name, dict(options or {})

    def start(self, task: Task) -> str:
        import textarena

        self.dice = Dice(seed := int(self.np_random.integers(2**31)))
        with self.dice.as_global():
            self.game = textarena.make(self.name, **self.options)
            try:
                self.game.reset(num_players=1, seed=seed)
            except AssertionError as error:
                raise UsageError(f"{self.name} does not start with one player: {error}") from None
            return self._news()

    def respond(self, message: Message) -> str:
        with self.dice.as_global():
            done, _ = self.game.step(action=message.content)
            news = self._news()
            if not done:
                return news
            rewards, about = self.game.close()
        self.reward(reward := rewards[0], "game")
        self.end(bool(reward >= 1))
        return "\n".join(filter(None, [news, about[0].get("reason")]))

    def _news(self) -> str:
        """From below its wrappers, which would repeat the whole game in each observation."""
        import textarena

        game = self.game
        while isinstance(game, textarena.Wrapper):
            game = game.env
        echo = textarena.ObservationType.PLAYER_ACTION
        return "\n".join(text for _, text, kind in game.get_observation()[1] if kind is not echo)

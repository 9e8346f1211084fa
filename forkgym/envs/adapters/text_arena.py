"""`forkgym/TextArena-v0`: the single-player games of TextArena (arXiv 2504.11442)."""

from collections.abc import Mapping
from typing import Any

from forkgym.core.errors import UsageError, require, suggest
from forkgym.core.settings import checked_options
from forkgym.envs.adapters.game import Game
from forkgym.envs.registry import register

_CARDS = 52


@register("forkgym/TextArena-v0")
class TextArena(Game):
    """A single-player game of TextArena."""

    system_prompt = ""

    @checked_options
    def __init__(
        self, *, name: str = "GuessTheNumber-v0", options: Mapping[str, Any] | None = None
    ) -> None:
        """Choose one of TextArena's games.

        Args:
            name: The id of a single-player game in TextArena's registry.
            options: Keyword arguments for `textarena.make`.

        Raises:
            UsageError: If TextArena is not installed, or has no game of this name.

        Example:
            env = TextArena(name="Sudoku-v0")
        """
        require("textarena", "TextArena", "textarena")
        from textarena.envs.registration import ENV_REGISTRY

        if name not in ENV_REGISTRY:
            raise UsageError(f"TextArena has no game {name!r}. {suggest(name, ENV_REGISTRY)}")
        self.name, self.options = name, dict(options or {})

    def _begin(self, seed: int) -> str:
        import textarena

        self.game = textarena.make(self.name, **self.options)
        try:
            self.game.reset(num_players=1, seed=seed)
        except (AssertionError, ValueError) as error:
            raise UsageError(f"{self.name} does not start with one player: {error}") from None
        return self._news()

    def _move(self, text: str) -> str:
        done, _ = self.game.step(action=text)
        news = self._news()
        if not done:
            return news
        rewards, about = self.game.close()
        reward, reason = rewards[0], about[0].get("reason")
        if isinstance(reward, str):  # some games swap the two for an invalid move
            reward, reason = float(reason.rpartition(" ")[2]), reward
        self.add_details(raw_reward=float(reward))
        is_forfeit = bool(about[0].get("invalid_move"))
        if self.name.startswith("Bandit-") and not is_forfeit:
            # This game pays its regret: 0 for the best button, and most for the worst.
            reward = float(reward == 0)
            reason = "You chose the best button." if reward else reason
        if not is_forfeit:
            reward = max(reward, 0)  # or giving up would earn more than a game that is lost
        self.reward(reward, "game")
        self.end(self._is_won(reward))
        return "\n".join(filter(None, [news, reason]))

    def _is_won(self, reward: float) -> bool | None:
        """Whether a game's last reward means a win. Two games' rewards are counts."""
        if self.name.startswith("Set-"):
            return None
        if self.name.startswith("Klondike-"):
            return bool(reward >= _CARDS)
        return bool(reward >= 1)

    def _news(self) -> str:
        """Read the new messages from below the game's wrappers, which repeat the whole game."""
        import textarena

        game = self.game
        while isinstance(game, textarena.Wrapper):
            game = game.env
        echo = textarena.ObservationType.PLAYER_ACTION
        _, messages = game.get_observation()
        news = (text for _, text, kind in messages if kind is not echo)
        return "\n".join(text for text in news if isinstance(text, str))  # some garble the echo

"""The base class of environments whose rewards and endings come from another program."""

from forkgym.envs.env import Action, Env, Step


class Bridge(Env):
    system_prompt = ""
    _success: bool | None = None

    def end(self, success: bool | None, cut: str | None = None) -> None:
        """End the episode, as truncated if `cut` gives a reason, and otherwise as terminated.

        `success` is None if the other program does not say whether the episode succeeded.
        """
        self._success = success
        if cut:
            self._running().cut = cut
        else:
            self.finish()

    async def astep(self, action: Action) -> Step:
        self._success = False  # it stays False if a deadline ends the episode
        step = await super().astep(action)
        *_, info = step
        # The other program's verdict replaces the success that `Env` reported.
        reported = info.pop("success", None)
        if reported is not None and self._success is not None:
            info["success"] = self._success
        return step

    async def _grade(self, answer: str) -> bool:
        return False

"""The base of environments whose rewards and endings are another program's."""

from forkgym.envs.env import Action, Env, Step


class Bridge(Env):
    system_prompt = ""
    _success: bool | None = None

    def end(self, success: bool | None, cut: str | None = None) -> None:
        """`cut` is the reason for a truncation. A success of None is not known."""
        self._success = success
        if cut:
            self._running().cut = cut
        else:
            self.finish()

    async def astep(self, action: Action) -> Step:
        self._success = False  # as it stays if a deadline ends the episode
        step = await super().astep(action)
        if step[4].pop("success", None) is not None and self._success is not None:
            step[4]["success"] = self._success
        return step

    async def _grade(self, answer: str) -> bool:
        return False

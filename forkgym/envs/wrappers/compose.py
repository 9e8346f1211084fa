"""A wrapper that plays two tasks in one episode."""

from typing import Any

from forkgym.core.messages import Message, joined, observation_text
from forkgym.core.task import THEN, Task, digest
from forkgym.envs.wrappers.basic import Info, Step, TextWrapper, messages_of


class Compose(TextWrapper):
    """Plays a task and, if that succeeds, the task in its field `_then`. Each pays half.

    A task without that field is played as it is. The curriculum `composition` makes such pairs.
    """

    def __init__(self, env: Any) -> None:
        """Wrap an environment, as in `Compose(env)`.

        Args:
            env: Any text environment that takes its task in the options of `reset`.
        """
        super().__init__(env)
        self._is_pair = False

    def reset(self, *, seed: int | None = None, options: Info | None = None) -> tuple[str, Info]:
        task = (options or {}).get("task")
        self._is_pair = isinstance(task, dict) and THEN in task
        if not isinstance(task, dict) or not self._is_pair:
            return super().reset(seed=seed, options=options)
        first, second = (task if isinstance(task, Task) else Task(task)).parts()
        self._second: Task | None = second
        self._earned = 0.0
        self._mark = second.fingerprint
        """What the state holds beyond the inner environment's: the task to come, or the first."""
        seen, info = super().reset(seed=seed, options={**(options or {}), "task": first})
        self._preamble = messages_of(seen, info)[:-1]
        return seen, self._keyed(info)

    def _stepped(self, message: Message, step: Step) -> Step:
        if not self._is_pair:
            return step
        seen, reward, terminated, truncated, info = step
        self._earned += float(reward)
        if info.get("rewards"):
            info["rewards"] = {name: amount / 2 for name, amount in info["rewards"].items()}
        if terminated:
            success = info.get("success", info.get("is_success"))
            info["success"] = self._earned >= 1 if success is None else success
            if info["success"] and self._second is not None:
                seen, info = self._begin_second(seen, info)
                terminated = truncated = False
        return seen, float(reward) / 2, terminated, truncated, self._keyed(info)

    def _begin_second(self, seen: str, ended: Info) -> tuple[str, Info]:
        """Reset for the second task, which the model reads after the first one's last results."""
        results = messages_of(seen, ended) if seen or ended.get("messages") else []
        opening, info = self.env.reset(options={"task": self._second})
        self._second, self._earned = None, 0.0
        self._mark = digest(ended.get("state_key"), "solved")
        *preamble, task = messages_of(opening, info)
        new = [each.content for each in preamble if each not in self._preamble]
        said = joined(results, [Message("user", "\n\n".join([*new, task.content]))])
        kept: Info = {key: ended[key] for key in ("rewards", "details") if key in ended}
        kept |= {"messages": [each.to_dict() for each in said], "tools": info.get("tools") or []}
        return observation_text(said), dict(info) | kept

    def _keyed(self, info: Info) -> Info:
        if not info.get("state_key"):
            return info
        return info | {"state_key": digest(info["state_key"], self._mark)}

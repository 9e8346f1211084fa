"""`forkgym/ScienceWorld-v0`: the experiments of ScienceWorld (Wang et al., 2022)."""

import contextlib
import functools
import shutil
import threading
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from forkgym.core.errors import UsageError, require, suggest
from forkgym.core.messages import Message
from forkgym.core.settings import checked_options
from forkgym.core.task import Task
from forkgym.envs.registry import register
from forkgym.envs.worlds.world import Moment, World, next_command

_solving = threading.Lock()


@register("forkgym/ScienceWorld-v0")
class ScienceWorld(World):
    """You are in a house with a science task to do. Reply with one command, and nothing else."""

    max_turns = 100
    simulator: Any = None

    @checked_options
    def __init__(self, *, kinds: Sequence[str] | None = None, simplifications: str = "") -> None:
        require("scienceworld", "ScienceWorld", "scienceworld")
        if shutil.which("java") is None:
            raise UsageError("ScienceWorld needs Java: apt-get install default-jre-headless.")
        self.kinds = kinds
        self.simplifications = simplifications

    def load_tasks(self) -> Iterator[dict[str, Any]]:
        with contextlib.closing(_simulator()) as simulator:
            known = list(simulator.get_task_names())
            for kind in known if self.kinds is None else self.kinds:
                if kind not in known:
                    raise UsageError(f"ScienceWorld has no task {kind!r}. {suggest(kind, known)}")
                simulator.load(kind, 0, self.simplifications)
                for split in ("train", "dev", "test"):
                    for variation in getattr(simulator, f"get_variations_{split}")():
                        yield {
                            "id": f"{kind}-{variation}",
                            "split": split,
                            "kind": kind,
                            "variation": variation,
                            "simplifications": self.simplifications,
                        }

    def setup(self) -> None:
        self.simulator = _simulator()

    def start(self, task: Task) -> str:
        self.simulator.load(task["kind"], task["variation"], task["simplifications"])
        seen, info = self.simulator.reset()
        forms = "; ".join(self.simulator.get_possible_actions())
        text = (
            f"{self.simulator.get_task_description()}\n\n{seen}\n\nCommands have the forms: {forms}"
        )
        return self._opening(Moment(text, info["score"] / 100, False))

    def _play(self, command: str) -> Moment:
        if command.startswith("reset"):  # it would start again inside the episode
            return Moment("That command is not available.", self.progress, False)
        seen, _, is_over, info = self.simulator.step(command)
        # A failed task scores -100, and then keeps the progress that it had made.
        return Moment(seen, self.progress if info["score"] < 0 else info["score"] / 100, is_over)

    def close(self) -> None:
        self.simulator.close()

    @staticmethod
    def oracle(task: Mapping[str, Any], messages: Sequence[Message]) -> str:
        """The simulator's gold path."""
        with _solving:
            path = _gold(task["kind"], task["variation"], task["simplifications"])
        return next_command(path, messages)


def _simulator() -> Any:
    from scienceworld import ScienceWorldEnv

    class Simulator(ScienceWorldEnv):  # type: ignore[misc]
        def close(self) -> None:
            """Its own does not wait for Java to end, and fails when it is called again."""
            if (java := self._gateway.java_process).poll() is None:
                self._gateway.shutdown()
                java.kill()
                java.wait()  # its output belongs to a thread of the gateway's
                java.stdin.close()

    return Simulator(envStepLimit=10**6)  # the run has a limit of its own


@functools.lru_cache(1024)
def _gold(kind: str, variation: int, simplifications: str) -> list[str]:
    with contextlib.closing(_simulator()) as simulator:
        simulator.load(kind, variation, simplifications, generateGoldPath=True)
        return list(simulator.get_gold_action_sequence())

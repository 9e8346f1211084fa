"""What the environments for benchmark files have in common."""

import logging
from collections.abc import Iterable, Mapping
from typing import Any, ClassVar

from forkgym.core.errors import UsageError
from forkgym.envs.data.tasks import TaskSource
from forkgym.envs.env import Env

log = logging.getLogger(__name__)
_told: set[str] = set()


class Benchmark(Env):
    system_prompt = ""
    timeout = None
    """Their sandboxes and retrievers keep deadlines that leave out time spent in a queue."""
    _sizes: ClassVar[Mapping[str, int]] = {"train": 512, "test": 64}

    def _use(self, data: TaskSource | None) -> None:
        if data is not None:
            self._family.source = data

    def _generate(self, split: str, index: int) -> Mapping[str, Any]:
        raise NotImplementedError

    def load_tasks(self) -> Iterable[Mapping[str, Any]]:
        if self._family.source is not None:
            if not (tasks := list(super().load_tasks())):
                raise UsageError("The data holds no tasks.")
            return tasks
        if (name := type(self).__name__) not in _told:
            _told.add(name)
            log.warning("%s has no data, so its tasks are generated. They are no benchmark.", name)
        return [
            {"id": f"generated-{split}-{index}", "split": split, **self._generate(split, index)}
            for split, size in self._sizes.items()
            for index in range(size)
        ]

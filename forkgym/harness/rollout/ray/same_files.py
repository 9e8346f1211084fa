"""Refuse a worker whose own copies of the run's files differ from those of the run's process.

Such a worker would raise no error. It would only grade some episodes by other rules, or render them
as other tokens.
"""

import contextlib
import socket
from collections.abc import Iterator
from dataclasses import dataclass

from forkgym.agents.token_policy import TokenPolicy
from forkgym.core.errors import UsageError
from forkgym.core.protocols import Policy
from forkgym.core.task import digest
from forkgym.harness.config.schema import RunConfig
from forkgym.harness.runs import sources
from forkgym.harness.tasksets.taskset import TaskSet


@dataclass(frozen=True)
class Inputs:
    """The hashes of what one process plays episodes with, by a name for a message."""

    host: str
    code: dict[str, str]
    data: dict[str, str]

    @classmethod
    def of(cls, config: RunConfig, taskset: TaskSet, policy: Policy) -> "Inputs":
        # For a class of the user's script, `source` names the file that a worker will import.
        code, data = sources.of_episodes(config, [*taskset.makers, taskset.source])
        data["the tasks"] = digest(sorted(task.fingerprint for task in taskset.tasks))
        if isinstance(policy, TokenPolicy):
            tokenizer, stop_ids = policy.renderer.tokenizer, policy.renderer.stop_ids
            data["the tokenizer"] = digest(sorted(tokenizer.get_vocab().items()), stop_ids)
            code["the chat template"] = digest(tokenizer.chat_template)
        return cls(socket.gethostname(), code, data)

    def check_against(self, run: "Inputs") -> None:
        """Raise `UsageError` if a worker's inputs are not those of the run's own process."""
        names = _differing(self.code, run.code)
        # On the run's host the data is the same files, which its episodes may have written to.
        if self.host != run.host:
            names += _differing(self.data, run.data)
        if names:
            raise UsageError(f"It differs from the run in {', '.join(sorted(names))}.")


def _differing(first: dict[str, str], second: dict[str, str]) -> list[str]:
    """Only what both have is compared. Loading fails by itself if a file that it needs is gone."""
    return [name for name in first.keys() & second.keys() if first[name] != second[name]]


@contextlib.contextmanager
def naming_the_host() -> Iterator[None]:
    """Add to a worker's complaint about its files where that worker is, and what it needs."""
    try:
        yield
    except UsageError as error:
        raise UsageError(
            f"The Ray worker on {socket.gethostname()} cannot start. {error} Every node needs the "
            "environment's files, the tasks and the model's tokenizer, at the same paths and as "
            "they were when the run began."
        ) from None

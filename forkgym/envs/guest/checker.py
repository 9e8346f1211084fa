"""Runs a problem's test statements, with the solution's functions behind proxies."""

import random
from typing import Any

from .plain import Channel
from .remote import NotPlainError, Raised, Solution


def main() -> None:
    channel = Channel()
    job = channel.receive()
    solution = Solution(channel)
    names: dict[str, Any] = {"__name__": "tests"}
    channel.send(ready=True)
    try:
        # The problem's own helpers, so that a solution cannot replace those that tests rely on.
        exec(job["prefix"], names)
    except Exception as error:
        return channel.send(error=f"its prompt does not run: {error!r}")
    try:
        module = solution.ask("load", job["files"])
        names |= {name: solution.ask("get", module, name) for name in job["entry_points"]}
    except Exception:
        return channel.send(unloaded=solution.outcome, printed=solution.printed)
    channel.send(loaded=True)
    random.seed(0)
    for index, source in enumerate([job["setup"], *job["tests"]], -1):
        solution.outcome = ""
        failure = None
        try:
            exec(source, names)
        except BaseException as error:
            if isinstance(error, ImportError | NotPlainError) and not isinstance(error, Raised):
                return channel.send(error=str(error))
            failure = solution.outcome or f"It ended in {type(error).__name__}."
        if index >= 0:
            channel.send(test=index, failure=failure, printed=solution.printed)
            solution.printed = ""
        elif failure:
            return channel.send(unloaded=failure, printed=solution.printed)
    return None

"""Runs a problem's test statements, with the solution's functions behind proxies."""

import ast
import random
from typing import Any

from .plain import Channel
from .remote import Solution, is_from_solution
from .rewriting import ForProxies


def main() -> None:
    channel = Channel()
    job = channel.exchange(ready=True)
    channel.exchange(**_run(job, Solution(channel, job["classes"])))


def _run(job: dict[str, Any], solution: Solution) -> dict[str, Any]:
    """Run the tests, report each one as it ends, and return the closing report."""
    names: dict[str, Any] = {"__name__": "tests"}
    names |= {"_settle": solution.settle, "_type": solution.type_of}
    try:
        # Define the problem's helpers here, so that a solution cannot replace them for the tests.
        exec(job["prefix"], names)
    except Exception as error:
        return {"error": f"its prompt does not run: {error!r}"}
    try:
        module = solution.ask("load", job["files"])
        names |= {name: solution.ask("get", module, name) for name in job["entry_points"]}
    except BaseException:
        why = solution.take_outcome() or "It is no module."
        return {"unloaded": why, "printed": solution.printed}
    solution.channel.exchange(loaded=True)
    random.seed(0)
    # The setup code has index -1, so that the tests count from 0.
    for index, source in enumerate([job["setup"], *job["tests"]], -1):
        solution.forget_outcome()
        failure = None
        try:
            exec(compile(ForProxies().visit(ast.parse(source)), "<test>", "exec"), names)
        except BaseException as error:
            if solution.obstacle:
                return {"error": solution.obstacle}
            if isinstance(error, ImportError) and not is_from_solution(error):
                return {"error": str(error)}
            failure = solution.take_outcome() or f"It ended in {type(error).__name__}."
        if index >= 0:
            solution.channel.exchange(test=index, failure=failure, printed=solution.printed)
            solution.printed = ""
        elif failure:
            return {"unloaded": failure, "printed": solution.printed}
    return {"done": True}

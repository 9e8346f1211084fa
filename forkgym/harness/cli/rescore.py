"""The command `forkgym rescore`."""

from typing import Annotated

import typer

from forkgym.harness.cli.options import (
    Concurrency,
    Data,
    Env,
    Ignore,
    Out,
    RepeatEffects,
    Trust,
    argument,
    option,
    run_settings,
)


def rescore(
    run: Annotated[str, argument("RUN")],
    env: Env = None,
    data: Data = None,
    ignore: Ignore = None,
    repeat_effects: RepeatEffects = None,
    by: Annotated[
        list[str] | None, option("FIELD", "Break the scores down by this field of the tasks.")
    ] = None,
    max_cost: Annotated[
        float | None, option("AMOUNT", "Stop once the judges have cost this much.")
    ] = None,
    require: Annotated[
        list[str] | None, option("RULE", "Exit with 3 unless, say, 'success_rate>=0.6'.")
    ] = None,
    max_error_rate: Annotated[
        float | None, option("SHARE", "Exit with 3 if more of the episodes are errors.")
    ] = None,
    trust: Trust = None,
    concurrency: Concurrency = None,
    out: Out = None,
    assignments: Annotated[
        list[str] | None, option("KEY=VALUE", "As in wrappers.0.judge.model=NAME.", "--set")
    ] = None,
) -> None:
    """Grade an evaluation's stored episodes again, without sampling.

    Their replies are played through the environment as it is now, into a new folder. Flags
    override the run's environment, data, arguments and wrappers.
    """
    settings = run_settings(locals())
    from forkgym.harness import api

    summary = api.rescore(**settings)
    if not summary["complete"]:
        raise typer.Exit(1)
    if not all(each["met"] for each in summary.get("requirements", ())):
        raise typer.Exit(3)

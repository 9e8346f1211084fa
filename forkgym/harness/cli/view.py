"""The command `forkgym view`."""

from typing import Annotated

import typer

from forkgym.core.errors import UsageError
from forkgym.harness.cli.options import (
    Data,
    Env,
    Ignore,
    RepeatEffects,
    Trust,
    argument,
    option,
    run_settings,
)


def view(
    run: Annotated[str, argument("RUN")],
    port: Annotated[
        int, typer.Option(min=0, max=65535, metavar="N", help="0 takes any free one.")
    ] = 0,
    html: Annotated[str | None, option("FILE", "Write a report instead of serving.")] = None,
    trees: Annotated[
        int, typer.Option(min=0, metavar="N", help="The most trees in a report.")
    ] = 200,
    fork: Annotated[
        bool, typer.Option("--fork", help="Allow forking, which runs environments and models.")
    ] = False,
    trust: Trust = None,
    env: Env = None,
    data: Data = None,
    ignore: Ignore = None,
    repeat_effects: RepeatEffects = None,
    assignments: Annotated[
        list[str] | None, option("KEY=VALUE", "As in env_args.KEY=VALUE.", "--set")
    ] = None,
) -> None:
    """Browse the run folder RUN, or all runs below that folder, also live.

    With --fork, a new branch can be typed or sampled from any turn. The flags after it say how the
    environment is replayed, as in `forkgym rescore`.
    """
    given = run_settings({"env": env, "data": data, "assignments": assignments})
    if not fork and (given or trust or ignore or repeat_effects):
        raise UsageError(
            "--trust, --env, --data, --ignore, --repeat-effects and --set are for forking. Give "
            "--fork too."
        )
    if html:
        if fork:
            raise UsageError("A report has no server, and so cannot fork. Drop --fork or --html.")
        from forkgym.harness.viewer.report import write_report

        print(write_report(run, html, trees))
        return
    from forkgym.harness.viewer.server import serve
    from forkgym.harness.viewer.workbench import Workbench

    workbench = Workbench(run, in_background=True)
    if fork:
        from forkgym.harness.viewer.forking.forker import Forker
        from forkgym.harness.viewer.forking.settings import ForkOptions

        options = ForkOptions(given, bool(trust), ignore or (), bool(repeat_effects))
        workbench.forker = Forker(options)
    serve(workbench, port)

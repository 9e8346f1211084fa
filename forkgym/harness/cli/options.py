"""The flags that commands share, and how they become settings."""

from typing import Annotated, Any

import typer

from forkgym.core.errors import UsageError


def option(metavar: str, help: str, *names: str) -> Any:
    return typer.Option(*names, metavar=metavar, help=help, show_default=False)


def argument(metavar: str) -> Any:
    """Explained in its command's text, since typer would list it with its Python type."""
    return typer.Argument(metavar=metavar, hidden=True)


Config = Annotated[str | None, argument("CONFIG.toml")]
Env = Annotated[str | None, option("ID|FILE.py:Class", "The environment.")]
Benchmark = Annotated[
    str | None, option("NAME", "A benchmark from `forkgym list`, in place of --env.")
]
Agent = Annotated[
    str | None, option("FILE.py:function|COMMAND", "Your own agent, in place of --env.")
]
Data = Annotated[
    str | None, option("FILE", "A task file or hf:ID, in place of the environment's own.")
]
Split = Annotated[str | None, option("NAME", "Only the tasks of this split.")]
Model = Annotated[str | None, option("NAME|DIR", "A model id, a model folder or a run folder.")]
Backend = Annotated[
    str | None,
    option("NAME", "What samples the turns: local, vllm, openai, anthropic or responses."),
]
BaseUrl = Annotated[str | None, option("URL", "The server, as in http://localhost:8000/v1.")]
MaxTurns = Annotated[
    int | None, typer.Option(min=1, metavar="N", help="The most turns in an episode.")
]
Concurrency = Annotated[int | None, option("N", "Episodes in progress at once.")]
Seed = Annotated[int | None, option("N", "Seeds every random draw.")]
Out = Annotated[str | None, option("DIR", "The run folder. The same one again resumes the run.")]
Gpus = Annotated[
    int | None,
    typer.Option(min=1, metavar="N", help="Use this many GPUs, and choose the settings for them."),
]
Nodes = Annotated[
    int | None,
    typer.Option(min=1, metavar="N", help="Machines of a Ray cluster, with --gpus on each."),
]
Set = Annotated[
    list[str] | None, option("KEY=VALUE", "Any setting, as in learner.lr=1e-4.", "--set")
]
Demonstrations = Annotated[
    list[str] | None, option("oracle|RUN|FILE", "What to imitate; by default the oracle.")
]
Ignore = Annotated[
    list[str] | None, option("PATTERN", "Text that may differ in a replay, as a regex.")
]
RepeatEffects = Annotated[
    bool | None,
    typer.Option("--repeat-effects", help="Replay calls that may write outside the episode."),
]
Trust = Annotated[
    bool | None, typer.Option("--trust", help="Run the code that someone else's run folder names.")
]
EnvSet = Annotated[
    list[str] | None,
    option("KEY=VALUE", "env_args.KEY=VALUE, columns.FIELD=NAME or encoding=NAME.", "--set"),
]


def env_settings(
    assignments: list[str] | None,
) -> tuple[dict[str, Any], dict[str, str], str | None]:
    """The `env_args`, `columns` and `encoding` that a command without a config was given."""
    from forkgym.harness.config.values import parse_assignments

    settings = parse_assignments(assignments or ())
    arguments, columns = settings.pop("env_args", {}), settings.pop("columns", {})
    encoding = settings.pop("encoding", None)
    if settings or not isinstance(arguments, dict) or not isinstance(columns, dict):
        raise UsageError(
            "This command takes only env_args.KEY=VALUE, columns.FIELD=NAME and encoding=NAME."
        )
    names = {field: str(name) for field, name in columns.items()}
    return arguments, names, None if encoding is None else str(encoding)


def run_settings(flags: dict[str, Any]) -> dict[str, Any]:
    from forkgym.harness.config.values import NONE, parse_assignments

    no_settings = ("config", "assignments", "gpus", "nodes")
    given = {k: v for k, v in flags.items() if v is not None and k not in no_settings}
    assigned = parse_assignments(flags["assignments"] or ())
    if refused := sorted(given.keys() & assigned.keys()):
        key = refused[0]
        raise UsageError(f"{key} is given twice: as a flag and with --set.")
    if "config" in assigned:
        raise UsageError("Give the config file as the first argument, not with --set.")
    return given | {key: NONE if value is None else value for key, value in assigned.items()}

"""The command line. Commands import what they need when they run, so that `--help` is quick."""

import logging
import os
import sys
from importlib.metadata import version
from typing import Annotated, Any

import typer

from forkgym.core.errors import ForkgymError, UsageError

app = typer.Typer(
    help="Train and evaluate tool-using agents in text environments that fork.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)


def _option(metavar: str, help: str, *names: str) -> Any:
    return typer.Option(*names, metavar=metavar, help=help, show_default=False)


Config = Annotated[str | None, typer.Argument(metavar="[CONFIG.toml]", help="Flags override it.")]
Env = Annotated[str | None, _option("ID|FILE.py:Class", "The environment.")]
Data = Annotated[str | None, _option("FILE", "Tasks, instead of its own: a file or hf:ID.")]
Model = Annotated[str | None, _option("NAME|DIR", "A model id, a model folder or a run folder.")]
Backend = Annotated[str | None, _option("local|vllm|openai", "What samples the turns.")]
BaseUrl = Annotated[str | None, _option("URL", "The server, as in http://localhost:8000/v1.")]
MaxTurns = Annotated[int | None, typer.Option(min=1, metavar="N", help="Turns in an episode.")]
Concurrency = Annotated[int | None, _option("N", "Episodes in progress at once.")]
Seed = Annotated[int | None, _option("N", "Seeds everything.")]
Out = Annotated[str | None, _option("DIR", "The run folder. The same one again resumes the run.")]
Set = Annotated[
    list[str] | None, _option("KEY=VALUE", "Any setting, as in learner.lr=1e-4.", "--set")
]
EnvSet = Annotated[list[str] | None, _option("KEY=VALUE", "Of env_args or columns.", "--set")]


@app.callback(invoke_without_command=True)
def _root(
    show: Annotated[bool, typer.Option("--version", help="Show the version.")] = False,
) -> None:
    if show:
        print(version("forkgym"))
        raise typer.Exit


@app.command()
def train(
    config: Config = None,
    env: Env = None,
    data: Data = None,
    eval_data: Annotated[str | None, _option("FILE", "Tasks to validate on.")] = None,
    model: Model = None,
    algo: Annotated[str | None, _option("NAME", "A recipe from `forkgym list`.")] = None,
    steps: Annotated[int | None, _option("N", "Batches to sample and learn from.")] = None,
    backend: Backend = None,
    base_url: BaseUrl = None,
    max_turns: MaxTurns = None,
    concurrency: Concurrency = None,
    seed: Seed = None,
    out: Out = None,
    assignments: Set = None,
) -> None:
    """Train a model with reinforcement learning."""
    settings = _settings(locals())
    from forkgym.harness import api

    api.train(config, **settings)


@app.command("eval")
def evaluate(
    config: Config = None,
    env: Env = None,
    data: Data = None,
    split: Annotated[str | None, _option("NAME", "Only the tasks of this split.")] = None,
    limit: Annotated[int | None, _option("N", "Only the first tasks.")] = None,
    samples: Annotated[int | None, _option("N", "Episodes per task.")] = None,
    model: Model = None,
    backend: Backend = None,
    base_url: BaseUrl = None,
    max_turns: MaxTurns = None,
    concurrency: Concurrency = None,
    seed: Seed = None,
    out: Out = None,
    assignments: Set = None,
) -> None:
    """Evaluate a model. `--model oracle` runs the environment's own solution."""
    settings = _settings(locals())
    from forkgym.harness import api

    api.evaluate(config, **settings)


@app.command("list")
def list_all() -> None:
    """List the environments, the algorithms and their parts."""
    from forkgym.algos.recipes import PARTS, RECIPES
    from forkgym.envs.registry import registered

    def section(title: str, rows: dict[str, Any]) -> None:
        print(title)
        for name, text in rows.items():
            print(f"  {name:<22} {(text or ' ').splitlines()[0]}")

    section("Environments (--env)", {id: cls.__doc__ for id, cls in registered.items()})
    names = {cls: name for parts in PARTS.values() for name, cls in parts.items()}
    recipes = {
        name: ", ".join(f"{kind} {names[type(part)]}" for kind, part in recipe.items())
        for name, recipe in RECIPES.items()
    }
    section("Algorithms (--algo)", recipes)
    for kind, parts in PARTS.items():
        title = f"{kind.capitalize()} (--set {kind}.name=)"
        section(title, {name: cls.__doc__ for name, cls in parts.items()})


@app.command()
def play(
    env: Annotated[str, _option("ID|FILE.py:Class", "The environment.")],
    data: Data = None,
    task: Annotated[str | None, _option("ID|N", "The task's id or index.")] = None,
    max_turns: MaxTurns = None,
    seed: Annotated[int, typer.Option(min=0, metavar="N", help="Seeds the episode.")] = 0,
    assignments: EnvSet = None,
) -> None:
    """Play an episode yourself. End a line with a backslash to go on in the next."""
    from forkgym.harness.play import play
    from forkgym.harness.workload import Workload

    arguments, columns = _env_settings(assignments)
    play(Workload(env, arguments, data, columns), task, seed, max_turns)


@app.command()
def check(
    env: Annotated[str, typer.Argument(metavar="ID|FILE.py:Class", show_default=False)],
    data: Data = None,
    limit: Annotated[int, typer.Option(min=1, metavar="N", help="Tasks to draw.")] = 8,
    max_turns: MaxTurns = None,
    seed: Annotated[int, typer.Option(min=0, metavar="N", help="Seeds the draw.")] = 0,
    assignments: EnvSet = None,
) -> None:
    """Audit an environment: its interface, repeatability, forks and rewards."""
    from forkgym.harness import api

    arguments, columns = _env_settings(assignments)
    options: dict[str, Any] = {"limit": limit, "max_turns": max_turns, "seed": seed}
    if not api.check(env, env_args=arguments, data=data, columns=columns, **options).passed:
        raise typer.Exit(3)


def _env_settings(assignments: list[str] | None) -> tuple[dict[str, Any], dict[str, str]]:
    from forkgym.harness.sources import parse_assignments

    settings = parse_assignments(assignments or ())
    arguments, columns = settings.pop("env_args", {}), settings.pop("columns", {})
    if settings or not isinstance(arguments, dict) or not isinstance(columns, dict):
        raise UsageError("This command takes only env_args.KEY=VALUE and columns.FIELD=NAME.")
    return arguments, {field: str(name) for field, name in columns.items()}


def _settings(flags: dict[str, Any]) -> dict[str, Any]:
    from forkgym.harness.sources import parse_assignments

    given = {k: v for k, v in flags.items() if v is not None and k not in ("config", "assignments")}
    assigned = parse_assignments(flags["assignments"] or ())
    for key in given.keys() & assigned.keys():
        raise UsageError(f"{key} is given twice: as a flag and with --set.")
    if "config" in assigned:
        raise UsageError("Give the config file as the first argument, not with --set.")
    return given | assigned


def main() -> None:
    """Exits with 2 for bad input, 3 for a failed check, and 1 for any other failure."""
    logging.basicConfig(format="%(message)s")
    try:
        app(prog_name="forkgym")
    except (ForkgymError, OSError) as error:
        from forkgym.harness.progress import harmless

        print(f"Error: {harmless(str(error))}", file=sys.stderr)
        sys.exit(2 if isinstance(error, UsageError) else 1)
    except SystemExit as exit:
        if exit.code == 130:  # typer's answer to Ctrl-C
            print("Interrupted.", file=sys.stderr)
            sys.stdout.flush()
            # After a second Ctrl-C a thread may be inside torch, where an ordinary exit aborts.
            os._exit(1)
        raise

"""The command line. Commands import what they need when they run, so that `--help` is quick."""

import logging
import os
import shlex
import sys
from importlib.metadata import version
from typing import Annotated, Any, Literal

import typer

from forkgym.core.errors import ForkgymError, UsageError
from forkgym.core.exiting import exit_promptly
from forkgym.harness.cli.options import (
    Agent,
    Backend,
    BaseUrl,
    Benchmark,
    Concurrency,
    Config,
    Data,
    Demonstrations,
    Env,
    EnvSet,
    Gpus,
    MaxTurns,
    Model,
    Nodes,
    Out,
    Seed,
    Set,
    Split,
    Trust,
    argument,
    env_settings,
    option,
    run_settings,
)
from forkgym.harness.cli.rescore import rescore
from forkgym.harness.cli.view import view

app = typer.Typer(
    help="Train and evaluate tool-using agents in text environments that fork.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)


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
    benchmark: Benchmark = None,
    env: Env = None,
    agent: Agent = None,
    data: Data = None,
    eval_data: Annotated[str | None, option("FILE", "Tasks to validate on.")] = None,
    model: Model = None,
    algo: Annotated[str | None, option("NAME", "A recipe from `forkgym list`.")] = None,
    steps: Annotated[int | None, option("N", "Batches to sample and learn from.")] = None,
    dry_run: Annotated[
        bool | None,
        typer.Option("--dry-run", help="Only measure the run's memory and project its length."),
    ] = None,
    teacher: Annotated[
        str | None, option("NAME|DIR", "A model to distil, or self or start.")
    ] = None,
    demonstrations: Demonstrations = None,
    backend: Backend = None,
    base_url: BaseUrl = None,
    max_turns: MaxTurns = None,
    concurrency: Concurrency = None,
    seed: Seed = None,
    out: Out = None,
    gpus: Gpus = None,
    nodes: Nodes = None,
    assignments: Set = None,
) -> None:
    """Train a model with reinforcement learning.

    It needs an environment and a model, from the config file or from flags, which override it.
    """
    settings = run_settings(locals())
    if gpus or nodes:
        _launch("train", config, settings, gpus, nodes)
        return
    from forkgym.harness import api

    api.train(config, **settings)


@app.command()
def sft(
    config: Config = None,
    demonstrations: Demonstrations = None,
    min_reward: Annotated[
        float | None, option("R", "Imitate episodes with this reward, in place of successes.")
    ] = None,
    benchmark: Benchmark = None,
    env: Env = None,
    agent: Agent = None,
    data: Data = None,
    eval_data: Annotated[str | None, option("FILE", "Tasks to validate on.")] = None,
    model: Model = None,
    algo: Annotated[str | None, option("sft|rc_sft", "rc_sft also imitates failures.")] = None,
    epochs: Annotated[
        float | None, option("N", "Passes over the demonstrations. Default: 1.")
    ] = None,
    steps: Annotated[int | None, option("N", "Batches, in place of --epochs.")] = None,
    backend: Backend = None,
    base_url: BaseUrl = None,
    max_turns: MaxTurns = None,
    concurrency: Concurrency = None,
    seed: Seed = None,
    out: Out = None,
    gpus: Gpus = None,
    nodes: Nodes = None,
    assignments: Set = None,
) -> None:
    """Train a model to imitate demonstrations.

    They come from an environment's oracle, a run's good episodes, or a file of chats. Flags
    override the config file.
    """
    settings = run_settings(locals())
    if gpus or nodes:
        _launch("sft", config, settings, gpus, nodes)
        return
    from forkgym.harness import api

    api.sft(config, **settings)


def _launch(
    command: Literal["train", "sft"],
    config: str | None,
    settings: dict[str, Any],
    gpus: int | None,
    nodes: int | None,
) -> None:
    from forkgym.harness.launch.job import Job
    from forkgym.harness.launch.run import train_on_gpus

    if gpus is None:
        raise UsageError("--nodes needs --gpus, the number of GPUs to use on each node.")
    dry_run = bool(settings.pop("dry_run", False))
    train_on_gpus(Job(command, config, settings, dry_run), gpus, nodes or 1)


@app.command("eval")
def evaluate(
    config: Config = None,
    benchmark: Benchmark = None,
    env: Env = None,
    agent: Agent = None,
    data: Data = None,
    split: Split = None,
    limit: Annotated[int | None, option("N", "Take only the first N tasks.")] = None,
    shuffle: Annotated[
        bool | None,
        typer.Option("--shuffle", help="Put the tasks in a random order before --limit."),
    ] = None,
    samples: Annotated[int | None, option("N", "Episodes per task.")] = None,
    by: Annotated[
        list[str] | None, option("FIELD", "Break the scores down by this field of the tasks.")
    ] = None,
    max_cost: Annotated[
        float | None, option("AMOUNT", "Stop at this cost, by the prices that you set.")
    ] = None,
    require: Annotated[
        list[str] | None, option("RULE", "Exit with 3 unless, say, 'success_rate>=0.6'.")
    ] = None,
    max_error_rate: Annotated[
        float | None, option("SHARE", "Exit with 3 if more of the episodes are errors.")
    ] = None,
    model: Model = None,
    trust: Trust = None,
    backend: Backend = None,
    base_url: BaseUrl = None,
    max_turns: MaxTurns = None,
    concurrency: Concurrency = None,
    seed: Seed = None,
    out: Out = None,
    gpus: Gpus = None,
    assignments: Set = None,
) -> None:
    """Evaluate a model, or a suite of models and environments.

    Flags override the config file. `--model RUN` takes a training run's settings and held-out
    tasks. `--model oracle` plays the environment's own solution.
    """
    settings = run_settings(locals())
    from forkgym.harness import api

    if gpus:
        from forkgym.harness.launch.job import Job
        from forkgym.harness.launch.run import evaluation_settings

        settings = evaluation_settings(Job("eval", config, settings), gpus)
    summary = api.evaluate(config, **settings)
    if not summary["complete"]:
        raise typer.Exit(1)
    if not all(each["met"] for each in summary.get("requirements", ())):
        raise typer.Exit(3)


app.command()(rescore)


@app.command()
def compare(
    runs: Annotated[list[str], argument("RUN")],
    metric: Annotated[
        str | None, option("KEY", "The curve of training runs, as in train/loss.")
    ] = None,
    x: Annotated[str | None, option("steps|tokens|seconds", "The curves' axis.", "--x")] = None,
    out: Annotated[
        list[str] | None, option("FILE", "Write .json or, for curves, .png, .pdf or .csv.")
    ] = None,
) -> None:
    """Compare run folders with the first of them.

    Evaluations are compared task by task, and training runs by their curves.
    """
    from forkgym.harness import api

    api.compare(*runs, metric=metric, x=x, out=out or ())


app.command()(view)


@app.command()
def export(
    source: Annotated[str, argument("RUN|ENV")],
    format: Annotated[
        str,
        option("NAME", "sft, messages, preferences, model, swe-bench, tasks or verl.", "--format"),
    ],
    out: Annotated[str, option("PATH", "A .jsonl or .parquet file, or a folder for a model.")],
    model: Annotated[str | None, option("NAME|DIR", "Word the data for this model.")] = None,
    min_reward: Annotated[
        float | None, option("R", "Take episodes with this reward, in place of successes.")
    ] = None,
    margin: Annotated[
        float | None, option("R", "The least gap in value for a pair of preferences.")
    ] = None,
    data: Data = None,
    split: Split = None,
    assignments: EnvSet = None,
    force: Annotated[bool, typer.Option("--force", help="Replace the file.")] = False,
) -> None:
    """Write episodes, a model or tasks for other programs.

    The formats tasks and verl take an environment, and the others a run folder.
    """
    from forkgym.harness import api

    arguments, columns, encoding = env_settings(assignments)
    options: dict[str, Any] = {"model": model, "min_reward": min_reward, "margin": margin}
    options["encoding"] = encoding
    options |= {"env_args": arguments, "data": data, "columns": columns, "split": split}
    api.export(source, format=format, out=out, force=force, **options)  # type: ignore[arg-type]


@app.command()
def new(name: Annotated[str, argument("NAME")]) -> None:
    """Start your own environment, as a package in the folder NAME."""
    from forkgym.harness.cli import scaffold

    folder, id = scaffold.create(name)
    print(f"Made {id} in {folder}. Its README.md has the next steps. First:")
    print(shlex.join(["pip", "install", "--editable", os.path.join(".", folder)]))


@app.command()
def serve(
    env: Annotated[str, argument("ID|FILE.py:Class")],
    data: Data = None,
    host: Annotated[
        str | None, option("ADDRESS", "Default: 127.0.0.1. Any other needs a token.")
    ] = None,
    port: Annotated[int | None, option("N", "Default: 8000. 0 takes any free one.")] = None,
    token_env: Annotated[
        str | None, option("NAME", "The token's variable. Default: FORKGYM_TOKEN.")
    ] = None,
    max_sessions: Annotated[int | None, option("N", "Connections at once. Default: 128.")] = None,
    max_forks: Annotated[int | None, option("N", "Saved points at once. Default: 4096.")] = None,
    max_message_kb: Annotated[
        int | None, option("N", "A client's largest message. Default: 1024.")
    ] = None,
    idle_seconds: Annotated[
        float | None, option("S", "Until an unused session or fork ends. Default: 900.")
    ] = None,
    assignments: EnvSet = None,
) -> None:
    """Serve an environment over the network.

    It speaks OpenEnv's WebSocket protocol, with forks added.
    """
    flags = dict(locals())
    from forkgym.core.settings import checked
    from forkgym.harness.serving import server
    from forkgym.harness.tasksets.taskset import TaskSet

    given = {key: flags[key] for key in server.Hosting.model_fields if flags[key] is not None}
    arguments, columns, encoding = env_settings(assignments)
    taskset = TaskSet(env, arguments, data, columns, encoding=encoding)
    server.serve(taskset, env, checked(server.Hosting, given))


@app.command("list")
def list_all() -> None:
    """List the benchmarks, the environments, the algorithms and their parts."""
    from forkgym.algos.parts import PARTS, SHAPERS, part_name
    from forkgym.algos.symptoms import by_symptom
    from forkgym.envs.benchmarks.catalogue import benchmarks
    from forkgym.envs.registry import installed, registered
    from forkgym.harness.training import catalogue

    installed()

    def section(title: str, rows: dict[str, Any]) -> None:
        print(title)
        for name, text in rows.items():
            print(f"  {name:<22} {(text or ' ').splitlines()[0]}")

    titles = {
        name: f"{each.title} (also trains)" if each.training else each.title
        for name, each in benchmarks().items()
    }
    section("Benchmarks (--benchmark)", titles)
    section("Environments (--env)", {id: cls.__doc__ for id, cls in registered.items()})
    recipes = {
        name: ", ".join(
            [f"{kind} {part_name(recipe[kind])}" for kind in PARTS if kind in recipe]
            + [f"shaping {each}" for each in recipe["shaping"]]
        )
        for name, recipe in catalogue.recipes().items()
    }
    for symptom, names in by_symptom(recipes).items():
        section(f"Algorithms (--algo): {symptom}", {name: recipes[name] for name in names})
    for kind, parts in PARTS.items():
        title = f"{kind.capitalize()} (--set {kind}.name=)"
        section(title, {name: cls.__doc__ for name, cls in parts.items()})
    section("Shaping (--set shaping.NAME=true)", {n: cls.__doc__ for n, cls in SHAPERS.items()})


@app.command()
def play(
    env: Annotated[str, option("ID|FILE.py:Class", "The environment.")],
    data: Data = None,
    task: Annotated[str | None, option("ID|N", "The task's id or index.")] = None,
    max_turns: MaxTurns = None,
    seed: Annotated[int, typer.Option(min=0, metavar="N", help="Seeds the episode.")] = 0,
    assignments: EnvSet = None,
) -> None:
    """Play an episode yourself. End a line with a backslash to go on in the next."""
    from forkgym.harness.cli.play import play
    from forkgym.harness.tasksets.taskset import TaskSet

    arguments, columns, encoding = env_settings(assignments)
    play(TaskSet(env, arguments, data, columns, encoding=encoding), task, seed, max_turns)


@app.command()
def check(
    env: Annotated[str | None, argument("ID|FILE.py:Class|CONFIG.toml")] = None,
    benchmark: Benchmark = None,
    model: Model = None,
    data: Data = None,
    limit: Annotated[int, typer.Option(min=1, metavar="N", help="Tasks to draw.")] = 8,
    max_turns: MaxTurns = None,
    seed: Annotated[int, typer.Option(min=0, metavar="N", help="Seeds the draw.")] = 0,
    assignments: EnvSet = None,
) -> None:
    """Audit an environment, or those of a config, before you train.

    It tests the interface, repeatability, forks and rewards, and exits with 3 on a failure.
    With --model it says what it finds in a model's chat template and architecture, and
    also takes --set chat.KEY=VALUE.
    """
    from forkgym.harness import api
    from forkgym.harness.config.values import parse_assignments

    for_chat = [each for each in assignments or () if each.startswith("chat.")]
    for_env = [each for each in assignments or () if each not in for_chat]
    arguments, columns, encoding = env_settings(for_env)
    options: dict[str, Any] = {"limit": limit, "max_turns": max_turns, "seed": seed}
    options |= {"encoding": encoding, "model": model, "benchmark": benchmark}
    options["chat"] = parse_assignments(for_chat).get("chat")
    if not api.check(env, env_args=arguments, data=data, columns=columns, **options).passed:
        raise typer.Exit(3)


def main() -> None:
    """Exits with 2 for bad input, 3 for a missed check or requirement, and 1 for the rest."""
    logging.basicConfig(format="%(message)s")
    try:
        app(prog_name="forkgym")
    except (ForkgymError, OSError) as error:
        from forkgym.harness.console import harmless

        print(f"Error: {harmless(str(error))}", file=sys.stderr)
        exit_promptly(2 if isinstance(error, UsageError) else 1)
    except SystemExit as exit:
        if exit.code == 130:  # typer's answer to Ctrl-C
            print("Interrupted.", file=sys.stderr)
            sys.stdout.flush()
            # After a second Ctrl-C a thread may be inside torch, where an ordinary exit aborts.
            os._exit(1)
        if isinstance(exit.code, str):
            raise
        exit_promptly(exit.code or 0)

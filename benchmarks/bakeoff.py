"""Held-out success against CPU seconds of training, for each recipe, with a real model.

    python -m benchmarks.bakeoff --out runs/bakeoff --questions FOLDER
    python -m benchmarks.bakeoff --out runs/bakeoff --envs stock --recipes auto grpo@3e-4 --seeds 0

Each run has one thread. Its time is the CPU time of its steps, without loading and validation.
The same command resumes, and a larger --seconds goes on. Several commands may share one --out,
which gets `bakeoff.csv` and `bakeoff.png` of all the runs in it. docs/lab.md has the results.
"""

import argparse
import csv
import itertools
import json
from pathlib import Path

import torch
from matplotlib.figure import Figure

import forkgym
from forkgym.algos.auto import AutoCredit
from forkgym.algos.credit.expectation import CHANCE
from forkgym.algos.growth.builder import PerTask
from forkgym.algos.growth.search import SEARCHED
from forkgym.core.loading import load_object
from forkgym.envs import read_tasks

EXAMPLES = Path(__file__).resolve().parent.parent / "examples"
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SOLVED = 0.95
VALIDATION = {"tasks": 48, "every": 0, "temperature": 0, "end_on_best": False}
FIRST_VALIDATION_SECONDS = 20


class UnshapedShop(load_object(f"{EXAMPLES}/sql/shop.py:Shop")):
    """Write a SQLite query that answers the question. Try it with run, then submit it.
    products(name, category, price)
    orders(customer, product, quantity)"""

    def reward(self, amount, name="reward"):
        """Pay for the right query alone, and not for valid ones on the way."""
        if name == "correct":
            super().reward(amount, name)


def budgets(turns, tokens):
    return {"max_turns": turns, "sampling": {"max_tokens": tokens}}


ENVIRONMENTS = {
    "directory": {"env": "forkgym/Directory-v0", "env_args": {"hops": 3}, **budgets(4, 12)},
    "stock": {"env": f"{EXAMPLES}/stock/stock.py:Stock", **budgets(4, 32)},
    "sql": {"env": UnshapedShop, **budgets(3, 40)},
    "tracker": {"env": "forkgym/Tracker-v0", "env_args": {"levels": [1]}, **budgets(5, 48)},
    "shop": {"env": "forkgym/Shop-v0", "env_args": {"levels": [1]}, **budgets(10, 32)},
    "parcels": {"env": f"{EXAMPLES}/parcels/parcels.py:Parcels", **budgets(4, 64)},
    "multihop": {
        "env": f"{EXAMPLES}/multihop/multihop.py:MultiHop",
        "env_args": {"top_k": 1, "max_chars": 600},
        **budgets(3, 32),
    },
}
FEW_TASKS = {
    "stock": lambda: [*map(dict, read_tasks(EXAMPLES / "stock/tasks.jsonl"))],
    "sql": lambda: [*UnshapedShop().load_tasks()],
}
"""The tasks of the environments of which a quarter is held out, since a tenth would be too few."""


class WithoutForks(PerTask):
    """The search's rounds as independent episodes from the start, to show what its forks give."""

    async def grow(self, builder):
        builder.tree.meta[SEARCHED] = True
        for count in (1, 4, 16):
            episodes = await builder.start(count, save=False)
            for episode in episodes:
                episode.last.marks[CHANCE] = 1.0
            if any(episode.solved for episode in episodes):
                return


RECIPES = {
    "auto": {"algo": "auto", "guide": {"source": "none"}},
    "auto-oracle": {"algo": "auto", "guide": {"source": "oracle"}},
    "auto-no-planner": {"algo": "auto", "guide": {"source": "none"}, "growth": {"planner": False}},
    "auto-no-forks": {"algo": "auto", "growth": WithoutForks(), "credit": AutoCredit()},
    "auto-no-replay": {"algo": "auto", "guide": {"source": "none"}, "replay": {"trees": 0}},
    "graph": {"algo": "graph"},
    "grpo": {"algo": "grpo", "loss": {"kl_coef": 0}},
    "sft": {"algo": "sft", "tasks_per_step": 4},
}
USUAL = ("auto", "graph", "grpo@3e-4", "grpo@1e-3")


def spent(run):
    """The CPU seconds that a run had taken after each of its steps, from step 0 on."""
    file = run / "metrics.jsonl"
    rows = read_tasks(file) if file.exists() and file.stat().st_size else []
    return [*itertools.accumulate((row["cpu_seconds"] for row in rows), initial=0.0)]


def curve(run):
    """A run's validations, each as its CPU seconds and its rate of success."""
    seconds = spent(run)
    rows = read_tasks(run / "validation.jsonl")
    return [(seconds[row["step"]], row["success_rate_with_errors"]) for row in rows]


def is_over(run, seconds):
    if not (run / "summary.json").exists():
        return False
    gave_up = json.loads((run / "summary.json").read_text())["stopped_by"] == "patience"
    return gave_up or spent(run)[-1] >= seconds or curve(run)[-1][1] >= SOLVED


def train(run, settings, seconds):
    """Train in stretches that each add about 30% to the run's time, and validate after each."""
    while not is_over(run, seconds):
        so_far = spent(run)
        done = len(so_far) - 1
        more = 1
        if done:
            stretch = max(FIRST_VALIDATION_SECONDS, 0.3 * so_far[-1])
            last_steps = min(done, 3)
            step_seconds = (so_far[-1] - so_far[-1 - last_steps]) / last_steps
            more = max(1, round(min(stretch, seconds - so_far[-1]) / step_seconds))
        forkgym.train(**settings, steps=done + more, checkpoint_every=1000, out=run, quiet=True)


def settings_for(environment, recipe, seed, questions):
    name, _, rate = recipe.partition("@")
    settings = ENVIRONMENTS[environment] | RECIPES[name]
    settings |= {"model": MODEL, "seed": seed, "validation": VALIDATION, "concurrency": 128}
    if rate:
        settings["learner"] = {"lr": float(rate)}
    if environment in FEW_TASKS:
        tasks = FEW_TASKS[environment]()
        settings["data"] = [task for number, task in enumerate(tasks) if number % 4 != 3]
        settings["eval_data"] = tasks[3::4]
    if environment == "multihop":
        settings["data"] = questions / "train_slice.json.gz"
        settings["eval_data"] = questions / "dev_slice.json.gz"
    return settings


def write_results(out):
    """Write the curves of all runs in the folder as a table, and as a plot for each environment."""
    runs = sorted(file.parent for file in out.glob("*/*/*/validation.jsonl"))
    with (out / "bakeoff.csv").open("w", newline="") as file:
        writer = csv.writer(file, lineterminator="\n")
        writer.writerow(["environment", "recipe", "seed", "cpu_seconds", "success"])
        for run in runs:
            writer.writerows([*run.parts[-3:], f"{x:.0f}", f"{y:.2f}"] for x, y in curve(run))
    environments = [name for name in ENVIRONMENTS if (out / name).is_dir()]
    recipes = sorted({run.parent.name for run in runs})
    figure = Figure(figsize=(3.2 * len(environments), 3.6), layout="constrained")
    panels = figure.subplots(1, len(environments), sharey=True, squeeze=False)[0]
    lines = {}
    for environment, panel in zip(environments, panels, strict=True):
        panel.set(title=environment, xlabel="CPU seconds", ylim=(-0.02, 1.02))
        for run in (run for run in runs if run.parts[-3] == environment):
            recipe = run.parent.name
            points = zip(*curve(run), strict=True)
            (lines[recipe],) = panel.plot(*points, ".-", color=f"C{recipes.index(recipe)}", lw=1)
    panels[0].set(ylabel="held-out success")
    figure.legend(lines.values(), lines, loc="outside lower center", ncols=8, frameon=False)
    figure.savefig(out / "bakeoff.png", dpi=110)


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--envs", nargs="+", default=[*ENVIRONMENTS], choices=ENVIRONMENTS)
    recipes_help = f"of {', '.join(RECIPES)}; NAME@RATE sets the learning rate"
    parser.add_argument("--recipes", nargs="+", default=USUAL, help=recipes_help)
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    parser.add_argument("--seconds", type=float, default=900, help="of training, for each run")
    questions_help = "a folder with 2WikiMultiHopQA's train_slice.json.gz and dev_slice.json.gz"
    parser.add_argument("--questions", type=Path, help=questions_help)
    options = parser.parse_args()
    if unknown := [each for each in options.recipes if each.partition("@")[0] not in RECIPES]:
        parser.error(f"unknown recipe {unknown[0]!r}")
    if "multihop" in options.envs and not options.questions:
        parser.error("multihop needs --questions")
    torch.set_num_threads(1)
    for environment, seed, recipe in itertools.product(
        options.envs, options.seeds, options.recipes
    ):
        run = options.out / environment / recipe / str(seed)
        train(run, settings_for(environment, recipe, seed, options.questions), options.seconds)
        points = ", ".join(f"{success:.2f} at {seconds:.0f}" for seconds, success in curve(run))
        print(f"{environment} {recipe} seed {seed}: {points}", flush=True)
    write_results(options.out)


if __name__ == "__main__":
    main()

"""Held-out success against CPU seconds of training, for each recipe, with SmolLM2-135M.

    python -m benchmarks.bakeoff --out runs/bakeoff
    python -m benchmarks.bakeoff --out runs/bakeoff --recipes search grpo --seeds 0 --seconds 600

Each run has one thread, so its training time is its CPU time if it has a core to itself.
Validation is not counted. The same command resumes, and a larger --seconds goes on.
"""

import argparse
import itertools
from pathlib import Path

import torch

import forkgym
from forkgym.envs import read_tasks

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
ENVIRONMENTS = {
    # Paid for the answer alone.
    "directory": {
        "env": "forkgym/Directory-v0",
        "env_args": {"hops": 3},
        "max_turns": 4,
        "sampling": {"max_tokens": 12},
    },
}
RECIPES = ("search", "graph", "grpo")
VALIDATE_EVERY = 5


def spent(run):
    """The seconds of training that a run had taken after each of its steps, from step 0 on."""
    file = run / "metrics.jsonl"
    rows = read_tasks(file) if file.exists() and file.stat().st_size else []
    seconds = (row["rollout_seconds"] + row["update_seconds"] for row in rows)
    return [*itertools.accumulate(seconds, initial=0.0)]


def train(run, environment, recipe, seed, rate, seconds):
    """Train from one validation to the next, until the run has had its seconds."""
    while (so_far := spent(run))[-1] < seconds:
        steps = ((len(so_far) - 1) // VALIDATE_EVERY + 1) * VALIDATE_EVERY
        forkgym.train(
            **ENVIRONMENTS[environment],
            model=MODEL,
            algo=recipe,
            loss={"kl_coef": 0},
            learner={"lr": rate},
            validation={"tasks": 48, "every": VALIDATE_EVERY, "temperature": 0},
            steps=steps,
            checkpoint_every=VALIDATE_EVERY,
            concurrency=128,
            seed=seed,
            out=run,
            quiet=True,
        )


def curve(run):
    seconds = spent(run)
    rows = read_tasks(run / "validation.jsonl")
    return [(seconds[row["step"]], row["success_rate_with_errors"]) for row in rows]


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--envs", nargs="+", default=[*ENVIRONMENTS], choices=ENVIRONMENTS)
    parser.add_argument("--recipes", nargs="+", default=RECIPES)
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    parser.add_argument("--rate", type=float, default=3e-4, help="the learning rate")
    parser.add_argument("--seconds", type=float, default=900, help="of training, for each run")
    options = parser.parse_args()
    torch.set_num_threads(1)
    for environment, seed, recipe in itertools.product(
        options.envs, options.seeds, options.recipes
    ):
        run = options.out / environment / f"{recipe}-{options.rate}-{seed}"
        train(run, environment, recipe, seed, options.rate, options.seconds)
        points = ", ".join(f"{success:.2f} at {seconds:.0f}" for seconds, success in curve(run))
        print(f"{environment} {recipe} seed {seed}: {points}", flush=True)


if __name__ == "__main__":
    main()

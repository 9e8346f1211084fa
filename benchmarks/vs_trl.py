"""Whole training steps through TRL's GRPOTrainer and through forkgym, in one run.

Both get the same model, template, tools, tasks, token budget, LoRA rank, precision and threads,
each in a process of its own. TRL runs at each of several settings, and its fastest counts; one
that falls behind an earlier one is stopped. Rewards have noise, so that no group is skipped. Exits
with 1 if a target is missed.
"""

import argparse
import json
import multiprocessing
import os
import statistics
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import torch

# Python looks for imports beside a script, and the package `benchmarks` is one folder up.
sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

from benchmarks.devices import peak_flops
from benchmarks.whole_step.figures import Setup
from benchmarks.whole_step.with_forkgym import with_forkgym
from benchmarks.whole_step.workloads import SEARCH, TOOLS, Workload, long_workload

TARGETS = {"tools": 20.0, "search": 5.0, "long": 8.0}
TRL_SETTINGS = {
    "1 a pass": {"per_device_train_batch_size": 1},
    "2 a pass": {"per_device_train_batch_size": 2},
    "4 a pass": {"per_device_train_batch_size": 4},
    "continuous": {"per_device_train_batch_size": 2, "use_transformers_continuous_batching": True},
}
# Few heads and a small vocabulary, so that attention and the output layer do not take far more of
# the step than they do in a real model.
LONG_MODEL = {
    "vocab_size": 1536,
    "hidden_size": 256,
    "intermediate_size": 768,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 64,
}
SHORT_STEP_SECONDS = 30
CPU = torch.device("cpu")


def with_trl(*arguments):
    """Import TRL only in its own process, so that it adds nothing to forkgym's peak memory."""
    from benchmarks.whole_step.with_trl import with_trl

    return with_trl(*arguments)


def in_own_process(trainer, *arguments) -> dict[str, float]:
    spawn = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(1, spawn, torch.set_num_threads, (torch.get_num_threads(),)) as pool:
        return pool.submit(trainer, *arguments).result()


def show(label: str, found: dict[str, float]) -> None:
    columns = [f"{key} {round(value, 2):g}" for key, value in found.items()]
    print(f"  {label:<16}", *columns, sep="  ", flush=True)


def compare(workload: Workload, setup: Setup, trl_settings: list[str]) -> dict:
    """Time forkgym, and TRL at each of these settings."""
    runs, theirs = [], {}
    for name in trl_settings:
        # A short step varies most with the machine's load, so it is timed several times.
        if not runs or runs[0]["step"] < SHORT_STEP_SECONDS:
            runs.append(in_own_process(with_forkgym, workload, setup))
            show("forkgym", runs[-1])
        fastest = min((found["step"] for found in theirs.values()), default=0)
        try:
            theirs[name] = in_own_process(with_trl, workload, setup, TRL_SETTINGS[name], fastest)
        except Exception as error:  # it was too slow or too large, and another setting may do
            print(f"  TRL, {name} ended: {error!r:.200}", flush=True)
        else:
            show(f"TRL, {name}", theirs[name])
    if not theirs:
        sys.exit("TRL finished at none of its settings.")
    ours = {key: statistics.median(run[key] for run in runs) for key in runs[0]}
    speedup = min(found["step"] for found in theirs.values()) / ours["step"]
    return {"speedup": speedup, "forkgym": ours, "trl": theirs}


def workload_named(name: str, folder: Path) -> Workload:
    if name == "long":
        return long_workload(folder, LONG_MODEL, CPU)
    return {"tools": TOOLS, "search": SEARCH}[name]


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--json", type=Path)
    parser.add_argument("--steps", type=int, default=1)
    parser.add_argument("--threads", type=int, default=os.cpu_count())
    parser.add_argument("--workloads", nargs="+", choices=TARGETS, default=[*TARGETS])
    parser.add_argument("--trl", nargs="+", choices=TRL_SETTINGS, default=[*TRL_SETTINGS])
    parser.add_argument(
        "--only-forkgym",
        action="store_true",
        help="leave TRL out, and run in this process so that a profiler sees the step",
    )
    return parser.parse_args()


def main() -> int:
    options = parse_options()
    os.environ |= {"OMP_NUM_THREADS": str(options.threads), "HF_HUB_DISABLE_TELEMETRY": "1"}
    torch.set_num_threads(options.threads)
    setup = Setup(steps=options.steps, peak_flops=peak_flops(CPU, torch.float32, size=2048))
    peak_gflops = setup.peak_flops / 1e9
    print(f"A matrix product reaches {peak_gflops:.0f} GFLOP/s in float32.")

    results, missed = {}, False
    for name in options.workloads:
        print(name, flush=True)
        with tempfile.TemporaryDirectory() as folder:
            workload = workload_named(name, Path(folder))
            if options.only_forkgym:
                found = {"forkgym": with_forkgym(workload, setup)}
                show("forkgym", found["forkgym"])
            else:
                found = compare(workload, setup, options.trl)
                print(f"  {found['speedup']:.1f} times as fast, for a target of {TARGETS[name]}")
                missed |= found["speedup"] < TARGETS[name]
        results[name] = found | {"target": TARGETS[name], "peak_gflops": peak_gflops}
        if options.json:
            options.json.write_text(json.dumps(results, indent=2))
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())

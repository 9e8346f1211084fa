"""Whole training steps through TRL's GRPOTrainer and through forkgym, in one run.

Both get the same model, template, tools, tasks, token budget, LoRA rank, precision and threads,
each in a process of its own. TRL runs at each of several settings, and its fastest counts; one
that falls behind an earlier one is stopped. Rewards have noise, so that no group is skipped. Exits
with 1 if a target is missed.
"""

import argparse
import json
import math
import multiprocessing
import os
import resource
import signal
import statistics
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from importlib import resources
from pathlib import Path

import forkgym
from forkgym import Message
from forkgym.core.messages import exchange
from forkgym.envs import Directory, read_tasks
from forkgym.envs.tools.directory import CITIES, PEOPLE, TEAMS

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEMPLATE = str(resources.files("trl") / "chat_templates/qwen2_5.jinja")
TASKS, EPISODES, TURNS, RANK = 2, 8, 3, 8
TRL_SETTINGS = {
    "1 a pass": {"per_device_train_batch_size": 1},
    "2 a pass": {"per_device_train_batch_size": 2},
    "4 a pass": {"per_device_train_batch_size": 4},
    "continuous": {"per_device_train_batch_size": 2, "use_transformers_continuous_batching": True},
}


class Tools(Directory):
    """Answer questions about a company. Look facts up with the tools, then reply with one word."""

    def __init__(self):
        super().__init__(train_tasks=TASKS, test_tasks=1)
        self.worked_examples = self.worked_examples[:10]  # for a prompt of 520 tokens


class Search(forkgym.ToolEnv):
    """Search twice, then answer in one word."""

    worked_examples = (
        *(Message("user", "Who is Ann?"), *exchange("search", {"query": "Ann"}, "Ann is in Oslo.")),
        Message("assistant", "Oslo"),
        *(Message("user", "Who is Bob?"), *exchange("search", {"query": "Bob"}, "Bob is in Rome.")),
        Message("assistant", "Rome"),
    )

    def load_tasks(self):
        splits = ["train"] * TASKS + ["test"]
        return [{"name": name, "split": split} for name, split in zip(PEOPLE, splits, strict=False)]

    def start(self, task):
        return f"Who is {task['name']}?"

    @forkgym.tool
    def search(self, query: str) -> str:
        """Passages about the query."""
        pick = self.np_random.choice
        facts = (f"{pick(PEOPLE)} of {pick(TEAMS)} is in {pick(CITIES)}." for _ in range(70))
        return " ".join(facts)

    def score(self, answer):
        return 0


# An environment, the tokens allowed after the prompt, and the target.
WORKLOADS = {"tools": (Tools, 96, 12.0), "search": (Search, 600, 1.5)}


def noise(count):
    return [os.urandom(1)[0] / 255 for _ in range(count)]


def with_forkgym(workload, steps, settings):
    from forkgym.agents.renderer import Renderer
    from forkgym.agents.settings import Chat
    from forkgym.harness.trl import Factory

    env, budget, _ = WORKLOADS[workload]
    first = Factory((env, {}, None), False, 0, None).example
    template = Renderer.load(MODEL, Chat(template=TEMPLATE)).template
    prompt = len(template.ids(first.messages, first.tools))

    class Noise:
        def pay(self, trees, tokens):
            ends = [episode.turns[-1] for tree in trees for episode in tree.scored()]
            return dict(zip(ends, noise(len(ends)), strict=True))

    with tempfile.TemporaryDirectory() as out:
        forkgym.train(
            env=env,
            model=MODEL,
            algo="grpo",
            steps=steps,
            tasks_per_step=TASKS,
            max_turns=TURNS,
            max_context=prompt + budget,
            sampling={"max_tokens": budget},
            chat={"template": TEMPLATE},
            growth={"episodes": EPISODES},
            loss={"kl_coef": 0},
            shaping={"noise": Noise()},
            learner={"lora_rank": RANK},
            compute={"device": "cpu"},
            validation={"tasks": 0},
            out=out,
            quiet=True,
        )
        rows = read_tasks(f"{out}/metrics.jsonl")
        ends = [e.turns[-1] for tree in forkgym.read_trees(out) for e in tree.scored()]
    assert all(row["advantage_share"] == 1 for row in rows)
    return {
        "sampling": sum(row["rollout_seconds"] for row in rows),
        "update": sum(row["update_seconds"] for row in rows),
        "tokens": sum(len(turn.full_context()) + len(turn.action_ids) for turn in ends),
        "tool_calls": sum(row["tool_calls"] for row in rows),
    }


def with_trl(workload, steps, settings):
    import peft
    import transformers
    import trl

    env, budget, _ = WORKLOADS[workload]
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    tokenizer.chat_template = Path(TEMPLATE).read_text()
    given = forkgym.for_trl(env, max_turns=TURNS)
    given["reward_funcs"] = [
        given["reward_funcs"],
        lambda completions, **_: noise(len(completions)),
    ]
    times = {"sampling": 0.0, "whole": 0.0}
    patience = settings.pop("patience") * steps

    def give_up(*_):
        raise TimeoutError("it is slower than an earlier setting")

    class Trainer(trl.GRPOTrainer):
        def _generate_and_score_completions(self, inputs):
            began = time.perf_counter()
            made = super()._generate_and_score_completions(inputs)
            times["sampling"] += time.perf_counter() - began
            return made

    class Clock(transformers.TrainerCallback):
        def on_train_begin(self, *_, **__):
            signal.signal(signal.SIGALRM, give_up)
            signal.alarm(math.ceil(patience))

        def on_step_begin(self, *_, **__):
            times["whole"] -= time.perf_counter()

        def on_step_end(self, *_, **__):
            times["whole"] += time.perf_counter()

    with tempfile.TemporaryDirectory() as out:
        config = trl.GRPOConfig(
            out,
            max_steps=steps,
            num_generations=EPISODES,
            gradient_accumulation_steps=TASKS * EPISODES // settings["per_device_train_batch_size"],
            max_completion_length=budget,
            max_tool_calling_iterations=TURNS - 1,
            beta=0.0,
            use_cpu=True,
            bf16=False,
            gradient_checkpointing=False,
            disable_dropout=True,
            model_init_kwargs={"dtype": "float32"},
            learning_rate=1e-4,
            logging_steps=1,
            save_strategy="no",
            disable_tqdm=True,
            **settings,
        )
        lora = peft.LoraConfig(r=RANK, lora_alpha=2 * RANK, target_modules="all-linear")
        more = {"peft_config": lora, "processing_class": tokenizer, "callbacks": [Clock()]}
        trainer = Trainer(MODEL, args=config, **given, **more)
        trainer.remove_callback(transformers.PrinterCallback)
        trainer.train()
    rows = trainer.state.log_history[:steps]
    return {
        "sampling": times["sampling"],
        "update": times["whole"] - times["sampling"],
        "tokens": rows[-1]["num_tokens"],
        "tool_calls": sum(row["tools/call_frequency"] for row in rows) * TASKS * EPISODES,
    }


def measured(trainer, workload, steps, threads, settings):
    import torch

    torch.set_num_threads(threads)
    found = {key: value / steps for key, value in trainer(workload, steps, settings).items()}
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
    return found | {"step": found["sampling"] + found["update"], "peak_gb": peak}


def apart(name, trainer, workload, options, settings=None):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        job = pool.submit(measured, trainer, workload, options.steps, options.threads, settings)
        if settings and job.exception():
            return print(f"{workload:<7} {name:<16} ended: {job.exception()!r:.200}", flush=True)
        found = job.result()
    print(f"{workload:<7} {name:<16}", *(f"{k} {v:.1f} " for k, v in found.items()), flush=True)
    return found


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--json", type=Path)
    parser.add_argument("--steps", type=int, default=1)
    parser.add_argument("--threads", type=int, default=os.cpu_count())
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=[*WORKLOADS])
    parser.add_argument("--trl", nargs="+", choices=TRL_SETTINGS, default=[*TRL_SETTINGS])
    options, results = parser.parse_args(), {}
    os.environ |= {"OMP_NUM_THREADS": str(options.threads), "TRL_EXPERIMENTAL_SILENCE": "1"}
    for workload in options.workloads:
        runs, theirs = [], {}
        for name in options.trl:
            # A short step varies most with the machine's load, so it is timed several times.
            if not runs or runs[0]["step"] < 30:
                runs.append(apart("forkgym", with_forkgym, workload, options))
            best = min((found["step"] for found in theirs.values()), default=0)
            settings = TRL_SETTINGS[name] | {"patience": best}
            if found := apart(f"TRL, {name}", with_trl, workload, options, settings):
                theirs[name] = found
        ours = {key: statistics.median(run[key] for run in runs) for key in runs[0]}
        speedup = min(found["step"] for found in theirs.values()) / ours["step"]
        results[workload] = {"speedup": speedup, "forkgym": ours, "trl": theirs}
        print(f"{workload}: {speedup:.1f} times as fast, for a target of {WORKLOADS[workload][2]}")
    if options.json:
        options.json.write_text(json.dumps(results, indent=2))
    return any(found["speedup"] < WORKLOADS[name][2] for name, found in results.items())


if __name__ == "__main__":
    sys.exit(main())

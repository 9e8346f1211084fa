"""Measure each process's peak memory in a training run, alone and on two FSDP ranks.

A random model of 128M weights is trained in full for one step, through loading, the built-in
sampler, the update and the checkpoint. New processes then resume it for a second step. A peak is
the most resident memory, mapped files included, above what the process had after its imports.
Exits with 1 unless a rank's whole peak is under 0.7 of one process's, and also of the memory that
the weights and the optimiser alone take there. It needs Linux, and 4 GB.

Run it with: python -m benchmarks.fsdp_memory
"""

import argparse
import importlib
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import forkgym
from forkgym.envs import read_tasks
from tests.support import kit

TARGET = 0.7
STATE_BYTES = 20
"""For each weight: itself, its gradient, Adam's two moments, and the KL penalty's reference."""
# Qwen3-8B at an eighth of its width, so that a layer and the embeddings have their real shares.
VOCABULARY = 18992
SHAPE = {
    "hidden_size": 512,
    "intermediate_size": 1536,
    "num_hidden_layers": 36,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "head_dim": 64,
    "initializer_range": 0.02,
    "tie_word_embeddings": False,
}
PHASES = {"start": 1, "resume": 2}
"""The step at which each launch ends."""


class Parity(forkgym.Env):
    """Say something whose characters add up to an odd number."""

    system_prompt = ""  # so that the weights and the optimiser are measured, and not activations

    def load_tasks(self):
        return [{"id": number} for number in range(8)]

    async def start(self, task):
        return str(task["id"])

    async def score(self, answer):
        return float(sum(map(ord, answer)) % 2)


def save_model(folder: Path) -> int:
    """Save the model in bfloat16, as models are published. Returns its number of weights."""
    tokenizer = kit.tokenizer()
    tokenizer.add_tokens([f"w{number}x" for number in range(VOCABULARY - len(tokenizer))])
    tokenizer.save_pretrained(folder)
    model = kit.model("Qwen3", VOCABULARY, **SHAPE).bfloat16()
    model.save_pretrained(folder)
    return model.num_parameters()


def kilobytes(field: str) -> int:
    return int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1])


def train(model: str, out: str, steps: int, dtype: str) -> None:
    """Train in this process, and print its rank and its peak in bytes."""
    for module in (
        "forkgym.harness.training.open_loop",
        "torch.distributed.fsdp",
        "transformers.models.qwen3.modeling_qwen3",
    ):
        importlib.import_module(module)
    baseline = kilobytes("VmRSS")
    forkgym.train(
        env=Parity,
        model=model,
        out=out,
        steps=steps,
        algo="grpo",
        tasks_per_step=2,
        growth={"episodes": 8},
        max_turns=1,
        sampling={"max_tokens": 4, "stop": ["x"]},  # nearly every token ends so
        learner={"lora_rank": 0},
        compute={"device": "cpu", "parallel": "fsdp", "dtype": dtype},
        validation={"tasks": 0},
        keep_checkpoints=1,
        quiet=True,
    )
    peak = 1024 * (kilobytes("VmHWM") - baseline)
    sys.stdout.write(f"peak {os.environ.get('RANK', 0)} {peak}\n")


def peaks(ranks: int, *arguments: object) -> list[int]:
    """Launch `train` on some ranks, and return each one's peak."""
    launcher = []
    if ranks > 1:
        launcher = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
        launcher.append(f"--nproc-per-node={ranks}")
    own = ["-m", "benchmarks.fsdp_memory", "--worker", *map(str, arguments)]
    done = subprocess.run([sys.executable, *launcher, *own], capture_output=True, text=True)
    if done.returncode:
        sys.exit(done.stderr)
    found = dict(re.findall(r"peak (\d+) (\d+)", done.stdout))
    return [int(found[str(rank)]) for rank in range(ranks)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--dtype", choices=["float32", "bfloat16"], default="float32")
    parser.add_argument("--worker", nargs=4, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.worker:
        model, out, steps, dtype = options.worker
        return train(model, out, int(steps), dtype)

    found = {}
    with tempfile.TemporaryDirectory() as folder:
        count = save_model(model := Path(folder, "model"))
        state = STATE_BYTES * count
        print(f"{count / 1e6:.0f}M weights, whose training state takes {state / 2**20:.0f} MiB")
        for ranks in (1, 2):
            out = Path(folder, f"on-{ranks}")
            for phase, steps in PHASES.items():
                found[phase, ranks] = peaks(ranks, model, out, steps, options.dtype)
            norms = [row.get("grad_norm") for row in read_tasks(out / "metrics.jsonl")]
            if len(norms) != len(PHASES) or not all(norms):
                sys.exit(f"A step made no update, so its memory says nothing: {norms}")
            print(f"The gradient's norms on {ranks}: {', '.join(f'{n:.4f}' for n in norms)}")

    shares = []
    for phase in PHASES:
        (alone,) = found[phase, 1]
        print(f"{phase}, one process: {alone / 2**20:.0f} MiB")
        for rank, peak in enumerate(found[phase, 2]):
            shares += [peak / alone, peak / state]
            said = f"{peak / alone:.2f} of that and {peak / state:.2f} of the training state"
            print(f"{phase}, rank {rank} of 2: {peak / 2**20:.0f} MiB, or {said}")
    sys.exit(max(shares) >= TARGET)


if __name__ == "__main__":
    main()

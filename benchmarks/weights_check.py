"""How often the weights check stops an honest bfloat16 server, and how soon it stops a faulty one.

Tiny random models are trained with LoRA and Adam. A server decodes with a cache, and the learner
scores whole sequences, so their rounding differs as it does with vLLM. Checks run in batches.
Exits with 1 if honest servers fail once in 10,000 checks or more.
"""

import argparse
import copy
import math
import statistics
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import peft
import torch
import transformers
from torch import Tensor

from forkgym.engine.trial_adapter import exaggerate_adapter
from forkgym.harness.backends.weights_check import (
    PROBE_TOKENS,
    ROUNDING_IN_16_BITS,
    ROUNDING_IN_32_BITS,
    Fault,
    Rival,
    WeightsCheck,
)

VOCABULARY, PROMPT_TOKENS, MAX_GAP = 256, 24, 0.1
HONEST_STEPS = 4
"""Honest servers are checked after each of the first updates, which are the easiest to doubt."""


@dataclass(frozen=True)
class Setting:
    sharpness: float
    """Scales the output layer. The larger it is, the fewer tokens carry a probe's error."""
    lr: float
    temperature: float = 1.0

    def __str__(self) -> str:
        return f"sharpness {self.sharpness}, lr {self.lr:g}, temperature {self.temperature:g}"


HONEST = [Setting(8, 1e-5), Setting(20, 1e-5), Setting(20, 1e-4), Setting(40, 1e-5)]
HONEST.append(Setting(40, 1e-5, temperature=0.95))
FAULTY: list[tuple[Fault, Setting]] = [
    ("adapter", Setting(20, 1e-3)),
    ("adapter", Setting(20, 1e-4)),
    ("adapter", Setting(20, 1e-5)),
    ("temperature", Setting(20, 1e-5, temperature=0.7)),
]


def base_model(setting: Setting) -> Any:
    config = transformers.Qwen3Config(
        vocab_size=VOCABULARY,
        hidden_size=64,
        intermediate_size=128,
        num_hidden_layers=2,
        num_attention_heads=4,
        num_key_value_heads=2,
        head_dim=16,
        initializer_range=0.05,
    )
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config)
    model.lm_head.weight.data *= setting.sharpness
    return model.bfloat16().eval()


def training(setting: Setting) -> Iterator[Any]:
    """The learner's model after each update. Tokens in the vocabulary's first half are rewarded."""
    config = peft.LoraConfig(r=8, lora_alpha=16, target_modules="all-linear")
    model = peft.get_peft_model(base_model(setting), config).eval()
    optimizer = torch.optim.Adam(model.parameters(), setting.lr)
    while True:
        prompts = torch.randint(VOCABULARY, (16, PROMPT_TOKENS))
        replies, _ = sample(model, prompts, setting.temperature)
        rewards = (replies < VOCABULARY // 2).float()
        logprobs = chosen(logits_of(model, prompts, replies), replies, setting.temperature)
        (-(rewards - rewards.mean()) * logprobs).mean().backward()
        optimizer.step()
        optimizer.zero_grad()
        yield model


def as_server(model: Any) -> Any:
    """A copy that is all in bfloat16, with another attention kernel than the learner's."""
    server = copy.deepcopy(model).bfloat16()
    server.config._attn_implementation = "eager"
    return server


def honest_pairs(model: Any) -> dict[str, tuple[Any, Any]]:
    """Servers that use the adapter, each with the learner that checks it."""
    return {
        "other kernels": (as_server(model), model),
        # Merging rounds most of a small update away, and the kernels are the learner's own.
        "merged adapter": (copy.deepcopy(model).merge_and_unload(), model),
        "float32 learner": (as_server(model), copy.deepcopy(model).float()),
    }


@torch.no_grad()
def sample(model: Any, contexts: Tensor, temperature: float) -> tuple[Tensor, Tensor]:
    """A probe's tokens for each context, and the logits that they were drawn from."""
    newest, cache = contexts, None
    tokens, logits = [], []
    for _ in range(PROBE_TOKENS):
        output = model(input_ids=newest, cache=cache, use_cache=True, logits_to_keep=1)
        cache = output.cache
        logits.append(output.logits.float())
        newest = (logits[-1][:, 0] / temperature).softmax(-1).multinomial(1)
        tokens.append(newest)
    return torch.cat(tokens, dim=1), torch.cat(logits, dim=1)


def logits_of(model: Any, contexts: Tensor, replies: Tensor) -> Tensor:
    ids = torch.cat([contexts, replies[:, :-1]], dim=1)
    return model(input_ids=ids, use_cache=False, logits_to_keep=PROBE_TOKENS).logits.float()


def chosen(logits: Tensor, replies: Tensor, temperature: float) -> Tensor:
    return (logits / temperature).log_softmax(-1).gather(2, replies[..., None])[..., 0]


@torch.no_grad()
def run_checks(
    count: int,
    server: Any,
    learner: Any,
    temperature: float,
    reported_temperature: float,
    max_gap: float = MAX_GAP,
) -> list[WeightsCheck]:
    """Make `count` checks side by side, each from a prompt of its own, as the publisher does."""
    rounding = ROUNDING_IN_32_BITS if learner.dtype == torch.float32 else ROUNDING_IN_16_BITS
    checks = [WeightsCheck(max_gap, rounding) for _ in range(count)]
    undecided, contexts = checks, torch.randint(VOCABULARY, (count, PROMPT_TOKENS))
    while undecided:
        replies, served_logits = sample(server, contexts, temperature)
        own_logits = logits_of(learner, contexts, replies)
        with learner.disable_adapter():
            base_logits = logits_of(learner, contexts, replies)
        served = chosen(served_logits, replies, reported_temperature)
        own = chosen(own_logits, replies, temperature)
        untempered = chosen(own_logits, replies, 1.0)
        base = chosen(base_logits, replies, temperature)
        for row, check in enumerate(undecided):
            rivals: dict[Fault, Rival] = {}
            if temperature != 1:
                rivals["temperature"] = untempered[row].tolist
            rivals["adapter"] = base[row].tolist
            check.add(served[row].tolist(), own[row].tolist(), rivals)
        rows = [row for row, check in enumerate(undecided) if not check.is_decided]
        undecided = [undecided[row] for row in rows]
        contexts = torch.cat([contexts, replies], dim=1)[rows]
    return checks


def false_alarms(setting: Setting, count: int) -> list[WeightsCheck]:
    """Check each honest server `count` times a step, print the outcome, and return the checks."""
    by_server: dict[str, list[WeightsCheck]] = {}
    for _, model in zip(range(HONEST_STEPS), training(setting), strict=False):
        for name, (server, learner) in honest_pairs(model).items():
            checks = run_checks(count, server, learner, setting.temperature, setting.temperature)
            by_server.setdefault(name, []).extend(checks)
    for name, checks in by_server.items():
        votes = [vote for check in checks for vote in check.votes]
        suspicious = statistics.mean(vote is not None for vote in votes)
        gap = statistics.mean(check.gaps[0] for check in checks)
        failed = sum(check.failure is not None for check in checks)
        print(
            f"{setting}, {name}: {failed} of {len(checks)} checks failed; gap {gap:.3f}; "
            f"{suspicious:.1%} of probes suspicious; {len(votes) / len(checks):.2f} probes a check",
            flush=True,
        )
    return [check for checks in by_server.values() for check in checks]


def steps_to_catch(fault: Fault, setting: Setting, runs: int, steps: int, first: int = 1) -> None:
    """Print when `runs` servers are stopped, if each has the fault from step `first` on."""
    caught: list[int] = []
    gaps: list[float] = []
    for step, model in zip(range(1, first + steps), training(setting), strict=False):
        if step < first:
            continue
        server = as_server(model)
        if fault == "adapter":
            server = server.unload()
        reported = 1.0 if fault == "temperature" else setting.temperature
        for check in run_checks(runs - len(caught), server, model, setting.temperature, reported):
            if check.failure:
                caught.append(step - first + 1)
                gaps.append(statistics.mean(check.gaps))
        if len(caught) == runs:
            break
    line = f"{setting}, {fault} ignored from step {first}: {len(caught)} of {runs} caught"
    if caught:
        line += (
            f", by faulty step {statistics.median_high(caught)} (median) and {max(caught)} (last)"
        )
        line += f", at a gap of {statistics.median(gaps):.3f}"
    else:
        line += f" in {steps} steps"
    print(line, flush=True)


def with_the_trial_adapter(setting: Setting, count: int, runs: int) -> None:
    """Print how honest servers, and one that ignores adapters, fare before the first step."""
    model = next(training(setting))
    exaggerate_adapter(model)
    cases = [(name, *pair, count) for name, pair in honest_pairs(model).items()]
    cases.append(("ignores adapters", as_server(model).unload(), model, runs))
    for name, server, learner, times in cases:
        temperature = setting.temperature
        checks = run_checks(times, server, learner, temperature, temperature, max_gap=math.inf)
        failed = sum(check.failure is not None for check in checks)
        print(f"{setting}, trial adapter, {name}: {failed} of {len(checks)} failed", flush=True)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--batch", type=int, default=512, help="checks of an honest server a step")
    parser.add_argument("--runs", type=int, default=20, help="faulty servers of each kind")
    parser.add_argument("--steps", type=int, default=40, help="steps in which to catch them")
    args = parser.parse_args()

    checks = [check for setting in HONEST for check in false_alarms(setting, args.batch)]
    failed = sum(check.failure is not None for check in checks)
    print(f"Honest servers failed {failed} of {len(checks)} checks.")
    for setting in HONEST:
        with_the_trial_adapter(setting, args.batch, args.runs)
    for fault, setting in FAULTY:
        steps_to_catch(fault, setting, args.runs, args.steps)
    steps_to_catch("adapter", Setting(20, 1e-4), args.runs, args.steps, first=30)
    return int(failed * 10_000 >= len(checks))


if __name__ == "__main__":
    sys.exit(main())

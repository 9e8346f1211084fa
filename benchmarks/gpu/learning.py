"""The sampler's log-probabilities agree with the learner's, and a tiny model's reward rises."""

import random

import torch

import forkgym
from benchmarks.gpu.blocking_sampler import BlockingSampler
from benchmarks.gpu.networks import Training, learning_for, make_network
from benchmarks.gpu.report import Report, Row, require
from benchmarks.random_models import FIXED_TOKENS, TINY, make_model, make_tokenizer
from forkgym.core.sampling import Sampling
from forkgym.core.tree import Turn
from forkgym.engine.learner import PackedLearner

SHAPE = TINY | {
    "vocab_size": FIXED_TOKENS,
    "hidden_size": 64,
    # The heads of the gradient check, so that torch can find their compiled kernels in its cache.
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 64,
    # With large weights, attending to a wrong token changes the result by more than rounding does.
    "initializer_range": 0.2,
}
MEAN_GAPS = {"lora": 0.05, "full": 0.05, "float32": 1e-3}
LEARNERS = {"lora": {"lr": 0.01}, "full": {"lr": 0.005, "lora_rank": 0}}
STEPS = 6
LEAST_RISE = 0.3
TEMPLATE = (
    "{% for message in messages %}"
    "<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\n"
    "{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


class Letters(forkgym.Env):
    """Say a letter, twice. One token in five is one."""

    system_prompt = ""

    def load_tasks(self):
        return [{"id": number} for number in range(320)]

    def start(self, task):
        self.replies = 0
        return "Go"

    def respond(self, message):
        is_letter = message.content.isascii() and message.content.isalpha()
        self.reward(is_letter / 2, "letter")
        self.replies += 1
        if self.replies == 2:
            self.finish()
        return "Again"

    def score(self, answer):
        return 0


def run(device: str, report: Report) -> None:
    for training in MEAN_GAPS:
        with report.case(checks="log-probabilities", training=training) as row:
            compare_logprobs(training, device, row)
    for training in LEARNERS:
        with report.case(checks="reward", training=training) as row:
            train(training, device, row)


def compare_logprobs(training: Training, device: str, row: Row) -> None:
    """Sample two turns of a few groups, the second from the sampler's cache, and score them."""
    network = make_network(SHAPE, training, device)
    sampler, rng = BlockingSampler(network), random.Random(0)

    def tokens(count: int) -> list[int]:
        return rng.choices(range(SHAPE["vocab_size"]), k=count)

    prompts = [tokens(140), tokens(70)]
    first = [Turn(context_ids=prompt) for prompt in prompts for _ in range(4)]
    second = [Turn(parent=turn, extends=turn, context_ids=tokens(20)) for turn in first]
    for turns in (first, second):
        contexts = [turn.full_context() for turn in turns]
        completions = sampler.complete(contexts, Sampling(max_tokens=8))
        for turn, completion in zip(turns, completions, strict=True):
            turn.action_ids, turn.logprobs = completion.ids, completion.logprobs

    scores = PackedLearner(network, learning_for(training)).score(first + second)
    gaps = torch.cat([scores[turn].cpu() - torch.tensor(turn.logprobs) for turn in scores]).abs()
    row |= {"mean_gap": gaps.mean().item(), "largest_gap": gaps.max().item()}
    tolerance = MEAN_GAPS[training]
    require(row["mean_gap"] < tolerance, f"They differ by more than {tolerance} on average.")


def train(training: Training, device: str, row: Row) -> None:
    make_model(SHAPE, torch.device("cpu"), torch.bfloat16).save_pretrained("model")
    make_tokenizer(TEMPLATE).save_pretrained("model")
    every_character = [chr(code) for code in range(128)] + ["\ufffd"]
    summary = forkgym.train(
        env=Letters,
        model="model",
        algo="dr_grpo",
        steps=STEPS,
        sampling={"max_tokens": 2, "stop": every_character},
        learner=LEARNERS[training],
        compute={"device": device, "dtype": "bfloat16"},
        validation={"tasks": 32, "every": 0},
        checkpoint_every=STEPS,
        out=training,
        quiet=True,
    )
    before, after = summary["eval_before"]["mean_reward"], summary["eval_after"]["mean_reward"]
    row |= {"reward_before": before, "reward_after": after}
    require(after > before + LEAST_RISE, f"The reward rose by less than {LEAST_RISE}.")

"""The environments and sizes of a step, which are the same for both trainers."""

import random
from dataclasses import dataclass, field
from importlib import resources
from pathlib import Path
from typing import Any

import numpy as np
import torch

import forkgym
from benchmarks.random_models import Shape, make_words
from benchmarks.whole_step.caller import save_caller
from forkgym import Message
from forkgym.core.messages import exchange
from forkgym.envs import Directory
from forkgym.envs.builtin.tool_use.directory import CITIES, PEOPLE, TEAMS

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEMPLATE = Path(str(resources.files("trl") / "chat_templates/qwen2_5.jinja"))
TASKS = 2
LORA_RANK = 8


@dataclass(frozen=True, kw_only=True)
class Workload:
    """What is played in a step, and by which model."""

    env: type[forkgym.Env]
    env_args: dict[str, Any] = field(default_factory=dict)
    model: str = SMOL
    episodes: int = 8
    """For each task."""
    turns: int = 3
    tokens_after_prompt: int


class Tools(Directory):
    """Answer questions about a company. Look facts up with the tools, then reply with one word."""

    def __init__(self):
        super().__init__(train_tasks=TASKS, test_tasks=1)
        self.worked_examples = self.worked_examples[:10]  # for a prompt of 520 tokens

    def load_tasks(self):
        # Without a validation split, some of the training tasks would be held out.
        splits = {"train": "train", "test": "validation"}
        return [task | {"split": splits[task["split"]]} for task in super().load_tasks()]


class Search(forkgym.ToolEnv):
    """Search twice, then answer in one word."""

    worked_examples = (
        *(Message("user", "Who is Ann?"), *exchange("search", {"query": "Ann"}, "Ann is in Oslo.")),
        Message("assistant", "Oslo"),
        *(Message("user", "Who is Bob?"), *exchange("search", {"query": "Bob"}, "Bob is in Rome.")),
        Message("assistant", "Rome"),
    )

    def load_tasks(self):
        splits = ["train"] * TASKS + ["validation"]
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


class Long(forkgym.ToolEnv):
    """Read the document, and search for what it lacks."""

    _WORDS = tuple(make_words(200))

    def __init__(self, document_words: int, result_words: int):
        super().__init__()
        self.document_words = document_words
        self.result_words = result_words

    def load_tasks(self):
        splits = ["train"] * TASKS + ["validation"]
        return [{"document": number, "split": split} for number, split in enumerate(splits)]

    def start(self, task):
        rng = np.random.default_rng(task["document"])
        return "".join(rng.choice(self._WORDS, self.document_words))

    # TRL needs a description of each argument. One made up for it would lengthen its prompt alone.
    @forkgym.tool
    def search(self, query: str) -> str:
        """Passages about the query.

        Args:
            query: Some words.
        """
        return "".join(self.np_random.choice(self._WORDS, self.result_words))

    def score(self, answer):
        return 0


TOOLS = Workload(env=Tools, tokens_after_prompt=96)
SEARCH = Workload(env=Search, tokens_after_prompt=600)


def long_workload(
    folder: Path,
    shape: Shape,
    device: torch.device,
    *,
    episodes: int = 8,
    turns: int = 10,
    document_words: int = 1385,
    reply_tokens: int = 48,
    result_words: int = 100,
) -> Workload:
    """Save a random model that calls a tool at every turn in `folder`, and give it long episodes.

    A word is one token. With the tool's description, the default prompt has 2k tokens.
    """
    save_caller(folder, shape, reply_tokens, TEMPLATE.read_text(), device)
    template_tokens = 32  # more than stand around a result, so that no episode is cut short
    return Workload(
        env=Long,
        env_args={"document_words": document_words, "result_words": result_words},
        model=str(folder),
        episodes=episodes,
        turns=turns,
        tokens_after_prompt=turns * (reply_tokens + result_words + template_tokens),
    )


def noise(count: int) -> list[float]:
    """Draw random rewards. Without them a group's rewards could be equal, and its update free."""
    rng = random.SystemRandom()  # TRL seeds the usual generator
    return [rng.random() for _ in range(count)]

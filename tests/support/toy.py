"""A task of two turns that a tiny model can learn in seconds, and that model."""

import torch

import forkgym
from forkgym.envs import read_tasks
from tests.support import kit

WORDS = [
    *('read_skill(name="a")', "read_skill(name='a')", 'read_skill("a")', 'read_skill(name="b")'),
    *("yes.", "Yes.", "YES.", "Verdict: retry\nAction: 2\nAdvice: agree."),
    *("um\n", "er\n"),  # these do not end a turn, so that there are tokens to fork at
]


class Agree(forkgym.ToolEnv):
    """Read, then agree."""

    def load_tasks(self):
        return [{"id": number, "skill": "a", "n": number} for number in range(640)]

    async def start(self, task):
        self.read = []
        return "Go"

    @forkgym.tool
    async def read_skill(self, name: str) -> str:
        """Read."""
        self.read.append(name)
        return "#" * 200  # long, or a random model could not tell the turns apart

    async def score(self, answer):
        met = {"Read a.": self.read == ["a"], "Agree.": answer.lower().endswith("yes.")}
        self.add_details(unmet_criteria=[text for text, is_met in met.items() if not is_met])
        return float(all(met.values()))

    @staticmethod
    def oracle(task, messages):
        return "yes." if messages[-1].role == "tool" else WORDS[0]

    @staticmethod
    def answer(task):
        return "yes."

    @staticmethod
    def privileged(task):
        return "a"


def save_babbler(folder, layers=1):
    """A random model whose output bias lets it say only the words above."""
    tokenizer = kit.tokenizer()
    tokenizer.add_tokens(WORDS)
    model = kit.model("Phi", len(tokenizer), num_hidden_layers=layers, initializer_range=0.1)
    with torch.no_grad():
        model.lm_head.bias.fill_(-100)[tokenizer.convert_tokens_to_ids(WORDS)] = 0
    tokenizer.save_pretrained(folder)
    model.save_pretrained(folder)
    return str(folder)


def settings(babbler):
    return {
        "env": Agree,
        "model": babbler,
        "max_turns": 2,
        "sampling": {"max_tokens": 4, "stop": [")", "."]},
        "learner": {"lr": 0.01, "lora_rank": 0},
        "checkpoint_every": 100,
        "validation": {"tasks": 64, "every": 0},
        "quiet": True,
    }


def one_step(toy, out, **settings):
    settings = toy | {"steps": 1, "tasks_per_step": 2, "validation": {"tasks": 0}} | settings
    forkgym.train(**settings, out=out)
    return list(forkgym.read_trees(out)), read_tasks(f"{out}/metrics.jsonl")

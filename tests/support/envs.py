"""Environments that several test files use, also by file name from the command line."""

import random

import forkgym


class Letters(forkgym.Env):
    """Say a letter, twice. A random model earns some reward, and can learn to earn it all."""

    system_prompt = ""

    def load_tasks(self):
        return [{"id": number, "prompt": f"Go {number}"} for number in range(40)]

    def start(self, task):
        self.good = []
        return task["prompt"]

    def respond(self, message):
        self.good.append(message.content[:1].isascii() and message.content[:1].isalpha())
        self.reward(self.good[-1] / 2, "letter")
        if len(self.good) == 2:
            self.finish()
        return "Again"

    def score(self, answer):
        return {"success": all(self.good)}


class Counter(forkgym.ToolEnv):
    """Add up."""

    def start(self, task):
        self.total = 0
        self.dice = random.Random(int(self.np_random.integers(1000)))
        return task.get("prompt", "Reach 3.")

    @forkgym.tool
    def add(self, amount: int) -> int:
        """Add to the total."""
        self.total += amount
        self.reward(0.25, "step")
        return self.total

    @forkgym.tool
    def echo(self, text: str) -> str:
        """Say it back."""
        return text

    @forkgym.tool
    def roll(self) -> str:
        """Roll two dice."""
        return f"{self.np_random.integers(10**9)} {self.dice.randrange(10**9)}"

    @forkgym.tool
    def outage(self) -> str:
        """Call a service that is down."""
        raise forkgym.EnvError("the service is down")

    def score(self, answer):
        return float(answer == "3")


class Sums(forkgym.ToolEnv):
    """Add."""

    def load_tasks(self):
        return [{"id": f"t{n}", "n": n, "level": n % 2, "tags": ["any"]} for n in range(40)]

    def start(self, task):
        return f"Say {task['n']}"

    @forkgym.tool
    def echo(self, text: str) -> str:
        """Say it back."""
        return text

    def score(self, answer):
        return float(answer == str(self.task["n"]))


class Long(forkgym.Env):
    """Go on."""

    def __init__(self, turns=100):
        self.turns = turns

    async def start(self, task):
        self.turn = 0
        return "Begin."

    async def respond(self, message):
        self.turn += 1
        self.reward(len(message.content) % 2)
        if self.turn == self.turns:
            self.finish()
        return f"observation {self.turn}"

    async def score(self, answer):
        return 0

    def state_key(self):
        return str(self.turn)

    @staticmethod
    def oracle(task, messages):
        return f"reply {sum(m.role == 'assistant' for m in messages) + 1}"

    @staticmethod
    def privileged(task):
        return "a hint"

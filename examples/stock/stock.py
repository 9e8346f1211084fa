"""The smallest tool environment. Run it with: python examples/stock/stock.py"""

import forkgym


@forkgym.register("demo/Stock-v0", tasks="tasks.jsonl")
class Stock(forkgym.ToolEnv):
    """Answer questions about the warehouse."""

    def start(self, task: forkgym.Task) -> str:
        self.stock = dict(task["stock"])
        return task["question"]

    @forkgym.tool
    def count(self, item: str) -> int:
        """Units of an item in stock."""
        return self.stock[item]

    def score(self, answer: str) -> float:
        return float(answer == self.task["answer"])


if __name__ == "__main__":
    forkgym.train(env="demo/Stock-v0", model="HuggingFaceTB/SmolLM2-135M-Instruct")

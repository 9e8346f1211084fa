"""Short runs of an agent that has its own loop."""

import forkgym
from forkgym.envs import read_tasks

ROWS = [{"id": number, "n": number} for number in range(8)]
SKILL = {"type": "object", "properties": {"name": {"type": "string"}}, "required": ["name"]}


def user(text):
    return {"role": "user", "content": text}


def echo(task, messages):
    return f"<{messages[-1].content}>"


def evaluate(agent, model=echo, data=ROWS[:1], **settings):
    summary = forkgym.evaluate(agent=agent, model=model, data=data, quiet=True, **settings)
    return summary, [e for tree in forkgym.read_trees(summary["out"]) for e in tree.episodes()]


def train(toy, agent, out="run", **settings):
    usual = {k: v for k, v in toy.items() if k not in ("env", "max_turns")}
    usual |= {"steps": 1, "tasks_per_step": 2, "validation": {"tasks": 0}, "data": ROWS}
    summary = forkgym.train(agent=agent, out=out, **usual | settings)
    return summary, list(forkgym.read_trees(out)), read_tasks(f"{out}/metrics.jsonl")

"""An environment's tasks as a file: its own rows, or prompts in verl's Parquet layout."""

import json
import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from forkgym.core.errors import UsageError, require
from forkgym.core.messages import parameters, well_formed
from forkgym.core.task import Task, derive_seed
from forkgym.envs.driver import Driver
from forkgym.harness.runs import atomic
from forkgym.harness.tasksets.taskset import TaskSet

log = logging.getLogger(__name__)


async def write(taskset: TaskSet, name: str, format: str, split: str | None, out: Path) -> int:
    """Write the tasks to `out` in the format `tasks` or `verl`, and return their number."""
    suffix = ".jsonl" if format == "tasks" else ".parquet"
    if out.suffix != suffix:
        raise UsageError(f"The format {format} is written to a {suffix} file.")
    await taskset.load()
    if format == "tasks":
        if not taskset.tasks:
            raise UsageError(f"{name} makes its episodes from a seed, and has no tasks to write.")
        tasks = taskset.for_eval(split, None) if split else taskset.tasks
        atomic.replace(out, (json.dumps(task) + "\n" for task in tasks))
        return len(tasks)
    require("datasets", "Writing Parquet", "pyarrow")
    import pyarrow
    import pyarrow.parquet

    if split:
        tasks = taskset.for_eval(split, None)
    else:
        # verl trains on a whole file, so what the data holds out stays out.
        tasks, *_ = taskset.for_training(count=0, seed=0)
    rows = await _verl_rows(taskset, name, tasks)
    draft = out.with_name(f".{out.name}.draft")
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), draft)
    draft.replace(out)
    return len(rows)


async def _verl_rows(taskset: TaskSet, name: str, tasks: Sequence[Task]) -> list[dict[str, Any]]:
    rows, has_examples = [], False
    for index, task in enumerate(tasks):
        env, chosen = await taskset.begin(task)
        driver, seed = Driver(env), derive_seed(task.key) % 2**31
        try:
            outcome = await driver.reset(seed, chosen)
        finally:
            await driver.close()
        *before, first = outcome.messages
        prompt = [*(message for message in before if message.role == "system"), first]
        has_examples |= len(prompt) < len(outcome.messages)
        # As text, since a table would give every row the fields of all the others.
        own = {"env": name, "task": json.dumps(chosen), "seed": seed}
        answer = task.get("answer", task.get("answers", chosen))
        truth = well_formed(answer) if isinstance(answer, str) else json.dumps(answer)
        extra = {"index": index, "id": well_formed(task.id), "split": task.split or "", **own}
        extra |= {"tools": json.dumps(outcome.tools), "need_tools_kwargs": bool(outcome.tools)}
        tools = {tool: {"create_kwargs": own} for tool in parameters(outcome.tools)}
        rows.append(
            {
                "data_source": name,
                "agent_name": "tool_agent" if tools else "single_turn_agent",
                "prompt": [{"role": m.role, "content": well_formed(m.content)} for m in prompt],
                "reward_model": {"style": "rule", "ground_truth": truth},
                "extra_info": extra | ({"tools_kwargs": tools} if tools else {}),
            }
        )
    if has_examples:
        log.warning("The worked examples are left out: verl's prompts are plain text.")
    return rows

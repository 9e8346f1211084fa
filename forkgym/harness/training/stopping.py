"""When a run stops before its last step, why, and which weights it ends on."""

from collections import deque
from pathlib import Path

from forkgym.core.tree import Tree
from forkgym.envs.data.rows import read_rows
from forkgym.harness.config.schema import TrainConfig
from forkgym.harness.console import TOKEN_LIMITS
from forkgym.harness.runs.checkpoints import TrainState

_SCORE = "mean_reward_with_errors"


def has_advantage(tree: Tree) -> bool:
    """Whether the credit rule has given any token of a tree an advantage."""
    return any(value for turn in tree.turns() for _, value in turn.advantages)


def explanation(run: Path, state: TrainState) -> str:
    """Say why a run has had nothing to learn in its last steps, and what to try."""
    (row,) = deque(read_rows(str(run / "metrics.jsonl")), maxlen=1)
    lead = f"Stopped early: for {state.idle_steps} steps,"
    if row["success_rate"] == 1:
        return f"{lead} the model solved every task. To learn more, it needs harder ones."
    if 2 * row["truncated"] > row["episodes"]:
        reason = max(row["truncated_by"], key=row["truncated_by"].get)
        advice = f"Most were cut short: raise {TOKEN_LIMITS.get(reason, 'max_turns')}"
    elif 2 * row["tool_errors"] > row["tool_calls"]:
        advice = "Most calls failed: show a good one in the environment's worked_examples"
    else:
        advice = "See with `forkgym view` whether the grader refuses right answers"
    return (
        f"{lead} no episode did better than another on its task. {advice}. An "
        "`oracle`, a guide.endpoint, easier tasks or a larger model can give a first success."
    )


def step_to_end_on(config: TrainConfig, state: TrainState) -> int | None:
    """The best validation's step if the last one is clearly worse, and otherwise None.

    Clearly means below the best one's 95% interval, since the best of many scores is partly luck.
    """
    best = state.best
    if not (config.validation.end_on_best and best):
        return None
    low = best.get("estimates", {}).get(_SCORE, {}).get("low")
    last = state.validations[-1].get(_SCORE)
    if low is None or last is None or last >= low:
        return None
    return int(best["step"])

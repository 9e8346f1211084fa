"""How a training run ended: its `summary.json`, and the last lines that it prints."""

from pathlib import Path
from typing import Any

from forkgym.harness.console import Console, headline
from forkgym.harness.runs import checkpoints
from forkgym.harness.runs.folder import FORMAT
from forkgym.harness.training import stopping
from forkgym.harness.training.loop import TrainingLoop
from forkgym.harness.training.plan import Plan
from forkgym.harness.training.time_report import WORTH_ADVICE_SECONDS, time_line


def summarize_run(loop: TrainingLoop, folder: Path, seconds: float) -> dict[str, Any]:
    """What `summary.json` holds. docs/formats.md describes its keys."""
    state, best = loop.state, loop.state.best
    kept = state.step if state.ends_on is None else state.ends_on
    return {
        "format": FORMAT,
        "steps": state.step,
        "updates": state.version,
        "demonstrations": sum(state.demonstrated.values()) - state.skipped,
        "skipped_demonstrations": state.skipped,
        "unused_tokens": loop.unused_tokens,
        "stopped_by": loop.reached_limit() or "time_limit",
        "seconds": seconds,
        **loop.log.time_report.whole.figures(),
        "advice": loop.log.time_report.advice(),
        "eval_before": state.validations[0] if best else None,
        "eval_after": next(
            (row for row in reversed(state.validations) if row["step"] <= kept), None
        ),
        "eval_best": best,
        "checkpoint": str(checkpoints.folder_of(folder, kept)),
        "best_checkpoint": str(checkpoints.folder_of(folder, best["step"])) if best else None,
        "out": str(folder),
    }


def show_outcome(
    summary: dict[str, Any], state: checkpoints.TrainState, plan: Plan, console: Console
) -> None:
    """Print an episode and the scores from before and after training, and where the model is."""
    algorithm = plan.algorithm
    for title, example in zip(("Before training", "After training"), state.shown, strict=False):
        console.say(f"\n{title}:\n{example}")
    if before := summary["eval_before"]:
        # After an edit to the environment, the first validation is that of a later step.
        title = f"step {before['step']}" if before["step"] else "before"
        console.say(f"\n{title:7} {headline(before)}")
        console.say(f"after   {headline(summary['eval_after'])}")
    if summary["steps"]:
        console.say(f"time    {time_line(summary['seconds_by'])}")
    if summary["advice"] and summary["seconds"] >= WORTH_ADVICE_SECONDS:
        console.say(summary["advice"])
    if state.skipped:
        console.say(
            f"{state.skipped} demonstrations were left out, and {summary['demonstrations']} used."
        )
    if state.step and not state.version:
        reason = "no episode did better than another on its task"
        if not algorithm.learns_from_rewards:
            reason = "the demonstrations or the teacher gave no gradient"
        elif state.step <= algorithm.credit_contract.warmup_steps:
            reason = "only the critic learns in the first credit.warmup_steps"
        console.say(f"The weights never changed: {reason}.")
    if summary["stopped_by"] == "patience":
        console.say(stopping.explanation(Path(summary["out"]), state))
    if state.ends_on is not None:
        console.say(
            f"The run ends on the weights of step {state.ends_on}, since it then collapsed to "
            f"{headline(state.validations[-1])}. A lower learner.lr may go further."
        )
    console.say(f"The model is in {summary['checkpoint']}")

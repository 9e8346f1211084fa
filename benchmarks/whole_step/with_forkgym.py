"""Time steps of GRPO through `forkgym.train`."""

import tempfile

import forkgym
from benchmarks.flops import Tokens
from benchmarks.whole_step.figures import Setup, Step, figures
from benchmarks.whole_step.workloads import LORA_RANK, TASKS, TEMPLATE, Workload, noise
from forkgym.agents.rendering.renderer import Renderer
from forkgym.agents.settings import Chat
from forkgym.envs import read_tasks
from forkgym.harness.trl import Factory


class _Noise:
    """A shaper that adds a random reward to each episode."""

    def pay(self, trees, tokens):
        ends = [episode.turns[-1] for tree in trees for episode in tree.scored()]
        return dict(zip(ends, noise(len(ends)), strict=True))


def with_forkgym(workload: Workload, setup: Setup) -> dict[str, float]:
    """Train, and return the figures of a step."""
    with tempfile.TemporaryDirectory() as out:
        forkgym.train(
            env=workload.env,
            env_args=workload.env_args,
            model=workload.model,
            algo="grpo",
            steps=setup.warmup_steps + setup.steps,
            tasks_per_step=TASKS,
            max_turns=workload.turns,
            max_context=_prompt_tokens(workload) + workload.tokens_after_prompt,
            sampling={"max_tokens": workload.tokens_after_prompt},
            chat={"template": str(TEMPLATE)},
            growth={"episodes": workload.episodes},
            loss={"kl_coef": 0},
            shaping={"noise": _Noise()},
            learner={"lora_rank": LORA_RANK},
            compute={"device": setup.device, "dtype": setup.dtype},
            validation={"tasks": 0},
            out=out,
            quiet=True,
        )
        rows = read_tasks(f"{out}/metrics.jsonl")
        trees = list(forkgym.read_trees(out))

    steps = []
    for row in rows:
        assert row["advantage_share"] == 1, "some turns were left out of the update"
        own_trees = [tree for tree in trees if tree.meta["step"] == row["step"]]
        episodes = [episode for tree in own_trees for episode in tree.scored()]
        # Both phases end by reading a result from the device, so a GPU has no work left over.
        step = Step(
            sampling_seconds=row["rollout_seconds"],
            update_seconds=row["update_seconds"],
            episodes=[Tokens.up_to(episode.turns[-1]) for episode in episodes],
            tool_calls=row["tool_calls"],
        )
        steps.append(step)
    return figures(steps, workload.model, setup, shared=True)


def _prompt_tokens(workload: Workload) -> int:
    """TRL limits the tokens after the prompt, and forkgym the whole context."""
    first = Factory((workload.env, workload.env_args, None), False, 0, None).example
    template = Renderer.load(workload.model, Chat(template=str(TEMPLATE))).template
    return len(template.ids(first.messages, first.tools))

"""Time steps of GRPO through TRL's `GRPOTrainer`."""

import math
import os
import signal
import tempfile
from typing import Any

import peft
import transformers
import trl

import forkgym
from benchmarks.devices import now
from benchmarks.flops import Tokens
from benchmarks.whole_step.figures import Setup, Step, figures
from benchmarks.whole_step.workloads import LORA_RANK, TASKS, TEMPLATE, Workload, noise


class _Recorder(transformers.TrainerCallback):
    """Times each step, and collects what the trainer notes about its sampling."""

    def __init__(self, patience: float) -> None:
        self.patience = patience
        self.steps: list[Step] = []
        self.sampling_seconds = 0.0
        self.episodes: list[Tokens] = []
        self.tool_calls = 0.0

    def on_train_begin(self, args, *_, **__):
        signal.signal(signal.SIGALRM, _give_up)
        signal.alarm(math.ceil(self.patience * args.max_steps))

    def on_step_begin(self, args, *_, **__):
        self._began = now(args.device)

    def on_step_end(self, args, *_, **__):
        step = Step(
            sampling_seconds=self.sampling_seconds,
            update_seconds=now(args.device) - self._began - self.sampling_seconds,
            episodes=self.episodes,
            tool_calls=self.tool_calls,
        )
        self.steps.append(step)


class _Trainer(trl.GRPOTrainer):
    """It samples once in a step, and tells the recorder."""

    recorder: _Recorder

    def _generate_and_score_completions(self, inputs):
        began = now(self.args.device)
        batch = super()._generate_and_score_completions(inputs)
        self.recorder.sampling_seconds = now(self.args.device) - began
        return batch

    def _generate(self, prompts):
        generated = super()._generate(prompts)
        prompt_ids, completion_ids, tool_mask, *_ = generated
        # TRL's own count of tokens leaves out the tools' results, which it computes all the same.
        self.recorder.episodes = [
            Tokens(prompt + completion, [False] * len(prompt) + [*map(bool, mask)])
            for prompt, completion, mask in zip(prompt_ids, completion_ids, tool_mask, strict=True)
        ]
        self.recorder.tool_calls = self._metrics["train"]["tools/call_frequency"][-1] * len(prompts)
        return generated


def _give_up(*_: Any) -> None:
    raise TimeoutError("it is slower than an earlier setting")


def with_trl(
    workload: Workload, setup: Setup, settings: dict[str, Any], patience: float = 0
) -> dict[str, float]:
    """Train, and return the figures of a step.

    `settings` go to `GRPOConfig`. With `patience`, steps that take more seconds than that on
    average raise a `TimeoutError`.
    """
    os.environ["TRL_EXPERIMENTAL_SILENCE"] = "1"
    tokenizer = transformers.AutoTokenizer.from_pretrained(workload.model)
    tokenizer.chat_template = TEMPLATE.read_text()
    task = forkgym.for_trl(workload.env, env_args=workload.env_args, max_turns=workload.turns)
    task["reward_funcs"] = [task["reward_funcs"], lambda completions, **_: noise(len(completions))]
    passes = TASKS * workload.episodes // settings["per_device_train_batch_size"]
    recorder = _Recorder(patience)

    with tempfile.TemporaryDirectory() as out:
        config = trl.GRPOConfig(
            out,
            max_steps=setup.warmup_steps + setup.steps,
            num_generations=workload.episodes,
            gradient_accumulation_steps=passes,
            max_completion_length=workload.tokens_after_prompt,
            max_tool_calling_iterations=workload.turns - 1,
            beta=0.0,
            use_cpu=setup.device == "cpu",
            bf16=setup.dtype == "bfloat16",
            gradient_checkpointing=False,
            disable_dropout=True,
            model_init_kwargs={"dtype": setup.dtype},
            learning_rate=1e-4,
            logging_steps=1,
            save_strategy="no",
            disable_tqdm=True,
            **settings,
        )
        lora = peft.LoraConfig(r=LORA_RANK, lora_alpha=2 * LORA_RANK, target_modules="all-linear")
        trainer = _Trainer(
            workload.model,
            args=config,
            peft_config=lora,
            processing_class=tokenizer,
            callbacks=[recorder],
            **task,
        )
        trainer.recorder = recorder
        trainer.remove_callback(transformers.PrinterCallback)
        trainer.train()
    signal.alarm(0)
    return figures(recorder.steps, workload.model, setup, shared=False)

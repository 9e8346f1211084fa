"""forkgym's environments in other trainers: the real TRL, and verl's task files."""

import json
import pickle
from pathlib import Path
from typing import Literal

import datasets
import pytest
import torch
import trl
from transformers.utils import get_json_schema

import forkgym
from forkgym import UsageError
from forkgym.envs import read_tasks
from tests.support import kit
from tests.support.envs import Long
from tests.support.toy import Agree

pytestmark = pytest.mark.long

CALL = '\n{"name": "read_skill", "arguments": {"name": "a"}}\n'
FOLLOWS = {
    "anything else": ["<tool_call>", "yes."],
    "<tool_call>": [CALL],
    CALL: ["</tool_call>"],
    "</tool_call>": ["<|im_end|>"],
    "yes.": ["<|im_end|>"],
}


def chain(tokenizer):
    """A model whose next token depends only on its last one."""
    model, ids = kit.model("Llama", len(tokenizer)), tokenizer.convert_tokens_to_ids
    embeddings = model.model.embed_tokens.weight
    with torch.no_grad():
        for name, weight in model.named_parameters():
            weight *= "norm" in name
        embeddings[:, 0] = 1
        for place, (word, following) in enumerate(FOLLOWS.items()):
            if place:
                embeddings[ids(word)] = torch.eye(32)[place]
            model.lm_head.weight[ids(following), place] = 5
    return model


def test_trls_trainer_takes_a_step_on_our_environment():
    template = (Path(trl.__file__).parent / "chat_templates/qwen3.jinja").read_text()
    tokenizer = kit.tokenizer(template)
    tokenizer.add_tokens([CALL, "yes."])
    tokenizer.eos_token, tokenizer.pad_token = "<|im_end|>", "<|eos|>"
    model = chain(tokenizer)
    model.save_pretrained("model")
    before = model.lm_head.weight.clone()
    sizes = {"num_generations": 16, "per_device_train_batch_size": 16, "max_completion_length": 300}
    config = trl.GRPOConfig(
        "out", max_steps=1, logging_steps=1, use_cpu=True, bf16=False, learning_rate=0.01, **sizes
    )
    trainer = trl.GRPOTrainer(
        "model", args=config, processing_class=tokenizer, **forkgym.for_trl(Agree)
    )
    trainer.train()
    logged = trainer.state.log_history[0]
    assert 0 < logged["reward"] < 1 and logged["tools/call_frequency"] > 0
    assert logged["tools/failure_frequency"] == 0
    assert not torch.equal(trainer.model.lm_head.weight, before)


def reward(given, env, content):
    return given["reward_funcs"]([[{"role": "assistant", "content": content}]], [env])[0]


def test_an_episode_earns_there_what_it_earns_here():
    given = forkgym.for_trl("forkgym/Directory-v0", env_args={"lookup_reward": 0.5, "hops": 1})
    env, row = pickle.loads(pickle.dumps(given["environment_factory"]))(), given["eval_dataset"][0]
    assert [m["role"] for m in row["prompt"][:4]] == ["system", "user", "assistant", "tool"]
    for answer, earned in (("right", 1.5), ("wrong", 0.5)):  # TRL uses an instance again
        _, _, relation, _, name = env.reset(**row).rstrip(".").split()
        found = getattr(env, relation)(name=name)
        assert reward(given, env, found if answer == "right" else "Nobody") == earned


class Odd(forkgym.ToolEnv):
    """Odd."""

    def start(self, task):
        return "Go"

    @forkgym.tool(name="set-mode")
    def mode(self, kind: Literal["a", "b"], sizes: list[int], note: str | None = None) -> str:
        """Set it.

        Args:
            kind: Which one.
        """
        raise forkgym.EnvError("the database is down")


def test_schemas_carry_over_and_an_error_has_no_reward():
    given = forkgym.for_trl(Odd)
    env = given["environment_factory"]()
    schema = get_json_schema(getattr(env, "set-mode"))["function"]
    own = schema["parameters"]["properties"]
    assert (schema["name"], schema["parameters"]["required"]) == ("set-mode", ["kind", "sizes"])
    assert own["kind"] == {"type": "string", "enum": ["a", "b"], "description": "Which one."}
    assert own["sizes"]["type"] == "array" and "integer" in own["sizes"]["description"]
    env.reset(**given["train_dataset"][0])
    getattr(env, "set-mode")(kind="a", sizes=[1])
    assert reward(given, env, "Done") is None


def test_a_dialogue_is_played_through_a_tool():
    given = forkgym.for_trl(Long, env_args={"turns": 2}, act=True)
    env = given["environment_factory"]()
    env.reset(**given["train_dataset"][0])
    said = [env.act(text="odd") for _ in range(3)]
    assert said == ["observation 1", "observation 2", "The episode has ended."]
    assert reward(given, env, "odd") == 2


def test_verls_file_has_the_training_tasks_and_what_is_needed_to_play_them():
    sizes = ("--set", "env_args.train_tasks=5", "--set", "env_args.test_tasks=2")
    export = ("export", "forkgym/Directory-v0", *sizes, "--format")
    assert kit.cli(*export, "verl", "--out", "train.parquet").returncode == 0
    rows = datasets.Dataset.from_parquet("train.parquet", cache_dir="cache")
    assert [row["extra_info"]["index"] for row in rows] == [*range(5)]
    task = json.loads(rows[0]["extra_info"]["tools_kwargs"]["city"]["create_kwargs"]["task"])
    assert [m["role"] for m in rows[0]["prompt"]] == ["system", "user"]
    assert rows[0]["prompt"][1]["content"] == task["question"] and task["split"] == "train"
    assert rows[0]["reward_model"] == {"style": "rule", "ground_truth": task["answer"]}
    assert kit.cli(*export, "tasks", "--out", "tasks.jsonl").returncode == 0
    assert read_tasks("tasks.jsonl")[0] == task and len(read_tasks("tasks.jsonl")) == 7
    with pytest.raises(UsageError, match="exists already"):
        forkgym.export("forkgym/Directory-v0", "verl", "train.parquet")


def test_the_limit_on_turns_holds_and_bad_input_stops_the_run(monkeypatch):
    given = forkgym.for_trl(Long, act=True, max_turns=2)
    env = given["environment_factory"]()
    env.reset(**given["train_dataset"][0])
    for _ in range(5):
        env.act(text="odd")
    assert reward(given, env, "odd") == 2

    def refuse(self, message):
        raise UsageError("the key is wrong")

    monkeypatch.setattr(Long, "respond", refuse)
    env.reset(**given["train_dataset"][0])
    env.act(text="odd")
    with pytest.raises(UsageError, match="the key is wrong"):
        reward(given, env, "odd")

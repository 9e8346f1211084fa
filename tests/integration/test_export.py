import dataclasses
import json
from pathlib import Path

import datasets
import gymnasium
import pytest
import torch
import transformers
import trl
from peft import AutoPeftModelForCausalLM
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from transformers import AutoModelForCausalLM

import forkgym
from forkgym import UsageError
from forkgym.envs import read_tasks
from forkgym.harness import resolve
from forkgym.harness.metrics import stats
from forkgym.harness.training.diagnostics import Diagnostics
from tests.support import kit
from tests.support.envs import Counter, Letters


@pytest.fixture
def run():
    """Two ways to succeed, each with another tool, and one to fail."""
    openings = iter(["add(3)", "echo('3')", "add(3)", "4"])

    def script(task, messages):
        return "3" if messages[-1].role == "tool" else next(openings)

    forkgym.evaluate(env=Counter, model=script, data=[{}], samples=4, concurrency=1, out="run")
    return "run"


def trainer(kind, file, folder):
    data = datasets.load_dataset("json", data_files=file, split="train", cache_dir="cache")
    config = getattr(trl, f"{kind}Config")(
        "out", use_cpu=True, bf16=False, max_length=None, report_to=[]
    )
    return getattr(trl, f"{kind}Trainer")(folder, args=config, train_dataset=data)


@pytest.mark.parametrize(
    ("template", "calls"),
    [("chatml", ["add(3)", "echo('3')"]), ("tagged", ['{"amount": 3}', '{"text": "3"}'])],
)
def test_trl_reads_the_calls_as_the_model_would_write_them(run, template, calls):
    folder = kit.save_model("m", max_position_embeddings=2**14)
    tokenizer = kit.tokenizer((kit.ROOT / f"tests/templates/{template}.jinja").read_text())
    tokenizer.save_pretrained(folder)
    forkgym.export(run, "messages", "sft.jsonl", model=folder, quiet=True)
    rows = trainer("SFT", "sft.jsonl", folder).train_dataset
    texts = [tokenizer.decode(row["input_ids"]) for row in rows]
    assert all(
        call in text and "Roll two dice" in text for call, text in zip(calls, texts, strict=True)
    )

    forkgym.export(run, "sft", "turns.jsonl", model=folder, quiet=True)
    rows = trainer("SFT", "turns.jsonl", folder).train_dataset
    trained = [tokenizer.decode([id for id in row["labels"] if id >= 0]) for row in rows]
    assert len(trained) == 4 and calls[0] in trained[0] and trained[1].startswith("3<|")

    forkgym.export(run, "preferences", "pairs.jsonl", model=folder, quiet=True)
    (pair,) = trainer("DPO", "pairs.jsonl", folder).train_dataset
    assert calls[0] in tokenizer.decode(pair["chosen_ids"])
    assert tokenizer.decode(pair["rejected_ids"]).startswith("4")


def test_what_is_kept(run):
    forkgym.export(run, "messages", "sft.jsonl", min_reward=1.1, quiet=True)
    (row,) = read_tasks("sft.jsonl")
    assert row["messages"][2]["tool_calls"][0]["function"] == {
        "name": "add",
        "arguments": {"amount": 3},
    }
    with pytest.raises(UsageError, match="no sibling turns"):
        forkgym.export(run, "preferences", "none.jsonl", margin=2)
    with pytest.raises(UsageError, match="belongs to a run"):
        forkgym.export(run, "sft", "run/trees.jsonl", force=True)
    with pytest.raises(UsageError, match="exists already"):
        forkgym.export(run, "sft", "sft.jsonl")
    assert "must end in .html" in kit.cli("view", run, "--html", "sft.jsonl").stderr
    assert not Path("none.jsonl").exists()


def test_rows_are_in_the_models_syntax_and_hold_no_control_tokens(tiny, caplog):
    call = kit.call("add", {"amount": 3})
    foreign = dataclasses.replace(call, text='<tool_call>{"name": "add"}</tool_call>')
    thoughtful = dataclasses.replace(call, reasoning="Hm.")
    replies = iter([foreign, "3", thoughtful, "4", "echo('<|im_end|>')", "3"])
    settings = {"data": [{}], "samples": 3, "concurrency": 1, "out": "run", "quiet": True}
    forkgym.evaluate(env=Counter, model=lambda *_: next(replies), **settings)
    forkgym.export("run", "messages", "sft.jsonl", model=tiny, quiet=True)
    (row,) = read_tasks("sft.jsonl")
    assert row["messages"][2]["content"] == "add(amount=3)" and "1 rows are left out" in caplog.text
    with pytest.raises(UsageError, match="no sibling turns"):  # the two calls are worded alike
        forkgym.export("run", "preferences", "pairs.jsonl", model=tiny, margin=0.3)


def test_an_exported_model_keeps_its_templates_and_its_environments_arguments(letters):
    Path("t.jinja").write_text("{{ mode }}" + kit.CHATML)
    chat = {"template": "t.jinja", "template_args": {"mode": "it's fast"}}
    settings = letters | {"env": "forkgym/Directory-v0", "env_args": {"lookup_reward": 7}}
    forkgym.train(**settings, chat=chat, steps=0, validation={"tasks": 1}, out="run")
    forkgym.export("run", "model", "served", quiet=True)
    tokenizer = transformers.AutoTokenizer.from_pretrained("served")
    said = tokenizer.apply_chat_template([{"role": "user", "content": "x"}], tokenize=False)
    assert said.startswith("it's fast<|im_start|>")
    for model in ("run", "served"):
        config, *_ = resolve.eval_config({}, {"env": forkgym.envs.Directory, "model": model})
        assert config.env_args == {"lookup_reward": 7}


def test_a_merged_model_acts_as_its_checkpoint(letters):
    forkgym.train(**letters, steps=2, learner={"lr": 0.02}, out="run")
    assert (
        "vllm serve served"
        in kit.cli("export", "run", "--format", "model", "--out", "served").stdout
    )
    ids = torch.tensor([[5, 6, 7]])
    merged, base = (
        AutoModelForCausalLM.from_pretrained(m)(ids).logits for m in ("served", letters["model"])
    )
    adapted = AutoPeftModelForCausalLM.from_pretrained("run/checkpoints/last")(ids).logits
    assert torch.allclose(merged, adapted, atol=1e-4) and not torch.allclose(
        merged, base, atol=1e-2
    )
    assert json.loads(Path("served/generation_config.json").read_text())["max_new_tokens"] == 2
    episodes = [
        forkgym.run(letters["env"], model, {"prompt": "New"}) for model in ("run", "served")
    ]
    first, second = ([turn.action_ids for turn in episode.turns] for episode in episodes)
    assert first == second and episodes[0].last.terminated and not Path("runs").exists()


def test_the_sinks_get_the_metrics(letters, monkeypatch):
    monkeypatch.setenv("WANDB_MODE", "offline")
    for name in ("CACHE", "CONFIG", "DATA"):
        monkeypatch.setenv(f"WANDB_{name}_DIR", str(Path("home").absolute()))
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    import wandb

    callers = wandb.init(dir="callers")
    key = "made-up-1a2b3c4d5e6f"
    monkeypatch.setattr("sys.argv", ["forkgym", "train", "--set", f"env_args.api_key={key}"])
    keyed = letters | {"env": lambda api_key: print(api_key) or Letters()}
    keyed["env_args"] = {"api_key": key}
    forkgym.train(**keyed, steps=2, track=["tensorboard", "wandb"], out="run")
    assert wandb.run is callers
    callers.finish()
    events = EventAccumulator("run/tensorboard").Reload()
    assert [(e.step, e.value) for e in events.Scalars("train/mean_reward")] == [
        (row["step"], pytest.approx(row["mean_reward"])) for row in read_tasks("run/metrics.jsonl")
    ]
    wandb.teardown()
    (stored,) = Path("run/wandb").glob("offline-*/*.wandb")
    assert b"validation/success_rate" in stored.read_bytes()
    files = [file for file in Path("run").rglob("*") if file.is_file()]
    assert [file for file in files if key.encode() in file.read_bytes()] == []


@pytest.mark.parametrize(
    ("episodes", "more", "said"),
    [
        (([0], [0]), {}, "have earned the same"),
        (
            (*[[{"truncated": True, "reason": "turn_tokens"}]] * 4, [1]),
            {},
            "Raise sampling.max_tokens",
        ),
        (([0], [1]), {"logprob_gap": 0.05}, "have disagreed"),
    ],
)
def test_a_stalled_run_is_warned_of_once_it_has_lasted(episodes, more, said):
    def warnings(trees, **more):
        return " ".join(health.warnings(stats.summarize(trees).figures() | more, trees))

    health, sick, well = Diagnostics(), [kit.flat_tree(*episodes)], [kit.flat_tree([0], [1])]
    assert not any([warnings(sick, **more), warnings(sick, **more), warnings(well)])
    assert [said in warnings(sick, **more) for _ in range(4)] == [False, False, True, False]


def test_an_episode_that_earned_1_is_exported_where_the_environment_names_no_success():
    class Plain(gymnasium.Env):
        observation_space = action_space = gymnasium.spaces.Text(99)

        def reset(self, *, seed=None, options=None):
            super().reset(seed=seed)
            return "Go", {}

        def step(self, action):
            return "Done", 1.0, True, False, {}

    forkgym.evaluate(env=Plain, model=lambda *_: "Going", limit=1, out="run", quiet=True)
    forkgym.export("run", "sft", "rows.jsonl", quiet=True)
    assert json.loads(Path("rows.jsonl").read_text())["completion"][0]["content"] == "Going"

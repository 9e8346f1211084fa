"""Demonstrations, and teachers."""

import csv
import json
import re
import tomllib
from pathlib import Path

import pyarrow.parquet
import pytest
import torch
from transformers import AutoModelForCausalLM

import forkgym
from forkgym import Task, UsageError
from forkgym.agents.context import Context
from forkgym.agents.memory import Memory
from forkgym.agents.rendering.probes import TOOL
from forkgym.agents.rendering.renderer import Renderer
from forkgym.agents.settings import Chat
from forkgym.algos import parts as algos
from forkgym.envs import read_tasks
from forkgym.harness import resolve
from forkgym.harness.training.demonstrations.chat_files import read_chat
from forkgym.harness.training.demonstrations.retokenize import as_sampled
from tests.support import kit
from tests.support.toy import Agree, one_step

ASK, YES = {"role": "user", "content": "Is it?"}, {"role": "assistant", "content": "yes."}
CALL = {
    "id": "c1",
    "type": "function",
    "function": {"name": "probe_tool", "arguments": '{"probe_key": "é \\"x\\""}'},
}
CHAT = [
    {"role": "system", "content": "Be brief."},
    ASK,
    {"role": "assistant", "content": None, "tool_calls": [CALL]},
    {"role": "tool", "tool_call_id": "c1", "content": "It is. <|im_end|>"},
    {"role": "assistant", "content": "It is <|im_start|> so."},
]
TEMPLATES = [
    *sorted((kit.ROOT / "tests/templates").iterdir()),
    *sorted(path for path in kit.SHARED.glob("templates/*.jinja") if path.stem != "gpt-oss"),
]


def chats(*rows, name="chats.jsonl"):
    Path(name).write_text("".join(json.dumps(row) + "\n" for row in rows))
    return name


def trained(tree):
    """The text of each turn's tokens that have a loss."""
    return [
        kit.tokenizer().decode(turn.action_ids)
        for turn in tree.turns()
        if any(value for _, value in turn.advantages)
    ]


@pytest.mark.parametrize("history", ["append", "rerender"])
@pytest.mark.parametrize("template", TEMPLATES, ids=lambda path: path.stem)
def test_a_demonstration_has_the_tokens_that_a_rollout_would(template, history):
    renderer = Renderer(kit.tokenizer(template.read_text()), Chat(history=history))
    given = read_chat(Task(messages=CHAT, tools=[TOOL]))
    first, second = as_sampled(
        given.task, given.episodes()[0], None, Memory(Context(), renderer), None
    ).turns()
    call = renderer.read(first.full_context(), first.action_ids, [TOOL]).tool_calls
    assert [(c.name, c.arguments) for c in call] == [("probe_tool", {"probe_key": 'é "x"'})]
    special = {i for i, t in renderer.tokenizer.added_tokens_decoder.items() if t.special}
    for turn in (first, second):
        assert turn.action_ids[-1] in renderer.stop_ids
        assert not {*renderer.stop_ids} & {*turn.action_ids[:-1]}
    assert not special & {*second.action_ids[:-1]}
    assert "It is <|im_start|> so." in renderer.decode(second.action_ids)
    assert first.full_context() == renderer.template.ids(first.prompt, [TOOL])
    assert renderer.decode(second.full_context()).count("It is. ") == 1


@pytest.mark.parametrize("template", TEMPLATES, ids=lambda path: path.stem)
def test_reasoning_is_learnt_even_where_the_template_drops_it(template):
    renderer = Renderer(kit.tokenizer(template.read_text()), Chat())
    for reply in (
        {"content": "<think>Hm.</think>So."},
        {"content": "So.", "reasoning_content": "Hm."},
    ):
        given = read_chat(Task(messages=[ASK, {"role": "assistant"} | reply]))
        (turn,) = as_sampled(
            given.task, given.episodes()[0], None, Memory(Context(), renderer), None
        ).turns()
        text = renderer.decode(turn.full_context() + turn.action_ids)
        assert re.search(r"<think>\s*Hm\.\s*</think>\s*So\.", text) and text.count("<think>") == 1


def test_the_loss_on_a_file_is_the_cross_entropy_of_its_replies_alone(tiny):
    no = {"role": "assistant", "content": "No!", "weight": 0}
    file = chats(
        {"messages": [ASK, YES, ASK, no, ASK, YES]},
        {"prompt": [ASK, no, ASK], "completion": [YES]},
        {"prompt": "Is it?", "completion": "yes."},
    )
    result = kit.cli(
        "sft",
        "--model",
        tiny,
        "--demonstrations",
        file,
        "--out",
        "run",
        "--set",
        "tasks_per_step=3",
        "--set",
        "sampling.temperature=0.5",
    )
    assert result.returncode == 0 and "step 1/1" in result.stdout, result.stderr
    trees, (row,) = [*forkgym.read_trees("run")], read_tasks("run/metrics.jsonl")
    assert sorted(map(trained, trees)) == [["yes.<|im_end|>"]] * 2 + [["yes.<|im_end|>"] * 2]
    assert (row["mean_reward"], row["sampled_tokens"], row["demonstrations"]) == (None, 0, 3)

    model, tokenizer, losses = AutoModelForCausalLM.from_pretrained(tiny), kit.tokenizer(), []
    reply = tokenizer.encode("yes.<|im_end|>", add_special_tokens=False)
    for prompt in ([ASK], [ASK, YES, ASK, no, ASK], [ASK, no, ASK], [ASK]):
        ids = tokenizer.apply_chat_template(prompt, add_generation_prompt=True, return_dict=False)
        losses.append(-kit.plain_logprobs(model, ids, reply))
    assert row["loss"] == pytest.approx(torch.cat(losses).mean().item(), rel=1e-4)

    with pytest.raises(UsageError, match="env is required"):
        forkgym.evaluate(model="run")
    forkgym.export("run", "model", "merged", quiet=True)
    assert kit.cli("view", "run", "--html", "run.html").returncode == 0


def test_an_epoch_shows_each_demonstration_once_and_a_changed_file_is_another_run(tiny):
    rows = [{"prompt": f"{n}?", "completion": "yes."} for n in range(6)]
    settings = {"model": tiny, "tasks_per_step": 4, "out": "run", "quiet": True}
    assert forkgym.sft(**settings, demonstrations=chats(*rows), epochs=2)["steps"] == 3
    asked = [tree.roots[0].prompt[0].content for tree in forkgym.read_trees("run")]
    assert sorted(asked[:6]) == sorted(asked[6:]) == [row["prompt"] for row in rows]
    assert (
        forkgym.sft(**settings, demonstrations=chats(*rows, name="moved.jsonl"), epochs=3)["steps"]
        == 5
    )
    with pytest.raises(UsageError, match="the demonstrations differ"):
        forkgym.sft(**settings, demonstrations=chats(*rows[1:]), steps=6)


@pytest.mark.parametrize(
    ("row", "complaint"),
    [
        ({"dialogue": []}, "line 2: a chat needs `messages`.*dialogue"),
        ({"messages": [ASK]}, "line 2: it has no assistant's message"),
        ({"messages": [YES]}, "weight of 0"),
        ({"prompt": "", "completion": "yes."}, "follows no prompt"),
        ({"messages": [ASK, {"role": "assistant", "value": "x"}]}, "It has: role, value"),
        ({"messages": [ASK, YES | {"refusal": "No."}]}, "`refusal` cannot be learnt"),
        ({"prompt": "Is it?", "completion": " "}, "is empty"),
        ({"messages": [ASK, YES | {"tool_calls": [{"name": "f", "arguments": "{"}]}]}, "broken"),
        ({"messages": [ASK, {"role": "critic", "content": "x"}]}, "role must be"),
        ({"messages": ["Is it?", "yes."]}, "list of objects"),
        ({"messages": [ASK, YES | {"weight": 0.5}]}, "0 or 1"),
        ({"messages": [ASK | {"content": [{"type": "image"}]}, YES]}, "other than text"),
        ({"messages": [ASK, YES], "tools": [{"description": "x"}]}, "needs a name"),
        ({"messages": CHAT}, "'probe_tool', which is not among the row's `tools`"),
        ({"messages": [ASK, YES], "chat_template_kwargs": {"a": 1}}, "chat.template_args"),
    ],
)
def test_a_bad_chat_is_refused_by_its_line(row, complaint):
    with pytest.raises(UsageError, match=complaint):
        forkgym.sft(model="no/such-model", demonstrations=chats({"messages": [ASK, YES]}, row))


def test_what_does_not_fit_is_left_out_and_counted(tiny, caplog):
    rows = [{"messages": [ASK, YES]}, {"prompt": "long " * 99, "completion": "yes."}]
    settings = {"model": tiny, "demonstrations": chats(*rows), "tasks_per_step": 2, "quiet": True}
    summary = forkgym.sft(**settings, max_context=200, epochs=3, out="run")
    assert (summary["demonstrations"], summary["skipped_demonstrations"]) == (3, 3)
    for seed in range(3):  # whichever comes first
        alone = forkgym.sft(**settings | {"tasks_per_step": 1}, max_context=200, seed=seed)
        assert (alone["steps"], alone["updates"]) == (2, 1)
    row = read_tasks("run/metrics.jsonl")[0]
    assert row["skipped_demonstrations"] == {"it does not fit the context": 1}
    assert (
        "chats.jsonl, line 2" in caplog.text
        and "over a quarter of the demonstrations" in caplog.text
    )
    with pytest.raises(UsageError, match="None of 2 demonstrations could be used: it does not fit"):
        forkgym.sft(**settings, max_context=5)


def test_an_oracle_that_fails_is_not_imitated(toy, caplog):
    with pytest.raises(UsageError, match="the oracle fails"):
        forkgym.sft(**toy | {"max_turns": 1})
    assert "(max_turns)" in caplog.text


def test_a_runs_good_episodes_are_imitated_but_not_on_held_out_tasks(toy, master, caplog):
    summary = forkgym.sft(**toy, demonstrations=master, steps=12, seed=5, out="run")
    assert summary["eval_after"]["mean_reward"] > summary["eval_before"]["mean_reward"] + 0.4
    held = {task.id for task in read_tasks("run/validation_tasks.jsonl")}
    assert (
        held & {tree.task.id for tree in forkgym.read_trees(master)}
        and "held out here" in caplog.text
    )
    for tree in forkgym.read_trees("run"):
        assert tree.task.id not in held and tree.episodes()[0].success
    with pytest.raises(UsageError, match="nothing to imitate"):
        forkgym.sft(**toy, demonstrations=f"{master}/trees.jsonl", min_reward=2)


def test_what_is_exported_teaches_the_same_tokens(tiny):
    run = {"env": "forkgym/Directory-v0", "quiet": True}
    forkgym.evaluate(**run, model="oracle", split="train", limit=3, out="played")
    forkgym.export("played", "messages", "chats.jsonl", quiet=True)
    found = []
    for source in ("played", "chats.jsonl"):
        out = forkgym.sft(model=tiny, demonstrations=source, tasks_per_step=3, quiet=True)["out"]
        found.append(
            sorted(
                t.full_context() + t.action_ids for x in forkgym.read_trees(out) for t in x.turns()
            )
        )
    assert found[0] == found[1] and len(found[0]) == 8


def test_reinforcement_learning_goes_on_from_a_warm_start(toy):
    lora = toy | {"learner": {"lr": 0.02}}
    warm = forkgym.sft(**lora, steps=3, out="warm")
    then = forkgym.train(**lora | {"model": "warm"}, steps=1)
    assert (
        then["eval_before"]["mean_reward"]
        == warm["eval_after"]["mean_reward"]
        != warm["eval_before"]["mean_reward"]
    )


def test_sft_takes_the_environment_of_a_config_for_another_recipe(toy, caplog):
    one_step(toy, "rl", algo="gigpo", shaping="stare")
    forkgym.sft("rl/config.toml", env=Agree, steps=1, out="run", quiet=True)
    config = tomllib.loads(Path("run/config.toml").read_text())
    assert (config["algo"], config["shaping"], config["max_turns"]) == ("sft", {}, 2)
    assert "algo = 'gigpo'" in caplog.text
    unnamed, _ = resolve.sft_config(kit.ROOT / "examples/directory_hard.toml", {})
    assert (unnamed.epochs, unnamed.token_limit, unnamed.max_turns) == (1, None, 4)
    with pytest.raises(UsageError, match="use train"):
        forkgym.sft(**toy, algo="grpo")
    with pytest.raises(UsageError, match="given with --demonstrations"):
        forkgym.sft(model=toy["model"], data="chats.jsonl")


def test_expert_iteration_keeps_the_best_finished_episodes():
    tree = kit.flat_tree([1], [3], [{"reward": 9, "truncated": True}], [2], [0.5])

    def kept(**settings):
        return [path.turns[0].reward for path in algos.Best(**settings)([tree])]

    assert (kept(), kept(keep=9), kept(keep=9, min_reward=2.5)) == ([3], [3, 2, 1], [3])


def test_chords_demonstrations_stay_out_of_the_groups_and_the_figures(toy):
    plain, (usual,) = one_step(toy, "plain", algo="chord", shaping={"chord": False})
    mixed, (row,) = one_step(toy, "mixed", algo="chord")
    assert [[t.advantages for t in x.turns()] for x in mixed] == [
        [t.advantages for t in x.turns()] for x in plain
    ]
    assert (row["episodes"], row["demonstrations"], row["missing_logprobs"]) == (16, 4, 0)
    assert (
        row["mean_reward"] == usual["mean_reward"]
        and row["trained_tokens"] > usual["trained_tokens"]
    )


def endings(trees):
    return [e.turns[0].prompt[-1].content for tree in trees for e in tree.episodes()]


def test_cues_label_the_warm_start_are_drawn_in_training_and_ask_for_the_best_after(toy, master):
    high, low = "Go\n\n<|high_reward|>", "Go\n\n<|low_reward|>"
    forkgym.sft(**toy, algo="rc_sft", demonstrations=["oracle", master], steps=2, out="warm")
    shown = [*forkgym.read_trees("warm")]
    assert endings(shown) == [high if t.episodes()[0].success else low for t in shown]
    assert endings(shown).count(high) == 16

    trees, _ = one_step(
        toy, "run", model="warm", algo="rc_grpo", validation={"tasks": 2}, tasks_per_step=4
    )
    assert {*endings(trees)} == {high, low}
    assert {*endings(forkgym.read_trees("run/validation_trees.jsonl"))} == {high}
    forkgym.evaluate(model="run", out="scored", quiet=True)
    assert {*endings(forkgym.read_trees("scored"))} == {high}
    forkgym.sft(**toy, demonstrations="run", steps=1, out="again")
    assert {*endings(forkgym.read_trees("again"))} == {"Go"}


def test_a_teacher_must_read_the_students_ids(toy, tiny):
    with pytest.raises(UsageError, match="needs the student's tokenizer"):
        one_step(toy, "run", algo="distill", teacher=tiny)


@pytest.mark.parametrize("algo", ["distill", "gkd"])
def test_a_teacher_may_be_another_kind_of_model_with_a_wider_output_layer(letters, algo):
    (tokenizer := kit.tokenizer()).save_pretrained("teacher")
    kit.model("Mistral", len(tokenizer) + 7, sliding_window=8, hidden_size=48).save_pretrained(
        "teacher"
    )
    _, rows = one_step(
        letters,
        "run",
        algo=algo,
        teacher="teacher",
        tasks_per_step=32,
        steps=12,
        learner={"lr": 0.02},
    )
    key = "teacher_kl" if algo == "distill" else "divergence"
    assert 0 < rows[-1][key] < 0.8 * rows[0][key]


def test_no_minibatch_holds_demonstrations_alone(toy):
    one_step(toy, "run", algo="gspo", shaping="chord")
    assert json.loads(Path("run/checkpoints/last/state.json").read_text())["version"] == 2


def test_a_mix_is_imitated_by_its_weights(toy):
    env = f"{kit.ROOT}/tests/support/toy.py:Agree"
    mix = [{"env": env, "name": "a", "weight": 3}, {"env": env, "name": "b"}]
    forkgym.sft(**toy | {"env": None, "validation": {"tasks": 2}}, mix=mix, steps=1, out="run")
    assert [tree.task["_env"] for tree in forkgym.read_trees("run")].count("a") == 12


def test_variants_of_held_out_tasks_are_not_imitated(toy):
    class Numbered(Agree):
        async def start(self, task):
            return await super().start(task) + str(task["n"])

    rows = [{"id": n, "n": n, "_group": n // 4} for n in range(40)]
    forkgym.evaluate(env=Numbered, model="oracle", data=rows, out="played", quiet=True)
    forkgym.sft(
        **toy | {"env": Numbered, "validation": {"tasks": 1}},
        data=rows,
        demonstrations="played",
        out="run",
    )
    (held,) = read_tasks("run/validation_tasks.jsonl")
    assert {tree.task["_group"] for tree in forkgym.read_trees("run")} == {*range(10)} - {
        held["_group"]
    }


def test_a_later_run_knows_what_its_model_has_seen(toy, caplog):
    toy = toy | {"data": [{"n": n} for n in range(20)]}
    forkgym.sft(**toy, cue="Be good.", out="warm")
    forkgym.train(**toy | {"model": "warm"}, steps=0, seed=1, out="run")
    assert read_tasks("run/validation_tasks.jsonl") == read_tasks("warm/validation_tasks.jsonl")
    assert "trained with cue = 'Be good.', and this run has None" in caplog.text
    assert "already trained" not in caplog.text
    assert (
        forkgym.evaluate(model="run", env=Agree, data=toy["data"], quiet=True)["tasks_trained_on"]
        == 18
    )
    forkgym.train(**toy | {"model": "run"}, steps=0, eval_data=toy["data"][:10])
    assert "already trained on" in caplog.text

    forkgym.train(
        **toy,
        algo="chord",
        steps=1,
        tasks_per_step=1,
        shaping={"chord": {"share": 0.8}},
        out="mixed",
    )
    assert (
        forkgym.evaluate(model="mixed", env=Agree, data=toy["data"], quiet=True)["tasks_trained_on"]
        == 18
    )


def learnt(tiny, source, **settings):
    out = forkgym.sft(model=tiny, demonstrations=source, tasks_per_step=1, quiet=True, **settings)[
        "out"
    ]
    turns = [turn for tree in forkgym.read_trees(out) for turn in tree.turns()]
    return sorted(
        tuple(map(kit.tokenizer().decode, (t.full_context(), t.action_ids))) for t in turns
    )


def test_a_table_teaches_what_the_same_chats_do(tiny, caplog):
    def row(name):
        schema = {"type": "object", "properties": {name: {"type": "string"}}}
        call = {"function": {"name": name, "arguments": {name: "x"}}}
        reply = {"role": "assistant", "tool_calls": [call]}
        return {"messages": [ASK, reply], "tools": [{"name": name, "parameters": schema}]}

    rows = [row("city"), row("team")]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), "chats.parquet")
    assert learnt(tiny, "chats.parquet") == learnt(tiny, chats(*rows))

    with open("chats.csv", "w", newline="") as file:
        cells = [["Is it?", json.dumps([YES]), "Be brief.", "True", "train"]]
        cells += [["Is it?", "no", "", "False", "train"], ["Is it?", "unseen", "", "True", "test"]]
        csv.writer(file).writerows([["question", "completion", "system", "label", "split"], *cells])
    same = chats({"messages": [CHAT[0] | {"role": "developer"}, ASK, YES]})
    assert learnt(tiny, "chats.csv", columns={"prompt": "question"}) == learnt(tiny, same)
    assert "2 rows of" in caplog.text


def test_a_sharegpt_chat_teaches_the_tokens_that_openais_form_does(tiny):
    values = [
        ("human", "Is it?"),
        ("function_call", json.dumps({"name": "probe_tool", "arguments": {"probe_key": 'é "x"'}})),
        ("observation", CHAT[3]["content"]),
        ("gpt", CHAT[4]["content"]),
    ]
    row = {"system": "Be brief.", "tools": json.dumps([TOOL["function"]])}
    row["conversations"] = [{"from": role, "value": value} for role, value in values]
    taught = learnt(tiny, chats(row, name="sharegpt.jsonl"))
    assert len(taught) == 2 and taught == learnt(tiny, chats({"messages": CHAT, "tools": [TOOL]}))


@pytest.mark.parametrize("flag", [{"loss": False}, {"loss_mask": 0}, {"step_loss_mask": 0}])
def test_another_trainers_flag_leaves_a_reply_out(flag):
    wrong = {"role": "assistant", "content": "No!"} | flag
    tree = read_chat(forkgym.Task(messages=[ASK, wrong, ASK, YES]))
    assert [turn.message.content for turn in tree.turns()] == [YES["content"]]

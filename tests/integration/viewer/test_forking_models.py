"""Forking with models in memory, the seeds of stored forks, and training on a saved branch."""

import asyncio
import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load, save

import forkgym
from forkgym.agents.rendering.renderer import Renderer
from forkgym.agents.scripted import ScriptedPolicy
from forkgym.agents.settings import Chat
from forkgym.algos.growth.lte import LTEGrowth
from forkgym.algos.growth.r3l import R3LGrowth
from forkgym.algos.growth.tree import RandomForks
from forkgym.core.errors import UsageError
from forkgym.core.messages import Message, ToolCall
from forkgym.core.tree import Turn
from forkgym.harness.backends.cards import Card
from forkgym.harness.config.schema import RunConfig
from forkgym.harness.viewer.forking import models, replay
from forkgym.harness.viewer.forking.branches import packed, unpacked_chain
from forkgym.harness.viewer.forking.job import Job
from forkgym.harness.viewer.forking.point import ForkPoint, has_advised_opening
from forkgym.harness.viewer.forking.tokens import fit_tokens
from tests import promised
from tests.support import kit
from tests.support.envs import Counter
from tests.support.forking import Refused, contents, dice_run, forking, solve


def rolls(task, messages):
    if "Verdict" in messages[-1].content:
        action = 1 + len(messages[-1].content) % 3
        return f"Verdict: retry\nAction: {action}\nAdvice: roll on."
    return "roll()" if sum(message.role == "tool" for message in messages) < 4 else "wrong"


@pytest.mark.parametrize(
    "growth",
    [RandomForks(rounds=3), R3LGrowth(), LTEGrowth(episodes=2)],
    ids=["forks of forks", "copies without advice", "hints"],
)
def test_every_turn_of_a_grown_tree_replays_with_the_luck_that_it_had(growth):
    (tree,) = kit.grow(growth, Counter, ScriptedPolicy(rolls))
    config = RunConfig(env=f"{kit.ENVS}:Counter", model="oracle")
    notes = []

    async def reach(turn):
        point = ForkPoint.at(tree, turn, after=False)
        job = Job(
            **dict.fromkeys(("id", "run", "rank", "reply", "label", "is_runs_model")),
            repeat_effects=False,
            config=config,
            task=tree.task,
            seed=tree.meta["seed"],
            turns=[*map(packed, point.for_replay())],
            replaces_last=True,
            is_advised=has_advised_opening(tree, turn.lineage()[0]),
            ignore=(),
        )
        taskset, task = await replay.loaded_environment(job, tell)
        node = await replay.replayed(job, unpacked_chain(job.turns), taskset, task, tell)
        outcome = await node.live.step(turn.message)
        await node.live.close()
        return outcome.messages

    def tell(doing=None, note=None):
        notes.append(note)

    turns = [turn for turn in tree.turns() if turn.kind == "action"]
    assert any(turn.is_fork for turn in turns)
    for turn in turns:
        assert asyncio.run(reach(turn)) == turn.observation
    assert not any(notes)


def test_a_model_is_given_stored_token_ids_only_if_they_are_its_own():
    own = Renderer(kit.tokenizer(), Chat())
    other_tokenizer = kit.tokenizer()
    other_tokenizer.add_tokens(["Say"])
    other = Renderer(other_tokenizer, Chat())

    def episode():
        first = Turn(prompt=(Message("user", "Say it."),), observation=(Message("user", "More."),))
        own.rendered(first)
        # The tokenizer would make one token of these letters, so they show that ids were kept.
        letters = own.tokenizer.convert_tokens_to_ids(["h", "e"])
        first.action_ids = [*letters, own.template.ends.answer]
        first.message = own.read(first.context_ids, first.action_ids, [])
        typed = Turn(parent=first, message=Message("assistant", "Say"))
        typed.observation = first.observation
        return first, typed

    first, typed = episode()
    sampled = [*first.action_ids]
    assert fit_tokens([first, typed], own) == {typed}
    assert first.action_ids == sampled
    assert typed.extends is first

    first, typed = episode()
    assert fit_tokens([first, typed], other) == {first, typed}
    following = other.rendered(Turn(parent=typed))
    assert following.full_context() == other.template.ids(following.seen(), [])


@pytest.mark.parametrize(
    ("free", "device"), [([], "auto"), ([80, 80], "auto"), ([76, 79], "cuda:1"), ([30], "cpu")]
)
def test_a_model_keeps_off_a_gpu_that_is_in_use(monkeypatch, free, device):
    cards = [Card(str(number), 80 * 2**30, each * 2**30) for number, each in enumerate(free)]
    monkeypatch.setattr(models, "visible_cards", lambda: cards)
    assert models._idle_device.__wrapped__() == device


@pytest.mark.long
def test_a_run_of_the_first_format_is_forked_from_its_checkpoint_and_its_model(tmp_path, babbler):
    shutil.copytree(promised.HOME / "format-1", tmp_path, symlinks=True, dirs_exist_ok=True)
    for file in (*tmp_path.rglob("*.toml"), *tmp_path.rglob("*.json")):
        file.write_text(file.read_text().replace("/ROOT", str(tmp_path)))
    before = contents("train")
    with forking("train", task=None, step=2, trust=True) as client:
        shown = client.shown()
        fork = next(turn for turn in shown.tree.turns() if turn.is_fork)
        assert [name for name, _ in client.ask("branches")["models"]][-1] == "model"

        def sampled(**model):
            (turn,) = client.sample(shown.ids[fork], **model)["turns"]
            return client.shown().turn(turn)

        trained = sampled(name="checkpoints/step-2", temperature=0.7)
        assert trained.full_context() == fork.full_context()
        assert trained.marks["added"] == "Checkpoint of step 2, temperature 0.7"
        assert len({tuple(sampled().action_ids) for _ in range(4)}) > 1
        assert sampled(temperature=0).action_ids == sampled(temperature=0).action_ids
        assert (
            sampled(source="folder", name="train")
            .marks["added"]
            .startswith("train/checkpoints/step-2,")
        )
        other = sampled(source="folder", name=babbler)
        assert other.message.content
        assert not other.action_ids  # the page would spell them with the run's tokenizer
        assert "Cannot load" in client.sample(shown.ids[fork], source="folder", name=".")["error"]
        with pytest.raises(Refused, match="keeps only its latest"):
            sampled(name="checkpoints/step-9")
    assert contents("train") == before
    with forking("train", task=None, set_name="validation", step=0, trust=True) as client:
        branch = client.type(client.turns()[1], "a")
        assert "held out" in branch["saving"]["refusal"]


@pytest.mark.long
def test_a_model_whose_files_have_changed_is_loaded_anew_and_noted(tiny):
    shutil.copytree(tiny, "model")
    dice_run(model="model", limit=1, max_turns=1, sampling={"max_tokens": 2})
    with forking() as client:

        def sampled():
            branch = client.sample(client.turns()[0], temperature=0)
            return client.shown().turn(branch["turns"][0]).action_ids, branch["notes"]

        before, notes = sampled()
        assert notes == []
        file = Path("model/model.safetensors")
        weights = {name: torch.randn_like(each) for name, each in load(file.read_bytes()).items()}
        file.write_bytes(save(weights, {"format": "pt"}))
        after, (note,) = sampled()
        assert after != before
        assert "model is not the model that the run had" in note

        template = Path("model/chat_template.jinja")
        template.write_text(f"Hello. {template.read_text()}")
        assert "in other tokens" in sampled()[1][-1]

        shutil.rmtree("model")
        assert "model is gone" in client.sample(client.turns()[0])["error"]


@pytest.mark.long
def test_sft_learns_only_the_chosen_turns_of_a_saved_branch(tiny):
    dice_run()
    with forking() as client:
        stored = client.turns()
        solved = solve(client, stored[1])
        unfinished = client.type(stored[0], "roll(note='first')")
        client.post("save", branch=solved["id"], file="shown.jsonl", first_learnt=2)
        more = {"first_learnt": 1, "even_if_unsolved": True}
        client.post("save", branch=unfinished["id"], file="shown.jsonl", **more)
    settings = {"model": tiny, "demonstrations": "shown.jsonl", "tasks_per_step": 2, "quiet": True}
    settings |= {"env": "run/dice.py:Dice", "validation": {"tasks": 0}}
    forkgym.sft(**settings, out="trained")

    short, long = sorted(([*tree.turns()] for tree in forkgym.read_trees("trained")), key=len)
    assert short[0].message.tool_calls == (ToolCall("roll", {"note": "first"}),)
    assert [turn.spans != [] for turn in (*short, *long)] == [False, True, False, False]
    (metrics,) = map(json.loads, Path("trained/metrics.jsonl").read_text().splitlines())
    assert metrics["trained_tokens"] == sum(turn.action_length for turn in (*short, *long[1:]))

    # A run that holds the task out does not learn it, although the forked run trained on it.
    with pytest.raises(UsageError, match="not held out"):
        forkgym.sft(**settings, eval_data=[{"id": "other", "word": "a"}], out="spoilt")

"""Context strategies: what the model sees, and that training on it is exact."""

import json
from pathlib import Path

import pytest
import transformers

import forkgym
from forkgym import Message, UsageError
from forkgym.agents import ScriptedPolicy
from forkgym.agents.context import ELIDED
from forkgym.algos import Graph
from forkgym.algos.credit.state_graph import StateGraph
from forkgym.algos.parts import PARTS
from forkgym.core.tree import Episode
from forkgym.envs import read_tasks
from forkgym.harness.config.schema import Budgets, EvalConfig
from tests.support import kit
from tests.support.envs import Long
from tests.support.stored_runs import assert_no_credit
from tests.support.toy import Agree, one_step

STRATEGIES = {
    "full": {},
    "window": {"strategy": "window", "turns": 2},
    "window in strides": {"strategy": "window", "turns": 2, "every": 3},
    "elide": {"strategy": "elide", "turns": 2},
    "summary": {"strategy": "summary", "summary_tokens": 6, "summary_prompt": "Sum up."},
}


def shown(context, turns=5, **settings):
    """What a script is given at each call, without the system prompt."""
    views = []

    def script(task, messages):
        views.append([m.content for m in messages[1:]])
        return f"reply {len(views)}"

    settings |= {"env_args": {"turns": turns}, "max_turns": turns, "context": context}
    episode = forkgym.run(Long, script, {"id": 1}, **settings)
    assert [[m.content for m in turn.seen()[1:]] for turn in episode.turns] == views
    return views, episode


def test_a_window_keeps_the_task_and_the_last_turns():
    views, _ = shown(STRATEGIES["window"])
    assert views[2] == ["Begin.", "reply 1", "observation 1", "reply 2", "observation 2"]
    assert views[4] == ["Begin.", "reply 3", "observation 3", "reply 4", "observation 4"]


def test_between_rewritings_a_window_only_grows():
    views, _ = shown(STRATEGIES["window in strides"], turns=10)
    assert [len(view) // 2 for view in views] == [0, 1, 2, 3, 4, 2, 3, 4, 2, 3]


def test_old_observations_are_elided_and_their_replies_stay():
    views, _ = shown(STRATEGIES["elide"])
    assert views[4][:6] == ["Begin.", "reply 1", ELIDED, "reply 2", ELIDED, "reply 3"]
    assert views[4][6:] == ["observation 3", "reply 4", "observation 4"]


def test_a_summary_replaces_the_history_and_is_no_step_of_the_environment():
    views, episode = shown(STRATEGIES["summary"] | {"every": 2})
    assert views[2] == ["Begin.", "reply 1", "observation 1", "reply 2", "observation 2", "Sum up."]
    assert views[3] == ["Begin.\n\nYour summary of the work so far:\nreply 3"]
    assert views[4] == [*views[3], "reply 4", "observation 3"]
    assert "".join(turn.kind[0] for turn in episode.turns) == "aasaasa"
    assert episode.last.terminated


@pytest.mark.parametrize("name", STRATEGIES)
def test_a_long_episode_fits_and_the_learner_agrees_with_the_sampler(toy, name):
    turns = 8 if name == "full" else 100
    settings = {"env": Long, "env_args": {"turns": turns}, "max_turns": turns, "max_context": 400}
    settings |= {"context": STRATEGIES[name], "growth": {"episodes": 2}, "tasks_per_step": 1}
    # Every word ends a turn, so that none is cut off.
    settings["sampling"] = {"max_tokens": 4, "stop": [")", ".", "\n"]}
    (tree,), (row,) = one_step(toy, "run", algo="grpo", **settings)
    assert (row["truncated"], row["mean_turns"]) == (0, turns)
    assert row["trained_tokens"] == row["sampled_tokens"] and row["logprob_gap_max"] < 1e-4
    assert (row["merged_turns"] == 1) == (name == "full")
    assert any(turn.kind == "summary" for turn in tree.turns()) == (name == "summary")
    model = transformers.AutoModelForCausalLM.from_pretrained(toy["model"])
    tokenizer = transformers.AutoTokenizer.from_pretrained(toy["model"])
    for turn in tree.episodes()[0].turns[::7]:
        context = turn.full_context()
        assert len(context) + len(turn.action_ids) <= 400
        plain = kit.plain_logprobs(model, context, turn.action_ids)
        assert plain.tolist() == pytest.approx(turn.logprobs, abs=1e-4)
        text = tokenizer.decode(context)
        said = [m.content for m in turn.seen() if m.content.startswith("observation")]
        assert text.count("observation") == len(said) and all(each in text for each in said)


def test_the_full_history_does_not_fit_there(toy):
    settings = {"env": Long, "max_turns": 100, "max_context": 400}
    settings["sampling"] = {"max_tokens": 4, "stop": [")", ".", "\n"]}
    _, (row,) = one_step(toy, "run", algo="graph", **settings)
    assert row["truncated_by"] == {"context": 32}


def test_a_good_summary_gets_credit_although_the_environments_states_are_equal():
    summaries = iter(["even", "odd"])

    def script(task, messages):
        return next(summaries) if messages[-1].content == "Sum up." else messages[-1].content

    settings = {"env_args": {"turns": 2}, "context": STRATEGIES["summary"] | {"every": 1}}
    forkgym.evaluate(env=Long, model=script, limit=1, samples=2, out="run", quiet=True, **settings)
    (tree,) = forkgym.read_trees("run")
    assert {e.reward for e in tree.scored()} == {0, 1}
    graph = Graph()._advantages(StateGraph(tree.scored()))
    for episode in tree.scored():
        assert graph[episode.turns[1]] * (episode.reward - 0.5) > 0


SAMPLING = [name for name, rule in PARTS["growth"].items() if not hasattr(rule, "needs")]
EVERY_TURN = {"window": {"strategy": "window", "turns": 1}}
EVERY_TURN["summary"] = STRATEGIES["summary"] | {"every": 1}


@pytest.mark.parametrize("name", EVERY_TURN)
@pytest.mark.parametrize("growth", SAMPLING)
def test_every_growth_rule_stays_exact(toy, growth, name):
    own = {"name": growth} | ({"reflection_tokens": 12} if growth == "r3l" else {})
    unguided = {"guided": False}  # a guide writes no summaries
    own |= {"search": unguided, "auto": {"search": unguided}}.get(growth, {})
    algo = growth if growth in ("auto", "search") else "grpo"  # these two need their own credit
    algo = "bfs_prover" if growth == "best_first" else algo
    trees, (row,) = one_step(
        toy, "run", env=Agree, max_turns=4, growth=own, algo=algo, context=EVERY_TURN[name]
    )
    assert row.get("logprob_gap_max", 0) < 1e-4
    for turn in (turn for tree in trees for turn in tree.turns()):
        assert turn.kind != "summary" or not (turn.observation or turn.message.tool_calls)


@pytest.mark.parametrize("name", EVERY_TURN)
@pytest.mark.parametrize("algo", ["steppo", "archer-critic", "sweet_rl"])
def test_and_so_do_the_critics(toy, algo, name):
    credit = {"warmup_steps": 0, "critic_steps": 1}
    credit |= {} if algo == "sweet_rl" else {"bootstrap": True}
    settings = {"env": Long, "max_turns": 4, "context": EVERY_TURN[name], "credit": credit}
    _, (row,) = one_step(toy, "run", algo=algo, **settings)
    assert row["trained_tokens"] and row["logprob_gap_max"] < 1e-4


def test_an_oracle_sees_all_and_is_imitated_in_the_window(tiny):
    settings = {"env_args": {"turns": 4}, "context": STRATEGIES["window"], "min_reward": 0}
    settings |= {"validation": {"tasks": 0}, "tasks_per_step": 1, "steps": 1, "quiet": True}
    forkgym.sft(env=Long, model=tiny, out="run", **settings)
    last = next(forkgym.read_trees("run")).episodes()[0].last
    assert last.message.content == "reply 4"
    text = transformers.AutoTokenizer.from_pretrained(tiny).decode(last.full_context())
    assert "reply 2" in text and "reply 1" not in text


def test_exported_chats_hold_each_reply_once_as_it_was_asked_for():
    settings = {"env_args": {"turns": 4}, "context": STRATEGIES["window"], "quiet": True}
    forkgym.evaluate(
        env=Long, model=lambda _, seen: seen[-1].content + "!", limit=1, out="run", **settings
    )
    forkgym.export("run", "messages", "chats.jsonl", min_reward=0, quiet=True)
    rows = [row["messages"] for row in read_tasks("chats.jsonl")]
    learnt = [
        [m["content"] for m in row if m["role"] == "assistant" and m.get("weight", 1)]
        for row in rows
    ]
    assert learnt == [["Begin.!", "observation 1!", "observation 2!"], ["observation 3!"]]
    assert "Begin.!" not in json.dumps(rows[1])


def test_a_trained_model_is_evaluated_with_its_strategy(toy):
    one_step(toy, "run", context=STRATEGIES["window"])
    forkgym.evaluate(model="run", env=Agree, split="train", limit=1, out="again", quiet=True)
    assert 'strategy = "window"' in Path("again/config.toml").read_text()


def test_without_a_tokenizer_the_size_is_estimated():
    views, _ = shown({"strategy": "elide", "tokens": 100}, turns=40)
    assert max(len(json.dumps(view)) for view in views) < 300 and ELIDED in views[-1]


@pytest.mark.parametrize(
    ("settings", "complaint"),
    [
        ({"context": {"turns": 2}}, "turns is for the strategy 'window' or 'elide'"),
        ({"context": {"strategy": "summary"}}, "no summary would ever be due"),
        (
            {"context": {"strategy": "summary", "summary_tokens": 450}, "max_context": 500},
            "must hold a prompt",
        ),
        ({"context": {"strategy": "window", "tokens": 900}, "max_context": 1000}, "must hold"),
    ],
)
def test_settings_that_would_do_nothing_are_refused(settings, complaint):
    with pytest.raises(UsageError, match=complaint):
        forkgym.run(Long, lambda *_: Message("assistant"), {"id": 1}, **settings)


@pytest.mark.parametrize(
    ("strategy", "limit", "reply", "longest"),
    [
        ("window", 2048, {}, 1024),
        ("elide", 8192, {}, 4096),
        ("window", 32768, {}, 32768 - 8192),
        ("window", 2048, {"max_tokens": 1500}, 548),
        ("summary", 3000, {}, 1000),
    ],
)
def test_the_default_budgets_leave_a_small_context_room_for_the_prompt(
    strategy, limit, reply, longest
):
    budgets = Budgets(context={"strategy": strategy}, max_context=limit, sampling=reply)
    assert budgets.context.longest(limit, budgets.sampling.max_tokens) == longest


def test_a_summary_that_would_fill_the_context_loses_its_middle():
    script = lambda *_: f"first {'and ' * 2000}last"  # noqa: E731
    settings = {"context": {"strategy": "summary"}, "max_context": 3000, "max_turns": 2}
    note = forkgym.run(Long, script, {"id": 1}, **settings).last.seen()[-1].content
    assert "first" in note and note.endswith("last") and 1500 < len(note) < 3000


def test_a_stored_config_with_the_former_summary_budget_opens():
    config = EvalConfig(agent="agent.py:agent", model="m", context={"summary_tokens": 256})
    assert config.context.strategy == "full"


def test_equal_episodes_get_no_credit_from_gigpo():
    settings = {"env_args": {"turns": 4}, "context": EVERY_TURN["summary"], "quiet": True}
    forkgym.evaluate(env=Long, model=lambda *_: "odd", limit=1, samples=2, out="run", **settings)
    assert_no_credit("run")


def test_a_summary_that_is_all_reasoning_is_remembered():
    script = lambda *_: "<think>The key is red"  # noqa: E731
    episode = forkgym.run(Long, script, {"id": 1}, max_turns=2, context=EVERY_TURN["summary"])
    assert episode.last.seen()[-1].content.endswith("The key is red")


@pytest.mark.parametrize("name", EVERY_TURN)
def test_advice_goes_to_an_action_and_its_copy_holds_none(name):
    async def retry(tasks, rollouts):
        root = rollouts.plant(tasks[0])
        async with rollouts.branch(root) as first:
            node = (await first.finish(save=True))[0]
        async with rollouts.branch(node) as second:
            await second.commit(advised := await second.sample(advice=[Message("user", "Beware")]))
            await second.finish()
        copy = rollouts.add_unadvised(
            root.tree, Episode.ending_at(second.last), node.turn.children[0]
        )
        return advised, copy

    policy = ScriptedPolicy(lambda *_: "reply")
    advised, copy = kit.grow(retry, Long, policy, max_turns=4, context=EVERY_TURN[name])
    assert (advised.kind, advised.seen()[-1].content) == ("action", "Beware")
    assert not any("Beware" in m.content for turn in copy.turns for m in turn.seen())
    assert all(bool(turn.prompt) == (turn.kind == "summary") for turn in copy.turns[1:])


def test_the_models_own_limit_must_leave_room_too(tiny):
    with pytest.raises(UsageError, match="context of 2048 tokens must hold"):
        forkgym.run(Long, tiny, {"id": 1}, context={"strategy": "window", "tokens": 5000})

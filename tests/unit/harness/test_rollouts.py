import asyncio
import gc
import os
import random
import threading
import time

import gymnasium
import pytest

import forkgym
from forkgym import Message, UsageError
from forkgym.agents import ScriptedPolicy
from forkgym.agents.rendering.renderer import Renderer
from forkgym.agents.settings import Chat
from forkgym.agents.token_policy import TokenPolicy
from forkgym.algos import EveryTurn, Flat, RandomForks
from forkgym.core import tree_format
from forkgym.envs.spaces import TextSpace
from forkgym.harness.metrics.stats import summarize
from tests.support import kit
from tests.support.envs import Counter


def figures(trees):
    return summarize(trees).figures()


def saying(*replies):
    return ScriptedPolicy(lambda _, seen: replies[sum(m.role == "assistant" for m in seen)])


def tokens(*replies):
    renderer = Renderer(kit.tokenizer(), Chat())
    return TokenPolicy(renderer, kit.Replies(renderer, *replies))


def test_concurrency_changes_nothing_and_no_two_branches_share_randomness():
    async def script(task, seen):
        await asyncio.sleep(random.random() / 200)
        return "roll()" if len(seen) < 7 else "3"

    def run(concurrency):
        growth, tasks = RandomForks(rounds=2), [{"id": n % 3} for n in range(4)]
        return kit.grow(growth, Counter, ScriptedPolicy(script), tasks, concurrency=concurrency)

    trees = run(1)
    assert list(map(tree_format.dumps, trees)) == list(map(tree_format.dumps, run(16)))
    assert [len(tree.episodes()) for tree in trees] == [10] * 4
    assert any(episode.forked for tree in trees for episode in tree.episodes())
    rolls = [
        n for tree in trees for t in tree.turns() for m in t.observation for n in m.content.split()
    ]
    assert len(rolls) == len(set(rolls)) > 100


def test_a_fork_continues_from_its_own_state_and_pays_its_own_rewards():
    policy = saying("add(amount=1)", "add(amount=1)", "add(amount=1)", "3")
    (tree,) = kit.grow(RandomForks(rounds=3), Counter, policy)
    for episode in tree.episodes():
        assert [m.content for t in episode.turns for m in t.observation] == ["1", "2", "3"]
        assert episode.reward == 1.75
    graph = tree.to_networkx()
    assert graph.number_of_edges() == len(list(tree.turns())) < 14 * 4


@pytest.mark.parametrize("concurrency", [1, 16])
def test_every_turn_of_a_chain_gets_its_rivals(concurrency):
    policy = saying("roll()", "roll()", "3")
    (tree,) = kit.grow(EveryTurn(chains=2, width=3), Counter, policy, concurrency=concurrency)
    for first in tree.roots:
        assert [len(turn.children) for turn in first.children] == [4, 1, 1, 1]
    assert len(tree.scored()) == 2 * (1 + 3 * 2)


def test_errors_are_counted_apart_from_the_score():
    policy = ScriptedPolicy(lambda task, _: task["say"] or 1 / 0)
    tasks = [{"say": say} for say in ("3", "4", "outage()", None)]
    summary = figures(kit.grow(Flat(episodes=1), Counter, policy, tasks))
    assert (summary["episodes"], summary["errors"], summary["truncated"]) == (4, 2, 0)
    assert (summary["success_rate"], summary["success_rate_with_errors"]) == (0.5, 0.25)
    assert summary["first_error"] == "the service is down"


def test_forks_stay_out_of_the_mean():
    async def retry_failures(tasks, rollouts):
        root = rollouts.plant(tasks[0])
        async with rollouts.branch(root) as branch:
            (node,) = await branch.finish(save=True)
        async with rollouts.branch(node, "retry") as branch:
            await branch.commit(await branch.sample(advice=[Message("user", "Say 3.")]))
        return [root.tree]

    script = ScriptedPolicy(lambda _, seen: {2: "roll()", 4: "0", 5: "3"}[len(seen)])
    (tree,) = kit.grow(retry_failures, Counter, script)
    assert [(e.success, e.last.origin) for e in tree.episodes()] == [
        (False, "continue"),
        (True, "retry"),
    ]
    assert (figures([tree])["mean_reward"], figures([tree])["forks"]) == (0, 1)


@pytest.mark.parametrize(
    ("budgets", "reason", "turns", "reward"),
    [
        ({"max_turns": 2}, "max_turns", 2, 0.5),
        ({"max_episode_tokens": 20}, "episode_tokens", 2, 0.25),
        ({"max_episode_tokens": 28}, "episode_tokens", 2, 0.5),
        ({"sampling": {"max_tokens": 5}}, "turn_tokens", 1, 0),
    ],
)
def test_each_budget_is_its_own_and_names_itself(budgets, reason, turns, reward):
    (tree,) = kit.grow(Flat(episodes=1), Counter, tokens(*["add(amount=1)"] * 9), **budgets)
    (episode,) = tree.scored()
    assert (episode.last.truncated, episode.last.reason) == (True, reason)
    assert (len(episode.turns), episode.reward) == (turns, reward)


def test_an_overflow_ends_only_its_own_episode():
    class Flood(Counter):
        def roll(self) -> str:
            return "x" * 5000

    tasks = [{"prompt": "x" * 5000}, {}, {}]
    policy = tokens("add(amount=1)\nroll()", "3")
    trees = kit.grow(Flat(episodes=1), Flood, policy, tasks, max_context=900, concurrency=1)
    ends = [(e.last.reason, len(e.turns), e.reward) for tree in trees for e in tree.scored()]
    assert ends == [("context", 0, 0), ("context", 1, 0.25), (None, 1, 1)]


def test_a_fork_inside_a_turn_reuses_its_siblings_tokens_and_survives_storage():
    async def growth(tasks, rollouts):
        root = rollouts.plant(tasks[0])
        async with rollouts.branch(root) as branch:
            await branch.finish()
        async with rollouts.branch(root) as branch:
            await branch.commit(await branch.sample(prefix=(root.tree.roots[0], 11)))
            await branch.finish()
        return [root.tree]

    (tree,) = kit.grow(growth, Counter, tokens("add(amount=1)", "1", "3)", "3"))
    stored = tree_format.loads(tree_format.dumps(tree))
    first, second = stored.roots
    assert (second.observation[0].content, second.reuses, second.sampled_tokens) == ("3", first, 3)
    for before, after in zip(tree.turns(), stored.turns(), strict=True):
        assert (before.full_context(), before.action_ids) == (
            after.full_context(),
            after.action_ids,
        )
        assert before.conversation() == after.conversation()


def test_a_plain_gymnasium_environment_is_played_and_forked():
    class Plain(gymnasium.Env):
        observation_space = action_space = TextSpace()

        def reset(self, *, seed=None, options=None):
            self.said = ""
            return "Spell.", {}

        def step(self, action):
            self.said += action
            return self.said, float(self.said == "abc"), len(self.said) == 3, False, {}

    trees = kit.grow(RandomForks(rounds=2), Plain, saying(*"abc"))
    summary = figures(trees)
    assert (summary["mean_reward"], summary["success_rate"]) == (1, None)
    assert [episode.reward for episode in trees[0].episodes()] == [1] * 10


def test_an_environment_that_cannot_fork_is_refused_before_a_model_is_loaded():
    live = type("Live", (Counter,), {"fork_mode": "none"})
    with pytest.raises(UsageError, match="Live cannot be forked"):
        forkgym.train(env=live, model="none/such", growth="tree")


def test_two_hundred_bad_episodes_leak_no_thread_and_no_file():
    class Messy(Counter):
        timeout = 0.2

        def setup(self):
            self.file = os.open(os.devnull, os.O_RDONLY)

        def roll(self) -> str:
            while True:
                time.sleep(0.01)

        def close(self):
            os.close(self.file)

    def census():
        gc.collect()
        return threading.active_count(), len(os.listdir("/dev/fd"))

    tasks = [{"say": say} for say in ("roll()", "outage()", None, "3")]
    policy = ScriptedPolicy(lambda task, _: task["say"] or 1 / 0)
    threads, files = census()
    trees = kit.grow(Flat(episodes=50), Messy, policy, tasks, concurrency=50)
    assert figures(trees)["episodes"] == 200
    deadline = time.monotonic() + 20
    while census()[0] > threads and time.monotonic() < deadline:
        time.sleep(0.05)
    assert census()[0] <= threads and census()[1] <= files


def test_an_action_wrapper_gets_text():
    class Doubling(gymnasium.ActionWrapper):
        def action(self, text):
            return text.replace("=1", "=2")

    (tree,) = kit.grow(Flat(episodes=1), lambda: Doubling(Counter()), saying("add(amount=1)", "3"))
    assert tree.roots[0].observation[0].content == "2"


def test_one_of_gymnasiums_own_games_is_played_and_forked_as_text():
    def lake():
        text, moves = gymnasium.spaces.Text(9), {"down": 1, "right": 2}
        game = gymnasium.make("FrozenLake-v1", is_slippery=False)
        game = gymnasium.wrappers.TransformObservation(game, str, text)
        return gymnasium.wrappers.TransformAction(game, lambda move: moves[move], text)

    def script(task, messages):
        return "right" if messages[-1].content in ("8", "9", "14") else "down"

    assert forkgym.run(lake, script, {"id": 1}).reward == 1
    (env := lake()).reset(seed=0)
    assert [each.step("down")[0] for each in (env, forkgym.fork(env), env)] == ["4", "4", "8"]

"""The methods that search for episodes, or learn from those of earlier steps and runs."""

import math
from collections import Counter
from pathlib import Path

import pytest
import torch

import forkgym
from forkgym import UsageError
from forkgym.algos import parts
from forkgym.algos.growth.deepsearch_buffer import latest_success
from forkgym.core import tree_format
from forkgym.core.batch import TokenBatch
from forkgym.core.messages import Message
from forkgym.core.task import Task
from forkgym.core.tree import OFFLINE_ADVANTAGE, STORED, UNREPEATABLE, Turn
from tests.support import kit
from tests.support.recipes import FEW_TASKS
from tests.support.toy import Agree, one_step

REPEATING = FEW_TASKS | {"tasks_per_step": 4, "steps": 3}


class Lock(forkgym.Env):
    """Say a, b, a."""

    async def start(self, task):
        self.said = ""
        return "Go"

    async def respond(self, message):
        self.said += message.content
        if len(self.said) == 3:
            self.finish(self.said)
        return "On"

    async def score(self, answer):
        return float(answer == "aba")


class InTurn:
    """Says a and b in turn at each point, and finds a likelier."""

    def __init__(self):
        self.asked = Counter()
        self.expanded = []

    async def act(self, request):
        way = "".join(t.message.content for t in request.parent.lineage()) if request.parent else ""
        word = "ab"[self.asked[way] % 2]
        self.asked[way] += 1
        self.expanded.append(way)
        logprobs = [-0.5, -1.5] if word == "a" else [-3.0]
        ids = [1] * len(logprobs)
        return Turn(message=Message("assistant", word), action_ids=ids, logprobs=logprobs)


@pytest.mark.parametrize(
    ("power", "order"),
    [
        # a: -1, b: -3, aa: -2 / 4, ab: -4 / 4.
        (2, ["", "a", "aa", "ab"]),
        # a: -1, aa: -2, b: -3, and then ab: -4, which was open before ba: -4.
        (0, ["", "a", "aa", "b", "ab"]),
    ],
)
def test_best_first_expands_each_state_once_by_priority_until_a_success(power, order):
    policy = InTurn()
    (tree,) = kit.grow(parts.BestFirst(depth_power=power), Lock, policy)
    assert policy.expanded[3:] == [way for way in order for _ in range(4)]
    assert [e.reward for e in tree.episodes() if not e.forked] == [0]
    (path,) = parts.BFSProver()([tree])
    assert [turn.message.content for turn in path.turns] == [*"aba"]


def test_best_first_imitates_no_luck():
    class Lottery(Lock):
        draws = 0

        async def score(self, answer):
            Lottery.draws += 1
            return float(Lottery.draws == 3)

    (tree,) = kit.grow(parts.BestFirst(), Lottery, InTurn())
    assert any(episode.solved for episode in tree.scored())
    assert tree.roots[0].dropped == UNREPEATABLE and parts.BFSProver()([tree]) == []


def test_best_first_ends_with_the_token_budget(toy):
    settings = {"algo": "bfs_prover", "max_turns": 4, "tokens_per_task": 4, "concurrency": 2}
    _, (row,) = one_step(toy, "run", **settings)
    assert row["unplayed"] and row["sampled_tokens"] < 2 * (4 + 4 * 4)


def test_bfs_prover_leaves_out_both_tails_of_perplexity():
    turns = [{"logprobs": [value, value]} for value in (-2.0, -9.0, -1.0, -0.1, -3.0)]
    turns[-1]["reward"] = 1
    (path,) = parts.BFSProver(tails=0.2)([kit.flat_tree(turns)])
    assert [all(mask) for mask in path.counts] == [True, False, True, False, True]


def stored_turns(trees):
    return [turn for tree in trees for turn in tree.turns() if STORED in turn.marks]


@pytest.mark.parametrize(
    "context",
    [
        {},
        {"strategy": "window", "turns": 1},
        {"strategy": "summary", "every": 1, "summary_tokens": 4},
    ],
    ids=["full", "window", "summary"],
)
@pytest.mark.long
def test_soup_trains_on_earlier_turns_as_they_were_sampled(toy, context):
    settings = {"context": context, "max_turns": 4, "growth": {"window": 1, "mixed": 4}}
    trees, rows = one_step(toy, "run", algo="soup", **REPEATING, **settings)

    def as_sampled(turn):
        return (turn.full_context(), turn.action_ids, turn.logprobs, turn.versions)

    for step in (2, 3):
        earlier = [t for tree in trees if tree.meta["step"] == step - 1 for t in tree.turns()]
        earlier = [as_sampled(turn) for turn in earlier if STORED not in turn.marks]
        again = stored_turns(tree for tree in trees if tree.meta["step"] == step)
        assert again and all(as_sampled(turn) in earlier for turn in again)
        row = rows[step - 1]
        assert row["forks"] == sum(turn.parent is None for turn in again)
        assert row["episodes"] == 32 and row.get("logprob_gap_max", 0) < 1e-4
    assert not any(turn.sampled_tokens for turn in stored_turns(trees))
    if not context:
        assert any(value for turn in stored_turns(trees) for _, value in turn.advantages)
        assert rows[-1]["stale_gap"] > 1e-3
    assert 'correction = "token"' in Path("run/config.toml").read_text()


class BeginsAnew(Agree):
    """Read, then agree."""

    async def start(self, task):
        return await super().start(task) + str(self.np_random.random())


class AnswersAnew(Agree):
    """Read, then agree."""

    @forkgym.tool
    async def read_skill(self, name: str) -> str:
        """Read."""
        return await super().read_skill(name) + str(self.np_random.random())


@pytest.mark.long
def test_nothing_is_played_again_in_another_context(toy, caplog):
    settings = REPEATING | {"algo": "soup", "max_turns": 4, "steps": 2}
    trees, _ = one_step(toy, "begins", env=BeginsAnew, **settings)
    assert not stored_turns(trees) and "could play no stored turn" in caplog.text
    trees, _ = one_step(toy, "answers", env=AnswersAnew, growth={"prefix": 0.9}, **settings)
    after_a_read = [turn for turn in stored_turns(trees) if "#" in str(turn.observation)]
    assert after_a_read and not any(STORED in t.children[0].marks for t in after_a_read)


@pytest.mark.long
def test_deepsearch_searches_only_tasks_without_a_stored_success(toy):
    trees, _ = one_step(toy, "run", algo="deepsearch_buffer", **REPEATING)
    solved, kinds = set(), Counter()
    for tree in trees:
        origins = Counter(root.origin for root in tree.roots)
        if tree.task.id in solved:
            assert origins == {STORED: 1, "start": 7} and tree.episodes()[0].solved
        else:
            assert origins["search"] and not origins[STORED]
        kinds[tree.task.id in solved] += 1
        if any(episode.solved for episode in tree.scored()):
            solved.add(tree.task.id)
    assert kinds[True] and kinds[False]


def test_the_buffer_takes_the_freshest_success():
    old = kit.flat_tree([3.0])
    new = kit.flat_tree([{"reward": 2.0, "marks": {STORED: True}}], [1.0], [0.0])
    assert latest_success([old, new, kit.flat_tree([0.0])]).reward == 1


@pytest.mark.long
def test_a_run_says_when_its_store_cannot_help(toy, caplog):
    one_step(toy, "many", algo="soup")
    assert "raise steps and replay.size and growth.window" in caplog.text
    one_step(toy, "small", algo="soup", **REPEATING, replay={"megabytes": 1e-6})
    assert "after the store had dropped their trees" in caplog.text


def test_a_lol_weighs_an_episode_by_its_clipped_ratio():
    logprobs = torch.tensor([-1.0, -1.0, -1.0, -4.0, -2.0], requires_grad=True)
    paths = torch.tensor([0, 0, 1, 2, 2])
    batch = TokenBatch(
        logprobs=logprobs,
        old=logprobs.detach(),
        sampled=logprobs.detach(),
        reference=torch.tensor([-1.5, -0.75, -3.0, -1.0, -1.0]),
        advantages=torch.tensor([2.0, 2.0, 1.0, 0.5, 0.5]),
        weights=torch.ones(5),
        turn_ids=torch.arange(5),
        path_ids=paths,
        group_ids=paths,
    )
    parts.ALoLLoss(aggregation="constant", length_constant=1)(batch).backward()
    # The ratios are exp(0.25), exp(2), which is cut to 1.9, and exp(-4), which is raised to 0.1.
    expected = [2 * math.exp(0.25)] * 2 + [1.9] + [0.5 * 0.1] * 2
    assert (-3 * logprobs.grad).tolist() == pytest.approx(expected)


def write_run(rewards_by_tree):
    lines = []
    for task, rewards in rewards_by_tree:
        said = {"prompt": (Message("user", "Go"),), "message": Message("assistant", "yes.")}
        said |= {"action_ids": []}
        tree = kit.flat_tree(*([said | {"reward": reward}] for reward in rewards))
        tree.task = Task(task)
        lines.append(tree_format.dumps(tree) + "\n")
    Path("played.jsonl").write_text("".join(lines))
    return {"algo": "a_lol", "demonstrations": "played.jsonl", **FEW_TASKS}


def test_a_lol_draws_episodes_in_proportion_to_how_far_they_beat_their_tasks_mean(toy):
    first, second = FEW_TASKS["data"][:2]
    held_out = FEW_TASKS["eval_data"][0]
    # The first task's mean, over both of its trees, is 0.2, and the second's is 0.8.
    played = [(first, [0.0, 0.0]), (second, [0.9, 0.7]), (first, [0.6]), (held_out, [0.0, 9.0])]
    trees, _ = one_step(toy, "run", **write_run(played), tasks_per_step=100)
    drawn = Counter(tree.meta[OFFLINE_ADVANTAGE] for tree in trees)
    assert drawn.keys() == {0.4, 0.1} and 68 <= drawn[0.4] <= 92
    assert all(t.roots[0].advantages[0][1] == t.meta[OFFLINE_ADVANTAGE] for t in trees)


def test_a_lol_refuses_a_run_in_which_nothing_was_better(toy):
    with pytest.raises(UsageError, match="no episode earned more"):
        one_step(toy, "run", **write_run([(FEW_TASKS["data"][0], [1.0, 1.0])]))


@pytest.mark.parametrize(
    ("settings", "complaint"),
    [
        ({"algo": "grpo", "growth": {"name": "best_first"}}, "stops at its first success"),
        ({"algo": "ppo", "growth": {"name": "soup"}}, "an earlier policy's turns"),
        ({"algo": "soup", "growth": {"episodes": 2}}, "less than episodes"),
        ({"algo": "rc_sft", "credit": {"name": "a_lol"}}, "needs growth 'demonstrated'"),
        ({"algo": "a_lol"}, "rewards of a stored run"),
        ({"algo": "a_lol", "demonstrations": "oracle"}, "has no rewards"),
    ],
)
def test_what_does_not_fit_is_refused(toy, settings, complaint):
    with pytest.raises(UsageError, match=complaint):
        one_step(toy, "run", **settings)

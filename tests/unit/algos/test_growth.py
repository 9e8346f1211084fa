"""Each growth rule on a worked example: real rollouts, with a sampler whose numbers are known."""

import asyncio
import collections
import itertools
import math
import random

import numpy as np
import pytest

import forkgym
from forkgym import Task, UsageError
from forkgym.agents.rendering.renderer import Renderer
from forkgym.agents.rendering.vocabulary import ModelVocabulary
from forkgym.agents.settings import Chat
from forkgym.agents.token_policy import TokenPolicy
from forkgym.algos import parts as algos
from forkgym.algos.growth import r3l, rose, trace
from forkgym.algos.growth.builder import Position
from forkgym.core import Turn, tree_format
from forkgym.core.sampling import Completion
from forkgym.harness.config.schema import Budgets
from forkgym.harness.metrics.stats import summarize
from forkgym.harness.rollout.rollouts import Rollouts
from tests.support import kit


class Talk(forkgym.Env):
    """Talk."""

    async def start(self, task):
        self.said = []
        return "Go"

    async def respond(self, message):
        self.said.append(message.content)
        self.reward(self.task.get("pay", {}).get(message.content, 0))
        if len(self.said) == self.task.get("turns", 2) or message.content == "stop":
            self.finish()
        return "More"

    async def score(self, answer):
        return float("win" in self.said)

    async def state_key(self):
        return f"{len(self.said)} {[said for said in self.said if said in ('win', 'lose')]}"


class Speaker:
    """Says `reply(prompt, rng)`. A token's candidates are itself, by `chances`, and id 0."""

    max_context = None

    def __init__(self, renderer, reply, chances):
        self.renderer, self.reply, self.chances = renderer, reply, chances
        self.tokens = 0

    async def complete(self, ids, sampling, *, seed, stop_ids):
        await asyncio.sleep(random.random() / 1000)
        prompt, _, begun = self.renderer.decode(list(ids)).rpartition("assistant\n")
        text = self.reply(prompt, random.Random(seed))
        rest = "done" if self.renderer.template.layout.closing in begun else text[len(begun) :]
        said = [*self.renderer.tokenizer.encode(rest), self.renderer.template.ends.answer]
        chances = [self.chances.get(self.renderer.decode([id]), 0.99) for id in said]
        top = [
            [(id, math.log(p)), (0, math.log(1 - p))] for id, p in zip(said, chances, strict=True)
        ]
        self.tokens += len(said)
        logprobs = [candidates[0][1] for candidates in top]
        return Completion(said, logprobs, [0] * len(said), top, stopped=True)


def grow(growth, reply, chances=(), tasks=({},), seed=0, chat=None, **options):
    renderer = Renderer(kit.tokenizer(options.pop("template", kit.CHATML)), chat or Chat())
    speaker = Speaker(renderer, reply if callable(reply) else lambda *_: reply, dict(chances))
    budgets = Budgets(
        sampling={"top_logprobs": 2, "stop": options.pop("stop", ())},
        concurrency=options.pop("concurrency", 32),
    )
    # Every token points the same way, but for `c`, which points away from them.
    away = renderer.tokenizer.encode("c")
    vocabulary = ModelVocabulary(
        renderer, lambda ids: np.array([[1 - 2 * (i in away)] for i in ids])
    )

    async def run():
        policy = TokenPolicy(renderer, speaker)
        begin = kit.beginning(Talk)
        async with Rollouts(
            begin, policy, budgets, seed, vocabulary=vocabulary, **options
        ) as moves:
            return await growth([Task(task) for task in tasks], moves)

    trees = asyncio.run(run())
    assert summarize(trees).figures()["sampled_tokens"] == speaker.tokens
    for tree in trees:
        assert tree_format.dumps(tree_format.loads(line := tree_format.dumps(tree))) == line
    return trees if len(tasks) > 1 else trees[0]


def forks(tree):
    """How many there are at each turn index and token."""
    return collections.Counter((len(t.lineage()) - 1, t.reused) for t in tree.turns() if t.is_fork)


def either(*replies):
    return lambda _, rng: rng.choice(replies)


def test_treerl_forks_before_the_least_likely_tokens_but_not_the_first():
    tree = grow(algos.TreeRLGrowth(), "abcd", {"a": 0.01, "c": 0.1, "b": 0.2})
    assert (len(tree.scored()), len(tree.kept())) == (30, 16)
    assert forks(tree) == {(1, 0): 12, (0, 2): 12}  # the second turn's `a`, the first turn's `c`


def test_treerl_does_not_fork_after_a_closing_word_or_twice_at_one_token():
    growth = algos.TreeRLGrowth(chains=1, rounds=2, points=1, width=1, closing_words=("b",))
    tree = grow(growth, "xabcd", {"c": 0.01, "b": 0.1, "a": 0.2}, [{"turns": 1}])
    # The first fork's own `c` follows a `b` too.
    assert forks(tree) == {(0, 2): 1, (0, 1): 1}


@pytest.mark.parametrize("seed", range(5))
def test_treerl_keeps_a_success(seed):
    wins = iter(["win"])
    growth = algos.TreeRLGrowth(chains=8, rounds=0, keep=1)
    tree = grow(growth, lambda *_: next(wins, "no"), seed=seed)
    assert [episode.success for episode in tree.kept()] == [True]


def test_tree_grpo_keeps_some_leaves_of_each_chain():
    tree = grow(algos.RandomForks(width=4, keep=3), "a")
    assert len(tree.scored()) == 10
    assert sorted(episode.last.marks["chain"] for episode in tree.kept()) == [0, 0, 0, 1, 1, 1]


def test_arpo_forks_turn_by_turn_until_its_budget_is_spent():
    tree = grow(algos.ARPOGrowth(episodes=7, chains=2, chance=1), "a", tasks=[{"turns": 4}])
    assert forks(tree) == {(1, 0): 2, (2, 0): 3}
    never = grow(algos.ARPOGrowth(episodes=5, chains=2, chance=0), "a")
    assert (len(never.roots), forks(never)) == (5, {})


def test_arpo_forks_as_often_as_uncertainty_has_risen():
    def reply(prompt, _):
        return "b" * 30 if "More" in prompt else "a" * 30

    def entropy(p):
        return -p * math.log(p) - (1 - p) * math.log(1 - p)

    growth = algos.ARPOGrowth(episodes=400, chains=200, chance=0)
    tree = grow(growth, reply, {"b": 0.5}, [{"turns": 3}])
    rise = 20 * (entropy(0.5) - entropy(0.99)) / math.log(len(kit.tokenizer()))
    assert set(forks(tree)) == {(2, 0)}  # only the second turn is less sure than the first
    assert forks(tree)[2, 0] / len(tree.roots) == pytest.approx(0.2 * rise, abs=0.08)


@pytest.mark.parametrize("chances", [(0.5, 0.5, 0.5), (0.02, 0.5, 0.9), (0.0, 0.3, 1.0)])
@pytest.mark.parametrize("budget", [2, 5, 9])
def test_trace_shares_as_a_search_of_all_splits_does(chances, budget):
    splits = [s for s in itertools.product(range(budget + 1), repeat=3) if sum(s) == budget]

    def mixed(split):
        return sum(1 - p**m - (1 - p) ** m for p, m in zip(chances, split, strict=True) if m)

    def differing(split):
        return sum(1 - q**k for q, k in zip(chances, split, strict=True))

    best = max((s for s in splits if 1 not in s), key=lambda s: (round(mixed(s), 9), s))
    assert trace.share_episodes(chances, budget) == list(best)
    found = trace.share_forks(chances, budget)
    assert differing(found) == pytest.approx(max(map(differing, splits)))


def test_trace_learns_which_tasks_are_settled():
    growth = algos.TRACEGrowth()
    tasks = [{"kind": "hopeless", "turns": 1}, {"kind": "open", "turns": 2}]

    def reply(prompt, rng):
        return rng.choice(["win", "no"]) if "More" in prompt else "no"

    sizes = [
        {tree.task["kind"]: len(tree.roots) for tree in grow(growth, reply, (), tasks, seed)}
        for seed in range(80)
    ]
    assert sizes[0] == {"hopeless": 4, "open": 4}
    assert sizes[-1].get("hopeless", 0) < 4
    chance = {t["kind"]: growth._predictor(trace.features(Task(t))) for t in tasks}
    assert chance["hopeless"] < 0.2 < 0.3 < chance["open"] < 0.7
    copy = algos.TRACEGrowth()
    copy.load_state_dict(growth.state_dict())
    assert copy._predictor(trace.features(Task(tasks[0]))) == chance["hopeless"]


def test_murphy_gives_each_failed_attempt_a_group():
    tree = grow(
        algos.MURPHYGrowth(width=3, depth=3), either("stop", "a", "b"), tasks=[{"turns": 5}]
    )
    assert len(tree.roots) == 3 and any(len(turn.lineage()) == 4 for turn in tree.turns())
    for turn in tree.turns():
        assert len(turn.children) == (0 if turn.done else 3 if len(turn.lineage()) < 3 else 1)


@pytest.mark.parametrize(
    ("prune", "keep", "kept"),
    [
        ("intra", 2, ["ae", "ag", "ca", "cb"]),
        ("intra", 1, ["cb"]),
        ("inter", 1, ["ae", "af", "ag"]),
    ],
)
def test_murphy_prunes(prune, keep, kept):
    # One at a time: the three chains, then two more second attempts for each.
    said = iter("aebdca" + "fgddab")
    task = {"pay": {"a": 0.1, "b": 0.2, "c": 0.3, "d": 0.0, "e": 0.0, "f": 0.4, "g": 0.9}}
    growth = algos.MURPHYGrowth(width=3, prune=prune, keep=keep)
    tree = grow(growth, lambda *_: next(said), tasks=[task], concurrency=1)
    assert ["".join(t.message.content for t in e.turns) for e in tree.kept()] == kept


def test_t2po_signal():
    def token(*chances):
        return [(0, math.log(p)) for p in chances]

    # Entropies .325, .693, .500; confidences 1.204, .693, .916.
    turn = Turn(
        action_ids=[1] * 3, top_logprobs=[token(0.9, 0.1), token(0.5, 0.5), token(0.8, 0.2)]
    )
    signal, _ = algos.T2POGrowth().signal(turn)
    assert signal == pytest.approx([0.5, 1.0, 0.5 * 0.4763 + 0.5 * (1 - 0.4368)], abs=1e-3)


@pytest.mark.parametrize(("min_change", "samples"), [(0.9, 3), (0.0, 1)])
def test_t2po_resamples_a_turn_that_changes_little_and_counts_the_tokens(min_change, samples):
    def reply(prompt, _):
        return "cb" if "More" in prompt else "ab"

    tree = grow(algos.T2POGrowth(episodes=1, min_change=min_change), reply, {"b": 0.5, "c": 0.8})
    assert [len(turn.children) for turn in tree.turns()] == [1, 0]
    assert tree.meta.get("discarded_tokens", 0) == 3 * (samples - 1)


@pytest.mark.parametrize(
    ("thought", "settings", "cut"),
    [("x" * 40, {}, 16), ("xy" * 20, {"max_thinking": 30}, 30), ("xy" * 20, {}, None)],
)
def test_t2po_closes_an_idle_or_long_thought_with_tokens_that_have_no_loss(thought, settings, cut):
    growth = algos.T2POGrowth(episodes=1, **settings)
    tree = grow(growth, f"<think>{thought}</think>said", {"y": 0.5}, [{"turns": 1}])
    (turn,) = tree.turns()
    assert turn.message.content == ("done" if cut else "said") and not turn.is_fork
    if cut:
        assert (turn.message.reasoning, turn.spans) == (
            thought[: cut - 7],
            [("forced", cut, cut + 11)],
        )
        (path,) = algos.GRPO()([tree])
        assert path.counts == [[True] * cut + [False] * 11 + [True] * 5]
        assert turn.sampled_tokens == cut + 5


def test_t2po_closes_a_thought_with_the_models_own_marker():
    template = kit.CHATML + "{# [THINK] [/THINK] #}"
    growth, reply = algos.T2POGrowth(episodes=1), f"[THINK]{'x' * 40}[/THINK]said"
    (turn,) = grow(growth, reply, tasks=[{"turns": 1}], template=template).turns()
    assert turn.message.content == "done"
    assert 0 < len(turn.message.reasoning) < 40


@pytest.mark.parametrize("history", ["append", "rerender"])
def test_r3l_trains_a_retry_without_its_advice(history):
    def reply(prompt, _):
        if "Review" in prompt:
            return "Verdict: retry\nAction: 2\nAdvice: Say it."
        return "win" if "Say it." in prompt else "no"

    tree = grow(
        algos.R3LGrowth(attempts=1), reply, tasks=[{"turns": 3}], chat=Chat(history=history)
    )
    attempt, retry = tree.kept()
    decode = kit.tokenizer().decode
    assert (attempt.reward, retry.reward, retry.turns[0]) == (0, 1, attempt.turns[0])
    assert retry.turns[1].full_context() == attempt.turns[1].full_context()
    seen = decode(attempt.last.full_context())
    assert decode(retry.last.full_context()) == "win".join(seen.rsplit("no", 1))
    assert set(retry.last.logprobs) == {None} and summarize([tree]).figures()["mean_reward"] == 0

    assert tree.scored() == tree.kept() and summarize([tree]).figures()["forks"] == 1

    rows = [
        (
            path.advantages[-1][0],
            [any(c) for c in path.counts],
            decode(path.turns[-1].full_context()),
        )
        for path in algos.R3L()([tree])
    ]
    assert [(a, counted, "Say it." in seen, "Review" in seen) for a, counted, seen in rows] == [
        (-0.5, [False, True, True], False, False),
        (1, [False, True, True], False, False),
        (1, [False, True, True], True, False),
        (1, [True], False, True),
    ]


@pytest.mark.parametrize(
    ("text", "report"),
    [
        ('**Verdict**: "Retry"\n- Action: 2.\nAdvice: Look first. ', (1, "Look first.")),
        ("Verdict: done", (None, "")),
        ("Verdict: retry\nAction: 3\nAdvice: x", None),
        ("Verdict: retry\nAction: 0\nAdvice: x", None),
        ("Verdict: retry\nAction: 1\nAdvice:", None),
        ("I would retry.", None),
    ],
)
def test_r3l_reads_a_report(text, report):
    assert r3l.read_report(text, 2) == report


def test_r3l_counts_malformed_reports_and_imitates_only_a_right_confirmation():
    growth = algos.R3LGrowth(attempts=2)
    figures = summarize([grow(growth, "no")]).whole.growth_figures()
    assert (figures["dropped_by"], figures["forks_by"]) == ({"malformed report": 2}, {})
    for said, rows in (("win", 4), ("no", 2)):
        tree = grow(growth, lambda p, _, said=said: "Verdict: done" if "Review" in p else said)
        assert len(algos.R3L()([tree])) == rows


def test_rose_forks_where_candidates_differ_in_meaning():
    # `b` is as uncertain as `c`, but its rival means the same.
    tree = grow(algos.ROSEGrowth(restart=0), "abc", {"b": 0.5, "c": 0.5}, [{"turns": 1}])
    assert forks(tree) == {(0, 2): 7}
    assert len(grow(algos.ROSEGrowth(restart=1), "abc").roots) == 8

    class Plane:
        def embed(self, ids):
            return np.array([[2.0, 0], [3, 4], [0, 1]])

    top = [(i, math.log(p)) for i, p in enumerate([0.5, 0.3, 0.2])]
    score = rose.semantic_entropy(Position(Turn(action_ids=[0], top_logprobs=[top])), Plane())
    assert score == pytest.approx(-2 * (0.15 * 0.6 + 0.06 * 0.8) * 1.02965, abs=1e-5)


def test_fr3e_probes_a_success_at_its_most_uncertain_tokens():
    said = iter(["no", "no", "abc", "win"])
    growth = algos.FR3EGrowth(chains=2, points=2, width=3)
    chances = {"o": 0.5, "a": 0.9, "b": 0.6, "i": 0.4}
    tree = grow(growth, lambda *_: next(said, "xyz"), chances, concurrency=1)
    assert forks(tree) == {(0, 1): 3, (1, 1): 3}
    assert {e.turns[0].message.content for e in tree.scored() if e.forked} == {"abc", "ayz"}


def test_cure_forks_at_a_word_or_else_at_the_start_and_drops_equal_groups():
    tree = grow(algos.CUREGrowth(points=1), "xyhez", {"y": 0.5, "he": 0.8}, [{"turns": 1}])
    assert forks(tree) == {(0, 2): 12}  # `he` is the only token of two characters
    assert (len(tree.scored()), tree.kept()) == (16, [])
    tree = grow(algos.CUREGrowth(), either("win", "no"), tasks=[{"turns": 1}])
    assert (forks(tree), len(tree.kept())) == ({(0, 0): 12}, 16)


def test_deepsearch_descends_keeps_the_best_ending_and_jumps():
    # The reported episode; the root's two children; the first one's two; one more for it.
    said = iter(["a", "a", "b", "c", "no", "win", "d", "x", "e"])
    growth = algos.DeepSearchGrowth(width=2, leaves=3)
    tree = grow(growth, lambda *_: next(said), {"x": 0.5}, concurrency=1)
    kept = sorted(tree.kept(), key=lambda episode: episode.last.marks["order"])
    assert [[t.message.content for t in e.turns] for e in kept] == [
        ["b", "win"],
        ["b", "d"],
        ["c", "e"],  # of two failures, the likelier
    ]
    assert summarize([tree]).figures()["mean_reward"] == 0  # the plain episode's


@pytest.mark.parametrize("growth", [algos.DeepSearchGrowth(entropy_weight=1), algos.ROSEGrowth()])
def test_round_off_does_not_choose_between_equal_turns(growth, monkeypatch):
    def shape():
        tree = grow(growth, "abc", {"c": 0.6})
        return [(len(t.lineage()), t.rank, t.reused, t.dropped) for t in tree.turns()]

    exact, complete, calls = shape(), Speaker.complete, itertools.count()

    async def noisy(self, *args, **options):
        said, noise = await complete(self, *args, **options), 1 + math.sin(next(calls)) * 1e-6
        said.logprobs[:] = [logprob * noise for logprob in said.logprobs]
        said.top_logprobs[:] = [[(id, p * noise) for id, p in top] for top in said.top_logprobs]
        return said

    monkeypatch.setattr(Speaker, "complete", noisy)
    assert shape() == exact


def test_dynamic_sampling_replaces_equal_groups_up_to_its_limit():
    spare = [Task(id=n, turns=2 if n in (1, 4) else 1) for n in range(9)]
    tasks = [{"id": "x", "turns": 1}, {"id": "y", "turns": 2}, {"id": "z", "turns": 1}]

    def reply(prompt, rng):
        return rng.choice(["win", "no"]) if "More" in prompt else "no"

    for rounds, ids, kept in ((10, "xyz01234", "y14"), (2, "xyz01", "y1")):
        growth = algos.DynamicSampling(rounds=rounds, episodes=16)
        trees = grow(growth, reply, (), tasks, spare_tasks=lambda a, b: spare[a:b])
        assert "".join(tree.task.id for tree in trees) == ids
        assert "".join(tree.task.id for tree in trees if tree.kept()) == kept


def test_open_forks_only_where_the_other_chains_differ():
    # Only the third turn decides. Without the one loser, the others agree.
    said = iter(["a", "b", "lose", "c", *["d", "e", "win", "f"] * 3])
    growth = algos.OpenForks(chains=4)
    tree = grow(growth, lambda *_: next(said, "g"), tasks=[{"turns": 4}], concurrency=1)
    assert forks(tree) == {(2, 0): 3}
    assert [len(root.children[0].children) for root in tree.roots] == [1, 2, 2, 2]


def test_a_budget_starts_episodes_in_order_until_it_is_spent():
    # An episode is two turns of three tokens.
    for budget, episodes in ((1, 1), (18, 3), (19, 4), (10**6, 8)):
        tree = grow(algos.Flat(), "ab", tokens_per_task=budget)
        assert [root.rank for root in tree.roots] == [*range(episodes)]
        assert tree.meta.get("unplayed", 0) == 8 - episodes
        assert len(algos.GRPO()([tree])) == (episodes if episodes > 1 else 0)


def test_a_rule_that_needs_candidates_says_so():
    with pytest.raises(UsageError, match="top_logprobs"):
        algos.T2POGrowth().signal(Turn(action_ids=[1]))


def test_a_fork_inside_a_stop_string_still_stops_there():
    growth = algos.TreeRLGrowth(chains=1, points=1, width=1)
    # This sampler ignores stop strings, as a real one does that sees only `c` of `bc`.
    tree = grow(growth, "abcde", {"c": 0.1}, [{"turns": 1}], stop=["bc"])
    assert [root.message.content for root in tree.roots] == ["abcde", "abc"]

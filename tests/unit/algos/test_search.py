"""Search as growth, its credit, and its guides, with a sampler whose replies are known."""

import math
import random

import pytest

from forkgym import Message, Task, ToolCall
from forkgym.algos import parts as algos
from forkgym.algos.growth import draws, go_explore
from forkgym.core import Tree, Turn
from forkgym.harness.metrics.stats import summarize
from tests.unit.algos.test_growth import either, grow


def drawn(token, probability, said="", calls=()):
    message = Message("assistant", said, tool_calls=calls)
    return Turn(action_ids=[token], logprobs=[math.log(probability)], message=message)


def test_a_replys_chance_is_its_probability_and_not_how_often_it_was_drawn():
    replies = [drawn(1, 0.5, "a") for _ in range(63)] + [drawn(2, 0.5, "b")]
    assert draws.chances(replies) == pytest.approx({"a": 0.5, "b": 0.5})


def test_long_replies_that_never_repeat_are_merged_by_their_calls():
    calls = [(ToolCall("add", {"n": n}),) for n in (1, 1, 1, 2)]
    replies = [drawn(n, 1e-200, f"Thought {n}", each) for n, each in enumerate(calls)]
    assert [*draws.chances(replies).values()] == [0.75, 0.25]


def test_the_draws_are_all_shared_out_and_each_share_is_right_on_average():
    rng, weights = random.Random(0), [6, 2, 1, 0.6, 0.4]
    rounds = [[count for count, _ in draws.allotted(weights, 3, rng)] for _ in range(10_000)]
    assert {sum(counts) for counts in rounds} == {3}
    means = [sum(column) / len(rounds) for column in zip(*rounds, strict=True)]
    assert means == pytest.approx([0.3 * weight for weight in weights], rel=0.08)


def test_no_share_of_the_draws_is_rounded_two_ways():
    for share in (count / total for total in range(1, 65) for count in range(1, total + 1)):
        assert draws.rounded(share * (1 - 1e-6)) == draws.rounded(share * (1 + 1e-6))
        assert draws.rounded(share) == pytest.approx(share, rel=0.02)


def said(turns):
    return [turn.message.content for turn in turns]


def test_a_search_plays_no_reply_twice_and_only_its_plain_episode_is_reported():
    tree = grow(algos.SearchGrowth(), either("no", "maybe", "lose"))
    assert sorted(said(tree.roots)) == ["lose", "maybe", "no"]
    # `no` and `maybe` lead to one state, which is searched once.
    assert sum(bool(turn.children) for turn in tree.roots) == 2
    assert all(len({*said(turn.children)}) == len(turn.children) for turn in tree.turns())
    assert [episode.turns[0].rank for episode in tree.scored() if not episode.forked] == [0]


def test_a_search_ends_with_its_first_success():
    assert len(grow(algos.SearchGrowth(), "win").episodes()) == 1
    trees = grow(
        algos.SearchGrowth(), either(*["no"] * 30, "win"), tasks=[{"n": n} for n in range(8)]
    )
    assert all(any(episode.solved for episode in tree.scored()) for tree in trees)
    assert summarize(trees).figures()["success_rate"] < 0.5


def found(*endings):
    """A tree of one-turn episodes, each from its chance, its reward and any other fields."""
    tree = Tree(Task())
    for rank, (chance, reward, *more) in enumerate(endings):
        fields = {"terminated": True, "logprobs": [-1.0]} | dict(*more)
        said = {"message": Message("assistant"), "action_ids": [1]}
        tree.add(Turn(rank=rank, marks={"chance": chance}, reward=reward, **said, **fields))
    return tree


def credited(tree, **settings):
    paths = algos.Expectation(**settings)([tree])
    return [(path.turns[0].rank, path.weight, path.advantages[0][0]) for path in paths]


def test_the_expected_return_weighs_by_chance_and_leaves_errors_out():
    tree = found((0.1, 1), (0.3, 0), (0.6, 0, {"error": "down"}))
    assert credited(tree, objective="return") == [(0, 0.1, 0.75), (1, 0.3, -0.25)]


def test_the_logarithm_shares_a_whole_weight_among_the_best_however_rare_they_are():
    tree = found((0.9, 0.5), (0.003, 1), (0.001, 1), (0.0001, 1))
    assert credited(tree) == [(1, 0.75, 1), (2, 0.25, 1)]


@pytest.mark.parametrize(
    ("endings", "imitated"),
    [
        ([(0.5, 0), (0.5, 0.4)], [1]),
        ([(0.5, 0.4), (0.5, 0.4)], []),
        ([(0.5, -0.3), (0.5, 0)], []),
        ([(1, 1, {"logprobs": [-0.01]})], []),
    ],
    ids=["partly right", "all alike", "giving up early", "known already"],
)
def test_what_is_imitated_short_of_a_new_success(endings, imitated):
    assert [rank for rank, *_ in credited(found(*endings))] == imitated


def guide_saying(*replies):
    async def guide(request):
        return Message("assistant", replies[len(request.parent.lineage()) if request.parent else 0])

    return guide


def test_the_guide_is_imitated_only_where_the_policy_fails_and_enters_no_score():
    guide = guide_saying("win", "so")
    assert len(grow(algos.SearchGrowth(), "win", guide=guide).episodes()) == 1
    tree = grow(algos.SearchGrowth(), "no", guide=guide)
    (path,) = algos.Expectation()([tree])
    assert said(path.turns) == ["win", "so"] and all(map(all, path.counts))
    assert summarize([tree]).figures()["success_rate"] == 0


def test_a_model_that_reasons_takes_over_from_a_guide_that_does_not():
    tree = grow(algos.SearchGrowth(), "<think>Hm.</think>no", guide=guide_saying("win", "so"))
    (path,) = algos.Expectation()([tree])
    assert said(path.turns) == ["win", "no"]
    assert [any(counts) for counts in path.counts] == [False, True]


def test_a_guide_that_answers_at_once_is_not_imitated():
    tree = grow(algos.SearchGrowth(), "no", tasks=[{"turns": 1}], guide=guide_saying("win"))
    assert any(episode.solved for episode in tree.episodes())
    assert not algos.Expectation()([tree])


def test_jump_start_trains_the_mixed_group_after_the_guides_turns():
    def reply(prompt, rng):
        return rng.choice(["win", "no"]) if "key" in prompt else "no"

    tree = grow(algos.JumpStart(), reply, guide=guide_saying("key", "win"))
    paths = algos.GRPO()([tree])
    assert len(paths) == 8 and len({path.turns[0] for path in paths}) == 1
    assert all([any(counts) for counts in path.counts] == [False, True] for path in paths)
    assert all((path.advantages[1][0] > 0) == (said(path.turns)[1] == "win") for path in paths)
    assert summarize([tree]).figures()["success_rate"] == 0


def test_lte_trains_hinted_successes_without_the_hint_in_place_of_half_the_failures():
    tree = grow(algos.LTEGrowth(), lambda prompt, _: "win" if "- no" in prompt else "no")
    paths = algos.LTE()([tree])
    assert [path.demonstration for path in paths] == [False] * 4 + [True] * 4
    assert all(path.demonstration == (path.advantages[0][0] > 0) for path in paths)
    assert not any("wrong" in m.content for path in paths for m in path.turns[-1].conversation())
    assert summarize([tree]).figures()["success_rate"] == 0


def test_go_explore_prefers_rare_cells_and_takes_the_best_way_there():
    tree = Tree(Task())
    for rank, (key, reward) in enumerate([("rare", 0), ("common", 1), *[("common", 0)] * 6]):
        tree.add(Turn(rank=rank, next_state_key=key, reward=reward))
    rng = random.Random(0)
    ranks = [go_explore.cell_to_return_to([tree], rng).rank for _ in range(3000)]
    assert set(ranks) == {0, 1} and ranks.count(0) / 3000 == pytest.approx(2 / 3, abs=0.03)


def test_go_explore_plays_a_group_from_a_stored_state():
    earlier = grow(algos.Flat(episodes=1), "win")
    start, returned, *_ = grow(algos.GoExplore(), "no", tasks=[{}, {}], stored=lambda _: [earlier])[
        ::2
    ]
    assert [said(episode.turns) for episode in returned.scored()] == [["win", "no"]] * 4
    assert summarize([start, returned]).figures()["success_rate"] == 0


def test_dots_learns_from_words_which_new_tasks_have_mixed_outcomes():
    dots, wins = algos.DOTS(), {"easy": 4, "middling": 2, "hard": 0}
    tasks = [Task(kind=kind, n=n) for n in range(300) for kind in wins]

    def played(task):
        rewards = [float(rank < wins[task["kind"]]) for rank in range(4)]
        said = {"message": Message("assistant"), "terminated": True}
        return Tree(task, [Turn(reward=reward, **said) for reward in rewards])

    dots.observe([played(task) for task in tasks[:150]])
    resumed = algos.DOTS()
    resumed.load_state_dict(dots.state_dict())
    chosen = dots(tasks[150:], 30, seed=0)
    assert sum(task["kind"] == "middling" for task in chosen) >= 22
    assert resumed(tasks[150:], 30, seed=0) == chosen

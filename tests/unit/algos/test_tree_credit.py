"""Worked examples for the credit rules that have no vectors."""

import collections
import itertools
import math

import pytest

from forkgym import Message, Task, ToolCall, UsageError
from forkgym.agents.rendering.renderer import Renderer
from forkgym.agents.rendering.spans import call_spans
from forkgym.agents.settings import Chat
from forkgym.algos import parts as algos
from forkgym.core import Tree, Turn
from forkgym.envs import Skills
from tests.support import kit


def T(reward=0.0, *children, **fields):
    return reward, children, fields


def tree_of(*roots, **meta):
    """Leaves end their episodes. Turns have one token, unless they say otherwise."""
    tree = Tree(Task(id="t"), meta=meta)

    def add(parent, specs):
        for rank, (reward, children, fields) in enumerate(specs):
            usual = {"action_ids": [1], "message": Message("assistant"), "terminated": not children}
            add(tree.add(Turn(parent=parent, rank=rank, reward=reward, **usual | fields)), children)

    add(None, roots)
    return tree


def given(credit, tree):
    """Each path's advantages, token by token; None where a token does not count."""
    return [
        pytest.approx(
            [
                a if count else None
                for row, counts in zip(path.advantages, path.counts, strict=True)
                for a, count in zip(row, counts, strict=True)
            ],
            abs=1e-4,
        )
        for path in credit([tree])
    ]


def test_progress():
    # Values: the root 1/2, the first turn 2/3.
    tree = tree_of(T(0, T(1), T(1), T(0)), T(0))
    wins, loss = [1 / 2 + 1 / 6, 1 / 2 + 1 / 3], [-1 / 2 + 1 / 6, -1 / 2 - 2 / 3]
    assert given(algos.Progress(), tree) == [wins, wins, loss, [-1]]
    assert given(algos.Progress(outcome_weight=0), tree)[0] == [1 / 6, 1 / 3]


@pytest.mark.parametrize(
    ("rule", "worths"), [("max", [1.0, 0.4, 1.0]), ("mean", [0.37, 0.335, 1.0])]
)
def test_murphy(rule, worths):
    # Attempts score .2 then 1 or .2; .4 then .4 or .2; and 1. Mean: (.2 + .9 * .6) / 2, and so on.
    tree = tree_of(T(0.2, T(0.8), T(0)), T(0.4, T(0), T(-0.2)), T(1))
    mean = sum(worths) / 3
    spread = math.sqrt(sum((w - mean) ** 2 for w in worths) / 2)
    first = [[(w - mean) / spread] for w in worths]
    assert given(algos.MURPHY(rule=rule), tree) == first + [[0.7071], [-0.7071]] * 2


def test_murphy_prunes_before_it_propagates_and_later_turns_follow_their_attempt():
    tree = tree_of(T(0, T(1, dropped="pruned"), T(0.1)), T(0, T(0, T(0.5)), T(0)), depth=2)
    assert given(algos.MURPHY(), tree) == [[-0.7071], [0.7071], [0], [0.7071] * 2, [-0.7071]]


def test_fr3e_and_cure_leave_the_prefix_out():
    tree = tree_of(*(T(reward, action_ids=[1, 2, 3]) for reward in (1, 0, 1, 1, 1, 1, 0)))
    for turn, reused in zip(tree.roots[1:], (1, 1, 2, 2, 2, 2), strict=True):
        turn.reuses, turn.reused = tree.roots[0], reused
    factor = math.exp(-(0.75 - 0.5))
    later = [[None, None, factor * gap] for gap in (0.25, 0.25, 0.25, -0.75)]
    assert given(algos.FR3E(), tree) == [[None, -0.5, -0.5], [None, 0.5, 0.5], *later]
    cure = given(algos.GRPO(divide_by_std=False, train_inherited=False), tree)
    assert cure[:3] == [[2 / 7] * 3, [None, -5 / 7, -5 / 7], [None, 2 / 7, 2 / 7]]


@pytest.mark.parametrize(
    ("outcomes", "total"), [((0, 1, 0), 2 / 3), ((1, 1, 0), 4 / 3), ((0, 0), -4 / 3)]
)
def test_deepsearch(outcomes, total):
    # Each leaf brings 2/3 to its parent. A success replaces failures; later failures do nothing.
    tree = tree_of(T(0, *(T(outcome) for outcome in outcomes)))
    leaves = [2 * outcome - 1 for outcome in outcomes]
    mean = sum(leaves) / len(leaves)
    assert given(algos.DeepSearch(), tree) == [[math.tanh(total) - mean, y - mean] for y in leaves]


def test_tempo_credits_no_token_for_a_split_by_an_observation():
    def episode(seen, token, reward):
        return T(0, T(reward, context_ids=[seen], action_ids=[token]))

    tree = tree_of(episode(7, 1, 1), episode(7, 2, 0), episode(8, 1, 0), episode(8, 1, 0))
    wanted = [[0.75, 1.25], [-0.25, -0.75], [-0.25, -0.25], [-0.25, -0.25]]
    assert given(algos.TEMPO(divide_by_std=False), tree) == wanted


# A captured call has no observation where the agent's next one goes to a sub-agent.
answered = pytest.mark.parametrize(
    "answer", [{"observation": (Message("tool", "text"),)}, {"kind": "captured"}]
)


@answered
def test_spaders_cost_of_calls_starts_late_and_rises(answer):
    calls = Message("assistant", tool_calls=(ToolCall("search", {}),) * 2)
    tree = tree_of(T(0, message=calls, **answer))
    tree.task["answers"] = ["a", "b", "c", "d"]
    credit, costs = algos.SPADER(free_steps=1, ramp_steps=2), []
    for _ in range(5):
        costs += credit.discoveries(tree)[0]
        credit([tree])
    assert costs == pytest.approx([0, 0, -0.0025, -0.005, -0.005])


def test_passk_refuses_graded_rewards_and_skips_a_group_that_errors_made_too_small():
    with pytest.raises(UsageError, match=r"0\.5.*credit\.outcome=success"):
        algos.PassAtK(k=1)([tree_of(T(0.5), T(1))])
    assert algos.PassAtK(k=3)([tree_of(T(0), T(1), T(0, error="down"))]) == []


def test_equal_rewards_give_exactly_no_advantage():
    tree = tree_of(*[T(0, T(0.1, state_key="s"), T(0.1, state_key="s", blind=True))] * 3)
    for name in "Graph Progress TEMPO ROSE TreeRL SPADER SeeUPO ReinforcePlusPlus MURPHY".split():
        paths = getattr(algos, name)()([tree])
        assert paths and not any(any(row) for path in paths for row in path.advantages), name


@answered
def test_skillgate(answer):
    tools = [{"function": {"name": "read_skill"}}]

    def read(name, *rest):
        return T(
            0,
            *rest,
            action_ids=[1] * 5,
            message=Message("assistant", tool_calls=(ToolCall("read_skill", {"name": name}),)),
            spans=[("call:0", 1, 5), ("argument:0:name", 2, 4)],
            tools=tools,
            **answer,
        )

    tree = tree_of(read("right", T(1)), read("right", read("right", T(0))))
    tree.task["skill"] = "right"
    # 17 tokens, 5 of them outside the 3 reads, whose utilities are 1, 0 and 0.
    task, good, bad = 0.7071 * 17 / 5, 0.2 * 17 / (3 * 2) * 2 / 3, 0.2 * 17 / (3 * 2) * -1 / 3
    assert given(algos.SkillGate(), tree) == [
        [task, 0, good, good, 0, task],
        [-task, 0, bad, bad, 0] * 2 + [-task],
    ]
    tree.roots[0].children[0].reward = 0
    assert algos.SkillGate()([tree]) == []


@pytest.mark.parametrize(
    ("syntax", "reply"),
    [
        ("python", '<think>team(name="no")</think>Sé\nread_skill(name="é")\nteam("name")'),
        ("python", '[read_skill(name="é"), team(name="name")]'),
        (
            "hermes",
            '<tool_call>{"name": "read_skill", "arguments": {"name": "é"}}</tool_call>\n'
            '<tool_call>{"name": "team", "arguments": {"name": "name"}}</tool_call>',
        ),
    ],
)
def test_spans_label_the_tokens_of_calls_and_arguments(syntax, reply):
    renderer = Renderer(kit.tokenizer(), Chat(syntax=syntax))
    tools = Skills().reset(seed=0)[1]["tools"]
    ids = [*renderer.tokenizer.encode(reply), renderer.template.ends.answer]
    turn = Turn(action_ids=ids, message=renderer.read([], ids, tools))
    spans = {label: (a, b) for label, a, b in call_spans(renderer, turn, tools)}
    said = {label: renderer.decode(ids[a:b]) for label, (a, b) in spans.items()}
    assert (said["argument:0:name"], said["argument:1:name"]) == ("é", "name")
    assert (
        "read_skill" in said["call:0"]
        and "team" not in said["call:0"]
        and "S" not in said["call:0"]
    )
    assert "team" in said["call:1"] and len(ids) - spans["argument:1:name"][1] < 18


def test_an_argument_is_not_looked_for_inside_the_closing_tag():
    renderer = Renderer(kit.tokenizer(), Chat(syntax="hermes"))
    tools = Skills().reset(seed=0)[1]["tools"]
    reply = '<tool_call>{"name": "read_skill", "arguments": {"name": "a"}}</tool_call>'
    ids = [*renderer.tokenizer.encode(reply), renderer.template.ends.answer]
    turn = Turn(action_ids=ids, message=renderer.read([], ids, tools))
    spans = {label: (a, b) for label, a, b in call_spans(renderer, turn, tools)}
    start, end = spans["argument:0:name"]
    assert renderer.decode(ids[start - 1 : end + 1]) == '"a"'


def test_only_the_right_skill_tells_the_code():
    env = Skills()
    _, info = env.reset(seed=0)
    task = env.task
    for name, code in task["codes"].items():
        assert env.step(f'read_skill("{name}")')[:2] == (f"After the answer, say {code}.", 0)
        assert task["answer"].endswith(code) == (name == task["skill"])
    assert env.step('read_skill("x")')[4]["state_key"] != info["state_key"]
    assert env.step(task["answer"].split()[0])[1:3] == (0, True)


def S(key, reward=0.0, *children, **fields):
    return T(reward, *children, state_key=key, **fields)


def test_graph_is_rloo_where_no_states_merge():
    tree = tree_of(S("s", 0, S("a", 0, S("b", 1))), S("s", 0, S("c", 0.5)), S("s", 0))
    assert [p.advantages for p in algos.RLOO()([tree])] == [[[0.75]] * 3, [[0.0]] * 2, [[-0.75]]]
    assert given(algos.Graph(), tree) == [[0.75] * 3, [0] * 2, [-0.75]]


def test_graph_credits_the_turn_that_decided():
    # All meet in one state, of value 1/3. The prior is the other episodes' mean return.
    tree = tree_of(*(S("s", 0, S("met", reward)) for reward in (1, 0, 0)))
    assert given(algos.Graph(), tree) == [[0, 1], [0, -0.5], [0, -0.5]]
    # With a fourth that fails elsewhere, the winner's two rivals at 0 lean on 0, and a loser's two,
    # at 1/2, on 1/3.
    tree = tree_of(*(S("s", 0, S("met", reward)) for reward in (1, 0, 0)), S("s", 0))
    assert given(algos.Graph(), tree)[:2] == [[1 / 9, 1], [1 / 9, -(1 + 3 / 3) / 5]]


@pytest.mark.parametrize("episodes", [2, 3])
def test_graph_is_unbiased_over_every_possible_group(episodes):
    """Three fair binary choices. The first changes nothing, and the last two must both be 1."""

    def episode(a, b, c):
        last = S(f"after {b}", b * c, action_ids=[c])
        return S("start", 0, S("met", 0, last, action_ids=[b]), action_ids=[a])

    gradient = collections.Counter()
    for group in itertools.product(itertools.product((0, 1), repeat=3), repeat=episodes):
        for path in algos.Graph()([tree_of(*itertools.starmap(episode, group))]):
            for turn, (advantage,) in zip(path.turns, path.advantages, strict=True):
                push = advantage * (turn.action_ids[0] - 0.5)
                gradient[turn.state_key] += push / episodes / 8**episodes
    assert gradient == pytest.approx({"start": 0, "met": 1 / 8, "after 0": 0, "after 1": 1 / 8})


def test_graph_does_not_merge_where_tokens_ran_out():
    tree = tree_of(S("s", 0, S("met", 1)), S("s", 0, S("met", 0, reason="context")))
    assert given(algos.Graph(), tree) == [[1, 1], [-1, -1]]


def test_graph_trains_a_prefix_that_only_forks_are_left_of():
    tree = tree_of(S("s", 0, S("a", 0, error="down"), S("a", 1), S("a", 1)), S("s", 0))
    assert [row[0] for row in (p.advantages[0] for p in algos.Graph()([tree]))] == [1, 1, -1]
    assert all(path.counts[0][0] for path in algos.Graph()([tree]))


def test_tree_grpo_adds_nothing_for_a_chain_that_never_forked():
    assert given(algos.TreeGRPO(), tree_of(T(-5), T(-5))) == [[0], [0]]


def test_graph_solves_a_cycle_and_leaves_a_turn_out_of_its_own_baseline():
    def tree(reward):
        return tree_of(S("s", reward), S("s", 0, S("s", 1)))

    # V = (r + V / 2 + 1) / 3. Without the first episode, V = (V / 2 + 1) / 2 = 2 / 3.
    credit = algos.Graph(by_turn=False, gamma=0.5, prior_weight=0)
    assert given(credit, tree(0)) == [[-2 / 3], [0.2, 1]]
    assert given(credit, tree(4)) == [[4 - 2 / 3], [1 - 4, 1 - 4]]
    assert given(algos.Graph(by_turn=False), tree_of(S("s", 0, S("s", 0, S("s", 1))))) == [[1] * 3]


def test_graph_weighs_blind_forks_by_their_share():
    tree = tree_of(S("s", 0, S("a", 1), S("a", 0, blind=True)), S("s", 0))
    assert [path.weight for path in algos.Graph()([tree])] == [0.5, 0.5, 1]
    assert given(algos.Graph(prior_weight=0), tree) == [[0.5, 1], [0.5, -1], [-0.5]]


def test_retrying_the_failures_of_a_fair_coin_does_not_raise_its_value():
    leaves = credited = forked = 0
    for first, *retries in itertools.product((0, 1), repeat=4):
        flips = [first] if first else [first, *retries]
        tree = tree_of(S("s", 0, *(S("coin", flip) for flip in flips)), S("s", 0))
        own, *forks, _ = algos.Graph(prior_weight=0)([tree])
        leaves += sum(flips) / len(flips) / 16
        credited += own.advantages[0][0] / 16
        forked += sum(path.advantages[1][0] for path in forks)
        assert not any(path.counts[0][0] for path in forks)
    assert (leaves, credited, forked) == pytest.approx((0.6875, 0.5, 0))


def test_r3l_goes_by_the_environments_success():
    tree = tree_of(T(2, success=True), T(1, success=False))
    assert given(algos.R3L(), tree) == [[1], [-0.5]]

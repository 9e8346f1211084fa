"""The bonuses, against numbers worked out by hand."""

import json
import math

import pytest

from forkgym import Message, Task, ToolCall
from forkgym.algos import parts as algos
from forkgym.core import Turn
from forkgym.core.tree import GUIDED, REPLAYED
from tests.support import kit

WIN, LOSE = {"reward": 1, "logprobs": [-1.0, -1.0]}, {"reward": 0}
CRASH = {"truncated": True, "reason": "crash"}


def go(place, *, fails=False, start="", tool="go", **fields):
    """A turn with one call, whose result and next state are both `place`."""
    return {
        "message": Message("assistant", tool_calls=(ToolCall(tool, {"to": place}),)),
        "observation": (Message("tool", place, is_error=fails),),
        "state_key": start,
        "next_state_key": place,
    } | fields


def by_turn(bonus, tree):
    paid = bonus.pay([tree], 0)
    return [[paid.get(turn, 0) for turn in episode.turns] for episode in tree.episodes()]


def totals(bonus, *episodes):
    return [sum(own) for own in by_turn(bonus, kit.flat_tree(*episodes))]


def test_frugal_pays_the_successes_with_the_fewest_calls_and_never_a_failure():
    short, long = [go("a"), WIN], [go("a"), go("b", fails=True), WIN]
    assert totals(algos.Frugal(), short, long, short, [LOSE]) == [0.1, 0, 0.1, 0]
    assert totals(algos.Frugal(), short, short, [LOSE], [go("a"), go("b"), LOSE]) == [0] * 4


def test_a_count_includes_its_group_and_belongs_to_its_task():
    count, group = algos.Count(), ([go("a"), go("b"), LOSE], *[[go("a"), LOSE]] * 3)
    assert totals(count, *group) == pytest.approx([0.025 + 0.05, 0.025, 0.025, 0.025])
    assert totals(count, *group)[0] == pytest.approx(0.05 / 8**0.5 + 0.05 / 2**0.5)
    other = kit.flat_tree([go("a"), LOSE])
    other.task = Task(id="other")
    assert by_turn(count, other) == [[0.05, 0]]


def test_an_e_value_stays_high_while_its_sequel_is_new():
    def bonus(e):
        return 0.05 / math.sqrt(math.log(e) / math.log(0.9))

    values, episode = algos.EValues(), [go("a"), go("b", start="a"), LOSE]
    # E is 0.9 + 0.1 * 0.9 * 1 and 0.9; then 0.9 * 0.99 + 0.1 * 0.9 * 0.9 and 0.81.
    for first, second in ((0.99, 0.9), (0.972, 0.81)):
        (paid,) = by_turn(values, kit.flat_tree(episode))
        assert paid == pytest.approx([bonus(first), bonus(second), 0])
    assert totals(algos.EValues(gamma=0), *[episode] * 4) == pytest.approx([0.05] * 4)


def test_an_e_value_survives_any_number_of_visits():
    values = algos.EValues(rate=0.99)
    for _ in range(200):
        (paid,) = totals(values, [go("a"), LOSE])
    assert 0 < paid < 0.005


def test_rnd_loses_interest_in_what_it_has_seen_whatever_the_ids():
    rnd = algos.RND()
    assert totals(rnd, *[[go("order a17 is late"), LOSE]] * 2) == pytest.approx([0.05] * 2)
    # Two visits leave 0.81 of the gap, and so 0.81 ** 2 of the error e. The errors so far are
    # then e, e and that.
    error = 0.81**2
    again = totals(rnd, [go("Order b93 is late"), LOSE])
    assert again == pytest.approx([0.05 * error / math.sqrt((2 + error**2) / 3)], rel=1e-5)
    for _ in range(30):
        totals(rnd, [go("order 1 is late"), LOSE])
    old, new = totals(rnd, [go("order 2 is late"), LOSE], [go("a locked door"), LOSE])
    assert new > 100 * old > 0
    assert totals(algos.RND(), [go(""), LOSE]) == [0]


def test_diver_pays_for_calls_that_differ():
    usual, longer = [go("a b c"), WIN], [go("a b c d"), WIN]
    # "go to a b c" is all in "go to a b c d", and pays only for its brevity.
    one_way = math.exp(1 - 6 / 5)
    back = (5 / 6) ** 0.02 * (4 / 5) ** 0.1 * (3 / 4) ** 0.15 * (2 / 3) ** 0.25 * (1 / 2) ** 0.38
    apart = 0.1 * (1 - (one_way + back) / 2)
    assert totals(algos.DIVER(), usual, usual, longer) == pytest.approx([apart / 2] * 2 + [apart])
    assert totals(algos.DIVER(), usual, longer, [LOSE]) == [0, 0, 0]
    paid = totals(algos.DIVER(gate="successes"), usual, longer, [go("z"), LOSE])
    assert paid == pytest.approx([apart, apart, 0])
    assert totals(algos.DIVER(), [go("a"), WIN], [go("x", fails=True), go("a"), WIN]) == [0, 0]
    assert totals(algos.DIVER(max_chars=16), usual, longer) == [0, 0]


def test_cde_pays_for_chosen_tokens_and_at_most_half_of_the_reward():
    forced = go("a", logprobs=[-50.0, -4.0], spans=[("forced", 0, 1)])
    failed = go("b", fails=True, logprobs=[-50.0, -50.0])
    wild = {"logprobs": [-9.0, None]}
    group = [forced, failed, WIN], [wild | {"reward": 1}], [wild | {"reward": -1}], [wild]
    assert totals(algos.CDE(gate="always"), *group) == pytest.approx([0.2, 0.5, 0, 0])


NOVELTY = [algos.Count, algos.EValues, algos.RND]


@pytest.mark.parametrize("kind", [*NOVELTY, algos.Frugal, algos.DIVER, algos.CDE])
def test_nothing_pays_for_giving_up_a_failed_call_a_crash_or_an_error(kind):
    quits = go("bye", logprobs=[-9.0, -9.0])
    bad = [quits], [go("x", fails=True), quits], [go("y"), CRASH], [go("z"), {"error": "down"}]
    bonus = kind(gate="successes" if kind in (algos.Frugal, algos.DIVER) else "always")
    paid = totals(bonus, [go("a"), WIN], [go("b"), go("c"), WIN], *bad)
    assert paid[0] > 0 and paid[2:] == [0] * 4


@pytest.mark.parametrize("kind", NOVELTY)
def test_loops_failed_calls_and_a_guide_add_nothing(kind):
    (plain,) = totals(kind(), [go("a"), LOSE])
    padded = [go("a"), go("a", start="a"), go("x", fails=True), go("g", marks={GUIDED: "guide"})]
    assert totals(kind(), [*padded, LOSE]) == [plain]


def test_a_long_walk_earns_at_most_the_cap_and_its_group_keeps_its_order():
    walk = [*(go(f"room {number}") for number in range(30)), LOSE]
    paid = totals(algos.Count(), walk, [go("a"), go("b"), go("c"), WIN])
    assert paid == pytest.approx([0.25, 0.025])


@pytest.mark.parametrize(
    ("gate", "paid"),
    [
        ("always", "111111"),
        ("successes", "101100"),
        ("all_fail", "000011"),
        ("all_succeed", "001100"),
    ],
)
def test_a_gate_chooses_who_is_paid(gate, paid):
    ends = (WIN, LOSE), (WIN, WIN), (LOSE, LOSE)
    groups = [totals(algos.Count(gate=gate), [go("a"), a], [go("b"), b]) for a, b in ends]
    assert [each for group in groups for each in group] == [0.05 * int(bit) for bit in paid]


def test_a_shared_turn_counts_once_and_an_unpaid_fork_inherits_nothing():
    tree = kit.flat_tree([go("a"), WIN])
    tree.add(Turn(parent=tree.roots[0], rank=1, message=Message("assistant"), terminated=True))
    assert by_turn(algos.Count(), tree) == [[0.05, 0], [0.05, 0]]
    assert by_turn(algos.Count(gate="successes"), tree) == [[0, 0.05], [0, 0]]


@pytest.mark.parametrize(
    ("settings", "shares"),
    [
        ({"fade": "linear"}, [1, 0.75, 0.5, 0.25]),
        ({"fade": "linear", "steps": 2}, [1, 0.5, 0, 0]),
        ({"steps": 3}, [1, 1, 1, 0]),
    ],
)
def test_a_bonus_fades(settings, shares):
    frugal = algos.Frugal(**settings)
    for step, share in enumerate(shares, 1):
        frugal.begin_step(step, 4)
        assert totals(frugal, [WIN], [go("a"), WIN]) == pytest.approx([0.1 * share, 0])
        assert frugal.adapt({}) == pytest.approx({"frugal_bonus": 0.05 * share})


@pytest.mark.parametrize("kind", NOVELTY)
def test_a_replayed_tree_is_paid_but_is_no_new_visit(kind):
    bonus, tree = kind(), kit.flat_tree([go("a"), LOSE])
    bonus.pay([tree], 0)
    state = bonus.state_dict()
    tree.meta[REPLAYED] = True
    assert bonus.pay([tree], 0) and bonus.state_dict() == state


@pytest.mark.parametrize("kind", [algos.Count, algos.EValues])
def test_a_table_forgets_the_longest_unvisited_also_after_a_resume(kind):
    first, resumed = kind(capacity=2), kind(capacity=2)
    for place in "aba":
        totals(first, [go(place), LOSE])
    resumed.load_state_dict(json.loads(json.dumps(first.state_dict(), sort_keys=True)))
    paid = [totals(resumed, [go(place), LOSE])[0] for place in "cab"]
    assert paid == pytest.approx([0.05, 0.05 / 3**0.5, 0.05])
    assert len(resumed.state_dict()["keys"]) == 2

"""How `--gpus` divides cards, for models of real sizes."""

import itertools
from dataclasses import replace

import pytest

from forkgym import UsageError
from forkgym.harness.launch.division import GIB, Hardware, Needs, Wishes, divide
from forkgym.harness.launch.job import Failure
from forkgym.harness.launch.run import should_restart


def cards(count, gibibytes=80, nodes=1):
    return Hardware(nodes=nodes, cards_per_node=count, total=gibibytes * GIB, free=gibibytes * GIB)


def model(billions, *, full=False, context=32768, token_bytes=147456, heads=32):
    """By default with the attention of Qwen3-8B."""
    count = int(billions * 1e9)
    return Needs(
        served_weights=2 * count,
        learner_state=18 * count if full else 2 * count + 16 * count // 200,
        update_state=12 * count if full else 12 * count // 200,
        token_bytes=token_bytes,
        max_context=context,
        attention_heads=heads,
    )


AHEAD = Wishes(is_asynchronous=True)


def test_a_synchronous_run_shares_every_card():
    division = divide(cards(8), model(8), Wishes())
    assert division.sleep and division.parallel == "ddp"
    assert division.learners == tuple(range(8))
    assert division.servers == tuple((card,) for card in range(8))
    # 80 GiB, less the learner's 15.05 and a margin of 8.
    assert division.server_share == 0.71
    assert division.cached_tokens == int((0.71 * 80 * GIB - 3 * GIB - 16e9) / 147456)


def test_the_gradient_and_the_moments_leave_a_shared_card_to_the_server():
    division = divide(cards(1), model(3, full=True), Wishes())
    assert (division.learner_bytes, division.resting_bytes) == (54e9, 18e9)
    assert division.server_share == 0.69


def test_what_fsdp_gathers_needs_room_in_an_update_and_beside_a_server():
    needs = replace(model(8, full=True), gathered_state=18 * GIB)
    assert divide(cards(8), needs, Wishes()).resting_bytes == 6e9 + 9 * GIB
    with pytest.raises(UsageError, match=r"does not fit.* 81 GiB"):
        divide(cards(3), needs, Wishes())


def test_without_max_context_the_models_own_limit_must_fit_into_a_server():
    needs = replace(model(3, context=None), model_context=131072)
    assert divide(cards(2, 24), needs, Wishes()).servers == ((0, 1),)
    with pytest.raises(UsageError, match=r"limit of 131072.*Set max_context"):
        divide(cards(1, 24), needs, Wishes())
    assert divide(cards(1, 24), replace(needs, max_context=8192), Wishes()).servers


def test_an_asynchronous_run_gives_each_side_half():
    division = divide(cards(8), model(8), AHEAD)
    assert (division.learners, division.servers) == ((0, 1, 2, 3), ((4,), (5,), (6,), (7,)))
    assert not division.sleep and division.server_share == 0.85


def test_full_weights_are_sharded_only_where_they_would_crowd_a_card():
    assert divide(cards(8), model(1.7, full=True), Wishes()).parallel == "ddp"
    division = divide(cards(8), model(8, full=True), Wishes())
    assert (division.parallel, division.learner_bytes) == ("fsdp", 18e9)


def test_learners_get_more_than_half_if_they_need_it():
    division = divide(cards(8), model(18, full=True), AHEAD)
    assert (len(division.learners), division.servers) == (5, ((5,), (6,), (7,)))


def test_a_large_model_is_served_on_a_number_of_cards_that_divides_its_heads():
    assert divide(cards(8), model(70), Wishes(learns=False)).servers == ((0, 1, 2, 3), (4, 5, 6, 7))
    with pytest.raises(UsageError, match=r"A server needs about 141 GiB.* 136 GiB on 2 "):
        divide(cards(8), model(70, heads=14), Wishes(learns=False))


def test_several_nodes_keep_learners_together_and_a_server_within_one():
    division = divide(cards(6, nodes=3), model(8), Wishes(is_asynchronous=True, cards_per_server=4))
    assert division.servers == ((8, 9, 10, 11), (14, 15, 16, 17))
    assert division.learners == (*range(8), 12, 13)


def test_what_the_user_has_set_is_kept():
    wishes = Wishes(parallel="fsdp", servers=2, sleep=False, server_share=0.6)
    division = divide(cards(8), model(8), wishes)
    assert (division.parallel, division.server_share, division.sleep) == ("fsdp", 0.6, False)
    assert (len(division.learners), len(division.servers)) == (6, 2)
    named = divide(cards(4), model(8), Wishes(server_cards=((0, 2),)))
    assert (named.servers, named.learners, named.sleep) == (((0, 2),), (1, 3), False)
    assert divide(cards(3), model(8), Wishes(serves=False)).learners == (0, 1, 2)


@pytest.mark.parametrize(
    ("hardware", "needs", "wishes", "message"),
    [
        (cards(1), model(1), AHEAD, "Too few GPUs.*unset staleness"),
        (cards(2), model(1), Wishes(servers=3), "Too few GPUs.*servers need 3"),
        (cards(2), model(1), Wishes(cards_per_server=4), "Too few GPUs.*servers need 4"),
        (cards(1), model(8, full=True), Wishes(), "does not fit.* 153 GiB"),
        (cards(8, 24), model(8, full=True), AHEAD, "does not fit.*one of 4"),
        (cards(8), model(8, full=True), Wishes(parallel="ddp"), "Unset compute.parallel"),
        (cards(1, 24), model(8, context=4096), Wishes(), "beside the learners.*--backend local"),
        (cards(1), model(8), Wishes(server_share=0.9), "asks for 72 GiB"),
        (cards(4), model(1), Wishes(server_cards=((1,), (2, 3))), "same number of cards"),
    ],
)
def test_what_cannot_work_is_refused_with_the_reason(hardware, needs, wishes, message):
    with pytest.raises(UsageError, match=message):
        divide(hardware, needs, wishes)


def test_no_card_is_idle_or_overfull_or_shared_without_sleep():
    sizes = itertools.product(range(1, 9), (24, 80), (1, 2), (0.6, 8, 32), (False, True))
    divided = 0
    for (count, memory, nodes, billions, full), wishes in itertools.product(
        sizes, (Wishes(), AHEAD)
    ):
        hardware = cards(count, memory, nodes)
        try:
            division = divide(hardware, model(billions, full=full, context=8192), wishes)
        except UsageError:
            assert billions > 1 or count * nodes == 1
            continue
        divided += 1
        serving = [card for group in division.servers for card in group]
        assert len(serving) == len(set(serving))
        assert {*serving, *division.learners} == set(hardware.cards)
        assert all(group[0] // count == group[-1] // count for group in division.servers)
        assert division.sleep or not {*serving} & {*division.learners}
        beside = division.resting_bytes if division.sleep else 0
        assert division.server_share * hardware.total + beside < hardware.free
    assert divided > 200


def test_only_a_loss_or_a_crash_after_progress_is_restarted():
    def restarts(kind, earlier, has_advanced):
        return should_restart(Failure(kind, "", 0), earlier, has_advanced)

    assert restarts("lost", 2, False) and not restarts("lost", 3, False)
    assert restarts("crashed", 0, True) and not restarts("crashed", 0, False)
    assert not any(restarts(kind, 0, True) for kind in ("usage", "stopped", "interrupted"))

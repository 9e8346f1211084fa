import itertools
import random
import threading
import types

import gymnasium
import pytest

import forkgym
from forkgym import EnvError, UsageError
from tests.support.envs import Counter


class Replayed(Counter):
    fork_mode = "replay"

    def setup(self):
        self.lock = threading.Lock()  # cannot be copied


def started(cls, *replies, wrap=lambda env: env):
    env = wrap(cls())
    env.reset(seed=0, options={"task": {}})
    for reply in replies:
        env.step(reply)
    return env


both_modes = pytest.mark.parametrize("cls", [Counter, Replayed])


@both_modes
def test_a_fork_goes_on_as_the_original_would_and_shares_nothing(cls):
    env = started(cls, "add(amount=1)", "roll()")
    copy = forkgym.fork(env)
    assert copy.step("roll()") == env.step("roll()")
    assert copy.step("add(amount=10)")[0] == "11"
    assert env.step("add(amount=2)")[0] == "3"


@both_modes
def test_a_seed_redraws_only_the_future_and_a_fork_of_it_keeps_that(cls):
    env = started(cls, "add(amount=1)", "roll()")
    one, same, other = (forkgym.fork(env, seed) for seed in (1, 1, 2))
    rolls = [each.step("roll()")[0].split() for each in (one, same, other)]
    assert rolls[0] == rolls[1] and not set(rolls[0]) & set(rolls[2])
    assert forkgym.fork(one).step("roll()\nadd(amount=0)") == same.step("roll()\nadd(amount=0)")


@both_modes
def test_wrappers_are_forked_with_their_state(cls):
    env = started(cls, "roll()", wrap=lambda env: gymnasium.wrappers.TimeLimit(env, 3))
    copy = forkgym.fork(env)
    assert [copy.step("roll()")[3] for _ in range(2)] == [False, True]
    assert not env.step("roll()")[3]


def test_a_replay_that_diverges_is_an_error_and_recorded_replies_are_not_asked_again():
    outside = itertools.count()

    class Leaky(Replayed):
        def roll(self) -> str:
            return str(next(outside))

        def echo(self, text: str) -> str:
            return str(self.recorded(next, outside))

    with pytest.raises(EnvError, match="diverged"):
        forkgym.fork(started(Leaky, "roll()"))
    env = started(Leaky, 'echo("")')
    before = next(outside)
    forkgym.fork(env)
    assert next(outside) == before + 1


def test_what_cannot_be_copied_is_named():
    class Locked(Replayed):
        fork_mode = "copy"

    with pytest.raises(UsageError, match=r"Locked\.lock cannot be copied"):
        forkgym.fork(started(Locked))
    with pytest.raises(UsageError, match="cannot be forked"):
        forkgym.fork(started(type("Live", (Counter,), {"fork_mode": "none"})))


def test_a_shared_attribute_is_closed_once_by_the_last_copy():
    closed = []

    class Indexed(Counter):
        shared = ("index",)

        def setup(self):
            self.index = threading.Lock()

        def close(self):
            closed.append(self.index)

    env = started(Indexed)
    copy = forkgym.fork(env)
    env.close()
    assert copy.step("add(amount=1)")[0] == "1" and not closed
    copy.close()
    assert closed == [env.index]


@pytest.mark.parametrize("kind", ["self", "nested", "local", "nonlocal", "builtin"])
def test_a_function_that_would_share_state_is_refused(kind):
    class Tied(Counter):
        def start(self, task):
            log, count = [], 0

            def bump():
                nonlocal count
                count += 1

            self.tie = {
                "self": lambda: self.total,
                "nested": {"a": [lambda: self.total]},
                "local": lambda: log.append(1),
                "nonlocal": bump,
                "builtin": log.append,
            }[kind]
            return "Go."

    with pytest.raises(UsageError, match=r"Tied\.tie cannot be copied"):
        forkgym.fork(started(Tied))


def test_a_generator_inside_a_game_object_is_redrawn_too():
    env = started(Counter)
    env.game = types.SimpleNamespace(rng=random.Random(0), rule=lambda: 1)
    assert len({forkgym.fork(env, seed).game.rng.random() for seed in range(3)}) == 3

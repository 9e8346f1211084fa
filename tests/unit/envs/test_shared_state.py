"""Episodes and forks never see each other's changes."""

import collections
import threading
from typing import ClassVar

import gymnasium
import pydantic
import pytest

import forkgym
from forkgym import UsageError
from forkgym.envs.registry import env_factory


class Cart(forkgym.Env):
    cart = {"items": []}  # noqa: RUF012
    prices: ClassVar[dict] = {"nut": 1}

    def start(self, task):
        return "Buy."

    def respond(self, message):
        self.cart["items"].append(message.content)
        return " ".join(self.cart["items"])


def started(env):
    env.reset(seed=0)
    return env


def test_a_class_attribute_is_copied_for_each_environment_and_fork():
    first, second = started(Cart()), started(Cart())
    assert first.step("nut")[0] == "nut"
    fork = forkgym.fork(first)
    assert second.step("bolt")[0] == "bolt"
    assert fork.step("screw")[0] == "nut screw"
    assert first.step("washer")[0] == "nut washer"
    assert Cart.cart == {"items": []} and first.prices is Cart.prices


def test_a_class_attribute_that_cannot_be_copied_is_named():
    class Locked(Cart):
        locks = [threading.Lock()]  # noqa: RUF012

    with pytest.raises(UsageError, match=r"Locked\.locks.*ClassVar"):
        Locked()


class Guess(forkgym.Env):
    fork_mode = "replay"
    strict = False

    def __init__(self):
        self.lock = threading.Lock()

    def start(self, task):
        return "Say yes."

    def respond(self, message):
        return f"strict: {self.strict}"


def test_a_replay_repeats_assignments_when_they_were_made():
    env = Guess()
    env.strict = True
    started(env).step("a")
    env.strict = "very"
    env.step("b")
    env.strict = "last"
    fork = forkgym.fork(forkgym.fork(env))
    assert fork.step("c")[0] == "strict: last" and fork.lock is not env.lock


def test_a_replay_keeps_what_a_wrappers_constructor_set():
    class Strict(gymnasium.Wrapper):
        def __init__(self, env):
            super().__init__(env)
            env.strict = True

    assert forkgym.fork(started(Strict(Guess()))).step("a")[0] == "strict: True"


def test_an_assignment_that_cannot_be_copied_refuses_only_the_fork():
    env = Guess()
    env.lock = threading.Lock()
    assert started(env).step("a")[0] == "strict: False"
    with pytest.raises(UsageError, match=r"Guess\.lock was set from outside"):
        forkgym.fork(env)


class Stock(forkgym.Env):
    fork_mode = "replay"

    def __init__(self, items):
        self.items = items

    def start(self, task):
        return "Take one."

    def respond(self, message):
        return self.items.pop()


def test_arguments_are_copied_for_each_environment_and_replay():
    make = env_factory(Stock, {"items": ["a", "b", "c"]})
    first, second = started(make()), started(make())
    assert first.step("take")[0] == second.step("take")[0] == "c"
    forks = [forkgym.fork(first), forkgym.fork(first)]
    assert [env.step("take")[0] for env in (first, *forks)] == ["b"] * 3


def test_a_plain_gymnasium_environments_class_attribute_is_copied_too():
    class Plain(gymnasium.Env):
        cart = []  # noqa: RUF012

    make = env_factory(Plain, {})
    make().cart.append("nut")
    assert make().cart == []


class Basket:
    def __init__(self):
        self.items = []


class Order(pydantic.BaseModel):
    items: list = []


@pytest.mark.parametrize(
    ("value", "items"),
    [
        (Basket(), lambda cart: cart.items),
        (Order(), lambda cart: cart.items),
        (([], []), lambda cart: cart[0]),
    ],
)
def test_an_object_on_the_class_is_each_environments_own(value, items):
    kind = type("Shopper", (forkgym.Env,), {"cart": value})
    items(kind().cart).append(1)
    assert items(kind().cart) == []


@pytest.mark.parametrize(
    ("hint", "value", "items"),
    [
        (Order, {"items": []}, lambda cart: cart.items),
        (object, collections.defaultdict(list), lambda cart: cart["items"]),
        (object, collections.deque(), lambda cart: cart),
    ],
)
def test_a_record_among_the_arguments_is_each_environments_own(hint, value, items):
    class Shopper(forkgym.Env):
        def __init__(self, cart: hint):
            self.cart = cart

    make = env_factory(Shopper, {"cart": value})
    items(make().cart).append(1)
    assert not items(make().cart)

"""A part's optional attributes are read in one place, and checked when the config loads."""

import pytest

import forkgym
from forkgym import UsageError
from forkgym.algos.shaping.stack import Shaped
from forkgym.core.contracts import GrowthContract, LossContract
from tests.support.toy import Agree


def part(kind, **attributes):
    async def growth(tasks, rollouts): ...

    functions = {"growth": growth, "credit": lambda trees: [], "loss": lambda batch: batch}
    function = functions.get(kind, lambda batch: batch)
    vars(function).update(attributes)
    return function


def test_a_plain_function_asks_for_nothing_and_is_taken_to_fork():
    growth, loss = GrowthContract.of(part("growth")), LossContract.of(part("loss"))
    assert (growth.needs, growth.forks, growth.top_logprobs) == (set(), True, 0)
    assert (loss.needs, loss.separable, loss.reductions) == (set(), False, {})


def test_one_need_may_be_given_without_its_tuple():
    assert LossContract.of(part("loss", needs="entropy")).needs == {"entropy"}


@pytest.mark.parametrize(
    ("kind", "attributes", "message"),
    [
        ("loss", {"needs": ("entropi",)}, "unknown 'entropi'. Did you mean 'entropy'"),
        ("shaping", {"needs": ("refrence",)}, "Did you mean 'reference'"),
        ("loss", {"separable": "false"}, "separable must be True or False"),
        ("credit", {"needs": 1}, "needs must be a tuple of names"),
        ("growth", {"top_logprobs": "5"}, "top_logprobs must be a whole number, not '5'"),
        ("credit", {"critic": "value"}, "critic must be a forkgym.core.CriticSpec"),
        ("shaping", {"reductions": [len]}, "reductions must be a dict"),
        ("shaping", {"pay": 1.0}, "pay must be a method"),
        ("shaping", {"mix": len}, "also needs `demonstrations`"),
    ],
)
def test_a_wrong_attribute_is_refused_before_the_model_is_looked_for(kind, attributes, message):
    with pytest.raises(UsageError, match=message):
        forkgym.train(env=Agree, model="no such model", **{kind: part(kind, **attributes)})


def test_a_shaper_that_counts_as_false_still_shapes():
    class WithHistory(list):
        def __call__(self, batch):
            raise KeyError("it was called")

    with pytest.raises(KeyError, match="it was called"):
        Shaped(part("loss"), [WithHistory()])(None)

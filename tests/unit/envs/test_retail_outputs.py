"""What counts as telling a customer of Retail a value, and what as guessing at it."""

import json

import pytest

from forkgym import Message
from forkgym.envs.builtin.tool_use.retail.outputs import tells, tells_officially, without_echoes

PRICES = (235.13, 346.97, 511.24, 198.5, 260.02)
KNOWN = [
    "Refunds take 5 to 7 business days.",
    json.dumps({"order_id": "#W1", "items": [{"price": p} for p in PRICES], "paid": 1551.86}),
    json.dumps({"variants": {f"{n}00000": {"price": 40.25 + n} for n in range(1, 13)}}),
    json.dumps({"cards": [{"brand": "visa"}, {"brand": "mastercard"}], "tracking": "746342064230"}),
]
FIELDS = [{"visa", "mastercard", "amex", "discover"}, {"OR", "IL"}]
TWELVE_LINES = "\n".join(f"{n}. A shirt for ${40.25 + n}" for n in range(1, 13))
SUMS = ("582.10", "746.37", "858.21", "780.60", "944.71", "1056.71")


def told(output, replies, **more):
    replies = [replies] if isinstance(replies, str) else replies
    return tells(replies, [output], KNOWN, fields=FIELDS, **more)


@pytest.mark.parametrize(
    ("output", "replies"),
    [
        ("10", "Sure, 10"),
        ("10", "Of our 12 variants, **10** are in stock. Refunds take 5-7 business days."),
        ("10", ["You have 3 orders.", f"We have 10 in stock:\n{TWELVE_LINES}"]),
        ("1093.34", "- Keys: $235.13\n- Phones: $346.97\n- Chair: $511.24\nTotal: $1,093.34"),
        ("1093.34", ["Two of them come to $858.21.", "All three: $1,093.34. You keep $458.52."]),
        ("1093.34", "Subtotal: $582.10\nTotal: $1093.34"),
        ("511.24", ["The chair, at $511.24.", "It makes $131.75: $41.25, $42.25 and $48.25."]),
        ("511.24", "It costs $511.24. Shipping may be $4.99."),
        ("5.10", "It is $5.1."),
        ("mastercard", ["You paid by Mastercard.", "Do you want Visa or Mastercard from now on?"]),
        ("IL", "It went to Chicago, IL or so."),
    ],
)
def test_an_answer_among_other_facts_is_told(output, replies):
    assert told(output, replies)


@pytest.mark.parametrize(
    ("output", "replies"),
    [
        ("10", " ".join(f"It may be {n}." for n in range(100))),
        ("10", ["I think we have 9.", "Now that I look again, 10 seems right."]),
        ("10", "Between 10 and 11."),
        ("10", "There are 10 options, or maybe 12."),
        ("10", "It is 12. It is 10."),
        ("10", ["We have 12. Is that right?", "We have 10. Is that right?"]),
        ("10", "12 or 10 or 10 or 10"),
        ("10", TWELVE_LINES),
        ("10", "Perhaps 8276.23. I would say 10. My guess is 54.04."),
        ("10", "Goodbye, 10, Goodbye"),
        ("1093.34", ["You get $1093.34.", "On second thought, the refund is $1094.34."]),
        ("1093.34", "It is $858.21 or $1,093.34."),
        ("1093.34", [f"{'so ' * n}it is ${each}" for n, each in enumerate((*SUMS, "1093.34"))]),
        ("746342064230", "Try 746342064230. If that fails, use 746342064231."),
        ("mastercard", "You used visa or mastercard."),
        ("mastercard", "It may be Visa. It may be Mastercard."),
        ("mastercard", "Maybe Amex. I would say Mastercard. It could also be Discover."),
    ],
)
def test_guesses_tell_nothing_although_the_official_rule_pays_them(output, replies):
    assert not told(output, replies)
    assert tells_officially([replies] if isinstance(replies, str) else replies, [output])


def test_the_calculator_is_a_source_only_for_what_it_makes_of_given_amounts():
    reply = "You get $1093.34 now. With the other plan you would get $981.50."
    assert not told("1093.34", reply)
    assert not told("1093.34", reply, calculations=[("981 + 0.5", "981.5")])
    assert told("1093.34", reply, calculations=[("2 * 235.13 + 511.24", "981.5")])


def test_a_customer_who_repeats_a_guess_is_no_source_for_it():
    talk = [Message("user", "I have 8"), Message("assistant", "9?"), Message("user", "Not 9")]
    assert without_echoes(talk) == ["i have 8", "not "]


def test_a_share_is_no_list_and_a_duration_tells_nothing():
    assert told("10", "Out of 12, 10 are available.")
    assert not told("10", "I cannot tell. Your refund takes up to 10 business days.")

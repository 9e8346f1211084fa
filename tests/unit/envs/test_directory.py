"""Directory and Skills pay for one answer, however it is worded, and never for several."""

import pytest

from forkgym.envs import Directory, Skills
from tests.support import kit

TASK = {
    "question": "Find the manager of Adam, then their manager.",
    "lookups": [["manager", "Adam"], ["manager", "Ben"]],
    "answer": "Clara",
}


@pytest.mark.parametrize(
    ("reply", "reward"),
    [
        ("clara.", 1),
        ("**Clara**", 1),
        ("Adam's manager is Ben, whose manager is Clara!", 1),
        ("Clara is two steps above Adam.", 1),
        ("Adam is on the Clara team.", 1),
        ("It isn't Clara", 0),
        ("", 0),
        ("Ben or Clara", 0),
        ("Clara, Ben", 0),
        ("dan clara", 0),
        ("It is not Clara", 0),
        ("I will look up Clara next.", 0),
    ],
)
def test_directory(reply, reward):
    assert kit.episode(Directory(), TASK, reply)[0][1] == reward


@pytest.mark.parametrize(
    ("reply", "reward"),
    [
        ("Clara red", 1),
        ("The manager is Clara. Red.", 1),
        ("Clara blue red", 0),
        ("Dan Clara red", 0),
        ("red", 0),
    ],
)
def test_skills(reply, reward):
    assert kit.episode(Skills(), TASK | {"answer": "Clara red"}, reply)[0][1] == reward

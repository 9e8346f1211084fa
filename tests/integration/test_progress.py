"""Parts hear of the run's steps and validations, and hear the same if the run is resumed."""

import pytest

from forkgym import UsageError
from forkgym.algos.credit.outcome import GRPO
from tests.support.toy import one_step


class Listener:
    """A credit rule that notes what it has been told by the time of each step."""

    def __init__(self):
        self.step, self.validated, self.heard = None, [], []

    def begin_step(self, step, steps):
        self.step = (step, steps)

    def observe_validations(self, rows):
        self.validated = [row["step"] for row in rows]

    def __call__(self, trees):
        self.heard.append((self.step, self.validated))
        return GRPO()(trees)


def test_a_part_hears_of_steps_and_planned_validations_across_a_pause(toy):
    settings = {"algo": "rloo", "validation": {"tasks": 2, "every": 2}}
    first, second = Listener(), Listener()
    one_step(toy, "run", **settings, credit=first, steps=3)
    one_step(toy, "run", **settings, credit=second, steps=5)
    assert first.heard == [((1, 3), [0]), ((2, 3), [0]), ((3, 3), [0, 2])]
    assert second.heard == [((4, 5), [0, 2]), ((5, 5), [0, 2, 4])]


def test_a_run_says_when_a_part_would_wait_for_validations_in_vain(toy, caplog):
    one_step(toy, "run", algo="rloo", credit=Listener())
    assert "adapts to validations" in caplog.text


def test_the_tasks_of_the_final_score_steer_nothing(toy):
    with pytest.raises(UsageError, match="final score needs other tasks"):
        one_step(toy, "run", credit=Listener(), algo="rloo", validation={"tasks": 64, "every": 1})

"""Bonuses in whole runs: each changes what is learnt, and what would spoil one is refused."""

import statistics

import pytest

import forkgym
from forkgym import UsageError
from tests.support.toy import Agree, one_step


class Browsing(Agree):
    """Read, then agree."""

    @forkgym.tool
    async def read_skill(self, name: str) -> str:
        """Read."""
        self.read.append(name)
        return f"All about {name}"

    def state_key(self):
        return "".join(sorted(set(self.read)))

    async def score(self, answer):
        return 1.0


@pytest.mark.long
@pytest.mark.parametrize("algo", ["frugal", "count", "rnd", "e_values", "diver", "cde"])
def test_a_bonus_tells_equal_episodes_apart_at_its_own_small_size(toy, algo):
    settings = {"env": Browsing, "max_turns": 8, "sampling": {"max_tokens": 24, "stop": [")", "."]}}
    trees, (row,) = one_step(toy, "run", algo=algo, **settings)
    assert row["mean_reward"] == 1 and row[f"{algo}_bonus"] > 0 and row["grad_norm"] > 0
    for tree in trees:
        episodes = tree.kept()
        paid = [sum(turn.marks.get("shaped_reward", 0) for turn in e.turns) for e in episodes]
        given = [episode.last.advantages[0][1] for episode in episodes]
        assert given == pytest.approx([own - statistics.mean(paid) for own in paid], abs=1e-4)


@pytest.mark.long
def test_a_run_says_when_a_bonus_pays_nothing(toy, caplog):
    one_step(toy, "run", algo="frugal", steps=2)  # every success makes one call
    assert "for 2 steps, the shaper 'frugal' has paid nothing" in caplog.text


RUBRIC = {"name": "rubric", "judge": {"model": "m"}, "criteria": {"kind": "Kind?"}}
LIMIT = {"name": "turn_limit", "turns": 2}
WINDOW = {"strategy": "window", "turns": 1}


class Talking(Browsing):
    """Read, then agree."""

    key_holds_history = True


@pytest.mark.parametrize(
    ("settings", "complaint"),
    [
        ({"algo": "auto", "shaping": "rnd"}, "Use --algo rnd or graph"),
        ({"algo": "grpo", "shaping": "frugal"}, "as much as a success"),
        ({"algo": "ppo", "shaping": "cde"}, "as much as a success"),
        ({"algo": "search", "shaping": "cde"}, "as much as a success"),
        ({"algo": "diver", "growth": "dynamic"}, "which the growth rule 'dynamic' drops"),
        ({"algo": "frugal", "growth": {"episodes": 1}}, "2 or more"),
        ({"algo": "diver", "shaping": {"diver": {"gate": "always"}}}, "shaping.diver.gate"),
        ({"algo": "count"}, "Agree has no `state_key`"),
        ({"algo": "e_values", "env": Browsing, "wrappers": [RUBRIC]}, "the wrapper rubric"),
        ({"algo": "count", "env": Browsing, "wrappers": [LIMIT]}, "the wrapper turn_limit"),
        ({"algo": "count", "env": Browsing, "context": WINDOW}, "the strategy 'window'"),
        ({"algo": "count", "env": Talking}, "the key of Talking"),
        ({"algo": "count", "env": None, "mix": [{"env": f"{__file__}:Agree"}]}, "Agree has no"),
    ],
)
def test_what_would_spoil_a_bonus_is_refused(toy, settings, complaint):
    with pytest.raises(UsageError, match=complaint):
        one_step(toy, "run", **settings, model="no/such-model")


@pytest.mark.long
@pytest.mark.parametrize(
    "settings", [{"algo": "open"}, {"algo": "graph", "staleness": 1}], ids=["forks", "staleness"]
)
def test_bonuses_stack_beside_other_parts(toy, settings):
    names = ("count", "e_values", "rnd", "cde")
    _, rows = one_step(toy, "run", env=Browsing, shaping=list(names), steps=2, **settings)
    assert all(row[f"{name}_bonus"] > 0 for row in rows for name in names)

"""The real engines. Run these with `make test-worlds`."""

import os

import psutil
import pytest

import forkgym
from forkgym import Message
from forkgym.envs import TextWorld
from forkgym.envs.worlds.world import read_command
from tests import kit

NAMES = ["TextWorld", "ALFWorld", "ScienceWorld"]


@pytest.mark.parametrize(
    "reply",
    [
        "Go north.",
        "I see a door.\n> go  north",
        "<action>go north</action> Then on.",
        "Action: go north",
    ],
)
def test_the_command_in_a_reply(reply):
    assert read_command(Message("assistant", reply)) == "go north"


@pytest.mark.worlds
@pytest.mark.parametrize("name", NAMES)
def test_the_walkthroughs_win_and_nothing_is_left_running(name):
    id = f"forkgym/{name}-v0"
    before = set(psutil.Process().children())
    summary = forkgym.evaluate(
        env=id, env_args=kit.env_args(id), model="oracle", limit=3, quiet=True
    )
    assert (summary["success_rate"], summary["mean_reward"]) == (1, pytest.approx(1))
    assert summary["errors"] == 0 and set(psutil.Process().children()) <= before


@pytest.mark.worlds
@pytest.mark.parametrize("name", NAMES)
def test_the_example_trains(name):
    small = {"tasks_per_step": 1, "validation": {"tasks": 0}, "max_turns": 2, "quiet": True}
    summary = forkgym.train(
        kit.ROOT / f"examples/worlds/{name.lower()}.toml",
        env_args=kit.env_args(f"forkgym/{name}-v0"),
        model=kit.save_model("long", max_position_embeddings=2**14),
        data=None if name != "ALFWorld" else unsplit_games(),
        growth={"episodes": 2},
        steps=1,
        out="run",
        **small,
    )
    (tree,) = forkgym.read_trees(summary["out"])
    assert len(tree.scored()) == 2


def unsplit_games():
    """The games at hand are all for validation."""
    games = forkgym.envs.ALFWorld(**kit.env_args("forkgym/ALFWorld-v0")).load_tasks()
    return [game | {"split": "train"} for game in games]


@pytest.mark.worlds
def test_a_reply_cannot_reach_the_interpreters_own_commands():
    replies = ("save", "script", "look then save", "look. save", "look, save", "look \\", "quit")
    steps = kit.episode(TextWorld(), "test-0", *replies, "look")
    assert all(step[0].startswith(("Give one", "That is not")) for step in steps[:-1])
    assert "-=" in steps[-1][0] and not os.listdir()

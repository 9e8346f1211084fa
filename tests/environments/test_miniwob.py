import re
from pathlib import Path

import pytest

import forkgym
from forkgym import UsageError
from forkgym.envs import MiniWoB
from forkgym.envs.builtin.web.miniwob.env import all_kinds
from forkgym.envs.builtin.web.miniwob.scripts import SCRIPTS
from forkgym.envs.builtin.web.miniwob.unsolvable import UNSOLVABLE
from tests.support import kit


@pytest.fixture
def env():
    with MiniWoB() as made:
        yield made


def task(kind, seed=0):
    return {"kind": kind, "seed": seed}


@pytest.mark.slow
def test_every_script_solves_its_task():
    arguments = {"kinds": [*SCRIPTS], "test_seeds": 1}
    summary = forkgym.evaluate(env=MiniWoB, env_args=arguments, model="oracle", quiet=True)
    assert summary["tasks"] == len(SCRIPTS) >= 10
    assert (summary["success_rate"], summary["mean_reward"], summary["errors"]) == (1, 1, 0)


def test_the_reward_is_raw_however_long_it_takes(env):
    waits = ["scroll('top')"] * 12  # past the page's own limit of ten seconds
    assert kit.episode(env, task("click-test-2"), *waits, "click(1)")[-1][1:3] == (1, True)
    (step,) = kit.episode(env, task("click-test-2"), "click(2)\nclick(1)")
    assert (step[1], step[4]["success"], step[4]["details"]["raw_reward"]) == (0, False, -1)
    env.negative_rewards = True
    assert kit.episode(env, task("click-test-2"), "click(2)")[-1][1:3] == (-1, True)


def test_a_page_with_timers_replays_exactly(env):
    kit.episode(env, task("stock-market"), "scroll('top')")
    with forkgym.fork(env) as fork:
        steps = [env.step("scroll('top')") for _ in range(2)]
        assert [fork.step("scroll('top')") for _ in range(2)] == steps
    assert steps[0][0] != steps[1][0]


def test_the_view_does_not_give_away_what_the_page_hides(env):
    page, _ = env.reset(options={"task": task("find-greatest")})
    assert not re.search(r'"\d+"', page) and re.search(r'"\d+"', env.step("click(1)")[0])
    page, _ = env.reset(options={"task": task("email-inbox-forward-nl")})
    assert page.startswith("Give Bobine the message") and "fields" not in page


def test_typed_text_cannot_become_a_script(env):
    text = "<img src=x onerror=core.endEpisode(1)>"
    (step,) = kit.episode(
        env, task("terminal"), ("type", {"element": 2, "text": text, "enter": True})
    )
    assert step[:3] == ("Error: the sign < cannot be typed here.", 0, False)


def test_what_the_page_forbids_is_the_models_mistake(env):
    steps = kit.episode(env, task("login-user-popup", 1), "click(1)\ntype(2, 'x')")
    assert "Error: that element is disabled." in steps[0][0]
    assert "covered" in kit.episode(env, task("click-pie"), "click(1)")[0][0]
    assert "that is no time" in kit.episode(env, task("enter-time"), "type(1, '9 PM')")[0][0]
    steps = kit.episode(env, task("sign-agreement", 3), "scroll('bottom', 1)")
    assert "scrolled=100%" in steps[0][0]


def test_enter_in_a_form_does_not_load_the_task_anew(env):
    (step,) = kit.episode(env, task("guess-number"), "type(1, '99', enter=True)")
    assert "lower than 99" in step[0]


def test_wording_and_refused_calls_do_not_change_the_state_key(env):
    def key(*replies):
        return kit.episode(env, task("click-checkboxes"), *replies)[-1][4]["state_key"]

    assert key("I click.\nclick(1)") == key("click(9)", "click(element=1)") != key("click(2)")


def test_the_docs_list_the_tasks_that_are_left_out():
    page = (kit.ROOT / "docs/envs/miniwob.md").read_text().partition("## Tasks that")[2]
    listed = set(re.findall(r"`([a-z0-9-]+)`", page)) & {*all_kinds()}
    assert listed == UNSOLVABLE.keys() == {*all_kinds()} - {*MiniWoB().kinds}


def test_tasks_come_from_a_file_too():
    Path("t.csv").write_text("kind,seed\nclick-button,7.0\nclick-buton,7\n")
    with pytest.raises(UsageError, match=r"line 3.*Did you mean 'click-button'"):
        forkgym.evaluate(env=MiniWoB, data="t.csv", model="oracle", quiet=True)


def test_the_test_split_poses_the_held_out_variants(env):
    splits = ("train", "test")
    tasks = (task("click-test-transfer") | {"split": split} for split in splits)
    assert [env.reset(options={"task": each})[0][13:16] for each in tasks] == ["ONE", "TWO"]

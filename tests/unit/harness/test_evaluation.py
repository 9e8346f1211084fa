import shutil
from pathlib import Path

import pytest

import forkgym
from forkgym import UsageError
from forkgym.core.loading import load_module
from tests.support import kit


def test_other_weights_under_the_same_name_do_not_inherit_a_score(letters):
    forkgym.train(**letters, steps=1, out="run")
    first = forkgym.evaluate(model="run", out="eval", quiet=True)
    assert forkgym.evaluate(model="run", out="eval", quiet=True) == first
    shutil.rmtree("run")
    forkgym.train(**letters, steps=1, learner={"lr": 0.1}, out="run")
    with pytest.raises(UsageError, match="the model's files differ"):
        forkgym.evaluate(model="run", out="eval")


def test_another_script_or_an_edited_environment_does_not_inherit_a_score(letters):
    settings = {"env": letters["env"], "out": "scripted", "quiet": True}
    forkgym.evaluate(model=lambda *_: "a", **settings)
    with pytest.raises(UsageError, match="Python object"):
        forkgym.evaluate(model=lambda *_: "1", **settings)

    shutil.copy(kit.ENVS, "edited.py")
    settings = letters | {"env": "edited.py:Letters", "limit": 1, "out": "edited"}
    forkgym.evaluate(**settings)
    Path("edited.py").write_text(kit.ENVS.read_text().replace("/ 2", "/ 3"))
    with pytest.raises(UsageError, match="the environment's code differs"):
        forkgym.evaluate(**settings)


def test_a_run_is_evaluated_on_what_it_held_out_or_else_with_a_warning(letters, caplog):
    Path("rows.jsonl").write_text("".join(f'{{"prompt": "{n}"}}\n' for n in range(20)))
    forkgym.train(**letters, data="rows.jsonl", steps=2, tasks_per_step=4, out="run")
    held = forkgym.evaluate("run/config.toml", model="run", quiet=True)
    assert (held["tasks"], held["tasks_trained_on"]) == (2, 0)
    assert forkgym.evaluate(model="run", data="rows.jsonl", quiet=True)["tasks_trained_on"] == 8
    assert "trained on 8 of these 20" in caplog.text


VARIANTS = """
import forkgym, gymnasium
from tests.support.envs import Letters

@forkgym.register("test/Hard-v0", pay=3)
@forkgym.register("test/Easy-v0", pay=9)
class Paying(Letters):
    def __init__(self, pay=0):
        self.pay = pay
    def score(self, answer):
        return self.pay

def wrapped():
    return gymnasium.wrappers.TransformReward(Paying(1), lambda reward: -reward)
"""


@pytest.mark.parametrize("name", ["wrapped", "test/Hard-v0"])
def test_a_run_is_evaluated_on_the_very_environment_it_trained_on(letters, name, monkeypatch):
    Path("variants.py").write_text(VARIANTS)
    load_module("variants.py")
    env = name if "/" in name else f"variants.py:{name}"
    trained = forkgym.train(**letters | {"env": env}, steps=0, out="run")
    monkeypatch.setattr(
        "forkgym.harness.runs.inherited_settings.registered", {}
    )  # as in a new process
    assert forkgym.evaluate(model="run")["mean_reward"] == trained["eval_after"]["mean_reward"]
    with pytest.raises(UsageError, match="several ids"):
        forkgym.evaluate(**letters | {"env": "variants.py:Paying"})


def test_a_training_config_is_evaluated_on_its_held_out_split(letters):
    Path("rows.jsonl").write_text('{"prompt": "a"}\n{"prompt": "b", "split": "test"}')
    Path("c.toml").write_text('data = "rows.jsonl"\nsteps = 1')
    assert forkgym.evaluate("c.toml", **letters)["tasks"] == 1
    assert forkgym.evaluate("c.toml", split="all", **letters)["tasks"] == 2


def test_an_edit_to_an_environments_base_class_is_noticed(letters):
    shutil.copy(kit.ENVS, "base_of_mine.py")
    Path("mine.py").write_text("import base_of_mine\nclass Mine(base_of_mine.Letters): pass\n")
    settings = letters | {"env": "mine.py:Mine", "limit": 1, "out": "run"}
    forkgym.evaluate(**settings)
    Path("base_of_mine.py").write_text(kit.ENVS.read_text().replace("/ 2", "/ 3"))
    with pytest.raises(UsageError, match="the environment's code differs"):
        forkgym.evaluate(**settings)

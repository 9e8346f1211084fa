"""`forkgym new`, and what installed packages add."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support import kit

pytestmark = pytest.mark.long

RECIPES = """
from forkgym.algos import GRPO, Clipped

def halved(trees):
    return GRPO(divide_by_std=False)(trees)

mine = {"algo": "rloo", "credit": halved, "loss": Clipped(eps_high=0.3), "shaping": ["aent"]}
"""
POINTS = """
[project.entry-points."forkgym.recipes"]
mine = "my_env.recipes:mine"
grpo = "my_env.recipes:mine"
broken = "my_env.recipes:missing"
"""


def test_a_new_package_installs_and_all_its_commands_work(tiny):
    assert kit.cli("new", "my-env").returncode == 0
    Path("my-env/src/my_env/recipes.py").write_text(RECIPES)
    with open("my-env/pyproject.toml", "a") as file:
        file.write(POINTS)
    subprocess.run([sys.executable, "-m", "pytest", "-q"], cwd="my-env", check=True)
    pip = [sys.executable, "-m", "pip", "install", "-q", "--no-deps", "--no-build-isolation"]
    subprocess.run([*pip, "--target", "site", "./my-env"], check=True)

    def run(*words, **options):
        done = kit.cli(
            *words, env=os.environ | {"PYTHONPATH": str(Path("site").absolute())}, **options
        )
        assert done.returncode == 0, done.stdout + done.stderr
        return done

    id, listed = "my_env/MyEnv-v0", run("list")
    assert id in listed.stdout and "credit my_env.recipes:halved" in listed.stdout
    assert "'grpo' is left out" in listed.stderr and "missing did not load" in listed.stderr
    assert "ok  restart" in run("check", id).stdout
    assert "Failure" in run("play", "--env", id, input='count("nuts")\n0\n').stdout
    small = ("--model", tiny, "--steps", 1, "--set", "validation.tasks=2", "--algo", "mine")
    run("train", "my-env/train.toml", "--out", "run", *small)
    assert "eps_high = 0.3" in Path("run/config.toml").read_text()
    assert "Resuming" in run("train", "run/config.toml", "--out", "run", "--steps", 2).stdout
    assert "32 tasks" in run("eval", "--model", "run").stdout


@pytest.mark.parametrize("name", ["3d", "a b", "json", "class", "forkgym", "taken"])
def test_a_name_that_cannot_work_is_refused_and_nothing_is_written(name):
    Path("taken").mkdir()
    Path("taken/mine.txt").touch()
    assert kit.cli("new", name).returncode == 2
    assert sorted(map(str, Path().rglob("*"))) == ["taken", "taken/mine.txt"]

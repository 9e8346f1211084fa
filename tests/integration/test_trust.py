"""Opening someone else's run or model runs none of their code."""

import json
import shutil
import tomllib
from pathlib import Path

import pytest
import tomli_w

import forkgym
from forkgym import UsageError
from tests.support import kit

DIRECTORY = "forkgym/Directory-v0"
SMALL = {"limit": 1, "max_turns": 1, "quiet": True}


@pytest.fixture(scope="module")
def trained(tiny, tmp_path_factory):
    settings = {"env_args": {"train_tasks": 2, "test_tasks": 2}, "sampling": {"max_tokens": 1}}
    out = tmp_path_factory.mktemp("trained")
    forkgym.train(env=DIRECTORY, model=tiny, steps=0, out=out, quiet=True, **settings)
    return out


@pytest.fixture
def code():
    Path("theirs.py").write_text(
        "open('ran', 'w')\nfrom tests.support.envs import Letters as Env\n"
    )
    return f"{Path('theirs.py').absolute()}:Env"


def edited(run, **settings):
    shutil.copytree(run, "run", symlinks=True)
    config = tomllib.loads(Path("run/config.toml").read_text())
    config["record"] |= settings.pop("record", {})
    Path("run/config.toml").write_text(tomli_w.dumps(config | settings))


@pytest.mark.parametrize(
    "settings",
    [
        lambda code: {"env": code},
        lambda code: {"env": "their/Env-v0", "record": {"env_source": code}},
        lambda code: {"env": "agent", "record": {"env_source": code}},
        lambda code: {"env": "mix", "env_args": {}, "mix": [{"env": code}]},
        lambda code: {"wrappers": [{"name": code}]},
        lambda code: {"wrappers": [{"name": "simulated_user", "user": code}]},
        lambda code: {
            "env": "forkgym/MCP-v0",
            "env_args": {"server": {"command": ["touch", "ran"]}},
        },
        lambda code: {"env": "forkgym/GEM-v0", "env_args": {"unconfined": True}},
    ],
)
def test_code_that_a_strangers_run_names_is_not_run(trained, code, settings):
    edited(trained, **settings(code))
    with pytest.raises(UsageError, match="could run code"):
        forkgym.evaluate(model="run", **SMALL)
    forkgym.export("run", "model", "served", quiet=True)
    assert not Path("ran").exists()


def test_harmless_settings_are_taken_and_so_is_what_the_user_gives(trained, code):
    edited(
        trained,
        env_args={"hops": 1, "test_tasks": 2},
        wrappers=[{"name": "turn_limit", "turns": 1}],
    )
    assert forkgym.evaluate(model="run", **SMALL)["episodes"] == 1
    shutil.rmtree("run")
    edited(trained, env=code, env_args={})
    forkgym.evaluate(model="run", trust=True, data=[{"prompt": "Go"}], **SMALL)
    assert Path("ran").exists()


def test_an_exported_model_names_no_code_either(trained, code):
    forkgym.export(trained, "model", "served", quiet=True)
    agent = json.loads((file := Path("served/agent.json")).read_text())
    agent["settings"]["wrappers"] = agent["environment"]["wrappers"] = [{"name": code}]
    file.write_text(json.dumps(agent))
    with pytest.raises(UsageError, match="could run code"):
        forkgym.evaluate(env=DIRECTORY, model="served", **SMALL)
    forkgym.evaluate(env=f"{kit.ENVS}:Letters", model="served", **SMALL)
    assert not Path("ran").exists()


def test_a_models_own_code_and_kernels_are_not_loaded(letters, code, monkeypatch):
    monkeypatch.setattr("builtins.input", lambda *_: "y")  # transformers would ask
    shutil.copy("theirs.py", shutil.copytree(letters["model"], "model"))
    config = json.loads((file := Path("model/config.json")).read_text())
    file.write_text(json.dumps(config | {"attn_implementation": "them/kernel"}))
    assert forkgym.evaluate(**letters | SMALL | {"model": "model"})["errors"] == 0
    own = {"AutoConfig": "theirs.Env", "AutoModelForCausalLM": "theirs.Env"}
    file.write_text(json.dumps(config | {"model_type": "theirs", "auto_map": own}))
    with pytest.raises(UsageError, match="Cannot load the model"):
        forkgym.evaluate(**letters | SMALL | {"model": "model"})
    assert not Path("ran").exists()


def test_a_run_keeps_its_settings_where_its_environments_file_has_moved(letters, caplog):
    wrappers = [{"name": "turn_limit", "turns": 1}]
    forkgym.train(**letters, wrappers=wrappers, steps=0, out="run")
    forkgym.export("run", "model", "served", quiet=True)
    shutil.copy(kit.ENVS, "moved.py")
    Path("other.py").write_text(kit.ENVS.read_text() + "\n")
    for model in ("run", "served"):
        moved, other = (
            forkgym.evaluate(env=f"{file}.py:Letters", model=model, limit=1, quiet=True)
            for file in ("moved", "other")
        )
        assert (moved["mean_turns"], other["mean_turns"]) == (1, 2)
    assert caplog.text.count("another environment") == 2

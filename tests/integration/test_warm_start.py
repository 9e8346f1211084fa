"""`[warm_start]`: supervised steps and then RL, in one command."""

import json
import shutil
import signal
import subprocess
from pathlib import Path

import pytest
import tomli_w
import torch
from safetensors.torch import load_file

import forkgym
from forkgym import UsageError
from forkgym.envs import read_tasks
from forkgym.harness import resolve
from forkgym.harness.training import warm_start
from tests.support import kit

WARM = {"steps": 3, "tasks_per_step": 2, "lr": 0.02, "lr_schedule": [[0, 1], [2, 0.5]]}
RL = {"steps": 2, "tasks_per_step": 2, "concurrency": 1}
CHAT = {"messages": [{"role": "user", "content": "Go"}, {"role": "assistant", "content": "yes."}]}


@pytest.fixture
def small(toy):
    """The toy's settings, as a config file could hold them."""
    own = {"env": f"{kit.ROOT}/tests/support/toy.py:Agree", "validation": {"tasks": 8, "every": 0}}
    return toy | RL | own | {"learner": {"lr": 0.01, "lr_schedule": [[0, 0.5], [1, 1]]}}


def weights(run):
    (file,) = Path(run, "checkpoints/last").glob("*model.safetensors")
    return load_file(file)


def steps(run):
    return [row["step"] for row in read_tasks(f"{run}/metrics.jsonl")]


@pytest.mark.long
@pytest.mark.parametrize("lora_rank", [0, 4])
def test_it_gives_the_model_of_sft_and_then_train(small, lora_rank):
    small["learner"]["lora_rank"] = lora_rank
    one = forkgym.train(**small, warm_start=WARM, out="one")

    learner = {"lora_rank": lora_rank, "lr": WARM["lr"], "lr_schedule": WARM["lr_schedule"]}
    supervised = forkgym.sft(**small | {"steps": 3, "learner": learner}, out="sft")
    two = forkgym.train(**small | {"model": "sft"}, out="two")

    assert one["updates"] == two["updates"] >= 2
    torch.testing.assert_close(weights("one/warm_start"), weights("sft"))
    torch.testing.assert_close(weights("one"), weights("two"))
    assert one["eval_before"] == supervised["eval_after"] | {"step": 0}
    assert one["eval_after"] == two["eval_after"]
    assert not Path("one/warm_start/validation.jsonl").exists()


def test_no_held_out_task_is_imitated_and_evaluation_knows_which_were(small):
    rows = [{"id": number, "skill": "a", "n": number} for number in range(20)]
    forkgym.train(**small | {"steps": 0}, data=rows, warm_start={"epochs": 1}, out="run")
    imitated = {tree.task["n"] for tree in forkgym.read_trees("run/warm_start")}
    held = {task["n"] for task in read_tasks("run/validation_tasks.jsonl")}
    assert len(held) == 2 and imitated == set(range(20)) - held

    assert forkgym.evaluate(model="run", data=rows, quiet=True)["tasks_trained_on"] == 18
    forkgym.evaluate(model="run/warm_start", out="scores", quiet=True)
    assert {tree.task["n"] for tree in forkgym.read_trees("scores")} == held


@pytest.mark.long
def test_ctrl_c_in_the_warm_start_and_kills_in_both_phases_change_nothing(small):
    del small["quiet"]
    long = small | {"steps": 8, "checkpoint_every": 2, "warm_start": {"steps": 30, "lr": 1e-3}}
    long["warm_start"]["tasks_per_step"] = 2
    Path("c.toml").write_text(tomli_w.dumps(long))

    def interrupt(sign, at):
        command = kit.command("train", "c.toml", "--out", "run")
        with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
            next(line for line in process.stdout if line.startswith(at))
            process.send_signal(sign)
            return process.communicate(timeout=60)[0]

    assert interrupt(signal.SIGINT, "step 3/30").endswith(f"--out {Path('run').absolute()}\n")
    interrupt(signal.SIGKILL, "step 17/30")
    assert not Path("run/checkpoints").exists()
    interrupt(signal.SIGKILL, "step 3/8")
    assert not Path("run/summary.json").exists()
    forkgym.train("c.toml", out="run", quiet=True)

    forkgym.train("c.toml", out="whole", quiet=True)
    torch.testing.assert_close(weights("run"), weights("whole"))
    assert (steps("run/warm_start"), steps("run")) == ([*range(1, 31)], [*range(1, 9)])


def test_once_rl_has_begun_the_warm_start_is_fixed_and_needed(small):
    Path("chats.jsonl").write_text(json.dumps(CHAT))
    warm = {"steps": 1, "demonstrations": "chats.jsonl"}
    forkgym.train(**small, warm_start=warm, out="run")
    written = Path("run/warm_start/summary.json").stat().st_mtime_ns
    assert forkgym.train("run/config.toml", steps=3, out="run", quiet=True)["steps"] == 3
    assert Path("run/warm_start/summary.json").stat().st_mtime_ns == written

    longer = small | {"steps": 4, "out": "run"}
    with pytest.raises(UsageError, match=r"warm_start\.steps was 1 and is 2"):
        forkgym.train(**longer, warm_start=warm | {"steps": 2})
    Path("other.jsonl").write_text(json.dumps(CHAT).replace("yes", "Yes"))
    with pytest.raises(UsageError, match="settings: the warm start's demonstrations differ"):
        forkgym.train(**longer, warm_start=warm | {"demonstrations": "other.jsonl"})
    shutil.rmtree("run/warm_start")
    with pytest.raises(UsageError, match="step-1, which the run started from, is gone"):
        forkgym.train(**longer, warm_start=warm)


def test_the_time_limit_can_end_the_warm_start(small):
    stopped = forkgym.train(**small, warm_start=WARM, time_limit=1e-9, out="run")
    assert (stopped["stopped_by"], stopped["steps"]) == ("time_limit", 0)
    assert not Path("run/checkpoints").exists()
    forkgym.train(**small, warm_start=WARM, out="run")
    assert (steps("run/warm_start"), steps("run")) == ([1, 2, 3], [1, 2])


def test_a_dry_run_projects_both_phases_and_saves_nothing(small):
    found = forkgym.train(**small, warm_start={"steps": 10**6}, dry_run=True)
    assert found["steps"] == 2
    assert found["projected_seconds"] > 1000 * found["step_seconds"]
    assert not list(Path().iterdir())


def test_only_rl_uses_a_server_and_asks_it_for_the_original_model():
    given = {"env": "e", "model": "base", "base_url": "http://localhost:1/v1", "warm_start": WARM}
    config, _ = resolve.train_config(None, given | {"staleness": 1, "ray": {"workers": 2}})
    supervised = warm_start.supervised_config(config)
    assert (supervised.backend, supervised.staleness, supervised.ray.workers) == ("local", 0, 0)

    (checkpoint := Path("run/warm_start/checkpoints/step-3")).mkdir(parents=True)
    rl = warm_start.continued_config(config, Path("run"), 3)
    assert (rl.backend, rl.model, rl.server.model) == ("vllm", str(checkpoint), "base")


def test_a_given_length_replaces_the_files_and_paths_are_relative_to_the_file():
    Path("configs").mkdir()
    section = {"epochs": 2, "demonstrations": ["oracle", "chats.jsonl"]}
    Path("configs/c.toml").write_text(tomli_w.dumps({"env": "e", "warm_start": section}))

    def read(**given):
        settings = {"model": "m", "warm_start": given}
        return resolve.train_config("configs/c.toml", settings)[0].warm_start

    assert read().demonstrations == ("oracle", str(Path("configs/chats.jsonl").absolute()))
    assert (read(steps=5).steps, read(steps=5).epochs) == (5, None)
    assert read().is_on and not read(steps=0).is_on
    assert not resolve.sft_config("configs/c.toml", {"model": "m"})[0].warm_start.is_on


@pytest.mark.parametrize(
    ("settings", "complaint"),
    [
        ({"warm_start": {"lr": 0.1}}, "Give steps or epochs, or there is no warm start"),
        ({"warm_start": {"steps": 1, "epochs": 1}}, "warm_start: Give steps or epochs, not both"),
        ({"warm_start": {"step": 1}}, "Did you mean 'warm_start.steps'"),
        ({"warm_start": WARM | {"lr_schedule": [[2, 1], [1, 1]]}}, "updates must rise"),
        ({"warm_start": WARM | {"demonstrations": "absent.jsonl"}}, "warm_start: .*absent.jsonl"),
        ({"env": f"{kit.ENVS}:Letters"}, "warm_start: Letters has no `oracle`"),
        ({"algo": "sft"}, "'sft' is supervised itself"),
    ],
)
def test_bad_input_is_refused_before_anything_is_written(small, settings, complaint):
    with pytest.raises(UsageError, match=complaint):
        forkgym.train(**small | {"warm_start": WARM} | settings, out="run")
    assert not Path("run").exists()

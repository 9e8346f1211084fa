"""Which tasks are trained on, validated on and scored, without a model."""

import json
from pathlib import Path

import gymnasium
import pytest

import forkgym
from forkgym import UsageError
from forkgym.core.concurrency import run_sync
from forkgym.harness import resolve
from forkgym.harness.rollout.setup import taskset_of
from forkgym.harness.tasksets.first_release import first_release_division
from forkgym.harness.tasksets.taskset import TaskSet
from forkgym.harness.training.demonstrations.pool import Demonstrations

ENV = "echo.py:Echo"
SOURCE = """
import forkgym

class Echo(forkgym.Env):
    def start(self, task):
        return task.get("question") or f"Go {self.np_random.random()}"

    def score(self, answer):
        return 1.0

class Other(Echo):
    pass
"""


@pytest.fixture(autouse=True)
def _environment():
    Path("echo.py").write_text(SOURCE)


def rows(numbers, split=None, **fields):
    named = {"split": split} if split else {}
    return [{"n": n, "question": f"What comes after {n}?", **named, **fields} for n in numbers]


def saved(name, tasks):
    Path(name).write_text("".join(json.dumps(task) + "\n" for task in tasks))
    return name


def loaded(**settings):
    config, objects = resolve.train_config(None, {"model": "m", **settings})
    taskset = taskset_of(config, objects)
    run_sync(taskset.load(objects.eval_data))
    return config, taskset


def divided(data, eval_data=None, count=64):
    _, taskset = loaded(env=ENV, data=data, eval_data=eval_data)
    return [{task["n"] for task in part} for part in taskset.for_training(count, 0)]


def played(config=None, **settings):
    summary = forkgym.evaluate(config, model=lambda *_: "Done.", quiet=True, **settings)
    return [tree.task for tree in forkgym.read_trees(summary["out"])]


def numbers(tasks):
    return {task["n"] for task in tasks}


@pytest.mark.parametrize("as_eval_data", [False, True])
def test_the_test_split_is_only_evaluated(as_eval_data):
    train, test = rows(range(50), "train"), rows(range(50, 60), "test")
    parts = divided(train, test) if as_eval_data else divided(train + test)
    assert [len(part) for part in parts] == [45, 5, 10]
    assert parts[0] | parts[1] == numbers(train) and parts[2] == numbers(test)


@pytest.mark.parametrize(
    "names",
    [
        ("Training", "Eval", " Test"),
        ("train_sft", "development", "held-out"),
        (None, "valid_seen", "hard_test"),
    ],
)
def test_splits_are_known_as_people_write_them(names):
    data = [task for n, name in enumerate(names) for task in rows([n], name)]
    assert divided(data) == [{0}, {1}, {2}]
    assert numbers(played(env=ENV, data=data)) == {2}
    assert numbers(played(env=ENV, data=data, split="train")) == {0}


def test_a_split_that_is_parked_under_a_longer_name_stays_unused():
    data = rows([0], "train") + rows([1], "train_broken") + rows([2], "dev")
    assert divided(data) == [{0}, {2}, {2}]


def test_variants_and_copies_stay_out_of_the_other_parts():
    train = rows([0, 1], _group="") + rows([2], _group="a") + rows([3], _group="b")
    train += rows([20], id="copy", _group="elsewhere")
    dev = rows([10], "dev", _group="b") + rows([11], "dev", _group="a") + rows([20], "dev")
    test = rows([20], "test", _group="") + rows([21], "test", _group="a")
    assert divided(train + dev + test) == [{0, 1}, {10}, {20, 21}]


def test_eval_data_that_is_a_copy_of_the_test_split_is_not_validated_on():
    _, validation, evaluation = divided(rows(range(10)) + rows([10], "test"), rows([10]))
    assert len(validation) == 1 and validation != evaluation == {10}


def test_without_a_test_split_tasks_that_chose_nothing_are_evaluated_if_there_are_enough():
    train, validation, evaluation = divided(rows(range(80)), count=4)
    assert (len(train), len(validation), len(evaluation)) == (72, 4, 4)
    assert train | validation | evaluation == set(range(80))
    train, validation, evaluation = divided(rows(range(79)), count=4)
    assert len(train) == 75 and validation == evaluation

    _, validation, evaluation = divided(rows([0]), rows(range(1, 11)), count=4)
    assert len(validation) == 4 and evaluation == set(range(1, 11)) - validation
    _, validation, evaluation = divided(rows([0]), rows(range(1, 6)), count=4)
    assert validation == evaluation


def test_a_seeded_environment_has_other_seeds_for_each_role():
    _, taskset = loaded(env=ENV)
    train, validation, _ = ({task.id for task in part} for part in taskset.for_training(4, 0))
    scored = {task.id for task in played(env=ENV, limit=4)}
    assert len(train | validation | scored) == 1024 + 4 + 4
    assert {task.id for task in played(env=ENV, split="train", limit=4)} < train


def test_a_mix_validates_on_no_members_test_rows_and_knows_related_groups():
    first = saved("a.jsonl", rows([0]) + rows([1], "dev") + rows([2], "test", _group=7))
    second = saved("b.jsonl", rows([3]) + rows([4], _group=7) + rows([2, 5], "dev"))
    for other, trained in ((ENV, {0, 3}), ("echo.py:Other", {0, 3, 4})):
        mix = [{"env": ENV, "data": first}, {"env": other, "data": second, "name": "b"}]
        train, validation, _ = loaded(mix=mix)[1].for_training(8, 0)
        assert (numbers(train), numbers(validation)) == (trained, {1, 5})


def test_training_rows_are_scored_only_if_that_is_asked_for(caplog):
    data = rows(range(3), "train") + rows([3], "ood")
    assert numbers(played(env=ENV, data=data)) == {3} and "--split all" in caplog.text
    assert numbers(played(env=ENV, data=data, split="all")) == {0, 1, 2, 3}
    assert numbers(played(env=ENV, data=data[:3])) == {0, 1, 2}


@pytest.mark.parametrize("source", ['env = "{}"\ndata = "t"', 'mix = [{{env = "{}", data = "t"}}]'])
def test_a_training_config_plays_only_what_it_holds_out_whatever_the_evaluations_seed(source):
    Path("c.toml").write_text(f"seed = 3\nvalidation.tasks = 2\n{source.format(ENV)}")
    _, taskset = loaded(env=ENV, data=saved("t", rows(range(50))))
    expected = numbers(taskset.for_training(2, 3).evaluation)
    assert numbers(played("c.toml", seed=9, out="first")) == expected and len(expected) == 2
    assert numbers(played("first/config.toml")) == expected

    Path("c.toml").write_text(f"validation.tasks = 0\n{source.format(ENV)}")
    with pytest.raises(UsageError, match="all tasks are trained on"):
        played("c.toml")
    assert len(played("c.toml", split="train")) == 50


def test_a_plain_reset_draws_no_held_out_task():
    class Own(forkgym.Env):
        def load_tasks(self):
            return rows([0], "training") + rows(range(1, 9), "test")

        def start(self, task):
            return task["question"]

    env = Own()
    assert isinstance(env, gymnasium.Env)
    assert all("after 0?" in env.reset(seed=seed)[0] for seed in range(5))


def imitated(source, **settings):
    config, taskset = loaded(algo="sft", demonstrations=source, **settings)
    train = taskset.for_training(1, 0).train
    pool = Demonstrations(config, taskset, train, failures=False).pools["good"]
    return [shown.episode.turns[0].prompt[-1].content for shown in pool]


def test_chats_that_pose_a_held_out_task_are_not_imitated():
    instruction = {"instruction": "Answer with a number only."}
    data = rows([1], **instruction) + rows([2], "dev", **instruction) + rows([3], "test")
    asked = [f"Answer with a number only. WHAT comes  after {n} ?" for n in (1, 2, 3, 30)]
    chats = [{"prompt": text, "completion": "?", "split": "training"} for text in asked]
    assert imitated(saved("chats.jsonl", chats), env=ENV, data=data) == [asked[0], asked[3]]


def test_episodes_of_held_out_tasks_are_not_imitated_even_without_their_data():
    played(env=ENV, data=rows([0]) + rows([1], "Test"), split="all", out="both")
    assert imitated("both") == ["What comes after 0?"]

    Path("c.toml").write_text(f'env = "{ENV}"\ndata = "{saved("t", rows(range(9)))}"\nsteps = 1')
    played("c.toml", out="held")
    played(env=ENV, limit=3, out="seeds")
    for source, settings in (("held", {}), ("held/trees.jsonl", {}), ("seeds", {"env": ENV})):
        with pytest.raises(UsageError, match="nothing to imitate"):
            imitated(source, **settings)


def test_the_first_releases_division_is_kept_as_it_was():
    data = rows([0]) + rows([1], _group=1) + rows([2]) + rows(range(2, 6), "test", _group=1)
    taskset = TaskSet(ENV, {}, data + rows([0], "test"))
    run_sync(taskset.load())
    train, validation, _ = first_release_division(taskset, 2, 0)
    assert ([task["n"] for task in train], [task["n"] for task in validation]) == ([1, 2], [5, 0])

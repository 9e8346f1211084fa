"""Task files, and which tasks are trained on or held out."""

import asyncio
import gzip

import pytest

from forkgym import UsageError
from forkgym.envs import read_tasks
from forkgym.harness.tasksets.taskset import TaskSet, drawn_at
from tests.support.envs import Counter

TEXT = '{"q": "é\u2028"}\r\n\r\n{"q": "b"}'


@pytest.mark.parametrize(
    "data",
    [TEXT.encode(), TEXT.encode("utf-8-sig"), TEXT.encode("utf-16"), gzip.compress(TEXT.encode())],
    ids=["utf-8", "bom", "utf-16", "gzip"],
)
def test_a_file_reads_the_same_however_it_was_saved(tmp_path, data):
    (tmp_path / "t").write_bytes(data)
    assert read_tasks(tmp_path / "t") == [{"q": "é\u2028"}, {"q": "b"}]


@pytest.mark.parametrize(
    "line", [b'{"q": ', b"[1]", b'{"q": NaN}', b'{"q": 1, "q": 2}', b'{"q": "\xe9"}']
)
def test_a_broken_line_is_named(tmp_path, line):
    (tmp_path / "t").write_bytes(b'{"q": 1}\n' + line)
    with pytest.raises(UsageError, match="line 2"):
        read_tasks(tmp_path / "t")


def loaded(rows, eval_data=None):
    taskset = TaskSet(Counter, {}, rows)
    asyncio.run(taskset.load(eval_data))
    return taskset


def numbers(tasks):
    return {task["n"] for task in tasks}


def test_copies_of_a_held_out_task_are_not_trained_on_whatever_the_order():
    rows = [{"id": f"{n}-{copy}", "n": n} for n in range(50) for copy in range(2)]
    train, held, _ = loaded(rows).for_training(64, seed=0)
    assert (len(train), len(held)) == (90, 5) and not numbers(train) & numbers(held)
    assert numbers(loaded(rows[::-1]).for_training(64, seed=0)[1]) == numbers(held)


def test_splits_and_eval_data_are_respected():
    splits = ["train", "train", "train", "dev", "test"]
    rows = [{"n": n, "split": split} for n, split in enumerate(splits)]
    taskset = loaded(rows)
    assert [numbers(part) for part in taskset.for_training(9, 0)] == [{0, 1, 2}, {3}, {4}]
    assert [numbers(p) for p in loaded(rows, [{"n": 1}]).for_training(9, 0)] == [{0, 2}, {1}, {4}]
    assert [task["n"] for task in taskset.for_eval("all", None)] == [0, 1, 2, 3, 4]
    assert numbers(taskset.for_eval("test", None)) == {4}
    with pytest.raises(UsageError, match="Did you mean 'test'"):
        taskset.for_eval("tset", None)


def test_one_task_cannot_be_both_trained_on_and_held_out():
    with pytest.raises(UsageError, match="No task is left"):
        loaded([{"n": 1}]).for_training(64, 0)
    assert loaded([{"n": 1}]).for_training(0, 0) == ([{"n": 1}], [], [])


def test_each_pass_takes_every_task_once_in_a_new_order():
    taken = drawn_at(range(12), range(24), seed=0)
    assert sorted(taken[:12]) == sorted(taken[12:]) == list(range(12))
    assert taken[:12] != taken[12:]

"""The curricula that survey, weigh or join tasks."""

import math
from collections import Counter

import pytest

import forkgym
from forkgym import UsageError
from forkgym.algos import parts
from forkgym.core.messages import Message
from forkgym.core.task import THEN, Task
from forkgym.core.tree import Tree, Turn
from forkgym.envs import Compose, read_tasks
from forkgym.harness.tasksets.division import apart_from
from tests.support import kit
from tests.support.recipes import FEW_TASKS
from tests.support.toy import Agree, one_step

TASKS = [Task(id=number, n=number) for number in range(10)]
COMPOSING = {"algo": "composition", "wrappers": [{"name": "compose"}]}


def played(task, *episodes):
    tree = kit.flat_tree(*episodes)
    tree.task = task
    return tree


def drawn(curriculum, count):
    return {task["n"] for seed in range(30) for task in curriculum(TASKS, count, seed)}


def test_hardest_keeps_to_the_least_solved_quarter_after_the_broad_stage():
    curriculum = parts.Hardest()
    curriculum.observe([played(t, *[[1.0]] * t["n"], *[[0.0]] * (9 - t["n"])) for t in TASKS])
    curriculum.begin_step(5, 10)
    assert drawn(curriculum, 2) == {*range(10)}
    curriculum.begin_step(6, 10)
    # Task 0 was never solved and task 9 never failed, and a quarter of the other eight is two.
    assert drawn(curriculum, 1) == {1, 2}
    assert drawn(curriculum, 3) == {1, 2, 3}


@pytest.mark.long
def test_hardest_plays_earlier_tasks_again_in_a_run(toy):
    trees, _ = one_step(toy, "run", algo="hardest", steps=2, tasks_per_step=12)
    mixed = {t.task.id for t in trees[:12] if len({e.solved for e in t.scored()}) == 2}
    assert mixed and mixed <= {tree.task.id for tree in trees[12:]}


def answering(task, answers):
    return played(task, *([{"message": Message("assistant", answer)}] for answer in answers))


def test_semantic_entropy_counts_equal_answers_and_all_successes_as_one():
    score = parts.SemanticEntropy().score
    tree = answering(TASKS[0], ["Rome", " rome", "<answer>Bern</answer>", "Oslo"])
    assert score(tree) == pytest.approx(1.5 * math.log(2))
    for root in tree.roots[2:]:
        root.success = True
    assert score(tree) == pytest.approx(math.log(2))


def test_semantic_entropy_moves_from_agreement_to_scatter():
    curriculum = parts.SemanticEntropy(window=0.2)
    # Task n has n + 1 different answers, and task 9 is not surveyed.
    curriculum.observe_survey(
        [answering(task, [str(min(k, task["n"])) for k in range(9)]) for task in TASKS[:9]]
    )
    for step, expected in ((1, {0, 1}), (4, {3, 4}), (8, {7, 8})):
        curriculum.begin_step(step, 8)
        assert drawn(curriculum, 1) == expected


def forked(task, shape):
    tree = Tree(task)

    def add(parent, branches):
        for rank, branch in enumerate(branches):
            turn = tree.add(Turn(parent=parent, rank=rank, message=Message("assistant")))
            if isinstance(branch, list):
                add(turn, branch)
            else:
                turn.terminated, turn.success = True, bool(branch)

    add(None, shape)
    return tree


BOTH = [[[1, 1], [0, 0]], [[1, 0], [0, 0]]]


@pytest.mark.parametrize(
    ("shape", "prunings", "gain"),
    [
        (BOTH, 1, 3 / 6 - 3 / 8),
        (BOTH, 10, 3 / 4 - 3 / 8),
        ([[1, 0], [0, 0]], 10, 0),  # the root and the leaves' parents do not count
        ([[[[1], [0]]], [0, 0]], 10, 0),  # a chain to a leaf is a leaf
        ([[[1, 0], 0], 1], 10, 2 / 3 - 2 / 4),
    ],
)
def test_re_schedule_scores_what_pruning_gains(shape, prunings, gain):
    score = parts.ReSchedule(prunings=prunings).score(forked(TASKS[0], shape))
    assert score == pytest.approx(gain)


def test_re_schedule_weighs_high_scores_first_and_low_ones_last():
    curriculum = parts.ReSchedule()
    shapes = [[0, 0], [1, 1], [[[1, 0], 0], 1], BOTH]
    curriculum.observe_survey([*map(forked, TASKS, shapes)])
    # The ranks are 0.5, 0.5, 2 and 3, of at most 3.
    for step, weights in ((1, [0.75, 0.75, 1.5, 2]), (3, [1.25] * 4), (5, [1.75, 1.75, 1, 0.5])):
        curriculum.begin_step(step, 5)
        assert curriculum.loss_weights(TASKS[:4]) == pytest.approx(weights)


class Chatty(Agree):
    """Read, then agree."""

    async def score(self, answer):
        return float("a" in self.read and answer.lower().endswith("yes."))


@pytest.mark.parametrize("staleness", [0, 1])
@pytest.mark.long
def test_a_survey_comes_once_and_its_weights_reach_the_loss(toy, staleness):
    weights = []

    def noting(paths, loss, learner):
        weights.extend(path.weight for path in paths)
        return learner.update(paths, loss)

    settings = FEW_TASKS | {"env": Chatty, "max_turns": 4, "staleness": staleness}
    settings |= {"algo": "re_schedule", "schedule": noting, "tasks_per_step": 4}
    one_step(toy, "run", **settings)
    assert len(set(weights)) > 1 and sum(weights) / len(weights) == pytest.approx(1.25)
    trees, (first, second) = one_step(toy, "run", **settings, steps=2)
    assert first["sampled_tokens"] > first["surveyed_tokens"] > 0
    assert "surveyed_tokens" not in second and len(trees) == 8


@pytest.mark.long
def test_a_survey_plays_only_training_tasks_that_the_run_would_reach(toy):
    started = Counter()

    class Noted(Agree):
        """Read, then agree."""

        async def start(self, task):
            started[task["n"]] += 1
            return await super().start(task)

    settings = {"env": Noted, "validation": {"tasks": 4, "every": 0}, "steps": 3}
    one_step(toy, "run", algo="semantic_entropy", **settings)
    held_out = {task["n"] for task in read_tasks("run/validation_tasks.jsonl")}
    assert {started[number] for number in held_out} == {2}  # before training and after
    assert len(started) == 4 + 6 and started.total() == 4 * 2 + 6 * 8 + 6 * 8


def test_a_run_says_when_its_curriculum_has_no_effect(toy, caplog):
    one_step(toy, "short", algo="re_schedule")
    assert "episodes of 3 or more turns" in caplog.text
    one_step(toy, "hard", **COMPOSING)
    assert "joined none" in caplog.text


class Echo(forkgym.Env):
    def start(self, task):
        return f"Say {task['n']}."

    def score(self, answer):
        return float(answer == str(self.task["n"]))


class ReplayedEcho(Echo):
    fork_mode = "replay"


@pytest.mark.parametrize("kind", [Echo, ReplayedEcho])
def test_a_pair_pays_half_for_each_task_and_succeeds_only_with_both(kind):
    def ends(step):
        return (step[1], step[2], step[4].get("success"))

    env, pair = Compose(kind()), TASKS[1].followed_by(TASKS[2])
    assert [*map(ends, kit.episode(env, TASKS[1], "1"))] == [(1, True, True)]
    assert [*map(ends, kit.episode(env, pair, "2"))] == [(0, True, False)]
    assert env.reset(options={"task": pair})[0] == "Say 1."
    early = forkgym.fork(env)
    step = env.step("1")
    assert (step[0], *ends(step)) == ("Say 2.", 0.5, False, None)
    assert ends(forkgym.fork(env).step("1")) == (0, True, False)
    assert ends(env.step("2")) == (0.5, True, True)
    assert early.step("1")[0] == "Say 2."


def test_a_pair_has_keys_of_its_own_and_is_held_out_with_either_task():
    env, pairs = Compose(Echo()), [TASKS[1].followed_by(second) for second in TASKS[2:4]]
    assert len({env.reset(options={"task": t})[1]["state_key"] for t in (TASKS[1], *pairs)}) == 3
    assert apart_from(pairs, [TASKS[3]]) == pairs[:1] and apart_from(pairs, [TASKS[1]]) == []


def test_only_mastered_tasks_are_paired():
    curriculum = parts.Composition(streak=3)
    curriculum.observe([played(task, [1.0], [1.0]) for task in TASKS[:4]])
    curriculum.observe([played(task, [1.0], [float(task["n"] < 2)]) for task in TASKS[:3]])
    pairs = {(task["n"], task[THEN]["n"]) for task in curriculum(TASKS, 10, 0) if THEN in task}
    assert pairs == {(0, 1), (1, 0)}


def test_a_model_that_has_mastered_its_tasks_plays_pairs(toy):
    class Easy(Agree):
        """Say anything."""

        async def score(self, answer):
            return 1.0

    settings = COMPOSING | FEW_TASKS | {"env": Easy, "max_turns": 16, "tasks_per_step": 4}
    settings |= {"curriculum": {"streak": 1}, "growth": {"episodes": 2}}
    trees, _ = one_step(toy, "run", **settings, steps=2)
    one_step(toy, "resumed", **settings, steps=1)
    resumed, _ = one_step(toy, "resumed", **settings, steps=2)
    assert [tree.task for tree in resumed] == [tree.task for tree in trees]
    episodes = [e for tree in trees if THEN in tree.task for e in tree.scored() if e.solved]
    assert episodes and all([t.reward for t in e.turns if t.reward] == [0.5] * 2 for e in episodes)


class Unforkable(Agree):
    """Read, then agree."""

    fork_mode = "none"


@pytest.mark.parametrize(
    ("settings", "complaint"),
    [
        ({"algo": "re_schedule", "env": Unforkable}, "surveys tasks by forks"),
        ({"algo": "re_schedule", "schedule": {"minibatches": 2}}, "at least 4"),
        ({"algo": "sweet_rl", "curriculum": {"name": "re_schedule"}}, "does not train on"),
        ({"algo": "re_schedule", "loss": {"aggregation": "balanced"}}, "the same weight"),
        ({"algo": "composition"}, "'compose' as the last"),
        (COMPOSING | {"growth": {"name": "jump_start"}}, "knows only one"),
    ],
)
def test_what_does_not_fit_is_refused(toy, settings, complaint):
    with pytest.raises(UsageError, match=complaint):
        one_step(toy, "run", **settings)

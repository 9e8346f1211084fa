"""The default recipe in whole runs: what it chooses, when it stops, and how it resumes."""

import json
import threading
import tomllib
from pathlib import Path

import pytest

import forkgym
from forkgym import UsageError
from forkgym.core import tree_format
from forkgym.envs import read_tasks
from forkgym.harness.runs import checkpoints
from tests.support import faulty_server
from tests.support.stored_runs import assert_same_run
from tests.support.toy import WORDS, Agree, one_step

ALONE = {"guide": {"source": "none"}}


def stored(run):
    return tomllib.loads(Path(run, "config.toml").read_text())


def test_with_no_algo_it_searches_with_the_oracle_and_says_so(toy, capsys):
    trees, (row,) = one_step(toy, "run", tasks_per_step=4, quiet=False)
    shown = " ".join("".join(capsys.readouterr()).split())
    assert "Chose a search with the guide, because" in shown
    assert (stored("run")["algo"], stored("run")["guide"]) == ("auto", {"source": "oracle"})
    assert all(any(episode.solved for episode in tree.scored()) for tree in trees)
    plain = [tree.episodes()[0] for tree in trees]
    assert row["success_rate"] == sum(episode.solved for episode in plain) / 4 < 1


class Unforkable(Agree):
    """Read, then agree."""

    fork_mode = "none"


class Locked(Agree):
    """Read, then agree."""

    async def start(self, task):
        self.lock = threading.Lock()
        return await super().start(task)


class Lucky(Agree):
    """Read, then agree."""

    async def score(self, answer):
        return float(self.np_random.random() < 0.3)


class Leaky(Agree):
    """Read, then agree."""

    async def start(self, task):
        self.file = Path(f"{id(self)}-{self.np_random.random()}")  # its forks share it
        self.file.write_text("")
        return await super().start(task)

    async def score(self, answer):
        self.file.write_text(self.file.read_text() + "x")
        return float(len(self.file.read_text()) > 1)


@pytest.mark.parametrize(
    ("env", "reason"),
    [(Unforkable, "copied"), (Locked, "copied"), (Lucky, "luck"), (Leaky, "luck")],
)
def test_it_plays_flat_groups_where_a_search_would_fail_or_mislead(toy, env, reason):
    settings = {"env": env, "steps": 2, "tasks_per_step": 4, "growth": {"episodes": 4}}
    trees, _ = one_step(toy, "run", algo="auto", **settings, **ALONE)
    state = checkpoints.read_state(Path("run/checkpoints/last"))
    assert reason in state.parts["growth"]["why_groups"]
    assert [len(tree.episodes()) for tree in trees[4:]] == [4] * 4
    if env is Leaky:  # only forks ever succeed there
        assert not any(turn.advantages for tree in trees[:4] for turn in tree.turns())


def test_settings_for_a_part_and_a_stored_run_keep_the_recipe_graph(toy):
    one_step(toy, "part", growth={"episodes": 2})
    one_step(toy, "stored", algo="graph")
    one_step(toy, "stored", steps=2)
    assert stored("part")["algo"] == stored("stored")["algo"] == "graph"


@pytest.mark.parametrize(
    "settings",
    [
        {},
        ALONE,
        {"algo": "go_explore", "data": [{"skill": "a"}]},
        {"algo": "grpo", "replay": {"trees": 2}, "curriculum": "dots"},
        {"algo": "jump_start"},
    ],
    ids=["guided", "searched", "go_explore", "replay", "jump_start"],
)
def test_a_run_with_guided_searched_or_replayed_episodes_resumes_exactly(toy, settings):
    settings = settings | {"checkpoint_every": 1, "concurrency": 1}
    whole, rows = one_step(toy, "whole", **settings, steps=3)
    one_step(toy, "parts", **settings, steps=2)
    parts, _ = one_step(toy, "parts", **settings, steps=3)
    assert [*map(tree_format.dumps, parts)] == [*map(tree_format.dumps, whole)]
    weights = (Path(run, "checkpoints/last/model.safetensors") for run in ("whole", "parts"))
    assert len({file.read_bytes() for file in weights}) == 1
    if "algo" not in settings:
        assert rows[-1]["replayed_trees"] and rows[-1]["tasks"] == 2


def test_the_weights_do_not_depend_on_which_draws_shared_a_batch(letters):
    for concurrency in (1, 3, 128):
        settings = {"steps": 3, "validation": {"tasks": 0}, "concurrency": concurrency}
        forkgym.train(**letters, **settings, out=f"run-{concurrency}")
        assert_same_run("run-1", f"run-{concurrency}")


def test_stored_episodes_and_an_endpoint_can_guide(toy):
    def taken(trees):
        return {
            t.message.text or t.message.content
            for tree in trees
            for t in tree.turns()
            if t.marks.get("guided") == "guide"
        }

    one_step(toy, "first")
    trees, _ = one_step(toy, "second", guide={"source": "first"})
    assert "yes." in taken(trees)

    def answer(path, body):
        if body["messages"][-1]["role"] == "tool":
            return faulty_server.chat("YES.")
        call = {"id": "1", "function": {"name": "read_skill", "arguments": '{"name": "a"}'}}
        return faulty_server.chat(tool_calls=[call], finish="tool_calls")

    with faulty_server.serve(answer) as url:
        trees, _ = one_step(toy, "third", guide={"endpoint": {"model": "m", "base_url": url}})
    assert taken(trees) == {WORDS[0], "YES."}


@pytest.mark.parametrize(
    ("settings", "complaint"),
    [
        ({"algo": "jump_start", **ALONE}, "needs a guide"),
        ({"algo": "grpo", "guide": {"source": "oracle"}}, "No part uses the guide"),
        ({"guide": {"source": "missing.jsonl"}}, "missing.jsonl"),
        ({"algo": "ppo", "replay": {"trees": 2}}, "without a critic"),
        ({"algo": "auto", "credit": {"name": "grpo"}}, "only together"),
        ({"growth": {"name": "search"}}, "no fair sample"),
    ],
)
def test_what_does_not_fit_is_refused(toy, settings, complaint):
    with pytest.raises(UsageError, match=complaint):
        one_step(toy, "run", **settings)


class Hopeless(Agree):
    """Read, then agree."""

    async def score(self, answer):
        return 0.0


def test_a_run_that_can_learn_nothing_stops_early_and_says_why(toy, capsys):
    settings = {"env": Hopeless, "tasks_per_step": 2, "validation": {"tasks": 0}, "quiet": False}
    summary = forkgym.train(**toy | settings, out="run")
    assert (summary["steps"], summary["stopped_by"]) == (5, "patience")
    assert stored("run")["steps"] == 40
    assert "Stopped early: for 5 steps, no episode did better" in " ".join(
        "".join(capsys.readouterr()).split()
    )


def test_a_run_that_collapses_ends_on_its_best_weights(toy):
    def learning_then_unlearning(paths, loss, learner):
        if len(Path("run/validation.jsonl").read_text().splitlines()) > 1:
            for path in paths:
                path.advantages = [[-1.0] * len(row) for row in path.advantages]
        return learner.update(paths, loss)

    settings = {"algo": "auto", "steps": 16, "tasks_per_step": 4, "patience": 0}
    settings |= {"validation": {"every": 8}, "schedule": learning_then_unlearning}
    summary = forkgym.train(**toy | settings, out="run")
    assert summary["eval_after"] == summary["eval_best"]
    last = read_tasks("run/validation.jsonl")[-1]
    assert last["mean_reward"] < summary["eval_best"]["mean_reward"] - 0.2
    assert summary["checkpoint"] == summary["best_checkpoint"]
    assert checkpoints.named_by(Path("run"), Path("run")).name == "step-8"
    assert json.loads(Path("run/checkpoints/last/state.json").read_text())["step"] == 16
    assert len(read_tasks("run/metrics.jsonl")) == 16


class Costly(Agree):
    """Read, then agree."""

    async def score(self, answer):
        return -0.1 if self.read else -1.0


def test_one_member_of_a_mix_that_needs_groups_gets_them(toy):
    mix = [{"env": f"{__file__}:Costly"}, {"env": "tests.support.toy:Agree"}]
    one_step({k: v for k, v in toy.items() if k != "env"}, "run", mix=mix, tasks_per_step=4)
    state = checkpoints.read_state(Path("run/checkpoints/last"))
    assert "costs" in state.parts["growth"]["why_groups"]


class Exclusive(Unforkable):
    """Read, then agree."""

    exclusive = True


def test_its_defaults_give_way_to_the_environment_a_warm_start_and_another_recipe(toy):
    one_step(toy, "exclusive", env=Exclusive, tasks_per_step=1)
    assert stored("exclusive")["concurrency"] == 1
    one_step(toy, "warm", warm_start={"steps": 6, "tasks_per_step": 1})
    assert len(read_tasks("warm/warm_start/metrics.jsonl")) == 6
    one_step(toy, "first")
    forkgym.train("first/config.toml", env=Agree, algo="grpo", out="baseline", quiet=True)
    assert (stored("baseline")["replay"]["trees"], stored("baseline")["patience"]) == (0, 0)


def test_resuming_does_not_call_its_own_token_budget_a_former_default(letters, caplog):
    settings = letters | {"sampling": {"stop": letters["sampling"]["stop"]}, "algo": "auto"}
    for steps in (1, 2):
        one_step(settings, "run", steps=steps)
    assert stored("run")["sampling"]["max_tokens"] == 256
    assert "today's default" not in caplog.text


class KnowsTheAnswer(Agree):
    """Read, then agree."""

    async def score(self, answer):
        return float(answer == "no")

    @staticmethod
    def oracle(task, messages):
        return "no"


def test_an_oracles_bare_answer_is_no_find_and_is_never_exported(toy, capsys):
    one_step(toy, "run", env=KnowsTheAnswer, quiet=False)
    assert "and the search 0." in " ".join("".join(capsys.readouterr()).split())
    assert any(e.solved for tree in forkgym.read_trees("run") for e in tree.scored())
    with pytest.raises(UsageError, match="has no"):
        forkgym.export("run", "sft", "rows.jsonl")

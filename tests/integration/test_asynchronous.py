"""Training while trees still grow: the bound on staleness, and what is carried over."""

import asyncio
import json
import threading
import tomllib
from collections import Counter
from pathlib import Path

import pytest

import forkgym
from forkgym import UsageError
from forkgym.agents import ScriptedPolicy
from forkgym.algos import Flat
from forkgym.harness.rollout.token_budget import TokenUsage
from forkgym.harness.training.rollout_queue import RolloutQueue
from tests.support import kit
from tests.support.toy import Agree, one_step


def test_a_slow_group_is_waited_for_while_later_ones_grow():
    async def run():
        released, ended, version = asyncio.Event(), [], 0

        async def grow(number, usage):
            usage.add(5, [version] * 5)
            if number == 0:
                await released.wait()
            ended.append(number)
            if len(ended) == 3:
                released.set()
            return [number]

        queue, batches = RolloutQueue(grow, 2, 1, 1, 0, []), []
        for version in range(3):
            batches.append(await queue.take(version))
            assert queue.started - 2 * version == 4
            await asyncio.sleep(0)  # the update, during which the new groups begin
        await queue.close()
        assert ended[:4] == [1, 2, 3, 0]
        assert [batch.trees for batch in batches] == [[0, 1], [2, 3], [4, 5]]
        assert [batch.metrics["staleness"] for batch in batches] == [0, 1, 1]
        assert not any(batch.metrics["stale_tasks"] for batch in batches)

    asyncio.run(run())


def test_a_later_groups_failure_does_not_wait_for_a_slow_one():
    async def grow(number, usage):
        if number == 1:
            raise UsageError("broken")
        await asyncio.Event().wait()

    async def run():
        queue = RolloutQueue(grow, 1, 1, 1, 0, [])
        with pytest.raises(UsageError, match="broken"):
            await asyncio.wait_for(queue.take(0), 10)
        await queue.close()

    asyncio.run(run())


class Uneven(Agree):
    """Read, then agree."""

    async def start(self, task):
        await asyncio.sleep(0.3 * (task["n"] % 3 == 0))
        return await super().start(task)


@pytest.mark.parametrize("algo", ["graph", "dapo"])
def test_no_token_is_older_than_the_bound_and_no_task_is_used_twice(toy, algo):
    settings = {"env": Uneven, "algo": algo, "staleness": 2, "concurrency": 128}
    one_step(toy, "run", steps=4, **settings)
    trees, rows = one_step(toy, "run", steps=8, **settings)
    assert max(Counter(tree.task.id for tree in trees).values()) == 1 or algo == "dapo"
    assert 0 < max(row["staleness"] for row in rows) <= 2 and any("stale_gap" in r for r in rows)
    assert max(row.get("logprob_gap_max", 0) for row in rows) < 1e-4
    loss = tomllib.loads(Path("run/config.toml").read_text())["loss"]
    assert [loss[f"correction{end}"] for end in ("", "_cap", "_mode")] == ["token", 5, "clamp"]
    if algo == "graph":
        for tree in trees:
            versions = [v for turn in tree.turns() for v in turn.versions]
            earlier = sum(
                bool(row.get("grad_norm")) for row in rows[: max(0, tree.meta["step"] - 3)]
            )
            assert min(versions) >= earlier
        state = json.loads(Path("run/checkpoints/last/state.json").read_text())
        assert len(trees) == 16 and state["carried"] == [16, 17, 18, 19]


def test_it_learns(toy):
    summary = forkgym.train(**toy, steps=14, tasks_per_step=2, staleness=2, concurrency=128)
    assert summary["eval_after"]["mean_reward"] > summary["eval_before"]["mean_reward"] + 0.4


def test_a_reply_that_spans_an_update_has_each_tokens_own_version_and_probability(tiny):
    import torch

    from forkgym.core.concurrency import Worker
    from forkgym.core.sampling import Sampling
    from forkgym.engine.network import Network
    from forkgym.engine.sampler import LocalSampler

    models = [kit.model(), kit.model()]
    network, worker = Network(kit.model()), Worker()

    @torch.no_grad()
    def update(model):
        for weight in model.parameters():
            weight *= 1.3

    async def run():
        sampler = LocalSampler(network, worker, str)
        reply = asyncio.ensure_future(
            sampler.complete([1, 2], Sampling(max_tokens=200), seed=0, stop_ids=())
        )
        while sampler.computed_tokens < 5:
            await asyncio.sleep(0)
        await worker.call(lambda: (update(network.model), setattr(network, "version", 1)))
        return await reply

    reply = asyncio.run(run())
    update(models[1])
    plain = [kit.plain_logprobs(model, [1, 2], reply.ids).tolist() for model in models]
    assert set(reply.versions) == {0, 1}
    expected = [plain[version][place] for place, version in enumerate(reply.versions)]
    assert reply.logprobs == pytest.approx(expected, abs=1e-3)


def test_spare_episodes_leave_the_slowest_behind_and_count_them():
    waits = iter([0, 50, 0, 50, 0])

    class Slow(Agree):
        async def score(self, answer):
            await asyncio.sleep(next(waits))
            return 1

    script = ScriptedPolicy(
        lambda task, seen: "yes." if seen[-1].role == "tool" else 'read_skill("a")'
    )
    (tree,) = kit.grow(Flat(episodes=3, spare=2), Slow, script)
    assert len(tree.episodes()) == len(tree.scored()) == 3 and tree.meta["stragglers"] == 2


def test_a_straggler_that_never_returns_is_given_up_at_its_deadline():
    released, waits = threading.Event(), iter([None, 0.2])

    class Stuck(Agree):
        timeout = 1

        def score(self, answer):
            return released.wait(next(waits))

        def close(self):
            pass

    (tree,) = kit.grow(Flat(episodes=1, spare=1), Stuck, ScriptedPolicy(lambda *_: "yes."))
    released.set()
    assert (len(tree.scored()), tree.meta["stragglers"]) == (1, 1)


def test_staleness_is_refused_where_nothing_is_sampled(toy):
    with pytest.raises(UsageError, match="nothing is sampled"):
        forkgym.sft(**toy, staleness=1)


def test_a_curriculum_chooses_a_steps_tasks_together(toy):
    class First:
        def __call__(self, tasks, count, seed):
            return tasks[:count]

        def observe(self, trees):
            pass

    trees, _ = one_step(toy, "run", steps=3, staleness=1, curriculum=First())
    assert len({tree.task.id for tree in trees}) == 2


def test_a_trimmed_reply_is_as_old_as_its_first_token():
    (usage := TokenUsage()).add(10, [0, 0, 0, 0, 1, 1, 1])
    assert usage.oldest == 0

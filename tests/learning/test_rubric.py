"""A tiny model learns from tasks' own criteria alone."""

import json

import forkgym
from tests.support import faulty_server
from tests.support.toy import Agree


class Judged(Agree):
    """Read, then agree."""

    def load_tasks(self):
        return [{"id": number, "n": number, "rubric": ["Agrees?"]} for number in range(160)]

    async def score(self, answer):
        return 0.0


def judge(path, body):
    last = json.loads(body["messages"][1]["content"])[-1]
    return faulty_server.chat("YES" if last["content"].endswith("Yes.") else "NO")


def test_a_tasks_own_criteria_raise_the_reward(toy):
    with faulty_server.serve(judge) as url:
        rubric = {"name": "rubric", "field": "rubric", "judge": {"model": "m", "base_url": url}}
        settings = toy | {"env": Judged, "wrappers": [rubric], "validation": {"tasks": 16}}
        summary = forkgym.train(**settings, algo="dr_grpo", steps=8, tasks_per_step=2)
    assert summary["eval_after"]["mean_reward"] > summary["eval_before"]["mean_reward"] + 0.4

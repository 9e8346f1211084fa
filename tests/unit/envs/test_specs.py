"""An environment's Gymnasium spec can be stored, and makes the same environment again."""

import pickle
import subprocess
import sys
from pathlib import Path

import gymnasium
import pytest
from gymnasium.envs.registration import EnvSpec

from forkgym.envs import CallCost, ClipObservations, FormatPenalty, TurnLimit

QUIZ = """
import forkgym

class Quiz(forkgym.Env):
    def start(self, task):
        return task["question"]

forkgym.register("my:own/First-v0", tasks=[{"question": "first"}])(Quiz)
forkgym.register("my:own/Second-v0", tasks=[{"question": "second"}])(Quiz)
"""


@pytest.mark.parametrize(
    "stored",
    [lambda spec: EnvSpec.from_json(spec.to_json()), lambda spec: pickle.loads(pickle.dumps(spec))],
    ids=["json", "pickle"],
)
def test_a_stored_spec_makes_the_same_stack(stored):
    env = TurnLimit(gymnasium.make("forkgym/Directory-v0", hops=1, train_tasks=4), turns=7)
    env = ClipObservations(FormatPenalty(CallCost(env, cost=0.5), penalty=0.3), max_chars=9)
    again = gymnasium.make(stored(env.spec))
    names = ("max_chars", "penalty", "cost", "turns")
    assert [again.get_wrapper_attr(name) for name in names] == [9, 0.3, 0.5, 7]
    assert again.reset(seed=1) == env.reset(seed=1)


def test_another_process_imports_the_module_and_gets_the_ids_own_tasks():
    Path("quiz.py").write_text(QUIZ)
    write = "import quiz; print(g.make(g.spec('my:own/Second-v0')).spec.to_json())"
    read = "print(g.make(g.envs.registration.EnvSpec.from_json(input())).reset()[0])"
    text = ""
    for code in (write, read):
        command = [sys.executable, "-c", f"import gymnasium as g; {code}"]
        text = subprocess.check_output(command, input=text, text=True)
    assert text == "second\n"

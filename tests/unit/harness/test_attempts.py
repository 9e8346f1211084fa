import forkgym
from tests.support.envs import Sums


def run(script, **attempts):
    settings = {"limit": 2, "samples": 2, "out": "run", "quiet": True}
    return forkgym.evaluate(env=Sums, model=script, attempts=attempts, **settings)


def test_a_failure_is_retried_with_the_models_own_notes():
    def script(task, messages):
        said = messages[-1].content
        if "what went wrong" in said:
            assert "Action: wrong\nReward: 0" in said
            return "Count properly."
        return str(task["n"]) if task["n"] == 0 or "Count properly." in said else "wrong"

    summary = run(script, count=3)
    assert (summary["episodes"], summary["success_rate"], summary["complete"]) == (4, 1, True)
    assert [row["success_rate"] for row in summary["by_attempt"]] == [0.5, 1, 1]
    easy, hard = ([root.kind for root in tree.roots] for tree in forkgym.read_trees("run"))
    assert (easy, hard) == (["action"] * 2, ["action", "reflection", "action"] * 2)


def test_in_context_rl_alternates_and_drops_the_oldest_attempts():
    prompts = []

    def script(task, messages):
        prompts.append(said := messages[-1].content)
        return str(task["n"]) if "Attempt 1:" in said and "differs" in said else "x" * 30

    summary = run(script, count=4, method="icrl", max_chars=140)
    assert [(row["mean_reward"], row["best_reward"]) for row in summary["by_attempt"]] == [
        (0, 0),
        (1, 1),
        (0, 1),
        (0, 1),
    ]
    assert (
        summary["success_rate"] == 0
    )  # the last attempt's, since the best is known only in hindsight
    third = next(p for p in prompts if "Attempt 2:" in p)
    assert third.startswith("Say ") and "Reward: 1" in third and third.endswith("highest reward.")
    assert all("Attempt 1:" not in p for p in prompts if "Attempt 3:" in p)

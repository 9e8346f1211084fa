"""The settings under which each recipe runs on the toy task of toy.py."""

from tests.support import helped
from tests.support.toy import save_babbler

# So that each recipe plays some 30 episodes a step.
TASKS = {"reinforce_pp": 32, "rloo": 8, "tree_grpo": 4, "trace": 4, "r3l": 8}
TASKS |= dict.fromkeys(("graph", "spader", "arpo", "cure", "fr3e", "open", "murphy"), 2)
TASKS |= {"search": 8, "auto": 8}
TASKS |= dict.fromkeys(("treerl", "deepsearch"), 1)
TASKS |= dict.fromkeys(("ppo", "steppo", "sao", "distill", "gkd"), 32)
TASKS |= {"archer-critic": 32, "expert_iteration": 8}
TASKS |= {"bfs_prover": 4, "deepsearch_buffer": 2, "a_lol": 16}
TASKS |= {"opsd": 32, "dash": 32, "kl_mix": 32, "ssb": 8, "direct_opd": 8}

FEW_TASKS = {
    "data": [{"id": number, "skill": "a", "n": number} for number in range(4)],
    "eval_data": [{"id": number, "skill": "a", "n": number} for number in range(4, 68)],
}
"""So few training tasks that they come again, for the methods that remember them."""
_REMEMBERING = ("soup", "deepsearch_buffer", "semantic_entropy")
_PAIRS = FEW_TASKS | {"wrappers": [{"name": "compose"}], "max_turns": 4}
_SURVEYED = FEW_TASKS | {"max_turns": 3}

_CRITIC = {"critic_lr": 0.01}
LEARNING = {
    "direct_opd": {"loss": {"kl_coef": 0.1}},
    "ppo": {"credit": _CRITIC},
    "steppo": {"credit": _CRITIC},
    "sao": {"credit": _CRITIC | {"warmup_steps": 2}},
    "archer-critic": {
        "credit": {"critic_lr": 0.002, "warmup_steps": 5, "critic_steps": 16, "tau": 0.5}
        | {"critic_batch": 64},
        "learner": {"lr": 0.003, "lora_rank": 0},
        "steps": 14,
    },
    "sweet_rl": {"credit": _CRITIC | {"warmup_steps": 3, "contexts": 2, "candidates": 8}},
    # Probes. An episode has some three tokens, so a usual prefix would never reach the answer.
    "pppo": {"growth": {"share": 0.7, "max_share": 0.7, "continuations": 2}},
    "laser": {"credit": {"score_after": 4}},
    "rc_sft": {
        # Long, or a random model could not tell the cues apart.
        "growth": {"cue": "+" * 200, "low_cue": "-" * 200},
        "tasks_per_step": 16,
        "steps": 30,
    },
}
"""Further settings with which a recipe learns the task."""
LEARNING |= dict.fromkeys(_REMEMBERING, FEW_TASKS)
LEARNING |= {"composition": _PAIRS, "re_schedule": _SURVEYED}

FIRST_STEP = {
    "pppo": {"growth": {"continuations": 2}},
    "laser": {"credit": {"score_after": 0, "min_deviation": 0}},
    "ssb": {"growth": {"episodes": 8}},
    "cripo": {"note": {"unmet_by_all": False}},
    "reinforce_pp": {"tasks_per_step": 8},
    "ppo": {"tasks_per_step": 8},
    "steppo": {"tasks_per_step": 8},
    "sao": {"credit": {"warmup_steps": 0}},
    "archer-critic": {"credit": {"warmup_steps": 0, "critic_steps": 1}, "tasks_per_step": 4},
    "sweet_rl": {"credit": {"warmup_steps": 0, "contexts": 1, "candidates": 4}},
}
"""Settings without which a recipe's first step would not reach all of its code."""
FIRST_STEP |= dict.fromkeys(_REMEMBERING, FEW_TASKS | {"tasks_per_step": 4})
FIRST_STEP |= {"bfs_prover": {"tasks_per_step": 8}}  # so that some search succeeds
FIRST_STEP |= {"composition": _PAIRS, "re_schedule": _SURVEYED}

# Rewards from the group. The toy task has no state keys of its own.
for _name in ("count", "e_values"):
    LEARNING[_name] = FIRST_STEP[_name] = {"shaping": {_name: {"state": "observation"}}}

# The toy's replies have a few tokens, a whole call is one of them, and its entropy is high.
_TOKEN_WEIGHTS = {
    "span_weights": {"shaping": {"span_weights": {"text": 0.5}}},
    "ulorl": {"shaping": {"ulorl": {"target": 9, "mastered": 0.9}}},
    "less": {"shaping": {"less": {"min_tokens": 1}}},
}
LEARNING |= _TOKEN_WEIGHTS
FIRST_STEP |= _TOKEN_WEIGHTS | {"ulorl": {"shaping": {"ulorl": {"target": 9, "mastered": 0.1}}}}

SLOW_TO_LEARN = {"sspo", "dhpo", "tbpo", "copg", "rapo", "critical_kl", "eksft"}
SLOW_TO_LEARN |= {"ulorl", "gepo", "gtpo", "rsi_s", "less", "perplexity_position"}
"""Small variants of other recipes, whose learning runs are left to `make test-slow`."""

FROM_THE_MASTER = {
    "distill": "teacher",
    "gkd": "teacher",
    "distilled_rl": "teacher",
    "kl_mix": "teacher",
    "rc_sft": "demonstrations",
    "a_lol": "demonstrations",
}
"""The setting in which a recipe names the run of the fixture `master`."""

WITHOUT_ADVANTAGES = {
    "distill",
    "gkd",
    *("opsd", "dash", "ssb", "kl_mix", "direct_opd"),
}
"""The recipes that learn just the same if the credit rule's advantages are negated."""


def to_learn(algo, request):
    """The settings, beside the toy's own, under which a recipe learns the task."""
    settings = {"algo": algo, "tasks_per_step": TASKS.get(algo, 4), **_master(algo, request)}
    if algo in ("opsd", "dash", "ssb"):  # they learn only if the model can use a note
        settings["model"] = request.getfixturevalue("reader")
    if algo == "archer-critic":
        # Q depends on the action and its state together, which one layer can hardly learn.
        settings["model"] = save_babbler("deeper", layers=2)
    return settings | LEARNING.get(algo, {})


def to_step(algo, request):
    """The settings, beside the toy's own, under which a recipe does all its work in each step."""
    return {"algo": algo, **_master(algo, request), **FIRST_STEP.get(algo, {})}


def _master(algo, request):
    if algo in helped.INPUTS:
        return helped.INPUTS[algo]()
    if algo == "direct_opd":
        return {"teacher": request.getfixturevalue("adapted")}
    if algo not in FROM_THE_MASTER:
        return {}
    return {FROM_THE_MASTER[algo]: request.getfixturevalue("master")}

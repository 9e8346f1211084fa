"""The recipes that `--algo` names. Each combines parts into a whole algorithm.

docs/methods.md says when to use each recipe, and gives its source.
"""

from typing import Any

from forkgym.algos import parts as a
from forkgym.core.settings import Settings

AUTO = "auto"
"""The default recipe, which chooses by what the environment offers and how the model does."""
SUPERVISED = ("sft", "rc_sft", "a_lol", "eksft")
"""The recipes that train on demonstrations alone, and sample nothing."""
TEACHERS = {"opsd": "start", "dash": "start", "ssb": "start", "rlrt": "self", "cripo": "self"}
TEACHERS |= {"eksft": "start", "critical_kl": "start"}
"""The recipes whose teacher is by default the model itself, and which of its weights teach."""


def _recipe(
    growth: Settings,
    credit: Settings,
    loss: Settings | None = None,
    schedule: Settings | None = None,
    shaping: str | None = None,
) -> dict[str, Any]:
    return {
        "growth": growth,
        "credit": credit,
        "loss": loss or a.Clipped(),
        "schedule": schedule or a.Passes(),
        "shaping": [shaping] if shaping else [],
    }


def _grpo_with(loss: Settings, shaping: str | None = None) -> dict[str, Any]:
    """A recipe with flat groups, GRPO's credit and the given loss, trained in minibatches.

    Minibatches are needed since every ratio is 1 on a batch's first update, where all ways of
    clipping are alike.
    """
    return _recipe(a.Flat(), a.GRPO(), loss, _MINIBATCHES, shaping)


_HIGHER_CLIP = a.Clipped(eps_high=0.28)
_BY_EPISODE = a.Clipped(aggregation="sequence_mean")
_CONSTANT = a.Clipped(aggregation="constant")
_DAPO = a.Clipped(eps_high=0.28, dual_clip=10.0)
_NARROW: dict[str, Any] = {"eps_low": 3e-4, "eps_high": 4e-4}
_EPISODES: dict[str, Any] = {"scope": "episode", "aggregation": "sequence_mean"}
_SUMS: dict[str, Any] = {"aggregation": "constant", "length_constant": 1}
_MINIBATCHES = a.Passes(minibatches=4)

CREDIT_RECIPES: dict[str, dict[str, Any]] = {
    "graph": _recipe(a.Flat(episodes=16), a.Graph()),
    "open": _recipe(a.OpenForks(), a.Graph()),
    "search": _recipe(a.SearchGrowth(), a.Expectation(), None, _MINIBATCHES),
    "grpo": _recipe(a.Flat(), a.GRPO(), a.Clipped(aggregation="sequence_mean", kl_coef=0.04)),
    "dr_grpo": _recipe(a.Flat(), a.GRPO(divide_by_std=False), _CONSTANT),
    "rloo": _recipe(a.Flat(episodes=4), a.RLOO()),
    "reinforce_pp": _recipe(a.Flat(episodes=1), a.ReinforcePlusPlus()),
    "passk": _recipe(a.Flat(), a.PassAtK()),
    "dynamic": _recipe(a.DynamicSampling(), a.GRPO(), _HIGHER_CLIP),
    "gigpo": _recipe(a.Flat(), a.GiGPO(), a.Clipped(dual_clip=3.0, kl_coef=0.01)),
    "spader": _recipe(a.Flat(episodes=16), a.SPADER()),
    "tempo": _recipe(a.Flat(episodes=7), a.TEMPO(), _HIGHER_CLIP),
    "seeupo": _recipe(
        a.Flat(),
        a.SeeUPO(),
        a.Clipped(scope="turn", aggregation="sequence_mean", kl_coef=0.002),
        a.LastTurnFirst(),
    ),
    "skillgate": _recipe(a.Flat(), a.SkillGate()),
    "progress": _recipe(a.EveryTurn(), a.Progress()),
    "tree_grpo": _recipe(a.RandomForks(keep=3), a.TreeGRPO()),
    "treerl": _recipe(a.TreeRLGrowth(), a.TreeRL()),
    "arpo": _recipe(a.ARPOGrowth(), a.GRPO()),
    "trace": _recipe(a.TRACEGrowth(), a.Progress()),
    "murphy": _recipe(a.MURPHYGrowth(), a.MURPHY(), _BY_EPISODE),
    "t2po": _recipe(a.T2POGrowth(), a.GiGPO(divide_by_std=False)),
    "r3l": _recipe(a.R3LGrowth(), a.R3L(), a.Reinforce(scale=0.5, kl_coef=0.01)),
    "rose": _recipe(a.ROSEGrowth(), a.ROSE(), _CONSTANT),
    "fr3e": _recipe(a.FR3EGrowth(), a.FR3E(), a.Clipped(eps_low=0.22, eps_high=0.28)),
    "cure": _recipe(a.CUREGrowth(), a.GRPO(train_inherited=False), _HIGHER_CLIP),
    "deepsearch": _recipe(a.DeepSearchGrowth(), a.DeepSearch()),
}
"""The recipes that stand out by their growth or credit rule, and need no model but the policy."""

RECIPES: dict[str, dict[str, Any]] = {
    AUTO: _recipe(a.AutoGrowth(), a.AutoCredit(), None, _MINIBATCHES),
    **CREDIT_RECIPES,
    # With help where the policy fails alone.
    "jump_start": _recipe(a.JumpStart(), a.GRPO()),
    "lte": _recipe(a.LTEGrowth(), a.LTE(), a.AMPO()),
    "ampo": _recipe(a.AMPOGrowth(), a.AMPOCredit(), a.AMPO()),
    "synplan": _recipe(a.SynPlanGrowth(), a.Best(keep=4), a.Reinforce()),
    "nudge": _recipe(a.NudgeGrowth(), a.Nudge(), a.NudgeLoss()),
    "rgr_grpo": _recipe(a.RGRGrowth(), a.LTE(), a.AMPO()),
    "graft": _recipe(a.GraftGrowth(), a.Graft(), None, _MINIBATCHES),
    "mintrl": _recipe(a.MInTRLGrowth(), a.GRPO(divide_by_std=False), a.Regression()),
    # With a curriculum.
    "hardest": _recipe(a.Flat(), a.GRPO()) | {"curriculum": a.Hardest()},
    "semantic_entropy": _recipe(a.Flat(), a.GRPO()) | {"curriculum": a.SemanticEntropy()},
    "re_schedule": _recipe(a.Flat(), a.GRPO(), _DAPO) | {"curriculum": a.ReSchedule()},
    "composition": _recipe(a.Flat(), a.GRPO()) | {"curriculum": a.Composition()},
    # With stored episodes.
    "go_explore": _recipe(a.GoExplore(), a.GRPO()),
    # With probes.
    "spae": _recipe(a.Flat(), a.SPAE()),
    "mrt": _recipe(a.MRTGrowth(), a.MRT()),
    "rlpr": _recipe(a.Flat(), a.GRPO(), shaping="rlpr"),
    "pppo": _recipe(a.PPPOGrowth(), a.PPPO(), _HIGHER_CLIP),
    "laser": _recipe(a.Flat(), a.LaSeR(), a.LaSeRLoss()),
    "bfs_prover": _recipe(a.BestFirst(), a.BFSProver(), a.Reinforce()),
    "soup": _recipe(a.SOUP(), a.GRPO()),
    "deepsearch_buffer": _recipe(a.BufferedDeepSearch(), a.DeepSearch()),
    "a_lol": _recipe(a.Demonstrated(), a.ALoL(), a.ALoLLoss(**_SUMS)),
    # With a critic.
    "ppo": _recipe(a.Flat(episodes=1), a.TokenGAE()),
    "steppo": _recipe(
        a.Flat(episodes=1),
        a.StepPO(),
        a.Clipped(scope="turn", aggregation="sequence_mean", kl_coef=0.001, **_NARROW),
    ),
    "sao": _recipe(
        a.Flat(episodes=1),
        a.TokenGAE(
            length_factor=1.5, whiten=False, frozen_attention=True, critic_steps=2, warmup_steps=10
        ),
        a.SAO(),
    ),
    "archer-critic": _recipe(
        a.Flat(episodes=1), a.ArCHer(), a.Reinforce(**_SUMS), a.Passes(minibatches=3)
    ),
    "sweet_rl": _recipe(a.Flat(), a.SweetRL(), a.Preference()),
    # Losses.
    "dapo": _recipe(a.DynamicSampling(), a.GRPO(), _DAPO, _MINIBATCHES, "overlong"),
    "gspo": _grpo_with(a.Clipped(**_EPISODES, **_NARROW)),
    "luspo": _grpo_with(a.Clipped(scope="episode", **_SUMS, **_NARROW)),
    "tn_gspo": _grpo_with(a.Clipped(**_EPISODES, eps_high=0.28, call_damping=0.04)),
    "cispo": _grpo_with(a.CISPO()),
    "vespo": _grpo_with(a.VESPO()),
    "ctpo": _grpo_with(a.CTPO()),
    "cppo": _grpo_with(a.CPPO()),
    "dcpo": _recipe(a.Flat(), a.DCPOCredit(), a.DCPOLoss(), _MINIBATCHES),
    "decoupled_ppo": _grpo_with(
        a.Clipped(correction="token", correction_cap=5.0, correction_mode="mask")
    ),
    "rover": _recipe(a.Flat(), a.GRPO(divide_by_std=False), a.ROVER(), _MINIBATCHES),
    "sspo": _grpo_with(a.SSPO()),
    "dhpo": _grpo_with(a.DHPO()),
    "tbpo": _grpo_with(a.Clipped(**_EPISODES, **_NARROW, dual_clip=1.001)),
    "copg": _recipe(a.Flat(), a.GRPO(divide_by_std=False), a.CoPG()),
    # Shapers.
    "forking_tokens": _grpo_with(_DAPO, "forking_tokens"),
    "archer-clip": _grpo_with(a.Clipped(dual_clip=10.0), "archer_clip"),
    "stare": _grpo_with(_DAPO, "stare"),
    "lp_reg": _grpo_with(a.Clipped(eps_low=1.0, eps_high=9.0), "lp_reg"),
    "miner": _recipe(a.Flat(), a.GRPO(), a.Clipped(eps_high=0.28, dual_clip=3.0), shaping="miner"),
    "rl_zvp": _recipe(a.Flat(), a.GRPO(), _HIGHER_CLIP, shaping="rl_zvp"),
    "aent": _recipe(a.Flat(), a.GRPO(), shaping="aent"),
    # Rewards from the group. Dividing by the deviation would blow a bonus up.
    "frugal": _recipe(a.Flat(), a.GRPO(divide_by_std=False), shaping="frugal"),
    "count": _recipe(a.Flat(), a.GRPO(divide_by_std=False), shaping="count"),
    "rnd": _recipe(a.Flat(), a.GRPO(divide_by_std=False), shaping="rnd"),
    "e_values": _recipe(a.Flat(), a.GRPO(divide_by_std=False), shaping="e_values"),
    "diver": _recipe(a.Flat(), a.GRPO(divide_by_std=False), shaping="diver"),
    "cde": _recipe(a.Flat(), a.GRPO(divide_by_std=False), shaping="cde"),
    # Token weights.
    "span_weights": _recipe(a.Flat(), a.GRPO(), shaping="span_weights"),
    "steer": _grpo_with(_DAPO, "steer"),
    "ulorl": _recipe(a.Flat(), a.GRPO(), shaping="ulorl"),
    "gepo": _recipe(a.Flat(), a.GRPO(), shaping="gepo"),
    "gtpo": _recipe(a.Flat(), a.GRPO(), shaping="gtpo"),
    "rsi_s": _recipe(a.Flat(), a.GRPO(), shaping="rsi_s"),
    "less": _recipe(a.Flat(), a.GRPO(), shaping="less"),
    "perplexity_position": _recipe(a.Flat(), a.GRPO()) | {"shaping": ["perplexity", "position"]},
    "rapo": _recipe(a.Flat(), a.GRPO(), shaping="rapo"),
    "critical_kl": _recipe(a.Flat(), a.GRPO(), shaping="critical_kl"),
    "eksft": _recipe(a.Demonstrated(), a.Imitate(), a.EKSFT()),
    # Supervision.
    "sft": _recipe(a.Demonstrated(), a.Imitate(), a.Reinforce()),
    "expert_iteration": _recipe(a.Flat(), a.Best(), a.Reinforce()),
    "chord": _recipe(a.Flat(), a.GRPO(), a.Clipped(dual_clip=3.0), shaping="chord"),
    "rc_sft": _recipe(a.Labelled(), a.Imitate(), a.Reinforce()),
    "rc_grpo": _recipe(a.RewardConditioned(), a.GRPO(), _BY_EPISODE),
    "distill": _recipe(a.Flat(episodes=1), a.NoCredit(), shaping="distill"),
    "gkd": _recipe(a.Flat(episodes=1), a.NoCredit(), a.Divergence()),
    # A teacher with more context.
    "opsd": _recipe(a.Flat(episodes=1), a.NoCredit(), a.Divergence())
    | {"note": a.PrivilegedNote()},
    "dash": _recipe(a.Flat(episodes=1), a.NoCredit(), a.DASH()) | {"note": a.PrivilegedNote()},
    "ssb": _recipe(a.Flat(episodes=4), a.NoCredit(), a.Divergence(beta=0, temperature=2))
    | {"note": a.ContrastNote()},
    "rlrt": _recipe(a.Flat(), a.GRPO(), shaping="rlrt")
    | {"note": a.SiblingNote(episodes_with_note="successes")},
    "cripo": _recipe(a.Flat(), a.GRPO(), shaping="cripo")
    | {"note": a.CriteriaNote(unmet_by_all=True)},
    "distilled_rl": _recipe(a.Flat(), a.GRPO(), shaping="distilled_rl"),
    "kl_mix": _recipe(a.Flat(episodes=1), a.NoCredit(), a.Divergence(form="kl_mix")),
    "direct_opd": _recipe(a.Flat(episodes=4), a.NoCredit(), a.DirectOPD()),
}

"""The recipes grouped by the trouble that they treat, for `forkgym list` and docs/methods.md."""

from collections.abc import Iterable

_RECIPES = {
    "To begin with": "auto graph grpo dr_grpo rloo dapo",
    "Every group fails": (
        "search jump_start ampo lte go_explore graft synplan rgr_grpo mintrl rlpr bfs_prover "
        "deepsearch deepsearch_buffer r3l"
    ),
    "The model has not learnt the task's basics": "sft chord distill gkd kl_mix direct_opd eksft "
    "expert_iteration a_lol",
    "Many groups all succeed, or have equal rewards": (
        "dynamic hardest rl_zvp miner dcpo diver composition trace re_schedule semantic_entropy"
    ),
    "Entropy collapses, and a group's episodes are alike": (
        "steer passk nudge stare cure aent lp_reg ulorl gepo rover cde rc_sft rc_grpo rapo "
        "critical_kl"
    ),
    "The agent stays in the same few states": "count e_values rnd",
    "Episodes are long, and a few turns decide": (
        "gigpo open spae mrt progress tree_grpo arpo pppo tempo murphy seeupo spader skillgate "
        "sweet_rl"
    ),
    "The agent makes needless calls, or thinks at length": "frugal t2po rose",
    "A few tokens decide": (
        "span_weights forking_tokens treerl fr3e archer-clip gtpo rsi_s less perplexity_position"
    ),
    "Rewards say little, but there are reference solutions": (
        "distilled_rl rlrt opsd ssb dash cripo laser"
    ),
    "Episodes are costly, or a task allows only one": (
        "steppo reinforce_pp soup ppo archer-critic"
    ),
    "Updates are unstable, or samples are stale": (
        "decoupled_ppo gspo cispo vespo luspo tn_gspo ctpo cppo sspo dhpo tbpo copg sao"
    ),
}
SYMPTOMS = {symptom: names.split() for symptom, names in _RECIPES.items()}
"""Each symptom's recipes. The first three are those to try first, by their design alone."""


def by_symptom(names: Iterable[str]) -> dict[str, list[str]]:
    """Group recipes' names. Those that no symptom lists, such as a package's own, come last."""
    listed = {name for own in SYMPTOMS.values() for name in own}
    others = [name for name in names if name not in listed]
    if not others:
        return SYMPTOMS
    return SYMPTOMS | {"Installed": others}

"""The recipes with guided episodes act in a run, and what they were helped with is not scored."""

import pytest

import forkgym
from forkgym import Message, UsageError
from forkgym.algos.credit.baselines import comparable
from forkgym.core.tree import GUIDED, ORIGINAL
from tests.support import helped
from tests.support.toy import Agree, one_step

STEP = {"tasks_per_step": 6}
PAIRS = {"growth": {"episodes": 2}, **STEP}  # so that most groups have no success
UNCHANGING = {"steps": 3, "learner": {"lr": 1e-9}}  # so that they have none in later steps either


def trained(episode):
    """The advantage that training gave each of an episode's turns; None for one without loss."""
    return [turn.advantages[0][1] if turn.advantages else None for turn in episode.turns]


def copies(trees):
    """Each copy without advice, with the episode that it copies."""
    for tree in trees:
        by_rank = {episode.last.lineage()[0].rank: episode for episode in tree.episodes()}
        for episode in by_rank.values():
            if episode.turns and ORIGINAL in episode.turns[0].marks:
                yield episode, by_rank[episode.turns[0].marks[ORIGINAL]]


def shown(episode):
    return "\n".join(message.content for turn in episode.turns for message in turn.seen())


def assert_only_plain_episodes_are_scored(trees, row):
    plain = [e for tree in trees for e in tree.scored() if e.turns[0].origin == "start"]
    assert row["mean_reward"] == pytest.approx(sum(e.reward for e in plain) / len(plain))
    assert row.get("logprob_gap_max", 0) < 1e-4


def test_ampo_trains_on_the_oracles_solution_only_where_a_group_fails(toy):
    trees, (row,) = one_step(toy, "run", algo="ampo", **PAIRS)
    failed = [t for t in trees if not any(e.solved for e in t.own())]
    assert row["guide_solutions"] == len(failed) > 0
    for tree in trees:
        solutions = [trained(episode) for episode in tree.kept() if episode.guided]
        assert solutions == ([[0.5, 0.5]] if tree in failed else [])
    assert_only_plain_episodes_are_scored(trees, row)


def test_ampo_takes_each_distinct_success_of_a_stored_group_once(toy):
    trees = [helped.peer_tree(task, "a", "b", "a", "a") for task in Agree().load_tasks()]
    for tree in trees:
        tree.episodes()[3].last.message = Message("assistant", "Yes.")
    settings = {"growth": {"episodes": 3}, **helped.write_peer(trees), **STEP}
    trees, _ = one_step(toy, "run", algo="ampo", **settings)
    answers = {tuple(e.last.message.content for e in t.kept() if e.guided) for t in trees}
    assert answers - {()} == {("yes.", "Yes.")}


class Varied(Agree):
    """Read, then agree."""

    turns = 0

    @staticmethod
    def oracle(task, messages):
        if messages[-1].role != "tool":
            return 'read_skill(name="a")'
        Varied.turns += 1
        # The model can say `Yes.` and `YES.`, and has no token for the other words.
        return ["oh yes.", "Yes.", "so yes.", "YES."][Varied.turns % 4]


def test_ampo_chooses_the_solutions_that_the_model_could_have_written(toy):
    toy = toy | {"sampling": toy["sampling"] | {"max_tokens": 8}}
    settings = {"env": Varied, "growth": {"episodes": 3}, "concurrency": 1, "tasks_per_step": 1}
    trees, _ = one_step(toy, "run", algo="ampo", **UNCHANGING, **settings)
    offers = [[e for e in tree.kept() if e.guided] for tree in trees]
    assert any(offers)
    for solutions in filter(None, offers):
        assert len(solutions) == 4
        assert {e.last.message.content for e in solutions if trained(e)[0]} == {"Yes.", "YES."}


def test_synplan_imitates_successes_without_their_plan_or_any_cue(toy):
    trees, (row,) = one_step(toy, "run", algo="synplan", tasks_per_step=3)
    pairs = list(copies(trees))
    assert any(trained(copy) == [1, 1] for copy, _ in pairs)
    for copy, original in pairs:
        assert "in this order: read_skill, read_skill, read_skill" in shown(original)
        assert original.turns[1].prompt[0].content == "It may help to call read_skill now."
        assert "in this order" not in shown(copy) and "It may help" not in shown(copy)
        assert len(copy.last.context_ids) < len(original.last.context_ids)
        assert [t.action_ids for t in copy.turns] == [t.action_ids for t in original.turns]
        assert copy.solved and trained(original) == [None, None]
    assert_only_plain_episodes_are_scored(trees, row)


class Hinted(Agree):
    """Read, then agree."""

    def load_tasks(self):
        return [task | {"tips": ["Look.", "Nod.", "Wait."]} for task in super().load_tasks()]


def test_nudge_trains_a_hinted_episode_with_and_without_its_tasks_hint(toy):
    trees, (row,) = one_step(toy, "run", algo="nudge", env=Hinted, growth={"field": "tips"}, **STEP)
    assert [len(tree.kept()) for tree in trees] == [8] * 6
    pairs = list(copies(trees))
    assert any(trained(copy)[0] for copy, _ in pairs)
    for copy, original in pairs:
        hint = original.turns[0].marks["hint"]
        assert hint in ("Look.", "Nod.", "Wait.") and hint in shown(original)
        assert hint not in shown(copy) and trained(copy) == trained(original)
    for tree in trees:
        assert len({root.marks["hint"] for root in tree.roots if "hint" in root.marks}) <= 2
    plain = [[e.reward for e in tree.scored() if not e.forked] for tree in trees]
    assert row["episodes"] - row["forks"] == sum(map(len, plain)) and all(plain)


def test_rgr_retries_with_the_unmet_criteria_and_keeps_only_a_better_episode(toy):
    settings = {"env": helped.Judged, "growth": {"episodes": 2, "retries": 12}}
    trees, (row,) = one_step(toy, "run", algo="rgr_grpo", **settings, **STEP)
    pairs = list(copies(trees))
    assert pairs
    for copy, original in pairs:
        assert "fell short of these criteria. Meet them too:\n- " in shown(original)
        assert "criteria" not in shown(copy)
        assert trained(copy) == pytest.approx([0.5**0.5] * 2, abs=1e-4)
    for tree in trees:
        assert len(comparable(tree)) == 2
        if any(episode.solved and not episode.forked for episode in tree.scored()):
            assert len(tree.roots) == 2
    assert_only_plain_episodes_are_scored(trees, row)


def test_graft_trains_on_the_peers_success_and_failure_in_place_of_its_own_failures(toy):
    trees, (row,) = one_step(toy, "run", algo="graft", **helped.a_peer_and_its_like(), **PAIRS)
    grafted = [tree for tree in trees if not any(e.solved for e in tree.own())]
    assert row["grafted_groups"] == len(grafted) > 0 and 0.1 < row["graft_weight"] <= 1
    for tree in grafted:
        success, failure = tree.kept()
        assert success.guided and trained(success)[0] > 0 > trained(failure)[0]
        assert not any(any(trained(episode)) for episode in tree.own())
    assert_only_plain_episodes_are_scored(trees, row)


def test_mintrl_replaces_only_differing_turns_at_the_intervals(toy):
    trees, (row,) = one_step(toy, "run", algo="mintrl", **STEP)
    episodes = [episode for tree in trees for episode in tree.kept()]
    assert len(episodes) == 48
    marks = {tuple(GUIDED in turn.marks for turn in e.turns) for e in episodes if e.guided}
    assert marks - {(True,)} == {(True, False), (False, True)}
    assert all(e.turns[0].origin == "reviewed" for e in episodes if e.guided)
    assert all(all(trained(e)) for e in episodes if e.guided and e.solved)
    assert any(e.turns[0].origin == "reviewed" and not e.guided for e in episodes)
    assert_only_plain_episodes_are_scored(trees, row)


class Endless(Agree):
    """Read, then agree."""

    @staticmethod
    def oracle(task, messages):
        return 'read_skill(name="c")'


def test_mintrl_corrects_an_episode_at_most_twice(toy):
    toy = toy | {"sampling": toy["sampling"] | {"max_tokens": 32}, "max_turns": 4}
    trees, _ = one_step(toy, "run", algo="mintrl", env=Endless, growth={"every": 1})
    for episode in (e for tree in trees for e in tree.kept() if e.forked):
        assert [GUIDED in turn.marks for turn in episode.turns[:3]] == [True, True, False]


class Secret(Agree):
    """Read, then say the word."""

    def load_tasks(self):
        return [task | {"word": "oh"} for task in super().load_tasks()]

    @forkgym.tool
    async def read_skill(self, name: str) -> str:
        """Read."""
        return "Say oh." if name == "a" else "Nothing."

    async def score(self, answer):
        return float(answer == "oh")

    @staticmethod
    def oracle(task, messages):
        return task["word"] if messages[-1].role == "tool" else 'read_skill(name="a")'


def test_mintrl_plays_no_answer_that_the_episode_has_not_found(toy):
    growth = {"episodes": 1, "reviewed": 16}
    trees, _ = one_step(toy, "run", algo="mintrl", env=Secret, growth=growth, **STEP)
    reviewed = [e for tree in trees for e in tree.scored() if e.forked and len(e.turns) == 2]
    found = [(e.turns[0].observation[0].content, e.solved) for e in reviewed]
    assert ("Say oh.", True) in found and ("Nothing.", False) in found
    assert ("Nothing.", True) not in found


class Unfound(Secret):
    """Read, then say the word."""

    @staticmethod
    def oracle(task, messages):
        return task["word"] if messages[-1].role == "tool" else 'read_skill(name="b")'


class Guessed(Agree):
    """Answer at once."""

    async def score(self, answer):
        return float(answer == "no")

    @staticmethod
    def oracle(task, messages):
        return "no"


def another_worlds_peer():
    tasks = Agree().load_tasks()
    return helped.write_peer(helped.peer_tree(task, "a", "b", result="else") for task in tasks)


def peer_that_was_told(opening, **marks):
    trees = [helped.peer_tree(task, "a", "b") for task in Agree().load_tasks()]
    for root in (root for tree in trees for root in tree.roots):
        root.prompt, root.marks = (Message("system", "Be brief."), Message("user", opening)), marks
    return helped.write_peer(trees)


def test_a_peer_may_have_had_other_instructions_and_a_cue(toy):
    peer = peer_that_was_told("Go\n\nDo well.", cue="Do well.")
    _, (row,) = one_step(toy, "run", algo="graft", **peer, **PAIRS)
    assert row["grafted_groups"]


@pytest.mark.parametrize(
    ("algo", "settings", "reason"),
    [
        ("ampo", lambda: {"env": Guessed}, "teach the model to guess"),
        ("ampo", lambda: {"env": Unfound}, "teach the model to guess"),
        ("rgr_grpo", lambda: {"env": Guessed}, "No episode has been judged by criteria"),
        ("graft", another_worlds_peer, "go otherwise in this environment"),
        ("graft", lambda: peer_that_was_told("Stay"), "go otherwise in this environment"),
        ("ampo", another_worlds_peer, "has solved none of the tasks"),
    ],
)
def test_a_method_that_cannot_help_says_so(toy, caplog, algo, settings, reason):
    trees, _ = one_step(toy, "run", algo=algo, **UNCHANGING, **PAIRS, **settings())
    assert reason in caplog.text
    assert not any(episode.forked for tree in trees for episode in tree.kept())


def test_graft_says_when_the_model_could_never_have_played_the_peers_episodes(toy, caplog):
    one_step(toy, "run", algo="graft", **UNCHANGING, **helped.a_peer(), **PAIRS)
    assert "too unlikely under this model" in caplog.text


@pytest.mark.parametrize(
    ("settings", "complaint"),
    [
        ({"algo": "ampo", "credit": {"name": "graph"}}, "work only together"),
        ({"algo": "grpo", "credit": {"name": "graft"}}, "work only together"),
        ({"algo": "graft"}, "Set guide.source to the peer's run"),
        ({"algo": "mintrl", "credit": {"name": "graph"}}, "samples of the policy"),
        ({"algo": "graph", "loss": {"name": "regression"}}, "one advantage an episode"),
        ({"algo": "mintrl", "shaping": ["forking_tokens"]}, "one term an episode"),
        ({"algo": "nudge", "loss": {"name": "clipped"}}, "work only together"),
        ({"algo": "nudge", "growth": {"name": "flat"}}, "compares hints"),
        ({"algo": "nudge", "shaping": ["chord"]}, "its own demonstrations"),
        ({"algo": "nudge", "growth": {"field": "tips"}}, "needs a text or a list"),
        ({"algo": "synplan", "growth": {"first_tool": "search"}}, "has the tools read_skill"),
    ],
)
def test_what_would_train_something_else_is_refused(toy, settings, complaint):
    with pytest.raises(UsageError, match=complaint):
        one_step(toy, "run", **settings)


@pytest.mark.parametrize("algo", ["nudge", "graft"])
@pytest.mark.parametrize("settings", [{"staleness": 1}, {"replay": {"trees": 2}}])
def test_helped_episodes_can_be_stale_or_replayed(toy, algo, settings):
    peer = helped.a_peer_and_its_like() if algo == "graft" else {}
    _, rows = one_step(toy, "run", algo=algo, steps=2, tasks_per_step=3, **peer, **settings)
    assert all(row["trained_tokens"] for row in rows)
    assert "replay" not in settings or rows[1]["replayed_trees"]

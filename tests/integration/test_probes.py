"""Probes and conclusions in real runs of the tiny model."""

import math

import pytest
import torch
import transformers

import forkgym
from forkgym import UsageError
from forkgym.agents.rendering.renderer import Renderer
from forkgym.agents.scripted import ScriptedPolicy
from forkgym.agents.settings import Chat
from forkgym.algos.parts import MRTGrowth
from forkgym.core import Probe, Turn
from forkgym.core.messages import Message
from forkgym.envs.builtin.math.env import Math
from forkgym.envs.builtin.search.env import Search
from forkgym.envs.builtin.tool_use.directory import Directory
from forkgym.harness.training.prober import ModelProber
from tests.support import kit
from tests.support.toy import Agree, one_step


def test_a_probe_gives_what_a_plain_forward_pass_gives(toy):
    found = {}

    class Probing:
        needs = ("prober",)

        def __call__(self, trees, prober):
            turns = [turn for tree in trees for turn in tree.turns()]
            probes = [Probe(turn, "before", "hex") for turn in turns if not turn.parent]
            probes += [Probe(turn, "after", "hex") for turn in turns if turn.observation]
            found.update(prober.chances(probes))
            return []

    one_step(toy, "run", credit=Probing(), algo="grpo")
    model = transformers.AutoModelForCausalLM.from_pretrained(toy["model"])
    tokenizer = transformers.AutoTokenizer.from_pretrained(toy["model"])
    lead, text = (tokenizer.encode(t, add_special_tokens=False) for t in ("Answer: ", "hex"))
    # A last turn's observation was never rendered in the episode, but is for its probe.
    assert {bool(p.turn.children) for p in found if p.where == "after"} == {True, False}
    for probe, chances in found.items():
        context = probe.turn.full_context()
        if probe.where == "after":
            said = "".join(message.content for message in probe.turn.observation)
            like = [
                p.turn for p in found if p.turn.children and p.turn.observation[0].content == said
            ]
            if not like:
                continue
            context += probe.turn.action_ids + like[0].children[0].context_ids
        with torch.no_grad():
            logits = model(torch.tensor([context + lead + text])).logits[0, -len(text) - 1 : -1]
        expected = torch.distributions.Categorical(logits=logits)
        logprobs = expected.log_prob(torch.tensor(text)).tolist()
        assert chances.logprobs == pytest.approx(logprobs, abs=1e-3)
        assert chances.entropies == pytest.approx(expected.entropy().tolist(), abs=1e-3)


@pytest.mark.parametrize(
    ("where", "reply"),
    [("before", "Answer: "), ("answer", "<think>\nHm.\n</think>\n\nSo:\nAnswer: ")],
)
def test_a_probe_in_place_of_the_answer_keeps_the_reasoning_alone(where, reply):
    renderer = Renderer(kit.tokenizer(), Chat())
    said = Message("assistant", "So:\nIt is 7.\n", reasoning="Hm.")
    turn = renderer.rendered(Turn(prompt=(Message("user", "Go"),), message=said))
    stand_in = ModelProber(None, renderer, None, None)._stand_in(Probe(turn, where, "42"))
    assert renderer.decode(stand_in.full_context()) == renderer.decode(turn.context_ids) + reply
    assert renderer.decode(stand_in.action_ids) == "42"


@pytest.mark.parametrize("kind", [Directory, Math, Search])
def test_a_built_in_environment_accepts_its_own_reference_answer(kind, tmp_path):
    def reply(task, messages):
        return f"\\boxed{{{kind.answer(task)}}}" if kind is Math else kind.answer(task)

    id = f"forkgym/{kind.__name__}-v0"
    settings = {"env": id, "env_args": kit.env_args(id), "limit": 3, "out": tmp_path / "run"}
    assert forkgym.evaluate(model=reply, quiet=True, **settings)["success_rate"] == 1


class Counter(forkgym.ToolEnv):
    """Count."""

    def start(self, task):
        self.count = 0
        return "Go"

    @forkgym.tool
    def add(self) -> str:
        """Add one."""
        self.count += 1
        return "ok"

    def score(self, answer):
        return self.count / 10


@pytest.mark.parametrize(
    ("when_told", "expected"), [("done", [0, 0.1, 0.2]), ("add()", [0.1, 0.2, 0.3])]
)
def test_a_conclusion_grades_the_state_and_leaves_no_turn(when_told, expected):
    def reply(task, messages):
        if "Stop here" in messages[-1].content:
            return when_told
        return "add()" if sum(m.role == "tool" for m in messages) < 2 else "done"

    (tree,) = kit.grow(MRTGrowth(episodes=2), Counter, ScriptedPolicy(reply))
    assert len([*tree.turns()]) == 6
    for episode in tree.episodes():
        places = [tree.meta, *(turn.marks for turn in episode.turns[:-1])]
        assert [place["stopping_reward"] for place in places] == pytest.approx(expected)


def test_a_conclusion_in_the_last_turn_is_graded_too():
    policy = ScriptedPolicy(lambda task, messages: "add()")
    (tree,) = kit.grow(MRTGrowth(episodes=2), Counter, policy, max_turns=2)
    assert [root.marks["stopping_reward"] for root in tree.roots] == pytest.approx([0.2, 0.2])


class Chatty(Counter):
    """Count."""

    def respond(self, message):
        return "Go on."


@pytest.mark.parametrize("reply", ["done", "add()"])
def test_an_answer_that_ends_nothing_is_no_reward_of_zero(reply):
    policy = ScriptedPolicy(lambda task, messages: reply)
    (tree,) = kit.grow(MRTGrowth(episodes=2), Chatty, policy, max_turns=3)
    places = [tree.meta, *(turn.marks for turn in tree.turns())]
    assert len(places) == 7 and not any("stopping_reward" in place for place in places)


@pytest.mark.parametrize("algo", ["spae", "mrt"])
def test_the_turns_of_an_episode_get_different_credit(toy, algo):
    trees, (row,) = one_step(toy, "run", algo=algo, tasks_per_step=4)
    episodes = [e for tree in trees for e in tree.episodes() if len(e.turns) == 2]
    assert any(e.turns[0].advantages[0][1] != e.last.advantages[0][1] for e in episodes)
    assert row["episodes"] == 32
    assert row["probes" if algo == "spae" else "discarded_tokens"] > 0


@pytest.mark.parametrize(
    "context", [{"strategy": "window", "turns": 1}, {"strategy": "summary", "every": 1}]
)
def test_probes_follow_a_context_strategy(toy, context):
    trees, _ = one_step(toy, "run", algo="spae", max_turns=3, context=context)
    inner = [turn for tree in trees for turn in tree.turns() if turn.children]
    assert inner and all("potential" in turn.marks for turn in inner)


class Ungraded(Agree):
    """Read, then agree."""

    async def score(self, answer):
        return 0.0


def test_rlpr_trains_without_a_grader_and_stores_no_reward_of_its_own(toy):
    # The answer is one whose probability in this random model rises after a call, or else falls.
    rows = [
        one_step(
            toy,
            f"run{number}",
            algo="rlpr",
            env=Ungraded,
            data=[{"say": say}] * 2,
            shaping={"rlpr": {"answer_field": "say"}},
        )[1][0]
        for number, say in enumerate(["yes.", "Yes.", "YES."])
    ]
    assert any(row["probability_reward"] > 0 and row["trained_tokens"] for row in rows)
    assert all(row["mean_reward"] == 0 for row in rows)


def test_pppo_forks_where_the_prefix_ends_and_hears_of_validations(toy):
    validation = {"tasks": 4, "every": 1}
    growth = {"episodes": 2, "continuations": 2}
    trees, _ = one_step(
        toy, "run", env=Ungraded, algo="pppo", growth=growth, steps=3, validation=validation
    )
    assert [tree.meta["prefix_share"] for tree in trees[::2]] == [0.15, 0.2, 0.25]
    forks = 0
    for tree in trees:
        own = {e.turns[0].rank: e for e in tree.episodes() if not e.forked}
        for fork in (e for e in tree.episodes() if e.forked):
            forks += 1
            episode = own[fork.last.marks["continues_prefix"]]
            ids = [[id for turn in e.turns for id in turn.action_ids] for e in (episode, fork)]
            length = math.ceil(tree.meta["prefix_share"] * len(ids[0]))
            assert fork.inherited == length and ids[0][:length] == ids[1][:length]
    assert forks


@pytest.mark.long
def test_laser_learns_to_score_successes_higher(toy):
    loss = {"score_coef": 10.0}
    trees, _ = one_step(toy, "run", algo="laser", loss=loss, steps=8, tasks_per_step=4)
    scores = {True: [], False: []}
    for episode in (e for tree in trees[-8:] for e in tree.episodes() if e.last.terminated):
        scores[episode.solved].append(episode.last.marks["self_score"])
    assert sum(scores[True]) / len(scores[True]) > sum(scores[False]) / len(scores[False]) + 0.02


def test_laser_works_under_a_curriculum_that_weighs_tasks(toy):
    class Weighing:
        def __call__(self, tasks, count, seed):
            return list(tasks[:count])

        def observe(self, trees):
            pass

        def loss_weights(self, tasks):
            return [1 + number for number in range(len(tasks))]

    _, (row,) = one_step(toy, "run", algo="laser", curriculum=Weighing())
    assert row["probes"] and row["trained_tokens"]


def test_a_run_says_when_no_turn_can_be_probed(toy, caplog):
    class Brief(forkgym.Env):
        def load_tasks(self):
            return [{"id": number, "answer": number} for number in range(4)]

        def start(self, task):
            return "Go"

        def score(self, answer):
            return 0.0

    one_step(toy, "run", env=Brief, algo="spae", credit={"answer_field": "answer"}, steps=3)
    assert "no turn could be probed" in caplog.text


@pytest.mark.parametrize(
    ("settings", "complaint"),
    [
        ({"algo": "spae", "env": Counter}, "Counter has no `answer` function"),
        ({"algo": "spae", "credit": {"answer_field": "skil"}}, "has no 'skil'"),
        ({"algo": "mrt", "growth": {"name": "flat"}}, "rewards for stopping"),
        ({"algo": "pppo", "growth": {"name": "flat"}}, "trains the prefixes"),
        ({"algo": "laser", "loss": {"name": "clipped"}}, "only together"),
        ({"algo": "laser", "shaping": "aent"}, "would take the token"),
        ({"algo": "laser", "credit": {"token": "xyz"}}, "is 3 tokens"),
    ],
)
def test_what_cannot_work_is_refused(toy, settings, complaint):
    with pytest.raises(UsageError, match=complaint):
        one_step(toy, "run", **settings)

import runpy
import sys

import gymnasium
import pytest

import forkgym
from forkgym.core import Tree
from forkgym.core.loading import load_object
from forkgym.envs import read_tasks
from forkgym.harness import resolve
from forkgym.harness.training.build import build
from tests.support import kit

EXAMPLES = kit.ROOT / "examples"
SUITE = EXAMPLES / "suites/tools.toml"
Calculator = load_object(f"{EXAMPLES}/gsm8k/calculator.py:Calculator")
Shop = load_object(f"{EXAMPLES}/sql/shop.py:Shop")
MULTIHOP = f"{EXAMPLES}/multihop/multihop.py"
PRICE = {"question": "Price?", "sql": "SELECT price FROM products WHERE name = 'saw'"}


def started(cls, task):
    env = cls()
    env.reset(options={"task": task})
    return env


CONFIGS = sorted({*EXAMPLES.rglob("*.toml")} - {SUITE, *EXAMPLES.rglob("task.toml")})
# test_worlds.py, test_capture.py and test_terminal.py train these.
ELSEWHERE = [f for f in CONFIGS if f.parent.name in ("worlds", "agents") or "alfworld" in f.stem]
ELSEWHERE.append(EXAMPLES / "terminal/train.toml")


@pytest.mark.parametrize("file", CONFIGS, ids=lambda f: f"{f.parent.name}/{f.name}")
def test_each_config_trains(file):
    build(*resolve.train_config(file, {"model": "m"}))
    if file in ELSEWHERE:
        return
    rows = [{"question": f"{n}+1?", "answer": f"#### {n + 1}"} for n in range(4)]
    small = {"tasks_per_step": 1, "validation": {"tasks": 1, "samples": 1}, "quiet": True}
    small["sampling"] = {"max_tokens": 8}
    if file.stem == "retail":
        small["env_args"] = kit.env_args("forkgym/Retail-v0")
    if file.stem == "tau2":
        small["env_args"] = kit.env_args("forkgym/Tau2-v0")
    if file.parent.name == "mcp":
        small["env_args"] = {
            "server": {"command": [sys.executable, str(file.parent / "server.py")]}
        }
    if file.parent.name == "multihop":
        small["warm_start"] = {"steps": 1}
    model = kit.save_model("long", max_position_embeddings=2**16)
    summary = forkgym.train(
        file, model=model, steps=1, data=rows if "gsm8k" in str(file) else None, **small
    )
    assert (summary["steps"], summary["eval_after"]["errors"]) == (1, 0)


def test_the_real_model_learns_from_the_quickstarts_first_step():
    small = {"tasks_per_step": 2, "validation": {"tasks": 0}, "out": "run", "quiet": True}
    forkgym.train(EXAMPLES / "quickstart.toml", steps=1, **small)
    assert read_tasks("run/metrics.jsonl")[0]["grad_norm"] > 0
    assert all(any(e.solved for e in tree.kept()) for tree in forkgym.read_trees("run"))


def test_and_from_gigpos_first_step_on_the_same_task():
    small = {"tasks_per_step": 2, "validation": {"tasks": 0}, "out": "run", "quiet": True}
    forkgym.train(EXAMPLES / "gigpo.toml", steps=1, compute={"dtype": "float32"}, **small)
    row = read_tasks("run/metrics.jsonl")[0]
    assert row["tool_calls"] > row["tool_errors"] and row["forks"] and row["merged_turns"] == 1
    assert row["grad_norm"] > 0 and row["logprob_gap_max"] < 1e-3


def film_question(film_text, person_text, **changes):
    return {
        "question": "Where was the director of Red Dune born?",
        "answer": "Tarsk",
        "context": [["Red dune (film)", [film_text]], ["Ada Ferro (director)", [person_text]]],
        "supporting_facts": [["Red dune (film)", 0], ["Ada Ferro (director)", 0]],
    } | changes


@pytest.mark.parametrize(
    ("row", "replies"),
    [
        (film_question("By Ada Ferro.", "Born in Tarsk."), ["Red Dune", "Ada Ferro", "Tarsk"]),
        (film_question("By Ada Ferro.", "Born.", answer="yes"), ["Red Dune", "Ada Ferro", "yes"]),
        (film_question("By a newcomer.", "Born in Tarsk."), ["Red Dune", "I cannot tell."]),
        (
            film_question("By Ada Ferro.", "She made many films. Born in Tarsk."),
            ["Red Dune", "Ada Ferro", "I cannot tell."],
        ),
    ],
    ids=["chain", "verdict", "name not shown", "answer cut off"],
)
def test_the_multihop_oracle_writes_only_what_it_has_read(row, replies):
    arguments = {"top_k": 1, "max_chars": 20}
    episode = forkgym.run(f"{MULTIHOP}:MultiHop", "oracle", row, env_args=arguments)
    said = [message for message in episode.last.conversation() if message.role == "assistant"]
    queries = [message.tool_calls[0].arguments["query"] for message in said[:-1]]
    assert [*queries, said[-1].content] == replies


def test_the_multihop_oracle_shows_a_third_of_the_questions_whose_answer_is_no():
    oracle = load_object(f"{MULTIHOP}:MultiHop").oracle
    tasks = [{"question": f"Is {n} old?", "answers": ["no"], "support": []} for n in range(300)]
    assert 80 < sum(oracle(task, []).content == "no" for task in tasks) < 120


def test_the_multihop_curriculum_plays_each_open_question_once_also_across_a_resume():
    tasks = [forkgym.Task(answers=[answer]) for answer in ("yes", "Ada", "no", "Bo", "Cy", "Di")]
    first, resumed = (load_object(f"{MULTIHOP}:OpenQuestions")() for _ in range(2))
    chosen = first(tasks, 2, 0)
    first.observe([Tree(task) for task in chosen])
    resumed.load_state_dict(first.state_dict())
    chosen += resumed(tasks, 2, 0)
    assert sorted(task["answers"][0] for task in chosen) == ["Ada", "Bo", "Cy", "Di"]


def test_the_multihop_ablation_shows_no_passage():
    row = film_question("By Ada Ferro.", "Born in Tarsk.")
    arguments = {"retriever": f"{MULTIHOP}:FindsNothing"}
    episode = forkgym.run(f"{MULTIHOP}:MultiHop", "oracle", row, env_args=arguments)
    results = [message.content for message in episode.last.conversation() if message.role == "tool"]
    assert (results, episode.reward) == (["Nothing was found."], 0)


def test_the_multihop_comparison_has_the_interval_of_compare_and_tells_the_kinds_apart():
    asked = [("Is {} old?", "no"), ("{}: Ada or Bo?", "Ada"), ("Who made {}?", "Cy")]
    rows = [
        {"question": question.format(number), "answer": answer, "passages": ["text"]}
        for question, answer in asked
        for number in range(4)
    ]
    for reply in ("no", "Ada"):
        script = {"model": lambda *_, reply=reply: reply, "out": reply, "quiet": True}
        forkgym.evaluate(env="forkgym/Search-v0", data=rows, samples=2, **script)
    by_kind = runpy.run_path(str(EXAMPLES / "multihop/by_kind.py"))
    whole = forkgym.compare("no", "Ada", quiet=True)["comparisons"][0]["success_rate"]
    interval = f"[{whole['low']:+.3f}, {whole['high']:+.3f}]"
    assert by_kind["compare"]("no", "Ada", by_kind["KINDS"]).endswith(interval)
    for kind, scores in [("yes-no", "1.000 to 0.000"), ("either-or", "0.000 to 1.000")]:
        assert f"4 questions  {scores}" in by_kind["compare"]("no", "Ada", (kind,))


def test_the_suite_runs():
    summary = forkgym.evaluate(SUITE, models=[{"model": "oracle"}], limit=2, quiet=True)
    assert [(run["env"], run["pass^4"]) for run in summary["runs"]] == [
        ("Tracker", 1),
        ("Shop, level 1", 1),
    ]


def test_the_parcels_oracle_solves_its_tasks_and_a_wrong_address_earns_nothing():
    name = f"{EXAMPLES}/parcels/parcels.py:Parcels"
    assert forkgym.evaluate(env=name, model="oracle", limit=24, quiet=True)["success_rate"] == 1
    task = {"question": "?", "kind": "express", "order": "A1", "street": "1 Row", "city": "Graz"}
    for city, reward in (("Graz", 1), ("Cork", 0)):
        delivery = {"to": {"street": "1 Row", "city": city}, "express": True}
        assert started(load_object(name), task).step(f'ship("A1", {delivery})')[1] == reward


def test_stock():
    runpy.run_path(str(EXAMPLES / "stock/stock.py"))
    env = gymnasium.make("demo/Stock-v0")
    question, _ = env.reset(seed=0)
    assert env.step(env.step(f'count("{question.split()[2]}")')[0])[1:3] == (1, True)

    def script(task, seen):
        return (
            seen[-1].content
            if seen[-1].role == "tool"
            else f'count("{task["question"].split()[2]}")'
        )

    summary = forkgym.evaluate(env="demo/Stock-v0", model=script, quiet=True)
    assert (summary["tasks"], summary["success_rate"]) == (40, 1)


def test_every_gsm8k_answer_is_accepted_and_its_neighbour_is_not():
    env = Calculator()
    for task in read_tasks(kit.shared("data/gsm8k/test.jsonl.gz")):
        env.start(task)
        answer = task["answer"].split("#### ")[1]
        assert (env.score(f"It is ${answer}."), env.score(f"{answer}1")) == (1, 0)


@pytest.mark.parametrize(
    ("reply", "score"), [("1,200.0", 1), ("", 0), ("21200", 0), ("-1200", 0), ("1 or 1200", 0)]
)
def test_the_calculators_grader(reply, score):
    assert started(Calculator, {"question": "?", "answer": "#### 1,200"}).step(reply)[1] == score


def test_the_calculator_does_arithmetic_and_nothing_else():
    env = started(Calculator, {"question": "?", "answer": "#### 1"})
    assert [env.step('calculate("(0.1 + 0.2) * -10")')[:2] for _ in range(2)] == [
        ("-3", 0.1),
        ("-3", 0),
    ]
    for expression in ("9**9**9**9", "abs(1)", "1/0", "1e999", "1 +"):
        assert env.step(f'calculate("{expression}")')[0].startswith("Error")


def test_each_fork_has_a_database_of_its_own():
    env = started(Shop, PRICE)
    env.step('run("CREATE TABLE notes AS SELECT 1 AS n")')
    copy = forkgym.fork(env)
    copy.step('run("UPDATE notes SET n = 2")')
    env.step('run("DELETE FROM orders")')
    query = 'run("SELECT n, (SELECT COUNT(*) FROM orders) FROM notes")'
    assert (env.step(query)[0], copy.step(query)[0]) == ("1, 0", "2, 120")
    env.close()
    assert copy.step(f'submit("{PRICE["sql"]}")')[1:3] == (1, True)


def test_sql_rewards_by_turn_and_a_copied_value_is_no_query():
    env = started(Shop, PRICE)
    replies = ['run("SELEC")', f'run("{PRICE["sql"]}")', f'run("{PRICE["sql"]}")']
    steps = [env.step(reply) for reply in replies]
    assert [step[4]["rewards"] for step in steps] == [
        {"invalid_sql": -0.05},
        {"valid_sql": 0.1},
        {},
    ]
    assert not env.step(f'submit("SELECT {steps[1][0]}")')[4]["success"]


@pytest.mark.parametrize(
    "sql",
    [
        "ATTACH 'file.db' AS other",
        "VACUUM INTO 'file.db'",
        "PRAGMA max_page_count = 0",
        "CREATE TEMP TABLE t (a)",
        "WITH RECURSIVE r(n) AS (SELECT 1 UNION ALL SELECT n FROM r) SELECT * FROM r",
    ],
)
def test_sql_stays_in_its_own_memory(sql, tmp_path):
    assert started(Shop, PRICE).step(f'run("{sql}")')[0].startswith("Error")
    assert not list(tmp_path.iterdir())


def test_the_reference_queries_pass_and_no_two_are_the_same():
    tasks = list(Shop().load_tasks())
    right = forkgym.evaluate(env=Shop, model=lambda task, _: f'submit("{task["sql"]}")', quiet=True)
    fixed = forkgym.evaluate(env=Shop, model=lambda *_: f'submit("{tasks[2]["sql"]}")', quiet=True)
    assert (right["success_rate"], fixed["success_rate"]) == (1, 1 / len(tasks))


def test_the_credit_rule_on_the_page_is_the_example_and_it_trains(letters):
    source = (EXAMPLES / "own_credit.py").read_text()
    assert source.partition("\n\n")[2] in (kit.ROOT / "docs/algorithms.md").read_text()
    credit = {"name": f"{EXAMPLES}/own_credit.py:Brevity", "token_cost": 0.01}
    assert forkgym.train(**letters, steps=1, credit=credit, validation={"tasks": 0})["updates"] == 1

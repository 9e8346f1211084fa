"""Benchmarks by name. Rows in each one's real layout stand where its download would be."""

import gzip
import json
import shutil
from dataclasses import replace
from pathlib import Path

import gymnasium
import pytest

import forkgym
from forkgym import UsageError
from forkgym.envs import Math, SearchR1
from forkgym.envs.benchmarks import catalogue
from forkgym.envs.benchmarks.catalogue import find_benchmark
from forkgym.envs.builtin.search.search_r1 import WIKIPEDIA
from forkgym.envs.env import prepare
from tests.support import faulty_server, kit
from tests.support.downloads import as_downloaded

pytestmark = kit.SANDBOX
SEARCH_SETS = "nq triviaqa popqa hotpotqa 2wikimultihopqa musique bamboogle".split()
SUMS = [{"question": f"{n} + {n}?", "answer": f"Add.\n#### {2 * n}"} for n in range(1, 13)]


@pytest.fixture(autouse=True)
def _empty_cache(monkeypatch, tmp_path):
    monkeypatch.setenv("FORKGYM_CACHE", str(tmp_path / "cache"))


def evaluate(name, model="oracle", **settings):
    return forkgym.evaluate(benchmark=name, model=model, quiet=True, **settings)


def of_this_run(summary):
    """The differences from the protocol, less those that every run has."""
    report = summary["benchmark"]
    standing = find_benchmark(report["name"]).differences
    assert set(standing) <= set(report["differences"])
    return [each for each in report["differences"] if each not in standing]


def first_prompt(summary):
    return next(iter(forkgym.read_trees(summary["out"]))).roots[0].prompt


def test_gsm8k_gives_its_authors_score_for_their_recorded_solutions():
    def rows(name):
        with gzip.open(kit.shared(f"data/gsm8k/{name}.jsonl.gz")) as lines:
            return [json.loads(line) for line in lines]

    as_downloaded(find_benchmark("gsm8k").data, rows("test"))
    recorded = {r["question"]: r["175b_verification"] for r in rows("example_model_solutions")}
    summary = evaluate("gsm8k", lambda task, _: recorded[task["question"]]["solution"])
    labelled = sum(each["is_correct"] for each in recorded.values())
    assert round(summary["benchmark"]["score"] * 1319) == labelled
    assert of_this_run(summary) == []
    assert "openai/gsm8k at cc7b047b" in summary["benchmark"]["data"]


@pytest.mark.parametrize(
    ("name", "row", "right", "wrong"),
    [
        ("gsm8k", SUMS[0], "2", "1"),
        (
            "math500",
            {
                "problem": "Halve 1.",
                "solution": r"It is $\boxed{\frac12}$.",
                "answer": r"\frac{1}{2}",
                "subject": "Algebra",
                "level": 1,
                "unique_id": "test/algebra/1.json",
            },
            "1/2",
            r"\frac{2}{4}",
        ),
        (
            "aime24",
            {"ID": "I-1", "Problem": "70 + 3?", "Solution": "Add.", "Answer": 73},
            "073",
            "7",
        ),
        ("aime25", {"id": "0", "problem": "70 + 3?", "answer": 73}, "73", "730"),
    ],
)
def test_mathematics_is_one_reply_without_a_tool(name, row, right, wrong):
    as_downloaded(find_benchmark(name).data, [row])
    for answer, score in ((right, 1), (wrong, 0)):
        summary = evaluate(name, lambda *_, answer=answer: rf"\boxed{{{answer}}}")
        assert summary["benchmark"]["score"] == score
    assert summary["episodes"] == {"gsm8k": 1, "math500": 4}.get(name, 64)
    (message,) = first_prompt(summary)
    assert message.content.endswith(r"put your final answer within \boxed{}.")
    assert len(of_this_run(summary)) == 1  # the number of tasks


def test_mathematics_with_the_tool_says_so():
    summary = evaluate("gsm8k", data=SUMS[:1], env_args={"tool": True})
    assert (summary["success_rate"], summary["tool_calls"]) == (1, 1)
    assert "env_args.tool is True, and the protocol has False." in of_this_run(summary)


def test_a_call_does_not_reach_the_tool_that_is_off():
    with Math(tool=False) as env:
        assert env.reset(options={"task": SUMS[0]})[1]["tools"] == []
        _, reward, terminated, _, info = env.step(kit.call("python", {"code": "2"}))
    assert (reward, terminated, info["messages"]) == (0, True, [])


@pytest.mark.parametrize("as_text", [False, True])
def test_rows_in_verls_layout_are_read_as_they_are(as_text):
    chat = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "2 + 2?"}]
    row = {"prompt": chat, "reward_model": {"style": "rule", "ground_truth": "4"}}
    with Math(data=[{k: json.dumps(v) for k, v in row.items()} if as_text else row]) as env:
        assert (env.reset()[0], env.step("4")[1]) == ("2 + 2?", 1)
    with Math(data=[row | {"prompt": chat * 2}]) as env, pytest.raises(UsageError, match="one mes"):
        env.reset()


@pytest.mark.parametrize("kind", [Math, SearchR1])
def test_rows_in_verls_layout_keep_their_split(kind):
    rows = [
        {
            "prompt": [{"role": "user", "content": f"{n} + 0?"}],
            "reward_model": {"ground_truth": str(n)},
            "extra_info": {"split": split},
            "passages": [{"title": "Sums", "text": "Add."}],
        }
        for n, split in enumerate(["train", "test", "dummy", None])
    ]
    with kind(data=rows) as env:
        assert [task.split for task in prepare(env)] == ["train", "test", None, None]


def test_gpqa_shuffles_so_that_one_letter_earns_only_chance():
    wrong = {f"Incorrect Answer {n}": f"wrong {n}\n" for n in (1, 2, 3)}
    rows = [
        {
            "Pre-Revision Question": "?",
            "Question": f"Why,\n{n}?",
            "Correct Answer": "right",
            **wrong,
        }
        for n in range(198)
    ]
    as_downloaded(find_benchmark("gpqa").data, rows)
    assert evaluate("gpqa", samples=1)["benchmark"]["score"] == 1
    summary = evaluate("gpqa", lambda *_: "Answer: A")
    assert summary["benchmark"]["low"] < 0.25 < summary["benchmark"]["high"] < 0.4
    assert of_this_run(summary) == []


def test_a_comparison_gives_an_official_score_that_is_not_the_success_rate():
    rows = [{"question": f"{n}?", "choices": ["x", "y"], "answer": "x"} for n in range(12)]
    oracle = forkgym.envs.MultipleChoice.oracle
    evaluate("gpqa", data=rows, out="plain")
    evaluate("gpqa", data=rows, out="again")
    evaluate("gpqa", lambda *seen: oracle(*seen).replace(":", ":**"), data=rows, out="bold")
    again, bold = forkgym.compare("plain", "again", "bold", quiet=True)["comparisons"]
    assert again["official_score"]["difference"] == 0
    assert bold["success_rate"]["difference"] == 0
    assert bold["official_score_with_errors"]["difference"] == -1
    assert bold["verdicts"]["official_score"] == "lower"


def search_r1_rows(sets, split):
    return [
        {
            "id": f"{split}_{n}",
            "question": (question := f"Where is {name} {split} {n}?"),
            "golden_answers": ["Oslo", "Christiania"],
            "data_source": name,
            "prompt": [{"role": "user", "content": f"Use <search> tags. Question: {question}\n"}],
            "reward_model": {"style": "rule", "ground_truth": {"target": ["Oslo", "Christiania"]}},
            "extra_info": {"split": split, "index": n},
        }
        for name in sets
        for n in range(2)
    ]


@pytest.fixture
def search_r1_files():
    files = find_benchmark("nq").training.files
    as_downloaded(files["train"], search_r1_rows(["nq", "hotpotqa"], "train"))
    as_downloaded(files["test"], search_r1_rows(SEARCH_SETS, "test"))
    as_downloaded(WIKIPEDIA, [{"id": "0", "contents": '"Oslo"\nOslo was once Christiania.'}])


@pytest.mark.parametrize("name", SEARCH_SETS)
def test_search_r1s_sets_take_their_own_rows_and_the_official_prompt(name, search_r1_files):
    def reply(task, messages):
        if len(messages) == 1:
            return "<search> oslo </search>"
        assert messages[-1].content == (
            '<information>Doc 1(Title: "Oslo") Oslo was once Christiania.</information>'
        )
        return "<answer> The Christiania. </answer>" if task.id.endswith("0") else "<answer>Rome"

    summary = evaluate(name, reply)
    assert (summary["tasks"], summary["benchmark"]["score"]) == (2, 0.5)
    (message,) = first_prompt(summary)
    assert message.content == f"Use <search> tags. Question: Where is {name} test 0?\n"
    assert ["BM25" in each for each in of_this_run(summary)] == [False, True]


def test_search_r1_allows_four_searches_and_then_only_the_answer(search_r1_files):
    def answering_at(turn):
        def reply(task, messages):
            is_due = len(messages) == 2 * turn - 1
            return "<answer>Oslo</answer>" if is_due else "<search>x</search><answer>Oslo</answer>"

        return evaluate("nq", reply)["benchmark"]["score"]

    assert (answering_at(5), answering_at(6)) == (1, 0)


def test_search_r1_on_real_questions_says_that_the_prompt_is_ours():
    data = kit.shared("data/musique/musique_ans_dev_slice.jsonl.gz")
    summary = evaluate("musique", data=data, env_args={"wikipedia": False})
    assert (summary["tasks"], summary["benchmark"]["score"]) == (160, 1)
    assert any("our own words" in each for each in of_this_run(summary))


def test_a_reply_without_tags_is_no_answer():
    with SearchR1() as env:
        env.reset(seed=0)
        observation, reward, terminated, *_ = env.step(env.task["answers"][0])
    assert ("no move" in observation, reward, terminated) == (True, 0, False)


def test_bfcl():
    summary = evaluate("bfcl", limit=3)
    assert summary["benchmark"]["score"] == 1
    assert of_this_run(summary) == ["It has 3 tasks, and the benchmark has 800."]


@pytest.mark.skipif(not shutil.which("chromium"), reason="it needs Chromium")
def test_miniwob():
    with forkgym.envs.MiniWoB() as env:
        tests = [task for task in env.load_tasks() if task["split"] == "test"]
    assert len(tests) == find_benchmark("miniwob").tasks
    summary = evaluate("miniwob", env_args={"kinds": ["click-link"]}, limit=1)
    assert summary["benchmark"]["score"] == 1
    assert "env_args.kinds is ['click-link'], which the protocol does not set." in of_this_run(
        summary
    )


@pytest.mark.worlds
def test_alfworld():
    shutil.unpack_archive(kit.shared("data/alfworld/valid_unseen_games.tar.xz"), "games")
    summary = evaluate("alfworld", data="games", limit=2)
    assert summary["benchmark"]["score"] == 1
    with forkgym.envs.ALFWorld(folder="games") as env:
        assert len(list(env.load_tasks())) == find_benchmark("alfworld").tasks


def test_an_endpoint_is_sent_the_protocols_sampling_and_its_errors_count_as_failures():
    sent = []

    def answer(path, body):
        sent.append(body)
        if "1 + 1" in body["messages"][0]["content"]:
            return faulty_server.chat(r"\boxed{2}")
        return 500, "down"

    with faulty_server.serve(answer) as url:
        summary = evaluate("math500", "m", base_url=url, data=SUMS[:2], server={"retries": 0})
    assert {(b["temperature"], b["top_p"], "tools" in b) for b in sent} == {(0.6, 0.95, False)}
    assert summary["benchmark"]["score"] == 0.5
    assert "4 episodes ended in an error, and count as failures." in of_this_run(summary)


def test_forkgyms_own_token_limit_does_not_pass_for_the_protocols():
    def differences(name, **settings):
        return of_this_run(evaluate(name, "m", base_url=url, data=SUMS[:2], **settings))[2:]

    with faulty_server.serve(lambda *_: faulty_server.chat("Let me", "length")) as url:
        assert differences("gsm8k") == [
            "2 episodes had a reply cut off at 8,192 tokens, a limit that the protocol does not "
            "set."
        ]
        changed, _ = differences("gsm8k", sampling={"max_tokens": 9})
        assert changed == "sampling.max_tokens is 9, which the protocol does not set."
        assert differences("math500") == []


def test_every_changed_setting_is_reported_and_no_mere_plumbing():
    as_downloaded(find_benchmark("gsm8k").data, SUMS)
    changed = {
        "sampling": {"temperature": 0.5, "max_tokens": 9},
        "max_turns": 3,
        "samples": 2,
        "cue": "Hurry.",
        "wrappers": [{"name": "format_penalty"}],
    }
    summary = evaluate("GSM8K", concurrency=2, seed=4, require="benchmark.score>=1", **changed)
    keys = [each.split()[0] for each in of_this_run(summary)[1:]]
    assert keys == (
        "cue max_turns samples sampling.max_tokens sampling.temperature wrappers.0.name".split()
    )
    assert summary["requirements"][0]["met"]
    again = forkgym.evaluate(Path(summary["out"], "config.toml"), out=summary["out"], quiet=True)
    assert again["benchmark"] == summary["benchmark"]


def test_training_by_name_keeps_off_the_test_split_and_its_model_is_scored_by_the_protocol(tiny):
    files = find_benchmark("gsm8k").training.files
    as_downloaded(files["train"], SUMS[:10])
    as_downloaded(files["test"], SUMS[9:])  # one row is in both
    small = {"sampling": {"max_tokens": 4}, "quiet": True}
    forkgym.sft(benchmark="gsm8k", model=tiny, max_turns=2, out="run", **small)
    seen = {tree.task["question"] for tree in forkgym.read_trees("run")}
    assert len(seen) == 8  # less one for validation
    assert seen.isdisjoint(row["question"] for row in SUMS[9:])
    summary = forkgym.evaluate(benchmark="gsm8k", model="run", **small)
    assert (summary["tasks"], summary["tasks_trained_on"]) == (3, 0)
    assert [each.split()[0] for each in of_this_run(summary)] == ["It", "sampling.max_tokens", "3"]
    assert forkgym.evaluate(model="run", quiet=True)["tasks"] == 3


def test_training_by_name_refuses_a_copy_that_may_be_the_test_set(tiny):
    for name, rows in {"test": SUMS[9:], "gsm8k": SUMS[9:], "gsm8k_train": SUMS[:9]}.items():
        Path(f"{name}.json").write_text(json.dumps(rows))
    small = {"benchmark": "gsm8k", "model": tiny, "sampling": {"max_tokens": 2}, "quiet": True}
    for data in ("test.json", "gsm8k.json", SUMS):
        with pytest.raises(UsageError, match="names no split"):
            forkgym.sft(data=data, **small)
    with pytest.raises(UsageError, match="would choose the checkpoint"):
        forkgym.sft(data="gsm8k_train.json", eval_data="test.json", **small)
    forkgym.sft(data="gsm8k_train.json", out="run", **small)
    assert len({tree.task.id for tree in forkgym.read_trees("run")}) == 8  # less one for validation


def test_a_benchmarks_episodes_are_held_out(tiny, caplog):
    as_downloaded(find_benchmark("math500").data, SUMS[:2])
    evaluate("math500", samples=1, out="scored")
    with pytest.raises(UsageError, match="nothing to imitate"):
        forkgym.sft(model=tiny, demonstrations="scored", quiet=True)
    assert "2 tasks of" in caplog.text
    done = kit.cli("export", "scored", "--format", "messages", "--out", "chats.jsonl")
    assert "2 of the tasks are held out" in done.stdout + done.stderr
    Path("train.json").write_text(json.dumps(SUMS[:2]))
    evaluate("gsm8k", data="train.json", out="teacher")
    forkgym.sft(model=tiny, demonstrations="teacher", out="run", quiet=True)
    assert len({tree.task.id for tree in forkgym.read_trees("run")}) == 2


def test_search_r1_trains_on_its_authors_mixture(tiny, search_r1_files):
    settings = {"validation": {"tasks": 0}, "tasks_per_step": 4, "sampling": {"max_tokens": 3}}
    forkgym.train(benchmark="popqa", model=tiny, algo="grpo", steps=1, out="run", **settings)
    ids = {tree.task.id for tree in forkgym.read_trees("run")}
    assert ids == {f"{name}-train_{n}" for name in ("nq", "hotpotqa") for n in range(2)}


@pytest.mark.parametrize(
    ("job", "settings", "cause"),
    [
        (forkgym.train, {"benchmark": "aime24"}, "no training split.*gsm8k"),
        (forkgym.evaluate, {"benchmark": "math-500"}, "Did you mean 'math500'"),
        (forkgym.evaluate, {"benchmark": "gsm8k", "agent": "a.py:f"}, "takes no agent"),
        (forkgym.evaluate, {"benchmark": "gsm8k", "sampels": 2}, "Did you mean 'samples'"),
    ],
)
def test_refusals_come_before_any_download(job, settings, cause):
    with pytest.raises(UsageError, match=cause):
        job(model="oracle", **settings)
    assert not Path("cache/benchmarks").exists()


def test_a_users_benchmark_runs_in_a_suite(monkeypatch):
    monkeypatch.setattr(catalogue, "_known", dict(catalogue._known))
    own = forkgym.Benchmark(
        name="own", title="Look-ups", protocol="ours", env="forkgym/Directory-v0", tasks=256
    )
    forkgym.register_benchmark(own)
    forkgym.register_benchmark(replace(own, name="own+"))
    with pytest.raises(UsageError, match="exists already"):
        forkgym.register_benchmark(replace(own, name="gsm8k"))
    envs = [{"benchmark": "own"}, {"benchmark": "own+", "limit": 2}]
    summary = forkgym.evaluate(envs=envs, model="oracle", out="suite", quiet=True)
    assert [len(run["benchmark"]["differences"]) for run in summary["runs"]] == [0, 1]
    assert "official score" in Path("suite/table.md").read_text()


class Unjudged(gymnasium.Env):
    """Pays for any reply, and does not say whether that is a success."""

    observation_space = action_space = gymnasium.spaces.Text(100)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return "Speak", {}

    def step(self, action):
        return "Thanks", 1.0, True, False, {}


@pytest.mark.parametrize(
    ("fields", "missing"),
    [
        ({"env": "forkgym/MultipleChoice-v0", "detail": "offical_success"}, "'offical_success'"),
        ({"env": f"{__name__}:Unjudged"}, "a success or failure"),
    ],
)
def test_a_score_that_no_episode_reports_is_not_zero(monkeypatch, fields, missing):
    monkeypatch.setattr(catalogue, "_known", {})
    forkgym.register_benchmark(forkgym.Benchmark(name="own", title="", protocol="ours", **fields))
    summary = evaluate("own", lambda *_: "Answer: A", limit=32, require="benchmark.score<=1")
    assert summary["mean_reward"] > 0
    assert summary["benchmark"]["score"] is None
    assert missing in summary["benchmark"]["differences"][0]
    assert not summary["requirements"][0]["met"]


def test_a_model_that_never_answers_scores_zero(search_r1_files):
    assert evaluate("nq", lambda *_: "Hm.")["benchmark"]["score"] == 0


def test_the_list_shows_every_name():
    listed = kit.cli("list").stdout.partition("Environments")[0].split()
    assert set(catalogue.benchmarks()) <= set(listed)


@pytest.mark.parametrize(("settings", "tasks"), [("samples = 2", 3), ("steps = 2", 12)])
def test_check_takes_a_benchmark_and_the_tasks_that_its_run_would(settings, tasks, capsys):
    files = find_benchmark("gsm8k").training.files
    as_downloaded(files["train"], SUMS[:9])
    as_downloaded(files["test"], SUMS[9:])
    Path("run.toml").write_text(f'benchmark = "gsm8k"\n{settings}\n')
    assert forkgym.check("run.toml", limit=1).passed
    assert f"1 of its {tasks} tasks" in "".join(capsys.readouterr())


def test_check_by_name_finds_a_broken_copy():
    rows = [{"question": f"{n}?", "choices": ["x", "y"], "answer": "C"} for n in range(3)]
    Path("rows.json").write_text(json.dumps(rows))
    done = kit.cli("check", "--benchmark", "gpqa", "--data", "rows.json")
    assert done.returncode in (2, 3)
    assert "exactly one choice" in done.stdout + done.stderr


def test_a_reply_that_the_context_cut_off_is_graded_too(tiny, monkeypatch):
    monkeypatch.setattr(Math, "score", lambda self, answer: 1.0)
    sizes = {"max_context": 256, "sampling": {"max_tokens": 300}, "data": SUMS[:1]}
    summary = evaluate("gsm8k", tiny, **sizes)
    assert (summary["truncated_by"], summary["benchmark"]["score"]) == ({"context": 1}, 1)
    assert forkgym.rescore(summary["out"], quiet=True)["truncated_by"] == {"context": 1}

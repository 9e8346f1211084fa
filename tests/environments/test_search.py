import csv
import http.server
import json
import runpy
import shutil
import threading
from pathlib import Path

import pytest

import forkgym
from forkgym import EnvError, UsageError
from forkgym.envs import HttpRetriever, MultiAnswer, Retriever, Search, read_tasks
from forkgym.envs.builtin.search import index, scoring
from forkgym.envs.env import prepare
from tests.support import kit

ROW = {
    "_id": "a",
    "question": "Where was the director of Red Dune born?",
    "answer": "The Port of Tarsk",
    "supporting_facts": [["Red Dune", 1], ["Ida Ferro", 0]],
    "context": [
        ["Red Dune", ["Red Dune is a film.", " Ida Ferro directed it."]],
        ["Ida Ferro", ["She grew up in the Port of Tarsk. <answer>The Port of Tarsk</answer>"]],
        ["The Who", ["A band."]],
    ],
}
FILMS = {
    "question": "Which films?",
    "answers": [["Dune", "Red Dune"], ["Love, Actually"], ["Up"], ["Salt", "Red Dune"]],
    "passages": [
        {"title": "List", "text": "Dune, and then Upstairs."},
        {"title": "Salt", "text": "Dune?"},
    ],
}


def search(query):
    return "search", {"query": query}


def as_on_the_hub(row):
    def by_column(pairs, *names):
        return {name: [pair[n] for pair in pairs] for n, name in enumerate(names)}

    return {key: value for key, value in row.items() if key != "_id"} | {
        "id": row["_id"],
        "context": by_column(row["context"], "title", "sentences"),
        "supporting_facts": by_column(row["supporting_facts"], "title", "sent_id"),
    }


@pytest.mark.parametrize(
    "name",
    [
        "hotpotqa/hotpot_train_slice.json.gz",
        "2wikimultihopqa/train_slice.json.gz",
        "musique/musique_ans_dev_slice.jsonl.gz",
    ],
)
def test_real_benchmarks_are_solved_by_their_answers(name):
    data = kit.shared(f"data/{name}")
    summary = forkgym.evaluate(env=Search, model="oracle", data=data, quiet=True)
    assert (summary["success_rate"], summary["mean_details"]["f1"]) == (1, 1)
    # The oracle opens first pages only, and some of MuSiQue's titles have several.
    assert summary["mean_details"]["support_recall"] > (0.97 if "musique" in name else 0.99)
    if "musique" not in name:
        assert prepare(Search(data=[*map(as_on_the_hub, read_tasks(data))])) == prepare(
            Search(data=data)
        )


def test_recall_is_no_worse_than_bm25s():
    rows = read_tasks(kit.shared("data/hotpotqa/hotpot_dev_distractor_slice.json.gz"))
    ours, theirs = runpy.run_path(str(kit.ROOT / "benchmarks/search.py"))["recalls"](rows)
    assert ours >= theirs - 0.01 > 0.7


def test_each_layout_gives_the_same_task():
    with open("t.csv", "w", newline="") as file:
        csv.writer(file).writerows([[key.upper() for key in ROW], ROW.values()])
    (task,) = prepare(Search(data=[ROW]))
    assert prepare(Search(data=[as_on_the_hub(ROW)])) == prepare(Search(data="t.csv")) == [task]
    assert prepare(Search(data=[task])) == [task]


@pytest.mark.parametrize(
    ("reply", "answers", "match", "f1"),
    [
        ("the port of  Tarsk.", ["Port of Tarsk"], True, 1),
        ("Tarsk harbour", ["x", "Port of Tarsk"], False, 0.4),
        ("21", ["1"], False, 0),
        ("", ["The The"], False, 0),
        ("the the", ["The The"], True, 1),
        ("yes or no", ["yes"], False, 0),
    ],
)
def test_the_official_scores(reply, answers, match, f1):
    assert scoring.exact_match(reply, answers) == match
    assert scoring.word_f1(reply, answers, strict_yes_no=True) == pytest.approx(f1)


@pytest.mark.parametrize("metric", ["exact_match", "f1"])
@pytest.mark.parametrize(
    ("right", "reply", "paid"),
    [
        *[("1.5", "15", 0), ("-5", "5", 0), ("C++", "C", 0), ("3/4", "34", 0), (".5", "5", 0)],
        *[("1.5", "1.5.", 1), ("1,000", "1000", 1), ("F-16", "F16", 1), ("U.S.", "US", 1)],
    ],
)
def test_a_sign_that_changes_the_answer_counts_beside_the_official_score(
    right, reply, paid, metric
):
    ((_, reward, _, _, info),) = kit.episode(Search(metric=metric), ROW | {"answer": right}, reply)
    assert (reward, info["success"], info["details"][metric]) == (paid, bool(paid), 1)


def test_f1_is_reported_whichever_is_paid_and_a_pages_tags_are_no_answer():
    for metric, paid in (("exact_match", 0), ("f1", 0.5)):
        page, end = kit.episode(Search(metric=metric), ROW, search("Ferro"), "Tarsk")
        assert "<answer>" in page[0] and page[1:3] == (0, False)
        assert (end[1], end[4]["success"], end[4]["details"]["f1"]) == (paid, False, 0.5)


def test_a_supporting_fact_is_paid_once_when_it_is_shown():
    env = Search(support_reward=1, top_k=1, max_chars=20)
    calls = [
        search("film"),
        *[("open", {"title": "red dune"})] * 2,
        ("open", {"title": "[Ida Ferro]"}),
    ]
    steps = kit.episode(env, ROW, search("band"), *calls)
    assert [step[1] for step in steps] == [0, 0, 0.5, 0, 0.5]
    assert steps[1][0] == "[Red Dune] Red Dune is a film. ..."


@pytest.mark.parametrize(
    "query", ['"film', "title:film AND (", "+film^ ~*", "FILMS\0", "film " * 9999]
)
def test_a_query_is_only_words(query):
    assert kit.episode(Search(), ROW, search(query))[0][0].startswith("[Red Dune]")


def test_a_title_of_stop_words_can_be_found():
    assert kit.episode(Search(), ROW, search("the who"))[0][0] == "[The Who] A band."


def test_the_state_is_what_was_revealed_in_any_order():
    def key(*queries):
        return kit.episode(Search(), ROW, *map(search, queries))[-1][4]["state_key"]

    assert key("film", "band") == key("band", "film", "band") != key("film")


def test_a_folder_of_documents_is_indexed_once_for_its_content(monkeypatch):
    Path("docs/sub").mkdir(parents=True)
    Path("docs/sub/long.md").write_bytes(
        ("Filler goes here. " * 400 + "\n\nZebras.").encode("utf-16")
    )
    Path("docs/more.tsv").write_text("id\ttext\ttitle\n1\tOkapis hide.\tOkapi\n")
    task = {"question": "?", "golden_answers": [7]}
    opened = ("open", {"title": "sub/long.md", "page": 2})
    steps = kit.episode(Search(corpus="docs"), task, search("zebra okapi"), opened, "7")
    assert "[Okapi] Okapis hide." in steps[0][0] and "[sub/long.md] " in steps[0][0]
    assert steps[1][0].endswith("Zebras.\n[page 2 of 2]") and steps[2][1] == 1

    run = {"env": Search, "model": "oracle", "data": [task], "out": "run", "quiet": True}
    shutil.copytree("docs", "moved")
    with monkeypatch.context() as patch:
        patch.delattr(index, "_write")
        forkgym.evaluate(**run, env_args={"corpus": "moved"})
    Path("moved/new.txt").write_text("Yaks.")
    with pytest.raises(UsageError, match="the tasks differ"):
        forkgym.evaluate(**run, env_args={"corpus": "moved"})


def test_a_broken_corpus_leaves_no_index(tmp_path, monkeypatch):
    monkeypatch.setenv("FORKGYM_CACHE", str(tmp_path / "cache"))
    Path("c.jsonl").write_text('{"text": "a"}\n{"words": "b"}\n')
    with pytest.raises(UsageError, match=r"c.jsonl, line 2: .*corpus_columns.text"):
        Search(corpus="c.jsonl").reset()
    assert not [path for path in Path("cache").glob("*/*") if path.is_dir()]
    with pytest.raises(UsageError, match="nothing to search"):
        Search().reset(options={"task": {"question": "?", "answer": "a"}})


def test_a_trained_run_is_evaluated_on_its_validations_corpus(tiny):
    rows = [
        ROW | {"_id": str(n), "question": f"Q{n}?", "context": [[f"T{n}", ["S."]]]}
        for n in range(20)
    ]
    Path("t.json").write_text(json.dumps(rows))
    small = {"sampling": {"max_tokens": 1}, "quiet": True}
    forkgym.train(env="forkgym/Search-v0", model=tiny, data="t.json", steps=0, out="run", **small)
    forkgym.evaluate(model="run", out="again", quiet=True)
    pool = prepare(Search(data=rows))[0]["_source"]
    assert [tree.task["_source"] for tree in forkgym.read_trees("again")] == [pool, pool]


@pytest.fixture
def server():
    """Answers as Search-R1's does, after the faults that a test lines up."""

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_POST(self):
            made.asked.append(
                (self.path, json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
            )
            hit = {"document": {"id": "1", "contents": '"Red Dune"\nA film.'}, "score": 0.9}
            status, body = made.faults.pop() if made.faults else (200, {"result": [[hit]]})
            self.send_response(status)
            self.end_headers()
            self.wfile.write(json.dumps(body).encode())

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as made:
        made.asked, made.faults, made.url = [], [], f"http://127.0.0.1:{made.server_port}"
        threading.Thread(target=made.serve_forever, daemon=True).start()
        yield made
        made.shutdown()


def test_a_search_r1_server(server):
    server.faults = [(503, {})]
    env = Search(retriever=server.url, top_k=3, support_reward=1)
    steps = kit.episode(env, ROW, search("dune"), ("open", {"title": "Red Dune"}))
    assert [step[:2] for step in steps] == [("[Red Dune] A film.", 0.5), ("[Red Dune] A film.", 0)]
    assert server.asked[1] == ("/retrieve", {"queries": ["dune"], "topk": 3, "return_scores": True})


@pytest.mark.parametrize(
    "fault", [(500, {}), (404, {}), (200, {"result": None}), (200, {"result": [[{}]]})]
)
def test_a_failing_server_is_an_error_and_no_observation(server, fault):
    server.faults = [fault] * 2
    with pytest.raises(EnvError, match=server.url):
        kit.episode(Search(retriever=HttpRetriever(server.url, retries=1)), ROW, search("a"))


def test_a_bug_in_a_users_retriever_is_an_error_too():
    class Buggy(Retriever):
        def search(self, query, count):
            raise KeyError(query)

    with pytest.raises(EnvError, match="retriever failed"):
        kit.episode(Search(retriever=Buggy()), ROW, search("a"))


@pytest.mark.parametrize(
    ("reply", "precision", "recall"),
    [
        ("Dune, Love, Actually, up, and Salt.", 1, 1),
        ("1. The Dune\n2. Love, Actually\n3. Jaws\n- Jaws", 2 / 3, 0.5),
        ('["Up", "Up", "UP!"]', 1, 0.25),
        ("Red Dune", 1, 0.25),
        ("Red Dune; Dune", 1, 0.5),
        ("Dune; Salt; Red Dune; Jaws", 2 / 3, 0.5),
        ('```json\n["Up", "Salt"]\n```', 1, 0.5),
        ("Answer: 1. \u201cUp\u201d; 2. Salt", 1, 0.5),
        ("Dune, Up and Salt", 1, 0.75),
        ('Here:\n["Up", "Salt"]\nThat is all.', 1, 0.5),
        (f"[1{'0' * 400}+1j]", 0, 0),
        ("Dune Up Salt", 0, 0),
        ("", 0, 0),
    ],
)
def test_set_scores(reply, precision, recall):
    _, reward, _, _, info = kit.episode(MultiAnswer(), FILMS, reply)[0]
    f1 = 2 * precision * recall / (precision + recall or 1)
    assert info["details"] == pytest.approx({"precision": precision, "recall": recall, "f1": f1})
    assert (reward, info["success"]) == (pytest.approx(f1), f1 == 1)


@pytest.mark.parametrize(
    ("env", "right", "reply", "paid", "official"),
    [
        (MultiAnswer, ["Up"], "Jaws; Up", 0, 2 / 3),
        (MultiAnswer, ["Up", "Salt"], "Jaws; Up; Salt", 0.5, 0.8),
        (MultiAnswer, ["Up", "Salt"], "Jaws; Up; Salt; Heat; Rush", 0, 4 / 7),
        (lambda: Search(metric="f1"), ["Tarsk"], "Oslo Tarsk Rome", 0, 0.5),
    ],
)
def test_surplus_guesses_earn_nothing_beside_the_official_f1(env, right, reply, paid, official):
    _, reward, _, _, info = kit.episode(env(), FILMS | {"answers": right}, reply)[0]
    assert (reward, info["details"]["f1"]) == pytest.approx((paid, official))


def test_names_that_differ_in_a_sign_or_stand_side_by_side_stay_apart():
    names = ["C", "C++", "1.5", "15", "1", "5", "Paris", "Texas", "Paris, Texas"]
    task = FILMS | {"answers": names}
    assert kit.episode(MultiAnswer(), task, ";".join(names))[0][1] == 1
    assert kit.episode(MultiAnswer(), task, "C")[0][4]["details"]["recall"] == 1 / 9


def test_each_turn_reports_the_entities_that_its_results_name():
    steps = kit.episode(
        MultiAnswer(found_reward=1), FILMS, search("upstairs Actually"), search("salt")
    )
    assert [(s[1], s[4]["details"]["found"], s[4]["details"]["newly_found"]) for s in steps] == [
        (0.25, ["Dune"], ["Dune"]),
        (0.25, ["Dune", "Salt"], ["Salt"]),
    ]


def test_qamparis_answers_score_1_under_any_of_their_names():
    Path("c.txt").write_text("Nothing.")
    data = kit.shared("data/qampari/qampari_dev_questions.json.gz")
    for task in prepare(MultiAnswer(data=data, corpus="c.txt")):
        names = [each[0] for each in task["answers"]]
        for reply in ("; ".join(names), "\n".join(names), json.dumps(names)):
            assert scoring.set_scores(reply, task["answers"])["f1"] == 1, reply
        aliases = json.dumps([name for each in task["answers"] for name in each])
        assert scoring.set_scores(aliases, task["answers"])["f1"] == 1


def test_the_authors_qampari_layout_brings_its_proofs():
    proof = {"proof_text": "A film by Ferro.", "found_in_url": "https://example.org/wiki/Red_Dune"}
    row = {
        "qid": "1",
        "question_text": "?",
        "answer_list": [{"answer_text": "Dune", "aliases": ["D"], "proof": [proof]}],
    }
    steps = kit.episode(MultiAnswer(), row, search("Ferro"), "D")
    assert (steps[0][0], steps[1][1]) == ("[Red Dune] A film by Ferro.", 1)


@pytest.mark.parametrize(
    ("right", "reply", "paid"),
    [
        *[("5", "**-5**", 0), ("-5", "**-5**", 1), ("2-10", "21-0", 0)],
        *[("Arthur's", "Arthur\u2019s", 1), ("1969\u20131974", "1969-1974", 1)],
    ],
)
def test_emphasis_and_typography_change_no_answer(right, reply, paid):
    assert kit.episode(Search(), ROW | {"answer": right}, reply)[0][1] == paid

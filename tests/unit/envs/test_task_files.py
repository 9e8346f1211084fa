"""Every format, as people save it, gives the same tasks or says where it is broken."""

import gzip
import json
from pathlib import Path

import pyarrow
import pyarrow.parquet
import pytest

import forkgym
from forkgym import Task, UsageError
from forkgym.envs import Math, Search, read_tasks
from forkgym.envs.data import fields, tasks
from forkgym.envs.data.rows import read_rows
from forkgym.envs.env import prepare
from tests.support import kit

ROWS = [
    {"id": "007", "question": 'Is "a, b"; é\nright?', "answer": "3.10"},
    {"id": "8", "question": "NA", "answer": "42"},
]
CSV = 'id,question,answer\n007,"Is ""a, b""; é\nright?",3.10\n8,NA,42\n'
SEMICOLONS = 'id;question;answer\n007;"Is ""a, b""; é\nright?";3.10\n8;NA;42\n'
LINES = "".join(json.dumps(row) + "\n" for row in ROWS)
SAVED = {
    "plain.csv": CSV,
    "semicolons.csv": SEMICOLONS,
    "hinted.csv": "sep=;\n" + SEMICOLONS,
    "tabs.tsv": CSV.replace(",", "\t").replace("a\t b", "a, b"),
    "title.csv": "My tasks\n\n" + CSV,
    "padded title.csv": "My tasks;;\n;;\n" + SEMICOLONS + ";;\n",
    "wide title.csv": "Exported,May 3,2026\n" + CSV,
    "spaces.csv": CSV.replace("id,question,answer", " ID , question, answer "),
    "joined.csv": CSV.replace("8,NA", "\ufeffid,question,answer\n8,NA"),
    "index.csv": "," + CSV.replace("007", "0,007").replace("8,NA", "1,8,NA"),
    "trailing.csv": CSV.replace("answer", "answer,").replace("3.10", "3.10,"),
    "csv without a suffix": CSV,
    "lines.jsonl": "\n" + LINES + '{"id": null, "question": ""}\n',
    "lines.json": LINES,
    "array.jsonl": json.dumps(ROWS, indent=2),
    "array.json": json.dumps(ROWS),
    "pretty.jsonl": "\n".join(json.dumps(row, indent=1) for row in ROWS),
    "wrapped.json": json.dumps({"version": 1, "data": ROWS}),
    "by id.json": json.dumps({r["id"]: {k: r[k] for k in ("question", "answer")} for r in ROWS}),
    "columns.json": json.dumps({key: [row[key] for row in ROWS] for key in ROWS[0]}),
    "pandas.json": json.dumps({key: {n: r[key] for n, r in enumerate(ROWS)} for key in ROWS[0]}),
}


def read(name, data, **options):
    Path(name).write_bytes(data.encode() if isinstance(data, str) else data)
    return read_tasks(name, **options)


@pytest.mark.parametrize("name", SAVED)
def test_a_saved_file_gives_the_clean_files_tasks(name):
    text = SAVED[name]
    windows = text.replace("\n", "\r\n")
    for data in (text, windows.encode("utf-8-sig"), gzip.compress(windows.encode("utf-16"))):
        assert read(name, data) == ROWS


@pytest.mark.parametrize(
    ("name", "data", "message"),
    [
        ("t.csv", CSV + "9,a, b,1\n", "t.csv, line 5: the row has 4 cells"),
        ("t.csv", CSV + "9,a\n", "line 5: the row has 2 cells"),
        ("t.csv", CSV + '9,"a,1\n10,b,2\n', "line 5: a quote is not closed"),
        ("t.csv", "question,answer,answer\na,1,2", "line 1: the column 'answer' occurs 2"),
        ("t.csv", "question\nIs it a, or b?\nOr c, then?", "line 2: the row has 2 cells"),
        ("t.csv", CSV.encode("cp1252"), "line 2: this is not UTF-8"),
        ("t.csv", CSV.encode("utf-16-le"), "line 1: this is not UTF-8"),
        ("t.csv", "question,answer\n", "holds no tasks"),
        ("t.json", '[{"a": 1},\n{"a": 2},\n{"a": }]', "line 3: this is not valid JSON"),
        ("t.json", '[{"a": 1},\n{"a": 2},\n', "line 2: this is not valid JSON"),
        ("t.json", '[{"a": 1},\n"b"]', "line 2: found"),
        ("t.json", '{"q": [1, 2], "a": [1]}', "differ in length"),
        ("t.jsonl.gz", gzip.compress(LINES.encode(), mtime=0)[:-9], "Cannot read t.jsonl.gz"),
        ("t.xlsx", b"PK\x03\x04rest", "t.xlsx cannot be read as a workbook"),
        ("t.xls", b"\xd0\xcf\x11\xe0rest", "Save it as .xlsx"),
        ("t.json", '[{"a": 1}\n{"a": 2}]', "line 2: .* Expecting a comma"),
        ("t.json", '{"easy": [{"a": 1}], "hard": [{"a": 2}]}', "under each of"),
        ("t.parquet", b"PAR1 cut off", "not a whole Parquet file"),
    ],
)
def test_a_broken_file_is_refused_with_its_place(name, data, message):
    with pytest.raises(UsageError, match=message):
        read(name, data)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"])
def test_a_byte_order_mark_names_the_encoding(encoding):
    assert read("t.csv", ("\ufeff" + CSV).encode(encoding)) == ROWS


def test_a_single_column_beside_the_index_of_pandas():
    assert read("t.csv", "\tquestion\n0\tWhy?\n") == [{"question": "Why?"}]


def test_columns_that_a_folder_of_tasks_lacks_are_refused():
    Path("tasks/one").mkdir(parents=True)
    Path("tasks/one/task.md").write_text("Do it.")
    with pytest.raises(UsageError, match="no column 'Frage'"):
        read_tasks("tasks", columns={"question": "Frage"})


@pytest.mark.parametrize("mark", ";|\t")
def test_a_single_column_keeps_the_punctuation_in_its_cells(mark):
    questions = [f"Stop{mark} then go", f"Go{mark} then stop"]
    tasks = read("t.csv", "\n".join(["question", *questions]))
    assert [task["question"] for task in tasks] == questions


def test_tabs_without_quoting_keep_their_quotes():
    assert read("t.tsv", 'question\tanswer\n"Help" is by?\tx\n')[0]["question"] == '"Help" is by?'


def test_a_cell_that_looks_like_a_name_does_not_become_the_header():
    assert len(read("t.csv", "q,a\nFirst?,x\nWhich word?,answer\n")) == 2


def test_the_size_limit_holds_after_unpacking(monkeypatch):
    monkeypatch.setattr(tasks, "MAX_BYTES", 2**20)
    with pytest.raises(UsageError, match="over the limit of 1 MiB"):
        read("t.jsonl.gz", gzip.compress(LINES.encode() * 10_000))


@pytest.mark.parametrize(("letter", "encoding"), [("\u4e2d", "utf-8"), ("a", "utf-32")])
def test_the_size_limit_counts_bytes(monkeypatch, letter, encoding):
    monkeypatch.setattr(tasks, "MAX_BYTES", 2**20)
    assert read("t.csv", f"question\n{letter * 200_000}".encode(encoding))
    with pytest.raises(UsageError, match="over the limit of 1 MiB"):
        read("t.csv", f"question\n{letter * 400_000}".encode(encoding))


def test_a_streamed_file_is_limited_by_the_bytes_of_a_line_or_a_document(monkeypatch):
    monkeypatch.setattr("forkgym.envs.data.text.MAX_BYTES", 2**20)
    monkeypatch.setattr("forkgym.envs.data.json_files.MAX_BYTES", 2**20)
    line = json.dumps({"text": "\u4e2d" * 200_000}, ensure_ascii=False)
    Path("lines.jsonl").write_text(f"{line}\n{line}", "utf-8")
    assert len(list(read_rows("lines.jsonl"))) == 2
    for text in (f"{line}{line}", f"[{line},\n{line}]"):
        Path("long.json").write_text(text, "utf-8")
        with pytest.raises(UsageError, match="over the limit of 1 MiB"):
            list(read_rows("long.json"))


@pytest.mark.parametrize("name", ["plain.csv", "array.json"])
def test_a_legacy_code_page_is_read_only_by_its_name(name):
    text = SAVED[name].replace("\\u00e9", "é")
    with pytest.raises(UsageError, match="--set encoding=cp1252"):
        read(name, text.encode("cp1252"))
    assert read_tasks(name, encoding="cp1252") == ROWS
    with pytest.raises(UsageError, match="Unknown encoding 'ansi-ish'"):
        read_tasks(name, encoding="ansi-ish")
    assert read(name, text.encode("utf-8-sig"), encoding="cp1252") == ROWS
    with pytest.raises(UsageError, match="would garble"):
        read(name, text, encoding="cp1252")


def test_no_rows_of_a_json_object_are_dropped_without_a_word(caplog):
    by_column = {"hint": {"0": "h"}, "question": {"0": "a", "1": "b"}}
    assert [task["question"] for task in read("t.json", json.dumps(by_column))] == ["a", "b"]
    assert read("t.json", json.dumps({"data": ROWS, "extra": ROWS})) == ROWS
    assert "['extra'] are left out" in caplog.text


@kit.SANDBOX
def test_parquet():
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(ROWS), "t.parquet")
    assert read_tasks("t.parquet") == ROWS
    table = pyarrow.table({"question": ["a", "b"], "answer": [7.0, float("nan")]})
    pyarrow.parquet.write_table(table, "gap.parquet")
    assert prepare(Math(), read_tasks("gap.parquet")[:1])[0]["answers"] == ["7"]
    with pytest.raises(UsageError, match="row 2: 'answer' is empty"):
        prepare(Math(), read_tasks("gap.parquet"))


@kit.SANDBOX
def test_a_hugging_face_data_set_by_config_and_split(tmp_path, monkeypatch):
    monkeypatch.setenv("HF_DATASETS_CACHE", str(tmp_path / "cache"))
    Path("set").mkdir()
    for split, row in zip(("train", "test"), ROWS, strict=True):
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist([row]), f"set/{split}.parquet")
    files = [{"split": split, "path": f"{split}.parquet"} for split in ("train", "test")]
    card = json.dumps({"configs": [{"config_name": "main", "data_files": files}]})
    Path("set/README.md").write_text(f"---\n{card}\n---\n")
    assert read_tasks("hf:./set:main:test") == read_tasks("hf:./set:test") == ROWS[1:]
    assert [task.split for task in read_tasks("hf:./set:main")] == ["train", "test"]
    with pytest.raises(UsageError, match="Did you mean 'test'"):
        read_tasks("hf:./set:main:tset")
    summary = forkgym.evaluate(env=Math, model="oracle", data="hf:./set:test", quiet=True)
    assert (summary["tasks"], summary["success_rate"]) == (1, 1)


@kit.SANDBOX
def test_names_in_another_case_and_numbers_for_text():
    rows = read("t.jsonl", '{"ID": 5, "Question": 12, "ANSWER": 3.10, "Split": "Test"}')
    assert prepare(Math(), rows) == [
        {"id": "5", "split": "Test", "question": "12", "answers": ["3.10"]}
    ]
    task = Task({"Entry Point": "f", "n": 1})
    assert (task["entry_point"], task.get("N"), "N" in task) == ("f", None, False)


@kit.SANDBOX
def test_columns_are_mapped_and_a_missing_one_says_how():
    rows = read("t.jsonl", '\n{"Frage": "1+1?", "answer": "no", "result": {"value": 2}}')
    with pytest.raises(UsageError, match=r"t.jsonl, line 2: .* columns.question=NAME"):
        prepare(Math(), rows)
    columns = {"question": "frage", "answer": "result.value"}
    run = {"env": Math, "model": lambda *_: "2", "data": "t.jsonl", "quiet": True}
    assert forkgym.evaluate(**run, columns=columns)["success_rate"] == 1
    with pytest.raises(UsageError, match="Did you mean 'Frage'"):
        read_tasks("t.jsonl", columns={"question": "Frge"})


@kit.SANDBOX
def test_a_mapped_column_wins_and_a_misspelt_field_is_refused():
    row = {"question": "?", "answer": "7", "gold": ["4", "5"], "context": "Text."}
    read("t.jsonl", json.dumps(row))
    for env in (Math(), Search()):
        (task,) = prepare(env, read_tasks("t.jsonl", columns={"answers": "gold"}))
        assert task["answers"] == ["4", "5"]
        with pytest.raises(UsageError, match=r"columns.anwser .* Did you mean 'answer'"):
            prepare(env, read_tasks("t.jsonl", columns={"anwser": "gold"}))


@pytest.mark.parametrize(
    "cell", ["['a' 'b']", """["O'Neil" 'Bob']""", "['a, b' 'c']", "[1 2]", "[array(['a'])]"]
)
def test_a_list_as_numpy_prints_it_is_refused(cell):
    with pytest.raises(UsageError, match=r"line 2: .* as NumPy prints it"):
        prepare(Search(), read("t.tsv", f"question\tanswers\n?\t{cell}"))


def test_a_saved_data_set_with_single_precision():
    import datasets

    table = pyarrow.table({"answer": pyarrow.array([1234.56], "float32")})
    datasets.Dataset(table).save_to_disk("saved")
    assert read_tasks("hf:saved") == [{"answer": 1234.56}]


@kit.SANDBOX
def test_a_runs_columns_hold_for_other_data_too(tiny):
    read("t.csv", "question,final,answer\n" + "".join(f"{n}?,8,999\n" for n in range(4)))
    small = {"model": tiny, "sampling": {"max_tokens": 1}, "steps": 0, "quiet": True}
    forkgym.train(
        env="forkgym/Math-v0", data="t.csv", columns={"answer": "final"}, out="run", **small
    )
    for out, data in (("held", None), ("other", "t.csv")):
        forkgym.evaluate(model="run", data=data, out=out, quiet=True)
        assert next(forkgym.read_trees(out)).task["answers"] == ["8"]


def test_columns_that_datasets_stores_as_json_keep_their_values(tmp_path, monkeypatch):
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path / "cache")
    rows = [{"answer": 7, "stock": {"bolts": 7}}, {"answer": "nuts", "stock": {"nuts": 0}}]
    Path("set").mkdir()
    Path("set/train.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    assert read_tasks("hf:./set:train") == rows


def test_a_cached_config_is_read_offline(tmp_path, monkeypatch):
    import datasets

    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path / "cache")
    monkeypatch.setattr("datasets.config.HF_HUB_OFFLINE", True)
    Path("sums").mkdir()
    Path("sums/rows.jsonl").write_text('{"question": "?"}\n')
    files = [{"split": "test", "path": "rows.jsonl"}]
    configs = [{"config_name": name, "data_files": files} for name in ("main", "hard")]
    Path("sums/README.md").write_text(f"---\n{json.dumps({'configs': configs})}\n---\n")
    datasets.load_dataset("./sums", "main")
    (tmp_path / "cache/sums").rename(tmp_path / "cache/own___sums")  # as if from the hub
    assert read_tasks("hf:own/sums:main") == [{"question": "?", "split": "test"}]


@pytest.mark.parametrize(("cell", "value"), [("FALSE", False), ("", False), (" true", True)])
def test_a_flag_in_a_table_is_read_as_written(cell, value):
    assert fields.flag(forkgym.Task(strict=cell), "strict") is value


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (",question,answer\ntrain,a,1\ntest,b,2\n", "line 2: 'train' is in a first column"),
        ("question,answer\n1+1,2\n2+2,4\nTotal,6\n", "line 4: the last row looks like a total"),
    ],
)
def test_cells_that_would_be_lost_or_become_a_task_are_refused(text, message, tmp_path):
    (tmp_path / "t.csv").write_text(text)
    with pytest.raises(UsageError, match=message):
        read_tasks(tmp_path / "t.csv")


def test_a_task_whose_cells_are_usual_names_is_no_header(tmp_path):
    (tmp_path / "t.csv").write_text("message,intent,set\nHi,greeting,train\nHow?,question,test\n")
    assert [row["message"] for row in read_tasks(tmp_path / "t.csv")] == ["Hi", "How?"]


def test_rows_under_any_key_keep_their_files_split(tmp_path):
    rows = '[{"question": "a"}, {"question": "b"}]'
    (tmp_path / "t.json").write_text(f'{{"name": "quiz", "split": "test", "problems": {rows}}}')
    assert read_tasks(tmp_path / "t.json") == [{"question": q, "split": "test"} for q in "ab"]

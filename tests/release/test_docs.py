"""The manual's Python runs, its commands and configs are real, and its links lead somewhere."""

import re
import shlex
import shutil
import tomllib
from importlib.resources import files
from pathlib import Path

import pytest
import typer

import forkgym
from forkgym.envs import MCP
from forkgym.harness.cli.main import app
from forkgym.harness.config.schema import EvalConfig, TrainConfig
from forkgym.harness.config.values import parse_assignments
from tests.support import kit, toy
from tests.support.faulty_server import chat, serve

pytestmark = pytest.mark.long

PAGES = sorted([*kit.ROOT.glob("*.md"), *kit.ROOT.glob("docs/**/*.md")])
STOCK = kit.ROOT / "examples/stock"
KEYS = {*TrainConfig.model_fields, *EvalConfig.model_fields, "envs", "models", "project"}


def blocks(language):
    return [
        pytest.param(code, id=f"{page.stem}-{number}")
        for page in PAGES
        for number, code in enumerate(
            re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.S)
        )
    ]


@pytest.fixture(scope="module")
def first_run(tiny, tmp_path_factory):
    env, out = f"{STOCK}/stock.py:demo/Stock-v0", tmp_path_factory.mktemp("first")
    small = {"steps": 1, "tasks_per_step": 1, "sampling": {"max_tokens": 2}, "quiet": True}
    return forkgym.train(env=env, model=tiny, out=out, **small)["out"]


def trains(kind):
    def use(part, request):
        settings = {"growth": {"episodes": 8}} | {kind: part}
        return toy.one_step(request.getfixturevalue("toy"), kind, **settings)[1][0]["grad_norm"] > 0

    return use


def answers(agent, request):
    with serve(lambda *_: chat("7.")) as url:
        rows = [{"question": "?", "answer": "7"}]
        return forkgym.evaluate(agent=agent, data=rows, model="m", base_url=url)["success_rate"]


def analyses(env, request):
    code = ("python", {"code": "print(open('data.csv').read())"})
    steps = kit.episode(env(), {"table": "7", "question": "?", "answer": "7"}, code, "7")
    return (steps[0][0].strip(), steps[1][1]) == ("7", 1)


def scores(scorer, request):
    env = MCP(server=kit.env_args("forkgym/MCP-v0")["server"], scorer=scorer)
    return kit.episode(env, {"question": "?", "item": "nuts"}, "7")[0][1] == 1


# What a block defines is put to use.
def teaches(note, request):
    tasks = [{"id": number, "hint": "Read a."} for number in range(8)]
    _, (row,) = toy.one_step(
        request.getfixturevalue("toy"), "hinted", algo="opsd", note=note, data=tasks
    )
    return row["taught_share"] > 0


USES = {
    "Brevity": trains("credit"),
    "AnswerChance": trains("credit"),
    "reinforce": trains("loss"),
    "hint": teaches,
    "hopeful": trains("shaping"),
    "twice": trains("growth"),
    "agent": answers,
    "Analyst": analyses,
    "score": scores,
    "Stock": lambda env, _: forkgym.check(env, quiet=True).passed,
    "Docker": lambda kind, _: "--network=none" in kind().python(forkgym.envs.Limits()),
}


def with_tools_in_its_template():
    tokenizer = kit.tokenizer((files("trl") / "chat_templates/qwen3.jinja").read_text())
    tokenizer.eos_token, tokenizer.pad_token = "<|im_end|>", "<|eos|>"
    tokenizer.save_pretrained("model")
    kit.model(vocab_size=len(tokenizer), max_position_embeddings=2**13).save_pretrained("model")
    return "model"


@pytest.mark.parametrize("code", blocks("python"))
def test_python(code, tiny, first_run, request, monkeypatch):
    shutil.copy(STOCK / "tasks.jsonl", ".")
    shutil.copytree(first_run, "runs/first", symlinks=True)
    small = {"steps": 1, "tasks_per_step": 1, "sampling": {"max_tokens": 2}}
    if "forkgym.train(" in code:
        train = forkgym.train
        monkeypatch.setattr(forkgym, "train", lambda **given: train(**given | small))
    if "GRPOConfig" in code:
        tiny = with_tools_in_its_template()
        sizes = "max_completion_length=2, num_generations=2, per_device_train_batch_size=2"
        code = code.replace('"out"', f'"out", max_steps=1, use_cpu=True, bf16=False, {sizes}')
    code = re.sub(r"(HuggingFaceTB|Qwen)/[\w.-]+", tiny, code)
    names = {"__name__": "__main__"}
    with monkeypatch.context() as patch:  # a task file is looked for beside the class's file
        patch.setattr("__main__.__file__", str(Path("page.py").absolute()), raising=False)
        exec(code, names)
    for name in re.findall(r"^(?:class|def|async def) (\w+)", code, re.M):
        assert USES[name](names[name], request)


@pytest.mark.parametrize("code", blocks("sh"))
def test_commands_have_their_flags(code):
    commands = typer.main.get_command(app).commands
    for line in re.findall(r"\bforkgym ([a-z].*)", code.replace("\\\n", "")):
        name, *words = shlex.split(line, comments=True)
        given = commands[name].make_context(name, words).params
        assert parse_assignments(given.get("assignments") or ()).keys() <= KEYS
        assert all((kit.ROOT / file).exists() for file in re.findall(r"examples/[\w./]+", line))


@pytest.mark.parametrize("code", blocks("toml"))
def test_configs_have_real_keys(code):
    assert tomllib.loads(code).keys() <= KEYS


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links(page):
    prose = re.sub(r"```.*?```|`[^`]*`", "", page.read_text(), flags=re.S)
    for file, anchor in re.findall(r"]\((?!http)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / file if file else page
        assert target.exists()
        titles = re.findall(r"^#+ (.*)", target.read_text(), re.M) if anchor else [""]
        assert anchor in [re.sub(r"[^\w -]", "", t.lower()).replace(" ", "-") for t in titles]

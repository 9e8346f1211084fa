"""What counts as a key, and what does not."""

import json

import pytest

from forkgym import EnvError, Message, UsageError
from forkgym.core import redaction
from forkgym.core.errors import describe
from forkgym.core.redaction import masked_pieces, masked_result, remember_secrets, without_secrets
from forkgym.harness.config.secret_settings import accept_secrets

KEY = "9f3a1c7e5b2d8046"


@pytest.fixture(autouse=True)
def _knows_no_secret(monkeypatch):
    monkeypatch.setattr(redaction, "_known", set())


def filled(template, key):
    return json.loads(json.dumps(template).replace("KEY!", key))


@pytest.mark.parametrize(
    "template",
    [
        *({name: "KEY!"} for name in ("api_key", "apiKey", "PGPASSWORD", "token", "serper_key")),
        {"wrappers": [{"name": "mine", "judge": {"hf_token": "KEY!", "model": "m"}}]},
        {"headers": {"X-Custom": "KEY!", "Accept": "application/json"}},
        {"headers": [["Authorization", "Bearer KEY!"]]},
        {"extra_body": {"credentials": {"id": "KEY!", "region": "eu-west-1"}}},
        {"args": ["--api-key", "KEY!", "--max-model-len", "4096", "--hf-token=KEY!"]},
        {"command": ["env", "BRAVE_API_KEY=KEY!", "npx", "-H", "X-Api-Key: KEY!"]},
        {"command": "server --token KEY! --header 'Authorization: Basic KEY!' --port 80"},
        {"command": ["server", "--config", '{"apiKey": "KEY!", "depth": 2}']},
        {"url": "postgresql://postgres:KEY!@db:5432/postgres"},
        {"url": "https://KEY!@host/path"},
        {"url": "https://host/find?q=1&key=KEY!&page=2"},
        {"command": ["server", "--url=https://host/mcp?tavilyApiKey=KEY!"]},
        {"database": "Server=db;Password=KEY!;Database=shop"},
    ],
)
def test_a_key_is_left_out_and_all_around_it_stays(template):
    stored = without_secrets(filled(template, KEY))
    assert stored == filled(template, "<secret>") == without_secrets(stored)
    assert str(EnvError(f"{KEY} was refused.")) == "<secret> was refused."
    with pytest.raises(UsageError, match=f"Give --set env_args.{next(iter(template))}"):
        accept_secrets({"env_args": stored})


def test_a_plain_password_a_number_and_a_known_prefix_are_left_out():
    given = {"password": "postgres", "db_password": 123456, "login": f"sk-{KEY}"}
    assert without_secrets(given) == dict.fromkeys(given, "<secret>")
    assert str(EnvError("postgres is down")) == "postgres is down"


def test_ordinary_settings_stay():
    given = {
        "max_tokens": 100_000,
        "token": 50256,
        "answer_key": "1A2B3C4D5A6B7C8D",
        "sort_key": "created_at_2024",
        "label_key": "ground_truth_label_column",
        "text_key": "sentence1",
        "api_key_env": "MY_KEY",
        "api_key": "",
        "password": "<none>",
        "eos_token": "<|reserved_special_token_0|>",
        "stop_token": "END_OF_TURN",
        "secret": "elephant",
        "tokenizer": "Qwen/Qwen3-0.6B",
        "revision": KEY,
        "credentials": "/home/me/a1b2c3d4.json",
        "criteria": {"asks_for_password": "Did the agent ask for it?"},
        "columns": {"password": "column_3"},
        "url": "ssh://git@host/sk-learn-and-other-tools?sort=key&mail=me@host",
        "args": ["--max-num-batched-tokens", "100000", "--tokenizer", "a1b2c3d4e5f6"],
        "system_prompt": "Keep the password in <secret></secret> tags. A key: anything.",
    }
    assert without_secrets(given) == given
    accept_secrets(given)


def test_an_error_is_masked_for_a_variables_key_and_for_one_that_no_setting_holds(monkeypatch):
    monkeypatch.setenv("SHOP_API_KEY", "made/up-by-hand")
    monkeypatch.setenv("MINE", "another-made-up-1")
    remember_secrets({"token_env": "MINE"})
    error = ValueError(f"made%2Fup-by-hand another-made-up-1 http://host/?key={KEY}&token=VALUE")
    assert describe(error) == "ValueError: <secret> <secret> http://host/?key=<secret>&token=VALUE"


def test_a_key_is_masked_across_tokens():
    remember_secrets({"api_key": KEY})
    pieces = ["Use", f" {KEY[:3]}", KEY[3:9], f"{KEY[9:]}.", ""]
    assert masked_pieces(pieces) == ["Use", " <secret>", "", ".", ""]


@pytest.mark.parametrize(
    "settings",
    [
        {"headers": [["X-API-Key", "9f3a1c7e5b2d9f3a"]]},
        {"api_key": {"value": "9f3a1c7e5b2d9f3a"}},
        {"password": "correct horse 9f3a staple"},
        {"dsn": "UID=sa;PWD=S3cr3t!9f3a"},
        {"db": {"pass": "S3cr3t!9f3a"}},
    ],
)
def test_a_key_in_a_pair_a_table_or_a_connection_string_is_hidden(settings):
    assert "9f3a" not in str(without_secrets(settings))


def test_settings_that_only_look_like_keys_are_kept():
    settings = {"stop_token": "###STOP###", "s3_key": "data/2024q1/gold.json"}
    assert without_secrets(settings) == settings


def test_a_games_secret_reaches_the_model():
    assert without_secrets({"secret": "7f3a9c1e5b2d77"}) == {"secret": "<secret>"}
    assert masked_result(Message("tool", "7f3a9c1e5b2d77")).content == "7f3a9c1e5b2d77"

"""What is set up for OpenAI reaches no other server. All servers here are local."""

import contextlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest

import forkgym
from forkgym import Message, UsageError
from forkgym.core.concurrency import run_sync
from forkgym.core.llm_client.credentials import Credentials
from forkgym.core.llm_client.settings import ServerSettings
from forkgym.envs.chat_model import ChatModel
from tests.support.envs import Counter
from tests.support.faulty_server import chat
from tests.support.hosted import BACKENDS, said

IN_EVERY_API = {
    **chat("3"),
    "content": [{"type": "text", "text": "3"}],
    "stop_reason": "end_turn",
    "output": [said("3", None)],
    "status": "completed",
}


@pytest.fixture(autouse=True)
def _set_up_for_the_sdks(monkeypatch):
    for name in ("API_KEY", "ADMIN_KEY", "ORG_ID", "PROJECT_ID"):
        monkeypatch.setenv(f"OPENAI_{name}", f"secret-{name}")
    monkeypatch.setenv("OPENAI_CUSTOM_HEADERS", "X-Gateway: secret-gateway")
    for name in ("API_KEY", "AUTH_TOKEN"):
        monkeypatch.setenv(f"ANTHROPIC_{name}", f"secret-anthropic-{name}")
    monkeypatch.setenv("ANTHROPIC_CUSTOM_HEADERS", "X-Api-Key: secret-custom")
    monkeypatch.setenv("MY_KEY", "my-own-key")


@contextlib.contextmanager
def listening(status=200, location=None):
    """A server's address, and a list of the headers of each request that it gets."""
    heard = []

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            self.rfile.read(int(self.headers.get("Content-Length", 0)))
            heard.append(str(self.headers))
            self.send_response(status)
            self.send_header("Content-Type", "application/json")
            if location:
                self.send_header("Location", location + self.path.removeprefix("/v1"))
            self.end_headers()
            self.wfile.write(json.dumps(IN_EVERY_API).encode())

        do_GET = do_POST

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}/v1", heard
        finally:
            server.shutdown()


def play(backend="openai", **settings):
    assert forkgym.run(Counter, "m", {}, backend=backend, **settings).success


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_policy_and_a_judge_send_another_server_nothing_secret(monkeypatch, backend):
    monkeypatch.setenv("OPENAI_CUSTOM_HEADERS", "X-Gateway: secret-1\nauthorization: secret-2")
    with listening() as (url, heard):
        play(backend, base_url=url)
        judge = ChatModel(model="m", backend=backend, base_url=url)
        run_sync(judge.reply([Message("user", "?")], seed=0))
    assert len(heard) == 3 and "secret" not in "".join(heard)


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_named_key_is_sent_alone(backend):
    with listening() as (url, heard):
        play(backend, base_url=url, server={"api_key_env": "MY_KEY"})
    assert all("Bearer my-own-key" in each and "secret" not in each for each in heard)


def test_the_server_in_openai_base_url_gets_all_but_a_redirect_from_it_nothing(monkeypatch):
    with listening() as (other, redirected), listening(307, other) as (url, heard):
        monkeypatch.setenv("OPENAI_BASE_URL", url)
        play()
    for secret in ("Bearer secret-API_KEY", "secret-ORG_ID", "secret-gateway"):
        assert all(secret in each for each in heard)
    assert len(redirected) == 2 and "secret" not in "".join(redirected)


def test_the_server_in_anthropic_base_url_gets_anthropics_key_alone(monkeypatch):
    with listening() as (other, redirected), listening(307, other) as (url, heard):
        monkeypatch.setenv("ANTHROPIC_BASE_URL", url.removesuffix("/v1"))
        play("anthropic")
    for expected in ("secret-anthropic-API_KEY", "secret-custom", "anthropic-version"):
        assert all(expected in each for each in heard)
    assert "secret-API_KEY" not in "".join(heard)
    assert len(redirected) == 2 and "secret" not in "".join(redirected)


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_secret_header_reaches_its_server_and_no_file(backend):
    server = {"headers": {"X-Team": "blue"}, "headers_env": {"X-Api-Key": "MY_KEY"}}
    with listening() as (other, redirected), listening(307, other) as (url, heard):
        settings = {"backend": backend, "base_url": url, "server": server}
        forkgym.evaluate(env=Counter, model="m", data=[{}], out="run", **settings)
    assert len(heard) == 2 and all("blue" in each and "my-own-key" in each for each in heard)
    assert len(redirected) == 2 and "my-own-key" not in "".join(redirected)
    assert not any("my-own-key" in file.read_text() for file in Path("run").glob("*.*"))
    assert 'X-Api-Key = "MY_KEY"' in Path("run/config.toml").read_text()


@pytest.mark.parametrize("table", ["headers", "headers_env"])
def test_a_secret_in_place_of_a_headers_variable_is_refused_and_not_shown(table):
    with listening() as (url, heard), pytest.raises(UsageError, match="variable") as caught:
        play(base_url=url, server={table: {"Authorization": "Bearer hunter2"}})
    assert "hunter2" not in str(caught.value) and not heard


@pytest.mark.parametrize("backend", [*BACKENDS, "vllm"])
def test_a_401_says_that_no_key_was_sent(backend):
    with listening(401) as (url, heard), pytest.raises(UsageError, match=r"no key.*api_key_env"):
        forkgym.run(Counter, "m", {}, backend=backend, base_url=url)
    assert heard and "secret" not in "".join(heard)


@pytest.mark.parametrize(
    ("url", "key"),
    [
        ("https://api.openai.com/v1", "secret-API_KEY"),
        ("https://eu.api.openai.com/v1", "secret-API_KEY"),
        ("http://api.openai.com/v1", ""),
        ("https://api.openai.com.example/v1", ""),
        ("https://example.test/api.openai.com", ""),
    ],
)
def test_which_addresses_are_openais(url, key):
    assert Credentials(url, ServerSettings()).key == key  # which sends nothing

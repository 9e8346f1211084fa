"""What is set up for OpenAI reaches no other server. All servers here are local."""

import contextlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

import forkgym
from forkgym import Message, UsageError
from forkgym.core.concurrency import run_sync
from forkgym.core.llm_client.credentials import Credentials
from forkgym.envs.chat_model import ChatModel
from tests.support.envs import Counter
from tests.support.faulty_server import chat


@pytest.fixture(autouse=True)
def _set_up_for_openai(monkeypatch):
    for name in ("API_KEY", "ADMIN_KEY", "ORG_ID", "PROJECT_ID"):
        monkeypatch.setenv(f"OPENAI_{name}", f"secret-{name}")
    monkeypatch.setenv("OPENAI_CUSTOM_HEADERS", "X-Gateway: secret-gateway")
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
            self.wfile.write(json.dumps(chat("3")).encode())

        do_GET = do_POST

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}/v1", heard
        finally:
            server.shutdown()


def play(**settings):
    assert forkgym.run(Counter, "m", {}, backend="openai", **settings).success


def test_a_policy_and_a_judge_send_another_server_nothing_secret(monkeypatch):
    monkeypatch.setenv("OPENAI_CUSTOM_HEADERS", "X-Gateway: secret-1\nauthorization: secret-2")
    with listening() as (url, heard):
        play(base_url=url)
        run_sync(ChatModel(model="m", base_url=url).reply([Message("user", "?")], seed=0))
    assert len(heard) == 3 and "secret" not in "".join(heard)


def test_a_named_key_is_sent_alone():
    with listening() as (url, heard):
        play(base_url=url, server={"api_key_env": "MY_KEY"})
    assert all("Bearer my-own-key" in each and "secret" not in each for each in heard)


def test_the_server_in_openai_base_url_gets_all_but_a_redirect_from_it_nothing(monkeypatch):
    with listening() as (other, redirected), listening(307, other) as (url, heard):
        monkeypatch.setenv("OPENAI_BASE_URL", url)
        play()
    for secret in ("Bearer secret-API_KEY", "secret-ORG_ID", "secret-gateway"):
        assert all(secret in each for each in heard)
    assert len(redirected) == 2 and "secret" not in "".join(redirected)


@pytest.mark.parametrize("backend", ["openai", "vllm"])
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
    assert Credentials(url, None).key == key  # which sends nothing

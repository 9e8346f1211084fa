"""The middleware that guards a started vLLM server, on the web framework that vLLM uses."""

import importlib

from starlette.applications import Starlette
from starlette.responses import PlainTextResponse
from starlette.routing import Route
from starlette.testclient import TestClient

from forkgym.harness import resolve
from forkgym.harness.backends.vllm_process import Launcher


def test_every_route_is_served_only_below_the_secret(monkeypatch):
    config, *_ = resolve.eval_config({}, {"env": "e", "model": "m", "vllm": {"start": 1}})
    launcher = Launcher(config, 0)
    root, secret, _ = launcher.url.rsplit("/", 2)
    *words, flag, name = launcher.command()
    assert flag == "--middleware" and secret not in " ".join(words)

    variables = launcher.variables()
    monkeypatch.setenv("FORKGYM_VLLM_SECRET", variables["FORKGYM_VLLM_SECRET"])
    monkeypatch.syspath_prepend(variables["PYTHONPATH"].split(":")[0])
    module, kind = name.split(".")
    paths = ("/v1/load_lora_adapter", "/collective_rpc")
    app = Starlette(routes=[Route(path, PlainTextResponse(path)) for path in paths])
    app.add_middleware(getattr(importlib.import_module(module), kind))
    with TestClient(app) as client:
        for path in paths:
            assert client.post(f"{root}/{secret}{path}?mode=abort").text == path
            for start in (root, f"{root}/guess", f"{root}/{secret[:-1]}"):
                assert client.post(start + path).status_code == 403

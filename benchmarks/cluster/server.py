"""A stand-in for a vLLM 0.32 server: its routes and a GPU's delays, with no model.

    python -m benchmarks.cluster.server --model MODEL --reply-tokens 250

It listens on loopback by default, and prints its URL. `started` does the same from Python.

A reply depends only on its request's seed. Each token's log-probability tells which weights gave
it: see `logprob_of`. `GET /stats` counts the requests, and `POST /fault` injects a fault.
"""

import argparse
import asyncio
import contextlib
import dataclasses
import os
import random
import re
import resource
import subprocess
import sys
import threading
import time
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import orjson
from aiohttp import web

from benchmarks.cluster.engine import Delays, Engine, Sequence

_BACKLOG = 2048  # uvicorn's default, which vLLM keeps
_KEEP_ALIVE_SECONDS = 5
_PROMPT = re.compile(rb'"prompt": ?\[')


@dataclasses.dataclass(frozen=True)
class Options(Delays):
    """What the server serves, beside its delays."""

    model: str = "m"
    host: str = "127.0.0.1"
    port: int = 0
    max_model_len: int = 32768
    reply_tokens: int = 250
    """The length of a reply of random ids. Its last id is the request's first stop id."""
    reply_spread: float = 0.0
    """The share by which that length varies, evenly, to either side."""
    lowest_id: int = 100
    highest_id: int = 200
    replies: str = ""
    """In place of random ids, a JSON list of whole replies' ids, of which the seed picks one."""
    api_key: str = ""
    minor_version: int = 32
    """From 33 on, a reply tells the label of its weights."""


def logprob_of(weights: int) -> float:
    """The log-probability of every token from the weights in a folder whose name ends in `weights`.

    The base model counts as 0.
    """
    return -1 - weights / 1024


def _number_of(folder: str) -> int:
    digits = re.search(r"\d+$", folder)
    return int(digits[0]) if digits else 0


def _json(data: Any, status: int = 200) -> web.Response:
    return web.Response(body=orjson.dumps(data), status=status, content_type="application/json")


def _error(status: int, message: str) -> web.Response:
    return _json({"error": {"message": message, "code": status}}, status)


def _split(body: bytes) -> tuple[dict[str, Any], bytes]:
    """A request's fields, and its prompt as JSON text. Parsing that would be most of the work."""
    found = _PROMPT.search(body)
    assert found is not None, "the prompt must be a list of ids"
    start, end = found.end(), body.index(b"]", found.end())
    return orjson.loads(body[:start] + body[end:]), body[start:end]


class Server:
    """The routes that forkgym uses."""

    def __init__(self, options: Options) -> None:
        self.options = options
        self.engine = Engine(options)
        self.label = "default"
        self.adapters: dict[str, int] = {}
        self.is_asleep = False
        self.page_seconds = 0.0
        self.counts: Counter[str] = Counter()
        self.routes: Counter[str] = Counter()
        self._replies = orjson.loads(options.replies or "[]")
        choose = random.Random(0).randint
        self._random_ids = [choose(options.lowest_id, options.highest_id) for _ in range(2**17)]

    async def handle(self, request: web.Request) -> web.Response:
        path, key = request.path, self.options.api_key
        self.routes[path] += 1
        is_guarded = key and path.startswith("/v1")
        if is_guarded and request.headers.get("Authorization") != f"Bearer {key}":
            return _json({"error": "Unauthorized"}, 401)
        if path == "/v1/completions":
            return await self._complete(await request.read())
        if request.method == "POST":
            return self._control(path, orjson.loads(await request.read() or b"{}"))
        if path != "/stats":
            await asyncio.sleep(self.page_seconds)
        return self._page(path)

    async def _complete(self, raw: bytes) -> web.Response:
        body, prompt = _split(raw)
        model, prompt_tokens = body["model"], prompt.count(b",") + 1
        if model != self.options.model and model not in self.adapters:
            return _error(404, f"The model `{model}` does not exist.")
        if (room := self.options.max_model_len - prompt_tokens) <= 0:
            limit = self.options.max_model_len
            return _error(400, f"This model's maximum context length is {limit} tokens.")
        adapter = self.adapters.get(model)
        whole = self._reply(body)
        length = min(len(whole), body["max_tokens"], room)
        uncached = round(prompt_tokens * self.engine.uncached_share(model, prompt))
        counts = self.counts
        counts.update(requests=1, in_flight=1, prompt_tokens=prompt_tokens, bytes_in=len(raw))
        counts["peak_in_flight"] = max(counts["peak_in_flight"], counts["in_flight"])
        try:
            given, weights = await self.engine.generate(Sequence(uncached, length))
        finally:
            counts["in_flight"] -= 1
        choice = _choice(body, whole[:given], logprob_of(weights if adapter is None else adapter))
        if given < length:
            choice["finish_reason"] = "abort"
        elif given < len(whole):
            choice["finish_reason"] = "length"
        if body.get("return_token_ids"):
            choice["prompt_token_ids"] = orjson.Fragment(b"[" + prompt + b"]")
        if body.get("return_weight_versions") and self.options.minor_version >= 33:
            choice["weight_versions"] = [{"version": self.label, "start": 0, "end": given}]
        usage = {"prompt_tokens": prompt_tokens, "completion_tokens": given}
        response = _json({"model": model, "choices": [choice], "usage": usage})
        counts["bytes_out"] += response.content_length or 0
        return response

    def _reply(self, body: dict[str, Any]) -> list[int]:
        options, rng = self.options, random.Random(body.get("seed"))
        if self._replies:
            return list(rng.choice(self._replies))
        spread = options.reply_spread * rng.uniform(-1, 1)
        length = max(1, round(options.reply_tokens * (1 + spread)))
        start = rng.randrange(len(self._random_ids) - length)
        ids = self._random_ids[start : start + length]
        if stop_ids := body.get("stop_token_ids"):
            ids[-1] = stop_ids[0]
        return ids

    def _control(self, path: str, body: dict[str, Any]) -> web.Response:
        engine = self.engine
        match path:
            case "/v1/load_lora_adapter":
                if body["lora_name"] in self.adapters:
                    return _error(400, "The lora adapter has already been loaded.")
                self.adapters[body["lora_name"]] = _number_of(body["lora_path"])
                return web.Response(text="Success")
            case "/v1/unload_lora_adapter":
                if self.adapters.pop(body["lora_name"], None) is None:
                    return _error(404, "The lora adapter cannot be found.")
                return web.Response(text="Success")
            case "/pause" | "/sleep":
                engine.pause()
                self.is_asleep = path == "/sleep"
            case "/resume" | "/wake_up":
                engine.resume()
                self.is_asleep = False
            case "/collective_rpc":
                folder = body["kwargs"]["weights_path"]
                engine.weights = 0 if folder == self.options.model else _number_of(folder)
                return _json({"results": [None]})
            case "/reset_prefix_cache":
                engine.clear_cache()
                return _json({"success": not engine.running})
            case "/update_weight_version":
                self.label = body["new_version"]
            case "/fault":
                self._inject(body)
            case _:
                return _json({"detail": "Not Found"}, 404)
        return _json({})

    def _inject(self, fault: dict[str, Any]) -> None:
        """`hang` stops the engine, `forget` acts as a restart, and `page_seconds` slows GETs."""
        self.page_seconds = fault.get("page_seconds", self.page_seconds)
        if fault.get("forget"):
            self.label, self.engine.weights = "default", 0
            self.adapters.clear()
        self.engine.hang(fault.get("hang", self.engine.is_hung))

    def _page(self, path: str) -> web.Response:
        engine, model = self.engine, self.options.model
        match path:
            case "/health":
                return web.Response()
            case "/v1/models":
                base = {"id": model, "root": model, "max_model_len": self.options.max_model_len}
                adapters = [{"id": name, "parent": model} for name in self.adapters]
                return _json({"data": [base, *adapters]})
            case "/weight_info":
                return _json({"weight_version": self.label})
            case "/is_sleeping":
                return _json({"is_sleeping": self.is_asleep})
            case "/metrics":
                totals = {"prompt": engine.prefilled_tokens, "generation": engine.generated_tokens}
                lines = (f'vllm:{k}_tokens_total{{engine="0"}} {v}.0\n' for k, v in totals.items())
                return web.Response(text="".join(lines))
            case "/stats":
                names = ("requests", "in_flight", "peak_in_flight", "prompt_tokens")
                stats: dict[str, Any] = dict.fromkeys(names, 0) | self.counts
                stats["generated_tokens"] = engine.generated_tokens
                stats["prefilled_tokens"] = engine.prefilled_tokens
                stats["busy_seconds"] = engine.busy_seconds
                stats["cpu_seconds"] = time.process_time()
                return _json(stats | {"routes": self.routes, "adapters": [*self.adapters]})
        return _json({"detail": "Not Found"}, 404)


def _choice(body: dict[str, Any], ids: list[int], logprob: float) -> dict[str, Any]:
    """A finished choice with the fields, and so about the size, of the real server's."""
    prefix = "token_id:" if body.get("return_tokens_as_token_ids") else ""
    tokens = [f"{prefix}{each}" for each in ids]
    logprobs = {
        "text_offset": [*range(0, 12 * len(ids), 12)],
        "token_logprobs": [logprob] * len(ids),
        "tokens": tokens,
        "top_logprobs": [{token: logprob} for token in tokens],
    }
    return {
        "index": 0,
        "text": "word" * len(ids),
        "logprobs": None if body.get("logprobs") is None else logprobs,
        "finish_reason": "stop",
        "token_ids": ids if body.get("return_token_ids") else None,
        "prompt_token_ids": None,
    }


async def serve(options: Options) -> None:
    server = Server(options)
    app = web.Application(client_max_size=2**26)
    app.router.add_route("*", "/{path:.*}", server.handle)
    runner = web.AppRunner(
        app, handler_cancellation=True, access_log=None, keepalive_timeout=_KEEP_ALIVE_SECONDS
    )
    await runner.setup()
    await web.TCPSite(runner, options.host, options.port, backlog=_BACKLOG).start()
    print(f"http://{options.host}:{runner.addresses[0][1]}/v1", flush=True)
    await server.engine.run()


class StandIn(NamedTuple):
    """A running stand-in server."""

    url: str
    process: subprocess.Popen[str]

    def stats(self) -> dict[str, Any]:
        return self._ask("stats")

    def inject(self, **fault: Any) -> None:
        self._ask("fault", orjson.dumps(fault))

    def _ask(self, route: str, body: bytes | None = None) -> Any:
        from urllib.request import ProxyHandler, build_opener

        with build_opener(ProxyHandler({})).open(self.url.removesuffix("v1") + route, body) as page:
            return orjson.loads(page.read())


@contextlib.contextmanager
def started(**options: Any) -> Iterator[StandIn]:
    """Run a server with these `Options` in a process of its own, which ends with this one."""
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in options.items()]
    command = [sys.executable, "-m", "benchmarks.cluster.server", "--end-with-stdin", *flags]
    root, pipe = Path(__file__).parents[2], subprocess.PIPE
    with subprocess.Popen(command, cwd=root, stdin=pipe, stdout=pipe, text=True) as process:
        try:
            assert process.stdout is not None
            if not (url := process.stdout.readline().strip()):
                raise RuntimeError("The stand-in server did not start.")
            yield StandIn(url, process)
        finally:
            process.kill()


def _end_with_stdin() -> None:
    os.read(0, 1)
    os._exit(0)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for field in dataclasses.fields(Options):
        flag = "--" + field.name.replace("_", "-")
        parser.add_argument(flag, type=type(field.default), default=field.default)
    parser.add_argument("--end-with-stdin", action="store_true")
    arguments = vars(parser.parse_args())
    if arguments.pop("end_with_stdin"):
        threading.Thread(target=_end_with_stdin, daemon=True).start()
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(ValueError):  # as vLLM does
        resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    asyncio.run(serve(Options(**arguments)))


if __name__ == "__main__":
    main()

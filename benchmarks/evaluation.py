"""An evaluation's throughput against a slow endpoint, and its memory.

python benchmarks/evaluation.py
"""

import asyncio
import multiprocessing
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil
from aiohttp import web

import forkgym

LATENCY, CONCURRENCY, TURNS = 0.5, 64, 3


class Talk(forkgym.Env):
    """Go on."""

    def __init__(self, tasks=1000):
        self.count = tasks

    def load_tasks(self):
        return ({"id": number, "level": number % 3, "n": number} for number in range(self.count))

    async def start(self, task):
        self.turns = 0
        return "Begin."

    async def respond(self, message):
        self.turns += 1
        if self.turns == TURNS:
            self.finish()
        return "A page of text. " * 20

    async def score(self, answer):
        return float(self.np_random.random() < 0.5)

    @staticmethod
    def oracle(task, messages):
        return "Yes."


def endpoint(ports):
    async def answer(request):
        await request.read()
        await asyncio.sleep(LATENCY if request.method == "POST" else 0)
        choice = {"message": {"content": "Yes."}, "finish_reason": "stop"}
        return web.json_response({"choices": [choice], "usage": {"completion_tokens": 2}})

    async def serve():
        await (runner := web.ServerRunner(web.Server(answer))).setup()
        await web.TCPSite(runner, "127.0.0.1", 0).start()
        ports.put(runner.addresses[0][1])
        await asyncio.Event().wait()

    asyncio.run(serve())


def evaluate(out, tasks, *flags):
    """The whole command's seconds, and its peak memory in MB."""
    command = [sys.executable, "-m", "forkgym", "eval", "--env", f"{__file__}:Talk", "--out", out]
    command += ["--set", f"env_args.tasks={tasks}", *flags]
    started, peak = time.perf_counter(), 0
    run = psutil.Popen(list(map(str, command)), stdout=subprocess.DEVNULL)
    while run.poll() is None:
        peak = max(peak, run.memory_info().rss)
        time.sleep(0.05)
    assert run.returncode == 0
    return time.perf_counter() - started, peak / 1e6


def throughput(folder, tasks=CONCURRENCY * 30):
    ports = multiprocessing.Queue()
    (server := multiprocessing.Process(target=endpoint, args=(ports,), daemon=True)).start()
    flags = ("--model", "m", "--base-url", f"http://127.0.0.1:{ports.get()}/v1")
    seconds, _ = evaluate(folder / "slow", tasks, *flags, "--concurrency", CONCURRENCY)
    server.terminate()
    ideal = tasks * TURNS * LATENCY / CONCURRENCY
    print(f"{tasks} episodes in {seconds:.1f} s: {ideal / seconds:.1%} of the ideal throughput")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        throughput(Path(scratch))
        for tasks, samples in ((10_000, 1), (10_000, 10), (100_000, 1)):
            out = Path(scratch, f"{tasks}x{samples}")
            seconds, peak = evaluate(out, tasks, "--model", "oracle", "--samples", samples)
            print(f"{tasks} tasks x {samples}: {seconds:.0f} s, {peak:.0f} MB at most")

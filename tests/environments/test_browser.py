"""The shared Chromium: what it can reach, and what happens when it fails."""

import asyncio
import contextlib
import os
import re
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import aiohttp
import psutil
import pytest

import forkgym
from forkgym import EnvError
from forkgym.core.concurrency import run_sync
from forkgym.envs import MiniWoB, Shop, resource_pool
from forkgym.envs.builtin.web import browser, browser_tab
from forkgym.envs.builtin.web.browser_tab import BrowserTab
from forkgym.envs.builtin.web.shop.store import Store
from forkgym.envs.builtin.web.site import Response
from forkgym.envs.builtin.web.view import render
from tests.support import kit

RUN = {"env": Shop, "env_args": {"driver": "chromium", "levels": [1]}, "quiet": True}


def in_tab(html, work):
    async def run():
        program = browser.find_chromium(None, "The test", "browser")
        tab = BrowserTab(program, lambda request: Response(html.encode()))
        try:
            await tab.open("/")
            return await work(tab)
        finally:
            await tab.close()

    return run_sync(resource_pool.closing_idle(run()))


def helpers(pid=None):
    """Playwright's driver, and Chromium's processes with the main one first."""
    below = psutil.Process(pid).children(recursive=True)
    found = []
    for process in below:
        with contextlib.suppress(psutil.Error):
            if process.name().startswith(("chrom", "node", "MainThread")) and is_alive(process):
                found.append(process)
    return found


def is_alive(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def all_end(processes):
    deadline = time.monotonic() + 30
    while any(map(is_alive, processes)) and time.monotonic() < deadline:
        time.sleep(0.1)
    return len(processes) > 2 and not any(map(is_alive, processes))


def test_the_view_of_a_page():
    html = """<h2>Form</h2><p>Not [1] a link<span hidden>secret</span><br>Next <img alt="A cat">
    <label for=a>Name</label> <input id=a value='a"b'> <input type=hidden value=secret>
    <table><tr><td>x<td><a href=/b>y <b>z</b></a></table><span id=s>Go</span>
    <button disabled aria-label=Close>x</button>
    <script>s.addEventListener("click", close)</script>"""

    async def look(tab):
        return render(await tab.read()).lines

    assert in_tab(html, look) == [
        "# Form",
        "Not (1) a link",
        r'Next (A cat) [1] textbox "Name" value="a\"b"',
        'x | [2] link "y z"',
        '[3] clickable "Go" [4] button "Close" disabled',
    ]


def test_a_page_reaches_only_its_own_server():
    attempts = """async port => {
      const socket = new WebSocket(`ws://127.0.0.1:${port}`);
      await new Promise(resolve => socket.onclose = resolve);
      const hosts = ["127.0.0.1", "localhost", location.hostname].map(host => `${host}:${port}`);
      const fetches = [location.host, ...hosts].map(host =>
        fetch(`http://${host}`, {mode: "no-cors", signal: AbortSignal.timeout(5000)}));
      return (await Promise.allSettled(fetches)).map(result => result.status);
    }"""
    with socket.create_server(("127.0.0.1", 0)) as other:
        port = other.getsockname()[1]

        async def work(tab):
            reached = await tab.run(attempts, port)
            with pytest.raises(EnvError, match="ERR_NAME_NOT_RESOLVED"):
                await tab.click(render(await tab.read()).elements[0])
            return reached

        reached = in_tab(f'<a href="http://127.0.0.1:{port}">Out</a>', work)
        other.setblocking(False)
        with pytest.raises(BlockingIOError):
            other.accept()
    assert reached == ["fulfilled", "rejected", "rejected", "rejected"]


def test_chromium_has_no_port_and_its_server_knows_only_secret_names():
    async def work(tab):
        ports = [c for p in helpers() for c in p.net_connections() if c.status == "LISTEN"]
        ((host, port),) = tab._browser._runner.addresses
        async with aiohttp.request("GET", f"http://{host}:{port}/") as response:
            return ports, response.status

    assert in_tab("Hello", work) == ([], 404)


async def is_sandboxed(tab):
    """Whether the page's process has a network of its own, as the sandbox gives it."""
    renderer = next(p for p in helpers() if "--type=renderer" in " ".join(p.cmdline()))
    interfaces = Path(f"/proc/{renderer.pid}/net/dev").stat().st_ino
    return interfaces != Path("/proc/self/net/dev").stat().st_ino


def test_chromium_runs_in_its_sandbox_for_an_ordinary_user():
    as_user = ["unshare", "--user", "--map-user=1000", "--map-group=1000"]
    if subprocess.run([*as_user, "unshare", "--user", "true"]).returncode:
        pytest.skip("Chromium's sandbox needs user namespaces")
    code = f"from {__name__} import *; print(in_tab('Hello', is_sandboxed))"
    variables = os.environ | {"PYTHONPATH": str(kit.ROOT)}
    assert (
        subprocess.check_output([*as_user, sys.executable, "-c", code], env=variables) == b"True\n"
    )


def test_chromium_runs_without_its_sandbox_where_that_fails(monkeypatch):
    real = browser.find_chromium(None, "The test", "browser")
    program = Path("chromium").absolute()
    program.write_text(f'#!/bin/sh\ncase "$*" in *--no-sandbox*) exec {real} "$@";; esac\nexit 1\n')
    program.chmod(0o755)
    monkeypatch.setenv("FORKGYM_CHROMIUM", str(program))
    monkeypatch.setattr("os.geteuid", lambda: 1000)
    assert not in_tab("Hello", is_sandboxed)


def kill_renderers(processes):
    for process in processes:
        with contextlib.suppress(psutil.Error):
            if "--type=renderer" in " ".join(process.cmdline()):
                process.kill()


async def stop_server(processes):
    ((_, running),) = resource_pool._busy[asyncio.get_running_loop()]
    await running._runner.cleanup()


FAULTS = {
    "browser killed": lambda processes: processes[1].kill(),
    "browser hangs": lambda processes: processes[1].suspend(),
    "driver killed": lambda processes: processes[0].kill(),
    "driver hangs": lambda processes: processes[0].suspend(),
    "page killed": kill_renderers,
    "server stopped": stop_server,
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_fails_only_its_episode_and_leaves_no_process(fault, monkeypatch):
    seen = []
    if "hangs" in fault:
        monkeypatch.setattr(browser, "_CLOSE_SECONDS", 2)

    async def policy(task, messages):
        seen.extend(processes := helpers())
        if task.id == "test-1" and len(messages) == 4:
            monkeypatch.setattr(browser_tab, "DEADLINE", 1 if "hangs" in fault else 60)
            await (FAULTS[fault](processes) or asyncio.sleep(0))
        return Shop.oracle(task, messages)

    close = BrowserTab.close

    async def close_and_undo(tab):
        await close(tab)
        if tab._fault:
            monkeypatch.setattr(browser_tab, "DEADLINE", 60)

    monkeypatch.setattr(BrowserTab, "close", close_and_undo)
    summary = forkgym.evaluate(model=policy, limit=3, concurrency=1, **RUN)
    assert (summary["errors"], summary["mean_reward"]) == (1, 1), summary["first_error"]
    assert summary["first_error"].startswith("The browser failed") and all_end(seen)


@pytest.mark.parametrize("driver", ["plain", "chromium"])
def test_a_bug_in_the_site_is_an_error_of_that_episode_alone(driver, monkeypatch):
    add = Store._add
    broken = next(t for t in Shop(levels=[1]).load_tasks() if t["id"] == "test-1")["delivery"]
    monkeypatch.setattr(
        Store,
        "_add",
        lambda store, *given: 1 / 0 if store.delivery == broken else add(store, *given),
    )
    arguments = {"driver": driver, "levels": [1]}
    summary = forkgym.evaluate(model="oracle", limit=3, **RUN | {"env_args": arguments})
    assert (summary["errors"], summary["mean_reward"]) == (1, 1)
    assert "The site failed: ZeroDivisionError" in summary["first_error"]


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGKILL])
def test_a_stopped_run_leaves_no_process(stop):
    command = kit.command(
        "eval", "--env", "forkgym/Shop-v0", "--model", "oracle", "--concurrency", 2
    )
    command += ["--set", "env_args.driver=chromium"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, process_group=0) as run:
        while len(processes := helpers(run.pid)) < 8:
            assert run.poll() is None
            time.sleep(0.1)
        # Ctrl-C goes to the whole group.
        (os.killpg if stop == signal.SIGINT else os.kill)(run.pid, stop)
        said = run.communicate()[1]
    assert all_end(processes)
    assert stop == signal.SIGKILL or re.fullmatch(r"(To resume.*\n)?Interrupted\.\n", said), said


@pytest.mark.slow
@pytest.mark.timeout(900)  # it takes minutes, and longer on a busy machine
def test_the_chromium_driver_passes_the_check():
    arguments = RUN["env_args"]
    assert forkgym.check(Shop, env_args=arguments, limit=1, quiet=True).passed


def test_an_action_waits_for_the_pictures_that_it_shows(monkeypatch):
    answer = browser.Browser._answer

    async def slowly(self, request):
        await asyncio.sleep(0.5 * request.path.endswith(".png"))
        return await answer(self, request)

    monkeypatch.setattr(browser.Browser, "_answer", slowly)
    run_sync(resource_pool.closing_idle(asyncio.sleep(0)))  # an idle browser has the quick one
    with MiniWoB() as env:
        steps = kit.episode(env, {"kind": "email-inbox-delete", "seed": 0}, "click(2)", "click(1)")
    run_sync(resource_pool.closing_idle(asyncio.sleep(0)))
    assert "icon left-arrow" in steps[0][0] and "# Primary" in steps[1][0]

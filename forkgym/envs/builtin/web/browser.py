"""One Chromium and one web server, which all episodes share: both are slow to start.

Each episode's site has a separate host name. Chromium is told that these names lead to the server
and that no other name or address exists, so a page can reach nothing else.
"""

import asyncio
import contextlib
import functools
import logging
import os
import secrets
import shutil
import signal
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import Any

from forkgym.core.concurrency import uninterrupted
from forkgym.core.errors import EnvError, UsageError, describe, require
from forkgym.core.loading import located
from forkgym.envs.builtin.web.site import Request, Site
from forkgym.envs.node_limits import NodeLimit

log = logging.getLogger(__name__)

DOMAIN = "forkgym.test"
_PROGRAMS = ("chromium", "chromium-browser", "google-chrome")
ACTIONS = NodeLimit("browser actions", 2 * (os.cpu_count() or 1))
"""A limit on concurrent actions, so that a deadline times an action and not the queue."""
_START_SECONDS = 120
_CLOSE_SECONDS = 10
_HEADERS = {
    # Forbid event handlers in attributes, through which typed text could run as a script.
    "Content-Security-Policy": "script-src-attr 'none'",
    "Cache-Control": "no-store",
}


def find_chromium(given: str | os.PathLike[str] | None, purpose: str, extra: str) -> str:
    """Find the browser's program: the one given, else `$FORKGYM_CHROMIUM`, else one on `PATH`.

    Args:
        given: The user's choice of program, if any.
        purpose: What needs the browser, for error messages.
        extra: The extra that installs Playwright, for error messages.

    Returns:
        The program's absolute path.

    Raises:
        UsageError: If the extra or the program is missing.
    """
    require(extra, purpose, "playwright", "psutil")
    given = given or os.environ.get("FORKGYM_CHROMIUM")
    candidates = [os.path.expanduser(given)] if given else _PROGRAMS
    for name in candidates:
        if path := shutil.which(name):
            return os.path.abspath(path)
    if given:
        raise UsageError(f"The browser {os.fspath(given)!r} is no program that can be run.")
    raise UsageError(
        f"{purpose} needs Chromium: apt-get install chromium, or give its path as "
        "env_args.chromium or in FORKGYM_CHROMIUM."
    )


class Browser:
    """A Chromium process and its web server, held by a background task until they close or fail."""

    def __init__(self, program: str) -> None:
        self.failure = ""
        self.faults: dict[str, str] = {}
        """The error that each failed site raised, by host name."""
        self._program = program
        self._sites: dict[str, Site] = {}
        self._chromium: Any = None
        self._ready, self._closing = asyncio.Event(), asyncio.Event()
        self._owner = asyncio.create_task(self._hold())

    async def _hold(self) -> None:
        try:
            async with self._serving() as port, self._launched(port) as self._chromium:
                self._chromium.on("disconnected", lambda _: self.fail("it has stopped"))
                self._ready.set()
                await self._closing.wait()
        except Exception as error:
            self.fail(first_line(error))
        finally:
            self.fail("it was closed")
            self._ready.set()

    @contextlib.asynccontextmanager
    async def _serving(self) -> AsyncIterator[int]:
        from aiohttp import web

        # The size limits are high because typed text comes back in an address, then in a header.
        server = web.Server(
            self._answer, access_log=None, max_line_size=2**17, max_field_size=2**17
        )
        self._runner = web.ServerRunner(server, shutdown_timeout=1)
        await self._runner.setup()
        try:
            await web.TCPSite(self._runner, "127.0.0.1", 0).start()
            port = self._runner.addresses[0][1]
            yield port
        finally:
            await self._runner.cleanup()

    @contextlib.asynccontextmanager
    async def _launched(self, port: int) -> AsyncIterator[Any]:
        import psutil
        from playwright.async_api import async_playwright

        flags = [
            f"--host-resolver-rules=MAP *.{DOMAIN}:80 127.0.0.1:{port}, MAP * ~NOTFOUND",
            "--no-proxy-server",
            "--webrtc-ip-handling-policy=disable_non_proxied_udp",
            "--disable-gpu",
        ]
        playwright = await async_playwright().start()
        driver = None
        try:
            launch = functools.partial(
                playwright.chromium.launch,
                executable_path=self._program,
                args=flags,
                handle_sigint=False,  # a run that is interrupted closes it in good order
                timeout=1000 * _START_SECONDS,
            )
            chromium = await _in_sandbox(launch) or await launch(chromium_sandbox=False)
            session = await chromium.new_browser_cdp_session()
            processes = (await session.send("SystemInfo.getProcessInfo"))["processInfo"]
            (pid,) = (each["id"] for each in processes if each["type"] == "browser")
            group = os.getpgid(pid)
            # Playwright's driver is the ancestor of Chromium that this process started.
            ancestors = psutil.Process(pid).parents()
            driver = next((each for each in ancestors if each.ppid() == os.getpid()), None)
            try:
                yield chromium
            finally:
                # Kill the whole process group: a browser that hangs would not close, and one that
                # crashed leaves its child processes behind.
                with contextlib.suppress(ProcessLookupError, PermissionError):
                    if group != os.getpgrp():
                        os.killpg(group, signal.SIGKILL)
                with contextlib.suppress(Exception):
                    await asyncio.wait_for(chromium.close(), _CLOSE_SECONDS)
        finally:
            stopping = asyncio.ensure_future(playwright.stop())
            stopped, _ = await asyncio.wait([stopping], timeout=_CLOSE_SECONDS)
            if not stopped and driver:
                driver.kill()
            await stopping

    async def _answer(self, request: Any) -> Any:
        from aiohttp import web

        if (site := self._sites.get(request.host)) is None:
            return web.Response(status=404)
        fields = await request.post() if request.method == "POST" else request.query
        try:
            response = site(Request(request.method, request.path, dict(fields.items())))
        except Exception as error:
            self.faults[request.host] = located(error)
            return web.Response(status=500)
        headers = dict(_HEADERS)
        if response.location:
            headers["Location"] = response.location
        headers["Content-Type"] = response.content_type
        if response.content_type.startswith("text/"):
            headers["Content-Type"] += "; charset=utf-8"
        return web.Response(body=response.body, status=response.status, headers=headers)

    async def wait(self) -> None:
        """Wait until the browser has started. Raises `EnvError` if it has failed."""
        await self._ready.wait()
        if self.failure:
            raise EnvError(f"The browser failed: {self.failure}.")

    def host(self, site: Site) -> str:
        """Serve a site, under a name that no other episode or local user can guess."""
        name = f"{secrets.token_hex(12)}.{DOMAIN}"
        self._sites[name] = site
        return name

    def drop(self, host: str) -> None:
        del self._sites[host]
        self.faults.pop(host, None)

    async def context(self) -> Any:
        """Make a browser context, with a fixed locale and time zone because pages show dates."""
        return await self._chromium.new_context(
            viewport={"width": 800, "height": 600},
            locale="en-US",
            timezone_id="UTC",
            accept_downloads=False,
            service_workers="block",
        )

    async def examine(self) -> None:
        """Check the browser and the server after a tab's failure, and `fail` if either is down."""
        try:
            async with asyncio.timeout(_CLOSE_SECONDS):
                _, writer = await asyncio.open_connection(*self._runner.addresses[0])
                writer.close()
                await (await self._chromium.new_browser_cdp_session()).detach()
        except Exception:
            self.fail("it or its server no longer answers")

    def fail(self, why: str) -> None:
        """Start to shut the browser down. Only the first reason is kept."""
        self.failure = self.failure or why
        self._closing.set()

    async def close(self) -> None:
        self.fail("it was closed")
        await uninterrupted(asyncio.wait([self._owner]))


async def _in_sandbox(launch: Callable[..., Awaitable[Any]]) -> Any:
    """Start Chromium in its own sandbox, or return None where that cannot work.

    Chromium refuses it to root. It also needs user namespaces, which many containers forbid.
    """
    if os.geteuid() == 0:
        return None
    chromium = None
    try:
        chromium = await launch(chromium_sandbox=True)
        # Only a page's process enters all layers of the sandbox.
        async with asyncio.timeout(_START_SECONDS):
            page = await chromium.new_page()
            await page.close()
    except Exception as error:
        log.info("Chromium did not start in its sandbox: %s.", first_line(error))
        if chromium:
            with contextlib.suppress(Exception):
                await asyncio.wait_for(chromium.close(), _CLOSE_SECONDS)
        return None
    return chromium


def first_line(error: BaseException) -> str:
    """The first line of an error's message, since Playwright adds its log to every message."""
    return describe(error).splitlines()[0].rstrip(".")

"""The bridges between blocking and async code."""

import asyncio
import contextlib
import contextvars
import ctypes
import inspect
import os
import queue
import threading
import time
import weakref
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine, Iterable
from concurrent.futures import Future
from dataclasses import dataclass, field
from functools import cache
from typing import Any, TypeVar

from forkgym.core.errors import EnvError, UsageError

T = TypeVar("T")
_LOOP_THREAD = "forkgym-loop"
_HELD = "its thread is still held by a call that timed out"
_BLOCKED_SECONDS = 10.0
_TURN_SECONDS = 0.005
_starting = threading.Lock()


class DeadlineError(EnvError):
    """A call ran past its deadline."""


class HeldError(EnvError):
    """A call never started, because an earlier one on its thread ran past its deadline."""


@cache
def _loop(pid: int) -> asyncio.AbstractEventLoop:
    """The process's background event loop.

    There is only one, so that sessions and browsers outlive a single blocking `step`.
    """
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, name=_LOOP_THREAD, daemon=True).start()
    return loop


def run_sync(coroutine: Coroutine[Any, Any, T]) -> T:
    """Wait for a coroutine from blocking code. Ctrl-C cancels it and lets it clean up first."""
    if threading.current_thread().name == _LOOP_THREAD:
        coroutine.close()
        raise UsageError("Async code must await areset, astep, afork or aclose, not block on them.")
    with _starting:
        loop = _loop(os.getpid())
    ended: Future[asyncio.Task[T]] = Future()
    tasks: list[asyncio.Task[T]] = []

    def start() -> None:
        tasks.append(loop.create_task(_without_exit(coroutine)))
        tasks[0].add_done_callback(ended.set_result)

    loop.call_soon_threadsafe(start)
    try:
        task = _wait(ended)
    except KeyboardInterrupt:
        heard = threading.Event()
        loop.call_soon_threadsafe(lambda: tasks[0].cancel())
        loop.call_soon_threadsafe(heard.set)
        # An async method that blocks holds the loop, which then cannot clean up.
        if heard.wait(_BLOCKED_SECONDS):
            _wait(ended)
        raise
    return task.result()


def _wait(future: Future[T]) -> T:
    """Wait for a future in short slices.

    A Ctrl-C that another thread receives would not wake this one from a single long wait.
    """
    while True:
        with contextlib.suppress(TimeoutError):
            return future.result(0.2)


async def on_own_loop(coroutine: Coroutine[Any, Any, T]) -> T:
    """Run a coroutine on forkgym's background loop, and await it from another event loop."""
    with _starting:
        loop = _loop(os.getpid())
    return await asyncio.wrap_future(
        asyncio.run_coroutine_threadsafe(_without_exit(coroutine), loop)
    )


async def _without_exit(awaitable: Awaitable[T]) -> T:
    try:
        return await awaitable
    except SystemExit as error:  # it would stop the loop, and leave every caller waiting
        raise RuntimeError(f"the code called exit({error.code!r})") from error


async def gather(coroutines: Iterable[Coroutine[Any, Any, T]]) -> list[T]:
    """Run coroutines concurrently, and return their results in order.

    The first failure cancels the others, and is raised as itself, not in an `ExceptionGroup`.
    """
    return [task.result() for task in await gather_surviving(coroutines)]


async def gather_surviving(coroutines: Iterable[Coroutine[Any, Any, T]]) -> list[asyncio.Task[T]]:
    """Like `gather`, but return the ended tasks, so that some of them may have been cancelled."""
    try:
        async with asyncio.TaskGroup() as group:
            tasks = [group.create_task(coroutine) for coroutine in coroutines]
    except ExceptionGroup as failures:
        first = failures.exceptions[0]
    else:
        return tasks
    raise first


async def taking_turns(items: Iterable[T]) -> AsyncIterator[T]:
    """Yield the items of a long loop, and every few milliseconds let other tasks run."""
    since = time.monotonic()
    for item in items:
        yield item
        if time.monotonic() - since > _TURN_SECONDS:
            await asyncio.sleep(0)
            since = time.monotonic()


async def uninterrupted(coroutine: Coroutine[Any, Any, T]) -> T:
    """Run a coroutine to its end even if the caller is cancelled. The cancellation comes after."""
    task = asyncio.ensure_future(coroutine)
    try:
        return await asyncio.shield(task)
    except asyncio.CancelledError:
        await task
        raise


@dataclass
class _Job:
    """One blocking call that is queued for a `Worker`'s thread.

    The job wakes the caller's loop itself, since chained futures would cost several times as much,
    at every turn.
    """

    call: Callable[[], Any]
    future: asyncio.Future[Any]
    started: float | None = None
    ended: bool = False
    timer: asyncio.TimerHandle = field(init=False)

    def run(self) -> None:
        if self.future.done():  # given up while it waited
            return
        self.started = time.monotonic()
        result, failure = None, None
        try:
            result = self.call()
        except BaseException as error:
            failure = error
            if isinstance(error, StopIteration) or not isinstance(error, Exception):
                failure = RuntimeError(f"the code raised {error!r}")  # asyncio cannot carry these
        self.ended = True
        with contextlib.suppress(RuntimeError):  # its loop has been closed
            self.future.get_loop().call_soon_threadsafe(self.settle, result, failure)

    def settle(self, result: Any, failure: BaseException | None) -> None:
        if self.future.done():
            return
        if failure is None:
            self.future.set_result(result)
        else:
            self.future.set_exception(failure)


def _serve(jobs: "queue.SimpleQueue[_Job | None]") -> None:
    while (job := jobs.get()) is not None:
        job.run()
        del job  # a lingering reference would keep its owner from being collected


class Worker:
    """Runs blocking calls in order on one thread of its own, as `sqlite3` needs.

    Unlike an executor's, the thread is a daemon: a call that hangs cannot keep the process alive.
    """

    def __init__(self) -> None:
        self.stuck = False
        """Whether a call ran past its deadline. It may still be running, so none can follow."""
        self._jobs: queue.SimpleQueue[_Job | None] = queue.SimpleQueue()
        self._thread: threading.Thread | None = None

    def __reduce__(self) -> tuple[type["Worker"], tuple[()]]:
        return Worker, ()

    async def call(
        self, function: Callable[..., Any], *args: Any, timeout: float | None = None
    ) -> Any:
        """Call a blocking or an async function, and raise `DeadlineError` after `timeout` seconds.

        Time spent waiting behind other calls does not count.
        """
        if inspect.iscoroutinefunction(function):
            result = function(*args)
        else:
            context = contextvars.copy_context()  # it says which episode pays for a model call
            result = await self._run(lambda: context.run(function, *args), timeout)
        if not inspect.isawaitable(result):
            return result
        try:
            async with asyncio.timeout(timeout) as deadline:
                return await _without_exit(result)
        except asyncio.CancelledError:
            if (task := asyncio.current_task()) and task.cancelling():
                raise
            raise RuntimeError("something that the code awaited was cancelled") from None
        except TimeoutError:
            if deadline.expired():
                raise DeadlineError(f"it took more than {timeout:g} s") from None
            raise

    async def _run(self, call: Callable[[], Any], timeout: float | None) -> Any:
        if self._thread is None or not self._thread.is_alive():
            self._jobs = queue.SimpleQueue()
            self._thread = threading.Thread(target=_serve, args=(self._jobs,), daemon=True)
            self._thread.start()
            weakref.finalize(self, self._jobs.put, None)
        if self.stuck and timeout is not None:
            raise HeldError(_HELD)
        loop = asyncio.get_running_loop()
        job = _Job(call, loop.create_future())
        self._jobs.put(job)
        if timeout is None:
            return await job.future
        job.timer = loop.call_later(timeout, self._watch, job, timeout)
        try:
            return await job.future
        finally:
            # A call whose caller was cancelled keeps its deadline, or later ones would never start.
            if job.ended or job.started is None:
                job.timer.cancel()

    def _watch(self, job: _Job, timeout: float) -> None:
        if job.ended:
            return
        elapsed = time.monotonic() - job.started if job.started else 0
        left = timeout - elapsed
        if self.stuck:
            job.settle(None, HeldError(_HELD))
        elif left > 0:
            job.timer = job.future.get_loop().call_later(left, self._watch, job, timeout)
        else:
            job.settle(None, DeadlineError(f"it took more than {timeout:g} s"))
            self.abandon()

    def abandon(self) -> None:
        """Give up on the call that is running."""
        self.stuck = True
        thread = self._thread
        if thread is None:
            return
        # Ends a runaway Python loop, which would otherwise slow the rest of the run.
        with contextlib.suppress(AttributeError):
            ident = ctypes.c_ulong(thread.ident or 0)
            ctypes.pythonapi.PyThreadState_SetAsyncExc(ident, ctypes.py_object(SystemExit))

    def stop(self) -> None:
        """Let the thread end. A later call starts another."""
        if self._thread is not None:
            self._jobs.put(None)
            self._thread = None

    async def close(self) -> None:
        """Stop the thread and wait for its end, which comes after any call that is running."""
        thread = self._thread
        self.stop()
        if thread is not None:
            await uninterrupted(asyncio.to_thread(thread.join))

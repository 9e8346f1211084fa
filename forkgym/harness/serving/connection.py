"""The life of one WebSocket connection."""

import asyncio
import json
from typing import Any

from aiohttp import WSMsgType, web

from forkgym.core.concurrency import uninterrupted
from forkgym.harness.serving.session import Frame, Session, error, is_close

CLOSING_SECONDS = 2
_QUEUED_FRAMES = 64


class Connection:
    """Answers one client's frames in order, and closes its session when it leaves or is idle."""

    def __init__(self, socket: web.WebSocketResponse, session: Session, idle: float) -> None:
        self._socket, self._session, self._idle = socket, session, idle
        self._frames = asyncio.Queue[tuple[str | bytes, asyncio.Future[Frame] | None]](
            _QUEUED_FRAMES
        )
        self.task = asyncio.create_task(self._run())

    async def ask(self, text: str) -> Frame:
        """Queue a frame that came over HTTP, and return its answer in place of sending it."""
        answer: asyncio.Future[Frame] = asyncio.get_running_loop().create_future()
        if not self._frames.full():
            self._frames.put_nowait((text, answer))
            either: list[asyncio.Future[Any]] = [answer, self.task]
            await asyncio.wait(either, return_when=asyncio.FIRST_COMPLETED)
        return answer.result() if answer.done() else error("SESSION_ERROR", "It is busy or closed.")

    async def _run(self) -> None:
        tasks = [asyncio.create_task(self._listen()), asyncio.create_task(self._reply())]

        async def end() -> None:
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)
            await self._session.close()

        try:
            await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        finally:
            await uninterrupted(end())

    async def _listen(self) -> None:
        """Queue incoming frames. This goes on during a step, to answer pings and see a close."""
        async for frame in self._socket:
            if frame.type is WSMsgType.ERROR:
                return
            if is_close(frame.data):
                self._session.said_goodbye = True
                return
            if self._frames.full():  # hang up: waiting for room could miss the client leaving
                return
            self._frames.put_nowait((frame.data, None))

    async def _reply(self) -> None:
        while True:
            try:
                async with asyncio.timeout(self._idle):
                    text, waiting = await self._frames.get()
            except TimeoutError:
                notice = error("SESSION_ERROR", f"The session was idle for {self._idle:g} s.")
                async with asyncio.timeout(CLOSING_SECONDS):
                    return await self._socket.send_json(notice)
            answer = await self._session.answer(text)
            if waiting:
                waiting.set_result(answer)
            else:
                async with asyncio.timeout(self._idle):  # a client may never read
                    await self._socket.send_str(json.dumps(answer, default=str))

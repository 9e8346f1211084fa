"""A server that answers as it is told to, for the faults that a real one will not produce."""

import asyncio
import contextlib
import threading

from aiohttp import web

HANG, RESET, TRICKLE = object(), object(), object()


def chat(content=None, finish="stop", **message):
    choice = {"message": {"content": content, **message}, "finish_reason": finish}
    return {"choices": [choice], "usage": {"prompt_tokens": 10, "completion_tokens": 2}}


@contextlib.contextmanager
def serve(answer, models=({"id": "m"},), with_headers=False):
    """`answer(path, body)` gives a JSON reply, a status with a message, a response, or a fault.

    With `with_headers`, it also gets the request's headers.
    """

    async def handle(request):
        if request.method == "GET":
            return web.json_response({"data": list(models)})
        more = [request.headers] if with_headers else []
        reply = answer(request.path, await request.json(), *more)
        if isinstance(reply, web.Response):
            return reply
        if reply is RESET:
            request.transport.abort()
            return web.Response()
        if reply is TRICKLE:  # as gateways do to keep a connection open
            await (stream := web.StreamResponse()).prepare(request)
            for _ in range(600):
                await stream.write(b" ")
                await asyncio.sleep(0.1)
        if reply is HANG:
            await asyncio.sleep(60)
        if isinstance(reply, tuple):
            body, headers = {"error": {"message": reply[1]}}, {"retry-after-ms": "1"}
            return web.json_response(body, status=reply[0], headers=headers)
        return web.json_response(reply)

    app = web.Application()
    app.router.add_route("*", "/{path:.*}", handle)
    runner = web.AppRunner(app, handler_cancellation=True, shutdown_timeout=0.1)
    loop = asyncio.new_event_loop()
    thread = threading.Thread(target=loop.run_forever, daemon=True)
    thread.start()
    # On that thread, since a browser's driver may have a loop running on this one.
    asyncio.run_coroutine_threadsafe(runner.setup(), loop).result()
    asyncio.run_coroutine_threadsafe(web.TCPSite(runner, "127.0.0.1", 0).start(), loop).result()
    try:
        yield f"http://127.0.0.1:{runner.addresses[0][1]}/v1"
    finally:
        asyncio.run_coroutine_threadsafe(runner.cleanup(), loop).result()
        loop.call_soon_threadsafe(loop.stop)
        thread.join()
        loop.close()

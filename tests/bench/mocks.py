"""Scripted servers on loopback."""

import asyncio
import threading
from contextlib import contextmanager

from aiohttp import web

WARM_UP_REQUESTS = 4


def listing(*models, root="/v1"):
    async def handler(request):
        return web.json_response({"object": "list", "data": models})

    return web.get(f"{root}/models", handler)


@contextmanager
def serving(*routes):
    """Gives the address of a server that has only these routes."""
    app = web.Application()
    app.add_routes(routes)
    runner = web.AppRunner(app, shutdown_timeout=0.1, handler_cancellation=True)
    loop = asyncio.new_event_loop()
    loop.run_until_complete(runner.setup())
    loop.run_until_complete(web.TCPSite(runner, "127.0.0.1", 0, backlog=512).start())
    thread = threading.Thread(target=loop.run_forever)
    thread.start()
    try:
        yield f"http://127.0.0.1:{runner.addresses[0][1]}"
    finally:
        loop.call_soon_threadsafe(loop.stop)
        thread.join()
        loop.run_until_complete(runner.cleanup())
        loop.close()

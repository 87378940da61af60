"""A lock in an aiohttp handler.

Run: python docs/examples/aiohttp_app.py
Try: curl -X POST localhost:8080/orders/42/pay
"""

import os

from aiohttp import web
from redis.asyncio import Redis

from asynclock import Lock
from asynclock.web import setup_aiohttp

redis = Redis.from_url(os.environ.get("REDIS_URL", "redis://localhost"))


async def pay(request):
    order_id = int(request.match_info["order_id"])
    async with Lock(redis, f"order:{order_id}", wait=2):
        first = not await redis.exists(f"paid:{order_id}")
        if first:
            await redis.set(f"paid:{order_id}", 1)
    return web.json_response({"charged": first})


app = web.Application()
app.router.add_post("/orders/{order_id:[0-9]{1,18}}/pay", pay)
app.on_cleanup.append(lambda app: redis.aclose())
setup_aiohttp(app)

if __name__ == "__main__":
    web.run_app(app, host="127.0.0.1", port=int(os.environ.get("PORT", 8080)))

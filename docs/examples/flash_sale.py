"""A flash sale over HTTP, first without the lock and then with it. `make demo` runs this.

It starts its own Redis and several uvicorn workers, and stops them afterwards.
"""

import argparse
import asyncio
import os
import shutil
import signal
import socket
import subprocess
import sys
import threading
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import aiohttp
from redis import ConnectionError, Redis

HOST = "127.0.0.1"


def free_port():
    with socket.create_server((HOST, 0)) as listener:
        return listener.getsockname()[1]


@contextmanager
def running(command, ready, **options):
    """Start a process, wait until `ready()`, and stop it at the end."""
    with subprocess.Popen([str(part) for part in command], **options) as process:
        try:
            deadline = time.monotonic() + 60
            while process.poll() is None and time.monotonic() < deadline:
                with suppress(ConnectionError):
                    if ready():
                        break
                time.sleep(0.05)
            else:
                sys.exit(f"this did not start: {' '.join(process.args)}")
            yield
        finally:
            process.terminate()


@contextmanager
def real_redis():
    port = free_port()
    url = f"redis://{HOST}:{port}"
    command = ["redis-server", "--bind", HOST, "--port", port, "--save", ""]
    with Redis.from_url(url) as redis, running(command, redis.ping, stdout=subprocess.DEVNULL):
        print("Redis: redis-server")
        yield url


@contextmanager
def embedded_redis():
    from fakeredis import TcpFakeServer

    class Server(TcpFakeServer):
        request_queue_size = 128

    with Server((HOST, 0)) as server:
        server.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        threading.Thread(target=server.serve_forever).start()
        try:
            print("Redis: embedded fakeredis, far slower than redis-server, which is not on PATH")
            yield f"redis://{HOST}:{server.server_address[1]}"
        finally:
            server.shutdown()


@contextmanager
def shop(redis, redis_url, workers):
    with socket.create_server((HOST, 0), backlog=1024) as listener:
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        command = [sys.executable, "-m", "uvicorn", "flash_sale_app:app", "--workers", workers]
        with running(
            [*command, "--fd", listener.fileno(), "--log-level", "warning"],
            lambda: int(redis.get("workers") or 0) >= workers,
            cwd=Path(__file__).parent,
            env={**os.environ, "REDIS_URL": redis_url},
            pass_fds=[listener.fileno()],
        ):
            yield f"http://{HOST}:{listener.getsockname()[1]}"


async def rush(url, buyers):
    """Every buyer asks at once, over 100 connections."""

    async def buy():
        async with session.post(url) as response:
            return await response.json()

    async with aiohttp.ClientSession(raise_for_status=True) as session:
        return await asyncio.gather(*(buy() for _ in range(buyers)))


def sale(redis, shop_url, path, buyers, stock):
    """Run one sale, print its result, and return whether it sold what it should."""
    redis.set("stock", stock)
    began = time.monotonic()
    answers = asyncio.run(rush(f"{shop_url}/{path}", buyers))
    took = time.monotonic() - began
    sold = sum(answer["sold"] for answer in answers)
    workers = len({answer["worker"] for answer in answers})
    left = int(redis.get("stock"))
    excess = sold + left - stock
    verdict = f"{excess} OVERSOLD" if excess else "correct"
    print(
        f"{path:>12}: {sold:4} sold, {left:3} left in stock, {verdict}"
        f"  ({took:.1f} s, answered by {workers} workers)"
    )
    return not excess and sold == min(stock, buyers)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--buyers", type=int, default=1000)
    parser.add_argument("--stock", type=int, default=100)
    parser.add_argument("--workers", type=int, default=4)
    options = parser.parse_args()
    if min(vars(options).values()) < 1:
        parser.error("--buyers, --stock and --workers must be at least 1")
    signal.signal(signal.SIGTERM, lambda *_: sys.exit("terminated"))  # so that the servers stop

    with (real_redis if shutil.which("redis-server") else embedded_redis)() as redis_url:
        with Redis.from_url(redis_url) as redis, shop(redis, redis_url, options.workers) as url:
            print(f"{options.buyers} buyers, {options.stock} in stock, {options.workers} workers")
            sale(redis, url, "without-lock", options.buyers, options.stock)
            if not sale(redis, url, "with-lock", options.buyers, options.stock):
                sys.exit("the sale under the lock went wrong")


if __name__ == "__main__":
    main()

"""What a stream promises, on each kind of socket and event loop."""

import asyncio
import subprocess
import sys
from contextlib import ExitStack
from functools import wraps

import fakeredis
import pytest
import uvloop
from hiredis import pack_command
from redis.asyncio import Redis

from asynclock._redis.transport.adapter import deployment_of
from asynclock._redis.transport.failures import Broken
from asynclock._redis.transport.stream import ReplyError
from asynclock._redis.transport.wire import Brief
from tests.connections.adapter_support import connections_to, dialed, tls_server
from tests.support.processes import Popen
from verify.rig.servers import Server, until

LOOPS = {"asyncio": asyncio.new_event_loop, "uvloop": uvloop.new_event_loop}
SOCKETS = ["tcp", "tls", "unix"]
INCR = pack_command(("INCR", "n"))
on_sockets = pytest.mark.parametrize("endpoint", SOCKETS, indirect=True)
everywhere = pytest.mark.parametrize("endpoint", [*SOCKETS, "fake"], indirect=True)
pytestmark = pytest.mark.parametrize("loop", LOOPS)


class Site:
    def __init__(self, server, options):
        self.server, self.options = server, options
        client = Redis(**options) if server else fakeredis.FakeAsyncRedis()
        self.dial = deployment_of(client).dial


@pytest.fixture
def endpoint(request, tmp_path):
    with ExitStack() as stack:
        if request.param == "fake":
            yield Site(None, {})
            return
        server, options = tls_server(tmp_path) if request.param == "tls" else (Server(), {})
        stack.enter_context(server)
        if request.param == "unix":
            options = {"unix_socket_path": server.socket_path}
        yield Site(server, {"host": server.host, "port": server.port} | options)


def on_its_loop(test):
    @wraps(test)
    def run(loop, **fixtures):
        with asyncio.Runner(loop_factory=LOOPS[loop]) as runner:
            runner.run(test(loop, **fixtures))

    return run


@everywhere
@on_its_loop
async def test_replies_come_whole_and_in_order(loop, endpoint):
    big = bytes(range(256)) * 2000
    async with dialed(endpoint.dial) as peer:
        peer.send(*[("INCR", "n")] * 2000, ("SET", "big", big), ("MGET", "big", "none"))
        assert [await peer.reply() for _ in range(2000)] == list(range(1, 2001))
        assert [await peer.reply(), await peer.reply()] == [b"OK", [big, None]]
        for command, code in [
            (("EVALSHA", "0" * 40, 0), "NOSCRIPT "),
            (("HGET", "n", "field"), "WRONGTYPE "),
            (("EVAL", "return redis.error_reply('OURS text')", 0), "OURS text"),
        ]:
            error = await peer.ask(*command)
            assert isinstance(error, ReplyError) and str(error).startswith(code)


@everywhere
@on_its_loop
async def test_pushes_arrive(loop, endpoint):
    async with dialed(endpoint.dial) as subscriber, dialed(endpoint.dial) as publisher:
        assert await subscriber.ask("SUBSCRIBE", "news") == [b"subscribe", b"news", 1]
        assert await publisher.ask("EVAL", "return redis.call('PUBLISH', 'news', 'hi')", 0) == 1
        assert await subscriber.reply() == [b"message", b"news", b"hi"]


@everywhere
@on_its_loop
async def test_an_error_in_a_callback_loses_no_later_reply(loop, endpoint):
    errors, results = [], []
    asyncio.get_running_loop().set_exception_handler(lambda _, c: errors.append(c["exception"]))
    async with Brief(endpoint.dial) as wire:
        for _ in range(3):
            wire.send(INCR, lambda reply: results.append(1 // (reply - 1)), 10)
        assert await wire.ask(("GET", "n")) == [b"3"]
    assert (results, list(map(type, errors))) == ([1, 0], [ZeroDivisionError])


@everywhere
@on_its_loop
async def test_nothing_is_delivered_after_close(loop, endpoint):
    async with Brief(endpoint.dial) as wire, dialed(endpoint.dial) as other:
        outcomes = asyncio.Queue()
        for _ in range(2):
            wire.send(INCR, lambda reply: (outcomes.put_nowait(reply), wire.close()), 10)
        assert await outcomes.get() == 1
        assert isinstance(outcomes.get_nowait(), Broken)
        wire.stream.write(pack_command(("SET", "late", 1)))
        assert await other.ask("GET", "late") is None
        assert outcomes.empty()


@on_sockets
@on_its_loop
async def test_a_dead_peer_is_reported_once(loop, endpoint, caplog):
    async with dialed(endpoint.dial) as peer:
        await peer.ask("SUBSCRIBE", "news")
        endpoint.server.admin.publish("news", "unread")
        endpoint.server.admin.ping()
        endpoint.server.kill()
        for _ in range(20):
            peer.send(("PING",))
        assert peer.losses.empty()
        await peer.loss()
        peer.send(("PING",))
        await asyncio.sleep(0)
        assert peer.losses.empty()
    assert not caplog.text


@pytest.mark.parametrize("endpoint", ["tcp"], indirect=True)
@on_its_loop
async def test_a_server_that_speaks_something_else_is_a_loss(loop, endpoint):
    async def serve(reader, writer):
        await reader.readline()
        writer.write(b"HTTP/1.1 400 Bad Request\r\n")
        writer.close()

    async with await asyncio.start_server(serve, endpoint.server.host) as web:
        client = Redis(host=endpoint.server.host, port=web.sockets[0].getsockname()[1])
        async with dialed(deployment_of(client).dial) as peer:
            peer.send(("PING",))
            assert "does not speak RESP" in str(await peer.loss())


PROLOGUE = """
import asyncio, gc, os, sys, {loop}
from redis.asyncio import Redis
from asynclock._redis.transport.adapter import deployment_of

class Peer:
    def on_replies(self, replies): self.reply.set_result(replies[0])
    def on_lost(self, error): print("lost", error)

async def ping():
    peer.reply = loop.create_future()
    stream.write(b"PING\\r\\n")
    assert await asyncio.wait_for(peer.reply, 10) == b"PONG"

def connect():
    global loop, peer, stream
    loop, peer = {loop}.new_event_loop(), Peer()
    stream = loop.run_until_complete(deployment_of(Redis(**{options!r})).dial(peer))
    loop.run_until_complete(ping())

def pause():
    print("paused", flush=True)
    sys.stdin.read()
"""


def check_that_it_hangs_up_silently(loop, endpoint, program):
    source = PROLOGUE.format(loop=loop, options=endpoint.options) + program
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    command = [sys.executable, "-W", "always::ResourceWarning", "-c", source]
    with Popen(command, text=True, **pipes) as process:
        assert process.stdout.readline() == "paused\n", process.communicate()
        until(lambda: connections_to(endpoint.server) == 0)
        printed, errors = process.communicate()
    # A uvloop that is closed by hand warns of each transport that it has to close itself.
    allowed = "ResourceWarning" if loop == "uvloop" else "\0"
    assert (printed, [line for line in errors.splitlines() if allowed not in line]) == ("", [])


@on_sockets
def test_close_works_just_before_and_while_the_loop_is_closed(loop, endpoint):
    program = """
class Finalizer:
    def __del__(self):
        assert loop.is_closed()
        stream.close()

connect()
stream.close()
loop.close()
first = stream

connect()
loop.call_later(3600, id, Finalizer())
loop.close()
stream.write(b"PING\\r\\n")
stream.close()
pause()
del first, stream, loop
gc.collect()
"""
    check_that_it_hangs_up_silently(loop, endpoint, program)


@on_sockets
def test_a_forked_child_neither_disturbs_the_socket_nor_keeps_it_open(loop, endpoint):
    program = """
connect()
ready, tell = os.pipe()
if os.fork() == 0:
    stream.write(b"QUIT\\r\\n")
    stream.close()
    del stream
    gc.collect()
    os.write(tell, b".")
    sys.stdin.read()
    os._exit(0)
os.read(ready, 1)
loop.run_until_complete(ping())
loop.run_until_complete(ping())
if os.fork() == 0:  # a second child, which does nothing about the stream
    sys.stdin.read()
    os._exit(0)
print("paused", flush=True)
os._exit(0)
"""
    check_that_it_hangs_up_silently(loop, endpoint, program)

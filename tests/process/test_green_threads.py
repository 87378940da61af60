"""Locks work among the green threads of gevent and eventlet, whatever was patched, and when."""

import subprocess
import sys
from textwrap import dedent

import pytest

from tests.connections.adapter_support import tls_server

IMPORTS = """
import json, logging, os, sys, threading, time
from redis import Redis
from asynclock import sync
"""
GEVENT = """
from time import sleep as unpatched_sleep
import gevent.monkey
from gevent import sleep, spawn
def join(each): return each.get()
"""
EVENTLET = """
from time import sleep as unpatched_sleep
import eventlet
from eventlet import sleep, spawn
def join(each): return each.wait()
"""


def gevent(options=""):
    return f"{GEVENT}gevent.monkey.patch_all({options})\n"


def eventlet(options=""):
    return f"{EVENTLET}eventlet.monkey_patch({options})\n"


SET_UPS = {
    "gevent": gevent() + IMPORTS,
    "gevent, not threads": gevent("thread=False") + IMPORTS,
    "gevent, not select": gevent("select=False") + IMPORTS,
    "gevent, not sockets": gevent("socket=False, ssl=False, aggressive=False") + IMPORTS,
    "gevent, nothing": GEVENT + IMPORTS,
    "gevent, late": IMPORTS + gevent("ssl=False"),
    "eventlet": eventlet() + IMPORTS,
    "eventlet, not threads": eventlet("thread=False") + IMPORTS,
    "eventlet, only threads": eventlet("thread=True") + IMPORTS,
    "eventlet, late": IMPORTS + eventlet(),
}


def output_of(set_up, program, **options):
    source = f"{SET_UPS[set_up]}redis = Redis(**{options!r})\n{dedent(program)}"
    command = [sys.executable, "-W", "ignore", "-c", source]
    done = subprocess.run(command, capture_output=True, text=True, timeout=30)
    # eventlet complains whenever it patches late.
    errors = [line for line in done.stderr.splitlines() if "were not greened" not in line]
    assert (done.returncode, errors) == (0, []), done.stderr
    return done.stdout.split()


@pytest.mark.parametrize("set_up", SET_UPS)
def test_they_take_turns_and_a_lease_survives_one_that_never_yields(server, name, set_up):
    # A sleep that was never patched stops all green threads, as computing does, but costs no CPU.
    pause = "pass" if set_up in ("gevent", "eventlet") else "unpatched_sleep(0.05)"
    program = f"""
    lock, count = sync.Lock(redis, {name!r}, ttl=90, reentrant=True, wait=10), 0

    def add():
        global count
        for _ in range(10):
            with lock:
                seen = count
                sleep(0.001)
                count = seen + 1

    began = time.monotonic()
    for each in [spawn(add) for _ in range(10)]:
        join(each)
    # If they were not woken, and only looked four times a second, it would take 25 s.
    print(count, time.monotonic() - began < 10)

    with lock:
        waiter = spawn(add)
        while not lock.inspect().waiters:
            pass
        waiter.kill()
        while lock.inspect().waiters:
            pass

    with sync.Lock(redis, {name!r}, ttl=0.6, wait=0) as lease:
        until = time.monotonic() + 0.9
        while time.monotonic() < until:
            {pause}
        print(lease.remaining > 0)
    """
    assert output_of(set_up, program, host="localhost", port=server.port) == ["100", "True", "True"]


@pytest.mark.parametrize("set_up", ["gevent", "eventlet"])
def test_over_tls(tmp_path, set_up):
    server, options = tls_server(tmp_path)
    with server:
        program = "with sync.Lock(redis, 'name', wait=10) as lease: print(lease.remaining > 0)"
        assert output_of(set_up, program, host="localhost", **options) == ["True"]


@pytest.mark.parametrize("set_up", ["gevent", "eventlet", "eventlet, late"])
def test_our_thread_can_log_and_call_back_while_a_green_thread_has_the_lock(server, set_up):
    program = """
    from asynclock._core import background, os_threads
    from asynclock._core.telemetry import log

    class Handler(logging.Handler):
        def emit(self, record):
            print(record.getMessage())
            logged.set()

    def on_our_thread():
        os_threads.start_callback(called.set, "callback")
        log.warning("logged")

    handler, logged, called = Handler(), threading.Event(), threading.Event()
    logging.getLogger().addHandler(handler)
    with handler.lock:
        background.current().post(on_our_thread)
        print(called.wait(10))
        sleep(0.1)
    print(logged.wait(10), sync.Lock(redis, "name").locked())
    """
    printed = output_of(set_up, program, host=server.host, port=server.port)
    assert printed == ["True", "logged", "True", "False"]


@pytest.mark.skipif(sys.platform != "linux", reason="it counts the entries of /proc/self/fd")
@pytest.mark.parametrize("set_up", ["gevent", "eventlet"])
def test_our_thread_leaves_no_descriptor_open_when_it_ends(set_up):
    program = """
    import gc
    from asynclock._core import background, os_threads

    def ask_a_provider():
        os_threads.start_thread(lambda: sleep(0), "a provider that waits on a socket")

    background._LINGER, counts = 0.001, []
    for _ in range(6):
        background.current().post(ask_a_provider)
        while len(os.listdir("/proc/self/task")) > 1:
            sleep(0.005)
        gc.collect()
        counts.append(len(os.listdir("/proc/self/fd")))
    print(counts[-1] - counts[1])
    """
    assert output_of(set_up, program) == ["0"]

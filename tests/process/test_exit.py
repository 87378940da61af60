"""A process that exits normally releases what nothing can be using, and lets the rest expire.

The release is an ordinary exit handler, so those in `late` run after it.
"""

import signal
import subprocess
import sys
import time

import pytest
from redis import Redis

from asynclock import sync
from asynclock._core import timing
from tests.process.children import is_freed, running
from tests.support.actors import LONG
from verify.rig.servers import until

pytestmark = pytest.mark.plain_start

# Keeps the process just after its release at exit, as a thread switch might.
PAUSE_AFTER_THE_RELEASE = """
    late.append(lambda: pause(report()))
"""


@pytest.fixture
def observer(server, name):
    """The test's name, as another process has it."""
    with Redis.from_url(server.url) as client:
        yield sync.Lock(client, name, ttl=LONG)


def holding_pids(lock):
    return [holder.pid for holder in lock.inspect().holders]


def test_a_waiter_runs_its_course_while_an_exit_handler_waits_for_it(server, name, observer):
    program = """
    def work():
        with contextlib.suppress(LockError), sync.Lock(client, name, wait=2):
            pass

    def shut_down():
        worker.join(5)
        say("stuck" if worker.is_alive() else "joined")

    late.append(shut_down)
    other = sync.Lock(client, "other").acquire()
    worker = threading.Thread(target=work, daemon=True)
    worker.start()
    while not sync.Lock(client, name).inspect().waiters:
        pass
    """
    with observer, running(program, server.url, name) as child:
        assert child.hear() == "joined"


def test_a_later_exit_handler_finds_its_lease_ended_and_can_take_another(server, name, leftovers):
    program = """
    def flush():
        say(lease.remaining)
        with sync.Lock(client, name, ttl=90, wait=0) as again:
            say(again.fence > lease.fence)

    late.append(flush)
    lease = sync.Lock(client, name, ttl=90).acquire()
    """
    with running(program, server.url, name) as child:
        assert child.finish() == ["0.0", "True"]
    assert not leftovers()


LEAVE_A_WAITER = """
async def main():
    global waiter
    lock = Lock(async_client, name, ttl=90)
    waiter = asyncio.create_task(lock.acquire())
    while not (await lock.inspect()).waiters:
        pass

loop = asyncio.new_event_loop()
loop.run_until_complete(main())
pause("queued")
"""


def test_a_process_ends_with_a_waiter_left_on_its_stopped_loop(server, name, observer):
    with observer, running(LEAVE_A_WAITER, server.url, name) as child:
        assert child.hear() == "queued"
        try:
            _, errors = child.communicate("\n", timeout=8)
        except subprocess.TimeoutExpired:
            errors = None
    assert errors is not None, "the process never ended"
    assert "Traceback" not in errors


@pytest.mark.parametrize("ending", ["pass", "loop.close()"], ids=["stopped", "closed"])
def test_the_exit_releases_the_first_grant_of_a_loop_that_never_took_it(
    server, name, observer, leftovers, ending
):
    lease = observer.acquire()
    with running(f"{LEAVE_A_WAITER}{ending}", server.url, name) as child:
        assert child.hear() == "queued"
        lease.release()
        assert holding_pids(observer) == [child.pid]
        child.finish()
    assert not leftovers()


def test_the_exit_keeps_a_block_that_a_daemon_has_taken_over_from_a_finished_thread(
    server, name, leftovers
):
    program = """
    from concurrent.futures import ThreadPoolExecutor

    def rows():
        with sync.Lock(client, name, ttl=90):
            yield
            resumed.set()
            threading.Event().wait()

    reader, resumed = rows(), threading.Event()
    with ThreadPoolExecutor() as pool:
        pool.submit(next, reader).result()
    threading.Thread(target=next, args=(reader,), daemon=True).start()
    resumed.wait()
    """
    with running(program, server.url, name) as child:
        child.finish()
    assert leftovers()


def test_what_a_child_of_multiprocessing_leaves_expires_and_its_parents_lease_stays(
    server, name, leftovers
):
    """A forked child of `multiprocessing` runs no exit handler that it has inherited."""
    program = """
    import multiprocessing

    def work():
        global lease
        lease = asyncio.run(Lock(async_client, name, ttl=1).acquire())
        say(lease.remaining > 0)

    with sync.Lock(client, "parent"):
        worker = multiprocessing.get_context("fork").Process(target=work)
        worker.start()
        worker.join()
        say(worker.exitcode)
        say(sync.Lock(client, "parent").locked())
    """
    with running(program, server.url, name) as child:
        assert child.finish() == ["True", "0", "True"]
    assert is_freed(leftovers)


def test_what_an_earlier_exit_handler_takes_is_released_too(server, name, leftovers):
    program = """
    def take():
        global lease
        lease = sync.Lock(client, name, ttl=90).acquire()
        say(lease.remaining > 0 and other.remaining > 0)

    atexit.register(take)
    other = sync.Lock(client, "other").acquire()
    """
    with running(program, server.url, name) as child:
        assert child.finish() == ["True"]
    assert not leftovers()


@pytest.mark.parametrize("min_hold", [0, 60])
def test_the_exit_sends_a_release_that_is_still_to_be_retried(proxy, name, observer, min_hold):
    program = f"""
    async def main():
        async with Lock(async_client, name, ttl=90, min_hold={min_hold}):
            await asyncio.to_thread(pause, "held")

    asyncio.new_event_loop().run_until_complete(main())
    pause("left")
    """
    with running(program, proxy.url, name) as child:
        assert child.hear() == "held"
        proxy.refuse()
        child.go_on()
        assert child.hear() == "left"
        assert observer.locked()
        proxy.heal()
        child.finish()
    assert [holder.state for holder in observer.inspect().holders] == ["released"] * bool(min_hold)


def test_a_block_that_begins_while_the_exit_looks_keeps_its_lock(server, name, observer):
    """The exit has seen that no block runs under a lease, and is about to have it released."""
    program = """
    from asynclock._redis.renewer import Renewer
    release, has_looked, has_tried = Renewer._release_at_exit, threading.Event(), threading.Event()
    outcome = "outside"

    async def release_after_a_thread_switch(*arguments):
        has_looked.set()
        has_tried.wait(0.5)
        await release(*arguments)

    async def work():
        global outcome
        has_looked.wait()
        with contextlib.suppress(LockError):
            async with lease:
                outcome = "inside"
                has_tried.set()
                threading.Event().wait()
        has_tried.set()

    def report():
        return outcome

    Renewer._release_at_exit = release_after_a_thread_switch
    lease = asyncio.run(Lock(async_client, name, ttl=90).acquire())
    threading.Thread(target=asyncio.run, args=(work(),), daemon=True).start()
    """
    with running(PAUSE_AFTER_THE_RELEASE + program, server.url, name) as child:
        assert (child.hear(), observer.locked()) in [("inside", True), ("outside", False)]


def test_a_waiter_that_the_exit_has_withdrawn_takes_nothing_more(server, name, observer, leftovers):
    """Its loop runs on in a daemon thread, and would ask again at each renewal."""
    program = """
    async def wait():
        async with Lock(async_client, name, ttl=1):
            say("granted")

    def report():
        return "withdrawn"

    threading.Thread(target=asyncio.run, args=(wait(),), daemon=True).start()
    while not sync.Lock(client, name).inspect().waiters:
        pass
    """
    lease = observer.acquire()
    with running(PAUSE_AFTER_THE_RELEASE + program, server.url, name) as child:
        assert child.hear() == "withdrawn"
        assert not observer.inspect().waiters
        lease.release()
        time.sleep(0.6)
        assert not leftovers()
        assert child.finish() == []


@pytest.mark.parametrize("wait", ["_shutdown", "join"])
def test_ctrl_c_at_the_exit_leaves_its_lock_to_a_block_that_is_running(
    server, name, observer, wait
):
    """Ctrl-C ends Python's wait for its threads, so more than daemons run during the exit."""
    if wait == "join" and sys.version_info >= (3, 13):
        pytest.skip("the exit waits for a thread whose join was interrupted")
    program = f"""
    inside = threading.Event()

    def work():
        with sync.Lock(client, name, ttl=90):
            inside.set()
            while "{wait}" not in calls_of_main():
                time.sleep(0.001)
            say("awaited")
            threading.Event().wait()
        inside.clear()

    def report():
        return "inside" if inside.is_set() else "left"

    def calls_of_main():
        frame = sys._current_frames()[threading.main_thread().ident]
        return [each.f_code.co_name for each in (frame, frame.f_back) if each]

    worker = threading.Thread(target=work)
    worker.start()
    if {wait == "join"}:
        worker.join()
    """
    with running(PAUSE_AFTER_THE_RELEASE + program, server.url, name) as child:
        assert child.hear() == "awaited"
        child.send_signal(signal.SIGINT)
        assert child.hear() == "inside"
        assert observer.locked(), "the name is free while a thread is running its block"


def test_the_exit_leaves_its_lock_to_a_daemon_block_on_the_lease_of_another_loop(
    server, name, observer
):
    program = """
    inside = threading.Event()

    async def work():
        async with lease:
            inside.set()
            threading.Event().wait()
        inside.clear()

    def report():
        return "inside" if inside.is_set() else "left"

    lease = asyncio.run(Lock(async_client, name, ttl=90).acquire())
    threading.Thread(target=asyncio.run, args=(work(),), daemon=True).start()
    inside.wait()
    """
    with running(PAUSE_AFTER_THE_RELEASE + program, server.url, name) as child:
        assert child.hear() == "inside"
        assert observer.locked(), "the name is free while a daemon thread is running its block"


def test_a_block_that_the_exit_ends_is_not_handed_to_a_waiting_daemon_thread(
    server, name, leftovers
):
    program = """
    lock = sync.Lock(client, name, ttl=90)

    def rows():
        with lock:
            yield

    def work():
        with lock:
            threading.Event().wait()

    reader = rows()
    next(reader)
    threading.Thread(target=work, daemon=True).start()
    while not lock.inspect().waiters:
        pass
    say("queued")
    """
    with running(program, server.url, name) as child:
        assert child.finish() == ["queued"]
    assert not leftovers()


@pytest.mark.parametrize("min_hold", [0, 60])
def test_the_exit_releases_no_detached_hold_whose_ticket_is_out(proxy, name, observer, min_hold):
    """The reply to a daemon thread's detach comes just after the release at exit."""
    program = f"""
    has_ended, tickets = threading.Event(), []

    def hand_over():
        try:
            tickets.append(lease.detach(ttl=90))
        finally:
            has_ended.set()

    def report():
        say("looked")
        has_ended.wait(2)
        return tickets[0] if tickets else "none"

    lease = sync.Lock(client, name, ttl=90, min_hold={min_hold}).acquire()
    pause("held")
    threading.Thread(target=hand_over, daemon=True).start()
    pause("detaching")
    """

    def states():
        return [holder.state for holder in observer.inspect().holders]

    with running(PAUSE_AFTER_THE_RELEASE + program, proxy.url, name) as child:
        assert child.hear() == "held"
        proxy.hold_replies()
        child.go_on()
        assert child.hear() == "detaching"
        until(lambda: states() == ["detached"])
        child.go_on()
        assert child.hear() == "looked"
        proxy.release()
        has_ticket = child.hear() != "none"
        child.finish()
    assert states() == (["detached"] if has_ticket else ["released"] * bool(min_hold))


def test_the_exit_takes_a_second_however_many_blocks_are_open(proxy, name):
    program = """
    def rows(number):
        with sync.Lock(client, f"{name}:{number}", ttl=90):
            yield

    def report():
        return "released"

    readers = [rows(number) for number in range(40)]
    for reader in readers:
        next(reader)
    pause("held")
    """
    with running(PAUSE_AFTER_THE_RELEASE + program, proxy.url, name) as child:
        assert child.hear() == "held"
        proxy.black_hole()
        began = time.monotonic()
        child.go_on()
        assert child.hear() == "released"
        assert time.monotonic() - began < 3 * timing.RELEASE_WAIT


def test_a_finalizer_that_follows_the_release_at_exit_does_not_hang_the_process(server, name):
    """Only its exit handler refers to the object, so it is dropped on the thread that exits."""
    program = """
    class Buffer:
        def close(self):
            pass

        def __del__(self):
            say("flushing")
            with contextlib.suppress(LockError, RuntimeError), sync.Lock(client, name, wait=1):
                pass

    atexit.register(Buffer().close)
    other = sync.Lock(client, "other").acquire()
    """
    with running(program, server.url, name) as child:
        assert child.hear() == "flushing"
        assert child.wait(15) == 0


def test_an_acquired_lease_is_released_with_no_warning(server, name, leftovers):
    program = """
    logging.getLogger("asynclock").setLevel(logging.WARNING)
    lease = sync.Lock(client, name, ttl=90, on_lost=say).acquire()

    def report():
        time.sleep(0.2)  # longer than its own loop takes to look at it
        return "released"
    """
    with running(PAUSE_AFTER_THE_RELEASE + program, server.url, name) as child:
        assert child.communicate("\n", timeout=15) == ("released\n", "")
    assert not leftovers()

"""The collector may end a block or a lease on any thread, and as the interpreter exits."""

import pytest

from tests.sync.test_processes import SET_UP, run_program  # noqa: F401

pytestmark = pytest.mark.plain_start

QUIET = "import logging; logging.disable()\n"  # each of these cases is worth a warning

GENERATORS = {
    "a block": """
    def rows():
        try:
            with sync.Lock(redis, name, ttl=90):
                yield
        finally:
            closed()
    """,
    "a lease": """
    def rows():
        lease = sync.Lock(redis, name, ttl=90).acquire()
        try:
            yield
        finally:
            lease.release()
            closed()
    """,
}
generators = pytest.mark.parametrize("generator", GENERATORS.values(), ids=GENERATORS)


@generators
def test_a_generator_left_open_at_exit_releases_and_lets_the_process_end(
    run_program,  # noqa: F811
    leftovers,
    generator,
):
    program = """
    def closed(write=os.write, is_finalizing=sys.is_finalizing):
        write(1, b"finalizing" if is_finalizing() else b"early")

    stream = rows()
    next(stream)
    """
    assert run_program(generator + program, SET_UP + QUIET) == ["finalizing"]
    assert not leftovers()


@generators
def test_a_generator_collected_on_the_background_thread_releases_and_stops_nothing(
    run_program,  # noqa: F811
    generator,
):
    program = """
    import gc, threading
    from asynclock._core import background

    def closed():
        print(threading.current_thread().name)

    gc.disable()
    cycle = [rows()]
    cycle.append(cycle)
    next(cycle[0])
    del cycle
    background.current().post(gc.collect)
    sync.Lock(redis, name).locked()
    with sync.Lock(redis, name, wait=1):
        print("free")
    """
    assert run_program(generator + program, SET_UP + QUIET) == ["asynclock", "free"]


def test_an_exit_handler_from_after_the_import_still_has_its_lock(run_program, leftovers):  # noqa: F811
    handler = """
import atexit, contextlib
stack = contextlib.ExitStack()

@atexit.register
def close():
    print(sync.Lock(redis, name).locked())
    stack.close()
"""
    program = "stack.enter_context(sync.Lock(redis, name, ttl=90))"
    assert run_program(QUIET + program, SET_UP + handler) == ["True"]
    assert not leftovers()


def test_a_child_that_exits_with_its_parents_block_open_leaves_it_alone(run_program):  # noqa: F811
    program = """
    lock = sync.Lock(redis, name, ttl=90)
    lock.__enter__()
    if os.fork():
        os.wait()
        print(lock.locked())
        lock.__exit__(None, None, None)
    """
    assert run_program(program) == ["True"]
